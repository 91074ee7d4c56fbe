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


def files_of_rank(trace: Trace, rank: int) -> list[list[str]] | None:
    """Return the kind, path and name of each file of a rank. A profile with no rank goes by its device."""
    text = trace.value("SELECT files FROM _rank WHERE coalesce(rank, device) = ? ORDER BY rank IS NULL, device", rank)
    return None if text is None else list(trace.parse(text))


def ranks(trace: Trace) -> list[int]:
    return trace.all(int, "SELECT DISTINCT coalesce(rank, device) FROM _rank ORDER BY 1")
