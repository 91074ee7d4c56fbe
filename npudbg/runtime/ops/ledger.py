"""Takes blocks from a device's pools and gives them back, and records every change. memory.py and pools.py use it."""

import json
from dataclasses import dataclass, field

from npudbg._core.allocator import Pages
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.devices import DeviceShare, Pool
from npudbg.runtime.state.objects import Allocation, Context, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.text import size
from npudbg.trace import records, rows
from npudbg.trace.rows import MemoryAction

_LARGEST_RECORDED_SIZE = 1 << 62


@dataclass
class _Ledger:
    pool_ids: dict[tuple[int, int | None, str], int] = field(default_factory=dict)
    """The row of each pool, by process, device and name."""
    in_teardown: bool = False
    """Whether a context has been destroyed, with nothing allocated since."""


def note_teardown(cluster: Cluster) -> None:
    """Mark where contexts begin to be destroyed, so that reports can show the pools as they stood before."""
    ledger = cluster.part(_Ledger)
    if not ledger.in_teardown:
        ledger.in_teardown = True
        cluster.recording.meta("last_event_before_teardown", cluster.recording.latest_id(records.MemoryEvent))


def note(
    me: HostThread,
    share: DeviceShare | None,
    pool: str,
    action: MemoryAction,
    address: int | None,
    size_bytes: int,
    allocation: Allocation | None = None,
    stream_key: int = 0,
) -> int:
    """Record a memory event, and return its id. Pinned memory has no `share`."""
    cluster = me.cluster
    recording = cluster.recording
    device = share.device.number if share else None
    ledger = cluster.part(_Ledger)
    if action is MemoryAction.ALLOC:
        ledger.in_teardown = False
    pool_ids = ledger.pool_ids
    process = share.process if share else me.process
    pool_id = pool_ids.get((process.id, device, pool))
    if pool_id is None:
        pool_id = pool_ids[process.id, device, pool] = recording.next_id(records.Pool)
        recording.write(records.Pool(pool_id, device, pool, process.id))
    if allocation:
        stream_key = allocation.stream_key
    event = records.MemoryEvent(
        recording.next_id(records.MemoryEvent),
        me.clock_ns,
        device,
        pool_id,
        action,
        address,
        size_bytes,
        allocation.id if allocation else None,
        me.call.stack_id,
        share.device.allocated_bytes if share else cluster.pinned.allocated_bytes,
        allocation.actual_bytes if allocation else size_bytes,
        stream_key,
    )
    recording.write(event)
    if share and share.books:
        share.books.note(event, pool)
    return event.id


def note_block(me: HostThread, allocation: Allocation, action: MemoryAction) -> None:
    """Record a memory event that concerns one whole allocation."""
    share = allocation.context.share if allocation.context else None
    note(me, share, allocation.pool, action, allocation.address, allocation.size_bytes, allocation)


def write(me: HostThread, allocation: Allocation) -> None:
    """Bring the allocation's row up to date."""
    row = rows.Allocation(
        allocation.id,
        allocation.device,
        allocation.pool,
        allocation.address,
        allocation.size_bytes,
        allocation.actual_bytes,
        allocation.context.id if allocation.context else None,
        allocation.purpose,
        allocation.alloc_ns,
        allocation.alloc_stack_id,
        allocation.free_ns,
        allocation.free_stack_id,
        allocation.alloc_call_id,
        allocation.free_call_id,
        allocation.stream,
        allocation.name,
    )
    me.cluster.recording.write(row)


def begin_life(
    me: HostThread,
    context: Context | None,
    pool: str,
    address: int,
    actual_bytes: int,
    size_bytes: int,
    purpose: str = "buffer",
    stream: Stream | None = None,
    source: Pool | None = None,
    private_key: int = 0,
) -> Allocation:
    """Make a block an allocation. Without a `source` it counts towards no device's total."""
    cluster = me.cluster
    allocation = Allocation(
        cluster.recording.next_id(rows.Allocation),
        context.device.number if context else None,
        pool,
        address,
        size_bytes,
        actual_bytes,
        context,
        purpose,
        me.clock_ns,
        me.call.stack_id,
        me.call.id,
        source=source,
    )
    if stream:
        allocation.stream = stream.number
        allocation.stream_key = private_key or stream.key
    if context and source:
        context.allocations[address] = allocation
        context.device.allocations[address] = allocation
        context.device.allocated_bytes += actual_bytes
        context.share.orphans.pop(address, None)
        if not source.caches:
            context.device.memory.map(address, actual_bytes)
    cluster.observer.allocated(me, allocation)
    write(me, allocation)
    note_block(me, allocation, MemoryAction.ALLOC)
    return allocation


