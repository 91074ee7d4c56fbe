"""The caching allocator as PyTorch shows it: its settings, statistics, snapshot and message."""

from bisect import bisect_left
from collections import deque
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from npudbg._core.caching import Caching
from npudbg.runtime.state.devices import DeviceShare
from npudbg.runtime.state.objects import Allocation
from npudbg.trace.ranges import Ranges
from npudbg.trace.rows import MemoryAction

_SMALL_BYTES = 1 << 20
_address = attrgetter("address")


class _Event(NamedTuple):
    action: MemoryAction
    pool: str
    address: int | None
    size_bytes: int
    stream_key: int
    stack_id: int


class _Segment(NamedTuple):
    start: int
    stop: int
    stream_key: int


def _size(count: int) -> str:
    """Write a size as torch_npu's message does."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count > 1 << shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} bytes"


def _inactive_block(start: int, stop: int) -> dict[str, Any]:
    return {"address": start, "size": stop - start, "requested_size": 0, "state": "inactive", "frames": []}


class Account:
    """The allocator's books for one device."""

    def __init__(self, share: DeviceShare) -> None:
        self.share = share
        self.cluster = share.process.cluster
        self.device = share.device
        self.device.memory.prefers_own_addresses = True  # So that `data_ptr()` is the address that the trace shows.
        self.reset_peaks()
        self.failures = 0
        self.history: deque[tuple[_Event, int]] | None = None
        """The latest events, each with the device's free bytes after it."""
        self._segments: dict[tuple[str, int], Ranges] = {}
        """What each pool and stream has reserved."""
        self._starts: dict[int, int] = {}
        """The stack that reserved each segment."""
        self._unclaimed: list[tuple[int, int]] = []
        """The ranges that were just reserved. They belong to the stream of the allocation that follows."""
        self.share.on_memory_event = self._note

    def _note(self, *fields: Any) -> None:
        event = _Event(*fields)
        start = event.address or 0
        if event.action == MemoryAction.ALLOC:
            if self._unclaimed:
                self._segments.setdefault((event.pool, event.stream_key), Ranges()).add(self._unclaimed)
                self._unclaimed = []
            self.peaks["allocated"] = max(self.peaks["allocated"], self.device.allocated_bytes)
        elif event.action == MemoryAction.RESERVE:
            self._unclaimed.append((start, start + event.size_bytes))
            self._starts[start] = event.stack_id
            self.peaks["reserved"] = max(self.peaks["reserved"], self.reserved_bytes)
        elif event.action == MemoryAction.RELEASE:
            self._starts.pop(start, None)
            for ranges in self._segments.values():
                ranges.remove([(start, start + event.size_bytes)])
        elif event.action == MemoryAction.OOM:
            self.failures += 1
        if self.history is not None:
            self.history.append((event, self.free_bytes))

    @property
    def is_expandable(self) -> bool:
        return self.share.main.name == "expandable"

    @property
    def reserved_bytes(self) -> int:
        return self.share.main.allocator.reserved_bytes

    @property
    def free_bytes(self) -> int:
        return self.device.budget.capacity - self.device.budget.reserved_bytes

    def reset_peaks(self) -> None:
        self.peaks = {"allocated": self.device.allocated_bytes, "reserved": self.reserved_bytes}

    def keep_history(self, length: int | None) -> None:
        self.history = None if length is None else deque(self.history or (), length)

    def out_of_memory(self, size_bytes: int) -> str:
        """Return torch_npu's message for a failed request. It names the segment that the request needed."""
        allocator = self.share.main.allocator
        total_bytes = self.cluster.chip.memory.size_bytes
        allowed = ""
        if isinstance(allocator, Caching):
            size_bytes = allocator.segment_for(size_bytes)
            if allocator.allowed <= total_bytes:
                allowed = f"{_size(allocator.allowed)} allowed; "
        return (
            f"NPU out of memory. Tried to allocate {_size(size_bytes)} (NPU {self.share.number}; "
            f"{_size(total_bytes)} total capacity; {_size(self.device.allocated_bytes)} already allocated; "
            f"{_size(allocator.allocated_bytes)} current active; {_size(self.free_bytes)} free; {allowed}"
            f"{_size(self.reserved_bytes)} reserved in total by PyTorch). `npudbg memory` gives the cause."
        )

    def statistics(self) -> dict[str, int]:
        device = self.device
        live = device.allocations.values()
        found = {
            "allocated_bytes.all.current": device.allocated_bytes,
            "allocated_bytes.all.peak": self.peaks["allocated"],
            "reserved_bytes.all.current": self.reserved_bytes,
            "reserved_bytes.all.peak": self.peaks["reserved"],
            "active_bytes.all.current": self.share.main.allocator.allocated_bytes,
            "num_ooms": self.failures,
            "requested_bytes.all.current": sum(one.size_bytes for one in live),
            "allocation.all.current": len(live),
            "active.all.current": len(live) + len(self.share.deferred),
        }
        segments = self.segments(with_frames=False)
        found["segment.all.current"] = len(segments)
        split = [one["total_size"] - one["active_size"] for one in segments if one["active_size"]]
        found["inactive_split_bytes.all.current"] = sum(split)
        for kind in ("small", "large"):
            for name, key in (("allocated", "allocated_size"), ("reserved", "total_size"), ("active", "active_size")):
                total = sum(one[key] for one in segments if one["segment_type"] == kind)
                found[f"{name}_bytes.{kind}_pool.current"] = total
        return dict(sorted(found.items()))

    def _frames(self, stack_id: int | None) -> list[dict[str, Any]]:
        frames = self.cluster.recording.frames(stack_id)
        return [{"filename": file, "line": line, "name": name} for file, line, name in frames]

    def _stream(self, key: int) -> int:
        return self.cluster.streams[key].handle if key in self.cluster.streams else 0

    def _blocks(self, segment: _Segment, inside: list[Allocation], with_frames: bool) -> list[dict[str, Any]]:
        """Describe a segment's allocations, and the gaps between them as inactive blocks."""
        blocks = []
        position = segment.start
        for allocation in inside:
            if position < allocation.address:
                blocks.append(_inactive_block(position, allocation.address))
            blocks.append(
                {
                    "address": allocation.address,
                    "size": allocation.actual_bytes,
                    "requested_size": allocation.size_bytes,
                    "state": "active_allocated" if allocation.free_ns is None else "active_pending_free",
                    "frames": self._frames(allocation.alloc_stack_id) if with_frames else [],
                }
            )
            position = allocation.address + allocation.actual_bytes
        if position < segment.stop:
            blocks.append(_inactive_block(position, segment.stop))
        return blocks

    def _reserved_segments(self) -> list[_Segment]:
        """Return the segments by address. Neighbouring pages of an expandable range count as one."""
        found = []
        for (_, stream_key), ranges in self._segments.items():
            for low, high in ranges:
                starts = [low] if self.is_expandable else sorted(at for at in self._starts if low <= at < high)
                found += [_Segment(start, stop, stream_key) for start, stop in pairwise([*starts, high])]
        return sorted(found)

    def _describe(self, segment: _Segment, inside: list[Allocation], with_frames: bool) -> dict[str, Any]:
        size_bytes = segment.stop - segment.start
        live = [allocation for allocation in inside if allocation.free_ns is None]
        is_small = inside[0].actual_bytes <= _SMALL_BYTES if inside else size_bytes <= 2 * _SMALL_BYTES
        return {
            "device": self.share.number,
            "address": segment.start,
            "total_size": size_bytes,
            "allocated_size": sum(allocation.actual_bytes for allocation in live),
            "active_size": sum(allocation.actual_bytes for allocation in inside),
            "requested_size": sum(allocation.size_bytes for allocation in live),
            "stream": self._stream(segment.stream_key),
            "segment_type": "small" if is_small else "large",
            "segment_pool_id": (0, 0),
            "is_expandable": self.is_expandable,
            "frames": self._frames(self._starts.get(segment.start)) if with_frames else [],
            "blocks": self._blocks(segment, inside, with_frames),
        }

    def segments(self, with_frames: bool = True) -> list[dict[str, Any]]:
        """Return the `segments` of a snapshot."""
        waiting = [allocation for allocation, _ in self.share.deferred]
        held = sorted([*self.device.allocations.values(), *waiting], key=_address)
        found = []
        for segment in self._reserved_segments():
            first = bisect_left(held, segment.start, key=_address)
            stop = bisect_left(held, segment.stop, key=_address)
            found.append(self._describe(segment, held[first:stop], with_frames))
        return found

    def _action_names(self, action: MemoryAction, was_deferred: bool) -> list[str]:
        if action == MemoryAction.FREE:
            return ["free_completed"] if was_deferred else ["free_requested", "free_completed"]
        if action == MemoryAction.RESERVE:
            return ["segment_map" if self.is_expandable else "segment_alloc"]
        if action == MemoryAction.RELEASE:
            return ["segment_unmap" if self.is_expandable else "segment_free"]
        return [{MemoryAction.ALLOC: "alloc", MemoryAction.DEFER: "free_requested", MemoryAction.OOM: "oom"}[action]]

    def trace(self) -> list[dict[str, Any]]:
        """Return the device's entry in the `device_traces` of a snapshot."""
        found = []
        deferred: set[int | None] = set()
        reservations: list[dict[str, Any]] = []
        for event, free_bytes in self.history or ():
            place = {"device_free": free_bytes} if event.address is None else {"addr": event.address}
            stream = self._stream(event.stream_key)
            details = place | {"size": event.size_bytes, "stream": stream, "frames": self._frames(event.stack_id)}
            names = self._action_names(event.action, event.address in deferred)
            found += [{"action": name} | details for name in names]
            if event.action == MemoryAction.DEFER:
                deferred.add(event.address)
            else:
                deferred.discard(event.address)
            # A new segment is of the stream of the allocation that follows it.
            if event.action == MemoryAction.RESERVE:
                reservations.append(found[-1])
            elif event.action == MemoryAction.ALLOC:
                while reservations:
                    reservations.pop()["stream"] = stream
        return found
