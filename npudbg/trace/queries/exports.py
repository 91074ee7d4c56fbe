"""Queries that go through a whole trace, for writing it in another format."""

from collections.abc import Iterator
from typing import NamedTuple

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call, Span, Task

_COMPUTING_LAUNCHES = """SELECT l.id FROM _launch l JOIN _plan p ON p.id = l.plan_id
                         WHERE kind IN ('kernel', 'collective')"""


class Collective(NamedTuple):
    device: int | None
    name: str
    op_type: str | None
    start_ns: int
    duration_ns: int


class Sample(NamedTuple):
    device: int | None
    name: str
    series: str
    time_ns: int
    value: float | None


def devices(trace: Trace) -> list[int]:
    """Return the devices of which the trace says anything."""
    sql = " UNION ".join(f"SELECT device FROM {table}" for table in ("_stream", "_series", "_pool", "_collective"))
    return [device for (device,) in trace.rows(sql) if device is not None]


def spans_by_start(trace: Trace) -> Iterator[Span]:
    """Yield every span, after all those that enclose it."""
    return map(Span._make, trace.rows("SELECT * FROM _span ORDER BY start_ns, end_ns NOT NULL, end_ns DESC, id"))


def calls_by_start(trace: Trace) -> Iterator[Call]:
    """Yield every call, after all those that enclose it."""
    return map(Call._make, trace.rows("SELECT * FROM _call ORDER BY start_ns, end_ns NOT NULL, end_ns DESC, id"))


def has_kernels_or_collectives(trace: Trace) -> bool:
    return trace.value(f"{_COMPUTING_LAUNCHES} LIMIT 1") is not None


def tasks_by_start(trace: Trace, only_kernels_and_collectives: bool = False) -> Iterator[Task]:
    """Yield the tasks that started and ended."""
    condition = f"AND launch_id IN ({_COMPUTING_LAUNCHES})" if only_kernels_and_collectives else ""
    sql = f"SELECT * FROM _task WHERE start_ns <= end_ns {condition} ORDER BY start_ns, id"
    return map(Task._make, trace.rows(sql))


def collectives_without_tasks(trace: Trace) -> Iterator[Collective]:
    """Yield the communication operators by their start, unless the trace has them as tasks too."""
    sql = """SELECT device, name, op_type, start_ns, dur_ns FROM _collective
             WHERE NOT EXISTS (SELECT 1 FROM _plan WHERE kind = 'collective') ORDER BY start_ns"""
    return map(Collective._make, trace.rows(sql))


def samples(trace: Trace) -> Iterator[Sample]:
    """Yield the samples of all counters, and then each device's allocated bytes after every memory event."""
    sql = """SELECT device, name, series, time_ns, value FROM _sample JOIN _series ON id = series_id
             UNION ALL SELECT device, 'HBM', 'allocated', time_ns, allocated_bytes FROM _memory_event
             WHERE device NOT NULL AND address NOT NULL"""
    return map(Sample._make, trace.rows(sql))


def task_counter_names(trace: Trace) -> list[str]:
    """Return the names of the counters that any task has. A name may come twice."""
    sql = """SELECT DISTINCT metric FROM _plan_counter
             UNION ALL SELECT text FROM _name WHERE id IN (SELECT name_id FROM _task_counter)"""
    return trace.all(str, sql)
