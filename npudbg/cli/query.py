"""The `query` command, which runs read-only SQL on a trace."""

import sqlite3
import sys
from contextlib import closing
from itertools import chain
from pathlib import Path

import click

from npudbg.analysis import result_files
from npudbg.cli.inputs import rank_option, trace_path
from npudbg.cli.output import PATH, is_json_strict, json_option, showing_progress, with_finite_numbers
from npudbg.cli.tables import print_rows
from npudbg.trace import opening, query

_ROWS_FOR_WIDTHS = 1000


def _print_json(names: list[str], first_rows: list[tuple[object, ...]], later_rows: sqlite3.Cursor) -> None:
    rows: result_files.Rows = chain(first_rows, later_rows)
    if is_json_strict():
        rows = ([with_finite_numbers(value) for value in row] for row in rows)
    result_files.write_json(sys.stdout, names, rows)


def _texts(row: tuple[object, ...]) -> list[str]:
    return [query.cell_text(value) for value in row]


def _print_table(names: list[str], first_rows: list[tuple[object, ...]], later_rows: sqlite3.Cursor) -> None:
    is_number = [any(isinstance(row[column], int | float) for row in first_rows) for column in range(len(names))]
    print_rows(names, [_texts(row) for row in first_rows], map(_texts, later_rows), is_number)


@click.command("query", context_settings={"ignore_unknown_options": True})  # SQL may begin with a comment.
@click.argument("path", type=PATH)
@click.argument("sql")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@rank_option
@json_option
def command(path: Path, sql: str, as_csv: bool, rank: int | None, as_json: bool) -> None:
    """Run read-only SQL on a trace.

    The main views are meta, tasks, api_calls, pmc_samples, memory_events, errors and findings.
    """
    if as_csv and as_json:
        raise click.UsageError("Choose one of --csv and --json.")
    with closing(opening.connect(trace_path(path, rank=rank))) as db:
        query.forbid_changes(db)
        with showing_progress(), query.explained():
            names, cursor = query.execute(db, sql)
            first_rows = cursor.fetchmany(_ROWS_FOR_WIDTHS)
        with query.explained():
            if as_json:
                _print_json(names, first_rows, cursor)
            elif as_csv:
                result_files.write_csv(sys.stdout, names, chain(first_rows, cursor))
            else:
                _print_table(names, first_rows, cursor)
