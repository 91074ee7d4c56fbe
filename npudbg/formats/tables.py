"""Reads the rows and cells of a CSV file, as profilers write it and as spreadsheets and pandas leave it."""

import csv
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

from npudbg._core.events import scaled
from npudbg.formats.files import Source
from npudbg.formats.headers import UNITS, find_header, folded, key_of, unit_of
from npudbg.formats.numerals import Numeral, decimal_marks_in, parse_numeral
from npudbg.text import FORMULA

_ROWS_SAMPLED = 200
_LONGEST_CELL = 16 << 20
_ABSENT = frozenset(("", "-", "n/a", "#n/a", "na", "<na>", "nan", "null", "none"))
_ABSENT_ID = 0xFFFFFFFF
_PLAIN_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?")
_TOTAL = re.compile("(grand |sub)?totals?:?|合计|总计|汇总", re.IGNORECASE)
_UNIT_CELL = re.compile(rf"[(\[]?({UNITS})[)\]]?")
_TEXT_TITLE = re.compile("shape|name", re.IGNORECASE)
_DIGITS_TO_NS = {"s": 9, "ms": 6, "us": 3, "ns": 0}
_BYTES_PER_UNIT = {"b": 1, "kb": 1 << 10, "mb": 1 << 20, "gb": 1 << 30}
"""The profilers' KB and MB are powers of 1024."""


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass
class Tally:
    """Counts the rows or cells that have one kind of problem, and remembers the first of them."""

    count: int = 0
    first: str = ""

    def add(self, description: str) -> None:
        self.count += 1
        self.first = self.first or description


