"""The processes that a recorded program started. Each has a trace of its own, beside the program's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from npudbg.errors import Cancelled, NpudbgError
from npudbg.trace.reader import Trace


class Worker(NamedTuple):
    number: int
    """From 1, in the order of the processes' first calls."""
    trace: Trace


class Workers(NamedTuple):
    opened: list[Worker]
    unread: dict[int, str]
    """A sentence for each process whose trace is missing or cannot be read, by the process's number."""


def _why_unread(number: int, path: Path, error: NpudbgError) -> str:
    if path.exists():
        return f"The trace of process {number} cannot be read: {error}"
    return f"The trace of process {number}, {path.name}, is missing. Copy it beside the main trace."


@contextmanager
def workers_of(trace: Trace) -> Iterator[Workers]:
    """Open the traces of a run's other processes."""
    workers = Workers([], {})
    with ExitStack() as stack:
        for number, path in enumerate(trace.expected_process_traces(), 1):
            try:
                workers.opened.append(Worker(number, stack.enter_context(Trace(path))))
            except Cancelled:
                raise
            except NpudbgError as error:
                workers.unread[number] = _why_unread(number, path, error)
        yield workers
