"""The pipe timeline of a kernel's cores: work, stalls and what each stall waits for."""

from textual import events
from textual.strip import Strip

from npudbg.analysis.kernel import Inside
from npudbg.analysis.timeline import Window
from npudbg.kernels.tile.program import PIPES
from npudbg.tui.messages import Execute
from npudbg.tui.widgets.lanes import Cells
from npudbg.tui.widgets.pane import Line, Pane, Span

_INKS = {"cube": "cube", "vector": "vector", "scalar": "host"}
_LABEL_WIDTH = 13
_ZOOM, _PAN = 1.6, 0.2


class PipeTimeline(Pane, can_focus=False):
    """It shows the cursor's block, and below it as many of the next blocks as fit."""

    def __init__(self) -> None:
        super().__init__("Pipes")
        self.inside: Inside | None = None
        self._view: tuple[int, int] | None = None
        self._frame: list[Line] | None = None
        self._owners: dict[tuple[int, int], int] = {}
        """The instruction under each row and cell."""

    def show(self, inside: Inside) -> None:
        if self.inside is None or self.inside.opened is not inside.opened:
            self._view = None
        self.inside, now = inside, int(inside.opened.timing.end[inside.number])
        if self._view and not 0 <= now - self._view[0] < self._view[1]:
            self._view = max(now - self._view[1] // 2, 0), self._view[1]
        self.on_resize()

    @property
    def window(self) -> Window:
        assert self.inside
        cells = max(self.width - _LABEL_WIDTH, 1)
        start, span = self._view or (0, max(self.inside.opened.timing.block_cycles) * 51 // 50)
        return Window(start, max(span, cells), cells)

    def zoom(self, inwards: bool) -> None:
        if self.inside:
            window, now = self.window, max(int(self.inside.opened.timing.end[self.inside.number]), 0)
            span = max(int(window.span_ns / _ZOOM if inwards else window.span_ns * _ZOOM), window.cells)
            fits = span >= max(self.inside.opened.timing.block_cycles)
            self._view = None if fits else (max(now - (now - window.start_ns) * span // window.span_ns, 0), span)
            self.on_resize()

    def pan(self, direction: int) -> None:
        if self._view:
            self._view = max(self._view[0] + int(direction * _PAN * self._view[1]), 0), self._view[1]
            self.on_resize()

    def fit(self) -> None:
        self._view = None
        self.on_resize()

    def on_mouse_scroll_up(self) -> None:
        self.zoom(True)

    def on_mouse_scroll_down(self) -> None:
        self.zoom(False)

    def on_resize(self) -> None:
        self._frame = None
        if inside := self.inside:
            program, window = inside.opened.program, self.window
            where = f"block {inside.block} of {len(program.block_starts)}, on core {inside.block % program.cores}"
            view = f"cycles {window.start_ns:,} to {window.end_ns:,}"
            self.set_titles(f"Task {inside.opened.task.id} · {inside.opened.title} · {where}", view)
        self.refresh()

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset_capture(self)
        if (number := self._owners.get((offset.y, offset.x - _LABEL_WIDTH))) is not None:
            self.post_message(Execute(f"into {number}"))

    def _paint(self, inside: Inside, cells: Cells, row: int, number: int, is_second: bool) -> None:
        opened, one = inside.opened, inside.opened.program.instructions[number]
        start, is_here = int(opened.timing.start[number]), number == inside.number
        never_ends = opened.timing.end[number] < 0
        end = self.window.end_ns if never_ends else start + max(one.cycles, opened.stall(number))
        covered = self.window.cover(start, end) if start >= 0 and (end > start or is_here) else range(0)
        if one.cycles:
            ink = (
                "accent bar strong" if is_here else f"{_INKS.get(PIPES[one.pipe], 'copy')} bar" + " second" * is_second
            )
            cells.fill(covered, " " if len(covered) > 2 else "▏", ink)
            cells.label(covered, one.op, ink)
        else:
            ink = "accent strong" if is_here else "fail" if never_ends else "warn"
            cells.fill(covered, "·" if end > start else "◆", ink)
            awaited = (
                PIPES[opened.program.instructions[one.partner].pipe]
                if one.partner >= 0
                else "ever"
                if never_ends
                else "all"
            )
            label = f" for {awaited} " if len(covered) > len(awaited) + 7 else awaited
            cells.label(covered, label * (len(covered) > len(label) + 1), ink)
        if number == opened.fault and covered:
            cells.put(covered[-1], "✖", "fail bar strong")
        self._owners |= {(row, cell): number for cell in covered}

    def _block_lines(self, inside: Inside, block: int, top: int) -> list[Line]:
        program, timing = inside.opened.program, inside.opened.timing
        use, lines = inside.opened.pipe_use(block), list[Line]()
        for row, (pipe, (busy, _)) in enumerate(use.items(), top):
            cells, numbers = (
                Cells(self.window.cells),
                [n for n in program.block(block) if program.instructions[n].pipe == pipe],
            )
            work = [n for n in numbers if program.instructions[n].cycles]
            for number in numbers:
                if not program.instructions[number].cycles:
                    self._paint(inside, cells, row, number, False)
            for at, number in enumerate(work):
                self._paint(inside, cells, row, number, bool(at % 2))
            if inside.number in numbers:
                self._paint(inside, cells, row, inside.number, False)
            cursor = self.window.cell_before(int(timing.end[inside.number]))
            if block == inside.block and 0 <= cursor < len(cells.glyphs) and not cells.inks[cursor]:
                cells.put(cursor, "│", "accent")
            is_picked = block == inside.block and pipe == inside.instruction.pipe
            label: list[Span] = [(f"{PIPES[pipe]:<8}", "accent strong" if is_picked else "")]
            lines.append(Line([*label, (f"{busy / timing.block_cycles[block]:>4.0%} ", "muted"), *cells.spans()]))
        return lines

    def _picture(self, inside: Inside) -> list[Line]:
        self._owners, program = {}, inside.opened.program
        lines = self._block_lines(inside, inside.block, 0)
        rows = len(lines) + 1
        for block in range(inside.block + 1, inside.opened.kernel.block_of(inside.opened.last) + 1):
            if len(lines) + rows > self.size.height:
                break
            lines.append(Line([(f"core {block % program.cores}, block {block}", "muted")]))
            lines += self._block_lines(inside, block, len(lines))
        return lines

    def render_line(self, y: int) -> Strip:
        if self._frame is None and self.inside:
            self._frame = self._picture(self.inside)
        return self.draw(self._frame[y] if self._frame and y < len(self._frame) else Line())
