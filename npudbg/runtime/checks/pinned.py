"""Watches pinned memory that tasks use, for what the program does to it through its own pointers.

While the running thread does not know a task to be over, the task's pages are guarded, and each page fault counts as
an access. A source is also hashed, which catches the writes that no fault shows.
"""

import mmap
from collections.abc import Callable
from typing import NamedTuple, cast

import xxhash

from npudbg._core.clocks import Clock
from npudbg._core.engine import Task
from npudbg._core.host import State
from npudbg.kernels.effects import Operand, raw_bytes
from npudbg.runtime.checks import lifetimes
from npudbg.runtime.checks.accesses import allocation_site, buffer_name, name_of, site_of
from npudbg.runtime.checks.memory import WatchedMemory
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.host_memory import Place, Region
from npudbg.runtime.state.objects import Allocation, Stream
from npudbg.runtime.state.process import HostThread, Process
from npudbg.runtime.state.work import work_of
from npudbg.trace.ranges import Range, Ranges

_MOST_GUARDED = 512
_MOST_USES_OF_ONE = 256
_LARGEST_HASHED_WITHOUT_VALUES = 16 << 20
_NO_STREAM = -1
"""A slot that no clock covers, so that a freed region stays guarded."""


class _Use(NamedTuple):
    """A stream's use of a range, by its pointers. `slot` is the stream's in vector clocks."""

    start: int
    stop: int
    write: bool
    slot: int


class _Guard(NamedTuple):
    """Protected pages. core/guard.pyx explains the two kinds."""

    start: int
    stop: int
    is_readable: bool
    is_cautious: bool


def _pages_around(use: _Use) -> Range:
    return use.start - use.start % mmap.PAGESIZE, use.stop + -use.stop % mmap.PAGESIZE


def _pages_inside(region: Region, uses: list[_Use]) -> list[Range]:
    """Return the pages that hold no byte of the region beside those of these uses."""
    end = region.pointer + region.size_bytes
    covered = Ranges((use.start, use.stop) for use in uses)
    covered.add([(end, end + -end % mmap.PAGESIZE)])
    return [(start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE) for start, stop in covered]


def _digest(operand: Operand, place: Place) -> int:
    return xxhash.xxh3_64_intdigest(raw_bytes(operand.over(place.view(operand.size_bytes, False))))


