"""Allocation of device and pinned memory."""

from npudbg._core.allocator import BestFit, Pages
from npudbg._core.engine import Status, Task
from npudbg._core.memory import PAGE_BYTES
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.device.injection import injector_of
from npudbg.runtime.ops import ledger
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.devices import Device, DeviceShare, Pool
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.objects import Allocation, Context, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.trace.rows import MemoryAction

_CACHE_BYTES_PER_NS = 16
_PAGES_BY_POLICY = (Pages.HUGE_FIRST, Pages.HUGE_ONLY, Pages.NORMAL_ONLY) * 2 + (Pages.GIANT,) * 2
"""By the low byte of malloc's policy: the three plain ones, the same for peer access, and two for 1 GiB pages."""


def _check_size(size_bytes: int) -> None:
    if size_bytes <= 0:
        raise NpuError(Code.INVALID_PARAM, f"cannot allocate {size_bytes} bytes")


def _pages(me: HostThread, size_bytes: int, policy: int, padded: bool) -> int:
    chip = me.cluster.chip
    if policy & 0xFF < len(_PAGES_BY_POLICY):
        pages = _PAGES_BY_POLICY[policy & 0xFF]
    else:
        pages = Pages.HUGE_FIRST if size_bytes >= PAGE_BYTES else Pages.NORMAL_ONLY
    if pages == Pages.GIANT and not chip.features.huge_1g_pages:
        raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{chip.name} has no 1 GiB pages")
    return pages if padded else pages | Pages.UNPADDED


def _unfinished(tasks: list[Task]) -> list[Task]:
    return [task for task in tasks if task.status == Status.PENDING]


def _reclaim_finished(me: HostThread, share: DeviceShare) -> None:
    """Reuse the freed blocks that other streams have finished with."""
    for allocation, tasks in list(share.deferred):
        if not _unfinished(tasks):
            share.deferred.remove((allocation, tasks))
            ledger.note_block(me, allocation, MemoryAction.FREE)
            ledger.settle(me, allocation)


def _reclaim_all(me: HostThread, share: DeviceShare) -> None:
    """Wait for the streams that still use freed blocks, and reuse those blocks."""
    while busy := [task for _, tasks in share.deferred for task in _unfinished(tasks)]:
        me.cluster.gate.wait_task(me, busy[0])
    _reclaim_finished(me, share)


def _take(
    me: HostThread,
    context: Context,
    pool: Pool,
    size_bytes: int,
    pages: int = Pages.HUGE_FIRST,
    purpose: str = "buffer",
    stream: Stream | None = None,
) -> Allocation:
    _check_size(size_bytes)
    share = context.share
    if purpose == "buffer" and injector_of(me.cluster).refuses_allocation(share):
        raise ledger.out_of_memory(me, pool, size_bytes, stream, injected=True)
    private = share.private_pools
    key = private.key_for(me, stream) if private.routes and stream else None
    had_deferred = bool(share.deferred) and not private.is_capturing  # Captured users of a block have yet to run.
    if had_deferred:
        _reclaim_finished(me, share)
    allocation = ledger.take(me, context, pool, size_bytes, pages, purpose, stream, key)
    if allocation is None and had_deferred:
        _reclaim_all(me, share)
        allocation = ledger.take(me, context, pool, size_bytes, pages, purpose, stream, key)
    for lender in private.lenders:
        if allocation is None and stream and (key := private.keys.get((lender, stream.key))):
            allocation = ledger.take(me, context, pool, size_bytes, pages, purpose, stream, key)
    if allocation is None:
        raise ledger.out_of_memory(me, pool, size_bytes, stream, injected=False)
    return allocation


def give_back(me: HostThread, allocation: Allocation) -> None:
    """Free the allocation. If it is marked as used by other streams, its block waits for what they have queued."""
    if allocation.users and allocation.source:
        tasks = [task for stream in allocation.users if (task := stream.tail())]
        ledger.end_life(me, allocation, MemoryAction.DEFER)
        allocation.source.share.deferred.append((allocation, tasks))
    else:
        ledger.end_life(me, allocation)
        ledger.give_back(me, allocation)


@operation("memory.allocate")
def allocate(me: HostThread, size_bytes: int, policy: int, padded: bool, stream_handle: int = 0) -> int:
    """Return the address of a new buffer. The caching allocators keep a stream's blocks for that stream."""
    _check_size(size_bytes)
    context = me.require_context()
    pages = _pages(me, size_bytes, policy, padded)
    stream = me.process.handles.get(stream_handle, Stream) if stream_handle else None
    return _take(me, context, context.share.main, size_bytes, pages, stream=stream).address


def _hand_to_framework(me: HostThread, allocation: Allocation) -> None:
    """A framework frees with no sync, and what it holds at the end is no leak."""
    allocation.is_frameworks = True
    me.cluster.observer.taken_over(allocation)


