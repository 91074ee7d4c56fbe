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
from npudbg.runtime.checks import calls
from npudbg.runtime.device import faults
from npudbg.runtime.ops import ledger, streams
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import Allocation, Device, HostThread, Pool, Stream
from npudbg.runtime.state.work import new_work, plan_for
from npudbg.trace.rows import MemoryAction

PURPOSES = ("buffer", "weight", "workspace")


@dataclass(eq=False)
class Freed:
    """A block that its stream may still use: until `last`, the stream's task number `position`, has ended."""

    allocation: Allocation
    stream: Stream
    position: int
    last: Task | None


@dataclass(eq=False)
class StreamPool:
    noun = "memory pool"
    store: Pool
    release_threshold: int
    opportunistic: bool
    freed: list[Freed] = field(default_factory=list)


def _collect(machine: Machine, me: HostThread, pool: StreamPool, stream: Stream | None = None) -> None:
    """Return the blocks whose stream has passed their free: of one stream, or of all."""
    for freed in list(pool.freed):
        if stream in (None, freed.stream) and (freed.last is None or freed.last.status != Status.PENDING):
            pool.freed.remove(freed)
            ledger.settle(machine, me, freed.allocation)


def _trim(machine: Machine, me: HostThread, pool: StreamPool, keep_bytes: int) -> None:
    pool.store.allocator.trim(keep_bytes)
    ledger.note_changes(machine, me, pool.store)


@operation("pools.create")
def create(machine: Machine, me: HostThread, release_threshold: int, opportunistic: bool) -> int:
    device = machine.context_of(me).device
    store = Pool(device, f"stream-pool {machine.recording.new_id('stream pool')}", Chunked(device.budget), caches=True)
    pool = StreamPool(store, release_threshold, opportunistic)

    def after_sync(thread: HostThread, stream: Stream) -> None:
        _collect(machine, thread, pool, stream)
        _trim(machine, thread, pool, pool.release_threshold)

    handle = machine.handles.add(pool)
    device.after_sync[handle] = after_sync
    return handle


@operation("pools.destroy")
def destroy(machine: Machine, me: HostThread, handle: int) -> None:
    pool = machine.handles.get(handle, StreamPool)
    if any(allocation.source is pool.store for allocation in pool.store.device.allocations.values()):
        raise NpuError(Code.PARAM_INVALID, "the memory pool still has buffers. Free them first")
    for last in [freed.last for freed in pool.freed if freed.last]:
        machine.gate.wait_task(me, last)
    trim(machine, me, handle, 0)
    pool.store.device.after_sync.pop(handle, None)
    machine.handles.remove(handle)


@operation("pools.trim")
def trim(machine: Machine, me: HostThread, handle: int, keep_bytes: int) -> None:
    pool = machine.handles.get(handle, StreamPool)
    _collect(machine, me, pool)
    _trim(machine, me, pool, keep_bytes)


@operation("pools.allocate")
def allocate(machine: Machine, me: HostThread, handle: int, size_bytes: int, stream_handle: int) -> int:
    """A freed block serves its own stream at once, and another that has waited for an event after the free."""
    pool, stream = machine.handles.get(handle, StreamPool), streams.find(machine, me, stream_handle)
    if size_bytes <= 0 or stream.context.device is not pool.store.device:
        raise NpuError(Code.INVALID_PARAM, "the size is not positive, or the stream is of another device")
    safe = [f for f in pool.freed if f.stream is stream or stream.after.get(f.stream.id, -1) >= f.position]
    fitting = [freed for freed in safe if freed.allocation.actual_bytes >= size_bytes]
    if fitting:
        best = min(fitting, key=lambda freed: freed.allocation.actual_bytes)
        pool.freed.remove(best)
        block = best.allocation.address, best.allocation.actual_bytes
        store = pool.store
        return ledger.begin_life(
            machine, me, stream.context, store.name, block, size_bytes, "buffer", stream, store
        ).address
    if pool.opportunistic:
        _collect(machine, me, pool)
    allocation = ledger.take(machine, me, stream.context, pool.store, size_bytes, stream=stream)
    if allocation is None:
        raise ledger.out_of_memory(machine, me, pool.store, size_bytes, stream, injected=False)
    return allocation.address


@operation("pools.free")
def free(machine: Machine, me: HostThread, handle: int, place: Place, stream_handle: int) -> None:
    pool, stream = machine.handles.get(handle, StreamPool), streams.find(machine, me, stream_handle)
    allocation = pool.store.device.allocations.get(place.address or 0)
    if allocation is None or allocation.source is not pool.store:
        raise calls.bad_free(machine, me, "the buffer is not a live one of this memory pool", allocation)
    ledger.end_life(machine, me, allocation)
    pool.freed.append(Freed(allocation, stream, stream.submitted, stream.tail()))


