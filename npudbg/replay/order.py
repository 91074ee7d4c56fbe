"""Keeps the threads of a replay to the recorded order of calls.

A call starts as long after the latest call that had ended before it as it did in the recording. So the same chip
and seed give the same times, and others keep every order that the host had seen.
"""

from bisect import bisect_right
from collections import defaultdict

from npudbg.runtime.host import threads
from npudbg.runtime.state.process import HostThread
from npudbg.trace.rows import Call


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
    def __init__(self, calls: list[Call]) -> None:
        self._call_count = len(calls)
        self._by_end = sorted((call.end_ns, call.id) for call in calls if call.end_ns is not None)
        self._new_ends_ns: dict[int, int] = {}
        self.entered = _Counter()
        """How many calls have got their id."""
        self._ended = _Counter()
        """How many calls of `_by_end` have ended, with none left out."""

    def wait_for_start(self, me: HostThread, call: Call) -> None:
        """Wait for the calls that had ended before this one started, and set the thread's clock to its start."""
        earlier = bisect_right(self._by_end, (call.start_ns, call.id - 1))
        if self._ended.value < earlier:
            with threads.inside(me):
                self._ended.wait_for(me, earlier)
        latest_end_ns, latest_id = self._by_end[earlier - 1] if earlier else (0, 0)
        gap_ns = call.start_ns - latest_end_ns
        me.clock_ns = max(me.clock_ns, self._new_ends_ns.get(latest_id, 0) + gap_ns)

    def note_end(self, me: HostThread, call: Call) -> None:
        self._new_ends_ns[call.id] = me.clock_ns
        ended = self._ended
        while ended.value < len(self._by_end) and self._by_end[ended.value][1] in self._new_ends_ns:
            ended.add_one()

    def wait_for_all(self, me: HostThread) -> None:
        self._ended.wait_for(me, len(self._by_end))
        self.entered.wait_for(me, self._call_count)
