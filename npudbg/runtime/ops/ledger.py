"""Takes blocks from a device's pools and gives them back, recording every change."""

import json

from npudbg._core.allocator import Pages
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.checks import calls
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import Allocation, Context, Device, HostThread, Pool, Stream
from npudbg.text import size
from npudbg.trace.rows import MemoryAction


def note(
    machine: Machine, me: HostThread, device: Device | None, pool: str, action: MemoryAction, address: int | None,
    size_bytes: int, allocation: Allocation | None = None, stream: int | None = None,
) -> int:  # fmt: skip
    number = device.number if device else None
    total = device.allocated_bytes if device else machine.host_memory.pinned_bytes
    if (number, pool) not in machine.pool_ids:
        machine.pool_ids[number, pool] = machine.recording.add("_pool", number, pool)
    key = allocation.stream_key if allocation else stream or 0
    if device and device.on_memory_event:
        device.on_memory_event(action, pool, address, size_bytes, key, me.call.stack_id)
    return machine.recording.add(
        "_memory_event", me.clock_ns, number, machine.pool_ids[number, pool], int(action), address, size_bytes,
        allocation and allocation.id, me.call.stack_id, total,
        allocation.actual_bytes if allocation else size_bytes, key,
    )  # fmt: skip


def write(machine: Machine, a: Allocation) -> None:
    machine.recording.row(
        "_allocation", a.id, a.device, a.pool, a.address, a.size_bytes, a.actual_bytes, a.context and a.context.id,
        a.purpose, a.alloc_ns, a.alloc_stack_id, a.free_ns, a.free_stack_id, a.alloc_call_id, a.free_call_id,
        a.stream, a.name,
    )  # fmt: skip


def begin_life(
    machine: Machine, me: HostThread, context: Context | None, pool: str, block: tuple[int, int], size_bytes: int,
    purpose: str = "buffer", stream: Stream | None = None, source: Pool | None = None,
) -> Allocation:  # fmt: skip
    """`block` is the address and the actual size. Without a `source` it counts towards no device's total."""
    device = context.device if context else None
    allocation = Allocation(
        machine.recording.new_id("_allocation"), device.number if device else None, pool, block[0], size_bytes,
        block[1], context, purpose, me.clock_ns, me.call.stack_id, me.call.id, source=source,
    )  # fmt: skip
    if stream:
        allocation.stream, allocation.stream_key = stream.number, stream.id if stream.handle else 0
    if context and source:
        context.device.allocations[block[0]] = context.allocations[block[0]] = allocation
        context.device.allocated_bytes += block[1]
        context.device.orphans.pop(block[0], None)
        if not source.caches:
            context.device.memory.map(*block)
    if source or not context:
        if purpose == "buffer":
            machine.leaks.opened(allocation, me, "buffer" if context else "pinned buffer", context, size_bytes)
            calls.judge_out_of_memory(machine, me, is_error=False)
        if machine.memory_checks:
            machine.memory_checks.allocated(allocation)
    machine.before_teardown = None
    write(machine, allocation)
    note(machine, me, device, pool, MemoryAction.ALLOC, block[0], size_bytes, allocation)
    return allocation


def end_life(
    machine: Machine, me: HostThread, allocation: Allocation, action: MemoryAction = MemoryAction.FREE
) -> None:
    """The program has let go of it. The block itself stays taken until `give_back`."""
    context, address = allocation.context, allocation.address
    for part in list(allocation.parts.values()):
        end_life(machine, me, part)
    if context and allocation.declared_pool:
        note(
            machine, me, context.device, allocation.declared_pool, MemoryAction.RELEASE, address, allocation.size_bytes
        )
    allocation.parts.clear()
    allocation.free_ns, allocation.free_stack_id, allocation.free_call_id = me.clock_ns, me.call.stack_id, me.call.id
    if context is None or context.alive:
        machine.leaks.closed(allocation)
    if machine.memory_checks and (allocation.source or not context):
        machine.memory_checks.freed(me, allocation)
    if context and allocation.source:
        del context.device.allocations[address], context.allocations[address]
        context.device.allocated_bytes -= allocation.actual_bytes
        context.device.freed.append(allocation)
        context.device.managed.pop(address, None)
    write(machine, allocation)
    note(
        machine,
        me,
        context.device if context else None,
        allocation.pool,
        action,
        address,
        allocation.size_bytes,
        allocation,
    )


def note_changes(machine: Machine, me: HostThread, pool: Pool) -> None:
    changes, pool.allocator.changes = pool.allocator.changes or [], []
    for reserved, tier, address, size_bytes in changes:
        action = MemoryAction.RESERVE if reserved else MemoryAction.RELEASE
        note(machine, me, pool.device, pool.tier_name(tier), action, address, size_bytes)
        if pool.caches and reserved:
            pool.device.memory.map(address, size_bytes)
        elif pool.caches:
            machine.engine.epoch += pool.device.memory.unmap(address, size_bytes)


def give_back(machine: Machine, me: HostThread, allocation: Allocation) -> None:
    pool = allocation.source
    assert pool is not None
    pool.allocator.release(allocation.address)
    if not pool.caches:
        machine.engine.epoch += pool.device.memory.unmap(allocation.address, allocation.actual_bytes)
    note_changes(machine, me, pool)


def settle(machine: Machine, me: HostThread, allocation: Allocation) -> None:
    """Give back a freed block that its streams have been seen to finish with."""
    if machine.memory_checks:
        machine.memory_checks.settled(allocation)
    give_back(machine, me, allocation)


def take(
    machine: Machine, me: HostThread, context: Context, pool: Pool, size_bytes: int, pages: int = Pages.HUGE_FIRST,
    purpose: str = "buffer", stream: Stream | None = None,
) -> Allocation | None:  # fmt: skip
    found = pool.allocator.allocate(size_bytes, stream.id if stream and stream.handle else 0, pages)
    note_changes(machine, me, pool)
    if found is None:
        return None
    return begin_life(machine, me, context, pool.tier_name(found[2]), found[:2], size_bytes, purpose, stream, pool)


def out_of_memory(
    machine: Machine, me: HostThread, pool: Pool, size_bytes: int, stream: Stream | None, injected: bool
) -> NpuError:
    """Record a failed allocation, with the row that its crash dump starts from."""
    device, key = pool.device, stream.id if stream and stream.handle else 0
    event_id = note(
        machine, me, device, pool.tier_name(0), MemoryAction.OOM, None, min(size_bytes, 1 << 62), stream=key
    )
    free = device.budget.capacity - device.allocated_bytes
    message = (
        f"device {device.number} is out of memory: {size(size_bytes)} requested, with {size(free)} free of "
        f"{size(machine.chip.memory.size_bytes)}" + " (injected)" * injected
    )
    details = json.dumps({"memory_event_id": event_id, "injected": injected or None})
    machine.recording.add(
        "_error", me.clock_ns, Code.MEMORY_ALLOCATION.value, None, message, details, me.call.id, device.number
    )
    calls.out_of_memory(machine, me, message, injected)
    machine.on_pause_point("oom")
    return NpuError(Code.MEMORY_ALLOCATION, message)