def _migrate(machine: Machine, me: HostThread, stream: Stream, allocation: Allocation, to_device: bool) -> Task:
    name, engine = ("migrate H2D", "to_device") if to_device else ("migrate D2H", "to_host")
    recipe, cost = (
        Recipe("copy", None, Problem((), {"bytes": allocation.size_bytes})),
        copy_cost(machine.chip, engine, allocation.size_bytes),
    )
    plan = plan_for(machine, (name, allocation.size_bytes), lambda: (name, recipe, cost, 0))
    allocation.on_host = not to_device
    return streams.submit(machine, me, stream, new_work(machine, stream.context.device, plan, Action.RUN, None))


def bring_to_device(machine: Machine, me: HostThread, stream: Stream, operands: Iterable[Operand | None]) -> bool:
    """Queue the moves that a task's managed operands need. Returns whether it has any such operand."""
    managed, found = stream.context.device.managed, False
    for address in [operand.address or 0 for operand in operands if operand] if managed else ():
        for allocation in [a for a in managed.values() if a.address <= address < a.address + a.size_bytes]:
            found = True
            if allocation.on_host:
                _migrate(machine, me, stream, allocation, to_device=True)
    return found


def _live(machine: Machine, place: Place) -> tuple[Device, Allocation]:
    address = place.address or 0
    device = machine.device_at(address) if place.space == "device" else None
    found = device and (
        device.allocations.get(address)
        or next((a for a in device.allocations.values() if a.address <= address < a.address + a.size_bytes), None)
    )
    if not device or not found:
        raise NpuError(Code.PARAM_INVALID, "the address lies in no live device allocation")
    return device, found


@operation("pools.bring_to_host")
def bring_to_host(machine: Machine, me: HostThread, place: Place) -> None:
    """The host is about to use managed memory. Like a synchronous copy, the move waits for no stream."""
    device, allocation = _live(machine, place)
    extent = allocation.address, allocation.address + allocation.size_bytes
    if extent not in device.exposed:
        device.exposed.append(extent)
    if not allocation.on_host:
        stream = streams.own_stream(machine, me)
        streams.wait_for(machine, me, stream, _migrate(machine, me, stream, allocation, to_device=False), -1)
        faults.report(machine, me, stream)


@operation("pools.label")
def label(machine: Machine, me: HostThread, place: Place, name: str | None, purpose: str | None) -> None:
    if purpose not in (None, *PURPOSES):
        raise NpuError(Code.INVALID_PARAM, f"{purpose!r} is no purpose. Choose {', '.join(PURPOSES)}")
    allocation = (place.region and place.region.allocation) or _live(machine, place)[1]
    allocation.name, allocation.purpose = name or allocation.name, purpose or allocation.purpose
    ledger.write(machine, allocation)


@operation("pools.declare")
def declare(machine: Machine, me: HostThread, place: Place, size_bytes: int, name: str | None) -> None:
    """Record that the program handed out this part of a buffer itself. The buffer then shows as a pool."""
    (device, whole), start = _live(machine, place), place.address or 0
    if size_bytes <= 0 or start + size_bytes > whole.address + whole.size_bytes:
        raise NpuError(Code.PARAM_INVALID, f"{size_bytes:,} bytes at {start:#x} do not fit into their buffer")
    if any(at < start + size_bytes and start < at + part.size_bytes for at, part in whole.parts.items()):
        raise NpuError(Code.PARAM_INVALID, f"{size_bytes:,} bytes at {start:#x} overlap another sub-allocation")
    if whole.declared_pool is None:
        whole.declared_pool = f"in {whole.name or 'allocation'} #{whole.id}"
        ledger.note(machine, me, device, whole.declared_pool, MemoryAction.RESERVE, whole.address, whole.size_bytes)
    part = whole.parts[start] = ledger.begin_life(
        machine, me, whole.context, whole.declared_pool, (start, size_bytes), size_bytes
    )
    part.name = name
    ledger.write(machine, part)


@operation("pools.undeclare")
def undeclare(machine: Machine, me: HostThread, place: Place) -> None:
    part = _live(machine, place)[1].parts.pop(place.address or 0, None)
    if part is None:
        raise NpuError(Code.PARAM_INVALID, "no sub-allocation starts there")
    ledger.end_life(machine, me, part)
