"""The steps that bring a copy of an older trace up to the current format.

A step changes only tables. The views hold no data, so they are dropped before the steps and created anew after them.
A recorded trace does not list the steps that it needs no more, so each step begins by looking at the file's format.
"""

import re
import sqlite3

from sqlite_utils import Database, Migrations

from npudbg.chips.card_names import card_kernel
from npudbg.trace import definitions
from npudbg.trace.format import FORMAT_VERSION, SCHEMA, VIEWS, view_definitions
from npudbg.trace.processes import command_line
from npudbg.trace.rows import FIRST_PROCESS

_STEPS = Migrations("npudbg")


def _format_of(db: Database) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _meta(db: Database) -> dict[str, str]:
    return {str(row["key"]): str(row["value"]) for row in db.table("_meta").rows}


def _number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"-?[0-9]{1,19}", text) and abs(int(text)) < 1 << 63 else None


@_STEPS()
def add_processes(db: Database) -> None:
    """Give a trace of format 1 its one process. An import of several ranks did not keep them, so it has no rank."""
    if _format_of(db) > 1:
        return
    meta = _meta(db)
    db.execute(
        "CREATE TABLE _process (id INTEGER PRIMARY KEY, rank INTEGER, command TEXT, exit_code INTEGER, "
        "start_ns INTEGER, end_ns INTEGER, ending TEXT)"
    )
    db.execute(
        """CREATE TABLE _finding_process (
            finding_id INTEGER, process_id INTEGER, PRIMARY KEY (finding_id, process_id)
        ) WITHOUT ROWID"""
    )
    db.execute(
        """CREATE TABLE _output (
            id INTEGER PRIMARY KEY, process_id INTEGER NOT NULL, time_ns INTEGER NOT NULL, stream TEXT NOT NULL,
            text TEXT NOT NULL
        )"""
    )
    db.execute("CREATE INDEX _output_by_process ON _output (process_id, time_ns)")
    for table in ("_thread", "_stream", "_pool"):
        db.table(table).add_column("process_id", int, not_null_default=FIRST_PROCESS)
    devices = {row["device"] for row in db.table("_stream").rows_where(select="DISTINCT device")}
    db.table("_process").insert(
        {
            "id": FIRST_PROCESS,
            "rank": _number(meta.get("rank")) if len(devices) <= 1 else None,
            "command": command_line(meta),
            "exit_code": _number(meta.get("exit_code")),
        }
    )


@_STEPS()
def add_card_kernels(db: Database) -> None:
    """Give the PyTorch operators in a trace of format 1 the names that a card's profile has for them."""
    if _format_of(db) > 1:
        return
    db.execute(
        "CREATE TABLE _card_kernel "
        "(plan_id INTEGER PRIMARY KEY, name TEXT NOT NULL, op_type TEXT NOT NULL, core TEXT NOT NULL)"
    )
    plans = db.execute(
        """SELECT p.id, p.op_type, sum(NOT o.is_output), sum(o.is_output)
           FROM (SELECT plan_id, min(id) AS id FROM _launch GROUP BY plan_id) l
           JOIN _plan p ON p.id = l.plan_id JOIN _operand o ON o.launch_id = l.id
           WHERE p.op_type LIKE '%::%' GROUP BY p.id"""
    )
    for plan_id, op_type, inputs, outputs in plans.fetchall():
        if card := card_kernel(str(op_type), inputs, outputs):
            db.execute("INSERT INTO _card_kernel VALUES (?, ?, ?, ?)", [plan_id, *card])


@_STEPS()
def add_calls_of_operators(db: Database) -> None:
    """Make room for PyTorch's operators as data. A trace of format 1 has none: it holds what each one wrote."""
    if _format_of(db) > 1:
        return
    db.table("_foreign").add_column("call", str)
    db.execute("CREATE TABLE _task_numbers (task_id INTEGER PRIMARY KEY, numbers BLOB NOT NULL)")


@_STEPS()
def add_ranks_of_imports(db: Database) -> None:
    """Make room for what an import of format 1 did not keep: its ranks, their peers and links, and kernels' blocks."""
    if _format_of(db) > 1:
        return
    for table in ("_rank", "_peer_wait", "_link_use", "_summary", "_block_counter"):
        db.execute(re.findall(rf"CREATE TABLE {table} [^;]*", SCHEMA.read_text())[0])


def _make_room(db: Database) -> None:
    """Drop npudbg's views, all triggers, and whatever a user has added under a name that npudbg now needs."""
    old_names = definitions.fingerprints_of(_format_of(db))
    new_names = definitions.fingerprints_of(FORMAT_VERSION)
    for trigger in db.triggers:
        db.execute(f"DROP TRIGGER {db.quote(trigger.name)}")
    for view in db.views:
        if view.name in old_names or view.name.lower() in new_names:
            view.drop()
    for table in db.tables:
        if table.name.lower() in new_names and table.name not in old_names:
            table.drop()


def migrate(connection: sqlite3.Connection) -> None:
    """Bring a writable copy of a trace up to the current format."""
    db = Database(connection, execute_plugins=False, recursive_triggers=False)
    _make_room(db)
    _STEPS.apply(db)
    db.table("_meta").insert({"key": "format_version", "value": str(FORMAT_VERSION)}, replace=True)
    meta = _meta(db)
    if "imported" in meta:
        db.executescript(view_definitions(_number(meta.get("origin_ns")) or 0, "memory_clock" not in meta))
    else:
        db.executescript(VIEWS.read_text())
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
