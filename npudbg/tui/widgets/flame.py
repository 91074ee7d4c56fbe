"""The flame view: each row splits the time of the bars above it."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from textual import events
from textual.binding import BindingType
from textual.message import Message

from npudbg.analysis.profile.flame import Node
from npudbg.text import counted, duration
from npudbg.tui.keys import key
from npudbg.tui.messages import Go
from npudbg.tui.widgets.cells import Cells
from npudbg.tui.widgets.lines import PHASE_INKS, Line, alternating, dotted, resource_ink, shorter_names
from npudbg.tui.widgets.pane import Picture

Route = tuple[Node, ...]
"""The nodes from the root down to one."""


class Bar(NamedTuple):
    route: Route
    cells: range
    number: int
    """The bar's place among its siblings."""


def _ink(route: Route) -> str:
    """Operators have the colour of their core, and everything within a phase that of the phase."""
    part = route[-1].part
    if part.kind == "operator":
        return "warn" if part.resource == "link" else resource_ink(part.resource)
    phases = [node.part.name for node in route if node.part.kind == "phase"]
    return PHASE_INKS.get(phases[0], "host") if phases else "host"


class Flame(Picture):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("right,l", "sideways(1)", "Pick the next bar of the flame's row"),
        key("left,h", "sideways(-1)", "Pick the previous bar"),
        key("down,j", "down", "Pick the widest bar below"),
        key("up,k", "up", "Pick the bar above"),
        key("enter,w", "zoom", "Zoom in on the picked bar", "zoom", "enter"),
        key("backspace,s", "zoom_out", "Zoom out by one level"),
        key("b", "regroup", "Split the flame by module, step or source line", "by"),
        key("u", "invert", "Show the flame top-down or bottom-up", "bottom-up"),
        key("g", "go", "Go to the picked bar's longest task, and to its line", "go to task"),
    ]

    @dataclass
    class Wanted(Message):
        """The user wants the next grouping, or else the other direction."""

        next_grouping: bool

    def __init__(self) -> None:
        super().__init__("Flame", "flame")
        self.picked: Route = ()
        self.zoomed: Route = ()
        """The route to the bar that fills the width."""
        self._heading = ""
        self._top = 0

    def show(self, root: Node, heading: str) -> None:
        self.picked = self.zoomed = (root,)
        self._heading = heading
        self._top = 0
        self.repaint()

    def rows_of_bars(self) -> list[list[Bar]]:
        """Lay out the tree. A bar narrower than a cell is left out, with all below it, unless it is picked."""
        if not self.zoomed:
            return []
        rows = [[Bar(self.zoomed[: depth + 1], range(self.width), 0)] for depth in range(len(self.zoomed))]
        while True:
            below = [child for parent in rows[-1] for child in self._children(parent)]
            if not below:
                return rows
            rows.append(below)

    def _children(self, parent: Bar) -> list[Bar]:
        node = parent.route[-1]
        bars: list[Bar] = []
        done_ns = 0
        for child in node.children:
            start = parent.cells.start + round(len(parent.cells) * done_ns / node.total_ns)
            done_ns += child.total_ns
            stop = parent.cells.start + round(len(parent.cells) * done_ns / node.total_ns)
            if stop == start and child in self.picked:
                start = min(start, parent.cells.stop - 1)
                stop = start + 1
            if stop > start:
                bars.append(Bar((*parent.route, child), range(start, stop), len(bars)))
        return bars

    def repaint(self) -> None:
        super().repaint()
        if self.picked:
            node = self.picked[-1]
            share = f"{node.total_ns / max(self.picked[0].total_ns, 1):.1%}"
            name = " › ".join(one.part.name for one in self.picked[1:][-3:]) or node.part.name
            self.set_titles(self._heading, dotted(name, duration(node.total_ns), share, counted(node.runs, "task")))

    def paint(self) -> list[Line]:
        rows = self.rows_of_bars()
        depth = len(self.picked) - 1
        lowest_top = max(len(rows) - self.size.height, 0)
        self._top = max(min(max(self._top, depth - self.size.height + 1), depth, lowest_top), 0)
        lines = []
        for bars in rows[self._top : self._top + self.size.height]:
            cells = Cells(self.width)
            for route, covered, number in sorted(bars, key=lambda bar: bar.route == self.picked):
                node = route[-1]
                name = node.part.name.rpartition("::")[2] or node.part.name
                names = [f"{name} {duration(node.total_ns)}", *shorter_names(name)]
                if route == self.picked and self.has_focus:
                    cells.bar(covered, "strong", names)
                    cells.put(covered[0], "▶", "strong bar")
                else:
                    cells.bar(covered, alternating(_ink(route), number), names)
            lines.append(Line(cells.spans()))
        return lines

    def on_focus(self) -> None:
        self.repaint()

    def on_blur(self) -> None:
        self.repaint()

    def _pick(self, route: Route) -> None:
        self.picked = route
        self.repaint()

    def action_sideways(self, change: int) -> None:
        """Go through all siblings, however narrow, and from there on to the row's other bars."""
        if len(self.picked) <= len(self.zoomed):
            return
        siblings = self.picked[-2].children
        index = siblings.index(self.picked[-1]) + change
        if 0 <= index < len(siblings):
            self._pick((*self.picked[:-1], siblings[index]))
            return
        routes = [bar.route for bar in self.rows_of_bars()[len(self.picked) - 1]]
        index = routes.index(self.picked) + change
        if 0 <= index < len(routes):
            self._pick(routes[index])

    def action_down(self) -> None:
        if len(self.picked) < len(self.zoomed):
            self._pick(self.zoomed[: len(self.picked) + 1])
        elif self.picked and (children := self.picked[-1].children):
            self._pick((*self.picked, max(children, key=lambda node: node.total_ns)))

    def action_up(self) -> None:
        self._pick(self.picked[:-1] or self.picked)

    def action_zoom(self) -> None:
        self.zoomed = self.picked
        self._top = max(len(self.zoomed) - 2, 0)
        self.repaint()

    def action_zoom_out(self) -> None:
        self.zoomed = self.zoomed[:-1] or self.zoomed
        self._top = max(len(self.zoomed) - 2, 0)
        self.repaint()

    def action_regroup(self) -> None:
        self.post_message(self.Wanted(next_grouping=True))

    def action_invert(self) -> None:
        self.post_message(self.Wanted(next_grouping=False))

    def action_go(self) -> None:
        if self.picked and (node := self.picked[-1]).task_id:
            self.post_message(Go(node.task_id, node.part.frame))

    def on_click(self, event: events.Click) -> None:
        """Pick a bar. A second click zooms in on it."""
        offset = event.get_content_offset(self)
        rows = self.rows_of_bars()
        if offset is None or offset.y + self._top >= len(rows):
            return
        for bar in rows[offset.y + self._top]:
            if offset.x in bar.cells and bar.route == self.picked:
                self.action_zoom()
            elif offset.x in bar.cells:
                self._pick(bar.route)
