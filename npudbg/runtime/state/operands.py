"""Checks the addresses of a task's operands, and gives arrays over their bytes."""

from collections.abc import Sequence
from typing import cast

from npudbg._core.engine import Task
from npudbg.diagnosis.error_bits import MTE_BAD_ADDRESS
from npudbg.kernels.effects import Operand
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import Array
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.devices import Device
from npudbg.runtime.state.host_memory import BadPointer, Place
from npudbg.runtime.state.objects import Allocation
from npudbg.runtime.state.work import Work, work_of
from npudbg.text import size


def _bad_address(message: str, operand: str, **details: object) -> KernelFault:
    return KernelFault(message, operand=operand, **details, error_bits=MTE_BAD_ADDRESS)


def check_addresses(cluster: Cluster, work: Work) -> None:
    """Raise the fault that the device gives if it cannot reach one of the operands."""
    epoch = cluster.engine.epoch
    for position, operand in enumerate(work.operands):
        if operand is None or operand.mapped_at == epoch or operand.space == "constant" or operand.size_bytes == 0:
            continue
        if operand.space == "device":
            _check_device_address(cluster, work, position, operand)
        elif work.is_kernel and cluster.options.run_mode != "device" and not work.share.process.shows_host_memory:
            name = work.operand_name(position)
            raise _bad_address(
                f"{name} is {operand.space} host memory or a wild pointer, which a kernel cannot reach. "
                "Copy it to the device, or pass --run-mode device if the program is meant for a board",
                name,
            )


def _check_device_address(cluster: Cluster, work: Work, position: int, operand: Operand) -> None:
    name = work.operand_name(position)
    address = operand.address or 0
    owner = cluster.device_at(address)
    if owner is None:
        raise _bad_address(f"{name} is a null pointer", name, address=0)
    if work.is_kernel and owner is not work.device and owner.number not in work.share.peers:
        why = f"{name} is on device {owner.number}, to which device {work.device.number} has no peer access"
        raise _bad_address(why, name, address=address)
    unmapped = owner.memory.first_unmapped(address, operand.size_bytes)
    if unmapped is not None:
        nearest = _nearest(owner, address)
        why = f"{name} reaches the unmapped address {unmapped:#x}; {_describe_miss(cluster, operand, nearest)}"
        raise _bad_address(why, name, address=unmapped, allocation_id=nearest.id if nearest else None)
    if owner is work.device:
        operand.mapped_at = cluster.engine.epoch


def _nearest(device: Device, address: int) -> Allocation | None:
    """Return the allocation closest to the address. On a tie a live one wins, and then the one freed last."""

    def distance(allocation: Allocation) -> int:
        return max(allocation.address - address, address - (allocation.end - 1), 0)

    return min((*device.allocations.values(), *reversed(device.freed)), key=distance, default=None)


def _describe_miss(cluster: Cluster, operand: Operand, nearest: Allocation | None) -> str:
    """Say where the operand lies, measured from the nearest allocation."""
    if nearest is None:
        return "nothing is allocated on that device"
    site = cluster.recording.site
    start = operand.address or 0
    buffer = f"the {size(nearest.size_bytes)} buffer allocated at {site(nearest.alloc_stack_id)}"
    if nearest.free_ns is not None:
        buffer += f" and freed at {site(nearest.free_stack_id)}"
        if nearest.address <= start < nearest.end:
            return f"it lies in {buffer}"
    if start < nearest.address:
        return f"it starts {size(nearest.address - start)} before {buffer}"
    if start >= nearest.end:
        return f"it starts {size(start - nearest.end)} past the end of {buffer}"
    return f"its {size(operand.size_bytes)} run {size(start + operand.size_bytes - nearest.end)} past {buffer}"


def arrays_of(cluster: Cluster, task: Task, writable: bool = False) -> list[Array | None]:
    """Return arrays over a task's inputs and then its outputs, whose addresses must have been checked."""
    work = work_of(task)
    views = work.views or views_of(cluster, work)
    return _with_host_views(work, views, task.payload, writable) if task.payload else views


def views_of(cluster: Cluster, work: Work) -> list[Array | None]:
    """Return arrays over a launch's operands, with None for those in host memory."""
    if work.views is None:
        work.views = [_view(cluster, operand) for operand in work.operands]
    return work.views


def _view(cluster: Cluster, operand: Operand | None) -> Array | None:
    if operand is None or operand.space in ("pinned", "pageable"):
        return None
    if operand.space == "constant" or operand.size_bytes == 0:
        return operand.over(operand.spec.constant)
    if operand.view is None:
        address = operand.address or 0
        memory = cast(Device, cluster.device_at(address)).memory
        operand.view = operand.over(memory.view(address, operand.size_bytes))
    return operand.view


def _with_host_views(
    work: Work, views: Sequence[Array | None], places: dict[int, Place], writable: bool
) -> list[Array | None]:
    arrays = list(views)
    operands = work.operands
    for position, place in places.items():
        operand = cast(Operand, operands[position])
        size_bytes = operand.size_bytes
        try:
            if size_bytes == 0:
                data = None
            elif writable or work.is_output(position):
                data = place.view(size_bytes, True)
            else:
                data = place.source_bytes(size_bytes)
        except BadPointer as error:
            name = work.operand_name(position)
            raise _bad_address(f"{name}: {error.message}", name) from None
        arrays[position] = operand.over(data)
    return arrays
