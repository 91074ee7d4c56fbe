"""What marks a file as a trace, and how one is opened for reading."""

import os
import sqlite3
import textwrap
from pathlib import Path
from urllib.parse import quote

from npudbg.errors import NpudbgError
from npudbg.trace import checksum

FORMAT_VERSION = 1
APPLICATION_ID = 0x4E505544  # "NPUD"
PAGE_BYTES = 8192
CHECKPOINT_PAGE_BYTES = 1 << 16
"""The unit in which checkpoints store device memory."""
SCHEMA = Path(__file__).with_name("schema.sql")
VIEWS = Path(__file__).with_name("views.sql")
_HOW_TO_RECORD = "Record one with `npudbg run PROG.py`."


def uri(path: Path, mode: str) -> str:
    return f"file:{quote(os.fsencode(path.absolute()))}?mode={mode}"


def connect(path: Path) -> sqlite3.Connection:
    """A read-only connection to a trace that this release can read."""
    if not path.exists():
        raise NpudbgError(f"{path} does not exist. Check the path, or record it with `npudbg run -o`.")
    if not path.is_file():
        raise NpudbgError(f"{path} is not a file, so not an npudbg trace. {_HOW_TO_RECORD}")
    if not os.access(path, os.R_OK):
        raise NpudbgError(f"{path} is not readable. Check its permissions.")
    db = sqlite3.connect(uri(path, "ro"), uri=True, check_same_thread=False, isolation_level=None)
    try:
        db.text_factory = lambda raw: raw.decode("utf-8", "replace")
        db.execute("PRAGMA trusted_schema = OFF")
        _check(db, path)
    except BaseException:
        db.close()
        raise
    return db


def _check(db: sqlite3.Connection, path: Path) -> None:
    try:
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            what = "an SQLite database, but" if path.stat().st_size else "empty, so"
            raise NpudbgError(f"{path} is {what} not an npudbg trace. {_HOW_TO_RECORD}")
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version <= FORMAT_VERSION:
            stated = db.execute("SELECT CAST(value AS INTEGER) FROM meta WHERE key = 'format_version'")
            version = max([version, *(row[0] or 0 for row in stated)])
        if version <= FORMAT_VERSION and checksum.holds(db, path) is False:
            raise damaged(path, "its checksum is wrong")
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            hint = f"To record it, use `npudbg run {path}`." if path.suffix == ".py" else _HOW_TO_RECORD
            raise NpudbgError(f"{path} is not an npudbg trace. {hint}") from None
        raise damaged(path, error) from None
    if version > FORMAT_VERSION:
        raise NpudbgError(
            f"{path} uses trace format {version}; this npudbg reads up to {FORMAT_VERSION}. Upgrade npudbg to open it."
        )


def is_trace(head: bytes) -> bool:
    """By a file's first bytes."""
    return head.startswith(b"SQLite format 3") and head[68:72] == APPLICATION_ID.to_bytes(4)


def damaged(path: Path, cause: object) -> NpudbgError:
    cause = textwrap.shorten(str(cause), 300, placeholder="…")  # SQLite may quote the whole schema.
    return NpudbgError(f"{path} is a damaged trace ({cause}). Copy it again, or record the run anew.")
