"""The SQL tab."""

from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.content import Content
from textual.message import Message
from textual.widget import Widget
from textual.widgets import TextArea

from npudbg.errors import Cancelled, NpudbgError
from npudbg.trace import query
from npudbg.trace.reader import Trace
from npudbg.trace.recipes import RECIPES
from npudbg.tui.history import History
from npudbg.tui.keys import key
from npudbg.tui.session import Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.pane import Line, TextPane, line
from npudbg.tui.widgets.results import Results, Spool

_SHELVES = ("Ready", "Schema", "History")
_PAGES_PER_ROUND = 64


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
        key("ctrl+j,shift+enter", "new_line", "Begin a new line", "new line", "^j"),
    ]

    async def _on_key(self, event: events.Key) -> None:
        if event.key == "enter":
            event.prevent_default().stop()
            self.action_run()

    def action_run(self) -> None:
        self.post_message(Run(self.text))

    def action_new_line(self) -> None:
        self.insert("\n")


class Library(TextPane):
    """Ready queries, the schema and the history, one at a time."""

    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "follow", "Run the query, unfold the view, or insert the column", "use"),
        key(
            "right",
            "turn(1)",
            "Show the next of ready queries, schema and history",
            "ready, schema, history",
            "←→",
        ),
        key("left", "turn(-1)", "Show the previous of them"),
    ]

    def __init__(self, history: History) -> None:
        super().__init__()
        self._history, self.shelf = history, 0
        self._unfolded: set[str] = set()

    def on_mount(self) -> None:
        self.fill()

    def action_turn(self, change: int) -> None:
        self.shelf = (self.shelf + change) % len(_SHELVES)
        self.fill(to_top=True)

    def on_click(self, event: events.Click) -> None:
        if event.y == 0:
            self.action_turn(min(max((event.x - 3) // 7, 0), 2) - self.shelf)

    def on_unfold(self, message: Unfold) -> None:
        self._unfolded ^= {message.view}
        self.fill()

    def _schema(self) -> list[Line]:
        lines = []
        for view in query.views():
            is_open = view.name in self._unfolded
            lines.append(line(f"{'▾' if is_open else '▸'} {view.name}", "strong", Unfold(view.name)))
            if is_open:
                lines.append(line(f"  {view.meaning}", "muted", Run(f"SELECT * FROM {view.name}")))
                for name, meaning in view.columns.items():
                    lines.append(
                        Line(
                            [(f"  {name} ", "accent"), (meaning.replace("`", ""), "muted")],
                            target=Insert(name),
                        )
                    )
        return lines

    def fill(self, to_top: bool = False) -> None:
        names = [(name, "bold underline" if at == self.shelf else "not bold") for at, name in enumerate(_SHELVES)]
        self.border_title = Content(" ").join(Content.styled(*name) for name in names)
        if self.shelf == 1:
            lines = self._schema()
        elif self.shelf == 0:
            lines = [Line([(title, "")], [("", "")], Run(sql)) for title, sql in RECIPES.items()]
        else:
            lines = [Line([(" ".join(sql.split()), "")], [("", "")], Run(sql)) for sql in self._history.entries]
        self.set_lines(lines or [line("Queries that you run show up here.", "muted")], to_top)


def _fetch_more(spool: Spool, pages: int, _: Trace) -> None:
    spool.fetch(pages)


class SqlView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("i", "edit", "Type in the editor", "edit"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__(session, "sql")
        self.history = History("sql")
        self.library, self.results = Library(self.history), Results()
        self.editor = Editor(language="sql", placeholder="SELECT * FROM tasks", highlight_cursor_line=False)
        self.editor.border_title = "Query"
        self._background = session.background()
        self._jobs, self._to_the_end = 0, False

    def compose(self) -> ComposeResult:
        yield self.library
        with Container(id="query"):
            yield self.editor
            yield self.results

    def on_mount(self) -> None:
        self.results.say("Type a query and press enter, or press tab for ready queries and the schema.", "muted")

    def first_focus(self) -> Widget:
        return self.editor

    def action_edit(self) -> None:
        self.editor.focus()

    def on_insert(self, message: Insert) -> None:
        self.editor.insert(message.text)
        self.editor.focus()

    def on_run(self, message: Run) -> None:
        sql = message.sql.strip() or "SELECT * FROM tasks"
        if self.editor.text != sql:
            self.editor.text = sql
            self.editor.move_cursor(self.editor.document.end)
        self.history.add(sql)
        self.library.fill()
        self.run_worker(self._start(sql))

    async def _start(self, sql: str) -> None:
        self.results.say("Running… esc cancels.", "muted")
        began = monotonic()
        self._jobs += 1
        try:
            spool = await self._background.run(lambda trace: Spool(trace.db, sql).fetch(2))
        except Cancelled:
            if self._jobs == 1:
                self.results.say("Cancelled.", "warn")
        except NpudbgError as error:
            self.results.say(str(error), "fail")
        else:
            took = monotonic() - began
            self.results.show(spool, f"{took:.1f} s" if took >= 1 else "")
            if spool.count and self.display:
                self.results.focus()
        finally:
            self._jobs -= 1

    def on_results_wants_more(self, message: Results.WantsMore) -> None:
        self._to_the_end = message.everything or (self._jobs > 0 and self._to_the_end)
        if self.results.spool and not self._jobs:
            self._jobs += 1
            self.run_worker(self._fetch(self.results.spool))

    async def _fetch(self, spool: Spool) -> None:
        status = ""
        try:
            while not spool.finished:
                pages = _PAGES_PER_ROUND if self._to_the_end else 2
                await self._background.run(partial(_fetch_more, spool, pages), replace=False)
                self.results.show(spool, "fetching… esc cancels")
                if not self._to_the_end:
                    break
                self.results.highlight(spool.count - 1)
        except NpudbgError as error:
            spool.finished, status = True, "cancelled; more rows exist" if isinstance(error, Cancelled) else str(error)
        finally:
            self._jobs -= 1
        if self.results.spool is spool:
            self.results.show(spool, status)

    def cancel(self) -> bool:
        if self._jobs:
            self._background.cancel()
        elif self.editor.has_focus:  # So that the screen's own keys work again.
            (self.results if self.results.spool else self.library).focus()
        else:
            return False
        return True

    def copy_text(self) -> tuple[str, str] | None:
        spool = self.results.spool
        if spool and spool.count and self.results.has_focus:
            return "\t".join(map(query.cell_text, spool.row(self.results.index))), "the row"
        return self.editor.text, "the query"
