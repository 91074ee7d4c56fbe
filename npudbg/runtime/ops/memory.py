"""Allocation of device and pinned memory."""

from typing import cast

from npudbg._core.allocator import BestFit, Pages
from npudbg._core.engine import Status
from npudbg._core.memory import PAGE_BYTES
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.checks import calls
from npudbg.runtime.ops import ledger
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import Allocation, Context, Device, HostThread, Pool, Stream
from npudbg.trace.rows import MemoryAction

_CACHE_BYTES_PER_NS = 16
_PAGES = (Pages.HUGE_FIRST, Pages.HUGE_ONLY, Pages.NORMAL_ONLY) * 2 + (Pages.GIANT,) * 2


def _pages(machine: Machine, size_bytes: int, policy: int, padded: bool) -> int:
    unknown = Pages.HUGE_FIRST if size_bytes >= PAGE_BYTES else Pages.NORMAL_ONLY
    pages = _PAGES[policy & 0xFF] if policy & 0xFF < len(_PAGES) else unknown
    if pages == Pages.GIANT and not machine.chip.features.huge_1g_pages:
        raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{machine.chip.name} has no 1 GiB pages")
    return pages | (0 if padded else Pages.UNPADDED)


def _settle(machine: Machine, me: HostThread, device: Device, wait: bool) -> None:
    """Reuse the freed blocks that other streams have finished with; with `wait`, all of them."""
    while wait and (busy := [task for _, tasks in device.deferred for task in tasks if task.status == Status.PENDING]):
        machine.gate.wait_task(me, busy[0])
    for entry in list(device.deferred):
        allocation, tasks = entry
        if all(task.status != Status.PENDING for task in tasks):
            device.deferred.remove(entry)
            action = MemoryAction.FREE
            ledger.note(
                machine, me, device, allocation.pool, action, allocation.address, allocation.size_bytes, allocation
            )
            ledger.settle(machine, me, allocation)


def _take(
    machine: Machine, me: HostThread, context: Context, pool: Pool, size_bytes: int, pages: int = Pages.HUGE_FIRST,
    purpose: str = "buffer", stream: Stream | None = None,
) -> Allocation:  # fmt: skip
    if size_bytes <= 0:
        raise NpuError(Code.INVALID_PARAM, f"cannot allocate {size_bytes} bytes")
    device = context.device
    injected = purpose == "buffer" and machine.refuses_allocation(device.number)
    for wait in () if injected else (False, True)[: 1 + bool(device.deferred)]:
        if device.deferred:
            _settle(machine, me, device, wait)
        if allocation := ledger.take(machine, me, context, pool, size_bytes, pages, purpose, stream):
            return allocation
    raise ledger.out_of_memory(machine, me, pool, size_bytes, stream, injected)


def give_back(machine: Machine, me: HostThread, allocation: Allocation) -> None:
    """Free it. If it is marked as used by other streams, its block waits for what they have queued."""
    tasks = [task for stream in allocation.users if (task := stream.tail())]
    ledger.end_life(machine, me, allocation, MemoryAction.DEFER if allocation.users else MemoryAction.FREE)
    if allocation.users and allocation.source:
        allocation.source.device.deferred.append((allocation, tasks))
    else:
        ledger.give_back(machine, me, allocation)


@operation("memory.allocate")
def allocate(
    machine: Machine, me: HostThread, size_bytes: int, policy: int, padded: bool, stream_handle: int = 0
) -> int:
    """The caching allocators keep a stream's blocks for that stream."""
    if size_bytes <= 0:
        raise NpuError(Code.INVALID_PARAM, f"cannot allocate {size_bytes} bytes")
    context, pages = machine.context_of(me), _pages(machine, size_bytes, policy, padded)
    stream = machine.handles.get(stream_handle, Stream) if stream_handle else None
    return _take(machine, me, context, context.device.main, size_bytes, pages, stream=stream).address


def _hand_to_framework(machine: Machine, allocation: Allocation) -> None:
    """It frees with no sync, and what it holds at the end is no leak."""
    allocation.is_frameworks = True
    machine.leaks.forget(allocation)


