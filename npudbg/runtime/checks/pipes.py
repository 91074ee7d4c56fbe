"""Findings for the hazards of a user's tiled kernel."""

from npudbg._core.engine import Task
from npudbg.kernels.tile import hazards
from npudbg.kernels.tile.hazards import Access, Hazard, Offsets
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.kernels.tile.program import PIPES
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.work import work_of
from npudbg.trace.rows import Site


def _site(machine: Machine, task: Task, kernel: TiledKernel, access: Access) -> Site:
    program, one = kernel.program, kernel.program.instructions[access.instruction]
    role, name = "write" if access.is_write else "read", program.buffers[access.view.buffer].name
    text = f"{one.op} on the {PIPES[one.pipe]} pipe of block {kernel.block_of(access.instruction)} {role}s {name}"
    return Site(role, machine.recording.stack([program.sites[one.site]]), text, task.id)


def _tell(machine: Machine, task: Task, kernel: TiledKernel, hazard: Hazard) -> None:
    first, second = (_site(machine, task, kernel, access) for access in (hazard.first, hazard.second))
    finding = machine.findings.first("pipe-hazard", first.stack_id, second.stack_id, hazard.across_blocks)
    if finding is None:
        return
    name = work_of(task).plan.recipe.op_type
    a, b = (kernel.program.instructions[access.instruction] for access in (hazard.first, hazard.second))
    pair = f'"{PIPES[a.pipe]}", "{PIPES[b.pipe]}"'
    cause = "no flag orders them"
    advice = f"Put tile.set_flag({pair}) after the first and tile.wait_flag({pair}) before the second."
    if hazard.across_blocks:
        cause, advice = "blocks run in no order", "Give each block its own part of the output, as tile.tiles does."
    finding.tell(
        f"In {name}, {first.text} ({at(first.stack_id)}), and {second.text} ({at(second.stack_id)}). "
        f"They meet on the same elements, and {cause}.",
        advice,
        [second, first, Site("submitted", task.stack_id, f"{name} is launched", task.id)],
    )


def check(machine: Machine, task: Task, kernel: TiledKernel, offsets: Offsets | None) -> None:
    """Without `offsets`, which a run on values gives, addresses that depend on values are left out."""
    if machine.findings.enabled and not kernel.program.is_built_in and not kernel.certain_fault:
        if kernel not in machine.hazards or (kernel.is_dynamic and offsets):
            known = offsets or (lambda view: view.offset if view.register is None else None)
            machine.hazards[kernel] = hazards.find(kernel, known)
        for hazard in machine.hazards[kernel]:
            _tell(machine, task, kernel, hazard)
