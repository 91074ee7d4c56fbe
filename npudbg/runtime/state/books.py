"""The caching allocator as PyTorch shows it: its statistics, snapshot and message."""

from bisect import bisect_left
from collections import deque
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from npudbg._core.caching import Caching
from npudbg._core.tally import Tally
from npudbg.runtime.state.devices import DeviceShare
from npudbg.runtime.state.objects import Allocation
from npudbg.runtime.state.private_pools import SHARED
from npudbg.settings.policies import parse_policy
from npudbg.trace.ranges import Ranges
from npudbg.trace.records import MemoryEvent
from npudbg.trace.rows import MemoryAction

_NO_LIMIT = 1 << 62
_address = attrgetter("address")


class _Segment(NamedTuple):
    start: int
    stop: int
    stream_key: int
    is_small: bool


def _size(count: int) -> str:
    """Write a size as torch_npu's message does."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count > 1 << shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} bytes"


def _inactive_block(start: int, stop: int) -> dict[str, Any]:
    return {"address": start, "size": stop - start, "requested_size": 0, "state": "inactive", "frames": []}


class Books:
    """The books of a framework's allocator on one device."""

    def __init__(self, share: DeviceShare) -> None:
        self.share = share
        self.cluster = share.process.cluster
        self.device = share.device
        self.fraction: float = parse_policy(share.policy).options.get("memory_fraction", 1.0)
        self.history: deque[tuple[MemoryEvent, int]] | None = None
        """The latest events, each with the device's free bytes after it."""
        self._caching = share.main.allocator if isinstance(share.main.allocator, Caching) else None
        self._max_split = self._caching.max_split if self._caching else _NO_LIMIT
        self._tally = Tally(self._max_split)
        if self._caching:
            self._caching.tally = self._tally
        self._is_small = {
            share.main.tier_name(at): name == "small" for at, name in enumerate(share.main.allocator.tiers)
        }
        """For the name of each tier of the main pool, whether it is the small one."""
        self._segments: dict[tuple[bool, int], Ranges] = {}
        """What each tier and stream has reserved."""
        self._starts: dict[int, int] = {}
        """The stack that reserved each segment."""
        self._unclaimed: list[tuple[int, int]] = []
        """The ranges that were just reserved. They belong to the stream of the allocation that follows."""
        self._deferred: set[int] = set()
        """The addresses of freed blocks that other streams still use."""
        self.reset_sums()
        for allocation in self.device.allocations.values():
            if allocation.source is share.main:
                self._count_new(self._is_small[allocation.pool], allocation.actual_bytes, allocation.size_bytes)
        self._tally.count_reserved(False, 0, self.reserved_bytes)

    def _count_new(self, is_small: bool, actual_bytes: int, size_bytes: int) -> None:
        self._tally.count_held(is_small, 1, actual_bytes)
        self._tally.count_active(is_small, 1, actual_bytes, size_bytes)

    def note(self, event: MemoryEvent, pool: str) -> None:
        is_small = self._is_small.get(pool)
        if is_small is None:
            return
        start = event.address or 0
        if event.action == MemoryAction.ALLOC:
            if self._unclaimed:
                self._segments.setdefault((is_small, event.stream_key), Ranges()).add(self._unclaimed)
                self._unclaimed = []
            self._count_new(is_small, event.actual_bytes, event.size_bytes)
        elif event.action == MemoryAction.FREE:
            if start in self._deferred:
                self._deferred.remove(start)
            else:
                self._tally.count_held(is_small, -1, event.actual_bytes)
            self._tally.count_active(is_small, -1, event.actual_bytes, event.size_bytes)
        elif event.action == MemoryAction.DEFER:
            self._deferred.add(start)
            self._tally.count_held(is_small, -1, event.actual_bytes)
        elif event.action == MemoryAction.OOM:
            self._counts["num_ooms"] += 1
        else:
            self._note_segment(event, is_small)
        if self.history is not None:
            self.history.append((event, self.free_bytes))

    def _note_segment(self, event: MemoryEvent, is_small: bool) -> None:
        start = event.address or 0
        segments = 0 if self.is_expandable else 1
        if event.action == MemoryAction.RESERVE:
            self._unclaimed.append((start, start + event.size_bytes))
            self._starts[start] = event.stack_id or 0
            self._counts["num_device_alloc"] += 1
            self._tally.count_reserved(is_small, segments, event.size_bytes)
        else:
            self._starts.pop(start, None)
            for ranges in self._segments.values():
                ranges.remove([(start, start + event.size_bytes)])
            self._counts["num_device_free"] += 1
            self._tally.count_reserved(is_small, -segments, -event.size_bytes)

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
        self._tally.reset_peaks()

    def reset_sums(self) -> None:
        self._tally.reset_sums()
        self._counts = {"num_ooms": 0, "num_device_alloc": 0, "num_device_free": 0}
        self._earlier_retries = self._caching.retries if self._caching else 0

    def keep_history(self, length: int | None) -> None:
        self.history = None if length is None else deque(self.history or (), length)

    def out_of_memory(self, size_bytes: int) -> str:
        """Return torch_npu's message for a failed request. It names the segment that the request needed."""
        if size_bytes >= 1 << 60:
            return "NPU out of memory. Tried to allocate more than 1EB memory."
        allocator = self.share.main.allocator
        allocated_bytes = self._tally.nested()["allocated_bytes"]["all"]["current"]
        total_bytes = self.cluster.chip.memory.size_bytes
        allowed = ""
        if isinstance(allocator, Caching):
            size_bytes = allocator.segment_for(size_bytes)
            if allocator.allowed <= total_bytes:
                allowed = f"{_size(allocator.allowed)} allowed; "
        return (
            f"NPU out of memory. Tried to allocate {_size(size_bytes)} (NPU {self.share.number}; "
            f"{_size(total_bytes)} total capacity; {_size(allocated_bytes)} already allocated; "
            f"{_size(allocator.allocated_bytes)} current active; {_size(self.free_bytes)} free; {allowed}"
            f"{_size(self.reserved_bytes)} reserved in total by PyTorch). `npudbg memory` gives the cause."
        )

    def statistics(self) -> dict[str, Any]:
        """Return what `memory_stats_as_nested_dict` does."""
        retries = self._caching.retries - self._earlier_retries if self._caching else 0
        found: dict[str, Any] = self._tally.nested() | self._counts
        found["max_split_size"] = self._max_split if self._max_split < _NO_LIMIT else -1
        found["num_alloc_retries"] = found["num_sync_all_streams"] = retries
        return found

    def _frames(self, stack_id: int | None) -> list[dict[str, Any]]:
        frames = self.cluster.recording.frames(stack_id)
        return [{"filename": file, "line": line, "name": name} for file, line, name in frames]

    def _stream(self, key: int) -> int:
        _, key = self.share.private_pools.owner_of(key)
        return self.cluster.streams[key].handle if key in self.cluster.streams else 0

    def _blocks(self, segment: _Segment, inside: list[Allocation]) -> list[dict[str, Any]]:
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
                    "frames": self._frames(allocation.alloc_stack_id),
                }
            )
            position = allocation.address + allocation.actual_bytes
        if position < segment.stop:
            blocks.append(_inactive_block(position, segment.stop))
        return blocks

    def _expands(self, key: int) -> bool:
        return self.is_expandable and self.share.private_pools.owner_of(key)[0] == SHARED

    def _reserved_segments(self) -> list[_Segment]:
        """Return the segments by address. Neighbouring pages of an expandable range count as one."""
        found = []
        for (is_small, key), ranges in self._segments.items():
            for low, high in ranges:
                starts = [low] if self._expands(key) else sorted(at for at in self._starts if low <= at < high)
                found += [_Segment(start, stop, key, is_small) for start, stop in pairwise([*starts, high])]
        return sorted(found)

    def _describe(self, segment: _Segment, inside: list[Allocation]) -> dict[str, Any]:
        size_bytes = segment.stop - segment.start
        live = [allocation for allocation in inside if allocation.free_ns is None]
        return {
            "device": self.share.number,
            "address": segment.start,
            "total_size": size_bytes,
            "allocated_size": sum(allocation.actual_bytes for allocation in live),
            "active_size": sum(allocation.actual_bytes for allocation in inside),
            "requested_size": sum(allocation.size_bytes for allocation in live),
            "stream": self._stream(segment.stream_key),
            "segment_type": "small" if segment.is_small else "large",
            "segment_pool_id": self.share.private_pools.owner_of(segment.stream_key)[0],
            "is_expandable": self._expands(segment.stream_key),
            "frames": self._frames(self._starts.get(segment.start)),
            "blocks": self._blocks(segment, inside),
        }

    def segments(self) -> list[dict[str, Any]]:
        """Return the `segments` of a snapshot."""
        waiting = [allocation for allocation, _ in self.share.deferred]
        held = sorted([*self.device.allocations.values(), *waiting], key=_address)
        found = []
        for segment in self._reserved_segments():
            first = bisect_left(held, segment.start, key=_address)
            stop = bisect_left(held, segment.stop, key=_address)
            found.append(self._describe(segment, held[first:stop]))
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
            names = self._action_names(MemoryAction(event.action), event.address in deferred)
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
