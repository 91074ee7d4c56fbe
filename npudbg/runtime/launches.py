"""Launching operators: pick a kernel, validate, plan the workspace, then queue the task."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from npudbg.chips.cost import Cost
from npudbg.kernels import registry
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.tensors import Spec
from npudbg.runtime import memory, pools, streams
from npudbg.runtime.host_memory import Place
from npudbg.runtime.machine import Machine
from npudbg.runtime.objects import HostThread, Stream
from npudbg.runtime.work import Plan, Work, plan_for, work_on

LAUNCH = "launches.launch"
"""The operation that a launch is recorded as. Its arguments are the stream's handle and the launch's id."""


class Request(NamedTuple):
    """An operator on tensors of known shapes. An omitted optional input is None."""

    op_type: str
    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec, ...]
    attrs: tuple[tuple[str, Any], ...]


def plan(machine: Machine, request: Request, saturates: bool) -> Plan:
    def make() -> tuple[str, Recipe, Cost, int]:
        problem = registry.problem_for(request.op_type, request.inputs, dict(request.attrs), request.outputs)
        kernel = registry.pick(machine.chip, request.op_type, problem)
        return (
            kernel.name,
            Recipe("kernel", request.op_type, problem, saturates),
            kernel.cost,
            kernel.workspace_bytes,
        )

    return plan_for(machine, (request, saturates), make)


def _operand(spec: Spec, place: Place) -> Operand:
    if spec.constant is not None:
        return Operand(spec, "constant")
    return Operand(spec, "device", 0) if place.is_null else Operand(spec, place.space, place.address)


def launch(
    machine: Machine, me: HostThread, stream_handle: int, request: Request, places: Sequence[Place]
) -> tuple[Stream, Work, int] | None:
    """Queue the kernel on the places of its inputs, then its outputs.

    Returns what a repeat needs to skip all this, or None if a repeat cannot.
    """
    stream = streams.find(machine, me, stream_handle)
    planned = plan(machine, request, stream.saturates)
    operands = [
        spec and _operand(spec, at) for spec, at in zip((*request.inputs, *request.outputs), places, strict=True)
    ]
    count = len(request.inputs)
    work = work_on(
        machine,
        stream.context.device,
        planned,
        tuple(operands[:count]),
        tuple(filter(None, operands[count:])),
    )
    me.call.operation_id = machine.recording.operation(LAUNCH, (stream_handle, work.id))
    memory.reserve_workspace(machine, me, stream, planned.workspace_bytes)
    is_managed = pools.bring_to_device(machine, me, stream, operands)
    task = streams.submit(machine, me, stream, work)
    task.payload = {i: places[i] for i, op in enumerate(operands) if op and op.space in ("pinned", "pageable")}
    if task.payload and machine.memory_checks:
        machine.memory_checks.flights.submitted(task)
    return None if task.payload or stream.persistent or is_managed else (stream, work, me.call.operation_id)
