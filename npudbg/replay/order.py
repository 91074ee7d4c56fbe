"""Hands each thread of a replay its calls, and keeps the threads to the recorded order.

A call starts as long after the latest call that had ended before it as it did in the recording. So the same chip
and seed give the same times, and others keep every order that the host had seen. Calls are read only a little ahead
of the one that is being made, so memory does not grow with the run.
"""

from bisect import bisect_right, insort
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from npudbg.runtime.host import threads
from npudbg.runtime.state.process import HostThread
from npudbg.trace.rows import LAST_ID, Call

CALLS_AHEAD = 512
Ending = list[int]
"""A call's recorded end and its id and, once it has ended in the replay, its new end."""
_NEW_END = 2


class Turn(NamedTuple):
    """A call, and its place in the recorded order."""

    call: Call
    calls_before: int
    ended_before: int
    """How many calls had ended when it started."""
    latest: Ending
    """That of the last of those."""
    own: Ending


class _Counter:
    """A count that only rises, and that threads can wait for."""

    def __init__(self) -> None:
        self.value = 0
        self._waiting: dict[int, list[HostThread]] = defaultdict(list)

    def wait_for(self, me: HostThread, value: int) -> None:
        while self.value < value:
            self._waiting[value].append(me)
            me.cluster.gate.wait(me, "its turn in the recorded order")

    def add_one(self) -> None:
        self.value += 1
        for thread in self._waiting.pop(self.value, ()):
            thread.wake_now()


class RecordedOrder:
    """`look_ahead_ns` is the longest time from a call's start until it gets its id."""

    def __init__(self, calls: Iterator[Call], look_ahead_ns: int) -> None:
        self._unread = calls
        self._look_ahead_ns = look_ahead_ns
        self._read_count = 0
        self.upcoming: deque[Call] = deque()
        """The calls that have been read, and have yet to get their id."""
        self._turns: dict[int, deque[Turn]] = defaultdict(deque)
        self._idle: dict[int, HostThread] = {}
        """The threads whose next call has not been read, by their recorded id."""
        self._by_end: list[Ending] = [[-LAST_ID, 0]]
        self._forgotten = -1
        """How many endings came before those in `_by_end`, which begins with one that is no call's."""
        self._settled: Ending = [-LAST_ID]
        """No call that is read later ends before this."""
        self.entered = _Counter()
        """How many calls have got their id."""
        self._ended = _Counter()
        """How many calls have ended, in the recorded order of ends and with none left out."""
        self._read_ahead()

    def _read_ahead(self) -> None:
        upcoming = self.upcoming
        while len(upcoming) < 2 * CALLS_AHEAD or upcoming[-1].start_ns <= self._needed_until_ns:
            call = next(self._unread, None)
            if call is None:
                self._settled = [LAST_ID + 1]
                break
            self._add(call)
        self._count_ended()

    @property
    def _needed_until_ns(self) -> int:
        return self.upcoming[CALLS_AHEAD].start_ns + 2 * self._look_ahead_ns

    def _add(self, call: Call) -> None:
        by_end = self._by_end
        start = [call.start_ns, call.id]
        earlier = max(bisect_right(by_end, start), 1)
        own = [call.end_ns or 0, call.id]
        turn = Turn(call, self._read_count, self._forgotten + earlier, by_end[earlier - 1], own)
        self._turns[call.thread_id].append(turn)
        self.upcoming.append(call)
        self._read_count += 1
        if start > self._settled:
            self._settled = start
        if call.end_ns is not None:
            insort(by_end, own, self._ended.value - self._forgotten)
        if self._idle and (thread := self._idle.pop(call.thread_id, None)):
            thread.wake_now()

    def next_turn(self, me: HostThread, thread_id: int) -> Turn:
        """Return a thread's next call. It must have one."""
        turns = self._turns[thread_id]
        while not turns:
            self._idle[thread_id] = me
            with threads.inside(me):
                me.cluster.gate.wait(me, "its turn in the recorded order")
        return turns.popleft()

    def wait_for_start(self, me: HostThread, turn: Turn) -> None:
        """Wait for the calls that had ended before this one started, and set the thread's clock to its start."""
        if self._ended.value < turn.ended_before:
            with threads.inside(me):
                self._ended.wait_for(me, turn.ended_before)
        start_ns = turn.call.start_ns
        if len(turn.latest) > _NEW_END:
            start_ns += turn.latest[_NEW_END] - turn.latest[0]
        if start_ns > me.clock_ns:
            me.clock_ns = start_ns

    def note_entry(self) -> None:
        """Note that the next call has got its id."""
        self.upcoming.popleft()
        if self.entered.value % CALLS_AHEAD == CALLS_AHEAD - 1:
            self._read_ahead()

    def note_end(self, me: HostThread, turn: Turn) -> None:
        turn.own.append(me.clock_ns)
        self._count_ended()

    def _count_ended(self) -> None:
        by_end = self._by_end
        at = self._ended.value - self._forgotten
        while at < len(by_end) and len(by_end[at]) > _NEW_END and by_end[at] < self._settled:
            self._ended.add_one()
            at += 1
        if at > 2 * CALLS_AHEAD:
            del by_end[:CALLS_AHEAD]
            self._forgotten += CALLS_AHEAD

    def wait_for_all(self, me: HostThread) -> None:
        while self.upcoming:
            self.entered.wait_for(me, self._read_count)
        self._ended.wait_for(me, self._forgotten + len(self._by_end))
