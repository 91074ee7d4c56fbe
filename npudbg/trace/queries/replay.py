"""What a replay reads from a trace: the calls, their operations, and the facts that it compares."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npudbg.trace.reader import Trace
from npudbg.trace.reader.file import as_tuple
from npudbg.trace.rows import Call, Task, Thread


def calls(trace: Trace, until_ns: int) -> Iterator[Call]:
    """Yield the calls that started by this time."""
    return map(Call._make, trace.rows("SELECT * FROM _call NOT INDEXED WHERE start_ns <= ? ORDER BY id", (until_ns,)))


def last_calls(trace: Trace, until_ns: int) -> dict[int, int]:
    """Return the id of each thread's last call among those."""
    return dict(trace.rows("SELECT thread_id, max(id) FROM _call WHERE start_ns <= ? GROUP BY 1", (until_ns,)))


def operation(trace: Trace, operation_id: int | None) -> tuple[str, str] | None:
    """Return an operation's stored name, and its arguments as JSON."""
    return trace.one(as_tuple, "SELECT name, arguments FROM _operation WHERE id = ?", operation_id)


def tasks_as_submitted(trace: Trace, after_id: int = 0, first_call_id: int = 0) -> Iterator[Task]:
    """Yield the tasks after this one, except those of calls before that one."""
    sql = "SELECT * FROM _task WHERE id > ? AND call_id >= ? ORDER BY id"
    return map(Task._make, trace.rows(sql, (after_id, first_call_id)))


def cost_class(trace: Trace, name_id: int) -> str | None:
    """Return which of the chip's costs a call of this name pays."""
    found: str | None = trace.value("SELECT cost FROM _name WHERE id = ?", name_id)
    return found


def source_files(trace: Trace) -> list[str]:
    return trace.all(str, "SELECT file FROM _source")


class LateFree(NamedTuple):
    """A free whose stack is not its call's. A framework frees a tensor in the call after the line that dropped it."""

    call_id: int
    address: int
    stack_id: int


def late_frees(trace: Trace) -> Iterator[LateFree]:
    sql = """SELECT c.id, address, free_stack_id FROM _allocation JOIN _call c ON c.id = free_call_id
             WHERE free_stack_id != c.stack_id ORDER BY 1"""
    return map(LateFree._make, trace.rows(sql))


class RequestedBlock(NamedTuple):
    """A block that an operation returned."""

    call_id: int
    address: int
    size_bytes: int


def requested_blocks(trace: Trace) -> Iterator[RequestedBlock]:
    sql = """SELECT alloc_call_id, address, actual_bytes FROM _allocation
             WHERE pool NOT LIKE 'in %' AND NOT (purpose = 'workspace' AND name IS NULL AND stream NOT NULL)
               AND alloc_call_id NOT NULL
             ORDER BY alloc_call_id, id"""
    return map(RequestedBlock._make, trace.rows(sql))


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
