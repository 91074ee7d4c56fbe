"""The caching allocator as PyTorch shows it: its settings, statistics, snapshot and message."""

import os
from collections import deque
from itertools import pairwise
from typing import Any

from npudbg.errors import NpudbgError
from npudbg.runtime.state.devices import DeviceShare
from npudbg.runtime.state.objects import Allocation
from npudbg.settings.policies import parse_policy
from npudbg.trace.ranges import Ranges
from npudbg.trace.rows import MemoryAction

SETTINGS = "PYTORCH_NPU_ALLOC_CONF"
_WITHOUT_EFFECT = ("base_addr_aligned_kb", "page_size", "multi_stream_lazy_reclaim", "pin_memory_expandable_segments")
_SMALL_BYTES = 1 << 20
Event = tuple[MemoryAction, str, int | None, int, int, int]


def allocator_setting() -> str:
    """The environment's settings, as `--allocator` would take them."""
    text = os.environ.get(SETTINGS, "")
    given = dict(part.replace(" ", "").partition(":")[::2] for part in text.split(",") if part.strip())
    expandable = given.pop("expandable_segments", "False")
    policy = ",".join(
        ["expandable" if expandable == "True" else "caching"]
        + [f"{name}={value}" for name, value in given.items() if name not in _WITHOUT_EFFECT]
    )
    try:
        if expandable not in ("True", "False"):
            raise NpudbgError(f"expandable_segments must be True or False, not {expandable!r}.")
        parse_policy(policy)
    except NpudbgError as error:
        raise RuntimeError(f"{SETTINGS}={text} cannot be used: {error}") from None
    return policy


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count > 1 << shift:
            return f"{count / (1 << shift):.2f} {unit}"
    return f"{count} bytes"


