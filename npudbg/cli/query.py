"""The `query` command, which runs read-only SQL on a trace."""

import csv
import json
import math
import sqlite3
import sys
from contextlib import closing
from itertools import chain
from pathlib import Path

import click

from npudbg.cli.inputs import trace_path
from npudbg.cli.output import PATH, is_json_strict, json_option, with_finite_numbers
from npudbg.cli.tables import print_rows
from npudbg.text import csv_cell
from npudbg.trace import opening, query

_ROWS_FOR_WIDTHS = 1000


def _plain_value(value: object) -> object:
    """Return bytes as hexadecimal text, an infinity as "inf" or "-inf", and anything else as it is."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value.hex() if isinstance(value, bytes) else value


def _csv_value(value: object) -> object:
    return csv_cell(value) if isinstance(value, str) else _plain_value(value)


def _print_json(names: list[str], first_rows: list[tuple[object, ...]], later_rows: sqlite3.Cursor) -> None:
    is_strict = is_json_strict()
    separator = "["
    for row in chain(first_rows, later_rows):
        values = map(with_finite_numbers, row) if is_strict else row
        sys.stdout.write(separator + json.dumps(dict(zip(names, map(_plain_value, values), strict=True))))
        separator = ",\n "
    print("]" if first_rows else "[]")


def _print_csv(names: list[str], first_rows: list[tuple[object, ...]], later_rows: sqlite3.Cursor) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(_csv_value, row) for row in chain([names], first_rows, later_rows))


def _texts(row: tuple[object, ...]) -> list[str]:
    return [query.cell_text(value) for value in row]


def _print_table(names: list[str], first_rows: list[tuple[object, ...]], later_rows: sqlite3.Cursor) -> None:
    is_number = [any(isinstance(row[column], int | float) for row in first_rows) for column in range(len(names))]
    print_rows(names, [_texts(row) for row in first_rows], map(_texts, later_rows), is_number)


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
    with closing(opening.connect(trace_path(path))) as db:
        query.forbid_changes(db)
        names, cursor = query.execute(db, sql)
        with query.explained():
            first_rows = cursor.fetchmany(_ROWS_FOR_WIDTHS)
            if as_json:
                _print_json(names, first_rows, cursor)
            elif as_csv:
                _print_csv(names, first_rows, cursor)
            else:
                _print_table(names, first_rows, cursor)
