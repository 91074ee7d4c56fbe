"""Paints the timeline's lanes into cells."""

from typing import NamedTuple

from rich.cells import cell_len

from npudbg.analysis import timeline
from npudbg.analysis.timeline import Window
from npudbg.text import plain, size, time_unit
from npudbg.trace.queries import lanes as lane_queries
from npudbg.trace.queries.task_conditions import matching
from npudbg.trace.reader import Trace
from npudbg.trace.rows import REQUESTS_THREAD, Task
from npudbg.tui.session import Scene
from npudbg.tui.widgets.pane import Span, cut, plan_ink

LEVELS = " ▁▂▃▄▅▆▇█"
_MOST_SPAN_ROWS, _MOST_REQUEST_ROWS = 3, 16
_PHASE_INKS = {"batched": "warn", "run": "ok", "failed": "fail"}
# Waits go under the work that shares a cell with them, and records over it only if it is wide.
_LAYERS = {"wait": 0, "callback": 0, "record": 1, "control": 1}
_WAITING_CALLS = ("synchronize", "process_report", "stop_thread")


class Lane(NamedTuple):
    kind: str
    """host, spans, executions, stream, device (folded), collectives or memory."""
    key: int
    label: str
    depth: int = 0


def folded(trace: Trace, lanes: list[Lane], open_device: int | None, thread_id: int | None) -> list[Lane]:
    """One lane for each device but the open one, and of the hosts only the first and this one."""
    found: dict[Lane, None] = {}
    threads = {next(iter(trace.threads), 0), thread_id}
    for lane in lanes:
        device = trace.stream(lane.key).device if lane.kind in ("stream", "executions") else lane.key
        if lane.kind in ("host", "spans"):
            found |= {lane: None} if lane.key in threads or trace.threads[lane.key].name == REQUESTS_THREAD else {}
        elif device == open_device:
            found[lane] = None
        elif lane.kind != "memory":
            found[Lane("device", device, f"▸ device {device}")] = None
    return list(found)


def lanes_of(trace: Trace) -> list[Lane]:
    lanes, requests = [], []
    for thread in trace.threads.values():
        depths = timeline.span_depths(trace, thread.id)
        if thread.name == REQUESTS_THREAD:
            requests = [
                Lane("spans", thread.id, "requests" * (n == 0), n) for n in range(min(depths, _MOST_REQUEST_ROWS))
            ]
            continue
        lanes.append(Lane("host", thread.id, "host" if thread.id == 0 else thread.name))
        lanes += [Lane("spans", thread.id, "  spans", depth) for depth in range(min(depths, _MOST_SPAN_ROWS))]
    for stream_id in trace.streams:
        lanes += [Lane("executions", stream_id, "model")] * timeline.has_executions(trace, stream_id)
        lanes.append(Lane("stream", stream_id, trace.stream_name(stream_id)))
    devices = sorted({stream.device for stream in trace.streams.values()})
    if trace.is_imported:
        for device in lane_queries.devices_with_whole_collectives(trace):
            lanes.append(Lane("collectives", device, f"d{device} comm" if devices[1:] else "communication"))
        devices = [] if "memory_clock" in trace.meta else lane_queries.devices_with_pools(trace)
    memory = [Lane("memory", device, f"d{device} HBM" if devices != [0] else "HBM") for device in devices]
    return lanes + requests + memory


