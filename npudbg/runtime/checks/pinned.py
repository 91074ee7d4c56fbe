"""Watches pinned memory that tasks use, for what the program does to it through its own pointers.

While the running thread does not know a task to be over, the task's pages are guarded, and each fault counts as
an access. A source is also hashed, which catches the writes that no fault shows.
"""

import mmap
from typing import TYPE_CHECKING, NamedTuple, cast

import xxhash

from npudbg._core import guard
from npudbg._core.clocks import Clock
from npudbg._core.engine import Task
from npudbg.kernels.effects import Operand, raw_bytes
from npudbg.runtime.checks import lifetimes
from npudbg.runtime.checks.accesses import allocation_site, buffer_name, name_of, site_of
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.host_memory import Place, Region
from npudbg.runtime.state.objects import Allocation, HostThread, Stream
from npudbg.runtime.state.work import work_of
from npudbg.trace.ranges import Ranges

if TYPE_CHECKING:
    from npudbg.runtime.checks.memory import MemoryChecks

_MOST_GUARDED, _MOST_FLIGHTS_IN_ONE = 512, 256
_LARGEST_HASHED_WITHOUT_VALUES = 16 << 20


class Flight(NamedTuple):
    """A stream's use of whole pages, by their pointers."""

    start: int
    stop: int
    write: bool
    slot: int


def _digest(operand: Operand, place: Place) -> int:
    return xxhash.xxh3_64_intdigest(raw_bytes(operand.over(place.view(operand.size_bytes, False))))