def end_life(me: HostThread, allocation: Allocation, action: MemoryAction = MemoryAction.FREE) -> None:
    """Record that the program has let go of the allocation. Its block stays taken until `give_back`."""
    context = allocation.context
    address = allocation.address
    for part in list(allocation.parts.values()):
        end_life(me, part)
    allocation.parts.clear()
    if context and allocation.declared_pool:
        note(me, context.share, allocation.declared_pool, MemoryAction.RELEASE, address, allocation.size_bytes)
    allocation.free_ns = me.clock_ns
    allocation.free_stack_id = me.call.stack_id
    allocation.free_call_id = me.call.id
    me.cluster.observer.freed(me, allocation)
    if context and allocation.source:
        del context.allocations[address]
        del context.device.allocations[address]
        context.device.allocated_bytes -= allocation.actual_bytes
        context.device.freed.append(allocation)
        context.share.managed.pop(address, None)
    write(me, allocation)
    note_block(me, allocation, action)


def _unmap(me: HostThread, pool: Pool, address: int, size_bytes: int) -> None:
    if pool.share.device.memory.unmap(address, size_bytes):
        me.cluster.engine.epoch += 1  # Launches must check their addresses again.


def note_changes(me: HostThread, pool: Pool) -> None:
    """Record, and map or unmap, the segments that the pool's allocator has just reserved or released."""
    changes = pool.allocator.changes or []
    pool.allocator.changes = []
    for is_reserved, tier, address, size_bytes in changes:
        action = MemoryAction.RESERVE if is_reserved else MemoryAction.RELEASE
        note(me, pool.share, pool.tier_name(tier), action, address, size_bytes)
        if pool.caches and is_reserved:
            pool.share.device.memory.map(address, size_bytes)
        elif pool.caches:
            _unmap(me, pool, address, size_bytes)


def give_back(me: HostThread, allocation: Allocation) -> None:
    """Return a freed allocation's block to its pool."""
    pool = allocation.source
    assert pool is not None
    pool.allocator.release(allocation.address)
    if not pool.caches:
        _unmap(me, pool, allocation.address, allocation.actual_bytes)
    note_changes(me, pool)


def settle(me: HostThread, allocation: Allocation) -> None:
    """Give back a freed block that its streams have been seen to finish with."""
    me.cluster.observer.range_settled(allocation.address, allocation.end)
    give_back(me, allocation)


def take(
    me: HostThread,
    context: Context,
    pool: Pool,
    size_bytes: int,
    pages: int = Pages.HUGE_FIRST,
    purpose: str = "buffer",
    stream: Stream | None = None,
    key: int | None = None,
) -> Allocation | None:
    """Allocate from the pool. Return None if it has no room. A private pool's `key` takes the place of the stream's."""
    if key is None:
        key = stream.key if stream else 0
    if pool.alignment:
        found = pool.allocator.allocate(size_bytes + -size_bytes % pool.alignment, key, pages | Pages.UNPADDED)
    else:
        found = pool.allocator.allocate(size_bytes, key, pages)
    note_changes(me, pool)
    if found is None:
        return None
    address, actual_bytes, tier = found
    return begin_life(me, context, pool.tier_name(tier), address, actual_bytes, size_bytes, purpose, stream, pool, key)


def out_of_memory(me: HostThread, pool: Pool, size_bytes: int, stream: Stream | None, injected: bool) -> NpuError:
    """Record a failed allocation, with the row that its crash dump starts from. Return the error to raise."""
    cluster = me.cluster
    device = pool.share.device
    asked = min(size_bytes, _LARGEST_RECORDED_SIZE)
    event_id = note(me, pool.share, pool.tier_name(0), MemoryAction.OOM, None, asked, None, stream.key if stream else 0)
    free_bytes = device.budget.capacity - device.allocated_bytes
    message = (
        f"device {device.number} is out of memory: {size(size_bytes)} requested, with {size(free_bytes)} free of "
        f"{size(cluster.chip.memory.size_bytes)}"
    )
    if injected:
        message += " (injected)"
    code = Code.MEMORY_ALLOCATION
    details = json.dumps({"memory_event_id": event_id, "injected": injected or None})
    error_id = cluster.recording.next_id(rows.Error)
    cluster.recording.write(rows.Error(error_id, me.clock_ns, code, None, message, details, me.call.id, device.number))
    cluster.observer.out_of_memory(me, message, injected)
    cluster.on_pause_point("oom")
    return NpuError(code, message)


def bad_free(me: HostThread, why: str, allocation: Allocation | None = None) -> NpuError:
    """Return the error for a free that fails. `allocation` is the one that the program probably meant."""
    me.cluster.observer.bad_free(me, why, allocation, is_harmful=True)
    return NpuError(Code.PARAM_INVALID, me.cluster.findings.rendered(why))
