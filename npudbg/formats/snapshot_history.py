"""Rebuilds one device's memory history from a snapshot.

A snapshot has the final state and a history that may start anywhere. Undoing the history gives the first state, from
which the events are then played forward. The history has only the requested sizes, so the size of each block is
worked out from the allocator's rules.
"""

from bisect import bisect_left, bisect_right, insort
from dataclasses import dataclass
from typing import Any

from npudbg.diagnosis.codes import Code
from npudbg.formats.builder import Builder
from npudbg.formats.files import Source
from npudbg.text import size
from npudbg.trace.importing.records import Allocation, MemoryEvent
from npudbg.trace.ranges import Ranges
from npudbg.trace.rows import MemoryAction

ACTIONS = (
    "alloc",
    "free_requested",
    "free_completed",
    "free",
    "segment_alloc",
    "segment_free",
    "segment_map",
    "segment_unmap",
    "oom",
)
_ROUNDING_BYTES = 512
_MIB = 1 << 20
_MOST_FRAMES = 1000
Entry = dict[str, Any]
"""A segment, block, event or frame, as the pickle has it."""


def number_in(entry: Entry, key: str, default: int | None = None) -> int:
    """Return a size, an address or the like. Raise ValueError if it is not a plausible one."""
    value = entry[key] if default is None else entry.get(key, default)
    if not isinstance(value, int) or not 0 <= value < 1 << 56:
        shown = str(value)[:20] if isinstance(value, int | str | float) else "no number"
        raise ValueError(f"its {key} is {shown}")
    return value


class SnapshotContext:
    """What the devices of one snapshot share: the allocator's settings, and the ids of stacks and streams."""

    def __init__(self, builder: Builder, source: Source, padding_bytes: int, is_expandable: bool) -> None:
        self.builder = builder
        self.source = source
        self.padding_bytes = padding_bytes
        self.is_expandable = is_expandable
        self._stacks: dict[int, tuple[int | None, object]] = {}
        """By the identity of a list of frames, which is kept with its id so that the identity is not used again."""
        self._streams: dict[object, int] = {None: 0}

    def stream_key(self, stream: object) -> int:
        return self._streams.setdefault(stream, len(self._streams) - 1)

    def stack(self, entry: Entry) -> int | None:
        """Return the id of the entry's stack. Native frames count only if it has no Python frames."""
        listed = entry.get("frames") or ()
        if id(listed) not in self._stacks:
            frames = [
                (frame["filename"], number_in(frame, "line", 0), frame["name"])
                for frame in listed[:_MOST_FRAMES]
                if frame.get("line", 0) != -1
            ]
            if not all(isinstance(file, str) and isinstance(name, str) for file, _, name in frames):
                raise ValueError("a frame has no name")
            python = [(file, line, name) for file, line, name in frames if line and not _is_native(file)]
            stack_id = self.builder.stack(python or frames) if frames else None
            self._stacks[id(listed)] = stack_id, listed
        return self._stacks[id(listed)][0]


def _is_native(file: str) -> bool:
    return file.endswith((".cpp", ".c", ".h"))


@dataclass
class Block:
    """A block in use. It is pending once the program has freed it, while a stream may still use it."""

    size_bytes: int
    stream: object
    stack_id: int | None = None
    actual_bytes: int | None = None
    is_pending: bool = False
    allocation: Allocation | None = None
    allocation_id: int = 0


