"""The SQL tab."""

from functools import partial
from pathlib import Path
from time import monotonic
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis import result_files
from npudbg.errors import Cancelled, NpudbgError
from npudbg.trace import query
from npudbg.trace.reader import Trace
from npudbg.trace.recipes import RECIPES
from npudbg.tui.history import History
from npudbg.tui.keys import key
from npudbg.tui.messages import Ask, Tell
from npudbg.tui.session import Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.result_chart import ResultChart, number_columns
from npudbg.tui.widgets.results import PAGE_ROWS, Results, Spool
from npudbg.tui.widgets.sql_panes import Editor, Insert, Library, Run

_PAGES_PER_ROUND = 64
_MOST_TASKS_SCANNED_UNASKED = 300_000
_MOST_ROWS_CHARTED = 50_000
_FIRST_TASKS = "SELECT id AS task_id, name, stream, start_ns, dur_ns, line\nFROM tasks LIMIT 1000"
_LARGEST_ALLOCATIONS = (
    "SELECT size_bytes, pool, name, line, file, alloc_ns, free_ns\nFROM allocations ORDER BY size_bytes DESC LIMIT 100"
)


def _opening_queries(trace: Trace) -> list[str]:
    """Return queries that suit a trace, best first. On a large trace they read only a few rows."""
    if trace.extent[0] > _MOST_TASKS_SCANNED_UNASKED:
        return [_FIRST_TASKS]
    stated = "SELECT op_type, runs, total_ns, max_ns FROM op_statistics ORDER BY total_ns DESC"
    others = [stated, _LARGEST_ALLOCATIONS, RECIPES["Faults"], "SELECT * FROM steps", _FIRST_TASKS]
    return [RECIPES["Time by operator"], *others, "SELECT * FROM meta"]


def _first_with_rows(trace: Trace) -> Spool:
    for sql in _opening_queries(trace):
        spool = Spool(trace.db, sql).fetch(2)
        if spool.count:
            break
    return spool


def _fetch_more(spool: Spool, pages: int, _: Trace) -> None:
    spool.fetch(pages)


def _export(sql: str, path: Path, trace: Trace) -> None:
    names, cursor = query.execute(trace.db, sql)
    with query.explained():
        result_files.export(path, names, cursor)


