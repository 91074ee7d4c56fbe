"""Makes plans and launches. Each is made and recorded once, however often it runs."""

import json
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

from npudbg._core.engine import Action, Task
from npudbg._core.traffic import Demand
from npudbg.chips.card_names import card_kernel
from npudbg.chips.cost import Cost
from npudbg.diagnosis.codes import Code
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import Problem
from npudbg.kernels.pytorch import calls
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.runtime.device import rows_in_use
from npudbg.runtime.device.execution import executor_of
from npudbg.runtime.device.injection import injector_of
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.devices import DeviceShare
from npudbg.runtime.state.objects import Signal
from npudbg.runtime.state.work import Plan, Work, work_of
from npudbg.trace import records
from npudbg.trace.recording import Recording

_MOST_CACHED = 100_000


class Draft(NamedTuple):
    """A plan that has no id yet."""

    name: str
    recipe: Recipe
    cost: Cost
    workspace_bytes: int = 0


class Crossing(NamedTuple):
    """Bytes that a task moves from one device to another."""

    source: int
    target: int
    size_bytes: int


class Plans:
    """The plans and launches of a cluster."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self.launches: dict[Hashable, Work] = {}
        self.stored_cost: tuple[Cost, int] | None = None
        """Set by a replay: the cost and the workspace bytes that the next new plan had in the trace."""
        self.stored_kernel: tuple[Recipe, str] | None = None
        """Set by a replay: the recipe and the name that the next launch had in the trace, if it was tiled."""
        self.stored_listing: Callable[[Task], Work] | None = None
        """Set by a replay: gives the task of an Ascend C kernel the launch that it had in the trace."""


def plan_for(cluster: Cluster, key: Hashable, make: Callable[[], Draft]) -> Plan:
    """Return the plan that is known by this key. `make` drafts it if it is new."""
    known = cluster.part(Plans)
    plan = known.plans.get(key)
    if plan is None:
        name, recipe, cost, workspace_bytes = make()
        if known.stored_cost and recipe.problem.outputs:
            cost, workspace_bytes = known.stored_cost
        plan = Plan(cluster.recording.next_id(records.Plan), name, recipe, cost, workspace_bytes)
        _write_plan(cluster.recording, plan)
        if len(known.plans) >= _MOST_CACHED:
            known.plans.clear()
        known.plans[key] = plan
    return plan


def _write_plan(recording: Recording, plan: Plan) -> None:
    recipe = plan.recipe
    cost = plan.cost
    row = records.Plan(
        plan.id,
        recipe.kind,
        plan.name,
        recipe.op_type,
        json.dumps(recipe.problem.attrs),
        cost.resource,
        cost.units,
        cost.duration_ns,
        plan.workspace_bytes,
        recipe.saturates,
    )
    recording.write(row)
    problem = recipe.problem
    if card := card_kernel(recipe.op_type or "", len(problem.inputs), len(problem.outputs)):
        recording.write(records.CardKernel(plan.id, *card))
    for metric, counter in cost.counters.items():
        recording.write(records.PlanCounter(plan.id, metric, *counter))
    if recipe.tiled:
        _write_program(recording, plan.id, recipe.tiled)
    if recipe.foreign:
        call = recipe.foreign.call
        recording.write(records.ForeignPlan(plan.id, calls.encode(call).decode() if call else None))
    if any(cost.traffic):
        recording.write(records.PlanTraffic(plan.id, *cost.traffic))


def _write_program(recording: Recording, plan_id: int, kernel: TiledKernel) -> None:
    recording.write(records.Program(plan_id, recording.blob(kernel.encode(), budgeted=False)))
    for file, line in dict.fromkeys(site[:2] for site in kernel.program.sites):
        recording.write(records.ProgramLine(line, file, plan_id))
        if not kernel.program.is_built_in:
            recording.keep_source(file)


def new_work(share: DeviceShare, plan: Plan, action: Action, signal: Signal | None = None) -> Work:
    """Return a new launch of the plan, with no operands."""
    recording = share.process.cluster.recording
    cost = plan.cost
    resource = share.device.resources[cost.resource] if cost.resource else None
    work = Work(action, cost.duration_ns, resource, max(cost.units, 1))
    work.id = recording.next_id(records.Launch)
    work.plan = plan
    work.share = share
    work.device = share.device
    work.signal = signal
    work.is_kernel = plan.recipe.kind == "kernel"
    recording.write(records.Launch(work.id, plan.id, signal.id if signal else None))
    return work


def control_work(share: DeviceShare, kind: str, name: str, action: Action, signal: Signal | None = None) -> Work:
    """Return a new launch that has no operands and needs no core. The caller keeps it for its repeats."""
    cluster = share.process.cluster
    cost = Cost(None, 0, cluster.chip.costs.control_task_ns)
    plan = plan_for(cluster, (kind, name), lambda: Draft(name, Recipe(kind, None, Problem((), {})), cost))
    return new_work(share, plan, action, signal)


def work_on(
    share: DeviceShare,
    plan: Plan,
    inputs: tuple[Operand | None, ...],
    outputs: tuple[Operand, ...],
    node: str | None = None,
    forward_stack_id: int | None = None,
    action: Action = Action.RUN,
) -> Work:
    """Return the launch of the plan that reads and writes these operands."""
    launches = share.process.cluster.part(Plans).launches
    key = plan, share, inputs, outputs, node, forward_stack_id
    work = launches.get(key)
    if work is None:
        if len(launches) >= _MOST_CACHED:
            launches.clear()
        work = launches[key] = new_work_on(share, plan, inputs, outputs, node, forward_stack_id, action)
    return work


def new_work_on(
    share: DeviceShare,
    plan: Plan,
    inputs: tuple[Operand | None, ...],
    outputs: tuple[Operand, ...],
    node: str | None,
    forward_stack_id: int | None,
    action: Action = Action.RUN,
) -> Work:
    """Return a new launch of the plan on these operands. The caller keeps it for its repeats."""
    cluster = share.process.cluster
    work = new_work(share, plan, action)
    work.inputs = inputs
    work.outputs = outputs
    if node or forward_stack_id:
        work.node = node
        work.forward_stack_id = forward_stack_id
        cluster.recording.write(records.Node(work.id, node, forward_stack_id))
    _set_behaviour(cluster, work)
    cluster.observer.work_created(work)
    _write_operands(cluster.recording, work)
    return work


def _set_behaviour(cluster: Cluster, work: Work) -> None:
    """Tell the engine what the launch's tasks do when they start and end."""
    work.on_end = executor_of(cluster).take_effect
    work.demand = _demand(work)
    can_cross = len(cluster.devices) > 1 and work.action == Action.RUN
    crossings = _crossings(cluster, work) if can_cross else []
    deciding = None if cluster.options.timing_only else rows_in_use.deciding_input(work.plan)
    if crossings or deciding or (work.is_kernel and work.device.slowness != 1):
        work.pace = partial(_pace, cluster, crossings, deciding)