class Table:
    """A table of a known kind. Iterating gives its data rows, once.

    Methods take a column's title, or several with bars between them, in any spelling. A column that the table lacks
    reads as empty.
    """

    def __init__(self, source: Source) -> None:
        header = find_header(source.lines())
        if header is None or header.missing:
            raise source.refuse("changed while it was being read")
        self.source = source
        self.titles = header.titles
        self.lines_above = header.lines_above
        self.skipped_rows = Tally()
        self.unreadable_cells = Tally()
        self.total_rows = 0
        self._delimiter = header.delimiter
        self._units = [unit_of(title) for title in self.titles]
        self._columns: dict[str, int | None] = {}
        self._last_line = ""
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        rows = self._data_rows()
        self.sample = list(islice(rows, _ROWS_SAMPLED))
        """The first rows, from which the table's habits are judged."""
        if self.sample and self._take_units(self.sample[0]):
            del self.sample[0]
        self._rows = chain(self.sample, rows)
        self._decimal_marks = self._find_decimal_marks()

    def __iter__(self) -> Iterator[Row]:
        return self._rows

    # Rows

    def _lines_below_header(self) -> Iterator[str]:
        for line in islice(self.source.lines(), self.lines_above + 1, None):
            self._last_line = line
            yield line

    def _is_header_again(self, cells: list[str]) -> bool:
        """Return whether the row repeats the header, as where several files were joined."""
        return all(cell.strip().lower() == title.lower() for cell, title in zip(cells[:2], self.titles, strict=False))

    def _data_rows(self) -> Iterator[Row]:
        width = len(self.titles)
        titled_width = max(column for column, title in enumerate(self.titles, 1) if title)
        reader = csv.reader(self._lines_below_header(), delimiter=self._delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                first_text = next((cell.strip() for cell in cells if cell.strip()), "")
                if not first_text or first_text.startswith("```") or self._is_header_again(cells):
                    continue
                row = Row(self.lines_above + 1 + reader.line_num, cells)
                is_unfinished = not self._last_line.endswith(("\n", "\r"))
                is_cut = is_unfinished and (len(cells) < titled_width or self.source.is_cut)
                if _TOTAL.fullmatch(first_text) or _TOTAL.fullmatch("".join(cells[1:2])):  # It may follow an index.
                    self.total_rows += 1
                elif is_cut or "".join(cells[width:]).strip():
                    self.skip(row)
                else:
                    cells += [""] * (width - len(cells))
                    yield row
        except csv.Error as error:
            raise self.source.refuse(f"is not a readable table ({error})") from None

    def skip(self, row: Row) -> None:
        """Count a row that cannot be used."""
        self.skipped_rows.add(f"line {row.line:,}")

    def _take_units(self, row: Row) -> bool:
        """If the row holds units and no data, let them stand for columns whose titles have none, and return True."""
        units = [_UNIT_CELL.fullmatch(folded(cell)) for cell in row.cells]
        if not any(units) or any(map(parse_numeral, row.cells)):
            return False
        self._units = [known or (found[1] if found else None) for known, found in zip(self._units, units, strict=False)]
        return True

    # Columns

    def column(self, names: str) -> int | None:
        """Return the index of a column."""
        if names not in self._columns:
            keys = [key_of(title) for title in self.titles]
            present = [key for key in map(key_of, names.split("|")) if key in keys]
            self._columns[names] = keys.index(present[0]) if present else None
        return self._columns[names]

    def unit(self, names: str) -> str | None:
        column = self.column(names)
        return None if column is None else self._units[column]

    def _find_decimal_marks(self) -> list[str | None]:
        """Return the decimal mark of each column, for numbers like 1,234. None means that nothing tells."""
        by_column = [
            set() if _TEXT_TITLE.search(title) else decimal_marks_in(row.cells[column] for row in self.sample)
            for column, title in enumerate(self.titles)
        ]
        in_table: set[str] = set().union(*by_column)
        if not in_table:
            numerals = (parse_numeral(cell) for row in self.sample for cell in row.cells if "," in cell)
            if not any(numerals):
                in_table = {"."}
            elif self._delimiter == ";":  # Spreadsheets separate with semicolons where the comma is taken.
                in_table = {","}
        evidence = [in_column or in_table for in_column in by_column]
        return [next(iter(marks)) if len(marks) == 1 else None for marks in evidence]

    # Cells

    def text(self, row: Row, names: str) -> str | None:
        """Return a cell's text, or None if it is empty or says that there is no value."""
        column = self.column(names)
        cell = "" if column is None else row.cells[column].strip()
        if cell.startswith("'") and FORMULA.match(cell[1:]):  # An export has kept it from being run as a formula.
            return cell[1:]
        return None if len(cell) < 5 and cell.lower() in _ABSENT else cell

    def _decimal_mark(self, row: Row, column: int, numeral: Numeral) -> str:
        if not numeral.is_ambiguous:
            return numeral.own_decimal_mark() or "."
        if mark := self._decimal_marks[column]:
            return mark
        if "." in numeral.digits:  # With nothing to say otherwise, it is as the profiler wrote it.
            return "."
        raise self.source.refuse(
            f"has {numeral.digits} in line {row.line:,}, column {self.titles[column]!r}, and nothing in it tells "
            "whether that comma is a decimal mark or separates thousands",
            "Save it with decimal points and no thousands separators",
        )

    def _number(self, row: Row, column: int | None) -> tuple[str, str | None] | None:
        """Return a cell's number as Python writes one, and its unit or else the column's. None means no number."""
        if column is None:
            return None
        cell = row.cells[column].strip()
        if self._decimal_marks[column] != "," and _PLAIN_NUMBER.fullmatch(cell):
            return cell, self._units[column]
        if cell.lower() in _ABSENT:
            return None
        numeral = parse_numeral(cell)
        if numeral and (plain := numeral.plain(self._decimal_mark(row, column, numeral))):
            return plain, numeral.unit or self._units[column]
        self._count_unreadable(row, column)
        return None

    def _count_unreadable(self, row: Row, column: int) -> None:
        self.unreadable_cells.add(f"{row.cells[column][:40]!r} in line {row.line:,}, column {self.titles[column]!r}")

    def _scaled(self, row: Row, column: int | None, text: str, digits: int | None) -> int | None:
        """Return the number times 10 ** digits. It is unreadable if it is too large, or its unit gave no digits."""
        value = None if digits is None else scaled(text, digits)
        if value is None and column is not None:
            self._count_unreadable(row, column)
        return value

    def integer(self, row: Row, names: str) -> int | None:
        column = self.column(names)
        number = self._number(row, column)
        return self._scaled(row, column, number[0], 0) if number else None

    def identifier(self, row: Row, names: str) -> int | None:
        """Return the id of a device, a stream or a task, or None for the values that stand for none."""
        value = self.integer(row, names)
        return None if value is None or value < 0 or value == _ABSENT_ID else value

    def label(self, row: Row, names: str) -> str | None:
        """Return a text that is often a whole number, such as a step. pandas turns 3 into 3.0, which is undone."""
        text = self.text(row, names)
        return re.sub(r"^([0-9]+)[.,]0+$", r"\1", text) if text else None

    def nanoseconds(self, row: Row, names: str, unstated_unit: str = "us") -> int | None:
        column = self.column(names)
        if number := self._number(row, column):
            text, unit = number
            return self._scaled(row, column, text, _DIGITS_TO_NS.get(unit or unstated_unit))
        return None

    def sampled(self, names: str, unstated_unit: str = "us") -> list[int]:
        """Return the times in a column of the sample. Its unreadable cells are counted later, with their rows."""
        before = replace(self.unreadable_cells)
        times = [self.nanoseconds(row, names, unstated_unit) for row in self.sample]
        self.unreadable_cells = before
        return [time for time in times if time is not None]

    def size_bytes(self, row: Row, names: str) -> int | None:
        column = self.column(names)
        number = self._number(row, column)
        if number is None:
            return None
        text, unit = number
        factor = _BYTES_PER_UNIT.get((unit or "b").replace("i", ""))
        if factor is None or factor == 1:
            return self._scaled(row, column, text, 0 if factor else None)
        billionths = self._scaled(row, column, text, 9)
        return None if billionths is None else (billionths * factor + 500_000_000) // 10**9

    def _float(self, row: Row, column: int) -> float:
        number = self._number(row, column)
        if number is None:
            return math.nan
        text, unit = number
        is_ratio_shown_in_percent = unit == "%" and self._units[column] != "%"
        return float(text) / 100 if is_ratio_shown_in_percent else float(text)

    def floats(self, row: Row, columns: list[int]) -> list[float]:
        """Return the numbers in these columns, with NaN where there is none."""
        if "," not in self._decimal_marks:
            with suppress(ValueError):
                return [float(row.cells[column]) for column in columns]
        return [self._float(row, column) for column in columns]