class Flights:
    def __init__(self, checks: "MemoryChecks") -> None:
        self._checks, self._machine = checks, checks.machine
        self._flights: dict[Region, dict[Flight, int]] = {}
        """With the latest task of each."""
        self._guarded: dict[Region, list[Flight]] = {}
        self._stale: set[Region] = set()
        self._thread: HostThread | None = None
        self._seen: Clock | None = None
        self._digests: dict[tuple[int, int], tuple[int, Region]] = {}

    def submitted(self, task: Task) -> None:
        """`task.payload` holds the places of its host operands."""
        work = work_of(task)
        for position, place in task.payload.items():
            operand, region = cast(Operand, (*work.inputs, *work.outputs)[position]), place.region
            if place.space != "pinned" or region.freed or operand.size_bytes == 0:
                continue
            start, stop = place.pointer, place.pointer + operand.size_bytes
            if stop > region.pointer + region.size_bytes:
                continue
            write = position >= len(work.inputs)
            if not (write or (self._machine.options.timing_only and stop - start > _LARGEST_HASHED_WITHOUT_VALUES)):
                self._digests[task.id, position] = _digest(operand, place), region
            if write and work.device.has_framework:  # Its bytes are there already, ahead of earlier readers.
                self._digests = {key: known for key, known in self._digests.items() if known[1] is not region}
            self._fly(region, start, stop, write, task.stream.slot, task.id)

    def _fly(self, region: Region, start: int, stop: int, write: bool, slot: int, task_id: int) -> None:
        flight = Flight(start - start % mmap.PAGESIZE, stop + -stop % mmap.PAGESIZE, write, slot)
        flights, gate = self._flights.setdefault(region, {}), self._machine.gate
        if flight in flights or len(flights) < _MOST_FLIGHTS_IN_ONE:
            flights[flight] = task_id
        self._stale.add(region)
        gate.before_runtime, gate.before_program = self.take_faults, self._guard_for

    def arrived(self, task: Task) -> None:
        """Just before the task's effect."""
        for position, place in task.payload.items():
            digest, _ = self._digests.pop((task.id, position), (None, None))
            if digest is None or place.region.freed:
                continue
            operand = cast(Operand, work_of(task).inputs[position])
            if digest != _digest(operand, place):
                accesses = self._checks.shadow.unordered(place.address, place.address + operand.size_bytes, Clock())
                if not any(wrote and access.end_ns >= task.submit_ns for access, wrote in accesses.items()):
                    self._changed_unseen(task, place.region.allocation)

    def _changed_unseen(self, task: Task, source: Allocation) -> None:
        if finding := self._machine.findings.first("host-race", task.stack_id):
            finding.tell(
                f"The host changed {buffer_name(source)} between the submission of {name_of(task)} "
                f"({at(task.stack_id)}) and its execution. The line that wrote is not known.",
                f"Synchronise {cast(Stream, task.stream).full_name} before filling the buffer again, or use another.",
                [site_of(task, False), allocation_site(source)],
            )

    def _lift(self, region: Region) -> None:
        """The runtime is about to use the bytes itself."""
        if self._guarded.pop(region, None):
            guard.release(region.pointer, region.pointer + region.size_bytes)
            region.before_use = None
            self._stale.add(region)

    def drop(self, allocation: Allocation) -> None:
        """A freed buffer stays guarded while the program has a view of it."""
        if allocation.device is not None:
            return
        region = self._machine.host_memory.pinned[allocation.address]
        self._lift(region)
        self._flights.pop(region, None)
        for old in [old for old in self._flights if old.freed and not old.has_views]:
            self._lift(old)
            del self._flights[old]
        if region.has_views:
            self._fly(region, region.pointer, region.pointer + region.size_bytes, True, -1, 1)

    def close(self) -> None:
        self.take_faults()
        for region in list(self._guarded):
            self._lift(region)
        self._flights.clear()

    def take_faults(self) -> None:
        machine = self._machine
        faults = guard.take_faults()
        for pointer, size_bytes, write, ident, frames in faults:
            thread = next((t for t in machine.threads.values() if t.ident == ident), self._thread)
            place = machine.host_memory.locate(pointer)
            owner = place.region.allocation if place.region else None
            if thread is None or owner is None or place.address is None:
                continue
            if frames is None:  # A library's worker thread has no line, but the one that started it took a part too.
                same = (
                    one[4] for one in faults if one[4] and machine.host_memory.locate(one[0]).region is place.region
                )
                frames = next(same, None)
            stack_id = None if frames is None else machine.recording.stack(frames)
            if owner.free_ns is not None:
                lifetimes.viewed_late(self._checks, owner, thread, stack_id, write)
            elif owner.overlaps(place.address, place.address + 1):
                self._checks.touch(thread, stack_id, place.address, place.address + size_bytes, write)

    def _guard_for(self, me: HostThread) -> None:
        if me is not self._thread:
            self._stale.update(self._flights)
        elif me.seen is not self._seen:
            self._stale.update(self._guarded)
        self._thread, self._seen = me, me.seen
        if not self._stale or me.seen is None:
            return
        can_guard = guard.watch()
        for region in list(self._stale):
            flights = self._flights.get(region, {})
            open_ = [f for f, task_id in flights.items() if can_guard and not me.seen.covers(f.slot, task_id)]
            if open_ != self._guarded.get(region, []):
                self._lift(region)
                if open_ and len(self._guarded) < _MOST_GUARDED:
                    self._guard(region, open_)
            if len(open_) < len(flights):
                self._prune(region, flights)
        self._stale.clear()
        if not self._flights:
            self._machine.gate.before_runtime = self._machine.gate.before_program = None

    def _guard(self, region: Region, flights: list[Flight]) -> None:
        written, read = (Ranges(f[:2] for f in flights if f.write is write) for write in (True, False))
        read.remove(written)
        for ranges, readable in ((written, False), (read, True)):
            for start, stop in ranges:
                guard.protect(start, stop, readable)
        self._guarded[region], region.before_use = flights, self._lift

    def _prune(self, region: Region, flights: dict[Flight, int]) -> None:
        clocks = [thread.seen for thread in self._machine.threads.values() if thread.seen]
        for flight, task_id in list(flights.items()):
            if all(seen.covers(flight.slot, task_id) for seen in clocks):
                del flights[flight]
        if not flights:
            del self._flights[region]
