"""The end of a task: it reads its inputs and writes its outputs, or faults."""

import math
from collections.abc import Sequence
from typing import cast

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import fault_code
from npudbg.diagnosis.error_bits import MTE_BAD_ADDRESS
from npudbg.kernels import effects
from npudbg.kernels.effects import Operand
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import Array
from npudbg.runtime.checks import outcomes, pipes
from npudbg.runtime.device import nonfinite
from npudbg.runtime.state.host_memory import BadPointer, Place
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import Allocation, Device, Stream
from npudbg.runtime.state.work import Work, work_of
from npudbg.text import size


def take_effect(machine: Machine, task: Task) -> None:
    """`task.payload` holds the places of host operands, by their position among inputs and outputs."""
    if task.code:
        return
    if task.payload and machine.memory_checks:
        machine.memory_checks.flights.arrived(task)
    fault = machine.computed.pop(task.id) if task.id in machine.computed else _effect(machine, task)
    if fault:
        resource = None if "on_host" in fault.details else work_of(task).plan.cost.resource
        task.code, task.payload = fault_code(resource, timed_out="hangs" in fault.details), fault


def compute_at_launch(machine: Machine, task: Task) -> None:
    """Its time, its fault and its accesses still come when the device gets to it."""
    machine.computed[task.id] = _effect(machine, task)
    work_of(task).idle_at = -1


def too_large() -> KernelFault:
    return KernelFault("this machine has too little memory to compute it; try --timing-only", on_host=True)


def _effect(machine: Machine, task: Task) -> KernelFault | None:
    work = work_of(task)
    try:
        if work.checked_at != machine.engine.epoch:
            check_addresses(machine, work)
            work.checked_at = machine.engine.epoch
        if not machine.options.timing_only:
            machine.compute(task)
        elif tiled := work.plan.recipe.tiled:
            pipes.check(machine, task, tiled, None)
            if certain := tiled.certain_fault:
                return KernelFault(str(certain), **certain.details)
        elif not task.payload:
            work.idle_at = work.checked_at
    except KernelFault as fault:
        return fault.with_traceback(None)
    except MemoryError:
        return too_large()
    return None


def check_addresses(machine: Machine, work: Work) -> None:
    for position, operand in enumerate((*work.inputs, *work.outputs)):
        if operand is None or operand.space == "constant" or operand.size_bytes == 0:
            continue
        name = work.operand_name(position)
        if operand.space != "device":
            if work.is_kernel and machine.options.run_mode != "device":
                raise KernelFault(
                    f"{name} is {operand.space} host memory or a wild pointer, which a kernel cannot reach. "
                    "Copy it to the device, or pass --run-mode device if the program is meant for a board",
                    operand=name, error_bits=MTE_BAD_ADDRESS,
                )  # fmt: skip
            continue
        address = operand.address or 0
        owner = machine.device_at(address)
        if owner is None:
            raise KernelFault(f"{name} is a null pointer", operand=name, address=0, error_bits=MTE_BAD_ADDRESS)
        if work.is_kernel and owner is not work.device and owner.number not in work.device.peers:
            raise KernelFault(
                f"{name} is on device {owner.number}, to which device {work.device.number} has no peer access",
                operand=name, address=address, error_bits=MTE_BAD_ADDRESS,
            )  # fmt: skip
        bad = owner.memory.first_unmapped(address, operand.size_bytes)
        if bad is not None:
            nearest = _nearest(owner, address)
            raise KernelFault(
                f"{name} reaches the unmapped address {bad:#x}; {_against(machine, operand, nearest)}",
                operand=name, address=bad, allocation_id=nearest and nearest.id, error_bits=MTE_BAD_ADDRESS,
            )  # fmt: skip


def _nearest(device: Device, address: int) -> Allocation | None:
    """The allocation closest to the address: a live one before a freed one, and then the latest."""

    def distance(a: Allocation) -> int:
        return max(a.address - address, address - (a.address + a.size_bytes - 1), 0)

    return min((*device.allocations.values(), *reversed(device.freed)), key=distance, default=None)


def _against(machine: Machine, operand: Operand, nearest: Allocation | None) -> str:
    if nearest is None:
        return "nothing is allocated on that device"
    site, start = machine.recording.site, operand.address or 0
    buffer = f"the {size(nearest.size_bytes)} buffer allocated at {site(nearest.alloc_stack_id)}"
    end = nearest.address + nearest.size_bytes
    if nearest.free_ns is not None:
        buffer += f" and freed at {site(nearest.free_stack_id)}"
        if nearest.address <= start < end:
            return f"it lies in {buffer}"
    if start < nearest.address:
        return f"it starts {size(nearest.address - start)} before {buffer}"
    if start >= end:
        return f"it starts {size(start - end)} past the end of {buffer}"
    return f"its {size(operand.size_bytes)} run {size(start + operand.size_bytes - end)} past {buffer}"


