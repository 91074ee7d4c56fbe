"""The names and source lines that a trace knows, for completion and for checking breakpoints."""

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Frame

_MOST_NAMES = 5000


def operator_types(trace: Trace) -> list[str]:
    return trace.all(str, "SELECT DISTINCT op_type FROM _plan WHERE op_type NOT NULL LIMIT ?", _MOST_NAMES)


def source_files(trace: Trace) -> list[str]:
    """Return the files of which the trace has a copy."""
    return trace.all(str, "SELECT file FROM _source")


def has_stacks(trace: Trace) -> bool:
    return bool(trace.value("SELECT 1 FROM _frame LIMIT 1"))


def kernel_lines(trace: Trace, plan_id: int) -> list[Frame]:
    """Return the source lines of a tiled kernel's instructions."""
    return trace.all(Frame, "SELECT file, line, '' FROM _program_line WHERE plan_id = ?", plan_id)


def launching_lines(trace: Trace, most_tasks: int) -> list[Frame]:
    """Return the lines of tiled kernels, and those on the stacks of this many tasks from each end of the trace."""
    sql = """SELECT file, line, '' FROM _frame WHERE stack_id IN (
               SELECT stack_id FROM _task WHERE id <= ?1 OR id > (SELECT max(id) FROM _task) - ?1)
             UNION SELECT file, line, '' FROM _program_line"""
    return trace.all(Frame, sql, most_tasks)


def allocation_purposes(trace: Trace, allocation_ids: list[int]) -> dict[int, str]:
    return dict(trace.rows(f"SELECT id, purpose FROM _allocation WHERE id IN ({','.join(map(str, allocation_ids))})"))
