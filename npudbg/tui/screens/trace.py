"""An open trace: the tabs, and the one cursor that they share."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.widgets import Input, Label, Static

from npudbg.debugger.cursor import Position
from npudbg.debugger.language import Debugger, Reply
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import plain_lines
from npudbg.trace import progress
from npudbg.trace.reader import Trace
from npudbg.tui.messages import Ask, Execute, Go, Light, OpenTrace, Tell
from npudbg.tui.screens import trace_keys
from npudbg.tui.screens.dialogs import Dialog
from npudbg.tui.screens.settling import SettlingScreen
from npudbg.tui.session import Session
from npudbg.tui.tour import Tour
from npudbg.tui.views.base import View
from npudbg.tui.views.streams import StreamsView
from npudbg.tui.widgets.bars import TABS, KeyBar, Prompt, TitleBar
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.lines import line
from npudbg.tui.widgets.timeline import Timeline

if TYPE_CHECKING:
    from npudbg.tui.views.compare import CompareView
    from npudbg.tui.views.tensor import TensorView
    from npudbg.tui.views.values import ValuesView

_TICK_S = 0.25
_LOAD_TABS_AFTER_S = 0.5
_KEYS_WAIT_FOR_COMMAND_S = 1.5
_LINES_IN_A_NOTE = 3
_COMMANDS_THAT_JUMP = ("goto", "origin", "o", "find")


class Visit(NamedTuple):
    """A place that Escape leads back to."""

    tab: str
    position: Position | None = None


def _commands() -> Any:
    """Import the debugger's commands. They need NumPy, so they load after the first frame."""
    return import_module("npudbg.debugger.commands")


def _module_of_view(name: str) -> Any:
    """Import a tab's module. That happens after the first screen, so that this comes sooner."""
    return import_module(f"npudbg.tui.views.{name}")


def _new_view(name: str, session: Session) -> View:
    view: View = getattr(_module_of_view(name), f"{name.title()}View")(session)
    return view