@operation("memory.allocate_cached")
def allocate_cached(me: HostThread, size_bytes: int, stream_handle: int) -> int:
    """Allocate for a framework, whose allocator waits for the device whenever it gives a segment back."""
    context = me.require_context()
    epoch = me.cluster.engine.epoch
    stream = me.process.handles.get(stream_handle, Stream) if stream_handle else context.default_stream
    try:
        allocation = _take(me, context, context.share.main, size_bytes, stream=stream)
    finally:
        if me.cluster.engine.epoch != epoch:
            for other in list(context.streams.values()):
                if last := other.tail():
                    me.cluster.gate.wait_task(me, last)
                me.learn((last or other).stamp())
    _hand_to_framework(me, allocation)
    return allocation.address


@operation("memory.allocate_pinned_cached")
def allocate_pinned_cached(me: HostThread, size_bytes: int) -> Place:
    """Allocate pinned memory for a framework."""
    place = allocate_pinned(me, size_bytes)
    assert place.pinned_allocation is not None
    _hand_to_framework(me, place.pinned_allocation)
    return place


@operation("memory.allocate_for")
def allocate_for(me: HostThread, size_bytes: int, purpose: str, name: str) -> int:
    """Allocate a model's weights or workspace."""
    context = me.require_context()
    allocation = _take(me, context, context.share.main, size_bytes, purpose=purpose)
    allocation.name = name
    ledger.write(me, allocation)
    return allocation.address


@operation("memory.allocate_in")
def allocate_in(me: HostThread, pool_name: str, size_bytes: int, alignment: int = 0) -> int:
    """Allocate from `dvpp` or `managed`. Each of those pools is one contiguous range of its own.

    The first allocation from a pool sets the alignment of all.
    """
    context = me.require_context()
    share = context.share
    if pool_name not in share.side_pools:
        share.side_pools[pool_name] = Pool(share, pool_name, BestFit(share.device.budget), False, alignment)
    allocation = _take(me, context, share.side_pools[pool_name], size_bytes, Pages.NORMAL_ONLY)
    if pool_name == "managed":
        share.managed[allocation.address] = allocation
        allocation.on_host = True
    return allocation.address


def _refuse_null(me: HostThread, place: Place) -> None:
    if place.is_null:
        me.cluster.observer.bad_free(me, "the pointer is null", None, is_harmful=False)
        raise NpuError(Code.INVALID_PARAM, "the pointer is null")


def _no_allocation_at(me: HostThread, device: Device, address: int) -> NpuError:
    if earlier := next((old for old in reversed(device.freed) if old.address == address), None):
        return ledger.bad_free(me, f"{address:#x} was already freed at {at(earlier.free_stack_id)}", earlier)
    return ledger.bad_free(me, f"{address:#x} is not the start of an allocation", device.allocation_at(address))


@operation("memory.free")
def free(me: HostThread, place: Place, pool_name: str | None = None, takes_dvpp: bool = False) -> None:
    """Free a buffer of the main pool, or of the named one. With `takes_dvpp`, one of the DVPP pool will do too."""
    _refuse_null(me, place)
    share = me.process.share_at(place)
    if share is None:
        why = f"the pointer leads to {place.space} host memory, not to the device"
        raise ledger.bad_free(me, why, place.pinned_allocation)
    address = place.address or 0
    allocation = share.allocation_from(address)
    if allocation is None and address in share.orphans:
        me.cluster.observer.destroyed(share.orphans.pop(address))
        return
    if allocation is None or allocation.is_runtimes:
        raise _no_allocation_at(me, share.device, address)
    if takes_dvpp and allocation.source is share.side_pools.get("dvpp"):
        me.cluster.observer.freed_with_other_call(me, allocation, "acl.media.dvpp_free")
    elif allocation.source is not (share.side_pools.get(pool_name) if pool_name else share.main):
        why = f"{address:#x} is from the pool {allocation.pool}, which has its own call to free it"
        raise ledger.bad_free(me, why, allocation)
    give_back(me, allocation)


@operation("memory.record_stream")
def record_stream(me: HostThread, place: Place, stream_handle: int) -> None:
    """Mark a buffer as used by a stream that is not its own."""
    stream = me.process.handles.get(stream_handle, Stream) if stream_handle else me.require_context().default_stream
    share = me.process.share_at(place)
    allocation = share.allocation_from(place.address or 0) if share else None
    if share is None or allocation is None or allocation.source is not share.main:
        raise NpuError(Code.PARAM_INVALID, "the pointer is not the start of a live allocation of the main pool")
    _, stream_key = share.private_pools.owner_of(allocation.stream_key)
    is_own = allocation.context is stream.context and stream_key == stream.key
    if not is_own and stream not in allocation.users:
        allocation.users.append(stream)


