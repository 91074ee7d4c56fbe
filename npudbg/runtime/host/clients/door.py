"""Lets processes and their threads into a run, and sees them out.

Whatever comes in changes the state only while all threads are stopped and the run is at rest, and in an order that does
not depend on who came first.
"""

import os
import socket
from contextlib import suppress
from functools import partial
from time import monotonic

from npudbg._core.host import State
from npudbg.runtime.host import endings, process_table, threads
from npudbg.runtime.host.clients import leaving, messages
from npudbg.runtime.host.clients.channel import Gone
from npudbg.runtime.host.clients.client import Client
from npudbg.runtime.host.clients.connections import Arrival, Connections
from npudbg.runtime.host.clients.quiet import Quiet
from npudbg.runtime.host.clients.standstill import Standstill, is_working
from npudbg.runtime.host.simulation import Simulation
from npudbg.runtime.state.process import HostThread, Process
from npudbg.text import storable
from npudbg.trace.processes import IN_DEADLOCK, ending_text, shell_status

_SHORTEST_LOOK_S = 0.001
_LONGEST_LOOK_S = 0.02
_LONGEST_AT_THE_DOOR_S = 3.0
"""A newcomer is let in when the running thread next waits, or else after this long."""
_OWN_THREADS_S = 0.05
"""A thread that waits for a lock may wait for another of its process, which may look at its work only now and then."""
_STANDSTILL_EVERY_S = 0.05


