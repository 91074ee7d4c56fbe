"""PyTorch's and torch_npu's memory snapshots.

A snapshot has the final state and a history that may start anywhere. Undoing the history gives the first state.
The history has requested sizes only, so a block's own size follows from the allocator's rules.
"""

import json
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from dataclasses import dataclass
from typing import Any

from npudbg._core.pickles import RefusedPickle, loads
from npudbg.diagnosis.codes import Code
from npudbg.formats.builder import Builder
from npudbg.formats.files import Source
from npudbg.formats.runs import Run
from npudbg.text import size
from npudbg.trace.ranges import Ranges
from npudbg.trace.rows import MemoryAction

ALLOC, FREE, RESERVE, RELEASE, OOM, DEFER = MemoryAction
_LARGEST_BYTES = 4 << 30
_MIB = 1 << 20
_ACTIONS = (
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
Entry = dict[str, Any]


def _number(entry: Entry, key: str, default: int | None = None) -> int:
    value = entry[key] if default is None else entry.get(key, default)
    if not isinstance(value, int) or not 0 <= value < 1 << 56:
        raise ValueError(f"its {key} is {str(value)[:20] if isinstance(value, int | str | float) else 'no number'}")
    return value


@dataclass
class Block:
    size_bytes: int
    stream: object
    stack_id: int | None = None
    actual_bytes: int | None = None
    is_pending: bool = False
    row: list[Any] | None = None


class DeviceHistory:
    def __init__(self, reader: "SnapshotReader", device: int, segments: list[Entry], events: list[Entry]) -> None:
        self.reader, self.builder, self.device, self.events = reader, reader.builder, device, events
        self.segments = {
            _number(s, "address"): _number(s, "total_size") for s in segments if not s.get("is_expandable")
        }
        self.mapped = Ranges(
            (s["address"], _number(s, "address") + _number(s, "total_size")) for s in segments if s.get("is_expandable")
        )
        self.blocks: dict[int, Block] = {}
        self.final_sizes: dict[int, int] = {}
        """By the index of the event that allocated a block which is there at the end."""
        self.allocated = self.reserved = 0
        for segment in segments:
            address = segment["address"]
            for block in segment["blocks"]:
                address, actual = _number(block, "address", address), _number(block, "size")
                if block["state"] != "inactive":
                    stack_id, is_pending = reader.stack(block), block["state"] != "active_allocated"
                    requested = _number(block, "requested_size", actual)
                    self.blocks[address] = Block(requested, segment.get("stream"), stack_id, actual, is_pending)
                address += actual
        for index in reversed(range(len(events))):
            self._undo(index, events[index])
        self._starts, self._taken = sorted(self.segments), sorted(self.blocks)

    def _undo(self, index: int, event: Entry) -> None:
        action, address, size_bytes = event["action"], _number(event, "addr", 0), _number(event, "size")
        if action == "alloc":
            block = self.blocks.pop(address, None)
            if block and block.actual_bytes:
                self.final_sizes[index] = block.actual_bytes
        elif action in ("free_completed", "free"):
            self.blocks[address] = Block(size_bytes, event.get("stream"), is_pending=action != "free")
        elif action == "free_requested":
            self.blocks.setdefault(address, Block(size_bytes, event.get("stream"))).is_pending = False
        elif action == "segment_alloc":
            self.segments.pop(address, None)
        elif action == "segment_free":
            self.segments[address] = size_bytes
        elif action != "oom":
            (self.mapped.remove if action == "segment_map" else self.mapped.add)([(address, address + size_bytes)])

    def _segment_end(self, address: int) -> int | None:
        at = bisect_right(self._starts, address) - 1
        end = self._starts[at] + self.segments[self._starts[at]] if at >= 0 else 0
        return end if address < end else None

    def _actual(self, address: int, requested: int) -> int:
        """A large block keeps a remainder of up to 1 MiB, unless its segment is expandable."""
        rounded, end = -(-max(requested + self.reader.pad, 1) // 512) * 512, self._segment_end(address)
        if end is None:
            return rounded
        above = bisect_right(self._taken, address)
        room = min(end, *self._taken[above : above + 1], end) - address
        return room if room < rounded or (rounded > _MIB and room - rounded <= _MIB) else rounded

    def _note(self, time_ns: int, pool: str, action: MemoryAction, address: int | None, *rest: Any) -> int:
        size_bytes, life, stack_id, actual, stream = rest
        pool_id, key = self.builder.once("_pool", self.device, pool), self.reader.stream_key(stream)
        row = (
            time_ns,
            self.device,
            pool_id,
            action.value,
            address,
            size_bytes,
            life,
            stack_id,
            self.allocated,
            actual,
            key,
        )
        return self.builder.add("_memory_event", *row)

    def _reserve(
        self, time_ns: int, pool: str, action: MemoryAction, address: int, size_bytes: int, stack_id: int | None
    ) -> None:
        self.reserved += size_bytes if action == RESERVE else -size_bytes
        self._note(time_ns, pool, action, address, size_bytes, None, stack_id, size_bytes, None)

    def _allocate(self, time_ns: int, address: int, block: Block) -> None:
        actual = block.actual_bytes = block.actual_bytes or self._actual(address, block.size_bytes)
        pool = "caching" if self._segment_end(address) or not self.reader.is_expandable else "expandable"
        life = self.builder.new_id("_allocation")
        block.row = [
            life,
            self.device,
            pool,
            address,
            block.size_bytes,
            actual,
            None,
            "buffer",
            time_ns,
            block.stack_id,
        ]
        self.builder.row("_allocation", *block.row, *[None] * 6)
        self.allocated += actual
        self._note(time_ns, pool, ALLOC, address, block.size_bytes, life, block.stack_id, actual, block.stream)

    def _free(self, time_ns: int, address: int, action: MemoryAction, stack_id: int | None, is_programs: bool) -> None:
        block = self.blocks[address]
        assert block.row and block.actual_bytes
        if is_programs:
            self.allocated, block.is_pending = self.allocated - block.actual_bytes, True
            self.builder.row("_allocation", *block.row, time_ns, stack_id, *[None] * 4)
        self._note(
            time_ns,
            block.row[2],
            action,
            address,
            block.size_bytes,
            block.row[0],
            stack_id,
            block.actual_bytes,
            block.stream,
        )
        if action == FREE:
            del self.blocks[address], self._taken[bisect_left(self._taken, address)]

    def begin(self, time_ns: int) -> None:
        for address in self._starts:
            self._reserve(time_ns, "caching", RESERVE, address, self.segments[address], None)
        for start, stop in self.mapped:
            self._reserve(time_ns, "expandable", RESERVE, start, stop - start, None)
        for address in self._taken:
            self._allocate(time_ns, address, self.blocks[address])
            if self.blocks[address].is_pending:
                self._free(time_ns, address, DEFER, None, is_programs=True)
        note = "blocks from before the history, which get an alloc event at its start"
        self.builder.note(self.reader.source, "read", note, len(self.blocks))

    def apply(self, index: int, time_ns: int) -> None:
        event = self.events[index]
        action, address, size_bytes, stack_id = (
            event["action"],
            event.get("addr", 0),
            event["size"],
            self.reader.stack(event),
        )
        if action == "alloc":
            if address in self.blocks:
                self.builder.note(self.reader.source, "repaired", "blocks that were allocated again with no free", 1)
                self._free(time_ns, address, FREE, None, not self.blocks[address].is_pending)
            self.blocks[address] = Block(size_bytes, event.get("stream"), stack_id, self.final_sizes.get(index))
            self._allocate(time_ns, address, self.blocks[address])
            insort(self._taken, address)
        elif action == "oom":
            self._out_of_memory(time_ns, event, stack_id)
        elif action.startswith("segment"):
            takes, is_whole = action in ("segment_alloc", "segment_map"), action in ("segment_alloc", "segment_free")
            if is_whole and takes != (address in self.segments):
                insort(self._starts, address) if takes else self._starts.remove(address)
                self.segments.update({address: size_bytes}) if takes else self.segments.pop(address)
            self._reserve(
                time_ns,
                "caching" if is_whole else "expandable",
                RESERVE if takes else RELEASE,
                address,
                size_bytes,
                stack_id,
            )
        elif address in self.blocks:
            following = self.events[index + 1 : index + 2]
            at_once = any(later["action"] == "free_completed" and later.get("addr") == address for later in following)
            waits = action == "free_requested" and not at_once
            self._free(time_ns, address, DEFER if waits else FREE, stack_id, not self.blocks[address].is_pending)

    def _out_of_memory(self, time_ns: int, event: Entry, stack_id: int | None) -> None:
        """The event's actual size holds all that this process could have had then."""
        free, pool = _number(event, "device_free", 0), "expandable" if self.reader.is_expandable else "caching"
        event_id = self._note(
            time_ns, pool, OOM, None, event["size"], None, stack_id, self.reserved + free, event.get("stream")
        )
        message = f"device {self.device} is out of memory: {size(event['size'])} requested"
        code = Code.MEMORY_ALLOCATION.value if self.reader.pad else None
        self.builder.add(
            "_error", time_ns, code, None, message, json.dumps({"memory_event_id": event_id}), None, self.device
        )


class SnapshotReader:
    def __init__(self, builder: Builder, run: Run, source: Source, snapshot: Entry, file_bytes: int) -> None:
        self.builder, self.source = builder, source
        self._stacks: dict[int, int | None] = {}
        self._streams: dict[object, int] = {None: 0}
        if snapshot.get("source") == "simulated":
            builder.facts["source"] = "simulated"
        segments, traces = snapshot["segments"], snapshot.get("device_traces") or []
        if sum(map(len, traces)) + len(traces) + sum(len(segment["blocks"]) + 1 for segment in segments) > file_bytes:
            raise ValueError("it lists more events and blocks than it has bytes")
        blocks = [block for segment in segments for block in segment["blocks"] if block["state"] != "inactive"]
        spare = {block["size"] - block["requested_size"] for block in blocks if "requested_size" in block}
        is_cuda = min(spare, default=32) < 32 or "PYTORCH_CUDA_ALLOC_CONF" in (snapshot.get("allocator_settings") or ())
        self.pad = 0 if is_cuda else 32
        actions = Counter(event["action"] for trace in traces for event in trace)
        self.is_expandable = bool(actions["segment_map"]) or any(segment.get("is_expandable") for segment in segments)
        for action, count in actions.items():
            builder.note(source, "read" if action in _ACTIONS else "left out", f"{action} events", count)
        self.histories = []
        for number in sorted({_number(s, "device", 0) for s in segments} | {n for n, t in enumerate(traces) if t}):
            own = [segment for segment in segments if segment.get("device", 0) == number]
            events = [event for trace in traces[number : number + 1] for event in trace if event["action"] in _ACTIONS]
            self.histories.append(DeviceHistory(self, builder.device(run, number), own, events))

    def stream_key(self, stream: object) -> int:
        return self._streams.setdefault(stream, len(self._streams) - 1)

    def stack(self, entry: Entry) -> int | None:
        """The Python frames, or else those that there are."""
        frames = entry.get("frames") or ()
        if id(frames) not in self._stacks:
            found = [(f["filename"], _number(f, "line", 0), f["name"]) for f in frames[:1000] if f.get("line", 0) != -1]
            if not all(isinstance(file, str) and isinstance(name, str) for file, _, name in found):
                raise ValueError("a frame has no name")
            found = [frame for frame in found if frame[1] and not frame[0].endswith((".cpp", ".c", ".h"))] or found
            self._stacks[id(frames)] = self.builder.stack(found) if found else None
        return self._stacks[id(frames)]


def load_snapshot(builder: Builder, run: Run, source: Source) -> SnapshotReader:
    data = source.whole(_LARGEST_BYTES)
    try:
        snapshot = loads(data)
    except RefusedPickle as error:
        raise source.refuse(f"is a pickle that {error}", "A memory snapshot holds only plain data") from None
    snapshot = {"segments": snapshot} if isinstance(snapshot, list) and snapshot else snapshot
    if not isinstance(snapshot, dict) or "segments" not in snapshot:
        raise source.refuse("is a pickle, but no memory snapshot", "Make one with torch.npu.memory._dump_snapshot")
    return SnapshotReader(builder, run, source, snapshot, len(data))


def write_snapshots(builder: Builder, readers: list[SnapshotReader]) -> None:
    """Without times, an event's time is its number."""
    histories = [history for reader in readers for history in reader.histories]
    events = [(history, index) for history in histories for index in range(len(history.events))]
    builder.memory_has_times = bool(events) and all("time_us" in history.events[index] for history, index in events)
    times = [0] * len(events)
    for at, (history, index) in enumerate(events):
        stamp = _number(history.events[index], "time_us") * 1000 if builder.memory_has_times else at + 1
        times[at] = min(max(stamp, times[at - 1] if index else 0), 1 << 62)
    for history in histories:
        history.begin(max(min(times, default=1) - 1, 0))
    for at in sorted(range(len(events)), key=times.__getitem__):
        events[at][0].apply(events[at][1], times[at])
