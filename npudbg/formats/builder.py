"""A trace that an import fills. Readers give it the file's own times; they become relative when all is read."""

import sqlite3
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import sqlite_utils

from npudbg.formats.files import Source
from npudbg.formats.runs import Run
from npudbg.text import storable
from npudbg.trace.format import VIEWS
from npudbg.trace.recording import Recording
from npudbg.trace.writer import create_tables, seal, set_meta

_ROWS_HELD = 20_000
_TIMES = {
    "_sample": ("time_ns",),
    "_collective": ("start_ns",),
    "_memory_event": ("time_ns",),
    "_allocation": ("alloc_ns", "free_ns"),
    "_error": ("time_ns",),
}
_MEMORY_TABLES = ("_memory_event", "_allocation", "_error")


class Builder(Recording):
    def __init__(self, path: Path, several_runs: bool) -> None:
        super().__init__(None, 1 << 62)
        self._path, self.db = path, sqlite3.connect(path, isolation_level=None)
        self.db.execute("PRAGMA journal_mode = OFF")
        create_tables(self.db)
        tables = sqlite_utils.Database(self.db, execute_plugins=False, recursive_triggers=False).tables
        self._indexes = [(t, index) for t in tables for index in t.indexes if index.origin == "c" and not index.partial]
        for _, index in self._indexes:  # Building them last is faster.
            self.db.execute(f"DROP INDEX {index.name}")
        self.facts: dict[str, object] = {"source": "measured"}
        self.memory_has_times = True
        self.several_runs = several_runs
        self._held: dict[str, list[tuple[object, ...]]] = defaultdict(list)
        self._notes: Counter[tuple[str, str, str]] = Counter()
        self._keyed: dict[tuple[object, ...], int] = {}
        self._devices: set[int] = set()

    @property
    def keeps_data(self) -> bool:
        return True

    def row(self, table: str, *values: object) -> None:
        rows = self._held[table]
        rows.append(values)
        if len(rows) >= (1 if table == "_blob" else _ROWS_HELD):
            self.flush()

    def flush(self) -> None:
        for table, rows in self._held.items():
            statement = f"INSERT OR REPLACE INTO {table} VALUES ({','.join('?' * len(rows[0]))})"
            self.db.executemany(statement, ([storable(v) if type(v) is str else v for v in row] for row in rows))
        self._held.clear()

    def once(self, table: str, *values: object) -> int:
        """The id of the row with these values."""
        key = table, *values
        if key not in self._keyed:
            self._keyed[key] = self.add(table, *values)
        return self._keyed[key]

    def note(self, source: Source, level: str, text: str, count: int | None = None) -> None:
        """A count of 0 leaves no note."""
        if count != 0:
            self._notes[source.path.name, level, text] += count or 0

    def device(self, run: Run, number: int | None = None) -> int:
        """The trace's number for a device of a run. Among several runs that is its rank, where it is free."""
        if number is None or number < 0:
            number = run.own_device if run.own_device is not None else next(iter(run.devices), run.rank or 0)
        if number not in run.devices:
            wanted = run.rank if self.several_runs and run.rank is not None and not run.devices else number
            run.devices[number] = max(self._devices) + 1 if wanted in self._devices else wanted
            self._devices.add(run.devices[number])
        return run.devices[number]

    def _timed(self) -> list[tuple[str, tuple[str, ...]]]:
        return [item for item in _TIMES.items() if self.memory_has_times or item[0] not in _MEMORY_TABLES]

    def start_at(self, earliest_ns: int | None) -> int:
        """Make all times so far count from the earliest one, and return that."""
        self.flush()
        starts = [
            self.db.execute(f"SELECT min({names[0]}) FROM {table}").fetchone()[0] for table, names in self._timed()
        ]
        origin: int = min((start for start in (*starts, earliest_ns) if start is not None), default=0)
        for table, names in self._timed():
            self.db.execute(f"UPDATE {table} SET {', '.join(f'{name} = {name} - {origin:d}' for name in names)}")
        self.facts["origin_ns"] = origin
        return origin

    def _one(self, sql: str) -> Any:
        return self.db.execute(sql).fetchone()[0]

    def finish(self) -> None:
        for (file, level, text), count in self._notes.items():
            self.add("_import_note", file, level, text, count or None)
        self.flush()
        for table, index in self._indexes:
            table.create_index(index.columns, index.name)
        ends = {"_span": "end_ns", "_call": "end_ns", "_sample": "time_ns", "_memory_event": "time_ns"}
        self.facts["end_ns"] = max(self._one(f"SELECT coalesce(max({name}), 0) FROM {t}") for t, name in ends.items())
        if not self.memory_has_times:
            self.facts["memory_clock"] = "order"
        set_meta(self.db, self.facts | {"status": "complete"})
        origin = self.facts["origin_ns"]
        views = VIEWS.read_text().replace("/*+origin*/", f"+ {origin}")
        self.db.executescript(views.replace("/*+memory origin*/", f"+ {origin if self.memory_has_times else 'NULL'}"))
        self.db.close()
        seal(self._path)
