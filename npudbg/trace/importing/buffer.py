"""Collects the rows of an import, and inserts them in large batches."""

import sqlite3
from collections import defaultdict
from itertools import chain

import sqlite_utils

from npudbg.text import storable
from npudbg.trace.recording import Recording
from npudbg.trace.writer import insert_flat, replace_rows

_ROWS_HELD = 20_000
_NO_DATA_LIMIT = 1 << 62
_TABLES_WITHOUT_TEXT = ("_memory_event", "_sample")


def _storable_row(row: tuple[object, ...]) -> list[object]:
    return [storable(value) if type(value) is str else value for value in row]


class RowBuffer(Recording):
    """A `Recording` that writes straight into a database, since an import has no other process to send rows to."""

    def __init__(self, db: sqlite3.Connection) -> None:
        super().__init__(None, _NO_DATA_LIMIT)
        self._db = db
        self._schema = sqlite_utils.Database(db, execute_plugins=False, recursive_triggers=False)
        self._held: dict[str, list[tuple[object, ...]]] = defaultdict(list)
        self._ids_by_values: dict[tuple[object, ...], int] = {}

    @property
    def keeps_data(self) -> bool:
        return True

    def row(self, table: str, *values: object) -> None:
        rows = self._held[table]
        rows.append(values)
        if len(rows) >= _ROWS_HELD or table == "_blob":  # Blobs are too large to hold many of.
            self.flush()

    def once(self, table: str, *values: object) -> int:
        """Return the id of the row with these values, and add the row if it is new."""
        key = table, *values
        if key not in self._ids_by_values:
            self._ids_by_values[key] = self.add(table, *values)
        return self._ids_by_values[key]

    def flush(self) -> None:
        for table, rows in self._held.items():
            if table == "_allocation":  # Most are freed within the batch, and only their last row counts.
                rows = list({row[0]: row for row in rows}.values())
            if table in _TABLES_WITHOUT_TEXT:  # These have by far the most rows, so they go in many at a time.
                columns = tuple(column.name for column in self._schema.table(table).columns)
                insert_flat(self._db, table, columns[: len(rows[0])], list(chain.from_iterable(rows)))
            else:
                replace_rows(self._db, table, map(_storable_row, rows))
        self._held.clear()
