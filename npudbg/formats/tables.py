"""CSV files as profilers write them, and as spreadsheets leave them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from npudbg._core.events import scaled
from npudbg.formats.files import Source
from npudbg.text import FORMULA

_ROWS_BEFORE_HEADER, _ROWS_SAMPLED = 30, 200
_ABSENT = frozenset(("", "n/a", "#n/a", "na", "nan", "null", "none"))
_UNITS = {"s": 9, "ms": 6, "us": 3, "µs": 3, "μs": 3, "ns": 0}
_UNIT = re.compile(r"\s*[(\[](s|ms|us|µs|μs|ns|kb|mb|b|%)[)\]]$")
_GROUPING = re.compile("[ '\u00a0\u202f’]")
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:[eE][-+]?\d+)?")
# Each kind of table, and columns that it must have. A bar separates the names that one column goes by.
KINDS = {
    "op_summary": ("taskstarttime|starttime", "taskduration|duration", "opname|name"),
    "task_time": ("taskstart", "tasktime", "kernelname"),
    "op_statistic": ("optype", "count", "totaltime"),
    "step_trace_time": ("computing", "free", "step"),
    "operator_memory": ("allocationtime", "size", "name"),
    "memory_record": ("component", "timestamp", "totalreserved"),
}


def key_of(title: str) -> str:
    return re.sub(r"[\W_]", "", _UNIT.sub("", title.strip().lower()))


class Header(NamedTuple):
    kind: str
    line: int
    delimiter: str
    titles: list[str]
    missing: str | None = None
    """A column that a table which is nearly of this kind lacks."""


def find_header(lines: Iterable[str]) -> Header | None:
    nearly = None
    for number, line in enumerate(islice(lines, _ROWS_BEFORE_HEADER)):
        for delimiter in ",;\t|":
            try:
                titles = next(csv.reader([line[:20_000].strip("\r\n")], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            keys = set(map(key_of, titles))
            for kind, columns in KINDS.items():
                missing = [names for names in columns if keys.isdisjoint(names.split("|"))]
                if not missing:
                    return Header(kind, number, delimiter, [title.strip() for title in titles])
                if len(missing) == 1 and len(titles) > 3:
                    nearly = nearly or Header(kind, number, delimiter, titles, missing[0].partition("|")[0])
    return nearly


def _has_decimal_commas(rows: list[list[str]], columns: list[int], delimiter: str) -> bool:
    """`1,234` alone could be either, but a file's numbers together nearly always tell."""
    votes = 0
    for cell in (_GROUPING.sub("", row[at].strip()) for row in rows for at in columns if at < len(row)):
        if _NUMBER.fullmatch(cell) and (found := re.fullmatch(r"[-+]?(.*)([.,])(\d*)(e.*)?", cell, re.IGNORECASE)):
            whole, mark, fraction, exponent = found.groups()
            if mark in whole:
                votes -= 1 if mark == "," else -1
            elif exponent or len(fraction) != 3 or len(whole) > 3 or whole == "0":
                votes += 1 if mark == "," else -1
    return votes > 0 or (votes == 0 and delimiter == ";")


class Table:
    """Iterating gives the data rows. `unreadable` counts those that were skipped, and callers add to it."""

    def __init__(self, source: Source) -> None:
        header = find_header(source.lines())
        assert header
        self.source, self.titles, self.unreadable = source, header.titles, 0
        self.lines_before = header.line
        self._columns = {key_of(title): at for at, title in reversed(list(enumerate(header.titles)))}
        self._last_line = ""
        csv.field_size_limit(max(csv.field_size_limit(), 16 << 20))
        rows = self._parsed(islice(source.lines(), header.line + 1, None), header.delimiter)
        self.sample = list(islice(rows, _ROWS_SAMPLED))
        self._rows = chain(self.sample, rows)
        numeric = [at for at, title in enumerate(self.titles) if not re.search("shape|name", title, re.IGNORECASE)]
        self.has_decimal_commas = _has_decimal_commas(self.sample, numeric, header.delimiter)

    def _remembered(self, lines: Iterator[str]) -> Iterator[str]:
        for self._last_line in filter(None, lines):
            yield self._last_line

    def _parsed(self, lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
        width, first = len(self.titles), self.titles[0].lower()
        while width and not self.titles[width - 1]:
            width -= 1
        try:
            for row in csv.reader(self._remembered(lines), delimiter=delimiter, skipinitialspace=True):
                if not "".join(row).strip() or (first and row[0].strip().lower() == first):
                    continue
                is_cut = not self._last_line.endswith(("\n", "\r")) and (len(row) < width or self.source.is_cut)
                if is_cut or "".join(row[len(self.titles) :]).strip():
                    self.unreadable += 1
                else:
                    yield row + [""] * (len(self.titles) - len(row))
        except csv.Error as error:
            raise self.source.refuse(f"is not a readable table ({error})") from None

    def __iter__(self) -> Iterator[list[str]]:
        return self._rows

    def column(self, names: str) -> int | None:
        return next((self._columns[name] for name in names.split("|") if name in self._columns), None)

    def unit(self, names: str) -> str | None:
        at = self.column(names)
        found = None if at is None else _UNIT.search(self.titles[at].lower())
        return found[1] if found else None

    def text_at(self, row: list[str], at: int | None) -> str | None:
        cell = "" if at is None else row[at].strip()
        if cell.startswith("'") and FORMULA.match(cell[1:]):
            return cell[1:]
        return None if len(cell) < 5 and cell.lower() in _ABSENT else cell

    def text(self, row: list[str], names: str) -> str | None:
        return self.text_at(row, self.column(names))

    def plain_number(self, cell: str) -> str:
        if self.has_decimal_commas:
            cell = cell.replace(".", "").replace(",", ".") if "," in cell or cell.count(".") > 1 else cell
        return _GROUPING.sub("", cell.replace(",", "")).removeprefix("=")

    def scaled(self, row: list[str], names: str, digits: int = 0) -> int | None:
        cell = self.text(row, names)
        if cell and self.has_decimal_commas and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell):
            cell = cell.replace(".", "")
        return None if cell is None else scaled(self.plain_number(cell), digits)

    def identifier(self, row: list[str], names: str) -> int | None:
        value = self.scaled(row, names)
        return None if value is None or value < 0 or value == 0xFFFFFFFF else value

    def digits_to_ns(self, names: str) -> int:
        """A time with no unit is in microseconds."""
        return _UNITS.get(self.unit(names) or "us", 3)

    def size_bytes(self, row: list[str], names: str) -> int | None:
        """KB and MB are powers of 1024."""
        billionths = self.scaled(row, names, 9 if self.unit(names) in ("kb", "mb") else 0)
        shift = {"kb": 10, "mb": 20}.get(self.unit(names) or "")
        return billionths if billionths is None or shift is None else ((billionths << shift) + 500_000_000) // 10**9
