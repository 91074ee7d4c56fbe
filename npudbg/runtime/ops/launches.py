"""Launching operators: pick a kernel, validate, plan the workspace, then queue the task."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from msgspec import structs

from npudbg.chips.chip import Chip
from npudbg.chips.cost import Cost, kernel_cost
from npudbg.chips.workload import describe
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels import registry
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.media import operators as media
from npudbg.kernels.operator import Foreign, Problem
from npudbg.kernels.tensors import Spec
from npudbg.kernels.tile import builtin, define, timing
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.kernels.tile.program import Program
from npudbg.kernels.tile.tracer import capacities
from npudbg.runtime.device.plans import Draft, Plans, plan_for, work_on
from npudbg.runtime.ops import memory, pools, streams
from npudbg.runtime.ops.recorded import note_operation
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.remote import at_home_of
from npudbg.runtime.state.work import Plan, Work

LAUNCH = "launches.launch"
"""The operation that a launch is recorded as. Its arguments are the stream's handle and the launch's id."""
Repeat = tuple[Stream, Work, int]
"""All that the core needs to make a launch again: the stream, the work and the id of the operation."""


class Request(NamedTuple):
    """An operator on tensors of known shapes. An omitted optional input is None."""

    op_type: str
    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec, ...]
    attrs: tuple[tuple[str, Any], ...]
    foreign: Foreign | None = None
    """A kernel that is not in the registry."""
    core_limits: tuple[tuple[str, int], ...] = ()
    """The most cube or vector cores that it may use, where its stream has such a limit."""


def _list_instructions(tiling: Callable[[Chip, Problem], define.Tiling], chip: Chip, problem: Problem) -> Program:
    return define.specialise(chip, problem, tiling(chip, problem), is_built_in=False)


def _program(cluster: Cluster, op_type: str, problem: Problem, cost: Cost) -> Program | None:
    """Return the instructions of a user's kernel, or of a built-in one that is to run in tiles."""
    if tiling := registry.find(op_type).tiling:
        try:
            return cast(Program, at_home_of(tiling, _list_instructions, tiling, cluster.chip, problem))
        except NpuError as error:
            raise NpuError(error.code, f"{op_type}: {error.message.removeprefix(op_type + ' ')}") from None
    if cluster.options.fidelity == "fast" or cost.resource == "aicpu":
        return None
    return builtin.program_for(cluster.chip, op_type, problem)


def _limited_chip(cluster: Cluster, request: Request) -> Chip:
    chip = cluster.chip
    return (
        structs.replace(chip, cores=structs.replace(chip.cores, **dict(request.core_limits)))
        if request.core_limits
        else chip
    )


def _draft_foreign(cluster: Cluster, request: Request, saturates: bool) -> Draft:
    op_type, inputs, outputs, attrs, foreign, _ = request
    workload = describe(op_type, [spec for spec in inputs if spec], outputs, dict(attrs))
    if foreign and foreign.on_aicpu:
        workload = workload._replace(core="aicpu")
    name = f"{op_type}_{workload.dtype}"
    if workload.core == "aicpu":
        name += "_aicpu"
    recipe = Recipe("kernel", op_type, Problem(inputs, dict(attrs), outputs), saturates, None, foreign)
    if op_type in media.ENGINE_OF:
        return Draft(op_type, recipe, media.cost_of(cluster.chip, op_type, recipe.problem))
    return Draft(name, recipe, kernel_cost(_limited_chip(cluster, request), workload))


def _draft_registered(cluster: Cluster, request: Request, saturates: bool) -> Draft:
    op_type = request.op_type
    problem = registry.problem_for(op_type, request.inputs, dict(request.attrs), request.outputs)
    name, cost, workspace_bytes = registry.pick(_limited_chip(cluster, request), op_type, problem)
    if foreign := registry.find(op_type).foreign:
        return _draft_foreign(cluster, request._replace(foreign=foreign), saturates)
    program = _program(cluster, op_type, problem, cost)
    if program is None:
        return Draft(name, Recipe("kernel", op_type, problem, saturates), cost, workspace_bytes)
    cost, times = timing.price(cluster.chip, op_type, program)
    recipe = Recipe("kernel", op_type, problem, saturates, TiledKernel(program, times))
    return Draft(f"{op_type}_{problem.input(0).dtype}_tiled", recipe, cost)


def draft_stored(cluster: Cluster, recipe: Recipe, name: str, cost: Cost | None) -> Draft:
    """Draft a tiled kernel whose instructions come from the trace of a replay. With no cost, it is priced."""
    assert recipe.tiled is not None
    assert recipe.op_type is not None
    if cost:
        return Draft(name, recipe, cost)
    program = TiledKernel.decode(recipe.tiled.encode()).program  # A copy, since pricing changes it.
    program.capacities |= capacities(cluster.chip)
    cost, times = timing.price(cluster.chip, "elementwise" if program.is_native else recipe.op_type, program)
    return Draft(name, recipe._replace(tiled=TiledKernel(program, times)), cost)


def plan(cluster: Cluster, request: Request, saturates: bool) -> Plan:
    if stored := cluster.part(Plans).stored_kernel:
        recipe, name = stored
        cost, _ = cluster.part(Plans).stored_cost or (None, 0)
        return plan_for(cluster, recipe.tiled, lambda: draft_stored(cluster, recipe, name, cost))
    if request.foreign:
        return plan_for(cluster, (request, saturates), lambda: _draft_foreign(cluster, request, saturates))
    operator = registry.find(request.op_type)
    key = request, saturates, operator.tiling, operator.foreign  # A user's kernel can be registered anew.
    return plan_for(cluster, key, lambda: _draft_registered(cluster, request, saturates))


def _operand(spec: Spec | None, place: Place, strides: tuple[int, ...] | None) -> Operand | None:
    if spec is None:
        return None
    if spec.constant is not None:
        return Operand(spec, "constant")
    if place.is_null:
        return Operand(spec, "device", 0)
    return Operand(spec, place.space, place.address, None, strides)


def launch(
    me: HostThread,
    stream_handle: int,
    request: Request,
    places: Sequence[Place],
    node: str | None = None,
    forward_stack_id: int | None = None,
    strides: Sequence[tuple[int, ...] | None] = (),
) -> Repeat | None:
    """Queue the kernel on the places of its inputs and then its outputs.

    Return what a repeat needs to skip all this, or None if a repeat cannot.
    """
    stream = streams.find(me, stream_handle)
    share = stream.context.share
    planned = plan(me.cluster, request._replace(core_limits=stream.core_caps), stream.saturates)
    foreign = planned.recipe.foreign
    if foreign and not request.foreign and request.op_type not in stream.context.kernels:
        raise NpuError(Code.OP_NOT_FOUND, f"{request.op_type} is from a library that this context has not loaded")
    specs = (*request.inputs, *request.outputs)
    operands = [_operand(*given) for given in zip(specs, places, strides or [None] * len(specs), strict=True)]
    inputs = tuple(operands[: len(request.inputs)])
    outputs = tuple(filter(None, operands[len(request.inputs) :]))
    work = work_on(share, planned, inputs, outputs, node, forward_stack_id)
    note_operation(me, LAUNCH, (stream_handle, work.id))
    memory.reserve_workspace(me, stream, planned.workspace_bytes)
    is_managed = pools.bring_to_device(me, stream, operands)
    on_host = {at: places[at] for at, one in enumerate(operands) if one and one.space in ("pinned", "pageable")}
    streams.submit_with(me, stream, work, on_host)
    if on_host or stream.persistent or is_managed or foreign or share.has_framework:
        return None
    return stream, work, me.call.operation_id
