"""The pipe timeline of a kernel's cores: work, stalls and what each stall waits for."""

from textual import events

from npudbg.analysis.kernel import Inside
from npudbg.analysis.timeline import Window
from npudbg.kernels.tile.program import PIPES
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
            program = inside.opened.program
            window = self.window
            where = f"block {inside.block} of {len(program.block_starts)}, on core {inside.block % program.cores}"
            view = f"cycles {window.start_ns:,} to {window.end_ns:,}"
            self.set_titles(f"Task {inside.opened.task.id} · {inside.opened.title} · {where}", view)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset_capture(self)
        if (number := self._owners.get((offset.y, offset.x - _LABEL_WIDTH))) is not None:
            self.post_message(Execute(f"into {number}"))

    def _paint_instruction(self, inside: Inside, cells: Cells, row: int, number: int, place: int = 0) -> None:
        """Paint an instruction's work or stall. `place` counts the working instructions before it in its pipe."""
        opened = inside.opened
        instruction = opened.program.instructions[number]
        start = int(opened.timing.start[number])
        is_current = number == inside.number
        never_ends = opened.timing.end[number] < 0
        end = self.window.end_ns if never_ends else start + max(instruction.cycles, opened.stall(number))
        covered = self.window.cover(start, end) if start >= 0 and (end > start or is_current) else range(0)
        if instruction.cycles:
            ink = alternating(_INKS.get(PIPES[instruction.pipe], "copy"), place)
            cells.bar(covered, "accent strong" if is_current else ink, [instruction.op])
        else:
            ink, awaited = ("fail", "ever") if never_ends else ("warn", "all")
            ink = "accent strong" if is_current else ink
            if instruction.partner >= 0:
                awaited = PIPES[opened.program.instructions[instruction.partner].pipe]
            cells.fill(covered, "·" if end > start else "◆", ink)
            cells.label(covered[1:-1], [f" for {awaited} ", awaited], ink, centred=True)
        if number == opened.fault and covered:
            cells.put(covered[-1], "✖", "fail bar strong")
        self._owners |= {(row, cell): number for cell in covered}

    def _pipe_cells(self, inside: Inside, block: int, pipe: int, row: int) -> Cells:
        """Paint the stalls of a pipe, its work over them, and the cursor's instruction on top."""
        instructions = inside.opened.program.instructions
        cells = Cells(self.window.cells)
        numbers = [number for number in inside.opened.program.block(block) if instructions[number].pipe == pipe]
        for number in numbers:
            if not instructions[number].cycles:
                self._paint_instruction(inside, cells, row, number)
        for place, number in enumerate(number for number in numbers if instructions[number].cycles):
            self._paint_instruction(inside, cells, row, number, place)
        if inside.number in numbers:
            self._paint_instruction(inside, cells, row, inside.number)
        cursor = self.window.cell_before(int(inside.opened.timing.end[inside.number]))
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
            lines.append(Line([(f"core {block % inside.opened.program.cores}, block {block}", "muted")]))
            lines += self._block_lines(inside, block, len(lines))
        return lines