class Account:
    """One device's. `pointer` is where its memory lies in this process."""

    def __init__(self, share: DeviceShare) -> None:
        self.share = share
        self.cluster = share.process.cluster
        self.device = share.device
        self.pointer = share.device.memory.expose()
        self.reset_peaks()
        self.failures = 0
        self.history: deque[tuple[Event, int]] | None = None
        """With the device's free bytes."""
        self._segments: dict[tuple[str, int], Ranges] = {}
        """What each pool and stream has reserved."""
        self._starts: dict[int, int] = {}
        """The stack that reserved each segment."""
        self._unclaimed: list[Event] = []
        self.share.on_memory_event = self._note

    def _note(self, *event: Any) -> None:
        action, pool, address, size_bytes, stream_key, stack_id = event
        if action == MemoryAction.ALLOC:
            for _, _, start, length, _, _ in self._unclaimed:  # The request that they were reserved for owns them.
                self._segments.setdefault((pool, stream_key), Ranges()).add([(start or 0, (start or 0) + length)])
            self._unclaimed.clear()
            if self.device.allocated_bytes > self.peaks["allocated"]:
                self.peaks["allocated"] = self.device.allocated_bytes
        elif action == MemoryAction.RESERVE:
            self._unclaimed.append(event)
            self._starts[address], self.peaks["reserved"] = stack_id, max(self.peaks["reserved"], self.reserved_bytes)
        elif action == MemoryAction.RELEASE:
            self._starts.pop(address, None)
            for ranges in self._segments.values():
                ranges.remove([(address, address + size_bytes)])
        self.failures += action == MemoryAction.OOM
        if self.history is not None:
            self.history.append((event, self.free_bytes))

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
        device, rounded = self.device, -(-(size_bytes + 32) // 512) * 512
        asked = 2 << 20 if rounded <= _SMALL_BYTES else 20 << 20 if rounded < 10 << 20 else -(-rounded >> 21) << 21
        return (
            f"NPU out of memory. Tried to allocate {_size(asked)} (NPU {device.number}; "
            f"{_size(self.cluster.chip.memory.size_bytes)} total capacity; {_size(device.allocated_bytes)} already "
            f"allocated; {_size(self.share.main.allocator.allocated_bytes)} current active; "
            f"{_size(self.free_bytes)} free; {_size(self.reserved_bytes)} reserved in total by PyTorch). "
            "`npudbg memory` gives the cause."
        )

    def statistics(self) -> dict[str, int]:
        device, live = self.device, self.device.allocations.values()
        found = {
            "allocated_bytes.all.current": device.allocated_bytes, "allocated_bytes.all.peak": self.peaks["allocated"],
            "reserved_bytes.all.current": self.reserved_bytes, "reserved_bytes.all.peak": self.peaks["reserved"],
            "active_bytes.all.current": self.share.main.allocator.allocated_bytes, "num_ooms": self.failures,
            "requested_bytes.all.current": sum(one.size_bytes for one in live), "allocation.all.current": len(live),
            "active.all.current": len(live) + len(self.share.deferred),
        }  # fmt: skip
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

    def _blocks(self, start: int, stop: int, inside: list[Allocation], with_frames: bool) -> list[dict[str, Any]]:
        blocks = []
        for one in [*inside, None]:
            if start < (end := one.address if one else stop):
                gap = {"address": start, "size": end - start, "requested_size": 0, "state": "inactive", "frames": []}
                blocks.append(gap)
            if one:
                state = "active_allocated" if one.free_ns is None else "active_pending_free"
                frames = self._frames(one.alloc_stack_id) if with_frames else []
                sizes = {"size": one.actual_bytes, "requested_size": one.size_bytes}
                blocks.append({"address": one.address, **sizes, "state": state, "frames": frames})
                start = one.address + one.actual_bytes
        return blocks

    def segments(self, with_frames: bool = True) -> list[dict[str, Any]]:
        device, found, grows = self.device, [], self.share.main.name == "expandable"
        held = sorted(
            [*device.allocations.values(), *(one for one, _ in self.share.deferred)], key=lambda a: -a.address
        )
        extents = []
        for (_, stream_key), ranges in self._segments.items():
            for low, high in ranges:
                edges = [low, high] if grows else [*sorted(at for at in self._starts if low <= at < high), high]
                extents += [(start, stop, stream_key) for start, stop in pairwise(edges)]
        for start, stop, stream_key in sorted(extents):
            inside = []
            while held and held[-1].address < stop:
                inside += [one for one in [held.pop()] if one.address >= start]
            live = [one for one in inside if one.free_ns is None]
            is_small = inside[0].actual_bytes <= _SMALL_BYTES if inside else stop - start <= 2 * _SMALL_BYTES
            found.append({
                "device": device.number, "address": start, "total_size": stop - start,
                "allocated_size": sum(one.actual_bytes for one in live),
                "active_size": sum(one.actual_bytes for one in inside),
                "requested_size": sum(one.size_bytes for one in live), "stream": self._stream(stream_key),
                "segment_type": "small" if is_small else "large", "segment_pool_id": (0, 0), "is_expandable": grows,
                "frames": self._frames(self._starts.get(start)) if with_frames else [],
                "blocks": self._blocks(start, stop, inside, with_frames),
            })  # fmt: skip
        return found

    def trace(self) -> list[dict[str, Any]]:
        grows, found = self.share.main.name == "expandable", []
        pending: set[int | None] = set()
        history, owner = list(self.history or ()), 0
        owners = [owner := event[4] if event[0] == MemoryAction.ALLOC else owner for event, _ in reversed(history)]
        for (action, _, address, size_bytes, key, stack_id), free_bytes in history:
            owner, names = owners.pop(), {
                MemoryAction.ALLOC: ["alloc"], MemoryAction.DEFER: ["free_requested"], MemoryAction.OOM: ["oom"],
                MemoryAction.FREE: ["free_requested", "free_completed"][address in pending :],
                MemoryAction.RESERVE: ["segment_map" if grows else "segment_alloc"],
                MemoryAction.RELEASE: ["segment_unmap" if grows else "segment_free"],
            }[action]  # fmt: skip
            (pending.add if action == MemoryAction.DEFER else pending.discard)(address)
            where = {"device_free": free_bytes} if address is None else {"addr": address}
            stream, frames = self._stream(owner if action == MemoryAction.RESERVE else key), self._frames(stack_id)
            found += [{"action": n, **where, "size": size_bytes, "stream": stream, "frames": frames} for n in names]
        return found
