"""The base classes of panes. They draw with Textual's Line API, so only visible rows cost anything."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import ClassVar

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import BindingType
from textual.color import Color
from textual.content import Content
from textual.geometry import Size
from textual.message import Message
from textual.strip import Strip

from npudbg.text import plain
from npudbg.tui.keys import key
from npudbg.tui.widgets.framed import Framed
from npudbg.tui.widgets.lines import Line, Span, wrapped

_MOST_CACHED_INKS = 20_000
_MOST_CACHED_LINES = 400


class Pane(Framed, can_focus=True):
    """A bordered box that draws lines of inked text."""

    ALLOW_SELECT = False

    def __init__(self, title: str = "", id: str | None = None) -> None:
        super().__init__(id=id)
        self._inks: dict[str, Style] = {}
        self._drawn: dict[object, Strip] = {}
        self._titles = "", ""
        self.set_titles(title)

    def set_titles(self, title: str, subtitle: str = "") -> None:
        if (title, subtitle) != self._titles:
            self._titles = title, subtitle
            self.border_title = Content(plain(title)) if title else None
            self.border_subtitle = Content(plain(subtitle)) if subtitle else None

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._inks.clear()
        self._drawn.clear()

    def _with_ink(self, style: Style, name: str) -> Style:
        if "#" in name:
            return style + Style.parse(name.replace("on#", "on #"))
        if name == "second":
            ground = Color.from_rich_color(self.rich_style.bgcolor)
            return style + Style.from_color(Color.from_rich_color(style.color).blend(ground, 0.25).rich_color)
        rules = self.app.get_component_styles(f"ink--{name}")
        ground = self.background_colors[1]
        colour = (ground + rules.color).rich_color if rules.has_rule("color") else None
        background = (ground + rules.background).rich_color if rules.has_rule("background") else None
        return style + Style.from_color(colour, background) + rules.text_style

    def ink(self, names: str) -> Style:
        """Return the style of some inks. Later names win. `#rrggbb` is a colour, and `on#rrggbb` a background."""
        style = self._inks.get(names)
        if style is None:
            if len(self._inks) > _MOST_CACHED_INKS:  # Each pixel of a picture can have a style of its own.
                self._inks.clear()
            style = self._inks[names] = reduce(self._with_ink, names.split(), self.rich_style)
        return style

    @property
    def width(self) -> int:
        return self.scrollable_content_region.width

    def segments(self, spans: Iterable[Span], ink: str = "") -> list[Segment]:
        return [Segment(plain(text), self.ink(f"{own} {ink}" if ink else own)) for text, own in spans]

    def draw(self, shown: Line, ink: str = "", skip: int = 0) -> Strip:
        """Render a line, cut with an ellipsis to the pane's width, after `skip` cells of sideways scrolling."""
        width = self.width
        facts = tuple(shown.spans), tuple(shown.right), shown.ink, ink, skip, width
        strip = self._drawn.get(facts)
        if strip is None:
            if len(self._drawn) > _MOST_CACHED_LINES:
                self._drawn.clear()
            strip = self._drawn[facts] = self._draw_anew(shown, f"{shown.ink} {ink}".strip(), skip, width)
        return strip

    def _draw_anew(self, shown: Line, ink: str, skip: int, width: int) -> Strip:
        left = self.segments(shown.spans, ink)
        right = self.segments(shown.right, ink)
        if skip:
            left = list(Strip(left).crop(skip))
        room = max(width - Segment.get_line_length(right), 0)
        if Segment.get_line_length(left) > room > 0:
            left = Segment.adjust_line_length(left, room - 1) + self.segments([("…", "muted")], ink)
        whole = Segment.adjust_line_length(left, room, self.ink(ink)) + right if room else right
        return Strip([part for part in Segment.adjust_line_length(whole, width) if part.text], width)


class Picture(Pane):
    """A pane that paints all its rows at once, and keeps them until `repaint` is called or its size changes."""

    _rows: Sequence[Line] | None = None

    def paint(self) -> Sequence[Line]:
        raise NotImplementedError

    def repaint(self) -> None:
        self._rows = None
        self.refresh()

    def on_resize(self) -> None:
        self.repaint()

    def render_line(self, y: int) -> Strip:
        if self._rows is None:
            self._rows = self.paint()
        return self.draw(self._rows[y] if y < len(self._rows) else Line())


