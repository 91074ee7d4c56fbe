"""The Streams tab."""

from contextlib import suppress
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis.range_totals import range_totals
from npudbg.errors import Cancelled
from npudbg.trace.queries.names import has_stacks
from npudbg.trace.rows import Frame
from npudbg.tui.keys import key
from npudbg.tui.messages import Execute, PickStream, Tell
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.inspector import Inspector
from npudbg.tui.widgets.lanes import streams_by_work
from npudbg.tui.widgets.lines import line
from npudbg.tui.widgets.output import Output, ProcessOutput
from npudbg.tui.widgets.queues import Queue, StreamList
from npudbg.tui.widgets.source import Source
from npudbg.tui.widgets.timeline import Timeline
from npudbg.tui.widgets.totals import Totals

_MOST_TASKS_SUMMED_UNASKED = 200_000
_CELLS_PER_PRESS = 4
_FEWEST_ROWS_BELOW = 11


class StreamsView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("b", "breakpoint", "Set or remove a breakpoint on the source line", "break"),
        key("w", "zoom(True)", "Zoom the timeline in", "zoom, pan", "wasd"),
        key("s", "zoom(False)", "Zoom the timeline out"),
        key("a", "pan(-1)", "Pan the timeline left"),
        key("d", "pan(1)", "Pan the timeline right"),
        key("f", "fit", "Fit the selection, or in turn the cursor's step and the whole run", "fit"),
        key("t", "stride('step iteration')", "Go to the next training step or inference", "next step", "t/T"),
        key("T", "stride('reverse-step iteration')", "Go to the previous training step or inference"),
        key("u", "stride('step module')", "Go to the next module or node", "module", "u/U"),
        key("U", "stride('reverse-step module')", "Go back to the previous module or node"),
        key("v", "select", "Select from the cursor to wherever it moves next, and show the totals; or stop", "select"),
        key("shift+right", "extend(1)", "Move the end of the selection right"),
        key("shift+left", "extend(-1)", "Move the end of the selection left"),
        key("F", "fold_devices", "Fold the other devices into one lane each, or unfold them", "devices"),
        key("H", "fold_hosts", "Unfold the host's threads and their spans, or fold them", "threads"),
        key("O", "swap_output", "Show or hide the output of the picked stream's rank alone", "rank's output"),
        key("h", "hold", "Hold or release the picked stream of a live run", "hold"),
        key("left_square_bracket", "frame(1)", "Show the caller of the source line"),
        key("right_square_bracket", "frame(-1)", "Show the line that it calls"),
        key("e", "edit", "Open the source line in $EDITOR"),
    ]
    leading_keys = ("step", "continue", "pause", "inspect", "origin", "zoom, pan", "find", "next step", "select")

    def __init__(self, session: Session) -> None:
        super().__init__(session, "streams")
        self.stream_id: int | None = None
        self.scene: Scene | None = None
        self.wanted_frame: Frame | None = None
        """The line that the source pane shows next, in place of the task's own."""
        self.timeline = Timeline()
        self.streams = StreamList()
        self.queue = Queue()
        self.inspector = Inspector()
        self.source = Source()
        self.totals = Totals()
        self.output = Output(session.live) if session.live else None
        self.process_output = ProcessOutput()
        self._swaps_output = False
        self._selection_follows_cursor = False
        self._summed_for: object = None
        self._background = session.background()

    def compose(self) -> ComposeResult:
        yield self.timeline
        with Box(id="panes"):
            with Box(id="queues"):
                yield self.streams
                yield self.queue
            yield self.inspector
            with Box(id="program"):
                yield self.source
                yield self.totals
                if self.output:
                    yield self.output
                yield self.process_output

    def first_focus(self) -> Widget:
        return self.timeline

    def show(self, scene: Scene) -> None:
        old = self.scene
        self.scene = scene
        if scene.task and (old is None or old.task != scene.task):
            self.stream_id = scene.task.stream_id
        if self.stream_id not in scene.trace.streams:
            self.stream_id = next(iter(streams_by_work(scene.trace)), None)
        if self._selection_follows_cursor and self.timeline.selection and old and old.moment != scene.moment:
            self.timeline.selection = self.timeline.selection[0], max(scene.moment.time_ns, 0)
        self.timeline.show(scene, self.stream_id)
        self.streams.show(scene, self.timeline.stream_ids, self.stream_id)
        self.queue.show(scene, self.stream_id)
        self.inspector.show(scene)
        self.source.show(scene, self.wanted_frame)
        self.wanted_frame = None
        self._show_output(scene)
        self.on_timeline_changed()

    def _show_output(self, scene: Scene) -> None:
        """Show a live run's whole output, or a recorded job's process by process. The other is one key away."""
        is_apart = scene.trace.is_a_job and self._swaps_output == (self.output is not None)
        self.process_output.display = is_apart
        if is_apart:
            self.process_output.show(scene, self.stream_id)
        if self.output:
            self.output.set_class(is_apart, "-swapped")
            self.output.catch_up()

    def action_swap_output(self) -> None:
        self._swaps_output = not self._swaps_output
        if self.scene:
            self._show_output(self.scene)

    def on_timeline_changed(self) -> None:
        self.on_resize()
        if self.scene:
            self._show_totals(self.scene)

    def _show_totals(self, scene: Scene) -> None:
        """Sum up the selection. Where there is no source to show, the totals of the view take its place."""
        selected = self.timeline.selected_range
        is_small = 0 < scene.trace.extent[0] <= _MOST_TASKS_SUMMED_UNASKED
        has_source = self.source.has_stack and (scene.task is not None or not scene.trace.is_imported)
        wanted = selected is not None or (is_small and not has_source)
        if wanted != self.has_class("-totals"):
            if self.screen.focused in (self.source, self.totals):
                self.screen.set_focus(self.timeline)
            self.set_class(wanted, "-totals")
        view = self.timeline.view
        start_ns, end_ns = selected or (view.start_ns, view.start_ns + view.span_ns)
        facts = start_ns, end_ns, scene.filter, scene.trace.extent
        if wanted and facts != self._summed_for:
            self._summed_for = facts
            self.run_worker(self._sum_up(scene, "Selection" if selected else "In view", start_ns, end_ns))

    async def _sum_up(self, scene: Scene, title: str, start_ns: int, end_ns: int) -> None:
        if scene.trace.extent[0] > _MOST_TASKS_SUMMED_UNASKED:
            self.totals.set_titles(title)
            self.totals.set_lines([line("Summing up… esc stops.", "muted")])
        with suppress(Cancelled):
            totals = await self._background.run(lambda trace: range_totals(trace, start_ns, end_ns, scene.filter))
            self.totals.show(scene.trace, totals, title, end_ns - start_ns, scene.filter_text)

    def on_resize(self) -> None:
        height = self.size.height
        timeline_rows = self.timeline.rows_wanted(max(min(height * 3 // 5, height - _FEWEST_ROWS_BELOW - 2), 5))
        list_rows = min(max(self.streams.count, 1), (height - timeline_rows) // 4)
        for pane, rows in ((self.timeline, timeline_rows), (self.streams, list_rows)):
            limit = 1000 if pane.is_maximized else rows + 2
            if pane.styles.max_height is None or pane.styles.max_height.value != limit:
                pane.styles.max_height = limit

    def on_pick_stream(self, message: PickStream) -> None:
        self.stream_id = message.stream_id
        if self.scene:
            self.show(self.scene)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        trace = self.session.trace
        structure = self.session.structure
        is_live = self.scene is not None and self.scene.state in ("paused", "running")
        if action == "fold_devices":
            return len(trace.devices) > 1
        if action == "fold_hosts":
            return self.timeline.hosts_are_open or any(lane.kind == "hosts" for lane in self.timeline.lanes)
        if action == "swap_output":
            return trace.is_a_job
        if action == "hold":
            return is_live
        if action == "stride" and "module" in str(parameters[0]):
            return bool(structure.module_paths)
        if action == "stride":
            return len(structure.steps) > 1 or (is_live and bool(structure.module_paths))
        if action == "breakpoint":
            return self.source.has_stack and not self.has_class("-totals") and (is_live or has_stacks(trace))
        if action in ("zoom", "pan", "fit", "select", "extend"):
            return bool(self.timeline.lanes)
        return True

    def action_zoom(self, inwards: bool) -> None:
        self.timeline.zoom(inwards)

    def action_pan(self, direction: int) -> None:
        self.timeline.pan(direction)

    def action_fit(self) -> None:
        self.timeline.fit()

    def action_stride(self, command: str) -> None:
        self.post_message(Execute(command))

    def _selection_at_cursor(self) -> tuple[int, int]:
        """Return the time of the cursor's task. If the cursor is out of view, return all that is in view."""
        window = self.timeline.window
        task = self.scene.task if self.scene else None
        if task and task.start_ns is not None and task.end_ns and window.start_ns <= task.end_ns <= window.end_ns:
            return task.start_ns, task.end_ns
        return max(window.start_ns, 0), window.end_ns

    def action_select(self) -> None:
        if not self.cancel():
            self._selection_follows_cursor = True
            self.timeline.select(self._selection_at_cursor())

    def action_extend(self, direction: int) -> None:
        window = self.timeline.window
        anchor_ns, end_ns = self.timeline.selection or self._selection_at_cursor()
        self._selection_follows_cursor = False
        self.timeline.select(
            (anchor_ns, max(end_ns + direction * _CELLS_PER_PRESS * window.span_ns // window.cells, 0))
        )

    def cancel(self) -> bool:
        if self.timeline.selection is None:
            return False
        self._selection_follows_cursor = False
        self._summed_for = None
        self._background.cancel()
        self.timeline.select(None)
        return True

    def action_fold_devices(self) -> None:
        self.timeline.fold_devices()

    def action_fold_hosts(self) -> None:
        self.timeline.fold_hosts()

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
            verb = "release" if self.scene.is_held(stream.id) else "hold"
            self.post_message(Execute(f"{verb} {stream.device}:{stream.number}"))

    def copy_text(self) -> tuple[str, str] | None:
        if self.source.has_focus and (frame := self.source.picked):
            return f"{frame.file}:{frame.line}", "the source position"
        if self.output and self.output.has_focus:
            return self.output.text, "the output"
        if self.process_output.has_focus:
            return self.process_output.text, "the output"
        if self.totals.has_focus or self.timeline.selection:
            return self.totals.text, "the totals"
        return f"{self.inspector.border_title}\n{self.inspector.text}", "the task's details"
