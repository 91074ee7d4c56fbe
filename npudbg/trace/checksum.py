"""The hash that a finished trace holds of its own file, since SQLite does not notice a flipped bit in a value.

The hash leaves out the page that stores it. It is void once SQLite has changed the file, which a user may have it do.
"""

import os
import sqlite3
from functools import lru_cache
from pathlib import Path

import xxhash

LARGEST_BYTES = 256 << 20
"""A larger file gets no checksum, because reading all of it would delay the first frame."""
# Fields of SQLite's file header.
_CHANGE_COUNTER = slice(24, 28)
_SCHEMA_COUNTER = slice(40, 44)
_LAST_WRITER = slice(92, 100)
_PAGES_AT_ONCE = 128


def _hash_file(path: Path, page_bytes: int, own_page: int) -> tuple[int, bytes]:
    """Return the header's two counts of changes as one number, and the hash.

    The header fields that storing the hash changes are hashed as zeros.
    """
    hasher = xxhash.xxh3_64()
    with path.open("rb") as file:
        start = bytearray(file.read(page_bytes * (own_page - 1)))
        changes = int.from_bytes(start[_SCHEMA_COUNTER] + start[_CHANGE_COUNTER])
        start[_CHANGE_COUNTER] = bytes(4)
        start[_LAST_WRITER] = bytes(8)
        hasher.update(start)
        file.seek(page_bytes, os.SEEK_CUR)
        while piece := file.read(page_bytes * _PAGES_AT_ONCE):
            hasher.update(piece)
    return changes, hasher.digest()


@lru_cache(16)
def _hash_file_once(path: Path, _inode: int, _changed_ns: int, page_bytes: int, own_page: int) -> tuple[int, bytes]:
    """Return what `_hash_file` does, which is remembered for as long as the file stays the same."""
    return _hash_file(path, page_bytes, own_page)


def _layout(db: sqlite3.Connection) -> tuple[int, int]:
    """Return the size of a page, and the number of the page that stores the hash."""
    (own_page,) = db.execute("SELECT coalesce(max(rootpage), 2) FROM sqlite_master WHERE name = '_checksum'").fetchone()
    (page_bytes,) = db.execute("PRAGMA page_size").fetchone()
    return page_bytes, own_page


def write(db: sqlite3.Connection, path: Path) -> None:
    """Store the file's hash. The connection must have no write-ahead log and no open transaction."""
    if path.stat().st_size <= LARGEST_BYTES:
        changes, digest = _hash_file(path, *_layout(db))
        db.execute("INSERT OR REPLACE INTO _checksum VALUES (1, ?, ?)", (changes + 1, digest))
        db.commit()


def holds(db: sqlite3.Connection, path: Path) -> bool | None:
    """Return whether the file matches its hash, or None if it has no hash or a void one."""
    stored = db.execute("SELECT changes, digest FROM _checksum").fetchone()
    status = path.stat()
    if stored is None or status.st_size > LARGEST_BYTES or db.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
        return None
    stored_changes, stored_digest = stored
    changes, digest = _hash_file_once(path.absolute(), status.st_ino, status.st_ctime_ns, *_layout(db))
    return digest == stored_digest if changes == stored_changes else None
