"""A run's steps side by side, as stacked columns."""

from dataclasses import dataclass
from itertools import accumulate

from textual import events
from textual.message import Message

from npudbg.analysis.profile.steps import StepTime
from npudbg.text import duration
from npudbg.tui.widgets.cells import LEVELS, Cells
from npudbg.tui.widgets.lines import Line
from npudbg.tui.widgets.pane import Picture

SPLIT_MARKS = (("█", "cube"), ("▓", "warn"), ("▒", "copy"), ("░", "muted"))
"""The glyph and ink of compute, communication, copies and idle time."""
_AXIS_WIDTH = 10
_WIDEST_COLUMN = 9


class StepChart(Picture, can_focus=False):
    @dataclass
    class Picked(Message):
        number: int

    def __init__(self) -> None:
        super().__init__("Steps", "steps")
        self.steps: list[StepTime] = []
        self.picked: int | None = None

    def show(self, steps: list[StepTime], picked: int | None) -> None:
        self.steps = steps
        self.picked = picked
        self.repaint()

    def _columns(self) -> list[tuple[StepTime, range]]:
        """Return the steps in view with their cells. Of steps that share a cell, the picked or the slowest shows."""
        room = max(self.width - _AXIS_WIDTH, 1)
        count = min(len(self.steps), room)
        pitch = min(room // max(count, 1), _WIDEST_COLUMN)
        columns = []
        for index in range(count):
            group = self.steps[index * len(self.steps) // count : (index + 1) * len(self.steps) // count]
            step = max(group, key=lambda one: (one.number == self.picked, one.duration_ns))
            columns.append((step, range(index * pitch, index * pitch + max(pitch - 1, 1))))
        return columns

    def _paint_step(self, rows: list[Cells], step: StepTime, cells: range, row_ns: float) -> None:
        tops = list(accumulate(step.time[:3]))
        is_dimmed = self.picked not in (None, step.number)
        for level, row in enumerate(reversed(rows)):
            filled_ns = min(step.duration_ns - level * row_ns, row_ns)
            eighths = max(round(8 * filled_ns / row_ns), 0 if level else 1)
            if eighths:
                middle_ns = level * row_ns + filled_ns / 2
                glyph, ink = SPLIT_MARKS[next((part for part, top in enumerate(tops) if top >= middle_ns), -1)]
                if glyph == "█":
                    glyph = LEVELS[eighths]
                elif eighths < 4:  # A shaded cell cannot be filled in part.
                    glyph = "▁"
                row.fill(cells, glyph, f"{ink} second second" if is_dimmed else ink)

    def paint(self) -> list[Line]:
        if not self.steps:
            return []
        width = max(self.width - _AXIS_WIDTH, 1)
        rows = [Cells(width) for _ in range(max(self.size.height - 1, 1))]
        names = Cells(width)
        top_ns = max(max(step.duration_ns for step in self.steps), 1)
        columns = self._columns()
        for step, cells in columns:
            self._paint_step(rows, step, cells, top_ns / len(rows))
        for step, cells in sorted(columns, key=lambda one: (one[0].number != self.picked, not one[0].is_outlier)):
            text = f"▲{step.number}" if step.is_outlier else str(step.number)
            start = min(cells.start + max(len(cells) - len(text), 0) // 2, width - len(text))
            ink = "fail strong" if step.is_outlier else "muted"
            if names.is_blank(range(max(start - 1, 0), min(start + len(text) + 1, width))):
                names.write(start, text, "accent bar strong" if step.number == self.picked else ink)
        axis = [f"{duration(top_ns)}┤", *["│"] * (len(rows) - 1), "step "]
        return [
            Line([(text.rjust(_AXIS_WIDTH), "muted"), *row.spans()])
            for text, row in zip(axis, [*rows, names], strict=True)
        ]

    def on_click(self, event: events.Click) -> None:
        if offset := event.get_content_offset(self):
            for step, cells in self._columns():
                if offset.x - _AXIS_WIDTH in cells:
                    self.post_message(self.Picked(step.number))
