"""An open trace: the tabs, and the one cursor that they share."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, cast

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container, Horizontal
from textual.content import Content
from textual.widgets import Input, Label, Static

from npudbg.debugger.cursor import Position
from npudbg.debugger.language import Debugger, Reply
from npudbg.errors import Cancelled, NpudbgError
from npudbg.text import plain_lines
from npudbg.tui.keys import key
from npudbg.tui.messages import Ask, Execute, Go, Light, Tell
from npudbg.tui.screens.dialogs import Dialog
from npudbg.tui.screens.settling import SettlingScreen
from npudbg.tui.session import Session
from npudbg.tui.views.base import View
from npudbg.tui.views.streams import StreamsView
from npudbg.tui.widgets.bars import KeyBar, Prompt, TitleBar
from npudbg.tui.widgets.pane import Span, line
from npudbg.tui.widgets.timeline import Timeline

if TYPE_CHECKING:
    from npudbg.tui.views.tensor import TensorView

_TABS = {
    "streams": ("1", "Streams"),
    "memory": ("2", "Memory"),
    "crashes": ("3", "Crashes"),
    "findings": ("4", "Findings"),
    "profile": ("5", "Profile"),
    "sql": ("6", "SQL"),
    "topology": ("7", "Topology"),
}
_TICK_S = 0.25
_LINES_IN_A_NOTE = 3
_JUMPS = ("goto", "origin", "o")


def _commands() -> Any:
    """They need NumPy, so they load after the first frame."""
    return import_module("npudbg.debugger.commands")


def _view_class(name: str) -> Callable[[Session], View]:
    """Views load on first use, so that the first screen comes sooner."""
    found: Callable[[Session], View] = getattr(import_module(f"npudbg.tui.views.{name}"), f"{name.title()}View")
    return found


class TraceScreen(SettlingScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("n", "execute('step')", "Step to the next task, on any stream", "step", "n/N"),
        key("N", "execute('reverse-step')", "Step back, on any stream"),
        key(
            "c",
            "execute('continue')",
            "Continue to a breakpoint, the first fault or the end",
            "continue",
            "c/C",
        ),
        key("C", "execute('reverse-continue')", "Continue backwards"),
        key("x", "execute('print')", "Inspect the task's tensors", "inspect"),
        key(
            "o",
            "execute('origin')",
            "Go to the last writer of the bad value or of in0",
            "origin",
        ),
        key("i", "execute('into')", "Step inside the task's kernel", "into"),
        key("m", "along(True)", "Step to the next task of the picked stream", "in stream", "m/M"),
        key("M", "along(False)", "Step back on the picked stream"),
        key("W", "execute('why')", "Say what this task and its stream wait for"),
        key("p", "pause", "Pause a live run, or stop a long search", "pause"),
        key("R", "restart", "Restart a live run"),
        key("slash", "filter", "Filter the tasks that steps visit", "filter"),
        key("colon", "ask('')", "Type a debugger command", "command"),
        key("1", "tab('streams')", "Show the streams"),
        key("2", "tab('memory')", "Show the memory"),
        key("3", "tab('crashes')", "Show the crash dumps"),
        key("4", "tab('findings')", "Show the findings"),
        key("5", "tab('profile')", "Show the profile"),
        key("6", "tab('sql')", "Run SQL"),
        key("7", "tab('topology')", "Show the devices, their links and the collectives"),
        key("z", "zoom_pane", "Fill the screen with the focused pane, or undo that"),
        key("y", "copy", "Copy what the pane shows"),
        key("escape", "back", "Cancel what is running, or go back"),
        key("question_mark", "help", "Show the keys and commands", "help"),
        key("q", "app.quit", "Quit", "quit"),
    ]
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (140, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]  # noqa: RUF012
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
        self.title_bar, self.key_bar, self.note = TitleBar(), KeyBar(), Static(id="note")
        self.prompt = Prompt(lambda text: _commands().completions(self.scene.trace, self.scene.task, text))
        self._trail: list[tuple[str, Position | None]] = []
        self._filtering = False
        self._tabs_picked = 0
        self._first_lines, self._can_leave = first_lines, can_leave

    def compose(self) -> ComposeResult:
        yield self.title_bar
        yield Container(self.streams, id="views")
        with Container(id="bottom"):
            yield self.note
            yield Horizontal(Label(":"), self.prompt, id="prompt")
            yield self.key_bar

    async def on_mount(self) -> None:
        self.settle()
        self._redraw()
        await self._open_where_the_data_is()
        self.set_timer(_TICK_S, partial(self.session.prepare, _commands))
        self.set_interval(_TICK_S, self._tick)
        for text in self._first_lines:
            self.action_execute(text)

    async def _open_where_the_data_is(self) -> None:
        trace, kinds = self.scene.trace, set(self.scene.trace.meta.get("imported", "").split())
        if trace.is_imported and (trace.error_count() or kinds == {"log"}) and "snapshot" not in kinds:
            await self.action_tab("crashes")
        elif not trace.extent[0] and kinds & {"snapshot", "operator_memory", "memory_record"}:
            await self.action_tab("memory")
            self.action_execute(f"goto time {trace.extent[1]}")
        elif not trace.extent[0] and kinds & {"op_statistic", "step_trace_time"}:
            await self.action_tab("profile")
        self.tell("\n".join(trace.import_notes()[:_LINES_IN_A_NOTE]))

    def on_unmount(self) -> None:
        self.session.close()

    def _tick(self) -> None:
        """A growing trace changes without a key, and a slow command should show that it runs."""
        if self.scene.state in ("recording", "running") or self.session.state() in ("recording", "running"):
            self._redraw()
        elif self.session.queued:
            self._show_title(busy=True)

    def _redraw(self) -> None:
        self.scene = self.session.scene()
        self.view.show(self.scene)
        self.key_bar.leading = self.view.leading_keys
        self._show_title()

    def _show_title(self, busy: bool = False) -> None:
        scene, meta = self.scene, self.scene.trace.meta
        state = scene.state or ("interrupted" if meta.get("status") != "complete" else "")
        notes: list[Span] = [(f" · {meta.get('source')}", "muted")]
        notes += [(f" · {state}", "ok strong" if state == "running" else "warn")] * bool(state)
        notes += [(" · working, esc stops", "warn")] * busy + [(f" · /{scene.filter_text}", "accent")] * bool(
            scene.filter_text
        )
        counts = {"crashes": scene.trace.error_count(), "findings": len(scene.findings)}
        tabs = [
            (number, title, f"•{counts[name]}" if counts.get(name) else "", name == self.view.id)
            for name, (number, title) in _TABS.items()
            if name != "topology" or name == self.view.id or len(scene.trace.devices) > 1
        ]
        tabs += [("", str(self.view.id).title(), "", True)] * (self.view.id not in _TABS)
        self.title_bar.show(scene.trace.name_shown, meta.get("chip", "").replace("unknown", ""), notes, tabs)

    def tell(self, text: str, is_error: bool = False) -> None:
        if text or self.note.display:
            self.note.update(Content(plain_lines(text)))
            self.note.set_class(is_error, "-error")
            self.note.display = bool(text)

    async def switch(self, name: str) -> None:
        if name != self.view.id:
            self.minimize()
            self.view.last_focus = self.focused if self.focused and self.view in self.focused.ancestors else None
            self.view.display = False
            if name not in self.views:
                self.views[name] = _view_class(name)(self.session)
                await self.query_one("#views").mount(self.views[name])
            self.view = self.views[name]
            self.view.display = True
            self.settle()
            self._focus_view()

    def _focus_view(self) -> None:
        self.set_focus(self.view.last_focus or self.view.first_focus())

    def _run(self, command: Callable[[Debugger], Reply], title: str = "", jump: bool = False) -> None:
        tabs_picked = self._tabs_picked

        async def run() -> None:
            before = str(self.view.id), Position(self.scene.moment, self.scene.task)
            try:
                reply = await self.session.run(command)
            except NpudbgError as error:
                self.tell(str(error), not isinstance(error, Cancelled))
            else:
                # A slow jump does not take people off a tab that they picked while it ran.
                await self._show_reply(reply, title, before if jump and tabs_picked == self._tabs_picked else None)
            if self.view.id == "kernel" and not self.session.scene().inside:
                await self.switch("streams")
            self._redraw()

        self.run_worker(run(), group="commands")

    async def _show_reply(self, reply: Reply, title: str, jumped_from: tuple[str, Position] | None) -> None:
        if reply.inspects:
            if self.view.id != "tensor":
                self._trail.append((str(self.view.id), None))
            await self.switch("tensor")
            view = cast("TensorView", self.view)
            view.tensor, view.pane.element = reply.tensor, 0
        elif "instruction" in reply.data:
            await self.switch("tensor" if self.view.id == "tensor" else "kernel")
        elif jumped_from:
            self._trail.append(jumped_from)
            await self.switch("streams")
        if reply.text.count("\n") >= _LINES_IN_A_NOTE:
            self.app.push_screen(Dialog(title, [line(text) for text in reply.text.split("\n")]))
        self.tell(reply.text if reply.text.count("\n") < _LINES_IN_A_NOTE else "")

    def action_execute(self, text: str) -> None:
        self._run(
            lambda debugger: _commands().execute(debugger, text),
            text,
            text.partition(" ")[0] in _JUMPS and self.view.id not in ("memory", "topology"),
        )

    def action_along(self, forward: bool) -> None:
        stream_id = self.streams.stream_id
        self._run(lambda debugger: _commands().moving.step(debugger, forward=forward, stream_id=stream_id))

    def on_timeline_step(self, message: Timeline.Step) -> None:
        self.action_along(message.forward)

    def on_execute(self, message: Execute) -> None:
        self.action_execute(message.line)

    def on_tell(self, message: Tell) -> None:
        self.tell(message.text, message.is_error)

    async def on_light(self, message: Light) -> None:
        self.session.lit = frozenset() if self.session.lit else message.task_ids
        if self.session.lit:
            self._trail.append((str(self.view.id), None))
            await self.action_tab("streams")
        self.tell(message.note if self.session.lit else "The critical path is no longer lit.")

    async def on_go(self, message: Go) -> None:
        if message.memory_ns is not None:
            self._trail.append((str(self.view.id), Position(self.scene.moment, self.scene.task)))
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

        self._run(go, jump=True)

    async def on_title_bar_picked(self, message: TitleBar.Picked) -> None:
        await self.action_tab(message.name)

    async def action_tab(self, name: str) -> None:
        self._tabs_picked += 1
        self.tell("")
        if self.scene.inside and name in _TABS:
            self.action_execute("finish")
        await self.switch(name)
        self._redraw()

    async def action_back(self) -> None:
        if self.session.queued:
            self.session.interrupt()
        elif self.view.cancel():
            return
        elif self.maximized:
            self.action_zoom_pane()
        elif self._trail:
            name, position = self._trail.pop()
            await self.switch(name)

            def restore(debugger: Debugger) -> Reply:
                if position and (position.task is None or debugger.trace.task(position.task.id)):
                    debugger.cursor.position = position
                return Reply({}, "")

            self._run(restore)
        elif self.scene.filter_text:
            self.action_execute("filter")
        elif self.note.display or not self._can_leave:
            self.tell("")
        else:
            self.dismiss()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self.session.live is not None or action not in ("restart", "pause")

    def action_pause(self) -> None:
        self.session.interrupt()

    def action_restart(self) -> None:
        self._trail.clear()
        self.action_execute("restart")

    def action_filter(self) -> None:
        self.action_ask(f"filter {self.scene.filter_text}")

    def on_ask(self, message: Ask) -> None:
        self.action_ask(message.line)

    def action_ask(self, text: str) -> None:
        self.view.last_focus, self._filtering = self.focused, text.startswith("filter")
        self.tell("")
        self.query_one("#prompt").display = True
        self.prompt.open(text)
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
        if text := message.value.strip() or "filter" * self._filtering:
            text += "]" * (text.count("[") - text.count("]") == 1)
            self.prompt.history.add(text)
            if text in ("q", "quit"):
                self.app.exit()
            else:
                self.action_execute(text)

    def action_zoom_pane(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused:
            self.maximize(self.focused, container=False)
        self.streams.on_resize()

    def action_copy(self) -> None:
        if copied := self.view.copy_text():
            self.app.copy_to_clipboard(plain_lines(copied[0].replace("\t", "    ")))
            self.tell(f"Copied {copied[1]}, if the terminal allows it (OSC 52).")

    def action_help(self) -> None:
        from npudbg.tui.screens.help import help_lines

        self.app.push_screen(Dialog("Help", help_lines(TraceScreen, str(self.view.id))))
