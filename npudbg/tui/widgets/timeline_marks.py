"""What the timeline draws over its lanes: the cursor, its task, arrows, findings, faults and the selected range."""

from itertools import product

from npudbg.analysis import timeline
from npudbg.trace.rows import Task
from npudbg.tui.session import Scene
from npudbg.tui.widgets.cells import LEVELS, Cells
from npudbg.tui.widgets.lane_painter import LanePainter, paint_task, task_cells

_MOST_ARROWS = 24
_BACKGROUND_GLYPHS = " ·░▏"


class Marks:
    """Draws on the rows in view, of which the first is the ruler. `places` has the rows of each lane among them."""

    def __init__(
        self, scene: Scene, painter: LanePainter, rows: list[Cells], places: dict[tuple[str, int], range]
    ) -> None:
        self.scene = scene
        self.trace = scene.trace
        self.painter = painter
        self.window = painter.window
        self.rows = rows
        self.places = places

    def _stream_rows(self, stream_id: int) -> range | None:
        folded = self.places.get(("device", self.trace.stream(stream_id).device))
        return self.places.get(("stream", stream_id), folded)

    def _host_rows(self, thread_id: int) -> range | None:
        return self.places.get(("host", thread_id), self.places.get(("hosts", 0)))

    def current_task(self, has_colour: bool) -> None:
        """Paint the cursor's task in the accent colour, or without colour in a texture."""
        task = self.scene.task
        if task and task.start_ns is not None and (place := self._stream_rows(task.stream_id)):
            rows = self.rows[place.start : place.stop]
            paint_task(rows, self.trace, self.window, task, "accent strong")
            for row, cell in () if has_colour else product(rows, task_cells(self.trace, self.window, task)):
                if row.glyphs[cell] in " ▏" and "bar" in row.inks[cell]:
                    row.put(cell, "▒", row.inks[cell])

    def _vertical(self, cell: int, first: int, tip: int, ink: str, over_bars: bool) -> None:
        """Draw a line from the row after `first` to an arrowhead in the row `tip`."""
        step = 1 if tip > first else -1
        for index in range(first + step, tip + step, step):
            row = self.rows[index]
            if row.glyphs[cell] in _BACKGROUND_GLYPHS + LEVELS and (over_bars or "bar" not in row.inks[cell]):
                head = "↓" if step > 0 else "↑"
                row.put(cell, head if index == tip else "╎", ink)

    def launch_arrow(self) -> None:
        """Draw an arrow from the host's call along its lane, and up to the start of the task that it launched."""
        task = self.scene.task
        if task is None or task.start_ns is None:
            return
        launcher = self.trace.call(task.call_id) or self.trace.span(task.span_id)
        host = self._host_rows(launcher.thread_id) if launcher else None
        stream = self._stream_rows(task.stream_id)
        covered = task_cells(self.trace, self.window, task)
        if launcher is None or not host or not stream or not covered:
            return
        row = self.rows[host.start]
        start = min(self.window.cell_of(launcher.start_ns), covered[0])
        if stream.stop < host.start:
            self._vertical(covered[0], host.start, stream.stop, "accent strong", over_bars=True)
        row.fill(range(start, covered[0]), "─", "accent strong")
        row.put(covered[0], "╯", "accent strong")
        row.put(max(start, 0), "◉" if start >= 0 else "…", "accent strong")

    def wait_arrows(self) -> None:
        """Draw an arrow from each record to the wait that it released. Those of the cursor's task stand out."""
        task = self.scene.task
        waits = [wait for kind, key in self.places if kind == "stream" for wait in self.painter.waits(key)]
        if task and self.trace.plan_of(task).kind == "wait":
            waits.append(task)
        for wait in waits:
            is_current = task is not None and task.id in (wait.id, wait.cause_id)
            if (is_current or len(waits) <= _MOST_ARROWS) and (record := timeline.releasing_record(self.trace, wait)):
                self._wait_arrow(record, wait, is_current)

    def _wait_arrow(self, record: Task, wait: Task, is_current: bool) -> None:
        source = self._stream_rows(record.stream_id)
        target = self._stream_rows(wait.stream_id)
        cell = self.window.cell_before(record.moment.time_ns)
        had_to_wait = record.moment.time_ns >= (wait.start_ns or 0)
        if source and target and source != target and 0 <= cell < self.window.cells and (is_current or had_to_wait):
            ink = "accent strong" if is_current else "warn"
            is_down = target.start > source.start
            beside = target.start - 1 if is_down else target.stop
            is_free = beside not in source and self.rows[beside].is_blank(range(cell, cell + 1))
            self._vertical(cell, source[-1], beside if is_free else target[-1], ink, over_bars=False)

    def findings(self, numbered: bool) -> None:
        for number, site in enumerate(self.scene.marked, 1):
            place = timeline.place_of(self.trace, site)
            if place is None:
                continue
            rows = self._stream_rows(place.key) if place.kind == "stream" else self._host_rows(place.key)
            covered = self.window.cover(place.start_ns, place.end_ns)
            if rows and covered:
                self.rows[rows.start].write(covered[0], str(number) if numbered else "!", "fail bar strong")

    def faults(self) -> None:
        for task in timeline.failures(self.trace, self.window):
            for index in self._stream_rows(task.stream_id) or ():
                self.rows[index].put(self.window.cell_before(task.moment.time_ns), "✖", "fail bar strong")

    def selection(self, start_ns: int, end_ns: int) -> None:
        covered = self.window.cover(start_ns, end_ns)
        for row in self.rows:
            for cell in covered:
                if "bar" not in row.inks[cell]:
                    row.inks[cell] += " range"
        if covered:
            self.rows[0].put(covered[0], "⟦", "accent strong range")
            self.rows[0].put(covered[-1], "⟧", "accent strong range")

    def cursor(self) -> None:
        cell = self.window.cell_before(self.scene.moment.time_ns)
        if self.scene.moment.time_ns >= 0 and 0 <= cell < self.window.cells:
            self.rows[0].put(cell, "▼", "accent")
            for row in self.rows[1:]:
                if "bar" not in row.inks[cell] and row.glyphs[cell] in _BACKGROUND_GLYPHS:
                    row.put(cell, "│", "accent")
