"""Plans and launches: what tasks do, each made and recorded once however often it runs."""

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from npudbg._core.engine import Action, Launch, Task
from npudbg._core.shadow import Footprint
from npudbg._core.traffic import Demand
from npudbg.chips.cost import Cost
from npudbg.diagnosis.codes import Code
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import KernelFault, Problem
from npudbg.kernels.tensors import Array
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import Device, Signal

_MOST_CACHED = 100_000


@dataclass(frozen=True, eq=False)
class Plan:
    id: int
    name: str
    recipe: Recipe
    cost: Cost
    workspace_bytes: int


class Work(Launch):
    """A plan on particular operands of one device. An omitted optional input is None."""

    plan: Plan
    device: Device
    inputs: Sequence[Operand | None] = ()
    outputs: Sequence[Operand] = ()
    checked_at = -1
    """The engine's epoch when its addresses were last found mapped."""
    injected: str | None = None
    """The `--inject` spec that spoiled it."""
    change_outputs: Callable[[Task, list[Array]], None] | None = None
    """Alters what the recipe gave. Such outputs are recorded as data."""
    views: list[Array | None] | None = None
    """Its inputs, then its outputs, where they are on the device or constant."""
    signal: Signal | None = None
    node: str | None = None
    forward_stack_id: int | None = None
    on_submit: Callable[[Task], None] | None = None

    def operand_name(self, position: int) -> str:
        return f"in{position}" if position < len(self.inputs) else f"out{position - len(self.inputs)}"


def work_of(task: Task) -> Work:
    return task.launch  # type: ignore[return-value]


def _write_program(machine: Machine, plan_id: int, kernel: TiledKernel) -> None:
    recording = machine.recording
    recording.row("_program", plan_id, recording.blob(kernel.encode(), budgeted=False))
    for file, line, _ in kernel.program.sites:
        recording.row("_program_line", line, file, plan_id)
        if not kernel.program.is_built_in:
            recording.keep_source(file)


def plan_for(machine: Machine, key: Hashable, make: Callable[[], tuple[str, Recipe, Cost, int]]) -> Plan:
    """The plan known by this key. `make` gives a new one's name, recipe, cost and workspace bytes."""
    plan = machine.plans.get(key)
    if plan is None:
        name, recipe, cost, workspace_bytes = make()
        if machine.stored_cost and recipe.problem.outputs:
            cost, workspace_bytes = machine.stored_cost
        plan_id = machine.recording.add(
            "_plan", recipe.kind, name, recipe.op_type, json.dumps(recipe.problem.attrs), cost.resource,
            cost.units, cost.duration_ns, workspace_bytes, recipe.saturates,
        )  # fmt: skip
        for metric, counter in cost.counters.items():
            machine.recording.row("_plan_counter", plan_id, metric, *counter)
        if recipe.tiled:
            _write_program(machine, plan_id, recipe.tiled)
        if recipe.foreign:
            machine.recording.row("_foreign", plan_id)
        if any(cost.traffic):
            machine.recording.row("_plan_traffic", plan_id, *cost.traffic)
        if len(machine.plans) >= _MOST_CACHED:
            machine.plans.clear()
        plan = machine.plans[key] = Plan(plan_id, name, recipe, cost, workspace_bytes)
    return plan


def new_work(machine: Machine, device: Device, plan: Plan, action: Action, signal: Signal | None) -> Work:
    cost = plan.cost
    resource = device.resources[cost.resource] if cost.resource else None
    work = Work(action, cost.duration_ns, resource, max(cost.units, 1))
    work.id = machine.recording.add("_launch", plan.id, signal and signal.id)
    work.plan, work.device, work.signal = plan, device, signal
    work.is_kernel = plan.recipe.kind == "kernel"
    return work


