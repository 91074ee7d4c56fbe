"""What each lane of a timeline holds, cell by cell. The work depends on the cells, not on the trace."""

import json
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call, Execution, Moment, Site, Span, Task


class Window(NamedTuple):
    start_ns: int
    span_ns: int
    cells: int

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.span_ns

    def cell_of(self, time_ns: int) -> int:
        return (time_ns - self.start_ns) * self.cells // self.span_ns

    def cell_before(self, time_ns: int) -> int:
        """The cell that ends nearest to the time, so that intervals which touch share none."""
        return ((time_ns - self.start_ns) * 2 * self.cells // self.span_ns - 1) // 2

    def time_of(self, cell: int) -> int:
        return self.start_ns - (-cell * self.span_ns // self.cells)

    def edges(self) -> str:
        return _edges(self)

    def cover(self, start_ns: int, end_ns: int) -> range:
        """The cells of an interval. It has at least one, if it is in view."""
        origin, span, cells = self  # As `cell_before`, which is too slow to call for every task of every frame.
        last = ((end_ns - origin) * 2 * cells // span - 1) // 2
        first = ((start_ns - origin) * 2 * cells // span + 1) // 2
        first = first if first < last else last
        return range(first if first > 0 else 0, last + 1 if last < cells else cells)


@lru_cache(4)
def _edges(window: Window) -> str:
    return json.dumps([window.time_of(cell) for cell in range(window.cells + 1)])


class StreamLane(NamedTuple):
    tasks: list[Task]
    """All in view; where they outnumber the cells, the first of each cell."""
    load: list[float] | None
    """Where they outnumber the cells: the share of each cell in which the stream worked."""


def stream_lane(trace: Trace, stream_id: int, window: Window) -> StreamLane:
    sql = """SELECT count(*) FROM (SELECT 1 FROM _task INDEXED BY _task_by_stream
             WHERE stream_id = ? AND end_ns BETWEEN ? AND ? LIMIT ?)"""
    count = trace.value(sql, stream_id, window.start_ns, window.end_ns, window.cells + 1)
    if count <= window.cells:
        tasks = trace.following(stream_id, Moment(window.start_ns, 0), count + 1)
        return StreamLane([t for t in tasks if t.start_ns is not None and t.start_ns <= window.end_ns], None)
    sql = """SELECT e.value, t.* FROM json_each(?) e LEFT JOIN _task t ON t.id = (
               SELECT id FROM _task INDEXED BY _task_by_stream WHERE stream_id = ? AND end_ns > e.value
               ORDER BY end_ns LIMIT 1)"""
    final = trace.first_from(Moment(window.end_ns, 1 << 62), False, stream_id=stream_id)
    sampled: list[Task] = []
    worked = []
    for row in trace.rows(sql, (window.edges(), stream_id)):
        edge, task = row[0], Task._make(row[1:])
        if task.end_ns is None:
            worked.append(final.busy_ns or 0 if final else 0)
            continue
        works = task.start_ns is not None and trace.plan_of(task).kind in ("kernel", "copy", "memset", "collective")
        worked.append((task.busy_ns or 0) - (task.end_ns - max(edge, task.start_ns or 0) if works else 0))
        if task.start_ns is not None and task.start_ns <= window.end_ns and task not in sampled[-1:]:
            sampled.append(task)
    width = window.span_ns / window.cells
    return StreamLane(sampled, [min(max((b - a) / width, 0), 1) for a, b in pairwise(worked)])


def _latest_at_edges(table: str, lane: str) -> str:
    return f"""SELECT * FROM {table} WHERE id IN (
                 SELECT (SELECT id FROM {table} INDEXED BY {table}_by_thread WHERE {lane} AND start_ns < e.value
                         ORDER BY start_ns DESC LIMIT 1) FROM json_each(?1) e)
               AND coalesce(end_ns >= ?2, 1) ORDER BY start_ns"""


def host_lane(trace: Trace, thread_id: int, window: Window) -> list[Call]:
    """The last call that began in each cell, and the one that reaches into view."""
    return trace.all(Call, _latest_at_edges("_call", "thread_id = ?3"), window.edges(), window.start_ns, thread_id)


def span_depths(trace: Trace, thread_id: int) -> int:
    return int(trace.value("SELECT coalesce(max(depth) + 1, 0) FROM _span WHERE thread_id = ?", thread_id))


def span_lane(trace: Trace, thread_id: int, depth: int, window: Window) -> list[Span]:
    sql = _latest_at_edges("_span", "thread_id = ?3 AND depth = ?4")
    return trace.all(Span, sql, window.edges(), window.start_ns, thread_id, depth)


def has_executions(trace: Trace, stream_id: int) -> bool:
    return bool(trace.value("SELECT 1 FROM _execution WHERE stream_id = ? LIMIT 1", stream_id))


def execution_lane(trace: Trace, stream_id: int, window: Window) -> list[Execution]:
    """The first that ends after the start of each cell."""
    sql = """SELECT * FROM _execution WHERE call_id IN (
               SELECT (SELECT call_id FROM _execution WHERE stream_id = ?2 AND end_ns > e.value ORDER BY end_ns LIMIT 1)
               FROM json_each(?1) e) AND start_ns <= ?3"""
    return trace.all(Execution, sql, window.edges(), stream_id, window.end_ns)


def collective_lane(trace: Trace, device: int, window: Window) -> list[tuple[int, str, int, int]]:
    sql = """SELECT id, name, start_ns, start_ns + dur_ns FROM _collective
             WHERE device = ? AND start_ns < ? AND start_ns + dur_ns > ?"""
    return list(trace.rows(sql, (device, window.end_ns, window.start_ns)))


def memory_lane(trace: Trace, device: int, window: Window) -> list[int]:
    """Allocated bytes at the end of each cell."""
    sql = """SELECT coalesce((SELECT allocated_bytes FROM _memory_event INDEXED BY _memory_event_by_time
                              WHERE device = ? AND time_ns <= e.value ORDER BY time_ns DESC, id DESC LIMIT 1), 0)
             FROM json_each(?) e"""
    return trace.all(int, sql, device, window.edges())[1:]


def failures(trace: Trace, window: Window) -> list[Task]:
    """The first failed task of each cell, which sampling must not hide."""
    sql = """SELECT * FROM _task WHERE id IN (
               SELECT (SELECT task_id FROM _error INDEXED BY _error_by_time WHERE time_ns >= e.value
                       ORDER BY time_ns LIMIT 1) FROM json_each(?) e) AND end_ns <= ?"""
    return trace.all(Task, sql, window.edges(), window.end_ns)


class Place(NamedTuple):
    """A stretch of a `stream` or `host` lane."""

    kind: str
    key: int
    start_ns: int
    end_ns: int


def place_of(trace: Trace, site: Site) -> Place | None:
    if task := trace.task(site.task_id):
        start = task.submit_ns if task.start_ns is None else task.start_ns
        return Place("stream", task.stream_id, start, start if task.end_ns is None else task.end_ns)
    if site.time_ns is None:
        return None
    sql = """SELECT thread_id FROM _call INDEXED BY _call_by_thread
             WHERE thread_id = ?1 AND start_ns BETWEEN ?2 - 100000 AND ?2 AND stack_id = ?3 LIMIT 1"""
    callers = (id_ for id_ in trace.threads if trace.value(sql, id_, site.time_ns, site.stack_id) is not None)
    return Place("host", next(callers, 0) if site.thread_id is None else site.thread_id, site.time_ns, site.time_ns)
