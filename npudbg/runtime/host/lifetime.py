"""A simulation that lasts as long as its process, and that the processes which its program starts can join."""

import atexit
import gc
import os
import select
import signal
import sys
import threading
from _thread import RLock
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from npudbg._core.calls import activate
from npudbg._core.records import Recorder
from npudbg.runtime.host import process_table, threads
from npudbg.runtime.host.endings import exit_now, flush, summary_of, uncaught_exception
from npudbg.runtime.host.run_folder import RUN_FOLDER
from npudbg.runtime.host.simulation import Simulation
from npudbg.runtime.state.communicators import Communicators
from npudbg.settings.options import Options
from npudbg.text import plain_lines

if TYPE_CHECKING:
    from npudbg.runtime.host.clients.door import Door

_LAST_WORK_S = 3.0
"""How long the queued tasks may still be computed after SIGTERM. A large model's could take hours."""


def end_deadlock(message: str) -> NoReturn:
    flush()
    os.write(2, f"npudbg: {plain_lines(message)}\n".encode())
    exit_now(1)


class LifelongSimulation:
    """A simulation that ends when this operating system process does, in whatever way.

    Other processes join it through `listener`, the run's socket. Until the first does, that costs one sleeping thread.
    """

    def __init__(self, options: Options, recorder: Recorder | None, listener: int | None = None) -> None:
        self.recorder = recorder
        self.pid = os.getpid()
        self.simulation = Simulation(options, recorder, end_deadlock)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._terminate)
        self.simulation.process.kill = self._kill
        self._door: Door | None = None
        self._door_lock = RLock()
        """Held while the door is made. A fork meanwhile would inherit modules that are half imported."""
        os.register_at_fork(
            before=self._door_lock.acquire, after_in_parent=self._door_lock.release, after_in_child=self._forked
        )
        atexit.register(self._at_exit)
        self._is_ending = False
        self.looks_for_exception = False
        """Whether the program runs by itself, so that nobody calls `died_of`."""
        self._plain_thread_hook = threading.excepthook
        threading.excepthook = self._thread_died
        self._listener = listener
        if listener is not None:
            self._folder = os.environ[RUN_FOLDER]
            self.simulation.others_may_act = self._others_may_act
            threads.start_unseen(partial(self._await_first_client, listener))

    def _is_knocking(self, timeout_ms: int | None) -> bool:
        poller = select.poll()
        poller.register(self._listener or 0, select.POLLIN)
        return any(events == select.POLLIN for _, events in poller.poll(timeout_ms))

    def _open_door(self, listener: int) -> "Door":
        with self._door_lock:
            if self._door is None:
                from npudbg.runtime.host.clients.door import Door

                self._door = Door(self.simulation, listener, self._folder)
                threads.start_unseen(self._door.run)
            return self._door

    def _await_first_client(self, listener: int) -> None:
        if self._is_knocking(None):
            self._open_door(listener)

    def _others_may_act(self) -> bool:
        groups = self.simulation.cluster.part(Communicators).by_id.values()
        lacks_ranks = any(len(group.devices) < group.size for group in groups)
        expects_others = lacks_ranks or self.simulation.process.shares_memory
        if self._listener is not None and expects_others and process_table.has_children(self.pid):
            self._open_door(self._listener)
        return self._door is not None

    def died_of(self, error: BaseException | None) -> None:
        """Record the exception that ends the program."""
        self.simulation.ended_well = False
        self.simulation.exception = summary_of(error)
        self.simulation.cluster.recording.meta("exception", self.simulation.exception)

    def _thread_died(self, death: threading.ExceptHookArgs) -> None:
        """Record an exception that ends a thread. A program that sets a hook of its own deals with them itself."""
        if os.getpid() == self.pid and not self._is_ending and not issubclass(death.exc_type, SystemExit):
            self.simulation.cluster.recording.meta("thread_exception", summary_of(death.exc_value))
        self._plain_thread_hook(death)

    def _at_exit(self) -> None:
        """Run the program's finalisers while the runtime is whole, then let all others finish."""
        if os.getpid() != self.pid:
            return
        if self.looks_for_exception and (error := uncaught_exception()):
            self.died_of(error)
        sys.modules.pop("__main__", None)
        gc.collect()
        self._give_up_on_signals()
        if self._listener is not None and (self._door or self._is_knocking(0)):
            flush()
            self._open_door(self._listener).outlast_clients(self.simulation.ended_well)
        self.simulation.drain()

    def _kill(self) -> None:
        self.simulation.cluster.findings.write_all()
        self.simulation.write_unfinished()
        os.kill(self.pid, signal.SIGKILL)

    def _give_up_on_signals(self) -> None:
        """Let another signal end the process at once."""
        self._is_ending = True
        for number in (signal.SIGINT, signal.SIGTERM):
            with suppress(ValueError):
                signal.signal(number, signal.SIG_DFL)

    def _terminate(self, *_: object) -> None:
        if os.getpid() == self.pid:
            self.simulation.ended_well = False
            self._give_up_on_signals()
            if not (self._door and self._door.has_clients):  # One of those may keep the turn for long.
                self.simulation.drain(_LAST_WORK_S)
        flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    def _forked(self) -> None:
        """As on a card, a forked process cannot go on with its parent's contexts and memory."""
        self._door_lock._at_fork_reinit()  # type: ignore[attr-defined]
        if self.recorder:
            self.recorder.detach()
        if self._door:
            self._door.connections.close_in_fork()
        elif self._listener is not None:
            os.close(self._listener)
        self._door = self._listener = None
        self.simulation.cluster.observer.stop_watching()
        self.simulation.cluster.gate.closed = True
        activate(None)
