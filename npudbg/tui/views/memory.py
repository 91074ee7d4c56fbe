"""The Memory tab."""

from contextlib import suppress
from dataclasses import replace
from typing import ClassVar, cast

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis.memory import picture, totals
from npudbg.analysis.memory.holders import GROUPINGS
from npudbg.analysis.memory.moment import Blocks, MemoryMoment, MemoryReader, PoolKey
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import counted, ranks_text
from npudbg.trace.reader import Trace
from npudbg.tui.keys import key
from npudbg.tui.messages import Ask, Execute, Go, Tell
from npudbg.tui.screens.dialogs import Dialog
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets import memory_lines
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.lines import Line, dotted, line
from npudbg.tui.widgets.memory_charts import AddressChart, UseChart
from npudbg.tui.widgets.memory_map import MemoryMap
from npudbg.tui.widgets.pane import PickList, TextPane

_NOTHING = "No allocation is on record. Open a memory snapshot, or try `npudbg demo fragmentation`."
_MOST_HEADLINE_ROWS = 6


class MemoryView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("full_stop", "screen.execute('step memory')", "Go to the next memory event", "event", ",/."),
        key("comma", "screen.execute('reverse-step memory')", "Go to the previous memory event"),
        replace(key("right", "shift(1)", "Move the cursor one column of the chart later", "time", "←→"), priority=True),
        replace(key("left", "shift(-1)", "Move the cursor one column of the chart earlier"), priority=True),
        key("P", "peak", "Go to the peak of use", "peak"),
        key("b", "group", "Group the holders by source line, module or operator", "group"),
        key("v", "turn", "Show the next chart, where not all fit", "chart"),
        key("g", "mark", "Mark this moment to see the growth since it, or drop the mark", "growth"),
        key("i", "what_if", "Compare allocators on the recorded requests", "what-if"),
        key("I", "ask", "Try one allocator, with options"),
    ]
    leading_keys = ("time", "peak", "group", "chart", "block", "zoom", "colour", "event", "growth", "what-if")

    def __init__(self, session: Session) -> None:
        super().__init__(session, "memory")
        self.headline = TextPane("Memory", "headline")
        self.headline.can_focus = False
        self.holders = TextPane("Held by", "holders", wrap=False)
        self.use = UseChart("Use over time", "use")
        self.map = MemoryMap()
        self.pools = PickList("Pools", "pools", wrap=False)
        self.addresses = AddressChart("Addresses over time", "addresses")
        self.sizes = TextPane("Free sizes", "sizes", wrap=False)
        self.scene: Scene | None = None
        self.now = MemoryMoment()
        self._reader: MemoryReader | None = None
        self._picked: PoolKey | None = None
        self._grouping: str | None = None
        self._marked_ns: int | None = None
        self._has_opened = False
        self._overview_for: object = None
        self._loader = session.background()
        self._sampler = session.background()
        self._opener = session.background()

    def compose(self) -> ComposeResult:
        yield self.headline
        self.use.add_class("-current")
        yield Box(self.holders, self.use, self.map, self.pools, self.addresses, self.sizes, id="charts")

    def first_focus(self) -> Widget:
        return self.holders

    def show(self, scene: Scene) -> None:
        self.scene = scene
        self.run_worker(self._load(scene))

    def _reload(self) -> None:
        if self.scene:
            self.show(self.scene)

    def _reader_of(self, trace: Trace) -> MemoryReader:
        """Return the reader, which only the loader's thread uses."""
        if self._reader is None or not self._reader.is_current(trace):
            self._reader = MemoryReader(trace)
        return self._reader

    async def _load(self, scene: Scene) -> None:
        time_ns = scene.moment.time_ns
        marked_ns = self._marked_ns

        def read(trace: Trace) -> tuple[MemoryMoment, MemoryMoment | None, int | None]:
            reader = self._reader_of(trace)
            now = reader.at(time_ns, self._picked, self._grouping)
            before = None if marked_ns is None else reader.at(marked_ns, now.picked, self._grouping)
            # The tab opens on its answer, unless the user has brought the cursor to a moment with something to see.
            has_answer = self._has_opened or (time_ns >= 0 and (now.allocated_bytes or now.failure))
            return now, before, None if has_answer else reader.opening_ns()

        if self.now.usage is None:
            self.headline.set_lines([line("Reading the memory events…", "muted")])
        with suppress(Cancelled):
            now, before, opening_ns = await self._loader.run(read)
            self._has_opened = self._has_opened or now.usage is not None
            if opening_ns is not None and opening_ns != time_ns and self.display:
                self.post_message(Execute(f"goto time {opening_ns}"))
            else:
                self._draw(scene, now, before)

    def _draw(self, scene: Scene, now: MemoryMoment, before: MemoryMoment | None) -> None:
        trace = scene.trace
        time_ns = scene.moment.time_ns
        self.now = now
        self._picked = now.picked
        self.set_class(now.usage is None, "-nothing")
        self.set_class(now.blocks is None, "-totals")
        self._show_headline(trace, time_ns)
        since = f"Growth since {trace.when(max(self._marked_ns or 0, 0))}" if before else "Held"
        self.holders.set_titles(f"{since} by {now.grouping}", counted(sum(one.blocks for one in now.holders), "block"))
        self.holders.set_lines(memory_lines.holder_lines(trace, now, before))
        self.use.counts_events = self.addresses.counts_events = "memory_clock" in trace.meta
        self.use.show(now.usage, time_ns)
        if now.blocks and now.usage:
            self.map.show(trace, now.blocks, list(now.usage.layers))
            is_known = self._overview_for is now.blocks.axis
            self.addresses.show(self.addresses.overview if is_known else None, now.blocks.axis.length, time_ns)
            if not is_known:
                self._overview_for = now.blocks.axis
                self.run_worker(self._sample(now.blocks))
        self.on_resize()
        self.refresh_bindings()

    def _show_headline(self, trace: Trace, time_ns: int) -> None:
        now = self.now
        lines: list[Line] = memory_lines.headline(trace, now, time_ns) if now.usage else [line(_NOTHING, "muted")]
        if now.usage and now.blocks is None and self.is_roomy:
            lines.append(line(totals.NO_ADDRESSES, "muted"))
        self.headline.set_lines(lines)
        place = None
        if now.picked:
            place = "pinned host memory" if now.picked[0] is None else f"device {now.picked[0]}"
            ranks = {pool.get("rank") for pool in now.pools if pool["device"] == now.picked[0]} - {None}
            if ranks:
                place += f" of {ranks_text(cast(set[int], ranks))}"
        self.headline.set_titles(dotted(f"Memory at {trace.when(max(time_ns, 0))}" if now.usage else "Memory", place))

    def on_resize(self) -> None:
        self.headline.styles.height = min(max(self.headline.count, 1), _MOST_HEADLINE_ROWS) + 2
        pane_width = self.size.width // 2 - 3 if self.is_roomy else self.size.width - 3
        header, rows = memory_lines.pool_table(self.now.pools, pane_width)
        self.pools.set_header(header)
        self.pools.set_lines(rows)
        keys = [(pool["device"], pool["name"]) for pool in self.now.pools]
        if self.now.picked in keys:
            self.pools.highlight(keys.index(self.now.picked))
        if self.now.blocks:
            self.sizes.set_lines(memory_lines.free_size_lines(self.now.blocks, pane_width))

    async def _sample(self, blocks: Blocks) -> None:
        pools = [layout.pool for layout in blocks.layouts]
        with suppress(Cancelled):
            overview = await self._sampler.run(lambda _: picture.overview(blocks.history, pools, blocks.axis))
            self.addresses.show(overview, blocks.axis.length, self.addresses.now_ns)

    def on_pick_list_moved(self) -> None:
        if self.now.pools:
            pool = self.now.pools[self.pools.index]
            self._picked = pool["device"], pool["name"]
            self._reload()

    async def on_memory_map_opened(self, message: MemoryMap.Opened) -> None:
        blocks = self.map.blocks
        assert blocks
        allocation_id = int(blocks.history.events["life"][message.block]) if message.block >= 0 else None

        def describe(trace: Trace) -> list[Line]:
            if allocation_id:
                return memory_lines.life_lines(trace, allocation_id)
            return memory_lines.hole_lines(trace, blocks, message.address)

        try:
            lines = await self._opener.run(describe)
        except NpudbgError as error:
            self.post_message(Tell(str(error), True))
        else:
            self.app.push_screen(
                Dialog(f"Allocation {allocation_id}" if allocation_id else "Hole", lines), self._follow
            )

    def _follow(self, target: Go | None) -> None:
        if target:
            self.post_message(target)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "shift" and self.map.has_focus:
            return False
        if action == "turn":
            return self.now.usage is not None and not self.is_roomy
        if action in ("what_if", "ask"):
            return self.now.blocks is not None
        if action in ("group", "mark"):
            return bool(self.now.holders or self.now.blocks)
        return self.now.usage is not None or action not in ("shift", "peak")

    def action_shift(self, cells: int) -> None:
        self.use.shift(cells)

    def action_peak(self) -> None:
        if self.now.usage:
            self.post_message(Execute(f"goto time {self.now.usage.peak_ns}"))

    def action_group(self) -> None:
        self._grouping = GROUPINGS[(GROUPINGS.index(self.now.grouping) + 1) % len(GROUPINGS)]
        self.holders.highlight(0)
        self._reload()

    def action_turn(self) -> None:
        with_addresses = [self.use, self.map, self.pools, self.addresses, self.sizes]
        self.feature(with_addresses if self.now.blocks else [self.use, self.pools])

    def action_mark(self) -> None:
        if self.scene:
            self._marked_ns = self.scene.moment.time_ns if self._marked_ns is None else None
            self._reload()

    def action_what_if(self) -> None:
        self.post_message(Execute("what-if all"))

    def action_ask(self) -> None:
        self.post_message(Ask("what-if "))

    def copy_text(self) -> tuple[str, str] | None:
        if self.pools.has_focus:
            return self.pools.text, "the pools"
        return f"{self.headline.text}\n{self.holders.text}", "the holders"
