"""The child's side of a debugged run: pausing, and holding streams. Pauses take no simulated time."""

import json
import os
import socket
import sys
from contextlib import suppress
from functools import partial

import msgspec

from npudbg._core.engine import Status, Task
from npudbg.runner.line_stops import LineStops
from npudbg.runner.orders import Hold, LinePause, Order, Paused, Resume
from npudbg.runtime.host.simulation import Simulation
from npudbg.runtime.ops import streams
from npudbg.runtime.state.process import HostThread
from npudbg.trace.rows import FIRST_NONFINITE

Lines = list[tuple[str, int]]


class _InClient:
    """The line breakpoints of a client. `control` is the proxy of the engine's."""

    def __init__(self, control: "Control") -> None:
        self._pause_at_line = control.pause_at_line
        self.stops = LineStops(control.tasks_of_caller, self._pause)

    def _pause(self, line: LinePause) -> None:
        self.stops.watch(self._pause_at_line(line))


_in_clients: dict[int, _InClient] = {}
"""By pid, since a forked process starts anew."""


def _watch_in_client(control: "Control", lines: Lines) -> None:
    if os.getpid() not in _in_clients:
        _in_clients[os.getpid()] = _InClient(control)
    _in_clients[os.getpid()].stops.watch(lines)


class Control:
    def __init__(self, simulation: Simulation, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._simulation = simulation
        self._cluster = simulation.cluster
        self._socket = socket.socket(fileno=descriptor)
        self._orders = self._socket.makefile("rb")
        self._is_watched = True
        self._unmatched: set[tuple[int, int, int]] = set()
        """The launch, stack and stream of tasks that match no breakpoint."""
        self._line_stops = LineStops(self._tasks_of_program, self.pause_at_line)
        self._lines: Lines = []
        self._cluster.on_client_thread = self._brief_new
        self._holds: list[tuple[int, str, int, int, bool]] = []
        self._simulation.is_debugged = True
        self._cluster.engine.on_task = self._after_task
        self._cluster.on_pause_point = self.pause

    def detach(self) -> None:
        self._line_stops.watch([])
        self._simulation.is_debugged = False
        self._cluster.engine.on_task = None
        self._cluster.on_pause_point = lambda reason: None

    def _asked_to_pause(self) -> bool:
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False

    def _after_task(self, task: Task) -> None:
        key = task.launch.id, task.stack_id, task.stream.id
        went_wrong = task.status != Status.OK or task.magnitude == FIRST_NONFINITE
        may_match = self._is_watched and key not in self._unmatched
        if not (went_wrong or may_match or self._asked_to_pause()):
            self._line_stops.follow_this_thread()
        elif self.pause("task", task.id).matches_nothing:
            self._unmatched.add(key)

    def _tasks_of_program(self) -> int:
        return self.tasks_of_caller() if self._cluster.gate.is_shared else self._cluster.engine.task_count

    def tasks_of_caller(self) -> int:
        return int(self._cluster.gate.current().task_count)

    def _brief(self, thread: HostThread) -> None:
        """Have a client's thread take up the line breakpoints after its current call."""
        if thread.for_program is not None:
            thread.for_program.append(partial(_watch_in_client, self, self._lines))

    def _brief_new(self, thread: HostThread) -> None:
        if self._lines:
            self._brief(thread)

    def _watch(self, lines: Lines) -> None:
        if self._cluster.gate.process is not None:
            self._line_stops.watch(lines)
        if lines != self._lines:
            self._lines = lines
            for thread in self._cluster.threads:
                self._brief(thread)

    def pause_at_line(self, line: LinePause) -> Lines:
        """Pause inside the runtime, where this thread keeps its turn and the device has caught up with it.

        Return the lines to pause at from then on.
        """
        gate = self._cluster.gate
        me = gate.current()
        gate.enter(me, 0)
        try:
            self._cluster.recording.keep_source(line.frames[0][0])
            if len(self._cluster.processes) > 1:
                line.process = me.process.title
            self.pause("line", line=line)
        finally:
            gate.leave(me)
        return self._lines

    def _send(self, paused: Paused) -> None:
        self._simulation.write_unfinished()
        self._socket.sendall(msgspec.json.encode(paused) + b"\n")

    def _hold(self, order: Hold, reason: str) -> None:
        """Hold or release a stream. That changes the schedule, so it is recorded for a replay to do the same."""
        self._holds.append((self._cluster.engine.progress, reason, order.device, order.number, order.held))
        self._cluster.recording.meta("holds", json.dumps(self._holds))
        streams.hold(self._cluster, order.device, order.number, order.held)

    def pause(self, reason: str, task_id: int | None = None, line: LinePause | None = None) -> Resume:
        """Tell the parent why the program stands, and carry out its orders until one says to go on."""
        with suppress(Exception):
            sys.stdout.flush()
        paused = Paused(reason, task_id, line)
        self._send(paused)
        for text in self._orders:
            order: Order = msgspec.json.decode(text, type=Order)
            if isinstance(order, Resume):
                self._is_watched = order.watches
                if order.has_new_conditions:
                    self._unmatched.clear()
                self._watch(order.lines)
                return order
            if isinstance(order, Hold):
                self._hold(order, reason)
                self._send(paused)
        os._exit(1)  # The parent has gone.