def work_on(
    machine: Machine,
    device: Device,
    plan: Plan,
    inputs: tuple[Operand | None, ...],
    outputs: tuple[Operand, ...],
    node: str | None = None,
    forward_stack_id: int | None = None,
    action: Action = Action.RUN,
) -> Work:
    """The launch that reads and writes these operands."""
    key = plan, device, inputs, outputs, node, forward_stack_id
    work = machine.launches.get(key)
    if work is None:
        work = new_work(machine, device, plan, action, None)
        if node or forward_stack_id:
            work.node, work.forward_stack_id = node, forward_stack_id
            machine.recording.row("_node", work.id, node, forward_stack_id)
        work.inputs, work.outputs, work.on_end = inputs, outputs, machine.take_effect
        work.demand = _demand(work)
        crossings = _crossings(machine, work) if len(machine.devices) > 1 and action == Action.RUN else []
        if crossings or (work.is_kernel and device.slowness != 1):
            work.pace = partial(_pace, machine, crossings)
        if machine.memory_checks:
            work.footprint = _footprint(work)
        for is_output, operands in enumerate((inputs, outputs)):
            for slot, operand in enumerate(operands):
                if operand:
                    _write_operand(machine, work.id, is_output, slot, operand)
        if len(machine.launches) >= _MOST_CACHED:
            machine.launches.clear()
        machine.launches[key] = work
    return work


def _crossings(machine: Machine, work: Work) -> list[tuple[int, int, int]]:
    """The (source, target, bytes) that it moves between devices."""
    inputs, outputs = (
        [(there.number, one.spec.size_bytes) for one in side if one and (there := machine.device_at(one.address or 0))]
        for side in (work.inputs, work.outputs)
    )
    here = work.device.number
    found = [(there, here, size) for there, size in inputs] + [(here, there, size) for there, size in outputs]
    if work.plan.recipe.kind == "copy":
        found = [(source, target, size) for source, size in inputs for target, _ in outputs]
    return [one for one in found if one[0] != one[1]]


def _pace(machine: Machine, crossings: list[tuple[int, int, int]], task: Task, duration_ns: int) -> int:
    """A kernel streams its remote operands while it computes. A copy's time comes on top of its start-up."""
    work, now_ns = work_of(task), machine.engine.now_ns
    arrived_ns = max((machine.fabric.carry(*one, now_ns, task.id) for one in crossings), default=now_ns) - now_ns
    for source, target, _ in crossings:
        if spec := machine.breaks_link(source, target, task):
            task.code, task.payload = Code.LINK_ERROR, link_fault(source, target, spec)
    if work.is_kernel:
        return max(round(duration_ns * work.device.slowness), arrived_ns)
    return machine.chip.costs.copy_latency_ns + arrived_ns


def link_fault(source: int, target: int, spec: str) -> KernelFault:
    return KernelFault(f"the link from device {source} to device {target} broke (injected by {spec})", injected=spec)


def _demand(work: Work) -> Demand:
    reads, writes = (
        [
            (operand.address, operand.size_bytes)
            for operand in side
            if operand and operand.address and operand.space == "device"
        ]
        for side in (work.inputs, work.outputs)
    )
    read_bytes, written_bytes, *cold = work.plan.cost.traffic
    return Demand(work.device.bus, reads, writes, read_bytes + written_bytes, *cold)


def _footprint(work: Work) -> Footprint:
    uses = []
    for position, operand in enumerate((*work.inputs, *work.outputs)):
        if operand and operand.address:
            uses += [(position, position >= len(work.inputs), *run) for run in operand.runs()]
    return Footprint(uses)


def _write_operand(machine: Machine, launch_id: int, is_output: int, slot: int, operand: Operand) -> None:
    spec = operand.spec
    blob_id = None if spec.constant is None else machine.recording.blob(spec.constant, budgeted=False)
    machine.recording.row(
        "_operand", launch_id, is_output, slot, spec.dtype, json.dumps(spec.shape), spec.format, operand.space,
        operand.address, operand.size_bytes, operand.pitch, blob_id, operand.strides and json.dumps(operand.strides),
    )  # fmt: skip


def control_work(
    machine: Machine, device: Device, kind: str, name: str, action: Action, signal: Signal | None = None
) -> Work:
    """A launch with no operands, which needs no core. The caller keeps it."""
    cost = Cost(None, 0, machine.chip.costs.control_task_ns)
    plan = plan_for(machine, (kind, name), lambda: (name, Recipe(kind, None, Problem((), {})), cost, 0))
    return new_work(machine, device, plan, action, signal)
