"""The address map: every cell is a stretch of a device's memory at the cursor."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from textual import events
from textual.binding import BindingType
from textual.message import Message

from npudbg.analysis.memory import picture
from npudbg.analysis.memory.moment import Blocks
from npudbg.text import size
from npudbg.trace.queries.names import allocation_purposes
from npudbg.trace.reader import Trace
from npudbg.tui.keys import key
from npudbg.tui.widgets.cells import Cells
from npudbg.tui.widgets.lines import SERIES_INKS, Line, alternating, legend_names
from npudbg.tui.widgets.pane import Picture

COLOURINGS = ("line", "state", "age", "purpose")
_PURPOSE_INKS = {"buffer": "cube", "weight": "vector", "workspace": "aicpu"}
_AGE_INKS = {"old": "cube", "middle": "vector", "new": "accent"}


class MemoryMap(Picture):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("enter", "open", "Show the block's life, or the blocks that pin the hole", "block"),
        key("right,l", "move(1, 0)", "Move right in the map"),
        key("left,h", "move(-1, 0)", "Move left in the map"),
        key("down,j", "move(0, 1)", "Move down in the map"),
        key("up,k", "move(0, -1)", "Move up in the map"),
        key("w", "zoom(True)", "Zoom the map in", "zoom", "w/s"),
        key("s", "zoom(False)", "Zoom the map out, up to the whole device"),
        key("a", "pan(-1)", "Pan the map to lower addresses"),
        key("d", "pan(1)", "Pan the map to higher addresses"),
        key("f", "fit", "Fit all that was ever reserved into the map"),
        key("t", "colour", "Colour the map by line, state, age or purpose", "colour"),
    ]

    @dataclass
    class Opened(Message):
        address: int
        block: int
        """The index of the block's alloc event, or -1 for a hole."""

    def __init__(self) -> None:
        super().__init__("Map", "map")
        self.blocks: Blocks | None = None
        self.colouring = COLOURINGS[0]
        self.picked = 0
        self.view: tuple[int, int] | None = None
        """The first offset and the bytes in a cell. None fits all that was ever reserved."""
        self._site_inks: dict[str, str] = {}

    def show(self, trace: Trace, blocks: Blocks, sites: list[str]) -> None:
        """Show these blocks. The sites are those that get a colour of their own."""
        if self.blocks is None or self.blocks.axis.length != blocks.axis.length:
            self.view = None
        self.trace = trace
        self.blocks = blocks
        self._site_inks = dict(zip(sites, SERIES_INKS, strict=False))
        self.repaint()

    @property
    def _cell_count(self) -> int:
        return max(self.width, 1) * max(self.size.height - 1, 1)

    def _scale(self) -> tuple[int, int]:
        length = self.blocks.axis.length if self.blocks else 0
        return self.view or (0, max(-(-length // self._cell_count), 1))

    def action_zoom(self, inwards: bool) -> None:
        """Zoom around the picked cell, from the whole device down to one byte in a cell."""
        if self.blocks:
            start, step = self._scale()
            widest = -(-max(self.blocks.history.capacity, self.blocks.axis.length) // self._cell_count)
            new_step = max(min(step // 2 if inwards else step * 2, widest), 1)
            centre = start + self.picked * step + step // 2
            first = 0 if new_step == widest else max(centre - self.picked * new_step, 0)
            self.view = first, new_step
            self.picked = min((centre - first) // new_step, self._cell_count - 1)
            self.repaint()

    def action_pan(self, rows: int) -> None:
        if self.blocks:
            start, step = self._scale()
            last = max(self.blocks.axis.length - step * self.width, 0)
            self.view = min(max(start + rows * self.width * step, 0), last), step
            self.repaint()

    def action_fit(self) -> None:
        self.view = None
        self.repaint()

    def action_colour(self) -> None:
        self.colouring = COLOURINGS[(COLOURINGS.index(self.colouring) + 1) % len(COLOURINGS)]
        self.repaint()

    def action_move(self, columns: int, rows: int) -> None:
        wanted = self.picked + columns + rows * self.width
        if 0 <= wanted < self._cell_count:
            self.picked = wanted
            self.repaint()
        elif self.view:
            self.action_pan(1 if wanted > 0 else -1)

    def _cells(self, blocks: Blocks, first: int, count: int) -> tuple[int, picture.Cells]:
        """Return the address of a cell, and what lies in it and in those after it."""
        start, step = self._scale()
        edges = blocks.axis.addresses(start + step * np.arange(first, first + count + 1))
        return int(edges[0]), picture.cells(blocks.history, blocks.layouts, edges)

    def action_open(self) -> None:
        if self.blocks:
            address, found = self._cells(self.blocks, self.picked, 1)
            self.post_message(self.Opened(address, int(found.block[0])))

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is None or (cell := offset.y * self.width + offset.x) >= self._cell_count:
            return
        if cell == self.picked:
            self.action_open()
        self.picked = cell
        self.repaint()

    def on_mouse_scroll_up(self) -> None:
        self.action_zoom(True)

    def on_mouse_scroll_down(self) -> None:
        self.action_zoom(False)

    def _colours(self, now: Blocks, blocks: list[int]) -> tuple[list[str], dict[str, str]]:
        """Return an ink for each block, and the legend."""
        history = now.history
        if self.colouring == "state":
            inks = ["cube" if history.freed_at[block] >= now.count else "warn" for block in blocks]
            return inks, {"in use": "cube", "awaits a stream": "warn"} if "warn" in inks else {"in use": "cube"}
        if self.colouring == "age":
            ages = list(_AGE_INKS.values())
            span_ns = max(history.time[max(now.count - 1, 0)] - history.time[0], 1)
            return [ages[min(3 * (history.time[block] - history.time[0]) // span_ns, 2)] for block in blocks], _AGE_INKS
        if self.colouring == "purpose":
            ids = history.events["life"][blocks].tolist()
            purposes = allocation_purposes(self.trace, ids)
            return [_PURPOSE_INKS.get(purposes.get(one, ""), "host") for one in ids], _PURPOSE_INKS
        stack_ids = history.events["stack"][blocks].tolist()
        by_stack = {one: self._site_inks.get(self.trace.site(one), "host") for one in set(stack_ids)}
        legend = dict(zip(legend_names(list(self._site_inks)), SERIES_INKS, strict=False))
        return [by_stack[stack_id] for stack_id in stack_ids], legend

    def repaint(self) -> None:
        super().repaint()
        if now := self.blocks:
            self.picked = min(self.picked, self._cell_count - 1)
            address, found = self._cells(now, self.picked, 1)
            what = "free" if found.reserved[0] else "not reserved"
            if (block := int(found.block[0])) >= 0:
                site = self.trace.site(int(now.history.events["stack"][block])).partition(" via")[0]
                what = f"{size(now.history.size[block])} from {site}"
            self.set_titles(f"Map by {self.colouring} · {size(self._scale()[1])} a cell", f"{address:#x} · {what}")

    def paint(self) -> list[Line]:
        if self.blocks is None:
            return []
        step = self._scale()[1]
        width = max(self.width, 1)
        found = self._cells(self.blocks, 0, self._cell_count)[1]
        blocks = [block for block in dict.fromkeys(found.block.tolist()) if block >= 0]
        inks, legend = self._colours(self.blocks, blocks)
        ink_of = {block: alternating(inks[number], number) for number, block in enumerate(blocks)}
        rows = [Cells(width) for _ in range(self._cell_count // width)]
        for cell, (taken, reserved, block) in enumerate(zip(*(part.tolist() for part in found), strict=True)):
            if cell == self.picked and self.has_focus:
                mark = "◆", "accent bar"
            elif block >= 0:
                mark = "▂▄▆█"[min(4 * taken // step, 3)], ink_of[block]
            else:
                mark = ("░" if reserved else "·"), "muted second"
            rows[cell // width].put(cell % width, *mark)
        keys = [span for name, ink in legend.items() for span in (("█ ", ink), (f"{name}  ", "muted"))]
        return [*(Line(row.spans()) for row in rows), Line([("░ free  ", "muted"), *keys, ("· not reserved", "muted")])]

    def on_focus(self) -> None:
        self.repaint()

    def on_blur(self) -> None:
        self.repaint()
