"""The base of `Trace`: the connection, ways to run a query, and the wording of a damaged file."""

import json
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar

from npudbg.errors import Cancelled, NpudbgError
from npudbg.trace import format, opening
from npudbg.trace.query import forbid_changes

Row = TypeVar("Row")
_LARGEST_BLOB_BYTES = 1 << 30
_ERRORS_FROM_BAD_VALUES = (
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    AttributeError,
    AssertionError,
    MemoryError,
)


def as_tuple(*row: Any) -> tuple[Any, ...]:
    """Return a row as it is. Pass this to `one` or `all` where the row needs no type of its own."""
    return row


class TraceFile:
    """A read-only connection to a trace. SQLite's errors become messages that name the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        """The path that the user gave, which messages name."""
        opened = self._open(path)
        self.db = opened.db
        self.file = opened.file
        """The file that is read. For a trace of an older format, that is its migrated copy."""
        self._has_checksum = opened.has_checksum
        forbid_changes(self.db)
        self.blob = lru_cache(64)(self._blob)

    def _open(self, path: Path) -> opening.Opened:
        return opening.open_file(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        damage = self.blame(error) if error else None
        self.close()
        if damage:
            raise damage from None

    def close(self) -> None:
        self.db.close()

    def damaged(self, cause: object) -> NpudbgError:
        """Return the error that says that this trace is damaged, and how."""
        return format.damaged(self.path, cause)

    def blame(self, error: BaseException) -> NpudbgError | None:
        """Return a `damaged` error if a bad value in the file can explain this exception, and otherwise None.

        A file with no valid checksum may hold a value of any type where the code expects a number or a text.
        """
        if isinstance(error, _ERRORS_FROM_BAD_VALUES) and not self._has_checksum:
            return self.damaged(f"it holds a value that cannot be used: {type(error).__name__}: {error}")
        return None

    def rows(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[Any]:
        """Yield the rows of a query as tuples."""
        try:
            # `yield from` closes what it iterates over when the generator is dropped. `chain` shields the cursor
            # from that, because its connection may be closed by then.
            yield from chain(self.db.execute(sql, parameters))
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
                raise Cancelled from None
            raise self.damaged(error) from None

    def one(self, kind: Callable[..., Row], sql: str, *parameters: object) -> Row | None:
        """Return the first row of a query as `kind(*row)`, or None if there is no row."""
        found = list(self.rows(sql, parameters))
        return kind(*found[0]) if found else None

    def all(self, kind: Callable[..., Row], sql: str, *parameters: object) -> list[Row]:
        """Return every row of a query as `kind(*row)`."""
        return [kind(*row) for row in self.rows(sql, parameters)]

    def value(self, sql: str, *parameters: object) -> Any:
        """Return the single value that a query selects, or None if there is no row."""
        return self.one(lambda first: first, sql, *parameters)

    def _required(self, kind: Callable[..., Row], table: str, row_id: int) -> Row:
        """Return a row that another row refers to, so that its absence means damage."""
        found = self.one(kind, f"SELECT * FROM {table} WHERE id = ?", row_id)
        if found is None:
            raise self.damaged(f"{table.lstrip('_')} {row_id} is missing")
        return found

    def parse(self, text: str) -> Any:
        """Return the value of JSON that the trace holds."""
        try:
            return json.loads(text)
        except (ValueError, TypeError, RecursionError):
            raise self.damaged("a value is not valid JSON") from None

    def _blob(self, blob_id: int) -> bytes:
        _, size_bytes, data = self._required(as_tuple, "_blob", blob_id)
        with suppress(zlib.error, TypeError):
            if len(data) < size_bytes <= _LARGEST_BLOB_BYTES:
                data = zlib.decompressobj().decompress(data, size_bytes)
            if isinstance(data, bytes) and len(data) == size_bytes:
                return data
        raise self.damaged(f"blob {blob_id} cannot be unpacked")
