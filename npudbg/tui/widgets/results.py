"""The rows of a query, however many: they are fetched as far as the user scrolls, and kept on disk."""

import marshal
import os
import sqlite3
import tempfile
from functools import lru_cache
from typing import Any, ClassVar

from rich.cells import cell_len, set_cell_size
from textual.binding import BindingType
from textual.message import Message
from textual.strip import Strip

from npudbg.text import counted, plain
from npudbg.trace import query
from npudbg.tui.keys import key
from npudbg.tui.messages import Go
from npudbg.tui.widgets.lines import Line, Span, cut, line, wrapped
from npudbg.tui.widgets.pane import ListPane

PAGE_ROWS = 256
_WIDEST_COLUMN = 72
_LARGEST_GROUPED = 10**15
"""Larger numbers are readings of a card's clock, which commas would only make longer."""


class Spool:
    """A query's rows, kept in a temporary file. One thread may fetch more while another reads."""

    def __init__(self, db: sqlite3.Connection, sql: str) -> None:
        self.sql = sql
        self.names, self._cursor = query.execute(db, sql)
        self.task_column = query.task_column(self.names, sql)
        self.count = 0
        self.finished = False
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        self._ends = [0]
        self._page = lru_cache(8)(self._read)

    def fetch(self, pages: int) -> "Spool":
        for _ in range(pages):
            if not self.finished:
                with query.explained():
                    rows = self._cursor.fetchmany(PAGE_ROWS)
                data = marshal.dumps(rows)
                self._ends.append(self._ends[-1] + os.pwrite(self._file.fileno(), data, self._ends[-1]))
                self.count += len(rows)
                self.finished = len(rows) < PAGE_ROWS
        return self

    def _read(self, number: int) -> Any:
        start, stop = self._ends[number : number + 2]
        return marshal.loads(os.pread(self._file.fileno(), stop - start, start))

    def row(self, index: int) -> tuple[Any, ...]:
        row: tuple[Any, ...] = self._page(index // PAGE_ROWS)[index % PAGE_ROWS]
        return row


def _text(value: object, name: str) -> str:
    if isinstance(value, int) and name == "address":
        return f"{value:#x}"
    if isinstance(value, int) and name.endswith(("_ns", "_bytes")) and abs(value) < _LARGEST_GROUPED:
        return f"{value:,}"
    return plain(query.cell_text(value[:200] if isinstance(value, str | bytes) else value))


class Results(ListPane):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("right", "sideways(1)", "Scroll right by a column"),
        key("left", "sideways(-1)", "Scroll left by a column"),
        key("enter", "follow", "Go to the row's task", "go to task"),
    ]
    keeps_highlight = True

    class WantsMore(Message):
        def __init__(self, everything: bool) -> None:
            super().__init__()
            self.everything = everything

    def __init__(self) -> None:
        super().__init__("Results")
        self.spool: Spool | None = None
        self._notice: list[Line] = []
        self._widths: list[int] = []
        self._numeric: list[bool] = []
        self._first_column = 0

    def say(self, text: str, ink: str) -> None:
        self.spool = None
        self.header_rows = 0
        self.keeps_highlight = False
        self._notice = wrapped(line(text, ink), max(self.size.width - 1, 40))
        self.set_titles("Results")
        self.set_count(len(self._notice))

    def show(self, spool: Spool, status: str = "") -> None:
        if spool is not self.spool:
            self.spool = spool
            self.header_rows = 1
            self.keeps_highlight = True
            self._first_column = 0
            self._widths = [min(cell_len(plain(name)), _WIDEST_COLUMN) for name in spool.names]
            self._numeric = [False] * len(spool.names)
            self.index = 0
            self._measure(0, min(spool.count, PAGE_ROWS))
            self.scroll_to(y=0, animate=False, immediate=True)
        rows = counted(spool.count, "row") if spool.finished else f"{spool.count:,}+ rows"
        self.set_titles(f"Results · {rows if spool.count else 'no rows match'}", status)
        self.set_count(spool.count)

    def _measure(self, start: int, stop: int) -> None:
        assert self.spool
        for index in range(start, stop):
            for column, value in enumerate(self.spool.row(index)):
                width = min(cell_len(_text(value, self.spool.names[column])), _WIDEST_COLUMN)
                self._widths[column] = max(self._widths[column], width)
                self._numeric[column] |= isinstance(value, int | float)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if self.spool:
            top = round(new_value)
            self._measure(min(top, self.count), min(top + self.page_rows, self.count))
            if not self.spool.finished and top + 2 * self.page_rows + PAGE_ROWS // 2 > self.count:
                self.post_message(self.WantsMore(False))

    def action_edge(self, last: bool) -> None:
        super().action_edge(last)
        if last and self.spool and not self.spool.finished:
            self.post_message(self.WantsMore(True))

    def action_sideways(self, columns: int) -> None:
        self._first_column = min(max(self._first_column + columns, 0), max(len(self._widths) - 1, 0))
        self.refresh()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "follow" or (self.spool is not None and self.spool.task_column is not None)

    def _cells(self, cells: list[Span]) -> list[Span]:
        spans = []
        for column in range(self._first_column, len(cells)):
            text, ink = cells[column]
            width = self._widths[column]
            text = cut(text, width)
            padded = " " * (width - cell_len(text)) + text if self._numeric[column] else set_cell_size(text, width)
            spans.append((f" {padded} ", ink))
        return spans

    def row(self, index: int) -> Line:
        if self.spool is None:
            return self._notice[index]
        values = self.spool.row(index)
        task_column = self.spool.task_column
        cells = []
        for column, (name, value) in enumerate(zip(self.spool.names, values, strict=True)):
            ink = "accent" if column == task_column else ""
            cells.append((_text(value, name), "muted" if value is None else ink))
        task_id = None if task_column is None else values[task_column]
        return Line(self._cells(cells), target=Go(task_id) if isinstance(task_id, int) else None)

    def render_line(self, y: int) -> Strip:
        if y == 0 and self.spool:
            return self.draw(Line(self._cells([(plain(name), "strong") for name in self.spool.names])), "here")
        return super().render_line(y)
