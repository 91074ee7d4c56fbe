"""The heat map of ranks by steps."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import ClassVar

from textual import events
from textual.binding import BindingType
from textual.message import Message
from textual.strip import Strip

from npudbg.analysis.profile.heat import MEASURES, Heat
from npudbg.analysis.profile.report import SPLIT_NAMES
from npudbg.text import duration
from npudbg.tui.keys import key
from npudbg.tui.widgets.lines import Line, Span, dotted
from npudbg.tui.widgets.pane import ListPane

_LEVELS = (0.02, 0.05, 0.15, 0.3)
"""The shares of a step by which a rank must exceed the usual one, for each shade after the first."""
_SHADES = (("·", "muted"), ("░", "cube"), ("▒", "accent"), ("▓", "fail"), ("█", "fail"))
_LEGEND = "above the usual rank by ░ 2% ▒ 5% ▓ 15% █ 30% of the step"
_LABEL_WIDTH = 7
_TOTAL_WIDTH = 11
_WIDEST_CELL = 14
_WIDTH_FOR_FIGURES = 12


class HeatMap(ListPane):
    """A row for each rank. Where the steps do not all fit, a cell shows the worst of several."""

    BINDINGS: ClassVar[list[BindingType]] = [
        key("l,right", "column(1)", "Pick the next step", "step", "←→"),
        key("h,left", "column(-1)", "Pick the previous step"),
        key("enter", "follow", "Open the rank's tasks, at the picked step", "open rank"),
        key("b", "measure", "Shade by own time, compute, idle time or communication", "shade by"),
        key("s", "sort", "Sort the ranks by number, or the slowest first", "sort"),
    ]
    header_rows = 1
    keeps_highlight = True

    class Moved(Message):
        pass

    @dataclass
    class Opened(Message):
        device: int
        step: int | None

    def __init__(self) -> None:
        super().__init__("Ranks by steps", "heat")
        self.heat: Heat | None = None
        self._measure = next(iter(MEASURES))
        self._is_by_number = True
        self._devices: list[int] = []
        self._steps: list[int | None] = []
        self._usual: dict[int | None, tuple[int, int]] = {}
        self._totals: dict[int, int] = {}
        self._slow: set[int] = set()
        self._column = 0

    def show(self, heat: Heat) -> None:
        is_first = self.heat is None
        self.heat = heat
        self._steps = list(heat.steps)
        self._slow = {straggler.rank for straggler in heat.job.stragglers}
        if is_first:
            self._is_by_number = len(heat.job.times.by_device) <= self.page_rows
        self._arrange()
        if is_first and self._devices:
            worst = max(self._devices, key=self._badness)
            self._column = max(range(len(self._steps)), key=lambda at: self._excess(worst, self._steps[at]), default=0)
            self.highlight(self._devices.index(worst))
        self.moved()

    def _badness(self, device: int) -> tuple[bool, int]:
        return self.heat is not None and self.heat.job.number(device) in self._slow, self._totals[device]

    def _arrange(self) -> None:
        if self.heat is None:
            return
        job = self.heat.job
        picked = self.picked
        measure = MEASURES[self._measure]
        self._usual = self.heat.usual(self._measure)
        self._totals = dict.fromkeys(job.times.by_device, 0)
        for step, splits in self.heat.steps.items():
            for device in splits.keys() & self._totals.keys():
                self._totals[device] += measure(splits[device]) - self._usual[step][0]
        self._devices = sorted(self._totals, key=job.number)
        if not self._is_by_number:
            self._devices.sort(key=self._badness, reverse=True)
        order = "by number" if self._is_by_number else "slowest first"
        self.set_titles(dotted(f"{len(self._devices):,} ranks by steps", self._measure, order), _LEGEND)
        self.set_count(len(self._devices))
        if picked and picked[0] in self._devices:
            self.highlight(self._devices.index(picked[0]))

    @property
    def picked(self) -> tuple[int, int | None] | None:
        """The device and the step under the cursor."""
        if not self._devices:
            return None
        return self._devices[self.index], self._steps[min(self._column, len(self._steps) - 1)] if self._steps else None

    def _excess(self, device: int, step: int | None) -> float:
        """Return by which share of the step a rank exceeds the usual one."""
        time = self.heat.steps[step].get(device) if self.heat else None
        usual_ns, whole_ns = self._usual[step]
        return -1 if time is None else (MEASURES[self._measure](time) - usual_ns) / max(whole_ns, 1)

    def _cells(self) -> tuple[list[range], int]:
        """Return the places of the steps in each cell, and the width of a cell."""
        room = max(self.width - _LABEL_WIDTH - _TOTAL_WIDTH, 1)
        steps = len(self._steps)
        count = min(steps, room)
        return [range(at * steps // count, (at + 1) * steps // count) for at in range(count)], min(
            room // max(count, 1), _WIDEST_CELL
        )

    def _header(self) -> Line:
        cells, width = self._cells()
        names = ""
        for at, places in enumerate(cells):
            step = self._steps[places[0]]
            name = "all" if step is None else f"step {step}" if width >= _WIDTH_FOR_FIGURES else str(step)
            if len(names) <= at * width and at * width + len(name) <= len(cells) * width:
                names = f"{names.ljust(at * width)}{name} "
        return Line([(f"{'rank':>{_LABEL_WIDTH - 1}} {names}", "muted")], [(f"{'vs usual':>{_TOTAL_WIDTH}}", "muted")])

    def render_line(self, y: int) -> Strip:
        return super().render_line(y) if y else self.draw(self._header())

    def _cell(self, device: int, places: range, width: int, is_picked: bool) -> list[Span]:
        step = max((self._steps[at] for at in places), key=lambda step: self._excess(device, step))
        time = self.heat.steps[step].get(device) if self.heat else None
        mark = " bar" if is_picked else ""
        if time is None:
            return [("?".ljust(width), f"muted{mark}")]
        glyph, ink = _SHADES[bisect_right(_LEVELS, self._excess(device, step))]
        if width >= _WIDTH_FOR_FIGURES:
            return [
                (glyph * (width - 11), ink),
                (f"{duration(MEASURES[self._measure](time)):>10}", ink + mark),
                (" ", ""),
            ]
        filled = width - 1 if width > 2 else width
        return [(("◆" if is_picked else glyph) + glyph * (filled - 1), ink), (" " * (width - filled), "")]

    def row(self, index: int) -> Line:
        device = self._devices[index]
        rank = self.heat.job.number(device) if self.heat else device
        label = f"▲{rank}" if rank in self._slow else str(rank)
        spans: list[Span] = [(f"{label:>{_LABEL_WIDTH - 1}} ", "fail strong" if rank in self._slow else "")]
        cells, width = self._cells()
        for places in cells:
            spans += self._cell(device, places, width, index == self.index and self._column in places)
        total_ns = self._totals[device]
        total = f"{'+' if total_ns > 0 else '−'}{duration(abs(total_ns))}" if total_ns else ""
        return Line(spans, [(total.rjust(_TOTAL_WIDTH), "fail" if rank in self._slow else "muted")])

    def describe_picked(self) -> str:
        if self.heat is None or self.picked is None:
            return ""
        device, step = self.picked
        time = self.heat.steps.get(step, {}).get(device)
        where = self.heat.job.names([self.heat.job.number(device)]) + ("" if step is None else f", step {step}")
        if time is None:
            return f"{where}: the files do not tell its time"
        return f"{where}: " + ", ".join(
            f"{name} {duration(ns)}" for name, ns in zip(SPLIT_NAMES, time, strict=True) if ns
        )

    def moved(self) -> None:
        self.post_message(self.Moved())

    def action_column(self, change: int) -> None:
        self._column = max(min(self._column + change, len(self._steps) - 1), 0)
        self.refresh()
        self.moved()

    def action_measure(self) -> None:
        names = list(MEASURES)
        self._measure = names[(names.index(self._measure) + 1) % len(names)]
        self._arrange()

    def action_sort(self) -> None:
        self._is_by_number = not self._is_by_number
        self._arrange()

    def action_follow(self) -> None:
        if self.picked:
            self.post_message(self.Opened(*self.picked))

    def on_click(self, event: events.Click) -> None:
        cells, width = self._cells()
        offset = event.get_content_offset(self)
        at = (offset.x - _LABEL_WIDTH) // max(width, 1) if offset else -1
        if offset and 0 <= at < len(cells) and self._column not in cells[at]:
            event.prevent_default()  # A click on another cell of the picked row only picks that cell.
            self._column = cells[at][0]
            self.highlight(offset.y - self.header_rows + round(self.scroll_y))
            self.moved()
