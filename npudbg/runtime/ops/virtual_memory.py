"""Virtual memory: a program reserves addresses, allocates physical memory, and maps the one onto the other.

Physical memory is an allocation of the main pool, which counts towards the device's total. A reservation is an
allocation that only the checks and the debugger know, so a tensor may span several mappings. The bytes lie at the
first mapping's addresses. A further mapping of the same memory is an alias, which `Process.locate` resolves.
"""

from dataclasses import dataclass, field

from npudbg._core.memory import PAGE_BYTES
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.ops import ledger, memory
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.devices import Device
from npudbg.runtime.state.objects import Allocation
from npudbg.runtime.state.process import HostThread, Process
from npudbg.trace import rows

GRANULARITY_BYTES = PAGE_BYTES
_HUGE_ONLY = 1
_RESERVED = "reserved addresses"


@dataclass(eq=False)
class Physical:
    noun = "physical memory"
    number: int
    allocation: Allocation
    device: Device
    handles: int = 1
    mappings: int = 0
    home: int | None = None
    """Where its bytes lie. They stay there after an unmap, until the memory or those addresses are mapped anew."""


@dataclass
class _Mapping:
    physical: Physical
    size_bytes: int
    process: Process


@dataclass
class _VirtualMemory:
    """The reservations, mappings and physical memory of a cluster."""

    reservations: dict[int, Allocation] = field(default_factory=dict)
    released: list[tuple[int, int]] = field(default_factory=list)
    """The start and size of each range that can be reserved again."""
    mappings: dict[int, _Mapping] = field(default_factory=dict)
    physicals: dict[int, Physical] = field(default_factory=dict)


def _check_granular(what: str, value: int) -> None:
    if value <= 0 or value % GRANULARITY_BYTES:
        raise NpuError(Code.PARAM_INVALID, f"{what} must be a multiple of {GRANULARITY_BYTES:,}, and is {value:,}")


def _take_addresses(me: HostThread, device: Device, size_bytes: int) -> int:
    released = me.cluster.part(_VirtualMemory).released
    for start, room in released:
        if room == size_bytes and me.cluster.device_at(start) is device:
            released.remove((start, room))
            return start
    found = device.budget.claim_from_top(size_bytes) if size_bytes < 1 << 62 else None
    if found is None:
        raise NpuError(Code.MEMORY_ALLOCATION, f"device {device.number} has no {size_bytes:,} addresses left")
    return found


@operation("virtual_memory.reserve")
def reserve(me: HostThread, size_bytes: int) -> int:
    if size_bytes <= 0:
        raise NpuError(Code.INVALID_PARAM, "cannot reserve 0 addresses")
    context = me.require_context()
    size_bytes += -size_bytes % GRANULARITY_BYTES
    address = _take_addresses(me, context.device, size_bytes)
    allocation = Allocation(
        id=me.cluster.recording.next_id(rows.Allocation),
        device=context.device.number,
        pool=_RESERVED,
        address=address,
        size_bytes=size_bytes,
        actual_bytes=0,
        context=context,
        purpose=_RESERVED,
        alloc_ns=me.clock_ns,
        alloc_stack_id=me.call.stack_id,
        alloc_call_id=me.call.id,
        source=context.share.main,
        is_runtimes=True,
    )
    me.cluster.part(_VirtualMemory).reservations[address] = context.device.allocations[address] = allocation
    me.cluster.observer.allocated(me, allocation)
    ledger.write(me, allocation)
    return address


@operation("virtual_memory.release")
def release(me: HostThread, address: int) -> None:
    state = me.cluster.part(_VirtualMemory)
    allocation = state.reservations.get(address)
    if allocation is None or allocation.context is None:
        raise ledger.bad_free(me, f"{address:#x} is not the start of reserved addresses")
    for start in [start for start in state.mappings if allocation.overlaps(start, start + 1)]:
        unmap(me, start)
    allocation.free_ns = me.clock_ns
    allocation.free_stack_id = me.call.stack_id
    allocation.free_call_id = me.call.id
    me.cluster.observer.freed(me, allocation)
    device = allocation.context.device
    del state.reservations[address], device.allocations[address]
    device.freed.append(allocation)
    if not any(
        one.mappings and allocation.overlaps(one.home or 0, (one.home or 0) + 1) for one in state.physicals.values()
    ):
        state.released.append((address, allocation.size_bytes))
    ledger.write(me, allocation)


@operation("virtual_memory.create_physical")
def create_physical(me: HostThread, size_bytes: int, device_number: int) -> int:
    """Allocate physical memory on the device that the process knows by this number, and return its handle."""
    _check_granular("the size", size_bytes)
    context = me.require_context()
    if me.process.share(device_number) is not context.share:
        raise NpuError(Code.INVALID_DEVICEID, f"device {device_number} is not the thread's. Set it first")
    allocation = context.device.allocations[memory.allocate(me, size_bytes, _HUGE_ONLY, False)]
    allocation.name = "physical memory"
    ledger.write(me, allocation)
    physical = Physical(me.cluster.recording.new_id("physical memory"), allocation, context.device)
    me.cluster.part(_VirtualMemory).physicals[physical.number] = physical
    return me.process.handles.add(physical)


