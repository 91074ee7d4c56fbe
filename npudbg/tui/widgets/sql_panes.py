"""The SQL tab's editor, and the pane with the schema, the ready queries and the history."""

from dataclasses import dataclass
from typing import ClassVar

from textual import events
from textual.binding import BindingType
from textual.content import Content
from textual.message import Message
from textual.widgets import TextArea

from npudbg.trace import query
from npudbg.trace.recipes import RECIPES
from npudbg.tui import sql_words
from npudbg.tui.history import History
from npudbg.tui.keys import key
from npudbg.tui.widgets.lines import Line, line
from npudbg.tui.widgets.pane import TextPane

_PAGES = ("Schema", "Ready", "History")
_MOST_COMPLETIONS_SHOWN = 12


@dataclass
class Run(Message):
    sql: str


@dataclass
class Insert(Message):
    text: str


@dataclass
class Unfold(Message):
    view: str


class Editor(TextArea):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "run", "Run the query", "run"),
        key("tab", "complete", "Complete the view, column or keyword", "complete"),
        key("ctrl+n", "other_completion", "Offer the next completion", "other", "^n"),
        key("ctrl+j,shift+enter", "new_line", "Begin a new line", "new line", "^j"),
        key("escape", "screen.back", "Leave the editor", "back"),
    ]

    def __init__(self) -> None:
        self._typed = ""
        self._words: list[str] = []
        super().__init__(language="sql", placeholder="SELECT * FROM tasks", highlight_cursor_line=False)
        self.border_title = "Query"

    async def _on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            event.prevent_default().stop()
            self.action_run()

    def _offer(self) -> None:
        self.suggestion = self._words[0][len(self._typed) :] if self._words else ""
        self.border_subtitle = Content("  ".join(self._words[:_MOST_COMPLETIONS_SHOWN])) if self._words else None
        self.refresh_bindings()

    def on_text_area_selection_changed(self) -> None:
        self._find_completions()

    def on_text_area_changed(self) -> None:
        self._find_completions()

    def _find_completions(self) -> None:
        offset = len(self.get_text_range((0, 0), self.cursor_location))
        self._typed, self._words = sql_words.completions(self.text, offset)
        if not self.has_focus or not self.selection.is_empty:
            self._words = []
        self._offer()

    def on_blur(self) -> None:
        self._words = []
        self._offer()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        fewest_words = {"complete": 1, "other_completion": 2}.get(action, 0)
        return len(self._words) >= fewest_words

    def action_complete(self) -> None:
        row, column = self.cursor_location
        self.replace(self._words[0], (row, column - len(self._typed)), (row, column), maintain_selection_offset=False)

    def action_other_completion(self) -> None:
        self._words = self._words[1:] + self._words[:1]
        self._offer()

    def action_run(self) -> None:
        self.post_message(Run(self.text))

    def action_new_line(self) -> None:
        self.insert("\n")


class Library(TextPane):
    """The schema, the ready queries and the history, one at a time."""

    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "follow", "Unfold the view, insert the column, or run the query", "use"),
        key("right", "turn(1)", "Show the next of schema, ready queries and history", "schema, ready, history", "←→"),
        key("left", "turn(-1)", "Show the previous of them"),
    ]

    def __init__(self, history: History) -> None:
        super().__init__(wrap=False)
        self.page = _PAGES[0]
        self._history = history
        self._in_query: list[str] = []
        self._unfolded: set[str] = set()

    def follow_query(self, sql: str) -> None:
        """Put the views that a query reads on top of the schema, unfolded."""
        views = list(dict.fromkeys(sql_words.views_in(sql).values()))
        has_changed = views != self._in_query
        if has_changed:
            self._in_query = views
            self._unfolded = set(views)
        self.fill(to_top=has_changed and self.page == "Schema")

    def action_turn(self, change: int) -> None:
        self.page = _PAGES[(_PAGES.index(self.page) + change) % len(_PAGES)]
        self.fill(to_top=True)

    def on_click(self, event: events.Click) -> None:
        if event.y == 0:
            self.page = _PAGES[min(max((event.x - 3) // 7, 0), len(_PAGES) - 1)]
            self.fill(to_top=True)

    def on_unfold(self, message: Unfold) -> None:
        self._unfolded ^= {message.view}
        self.fill()

    def moved(self) -> None:
        """Show the whole of what the highlighted row says, since the pane is narrow."""
        if self.page == "Schema" and self.count:
            self.post_message(self.Described("".join(text for text, _ in self.row(self.index).spans).strip(" ▸▾")))

    @dataclass
    class Described(Message):
        text: str

    def _schema(self) -> list[Line]:
        lines = []
        for view in sorted(query.views(), key=lambda view: view.name not in self._in_query):
            is_open = view.name in self._unfolded
            name = f"{'▾' if is_open else '▸'} {view.name} "
            lines.append(Line([(name, "strong"), (view.meaning, "muted")], target=Unfold(view.name)))
            for column, meaning in view.columns.items() if is_open else ():
                spans = [(f"  {column} ", "accent"), (meaning.replace("`", ""), "muted")]
                lines.append(Line(spans, target=Insert(column)))
        return lines

    def fill(self, to_top: bool = False) -> None:
        names = [Content.styled(page, "bold underline" if page == self.page else "not bold") for page in _PAGES]
        self.border_title = Content(" ").join(names)
        if self.page == "Schema":
            lines = self._schema()
        elif self.page == "Ready":
            lines = [line(title, "", Run(sql)) for title, sql in RECIPES.items()]
        else:
            lines = [line(" ".join(sql.split()), "", Run(sql)) for sql in self._history.entries]
        self.set_lines(lines or [line("No query has run yet.", "muted")], to_top)