def _view(machine: Machine, operand: Operand | None) -> Array | None:
    if operand is None or operand.space in ("pinned", "pageable"):
        return None
    if operand.space == "constant" or operand.size_bytes == 0:
        return operand.over(operand.spec.constant)
    memory = cast(Device, machine.device_at(operand.address or 0)).memory
    return operand.over(memory, (operand.address or 0) - memory.base)


def _with_host_views(
    work: Work, views: Sequence[Array | None], places: dict[int, Place], writable: bool
) -> list[Array | None]:
    arrays, operands = list(views), (*work.inputs, *work.outputs)
    for position, place in places.items():
        operand = cast(Operand, operands[position])
        try:
            size_bytes = operand.size_bytes
            arrays[position] = operand.over(
                size_bytes and place.view(size_bytes, writable or position >= len(work.inputs))
            )
        except BadPointer as error:
            name = work.operand_name(position)
            raise KernelFault(f"{name}: {error.message}", operand=name, error_bits=MTE_BAD_ADDRESS) from None
    return arrays


def _is_from_host(work: Work, operand: Operand) -> bool:
    if operand.space != "device":
        return operand.space != "constant"
    start = operand.address or 0
    return any(low < start + operand.size_bytes and start < high for low, high in work.device.exposed)


def _record_data(machine: Machine, task: Task, is_output: bool, slot: int, array: Array) -> None:
    for piece, blob_id in enumerate(machine.recording.pieces(effects.raw_bytes(array)) or ()):
        machine.recording.row("_task_data", task.id, is_output, slot, piece, blob_id)


def arrays_of(machine: Machine, task: Task, writable: bool = False) -> list[Array | None]:
    """Views of a task's inputs, then its outputs. Its addresses have been checked."""
    work = work_of(task)
    if work.views is None:
        work.views = [_view(machine, operand) for operand in (*work.inputs, *work.outputs)]
    return _with_host_views(work, work.views, task.payload, writable) if task.payload else work.views


def compute(machine: Machine, task: Task) -> None:
    work, arrays = work_of(task), arrays_of(machine, task)
    inputs, recipe = arrays[: len(work.inputs)], work.plan.recipe
    if task.payload or work.device.exposed:
        for slot, (operand, array) in enumerate(zip(work.inputs, inputs, strict=True)):
            if operand and array is not None and _is_from_host(work, operand):
                _record_data(machine, task, False, slot, array)

    if recipe.foreign and not work.device.has_framework:
        machine.recording.row("_task_input", task.id, effects.input_digest(inputs))
    targets = cast("list[Array]", arrays[len(work.inputs) :])
    may_crash = recipe.foreign and not (recipe.foreign.on_aicpu or work.device.has_framework)
    if may_crash:
        where = machine.recording.site(task.stack_id)
        machine.recording.meta("in_kernel", f"the kernel {recipe.op_type} of task {task.id}, launched at {where}")
    try:
        outputs, magnitude, overflowed, run = effects.evaluate(recipe, inputs, targets if recipe.is_users else ())
    finally:
        if may_crash:
            machine.recording.meta("in_kernel", "")
    if run:
        pipes.check(machine, task, run.kernel, run.offset_of)
    if work.change_outputs:
        outputs = [output.copy() for output in outputs]
        work.change_outputs(task, outputs)
        magnitude = magnitude if magnitude is None else effects.magnitude_of(recipe, outputs)
    if work.change_outputs or recipe.is_users:
        for slot, output in enumerate(outputs):
            _record_data(machine, task, True, slot, output)
    if magnitude is not None and not math.isfinite(magnitude):
        is_first = nonfinite.is_first(machine, work, inputs, outputs)
        magnitude = math.inf if is_first else math.nan
        if work.device.has_framework and not (is_first and nonfinite.is_suspect(work, outputs)):
            overflowed = 0
    if overflowed and recipe.kind == "kernel":
        outcomes.overflow(machine, task, inputs, overflowed)
        stream = cast(Stream, task.stream)
        stream.overflowed |= stream.overflow_switch
    task.digest, task.magnitude = effects.digest(recipe, outputs), effects.magnitude_bits(magnitude)
    _write(machine, task, targets, outputs)


def _write(machine: Machine, task: Task, targets: Sequence[Array], outputs: Sequence[Array]) -> None:
    work, checkpoints = work_of(task), machine.checkpoints
    recipe = work.plan.recipe
    for operand, target, output in zip(work.outputs, targets, outputs, strict=True):
        address = operand.address or 0
        if recipe.kind == "memset" and operand.space == "device":
            cast(Device, machine.device_at(address)).memory.fill(address, target.size, output[0])
        elif target is not output:
            target[...] = output
        if checkpoints.active and operand.space == "device" and target.size:
            stands_alone = recipe.kind == "memset" or (work.plan.name == "H2D" and operand.pitch is None)
            checkpoints.note_write(address, operand.size_bytes, task.id if stands_alone else None)
    if checkpoints.active:
        checkpoints.after(task, machine.engine.now_ns)