def _demand(work: Work) -> Demand:
    """Return the launch's demand on its device's memory bandwidth."""
    reads, writes = (
        [(one.address, one.size_bytes) for one in side if one and one.address and one.space == "device"]
        for side in (work.inputs, work.outputs)
    )
    read_bytes, written_bytes, *cold = work.plan.cost.traffic
    return Demand(work.device.bus, reads, writes, read_bytes + written_bytes, *cold)


def _crossings(cluster: Cluster, work: Work) -> list[Crossing]:
    inputs, outputs = (
        [(there.number, one.spec.size_bytes) for one in side if one and (there := cluster.device_at(one.address or 0))]
        for side in (work.inputs, work.outputs)
    )
    if work.plan.recipe.kind == "copy":
        found = [Crossing(source, target, size) for source, size in inputs for target, _ in outputs]
    else:
        here = work.device.number
        found = [Crossing(there, here, size) for there, size in inputs]
        found += [Crossing(here, there, size) for there, size in outputs]
    return [one for one in found if one.source != one.target]


def _pace(
    cluster: Cluster, crossings: list[Crossing], deciding: tuple[str, int] | None, task: Task, duration_ns: int
) -> int:
    """Return how long a starting task takes on a slow device, with operands on other devices, or on a few rows.

    A kernel streams its remote operands while it computes. A copy's time comes on top of its start-up.
    """
    work = work_of(task)
    if deciding:
        duration_ns = max(round(duration_ns * rows_in_use.share_of_the_most(cluster, work, *deciding)), 1)
    now_ns = cluster.engine.now_ns
    arrived_ns = max((cluster.fabric.carry(*one, now_ns, task.id) for one in crossings), default=now_ns)
    for source, target, _ in crossings:
        if fault := injector_of(cluster).link_fault(source, target, task):
            task.code = Code.LINK_ERROR
            task.payload = fault
    if work.is_kernel:
        return max(round(duration_ns * work.device.slowness), arrived_ns - now_ns)
    return cluster.chip.costs.copy_latency_ns + arrived_ns - now_ns


def _write_operands(recording: Recording, work: Work) -> None:
    """Write the rows of `records.Operand`, all in one record, since an optimiser's launch has hundreds."""
    values: list[object] = []
    for is_output, operands in ((False, work.inputs), (True, work.outputs)):
        for slot, operand in enumerate(operands):
            if operand is not None:
                constant = operand.spec.constant
                blob_id = None if constant is None else recording.blob(constant, budgeted=False)
                values += work.id, is_output, slot, *operand.columns
                values.insert(-1, blob_id)
    if values:
        recording.write_many(records.Operand, values)
