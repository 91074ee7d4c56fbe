"""The address map: every cell is a stretch of a device's memory at the cursor."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from textual import events
from textual.binding import BindingType
from textual.message import Message
from textual.strip import Strip

from npudbg.analysis.memory import picture
from npudbg.analysis.memory.history import History, Layout
from npudbg.analysis.memory.picture import Axis
from npudbg.text import size
from npudbg.trace.queries.names import allocation_purposes
from npudbg.trace.reader import Trace
from npudbg.tui.keys import key
from npudbg.tui.widgets.lanes import Cells
from npudbg.tui.widgets.pane import Line, Pane, Span

COLOURINGS = ("state", "age", "purpose", "line")
LINE_INKS = ("cube", "vector", "copy", "aicpu", "accent")
_PURPOSE_INKS = {"buffer": "cube", "weight": "vector", "workspace": "aicpu"}
_AGES = (("old", "cube"), ("middle", "vector"), ("new", "accent"))


@dataclass(frozen=True)
class Snapshot:
    """One device, or one nested pool, after `count` events."""

    history: History
    axis: Axis
    layouts: list[Layout]
    count: int
    stacks: list[tuple[int, int, int]]


class MemoryMap(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "open", "Show the block's life, or the blocks that pin the hole", "block"),
        key("right,l", "move(1, 0)", "Move right in the map"),
        key("left,h", "move(-1, 0)", "Move left in the map"),
        key("down,j", "move(0, 1)", "Move down in the map"),
        key("up,k", "move(0, -1)", "Move up in the map"),
    ]

    @dataclass
    class Opened(Message):
        address: int
        block: int
        """Its alloc event, or -1 for a hole."""

    def __init__(self) -> None:
        super().__init__("Map")
        self.snapshot: Snapshot | None = None
        self.colouring = self.picked = 0
        self.view: tuple[int, int] | None = None
        """The first offset and the bytes per cell; None fits all that was ever reserved."""
        self._picture: list[Line] = []

    def show(self, trace: Trace, snapshot: Snapshot) -> None:
        if self.snapshot is None or self.snapshot.axis.length != snapshot.axis.length:
            self.view = None
        self.trace, self.snapshot = trace, snapshot
        self.redraw()

    def redraw(self) -> None:
        self._picture = self._paint(self.snapshot) if self.snapshot else []
        self.refresh()

    def on_resize(self) -> None:
        self.redraw()

    @property
    def _cells(self) -> int:
        return max(self.width, 1) * max(self.size.height - 1, 1)

    def _scale(self) -> tuple[int, int]:
        return self.view or (0, max(-(-(self.snapshot.axis.length if self.snapshot else 0) // self._cells), 1))

    def zoom(self, inwards: bool) -> None:
        """From the whole device down to a byte a cell, around the picked one."""
        if self.snapshot:
            start, step = self._scale()
            widest = -(-max(self.snapshot.history.capacity, self.snapshot.axis.length) // self._cells)
            new = min(max(step // 2 if inwards else step * 2, 1), widest)
            centre = start + self.picked * step + step // 2
            first = 0 if new == widest else max(centre - self.picked * new, 0)
            self.view, self.picked = (first, new), min((centre - first) // new, self._cells - 1)
            self.redraw()

    def pan(self, rows: int) -> None:
        if self.snapshot:
            start, step = self._scale()
            last = max(self.snapshot.axis.length - step * self.width, 0)
            self.view = min(max(start + rows * self.width * step, 0), last), step
            self.redraw()

    def action_move(self, columns: int, rows: int) -> None:
        wanted = self.picked + columns + rows * self.width
        if 0 <= wanted < self._cells:
            self.picked = wanted
            self.redraw()
        elif self.view:
            self.pan(1 if wanted > 0 else -1)

    def _picked(self) -> tuple[int, int]:
        assert self.snapshot
        start, step = self._scale()
        edges = self.snapshot.axis.addresses(start + step * np.arange(self.picked, self.picked + 2))
        return int(edges[0]), int(picture.cells(self.snapshot.history, self.snapshot.layouts, edges).block[0])

    def action_open(self) -> None:
        if self.snapshot:
            self.post_message(self.Opened(*self._picked()))

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset and offset.y * self.width + offset.x < self._cells:
            again, self.picked = self.picked == offset.y * self.width + offset.x, offset.y * self.width + offset.x
            self.redraw()
            if again:
                self.action_open()

    def on_mouse_scroll_up(self) -> None:
        self.zoom(True)

    def on_mouse_scroll_down(self) -> None:
        self.zoom(False)

    def _colours(self, now: Snapshot, blocks: list[int]) -> tuple[list[str], list[Span]]:
        """An ink for each block, and the legend."""
        history, mode = now.history, COLOURINGS[self.colouring]
        if mode == "state":
            inks = ["cube" if history.freed_at[block] >= now.count else "warn" for block in blocks]
            return inks, [("in use", "cube"), ("awaits a stream", "warn")][: 1 + ("warn" in inks)]
        if mode == "age":
            first, span = history.time[0], max(history.time[max(now.count - 1, 0)] - history.time[0], 1)
            return [_AGES[min(3 * (history.time[block] - first) // span, 2)][1] for block in blocks], list(_AGES)
        if mode == "purpose":
            ids = history.events["life"][blocks].tolist()
            found = allocation_purposes(self.trace, ids)
            return [_PURPOSE_INKS.get(found.get(life, ""), "host") for life in ids], list(_PURPOSE_INKS.items())
        by_stack = {stack: ink for (stack, _, _), ink in zip(now.stacks, LINE_INKS, strict=False)}
        legend = [(self.trace.site(stack).partition(" via")[0], ink) for stack, ink in by_stack.items()]
        return [by_stack.get(stack, "host") for stack in history.events["stack"][blocks].tolist()], legend

    def _paint(self, now: Snapshot) -> list[Line]:
        (start, step), width = self._scale(), max(self.width, 1)
        self.picked = min(self.picked, self._cells - 1)
        edges = now.axis.addresses(start + step * np.arange(self._cells + 1))
        found = picture.cells(now.history, now.layouts, edges)
        blocks = [block for block in dict.fromkeys(found.block.tolist()) if block >= 0]
        inks, legend = self._colours(now, blocks)
        ink_of = {block: ink + " second" * (at % 2) for at, (block, ink) in enumerate(zip(blocks, inks, strict=True))}
        rows = [Cells(width) for _ in range(self._cells // width)]
        for cell, (taken, reserved, block) in enumerate(zip(*(part.tolist() for part in found), strict=True)):
            glyph = "▂▄▆█"[min(4 * taken // step, 3)] if block >= 0 else "░" if reserved else "·"
            ink = ink_of[block] if block >= 0 else "muted" if reserved else "muted second"
            picked = cell == self.picked
            rows[cell // width].put(cell % width, "◆" if picked else glyph, "accent bar" if picked else ink)
        address, block = int(edges[self.picked]), int(found.block[self.picked])
        what = "free" if found.reserved[self.picked] else "not reserved"
        if block >= 0:
            site = self.trace.site(int(now.history.events["stack"][block])).partition(" via")[0]
            what = f"{size(now.history.size[block])} from {site}"
        self.set_titles(f"Map by {COLOURINGS[self.colouring]} · {size(step)} a cell", f"{address:#x} · {what}")
        keys = [span for name, ink in legend for span in (("█ ", ink), (f"{name}  ", "muted"))]
        return [*(Line(row.spans()) for row in rows), Line([*keys, ("░ free  · not reserved", "muted")])]

    def render_line(self, y: int) -> Strip:
        return self.draw(self._picture[y] if y < len(self._picture) else Line())
