"""Launching operators: pick a kernel, validate, plan the workspace, then queue the task."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from npudbg.chips.cost import Cost, kernel_cost
from npudbg.chips.workload import describe
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels import registry
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import Foreign, Problem
from npudbg.kernels.tensors import Spec
from npudbg.kernels.tile import builtin, define, timing
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.kernels.tile.program import Program
from npudbg.runtime.ops import memory, pools, streams
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import HostThread, Stream
from npudbg.runtime.state.work import Plan, Work, plan_for, work_on

LAUNCH = "launches.launch"
"""The operation that a launch is recorded as. Its arguments are the stream's handle and the launch's id."""


class Request(NamedTuple):
    """An operator on tensors of known shapes. An omitted optional input is None."""

    op_type: str
    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec, ...]
    attrs: tuple[tuple[str, Any], ...]
    foreign: Foreign | None = None
    """A kernel that is not in the registry."""


def _program(machine: Machine, op_type: str, problem: Problem, cost: Cost) -> Program | None:
    """The instructions of a user's kernel, or of a built-in that is to run in tiles."""
    if tiling := registry.find(op_type).tiling:
        try:
            return define.specialise(machine.chip, problem, tiling(machine.chip, problem), is_built_in=False)
        except NpuError as error:
            raise NpuError(error.code, f"{op_type}: {error.message.removeprefix(op_type + ' ')}") from None
    if machine.options.fidelity == "fast" or cost.resource == "aicpu":
        return None
    return builtin.program_for(machine.chip, op_type, problem)


def _foreign_plan(machine: Machine, request: Request, saturates: bool) -> tuple[str, Recipe, Cost, int]:
    op_type, inputs, outputs, attrs, foreign = request
    work = describe(op_type, [spec for spec in inputs if spec], outputs)
    work = work._replace(core="aicpu") if foreign and foreign.on_aicpu else work
    recipe = Recipe("kernel", op_type, Problem(inputs, dict(attrs), outputs), saturates, None, foreign)
    return f"{op_type}_{work.dtype}" + "_aicpu" * (work.core == "aicpu"), recipe, kernel_cost(machine.chip, work), 0


def _new_plan(machine: Machine, request: Request, saturates: bool) -> tuple[str, Recipe, Cost, int]:
    op_type = request.op_type
    problem = registry.problem_for(op_type, request.inputs, dict(request.attrs), request.outputs)
    name, cost, workspace_bytes = registry.pick(machine.chip, op_type, problem)
    if foreign := registry.find(op_type).foreign:
        return _foreign_plan(machine, request._replace(foreign=foreign), saturates)
    program = _program(machine, op_type, problem, cost)
    if program is None:
        return name, Recipe("kernel", op_type, problem, saturates), cost, workspace_bytes
    cost, name = timing.price(machine.chip, op_type, program), f"{op_type}_{problem.input(0).dtype}_tiled"
    return name, Recipe("kernel", op_type, problem, saturates, TiledKernel(program)), cost, 0


def _stored_plan(machine: Machine, recipe: Recipe, name: str) -> tuple[str, Recipe, Cost, int]:
    assert recipe.tiled and recipe.op_type
    if machine.stored_cost:
        return name, recipe, *machine.stored_cost
    program = TiledKernel.decode(recipe.tiled.encode()).program  # A copy, since pricing changes it.
    program.capacities = define.capacities(machine.chip)
    cost = timing.price(machine.chip, recipe.op_type, program)
    return name, recipe._replace(tiled=TiledKernel(program)), cost, 0


def plan(machine: Machine, request: Request, saturates: bool) -> Plan:
    if stored := machine.stored_kernel:
        return plan_for(machine, stored[0].tiled, lambda: _stored_plan(machine, *stored))
    if request.foreign:
        return plan_for(machine, (request, saturates), lambda: _foreign_plan(machine, request, saturates))
    operator = registry.find(request.op_type)
    key = request, saturates, operator.tiling, operator.foreign  # A user's kernel can be registered anew.
    return plan_for(machine, key, lambda: _new_plan(machine, request, saturates))


def _operand(spec: Spec, place: Place, strides: tuple[int, ...] | None) -> Operand:
    if spec.constant is not None:
        return Operand(spec, "constant")
    return Operand(spec, "device", 0) if place.is_null else Operand(spec, place.space, place.address, None, strides)


def launch(
    machine: Machine, me: HostThread, stream_handle: int, request: Request, places: Sequence[Place],
    node: str | None = None, forward_stack_id: int | None = None, strides: Sequence[tuple[int, ...] | None] = (),
) -> tuple[Stream, Work, int] | None:  # fmt: skip
    """Queue the kernel on the places of its inputs, then its outputs.

    Returns what a repeat needs to skip all this, or None if a repeat cannot.
    """
    stream = streams.find(machine, me, stream_handle)
    planned = plan(machine, request, stream.saturates)
    foreign = planned.recipe.foreign
    if foreign and not request.foreign and request.op_type not in stream.context.kernels:
        raise NpuError(Code.OP_NOT_FOUND, f"{request.op_type} is from a library that this context has not loaded")
    specs, count = (*request.inputs, *request.outputs), len(request.inputs)
    given = zip(specs, places, strides or [None] * len(specs), strict=True)
    operands = [spec and _operand(spec, place, steps) for spec, place, steps in given]
    inputs, outputs = tuple(operands[:count]), tuple(filter(None, operands[count:]))
    work = work_on(machine, stream.context.device, planned, inputs, outputs, node, forward_stack_id)
    machine.note_operation(me, LAUNCH, (stream_handle, work.id))
    memory.reserve_workspace(machine, me, stream, planned.workspace_bytes)
    is_managed = pools.bring_to_device(machine, me, stream, operands)
    on_host = {i: places[i] for i, op in enumerate(operands) if op and op.space in ("pinned", "pageable")}
    streams.submit_with(machine, me, stream, work, on_host)
    is_special = on_host or stream.persistent or is_managed or foreign or work.device.has_framework
    return None if is_special else (stream, work, me.call.operation_id)
