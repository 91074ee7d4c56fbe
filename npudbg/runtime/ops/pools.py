"""Memory beside the main allocator: stream-ordered pools, managed memory, and users' own sub-allocations."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from npudbg._core.caching import Chunked
from npudbg._core.engine import Action, Status, Task
from npudbg.chips.cost import copy_cost
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import Problem
from npudbg.runtime.device import faults
from npudbg.runtime.device.plans import Draft, new_work, plan_for
from npudbg.runtime.ops import ledger, streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.devices import DeviceShare, Pool
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.objects import Allocation, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.trace.rows import MemoryAction

PURPOSES = ("buffer", "weight", "workspace")


@dataclass(eq=False)
class FreedBlock:
    """A block that its stream may still use, until the tasks queued before the free have ended."""

    allocation: Allocation
    stream: Stream
    tasks_before: int
    """How many tasks the stream had been given at the free."""
    last: Task | None

    def is_safe_for(self, stream: Stream) -> bool:
        """Return whether the stream's next tasks are ordered after the free."""
        return stream is self.stream or stream.after.get(self.stream.id, -1) >= self.tasks_before


@dataclass(eq=False)
class StreamPool:
    noun = "memory pool"
    store: Pool
    release_threshold: int
    opportunistic: bool
    freed: list[FreedBlock] = field(default_factory=list)


def _collect(me: HostThread, pool: StreamPool, stream: Stream | None = None) -> None:
    """Take back the blocks whose stream has passed their free: those of one stream, or of all."""
    for freed in list(pool.freed):
        if stream in (None, freed.stream) and (freed.last is None or freed.last.status != Status.PENDING):
            pool.freed.remove(freed)
            ledger.settle(me, freed.allocation)


def _trim(me: HostThread, pool: StreamPool, keep_bytes: int) -> None:
    pool.store.allocator.trim(keep_bytes)
    ledger.note_changes(me, pool.store)


@operation("pools.create")
def create(me: HostThread, release_threshold: int, opportunistic: bool) -> int:
    share = me.require_context().share
    name = f"stream-pool {me.cluster.recording.new_id('stream pool')}"
    pool = StreamPool(Pool(share, name, Chunked(share.device.budget), caches=True), release_threshold, opportunistic)

    def after_sync(thread: HostThread, stream: Stream) -> None:
        _collect(thread, pool, stream)
        _trim(thread, pool, pool.release_threshold)

    handle = me.process.handles.add(pool)
    share.after_sync[handle] = after_sync
    return handle


@operation("pools.destroy")
def destroy(me: HostThread, handle: int) -> None:
    pool = me.process.handles.get(handle, StreamPool)
    share = pool.store.share
    if any(allocation.source is pool.store for allocation in share.device.allocations.values()):
        raise NpuError(Code.PARAM_INVALID, "the memory pool still has buffers. Free them first")
    for last in [freed.last for freed in pool.freed if freed.last]:
        me.cluster.gate.wait_task(me, last)
    trim(me, handle, 0)
    share.after_sync.pop(handle, None)
    me.process.handles.remove(handle)


@operation("pools.trim")
def trim(me: HostThread, handle: int, keep_bytes: int) -> None:
    pool = me.process.handles.get(handle, StreamPool)
    _collect(me, pool)
    _trim(me, pool, keep_bytes)


@operation("pools.allocate")
def allocate(me: HostThread, handle: int, size_bytes: int, stream_handle: int) -> int:
    """Allocate in stream order. A freed block serves its own stream, and those that waited for an event after it."""
    pool = me.process.handles.get(handle, StreamPool)
    store = pool.store
    stream = streams.find(me, stream_handle)
    if size_bytes <= 0 or stream.context.share is not store.share:
        raise NpuError(Code.INVALID_PARAM, "the size is not positive, or the stream is of another device")
    fitting = [one for one in pool.freed if one.is_safe_for(stream) and one.allocation.actual_bytes >= size_bytes]
    if fitting:
        best = min(fitting, key=lambda freed: freed.allocation.actual_bytes)
        pool.freed.remove(best)
        address = best.allocation.address
        actual_bytes = best.allocation.actual_bytes
        ledger.begin_life(me, stream.context, store.name, address, actual_bytes, size_bytes, "buffer", stream, store)
        return address
    if pool.opportunistic:
        _collect(me, pool)
    allocation = ledger.take(me, stream.context, store, size_bytes, stream=stream)
    if allocation is None:
        raise ledger.out_of_memory(me, store, size_bytes, stream, injected=False)
    return allocation.address


