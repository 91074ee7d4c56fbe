"""The inspector's panes: a tensor as numbers, hex, a heat map or a picture, and its histogram."""

from typing import ClassVar

from textual import events
from textual.binding import BindingType
from textual.message import Message
from textual.strip import Strip

from npudbg.analysis import statistics
from npudbg.tui.keys import key
from npudbg.tui.widgets import tensor_pictures
from npudbg.tui.widgets.lines import Line, bar, line, wrapped
from npudbg.tui.widgets.pane import ListPane, TextPane
from npudbg.tui.widgets.tensor_data import Loaded

_HEX_LABEL_WIDTH = 16
_FLOAT_WIDTH = 10
_MOST_BARS = 32


def _power_of_two_up_to(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


class TensorPane(ListPane):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("right,l", "sideways(1)", "Move right, or to the next picture of a batch"),
        key("left,h", "sideways(-1)", "Move left, or to the previous picture"),
    ]

    class Moved(Message):
        pass

    def __init__(self) -> None:
        super().__init__("Tensor")
        self.loaded: Loaded | None = None
        self.element = 0
        self.mode = "grid"
        """grid, hex, heat map or picture."""
        self._chosen_mode: str | None = None
        self._columns = 1
        self._cell_width = 1
        self._label_width = 0
        self._first_column = 0
        self._fixed_rows: list[Line] = []
        """The rows of a notice, a heat map or a picture."""

    @property
    def is_table(self) -> bool:
        return self.loaded is not None and self.mode in ("grid", "hex")

    @property
    def _modes(self) -> list[str]:
        can_be_picture = self.loaded and self.loaded.picture_count
        return ["grid", "hex", "heat map", "picture"] if can_be_picture else ["grid", "hex", "heat map"]

    def say(self, text: str, ink: str = "muted") -> None:
        self.loaded = None
        self.header_rows = 0
        self._fixed_rows = wrapped(line(text, ink), max(self.size.width - 1, 40))
        self.set_count(len(self._fixed_rows))

    def show(self, loaded: Loaded, element: int | None, is_photograph: bool) -> None:
        """Show a tensor in the mode that the user chose, or else in the one that suits it. `element` is to blame."""
        self.loaded = loaded
        self.element = min(self.element if element is None else element, loaded.raw.size - 1)
        suitable = "picture" if is_photograph and element is None else "grid"
        self.mode = self._chosen_mode if self._chosen_mode in self._modes else suitable
        self.lay_out()

    def next_mode(self) -> None:
        self.mode = self._chosen_mode = self._modes[(self._modes.index(self.mode) + 1) % len(self._modes)]
        self.lay_out()

    def on_resize(self) -> None:
        self.lay_out()

    def _lay_out_table(self, loaded: Loaded) -> None:
        count = loaded.raw.size
        if self.mode == "hex":
            self._label_width = _HEX_LABEL_WIDTH
            self._cell_width = 2 * loaded.raw.itemsize + 2
        else:
            self._label_width = len(self._row_name(count - 1)) + 1
            texts = [
                statistics.number(loaded.statistics.min),
                statistics.number(loaded.statistics.max),
                str(count - 1)[:5],
            ]
            self._cell_width = (_FLOAT_WIDTH if loaded.numbers.dtype.kind == "f" else max(map(len, texts))) + 2
        has_own_rows = len(loaded.shape) > 1 and self.mode == "grid"
        self._columns = loaded.shape[-1] if has_own_rows else min(_power_of_two_up_to(self._visible_columns), count)
        self.set_count(-(-count // self._columns))

    def lay_out(self) -> None:
        loaded = self.loaded
        if loaded is None:
            return
        self.header_rows = 1 if self.is_table else 0
        room = max(self.size.width, 1), max(self.size.height, 1), self.app.no_color
        if self.is_table:
            self._lay_out_table(loaded)
        else:
            if self.mode == "picture":
                number = self.element * loaded.picture_count // loaded.raw.size
                self._fixed_rows = tensor_pictures.picture(loaded, number, *room)
            else:
                self._fixed_rows = tensor_pictures.heat_map(loaded, *room)
            self.set_count(len(self._fixed_rows))
        self.select(self.element)

    def select(self, element: int) -> None:
        assert self.loaded
        self.element = min(max(element, 0), self.loaded.raw.size - 1)
        row, column = divmod(self.element, self._columns)
        self._first_column = min(max(self._first_column, column - self._visible_columns + 1), column)
        self.highlight(row if self.is_table else 0)
        self.post_message(self.Moved())

    @property
    def _visible_columns(self) -> int:
        return max((self.size.width - 1 - self._label_width) // self._cell_width, 1)

    def action_move(self, rows: int) -> None:
        if self.is_table:
            self.select(min(max(self.index + rows, 0), self.count - 1) * self._columns + self.element % self._columns)

    def action_sideways(self, change: int) -> None:
        if self.loaded and self.mode == "picture":
            self.select(self.element + change * (self.loaded.raw.size // self.loaded.picture_count))
            self.lay_out()
        elif self.loaded:
            self.select(self.element + change)

    def on_click(self, event: events.Click) -> None:
        event.prevent_default()
        offset = event.get_content_offset(self)
        if self.is_table and offset and offset.y:
            column = max(offset.x - self._label_width, 0) // self._cell_width + self._first_column
            self.select((offset.y - 1 + round(self.scroll_y)) * self._columns + min(column, self._columns - 1))

    def _row_name(self, element: int) -> str:
        assert self.loaded
        index = self.loaded.index_of(element)
        return ",".join(map(str, index[:-1] if len(self.loaded.shape) > 1 and len(index) > 1 else index))

    def _visible(self, row: int) -> range:
        """Return the elements of a row that are in view."""
        assert self.loaded
        start = row * self._columns
        stop = start + min(self._first_column + self._visible_columns, self._columns)
        return range(start + self._first_column, min(stop, self.loaded.raw.size))

    def row(self, index: int) -> Line:
        loaded = self.loaded
        if loaded is None or not self.is_table:
            return self._fixed_rows[index]
        first = index * self._columns
        name = self._row_name(first) if self.mode == "grid" else f"+{first * loaded.raw.itemsize:#x}"
        spans = [(f"{name:>{self._label_width - 1}} ", "muted")]
        for element in self._visible(index):
            text, ink = loaded.text(element)
            if self.mode == "hex":
                data = loaded.raw[element : element + 1].tobytes()
                text = data.hex() if loaded.is_known(element) else "??" * len(data)
            mark = "*" if loaded.has_changed(element) else " "
            spans.append(
                (f"{text:>{self._cell_width - 1}}{mark}", f"{ink} selected" if element == self.element else ink)
            )
        return Line(spans)

    def _column_name(self, loaded: Loaded, element: int) -> str:
        if self.mode == "hex":
            return f"+{element * loaded.raw.itemsize:x}"
        return str(loaded.index_of(element)[-1]) if len(loaded.shape) > 1 else f"+{element}"

    def render_line(self, y: int) -> Strip:
        if self.loaded and y < self.header_rows:
            names = [f"{self._column_name(self.loaded, one):>{self._cell_width - 1}} " for one in self._visible(0)]
            return self.draw(line(" " * self._label_width + "".join(names), "muted"))
        index = y - self.header_rows + round(self.scroll_y)
        return self.draw(self.row(index) if index < self.count else Line())


def _facts(loaded: Loaded) -> list[Line]:
    found = loaded.statistics
    lines = []
    if found.min is not None:
        for name, value in (("min", found.min), ("max", found.max), ("mean", found.mean)):
            lines.append(Line([(name, "muted")], [(statistics.number(value), "")]))
    counts = [("NaN", found.nan, "fail strong"), ("Inf", found.inf, "fail strong")]
    if found.not_recorded:
        counts.append(("not recorded", found.not_recorded, "warn"))
    if loaded.changed is not None:
        counts.append(("* changed", int(loaded.changed.sum()), "warn"))
    return lines + [Line([(name, "muted")], [(f"{count:,}", ink if count else "")]) for name, count, ink in counts]


class Histogram(TextPane):
    """The numbers about a tensor, over as many bars as fit."""

    loaded: Loaded | None = None

    def show(self, loaded: Loaded | None) -> None:
        self.loaded = loaded
        self.on_resize()

    def _bars(self, loaded: Loaded, rows: int) -> list[Line]:
        low = loaded.statistics.min
        high = loaded.statistics.max
        count = min(_power_of_two_up_to(rows), _MOST_BARS)
        if low is None or high is None or low == high or count < 2:
            return []
        heights = loaded.histogram.reshape(count, -1).sum(1).tolist()
        count_width = len(f"{max(heights):,}") + 1
        cells = max(self.size.width - 10 - count_width, 1)
        lines = [Line([(f"{'from':>9}", "muted")], [("count", "muted")])]
        for index, height in enumerate(heights):
            edge = low * (1 - index / count) + high * index / count
            spans = [
                (f"{edge:>9.{4 if 1 <= abs(edge) < 10_000 else 3}g} ", "muted"),
                (bar(height / max(heights), cells), "vector"),
            ]
            lines.append(Line(spans, [(f"{height:,}" if height else "", "muted")]))
        return lines

    def on_resize(self) -> None:
        facts = _facts(self.loaded) if self.loaded else []
        self.set_lines(facts + self._bars(self.loaded, self.size.height - len(facts) - 1) if self.loaded else [])
