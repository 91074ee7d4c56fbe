"""The Streams tab."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.widget import Widget

from npudbg.trace.rows import Frame
from npudbg.tui.keys import key
from npudbg.tui.messages import Execute, PickStream, Tell
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.inspector import Inspector
from npudbg.tui.widgets.output import Output
from npudbg.tui.widgets.queues import Queue, StreamList
from npudbg.tui.widgets.source import Source
from npudbg.tui.widgets.timeline import Timeline


class StreamsView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("b", "breakpoint", "Set or remove a breakpoint on the source line", "break"),
        key("w", "zoom(True)", "Zoom the timeline in", "zoom, pan", "wasd"),
        key("s", "zoom(False)", "Zoom the timeline out"),
        key("a", "pan(-1)", "Pan the timeline left"),
        key("d", "pan(1)", "Pan the timeline right"),
        key("f", "fit", "Fit the whole run into the timeline"),
        key("F", "fold", "Fold the other devices into one lane each, or unfold them", "fold"),
        key("h", "hold", "Hold or release the picked stream of a live run", "hold"),
        key("left_square_bracket", "frame(1)", "Show the caller of the source line"),
        key("right_square_bracket", "frame(-1)", "Show the line that it calls"),
        key("e", "edit", "Open the source line in $EDITOR"),
    ]
    leading_keys = ("step", "continue", "pause", "inspect", "origin")

    def __init__(self, session: Session) -> None:
        super().__init__(session, "streams")
        self.stream_id: int | None = None
        self.scene: Scene | None = None
        self.wanted_frame: Frame | None = None
        self.timeline, self.streams, self.queue = Timeline(), StreamList(), Queue()
        self.inspector, self.source = Inspector(), Source()
        self.output = Output(session.live) if session.live else None

    def compose(self) -> ComposeResult:
        yield self.timeline
        with Container(id="panes"):
            with Container(id="queues"):
                yield self.streams
                yield self.queue
            yield self.inspector
            with Container(id="program"):
                yield self.source
                if self.output:
                    yield self.output

    def first_focus(self) -> Widget:
        return self.timeline

    def show(self, scene: Scene) -> None:
        if scene.task and (self.scene is None or self.scene.task != scene.task):
            self.stream_id = scene.task.stream_id
        if self.stream_id not in scene.trace.streams:
            self.stream_id = next(iter(scene.trace.streams), None)
        self.scene = scene
        for pane in (self.timeline, self.streams, self.queue):
            pane.show(scene, self.stream_id)
        self.inspector.show(scene)
        self.source.show(scene, self.wanted_frame)
        self.wanted_frame = None
        if self.output:
            self.output.catch_up()
        self.on_resize()

    def on_resize(self) -> None:
        height = self.size.height
        rows = self.timeline.rows_wanted(max(height * 2 // 5 - 1, 2)) + 2
        for pane, wanted in (
            (self.timeline, rows),
            (self.streams, min(max(self.streams.count, 1), height // 5) + 2),
        ):
            limit = 1000 if pane.is_maximized else wanted
            if pane.styles.max_height is None or pane.styles.max_height.value != limit:
                pane.styles.max_height = limit

    def on_pick_stream(self, message: PickStream) -> None:
        self.stream_id = message.stream_id
        if self.scene:
            self.show(self.scene)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "fold":
            return len(self.session.trace.devices) > 1
        return action != "hold" or self.session.live is not None

    def action_zoom(self, inwards: bool) -> None:
        self.timeline.zoom(inwards)

    def action_pan(self, direction: int) -> None:
        self.timeline.pan(direction)

    def action_fit(self) -> None:
        self.timeline.fit()

    def action_fold(self) -> None:
        self.timeline.fold()
        self.on_resize()

    def action_frame(self, outwards: int) -> None:
        self.source.change_frame(outwards)

    def action_breakpoint(self) -> None:
        self.source.toggle_breakpoint()

    def action_edit(self) -> None:
        self.source.edit()

    def action_hold(self) -> None:
        stream = self.scene.trace.stream(self.stream_id) if self.scene and self.stream_id else None
        if self.scene is None or stream is None or stream.number is None:
            self.post_message(Tell("Pick a numbered stream with j or k first, or type :hold N.", True))
        else:
            verb = "release" if stream[1:3] in self.scene.held else "hold"
            self.post_message(Execute(f"{verb} {stream.device}:{stream.number}"))

    def copy_text(self) -> tuple[str, str] | None:
        if self.source.has_focus and (at := self.source.picked):
            return f"{at.file}:{at.line}", "the source position"
        if self.output and self.output.has_focus:
            return self.output.text, "the output"
        return f"{self.inspector.border_title}\n{self.inspector.text}", "the task's details"