class ListPane(Pane):
    """Rows with a highlight. Subclasses give `row`, and call `set_count`."""

    BINDINGS: ClassVar[list[BindingType]] = [
        key("j,down", "move(1)", "Move down"),
        key("k,up", "move(-1)", "Move up"),
        key("pagedown", "page(1)", "Move down a page"),
        key("pageup", "page(-1)", "Move up a page"),
        key("g,home", "edge(False)", "Move to the first row"),
        key("G,end", "edge(True)", "Move to the last row"),
        key("enter", "follow", "Go to what the row names"),
    ]
    index = 0
    count = 0
    header_rows = 0
    header = Line()
    """What stands above the rows, if `header_rows` is 1. It does not scroll."""
    keeps_highlight = False
    """Whether the highlight shows without focus."""
    follows_clicks = False
    """Whether one click acts like Enter. Otherwise that takes a second click."""

    def row(self, index: int) -> Line:
        raise NotImplementedError

    @property
    def page_rows(self) -> int:
        return max(self.scrollable_content_region.height - self.header_rows, 1)

    def set_count(self, count: int, width: int = 0) -> None:
        self.count = count
        self.index = max(min(self.index, count - 1), 0)
        if self.virtual_size != (width, count + self.header_rows):
            self.virtual_size = Size(width, count + self.header_rows)
        self.refresh()

    def highlight(self, index: int, centre: bool = False) -> None:
        self.index = max(min(index, self.count - 1), 0)
        rows = self.page_rows
        nearest_top = min(max(round(self.scroll_y), self.index - rows + 1), self.index)
        top = self.index - (rows - 1) // 2 if centre else nearest_top
        self._wanted_top = top = max(min(top, self.count - rows), 0)
        self.scroll_to(y=top, animate=False, immediate=True, force=True)
        if round(self.scroll_y) != top:  # The new size has not been laid out yet.
            self.call_after_refresh(lambda: self.scroll_to(y=self._wanted_top, animate=False, force=True))
        self.refresh()

    def moved(self) -> None:
        """React to the user having moved the highlight."""

    def action_move(self, rows: int) -> None:
        self.highlight(self.index + rows)
        self.moved()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * self.page_rows)

    def action_edge(self, last: bool) -> None:
        self.action_move(self.count if last else -self.count)

    def action_follow(self) -> None:
        target = self.row(self.index).target if self.index < self.count else None
        if target:
            self.post_message(replace(target))  # type: ignore[type-var]

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is None or offset.y < self.header_rows:
            return
        index = offset.y - self.header_rows + round(self.scroll_y)
        if index < self.count:
            was_highlighted = index == self.index
            self.action_move(index - self.index)
            if was_highlighted or event.chain > 1 or self.follows_clicks:
                self.action_follow()

    def on_focus(self) -> None:
        self.refresh()

    def on_blur(self) -> None:
        self.refresh()

    def render_line(self, y: int) -> Strip:
        if y < self.header_rows:
            return self.draw(self.header)
        index = y - self.header_rows + round(self.scroll_y)
        if index >= self.count:
            return Strip.blank(self.width, self.ink(""))
        mark = ""
        if index == self.index and self.has_focus:
            mark = "selected"
        elif index == self.index and self.keeps_highlight:
            mark = "selected-blurred"
        return self.draw(self.row(index), mark, round(self.scroll_x))


class TextPane(ListPane):
    """A list of lines that fits in memory. It wraps them unless told not to."""

    def __init__(self, title: str = "", id: str | None = None, wrap: bool = True) -> None:
        super().__init__(title, id)
        self._wraps = wrap
        self._lines: Sequence[Line] = ()
        self._rows: list[Line] = []

    def set_lines(self, lines: Sequence[Line], to_top: bool = False) -> None:
        self._lines = lines
        self._lay_out()
        if to_top:
            self.highlight(0)

    def set_header(self, header: Line | None) -> None:
        self.header = header or Line()
        self.header_rows = 0 if header is None else 1

    def _lay_out(self) -> None:
        width = self.size.width - 1  # The scrollbar may be about to appear.
        self._rows = [part for one in self._lines for part in (wrapped(one, width) if self._wraps else [one])]
        self.set_count(len(self._rows))

    def on_resize(self) -> None:
        self._lay_out()

    def row(self, index: int) -> Line:
        return self._rows[index]

    def highlight_target(self, target: Message | None, scroll: bool) -> None:
        self.index = next((index for index, row in enumerate(self._rows) if row.target is target), 0)
        if scroll:
            self.highlight(self.index)

    @property
    def text(self) -> str:
        return "\n".join("".join(part for part, _ in (*one.spans, *one.right)) for one in self._lines)


class PickList(TextPane):
    """A list whose highlight chooses what other panes show."""

    keeps_highlight = True

    class Moved(Message):
        def __init__(self, pane: "PickList") -> None:
            super().__init__()
            self.pane = pane

    def moved(self) -> None:
        self.post_message(self.Moved(self))
