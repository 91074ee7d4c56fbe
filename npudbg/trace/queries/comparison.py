"""Queries that list a trace's tasks and problems, to be compared with another trace's."""

from collections.abc import Iterator
from typing import NamedTuple

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Task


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


def tasks_in_order(trace: Trace, with_operands_only: bool) -> Iterator[Task]:
    """Yield the tasks in the order of their submission."""
    where = "WHERE launch_id IN (SELECT launch_id FROM _operand)" if with_operands_only else ""
    return map(Task._make, trace.rows(f"SELECT * FROM _task {where} ORDER BY id"))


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
