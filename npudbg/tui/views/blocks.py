"""The Kernel screen of a kernel that `msprof op` measured: its blocks side by side, and the pipes of each."""

from collections.abc import Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.widget import Widget

from npudbg.analysis.profile.blocks import Block, Blocks, advise, blocks_of
from npudbg.text import counted, duration
from npudbg.tui.keys import key
from npudbg.tui.session import Scene, Session
from npudbg.tui.views.base import View
from npudbg.tui.widgets.framed import Box
from npudbg.tui.widgets.lines import Line, bar, dotted, line, meter
from npudbg.tui.widgets.pane import PickList, TextPane

_FIXED_WIDTH = 40


def _ink(block: Block) -> str:
    return "cube" if block.core.startswith("cube") else "vector"


def _block_line(block: Block, longest_ns: int, cells: int) -> Line:
    spans = [(f"{block.block:>5} {block.core:<9}", ""), (bar(block.time_ns / longest_ns, cells), _ink(block))]
    time = duration(block.time_ns) if block.time_ns else "-"
    return Line(spans, [(f"{time:>10} ", ""), (f"{block.bound or '':<9}", "muted")])


def _pipe_lines(block: Block, cells: int) -> Iterator[Line]:
    for pipe, share in block.pipes.items():
        yield Line([(f"{pipe:<8}", "muted"), *meter(share, _ink(block), cells), (f" {share:>4.0%}", "")])
    if not block.pipes:
        yield line("No PipeUtilization.csv was given.", "muted")


class BlocksView(View):
    BINDINGS: ClassVar[list[BindingType]] = [
        key("right_square_bracket", "launch(1)", "Show the next measured launch", "launch", "[ ]"),
        key("left_square_bracket", "launch(-1)", "Show the previous measured launch"),
    ]
    leading_keys = ("launch",)
    follows_cursor = False

    def __init__(self, session: Session) -> None:
        super().__init__(session, "blocks")
        self.summary = TextPane("Kernel", "kernel-summary")
        self.blocks = PickList("Blocks", "block-list", wrap=False)
        self.pipes = TextPane("Pipes", wrap=False)
        self.counters = TextPane("Counters", wrap=False)
        self.summary.can_focus = self.pipes.can_focus = False
        self._kernels = blocks_of(session.trace)
        self._index = 0

    def compose(self) -> ComposeResult:
        yield self.summary
        yield self.blocks
        yield Box(self.pipes, self.counters, id="block")

    def first_focus(self) -> Widget:
        return self.blocks

    def show(self, scene: Scene) -> None:
        task_ids = [kernel.task_id for kernel in self._kernels]
        self._pick(task_ids.index(scene.task.id) if scene.task and scene.task.id in task_ids else self._index)

    def _pick(self, index: int) -> None:
        if not self._kernels:
            self.summary.set_lines([line("These files count no blocks. Give the whole OPPROF folder.")])
            return
        self._index = index % len(self._kernels)
        kernel = self._kernels[self._index]
        slowest = max(kernel.blocks, key=lambda block: block.time_ns)
        bound = f" Its slowest block is bound by {slowest.bound}." if slowest.bound else ""
        count = counted(len({block.block for block in kernel.blocks}), "block")
        lines = [line(f"It takes {duration(kernel.duration_ns)}, in {count}.{bound}", "strong")]
        lines += [Line([("▲ ", "warn"), (f"{one.evidence} ", ""), (one.remedy, "ok")]) for one in advise([kernel])]
        self.summary.set_titles(dotted("Kernel", kernel.kernel), f"launch {self._index + 1} of {len(self._kernels)}")
        self.summary.set_lines(lines)
        self._list(kernel)
        self.blocks.highlight(kernel.blocks.index(slowest))
        self.on_pick_list_moved()

    def _list(self, kernel: Blocks) -> None:
        longest_ns = max(*(block.time_ns for block in kernel.blocks), 1)
        cells = max(self.size.width - _FIXED_WIDTH, 4)
        self.blocks.set_header(Line([("block core", "muted")], [(f"{'time':>10} bound by ", "muted")]))
        self.blocks.set_lines([_block_line(block, longest_ns, cells) for block in kernel.blocks])

    def on_resize(self) -> None:
        if self._kernels:
            self._list(self._kernels[self._index])
            self.on_pick_list_moved()

    def on_pick_list_moved(self) -> None:
        block = self._kernels[self._index].blocks[self.blocks.index]
        self.pipes.set_titles(dotted("Pipes", f"block {block.block}", block.core))
        self.pipes.set_lines(list(_pipe_lines(block, max(self.size.width // 2 - 17, 4))))
        self.counters.set_lines(
            [Line([(name, "muted")], [(f"{value:,g}", "")]) for name, value in block.counters.items()]
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "launch" or len(self._kernels) > 1

    def action_launch(self, change: int) -> None:
        self._pick(self._index + change)

    def copy_text(self) -> tuple[str, str] | None:
        return self.blocks.text, "the blocks"
