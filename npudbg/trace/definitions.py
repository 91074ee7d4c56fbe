"""Checks that a trace's tables and views are those that npudbg wrote, before any of them is read.

A view is SQL that the file brings along, and one that was replaced could run for ever or give wrong answers. Tables,
views and indexes that a user has added under other names are no concern of npudbg's.
"""

import re
import sqlite3
from functools import cache, lru_cache
from pathlib import Path

import xxhash

from npudbg.trace.format import FORMAT_VERSION, SCHEMA, VIEWS

_QUOTED_OR_COMMENT = re.compile(r"""('[^']*'|"[^"]*"|`[^`]*`)|--[^\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL)
_ADDED_ORIGIN = re.compile(r"(?<=_ns) \+ (?:-?\d+|NULL)\b")
_CREATED_NAME = re.compile(r"\s*CREATE (?:TABLE|VIEW) (\w+)")


def _without_comments(sql: str) -> str:
    return _QUOTED_OR_COMMENT.sub(r"\1", sql)


@lru_cache(256)  # A command opens its trace several times.
def fingerprint(sql: str) -> str:
    """Return a hash of a CREATE statement that ignores comments, spacing, quotes round names and an import's origin."""
    bare = _ADDED_ORIGIN.sub("", _without_comments(sql))
    return xxhash.xxh3_64_hexdigest("".join(bare.replace('"', "").split()).encode())


@cache
def fingerprints_of(version: int) -> dict[str, str]:
    """Return the fingerprint of each table and view of a format, by name. Those of older formats are stored."""
    if version < FORMAT_VERSION:
        lines = Path(__file__).with_name(f"format-{version}.txt").read_text().splitlines()
        return dict(line.split() for line in lines if not line.startswith("#"))
    statements = _without_comments(SCHEMA.read_text() + VIEWS.read_text()).split(";")
    return {created[1]: fingerprint(sql) for sql in statements if (created := _CREATED_NAME.match(sql))}


def first_alteration(db: sqlite3.Connection, version: int) -> str | None:
    """Return a clause that names the first table or view that is missing or was replaced, or None if there is none."""
    stored = dict(db.execute("SELECT name, sql FROM sqlite_master WHERE type IN ('table', 'view')"))
    for name, expected in fingerprints_of(version).items():
        noun = "table" if name.startswith("_") else "view"
        if name not in stored:
            return f"its {noun} {name} is missing"
        if fingerprint(str(stored[name])) != expected:
            return f"its {noun} {name} is not the one that npudbg wrote"
    return None
