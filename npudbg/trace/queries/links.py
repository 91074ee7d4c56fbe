"""Queries on what passes between devices."""

from collections.abc import Iterator

from npudbg.trace.columns import Numbers, table
from npudbg.trace.reader import Trace


def collective_parts(trace: Trace) -> Iterator[tuple[str, int, int, int, int | None, int | None]]:
    """Yield the name, device, start, duration, transit time and bytes of each rank's part in a collective, by start."""
    sql = """SELECT name, coalesce(device, 0), start_ns, dur_ns, transit_ns, size_bytes FROM _collective
             ORDER BY start_ns"""
    return trace.rows(sql)


def transfers(trace: Trace) -> Numbers:
    """Return the sources, targets, starts, ends and bytes of all transfers, as five arrays."""
    return table(trace, "SELECT source, target, start_ns, end_ns, size_bytes FROM _transfer", 5)


def remote_kernels(trace: Trace) -> Numbers:
    """Return three arrays on the kernels that reach into another die: task ids, time beyond the plan's, and bytes."""
    sql = """SELECT t.id, t.end_ns - t.start_ns - p.base_ns, sum(size_bytes) FROM _transfer x
             JOIN _task t ON t.id = x.task_id JOIN _launch l ON l.id = t.launch_id JOIN _plan p ON p.id = l.plan_id
             WHERE p.kind = 'kernel' AND t.status = 0 GROUP BY t.id"""
    return table(trace, sql, 3)
