"""Runs a user's own SQL, read-only. `npudbg query` must start at once, so this does without sqlite-utils."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import suggestion
from npudbg.trace.format import VIEWS

_ALLOWED = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_PRAGMAS_WITH_ARGUMENT = (
    *("table_info", "table_xinfo", "table_list", "index_list", "index_info", "index_xinfo"),
    *("integrity_check", "quick_check"),
)
_PRAGMAS_WITHOUT_ARGUMENT = (
    "user_version",
    "application_id",
    "page_count",
    "page_size",
    "journal_mode",
    "data_version",
)


class View(NamedTuple):
    """A public view, with what it and each of its columns mean."""

    name: str
    meaning: str
    columns: dict[str, str]


def views() -> list[View]:
    """Return the public views, with the comments of views.sql."""
    found = []
    for meaning, name, body in re.findall(r"-- (.*)\nCREATE VIEW (\w+) AS SELECT\n([^\0]*?)\nFROM", VIEWS.read_text()):
        found.append(View(name, meaning, dict(re.findall(r"(\w+),? +-- (.*)", body))))
    return found


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    if action == sqlite3.SQLITE_PRAGMA:
        name = (first or "").lower()
        allowed = name in _PRAGMAS_WITH_ARGUMENT or (name in _PRAGMAS_WITHOUT_ARGUMENT and second is None)
    elif action == sqlite3.SQLITE_UPDATE:
        allowed = first == "sqlite_master"  # SQLite asks for this when json_each and its like are first used.
    else:
        allowed = action in _ALLOWED and second != "load_extension"
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def forbid_changes(db: sqlite3.Connection) -> None:
    """Let a connection only read: it can then not attach a file, set a pragma or make a temporary table either."""
    db.set_authorizer(_authorize)


def _advice(message: str) -> str:
    """Return the next step for one of SQLite's messages, with a space before it."""
    known = views()
    names = [view.name for view in known]
    if message.startswith("no such table: "):
        return f"{suggestion(message.rpartition(' ')[2], names)} The views are: {', '.join(names)}."
    if message.startswith("no such column: "):
        columns = {column for view in known for column in view.columns}
        near = suggestion(message.rpartition(" ")[2].rpartition(".")[2], columns)
        return f"{near} `PRAGMA table_info(tasks)` lists a view's columns."
    if re.search("authoriz|readonly|cannot modify|may not be", message):
        return " A trace is read-only: use SELECT."
    if "one statement" in message:
        return " Run them one by one."
    if "malformed" in message and "JSON" not in message:
        return " The trace is damaged: copy it again, or record the run anew."
    return " Check the statement."


@contextmanager
def explained() -> Iterator[None]:
    """Turn SQLite's complaints about a user's statement into one clear message."""
    try:
        yield
    except (sqlite3.Error, sqlite3.Warning, ValueError, MemoryError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
            raise Cancelled from None
        message = str(error).rstrip(".") or "out of memory"
        raise NpudbgError(f"SQL error: {message}.{_advice(message)}") from None


def execute(db: sqlite3.Connection, sql: str) -> tuple[list[str], sqlite3.Cursor]:
    """Run a statement. Return its column names, made unique, and its cursor, to fetch from inside `explained`."""
    with explained():
        cursor = db.execute(sql)
    if cursor.description is None:
        raise NpudbgError("There is no SQL statement to run. Try: SELECT * FROM tasks LIMIT 10")
    names: list[str] = []
    for name, *_ in cursor.description:
        unique = name
        number = 1
        while unique in names:
            number += 1
            unique = f"{name}_{number}"
        names.append(unique)
    return names, cursor


def cell_text(value: object) -> str:
    """Return a value as the tables show it."""
    if isinstance(value, bytes):
        return value.hex()
    return "NULL" if value is None else str(value)


def task_column(names: list[str], sql: str) -> int | None:
    """Return the place of the column that holds task ids: `task_id`, or `id` when the rows come from `tasks`."""
    lower = [name.lower() for name in names]
    first_table = re.search(r"\bfrom\s+[\"`]?(\w+)", sql, re.IGNORECASE)
    wanted = ["task_id"]
    if first_table and first_table[1].lower() == "tasks":
        wanted.append("id")
    wanted += [name for name in lower if name.endswith("task_id")]
    return next((lower.index(name) for name in wanted if name in lower), None)
