"""The zoomable timeline of host threads, streams and memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from textual import events
from textual.binding import BindingType
from textual.geometry import Size
from textual.message import Message
from textual.strip import Strip

from npudbg.analysis import state, summary, timeline
from npudbg.analysis.timeline import Window
from npudbg.text import duration, plain
from npudbg.trace.rows import Site, Task
from npudbg.tui.keys import key
from npudbg.tui.messages import Execute, Go, PickStream
from npudbg.tui.session import Scene
from npudbg.tui.widgets import lanes as painting
from npudbg.tui.widgets.lanes import Cells, Lane
from npudbg.tui.widgets.pane import STATE_MARKS, Line, Pane, Span, cut, line

_ZOOM, _PAN = 1.6, 0.2
_MOST_ARROWS = 24
_NO_TIMELINE = "These files hold no timeline. Open the whole profile folder, or its trace_view.json."


class Timeline(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("j,down", "lane(1)", "Pick the next stream"),
        key("k,up", "lane(-1)", "Pick the previous stream"),
        key("right", "along(True)", "Go to the next task of the picked stream"),
        key("left", "along(False)", "Go to the previous task of the picked stream"),
        key("g,home", "goto('start')", "Go to the start of the run"),
        key("G,end", "goto('end')", "Go to the last task"),
    ]

    @dataclass
    class Step(Message):
        forward: bool

    def __init__(self) -> None:
        super().__init__("Timeline")
        self.scene: Scene | None = None
        self.stream_id: int | None = None
        self.lanes: list[Lane] = []
        self._all_lanes: list[Lane] = []
        self._folds: bool | None = None
        self.fitted = True
        self._view = 0, 1000
        self._painted: dict[Lane, tuple[Cells, list[Task]]] = {}
        self._painted_for: object = None
        self._frame: list[Line] | None = None
        self._dragged_from: int | None = None
        self._dragged = False
        self._numbers_marks = False

    def show(self, scene: Scene, stream_id: int | None) -> None:
        old, self.scene = self.scene, scene
        if old is None or scene.state or old.state or old.trace is not scene.trace:
            self._all_lanes = painting.lanes_of(scene.trace)
        self.lanes = self._all_lanes
        if self.is_folded:
            call = scene.trace.call(scene.task.call_id) if scene.task else None
            device = scene.trace.stream(stream_id).device if stream_id else None
            self.lanes = painting.folded(scene.trace, self._all_lanes, device, call and call.thread_id)
        start, span = self._view
        now = scene.moment.time_ns
        if self.fitted:
            self._view = self._fit()
        elif (old is None or old.moment != scene.moment) and not start <= now < start + span:
            self._view = max(now, self._fit()[0]) - span // 2, span
        if stream_id != self.stream_id:
            self.stream_id = stream_id
            self._reveal()
        self._changed()

    @property
    def is_folded(self) -> bool:
        """Unless the user has chosen, it is from three devices on."""
        return bool(self.scene and len(self.scene.trace.devices) > 2) if self._folds is None else self._folds

    def fold(self) -> None:
        self._folds = not self.is_folded
        if self.scene:
            self.show(self.scene, self.stream_id)
            self._reveal()

    def _fit(self) -> tuple[int, int]:
        assert self.scene
        start, end = summary.device_span(self.scene.trace)
        end = max(end, self.scene.trace.extent[1], self.scene.moment.time_ns) if self.scene.trace.has_pending() else end
        margin = max((end - start) // 50, 500)
        return max(start - margin, 0), end - start + 3 * margin

    @property
    def label_width(self) -> int:
        return min(max((cell_len(plain(lane.label)) for lane in self.lanes), default=4), 13) + 3

    @property
    def window(self) -> Window:
        cells = max(self.width - self.label_width, 1)
        return Window(self._view[0], max(self._view[1], cells), cells)

    @property
    def pitch(self) -> int:
        """Rows per lane. With room to spare, arrows run between the lanes."""
        return 2 if self.size.height >= 2 * len(self.lanes) else 1

    def rows_wanted(self, most: int) -> int:
        return 2 * len(self.lanes) if 3 <= 2 * len(self.lanes) <= most else min(max(len(self.lanes) + 1, 3), most)

    def _changed(self) -> None:
        self._frame = None
        rows = Size(0, len(self.lanes) + 1)
        if rows != self.virtual_size:
            self.virtual_size = rows
        now = "at the start" if not self.scene or self.scene.moment.time_ns < 0 else ""
        if self.scene and not now:
            now = f"cursor {duration(self.scene.moment.time_ns)}"
        self.set_titles(
            "Timeline" + " · critical path" * bool(self.scene and self.scene.lit),
            f"{now} · {duration(self.window.span_ns)} in view",
        )
        self.refresh()

    def on_resize(self) -> None:
        self._changed()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        self._frame = None
        super().watch_scroll_y(old_value, new_value)

    def _reveal(self) -> None:
        at = next((i for i, lane in enumerate(self.lanes) if lane[:2] == ("stream", self.stream_id)), 0)
        top = min(max(round(self.scroll_y), at - self.size.height + 2), at)
        self.scroll_to(y=top, animate=False, immediate=True, force=True)

    def _set_view(self, start: float, span: float) -> None:
        assert self.scene
        whole = self.scene.trace.extent[1] + 1000
        span = int(min(max(span, self.window.cells), 1.5 * whole))
        self._view, self.fitted = (int(min(max(start, -span // 4), whole - span // 2)), span), False
        self._changed()

    def zoom(self, inwards: bool, cell: int | None = None) -> None:
        """Around that cell, or else the cursor, or else the middle."""
        if self.scene:
            window, now = self.window, self.scene.moment.time_ns
            centre = now if window.start_ns <= now < window.end_ns else window.time_of(window.cells // 2)
            centre = centre if cell is None else window.time_of(cell)
            span = max(window.span_ns / _ZOOM if inwards else window.span_ns * _ZOOM, window.cells)
            self._set_view(centre - (centre - window.start_ns) * span / window.span_ns, span)

    def pan(self, direction: float) -> None:
        if self.scene:
            self._set_view(self._view[0] + direction * _PAN * self._view[1], self._view[1])

    def fit(self) -> None:
        if self.scene:
            self._view, self.fitted = self._fit(), True
            self._changed()

    def frame(self, sites: Sequence[Site]) -> None:
        """Zoom to these sites, and number their marks."""
        assert self.scene
        self._numbers_marks, trace = True, self.scene.trace
        places = [place for site in sites if site.role != "allocated" and (place := timeline.place_of(trace, site))]
        if places:
            start, end = min(place.start_ns for place in places), max(place.end_ns for place in places)
            margin = max((end - start) // 2, 10_000)
            self._set_view(max(start - margin, 0), end - start + 2 * margin)
            rows = [index for index, lane in enumerate(self.lanes) if lane[:2] in [place[:2] for place in places]]
            top = min(rows, default=0) if max(rows, default=0) >= self.size.height - 1 else 0
            self.scroll_to(y=top, animate=False, immediate=True, force=True)

    def action_lane(self, change: int) -> None:
        ids = [lane.key for lane in self._all_lanes if lane.kind == "stream"]
        if ids:
            at = ids.index(self.stream_id) + change if self.stream_id in ids else 0
            self.post_message(PickStream(ids[min(max(at, 0), len(ids) - 1)]))
            if not 0 <= at < len(ids):
                self.scroll_relative(y=change, animate=False)

    def action_along(self, forward: bool) -> None:
        self.post_message(self.Step(forward))

    def action_goto(self, where: str) -> None:
        self.post_message(Execute(f"goto {where}"))

    def _under(self, event: events.MouseEvent) -> tuple[Lane | None, int]:
        offset = event.get_content_offset_capture(self)
        at = (offset.y - 1) // self.pitch + round(self.scroll_y)
        return self.lanes[at] if offset.y > 0 and at < len(self.lanes) else None, offset.x - self.label_width

    def on_click(self, event: events.Click) -> None:
        lane, cell = self._under(event)
        if lane is None or lane.kind not in ("stream", "device") or self._dragged:
            return
        tasks = self._paint(lane)[0].tasks
        near = [tasks[at] for at in (cell, cell - 1, cell + 1) if cell >= 0 and 0 <= at < len(tasks)]
        task = next(filter(None, near), None)
        if task or lane.kind == "stream":
            self.post_message(Go(task.id) if task else PickStream(lane.key))

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._dragged_from, self._dragged = event.screen_x, False

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if event.button and self._dragged_from not in (None, event.screen_x):
            self.pan((self._dragged_from - event.screen_x) / self.window.cells / _PAN)
            self._dragged_from, self._dragged = event.screen_x, True

    def _wheel(self, event: events.MouseEvent, up: bool) -> None:
        """Over the labels it scrolls the lanes."""
        cell = self._under(event)[1]
        if cell >= 0:
            event.prevent_default().stop()
            if event.shift:
                self.pan(-1 if up else 1)
            else:
                self.zoom(up, cell)

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._wheel(event, True)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._wheel(event, False)

    def _paint(self, lane: Lane) -> tuple[Cells, list[Task]]:
        assert self.scene
        scene, trace, window = self.scene, self.scene.trace, self.window
        depends_on = trace, trace.extent, window, scene.filter, scene.breakpoints, len(scene.lit)
        if depends_on != self._painted_for:
            self._painted, self._painted_for = {}, depends_on
        if lane not in self._painted:
            if lane.kind == "stream":
                self._painted[lane] = painting.paint_stream(scene, lane.key, window)
            elif lane.kind == "device":
                self._painted[lane] = painting.paint_device(scene, lane.key, window), []
            elif lane.kind == "spans":
                self._painted[lane] = painting.paint_spans(trace, lane, window), []
            else:
                self._painted[lane] = painting.PAINTERS[lane.kind](trace, lane.key, window), []
        return self._painted[lane]

    def _label(self, scene: Scene, lane: Lane) -> list[Span]:
        mark, ink = (" ", ""), "muted"
        if lane.kind == "stream":
            mark = STATE_MARKS[state.head_state(scene.trace, lane.key, scene.moment)]
            mark = ("■", "warn") if scene.trace.stream(lane.key)[1:3] in scene.held else mark
            ink = "accent strong" if lane.key == self.stream_id else ""
        room = self.label_width - 3
        return [(set_cell_size(cut(plain(lane.label), room), room + 1), ink), mark, (" ", "")]

    def _arrows(self, scene: Scene, rows: list[Cells], row_of: dict[int, int], waits: list[Task]) -> None:
        """From each record down or up to the wait that it released. Those of the cursor's task stand out."""
        here = scene.task.id if scene.task else None
        for wait in waits:
            mine = here in (wait.id, wait.cause_id)
            record = scene.trace.task(wait.cause_id or 0) if mine or len(waits) <= _MOST_ARROWS else None
            if record is None or record.stream_id == wait.stream_id or record.stream_id not in row_of:
                continue
            cell, ink = self.window.cell_before(record.moment.time_ns), "accent strong" if mine else "muted"
            first, last = row_of[record.stream_id], row_of[wait.stream_id]
            step = 1 if last > first else -1
            if 0 <= cell < self.window.cells and (mine or record.moment.time_ns >= (wait.start_ns or 0)):
                for row in range(first + step, last + step, step):
                    tip = row == last - step * (self.pitch - 1)
                    if rows[row].is_blank(range(cell, cell + 1)) or (tip and rows[row].glyphs[cell] == "·"):
                        rows[row].put(cell, "↓↑"[step < 0] if tip else "╎", ink)
                    if tip:
                        break

    def _picture(self, scene: Scene) -> list[Line]:
        window, pitch, top = self.window, self.pitch, round(self.scroll_y)
        rows, labels = [painting.axis(window)], [[(" " * self.label_width, "")]]
        row_of, waits, lane_rows = {}, [], {}
        for lane in self.lanes[top : top + self.size.height - 1]:
            cells, lane_waits = self._paint(lane)
            lane_rows[lane.kind, lane.key] = len(rows)
            if lane.kind == "stream":
                row_of[lane.key] = len(rows)
                waits += lane_waits
            rows += [cells.copy(), Cells(window.cells)][:pitch]
            labels += [self._label(scene, lane), labels[0]][:pitch]
        if scene.task and scene.task.stream_id in row_of and scene.task.start_ns is not None:
            row = rows[row_of[scene.task.stream_id]]
            row.tasks = row.tasks[:]
            painting.paint_task(row, scene.trace, window, scene.task, "accent strong")
        self._arrows(scene, rows, row_of, waits)
        for number, site in enumerate(scene.marked, 1):
            place = timeline.place_of(scene.trace, site)
            if place and place[:2] in lane_rows:
                row, covered = rows[lane_rows[place[:2]]], window.cover(place.start_ns, place.end_ns)
                for cell in covered[:1]:
                    row.write(cell, str(number) if self._numbers_marks else "!", "fail bar strong")
        for task in timeline.failures(scene.trace, window):
            if at := row_of.get(task.stream_id) or lane_rows.get(("device", scene.trace.stream(task.stream_id).device)):
                rows[at].put(window.cell_before(task.moment.time_ns), "✖", "fail bar strong")
        cursor = window.cell_before(scene.moment.time_ns)
        if scene.moment.time_ns >= 0 and 0 <= cursor < window.cells:
            rows[0].put(cursor, "▼", "accent")
            for row in rows[1:]:
                if "bar" not in row.inks[cursor] and row.glyphs[cursor] in " ·░▏▁▂▃▄▅▆":
                    row.put(cursor, "│", "accent")
        return [Line([*label, *row.spans()]) for label, row in zip(labels, rows, strict=True)]

    def render_line(self, y: int) -> Strip:
        if self._frame is None and self.scene:
            waiting = "Nothing has run yet. Press n to run one task, or c to continue."
            empty = [
                Line(),
                line(
                    waiting
                    if self.scene.state
                    else _NO_TIMELINE
                    if self.scene.trace.is_imported
                    else "The program made no runtime call.",
                    "muted",
                ),
            ]
            self._frame = self._picture(self.scene) if self.lanes else empty
        return self.draw(self._frame[y] if self._frame and y < len(self._frame) else Line())
