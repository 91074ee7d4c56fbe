"""Queries that go through a whole trace, for writing it in another format."""

from collections.abc import Iterator
from typing import NamedTuple

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call, Span, Task

_IS_CACHED = "pool_id IN (SELECT id FROM _pool WHERE name LIKE 'caching%' OR name LIKE 'expandable%')"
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


def tasks_with_calls(trace: Trace) -> Iterator[tuple[Task, int | None, int, bool]]:
    """Yield the same tasks, each with its call's thread and start, and whether its counters differ from its plan's."""
    sql = """SELECT t.*, c.thread_id, c.start_ns,
                 t.id IN (SELECT task_id FROM _task_delay) OR EXISTS (SELECT 1 FROM _task_counter WHERE task_id = t.id)
             FROM _task t LEFT JOIN _call c ON c.id = t.call_id
             WHERE t.start_ns <= t.end_ns ORDER BY t.start_ns, t.id"""
    return ((Task._make(row[:-3]), row[-3], row[-2], row[-1]) for row in trace.rows(sql))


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


class TimedCollective(NamedTuple):
    device: int
    name: str
    op_type: str
    start_ns: int
    duration_ns: int
    kind: str
    group: str
    transit_ns: int
    wait_ns: int
    size_bytes: int


class BlockEvent(NamedTuple):
    time_ns: int
    device: int
    action: int
    is_cached: bool
    """Whether it is of a framework's allocator."""
    allocation_id: int | None
    actual_bytes: int
    allocated_bytes: int
    stream_key: int
    call_name: str | None
    """The call that made the allocation."""


def timed_collectives(trace: Trace) -> list[TimedCollective]:
    sql = """SELECT device, name, op_type, start_ns, dur_ns, kind, "group", transit_ns, wait_ns, size_bytes
             FROM _collective ORDER BY start_ns"""
    return trace.all(TimedCollective, sql)


def link_totals(trace: Trace) -> list[tuple[int, int, int, int]]:
    """Return each pair of devices between which tasks sent bytes, with those bytes and the time that they took."""
    sql = """SELECT source, target, sum(size_bytes), sum(end_ns - start_ns) FROM _transfer
             WHERE task_id IN (SELECT id FROM _task) GROUP BY 1, 2"""
    return list(trace.rows(sql))


def block_events(trace: Trace) -> Iterator[BlockEvent]:
    sql = f"""SELECT e.time_ns, e.device, action, {_IS_CACHED}, allocation_id, e.actual_bytes, allocated_bytes,
                     stream_key, n.text
              FROM _memory_event e LEFT JOIN _allocation a ON a.id = e.allocation_id
              LEFT JOIN main._call c ON c.id = a.alloc_call_id LEFT JOIN _name n ON n.id = c.name_id ORDER BY e.id"""
    return map(BlockEvent._make, trace.rows(sql))


def bytes_by_action_before(trace: Trace, device: int, time_ns: int) -> dict[tuple[bool, int], int]:
    """Return the summed sizes of a device's earlier memory events, by whether their pool caches and by action."""
    sql = f"""SELECT {_IS_CACHED}, action, sum(actual_bytes) FROM main._memory_event
              WHERE device = ? AND time_ns < ? GROUP BY 1, 2"""
    return {(is_cached, action): total for is_cached, action, total in trace.rows(sql, (device, time_ns))}
