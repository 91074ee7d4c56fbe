"""A query's result as a chart: bars for named rows, and a curve where a number rises from row to row."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import isfinite
from typing import Any, ClassVar

from rich.cells import cell_len, set_cell_size
from textual.binding import BindingType

from npudbg.text import duration, plain, size
from npudbg.trace import query
from npudbg.tui.keys import key
from npudbg.tui.widgets.cells import Cells, paint_area
from npudbg.tui.widgets.lines import Line, alternating, bar, cut, dotted, line
from npudbg.tui.widgets.pane import Picture

Row = Sequence[Any]
_AXIS_WIDTH = 11


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and isfinite(value)


def _unit_of(column: str) -> Callable[[float], str]:
    """Return how to write a column's numbers, going by the end of its name."""
    if column.endswith("_ns"):
        return duration
    if column.endswith("_bytes"):
        return lambda value: f"-{size(-value)}" if value < 0 else size(value)
    return lambda value: f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def number_columns(names: list[str], rows: list[Row]) -> list[int]:
    """Return the columns that can be drawn, likeliest first: totals, then other quantities, then ids and times."""

    def rank(column: int) -> tuple[bool, bool, int]:
        name = names[column].lower()
        is_label = name.endswith(("id", "time_ns", "start_ns", "end_ns")) or name in (
            "line",
            "stream",
            "device",
            "step",
        )
        return is_label or column == 0, not name.startswith(("total", "sum")), column

    numeric = [
        column
        for column in range(len(names))
        if any(_is_number(row[column]) for row in rows)
        and not any(isinstance(row[column], str | bytes) for row in rows)
    ]
    return sorted(numeric, key=rank)


class ResultChart(Picture):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("right,l", "other_column(1)", "Draw the next number column", "column", "←→"),
        key("left,h", "other_column(-1)", "Draw the previous number column"),
    ]

    def __init__(self) -> None:
        super().__init__("Chart", "chart")
        self._names: list[str] = []
        self._records: list[Row] = []
        self._columns: list[int] = []
        self._is_whole = True

    def show(self, names: list[str], rows: list[Row], is_whole: bool) -> None:
        if names != self._names or not self._columns:
            self._columns = number_columns(names, rows)
        self._names = names
        self._records = rows
        self._is_whole = is_whole
        self.repaint()

    def action_other_column(self, change: int) -> None:
        self._columns = self._columns[change:] + self._columns[:change]
        self.repaint()

    @property
    def _label_column(self) -> int | None:
        """The first column of text, or else the first that is not drawn."""
        others = [column for column in range(len(self._names)) if column != self._columns[0]]
        texts = [column for column in others if any(isinstance(row[column], str) for row in self._records)]
        return next(iter(texts + others), None)

    @property
    def _is_curve(self) -> bool:
        """Whether the rows are too many for bars, and the first column rises through them."""
        firsts = [row[0] for row in self._records]
        rises = all(map(_is_number, firsts)) and all(one <= other for one, other in pairwise(firsts))
        return len(firsts) > self.size.height and self._columns[0] != 0 and rises and firsts[0] < firsts[-1]

    def repaint(self) -> None:
        super().repaint()
        if self._columns:
            across = 0 if self._is_curve else self._label_column
            title = self._names[self._columns[0]] + ("" if across is None else f" by {self._names[across]}")
            shown = len(self._records) if self._is_curve else min(len(self._records), self.size.height)
            is_cut = shown < len(self._records) or not self._is_whole
            self.set_titles(dotted("Chart", title), f"the first {shown:,} rows" if is_cut else "")

    def _bars(self, column: int) -> list[Line]:
        rows = self._records[: self.size.height]
        named_by = self._label_column
        labels = [plain(query.cell_text(row[named_by])) if named_by is not None else "" for row in rows]
        label_width = min(max(map(cell_len, labels), default=0), self.width // 3)
        largest = max((abs(row[column]) for row in rows if _is_number(row[column])), default=0) or 1
        unit = _unit_of(self._names[column])
        lines = []
        for number, (label, row) in enumerate(zip(labels, rows, strict=True)):
            value = row[column]
            spans = [(set_cell_size(cut(label, label_width), label_width), ""), (" │", "muted")]
            if _is_number(value):
                length = bar(abs(value) / largest, max(self.width - label_width - 15, 1))
                spans += [(length, alternating("cube" if value >= 0 else "fail", number)), (f" {unit(value)}", "muted")]
            lines.append(Line(spans))
        return lines

    def _curve(self, column: int) -> list[Line]:
        """Draw the greatest value in each stretch. A stretch with no row keeps the value before it."""
        width = max(self.width - _AXIS_WIDTH, 1)
        points = [(row[0], row[column]) for row in self._records if _is_number(row[column])]
        first = self._records[0][0]
        last = self._records[-1][0]
        low = min((0, *(value for _, value in points)))
        high = max((low, *(value for _, value in points)))
        by_cell: dict[int, list[float]] = {}
        for place, value in points:
            by_cell.setdefault(min(int((place - first) * width / (last - first)), width - 1), []).append(value)
        rows = [Cells(width) for _ in range(max(self.size.height - 1, 1))]
        held = low
        shares = []
        for cell in range(width):
            values = by_cell.get(cell, [held])
            shares.append((max(values) - low) / ((high - low) or 1))
            held = values[-1]
        paint_area(rows, shares, ["cube"] * width)
        unit = _unit_of(self._names[column])
        axis = [f"{unit(high)}┤", *["│"] * (len(rows) - 1)]
        lines = [Line([(text.rjust(_AXIS_WIDTH), "muted"), *row.spans()]) for text, row in zip(axis, rows, strict=True)]
        across = _unit_of(self._names[0])
        # A card's clock counts from 1970, which is no time to read.
        ends = ("0", f"+{across(last - first)}") if first > 10**17 else (across(first), across(last))
        return [*lines, Line([(f"{unit(low)}└".rjust(_AXIS_WIDTH) + ends[0], "muted")], [(ends[1], "muted")])]

    def paint(self) -> list[Line]:
        if not self._columns:
            return [line("A chart needs a column of numbers.", "muted")]
        return self._curve(self._columns[0]) if self._is_curve else self._bars(self._columns[0])
