"""The Topology tab: devices and links at the cursor, the traffic so far, and collectives by rank."""

from bisect import bisect_left

from textual.app import ComposeResult
from textual.widget import Widget

from npudbg.analysis.links import Aligned, Traffic, aligned_collectives
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import counted, size
from npudbg.trace.reader import Trace
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.lines import line
from npudbg.tui.widgets.links import Collectives, Devices, matrix_lines, rank_lines
from npudbg.tui.widgets.pane import TextPane


def _read(trace: Trace) -> tuple[Traffic, list[Aligned]]:
    return Traffic(trace), sorted(aligned_collectives(trace), key=lambda one: one.end_ns)


class TopologyView(View):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "topology")
        self.devices = Devices()
        self.matrix = TextPane("Traffic", "matrix", wrap=False)
        self.collectives = Collectives("Collectives", "collectives")
        self.ranks = TextPane("Ranks", "ranks", wrap=False)
        self.scene: Scene | None = None
        self.traffic: Traffic | None = None
        self._background = session.background()
        self._loaded_for: object = None
        self._loading = False

    def compose(self) -> ComposeResult:
        yield from (self.devices, self.matrix, self.collectives, self.ranks)

    def first_focus(self) -> Widget:
        return self.collectives

    def show(self, scene: Scene) -> None:
        self.scene = scene
        wanted = scene.trace, scene.trace.extent
        if wanted != self._loaded_for and not self._loading:
            self._loaded_for = wanted
            self._loading = True
            if self.traffic is None:
                self.matrix.set_lines([line("Reading the transfers. Escape stops.", "muted")])
            self.run_worker(self._load())
        self._follow_cursor()

    async def _load(self) -> None:
        try:
            self.traffic, found = await self._background.run(_read)
        except NpudbgError as error:
            self._loaded_for = None
            self.matrix.set_lines(
                [line("Stopped. Press 7 to start again." if isinstance(error, Cancelled) else str(error))]
            )
            return
        finally:
            self._loading = False
        self.set_class(self.traffic.topology is None, "-imported")
        stuck = [one for one in self.scene.findings if one.kind == "collective-mismatch"] if self.scene else []
        self.collectives.why_none = (
            "None ran to its end. Press 4 for the cause."
            if stuck
            else "None. npudbg.hccl makes them, and a profile of ranks has them."
        )
        if stuck and not found:
            self.ranks.set_lines([line(text, "fail") for text in stuck[0].summary.split("\n")])
        self.collectives.show(found)
        self.collectives.set_titles("Collectives", counted(len(found), "collective"))
        self._follow_cursor()

    def cancel(self) -> bool:
        self._background.cancel()
        return self._loading

    def _follow_cursor(self) -> None:
        if self.scene and self.traffic:
            now_ns = self.scene.moment.time_ns
            self.collectives.highlight(bisect_left(self.collectives.found, now_ns, key=lambda one: one.end_ns))
            self.devices.show(self.scene, self.traffic)
            self._draw()

    def _draw(self) -> None:
        if self.scene and self.traffic and self.traffic.count:
            matrix = self.traffic.matrix(self.scene.moment.time_ns)
            self.matrix.set_titles("Traffic so far", f"{size(int(matrix.sum()))}; at most {size(int(matrix.max()))}")
            one_device = [line("This run has one device.", "muted"), line("Record with --devices N for more.", "muted")]
            self.matrix.set_lines(list(matrix_lines(matrix, self.matrix.width - 1)) if matrix.size > 1 else one_device)
        self.on_pick_list_moved()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def on_pick_list_moved(self) -> None:
        if self.collectives.found:
            one = self.collectives.found[self.collectives.index]
            is_split = one.parts[0].transfer_ns is not None
            legend = "█ transfer  · other" if is_split else "▒ the rest; communication.json would split it"
            self.ranks.set_titles(f"Ranks · {one.name}", f"░ wait for the last  {legend}")
            self.ranks.set_lines(list(rank_lines(one, self.ranks.width - 1)))

    def copy_text(self) -> tuple[str, str] | None:
        return (self.matrix if self.matrix.has_focus else self.ranks).text, "the pane"