class Cells:
    """One row of the plot. The cell after a wide character is empty."""

    def __init__(self, count: int) -> None:
        self.glyphs, self.inks = [" "] * count, [""] * count
        self.tasks: list[Task | None] = [None] * count

    def put(self, cell: int, glyph: str, ink: str) -> None:
        if 0 <= cell < len(self.glyphs):
            if self.glyphs[cell] == "":
                self.glyphs[cell - 1] = " "
            if self.glyphs[cell + 1 : cell + 2] == [""]:
                self.glyphs[cell + 1] = " "
            self.glyphs[cell], self.inks[cell] = glyph, ink

    def fill(self, cells: range, glyph: str, ink: str) -> None:
        for cell in cells:
            self.put(cell, glyph, ink)

    def write(self, cell: int, text: str, ink: str) -> None:
        for glyph in text:
            width = cell_len(glyph)
            if width and cell >= 0 and cell + width <= len(self.glyphs):
                self.fill(range(cell, cell + width), " ", ink)
                self.glyphs[cell : cell + width] = [glyph, ""][:width]
            cell += width

    def label(self, cells: range, text: str, ink: str, margin: int = 0) -> None:
        room, text = len(cells) - 2 * margin, plain(text)
        if room >= min(3, len(text)):
            text = cut(text, room) if room > 5 or not text.isascii() else text[:room]
            self.write(cells.start + (len(cells) - cell_len(text)) // 2, text, ink)

    def is_blank(self, cells: range) -> bool:
        return cells.stop <= len(self.glyphs) and all(self.glyphs[c] == " " and not self.inks[c] for c in cells)

    def copy(self) -> "Cells":
        twin = Cells(0)
        twin.glyphs, twin.inks, twin.tasks = self.glyphs[:], self.inks[:], self.tasks
        return twin

    def spans(self) -> list[Span]:
        runs: list[Span] = []
        for glyph, ink in zip(self.glyphs, self.inks, strict=True):
            if runs and runs[-1][1] == ink:
                runs[-1] = runs[-1][0] + glyph, ink
            else:
                runs.append((glyph, ink))
        return runs


def axis(window: Window) -> Cells:
    cells = Cells(window.cells)
    wanted = max(window.span_ns * 14 // window.cells, 1)
    step = next(m * 10**e for e in range(20) for m in (1, 2, 5) if m * 10**e >= wanted)
    scale, unit = time_unit(max(window.end_ns, 1))
    digits = max(len(str(scale)) - len(str(step)), 0)
    for time_ns in range(max(-(-window.start_ns // step), 0) * step, window.end_ns, step):
        text, cell = f"╷{time_ns / scale:.{digits}f} {unit}", window.cell_of(time_ns)
        if cells.is_blank(range(cell, cell + len(text))):
            cells.write(cell, text, "muted")
    return cells


def task_cells(window: Window, task: Task, now_ns: int) -> range:
    return window.cover(task.start_ns or 0, now_ns if task.end_ns is None else task.end_ns)


def paint_task(cells: Cells, trace: Trace, window: Window, task: Task, ink: str | None = None) -> None:
    launch, covered = trace.launch(task.launch_id), task_cells(window, task, trace.extent[1])
    plan, second = launch.plan, " second" * (task.position % 2)
    if not covered:
        return
    if plan.kind in ("wait", "callback"):
        cells.fill(covered, "·", ink or "warn")
        name = plan.name if len(covered) > len(plan.name) + 3 else plan.name.rpartition(" ")[2]
        cells.label(covered, f" {name} " if len(covered) > len(name) + 3 else "", ink or "warn", 1)
    elif plan.resource is None and plan.kind != "collective":
        cells.put(covered[-1], "◆" if plan.kind == "record" else "◇", ink or "strong")
    else:
        bar = f"{ink} bar" if ink else f"{plan_ink(plan)} bar{second}"
        cells.fill(covered, " " if task.status != "dropped" else "╱", bar)
        cells.label(covered, plan.title.rpartition("::")[2], bar)
    cells.tasks[covered.start : covered.stop] = [task] * len(covered)


def _paint_load(cells: Cells, trace: Trace, window: Window, lane: timeline.StreamLane, kept: set[int]) -> None:
    """Where tasks outnumber cells, only the wide ones are drawn. Other cells show how busy the stream was."""
    inks, wide = {}, []
    for task in lane.tasks:
        covered, plan = task_cells(window, task, 0), trace.plan_of(task)
        if len(covered) >= 3:
            wide.append(task)
        elif covered:
            cells.tasks[covered.start : covered.stop] = [task] * len(covered)
        if covered and plan.kind not in _LAYERS:
            inks[covered.start] = plan_ink(plan) if task.id in kept else "muted"
    ink = next(iter(inks.values()), "muted")
    for cell, load in enumerate(lane.load or ()):
        ink = inks.get(cell, ink)
        if load > 0:
            cells.glyphs[cell], cells.inks[cell] = LEVELS[round(load * 8) or 1], ink
    for task in wide:
        paint_task(cells, trace, window, task, None if task.id in kept else "muted")


def paint_stream(scene: Scene, stream_id: int, window: Window) -> tuple[Cells, list[Task]]:
    """Also returns the waits in view, for their arrows."""
    trace, cells = scene.trace, Cells(window.cells)
    lane = timeline.stream_lane(trace, stream_id, window)
    ids = [task.id for task in lane.tasks]
    kept, marked = matching(trace, scene.filter, ids), matching(trace, scene.stops, ids)
    kept = {task_id for task_id in kept if not scene.lit or task_id in scene.lit}
    if lane.load is None:
        for task in sorted(lane.tasks, key=lambda task: _LAYERS.get(trace.plan_of(task).kind, 2)):
            paint_task(cells, trace, window, task, None if task.id in kept else "muted")
        for task in (task for task in lane.tasks if trace.plan_of(task).kind == "record"):
            cell = window.cell_before(task.moment.time_ns)
            under = cells.tasks[cell] if 0 <= cell < window.cells else None
            if under and len(task_cells(window, under, 0)) > 3:
                paint_task(cells, trace, window, task, None if task.id in kept else "muted")
    else:
        _paint_load(cells, trace, window, lane, kept)
    for task in (task for task in lane.tasks if task.id in marked):
        for cell in task_cells(window, task, trace.extent[1])[:1]:
            cells.put(cell, "●", "fail")
    waits = [t for t in lane.tasks if t.cause_id and trace.plan_of(t).kind == "wait"] if lane.load is None else []
    return cells, waits


def paint_device(scene: Scene, device: int, window: Window) -> Cells:
    """All its streams in one row: kernels over copies and collectives, and those over waits."""
    trace, cells, depths = scene.trace, Cells(window.cells), [0] * window.cells
    for stream in (stream for stream in trace.streams.values() if stream.device == device):
        own = paint_stream(scene, stream.id, window)[0]
        for cell, (glyph, ink, task) in enumerate(zip(own.glyphs, own.inks, own.tasks, strict=True)):
            kind = trace.plan_of(task).kind if task else "copy"
            depth = {"kernel": 3, "wait": 1, "record": 1}.get(kind, 2) * bool(ink)
            if depth > depths[cell]:
                cells.put(cell, glyph if cell_len(glyph) == 1 else " ", ink)
                cells.tasks[cell], depths[cell] = task, depth
    return cells


def paint_host(trace: Trace, thread_id: int, window: Window) -> Cells:
    cells = Cells(window.cells)
    for call in timeline.host_lane(trace, thread_id, window):
        covered = window.cover(call.start_ns, trace.extent[1] if call.end_ns is None else call.end_ns)
        name = trace.name(call.name_id).rpartition(".")[2].rpartition("@")[2].rpartition("::")[2]
        waits = any(word in name.lower() for word in _WAITING_CALLS)
        ink = "fail" if call.result and not (waits and "report" in name) else "host"
        if waits and len(covered) > 1:
            cells.fill(covered, "░", ink)
        elif covered and call.start_ns >= window.start_ns:
            cells.put(covered[0], "▏", ink)
        if len(covered) > min(len(name), 9):
            cells.label(covered[1:], f" {name} " if len(covered) > len(name) + 4 else name, ink)
    return cells


def paint_spans(trace: Trace, lane: Lane, window: Window) -> Cells:
    cells = Cells(window.cells)
    for span in reversed(timeline.span_lane(trace, lane.key, lane.depth, window)):
        covered = window.cover(span.start_ns, trace.extent[1] if span.end_ns is None else span.end_ns)
        if len(covered) > 1:
            ink = _PHASE_INKS.get(span.name.rpartition(" ")[2], "host") if span.kind == "request" else "host"
            cells.fill(covered, " ", f"{ink} bar" + " second" * (span.id % 2))
            cells.label(covered, span.name, cells.inks[covered[0]])
        elif covered:
            cells.put(covered[0], "▾", "host")
            free = next(n for n in range(window.cells) if not cells.is_blank(range(covered.stop, covered.stop + n + 1)))
            cells.write(covered.stop, cut(plain(span.name), free) if free > 3 else "", "host")
    return cells


def paint_executions(trace: Trace, stream_id: int, window: Window) -> Cells:
    """A bracket over the tasks of each."""
    cells = Cells(window.cells)
    for execution in timeline.execution_lane(trace, stream_id, window):
        covered = window.cover(execution.start_ns or 0, execution.end_ns or 0)
        ink = "fail" if execution.failed_task_id else "host"
        cells.fill(covered, "─" if len(covered) > 1 else "╷", ink)
        if len(covered) > 1:
            cells.put(covered[0], "╭", ink)
            cells.put(covered[-1], "╮", ink)
            fits = len(covered) >= cell_len(execution.title) + 2
            cells.label(covered, execution.title if fits else f"#{execution.number}", ink, 1)
    return cells


def paint_collectives(trace: Trace, device: int, window: Window) -> Cells:
    cells = Cells(window.cells)
    for number, name, start_ns, end_ns in timeline.collective_lane(trace, device, window):
        covered, ink = window.cover(start_ns, end_ns), "copy bar" + " second" * (number % 2)
        cells.fill(covered, " ", ink)
        cells.label(covered, name, ink)
    return cells


def paint_memory(trace: Trace, device: int, window: Window) -> Cells:
    cells, levels = Cells(window.cells), timeline.memory_lane(trace, device, window)
    peak = max(levels)
    for cell, level in enumerate(levels):
        if level and window.time_of(cell) <= trace.extent[1]:
            cells.put(cell, LEVELS[max(round(level / peak * 6), 1)], "muted second")
    if peak:
        text = f" ≤ {size(peak)}"
        cells.write(window.cells - len(text), text, "muted")
    return cells


PAINTERS = {
    "host": paint_host,
    "executions": paint_executions,
    "collectives": paint_collectives,
    "memory": paint_memory,
}
