"""The Values tab: the error between two runs at each node, and a node's two tensors side by side."""

from typing import ClassVar, NamedTuple

import numpy as np
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis.precision import report
from npudbg.analysis.precision.comparison import Row, ValueDiff
from npudbg.analysis.precision.distance import aligned
from npudbg.analysis.precision.sweep import results_of
from npudbg.analysis.statistics import number
from npudbg.analysis.values import Values
from npudbg.errors import Cancelled, NpudbgError
from npudbg.kernels.tensors import Array, Spec
from npudbg.text import counted
from npudbg.trace.reader import Trace
from npudbg.tui.keys import key
from npudbg.tui.messages import Go, Tell
from npudbg.tui.session import Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.error_chart import ErrorChart, ink_of
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.lines import Line, Span, bar, dotted, line, wrapped
from npudbg.tui.widgets.pane import PickList, TextPane
from npudbg.tui.widgets.tensor import TensorPane
from npudbg.tui.widgets.tensor_data import Loaded

_WIDTH_FOR_ALL_COLUMNS = 120
_BAR_CELLS = 14
_LARGEST_SHOWN = 1 << 25
_MOST_ROWS_OF_TEXT = 6


class Both(NamedTuple):
    a: Loaded
    b: Loaded
    are_aligned: bool


def _read(trace: Trace, diff: ValueDiff, row: Row) -> Both:
    with Trace(diff.paths[1]) as other:
        results = results_of(trace, row.pair.a), results_of(other, row.pair.b)
    if missing := results[0].missing or results[1].missing:
        raise NpudbgError(f"Its values are {missing}.")
    one, another = (side.tensors[row.output] for side in results)
    both = aligned(one, another)
    loaded = []
    for array in both or (one.array, another.array):
        if not 0 < array.size <= _LARGEST_SHOWN:
            raise NpudbgError(f"It has {array.size:,} elements. Press o to go to its task, and inspect a slice there.")
        axes: tuple[Array, ...] = np.indices(array.shape, sparse=True)
        coordinates = [np.broadcast_to(along, array.shape) for along in axes]
        loaded.append(Loaded.of(Values(array), None, coordinates))
    return Both(loaded[0], loaded[1], both is not None)


def _row_line(diff: ValueDiff, row: Row, is_wide: bool) -> Line:
    ink = "fail" if diff.diverges(row) else ""
    right: list[Span] = [
        (f" {report.remark(diff, row)}", ink or "warn"),
        (f"{report.cosine_text(row.distance):>10}{report.error_text(row.distance):>11}", ink),
    ]
    if is_wide:
        right.insert(1, (f"{report.types_text(row):>20}", "muted"))
        right.append((f"  {bar(report.error_share(row.distance), _BAR_CELLS):<{_BAR_CELLS}}", ink_of(diff, row)))
    mark = ("✖ ", "fail strong") if row is diff.first else ("  ", "")
    return Line([mark, (row.name, ""), (f"  {row.pair.a.op_type}", "muted")], right)


class NodeList(PickList):
    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "follow"  # Enter is the tab's, so that the footer offers it.