class PinnedGuard:
    """The guards of one process. `on_use` hears that it has something to watch."""

    def __init__(self, memory: WatchedMemory, process: Process, on_use: Callable[["PinnedGuard"], None]) -> None:
        self._memory = memory
        self._process = process
        self._on_use = on_use
        self._cluster = memory.cluster
        self._uses: dict[Region, dict[_Use, int]] = {}
        """The uses of each region that some thread does not know to be over, each with its latest task."""
        self._guarded: dict[Region, list[_Guard]] = {}
        self._stale: set[Region] = set()
        """The regions whose guards must be worked out again before the program goes on."""
        self._thread: HostThread | None = None
        self._seen: Clock | None = None
        """The guards are those for this thread, when it had seen this much."""
        self._digests: dict[tuple[int, int], tuple[int, Region]] = {}
        """The hash of each source at its submission, by task and position."""

    def submitted(self, task: Task) -> None:
        work = work_of(task)
        for position, place in task.payload.items():
            operand = cast(Operand, work.operands[position])
            region = place.region
            if place.space != "pinned" or region.freed or operand.size_bytes == 0:
                continue
            stop = place.pointer + operand.size_bytes
            if stop > region.pointer + region.size_bytes:
                continue
            write = work.is_output(position)
            is_too_large = self._cluster.options.timing_only and operand.size_bytes > _LARGEST_HASHED_WITHOUT_VALUES
            if not (write or is_too_large):
                self._digests[task.id, position] = _digest(operand, place), region
            self._add_use(region, place.pointer, stop, write, task.stream.slot, task.id)

    def _add_use(self, region: Region, start: int, stop: int, write: bool, slot: int, task_id: int) -> None:
        use = _Use(start, stop, write, slot)
        uses = self._uses.setdefault(region, {})
        if use in uses or len(uses) < _MOST_USES_OF_ONE:
            uses[use] = task_id
        self._stale.add(region)
        self._on_use(self)

    def reached(self, task: Task) -> None:
        """Compare the task's sources with their hashes, just before its effect."""
        for position, place in task.payload.items():
            digest, _ = self._digests.pop((task.id, position), (None, None))
            if digest is None or place.region.freed:
                continue
            operand = cast(Operand, work_of(task).inputs[position])
            if digest != _digest(operand, place):
                accesses = self._memory.shadow.unordered(place.address, place.address + operand.size_bytes, Clock())
                if not any(wrote and access.end_ns >= task.submit_ns for access, wrote in accesses.items()):
                    self._tell_unseen_write(task, place.region.allocation)

    def _tell_unseen_write(self, task: Task, source: Allocation) -> None:
        if finding := self._cluster.findings.first("host-race", task.stack_id):
            finding.tell(
                f"The host changed {buffer_name(source)} between the submission of {name_of(task)} "
                f"({at(task.stack_id)}) and its execution. The line that wrote is not known.",
                f"Synchronise {cast(Stream, task.stream).full_name} before filling the buffer again, or use another.",
                [site_of(task, False), allocation_site(source)],
            )

    def _lift(self, region: Region) -> None:
        """Take the region's guard off, until the program next gets control."""
        if self._guarded.pop(region, None):
            self._process.guard.release(region.pointer, region.pointer + region.size_bytes)
            region.before_use = None
            self._stale.add(region)

    def freed(self, allocation: Allocation) -> None:
        """Forget a pinned buffer's uses. It stays guarded while the program has a view of it."""
        region = self._cluster.pinned.regions[allocation.address]
        self._lift(region)
        self._uses.pop(region, None)
        for old in [old for old in self._uses if old.freed and not old.has_views]:
            self._lift(old)
            del self._uses[old]
        if region.has_views:
            self._add_use(region, region.pointer, region.pointer + region.size_bytes, True, _NO_STREAM, 1)

    def close(self) -> None:
        self.take_faults()
        for region in list(self._guarded):
            self._lift(region)
        self._uses.clear()

    def take_faults(self) -> None:
        """Turn the page faults since the last call into accesses."""
        faults = self._process.guard.take_faults()
        for pointer, size_bytes, write, ident, frames in faults:
            thread = next((one for one in self._process.threads.values() if one.os_ids[0] == ident), self._thread)
            if thread is None:
                continue
            locate = thread.process.host_memory.locate
            place = locate(pointer)
            owner = place.pinned_allocation
            if owner is None or place.address is None:
                continue
            if frames is None:  # A library's worker thread has no line, but the one that started it took a part too.
                nearby = (others for address, *_, others in faults if others and locate(address).region is place.region)
                frames = next(nearby, None)
            stack_id = None if frames is None else self._cluster.recording.stack(frames)
            if owner.free_ns is not None:
                lifetimes.viewed_late(self._memory, owner, thread, stack_id, write)
            elif owner.overlaps(place.address, place.address + 1):
                self._memory.touch(thread, stack_id, place.address, place.address + size_bytes, write)

    def guard_for(self, me: HostThread) -> None:
        """Guard the pages of the uses that this thread, which is about to run, does not know to be over."""
        if me is not self._thread:
            self._stale.update(self._uses)
        elif me.seen is not self._seen:
            self._stale.update(self._guarded)
        self._thread = me
        self._seen = me.seen
        self._process.guard.resume()
        if not self._stale or me.seen is None:
            return
        can_guard = self._process.guard.watch()
        for region in list(self._stale):
            uses = self._uses.get(region, {})
            unordered = [use for use, task_id in uses.items() if can_guard and not me.seen.covers(use.slot, task_id)]
            guards = self._guards_for(me, region, unordered)
            if guards != self._guarded.get(region, []):
                self._lift(region)
                if guards and len(self._guarded) < _MOST_GUARDED:
                    self._protect(region, guards)
            if len(unordered) < len(uses):
                self._prune(region, uses)
        self._stale.clear()

    @property
    def has_uses(self) -> bool:
        return bool(self._uses)

    def _guards_for(self, me: HostThread, region: Region, unordered: list[_Use]) -> list[_Guard]:
        """Return the guards for the uses that this thread does not know to be over.

        A full guard must be on pages that no thread of a correct program can touch: they hold only bytes of uses
        that no thread knows to be over. The other pages get a cautious one, unless a second thread is running.
        """
        order = self._memory.thread_order
        task_ids = self._uses.get(region, {})
        pending = [use for use in unordered if not order.another_knows(me, use.slot, task_ids[use])]
        may_be_cautious = all(one.state != State.AWAY for one in self._process.threads.values())
        guards = []
        taken = Ranges()
        for is_readable in (False, True):
            touched = Ranges(_pages_around(use) for use in unordered if use.write != is_readable)
            touched.remove(taken)
            taken.add(touched)
            shared = Ranges(touched)
            shared.remove(_pages_inside(region, [use for use in pending if is_readable or use.write]))
            touched.remove(shared)
            guards += [_Guard(start, stop, is_readable, False) for start, stop in touched]
            if may_be_cautious:
                guards += [_Guard(start, stop, is_readable, True) for start, stop in shared]
        return guards

    def _protect(self, region: Region, guards: list[_Guard]) -> None:
        for one in guards:
            self._process.guard.protect(*one)
        self._guarded[region] = guards
        region.before_use = self._lift

    def _prune(self, region: Region, uses: dict[_Use, int]) -> None:
        """Drop the uses that every thread knows to be over."""
        clocks = [thread.seen for thread in self._process.threads.values() if thread.seen]
        for use, task_id in list(uses.items()):
            if all(seen.covers(use.slot, task_id) for seen in clocks):
                del uses[use]
        if not uses:
            del self._uses[region]


class PinnedGuards:
    """The guards of all processes. The gate calls them only while one has something to watch."""

    def __init__(self, memory: WatchedMemory) -> None:
        self._memory = memory
        self._gate = memory.cluster.gate
        self._guards: dict[Process, PinnedGuard] = {}
        self._in_use: dict[PinnedGuard, None] = {}

    def of(self, process: Process) -> PinnedGuard:
        if process not in self._guards:
            self._guards[process] = PinnedGuard(self._memory, process, self._use)
        return self._guards[process]

    def close(self, process: Process) -> None:
        self.of(process).close()
        self._retire(self.of(process))

    def _use(self, guard: PinnedGuard) -> None:
        self._in_use[guard] = None
        self._gate.before_runtime = self._take_faults
        self._gate.before_program = self._guard_for

    def _retire(self, guard: PinnedGuard) -> None:
        self._in_use.pop(guard, None)
        if not self._in_use:
            self._gate.before_runtime = None
            self._gate.before_program = None

    def _take_faults(self) -> None:
        for guard in self._in_use:
            guard.take_faults()

    def _guard_for(self, me: HostThread) -> None:
        guard = self._guards.get(me.process)
        if guard and guard in self._in_use:
            guard.guard_for(me)
            if not guard.has_uses:
                self._retire(guard)