class Door:
    """`command_pid` is the process that npudbg started, if that is not this one."""

    def __init__(self, simulation: Simulation, listener: int, folder: str, command_pid: int | None = None) -> None:
        self.simulation = simulation
        self.cluster = simulation.cluster
        self._gate = self.cluster.gate
        self.connections = Connections(listener)
        self._command_pid = command_pid
        self._leaving: set[HostThread] = set()
        """The threads that record the end of a process. They run here, so they are never outside."""
        self._waiting_since_s: float | None = None
        self._resting_since_s: float | None = None
        self._turns = -1
        self._changed_s = self._standstill_s = monotonic()
        self._lingering: HostThread | None = None
        self.quiet = Quiet(folder, partial(self.cluster.recording.meta, "thread_order", "depends on the wall clock"))
        self.standstill = Standstill(self)
        self._gate.on_return = threads.learn_from_all
        self._gate.may_leap = self.standstill.may_leap
        self._gate.is_shared = True

    # What others ask.

    @property
    def has_clients(self) -> bool:
        return bool(self.connections.are_open or self.connections.gone or self._leaving)

    def joined_pids(self) -> set[int]:
        return {os.getpid(), *(client.pid for client in self.connections.clients.values())}

    def _pid_of(self, process: Process) -> int:
        return process.home.pid if isinstance(process.home, Client) else os.getpid()

    def is_launcher(self, process: Process) -> bool:
        """Return whether the process has started others, and has no use for a device itself."""
        return not threads.uses_a_device(process) and process_table.has_children(self._pid_of(process))

    # Changes of the state. The threads are stopped meanwhile.

    def _new_thread(self, client: Client, thread: messages.NewThread, descriptor: int) -> None:
        me = client.process.new_thread(storable(thread.name), self.cluster.engine.now_ns)
        self.cluster.observer.thread_adopted(me)
        threads.learn_from_all(me)
        client.start_stand_in(me, thread, descriptor)

    def _admit(self, connection: socket.socket, arrival: Arrival) -> None:
        hello = arrival.hello
        try:
            device_files = [device.memory.share() for device in self.cluster.devices]
            service, their_service = socket.socketpair()
            first, their_first = socket.socketpair()
        except (OSError, MemoryError) as error:
            self.connections.hang_up(connection, f"cannot be given the devices' memory: {error}")
            return
        if self._command_pid is not None and hello.compute_threads:  # Sums depend on it, and the engine computes them.
            os.environ.setdefault(messages.THREADS_VARIABLE, str(hello.compute_threads))
        process = self.simulation.process
        if arrival.pid != self._command_pid or process.home:
            process = Process(self.cluster, storable(hello.command), hello.rank)
        client = Client(process, arrival.pid, connection, service.detach())
        self.connections.note_admitted(client)
        self._new_thread(client, hello.thread, first.detach())
        with their_service, their_first, suppress(OSError):
            own_files = [client.printed.file, client.memory.file]
            descriptors = [their_service.fileno(), their_first.fileno(), *own_files, *device_files]
            messages.send(connection, messages.Welcome(process.id), descriptors)

    def _see_out(self, client: Client, returncode: int | None) -> None:
        process = client.process
        exit_code = None if returncode is None else shell_status(returncode)
        client.printed.record()
        if process.ending:
            client.close()
            return
        outside = [thread for thread in process.threads.values() if not thread.depth and not thread.ident]
        me = outside[0] if outside else process.new_thread("teardown", self.cluster.engine.now_ns)
        for thread in list(process.threads.values()):
            if thread is not me:
                threads.take_out(thread)
        if not outside:
            self.cluster.observer.thread_adopted(me)
        me.signals.clear()
        self._gate.recall(me)
        self._leaving.add(me)
        ending = client.complaint or process.fate or ending_text(returncode, client.exception)

        def end() -> None:
            try:
                threads.begin_as(me)
                leaving.ended.call_for_client(client.last_stack_id, (exit_code, ending))
                client.close()
            finally:
                self._gate.is_unsettled = True  # Its parent may be about to hear of it, and start another.
                threads.take_out(me)
                self._leaving.remove(me)

        threads.start_unseen(end)

    def _take_out_vanished_threads(self, client: Client) -> None:
        """End the threads whose end npudbg could not see."""
        for native_id, stand_in in list(client.stand_ins.items()):
            if stand_in.me.state == State.DONE and stand_in.has_stopped:
                del client.stand_ins[native_id]
            elif stand_in.me.state == State.AWAY and process_table.status_of(client.pid, native_id) is None:
                threads.take_out(stand_in.me)

    def _do_business(self) -> None:
        self._waiting_since_s = None
        for client in sorted(self.connections.gone, key=lambda client: client.process.id):
            self._see_out(client, self.connections.gone.pop(client))
        for client in self.connections.clients.values():
            self._take_out_vanished_threads(client)
        self.connections.new_threads.sort(key=lambda new: (new[0].process.id, new[1].native_id))
        while self.connections.new_threads:
            client, thread, descriptor = self.connections.new_threads.pop(0)
            if client in self.connections.clients.values():
                self._new_thread(client, thread, descriptor)
            else:
                os.close(descriptor)
        for connection, arrival in sorted(self.connections.arrivals.items(), key=lambda item: item[1].order):
            del self.connections.arrivals[connection]
            self._admit(connection, arrival)

    def end_in_deadlock(self, group: list[Process]) -> None:
        """End the processes, and leave their calls and tasks as they stand."""
        for process in group:
            process.update_row(exit_code=1, end_ns=self.cluster.engine.now_ns, ending=IN_DEADLOCK)
            for thread in list(process.threads.values()):
                self._gate.finish(thread)
        for process in group:
            if process.home:
                with suppress(Gone):
                    process.at_home(endings.exit_now, 1)
        if any(process.home is None for process in group):
            self.cluster.recording.meta("drained", "yes")
            endings.exit_now(1)

    # Turns.

    def _outside(self) -> list[HostThread]:
        """Return the threads that run the program's code."""
        holder = self._gate.holder
        return [one for one in self.cluster.threads if one.state == State.AWAY or (one is holder and not one.depth)]

    def _activity(self) -> int | None:
        """Return a count that rises with each request, or None if one is on its way or being served."""
        clients = list(self.connections.clients.values())
        outside = self._outside()
        for client in clients:
            if any(one.me in outside and not one.channel.is_idle for one in list(client.stand_ins.values())):
                return None
        return sum(client.request_count for client in clients)

    def _is_at_rest(self) -> bool:
        before = self._activity()
        if before is None:
            return False
        working = [one for one in self._outside() if is_working(one) and not self.is_launcher(one.process)]
        outside = [(self._pid_of(one.process), one.os_ids[1] or 0) for one in working]
        arriving = [arrival.pid for arrival in self.connections.arrivals.values()]
        if not self.quiet.has_come(self.joined_pids(), outside, arriving):
            return False
        return not self.connections.listen(0) and self._activity() == before

    def _watch_holder(self, holder: HostThread) -> bool:
        """Take the turn from a holder that waits outside the runtime, or whose process has ended."""
        if holder.depth or holder in self._leaving:
            return False
        if holder.process.home in self.connections.gone:
            return not holder.ident and self._gate.send_away(holder)
        is_wanted = len(self.cluster.threads) > 1 or self._waiting_since_s or self.connections.gone
        has_started = holder.os_ids[1] is not None
        turns = self._gate.turns
        if not (is_wanted and has_started and self._is_at_rest() and turns == self._gate.turns):
            self._resting_since_s = None
            return False
        self._resting_since_s = self._resting_since_s or monotonic()
        may_be_at_home = process_table.waits_for_a_lock(self._pid_of(holder.process), holder.os_ids[1] or 0)
        if may_be_at_home and not holder.waits_for_others and monotonic() - self._resting_since_s < _OWN_THREADS_S:
            return False
        return self._gate.send_away(holder)

    def _look(self) -> None:
        gate = self._gate
        now_s = monotonic()
        connections = self.connections
        connections.terminations.carry_out(is_idle=False, one_is_ending=bool(connections.gone or self._leaving))
        if connections.arrivals or connections.new_threads:
            self._waiting_since_s = self._waiting_since_s or now_s
        is_overdue = self._waiting_since_s is not None and now_s - self._waiting_since_s > _LONGEST_AT_THE_DOOR_S
        if self.connections.gone or is_overdue or (self._waiting_since_s and gate.holder is None):
            gate.is_unsettled = True
        holder: HostThread | None = gate.holder  # type: ignore[assignment]
        if holder is not None and gate.turns != self._turns:
            self._turns = gate.turns
            self._changed_s = now_s
            self._resting_since_s = None
            self.quiet.restart()
        elif holder is not None:
            if self._watch_holder(holder) and not self.connections.gone:
                self._settle()
        elif gate.is_unsettled:
            if self._is_at_rest():
                self._settle()
        elif now_s - self._standstill_s >= _STANDSTILL_EVERY_S:
            self._standstill_s = now_s
            self._look_for_standstill()

    def _settle(self) -> None:
        self._do_business()
        self.quiet.restart()
        self._changed_s = monotonic()
        self._gate.settle()

    def _look_for_standstill(self) -> None:
        gate = self._gate
        gate.is_unsettled = True
        if gate.holder is not None or any(thread.state == State.READY for thread in self.cluster.threads):
            return  # One has just come back, so the run must come to rest first.
        self.connections.terminations.carry_out(is_idle=True, one_is_ending=False)
        if self._lingering and not self.has_clients:
            self._lingering.wake_now()
        else:
            self.standstill.look()
        gate.settle()

    def run(self) -> None:
        """Serve the run. In a process that only hosts the engine, this returns once all others have ended."""
        while self._command_pid is None or self.has_clients or self._is_command_alive(self._command_pid):
            self.connections.listen(min(max((monotonic() - self._changed_s) / 8, _SHORTEST_LOOK_S), _LONGEST_LOOK_S))
            self._look()

    def _is_command_alive(self, pid: int) -> bool:
        status = process_table.status_of(pid)
        return (status is not None and not status.has_ended) or self.connections.listen(0)

    def outlast_clients(self, ended_well: bool) -> None:
        """End this process's own program, and keep the engine going until the clients have ended too."""
        if not self.has_clients:
            return
        me: HostThread = self._gate.current()
        leaving.wait_for_own_work(me)
        if self.connections.clients and me.process.is_linked:
            returncode = 0 if ended_well else 1
            leaving.ended(returncode, ending_text(returncode, self.simulation.exception))
        with threads.inside(me):
            me.process.threads.clear()
            self._lingering = me
            while self.has_clients:
                self._gate.wait(me, "the other processes")
            self._lingering = None
