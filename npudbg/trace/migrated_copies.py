"""The copies, in the user's cache, through which traces of older formats are read.

A copy's name has two parts. The first follows from the original's path, and the second from the state of that file
and from the current schema. So a copy is never out of date, and a new one replaces those of the same original.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import xxhash

from npudbg import __version__
from npudbg.errors import NpudbgError
from npudbg.folders import cache_folder, scratch_folder
from npudbg.text import size
from npudbg.trace import checksum, definitions, side_files
from npudbg.trace.format import FORMAT_VERSION

Progress = Callable[[str], object]
_PAGES_PER_STEP = 2048
_KEPT_S = 30 * 24 * 3600
_NS_PER_S = 10**9
_WRITE_FAILURES = ("SQLITE_FULL", "SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR")


class CannotWrite(Exception):
    """The place for a copy is full or read-only."""


def _state_of(original: Path) -> list[object]:
    """Return what changes whenever the file's rows do, without reading them all."""
    status = original.stat()
    state: list[object] = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    if side_files.has_rows_in_log(original):
        with suppress(OSError):  # The recorder may close at any moment.
            log = side_files.log_path(original).stat()
            state += [log.st_size, log.st_mtime_ns]
    elif not side_files.uses_log(original):
        with original.open("rb") as file:
            state.append(file.read(100))  # The header counts changes, of which the clock may be too coarse for some.
    return state


def places_for(original: Path) -> Iterator[Path]:
    """Yield where the copy of a trace belongs: in the cache, and then, should that fail, in a temporary folder."""
    state = [__version__, definitions.fingerprints_of(FORMAT_VERSION), *_state_of(original)]
    path_hash = xxhash.xxh3_64_hexdigest(os.fsencode(original.resolve()))
    name = f"{path_hash}-{xxhash.xxh3_64_hexdigest(repr(state).encode())}.db"
    with suppress(NpudbgError):
        yield cache_folder("migrations") / name
    with suppress(OSError):
        yield scratch_folder() / name


def is_large_and_untouched(copy: Path) -> bool:
    """Return whether a copy that is too large for a checksum still bears the whole second that `make` stamped on it."""
    status = copy.stat()
    return status.st_size > checksum.LARGEST_BYTES and status.st_mtime_ns % _NS_PER_S == 0


def _remove_outdated(copy: Path) -> None:
    """Remove the other copies of the same original, and any file in the folder that is a month old."""
    same_original = copy.name.partition("-")[0]
    for other in copy.parent.iterdir():
        with suppress(OSError):
            if other != copy and (
                other.name.startswith(same_original) or other.stat().st_mtime < time.time() - _KEPT_S
            ):
                other.unlink()


def _copy_and_migrate(old: sqlite3.Connection, target: Path, progress: Progress) -> None:
    from npudbg.trace.migrations import migrate  # This imports sqlite-utils, which takes a while.

    old.execute("BEGIN")  # The copy is then of one moment, even if a recorder still writes.
    old.execute("SELECT 1 FROM sqlite_master").fetchall()
    page_bytes = old.execute("PRAGMA page_size").fetchone()[0]

    def on_step(_status: int, pages_left: int, pages: int) -> None:
        progress(f"{1 - pages_left / pages:.0%} of {size(pages * page_bytes)}")

    with closing(sqlite3.connect(target, isolation_level=None)) as db:
        db.text_factory = old.text_factory
        db.execute("PRAGMA synchronous = OFF")
        old.backup(db, pages=_PAGES_PER_STEP, progress=on_step)
        db.execute("PRAGMA journal_mode = DELETE")
        migrate(db)
        checksum.write(db, target)


def make(old: sqlite3.Connection, copy: Path, progress: Progress) -> None:
    """Copy an open trace and migrate the copy, which appears under its name only when it is whole."""
    partial = copy.with_name(f"partial-{os.urandom(8).hex()}")
    try:
        _remove_outdated(copy)
        _copy_and_migrate(old, partial, progress)
        now_s = int(time.time())
        os.utime(partial, (now_s, now_s))
        partial.replace(copy)
    except OSError as error:
        raise CannotWrite(error.strerror) from None
    except sqlite3.OperationalError as error:
        if getattr(error, "sqlite_errorname", "").startswith(_WRITE_FAILURES):
            raise CannotWrite(str(error)) from None
        raise
    finally:
        old.rollback()
        with suppress(OSError):
            partial.unlink()
