"""Moves records from the record buffer into a trace file."""

import os
import signal
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from itertools import chain, groupby
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from npudbg import __version__
from npudbg._core.records import Batch, Drain
from npudbg.errors import NpudbgError
from npudbg.text import storable
from npudbg.trace import checksum
from npudbg.trace.format import APPLICATION_ID, FORMAT_VERSION, PAGE_BYTES, SCHEMA, VIEWS, require_recent_sqlite, uri
from npudbg.trace.processes import WITH_THE_RUN, command_line, ending_text, shell_status
from npudbg.trace.records import DELETION, MANY
from npudbg.trace.rows import FIRST_PROCESS
from npudbg.trace.side_files import RecorderLock, is_being_written

BUFFER_BYTES = 16 << 20
_COMMIT_EVERY_S = 0.25
_BYTES_PER_BATCH = 1 << 20
_ROWS_PER_STATEMENT = 100
_decode = msgspec.msgpack.Decoder().decode
# These adapters change no value. They only spare sqlite3 a long search for each value of a type that has none.
sqlite3.register_adapter(type(None), dict[None, None]().get)
sqlite3.register_adapter(bool, int)


def free_name(stem: str, folder: Path = Path()) -> Path:
    """Return `stem.db`, or else the first of `stem-2.db`, `stem-3.db` and so on that is not taken."""
    path = folder / f"{stem}.db"
    number = 1
    while os.path.lexists(path):
        number += 1
        path = folder / f"{stem}-{number}.db"
    return path


def seal(path: Path, shrink: bool = False) -> None:
    """Fold the write-ahead log into the file, and add the checksum.

    Nothing happens while a reader has the file open, and the trace is whole anyway. `shrink` gives the file small
    pages, since most of a small trace is the first page of each table.
    """
    with suppress(sqlite3.Error, OSError), closing(sqlite3.connect(uri(path, "rw"), timeout=0.2, uri=True)) as db:
        db.execute("PRAGMA synchronous = OFF")
        if db.execute("PRAGMA journal_mode = DELETE").fetchone()[0] == "delete":
            if shrink:
                db.executescript("PRAGMA page_size = 1024; VACUUM")
            checksum.write(db, path)


def _name_and_value(column: str) -> tuple[str, str]:
    """Return the name of one of `insert_flat`'s columns, and the SQL for its value."""
    if column.endswith("?"):
        return column.removesuffix("?"), "nullif(?,-1)"
    name, _, constant = column.partition("=")
    return name, constant or "?"


@lru_cache(256)
def _insert_statement(on_conflict: str, table: str, columns: tuple[str, ...], row_count: int) -> str:
    names, values = zip(*map(_name_and_value, columns), strict=True)
    rows = ",".join([f"({','.join(values)})"] * row_count)
    return f"INSERT OR {on_conflict} INTO {table} ({','.join(names)}) VALUES {rows}"


def insert_flat(
    db: sqlite3.Connection, table: str, columns: tuple[str, ...], values: list[Any], verb: str = "FAIL"
) -> None:
    """Insert rows whose values lie end to end in one list, many rows to a statement. `verb` resolves conflicts.

    In a column that is written `name?`, -1 stands for NULL, which binds faster. One that is written `name=0` has
    that value in every row, and none in the list.
    """
    width = len([column for column in columns if "=" not in column])
    most_rows = min(_ROWS_PER_STATEMENT, db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // width)
    start = 0
    for row_count in (most_rows, 1):
        statement = _insert_statement(verb, table, columns, row_count)
        step = width * row_count
        while start + step <= len(values):
            db.execute(statement, values[start : start + step])
            start += step


_COLUMNS: dict[str, tuple[str, ...]] = {}


def _columns_of(db: sqlite3.Connection, table: str) -> tuple[str, ...]:
    if table not in _COLUMNS:
        _COLUMNS[table] = tuple(f'"{name}"' for _, name, *_ in db.execute(f"PRAGMA table_info({table})"))
    return _COLUMNS[table]


def replace_rows(db: sqlite3.Connection, table: str, rows: Iterable[Sequence[object]]) -> None:
    """Insert rows, each in place of any with the same key. Columns beyond the end of a row get their defaults."""
    for width, same_width in groupby(rows, len):
        insert_flat(db, table, _columns_of(db, table)[:width], list(chain.from_iterable(same_width)), "REPLACE")


def _delete_rows(db: sqlite3.Connection, table: str, keys: Sequence[Sequence[object]]) -> None:
    """Delete rows by the values of their first columns."""
    condition = " AND ".join(f"{column} = ?" for column in _columns_of(db, table)[: len(keys[0])])
    db.executemany(f"DELETE FROM {table} WHERE {condition}", keys)


def create_tables(db: sqlite3.Connection) -> None:
    """Make an empty trace with no views, and leave its transaction open. An import learns its views' clock later."""
    require_recent_sqlite()
    db.executescript(
        f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA synchronous = OFF; PRAGMA cache_size = -32768; BEGIN;"
        f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};" + SCHEMA.read_text()
    )
    set_meta(db, {"format_version": FORMAT_VERSION, "npudbg_version": __version__, "status": "interrupted"})
    replace_rows(db, "_process", [(FIRST_PROCESS,)])


def set_meta(db: sqlite3.Connection, meta: Mapping[str, object]) -> None:
    replace_rows(db, "_meta", [(key, storable(str(value))) for key, value in meta.items()])


def _another_run_writes(path: Path) -> NpudbgError:
    return NpudbgError(f"Another run is writing {path}. Choose another name with -o.")


