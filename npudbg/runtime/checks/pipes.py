"""Findings for the hazards of a user's tiled kernel."""

from npudbg._core.engine import Task
from npudbg.kernels.tile import hazards
from npudbg.kernels.tile.hazards import Access, Hazard, Offsets
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.kernels.tile.program import PIPES, View
from npudbg.runtime.checks.accesses import role, verb
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.work import work_of
from npudbg.trace.rows import Site


def _fixed_offset(view: View) -> int | None:
    """Return the view's offset, unless it depends on values."""
    return view.offset if view.register is None else None


def _pipe_of(kernel: TiledKernel, access: Access) -> str:
    return PIPES[kernel.program.instructions[access.instruction].pipe]


class PipeHazards:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._found: dict[TiledKernel, list[Hazard]] = {}

    def check(self, task: Task, kernel: TiledKernel, offsets: Offsets | None) -> None:
        """Report the kernel's hazards. They are searched once, unless its addresses depend on values."""
        if kernel.program.is_built_in or kernel.certain_fault:
            return
        if kernel not in self._found or (kernel.is_dynamic and offsets):
            self._found[kernel] = hazards.find(kernel, offsets or _fixed_offset)
        for hazard in self._found[kernel]:
            self._tell(task, kernel, hazard)

    def _site(self, task: Task, kernel: TiledKernel, access: Access) -> Site:
        program = kernel.program
        instruction = program.instructions[access.instruction]
        text = (
            f"{instruction.op} on the {_pipe_of(kernel, access)} pipe of block {kernel.block_of(access.instruction)} "
            f"{verb(access.is_write)} {program.buffers[access.view.buffer].name}"
        )
        stack_id = self._cluster.recording.stack([program.sites[instruction.site]])
        return Site(role(access.is_write), stack_id, text, task.id)

    def _tell(self, task: Task, kernel: TiledKernel, hazard: Hazard) -> None:
        first = self._site(task, kernel, hazard.first)
        second = self._site(task, kernel, hazard.second)
        finding = self._cluster.findings.first("pipe-hazard", first.stack_id, second.stack_id, hazard.across_blocks)
        if finding is None:
            return
        if hazard.across_blocks:
            cause = "blocks run in no order"
            advice = "Give each block its own part of the output, as tile.tiles does."
        else:
            pair = f'"{_pipe_of(kernel, hazard.first)}", "{_pipe_of(kernel, hazard.second)}"'
            cause = "no flag orders them"
            advice = f"Put tile.set_flag({pair}) after the first and tile.wait_flag({pair}) before the second."
        name = work_of(task).plan.recipe.op_type
        finding.tell(
            f"In {name}, {first.text} ({at(first.stack_id)}), and {second.text} ({at(second.stack_id)}). "
            f"They meet on the same elements, and {cause}.",
            advice,
            [second, first, Site("submitted", task.stack_id, f"{name} is launched", task.id)],
        )
