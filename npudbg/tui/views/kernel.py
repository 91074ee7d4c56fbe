"""Inside a kernel: its pipes, its source with cycles per line, the instruction at the cursor and the buffers."""

from collections.abc import Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.widget import Widget

from npudbg.analysis.kernel import Inside
from npudbg.kernels.tile.program import PIPES
from npudbg.text import size
from npudbg.tui.keys import key
from npudbg.tui.messages import Execute
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.lines import Line, Span, line
from npudbg.tui.widgets.pane import TextPane
from npudbg.tui.widgets.pipes import PipeTimeline
from npudbg.tui.widgets.source import Source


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
        return self._opened.program.sources.get(file)

    def margin(self, file: str, number: int) -> list[Span]:
        busy, stalled = self._opened.line_cycles.get((file, number), (0, 0))
        if stalled > busy:
            return [(f"‖{_short(stalled)} ".rjust(6), "warn")]
        return [(f"{_short(busy) if busy else '':>5} ", "vector")]


def _tensor_lines(inside: Inside) -> Iterator[Line]:
    """List the instruction's operands, and then the block's buffers."""
    for name, view in inside.views().items():
        buffer = inside.opened.program.buffers[view.buffer]
        if name == buffer.name:
            spans = [(f"{name} ", ""), (f"{buffer.dtype}{list(view.shape)}".replace(" ", ""), "")]
            place = f" {size(buffer.size_bytes)} {buffer.space}"
        else:
            spans = [(f"{name} ", "muted"), (inside.opened.source_text(view), "")]
            place = f" {buffer.space}"
        yield Line(spans, [(place, "muted")], Execute(f"print {name}"))


def _details(scene: Scene, inside: Inside) -> Iterator[Line]:
    opened = inside.opened
    facts = inside.describe()
    partner = inside.instruction.partner
    if inside.number == opened.fault and (error := scene.trace.error_of(opened.task)):
        yield line(f"✖ {error.code} {error.message.partition(' failed: ')[2]}", "fail")
    yield line(facts["text"], "strong")
    if facts["end_cycle"] is None:
        yield line("It never ends.", "fail")
    else:
        stalled = f", stalled for {facts['stall_cycles']:,}" if facts["stall_cycles"] else ""
        cycles = f"cycles {facts['start_cycle']:,} to {facts['end_cycle']:,}"
        yield line(cycles + stalled, "warn" if stalled else "muted")
    if partner >= 0:
        yield line(f"released by {opened.frame(partner).site}", "", Execute(f"into {partner}"))
    yield from _tensor_lines(inside)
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

    def compose(self) -> ComposeResult:
        yield self.pipes
        yield Container(self.source, self.details, id="below")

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
            self.details.set_lines(list(_details(scene, inside)), moved)

    def on_resize(self) -> None:
        if inside := self.inside:
            rows = len(inside.opened.pipe_use(inside.block)) + 1
            blocks = min(max(self.size.height * 2 // 5 // rows, 1), len(inside.opened.program.block_starts))
            self.pipes.styles.height = rows * blocks + 1

    def action_leave(self) -> None:
        self.post_message(Execute("finish"))

    def action_block(self, change: int) -> None:
        if self.inside:
            count = self.inside.opened.kernel.block_of(self.inside.opened.last) + 1
            self.post_message(Execute(f"block {(self.inside.block + change) % count}"))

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
