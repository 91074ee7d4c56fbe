"""Queries that list a trace's tasks and problems, to be compared with another trace's."""

from collections.abc import Iterator
from typing import NamedTuple

from npudbg.trace.columns import Numbers, columns_of, in_blocks
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Task

_TASKS_AT_ONCE = 1 << 15


class Problem(NamedTuple):
    """A finding, a device fault or a failed allocation."""

    kind: str
    severity: str
    message: str
    file: str | None
    line: int | None
    identity: str | None
    """What stays the same when the program's lines move: a finding's kind, or a fault's code and kernel."""
    process: int | None


def tasks_in_order(trace: Trace, with_operands_only: bool, after_id: int = 0) -> Iterator[Task]:
    """Yield the tasks in the order of their submission."""
    also = "AND launch_id IN (SELECT launch_id FROM _operand)" if with_operands_only else ""
    return map(Task._make, trace.rows(f"SELECT * FROM _task WHERE id > ? {also} ORDER BY id", (after_id,)))


def columns_side_by_side(a: Trace, b: Trace, with_times: bool) -> Iterator[tuple[Numbers, Numbers]]:
    """Yield both traces' launches, streams, statuses, ids, digests and perhaps times, a block of tasks at a time."""
    times = ("submit_ns", "start_ns", "end_ns") if with_times else ()
    names = ("launch_id", "stream_id", "status", "id", "digest", *times)
    for ids in in_blocks(a, "_task", _TASKS_AT_ONCE):
        yield columns_of(a, "_task", names, ids), columns_of(b, "_task", names, ids)


def problems(trace: Trace) -> list[Problem]:
    """Return the findings and the errors. A finding that only restates an error is left out."""
    sql = """SELECT kind, severity, message, file, line, kind,
                    (SELECT min(process_id) FROM _finding_process WHERE finding_id = findings.id) FROM findings
             WHERE id NOT IN (SELECT finding_id FROM finding_sites WHERE role IN ('fault', 'request'))
                OR kind = 'unseen-error'
             UNION ALL
             SELECT CASE WHEN task_id THEN 'device-fault' ELSE 'out-of-memory' END, 'error', message, file, line,
                    code || coalesce(kernel, ''), process FROM errors"""
    return trace.all(Problem, sql)
