"""The error between two runs along a model's graph, as a column for each node."""

from itertools import pairwise
from math import ceil

from textual import events
from textual.message import Message

from npudbg.analysis.precision.comparison import Row, ValueDiff
from npudbg.analysis.precision.report import error_share
from npudbg.tui.widgets.lines import Line, Span
from npudbg.tui.widgets.pane import Picture

_BLOCKS = " ▁▂▃▄▅▆▇█"
_LABEL_WIDTH = 6
_WIDEST_COLUMN = 4


def ink_of(diff: ValueDiff, row: Row) -> str:
    return "fail" if diff.diverges(row) else "vector"


class ErrorChart(Picture, can_focus=False):
    """Where there are more nodes than cells, a column shows the worst of its nodes."""

    class Picked(Message):
        def __init__(self, index: int) -> None:
            super().__init__()
            self.index = index

    def __init__(self) -> None:
        super().__init__("Relative error along the graph")
        self._diff: ValueDiff | None = None
        self._picked = 0
        self._cells: list[range] = []
        """The nodes that each cell stands for."""

    def show(self, diff: ValueDiff, picked: int) -> None:
        self._diff = diff
        self._picked = picked
        self.repaint()

    def _worst(self, diff: ValueDiff, nodes: range) -> int:
        return max(nodes, key=lambda at: (diff.diverges(diff.rows[at]), error_share(diff.rows[at].distance)))

    def paint(self) -> list[Line]:
        diff = self._diff
        if diff is None:
            return []
        count = len(diff.rows)
        cells = min(max(self.width - _LABEL_WIDTH, 1), count * _WIDEST_COLUMN)
        starts = [cell * count // cells for cell in range(cells + 1)]
        self._cells = [range(start, max(stop, start + 1)) for start, stop in pairwise(starts)]
        shown = [diff.rows[self._worst(diff, nodes)] for nodes in self._cells]
        height = max(self.size.height - 1, 1)
        eighths = [ceil(error_share(row.distance) * height * 8) for row in shown]
        labels = {0: "1e-5", height - 1: "1"}
        lines = []
        for level in reversed(range(height)):
            spans: list[Span] = [(f"{labels.get(level, ''):>4} │", "muted")]
            for row, filled in zip(shown, eighths, strict=True):
                spans.append((_BLOCKS[min(max(filled - 8 * level, 0), 8)], ink_of(diff, row)))
            lines.append(Line(spans))
        first = diff.rows.index(diff.first) if diff.first in diff.rows else None
        axis: list[Span] = [("     └", "muted")]
        for nodes in self._cells:
            axis.append(
                ("▲", "accent") if self._picked in nodes else ("✖", "fail") if first in nodes else ("─", "muted")
            )
        return [*lines, Line(axis)]

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if self._diff and offset and 0 <= offset.x - _LABEL_WIDTH < len(self._cells):
            self.post_message(self.Picked(self._worst(self._diff, self._cells[offset.x - _LABEL_WIDTH])))
