"""Tells when all processes of a run have come to rest.

A thread that waits in a store, a pipe or native code tells npudbg nothing. But once every thread of every process
sleeps, all that could happen without the engine has happened: whoever could come back has. Deciding only then makes the
order of the threads independent of how the system schedules them.
"""

import os
import select
from collections.abc import Callable, Collection
from time import monotonic

from npudbg.runtime.host import process_table
from npudbg.runtime.host.process_table import ProcessTable, Status
from npudbg.runtime.host.threads import UNSEEN

# For how many seconds of its own processor time a busy thread is waited for.
_FOR_A_MEMBER_S = 15.0
_FOR_A_STRANGER_S = 5.0
_FOR_THE_RESTLESS_S = 0.02  # Once it has used that up before.
_LONGEST_WAIT_S = 120.0
# For how many seconds a thread is waited for that is in a sleep, after which it may look for something again.
_NAP_OF_A_THREAD_S = 0.25
_NAP_OF_A_SIBLING_S = 10.0
_BETWEEN_LOOKS_S = 0.0002


class Quiet:
    def __init__(self, folder: str, on_impatience: Callable[[], object]) -> None:
        self.table = ProcessTable(folder)
        self._on_impatience = on_impatience
        self._restless: set[int] = set()
        self._long_naps: dict[int, int] = {}
        """The threads in a sleep that has been waited for in vain, each with the number of that sleep."""
        self.restart()

    def restart(self) -> None:
        """Begin a new wait, in which every thread has its whole allowance again."""
        self._since_s: float | None = None
        self._first_cpu_s: dict[int, float] = {}
        self._first_naps: dict[int, tuple[int, float]] = {}
        self._latest_busy: tuple[int, int] | None = None

    def _is_busy(self, thread: int, status: Status | None, is_member: bool) -> bool:
        if status is None or status.is_asleep:
            return False
        allowance_s = _FOR_A_MEMBER_S if is_member else _FOR_A_STRANGER_S
        if thread in self._restless:
            if status.state in "Tt":
                return False
            allowance_s = _FOR_THE_RESTLESS_S
        used_s = status.cpu_s - self._first_cpu_s.setdefault(thread, status.cpu_s)
        if used_s < allowance_s and monotonic() - (self._since_s or 0) < _LONGEST_WAIT_S:
            return True
        self._restless.add(thread)
        self._on_impatience()
        return False

    def _may_wake_and_act(self, pid: int, thread: int, patience_s: float) -> bool:
        """Return whether the thread is in a sleep that began before this wait did. One that polls begins another."""
        naps = process_table.naps_of(pid, thread)
        if naps is None or self._long_naps.get(thread) == naps:
            return False
        first_naps, since_s = self._first_naps.setdefault(thread, (naps, monotonic()))
        if naps == first_naps and monotonic() - since_s >= patience_s:
            self._long_naps[thread] = naps
            return False
        return naps == first_naps

    def _all_sleep(self, pids: Collection[int], joined: Collection[int]) -> bool:
        for pid in pids:
            for thread in process_table.threads_of(pid):
                if pid == os.getpid() and thread in UNSEEN:
                    continue
                status = process_table.status_of(pid, thread)
                if status and not status.is_asleep:
                    is_member = pid in joined or process_table.has_rank(pid)
                    if self._is_busy(thread, status, is_member):
                        self._latest_busy = pid, thread
                        return False
        return True

    def has_come(self, joined: Collection[int], outside: list[tuple[int, int]], arriving: Collection[int]) -> bool:
        """Return whether the run is at rest.

        `outside` has the pid and the id of each thread that may be polling for another, and `arriving` the processes
        that wait to join. Those wait for their siblings too.
        """
        self._since_s = self._since_s or monotonic()
        if self._latest_busy and not self._all_sleep([self._latest_busy[0]], joined):
            return False
        parents = self.table.members()
        if not self._all_sleep(parents, joined):
            return False
        nappers = [(pid, thread, _NAP_OF_A_THREAD_S) for pid, thread in outside]
        families = {parents.get(pid) for pid in arriving}
        for pid, parent in parents.items() if arriving else ():
            is_launcher = pid in parents.values()
            if pid not in joined and not is_launcher and (parent in families or process_table.has_rank(pid)):
                nappers.append((pid, pid, _NAP_OF_A_SIBLING_S))
        waits = [self._may_wake_and_act(*napper) for napper in nappers]
        if any(waits):
            return False
        select.select([], [], [], _BETWEEN_LOOKS_S)  # One look can miss a wake-up that passes from thread to thread.
        return self._all_sleep(self.table.members(), joined)