@operation("memory.allocate_cached")
def allocate_cached(machine: Machine, me: HostThread, size_bytes: int, stream_handle: int) -> int:
    """For a framework. Its allocator waits for the device whenever it gives a segment back."""
    context, epoch = machine.context_of(me), machine.engine.epoch
    stream = machine.handles.get(stream_handle, Stream) if stream_handle else context.default_stream
    try:
        allocation = _take(machine, me, context, context.device.main, size_bytes, stream=stream)
    finally:
        for other in list(context.streams.values()) if machine.engine.epoch != epoch else ():
            if last := other.tail():
                machine.gate.wait_task(me, last)
            me.learn((last or other).stamp())
    _hand_to_framework(machine, allocation)
    return allocation.address


@operation("memory.allocate_pinned_cached")
def allocate_pinned_cached(machine: Machine, me: HostThread, size_bytes: int) -> Place:
    place = allocate_pinned(machine, me, size_bytes)
    assert place.region and place.region.allocation
    _hand_to_framework(machine, place.region.allocation)
    return place


@operation("memory.allocate_for")
def allocate_for(machine: Machine, me: HostThread, size_bytes: int, purpose: str, name: str) -> int:
    """A model's weights or workspace."""
    context = machine.context_of(me)
    allocation = _take(machine, me, context, context.device.main, size_bytes, purpose=purpose)
    allocation.name = name
    ledger.write(machine, allocation)
    return allocation.address


@operation("memory.allocate_in")
def allocate_in(machine: Machine, me: HostThread, pool_name: str, size_bytes: int) -> int:
    """From `dvpp` or `managed`, each one contiguous range of its own."""
    context = machine.context_of(me)
    device = context.device
    if pool_name not in device.side_pools:
        device.side_pools[pool_name] = Pool(device, pool_name, BestFit(device.budget), caches=False)
    allocation = _take(machine, me, context, device.side_pools[pool_name], size_bytes, Pages.NORMAL_ONLY)
    if pool_name == "managed":
        device.managed[allocation.address], allocation.on_host = allocation, True
    return allocation.address


@operation("memory.free")
def free(machine: Machine, me: HostThread, place: Place, pool_name: str | None = None) -> None:
    if place.is_null:
        raise calls.bad_free(machine, me, "the pointer is null", is_error=False)
    address = place.address or 0
    device = machine.device_at(address) if place.space == "device" else None
    if device is None:
        why = f"the pointer leads to {place.space} host memory, not to the device"
        raise calls.bad_free(machine, me, why, place.region.allocation if place.region else None)
    allocation = device.allocations.get(address)
    if allocation is None and address in device.orphans:
        machine.leaks.closed(device.orphans.pop(address))
        return
    if allocation is None or allocation.is_runtimes:
        if earlier := next((old for old in reversed(device.freed) if old.address == address), None):
            raise calls.bad_free(machine, me, f"{address:#x} was already freed at {at(earlier.free_stack_id)}", earlier)
        around = next((a for a in device.allocations.values() if a.overlaps(address, address + 1)), None)
        raise calls.bad_free(machine, me, f"{address:#x} is not the start of an allocation", around)
    if allocation.source is not (device.side_pools.get(pool_name) if pool_name else device.main):
        why = f"{address:#x} is from the pool {allocation.pool}, which has its own call to free it"
        raise calls.bad_free(machine, me, why, allocation)
    give_back(machine, me, allocation)


@operation("memory.record_stream")
def record_stream(machine: Machine, me: HostThread, place: Place, stream_handle: int) -> None:
    stream = machine.handles.get(stream_handle, Stream) if stream_handle else machine.context_of(me).default_stream
    device = machine.device_at(place.address or 0)
    allocation = device and device.allocations.get(place.address or 0)
    if not allocation or allocation.source is not cast(Device, device).main:
        raise NpuError(Code.PARAM_INVALID, "the pointer is not the start of a live allocation of the main pool")
    is_own = allocation.context is stream.context and allocation.stream_key == (stream.id if stream.handle else 0)
    if not is_own and stream not in allocation.users:
        allocation.users.append(stream)


