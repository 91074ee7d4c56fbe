"""Queries on memory events, and on what the device did between them."""

from collections.abc import Iterator, Sequence
from typing import Any

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Error


def event_count(trace: Trace) -> int:
    return int(trace.value("SELECT coalesce(max(id), 0) FROM _memory_event"))


def events(trace: Trace, count: int) -> Iterator[tuple[int, ...]]:
    """Yield the first events, with 0 for NULL.

    A row is the time, pool, action, address, requested bytes, actual bytes, allocation, stack and stream.
    """
    sql = """SELECT time_ns, pool_id, action, ifnull(address, 0), size_bytes, actual_bytes,
                    ifnull(allocation_id, 0), max(ifnull(stack_id, 0), 0), stream_key
             FROM _memory_event WHERE id <= ? ORDER BY id"""
    return trace.rows(sql, (count,))


def pools(trace: Trace) -> Iterator[tuple[int, int | None, str, int]]:
    """Yield the id, device, name and process of each pool. Those of the host come last."""
    return trace.rows(
        "SELECT id, device, name, process_id FROM _pool ORDER BY device IS NULL, device, process_id, name"
    )


def last_failed_request(trace: Trace, stack_id: int | None) -> Error | None:
    """Return the error of the last allocation from this stack that failed."""
    sql = """SELECT e.* FROM _error e JOIN _call c ON c.id = e.report_call_id
             WHERE e.task_id IS NULL AND c.stack_id = ? ORDER BY e.id DESC LIMIT 1"""
    return trace.one(Error, sql, stack_id)


def has_weights(trace: Trace, allocation_ids: Sequence[int]) -> bool:
    """Return whether any of these allocations has the purpose `weight`."""
    listed = ",".join(f"{allocation_id:d}" for allocation_id in allocation_ids)
    return bool(trace.value(f"SELECT 1 FROM _allocation WHERE purpose = 'weight' AND id IN ({listed})"))


def submissions(trace: Trace, device: int | None, start_ns: int, end_ns: int, limit: int) -> list[tuple[int, int]]:
    """Return the time and the launch's id of the last tasks that were submitted to a device in this time, in order."""
    sql = """SELECT submit_ns, launch_id FROM _task
             WHERE submit_ns BETWEEN ? AND ? AND +stream_id IN (SELECT id FROM _stream WHERE device = ?)
             ORDER BY id DESC LIMIT ?"""
    return sorted(trace.rows(sql, (start_ns, end_ns, device, limit)))


def total_series(trace: Trace) -> Iterator[tuple[int, str, str, int]]:
    """Yield the device, component, series and id of a profile's memory totals, the framework's own allocator first."""
    sql = """SELECT device, name, series, id FROM _series WHERE series IN ('allocated_bytes', 'reserved_bytes')
             ORDER BY device, name != 'PTA', name"""
    return trace.rows(sql)


def latest_sample(trace: Trace, series_id: int | None, time_ns: int) -> Any:
    sql = "SELECT value FROM _sample WHERE series_id = ? AND time_ns <= ? ORDER BY time_ns DESC, rowid DESC LIMIT 1"
    return trace.value(sql, series_id, time_ns)


def peak_sample(trace: Trace, series_id: int | None) -> Any:
    return trace.value("SELECT max(value) FROM _sample WHERE series_id = ?", series_id)


def samples(trace: Trace, series_id: int | None) -> Iterator[tuple[int, Any]]:
    """Yield the times and values of a series, in order."""
    return trace.rows("SELECT time_ns, value FROM _sample WHERE series_id = ? ORDER BY time_ns, rowid", (series_id,))
