"""Memory over the whole run: addresses against time, and curves of use and fragmentation."""

from collections.abc import Sequence

import numpy as np
from textual import events
from textual.strip import Strip

from npudbg.analysis.memory.picture import BANDS, SAMPLES, Overview
from npudbg.text import size
from npudbg.tui.messages import Execute
from npudbg.tui.widgets.lanes import LEVELS, Cells
from npudbg.tui.widgets.pane import Line, Pane, line


class Chart(Pane):
    """Time runs to the right. A click moves the cursor there."""

    overview: Overview | None = None
    now_ns = -1
    _picture: Sequence[Line] = ()

    def show(self, overview: Overview | None, now_ns: int) -> None:
        self.overview, self.now_ns = overview, now_ns
        self.on_resize()

    def on_resize(self) -> None:
        run, width = self.overview, self.width
        self._picture = [line("working…", "muted")]
        if run and width > 0:
            rows = self.rows(run, [column * SAMPLES // width for column in range(width)])
            cursor = min((self.now_ns - run.start_ns) * width // (run.end_ns - run.start_ns), width - 1)
            for row in rows:
                row.put(cursor, "│", "accent")
            self._picture = [Line(row.spans()) for row in rows]
        self.refresh()

    def on_click(self, event: events.Click) -> None:
        offset, run = event.get_content_offset(self), self.overview
        if offset and run:
            self.post_message(
                Execute(f"goto time {run.start_ns + (offset.x + 1) * (run.end_ns - run.start_ns) // self.width}")
            )

    def rows(self, run: Overview, samples: list[int]) -> list[Cells]:
        raise NotImplementedError

    def render_line(self, y: int) -> Strip:
        return self.draw(self._picture[y] if y < len(self._picture) else Line())


class AddressChart(Chart):
    def rows(self, run: Overview, samples: list[int]) -> list[Cells]:
        height = max(self.size.height, 1)
        self.set_titles("Address against time", "low addresses on top")
        rows = [Cells(len(samples)) for _ in range(height)]
        for y, row in enumerate(rows):
            bands = run.occupancy[y * BANDS // height : max((y + 1) * BANDS // height, y * BANDS // height + 1)]
            shares, reserved = np.maximum(bands, 0).mean(0), bands.max(0) >= 0
            for column, sample in enumerate(samples):
                if shares[sample] > 0:
                    row.put(column, "▂▄▆█"[min(int(shares[sample] * 4), 3)], "cube")
                elif reserved[sample]:
                    row.put(column, "░", "muted")
        return rows


class UseChart(Chart):
    def rows(self, run: Overview, samples: list[int]) -> list[Cells]:
        height, top = max(self.size.height - 1, 1), max(int(run.reserved.max()), int(run.allocated.max()), 1)
        used = f"{size(run.allocated.max())} of " * bool(run.allocated.any())
        self.set_titles(
            f"Use · peak {used}{size(top)} reserved", "last row: fragmentation" * (run.fragmentation is not None)
        )
        rows = [Cells(len(samples)) for _ in range(height + 1)]
        for column, sample in enumerate(samples):
            eighths, reserved = (-(-int(curve[sample]) * height * 8 // top) for curve in (run.allocated, run.reserved))
            for level, row in enumerate(reversed(rows[:-1])):
                if eighths > 8 * level:
                    row.put(column, LEVELS[min(eighths - 8 * level, 8)], "cube")
                elif reserved > 8 * level:
                    row.put(column, "░", "muted")
            if run.fragmentation is not None:
                rows[-1].put(column, LEVELS[int(np.ceil(run.fragmentation[sample] * 8))], "warn")
        return rows
