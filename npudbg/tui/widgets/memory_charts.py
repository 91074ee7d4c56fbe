"""Memory over the whole run: its use by source line, and its addresses against time."""

import numpy as np
from textual import events

from npudbg.analysis.memory.picture import BANDS, SAMPLES, Overview
from npudbg.analysis.memory.usage import Usage
from npudbg.analysis.timeline import Window
from npudbg.text import size
from npudbg.tui.messages import Execute
from npudbg.tui.widgets.cells import LEVELS, Cells, bytes_per_row, ruler, time_ruler
from npudbg.tui.widgets.lines import SERIES_INKS, Line, Span, legend_names, line, width_of
from npudbg.tui.widgets.pane import Picture

_AXIS_WIDTH = 10


def _rest_ink(usage: Usage) -> str:
    return "host second" if usage.layers else "cube"


class Chart(Picture):
    """A chart of the whole run, with time to the right and bytes upwards. A click moves the cursor."""

    now_ns = -1
    counts_events = False
    """Whether the trace has only the order of events, and no times."""
    run: tuple[int, int] | None = None
    """The times at the chart's two ends, once there is something to draw."""

    @property
    def window(self) -> Window:
        start_ns, end_ns = self.run or (0, 1)
        return Window(start_ns, max(end_ns - start_ns, 1), max(self.width - _AXIS_WIDTH, 1))

    @property
    def cursor_cell(self) -> int:
        return min(self.window.cell_of(self.now_ns), self.window.cells - 1)

    def _go_to_cell(self, cell: int) -> None:
        if self.run and 0 <= cell < self.window.cells:
            self.post_message(Execute(f"goto time {self.window.time_of(cell + 1) - 1}"))

    def shift(self, cells: int) -> None:
        cell = max(self.cursor_cell, -1) + cells
        # With fewer events than columns, several columns show the same one.
        while 0 < cell < self.window.cells - 1 and self.window.time_of(cell + 1) - 1 == self.now_ns:
            cell += cells
        self._go_to_cell(cell)

    def on_click(self, event: events.Click) -> None:
        if offset := event.get_content_offset(self):
            self._go_to_cell(offset.x - _AXIS_WIDTH)

    def framed(self, rows: list[Cells], labels: dict[int, str], failures_ns: list[int]) -> list[Line]:
        """Add the cursor and both axes to the rows of a plot. `labels` has the vertical axis's text by row."""
        window = self.window
        ticks = time_ruler(window, "╵")
        if self.counts_events:
            ticks = ruler(window, lambda number, _: f"event {number:,}", "╵")
        for row in rows:
            if self.cursor_cell >= 0 and row.glyphs[self.cursor_cell] in " ░":
                row.put(self.cursor_cell, "│", "accent")
            elif self.cursor_cell >= 0 and row.glyphs[self.cursor_cell] == "█":
                row.put(self.cursor_cell, "│", f"{row.inks[self.cursor_cell]} bar")
        for time_ns in failures_ns:
            rows[0].put(window.cell_of(time_ns), "✖", "fail strong")
        ticks.put(self.cursor_cell, "▲", "accent")
        lines = []
        for index, row in enumerate(rows):
            axis = f"{labels[index]}┤" if index in labels else "│"
            lines.append(Line([(axis.rjust(_AXIS_WIDTH), "muted"), *row.spans()]))
        return [*lines, Line([("0└".rjust(_AXIS_WIDTH), "muted"), *ticks.spans()])]


class UseChart(Chart):
    usage: Usage | None = None

    def show(self, usage: Usage | None, now_ns: int) -> None:
        self.usage = usage
        self.now_ns = now_ns
        self.run = (usage.start_ns, usage.end_ns) if usage else None
        self.set_titles("Use over time", f"at most {size(usage.allocated.max())} allocated" if usage else "")
        self.repaint()

    def _legend(self, usage: Usage) -> Line:
        """Name the layers, as many as fit. The list of holders has the same colours."""
        spans: list[Span] = [("█", _rest_ink(usage)), (" other  " if usage.layers else " allocated  ", "muted")]
        spans += [("░", "muted second"), (" reserved", "muted")]
        named: list[Span] = []
        for name, ink in zip(legend_names(list(usage.layers)), SERIES_INKS, strict=False):
            entry = [("█", ink), (f" {name}  ", "muted")]
            if width_of([*named, *entry, *spans]) < self.width:
                named += entry
        return Line([(" ", ""), *named, *spans])

    def paint(self) -> list[Line]:
        usage = self.usage
        if usage is None:
            return []
        height = max(self.size.height - 2, 1)
        columns = self.window.cells
        row_bytes = bytes_per_row(int(max(usage.reserved.max(), usage.allocated.max())), height)
        tops = np.cumsum([*usage.layers.values(), usage.allocated], axis=0)
        inks = [*SERIES_INKS[: len(usage.layers)], _rest_ink(usage)]
        rows = [Cells(columns) for _ in range(height)]
        for column in range(columns):
            first = column * len(usage.allocated) // columns
            stop = max((column + 1) * len(usage.allocated) // columns, first + 1)
            sample = first + int(usage.allocated[first:stop].argmax())
            allocated = int(usage.allocated[sample])
            layer_tops = tops[:-1, sample].tolist()
            for level, row in enumerate(reversed(rows)):
                filled = min(allocated - level * row_bytes, row_bytes)
                if filled > 0:
                    middle = level * row_bytes + filled / 2
                    layer = next((index for index, top in enumerate(layer_tops) if top >= middle), -1)
                    row.put(column, LEVELS[max(round(8 * filled / row_bytes), 1)], inks[layer])
                elif usage.reserved[sample] > (level + 0.5) * row_bytes:
                    row.put(column, "░", "muted second")
        labels = {height - level: size(level * row_bytes) for level in range(height, 0, -2)}
        return [*self.framed(rows, labels, usage.failures_ns), self._legend(usage)]


class AddressChart(Chart):
    overview: Overview | None = None
    length_bytes = 0

    def show(self, overview: Overview | None, length_bytes: int, now_ns: int) -> None:
        self.overview = overview
        self.length_bytes = length_bytes
        self.now_ns = now_ns
        self.run = (overview.start_ns, overview.end_ns) if overview else None
        self.set_titles("Addresses over time", "█ taken  ░ free · reserved ranges end to end")
        self.repaint()

    def paint(self) -> list[Line]:
        if self.overview is None:
            return [line("working…", "muted")]
        height = max(self.size.height - 1, 1)
        columns = self.window.cells
        rows = [Cells(columns) for _ in range(height)]
        for level, row in enumerate(reversed(rows)):
            first = level * BANDS // height
            bands = self.overview.occupancy[first : max((level + 1) * BANDS // height, first + 1)]
            shares = np.maximum(bands, 0).mean(0)
            is_reserved = bands.max(0) >= 0
            for column in range(columns):
                sample = column * SAMPLES // columns
                if shares[sample] > 0:
                    row.put(column, "▂▄▆█"[min(int(shares[sample] * 4), 3)], "cube")
                elif is_reserved[sample]:
                    row.put(column, "░", "muted second")
        labels = {height - level: size(self.length_bytes * level // height) for level in range(height, 0, -3)}
        return self.framed(rows, labels, [])
