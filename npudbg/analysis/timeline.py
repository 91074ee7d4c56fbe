"""What each lane of a timeline holds, cell by cell. The work depends on the number of cells, not on the trace."""

import json
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from npudbg.trace.queries import timeline as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, WORK_KINDS, Call, Execution, Moment, Site, Span, Task

_LONGEST_RELEASE_NS = 50_000
_MOST_TASKS_BEFORE_A_RELEASE = 32
_LONGEST_CALL_NS = 100_000
"""How far before a finding's time the call that caused it is looked for."""


class Window(NamedTuple):
    """The stretch of time in view, divided into equal cells."""

    start_ns: int
    span_ns: int
    cells: int

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.span_ns

    def cell_of(self, time_ns: int) -> int:
        return (time_ns - self.start_ns) * self.cells // self.span_ns

    def cell_before(self, time_ns: int) -> int:
        """Return the cell whose end is nearest to the time, so that intervals which touch share no cell."""
        return ((time_ns - self.start_ns) * 2 * self.cells // self.span_ns - 1) // 2

    def time_of(self, cell: int) -> int:
        """Return the first time that lies in a cell."""
        return self.start_ns - (-cell * self.span_ns // self.cells)

    def edges(self) -> str:
        """Return the times between the cells, with the window's two ends, as a JSON array."""
        return _edges(self)

    def cover(self, start_ns: int, end_ns: int) -> range:
        """Return the cells that an interval fills. An interval in view fills at least one."""
        # This runs for every task of every frame, so `cell_before`, `min` and `max` are written out.
        origin, span, cells = self
        last = ((end_ns - origin) * 2 * cells // span - 1) // 2
        first = ((start_ns - origin) * 2 * cells // span + 1) // 2
        first = first if first < last else last
        return range(first if first > 0 else 0, last + 1 if last < cells else cells)


@lru_cache(4)
def _edges(window: Window) -> str:
    return json.dumps([window.time_of(cell) for cell in range(window.cells + 1)])


class StreamLane(NamedTuple):
    tasks: list[Task]
    """All tasks in view. Where they outnumber the cells, only the first of each cell."""
    load: list[float] | None
    """The share of each cell in which the stream worked. None unless the tasks outnumber the cells."""


def stream_lane(trace: Trace, stream_id: int, window: Window) -> StreamLane:
    count = queries.count_tasks_ending(trace, stream_id, window.start_ns, window.end_ns, window.cells + 1)
    if count > window.cells:
        return _sampled_lane(trace, stream_id, window)
    tasks = trace.following(stream_id, Moment(window.start_ns, 0), count + 1)
    return StreamLane([task for task in tasks if task.start_ns is not None and task.start_ns <= window.end_ns], None)


def _sampled_lane(trace: Trace, stream_id: int, window: Window) -> StreamLane:
    """Return one task for each cell. The load follows from `busy_ns`, the stream's running total of working time."""
    last_task = trace.first_from(Moment(window.end_ns, LAST_ID), False, stream_id=stream_id)
    final_busy_ns = (last_task.busy_ns or 0) if last_task else 0
    sampled: list[Task] = []
    busy_at_edges = []
    end_ns = window.end_ns
    for edge_ns, task in queries.tasks_after_edges(trace, stream_id, window.edges()):
        if task is None:
            busy_at_edges.append(final_busy_ns)
            continue
        busy_ns = task.busy_ns or 0
        if task.start_ns is not None:
            if trace.plan_of(task).kind in WORK_KINDS:
                busy_ns -= (task.end_ns or 0) - max(edge_ns, task.start_ns)
            if task.start_ns <= end_ns and not (sampled and sampled[-1].id == task.id):
                sampled.append(task)
        busy_at_edges.append(busy_ns)
    cell_ns = window.span_ns / window.cells
    load = [min(max((after - before) / cell_ns, 0), 1) for before, after in pairwise(busy_at_edges)]
    return StreamLane(sampled, load)


def stream_load(trace: Trace, stream_id: int, window: Window) -> list[float]:
    """Return the share of each cell in which the stream worked."""
    return _sampled_lane(trace, stream_id, window).load or []


def host_lane(trace: Trace, thread_id: int, window: Window) -> list[Call]:
    """Return the last call that began in each cell, and the one that reaches into view from before."""
    return queries.calls_before_edges(trace, thread_id, window.edges(), window.start_ns)


def span_depths(trace: Trace, thread_id: int) -> int:
    """Return how many lanes a thread's nested spans need."""
    return queries.span_depths(trace, thread_id)


def has_executions(trace: Trace, stream_id: int) -> bool:
    """Return whether a stream needs a lane for runs of models and graphs."""
    return queries.has_executions(trace, stream_id)


def span_lane(trace: Trace, thread_id: int, depth: int, window: Window) -> list[Span]:
    """Return the last span that began in each cell, and the one that reaches into view from before."""
    return queries.spans_before_edges(trace, thread_id, depth, window.edges(), window.start_ns)


def execution_lane(trace: Trace, stream_id: int, window: Window) -> list[Execution]:
    """Return the first execution that ends after the start of each cell."""
    return queries.executions_after_edges(trace, stream_id, window.edges(), window.end_ns)


def collective_lane(trace: Trace, device: int, window: Window) -> list[tuple[int, str, int, int]]:
    """Return the id, name, start and end of each collective in view."""
    return queries.collectives_between(trace, device, window.start_ns, window.end_ns)


def memory_lane(trace: Trace, device: int, window: Window) -> list[int]:
    """Return the allocated bytes at the end of each cell."""
    return queries.allocated_at_edges(trace, device, window.edges())[1:]


def failures(trace: Trace, window: Window) -> list[Task]:
    """Return the first failed task of each cell, which sampling must not hide."""
    return queries.failures_after_edges(trace, window.edges(), window.end_ns)


def releasing_record(trace: Trace, wait: Task) -> Task | None:
    """Return the record that ended a wait. An import does not say, so there it is inferred from the times."""
    if not trace.is_imported or wait.end_ns is None:
        return trace.task(wait.cause_id)
    device = trace.stream(wait.stream_id).device
    for task in list(trace.tasks_from(Moment(wait.end_ns, LAST_ID), False, limit=_MOST_TASKS_BEFORE_A_RELEASE)):
        if task.moment.time_ns < max(wait.end_ns - _LONGEST_RELEASE_NS, wait.start_ns or 0):
            break
        is_beside = task.stream_id != wait.stream_id and trace.stream(task.stream_id).device == device
        if is_beside and trace.plan_of(task).kind == "record":
            return task
    return None


class Place(NamedTuple):
    """A stretch of time on a lane."""

    kind: str
    """`stream` or `host`."""
    key: int
    """The id of the stream or of the thread."""
    start_ns: int
    end_ns: int


def place_of(trace: Trace, site: Site) -> Place | None:
    """Return where a finding's site lies on the timeline, or None if it has neither a task nor a time."""
    if task := trace.task(site.task_id):
        start_ns = task.submit_ns if task.start_ns is None else task.start_ns
        end_ns = start_ns if task.end_ns is None else task.end_ns
        return Place("stream", task.stream_id, start_ns, end_ns)
    if site.time_ns is None:
        return None
    thread_id = _calling_thread(trace, site.stack_id, site.time_ns) if site.thread_id is None else site.thread_id
    return Place("host", thread_id, site.time_ns, site.time_ns)


def _calling_thread(trace: Trace, stack_id: int | None, time_ns: int) -> int:
    """Return the thread that called from this stack shortly before that time, or else the main thread."""
    for thread_id in trace.threads:
        if queries.has_call_from(trace, thread_id, stack_id, time_ns - _LONGEST_CALL_NS, time_ns):
            return thread_id
    return 0
