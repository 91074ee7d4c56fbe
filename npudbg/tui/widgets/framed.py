"""Boxes that are cheap to draw.

Textual works out the border anew for every row of a widget that has changed, which takes a third of a frame's time. It
also remembers the escape codes of a row only for as long as it is given the very same strip.
"""

from typing import Any, Self

from rich.segment import Segment
from rich.style import Style
from textual.containers import Container
from textual.geometry import Region
from textual.scroll_view import ScrollView
from textual.strip import Strip

_MOST_ROWS_KEPT = 400


class Box(Container):
    """A container with no border and no content of its own."""

    BLANK = True


class _Frame:
    """A widget's border and padding, cut out of rows that Textual has drawn. It holds while the widget's look does."""

    def __init__(self, widget: ScrollView) -> None:
        self._widget = widget
        self._size = widget.region.size
        self._gutter = widget.styles.gutter
        self._ground = widget.background_colors[1]
        self._blank_style = Style(bgcolor=self._ground.rich_color)
        self._filters = widget.get_line_filters()
        (row,) = self._plain_rows(self._gutter.top, 1)
        self._left = row.crop(0, self._gutter.left)
        self._right = row.crop(row.cell_length - self._gutter.right)
        self._rows: dict[object, Strip] = {}
        self._edges: dict[object, list[Strip]] = {}

    def _plain_rows(self, top: int, count: int) -> list[Strip]:
        return ScrollView.render_lines(self._widget, Region(0, top, self._size.width, count))

    def _edge(self, top: int, count: int, title: object) -> list[Strip]:
        if (top, title) not in self._edges:
            self._edges[top, title] = self._plain_rows(top, count) if count else []
        return self._edges[top, title]

    def _row(self, content: Strip) -> Strip:
        key = tuple(content)
        strip = self._rows.get(key)
        if strip is None:
            fitted = content.adjust_cell_length(self._size.width - self._gutter.width, self._blank_style)
            segments: list[Segment] = list(fitted)
            for line_filter in self._filters:
                segments = line_filter.apply(segments, self._ground)
            strip = self._rows[key] = Strip([*self._left, *segments, *self._right], self._size.width)
        return strip

    def around_content(self) -> list[Strip]:
        """Return all the rows of the widget as it is now."""
        if len(self._rows) + len(self._edges) > _MOST_ROWS_KEPT:
            self._rows.clear()
            self._edges.clear()
        widget = self._widget
        height = self._size.height - self._gutter.height
        rows = [self._row(widget.render_line(y)) for y in range(height)]
        above = self._edge(0, self._gutter.top, widget.border_title)
        below = self._edge(self._gutter.top + height, self._gutter.bottom, widget.border_subtitle)
        return [*above, *rows, *below]


class Framed(ScrollView):
    """A widget that keeps its border, and its rows with the border around them, from one frame to the next."""

    _strips: list[Strip] | None = None
    _look: object = None

    def refresh(self, *regions: Region, **options: Any) -> Self:
        self._strips = None
        return super().refresh(*regions, **options)

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._look = None

    def render_lines(self, crop: Region) -> list[Strip]:
        size = self.region.size
        gutter = self.styles.gutter
        if crop != size.region or size.width <= gutter.width or size.height <= gutter.height:
            return super().render_lines(crop)
        look = size, gutter, self.styles.border, self.background_colors
        if look != self._look:
            self._look = look
            self._frame = _Frame(self)
            self._strips = None
        if self._strips is None:
            self._strips = self._frame.around_content()
        return self._strips
