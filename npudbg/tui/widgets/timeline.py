"""The zoomable timeline of streams, memory and host threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from textual import events
from textual.binding import BindingType
from textual.message import Message

from npudbg.analysis import state, timeline
from npudbg.analysis.timeline import Window
from npudbg.text import counted, duration, plain, size
from npudbg.trace.rows import Site
from npudbg.tui.keys import key
from npudbg.tui.messages import Execute, Go, PickStream
from npudbg.tui.session import Scene
from npudbg.tui.widgets.cells import Cells, time_ruler
from npudbg.tui.widgets.lane_painter import LanePainter
from npudbg.tui.widgets.lanes import Folds, Lane, lanes_of, rows_of, streams_by_work, stretched
from npudbg.tui.widgets.lines import STATE_MARKS, Line, Span, cut, dotted, line
from npudbg.tui.widgets.pane import Picture
from npudbg.tui.widgets.time_view import PAN, ZOOM, TimeView
from npudbg.tui.widgets.timeline_marks import Marks

_NARROWEST_LABEL = 9
_WIDEST_LABEL = 14
_FEWEST_DEVICES_FOLDED = 3


def _why_empty(scene: Scene) -> str:
    if scene.state:
        return "Nothing has run yet. Press n to run one task, or c to continue."
    if scene.trace.is_imported:
        return "These files hold no timeline. Open the whole profile folder, or its trace_view.json."
    return "The program made no runtime call."


class Timeline(Picture):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("j,down", "lane(1)", "Pick the next stream, or scroll down"),
        key("k,up", "lane(-1)", "Pick the previous stream, or scroll up"),
        key("right", "along(True)", "Go to the next task of the picked stream"),
        key("left", "along(False)", "Go to the previous task of the picked stream"),
        key("g,home", "goto('start')", "Go to the start of the run"),
        key("G,end", "goto('end')", "Go to the last task"),
    ]

    @dataclass
    class Step(Message):
        forward: bool

    class Changed(Message):
        """The user has moved the view, changed the selection, or folded lanes."""

    def __init__(self, name: str = "Timeline", is_passive: bool = False) -> None:
        """A passive timeline only illustrates: it takes no focus, and a click on it goes nowhere."""
        super().__init__(name)
        self.can_focus = not is_passive
        self.heading = name
        self.scene: Scene | None = None
        self.view = TimeView()
        self.stream_id: int | None = None
        self.stream_ids: list[int] = []
        """The streams, in the order of their lanes."""
        self.lanes: list[Lane] = []
        self.label_width = _NARROWEST_LABEL + 3
        self.selection: tuple[int, int] | None = None
        """The time at which a selection began, and the one to which it has been drawn."""
        self.hosts_are_open = False
        self._devices_are_folded: bool | None = None
        self._lanes_for: object = None
        self._top = 0
        """The index of the first lane in view."""
        self._painter: LanePainter | None = None
        self._painter_for: object = None
        self._lane_at_row: list[tuple[Lane, Cells] | None] = []
        self._dragged_from: events.MouseEvent | None = None
        self._has_dragged = False
        self._numbers_marks = False

    def show(self, scene: Scene, stream_id: int | None) -> None:
        old = self.scene
        self.scene = scene
        trace = scene.trace
        if old is None or scene.state or old.state or old.trace is not trace:
            self.stream_ids = streams_by_work(trace)
        open_stream = stream_id or next(iter(self.stream_ids), None)
        open_device = trace.stream(open_stream).device if open_stream and self.devices_are_folded else None
        folds = Folds(open_device, self.hosts_are_open)
        facts = trace, trace.extent, scene.structure, folds
        if facts != self._lanes_for:
            self._lanes_for = facts
            self.lanes = lanes_of(trace, scene.structure, self.stream_ids, folds)
            widest = max((cell_len(plain(lane.label)) for lane in self.lanes), default=0)
            self.label_width = min(max(widest, _NARROWEST_LABEL), _WIDEST_LABEL) + 3
        self.view.follow(scene, has_moved=old is None or old.moment != scene.moment)
        if stream_id != self.stream_id:
            self.stream_id = stream_id
            self._reveal([("stream", stream_id or 0)])
        self.repaint()

    @property
    def devices_are_folded(self) -> bool:
        if self._devices_are_folded is None:
            return self.scene is not None and len(self.scene.trace.devices) >= _FEWEST_DEVICES_FOLDED
        return self._devices_are_folded

    def fold_devices(self) -> None:
        self._devices_are_folded = not self.devices_are_folded
        self._refold()

    def fold_hosts(self) -> None:
        self.hosts_are_open = not self.hosts_are_open
        self._refold()
        if self.hosts_are_open:  # The pane grows first, and only then is it known whether the threads fit.
            self.call_after_refresh(self._reveal_hosts)

    def _reveal_hosts(self) -> None:
        self._reveal([(lane.kind, lane.key) for lane in self.lanes if lane.kind == "host"][:2])
        self.repaint()

    def _refold(self) -> None:
        if self.scene:
            self.show(self.scene, self.stream_id)
            self._top = 0
            self._reveal([("stream", self.stream_id or 0)])
            self._changed()

    @property
    def window(self) -> Window:
        return self.view.window(max(self.width - self.label_width, 1))

    @property
    def selected_range(self) -> tuple[int, int] | None:
        return (min(self.selection), max(self.selection)) if self.selection else None

    def rows_wanted(self, most: int) -> int:
        """Return how many rows the ruler and the lanes can put to use, up to a limit."""
        return min(max(rows_of(stretched(self.lanes, most - 1)) + 1, 3), most)

    def _fitted_lanes(self) -> list[Lane]:
        return stretched(self.lanes, self.size.height - 1)

    def _changed(self) -> None:
        self.repaint()
        self.post_message(self.Changed())

    def _reveal(self, wanted: list[tuple[str, int]]) -> None:
        """Scroll so that the first of these lanes shows, and as many of the others as fit."""
        indices = [index for index, lane in enumerate(self._fitted_lanes()) if (lane.kind, lane.key) in wanted]
        if indices and self.size.height:
            self._top = min(max(self._top, indices[-1] - self.size.height + 2), indices[0])

    def move_view(self, start_ns: float, span_ns: float) -> None:
        if self.scene:
            self.view.move_to(self.scene, start_ns, span_ns, self.window.cells)
            self._changed()

    def zoom(self, inwards: bool, cell: int | None = None) -> None:
        """Zoom around that cell, or else around the cursor, or else around the middle."""
        window = self.window
        centre_ns = window.time_of(window.cells // 2 if cell is None else cell)
        if cell is None and self.scene and window.start_ns <= self.scene.moment.time_ns < window.end_ns:
            centre_ns = self.scene.moment.time_ns
        span_ns = max(window.span_ns / ZOOM if inwards else window.span_ns * ZOOM, window.cells)
        self.move_view(centre_ns - (centre_ns - window.start_ns) * span_ns / window.span_ns, span_ns)

    def pan(self, direction: float) -> None:
        self.move_view(self.view.start_ns + direction * PAN * self.view.span_ns, self.view.span_ns)

    def fit(self) -> None:
        """Fit the selection. Without one, fit the step and the whole run in turn."""
        if selected := self.selected_range:
            self.surround(*selected, margin_ns=(selected[1] - selected[0]) // 20)
        elif self.scene:
            self.view.fit(self.scene)
            self._changed()

    def surround(self, start_ns: int, end_ns: int, margin_ns: int) -> None:
        self.move_view(max(start_ns - margin_ns, 0), end_ns - start_ns + 2 * margin_ns)

    def frame(self, sites: Sequence[Site]) -> None:
        """Zoom to the sites of a finding, and number their marks."""
        assert self.scene
        self._numbers_marks = True
        sites = [site for site in sites if site.role != "allocated"]
        places = [place for site in sites if (place := timeline.place_of(self.scene.trace, site))]
        if places:
            start_ns = min(place.start_ns for place in places)
            end_ns = max(place.end_ns for place in places)
            self.surround(start_ns, end_ns, max((end_ns - start_ns) // 2, 10_000))
            self._reveal([(place.kind, place.key) for place in places])

    def select(self, selection: tuple[int, int] | None) -> None:
        self.selection = selection
        self._changed()

    def action_lane(self, change: int) -> None:
        ids = self.stream_ids
        index = ids.index(self.stream_id) + change if self.stream_id in ids else 0
        is_scrolled_past = change < 0 and self._top > 0 and not self._shows_stream(self.stream_id)
        if 0 <= index < len(ids) and not is_scrolled_past:
            self.post_message(PickStream(ids[index]))
        else:
            self._top = max(self._top + change, 0)
            self.repaint()

    def _shows_stream(self, stream_id: int | None) -> bool:
        return any(row and row[0].kind == "stream" and row[0].key == stream_id for row in self._lane_at_row)

    def action_along(self, forward: bool) -> None:
        self.post_message(self.Step(forward))

    def action_goto(self, where: str) -> None:
        self.post_message(Execute(f"goto {where}"))

    def _cell_under(self, event: events.MouseEvent) -> int:
        return event.get_content_offset_capture(self).x - self.label_width

    def on_click(self, event: events.Click) -> None:
        y = event.get_content_offset_capture(self).y
        found = self._lane_at_row[y] if 0 <= y < len(self._lane_at_row) else None
        if found is None or self._has_dragged or self.scene is None or not self.can_focus:
            return
        lane, row = found
        cell = self._cell_under(event)
        near = [row.tasks[at] for at in (cell, cell - 1, cell + 1) if cell >= 0 and 0 <= at < len(row.tasks)]
        if task := next(filter(None, near), None):
            self.post_message(Go(task.id))
        elif lane.kind == "stream":
            self.post_message(PickStream(lane.key))
        elif lane.kind == "device":
            trace = self.scene.trace
            self.post_message(PickStream(next(one for one in self.stream_ids if trace.stream(one).device == lane.key)))
        elif cell < 0 and lane.label.startswith(("▸", "▾")):
            self.fold_hosts()

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._dragged_from = event
        self._has_dragged = False

    def on_mouse_move(self, event: events.MouseMove) -> None:
        origin = self._dragged_from
        if not event.button or origin is None or origin.screen_x == event.screen_x:
            return
        self._has_dragged = True
        window = self.window
        if origin.get_content_offset_capture(self).y == 0 or origin.ctrl:
            first, last = (min(max(self._cell_under(one), 0), window.cells) for one in (origin, event))
            self.select((window.time_of(first), window.time_of(last)))
        else:
            self.pan((origin.screen_x - event.screen_x) / window.cells / PAN)
            self._dragged_from = event

    def _wheel(self, event: events.MouseEvent, is_up: bool) -> None:
        """Zoom, or with Shift pan. Over the labels, scroll the lanes."""
        event.prevent_default().stop()
        cell = self._cell_under(event)
        if cell < 0:
            self._top = max(self._top + (-1 if is_up else 1), 0)
            self.repaint()
        elif event.shift:
            self.pan(-1 if is_up else 1)
        else:
            self.zoom(is_up, cell)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._wheel(event, True)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._wheel(event, False)

    def _painter_of(self, scene: Scene) -> LanePainter:
        trace = scene.trace
        facts = trace, trace.extent, self.window, scene.structure, scene.filter, scene.breakpoints, len(scene.lit)
        if self._painter is None or facts != self._painter_for:
            self._painter = LanePainter(scene, self.window)
            self._painter_for = facts
        return self._painter

    def _label(self, text: str, ink: str = "muted", mark: Span = (" ", "")) -> list[Span]:
        room = self.label_width - 3
        return [(set_cell_size(cut(plain(text), room), room + 1), ink), mark, (" ", "")]

    def _labels(self, scene: Scene, painter: LanePainter, lane: Lane) -> list[list[Span]]:
        """Return what stands to the left of each of a lane's rows."""
        labels = [self._label(lane.label, "" if lane.label.startswith(("▸", "▾")) else "muted")]
        if lane.kind == "stream":
            mark = STATE_MARKS[state.head_state(scene.trace, lane.key, scene.moment)]
            ink = "accent strong" if lane.key == self.stream_id else "strong"
            labels = [self._label(lane.label, ink, ("■", "warn") if scene.is_held(lane.key) else mark)]
        elif lane.kind == "memory":
            peak = size(painter.peak_bytes[lane.key])
            labels = [labels[0], self._label(peak)] if lane.rows > 1 else [self._label(peak)]
        return [self._label("")] * (lane.rows - len(labels)) + labels

    def _set_titles(self, scene: Scene, hidden_lanes: int) -> None:
        step = self.view.step
        steps = f"step {step.number}, one of {len(scene.structure.steps):,}" if step else None
        cursor = "at the start" if scene.moment.time_ns < 0 else f"cursor {duration(scene.moment.time_ns)}"
        more = f"{counted(hidden_lanes, 'more lane')}: j, k" if hidden_lanes else None
        title = dotted(self.heading, steps, "critical path" if scene.lit else None)
        self.set_titles(title, dotted(more, cursor, f"{duration(self.window.span_ns)} in view"))

    def repaint(self) -> None:
        super().repaint()
        if self.scene:
            self._set_titles(self.scene, max(len(self._fitted_lanes()) - self.size.height + 1, 0))

    def paint(self) -> list[Line]:
        scene = self.scene
        if scene is None:
            return []
        if not self.lanes:
            return [Line(), line(_why_empty(scene), "muted")]
        painter = self._painter_of(scene)
        lanes = self._fitted_lanes()
        self._top = max(min(self._top, len(lanes) - self.size.height + 1), 0)
        rows = [time_ruler(painter.window)]
        labels = [self._label("")]
        places: dict[tuple[str, int], range] = {}
        self._lane_at_row = [None]
        for lane in lanes[self._top : self._top + self.size.height - 1]:
            own = [row.copy() for row in painter.rows(lane)]
            places[lane.kind, lane.key] = range(len(rows), len(rows) + len(own))
            rows += own
            labels += self._labels(scene, painter, lane)
            self._lane_at_row += [(lane, row) for row in own]
            if lane.has_gap:
                rows.append(Cells(painter.window.cells))
                labels.append(labels[0])
                self._lane_at_row.append(None)
        marks = Marks(scene, painter, rows, places)
        marks.current_task(has_colour=not self.app.no_color)
        marks.wait_arrows()
        marks.launch_arrow()
        marks.findings(self._numbers_marks)
        marks.faults()
        marks.cursor()
        if selected := self.selected_range:
            marks.selection(*selected)
        return [Line([*label, *row.spans()]) for label, row in zip(labels, rows, strict=True)]
