"""The base of every pane: lines of inked text, drawn with the Line API."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import BindingType
from textual.color import Color
from textual.content import Content
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from npudbg.text import plain
from npudbg.trace.rows import Plan
from npudbg.tui.keys import key

Span = tuple[str, str]
"""Text and its inks: names of `ink--` classes in npudbg.tcss, separated by spaces."""

INKS = (
    *("muted", "strong", "accent", "ok", "warn", "fail", "cube", "vector", "aicpu", "copy", "host", "bar"),
    *("selected", "selected-blurred", "here", "keyword", "string", "number", "comment", "function"),
)
_COLOURS = "color", "background"
STATE_MARKS: dict[str, Span] = {
    "ok": ("✓", "ok"),
    "failed": ("✖", "fail"),
    "dropped": ("⊘", "warn"),
    "running": ("▶", "accent"),
    "blocked": ("‖", "warn"),
    "queued": ("·", ""),
    "pending": ("·", ""),
    "future": (" ", "muted"),
    "idle": ("○", "muted"),
}


class Line(NamedTuple):
    spans: Sequence[Span] = ()
    right: Sequence[Span] = ()
    """Set against the right edge."""
    target: Message | None = None
    """Posted on Enter."""
    ink: str = ""


def line(text: str, ink: str = "", target: Message | None = None) -> Line:
    return Line([(text, ink)], target=target)


def resource_ink(resource: str | None) -> str:
    return "muted" if resource is None else resource if resource in ("cube", "vector", "aicpu") else "copy"


def plan_ink(plan: Plan) -> str:
    return "warn" if plan.kind == "collective" and plan.resource is None else resource_ink(plan.resource)


def meter(share: float, ink: str, cells: int) -> list[Span]:
    filled = round(min(max(share, 0), 1) * cells)
    return [("━" * filled, ink), ("─" * (cells - filled), "muted second")]


def cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…" if width > 0 else ""


def wrapped(source: Line, width: int) -> list[Line]:
    """The line broken at spaces, with later parts indented like the first and a little more."""
    text = "".join(part for part, _ in source.spans)
    if source.right or cell_len(plain(text)) <= width or width < 12:
        return [source]
    indent = min(len(text) - len(text.lstrip()) + 2 * text.startswith(" "), width // 2)
    rows: list[list[Span]] = [[]]
    used = 0
    for part, ink in source.spans:
        for word in plain(part).replace(" ", " \0").split("\0"):
            for piece in chop_cells(word, width - indent) if cell_len(word) > width - indent else [word]:
                if used + cell_len(piece.rstrip()) > width:
                    rows.append([(" " * indent, "")])
                    used = indent
                rows[-1].append((set_cell_size(piece, min(cell_len(piece), width - used)), ink))
                used += cell_len(piece)
    return [source._replace(spans=row) for row in rows]


class Pane(ScrollView, can_focus=True):
    ALLOW_SELECT = False

    def __init__(self, title: str = "", id: str | None = None) -> None:
        super().__init__(id=id)
        self._inks: dict[str, Style] = {}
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

    def ink(self, names: str) -> Style:
        """Later names win. A name that starts with # is a colour, and `on#` a background."""
        style = self._inks.get(names)
        if style is None:
            style = self.rich_style
            for name in names.split():
                if "#" in name:
                    style += Style.parse(name.replace("on#", "on #"))
                    continue
                if name == "second":  # A darker shade, which sets a bar apart from its neighbour.
                    ground, colour = (Color.from_rich_color(c) for c in (self.rich_style.bgcolor, style.color))
                    style += Style.from_color(colour.blend(ground, 0.25).rich_color)
                    continue
                rules, ground = self.app.get_component_styles(f"ink--{name}"), self.background_colors[1]
                colours = {
                    rule: (ground + getattr(rules, rule)).rich_color for rule in _COLOURS if rules.has_rule(rule)
                }
                style += Style.from_color(*map(colours.get, _COLOURS))
                style += rules.text_style
            self._inks[names] = style
        return style

    @property
    def width(self) -> int:
        return self.scrollable_content_region.width

    def segments(self, spans: Iterable[Span], ink: str = "") -> list[Segment]:
        return [Segment(plain(text), self.ink(f"{own} {ink}" if ink else own)) for text, own in spans]

    def draw(self, shown: Line, ink: str = "", skip: int = 0) -> Strip:
        """One line, cut with an ellipsis to the pane's width, after `skip` cells of sideways scrolling."""
        ink = f"{shown.ink} {ink}".strip()
        right, left, width = self.segments(shown.right, ink), self.segments(shown.spans, ink), self.width
        if skip:
            left = list(Strip(left).crop(skip))
        room = max(width - Segment.get_line_length(right), 0)
        if Segment.get_line_length(left) > room > 0:
            left = Segment.adjust_line_length(left, room - 1) + self.segments([("…", "muted")], ink)
        whole = Segment.adjust_line_length(left, room, self.ink(ink)) + right if room else right
        return Strip([part for part in Segment.adjust_line_length(whole, width) if part.text], width)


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
    keeps_highlight = False
    """Whether the highlight shows without focus."""

    def row(self, index: int) -> Line:
        raise NotImplementedError

    @property
    def page_rows(self) -> int:
        return max(self.scrollable_content_region.height - self.header_rows, 1)

    def set_count(self, count: int, width: int = 0) -> None:
        self.count, self.index = count, max(min(self.index, count - 1), 0)
        if self.virtual_size != (width, count + self.header_rows):
            self.virtual_size = Size(width, count + self.header_rows)
        self.refresh()

    def highlight(self, index: int, centre: bool = False) -> None:
        self.index = max(min(index, self.count - 1), 0)
        top, rows = round(self.scroll_y), self.page_rows
        top = self.index - (rows - 1) // 2 if centre else min(max(top, self.index - rows + 1), self.index)
        self._wanted_top = top = max(min(top, self.count - rows), 0)
        self.scroll_to(y=top, animate=False, immediate=True, force=True)
        if round(self.scroll_y) != top:  # The new size has not been laid out yet.
            self.call_after_refresh(lambda: self.scroll_to(y=self._wanted_top, animate=False, force=True))
        self.refresh()

    def moved(self) -> None:
        """The user has moved the highlight."""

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
        index = -1 if offset is None else offset.y - self.header_rows + round(self.scroll_y)
        if offset is not None and offset.y >= self.header_rows and index < self.count:
            again = index == self.index
            self.action_move(index - self.index)
            if again or event.chain > 1 or self.follows_clicks:
                self.action_follow()

    follows_clicks = False

    def on_focus(self) -> None:
        self.refresh()

    def on_blur(self) -> None:
        self.refresh()

    def render_line(self, y: int) -> Strip:
        index = y - self.header_rows + round(self.scroll_y)
        if index >= self.count:
            return Strip.blank(self.width, self.ink(""))
        mark = "selected" if self.has_focus else "selected-blurred" if self.keeps_highlight else ""
        return self.draw(self.row(index), mark if index == self.index else "", round(self.scroll_x))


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

    def _lay_out(self) -> None:
        width = self.size.width - 1  # The scrollbar may be about to appear.
        self._rows = [part for one in self._lines for part in (wrapped(one, width) if self._wraps else [one])]
        self.set_count(len(self._rows))

    def on_resize(self) -> None:
        self._lay_out()

    def row(self, index: int) -> Line:
        return self._rows[index]

    def highlight_first_target(self) -> None:
        self.highlight(next((index for index, row in enumerate(self._rows) if row.target), 0))

    def highlight_target(self, target: Message | None) -> None:
        self.highlight(next((index for index, row in enumerate(self._rows) if row.target is target), 0))

    @property
    def text(self) -> str:
        return "\n".join("".join(part for part, _ in (*one.spans, *one.right)) for one in self._lines)


class PickList(TextPane):
    """A list whose highlight chooses what other panes show."""

    keeps_highlight = True

    class Moved(Message):
        pass

    def moved(self) -> None:
        self.post_message(self.Moved())