class SqlView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("i", "edit", "Type in the editor", "edit"),
        key("a", "new", "Clear the editor, and type a new query", "new"),
        key("v", "chart", "Show the result as a chart, or as a table again", "chart"),
        key("e", "export", "Export the whole result to a .csv or .json file", "export"),
    ]
    leading_keys = ("run", "complete", "edit", "new", "chart", "export", "column")
    follows_cursor = False

    def __init__(self, session: Session) -> None:
        super().__init__(session, "sql")
        self.history = History("sql")
        self.library = Library(self.history)
        self.editor = Editor()
        self.results = Results()
        self.chart = ResultChart()
        self._background = session.background()
        self._exporter = session.background()
        self._jobs = 0
        self._exports = 0
        self._fetches_all = False

    def compose(self) -> ComposeResult:
        yield self.library
        with Box(id="query"):
            yield self.editor
            yield self.results
            yield self.chart

    def on_mount(self) -> None:
        self.library.fill()
        self.run_worker(self._start(None))

    def first_focus(self) -> Widget:
        return self.results

    def action_edit(self) -> None:
        self.screen.set_focus(self.editor)

    def action_new(self) -> None:
        self.editor.clear()
        self.action_edit()

    def on_insert(self, message: Insert) -> None:
        self.editor.insert(message.text)
        self.action_edit()

    def on_library_described(self, message: Library.Described) -> None:
        self.post_message(Tell(message.text))

    def on_text_area_changed(self) -> None:
        self.library.follow_query(self.editor.text)

    def _put_in_editor(self, sql: str) -> None:
        if self.editor.text != sql:
            self.editor.text = sql
            self.editor.move_cursor(self.editor.document.end)
        self.library.follow_query(sql)

    def on_run(self, message: Run) -> None:
        sql = message.sql.strip() or "SELECT * FROM tasks"
        self.history.add(sql)
        self._put_in_editor(sql)
        self.post_message(Tell(""))
        self.run_worker(self._start(sql))

    async def _start(self, sql: str | None) -> None:
        """Run a query, or without one the first that suits the trace."""
        self.results.say("Running… esc cancels.", "muted")
        began = monotonic()
        self._jobs += 1
        try:
            job = _first_with_rows if sql is None else lambda trace: Spool(trace.db, sql).fetch(2)
            spool = await self._background.run(job)
        except Cancelled:
            if self._jobs == 1:
                self.results.say("Cancelled.", "warn")
        except NpudbgError as error:
            self.results.say(str(error), "fail")
        else:
            took = monotonic() - began
            self.results.show(spool, f"{took:.1f} s" if took >= 1 else "")
            if sql is None and not self.editor.text and not self.editor.has_focus:
                self._put_in_editor(spool.sql)
        finally:
            self._jobs -= 1
        self._show_chart(self.has_class("-chart"))
        if sql and self.results.count and self.results.spool and self.display:
            self._focus_result()

    def _focus_result(self) -> None:
        self.screen.set_focus(self.chart if self.has_class("-chart") else self.results)

    def _show_chart(self, is_wanted: bool) -> None:
        spool = self.results.spool
        if spool:
            rows = [
                spool.row(index) for index in range(min(spool.count, _MOST_ROWS_CHARTED if is_wanted else PAGE_ROWS))
            ]
            self.chart.show(spool.names, list(rows), spool.finished and len(rows) == spool.count)
        self.set_class(is_wanted and self._can_chart, "-chart")
        self.set_class(not self._can_chart, "-no-numbers")
        self.refresh_bindings()
        if spool and self.has_class("-chart") and not spool.finished and spool.count < _MOST_ROWS_CHARTED:
            self.on_results_wants_more(Results.WantsMore(everything=False))

    @property
    def _can_chart(self) -> bool:
        spool = self.results.spool
        first_rows = [spool.row(index) for index in range(min(spool.count, PAGE_ROWS))] if spool else []
        return spool is not None and bool(number_columns(spool.names, list(first_rows)))

    def action_chart(self) -> None:
        self._show_chart(not self.has_class("-chart"))
        self._focus_result()

    def on_results_wants_more(self, message: Results.WantsMore) -> None:
        self._fetches_all = message.everything or (self._jobs > 0 and self._fetches_all)
        if self.results.spool and not self._jobs:
            self._jobs += 1
            self.run_worker(self._fetch(self.results.spool))

    async def _fetch(self, spool: Spool) -> None:
        status = ""
        try:
            while not spool.finished:
                pages = _PAGES_PER_ROUND if self._fetches_all or self.has_class("-chart") else 2
                await self._background.run(partial(_fetch_more, spool, pages), replace=False)
                self.results.show(spool, "fetching… esc cancels")
                if not self._fetches_all:
                    break
                self.results.highlight(spool.count - 1)
        except NpudbgError as error:
            spool.finished = True
            status = "cancelled; more rows exist" if isinstance(error, Cancelled) else str(error)
        finally:
            self._jobs -= 1
        if self.results.spool is spool:
            self.results.show(spool, status)
            self._show_chart(self.has_class("-chart"))

    def action_export(self) -> None:
        if spool := self.results.spool:
            label = "Export to a .csv or .json file: "
            self.post_message(Ask("result.csv", label, lambda name: self.run_worker(self._export(spool.sql, name))))

    async def _export(self, sql: str, name: str) -> None:
        path = Path(name).expanduser()
        self.post_message(Tell(f"Writing {path}… esc cancels."))
        self._exports += 1
        try:
            await self._exporter.run(partial(_export, sql, path), replace=False)
        except NpudbgError as error:
            self.post_message(Tell(str(error), not isinstance(error, Cancelled)))
        else:
            self.post_message(Tell(f"Wrote the whole result to {path}."))
        finally:
            self._exports -= 1

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "chart":
            return self.results.spool is not None and not self.has_class("-no-numbers")
        return action != "export" or self.results.spool is not None

    def cancel(self) -> bool:
        if self._exports:
            self._exporter.cancel()
        elif self._jobs:
            self._background.cancel()
        elif self.editor.has_focus:  # So that the screen's own keys work again.
            self._focus_result()
        else:
            return False
        return True

    def copy_text(self) -> tuple[str, str] | None:
        spool = self.results.spool
        if spool and spool.count and self.results.has_focus:
            return "\t".join(map(query.cell_text, spool.row(self.results.index))), "the row"
        return self.editor.text, "the query"
