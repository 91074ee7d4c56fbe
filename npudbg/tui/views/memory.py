"""The Memory tab."""

from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.widget import Widget

from npudbg.analysis.memory import failures, picture, report, totals
from npudbg.analysis.memory.history import History, Pool, history_of, hole_sizes, live_blocks
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import counted, size
from npudbg.trace.queries.task_conditions import all_of, submitted_between
from npudbg.trace.queries.values import touches_range
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Moment
from npudbg.tui.keys import key
from npudbg.tui.messages import Ask, Execute, Go, Tell
from npudbg.tui.screens.dialogs import Dialog
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.memory_charts import AddressChart, UseChart
from npudbg.tui.widgets.memory_map import COLOURINGS, LINE_INKS, MemoryMap, Snapshot
from npudbg.tui.widgets.pane import Line, PickList, TextPane, line

_MOST_LINES, _MOST_USES = 200, 30


def _site(trace: Trace, text: str, stack_id: int | None, ink: str = "") -> Line:
    frames = trace.stack(stack_id)
    return line(
        f"{text} {trace.site(stack_id)}", ink, Go(None, frames[trace.telling_depth(stack_id)]) if frames else None
    )


def _life(trace: Trace, allocation_id: int) -> list[Line]:
    found = trace.allocation(allocation_id)
    facts = (
        f"{size(found.size_bytes)} requested, {size(found.actual_bytes)} taken at {found.address:#x} in {found.pool}"
    )
    owner = f"{found.name or 'unnamed'} {found.purpose}, context {found.context_id}, stream {found.stream}"
    lines = [line(facts, "strong"), line(owner.replace(", stream None", "").replace(", context None", ""), "muted")]
    lines.append(_site(trace, f"Allocated at {trace.when(found.alloc_ns)}, by", found.alloc_stack_id))
    freed = found.free_ns is not None
    ending = _site(trace, f"Freed at {trace.when(found.free_ns or 0)}, by", found.free_stack_id)
    lines.append(ending if freed else line("Never freed.", "warn"))
    overlaps = touches_range(found.address, found.address + found.size_bytes)
    where, parameters = all_of(overlaps, submitted_between(found.alloc_ns, found.free_ns or 1 << 62))
    uses = list(trace.tasks_from(Moment(found.alloc_ns, 0), True, where, parameters, limit=_MOST_USES + 1))
    for task in uses[:_MOST_USES]:
        lines.append(
            line(f"  used by task {task.id} {trace.plan_of(task).title}, {trace.site(task.stack_id)}", "", Go(task.id))
        )
    lines += [line("  and by later tasks" if uses else "  used by no task", "muted")] * (
        not 0 < len(uses) <= _MOST_USES
    )
    return lines


def _hole(trace: Trace, now: Snapshot, address: int) -> list[Line]:
    for layout in now.layouts:
        at = int(np.searchsorted(layout.holes[1], address, "right"))
        if at < len(layout.holes[0]) and layout.holes[0][at] <= address:
            start, stop = (edge[at : at + 1] for edge in layout.holes)
            lines = [line(f"{size(stop[0] - start[0])} free at {start[0]:#x} in {layout.pool.name}", "strong")]
            for block in failures.pins(now.history, layout, start, stop):
                side = "below" if now.history.address[block] < start[0] else "above"
                lines.append(
                    _site(
                        trace,
                        f"Pinned {side} by {size(now.history.size[block])} from",
                        int(now.history.events["stack"][block]),
                    )
                )
            return lines if len(lines) > 1 else [*lines, line("No block pins it: all of it can go back to the device.")]
    return [line("No pool has reserved these addresses.")]


