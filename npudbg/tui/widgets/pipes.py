"""The pipe timeline of a kernel's cores: work, stalls and what each stall waits for."""

import numpy as np
from textual import events

from npudbg.analysis.kernel import Inside
from npudbg.analysis.kernel_advice import bound_of
from npudbg.analysis.timeline import Window
from npudbg.kernels.tile.program import CYCLES, PIPE, PIPES, Table
from npudbg.tui.messages import Execute
from npudbg.tui.widgets.cells import Cells
from npudbg.tui.widgets.lines import Line, Span, alternating
from npudbg.tui.widgets.pane import Picture
from npudbg.tui.widgets.time_view import PAN, ZOOM

_INKS = {"cube": "cube", "vector": "vector", "scalar": "host"}
_LABEL_WIDTH = 13


class PipeTimeline(Picture, can_focus=False):
    """The pipes of the cursor's block, and below them those of as many later blocks as fit. Its unit is the cycle."""

    def __init__(self) -> None:
        super().__init__("Pipes")
        self.inside: Inside | None = None
        self._view: tuple[int, int] | None = None
        """The first cycle in view and the number of cycles, or None to fit the whole block."""
        self._owners: dict[tuple[int, int], int] = {}
        """The instruction under each row and cell."""

    def show(self, inside: Inside) -> None:
        if self.inside is None or self.inside.opened is not inside.opened:
            self._view = None
        self.inside = inside
        now = int(inside.opened.timing.end[inside.number])
        if self._view and not 0 <= now - self._view[0] < self._view[1]:
            self._view = max(now - self._view[1] // 2, 0), self._view[1]
        self.repaint()

    @property
    def window(self) -> Window:
        assert self.inside
        cells = max(self.width - _LABEL_WIDTH, 1)
        start, span = self._view or (0, max(self.inside.opened.timing.block_cycles) * 51 // 50)
        return Window(start, max(span, cells), cells)

    def zoom(self, inwards: bool) -> None:
        if self.inside:
            window = self.window
            now = max(int(self.inside.opened.timing.end[self.inside.number]), 0)
            span = max(int(window.span_ns / ZOOM if inwards else window.span_ns * ZOOM), window.cells)
            fits = span >= max(self.inside.opened.timing.block_cycles)
            self._view = None if fits else (max(now - (now - window.start_ns) * span // window.span_ns, 0), span)
            self.repaint()

    def pan(self, direction: int) -> None:
        if self._view:
            self._view = max(self._view[0] + int(direction * PAN * self._view[1]), 0), self._view[1]
            self.repaint()

    def fit(self) -> None:
        self._view = None
        self.repaint()

    def on_mouse_scroll_up(self) -> None:
        self.zoom(True)

    def on_mouse_scroll_down(self) -> None:
        self.zoom(False)

    def repaint(self) -> None:
        super().repaint()
        if inside := self.inside:
            opened = inside.opened
            window = self.window
            where = f"{opened.block_title(inside.block)} of {opened.blocks}"
            title = f"{opened.title}, as npudbg models it" if opened.program.is_built_in else opened.title
            view = f"bound by {bound_of(opened, inside.block).pipe} · cycles {window.start_ns:,} to {window.end_ns:,}"
            self.set_titles(f"Task {opened.task.id} · {title} · {where}", view)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset_capture(self)
        if (number := self._owners.get((offset.y, offset.x - _LABEL_WIDTH))) is not None:
            self.post_message(Execute(f"into {number}"))

    def _paint_instruction(self, inside: Inside, cells: Cells, row: int, number: int, place: int = 0) -> None:
        """Paint an instruction's work or stall. `place` counts the working instructions before it in its pipe."""
        opened = inside.opened
        pipe, cycles = opened.program.code[number, [PIPE, CYCLES]].tolist()
        start = int(opened.timing.start[number])
        is_current = number == inside.number
        never_ends = opened.timing.end[number] < 0
        end = self.window.end_ns if never_ends else start + max(cycles, int(opened.stalls[number]))
        covered = self.window.cover(start, end) if start >= 0 and (end > start or is_current) else range(0)
        if cycles:
            ink = alternating(_INKS.get(PIPES[pipe], "copy"), place)
            cells.bar(covered, "accent strong" if is_current else ink, [opened.program.call_of(number)])
        else:
            ink, awaited = (
                ("fail", "ever") if never_ends else ("warn", opened.awaited(number).replace("a barrier", "all"))
            )
            ink = "accent strong" if is_current else ink
            cells.fill(covered, "·" if end > start else "◆", ink)
            cells.label(covered[1:-1], [f" for {awaited} ", awaited], ink, centred=True)
        if number == opened.fault and covered:
            cells.put(covered[-1], "✖", "fail bar strong")
        self._owners |= {(row, cell): number for cell in covered}

    def _visible(self, inside: Inside, numbers: Table) -> list[int]:
        """Return the places among these instructions of one pipe that show: the last to start before each cell ends."""
        window = self.window
        edges = window.start_ns + np.arange(window.cells + 1) * window.span_ns // window.cells
        places = np.unique(np.searchsorted(inside.opened.timing.start[numbers], edges, "right") - 1)
        found: list[int] = places[places >= 0].tolist()
        return found

    def _pipe_cells(self, inside: Inside, block: int, pipe: int, row: int) -> Cells:
        """Paint the stalls of a pipe, its work over them, and the cursor's instruction on top."""
        opened = inside.opened
        cells = Cells(self.window.cells)
        whole = opened.program.block(block)
        numbers = np.flatnonzero(opened.program.code[whole.start : whole.stop, PIPE] == pipe) + whole.start
        numbers = numbers[opened.timing.start[numbers] >= 0]
        stalls = numbers[(opened.stalls[numbers] > 0) | (opened.timing.end[numbers] < 0)]
        for kind in (stalls, numbers[opened.program.code[numbers, CYCLES] > 0]):
            for place in self._visible(inside, kind):
                self._paint_instruction(inside, cells, row, int(kind[place]), place)
        if block == inside.block and pipe == inside.instruction.pipe:
            self._paint_instruction(inside, cells, row, inside.number)
        cursor = self.window.cell_before(int(opened.timing.end[inside.number]))
        if block == inside.block and cells.is_blank(range(cursor, cursor + 1)):
            cells.put(cursor, "│", "accent")
        return cells

    def _block_lines(self, inside: Inside, block: int, top: int) -> list[Line]:
        lines = []
        for row, (pipe, (busy, _)) in enumerate(inside.opened.pipe_use(block).items(), top):
            is_picked = block == inside.block and pipe == inside.instruction.pipe
            label: list[Span] = [(f"{PIPES[pipe]:<8}", "accent strong" if is_picked else "")]
            label.append((f"{busy / inside.opened.timing.block_cycles[block]:>4.0%} ", "muted"))
            lines.append(Line([*label, *self._pipe_cells(inside, block, pipe, row).spans()]))
        return lines

    def paint(self) -> list[Line]:
        inside = self.inside
        if inside is None:
            return []
        self._owners = {}
        lines = self._block_lines(inside, inside.block, 0)
        rows_per_block = len(lines) + 1
        for block in range(inside.block + 1, inside.opened.kernel.block_of(inside.opened.last) + 1):
            if len(lines) + rows_per_block > self.size.height:
                break
            lines.append(Line([(inside.opened.block_title(block), "muted")]))
            lines += self._block_lines(inside, block, len(lines))
        return lines
