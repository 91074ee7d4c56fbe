"""The places at which the debugger's cursor can stop, and that are found without walking the tasks."""

from typing import NamedTuple

from npudbg.trace.queries.task_conditions import Condition, meets_expression
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, Moment, Task


class FailedAllocation(NamedTuple):
    event_id: int
    time_ns: int
    size_bytes: int
    stack_id: int | None


def latest_pending_ns(trace: Trace) -> int | None:
    """Return the last time at which a task that never ended was submitted, or reached the head of its stream."""
    sql = "SELECT max(max(submit_ns, coalesce(ready_ns, 0))) FROM _task INDEXED BY _task_by_end WHERE end_ns IS NULL"
    time_ns: int | None = trace.value(sql)
    return time_ns


def next_fault(trace: Trace, moment: Moment, forward: bool, wanted: Condition) -> Task | None:
    """Return the nearest failed task of a recorded run that meets a condition: after the moment, or up to it."""
    sign, order = (">", "ASC") if forward else ("<=", "DESC")
    sql = f"""SELECT t.* FROM _error e CROSS JOIN _task t ON t.id = e.task_id
              WHERE (t.end_ns, t.id) {sign} (?, ?) AND ({wanted.sql}) ORDER BY t.end_ns {order}, t.id {order} LIMIT 1"""
    return trace.one(Task, sql, *moment, *wanted.parameters)


def next_failed_allocation(
    trace: Trace, moment: Moment, forward: bool, expression: str | None = None
) -> FailedAllocation | None:
    """Return the nearest one on that side of the moment for which a user's expression over `memory_events` holds."""
    sign, order = (">", "ASC") if forward else ("<", "DESC")
    wanted = meets_expression(expression, "memory_events", "e")
    sql = f"""SELECT e.id, e.time_ns, e.size_bytes, e.stack_id FROM _memory_event e INDEXED BY _memory_event_oom
              WHERE e.action = 4 AND (e.time_ns, ?3) {sign} (?1, ?2) AND {wanted.sql}
              ORDER BY e.time_ns {order}, e.id {order} LIMIT 1"""
    return trace.one(FailedAllocation, sql, *moment, LAST_ID)


def next_memory_event_ns(trace: Trace, time_ns: int, forward: bool) -> int | None:
    """Return the time of the nearest memory event, or sample of a total, after or before this time."""
    nearest, sign = ("min", ">") if forward else ("max", "<")
    sql = f"""SELECT {nearest}(found) FROM (
                SELECT (SELECT {nearest}(time_ns) FROM _memory_event WHERE device IS p.device AND time_ns {sign} ?1)
                  AS found FROM _pool p
                UNION ALL SELECT (SELECT {nearest}(time_ns) FROM _sample WHERE series_id = s.id AND time_ns {sign} ?1)
                  FROM _series s WHERE s.series IN ('allocated_bytes', 'reserved_bytes'))"""
    found: int | None = trace.value(sql, time_ns)
    return found


def findings_version(trace: Trace) -> str:
    """Return a text that changes whenever a growing trace gains a finding, or a repeat of one."""
    return str(trace.value("SELECT count(*) || ' ' || total(count) FROM _finding"))