class DeviceHistory:
    """One device's segments and blocks. It starts at the first state; `begin` and `apply` write it into the trace."""

    def __init__(self, context: SnapshotContext, device: int, segments: list[Entry], events: list[Entry]) -> None:
        self.context = context
        self.events = events
        self._builder = context.builder
        self._device = device
        self._segment_sizes: dict[int, int] = {}
        """The ordinary segments, by address."""
        self._blocks: dict[int, Block] = {}
        self._final_sizes: dict[int, int] = {}
        """The true size of each block that is there at the end, by the index of the event that allocated it."""
        self._allocated_bytes = 0
        self._reserved_bytes = 0
        mapped = []
        for segment in segments:
            address = number_in(segment, "address")
            if segment.get("is_expandable"):
                mapped.append((address, address + number_in(segment, "total_size")))
            else:
                self._segment_sizes[address] = number_in(segment, "total_size")
            self._add_final_blocks(segment)
        self._mapped = Ranges(mapped)
        """The memory of expandable segments."""
        for index in reversed(range(len(events))):
            self._undo(index, events[index])
        self._segment_addresses = sorted(self._segment_sizes)
        self._block_addresses = sorted(self._blocks)

    def _add_final_blocks(self, segment: Entry) -> None:
        address = segment["address"]
        for block in segment["blocks"]:
            address = number_in(block, "address", address)
            actual_bytes = number_in(block, "size")
            if block["state"] != "inactive":
                self._blocks[address] = Block(
                    size_bytes=number_in(block, "requested_size", actual_bytes),
                    stream=segment.get("stream"),
                    stack_id=self.context.stack(block),
                    actual_bytes=actual_bytes,
                    is_pending=block["state"] != "active_allocated",
                )
            address += actual_bytes

    def _undo(self, index: int, event: Entry) -> None:
        action = event["action"]
        address = number_in(event, "addr", 0)
        size_bytes = number_in(event, "size")
        if action == "alloc":
            block = self._blocks.pop(address, None)
            if block and block.actual_bytes:
                self._final_sizes[index] = block.actual_bytes
        elif action in ("free_completed", "free"):
            self._blocks[address] = Block(size_bytes, event.get("stream"), is_pending=action == "free_completed")
        elif action == "free_requested":
            self._blocks.setdefault(address, Block(size_bytes, event.get("stream"))).is_pending = False
        elif action == "segment_alloc":
            self._segment_sizes.pop(address, None)
        elif action == "segment_free":
            self._segment_sizes[address] = size_bytes
        elif action == "segment_map":
            self._mapped.remove([(address, address + size_bytes)])
        elif action == "segment_unmap":
            self._mapped.add([(address, address + size_bytes)])

    def _segment_end(self, address: int) -> int | None:
        """Return the end of the ordinary segment that holds the address, if one does."""
        position = bisect_right(self._segment_addresses, address)
        if position == 0:
            return None
        start = self._segment_addresses[position - 1]
        end = start + self._segment_sizes[start]
        return end if address < end else None

    def _actual_bytes(self, address: int, requested_bytes: int) -> int:
        """Return the size of a new block. In an ordinary segment, a large one keeps a remainder of up to 1 MiB."""
        padded = max(requested_bytes + self.context.padding_bytes, 1)
        rounded = (padded + _ROUNDING_BYTES - 1) // _ROUNDING_BYTES * _ROUNDING_BYTES
        end = self._segment_end(address)
        if end is None:
            return rounded
        above = bisect_right(self._block_addresses, address)
        if above < len(self._block_addresses):
            end = min(end, self._block_addresses[above])
        room = end - address
        keeps_remainder = rounded > _MIB and room - rounded <= _MIB
        return room if room < rounded or keeps_remainder else rounded

    def _write_block_event(self, time_ns: int, action: MemoryAction, block: Block, stack_id: int | None) -> None:
        assert block.allocation
        event = MemoryEvent(
            time_ns=time_ns,
            device=self._device,
            pool=block.allocation.pool,
            action=action,
            size_bytes=block.size_bytes,
            actual_bytes=block.allocation.actual_bytes,
            allocated_bytes=self._allocated_bytes,
            address=block.allocation.address,
            allocation_id=block.allocation_id,
            stack_id=stack_id,
            stream_key=self.context.stream_key(block.stream),
        )
        self._builder.add_memory_event(event)

    def _change_reserved(
        self, time_ns: int, pool: str, action: MemoryAction, address: int, size_bytes: int, stack_id: int | None = None
    ) -> None:
        self._reserved_bytes += size_bytes if action == MemoryAction.RESERVE else -size_bytes
        event = MemoryEvent(
            time_ns=time_ns,
            device=self._device,
            pool=pool,
            action=action,
            size_bytes=size_bytes,
            actual_bytes=size_bytes,
            allocated_bytes=self._allocated_bytes,
            address=address,
            stack_id=stack_id,
        )
        self._builder.add_memory_event(event)

    def _allocate(self, time_ns: int, address: int, block: Block) -> None:
        actual_bytes = block.actual_bytes or self._actual_bytes(address, block.size_bytes)
        pool = "expandable" if self.context.is_expandable and not self._segment_end(address) else "caching"
        block.allocation = Allocation(
            self._device, pool, address, block.size_bytes, actual_bytes, time_ns, block.stack_id
        )
        block.allocation_id = self._builder.add_allocation(block.allocation)
        self._allocated_bytes += actual_bytes
        self._write_block_event(time_ns, MemoryAction.ALLOC, block, block.stack_id)

    def _end_allocation(self, time_ns: int, block: Block, stack_id: int | None) -> None:
        """Record that the program has let go of the block."""
        assert block.allocation
        self._allocated_bytes -= block.allocation.actual_bytes
        block.is_pending = True
        self._builder.end_allocation(block.allocation_id, block.allocation, time_ns, stack_id)

    def _free(self, time_ns: int, address: int, stack_id: int | None, is_deferred: bool = False) -> None:
        block = self._blocks[address]
        if not block.is_pending:
            self._end_allocation(time_ns, block, stack_id)
        self._write_block_event(time_ns, MemoryAction.DEFER if is_deferred else MemoryAction.FREE, block, stack_id)
        if not is_deferred:
            del self._blocks[address]
            del self._block_addresses[bisect_left(self._block_addresses, address)]

    def begin(self, time_ns: int) -> None:
        """Write the first state as events that all happen at this time."""
        for address in self._segment_addresses:
            self._change_reserved(time_ns, "caching", MemoryAction.RESERVE, address, self._segment_sizes[address])
        for start, stop in self._mapped:
            self._change_reserved(time_ns, "expandable", MemoryAction.RESERVE, start, stop - start)
        for address in self._block_addresses:
            block = self._blocks[address]
            self._allocate(time_ns, address, block)
            if block.is_pending:
                self._end_allocation(time_ns, block, None)
                self._write_block_event(time_ns, MemoryAction.DEFER, block, None)
        what = "blocks from before the history, which get an alloc event at its start"
        self._builder.note(self.context.source, "read", what, len(self._blocks))

    def apply(self, index: int, time_ns: int) -> None:
        """Play one event of the history, and write it."""
        event = self.events[index]
        action = event["action"]
        address = event.get("addr", 0)
        stack_id = self.context.stack(event)
        if action == "alloc":
            if address in self._blocks:
                self._builder.note(self.context.source, "repaired", "blocks that were allocated again with no free", 1)
                self._free(time_ns, address, None)
            self._blocks[address] = Block(event["size"], event.get("stream"), stack_id, self._final_sizes.get(index))
            self._allocate(time_ns, address, self._blocks[address])
            insort(self._block_addresses, address)
        elif action == "oom":
            self._out_of_memory(time_ns, event, stack_id)
        elif action.startswith("segment"):
            self._change_segments(time_ns, action, address, event["size"], stack_id)
        elif address in self._blocks:
            is_deferred = action == "free_requested" and not self._is_completed_at_once(index, address)
            self._free(time_ns, address, stack_id, is_deferred)

    def _is_completed_at_once(self, index: int, address: int) -> bool:
        if index + 1 == len(self.events):
            return False
        following = self.events[index + 1]
        return bool(following["action"] == "free_completed" and following.get("addr") == address)

    def _change_segments(self, time_ns: int, action: str, address: int, size_bytes: int, stack_id: int | None) -> None:
        if action == "segment_alloc" and address not in self._segment_sizes:
            insort(self._segment_addresses, address)
            self._segment_sizes[address] = size_bytes
        elif action == "segment_free" and address in self._segment_sizes:
            self._segment_addresses.remove(address)
            del self._segment_sizes[address]
        pool = "caching" if action in ("segment_alloc", "segment_free") else "expandable"
        change = MemoryAction.RESERVE if action in ("segment_alloc", "segment_map") else MemoryAction.RELEASE
        self._change_reserved(time_ns, pool, change, address, size_bytes, stack_id)

    def _out_of_memory(self, time_ns: int, event: Entry, stack_id: int | None) -> None:
        failure = MemoryEvent(
            time_ns=time_ns,
            device=self._device,
            pool="expandable" if self.context.is_expandable else "caching",
            action=MemoryAction.OOM,
            size_bytes=event["size"],
            # For a failure, this is all the memory that the process could have had at that moment.
            actual_bytes=self._reserved_bytes + number_in(event, "device_free", 0),
            allocated_bytes=self._allocated_bytes,
            stack_id=stack_id,
            stream_key=self.context.stream_key(event.get("stream")),
        )
        is_npu = self.context.padding_bytes > 0
        message = f"device {self._device} is out of memory: {size(event['size'])} requested"
        self._builder.add_failed_allocation(failure, Code.MEMORY_ALLOCATION.value if is_npu else None, message)