@operation("pools.free")
def free(me: HostThread, handle: int, place: Place, stream_handle: int) -> None:
    pool = me.process.handles.get(handle, StreamPool)
    stream = streams.find(me, stream_handle)
    allocation = pool.store.share.allocation_from(place.address or 0)
    if allocation is None or allocation.source is not pool.store:
        raise ledger.bad_free(me, "the buffer is not a live one of this memory pool", allocation)
    ledger.end_life(me, allocation)
    pool.freed.append(FreedBlock(allocation, stream, stream.submitted, stream.tail()))


def _migrate(me: HostThread, stream: Stream, allocation: Allocation, to_device: bool) -> Task:
    """Queue the move of a managed allocation. Its bytes stay where they are, so the task only takes time."""
    name, engine = ("migrate H2D", "to_device") if to_device else ("migrate D2H", "to_host")
    size_bytes = allocation.size_bytes
    recipe = Recipe("copy", None, Problem((), {"bytes": size_bytes}))
    cost = copy_cost(me.cluster.chip, engine, size_bytes)
    plan = plan_for(me.cluster, (name, size_bytes), lambda: Draft(name, recipe, cost))
    allocation.on_host = not to_device
    return streams.submit(me, stream, new_work(stream.context.share, plan, Action.RUN))


def bring_to_device(me: HostThread, stream: Stream, operands: Iterable[Operand | None]) -> bool:
    """Queue the moves that a task's managed operands need. Return whether it has any such operand."""
    managed = stream.context.share.managed
    if not managed:
        return False
    addresses = [operand.address or 0 for operand in operands if operand]
    used = [one for address in addresses for one in managed.values() if one.overlaps(address, address + 1)]
    for allocation in used:
        if allocation.on_host:
            _migrate(me, stream, allocation, to_device=True)
    return bool(used)


def _live(me: HostThread, place: Place) -> tuple[DeviceShare, Allocation]:
    share = me.process.share_at(place)
    found = share.device.allocation_at(place.address or 0) if share else None
    if share is None or found is None:
        raise NpuError(Code.PARAM_INVALID, "the address lies in no live device allocation")
    return share, found


@operation("pools.bring_to_host")
def bring_to_host(me: HostThread, place: Place) -> None:
    """Make managed memory ready for the host. Like a synchronous copy, the move waits for no stream."""
    share, allocation = _live(me, place)
    share.device.expose(allocation.address, allocation.end)
    if not allocation.on_host:
        stream = streams.own_stream(me)
        streams.wait_for(me, stream, _migrate(me, stream, allocation, to_device=False))
        faults.report(me, stream)


@operation("pools.label")
def label(me: HostThread, place: Place, name: str | None, purpose: str | None) -> None:
    if purpose not in (None, *PURPOSES):
        raise NpuError(Code.INVALID_PARAM, f"{purpose!r} is no purpose. Choose {', '.join(PURPOSES)}")
    allocation = place.pinned_allocation or _live(me, place)[1]
    allocation.name = name or allocation.name
    allocation.purpose = purpose or allocation.purpose
    ledger.write(me, allocation)


@operation("pools.declare")
def declare(me: HostThread, place: Place, size_bytes: int, name: str | None) -> None:
    """Record that the program handed out this part of a buffer itself. The buffer then shows as a pool."""
    share, whole = _live(me, place)
    start = place.address or 0
    if size_bytes <= 0 or start + size_bytes > whole.end:
        raise NpuError(Code.PARAM_INVALID, f"{size_bytes:,} bytes at {start:#x} do not fit into their buffer")
    if any(part.overlaps(start, start + size_bytes) for part in whole.parts.values()):
        raise NpuError(Code.PARAM_INVALID, f"{size_bytes:,} bytes at {start:#x} overlap another sub-allocation")
    if whole.declared_pool is None:
        whole.declared_pool = f"in {whole.name or 'allocation'} #{whole.id}"
        ledger.note(me, share, whole.declared_pool, MemoryAction.RESERVE, whole.address, whole.size_bytes)
    part = whole.parts[start] = ledger.begin_life(me, whole.context, whole.declared_pool, start, size_bytes, size_bytes)
    part.name = name
    ledger.write(me, part)


@operation("pools.undeclare")
def undeclare(me: HostThread, place: Place) -> None:
    _, whole = _live(me, place)
    part = whole.parts.pop(place.address or 0, None)
    if part is None:
        raise NpuError(Code.PARAM_INVALID, "no sub-allocation starts there")
    ledger.end_life(me, part)