class TraceScreen(SettlingScreen):
    BINDINGS: ClassVar[list[BindingType]] = trace_keys.BINDINGS
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (140, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]  # noqa: RUF012
    BLANK = True
    AUTO_FOCUS = "Timeline"
    ALLOW_IN_MAXIMIZED_VIEW = "TitleBar, #bottom"
    ESCAPE_TO_MINIMIZE = False

    def __init__(self, debugger: Debugger, first_lines: Sequence[str] = (), can_leave: bool = False) -> None:
        super().__init__()
        self.session = Session(debugger)
        self.scene = self.session.scene()
        self.streams = StreamsView(self.session)
        self.views: dict[str, View] = {"streams": self.streams}
        self.view: View = self.streams
        self.title_bar = TitleBar()
        self.key_bar = KeyBar()
        self.note = Static(id="note")
        self.prompt = Prompt()
        self.tour = Tour() if "tour" in self.scene.trace.meta else None
        self._question = Ask("")
        self._visits: list[Visit] = []
        self._tabs_picked = 0
        self._listening = ExitStack()
        self._progress = ""
        """What long work on another thread has last said of itself."""
        self._shown_progress = ""
        self._first_lines = first_lines
        self._can_leave = can_leave

    def compose(self) -> ComposeResult:
        yield self.title_bar
        with Box(id="body"):
            if self.tour:
                yield self.tour
            yield Box(self.streams, id="views")
        with Box(id="bottom"):
            yield self.note
            yield Horizontal(Label(":"), self.prompt, id="prompt")
            yield self.key_bar

    async def on_mount(self) -> None:
        self._listening.enter_context(progress.listening(self._note_progress))
        self.settle()
        self._redraw()
        await self._open_where_the_data_is()
        self.set_timer(_TICK_S, partial(self.session.prepare, _commands))
        self.set_interval(_TICK_S, self._tick)
        if not self.app.is_headless:
            self.set_timer(_LOAD_TABS_AFTER_S, self._load_tabs)
        for text in self._first_lines:
            self.action_execute(text)

    def _load_tabs(self) -> None:
        """Import the other tabs while the first is being read, so that they open without that wait."""
        for name in TABS:
            self.session.prepare(partial(_module_of_view, name))

    async def _open_where_the_data_is(self) -> None:
        trace = self.scene.trace
        kinds = set(trace.meta.get("imported", "").split())
        has_tasks = trace.extent[0] > 0
        if (
            trace.is_imported
            and (trace.error_count() or kinds <= {"log", "flight_recorder"})
            and "snapshot" not in kinds
        ):
            await self.action_tab("crashes")
        elif trace.is_folded or kinds & {"cluster_step_trace_time", "cluster_communication"}:
            await self.action_tab("ranks")
        elif "op_blocks" in kinds:
            await self.action_tab("blocks")
        elif not has_tasks and kinds & {"snapshot", "operator_memory", "memory_record", "memscope", "memscope_table"}:
            await self.action_tab("memory")
        elif not has_tasks and kinds & {"op_statistic", "step_trace_time"}:
            await self.action_tab("profile")
        self.tell("\n".join(trace.import_notes()[:_LINES_IN_A_NOTE]))

    def on_unmount(self) -> None:
        self._listening.close()
        self.session.close()

    def _note_progress(self, text: str) -> None:
        self._progress = text

    def _show_progress(self) -> None:
        """Show the progress in the note. At its end, leave a note alone that has taken its place."""
        text = self._progress
        if text != self._shown_progress and (text or str(self.note.content) == self._shown_progress):
            self.tell(text)
        self._shown_progress = text

    def _tick(self) -> None:
        """Redraw a trace that grows by itself, and show that a slow command is running."""
        self._show_progress()
        if {self.scene.state, self.session.state()} & {"recording", "running"}:
            self._redraw()
        elif self.session.queued:
            self._show_title(is_busy=True)

    def _redraw(self) -> None:
        self.scene = self.session.scene()
        if self.session.structure_is_stale:
            self.run_worker(self._load_structure())
        self.view.show(self.scene)
        if self.tour:
            self.tour.follow(self.scene, str(self.view.id))
        self.key_bar.show(self.view.leading_keys, () if self.view.follows_cursor else trace_keys.CURSOR_LABELS)
        self._show_title()

    async def _load_structure(self) -> None:
        with suppress(Cancelled):
            await self.session.load_structure()
            self._redraw()

    def _show_title(self, is_busy: bool = False) -> None:
        self.title_bar.show(self.scene, str(self.view.id), "compare" in self.views, is_busy)

    def tell(self, text: str, is_error: bool = False) -> None:
        if text or self.note.display:
            self.note.update(Content(plain_lines(text)))
            self.note.set_class(is_error, "-error")
            self.note.display = bool(text)

    async def switch(self, name: str) -> None:
        if name == self.view.id:
            return
        self.minimize()
        self.view.last_focus = self.focused if self.focused and self.view in self.focused.ancestors else None
        self.view.display = False
        if name not in self.views:
            self.views[name] = _new_view(name, self.session)
            await self.query_one("#views").mount(self.views[name])
        self.view = self.views[name]
        self.view.display = True
        self.settle()
        self._focus_view()

    def _focus_view(self) -> None:
        self.set_focus(self.view.last_focus or self.view.first_focus())

    def _here(self) -> Visit:
        return Visit(str(self.view.id), Position(self.scene.moment, self.scene.task))

    def _run(self, command: Callable[[Debugger], Reply], title: str = "", jumps: bool = False) -> None:
        """Run a command on the debugger's thread. One that `jumps` leads to the Streams tab, and Escape leads back."""
        tabs_picked = self._tabs_picked

        async def run() -> None:
            before = self._here()
            try:
                reply = await self.session.run(command)
            except NpudbgError as error:
                self.tell(str(error), not isinstance(error, Cancelled))
            else:
                # A slow jump does not take people off a tab that they picked while it ran.
                await self._show_reply(reply, title, before if jumps and tabs_picked == self._tabs_picked else None)
            if self.view.id == "kernel" and not self.session.scene().inside:
                await self.switch("streams")
            self._redraw()

        async def run_before_next_key() -> None:
            # A command that stands in line behind a slow one must not hold up the key that would stop them.
            with self.session.holding_keys(0 if self.session.queued else _KEYS_WAIT_FOR_COMMAND_S):
                await run()

        self.run_worker(run_before_next_key(), group="commands")

    async def _show_reply(self, reply: Reply, title: str, jumped_from: Visit | None) -> None:
        if reply.inspects:
            if self.view.id != "tensor":
                self._visits.append(Visit(str(self.view.id)))
            await self.switch("tensor")
            cast("TensorView", self.view).inspect(reply.tensor)
        elif reply.comparison:
            await self.switch("compare")
            cast("CompareView", self.view).compare(reply.comparison)
        elif reply.value_diff:
            if self.view.id != "values":
                self._visits.append(Visit(str(self.view.id)))
            await self.switch("values")
            cast("ValuesView", self.view).compare(reply.value_diff)
        elif "instruction" in reply.data:
            await self.switch("tensor" if self.view.id == "tensor" else "kernel")
        elif jumped_from:
            if "filter" not in reply.data:  # Escape ends a search where it has led.
                self._visits.append(jumped_from)
            await self.switch("streams")
        lines = reply.text.split("\n")
        if len(lines) > _LINES_IN_A_NOTE:
            self.app.push_screen(Dialog(title, [line(text) for text in lines]))
        self.tell(reply.text if len(lines) <= _LINES_IN_A_NOTE else "")

    def action_execute(self, text: str) -> None:
        word = text.partition(" ")[0]
        if word == "into" and trace_keys.has_blocks(self.scene):
            self._visits.append(Visit(str(self.view.id)))
            self.run_worker(self.action_tab("blocks"))
            return
        shows_time_itself = word == "goto" and self.view.id in ("memory", "topology")
        jumps = word in _COMMANDS_THAT_JUMP and not shows_time_itself
        self._run(lambda debugger: _commands().execute(debugger, text), text, jumps)

    def action_along(self, forward: bool) -> None:
        stream_id = self.streams.stream_id
        self._run(lambda debugger: _commands().moving.step(debugger, forward=forward, stream_id=stream_id))

    def on_timeline_step(self, message: Timeline.Step) -> None:
        self.action_along(message.forward)

    def on_execute(self, message: Execute) -> None:
        self.action_execute(message.line)

    def on_open_trace(self, message: OpenTrace) -> None:
        debugger = Debugger(Trace(message.path), interactive=True)
        self.app.push_screen(TraceScreen(debugger, message.lines, can_leave=True))

    def on_tell(self, message: Tell) -> None:
        self.tell(message.text, message.is_error)

    async def on_light(self, message: Light) -> None:
        self.session.lit = frozenset() if self.session.lit else message.task_ids
        if self.session.lit:
            self._visits.append(Visit(str(self.view.id)))
            await self.action_tab("streams")
        self.tell(message.note if self.session.lit else "The critical path is no longer lit.")

    async def on_go(self, message: Go) -> None:
        if message.memory_ns is not None:
            self._visits.append(self._here())
            await self.switch("memory")
            self.action_execute(f"goto time {message.memory_ns}")
            return

        def go(debugger: Debugger) -> Reply:
            task = debugger.trace.task(message.task_id) if message.task_id else None
            if task:  # A pending task is only looked at: a live run does not run on to it.
                debugger.cursor.go_to(task)
            elif message.task_id is not None:
                _commands().execute(debugger, f"goto {message.task_id or 'start'}")
            elif message.time_ns is not None:
                _commands().execute(debugger, f"goto time {message.time_ns}")
            self.streams.wanted_frame = message.frame
            return Reply({}, message.note)

        self._run(go, jumps=True)

    async def on_title_bar_picked(self, message: TitleBar.Picked) -> None:
        await self.action_tab(message.name)

    async def action_tab(self, name: str) -> None:
        self._tabs_picked += 1
        self.tell("")
        if self.scene.inside and name in TABS:
            self.action_execute("finish")
        await self.switch(name)
        self._redraw()

    async def _return_to(self, visit: Visit) -> None:
        await self.switch(visit.tab)
        position = visit.position

        def restore(debugger: Debugger) -> Reply:
            if position and (position.task is None or debugger.trace.task(position.task.id)):
                debugger.cursor.position = position
            return Reply({}, "")

        self._run(restore)

    async def action_back(self) -> None:
        if self.session.queued:
            self.session.interrupt()
        elif self.tour:
            self.tour.display = False
            self.tour = None
        elif self.view.cancel():
            return
        elif self.maximized:
            self.action_zoom_pane()
        elif self.scene.filter_text and self.view is self.streams:
            self.action_execute("filter")
        elif self._visits:
            await self._return_to(self._visits.pop())
        elif self.note.display or not self._can_leave:
            self.tell("")
        else:
            self.dismiss()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "tab":
            return parameters != ("compare",) or "compare" in self.views
        return trace_keys.can_work(self.scene, action, parameters, is_moving=self.session.queued > 0)

    def action_pause(self) -> None:
        self.session.interrupt()

    def action_restart(self) -> None:
        self._visits.clear()
        self.action_execute("restart")

    def action_find(self) -> None:
        self.on_ask(Ask(self.scene.filter_text, "/", lambda words: self.action_execute(f"find {words}")))

    def action_ask(self, text: str) -> None:
        self.on_ask(Ask(text))

    def _completions(self, text: str) -> list[str]:
        start = {":": "", "/": "find "}.get(self._question.label)
        if start is None:
            return []
        lines = _commands().completions(self.scene.trace, self.scene.task, start + text)
        return [option.removeprefix(start) for option in lines]

    def on_ask(self, message: Ask) -> None:
        self._question = message
        self.view.last_focus = self.focused
        self.tell("")
        self.query_one("#prompt Label", Label).update(Content(message.label))
        self.query_one("#prompt").display = True
        self.prompt.open(message.text, self._completions)
        self.set_focus(self.prompt)

    def on_prompt_closed(self) -> None:
        self.tell("")
        self.query_one("#prompt").display = False
        self._focus_view()

    def on_input_blurred(self) -> None:
        if self.focused is not self.prompt:
            self.query_one("#prompt").display = False

    def on_input_submitted(self, message: Input.Submitted) -> None:
        self.on_prompt_closed()
        text = message.value.strip()
        if self._question.on_answer:
            self._question.on_answer(text)
        elif text in ("q", "quit"):
            self.app.exit()
        elif text:
            if text.count("[") == text.count("]") + 1:
                text += "]"
            self.prompt.history.add(text)
            self.action_execute(text)

    def action_zoom_pane(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused:
            self.maximize(self.focused, container=False)
        self.streams.on_resize()

    def action_copy(self) -> None:
        if copied := self.view.copy_text():
            text, noun = copied
            self.app.copy_to_clipboard(plain_lines(text.replace("\t", "    ")))
            self.tell(f"Copied {noun}, if the terminal allows it (OSC 52).")

    def action_help(self) -> None:
        from npudbg.tui.screens.help import help_lines

        self.app.push_screen(Dialog("Help", help_lines(TraceScreen, str(self.view.id))))
