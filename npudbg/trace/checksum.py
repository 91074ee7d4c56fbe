"""SQLite does not notice a flipped bit in a value, so a finished trace holds a hash of its own file.

The hash leaves out the page that stores it. It is void once SQLite has changed the file, as a user may have it do.
"""

import sqlite3
from functools import lru_cache
from pathlib import Path

import xxhash

LARGEST_BYTES = 256 << 20
"""Reading a larger file would delay the first frame."""
_COUNTER, _SCHEMA_COUNTER, _VALID_FOR = slice(24, 28), slice(40, 44), slice(92, 100)
_PAGES_AT_ONCE = 128


def _of_file(path: Path, page_bytes: int, own_page: int) -> tuple[int, bytes]:
    """How often SQLite has changed the schema and the file, as one number, and the hash."""
    hasher = xxhash.xxh3_64()
    with path.open("rb") as file:
        start = bytearray(file.read(page_bytes * (own_page - 1)))
        changes = int.from_bytes(start[_SCHEMA_COUNTER] + start[_COUNTER])
        start[_COUNTER], start[_VALID_FOR] = bytes(4), bytes(8)
        hasher.update(start)
        file.seek(page_bytes, 1)
        while piece := file.read(page_bytes * _PAGES_AT_ONCE):
            hasher.update(piece)
    return changes, hasher.digest()


_of_unchanged_file = lru_cache(16)(lambda path, stamp, *layout: _of_file(path, *layout))


def _layout(db: sqlite3.Connection) -> tuple[int, int]:
    (own_page,) = db.execute("SELECT coalesce(max(rootpage), 2) FROM sqlite_master WHERE name = '_checksum'").fetchone()
    return db.execute("PRAGMA page_size").fetchone()[0], own_page


def write(db: sqlite3.Connection, path: Path) -> None:
    """The connection has no write-ahead log and no open transaction."""
    if path.stat().st_size <= LARGEST_BYTES:
        changes, digest = _of_file(path, *_layout(db))
        db.execute("INSERT OR REPLACE INTO _checksum VALUES (1, ?, ?)", (changes + 1, digest))
        db.commit()


def holds(db: sqlite3.Connection, path: Path) -> bool | None:
    """None if the file has no hash, or a void one."""
    stored, status = db.execute("SELECT changes, digest FROM _checksum").fetchone(), path.stat()
    if stored is None or status.st_size > LARGEST_BYTES or db.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
        return None
    changes, digest = _of_unchanged_file(path.absolute(), (status.st_ino, status.st_ctime_ns), *_layout(db))
    return digest == stored[1] if changes == stored[0] else None
