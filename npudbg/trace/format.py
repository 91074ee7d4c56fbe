"""What marks a file as a trace, and the definitions of its tables and views."""

import os
import sqlite3
import textwrap
from pathlib import Path
from urllib.parse import quote

from npudbg.errors import NpudbgError

FORMAT_VERSION = 2
APPLICATION_ID = 0x4E505544  # "NPUD"
PAGE_BYTES = 8192
CHECKPOINT_PAGE_BYTES = 1 << 16
"""The unit in which checkpoints store device memory."""
SCHEMA = Path(__file__).with_name("schema.sql")
VIEWS = Path(__file__).with_name("views.sql")
OLDEST_SQLITE = (3, 22, 0)


def uri(path: Path, mode: str) -> str:
    """Return the URI with which SQLite opens a file in the mode `ro` or `rw`."""
    return f"file:{quote(os.fsencode(path.absolute()))}?mode={mode}"


def is_trace(head: bytes) -> bool:
    """Return whether a file that starts with these bytes is a trace."""
    return head.startswith(b"SQLite format 3") and head[68:72] == APPLICATION_ID.to_bytes(4)


def view_definitions(origin_ns: int, memory_has_times: bool) -> str:
    """Return the SQL that creates the views of an import, whose times count from `origin_ns` on its file's clock."""
    memory_origin = origin_ns if memory_has_times else "NULL"
    return (
        VIEWS.read_text().replace("/*+origin*/", f"+ {origin_ns}").replace("/*+memory origin*/", f"+ {memory_origin}")
    )


def require_recent_sqlite() -> None:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise NpudbgError(
            f"This Python uses SQLite {sqlite3.sqlite_version}, and traces need {'.'.join(map(str, OLDEST_SQLITE))} or "
            "later. Use a Python that brings a newer one, such as conda's."
        )


def damaged(path: Path, cause: object) -> NpudbgError:
    """Return the error that says that a trace is damaged, and how."""
    cause = textwrap.shorten(str(cause), 300, placeholder="…")  # SQLite may quote the whole schema.
    return NpudbgError(f"{path} is a damaged trace ({cause}). Copy it again, or record the run anew.")
