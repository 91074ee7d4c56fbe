"""A tensor as a grid of numbers, as hex, or as a heat map, and its histogram."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np
from textual import events
from textual.binding import BindingType
from textual.message import Message
from textual.strip import Strip

from npudbg.analysis import statistics
from npudbg.analysis.values import Values
from npudbg.kernels.tensors import Array, widened
from npudbg.tui.keys import key
from npudbg.tui.widgets.pane import Line, ListPane, Span, TextPane, line, wrapped

MODES = ("grid", "hex", "heat map")
_RAMP = ["#2c1a55", "#3b3f88", "#35618d", "#2a7f8e", "#219c89", "#3dbb74", "#8bd646", "#e8e419"]
_SHADES = ".:-=+*#@"
_BINS = 64


@dataclass(frozen=True)
class Loaded:
    """A selection from a tensor, with all that is slow to work out. The arrays are flat."""

    shape: tuple[int, ...]
    raw: Array
    numbers: Array
    known: Array | None
    changed: Array | None
    coordinates: list[Array]
    """For each axis of the whole tensor, each element's index along it, in the selection's shape."""
    statistics: statistics.Statistics
    histogram: Array

    @classmethod
    def of(cls, values: Values, changed: Array | None, coordinates: list[Array]) -> "Loaded":
        raw, found = np.ravel(values.array), statistics.summarize(values)
        finite = statistics.finite_elements(values)
        shares = _shares(finite, found) if finite.size else np.zeros(0)
        counts = np.bincount(np.minimum((shares * _BINS).astype(np.intp), _BINS - 1), minlength=_BINS)
        known, changed = (None if mask is None else np.ravel(mask) for mask in (values.known, changed))
        return cls(values.array.shape, raw, widened(raw), known, changed, coordinates, found, counts)

    def index_of(self, element: int) -> list[int]:
        at = np.unravel_index(element, self.shape)
        return [int(along[at]) for along in self.coordinates]

    def text(self, element: int) -> Span:
        if self.known is not None and not self.known[element]:
            return "?", "muted"
        text, changed = (
            statistics.number(self.numbers[element].item()),
            self.changed is not None and self.changed[element],
        )
        return (
            text,
            "fail strong" if "N" in text or "Inf" in text else "warn" if changed else "muted" if text == "0" else "",
        )


def _shares(numbers: Array, found: statistics.Statistics) -> Array:
    """Where each number lies between the least and the greatest, from 0 to 1."""
    low, high = float(found.min or 0) / 2, float(found.max or 0) / 2
    return np.asarray((numbers.astype(np.float64) / 2 - low) / ((high - low) or 1))


class TensorPane(ListPane):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("right,l", "sideways(1)", "Move right"),
        key("left,h", "sideways(-1)", "Move left"),
    ]

    class Moved(Message):
        pass

    def __init__(self) -> None:
        super().__init__("Tensor")
        self.loaded: Loaded | None = None
        self.mode, self.element, self.address = 0, 0, 0
        self._columns, self._cell, self._label, self._left = 1, 1, 0, 0
        self._notice: list[Line] = []
        self._heat: list[Line] = []

    def say(self, text: str, ink: str = "muted") -> None:
        self.loaded, self.header_rows = None, 0
        self._notice = wrapped(line(text, ink), max(self.size.width - 1, 40))
        self.set_count(len(self._notice))

    def show(self, loaded: Loaded, element: int | None = None) -> None:
        self.loaded = loaded
        self.element = min(self.element if element is None else element, loaded.raw.size - 1)
        self.lay_out()

    def on_resize(self) -> None:
        self.lay_out()

    def lay_out(self) -> None:
        loaded, width = self.loaded, max(self.size.width - 1, 1)
        if loaded is None:
            return
        count, item = loaded.raw.size, loaded.raw.itemsize
        self._label = len(self._row_name(count - 1)) + 1 if self.mode == 0 else 16
        ends = [statistics.number(value) for value in (loaded.statistics.min, loaded.statistics.max)]
        digits = 10 if loaded.numbers.dtype.kind == "f" else max(map(len, [*ends, str(count - 1)[:5]]))
        self._cell = digits + 2 if self.mode == 0 else 2 * item + 2
        fitting = 1 << max((width - self._label) // self._cell, 1).bit_length() - 1
        self._columns = loaded.shape[-1] if len(loaded.shape) > 1 and self.mode != 1 else min(fitting, count)
        self.header_rows = int(self.mode != 2)
        if self.mode == 2:
            self._heat = _heat_map(loaded, width + 1, max(self.size.height, 1), self.app.no_color)
        self.set_count(len(self._heat) if self.mode == 2 else -(-count // self._columns))
        self.select(self.element)

    def select(self, element: int) -> None:
        assert self.loaded
        self.element = min(max(element, 0), self.loaded.raw.size - 1)
        row, column = divmod(self.element, self._columns)
        self._left = min(max(self._left, column - self._visible_columns + 1), column)
        self.highlight(0 if self.mode == 2 else row)
        self.post_message(self.Moved())

    @property
    def _visible_columns(self) -> int:
        return max((self.size.width - 1 - self._label) // self._cell, 1)

    def action_move(self, rows: int) -> None:
        if self.loaded and self.mode != 2:
            self.select(min(max(self.index + rows, 0), self.count - 1) * self._columns + self.element % self._columns)

    def action_sideways(self, elements: int) -> None:
        if self.loaded:
            self.select(self.element + elements)

    def on_click(self, event: events.Click) -> None:
        event.prevent_default()
        offset = event.get_content_offset(self)
        if self.loaded and offset and offset.y and self.mode != 2:
            column = min(max(offset.x - self._label, 0) // self._cell + self._left, self._columns - 1)
            self.select((offset.y - 1 + round(self.scroll_y)) * self._columns + column)

    def _row_name(self, element: int) -> str:
        assert self.loaded
        index = self.loaded.index_of(element)
        return ",".join(map(str, index[:-1] if len(self.loaded.shape) > 1 and len(index) > 1 else index))

    def _visible(self, row: int) -> range:
        assert self.loaded
        start = row * self._columns
        stop = min(start + min(self._left + self._visible_columns, self._columns), self.loaded.raw.size)
        return range(start + self._left, stop)

    def row(self, index: int) -> Line:
        loaded = self.loaded
        if loaded is None or self.mode == 2:
            return (self._heat if loaded else self._notice)[index]
        first = index * self._columns
        name = self._row_name(first) if self.mode == 0 else f"+{first * loaded.raw.itemsize:#x}"
        spans = [(f"{name:>{self._label - 1}} ", "muted")]
        for element in self._visible(index):
            text, ink = loaded.text(element)
            if self.mode == 1:
                text = "??" * loaded.raw.itemsize if text == "?" else loaded.raw[element : element + 1].tobytes().hex()
            mark = "*" if loaded.changed is not None and loaded.changed[element] else " "
            spans.append((f"{text:>{self._cell - 1}}{mark}", f"{ink} selected" if element == self.element else ink))
        return Line(spans)

    def render_line(self, y: int) -> Strip:
        index, loaded = y - self.header_rows + round(self.scroll_y), self.loaded
        if loaded and y < self.header_rows:
            along = len(loaded.shape) > 1 and self.mode == 0
            offsets = [e if self.mode == 0 else e * loaded.raw.itemsize for e in self._visible(0)]
            names = [str(loaded.index_of(e)[-1]) if along else f"+{e:{'x' if self.mode else 'd'}}" for e in offsets]
            return self.draw(line(" " * self._label + "".join(f"{n:>{self._cell - 1}} " for n in names), "muted"))
        return self.draw(self.row(index) if index < self.count else Line())


def _pooled(matrix: Array, rows: int, columns: int, how: np.ufunc) -> tuple[Array, Array]:
    """The matrix reduced or stretched to that size, and how many elements each cell has."""
    counts = np.ones((1, 1))
    for axis, wanted in enumerate((rows, columns)):
        starts = np.arange(wanted) * matrix.shape[axis] // wanted
        sizes = np.maximum(np.diff(starts, append=matrix.shape[axis]), 1)
        matrix, counts = how.reduceat(matrix, starts, axis), counts * np.expand_dims(sizes, 1 - axis)
    return matrix, counts


def _heat_map(loaded: Loaded, width: int, height: int, plain: bool) -> list[Line]:
    """Each character is two cells, one above the other, with the mean of the elements under it."""
    shape = (prod(loaded.shape[:-1]), loaded.shape[-1]) if loaded.shape else (1, 1)
    numbers, room = loaded.numbers.reshape(shape), max(height - 1, 1) * (1 if plain else 2)
    rows, columns = (
        size * (most // size) if size <= most else most for size, most in zip(shape, (room, width), strict=True)
    )
    rows = min(rows, max(2 * shape[0] * max(columns // shape[1], 1), 4)) if shape[0] <= room else rows
    bad = ~np.isfinite(numbers)
    sums, counts = _pooled(
        np.where(bad, 0, _shares(np.where(bad, 0, numbers), loaded.statistics)), rows, columns, np.add
    )
    levels = np.clip(sums / counts * len(_RAMP), 0, len(_RAMP) - 1).astype(int)
    if loaded.known is not None:
        levels[_pooled(~loaded.known.reshape(shape), rows, columns, np.logical_or)[0]] = -2
    levels[_pooled(bad, rows, columns, np.logical_or)[0]] = -1
    lines = []
    for top in range(0, rows, 1 if plain else 2):
        spans: list[Span] = []
        for upper, lower in zip(levels[top], levels[top if plain else min(top + 1, rows - 1)], strict=True):
            if min(upper, lower) < 0:
                spans.append(("!", "fail bar strong") if -1 in (upper, lower) else ("?", "muted"))
            else:
                spans.append((_SHADES[upper], "") if plain else ("▀", f"{_RAMP[upper]} on{_RAMP[lower]}"))
        lines.append(Line(spans))
    scale = [(shade * 2, "") if plain else ("██", colour) for shade, colour in zip(_SHADES, _RAMP, strict=True)]
    low, high = (statistics.number(value) for value in (loaded.statistics.min, loaded.statistics.max))
    legend = [
        (f"{low} ", "muted"),
        *scale,
        (f" {high}   ", "muted"),
        ("!", "fail bar strong"),
        (" NaN or Inf", "muted"),
    ]
    return [*lines, Line(legend)]


class Histogram(TextPane):
    """The numbers about a tensor, over as many bars as fit."""

    loaded: Loaded | None = None

    def show(self, loaded: Loaded | None) -> None:
        self.loaded = loaded
        self.on_resize()

    def on_resize(self) -> None:
        loaded = self.loaded
        if loaded is None:
            return self.set_lines([])
        found = loaded.statistics
        facts = {name: statistics.number(getattr(found, name)) for name in ("min", "max", "mean")}
        counts = {"NaN": found.nan, "Inf": found.inf, "not recorded": found.not_recorded or None}
        counts["* changed"] = None if loaded.changed is None else int(loaded.changed.sum())
        lines = [Line([(name, "muted")], [(text, "")]) for name, text in facts.items() if found.min is not None]
        for name, count in counts.items():
            if count is not None:
                ink = "" if not count else "fail strong" if name in ("NaN", "Inf") else "warn"
                lines.append(Line([(name, "muted")], [(f"{count:,}", ink)]))
        bars = min(1 << max(self.size.height - len(lines) - 1, 1).bit_length() - 1, 32)
        if found.min is not None and found.max is not None and found.min != found.max and bars > 1:
            merged, room = loaded.histogram.reshape(bars, -1).sum(1), max(self.size.width - 11, 1)
            lines.append(Line())
            for at, count in enumerate(merged):
                edge, eighths = (
                    found.min * (1 - at / bars) + found.max * at / bars,
                    -(-count * room * 8 // merged.max()),
                )
                bar = "█" * (eighths // 8) + ("", *"▏▎▍▌▋▊▉")[eighths % 8]
                lines.append(Line([(f"{edge:>9.3g} ", "muted"), (bar, "vector")], [("", "")]))
        return self.set_lines(lines)