@operation("memory.erase_stream")
def erase_stream(me: HostThread, address: int, stream_handle: int) -> None:
    """Take back a mark of `record_stream`. A freed block that waited only for that stream can be reused at once."""
    stream = me.process.handles.get(stream_handle, Stream)
    share = stream.context.share
    waiting = next((entry for entry in share.deferred if entry[0].address == address), None)
    allocation = waiting[0] if waiting else share.allocation_from(address)
    if allocation and stream in allocation.users:
        allocation.users.remove(stream)
        if waiting and not allocation.users:
            share.deferred.remove(waiting)
            ledger.note_block(me, allocation, MemoryAction.FREE)
            ledger.give_back(me, allocation)


@operation("memory.empty_cache")
def empty_cache(me: HostThread) -> None:
    release_caches(me, me.require_context().share)


def release_caches(me: HostThread, share: DeviceShare) -> None:
    _reclaim_all(me, share)
    share.main.allocator.trim()
    ledger.note_changes(me, share.main)


def reserve_workspace(me: HostThread, stream: Stream, size_bytes: int) -> None:
    """Make the stream's workspace at least this large. Its kernels run one by one, so they share one."""
    old = stream.workspace
    if size_bytes > (old.size_bytes if old else 0):
        context = stream.context
        stream.workspace = _take(me, context, context.share.main, size_bytes, purpose="workspace", stream=stream)
        stream.workspace.is_runtimes = True
        if old:
            give_back(me, old)


@operation("memory.allocate_pinned")
def allocate_pinned(me: HostThread, size_bytes: int) -> Place:
    _check_size(size_bytes)
    me.require_context()
    region, address, actual_bytes = me.process.host_memory.map_pinned(size_bytes)
    ledger.note(me, None, "pinned", MemoryAction.RESERVE, address, actual_bytes)
    region.allocation = ledger.begin_life(me, None, "pinned", address, actual_bytes, size_bytes)
    return Place("pinned", address, region.pointer, region)


@operation("memory.free_pinned")
def free_pinned(me: HostThread, place: Place) -> None:
    _refuse_null(me, place)
    region = place.region
    if region is None or region.allocation is None or place.pointer != region.pointer:
        share = me.process.share_at(place)
        meant = share.allocation_from(place.address or 0) if share else place.pinned_allocation
        raise ledger.bad_free(me, "the pointer is not the start of a pinned allocation", meant)
    allocation = region.allocation
    if region.freed:
        raise ledger.bad_free(me, f"the pinned memory was already freed at {at(allocation.free_stack_id)}", allocation)
    me.cluster.pinned.allocated_bytes -= allocation.actual_bytes
    ledger.end_life(me, allocation)
    me.process.host_memory.quarantine(region, allocation)
    ledger.note(me, None, "pinned", MemoryAction.RELEASE, allocation.address, allocation.actual_bytes)


@operation("memory.usage")
def usage(me: HostThread) -> tuple[int, int]:
    """Return the free and the total bytes of the current device. What a pool caches is not free."""
    share = me.require_context().share
    budget = share.device.budget
    allocators = [pool.allocator for pool in (share.main, *share.side_pools.values()) if not pool.caches]
    in_holes = sum(allocator.reserved_bytes - allocator.allocated_bytes for allocator in allocators)
    return budget.capacity - budget.reserved_bytes + in_holes, me.cluster.chip.memory.size_bytes


def _mapped(me: HostThread, place: Place, size_bytes: int) -> Device:
    share = me.process.share_at(place)
    if share is None or share.device.memory.first_unmapped(place.address or 0, size_bytes) is not None:
        raise NpuError(Code.PARAM_INVALID, f"the {size_bytes:,} bytes there are not mapped device memory")
    return share.device


@operation("memory.maintain_cache")
def maintain_cache(me: HostThread, place: Place, size_bytes: int) -> None:
    """Flush or invalidate a range. Simulated memory is coherent, so the call is only checked and timed."""
    if place.is_null or size_bytes == 0:
        raise NpuError(Code.INVALID_PARAM, "the pointer is null or the size is 0")
    me.require_context()
    _mapped(me, place, size_bytes)
    me.cluster.gate.spend(me, size_bytes // _CACHE_BYTES_PER_NS)


def peek(me: HostThread, place: Place, size_bytes: int, write: bool = False) -> memoryview:
    """Return the bytes at a place as they are now, wherever it is."""
    if place.space != "device":
        return place.view(size_bytes, write)
    device = _mapped(me, place, size_bytes)
    start = place.address or 0
    if write:
        device.expose(start, start + size_bytes)
        me.cluster.observer.range_exposed(start, start + size_bytes)
    return device.memory.view(start, size_bytes)


def host_access(me: HostThread, place: Place, size_bytes: int, write: bool) -> memoryview:
    """Return the bytes that the program reaches by following a pointer itself: to read now, or as a view to keep."""
    if place.space == "device" and me.cluster.options.run_mode != "device":
        raise NpuError(
            Code.PARAM_INVALID,
            f"{place.address:#x} is device memory, which the host cannot read. Copy it to the host first, "
            "or pass --run-mode device if the program is meant for a board",
        )
    if not write:
        me.cluster.observer.host_accessed(me, place, size_bytes, write=False)
    return peek(me, place, size_bytes, write)
