"""The child's side of a debugged run: pausing, and holding streams. Pauses take no simulated time."""

import json
import os
import socket
import sys
from contextlib import suppress

import msgspec

from npudbg._core.engine import Status, Task
from npudbg.runner.orders import Hold, Order, Paused, Resume
from npudbg.runtime.host.simulation import Simulation
from npudbg.runtime.ops import streams
from npudbg.trace.rows import FIRST_NONFINITE


class Control:
    def __init__(self, simulation: Simulation, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._simulation, self._cluster = simulation, simulation.cluster
        self._socket = socket.socket(fileno=descriptor)
        self._orders = self._socket.makefile("rb")
        self._watching = True
        self._dull: set[tuple[int, int, int]] = set()
        self._holds: list[tuple[int, str, int, int, bool]] = []
        self._simulation.is_debugged = True
        self._cluster.engine.on_task = self._after_task
        self._cluster.on_pause_point = self.pause

    def detach(self) -> None:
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
        alarming = task.status != Status.OK or task.magnitude == FIRST_NONFINITE
        if alarming or (self._watching and key not in self._dull) or self._asked_to_pause():  # noqa: SIM102
            if self.pause("task", task.id).dull:
                self._dull.add(key)

    def _send(self, reason: str, task_id: int | None) -> None:
        self._simulation.write_unfinished()
        self._socket.sendall(msgspec.json.encode(Paused(reason, task_id)) + b"\n")

    def pause(self, reason: str, task_id: int | None = None) -> Resume:
        with suppress(Exception):
            sys.stdout.flush()
        self._send(reason, task_id)
        for line in self._orders:
            order: Order = msgspec.json.decode(line, type=Order)
            if isinstance(order, Resume):
                self._watching = order.watching
                if order.forget:
                    self._dull.clear()
                return order
            if isinstance(order, Hold):  # It changes the schedule, so a replay must do the same.
                self._holds.append((self._cluster.engine.progress, reason, order.device, order.number, order.held))
                self._cluster.recording.meta("holds", json.dumps(self._holds))
                streams.hold(self._cluster, order.device, order.number, order.held)
                self._send(reason, task_id)
        os._exit(1)  # The parent has gone.
