"""Inside a kernel: its pipes, its source with cycles per line, the instruction at the cursor and the buffers."""

from collections.abc import Iterator
from textwrap import wrap
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis.kernel import Inside
from npudbg.analysis.kernel_advice import bound_of
from npudbg.kernels.tile import wording
from npudbg.kernels.tile.program import PIPES
from npudbg.tui.keys import key
from npudbg.tui.messages import Execute
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.chip_memory import memory_lines
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.lines import Line, Span, line
from npudbg.tui.widgets.pane import TextPane
from npudbg.tui.widgets.pipes import PipeTimeline
from npudbg.tui.widgets.source import Source

_NARROWEST = 20


def _short(cycles: int) -> str:
    if cycles >= 10**6:
        return f"{cycles / 1e6:.1f}M"
    return f"{cycles // 1000}k" if cycles >= 10**4 else str(cycles)


class KernelSource(Source):
    """A kernel's source. Beside a line stand its busy cycles, or after ‖ the cycles that it stalls for."""

    def show_inside(self, scene: Scene, inside: Inside) -> None:
        self.scene = scene
        self.frames = (inside.opened.frame(inside.number),)
        self.depth = 0
        self._points_at_line = True
        self._opened = inside.opened
        self._load()
        self.set_titles(self._titles[0], "cycles, summed over the blocks · ‖ stalled")

    def text_of(self, file: str) -> str | None:
        return self._opened.sources.get(file)

    def margin(self, file: str, number: int) -> list[Span]:
        busy, stalled = self._opened.line_cycles.get((file, number), (0, 0))
        if stalled > busy:
            return [(f"‖{_short(stalled)} ".rjust(6), "warn")]
        return [(f"{_short(busy) if busy else '':>5} ", "vector")]


def _operand_lines(inside: Inside) -> Iterator[Line]:
    program = inside.opened.program
    for name, view in inside.views().items():
        buffer = program.buffers[view.buffer]
        if name != buffer.name:
            spans = [(f"{name} ", "muted"), (wording.source_text(program, view), "")]
            yield Line(spans, [(f" {view.layout.dtype} {buffer.space}", "muted")], Execute(f"print {name}"))


def _details(scene: Scene, inside: Inside, width: int) -> Iterator[Line]:
    opened = inside.opened
    facts = inside.describe()
    instruction = inside.instruction
    if inside.number == opened.fault and (error := scene.trace.error_of(opened.task)):
        yield from (
            line(part, "fail") for part in wrap(f"✖ {error.code} {error.message.partition(' failed: ')[2]}", width)
        )
    yield line(facts["text"], "strong")
    if facts["end_cycle"] is None:
        yield line("It never ends.", "fail")
    else:
        stalled = f", stalled for {facts['stall_cycles']:,}" if facts["stall_cycles"] else ""
        cycles = f"cycles {facts['start_cycle']:,} to {facts['end_cycle']:,}"
        yield line(cycles + stalled, "warn" if stalled else "muted")
    if instruction.op == "wait_flag" and instruction.partner >= 0:
        yield line(f"released by {opened.frame(instruction.partner).site}", "", Execute(f"into {instruction.partner}"))
    yield from _operand_lines(inside)
    yield from memory_lines(inside, width)
    bound = bound_of(opened, inside.block)
    yield from map(line, wrap(f"Bound by {bound.pipe}, busy {bound.share:.0%}. {bound.advice}", width))
    for pipe, (_, stalls) in opened.pipe_use(inside.block).items():
        for awaited, count in stalls.most_common():
            yield line(f"{PIPES[pipe]} stalls {count:,} cycles for {awaited}", "warn")


class KernelView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("escape,I", "leave", "Leave the kernel", "back", "esc"),
        key("m", "screen.execute('next')", "Step to the next instruction of this pipe", "in pipe", "m/M"),
        key("M", "screen.execute('reverse-next')", "Step back on this pipe"),
        key("right_square_bracket", "block(1)", "Go to the next block", "block", "[ ]"),
        key("left_square_bracket", "block(-1)", "Go to the previous block"),
        key("b", "toggle_breakpoint", "Set or remove a breakpoint on the highlighted line", "break"),
        key("w", "zoom(True)", "Zoom in", "zoom, pan", "wasd"),
        key("s", "zoom(False)", "Zoom out"),
        key("a", "pan(-1)", "Pan left"),
        key("d", "pan(1)", "Pan right"),
        key("f", "fit", "Fit the whole block"),
    ]
    leading_keys = ("step", "inspect", "block", "break", "continue")

    def __init__(self, session: Session) -> None:
        super().__init__(session, "kernel")
        self.pipes = PipeTimeline()
        self.source = KernelSource()
        self.details = TextPane(id="instruction")
        self.inside: Inside | None = None
        self._scene: Scene | None = None

    def compose(self) -> ComposeResult:
        yield self.pipes
        yield Box(self.source, self.details, id="below")

    def first_focus(self) -> Widget:
        return self.source

    def show(self, scene: Scene) -> None:
        if inside := scene.inside:
            moved = inside != self.inside
            self.inside = inside
            self.on_resize()
            self.pipes.show(inside)
            if moved:
                self.source.show_inside(scene, inside)
            self.source.scene = scene
            self.source.refresh()
            self.details.set_titles(f"Instruction {inside.number:,} · {PIPES[inside.instruction.pipe]}")
            self._scene = scene
            self._fill_details(moved)

    def _fill_details(self, from_the_top: bool = False) -> None:
        if self._scene and self.inside:
            width = max(self.details.size.width - 2, _NARROWEST)
            self.details.set_lines(list(_details(self._scene, self.inside, width)), from_the_top)

    def on_resize(self) -> None:
        if inside := self.inside:
            self.call_after_refresh(self._fill_details)
            rows = len(inside.opened.pipe_use(inside.block)) + 1
            blocks = min(max(self.size.height * 2 // 5 // rows, 1), len(inside.opened.program.block_starts))
            self.pipes.styles.height = rows * blocks + 1

    def action_leave(self) -> None:
        self.post_message(Execute("finish"))

    def action_block(self, change: int) -> None:
        if self.inside:
            count = (
                self.inside.opened.blocks
                if self.inside.opened.fault is None
                else self.inside.opened.kernel.block_of(self.inside.opened.last) + 1
            )
            self.post_message(Execute(f"block {(self.inside.opened.first_block + self.inside.block + change) % count}"))

    def action_toggle_breakpoint(self) -> None:
        self.source.toggle_breakpoint()

    def action_zoom(self, inwards: bool) -> None:
        self.pipes.zoom(inwards)

    def action_pan(self, direction: int) -> None:
        self.pipes.pan(direction)

    def action_fit(self) -> None:
        self.pipes.fit()

    def copy_text(self) -> tuple[str, str] | None:
        return self.details.text, "the instruction"
