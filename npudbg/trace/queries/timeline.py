"""Queries for the timeline's lanes. Each makes one index seek for each cell, whatever the size of the trace.

`edges` is a JSON array of the times at which the cells begin, followed by the time at which the last one ends.
"""

from collections.abc import Iterator

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call, Execution, Span, Task


def count_tasks_ending(trace: Trace, stream_id: int, start_ns: int, end_ns: int, limit: int) -> int:
    """Return how many of a stream's tasks end in this time, counting no further than `limit`."""
    sql = """SELECT count(*) FROM (SELECT 1 FROM _task INDEXED BY _task_by_stream
             WHERE stream_id = ? AND end_ns BETWEEN ? AND ? LIMIT ?)"""
    return int(trace.value(sql, stream_id, start_ns, end_ns, limit))


def tasks_after_edges(trace: Trace, stream_id: int, edges: str) -> Iterator[tuple[int, Task | None]]:
    """Yield each edge with the first task of the stream that ends after it."""
    sql = """SELECT e.value, t.* FROM json_each(?) e LEFT JOIN _task t ON t.id = (
               SELECT id FROM _task INDEXED BY _task_by_stream WHERE stream_id = ? AND end_ns > e.value
               ORDER BY end_ns LIMIT 1)"""
    for row in trace.rows(sql, (edges, stream_id)):
        yield row[0], None if row[1] is None else Task._make(row[1:])


def _latest_before_edges(table: str, lane: str) -> str:
    return f"""SELECT * FROM {table} WHERE id IN (
                 SELECT (SELECT id FROM {table} INDEXED BY {table}_by_thread WHERE {lane} AND start_ns < e.value
                         ORDER BY start_ns DESC LIMIT 1) FROM json_each(?1) e)
               AND coalesce(end_ns >= ?2, 1) ORDER BY start_ns"""


def calls_before_edges(trace: Trace, thread_id: int, edges: str, start_ns: int) -> list[Call]:
    """Return the last call of a thread that began before each edge, unless it ended before `start_ns`."""
    return trace.all(Call, _latest_before_edges("_call", "thread_id = ?3"), edges, start_ns, thread_id)


def spans_before_edges(trace: Trace, thread_id: int, depth: int, edges: str, start_ns: int) -> list[Span]:
    """Return the last span at this depth that began before each edge, unless it ended before `start_ns`."""
    sql = _latest_before_edges("_span", "thread_id = ?3 AND depth = ?4")
    return trace.all(Span, sql, edges, start_ns, thread_id, depth)


def span_depths(trace: Trace, thread_id: int) -> int:
    """Return how deeply a thread's spans nest."""
    return int(trace.value("SELECT coalesce(max(depth) + 1, 0) FROM _span WHERE thread_id = ?", thread_id))


def has_executions(trace: Trace, stream_id: int) -> bool:
    return bool(trace.value("SELECT 1 FROM _execution WHERE stream_id = ? LIMIT 1", stream_id))


def executions_after_edges(trace: Trace, stream_id: int, edges: str, end_ns: int) -> list[Execution]:
    """Return the first execution on a stream that ends after each edge, unless it starts after `end_ns`."""
    sql = """SELECT * FROM _execution WHERE call_id IN (
               SELECT (SELECT call_id FROM _execution WHERE stream_id = ?2 AND end_ns > e.value ORDER BY end_ns LIMIT 1)
               FROM json_each(?1) e) AND start_ns <= ?3"""
    return trace.all(Execution, sql, edges, stream_id, end_ns)


def collectives_between(trace: Trace, device: int, start_ns: int, end_ns: int) -> list[tuple[int, str, int, int]]:
    """Return the id, name, start and end of each collective of a device that overlaps this time."""
    sql = """SELECT id, name, start_ns, start_ns + dur_ns FROM _collective
             WHERE device = ? AND start_ns < ? AND start_ns + dur_ns > ?"""
    return list(trace.rows(sql, (device, end_ns, start_ns)))


def allocated_at_edges(trace: Trace, device: int, edges: str) -> list[int]:
    """Return the bytes that a device has allocated at each edge."""
    sql = """SELECT coalesce((SELECT allocated_bytes FROM _memory_event INDEXED BY _memory_event_by_time
                              WHERE device = ? AND time_ns <= e.value ORDER BY time_ns DESC, id DESC LIMIT 1), 0)
             FROM json_each(?) e"""
    return trace.all(int, sql, device, edges)


def failures_after_edges(trace: Trace, edges: str, end_ns: int) -> list[Task]:
    """Return the first task that failed from each edge on, unless it ends after `end_ns`."""
    sql = """SELECT * FROM _task WHERE id IN (
               SELECT (SELECT task_id FROM _error INDEXED BY _error_by_time WHERE time_ns >= e.value
                       ORDER BY time_ns LIMIT 1) FROM json_each(?) e) AND end_ns <= ?"""
    return trace.all(Task, sql, edges, end_ns)


def has_call_from(trace: Trace, thread_id: int, stack_id: int | None, start_ns: int, end_ns: int) -> bool:
    """Return whether a thread began a call from this stack in this time."""
    sql = """SELECT 1 FROM _call INDEXED BY _call_by_thread
             WHERE thread_id = ? AND start_ns BETWEEN ? AND ? AND stack_id = ? LIMIT 1"""
    return bool(trace.value(sql, thread_id, start_ns, end_ns, stack_id))
