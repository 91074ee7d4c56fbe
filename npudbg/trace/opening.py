"""Opens a trace for reading: checks the file, recovers it after a kill, and migrates one of an older format."""

import os
import sqlite3
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from npudbg.errors import Cancelled, NpudbgError
from npudbg.trace import checksum, definitions, migrated_copies, progress, side_files
from npudbg.trace.format import APPLICATION_ID, FORMAT_VERSION, damaged, require_recent_sqlite
from npudbg.trace.migrated_copies import Progress

_HOW_TO_RECORD = "Record one with `npudbg run PROG.py`."
_STEPS_BETWEEN_SIGNAL_CHECKS = 500_000
_MOST_STEPS_FOR_STATED_VERSION = 10_000


class Opened(NamedTuple):
    db: sqlite3.Connection
    """A read-only connection."""
    file: Path
    """The file behind the connection."""
    version: int
    """The format of that file."""
    has_checksum: bool
    """Whether a checksum shows that the user's file is just as npudbg left it."""


def _require_readable_file(path: Path) -> None:
    if not path.exists():
        raise NpudbgError(f"{path} does not exist. Check the path, or record it with `npudbg run -o`.")
    if not path.is_file():
        raise NpudbgError(f"{path} is not a file, so not an npudbg trace. {_HOW_TO_RECORD}")
    if not os.access(path, os.R_OK):
        raise NpudbgError(f"{path} is not readable. Check its permissions.")


def _stated_version(db: sqlite3.Connection) -> int:
    """Return the format that the `meta` view states, or 0. The view is not yet trusted, so it gets little time."""
    db.set_progress_handler(lambda: True, _MOST_STEPS_FOR_STATED_VERSION)
    try:
        rows = db.execute("SELECT CAST(value AS INTEGER) FROM meta WHERE key = 'format_version'").fetchall()
    except sqlite3.OperationalError:
        return 0
    return max((version or 0 for (version,) in rows), default=0)


def _checked_version(db: sqlite3.Connection, path: Path) -> int:
    """Return the file's format, if it is a trace of a format that this release reads, with that format's schema."""
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        what = "an SQLite database, but" if path.stat().st_size else "empty, so"
        raise NpudbgError(f"{path} is {what} not an npudbg trace. {_HOW_TO_RECORD}")
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    newest = version if version > FORMAT_VERSION else max(version, _stated_version(db))
    if newest > FORMAT_VERSION:
        raise NpudbgError(
            f"{path} uses trace format {newest}; this npudbg reads up to {FORMAT_VERSION}. Upgrade npudbg to open it."
        )
    if version < 1:
        raise damaged(path, "it states no format")
    # Python handles a signal only while it runs Python code, so this lets Ctrl-C end a long statement.
    db.set_progress_handler(progress.beat, _STEPS_BETWEEN_SIGNAL_CHECKS)
    if alteration := definitions.first_alteration(db, version):
        raise damaged(path, alteration)
    return version


def _refusal(path: Path, error: Exception) -> NpudbgError:
    code = getattr(error, "sqlite_errorcode", None)
    if code == sqlite3.SQLITE_INTERRUPT:
        return Cancelled()
    if code == sqlite3.SQLITE_NOTADB:
        hint = f"To record it, use `npudbg run {path}`." if path.suffix == ".py" else _HOW_TO_RECORD
        return NpudbgError(f"{path} is not an npudbg trace. {hint}")
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR_LOCK, sqlite3.SQLITE_IOERR_RDLOCK):
        return NpudbgError(
            f"{path} cannot be locked for reading ({error}). Copy it to a local disk, and open the copy."
        )
    return damaged(path, error)


def open_as_stored(path: Path) -> Opened:
    """Check a trace and open it in the format that it has, which may be an older one."""
    require_recent_sqlite()
    _require_readable_file(path)
    with ExitStack() as on_failure:
        try:
            db = on_failure.enter_context(closing(side_files.connect_read_only(path)))
            db.text_factory = lambda raw: raw.decode("utf-8", "replace")
            db.execute("PRAGMA trusted_schema = OFF")
            version = _checked_version(db, path)
            checksum_holds = checksum.holds(db, path)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            raise _refusal(path, error) from None
        if checksum_holds is False:
            raise damaged(path, "its checksum is wrong")
        on_failure.pop_all()
    return Opened(db, path, version, bool(checksum_holds))


def _open_sound_copy(copy: Path) -> Opened | None:
    """Open a migrated copy, unless it is missing or anything has changed it since it was made."""
    with suppress(NpudbgError):
        opened = open_as_stored(copy)
        if opened.version == FORMAT_VERSION and (opened.has_checksum or migrated_copies.is_large_and_untouched(copy)):
            return opened
        opened.db.close()
    return None


def _open_migrated(old: Opened, progress: Progress) -> Opened:
    cause = "no folder for it can be made"
    for copy in migrated_copies.places_for(old.file):
        opened = _open_sound_copy(copy)
        if opened is None:
            try:
                migrated_copies.make(old.db, copy, progress)
            except migrated_copies.CannotWrite as error:
                cause = str(error)
                continue
            except sqlite3.DatabaseError as error:
                raise _refusal(old.file, error) from None
            opened = open_as_stored(copy)
        return opened._replace(has_checksum=old.has_checksum)
    raise NpudbgError(
        f"{old.file} uses trace format {old.version}, so it is read through a copy, which cannot be written: {cause}. "
        "Set XDG_CACHE_HOME to a writable folder with room for it."
    )


def open_file(path: Path, progress: Progress = lambda text: None) -> Opened:
    """Open a trace in the current format. A file of an older format is never changed."""
    opened = open_as_stored(path)
    if opened.version < FORMAT_VERSION:
        with closing(opened.db):
            return _open_migrated(opened, progress)
    if side_files.has_rows_in_log(path) and not side_files.is_being_written(path):
        opened.db.close()
        side_files.fold_log_in(path)
        return open_as_stored(path)
    return opened


def connect(path: Path) -> sqlite3.Connection:
    """Return a read-only connection to a trace, with the current views."""
    return open_file(path).db


def doubts_about(path: Path, opened: Opened) -> list[str]:
    """Return a warning for each reason why an open trace may lack rows that were recorded."""
    if side_files.is_being_written(path):
        if opened.file == path:
            return []
        return [f"{path} is still being written by an older npudbg, so it is shown as it stands now."]
    if not side_files.uses_log(path) or side_files.has_rows_in_log(path):
        return []
    sql = "SELECT 1 FROM _meta WHERE key IN ('exit_code', 'drained') OR (key = 'status' AND value = 'complete')"
    try:
        if opened.db.execute(sql).fetchall():
            return []
    except sqlite3.DatabaseError as error:
        raise _refusal(path, error) from None
    return [
        f"{path} was not closed by its recorder, and its write-ahead log {side_files.log_path(path).name} is missing, "
        "so it may lack most of the run. Copy the log too, or open the original once and then copy it again."
    ]


def prepare(path: Path, progress: Progress) -> list[str]:
    """Do the slow part of opening a trace now, with progress, and return the warnings that the user should see."""
    opened = open_file(path, progress)
    with closing(opened.db):
        return doubts_about(path, opened)
