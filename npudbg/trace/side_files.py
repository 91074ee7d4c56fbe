"""The files that lie beside a trace while it is recorded: the recorder's lock, and SQLite's write-ahead log.

A recorder that is killed leaves both behind. Its latest rows, often all of them, are then only in the log.
"""

import errno
import fcntl
import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from npudbg.trace.format import uri

_WRITE_VERSION_OFFSET = 18
_WRITE_VERSION_WITH_LOG = 2
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def _beside(path: Path, suffix: str) -> Path:
    return Path(os.path.realpath(path) + suffix)


def log_path(path: Path) -> Path:
    return _beside(path, "-wal")


class RecorderLock:
    """The lock that says that a trace is being written. Raises BlockingIOError if another recorder holds it.

    On a file system that has no locks, as some NFS mounts do not, the trace is written without one.
    """

    def __init__(self, path: Path) -> None:
        self._path = _beside(path, "-lock")
        self._file = self._path.open("wb")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                self._file.close()
                raise

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()


def is_being_written(path: Path) -> bool:
    try:
        with _beside(path, "-lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def has_rows_in_log(path: Path) -> bool:
    try:
        return log_path(path).stat().st_size > 0
    except OSError:
        return False


def uses_log(path: Path) -> bool:
    """Return whether SQLite writes this file through a log, whether or not the log is there."""
    if os.path.exists(log_path(path)):
        # The file may be open in this process, and closing another descriptor of it would drop SQLite's locks.
        return True
    with path.open("rb") as file:
        return file.read(_WRITE_VERSION_OFFSET + 1)[_WRITE_VERSION_OFFSET:] == bytes([_WRITE_VERSION_WITH_LOG])


def fold_log_in(path: Path) -> None:
    """Move a dead recorder's log into its trace. Nothing happens if the file is read-only or another reader has it."""
    with suppress(sqlite3.Error, OSError), closing(sqlite3.connect(uri(path, "rw"), timeout=0, uri=True)) as db:
        if db.execute("PRAGMA journal_mode = DELETE").fetchone()[0] == "delete":
            _beside(path, "-lock").unlink(missing_ok=True)


def connect_read_only(path: Path) -> sqlite3.Connection:
    """Return a connection that sees the rows in the log too, also in a folder where SQLite can make no file."""
    options = ""
    lacks_log_index = False
    if uses_log(path) and not is_being_written(path):
        if not os.path.exists(log_path(path)):
            options = "&immutable=1"  # SQLite would otherwise make an empty log.
        elif not os.path.exists(_beside(path, "-shm")) and not os.access(log_path(path).parent, os.W_OK):
            lacks_log_index = True
            options = "&vfs=unix-none"
    db = sqlite3.connect(uri(path, "ro") + options, uri=True, check_same_thread=False, isolation_level=None)
    if lacks_log_index:
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # SQLite then keeps the log's index in memory.
    return db
