"""Facts about the trace as a whole: where it came from, what it is called, and how far it reaches."""

from functools import cached_property
from pathlib import Path

from npudbg.errors import NpudbgError
from npudbg.text import duration
from npudbg.trace.reader.file import TraceFile

_CACHE_KEY_LENGTH = 32
_MOST_DIGITS = 19


class FactLookups(TraceFile):
    @cached_property
    def meta(self) -> dict[str, str]:
        return {str(key): str(value) for key, value in self.rows("SELECT key, value FROM meta")}

    @property
    def is_imported(self) -> bool:
        return "imported" in self.meta

    @property
    def is_folded(self) -> bool:
        """Whether this is a job of many ranks, with their summaries in place of their tasks."""
        return "folded_ranks" in self.meta

    @property
    def name_shown(self) -> str:
        """The name for messages and titles. A cached import's file is named by a hash, so it shows its title."""
        if "title" in self.meta and len(self.path.stem) == _CACHE_KEY_LENGTH:
            return self.meta["title"]
        return self.path.name

    def _meta_number(self, key: str) -> int:
        text = self.meta.get(key, "0")
        return int(text) if text.isdecimal() and len(text) <= _MOST_DIGITS else 0

    @property
    def origin_ns(self) -> int:
        """The time, on the imported file's clock, from which the trace's times count."""
        return self._meta_number("origin_ns")

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The number of tasks, and the last time at which anything happened."""
        sql = """SELECT coalesce((SELECT max(id) FROM _task), 0), max(
                   coalesce((SELECT max(end_ns) FROM _task), 0),
                   coalesce((SELECT coalesce(end_ns, start_ns) FROM _call ORDER BY id DESC LIMIT 1), 0))"""
        [(count, end_ns)] = self.rows(sql)
        return count, max(end_ns, self._meta_number("end_ns"))

    def when(self, time_ns: int) -> str:
        """Return a moment of the memory history as text. Some snapshots give only the order of their events."""
        return f"event {time_ns:,}" if "memory_clock" in self.meta else duration(time_ns)

    def require_recorded(self, what: str) -> None:
        """Refuse to do `what` on an import."""
        if self.is_imported:
            raise NpudbgError(
                f"{what} needs a recorded run, and {self.name_shown} is an import. Record one with `npudbg run`."
            )

    def expected_process_traces(self) -> list[Path]:
        """Return where the traces of the processes that the program started should lie: beside this one."""
        names = self.parse(self.meta.get("process_traces", "[]"))
        folder = self.path.resolve().parent if self.path.is_symlink() else self.path.parent
        return [folder / Path(str(name)).name for name in names]

    def process_traces(self) -> list[Path]:
        """Return the traces of the processes that the program started, as far as they are there."""
        return [path for path in self.expected_process_traces() if path.is_file()]

    def import_notes(self) -> list[str]:
        """Return a sentence for each thing that an import skipped, repaired or doubts."""
        sql = "SELECT file, level, text, count FROM _import_note WHERE level NOT IN ('read', 'repeated', 'left out')"
        notes = []
        for file, level, text, count in self.rows(sql):
            amount = f"{count:,} " if count else ""
            notes.append(f"{file}: {level}: {amount}{text}.")
        return notes

    def has_requests(self) -> bool:
        """Return whether a batching server ran."""
        return bool(self.value("SELECT 1 FROM _request"))
