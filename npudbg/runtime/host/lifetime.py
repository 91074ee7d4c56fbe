"""A simulation that lasts as long as its process, and the processes that a recorded program starts.

Each of those that calls the runtime gets a cluster of its own. It leaves a record buffer in the run's folder, where
the process that writes the traces finds it.
"""

import atexit
import fcntl
import gc
import mmap
import os
import shlex
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from time import monotonic_ns
from typing import NoReturn

import msgspec

from npudbg._core.calls import activate
from npudbg._core.lifeline import die_at_end_of, write_status_at_exit
from npudbg._core.records import Recorder
from npudbg.runtime.host.run_folder import BUFFER_SUFFIX, LIFELINE, OPTIONS, RUN_FOLDER, STATUS_SUFFIX
from npudbg.runtime.host.simulation import Simulation
from npudbg.settings.options import Options
from npudbg.text import plain_lines
from npudbg.trace.writer import BUFFER_BYTES

_plain_exit = os._exit


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _summary_of(error: BaseException | None) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


class LifelongSimulation:
    """A simulation that ends when this operating system process does, in whatever way.

    The exit status is left in `status_file`, for a process that is no child of the one that writes the traces.
    """

    def __init__(self, options: Options, recorder: Recorder, status_file: Path | None = None) -> None:
        self._status_file = status_file
        if status_file:
            write_status_at_exit(os.fsencode(status_file))
        self.recorder = recorder
        self.pid = os.getpid()
        self.simulation = Simulation(options, recorder, self._end_deadlock)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._terminate)
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self._at_exit)
        self._is_ending = False
        self._plain_thread_hook = threading.excepthook
        threading.excepthook = self._thread_died

    def died_of(self, error: BaseException | None) -> None:
        """Record the exception that ends the program."""
        self.simulation.ended_well = False
        self.simulation.cluster.recording.meta("exception", _summary_of(error))

    def _thread_died(self, death: threading.ExceptHookArgs) -> None:
        """Record an exception that ends a thread. A program that sets a hook of its own deals with them itself."""
        if os.getpid() == self.pid and not self._is_ending and not issubclass(death.exc_type, SystemExit):
            self.simulation.cluster.recording.meta("thread_exception", _summary_of(death.exc_value))
        self._plain_thread_hook(death)

    def _leave_status(self, status: int) -> None:
        """Write the status of an ending that skips the C library's exit handlers."""
        if self._status_file:
            with suppress(OSError):
                self._status_file.write_text(str(status % 256))

    def _at_exit(self) -> None:
        """Run the program's finalisers while the runtime is whole, then let the device finish."""
        if os.getpid() == self.pid:
            if self._status_file and hasattr(sys, "last_value"):  # Python keeps there an exception that nothing caught.
                self.died_of(sys.last_value)
            sys.modules.pop("__main__", None)
            gc.collect()
            self._drain()

    def exit(self, status: int) -> NoReturn:
        """Stand in for `os._exit`, by which multiprocessing's workers leave."""
        if os.getpid() == self.pid:
            if status != 0:
                self.simulation.ended_well = False
            self._drain()
            self._leave_status(status)
        _plain_exit(status)

    def _drain(self) -> None:
        self._is_ending = True
        for number in (signal.SIGINT, signal.SIGTERM):  # Another signal gives up on the rest.
            with suppress(ValueError):
                signal.signal(number, signal.SIG_DFL)
        self.simulation.drain()

    def _terminate(self, *_: object) -> None:
        if os.getpid() == self.pid:
            self.simulation.ended_well = False
            self._drain()
            self._leave_status(128 + signal.SIGTERM)
        _flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    def _end_deadlock(self, message: str) -> NoReturn:
        _flush()
        os.write(2, f"npudbg: {plain_lines(message)}\n".encode())
        self._leave_status(1)
        _plain_exit(1)

    def _forked(self) -> None:
        """As on a card, a forked process cannot go on with its parent's contexts and memory."""
        self.recorder.detach()
        self.simulation.cluster.observer.stop_watching()
        self.simulation.cluster.gate.closed = True
        activate(None)


def join_the_run() -> None:
    """Start the simulation of a process that a recorded program started, unless that run is over."""
    folder = Path(os.environ[RUN_FOLDER])
    try:
        options = msgspec.json.decode((folder / OPTIONS).read_bytes(), type=Options)
        lifeline = os.open(folder / LIFELINE, os.O_RDONLY | os.O_NONBLOCK)
        path = folder / f"{monotonic_ns():020}-{os.getpid()}"
        buffer = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError:
        return
    os.set_blocking(lifeline, True)
    die_at_end_of(lifeline)
    fcntl.lockf(buffer, fcntl.LOCK_EX)  # It goes with this process, and no forked one inherits it.
    os.ftruncate(buffer, BUFFER_BYTES)
    lifelong = LifelongSimulation(options, Recorder(mmap.mmap(buffer, 0)), path.with_suffix(STATUS_SUFFIX))
    lifelong.simulation.cluster.recording.meta("command", shlex.join(sys.argv))
    lifelong.simulation.cluster.recording.meta("program_file", getattr(sys.modules["__main__"], "__file__", ""))
    os._exit = lifelong.exit
    path.rename(path.with_suffix(BUFFER_SUFFIX))