class ValuesView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "tensors", "Show the node's two tensors, at their largest difference", "tensors"),
        key("exclamation_mark", "worst", "Move to the first diverging node, or the largest difference", "worst"),
        key("v", "mode", "Switch both tensors between grid, hex, heat map and picture", "view"),
        key("o", "task", "Go to the node's task in this trace", "task"),
        key("escape", "screen.back", "Go back to the nodes, or leave the comparison", "back"),
    ]
    leading_keys = ("tensors", "worst", "view", "task")
    follows_cursor = False

    def __init__(self, session: Session) -> None:
        super().__init__(session, "values")
        self.verdict = TextPane(id="conclusions")
        self.verdict.can_focus = False
        self.chart = ErrorChart()
        self.table = NodeList("Nodes", "nodes", wrap=False)
        self.panes = TensorPane(), TensorPane()
        self.diff: ValueDiff | None = None
        self._both: Both | None = None
        self._background = session.background()

    def compose(self) -> ComposeResult:
        yield self.verdict
        yield self.chart
        yield self.table
        yield Box(*self.panes, id="tensors")

    def first_focus(self) -> Widget:
        return self.panes[0] if self._both else self.table

    def compare(self, diff: ValueDiff) -> None:
        self.cancel()
        self.diff = diff
        self.verdict.set_titles(dotted(f"A {diff.names[0]}", f"B {diff.names[1]}"))
        self.table.set_titles("Nodes", counted(len(diff.rows), "node"))
        self.on_resize()
        self.action_worst()

    def on_resize(self) -> None:
        diff = self.diff
        if diff is None:
            return
        first, *rest = report.conclusions(diff)
        lines = [line(first, "fail strong" if diff.first else "ok"), *map(line, rest)]
        rows = sum(len(wrapped(one, self.size.width - 5)) for one in lines)
        self.verdict.styles.height = min(rows, _MOST_ROWS_OF_TEXT) + 2
        self.verdict.can_focus = rows > _MOST_ROWS_OF_TEXT
        self.verdict.set_lines(lines)
        is_wide = self.size.width >= _WIDTH_FOR_ALL_COLUMNS
        columns = f"{'cosine':>10}{'max error':>11}"
        if is_wide:
            columns = f"types{columns}  {'relative error':<{_BAR_CELLS}}"
        self.table.set_header(Line([("  node", "muted")], [(columns, "muted")]))
        self.table.set_lines([_row_line(diff, row, is_wide) for row in diff.rows])
        self.call_after_refresh(self._keep_picked_in_view)

    def _keep_picked_in_view(self) -> None:
        self.table.highlight(self.table.index, centre=True)

    def _pick(self, index: int) -> None:
        self.table.highlight(index, centre=True)
        self.on_pick_list_moved()

    def on_pick_list_moved(self) -> None:
        if self.diff:
            self.chart.show(self.diff, self.table.index)

    def on_error_chart_picked(self, message: ErrorChart.Picked) -> None:
        self._pick(message.index)

    @property
    def _row(self) -> Row:
        assert self.diff
        return self.diff.rows[self.table.index]

    def action_worst(self) -> None:
        diff = self.diff
        if self._both and self._row.distance:
            for pane in self.panes:
                pane.select(self._row.distance.worst_element)
        elif diff:
            worst = diff.first or max(diff.rows, key=lambda row: report.error_share(row.distance))
            self._pick(diff.rows.index(worst))

    def action_tensors(self) -> None:
        if self.diff:
            self.run_worker(self._load(self.diff, self._row))

    async def _load(self, diff: ValueDiff, row: Row) -> None:
        try:
            self._both = await self._background.run(lambda trace: _read(trace, diff, row))
        except Cancelled:
            return
        except NpudbgError as error:
            self.post_message(Tell(str(error), is_error=True))
            return
        self.add_class("-tensors")
        self.screen.set_focus(self.panes[0])
        for pane, loaded in zip(self.panes, self._both[:2], strict=True):
            pane.show(loaded, row.distance.worst_element if row.distance else 0, False)
        self.refresh_bindings()

    def on_tensor_pane_moved(self) -> None:
        """Keep the other tensor on the same element."""
        if self._both is None or self.diff is None:
            return
        leader = self.panes[1] if self.panes[1].has_focus else self.panes[0]
        for side, name, pane, loaded in zip("AB", self.diff.names, self.panes, self._both[:2], strict=True):
            if self._both.are_aligned and pane.element != leader.element:
                pane.select(leader.element)
            value = f"{loaded.index_of(pane.element)} = {number(loaded.numbers[pane.element].item())}"
            spec = Spec(loaded.raw.dtype.name, loaded.shape)
            pane.set_titles(dotted(f"{side} {name}", str(spec), self._row.name), dotted(value, pane.mode))

    def action_mode(self) -> None:
        for pane in self.panes:
            pane.next_mode()

    def action_task(self) -> None:
        if self.diff:
            self.post_message(Go(self._row.pair.a.last.id))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return {"mode": self._both is not None, "tensors": self._both is None}.get(action, True)

    def cancel(self) -> bool:
        self._background.cancel()
        if self._both is None:
            return False
        self._both = None
        self.remove_class("-tensors")
        self.screen.set_focus(self.table)
        self.call_after_refresh(self._keep_picked_in_view)
        self.refresh_bindings()
        return True

    def copy_text(self) -> tuple[str, str] | None:
        return f"{self.verdict.text}\n{self.table.text}", "the comparison"