@operation("memory.empty_cache")
def empty_cache(machine: Machine, me: HostThread) -> None:
    device = machine.context_of(me).device
    _settle(machine, me, device, wait=True)
    device.main.allocator.trim()
    ledger.note_changes(machine, me, device.main)


def reserve_workspace(machine: Machine, me: HostThread, stream: Stream, size_bytes: int) -> None:
    """A stream's kernels run one by one, so they share one workspace, which only grows."""
    old, context = stream.workspace, stream.context
    if size_bytes > (old.size_bytes if old else 0):
        stream.workspace = _take(
            machine, me, context, context.device.main, size_bytes, purpose="workspace", stream=stream
        )
        stream.workspace.is_runtimes = True
        if old:
            give_back(machine, me, old)


@operation("memory.allocate_pinned")
def allocate_pinned(machine: Machine, me: HostThread, size_bytes: int) -> Place:
    if size_bytes <= 0:
        raise NpuError(Code.INVALID_PARAM, f"cannot allocate {size_bytes} bytes")
    machine.context_of(me)
    region, address, actual = machine.host_memory.map_pinned(size_bytes)
    ledger.note(machine, me, None, "pinned", MemoryAction.RESERVE, address, actual)
    region.allocation = ledger.begin_life(machine, me, None, "pinned", (address, actual), size_bytes)
    return Place("pinned", address, region.pointer, region)


@operation("memory.free_pinned")
def free_pinned(machine: Machine, me: HostThread, place: Place) -> None:
    if place.is_null:
        raise calls.bad_free(machine, me, "the pointer is null", is_error=False)
    region = place.region
    if region is None or region.allocation is None or place.pointer != region.pointer:
        device = machine.device_at(place.address or 0)
        meant = device.allocations.get(place.address or 0) if device else region.allocation if region else None
        raise calls.bad_free(machine, me, "the pointer is not the start of a pinned allocation", meant)
    allocation = region.allocation
    if region.freed:
        why = f"the pinned memory was already freed at {at(allocation.free_stack_id)}"
        raise calls.bad_free(machine, me, why, allocation)
    machine.host_memory.pinned_bytes -= allocation.actual_bytes
    ledger.end_life(machine, me, allocation)
    machine.host_memory.quarantine(region, allocation)
    ledger.note(machine, me, None, "pinned", MemoryAction.RELEASE, allocation.address, allocation.actual_bytes)


@operation("memory.usage")
def usage(machine: Machine, me: HostThread) -> tuple[int, int]:
    """Free and total bytes of the current device. What a pool caches is not free."""
    device = machine.context_of(me).device
    holes = [
        p.allocator.reserved_bytes - p.allocator.allocated_bytes
        for p in (device.main, *device.side_pools.values())
        if not p.caches
    ]
    return device.budget.capacity - device.budget.reserved_bytes + sum(holes), machine.chip.memory.size_bytes


def _mapped(machine: Machine, place: Place, size_bytes: int) -> tuple[Device, int]:
    address = place.address or 0
    device = machine.device_at(address) if place.space == "device" else None
    if device is None or device.memory.first_unmapped(address, size_bytes) is not None:
        raise NpuError(Code.PARAM_INVALID, f"the {size_bytes:,} bytes there are not mapped device memory")
    return device, address


@operation("memory.maintain_cache")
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
    if write and machine.memory_checks:
        machine.memory_checks.shadow.mark_written(address, address + size_bytes)
    offset = address - device.memory.base
    return memoryview(device.memory)[offset : offset + size_bytes]


def host_access(machine: Machine, me: HostThread, place: Place, size_bytes: int, write: bool) -> memoryview:
    """The bytes that the program reaches by following a pointer itself: to read now, or as a view to keep."""
    if place.space == "device" and machine.options.run_mode != "device":
        raise NpuError(
            Code.PARAM_INVALID,
            f"{place.address:#x} is device memory, which the host cannot read. Copy it to the host first, "
            "or pass --run-mode device if the program is meant for a board",
        )
    if machine.memory_checks and not write:
        machine.memory_checks.host_uses(me, place, size_bytes, write=False)
    return peek(machine, place, size_bytes, write)
