"""Moves records from the record buffer into a trace file."""

import fcntl
import os
import sqlite3
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from npudbg import __version__
from npudbg._core.records import Batch, Drain
from npudbg.errors import NpudbgError
from npudbg.text import storable
from npudbg.trace import checksum
from npudbg.trace.format import APPLICATION_ID, FORMAT_VERSION, PAGE_BYTES, SCHEMA, VIEWS, uri

BUFFER_BYTES = 16 << 20
_COMMIT_EVERY_S = 0.25
_BYTES_PER_BATCH = 1 << 20
_ROWS_PER_STATEMENT = 100
_decode = msgspec.msgpack.Decoder().decode
# They change nothing. But for a type with no adapter, binding searches at length for each value.
sqlite3.register_adapter(type(None), dict[None, None]().get)
sqlite3.register_adapter(bool, int)


def free_name(stem: str, folder: Path = Path()) -> Path:
    """`stem.db`, or the first of `stem-2.db`, `stem-3.db`, ... that is not taken."""
    path, number = folder / f"{stem}.db", 1
    while os.path.lexists(path):
        number += 1
        path = folder / f"{stem}-{number}.db"
    return path


def _lock_path(path: Path) -> Path:
    return path.with_name(path.name + "-lock")


def is_being_written(path: Path) -> bool:
    try:
        with _lock_path(path).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def seal(path: Path, shrink: bool = False) -> None:
    """Fold the write-ahead log into the file, and add the checksum.

    While a reader has it open this fails, and the trace is whole anyway. Most of a small trace is the first page of
    each table, so `shrink` gives it small pages.
    """
    with suppress(sqlite3.Error, OSError), closing(sqlite3.connect(uri(path, "rw"), timeout=0.2, uri=True)) as db:
        db.execute("PRAGMA synchronous = OFF")
        if db.execute("PRAGMA journal_mode = DELETE").fetchone()[0] == "delete":
            if shrink:
                db.executescript("PRAGMA page_size = 1024; VACUUM")
            checksum.write(db, path)


@lru_cache(256)
def _insert(verb: str, table: str, columns: tuple[str, ...], rows: int) -> str:
    row = ",".join("nullif(?,-1)" if name.endswith("?") else name.partition("=")[2] or "?" for name in columns)
    names = ",".join(name.partition("=")[0].rstrip("?") for name in columns)
    return f"INSERT OR {verb} INTO {table} ({names}) VALUES " + ",".join([f"({row})"] * rows)


def insert_flat(
    db: sqlite3.Connection, table: str, columns: tuple[str, ...], values: list[Any], verb: str = "FAIL"
) -> None:
    """Rows that lie end to end. In a column `name?`, -1 means NULL, and binds faster. `name=0` takes no value."""
    width, at = sum("=" not in name for name in columns), 0
    for rows in (_ROWS_PER_STATEMENT, 1):
        step, statement = width * rows, _insert(verb, table, columns, rows)
        while at + step <= len(values):
            db.execute(statement, values[at : at + step])
            at += step


def create_tables(db: sqlite3.Connection) -> None:
    """It leaves a transaction open. The views come apart, since an import knows its clock only later."""
    db.executescript(
        f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA synchronous = OFF; PRAGMA cache_size = -32768; BEGIN;"
        f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};" + SCHEMA.read_text()
    )
    set_meta(db, {"format_version": FORMAT_VERSION, "npudbg_version": __version__, "status": "interrupted"})


def set_meta(db: sqlite3.Connection, meta: Mapping[str, object]) -> None:
    rows = [(key, storable(str(value))) for key, value in meta.items()]
    db.executemany("INSERT OR REPLACE INTO _meta VALUES (?, ?)", rows)


def check_output(path: Path, replace: bool) -> None:
    if path.exists() and not path.is_file():
        raise NpudbgError(f"{path} is not a plain file. Give -o the name of a file.")
    if is_being_written(path):
        raise NpudbgError(f"Another run is writing {path}. Choose another name with -o.")
    if path.exists() and not replace:
        raise NpudbgError(f"{path} exists. Pass --force to replace it, or choose another name with -o.")


class TraceWriter:
    """Owns the output file. Its status stays `interrupted` until `close` says otherwise.

    If the disk fails, recording stops, what was committed stays, and `failure` tells why.
    """

    def __init__(self, path: Path, buffer: Any, meta: dict[str, object], replace: bool = False) -> None:
        self.path = path
        self.drain = Drain(buffer)
        self.task_count = 0
        self.failure: str | None = None
        self._committed_at = monotonic()
        self._claim(replace)
        try:
            self._create(meta)
        except sqlite3.Error as error:
            self._remove_files()
            self._unlock()
            raise NpudbgError(f"Cannot write {path}: {error}. Choose another place with -o.") from None

    def _claim(self, replace: bool) -> None:
        path = self.path
        check_output(path, replace)
        try:
            self._lock = _lock_path(path).open("wb")
        except OSError as error:
            raise NpudbgError(f"Cannot write {path}: {error.strerror}. Choose another place with -o.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise NpudbgError(f"Another run is writing {path}. Choose another name with -o.") from None
        self._remove_files()

    def _remove_files(self) -> None:
        for suffix in ("", "-wal", "-shm", "-journal"):
            self.path.with_name(self.path.name + suffix).unlink(missing_ok=True)

    def _unlock(self) -> None:
        _lock_path(self.path).unlink(missing_ok=True)
        self._lock.close()

    def _create(self, meta: dict[str, object]) -> None:
        self._db = sqlite3.connect(self.path.absolute(), isolation_level=None, check_same_thread=False)
        create_tables(self._db)
        self._columns = {
            table: tuple(row[1] for row in self._db.execute(f"PRAGMA table_info({table})"))
            for table in ("_task", "_call")
        }
        set_meta(self._db, meta)
        self._db.executescript(
            f"BEGIN; {VIEWS.read_text()} COMMIT; PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 4096"
        )

    def pump(self, everything: bool = False) -> None:
        """Write some of what is waiting; with `everything`, write and commit all, pending tasks too."""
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
        if not (
            batch.packed or batch.tasks.count or batch.tasks_again.count or batch.calls.count or batch.calls_again.count
        ):
            return
        if not self._db.in_transaction:
            self._db.execute("BEGIN")
        tables: dict[str, list[list[object]]] = defaultdict(list)
        for table, row in map(_decode, batch.packed):
            tables[table].append(row)
        if "_allocation" in tables:  # Most are freed within the batch, and only that row stays.
            tables["_allocation"] = list({row[0]: row for row in tables["_allocation"]}.values())
        for table, rows in tables.items():
            marks = ",".join("?" * len(rows[0]))
            self._db.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", rows)
        for table, new, again in (("_task", batch.tasks, batch.tasks_again), ("_call", batch.calls, batch.calls_again)):
            insert_flat(self._db, table, *new.flat(self._columns[table]))
            insert_flat(self._db, table, *again.flat(self._columns[table]), "REPLACE")
        self.task_count += batch.tasks.count

    @property
    def is_drained(self) -> bool:
        """Whether the simulation has said that it is over."""
        return not self.failure and bool(self._db.execute("SELECT 1 FROM _meta WHERE key = 'drained'").fetchall())

    def close(self, meta: dict[str, object]) -> None:
        """Write the rest and these last facts, and leave one self-contained file."""
        self.pump(everything=True)
        try:
            if not self.failure:
                set_meta(self._db, meta)
            self._db.execute("PRAGMA busy_timeout = 200")
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.OperationalError as error:
            self._fail(error)
        self._db.close()
        seal(self.path)
        self._unlock()