@operation("virtual_memory.open_physical")
def open_physical(me: HostThread, number: int) -> int:
    """Return a further handle for physical memory, which may be another process's."""
    physical = me.cluster.part(_VirtualMemory).physicals.get(number)
    if physical is None:
        raise NpuError(Code.PARAM_INVALID, "the physical memory has been freed")
    physical.handles += 1
    return me.process.handles.add(physical)


def _free_if_unused(me: HostThread, physical: Physical) -> None:
    allocation = physical.allocation
    if physical.handles or physical.mappings:
        return
    del me.cluster.part(_VirtualMemory).physicals[physical.number]
    if allocation.free_ns is None:
        memory.give_back(me, allocation)
    else:  # It went with its context.
        me.cluster.observer.destroyed(allocation)


@operation("virtual_memory.free_physical")
def free_physical(me: HostThread, handle: int) -> None:
    """Give up a handle. The memory goes with its last handle and its last mapping."""
    physical = me.process.handles.get(handle, Physical)
    me.process.handles.remove(handle)
    physical.handles -= 1
    _free_if_unused(me, physical)


def _move(me: HostThread, physical: Physical, home: int) -> None:
    """Give the memory's bytes another home. No task does that, so they count as the host's from here on."""
    size_bytes = physical.allocation.size_bytes
    source = None if physical.home is None else me.cluster.device_at(physical.home)
    target = me.cluster.device_at(home)
    if source and target and physical.home is not None and physical.home != home:
        target.memory.view(home, size_bytes)[:] = source.memory.view(physical.home, size_bytes)
        target.expose(home, home + size_bytes)
        me.cluster.observer.range_exposed(home, home + size_bytes)
    physical.home = home


def _device_for_mapping(me: HostThread, address: int, size_bytes: int) -> Device:
    state = me.cluster.part(_VirtualMemory)
    stop = address + size_bytes
    device = me.cluster.device_at(address)
    if device is None or not any(one.address <= address and stop <= one.end for one in state.reservations.values()):
        raise NpuError(Code.PARAM_INVALID, f"the {size_bytes:,} addresses at {address:#x} are not reserved")
    if any(start < stop and address < start + one.size_bytes for start, one in state.mappings.items()):
        raise NpuError(Code.PARAM_INVALID, f"some of the {size_bytes:,} addresses at {address:#x} are mapped already")
    return device


@operation("virtual_memory.map")
def map_physical(me: HostThread, address: int, size_bytes: int, handle: int) -> None:
    state = me.cluster.part(_VirtualMemory)
    physical = me.process.handles.get(handle, Physical)
    _check_granular("the address", address)
    if size_bytes != physical.allocation.size_bytes:
        why = f"a mapping takes all {physical.allocation.size_bytes:,} bytes of its memory, not {size_bytes:,}"
        raise NpuError(Code.PARAM_INVALID, why)
    device = _device_for_mapping(me, address, size_bytes)
    if physical.mappings and physical.home is not None:
        me.process.aliases[address] = address + size_bytes, physical.home
        if physical.device is not device:
            me.process.shares[device.number].peers.add(physical.device.number)
    else:
        for other in state.physicals.values():
            other_stop = (other.home or 0) + other.allocation.size_bytes
            if other is not physical and other.home and other.home < address + size_bytes and address < other_stop:
                _move(me, other, other.allocation.address)
        _move(me, physical, address)
        device.memory.map(address, size_bytes)
    physical.mappings += 1
    state.mappings[address] = _Mapping(physical, size_bytes, me.process)


@operation("virtual_memory.unmap")
def unmap(me: HostThread, address: int) -> None:
    mapping = me.cluster.part(_VirtualMemory).mappings.pop(address, None)
    if mapping is None:
        raise NpuError(Code.PARAM_INVALID, f"no mapping starts at {address:#x}")
    physical = mapping.physical
    mapping.process.aliases.pop(address, None)
    physical.mappings -= 1
    home = physical.home or 0
    if physical.mappings == 0 and (device := me.cluster.device_at(home)):
        device.memory.unmap(home, mapping.size_bytes)
        me.cluster.engine.epoch += 1
    _free_if_unused(me, physical)


def mapping_at(me: HostThread, address: int) -> tuple[int, int, Physical]:
    """Return the start, the size and the memory of the mapping that holds the address."""
    for start, mapping in me.cluster.part(_VirtualMemory).mappings.items():
        if start <= address < start + mapping.size_bytes:
            return start, mapping.size_bytes, mapping.physical
    raise NpuError(Code.PARAM_INVALID, f"{address:#x} lies in no mapping")


@operation("virtual_memory.show_host_memory")
def show_host_memory(me: HostThread) -> None:
    """Let the process's kernels reach host memory, since it has mapped some for them."""
    me.require_context()
    me.process.shows_host_memory = True
