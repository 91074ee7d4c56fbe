"""The Compare tab: two traces side by side."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis.matching import GROUPINGS, Comparison, Match, Side, Time, change_text
from npudbg.analysis.profile.report import SPLIT_NAMES
from npudbg.analysis.structure import Structure, structure_of
from npudbg.text import counted, duration, size
from npudbg.trace.reader import Trace
from npudbg.tui.keys import key
from npudbg.tui.messages import Go
from npudbg.tui.session import Scene, Session, is_quickly_structured
from npudbg.tui.views.base import View
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.lines import Line, Span, bar, dotted, line
from npudbg.tui.widgets.pane import PickList, TextPane
from npudbg.tui.widgets.timeline import Timeline

_MOST_LISTED = 2000
_WIDTH_FOR_BARS = 110
_BAR_CELLS = 16


def _change(before: int, after: int) -> Span:
    return f"{change_text(before, after):>7}", "fail" if after > before else "ok"


def _summary(side: Side, other: Side | None) -> list[Line]:
    """List a trace's totals. With `other`, each also has its change from that trace's."""
    rows: list[tuple[str, int, int, Callable[[int], str]]] = [
        ("device time", sum(side.time), sum(other.time) if other else 0, duration)
    ]
    for index, name in enumerate(SPLIT_NAMES):
        rows.append((f"  {name}", side.time[index], other.time[index] if other else 0, duration))
    rows.append(("peak memory", side.peak_bytes, other.peak_bytes if other else 0, size))
    lines = []
    for name, value, before, unit in rows:
        right = [(unit(value) if value else "-", "")]
        if other:
            right.append(_change(before, value) if before and value else _change(0, 0))
        lines.append(Line([(name, "muted" if name.startswith(" ") else "")], right))
    return lines


def _time(time: Time) -> list[Span]:
    if not time.runs:
        return [(f"{'-':>18}", "muted")]
    return [(f"{time.runs:>7,}×", "muted"), (f"{duration(time.total_ns):>10}", "")]


def _match_line(match: Match, largest_ns: int, has_bars: bool) -> Line:
    ratio, ink = _change(match.a.total_ns, match.b.total_ns)
    sign = "+" if match.change_ns > 0 else "−"
    amount = f"{sign}{duration(abs(match.change_ns))}" if match.change_ns else ""
    right = [*_time(match.a), *_time(match.b), (f"{amount:>12}", f"{ink} strong"), (ratio, ink)]
    if has_bars:
        right.append((f" {bar(abs(match.change_ns) / largest_ns, _BAR_CELLS):<{_BAR_CELLS}}", ink))
    return Line([(match.name, "")], right, Go(match.a.task_id) if match.a.task_id else None)


class CompareView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("b", "group", "Match the operators by type, by shape or by module", "group"),
        key("w", "zoom(True)", "Zoom both timelines in, on the picked operator's longest run", "zoom", "w/s"),
        key("s", "zoom(False)", "Zoom both timelines out"),
        key("f", "fit", "Fit the step or the whole run into both timelines", "fit"),
    ]
    leading_keys = ("group", "zoom", "fit")
    follows_cursor = False

    def __init__(self, session: Session) -> None:
        super().__init__(session, "compare")
        self.summaries = TextPane(wrap=False), TextPane(wrap=False)
        self.table = PickList("Operators", "matches", wrap=False)
        self.timelines = Timeline("A", is_passive=True), Timeline("B", is_passive=True)
        self.comparison: Comparison | None = None
        self._other: Scene | None = None
        self._grouping = GROUPINGS[0]
        for pane in self.summaries:
            pane.can_focus = False

    def compose(self) -> ComposeResult:
        yield Box(*self.summaries, id="sides")
        yield self.table
        yield Box(*self.timelines, id="timelines")

    def first_focus(self) -> Widget:
        return self.table

    def on_unmount(self) -> None:
        if self._other:
            self._other.trace.close()

    def compare(self, comparison: Comparison) -> None:
        self.on_unmount()
        self.comparison = comparison
        trace = Trace(comparison.b.path)
        self._other = Scene(trace, structure=structure_of(trace) if is_quickly_structured(trace) else Structure())
        for pane, letter, side in zip(self.summaries, "AB", comparison[:2], strict=True):
            pane.set_titles(dotted(letter, side.name, side.source), counted(side.steps, "step") if side.steps else "")
            pane.set_lines(_summary(side, comparison.a if letter == "B" else None))
        self._list(to_top=True)

    def _list(self, to_top: bool) -> None:
        if self.comparison is None:
            return
        matches = self.comparison.matches[self._grouping][:_MOST_LISTED]
        has_bars = self.size.width >= _WIDTH_FOR_BARS
        largest_ns = max(abs(matches[0].change_ns), 1) if matches else 1
        columns = f"{'A':>18}{'B':>18}{'change':>12}{'':>7}" + (" " * (_BAR_CELLS + 1) if has_bars else "")
        self.table.set_header(Line([("operator", "muted")], [(columns, "muted")]))
        lines = [_match_line(match, largest_ns, has_bars) for match in matches]
        self.table.set_lines(lines or [line("Neither trace has operators.", "muted")], to_top)
        self.table.set_titles(f"Operators by {self._grouping}", "largest change first")
        self.on_pick_list_moved()

    def on_resize(self) -> None:
        self._list(to_top=False)

    def on_pick_list_moved(self) -> None:
        """Put each timeline's cursor on the longest run of the picked operator."""
        if self.comparison is None or self._other is None:
            return
        matches = self.comparison.matches[self._grouping]
        times = matches[self.table.index][1:] if matches else (Time(), Time())
        scenes = Scene(self.session.trace, structure=self.session.structure), self._other
        for timeline, scene, time in zip(self.timelines, scenes, times, strict=True):
            task = scene.trace.task(time.task_id)
            timeline.show(replace(scene, moment=task.moment, task=task) if task else scene, task and task.stream_id)

    def action_group(self) -> None:
        self._grouping = GROUPINGS[(GROUPINGS.index(self._grouping) + 1) % len(GROUPINGS)]
        self._list(to_top=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("zoom", "fit") or self.screen.has_class("-tall")

    def action_zoom(self, inwards: bool) -> None:
        for timeline in self.timelines:
            timeline.zoom(inwards)

    def action_fit(self) -> None:
        for timeline in self.timelines:
            timeline.fit()

    def copy_text(self) -> tuple[str, str] | None:
        return self.table.text, "the operators"
