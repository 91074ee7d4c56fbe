"""Prints tables that fit the terminal's width. Output to a file or a pipe has no limit, unless COLUMNS sets one."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest

from rich.cells import cell_len, chop_cells, set_cell_size

from npudbg.text import plain

Row = Sequence[str]
_GAP = "  "
_NARROWEST_TEXT = 20
"""A column of text is not made narrower than this, since little could be read in it."""


def screen_width() -> int:
    """Return how many cells a line of output may take."""
    return shutil.get_terminal_size((sys.maxsize, 24)).columns


def shortened(text: str, width: int) -> str:
    """Cut the middle out of a text that is too wide, since long names often differ only at their ends."""
    if cell_len(text) <= width:
        return text
    start = set_cell_size(text, width * 2 // 3).rstrip()
    end = set_cell_size(text[::-1], width - cell_len(start) - 1).rstrip()[::-1]
    return f"{start}…{end}"


def _line_width(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _natural_widths(rows: Sequence[Row]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def _narrowed(widths: Sequence[int], is_number: Sequence[bool], room: int) -> list[int]:
    """Narrow the widest columns of text until the line fits, or until they are as narrow as they may be."""

    def limited_to(limit: int) -> list[int]:
        return [width if number else min(width, limit) for width, number in zip(widths, is_number, strict=True)]

    limit = min(max(widths), room)
    while limit > _NARROWEST_TEXT and _line_width(limited_to(limit)) > room:
        limit -= 1
    return limited_to(limit)


def _print_line(cells: Row, widths: Sequence[int], is_number: Sequence[bool]) -> None:
    padded = []
    for text, width, number in zip(cells, widths, is_number, strict=True):
        padding = " " * (width - cell_len(text))
        padded.append(padding + text if number else text + padding)
    sys.stdout.write(_GAP.join(padded).rstrip() + "\n")


def _column_groups(widths: Sequence[int], room: int) -> list[list[int]]:
    """Divide the columns into groups that each fit. Every group starts with the first column, which names the row."""
    groups = [[0]]
    for column in range(1, len(widths)):
        with_column = [widths[other] for other in (*groups[-1], column)]
        if _line_width(with_column) > room and len(groups[-1]) > 1:
            groups.append([0])
        groups[-1].append(column)
    return groups


def print_table(header: Row, rows: Sequence[Row], is_number: Sequence[bool]) -> None:
    """Print a summary. Numbers stand to the right and stay whole.

    Where the screen is too narrow, long texts are shortened. Columns that still do not fit follow in a second table.
    """
    room = screen_width()
    lines = [[plain(text) for text in row] for row in (header, *rows)]
    natural = _natural_widths(lines)
    for count, group in enumerate(_column_groups(_narrowed(natural, is_number, room), room)):
        numbers = [is_number[column] for column in group]
        widths = _narrowed([natural[column] for column in group], numbers, room)
        if count:
            sys.stdout.write("\n")
        for position, line in enumerate(lines):
            cells = [shortened(line[column], width) for column, width in zip(group, widths, strict=True)]
            _print_line(cells, widths, numbers)
            if position == 0:
                _print_line(["─" * width for width in widths], widths, numbers)


def _print_folded(row: Row, widths: Sequence[int], is_number: Sequence[bool]) -> None:
    """Print a row on as many lines as its longest cell needs."""
    columns = [chop_cells(text, max(width, 2)) for text, width in zip(row, widths, strict=True)]
    for cells in zip_longest(*columns, fillvalue=""):
        _print_line(cells, widths, is_number)


def _print_records(header: Row, rows: Iterable[Row], room: int) -> None:
    """Print each row as a block with one line for each column."""
    name_width = min(max(map(cell_len, header)), room // 2)
    widths = [name_width, room - name_width - len(_GAP)]
    for number, row in enumerate(rows, 1):
        sys.stdout.write(f"── row {number} ".ljust(room, "─") + "\n")
        for name_and_value in zip(header, row, strict=True):
            _print_folded(name_and_value, widths, [False, False])


def print_rows(header: Row, first_rows: Sequence[Row], later_rows: Iterable[Row], is_number: Sequence[bool]) -> None:
    """Print a result of any length without cutting anything. The first rows decide how wide the columns are.

    Where the screen is too narrow, long texts go on in the next line. Too many columns are printed as records.
    """
    room = screen_width()
    header = [plain(text) for text in header]
    first_rows = [[plain(text) for text in row] for row in first_rows]
    later_rows = ([plain(text) for text in row] for row in later_rows)
    widths = _narrowed(_natural_widths([header, *first_rows]), is_number, room)
    if _line_width(widths) > room:
        if first_rows:
            _print_records(header, chain(first_rows, later_rows), room)
        else:
            _print_folded([", ".join(header)], [room], [False])
        return
    for row in chain([header, ["─" * width for width in widths]], first_rows, later_rows):
        if room == sys.maxsize:
            _print_line(row, widths, is_number)
        else:
            # A later row may hold a longer number than the first ones, and a number is never folded.
            widths = [
                max(width, cell_len(text)) if number else width
                for text, width, number in zip(row, widths, is_number, strict=True)
            ]
            _print_folded(row, widths, is_number)