def _free_sizes(holes: np.ndarray[Any, Any], width: int) -> list[Line]:
    """Free bytes by the size of the hole that they are in, in steps of four."""
    classes = (np.log2(np.maximum(holes, 1)) // 2).astype(int)
    counts, totals, lines = np.bincount(classes), np.bincount(classes, holes), []
    for at in np.flatnonzero(counts)[::-1]:
        bar = "█" * max(int(totals[at] / totals.max() * max(width - 30, 1)), 1)
        lines.append(
            Line(
                [(f"≥{size(4 ** int(at)):>8} ", "muted"), (bar, "vector")],
                [(f" {counts[at]:,}× {size(totals[at]):>9}", "")],
            )
        )
    return lines or [line("No pool has a hole.", "muted")]


class MemoryView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("full_stop", "event(True)", "Go to the next memory event", "event", ",/."),
        key("comma", "event(False)", "Go to the previous memory event"),
        key("P", "peak", "Go to the peak of use", "peak"),
        key("v", "turn", "Show the next chart, where not all fit", "chart"),
        key("w", "zoom(True)", "Zoom the map in", "zoom", "w/s"),
        key("s", "zoom(False)", "Zoom the map out, up to the whole device"),
        key("a", "pan(-1)", "Pan the map to lower addresses"),
        key("d", "pan(1)", "Pan the map to higher addresses"),
        key("f", "fit", "Fit all that was ever reserved into the map"),
        key("t", "colour", "Colour the map by state, age, purpose or line", "colour"),
        key("g", "mark", "Mark this moment to see growth by line since it, or drop the mark", "growth"),
        key("i", "what_if", "Compare allocators on the recorded requests", "what-if"),
        key("I", "ask", "Try one allocator, with options"),
    ]
    leading_keys = ("event", "peak", "block", "chart", "what-if")

    def __init__(self, session: Session) -> None:
        super().__init__(session, "memory")
        self.pools, self.map = PickList("Pools", wrap=False), MemoryMap()
        self.use, self.addresses = UseChart("Use"), AddressChart("Address against time")
        self.lines, self.sizes = TextPane("Live bytes by line", wrap=False), TextPane("Free sizes", wrap=False)
        self.charts: list[Widget] = [self.use, self.addresses, self.lines, self.sizes]
        self.why_not = TextPane(id="why-not")
        self.scene: Scene | None = None
        self.history: History | None = None
        self._marked_ns: int | None = None
        self._axes: dict[object, picture.Axis] = {}
        self._overview_for: object = None
        self._loader, self._sampler, self._opener = (session.background() for _ in range(3))

    def compose(self) -> ComposeResult:
        yield self.pools
        yield self.why_not
        yield self.map
        self.use.add_class("-current")
        yield Container(*self.charts, id="charts")

    def first_focus(self) -> Widget:
        return self.map

    def show(self, scene: Scene) -> None:
        self.scene = scene
        self.run_worker(self._show(scene))

    def on_pick_list_moved(self) -> None:
        if self.scene:
            self.show(self.scene)

    def _snapshot(self, history: History, pool: Pool, time_ns: int) -> Snapshot:
        shown = [pool] if pool.is_nested else [p for p in history.pools if p.device == pool.device and not p.is_nested]
        key = id(history), len(history.events), *shown
        if key not in self._axes:
            self._axes = {key: picture.Axis(history, [p.id for p in shown])}
        layouts = [history.layout(one, history.count_at(time_ns)) for one in shown]
        return Snapshot(
            history, self._axes[key], layouts, history.count_at(time_ns), history.by_stack(live_blocks(layouts))
        )

    async def _show(self, scene: Scene) -> None:
        row, time_ns, marked = max(self.pools.index - 1, 0), scene.moment.time_ns, self._marked_ns

        def load(trace: Trace) -> tuple[Snapshot, Snapshot | None, list[dict[str, Any]]] | None:
            history = history_of(trace)
            if not any(pool.has_addresses for pool in history.pools):
                return None
            pool = history.pools[min(row, len(history.pools) - 1)]
            now = self._snapshot(history, pool, time_ns)
            known = {layout.pool: layout for layout in now.layouts}
            rows = [history.describe(known.get(p) or history.layout(p, now.count)) for p in history.pools]
            return now, None if marked is None else self._snapshot(history, pool, marked), rows

        try:
            loaded = await self._loader.run(load)
        except Cancelled:
            return
        if loaded is None:
            await self._show_totals(scene, row)
            return
        now, before, rows = loaded
        self.history = now.history
        self.set_class(False, "-totals")
        self._show_pools(
            scene,
            rows,
            f"{now.count:,} of {len(now.history.events):,} events" if now.count else "nothing yet: P goes to the peak",
        )
        self.map.show(scene.trace, now)
        self._show_lines(scene.trace, now, before)
        self.sizes.set_lines(_free_sizes(hole_sizes(now.layouts), self.sizes.size.width or 60))
        for chart in (self.use, self.addresses):
            chart.show(chart.overview if self._overview_for is now.axis else None, time_ns)
        if self._overview_for is not now.axis:
            self._overview_for = now.axis
            self.run_worker(self._sample(now))

    async def _show_totals(self, scene: Scene, row: int) -> None:
        def load(trace: Trace) -> tuple[list[dict[str, Any]], picture.Overview | None]:
            pools = totals.pools_at(trace, scene.moment.time_ns)
            return pools, totals.overview(trace, pools[min(row, len(pools) - 1)]) if pools else None

        with suppress(Cancelled):
            pools, overview = await self._loader.run(load)
            self.set_class(True, "-totals")
            self._show_pools(scene, pools, "P goes to the peak" * bool(pools))
            self.use.show(overview, scene.moment.time_ns)
            self.use.set_class(not pools, "-empty")
            nothing = "No allocation is on record. Open a memory snapshot, or try `npudbg demo fragmentation`."
            self.why_not.set_lines([line(totals.NO_ADDRESSES if pools else nothing, "muted")])
            if self.map.has_focus:
                self.pools.focus()

    async def _sample(self, now: Snapshot) -> None:
        try:
            pools = [layout.pool for layout in now.layouts]
            overview = await self._sampler.run(lambda _: picture.overview(now.history, pools, now.axis))
        except Cancelled:
            return
        for chart in (self.use, self.addresses):
            chart.show(overview, chart.now_ns)

    def _show_pools(self, scene: Scene, rows: list[dict[str, Any]], hint: str) -> None:
        minor = () if self.size.width >= 110 else ("requested", "peak")
        columns = {title: key for title, key in report.POOL_COLUMNS.items() if title not in minor}

        def cells(texts: list[str], ink: str) -> list[tuple[str, str]]:
            return [
                (f"  {text:>{max(len(title), 5 if title == 'frag' else 9)}}", ink)
                for text, title in zip(texts, columns, strict=True)
            ]

        lines = [Line([("pool", "muted")], cells(list(columns), "muted"))]
        for pool in rows:
            texts = [report.pool_cell(pool, key) for key in columns.values()]
            lines.append(Line([(report.pool_name(pool), "")], cells(texts, "" if pool["reserved_bytes"] else "muted")))
        self.pools.set_lines(lines)
        self.pools.highlight(max(self.pools.index, 1))
        self.pools.styles.max_height = min(len(lines), max(self.size.height // 4, 3)) + 2
        self.pools.set_titles(f"Pools at {scene.trace.when(max(scene.moment.time_ns, 0))}", hint)

    def _show_lines(self, trace: Trace, now: Snapshot, before: Snapshot | None) -> None:
        old = {stack: (count, total) for stack, count, total in before.stacks} if before else {}
        new = {stack: (count, total) for stack, count, total in now.stacks}
        inks = dict(zip(new, LINE_INKS, strict=False))
        changes = [
            (s, *(a - b for a, b in zip(new.get(s, (0, 0)), old.get(s, (0, 0)), strict=True))) for s in new | old
        ]
        lines = []
        for stack, count, total in sorted((c for c in changes if c[1] or c[2]), key=lambda c: -abs(c[2]))[:_MOST_LINES]:
            sign = ("+" if total >= 0 else "−") * bool(before)
            right = [(f" {sign}{abs(count):,}× ", "muted"), (f"{sign + size(abs(total)):>10}", "")]
            site = _site(trace, "█", stack)
            lines.append(site._replace(spans=[("█ ", inks.get(stack, "host")), (trace.site(stack), "")], right=right))
        self.lines.set_titles(
            f"Growth since {trace.when(max(self._marked_ns or 0, 0))}" if before else "Live bytes by line",
            counted(len(changes), "line"),
        )
        self.lines.set_lines(
            lines or [line("No change. Move the cursor." if before else "Nothing is allocated.", "muted")]
        )

    async def on_memory_map_opened(self, message: MemoryMap.Opened) -> None:
        now = self.map.snapshot
        assert now
        life = int(now.history.events["life"][message.block]) if message.block >= 0 else None
        try:
            lines = await self._opener.run(lambda t: _life(t, life) if life else _hole(t, now, message.address))
        except NpudbgError as error:
            self.post_message(Tell(str(error), True))
        else:
            self.app.push_screen(Dialog(f"Allocation {life}" if life else "Hole", lines), self._follow)

    def _follow(self, target: Go | None) -> None:
        if target:
            self.post_message(target)

    def action_event(self, forward: bool) -> None:
        if self.history and self.scene:
            times, now = self.history.time, self.scene.moment.time_ns
            at = self.history.count_at(now) if forward else int(np.searchsorted(times, now)) - 1
            if at < len(times):
                self.post_message(Execute(f"goto time {times[at]}" if at >= 0 else "goto start"))

    def action_peak(self) -> None:
        if self.use.overview:
            self.post_message(Execute(f"goto time {self.use.overview.peak_ns}"))

    def _feature(self, chart: Widget) -> None:
        for other in self.charts:
            other.set_class(other is chart, "-current")
        if self.screen.focused in self.charts:
            chart.focus()

    def action_turn(self) -> None:
        at = next(at for at, chart in enumerate(self.charts) if chart.has_class("-current"))
        self._feature(self.charts[(at + 1) % len(self.charts)])

    def action_zoom(self, inwards: bool) -> None:
        self.map.zoom(inwards)

    def action_pan(self, rows: int) -> None:
        self.map.pan(rows)

    def action_fit(self) -> None:
        self.map.view = None
        self.map.redraw()

    def action_colour(self) -> None:
        self.map.colouring = (self.map.colouring + 1) % len(COLOURINGS)
        self.map.redraw()

    def action_mark(self) -> None:
        if self.scene:
            self._marked_ns = self.scene.moment.time_ns if self._marked_ns is None else None
            self._feature(self.lines)
            self.show(self.scene)

    def action_what_if(self) -> None:
        self.post_message(Execute("what-if all"))

    def action_ask(self) -> None:
        self.post_message(Ask("what-if "))

    def copy_text(self) -> tuple[str, str] | None:
        return self.pools.text, "the pools"
