"""Allocation of device and pinned memory."""

from npudbg._core.memory import PAGE_BYTES
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.host_memory import Place
from npudbg.runtime.machine import Machine, operation
from npudbg.runtime.objects import Allocation, Context, Device, HostThread, Stream
from npudbg.text import size

_ALIGNMENT = 64
_CACHE_BYTES_PER_NS = 16


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _block_sizes(machine: Machine, size_bytes: int, policy: int, padded: bool) -> list[int]:
    """The sizes that the page policy would take, in the order it tries them."""
    normal = _round_up(_round_up(size_bytes, 32) + 32 * padded, _ALIGNMENT)
    huge = _round_up(normal, PAGE_BYTES)
    pages = policy & 0xFF
    if pages in (6, 7):
        if not machine.chip.features.huge_1g_pages:
            raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{machine.chip.name} has no 1 GiB pages")
        return [_round_up(size_bytes, 1 << 30)]
    if pages in (1, 4):
        return [huge]
    if pages in (2, 5):
        return [normal]
    wants_huge = size_bytes > 1 << 20 if pages in (0, 3) else size_bytes >= PAGE_BYTES
    return [huge, normal] if wants_huge else [normal]


def _event(
    machine: Machine, me: HostThread, device: Device | None, action: str, address: int | None, size_bytes: int,
    allocation_id: int | None = None,
) -> None:  # fmt: skip
    total = device.allocator.allocated_bytes if device else machine.host_memory.pinned_bytes
    where = (device.number, "hbm") if device else (None, "pinned")
    machine.recording.add(
        "_memory_event",
        me.clock_ns,
        *where,
        action,
        address,
        size_bytes,
        allocation_id,
        me.call.stack_id,
        total,
    )


def _write(machine: Machine, me: HostThread, device: Device | None, a: Allocation) -> None:
    machine.recording.row(
        "_allocation", a.id, a.device, a.pool, a.address, a.size_bytes, a.actual_bytes,
        a.context and a.context.id, a.purpose, a.alloc_ns, a.alloc_stack_id, a.free_ns, a.free_stack_id,
        a.alloc_call_id, a.free_call_id,
    )  # fmt: skip
    _event(machine, me, device, "alloc" if a.free_ns is None else "free", a.address, a.size_bytes, a.id)


def _take(
    machine: Machine, me: HostThread, context: Context, size_bytes: int, blocks: list[int], purpose: str
) -> Allocation:
    device = context.device
    injected = purpose == "buffer" and machine.refuses_allocation(device.number)
    for actual in [] if injected else blocks:
        address = device.allocator.allocate(actual) if actual <= device.memory.size else None
        if address is not None:
            break
    else:
        _event(machine, me, device, "oom", None, min(size_bytes, (1 << 63) - 1))
        machine.on_pause_point("oom")
        free = device.memory.size - device.allocator.allocated_bytes
        raise NpuError(
            Code.MEMORY_ALLOCATION,
            f"device {device.number} is out of memory: {size(size_bytes)} requested, {size(free)} free of "
            f"{size(device.memory.size)}, largest free block {size(device.allocator.largest_free_bytes)}"
            + " (injected)"
            * injected,
        )
    for start, length in device.memory.map(address, actual):
        _event(machine, me, device, "reserve", start, length)
    allocation = Allocation(
        machine.recording.new_id("_allocation"), device.number, "hbm", address, size_bytes, actual, context,
        purpose, me.clock_ns, me.call.stack_id, me.call.id,
    )  # fmt: skip
    device.allocations[address] = context.allocations[address] = allocation
    device.orphans.discard(address)
    _write(machine, me, device, allocation)
    return allocation


def _mark_freed(me: HostThread, allocation: Allocation) -> None:
    allocation.free_ns, allocation.free_stack_id = me.clock_ns, me.call.stack_id
    allocation.free_call_id = me.call.id


def give_back(machine: Machine, me: HostThread, allocation: Allocation) -> None:
    assert allocation.context is not None
    device, address = allocation.context.device, allocation.address
    del device.allocations[address], allocation.context.allocations[address]
    device.allocator.release(address)
    _mark_freed(me, allocation)
    device.freed.append(allocation)
    _write(machine, me, device, allocation)
    for start, length in device.memory.unmap(address, allocation.actual_bytes):
        _event(machine, me, device, "release", start, length)
        machine.engine.epoch += 1


@operation
def allocate(machine: Machine, me: HostThread, size_bytes: int, policy: int, padded: bool) -> int:
    if size_bytes <= 0:
        raise NpuError(Code.INVALID_PARAM, f"cannot allocate {size_bytes} bytes")
    context = machine.context_of(me)
    return _take(machine, me, context, size_bytes, _block_sizes(machine, size_bytes, policy, padded), "buffer").address


