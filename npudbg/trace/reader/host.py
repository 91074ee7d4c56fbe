"""What the host did: its threads, their calls and their spans."""

from functools import cached_property, lru_cache
from pathlib import Path

from npudbg.trace.reader.file import TraceFile, as_tuple
from npudbg.trace.rows import Call, Span, Thread


class HostLookups(TraceFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.name = lru_cache(5_000)(self._name)

    @cached_property
    def threads(self) -> dict[int, Thread]:
        """The threads that made calls or have spans."""
        sql = """SELECT * FROM _thread t WHERE EXISTS (SELECT 1 FROM _call WHERE thread_id = t.id)
                 OR EXISTS (SELECT 1 FROM _span WHERE thread_id = t.id AND depth >= 0)"""
        return {thread.id: thread for thread in self.all(Thread, sql)}

    def call(self, call_id: int | None) -> Call | None:
        return self.one(Call, "SELECT * FROM _call WHERE id = ?", call_id)

    def span(self, span_id: int | None) -> Span | None:
        return self.one(Span, "SELECT * FROM _span WHERE id = ?", span_id)

    def _name(self, name_id: int) -> str:
        _, text, _ = self._required(as_tuple, "_name", name_id)
        return str(text)
