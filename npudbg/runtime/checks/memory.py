"""What the checks of memory know: the shadow of every byte, who owns an address, and each actor's vector clock."""

from collections import deque
from functools import reduce
from typing import NamedTuple

from npudbg._core.clocks import Clock
from npudbg._core.engine import Task
from npudbg._core.shadow import Shadow
from npudbg.runtime.checks.accesses import HostAccess
from npudbg.runtime.checks.footprints import TouchedRows
from npudbg.runtime.checks.thread_order import ThreadOrder
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.findings import Finding
from npudbg.runtime.state.objects import Allocation, Stream
from npudbg.runtime.state.process import HostThread

_FREED_KEPT = 4096
_SYNCS_KEPT = 32
_FREE_SLOTS_TRIED = 8


class Sync(NamedTuple):
    """A call that waited for one stream."""

    tasks_before: int
    stream: Stream
    stack_id: int


class _Slots:
    """The slots of vector clocks. One serves again once its old user's work is over for the new one."""

    def __init__(self) -> None:
        self._count = 0
        self._free: dict[type, list[tuple[int, int]]] = {Stream: [], HostThread: []}
        """The slots that were given back, each with its last tick."""

    def take(self, kind: type, seen: Clock) -> int:
        free = self._free[kind]
        for slot, last_tick in reversed(free[-_FREE_SLOTS_TRIED:]):
            if seen.covers(slot, last_tick):
                free.remove((slot, last_tick))
                return slot
        self._count += 1
        return self._count - 1

    def give_back(self, kind: type, slot: int, last_tick: int) -> None:
        self._free[kind].append((slot, last_tick))


class WatchedMemory:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.findings = cluster.findings
        self.shadow = Shadow()
        self.rows = TouchedRows(cluster)
        self.shadow.touched_by = self.rows.at_end
        self.awaiting_reuse: list[tuple[Allocation, Finding]] = []
        """Freed allocations with a finding that will name the next owner of their address."""
        self.unwritten_reads: dict[int, int] = {}
        """The stack of each recent task that was reported to read unwritten memory."""
        self.blamed_task: Task | None = None
        """The latest task whose addresses a finding objects to."""
        self.syncs: deque[Sync] = deque(maxlen=_SYNCS_KEPT)
        self._freed: deque[Allocation] = deque()
        """The latest freed allocations, and all that a pending task may have been given."""
        self._prune_at = 2 * _FREED_KEPT
        self._slots = _Slots()
        self._thread_slots: dict[HostThread, int] = {}
        self._host_ticks = 0
        self.thread_order = ThreadOrder(cluster)

    def stream_opened(self, me: HostThread, stream: Stream) -> None:
        stream.seen = me.seen or Clock()
        stream.slot = self._slots.take(Stream, stream.seen)

    def stream_closed(self, stream: Stream) -> None:
        self._slots.give_back(Stream, stream.slot, stream.last_id)

    def note_sync(self, me: HostThread, stream: Stream) -> None:
        self.syncs.append(Sync(self.cluster.engine.task_count, stream, me.call.stack_id))

    def thread_adopted(self, thread: HostThread) -> None:
        """Who started the thread is unknown, so it may know all that any thread of its process does."""
        thread.seen = reduce(Clock.joined, [other.seen for other in thread.process.threads.values()], Clock())

    def thread_ended(self, me: HostThread) -> None:
        self.thread_order.thread_ended(me)
        for stream in me.own_streams.values():
            self.stream_closed(stream)
        if me in self._thread_slots and me.seen:
            slot = self._thread_slots.pop(me)
            self._host_ticks += 1
            me.seen = me.seen.advanced(slot, self._host_ticks)
            self._slots.give_back(HostThread, slot, self._host_ticks)

    def touch(self, me: HostThread, stack_id: int | None, start: int, stop: int, write: bool) -> None:
        """Note that the host reads or writes these pinned or device addresses."""
        seen = me.seen or Clock()
        if me not in self._thread_slots:
            self._thread_slots[me] = self._slots.take(HostThread, seen)
        slot = self._thread_slots[me]
        self._host_ticks += 1
        me.seen = seen.advanced(slot, self._host_ticks)
        access = HostAccess(me, stack_id, me.clock_ns, self.cluster.engine.task_count + 0.5)
        self.shadow.touch(access, slot, self._host_ticks, me.seen, start, stop, write)

    def allocated(self, allocation: Allocation) -> None:
        allocation.tasks_before_alloc = self.cluster.engine.task_count
        host_may_write = allocation.device is None or allocation.pool == "managed"
        self.shadow.own(allocation.address, allocation.end, allocation.tasks_before_alloc, host_may_write)

    def freed(self, allocation: Allocation) -> None:
        start = allocation.address
        stop = allocation.end
        allocation.tasks_before_free = self.cluster.engine.task_count
        if not allocation.frees_in_stream_order:
            self.shadow.forget(start, stop)
        self.shadow.own(start, stop, -1, False)
        self._freed.append(allocation)
        if len(self._freed) > self._prune_at:
            self._prune_freed()

    def _prune_freed(self) -> None:
        heads = [head.id for stream in self.cluster.streams.values() if (head := stream.head())]
        oldest_pending = min(heads, default=self.cluster.engine.task_count + 1)
        while len(self._freed) > _FREED_KEPT and self._freed[0].tasks_before_free < oldest_pending:
            self._freed.popleft()
        self._prune_at = 2 * len(self._freed)

    def live_in(self, start: int, stop: int) -> Allocation | None:
        """Return the lowest live allocation that has a byte in the range."""
        address = self.shadow.first_owner(start, stop)
        if address is None:
            return None
        device = self.cluster.device_at(address)
        return device.allocations[address] if device else self.cluster.pinned.regions[address].allocation

    def live_at(self, address: int) -> Allocation | None:
        return self.live_in(address, address + 1)

    def owner(self, address: int, task_id: float) -> Allocation | None:
        """Return the allocation that an address meant to the task with this id: the latest one made before it."""
        live = self.live_at(address)
        if live and live.tasks_before_alloc < task_id:
            return live
        for old in reversed(self._freed):
            if old.tasks_before_alloc < task_id and old.overlaps(address, address + 1):
                return old
        return None
