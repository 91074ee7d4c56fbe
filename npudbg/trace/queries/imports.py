"""Queries about what an import brought in, and what it left out."""

from typing import NamedTuple

from npudbg.trace.reader import Trace


class Note(NamedTuple):
    """A row of the view `import_notes`."""

    file: str
    level: str
    text: str
    amount: int | None


def notes(trace: Trace) -> list[Note]:
    """Return the notes on all that the import did not read, except what only repeats something that it did read."""
    sql = "SELECT file, level, text, count FROM _import_note WHERE level NOT IN ('read', 'repeated') ORDER BY id"
    return trace.all(Note, sql)


def memory_event_count(trace: Trace) -> int:
    return int(trace.value("SELECT coalesce(max(id), 0) FROM _memory_event"))