@operation
def free(machine: Machine, me: HostThread, place: Place) -> None:
    if place.is_null:
        raise NpuError(Code.INVALID_PARAM, "cannot free a null pointer")
    address = place.address or 0
    device = machine.device_at(address) if place.space == "device" else None
    if device is None:
        raise NpuError(Code.PARAM_INVALID, f"the pointer leads to {place.space} host memory, not to the device")
    allocation = device.allocations.get(address)
    if allocation and allocation.purpose != "workspace":
        give_back(machine, me, allocation)
    elif address in device.orphans:
        device.orphans.remove(address)
    else:
        earlier = next((old for old in reversed(device.freed) if old.address == address), None)
        why = f"was already freed at {machine.recording.site(earlier.free_stack_id)}" if earlier else ""
        raise NpuError(Code.PARAM_INVALID, f"{address:#x} {why or 'is not the start of an allocation'}")


def reserve_workspace(machine: Machine, me: HostThread, stream: Stream, size_bytes: int) -> None:
    """A stream's kernels run one by one, so they share one workspace, which only grows."""
    old = stream.workspace
    if size_bytes > (old.size_bytes if old else 0):
        blocks = _block_sizes(machine, size_bytes, 0, padded=True)
        stream.workspace = _take(machine, me, stream.context, size_bytes, blocks, "workspace")
        if old:
            give_back(machine, me, old)


@operation
def allocate_pinned(machine: Machine, me: HostThread, size_bytes: int) -> Place:
    if size_bytes <= 0:
        raise NpuError(Code.INVALID_PARAM, f"cannot allocate {size_bytes} bytes")
    machine.context_of(me)
    region, address, actual = machine.host_memory.map_pinned(size_bytes)
    region.allocation = Allocation(
        machine.recording.new_id("_allocation"), None, "pinned", address, size_bytes, actual, None, "buffer",
        me.clock_ns, me.call.stack_id, me.call.id,
    )  # fmt: skip
    _write(machine, me, None, region.allocation)
    return Place("pinned", address, region.pointer, region)


@operation
def free_pinned(machine: Machine, me: HostThread, place: Place) -> None:
    if place.is_null:
        raise NpuError(Code.INVALID_PARAM, "cannot free a null pointer")
    region = place.region
    if region is None or region.allocation is None or place.pointer != region.pointer:
        raise NpuError(Code.PARAM_INVALID, "the pointer is not the start of a pinned allocation")
    allocation = region.allocation
    if region.freed:
        site = machine.recording.site(allocation.free_stack_id)
        raise NpuError(Code.PARAM_INVALID, f"the pinned memory was already freed at {site}")
    _mark_freed(me, allocation)
    machine.host_memory.quarantine(region, allocation)
    _write(machine, me, None, allocation)


@operation
def usage(machine: Machine, me: HostThread) -> tuple[int, int]:
    """Free and total bytes of the current device."""
    device = machine.context_of(me).device
    return device.memory.size - device.allocator.allocated_bytes, device.memory.size


def _mapped(machine: Machine, place: Place, size_bytes: int) -> tuple[Device, int]:
    address = place.address or 0
    device = machine.device_at(address) if place.space == "device" else None
    if device is None or device.memory.first_unmapped(address, size_bytes) is not None:
        raise NpuError(Code.PARAM_INVALID, f"the {size_bytes:,} bytes there are not mapped device memory")
    return device, address


@operation
def maintain_cache(machine: Machine, me: HostThread, place: Place, size_bytes: int) -> None:
    """A flush or an invalidation. Simulated memory is coherent, so it is only checked and timed."""
    if place.is_null or size_bytes == 0:
        raise NpuError(Code.INVALID_PARAM, "the pointer is null or the size is 0")
    machine.context_of(me)
    _mapped(machine, place, size_bytes)
    machine.gate.spend(me, size_bytes // _CACHE_BYTES_PER_NS)


def peek(machine: Machine, place: Place, size_bytes: int, write: bool = False) -> memoryview:
    """The bytes at a place as they are now, wherever it is."""
    if place.space != "device":
        return place.view(size_bytes, write)
    device, address = _mapped(machine, place, size_bytes)
    if write and (address, address + size_bytes) not in device.exposed:
        device.exposed.append((address, address + size_bytes))
    offset = address - device.memory.base
    return memoryview(device.memory)[offset : offset + size_bytes]


def host_access(machine: Machine, place: Place, size_bytes: int, write: bool) -> memoryview:
    """The bytes that the program reaches by following a pointer itself."""
    if place.space == "device" and machine.options.run_mode != "device":
        raise NpuError(
            Code.PARAM_INVALID,
            f"{place.address:#x} is device memory, which the host cannot read. Copy it to the host first, "
            "or pass --run-mode device if the program is meant for a board",
        )
    return peek(machine, place, size_bytes, write)
