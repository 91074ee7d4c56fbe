import csv
import json
import math
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import click

from npudbg.cli.inputs import trace_path
from npudbg.cli.output import PATH, Table, json_option
from npudbg.text import csv_cell
from npudbg.trace import format, query

_ROWS_FOR_WIDTHS = 1000


def _json_value(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value.hex() if isinstance(value, bytes) else value


def _csv_value(value: object) -> object:
    return csv_cell(value) if isinstance(value, str) else _json_value(value)


def _print_json(names: list[str], first: list[tuple[object, ...]], cursor: sqlite3.Cursor) -> None:
    separator = "["
    for rows in (first, cursor):
        for row in rows:
            sys.stdout.write(separator + json.dumps(dict(zip(names, map(_json_value, row), strict=True))))
            separator = ",\n "
    print("]" if first else "[]")


def _print_csv(names: list[str], first: list[tuple[object, ...]], cursor: sqlite3.Cursor) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for rows in ([names], first, cursor):
        writer.writerows(map(_csv_value, row) for row in rows)


def _print_table(names: list[str], first: list[tuple[object, ...]], cursor: sqlite3.Cursor) -> None:
    right = [any(isinstance(row[column], int | float) for row in first) for column in range(len(names))]
    table = Table(names, [list(map(query.cell_text, row)) for row in first], right)
    for row in cursor:
        table.add(list(map(query.cell_text, row)))


@click.command("query", context_settings={"ignore_unknown_options": True})  # SQL may begin with a comment.
@click.argument("path", type=PATH)
@click.argument("sql")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def command(path: Path, sql: str, as_csv: bool, as_json: bool) -> None:
    """Run read-only SQL on a trace.

    The main views are meta, tasks, api_calls, pmc_samples, memory_events, errors and findings.
    """
    if as_csv and as_json:
        raise click.UsageError("Choose one of --csv and --json.")
    with closing(format.connect(trace_path(path))) as db:
        query.forbid_changes(db)
        db.set_progress_handler(lambda: 0, 100_000)  # Python then sees Ctrl-C during a long statement.
        names, cursor = query.execute(db, sql)
        with query.explained():
            first = cursor.fetchmany(_ROWS_FOR_WIDTHS)
            (_print_json if as_json else _print_csv if as_csv else _print_table)(names, first, cursor)
