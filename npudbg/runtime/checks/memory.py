"""The shadow of a machine's memory, and what the runtime tells it."""

from collections import deque
from functools import partial

from npudbg._core.clocks import Clock
from npudbg._core.shadow import Shadow
from npudbg.runtime.checks import lifetimes, races
from npudbg.runtime.checks.accesses import Access, Slots, Touch
from npudbg.runtime.checks.pinned import Flights
from npudbg.runtime.state.findings import Finding
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import Allocation, HostThread, Stream

_GRAVES_KEPT = 4096


class MemoryChecks:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.findings = machine, machine.findings
        self.shadow = machine.engine.observer = Shadow()
        self.shadow.on_race = partial(races.on_race, self)
        self.shadow.on_stray = partial(lifetimes.on_stray, self)
        self.shadow.on_unwritten = partial(lifetimes.on_unwritten, self)
        self.flights = Flights(self)
        self.graves: deque[Allocation] = deque()
        """Freed allocations: the latest, and all that a pending task may have been given."""
        self.awaiting_reuse: list[tuple[Allocation, Finding]] = []
        self.unwritten_reads: dict[int, int] = {}
        """The stack of each recent task that was reported to read unwritten memory."""
        self.syncs: deque[tuple[int, Stream, int]] = deque(maxlen=32)
        """Recent stream syncs: the tasks submitted by then, the stream and the stack."""
        self._slots = Slots()
        self._thread_slots: dict[HostThread, int] = {}
        self._touches = 0
        self._seen_by_ended = Clock()
        self._prune_at = 2 * _GRAVES_KEPT

    def stream_opened(self, me: HostThread, stream: Stream) -> None:
        stream.seen = me.seen or Clock()
        stream.slot = self._slots.take(Stream, stream.seen)

    def stream_closed(self, stream: Stream) -> None:
        self._slots.give_back(Stream, stream.slot, stream.last_id)

    def thread_ended(self, me: HostThread) -> None:
        self._seen_by_ended = self._seen_by_ended.joined(me.seen)
        for stream in me.own_streams.values():
            self.stream_closed(stream)
        if me in self._thread_slots and me.seen:
            self._touches += 1
            me.seen = me.seen.advanced(self._thread_slots[me], self._touches)
            self._slots.give_back(HostThread, self._thread_slots.pop(me), self._touches)

    def unshared_sync(self, access: Access) -> str | None:
        """Advice for a task that some thread knows to be over, though the one that needed to did not."""
        clocks = [self._seen_by_ended, *(thread.seen for thread in self.machine.threads.values() if thread.seen)]
        if isinstance(access, Touch) or not any(seen.covers(access.stream.slot, access.id) for seen in clocks):
            return None
        return (
            "Another thread has synchronised it, but nothing passes that on. Hand the buffer over through a lock, a "
            "queue or a join: a plain variable, list or deque orders nothing."
        )

    def touch(self, me: HostThread, stack_id: int | None, start: int, stop: int, write: bool) -> None:
        """The host reads or writes these pinned or device addresses."""
        seen = me.seen or Clock()
        if me not in self._thread_slots:
            self._thread_slots[me] = self._slots.take(HostThread, seen)
        self._touches += 1
        me.seen = seen.advanced(self._thread_slots[me], self._touches)
        touch = Touch(me, stack_id, me.clock_ns, self.machine.engine.task_count + 0.5)
        self.shadow.touch(touch, self._thread_slots[me], self._touches, me.seen, start, stop, write)

    def host_uses(self, me: HostThread, place: Place, size_bytes: int, write: bool) -> None:
        if place.address is not None and lifetimes.check_host_range(self, me, place, size_bytes, write):
            self.touch(me, me.call.stack_id, place.address, place.address + size_bytes, write)

    def allocated(self, allocation: Allocation) -> None:
        start, allocation.born = allocation.address, self.machine.engine.task_count
        by_the_host = allocation.device is None or allocation.pool == "managed"
        self.shadow.own(start, start + allocation.size_bytes, allocation.born, by_the_host)
        for old, finding in list(self.awaiting_reuse):
            if old.overlaps(start, start + allocation.size_bytes):
                self.awaiting_reuse.remove((old, finding))
                lifetimes.add_reuse(finding, allocation)

    def freed(self, me: HostThread, allocation: Allocation) -> None:
        start, stop = allocation.address, allocation.address + allocation.size_bytes
        self.flights.drop(allocation)
        allocation.died = self.machine.engine.task_count
        if not allocation.frees_in_stream_order:
            if me.seen and (allocation.context is None or allocation.context.alive):
                for access, wrote in self.shadow.unordered(start, stop, me.seen).items():
                    if not isinstance(access, Touch):
                        lifetimes.freed_early(self, allocation, access, wrote)
            self.shadow.forget(start, stop)
        self.shadow.own(start, stop, -1, False)
        self.graves.append(allocation)
        if len(self.graves) > self._prune_at:
            heads = [head.id for stream in self.machine.streams.values() if (head := stream.head())]
            oldest = min(heads, default=allocation.died + 1)
            while len(self.graves) > _GRAVES_KEPT and self.graves[0].died < oldest:
                self.graves.popleft()
            self._prune_at = 2 * len(self.graves)

    def settled(self, allocation: Allocation) -> None:
        """The allocator has seen the streams finish with a freed block."""
        self.shadow.forget(allocation.address, allocation.address + allocation.size_bytes)

    def live_in(self, start: int, stop: int) -> Allocation | None:
        """The lowest live allocation that has a byte in the range."""
        address = self.shadow.first_owner(start, stop)
        if address is None:
            return None
        device = self.machine.device_at(address)
        return device.allocations[address] if device else self.machine.host_memory.pinned[address].allocation

    def owner(self, address: int, submitted: float) -> Allocation | None:
        """The allocation that an address meant to the task with this id: the latest one before it."""
        live = self.live_in(address, address + 1)
        if live and live.born < submitted:
            return live
        older = (a for a in reversed(self.graves) if a.born < submitted and a.overlaps(address, address + 1))
        return next(older, None)