def check_output(path: Path, replace: bool) -> None:
    """Refuse a path that must not be written to. An existing file may be replaced only if `replace` is true."""
    if path.exists() and not path.is_file():
        raise NpudbgError(f"{path} is not a plain file. Give -o the name of a file.")
    if is_being_written(path):
        raise _another_run_writes(path)
    if path.exists() and not replace:
        raise NpudbgError(f"{path} exists. Pass --force to replace it, or choose another name with -o.")


class TraceWriter:
    """The owner of a trace file while it is recorded. The trace's status is `interrupted` until `close` sets it.

    If the disk fails, recording stops, what was committed stays, and `failure` says why.
    """

    def __init__(self, path: Path, buffer: Any, meta: dict[str, object], replace: bool = False) -> None:
        self.path = path
        self.drain = Drain(buffer)
        self.task_count = 0
        self.has_calls = False
        self.failure: str | None = None
        self._committed_at = monotonic()
        require_recent_sqlite()
        self._claim(replace)
        try:
            self._create(meta)
        except sqlite3.Error as error:
            self._remove_files()
            self._lock.release()
            raise NpudbgError(f"Cannot write {path}: {error}. Choose another place with -o.") from None

    def _claim(self, replace: bool) -> None:
        check_output(self.path, replace)
        try:
            if self.path.is_symlink():  # The link is replaced, so the lock belongs beside it and not beside its target.
                self.path.unlink()
            self._lock = RecorderLock(self.path)
            self._remove_files()
        except BlockingIOError:
            raise _another_run_writes(self.path) from None
        except OSError as error:
            raise NpudbgError(f"Cannot write {self.path}: {error.strerror}. Choose another place with -o.") from None

    def _remove_files(self) -> None:
        for suffix in ("", "-wal", "-shm", "-journal"):
            self.path.with_name(self.path.name + suffix).unlink(missing_ok=True)

    def _create(self, meta: dict[str, object]) -> None:
        self._db = sqlite3.connect(self.path.absolute(), isolation_level=None, check_same_thread=False)
        create_tables(self._db)
        set_meta(self._db, meta)
        self._command = command_line(meta)
        self._db.execute("UPDATE _process SET command = ?", (self._command,))
        self._db.executescript(
            f"BEGIN; {VIEWS.read_text()} COMMIT; PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 4096"
        )

    def pump(self, everything: bool = False) -> None:
        """Write some of what is waiting. With `everything`, write and commit all of it, pending tasks too."""
        if self.failure:
            return
        try:
            while self.drain.backlog:
                self._write(self.drain.take(_BYTES_PER_BATCH))
                if not everything:
                    break
            if everything or monotonic() - self._committed_at >= _COMMIT_EVERY_S:
                self._write(self.drain.take_pending(everything))
                self._db.commit()
                self._committed_at = monotonic()
        except sqlite3.OperationalError as error:
            self._fail(error)

    def _fail(self, error: sqlite3.Error) -> None:
        self.failure = (
            f"Recording into {self.path} stopped: {error}. The trace keeps what came before. "
            "Free some space, or choose another place with -o."
        )
        self.drain.abandon()
        with suppress(sqlite3.Error):
            self._db.rollback()

    def _write(self, batch: Batch) -> None:
        fixed_size_rows = (
            ("_task", batch.tasks, "FAIL"),
            ("_task", batch.tasks_again, "REPLACE"),
            ("_call", batch.calls, "FAIL"),
            ("_call", batch.calls_again, "REPLACE"),
        )
        if not batch.packed and not any(rows.count for _, rows, _ in fixed_size_rows):
            return
        if not self._db.in_transaction:
            self._db.execute("BEGIN")
        tables: dict[str, list[list[object]]] = defaultdict(list)
        for table, row in map(_decode, batch.packed):
            tables[table].append(row)
        if "_allocation" in tables:  # Most are freed within the batch, and only the later row needs writing.
            tables["_allocation"] = list({row[0]: row for row in tables["_allocation"]}.values())
        deletions = {table: tables.pop(table) for table in list(tables) if table.startswith(DELETION)}
        for table, packed_rows in tables.items():
            if table.startswith(MANY):
                name = table.removeprefix(MANY)
                insert_flat(self._db, name, _columns_of(self._db, name), list(chain.from_iterable(packed_rows)))
            else:
                replace_rows(self._db, table, packed_rows)
        for table, keys in deletions.items():
            _delete_rows(self._db, table.removeprefix(DELETION), keys)
        for table, rows, on_conflict in fixed_size_rows:
            insert_flat(self._db, table, *rows.flat(_columns_of(self._db, table)), on_conflict)
        self.task_count += batch.tasks.count
        self.has_calls = self.has_calls or batch.calls.count > 0

    def _end_processes(self, meta: dict[str, object], returncode: int | None) -> None:
        """Complete the row of the process that npudbg started, and those of any that the engine did not see end."""
        self._db.execute("UPDATE _process SET command = ? WHERE id = ?", (self._command, FIRST_PROCESS))
        if returncode is None:
            return
        exception = self._db.execute("SELECT max(value) FROM _meta WHERE key = 'exception'").fetchone()[0]
        update = "UPDATE _process SET exit_code = ?, ending = coalesce(ending, ?) WHERE"
        self._db.execute(f"{update} id = ?", (meta["exit_code"], ending_text(returncode, exception), FIRST_PROCESS))
        self._db.execute(f"{update} ending IS NULL", (shell_status(-signal.SIGKILL), WITH_THE_RUN))

    def close(self, meta: dict[str, object], returncode: int | None = None) -> None:
        """Write the rest and these last facts, and leave one self-contained file."""
        self.pump(everything=True)
        try:
            if not self.failure:
                set_meta(self._db, meta)
                self._end_processes(meta, returncode)
            self._db.execute("PRAGMA busy_timeout = 200")
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.OperationalError as error:
            self._fail(error)
        self._db.close()
        seal(self.path)
        self._lock.release()
