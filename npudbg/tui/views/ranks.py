"""The Ranks tab: which rank is slow, in which steps, and who waits for whom."""

from collections.abc import Iterator
from pathlib import Path

from textual.app import ComposeResult
from textual.widget import Widget

from npudbg.analysis import wait_graph
from npudbg.analysis.profile.heat import heat_of, longest_waits
from npudbg.analysis.profile.report import untold_note
from npudbg.analysis.profile.stragglers import REMEDIES, Job, describe
from npudbg.analysis.structure import structure_of
from npudbg.errors import Cancelled, NpudbgError
from npudbg.loading.ranks import trace_of_rank
from npudbg.trace.reader import Trace
from npudbg.tui.messages import Go, OpenTrace, Tell
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.heat_map import HeatMap
from npudbg.tui.widgets.lines import Line, line, tree_line
from npudbg.tui.widgets.pane import TextPane

_MOST_DESCRIBED = 8


def _verdict_lines(job: Job) -> Iterator[Line]:
    if len(job.stragglers) > 1:
        yield line(f"▲ {job.names([one.rank for one in job.stragglers]).capitalize()} are slow.", "fail strong")
    for cause, remedy in REMEDIES.items():
        slow = [one for one in job.stragglers[:_MOST_DESCRIBED] if one.cause == cause]
        yield from (Line([("▲ ", "fail"), (describe(job, one), "strong")]) for one in slow)
        if slow:
            yield line(remedy, "ok")
    if len(job.times.by_device) < 2 and not job.stragglers:
        yield line("This trace has one rank. Open a folder with the profiles of several, or record with --ranks N.")
    elif not job.stragglers:
        yield line("No rank holds the others up for 5% of their time.", "strong")
    if untold := untold_note(job):
        yield line(untold, "warn")


class RanksView(View):
    leading_keys = ("open rank", "step", "shade by", "sort")
    follows_cursor = False

    def __init__(self, session: Session) -> None:
        super().__init__(session, "ranks")
        self.verdict = TextPane("Slow ranks", "verdict")
        self.map = HeatMap()
        self.waits = TextPane("Who waits for whom", "waits", wrap=False)
        self._background = session.background()
        self._loaded_for: object = None
        self._jobs = 0

    def compose(self) -> ComposeResult:
        yield self.verdict
        yield Box(self.map, self.waits, id="job")

    def first_focus(self) -> Widget:
        return self.map

    def show(self, scene: Scene) -> None:
        if (scene.trace, scene.trace.extent) != self._loaded_for and not self._jobs:
            self._loaded_for = scene.trace, scene.trace.extent
            if self.map.heat is None:
                self.verdict.set_lines([line("Reading every rank. Escape stops.", "muted")])
            self._jobs += 1
            self.run_worker(self._load())

    async def _load(self) -> None:
        try:
            heat = await self._background.run(heat_of)
        except NpudbgError as error:
            self._loaded_for = None
            self.verdict.set_lines(
                [line("Stopped. Press 9 to start again." if isinstance(error, Cancelled) else str(error))]
            )
            return
        finally:
            self._jobs -= 1
        self.verdict.set_lines(list(_verdict_lines(heat.job)))
        tree = wait_graph.as_tree(longest_waits(heat.job), [one.rank for one in heat.job.stragglers])
        self.waits.set_lines([tree_line(text) for text in tree] or [line("No rank waits long for one other.", "muted")])
        self.map.show(heat)

    def on_heat_map_moved(self) -> None:
        self.verdict.set_titles("Slow ranks", self.map.describe_picked())

    def on_heat_map_opened(self, message: HeatMap.Opened) -> None:
        if heat := self.map.heat:
            task_id = heat.first_tasks.get((message.step, message.device)) or heat.first_tasks.get(
                (None, message.device)
            )
            if task_id:
                self.post_message(Go(task_id))
            else:
                self.run_worker(self._open(heat.job.number(message.device), message.step))

    async def _open(self, rank: int, step: int | None) -> None:
        def load(trace: Trace) -> tuple[Path, bool]:
            path, _ = trace_of_rank(trace, rank, lambda _: None)
            with Trace(path) as own:
                return path, any(one.number == step for one in structure_of(own).steps)

        self.post_message(Tell(f"Loading the tasks of rank {rank}… esc cancels."))
        self._jobs += 1
        try:
            path, has_step = await self._background.run(load)
        except NpudbgError as error:
            self.post_message(Tell(str(error), not isinstance(error, Cancelled)))
        else:
            self.post_message(Tell(""))
            self.post_message(OpenTrace(path, [f"goto step {step}"] if has_step else []))
        finally:
            self._jobs -= 1

    def cancel(self) -> bool:
        self._background.cancel()
        return self._jobs > 0

    def copy_text(self) -> tuple[str, str] | None:
        return f"{self.verdict.text}\n\n{self.waits.text}", "the slow ranks and the waits"
