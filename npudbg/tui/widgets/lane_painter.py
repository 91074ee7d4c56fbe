"""Paints the timeline's lanes into cells. The work depends on the number of cells, and not on the trace."""

from collections.abc import Callable
from itertools import groupby

from rich.cells import cell_len

from npudbg.analysis import timeline
from npudbg.analysis.structure import Scope
from npudbg.analysis.timeline import StreamLane, Window
from npudbg.text import duration, plain
from npudbg.trace.queries.task_conditions import matching
from npudbg.trace.reader import Trace
from npudbg.trace.rows import REQUESTS_THREAD, WORK_KINDS, Task
from npudbg.tui.session import Scene
from npudbg.tui.widgets.cells import Cells, paint_area
from npudbg.tui.widgets.lanes import Lane
from npudbg.tui.widgets.lines import PHASE_INKS, alternating, plan_ink, shorter_names

_REQUEST_INKS = {"batched": "warn", "run": "ok", "failed": "fail"}
_WAITING_CALLS = ("synchronize", "process_report", "stop_thread")
_PAINT_ORDER = {"wait": 0, "callback": 0, "record": 1, "control": 1}
"""Waits and records go under the work that shares a cell with them."""
_IMPORTANCE = {"kernel": 3, "wait": 1, "record": 1}
_NARROWEST_BAR_AMONG_MANY = 3
_MOST_THREADS_MERGED = 8
_MOST_TASKS_IN_A_SHADED_CELL = 4


def task_cells(trace: Trace, window: Window, task: Task) -> range:
    return window.cover(task.start_ns or 0, trace.extent[1] if task.end_ns is None else task.end_ns)


def paint_task(rows: list[Cells], trace: Trace, window: Window, task: Task, ink: str | None = None) -> None:
    """Paint one task over the rows of a lane. Its name goes into the first row, and more about it into the others."""
    covered = task_cells(trace, window, task)
    if not covered:
        return
    launch = trace.launch(task.launch_id)
    plan = launch.plan
    if plan.kind in ("wait", "callback"):
        rows[-1].fill(covered, "·", ink or "warn")
        names = [f" {plan.name} ", f" {plan.name.rpartition(' ')[2]} "]
        rows[-1].label(
            covered[1:-1], [name for name in names if cell_len(name) <= len(covered) - 2], ink or "warn", True
        )
    elif plan.resource is None and plan.kind != "collective":
        rows[-1].put(covered[-1], "◆" if plan.kind == "record" else "◇", ink or "strong")
    elif len(covered) == 1 and 2 * (task.duration_ns or 0) * window.cells < window.span_ns:
        for row in rows:  # A whole cell would make the task look several times as long as it was.
            row.put(covered[0], "▍", ink or plan_ink(plan))
    else:
        ink = ink or alternating(plan_ink(plan), task.position)
        took = "dropped" if task.status == "dropped" else duration(task.duration_ns or 0)
        rows[0].bar(covered, ink, [plan.title.rpartition("::")[2]])
        for row, fact in zip(rows[1:], (took, launch.node or ""), strict=False):
            is_named = rows[0].glyphs[covered[:2][-1]] not in " ▏"
            row.bar(covered, ink, [fact] if is_named and cell_len(fact) < len(covered) else [])
    for row in rows:
        row.tasks[covered.start : covered.stop] = [task] * len(covered)


