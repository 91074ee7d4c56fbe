"""Tells a job that can never go on from one that waits for something outside the runtime.

Processes whose streams may wait for each other are judged together, and any other alone. So a launcher that waits for
its ranks does not hide their deadlock, and a rank that waits in a store, and may yet come, prevents one.
"""

from __future__ import annotations

import os
from time import monotonic
from typing import TYPE_CHECKING

from npudbg._core.engine import Task
from npudbg._core.host import State
from npudbg.runtime.device import collectives
from npudbg.runtime.host import process_table
from npudbg.runtime.host.clients.leaving import Leaving
from npudbg.runtime.state.communicators import Communicators, OtherRanks
from npudbg.runtime.state.process import HostThread, Process
from npudbg.text import duration, plain_lines

if TYPE_CHECKING:
    from npudbg.runtime.host.clients.door import Door

_NO_EVENT = (1 << 63) - 1
_GRACE_S = 2.0
"""How long a standstill must last while some thread still runs that is unlikely to end it."""
_TELL_AFTER_S = 15.0


def is_working(thread: HostThread) -> bool:
    """Return whether the thread is one that gives devices work, and not one that only logs, loads or watches."""
    threads = thread.process.threads
    return thread.context is not None or thread is next(iter(threads.values()), thread)


def _can_act(thread: HostThread) -> bool:
    return not (thread.waits_for_ever or (thread.state == State.BLOCKED and thread.idling))


def _waits_for_device(process: Process) -> bool:
    return any(isinstance(thread.waits_for, Task | OtherRanks) for thread in process.threads.values())


def _may_help(process: Process) -> bool:
    """Return whether a thread of the process may yet do something. A rank's helper threads alone do not count."""
    threads = list(process.threads.values())
    waits_on_host = any(is_working(one) and not isinstance(one.waits_for, Task) for one in threads)
    counts_all = waits_on_host or process.rank is None
    return any(_can_act(one) for one in threads if counts_all or is_working(one))


class Standstill:
    def __init__(self, door: Door) -> None:
        self._door = door
        self._cluster = door.cluster
        self._moment = -1, -1
        self._since_s = 0.0

    def _lasted_s(self) -> float:
        """Return for how long no task has started or ended."""
        moment = self._cluster.engine.progress, len(self._cluster.processes)
        if moment != self._moment:
            self._moment = moment
            self._since_s = monotonic()
        return monotonic() - self._since_s

    def _living(self) -> list[Process]:
        return [one for one in self._cluster.processes if one.ending is None and one.threads]

    def lacks_ranks(self) -> bool:
        """Return whether a rank is missing from a communicator, or some process may yet import what one exports."""
        if any(process.shares_memory for process in self._living()):
            return True
        groups = self._cluster.part(Communicators).by_id.values()
        return any((group.instances or group.arrivals) and len(group.devices) < group.size for group in groups)

    def _rank_may_come(self) -> bool:
        """Return whether some process may yet join a communicator: one that is busy, sleeps, or was given a rank."""
        door = self._door
        parents = door.quiet.table.members()
        joined = door.joined_pids()
        for pid, parent in parents.items():
            status = process_table.status_of(pid)
            if pid in joined or pid in parents.values() or status is None or status.has_ended:
                continue
            is_rank = parent not in joined and process_table.has_rank(pid)
            if is_rank or not status.is_asleep or process_table.naps_of(pid, pid) is not None:
                return True
        others = [one for one in self._living() if not one.is_linked and not door.is_launcher(one)]
        return any(map(_may_help, others))

    def _linked_may_go_on(self) -> bool:
        linked = [process for process in self._living() if process.is_linked]
        return any(map(_may_help, linked)) or (self.lacks_ranks() and self._rank_may_come())

    def may_leap(self) -> bool:
        """Return whether time may jump to a far event, such as a timeout. A rank that is outside gets that long."""
        linked = [thread for thread in self._cluster.threads if thread.process.is_linked and is_working(thread)]
        if not (any(one.state == State.AWAY for one in linked) or (self.lacks_ranks() and self._rank_may_come())):
            return True
        engine = self._cluster.engine
        self._tell_of_long_wait()
        return self._lasted_s() * 1e9 >= engine.next_ns() - engine.now_ns

    def _tell_of_long_wait(self) -> None:
        threads = self._cluster.threads
        waiting = next((one for one in threads if one.process.is_linked and isinstance(one.waits_for, Task)), None)
        away = [one for one in threads if one.process.is_linked and one.state == State.AWAY and is_working(one)]
        if waiting and away and self._lasted_s() > _TELL_AFTER_S:
            site = self._cluster.recording.site(waiting.call.stack_id) if waiting.call else "an unknown line"
            self._cluster.tell(
                f"For {duration(round(_TELL_AFTER_S * 1e9))}, {waiting.process.title} has waited for its device at "
                f"{site}, while {away[0].process.title} has been outside the runtime, as in a store or on gloo. "
                "That may yet end, so npudbg waits too. Ctrl-C keeps the trace."
            )

    def _is_lasting(self, group: list[Process]) -> bool:
        is_still = all(thread.waits_for_ever for process in group for thread in process.threads.values())
        return is_still or self._lasted_s() >= _GRACE_S

    def _stuck_groups(self) -> list[list[Process]]:
        living = self._living()
        linked = [process for process in living if process.is_linked]
        groups = [[one] for one in living if not (one.is_linked and _waits_for_device(one)) and not _may_help(one)]
        if any(map(_waits_for_device, linked)) and not self._linked_may_go_on():
            groups.insert(0, linked)
        return [group for group in groups if self._is_lasting(group)]

    def _let_leavers_go(self) -> bool:
        """End the wait of the processes whose last tasks nobody is about to release. Return whether there were any."""
        leaving = self._cluster.part(Leaving)
        linked = [thread for thread in self._cluster.threads if thread.process.is_linked and is_working(thread)]
        may_come = any(_can_act(one) for one in linked) or (self.lacks_ranks() and self._rank_may_come())
        going = [one for one in leaving if not (one.process.is_linked and may_come and self._lasted_s() < _GRACE_S)]
        for thread in going[:1]:
            leaving[thread] = True
            thread.wake_now()
        return bool(leaving)

    def look(self) -> None:
        """Deal with a moment at which no thread can run. The threads must be stopped."""
        if self._cluster.engine.next_ns() != _NO_EVENT or self._door.simulation.held_streams():
            return
        if self._let_leavers_go():
            return
        self._tell_of_long_wait()
        for group in self._stuck_groups():
            if group[0].is_linked and any(map(_waits_for_device, group)) and collectives.time_out_hung(self._cluster):
                return
            if message := self._door.simulation.find_deadlock(group):
                os.write(2, f"npudbg: {plain_lines(message)}\n".encode())
                self._door.end_in_deadlock(group)
                return
