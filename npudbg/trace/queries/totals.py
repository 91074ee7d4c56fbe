"""Queries that sum up a whole trace in a few numbers."""

from collections.abc import Iterator
from typing import NamedTuple

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Task


class OperatorTime(NamedTuple):
    name: str
    runs: int
    total_ns: int


def operator_times(trace: Trace, by_card_type: bool = False) -> list[OperatorTime]:
    """Return the time of kernels by operator, and of copies and memsets by name, longest total first."""
    sql = """SELECT coalesce(c.op_type, p.op_type, p.name), sum(runs), coalesce(sum(total_ns), 0)
             FROM (SELECT launch_id, count(*) AS runs, sum(end_ns - start_ns) AS total_ns FROM _task
                   WHERE status IN (0, 1) GROUP BY launch_id) t
             JOIN _launch l ON l.id = t.launch_id JOIN _plan p ON p.id = l.plan_id
             LEFT JOIN _card_kernel c ON c.plan_id = p.id AND ?
             WHERE p.kind IN ('kernel', 'copy', 'memset', 'collective') GROUP BY 1 ORDER BY 3 DESC, 1"""
    return trace.all(OperatorTime, sql, by_card_type)


def has_kernel_types(trace: Trace) -> bool:
    return bool(trace.value("SELECT 1 FROM _plan WHERE kind = 'kernel' AND op_type NOT NULL LIMIT 1"))


def peak_memory(trace: Trace) -> int:
    """Return the most bytes that any one device had allocated."""
    return int(trace.value("SELECT coalesce(max(allocated_bytes), 0) FROM _memory_event WHERE device >= 0"))


def last_end_ns(trace: Trace) -> int | None:
    """Return when the last task ended, or None if none did."""
    end_ns: int | None = trace.value("SELECT max(end_ns) FROM _task")
    return end_ns


def longest_cube_kernel(trace: Trace) -> Task | None:
    sql = """SELECT t.* FROM _task t JOIN _launch l ON l.id = t.launch_id JOIN _plan p ON p.id = l.plan_id
             WHERE p.resource = 'cube' AND p.units > 0 ORDER BY end_ns - start_ns DESC LIMIT 1"""
    return trace.one(Task, sql)


def durations(trace: Trace) -> Iterator[tuple[int, int]]:
    """Yield the launch's id and the duration of each task that succeeded and took time."""
    return trace.rows("SELECT launch_id, end_ns - start_ns FROM _task WHERE status = 0 AND end_ns > start_ns")