class LanePainter:
    """Paints the lanes of one scene in one window, and keeps them, since a step changes only what is drawn on top."""

    def __init__(self, scene: Scene, window: Window) -> None:
        self.scene = scene
        self.trace = scene.trace
        self.window = window
        self.peak_bytes: dict[int, int] = {}
        """For each device whose memory was painted, the most that is allocated in view."""
        self._streams: dict[int, StreamLane] = {}
        self._waits: dict[int, list[Task]] = {}
        self._scopes: dict[int, Scope] = {}
        self._painted: dict[Lane, list[Cells]] = {}

    def rows(self, lane: Lane) -> list[Cells]:
        if lane not in self._painted:
            rows = self._painted[lane] = [Cells(self.window.cells) for _ in range(lane.rows)]
            getattr(self, f"_paint_{lane.kind}")(rows, lane)
        return self._painted[lane]

    def _stream(self, stream_id: int) -> StreamLane:
        if stream_id not in self._streams:
            self._streams[stream_id] = timeline.stream_lane(self.trace, stream_id, self.window)
        return self._streams[stream_id]

    def waits(self, stream_id: int) -> list[Task]:
        """Return the waits in view that may get an arrow. In a dense lane those are only the wide ones."""
        if stream_id not in self._waits:
            found = self._stream(stream_id)
            tasks = found.tasks if found.load is None else self._wide(found.tasks)
            self._waits[stream_id] = [task for task in tasks if self.trace.plan_of(task).kind == "wait"]
        return self._waits[stream_id]

    def _wide(self, tasks: list[Task]) -> list[Task]:
        """Return those of the tasks that are wide enough for a bar in a dense lane."""
        cell_ns = self.window.span_ns // self.window.cells
        long = [task for task in tasks if task.end_ns is None or task.end_ns - (task.start_ns or 0) > cell_ns]
        return [task for task in long if len(task_cells(self.trace, self.window, task)) >= _NARROWEST_BAR_AMONG_MANY]

    def _bright(self, ids: list[int]) -> set[int]:
        """Return those of the tasks that the search matches, and that lie on the critical path if that is lit."""
        bright = matching(self.trace, self.scene.filter, ids)
        return bright & self.scene.lit if self.scene.lit else bright

    def _paint_stream(self, rows: list[Cells], lane: Lane) -> None:
        found = self._stream(lane.key)
        ids = [task.id for task in found.tasks]
        bright = self._bright(ids)
        if found.load is None:
            self._paint_each(rows, found.tasks, bright)
        else:
            self._paint_load(rows, found, bright)
        at_breakpoints = matching(self.trace, self.scene.stops, ids)
        for task in found.tasks:
            if task.id in at_breakpoints and (covered := task_cells(self.trace, self.window, task)):
                rows[0].put(covered[0], "●", "fail")

    def _paint_each(self, rows: list[Cells], tasks: list[Task], bright: set[int]) -> None:
        trace = self.trace

        def order(task: Task) -> tuple[bool, int, int]:
            """Of tasks that share a cell, a match of the search shows, and else the longest."""
            return task.id in bright, _PAINT_ORDER.get(trace.plan_of(task).kind, 2), task.duration_ns or 0

        for task in sorted(tasks, key=order):
            paint_task(rows, trace, self.window, task, None if task.id in bright else "muted second")
        for task in tasks:
            if trace.plan_of(task).kind == "record":  # A wide bar can spare a cell for it.
                cell = self.window.cell_before(task.moment.time_ns)
                under = rows[-1].tasks[cell] if 0 <= cell < self.window.cells else None
                if under and len(task_cells(trace, self.window, under)) > _NARROWEST_BAR_AMONG_MANY:
                    paint_task(rows, trace, self.window, task, None if task.id in bright else "muted")

    def _paint_load(self, rows: list[Cells], found: StreamLane, bright: set[int]) -> None:
        """Where tasks outnumber cells, only the wide ones are drawn. Other cells show how busy the stream was."""
        inks = {}
        under_cell = rows[0].tasks
        for row in rows:
            row.tasks = under_cell
        # Shades keep neighbours apart, until so many tasks share a cell that they would only be noise.
        in_view = found.tasks[-1].position - found.tasks[0].position if found.tasks else 0
        has_shades = in_view <= _MOST_TASKS_IN_A_SHADED_CELL * self.window.cells
        plans = {task.launch_id: self.trace.plan_of(task) for task in found.tasks}
        work_inks = {launch_id: plan_ink(plan) for launch_id, plan in plans.items() if plan.kind in WORK_KINDS}
        for number, task in enumerate(found.tasks):
            covered = task_cells(self.trace, self.window, task)
            for cell in covered:
                under_cell[cell] = task
            if covered and (ink := work_inks.get(task.launch_id)):
                ink = alternating(ink, number) if has_shades else ink
                inks[covered.start] = ink if task.id in bright else "muted second"
        ink = next(iter(inks.values()), "muted")
        cell_inks = []
        for cell in range(self.window.cells):
            ink = inks.get(cell, ink)
            cell_inks.append(ink)
        paint_area(rows, found.load or (), cell_inks)
        for task in self._wide(found.tasks):
            paint_task(rows, self.trace, self.window, task, None if task.id in bright else "muted second")

    def _paint_device(self, rows: list[Cells], lane: Lane) -> None:
        """Merge a device's streams: kernels go over copies and collectives, and those over waits."""
        best = [0] * self.window.cells
        for stream in self.trace.streams.values():
            if stream.device != lane.key:
                continue
            own = self.rows(Lane("stream", stream.id, "", rows=lane.rows))
            for cell, task in enumerate(own[-1].tasks):
                importance = _IMPORTANCE.get(self.trace.plan_of(task).kind, 2) if task else 2
                if own[-1].inks[cell] and importance > best[cell]:
                    best[cell] = importance
                    for row, source in zip(rows, own, strict=True):
                        glyph = source.glyphs[cell]
                        row.put(cell, glyph if cell_len(glyph) == 1 else " ", source.inks[cell])
                        row.tasks[cell] = task

    def _paint_engine(self, rows: list[Cells], lane: Lane) -> None:
        """Paint the tasks that held an engine of one kind, from all the streams of a device."""
        tasks = [
            task
            for stream in self.trace.streams.values()
            if stream.device == lane.key
            for task in self._stream(stream.id).tasks
            if self.trace.plan_of(task).resource == lane.engine
        ]
        self._paint_each(rows, tasks, self._bright([task.id for task in tasks]))

    def _scope(self, task: Task) -> Scope:
        if task.id not in self._scopes:
            self._scopes[task.id] = self.scene.structure.scope_of(self.trace, task)
        return self._scopes[task.id]

    def _paint_runs(
        self, row: Cells, stream_id: int, path_of: Callable[[Task], tuple[str, ...]], inks: dict[str, str]
    ) -> None:
        """Paint one bar over each run of tasks with the same path, named after the path's last part."""
        tasks = [task for task in self._stream(stream_id).tasks if self.trace.plan_of(task).kind in WORK_KINDS]
        for number, (path, run) in enumerate(groupby(tasks, path_of)):
            first, *others = run
            last = others[-1] if others else first
            covered = self.window.cover(first.start_ns or 0, last.end_ns or self.trace.extent[1])
            if path and covered:
                row.bar(covered, inks.get(path[-1]) or alternating("host", number), shorter_names(path[-1]))
                row.tasks[covered.start : covered.stop] = [first] * len(covered)

    def _paint_steps(self, rows: list[Cells], lane: Lane) -> None:
        def name(task: Task) -> tuple[str, ...]:
            step = self.scene.structure.step_at(task.submit_ns)
            return (f"step {step.number}",) if step else ()

        self._paint_runs(rows[0], lane.key, name, {})

    def _paint_phases(self, rows: list[Cells], lane: Lane) -> None:
        def name(task: Task) -> tuple[str, ...]:
            phase = self._scope(task).phase
            return (phase,) if phase else ()

        self._paint_runs(rows[0], lane.key, name, PHASE_INKS)

    def _paint_modules(self, rows: list[Cells], lane: Lane) -> None:
        def path(task: Task) -> tuple[str, ...]:
            modules = self._scope(task).modules
            return modules[: lane.depth + 1] if len(modules) > lane.depth else ()

        self._paint_runs(rows[0], lane.key, path, {})

    def _paint_calls(self, row: Cells, thread_id: int, with_names: bool = True) -> None:
        for call in timeline.host_lane(self.trace, thread_id, self.window):
            covered = self.window.cover(call.start_ns, self.trace.extent[1] if call.end_ns is None else call.end_ns)
            name = self.trace.name(call.name_id).rpartition(".")[2].rpartition("@")[2].rpartition("::")[2]
            waits = any(word in name.lower() for word in _WAITING_CALLS)
            is_timeout = waits and "report" in name  # A thread that polls for callbacks fails all the time.
            ink = "fail" if call.result and not is_timeout else "host"
            if waits and len(covered) > 1:
                row.fill(covered, "░", ink)
            elif covered and call.start_ns >= self.window.start_ns:
                row.put(covered[0], "▏", ink)
            if with_names:
                row.label(covered[1:], [f" {name} ", name], ink, centred=waits)

    def _paint_host(self, rows: list[Cells], lane: Lane) -> None:
        self._paint_calls(rows[0], lane.key)

    def _paint_hosts(self, rows: list[Cells], _: Lane) -> None:
        """Merge the calls of the first threads. The main thread goes on top, and only its calls are named."""
        threads = [thread for thread in self.trace.threads.values() if thread.name != REQUESTS_THREAD]
        for thread in reversed(threads[:_MOST_THREADS_MERGED]):
            self._paint_calls(rows[0], thread.id, with_names=thread is threads[0])

    def _paint_spans(self, rows: list[Cells], lane: Lane) -> None:
        row = rows[0]
        for number, span in reversed(
            list(enumerate(timeline.span_lane(self.trace, lane.key, lane.depth, self.window)))
        ):
            covered = self.window.cover(span.start_ns, self.trace.extent[1] if span.end_ns is None else span.end_ns)
            name = plain(span.name)
            if len(covered) > 1:
                ink = _REQUEST_INKS.get(name.rpartition(" ")[2], "host") if span.kind == "request" else "host"
                row.bar(covered, alternating(ink, number), [name, name.rpartition("::")[2].rpartition("@")[2]])
            elif covered and span.kind in ("mark", "log"):
                row.put(covered[0], "▾", "host")
                if row.is_blank(range(covered.stop, covered.stop + cell_len(name) + 1)):
                    row.write(covered.stop, name, "host")
            elif covered:
                row.put(covered[0], "▍", "host")

    def _paint_executions(self, rows: list[Cells], lane: Lane) -> None:
        """Paint a bracket over the tasks of each run of a model."""
        row = rows[0]
        for execution in timeline.execution_lane(self.trace, lane.key, self.window):
            covered = self.window.cover(execution.start_ns or 0, execution.end_ns or 0)
            ink = "fail" if execution.failed_task_id else "host"
            row.fill(covered, "─" if len(covered) > 1 else "╷", ink)
            if len(covered) > 1:
                row.put(covered[0], "╭", ink)
                row.put(covered[-1], "╮", ink)
                row.label(covered[1:-1], [execution.title, f"#{execution.number}"], ink, centred=True)

    def _paint_collectives(self, rows: list[Cells], lane: Lane) -> None:
        for number, name, start_ns, end_ns in timeline.collective_lane(self.trace, lane.key, self.window):
            for row, text in zip(rows, (name, duration(end_ns - start_ns)), strict=False):
                row.bar(self.window.cover(start_ns, end_ns), alternating("warn", number), [text])

    def _paint_memory(self, rows: list[Cells], lane: Lane) -> None:
        levels = timeline.memory_lane(self.trace, lane.key, self.window)
        peak = self.peak_bytes[lane.key] = max(levels)
        last_cell = self.window.cell_of(self.trace.extent[1])
        shares = [0.9 * level / peak if level > 0 and cell <= last_cell else 0 for cell, level in enumerate(levels)]
        paint_area(rows, shares, ["muted second"] * len(shares))
