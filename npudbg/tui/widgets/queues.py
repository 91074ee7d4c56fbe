"""The queues at the cursor: all streams in brief, and one task by task."""

from npudbg.analysis import state
from npudbg.text import duration
from npudbg.trace.queries.task_conditions import matching
from npudbg.trace.rows import Task
from npudbg.tui.messages import Go, PickStream
from npudbg.tui.session import Scene
from npudbg.tui.widgets.lines import STATE_MARKS, Line, Span, line, plan_ink
from npudbg.tui.widgets.pane import ListPane

_PAGE = 64
_MOST_PAGES_KEPT = 64


class StreamList(ListPane):
    keeps_highlight = True

    def __init__(self) -> None:
        super().__init__("Streams")
        self._ids: list[int] = []
        self._lines: dict[int, Line] = {}

    def show(self, scene: Scene, stream_ids: list[int], stream_id: int | None) -> None:
        self.scene = scene
        self._ids = stream_ids
        self._lines = {}
        self.set_titles("Streams", "done + unfinished")
        self.set_count(len(self._ids))
        if stream_id in self._ids:
            self.highlight(self._ids.index(stream_id))

    def moved(self) -> None:
        if self._ids:
            self.post_message(PickStream(self._ids[self.index]))

    def row(self, index: int) -> Line:
        if index not in self._lines:
            trace = self.scene.trace
            now = state.stream_state(trace, self._ids[index], self.scene.moment)
            doing = trace.plan_of(now.head).title if now.head else "idle"
            doing = "held" if self.scene.is_held(now.stream_id) else doing
            name = f" {trace.stream_name(now.stream_id, is_short=True):<11} "
            self._lines[index] = Line(
                [STATE_MARKS[now.state], (name, ""), (doing, "warn" if now.state == "blocked" else "muted")],
                [(f" {now.done:,}", "muted"), (f" + {now.unfinished:,}", "" if now.unfinished else "muted")],
                Go(now.head.id) if now.head else None,
            )
        return self._lines[index]


class Queue(ListPane):
    """The tasks of one stream, in order. They are read page by page, as they come into view."""

    follows_clicks = True
    scene: Scene

    def __init__(self) -> None:
        super().__init__("Queue")
        self.stream_id: int | None = None
        self._pages: dict[int, list[Task]] = {}
        self._marks: dict[int, tuple[set[int], set[int]]] = {}
        self._empty = True

    def show(self, scene: Scene, stream_id: int | None) -> None:
        if stream_id != self.stream_id or scene.state or self._empty or scene.trace is not self.scene.trace:
            self._pages.clear()
        self.scene = scene
        self.stream_id = stream_id
        self._marks = {}
        last = None if stream_id is None else scene.trace.last_of(stream_id)
        self._empty = last is None
        self.set_count(last.position + 1 if last else 1)
        if stream_id is None or last is None:
            self.set_titles("Queue")
            return
        now = state.stream_state(scene.trace, stream_id, scene.moment)
        title = f"{scene.trace.stream_name(stream_id).capitalize()} · {now.state}"
        counts = f"{now.done:,} done · {now.unfinished:,} unfinished"
        self.set_titles(title, f"on {now.reason.text.replace('recorded by ', '')}" if now.reason else counts)
        task = scene.task
        self.highlight(task.position if task and task.stream_id == stream_id else now.done, centre=True)

    def on_resize(self) -> None:
        self.highlight(self.index, centre=True)

    def _page(self, number: int) -> tuple[list[Task], set[int], set[int]]:
        """Return a page's tasks, the ids of those that pass the filter, and the ids of those at a breakpoint."""
        trace = self.scene.trace
        if number not in self._pages:
            if len(self._pages) > _MOST_PAGES_KEPT:
                self._pages.clear()
            self._pages[number] = trace.from_position(self.stream_id or 0, number * _PAGE, _PAGE)
        if number not in self._marks:
            ids = [task.id for task in self._pages[number]]
            self._marks[number] = (
                matching(trace, self.scene.filter, ids),
                matching(trace, self.scene.stops, ids),
            )
        return self._pages[number], *self._marks[number]

    def row(self, index: int) -> Line:
        if self._empty:
            return line("No tasks yet." if self.scene.state else "No tasks.", "muted")
        tasks, kept, marked = self._page(index // _PAGE)
        task = next((task for task in tasks if task.position == index), None)
        if task is None:
            return line("  not written yet", "muted")
        trace = self.scene.trace
        launch = trace.launch(task.launch_id)
        plan = launch.plan
        now = state.task_state(trace, task, self.scene.moment)
        # An import is a profile first: what matters about a task ahead of the cursor is how long it takes.
        shows_time = now == "ok" or (now == "future" and trace.is_imported)
        outcome = "not submitted" if now == "future" else now
        right: Span = (
            (f" {duration(task.duration_ns or 0)}", "") if shows_time else (f" {outcome}", STATE_MARKS[now][1])
        )
        ink = plan_ink(plan) if plan.resource or plan.op_type else ""
        if task.id not in kept or (now == "future" and not shows_time):
            ink = "muted"
        spans = [
            ("●" if task.id in marked else " ", "fail"),
            STATE_MARKS[now],
            (f" {task.id:>{len(str(trace.extent[0]))}} ", "muted"),
            (plan.title.removeprefix("aten::"), ink),
            (f" {launch.node}" if launch.node else "", "muted"),
        ]
        is_current = self.scene.task is not None and task.id == self.scene.task.id
        return Line(spans, [right], Go(task.id), "here" if is_current else "")
