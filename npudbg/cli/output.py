"""What commands share when they print."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from time import monotonic
from typing import Self

import click
from rich.cells import cell_len, set_cell_size

from npudbg.errors import NpudbgError
from npudbg.text import plain, plain_lines

_FIRST_PROGRESS_S, _PROGRESS_EVERY_S = 0.4, 0.1

PATH = click.Path(path_type=Path, readable=False)
"""It checks nothing, but shells complete it."""
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
output_option = click.option("-o", "--output", type=PATH, metavar="TRACE", help="The trace to write.")
force_option = click.option("--force", is_flag=True, help="Replace the output file if it exists.")


def among(words: Callable[[], Iterable[str]]) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Completes a parameter from these words."""
    return lambda context, parameter, start: [word for word in words() if word.startswith(start)]


def has_terminal() -> bool:
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stdout))


def require_terminal(otherwise: str) -> None:
    if not has_terminal():
        raise NpudbgError(f"The interface needs a terminal. {otherwise}")


def say(text: str) -> None:
    """Data, with whatever came from a trace made harmless."""
    click.echo(plain_lines(text))


def note(text: str) -> None:
    click.echo(f"npudbg: {plain_lines(text)}", err=True)


def say_json(value: object) -> None:
    click.echo(json.dumps(value))


class Table:
    """Columns that are as wide as the first rows need. Numbers stand to the right."""

    def __init__(self, header: Sequence[str], first_rows: Sequence[Sequence[str]], right: Sequence[bool]) -> None:
        self._right = right
        self._widths = [
            max(cell_len(plain(row[column])) for row in (header, *first_rows)) for column in range(len(header))
        ]
        for row in (header, ["─" * width for width in self._widths], *first_rows):
            self.add(row)

    def add(self, row: Sequence[str]) -> None:
        cells = []
        for text, width, right in zip(map(plain, row), self._widths, self._right, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if right else text + padding)
        sys.stdout.write("  ".join(cells).rstrip() + "\n")


class ProgressLine:
    """The terminal's last row, kept apart from scrolling, so that a program's own output stays whole."""

    def __init__(self) -> None:
        self._enabled = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._due = monotonic() + _FIRST_PROGRESS_S
        self._rows = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._rows:
            self._write(f"\x1b7\x1b[r\x1b[{self._rows};1H\x1b[2K\x1b8")

    def _write(self, text: str) -> None:
        try:
            os.write(sys.stderr.fileno(), text.encode())
        except OSError:
            self._enabled = False

    def show(self, text: str) -> None:
        if not self._enabled or monotonic() < self._due:
            return
        self._due = monotonic() + _PROGRESS_EVERY_S
        try:
            columns, rows = os.get_terminal_size(sys.stderr.fileno())
        except OSError:
            return
        columns, rows = columns or 80, rows or 24
        if rows != self._rows:
            self._rows = rows
            self._write(f"\x1bD\x1b7\x1b[1;{rows - 1}r\x1b8\x1b[1A")
        self._write(f"\x1b7\x1b[{rows};1H\x1b[7m{set_cell_size(' npudbg: ' + plain(text), columns - 1)}\x1b[0m\x1b8")
