"""What a replay reads from a trace: the calls, their operations, and the facts that it compares."""

from collections.abc import Iterator, Sequence

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call, Task, Thread


def calls(trace: Trace) -> list[Call]:
    return trace.all(Call, "SELECT * FROM _call ORDER BY id")


def operations(trace: Trace) -> Iterator[tuple[int, str, str]]:
    """Yield the id and the stored name of each operation, and its arguments as JSON."""
    return trace.rows("SELECT id, name, arguments FROM _operation")


def tasks_as_submitted(trace: Trace) -> list[Task]:
    return trace.all(Task, "SELECT * FROM _task ORDER BY id")


def cost_class(trace: Trace, name_id: int) -> str | None:
    """Return which of the chip's costs a call of this name pays."""
    found: str | None = trace.value("SELECT cost FROM _name WHERE id = ?", name_id)
    return found


def source_files(trace: Trace) -> list[str]:
    return trace.all(str, "SELECT file FROM _source")


def late_frees(trace: Trace) -> dict[tuple[int, int], int]:
    """Return the stack of each free that is not that of its call, by the call's id and the address.

    A framework frees a tensor in the call after the line that dropped it.
    """
    sql = """SELECT c.id, address, free_stack_id FROM _allocation JOIN _call c ON c.id = free_call_id
             WHERE free_stack_id != c.stack_id"""
    return {(call_id, address): stack_id for call_id, address, stack_id in trace.rows(sql)}


def requested_blocks(trace: Trace) -> Iterator[tuple[int, int, int]]:
    """Yield the call, the address and the size of each block that an operation returned, the latest first."""
    sql = """SELECT alloc_call_id, address, actual_bytes FROM _allocation
             WHERE pool NOT LIKE 'in %' AND NOT (purpose = 'workspace' AND name IS NULL AND stream NOT NULL)
             ORDER BY id DESC"""
    return trace.rows(sql)


def input_digest(trace: Trace, task_id: int) -> int | None:
    """Return the hash of the inputs of a foreign kernel's task."""
    found: int | None = trace.value("SELECT digest FROM _task_input WHERE task_id = ?", task_id)
    return found


def error_codes(trace: Trace) -> list[int]:
    """Return the code of each device fault and failed allocation, in order."""
    return trace.all(int, "SELECT code FROM _error ORDER BY id")


def results_among(trace: Trace, codes: Sequence[int]) -> list[int]:
    """Return those of these codes that some call returned."""
    marks = ",".join("?" * len(codes))
    return trace.all(int, f"SELECT DISTINCT result FROM _call WHERE result IN ({marks})", *map(int, codes))


def download_digests(trace: Trace) -> list[int]:
    """Return the hash of what each copy to the host brought."""
    sql = """SELECT digest FROM _task t JOIN _launch l ON l.id = t.launch_id JOIN _plan p ON p.id = l.plan_id
             WHERE p.name = 'D2H' AND digest NOT NULL"""
    return trace.all(int, sql)


def threads(trace: Trace) -> list[Thread]:
    """Return every thread, also those that did nothing, so that a replay gives each the same id."""
    return trace.all(Thread, "SELECT * FROM _thread ORDER BY id")
