"""Whether two host threads may have been ordered in a way that npudbg cannot see, such as a plain variable."""

from collections import deque

from npudbg._core.clocks import Clock
from npudbg._core.engine import Task
from npudbg.runtime.checks.accesses import Access, HostAccess
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.process import HostThread

CANNOT_SEE = (
    "Another thread had seen the first to its end by then, and npudbg cannot see how the two threads are ordered."
)
_ENDED_KEPT = 64
_HOW_TO_HAND_OVER = "a lock, a queue, an event or a join"


class ThreadOrder:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._ended: deque[HostThread] = deque(maxlen=_ENDED_KEPT)
        self._seen_by_long_ended = Clock()
        self._single_sleeps: dict[HostThread, tuple[int, int]] = {}
        """The start and end of each thread's latest wait that npudbg saw, if that was a sleep outside any loop."""

    def thread_ended(self, thread: HostThread) -> None:
        if len(self._ended) == _ENDED_KEPT:
            self._seen_by_long_ended = self._seen_by_long_ended.joined(self._ended[0].seen)
            self._single_sleeps.pop(self._ended[0], None)
        self._ended.append(thread)

    def slept_once(self, thread: HostThread, since_ns: int) -> None:
        self._single_sleeps[thread] = since_ns, thread.clock_ns

    def may_have_polled(self, thread: HostThread) -> None:
        self._single_sleeps.pop(thread, None)

    def is_known_to_another(self, access: Access, me: HostThread) -> bool:
        """Return whether a thread other than this one knows the access to be over."""
        if isinstance(access, HostAccess):
            return access.thread is not me
        return self.another_knows(me, access.stream.slot, access.id)

    def another_knows(self, me: HostThread, slot: int, task_id: int) -> bool:
        """Return whether a thread other than this one knows that task of that stream's slot to be over."""
        others = [thread.seen for thread in (*self._cluster.threads, *self._ended) if thread is not me]
        return any(seen and seen.covers(slot, task_id) for seen in (*others, self._seen_by_long_ended))

    def may_be_unseen(self, first: Access, me: HostThread, time_ns: int) -> bool:
        """Return whether another thread may have told this one, by that time, that the access is over.

        That is no longer likely if all that held this thread back was one sleep, since that is only a guess.
        """
        if not (0 <= first.end_ns <= time_ns and self.is_known_to_another(first, me)):
            return False
        since_ns, until_ns = self._single_sleeps.get(me, (0, -1))
        return not since_ns <= first.end_ns <= until_ns

    def advice(self, first: Access, me: HostThread, time_ns: int) -> str | None:
        """Return advice if the trouble is between the threads: one knew the access to be over, and this one did not."""
        if self.may_be_unseen(first, me, time_ns):
            return (
                "If a plain variable, a file or native code hands it over, all is well. Otherwise, and to let npudbg "
                f"see it, use {_HOW_TO_HAND_OVER}."
            )
        if isinstance(first, Task) and self.is_known_to_another(first, me):
            return (
                "Another thread has synchronised it, but nothing passes that on. Hand the buffer over through "
                f"{_HOW_TO_HAND_OVER}: a sleep orders nothing."
            )
        return None


def thread_and_time(access: Access) -> tuple[HostThread, int]:
    """Return the thread that made or submitted the access, and when."""
    if isinstance(access, HostAccess):
        return access.thread, access.end_ns
    return access.thread, access.submit_ns
