"""The temporary folder in which an import works."""

import signal
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from npudbg.errors import NpudbgError


@contextmanager
def _ending_like_ctrl_c() -> Iterator[None]:
    """Make a request to terminate, or a lost terminal, raise KeyboardInterrupt, so that cleaning up can happen."""
    before = {}
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # `nohup` has the process ignore a lost terminal.
            with suppress(ValueError):  # Only the main thread may set a handler.
                before[number] = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """Give a folder beside the file that is to be made, and remove it afterwards. A failed write becomes a message."""
    try:
        with _ending_like_ctrl_c(), tempfile.TemporaryDirectory(prefix=".npudbg-", dir=target.parent) as folder:
            yield Path(folder)
    except (OSError, sqlite3.OperationalError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
            raise KeyboardInterrupt from None  # SQLite swallowed the one that Ctrl-C raised inside a statement.
        cause = getattr(error, "strerror", error)
        raise NpudbgError(f"Cannot write {target}: {cause}. Free some space, or choose another place.") from None
