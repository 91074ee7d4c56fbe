"""The parent's side of a debugged run."""

import os
import select
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic

import msgspec

from npudbg.errors import Cancelled, NpudbgError
from npudbg.runner.orders import Hold, Order, Pause, Paused, Resume
from npudbg.runner.run import Run
from npudbg.settings.options import Options
from npudbg.trace.writer import seal

_POLL_S = 0.02
_PAUSE_PATIENCE_S = 0.5


class LiveRun:
    """A program that goes on only when it is told to. Its output collects in a file, or else goes to `output_fd`."""

    def __init__(
        self,
        program: str,
        arguments: Sequence[str],
        options: Options,
        trace: Path | None,
        replace: bool,
        output_fd: int | None = None,
    ) -> None:
        self._command = program, arguments, options
        self._output_fd = output_fd
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as this object
        self.held: set[tuple[int, int]] = set()
        self._start(trace, replace)

    def _start(self, trace: Path | None, replace: bool) -> None:
        self._socket, theirs = socket.socketpair()
        output = self._output.fileno() if self._output_fd is None else self._output_fd
        with theirs:
            self.run = Run(
                *self._command,
                trace,
                replace,
                theirs.fileno(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                process_group=0,
            )
        self.path = self.run.path
        self.paused: Paused | None = None
        """None while it runs, and after its end."""
        self.exit_code: int | None = None
        try:
            self._wait(threading.Event())
        except BaseException:
            self._end()
            raise

    def output_since(self, offset: int) -> bytes:
        return os.pread(self._output.fileno(), 1 << 20, offset)

    def _send(self, order: Order) -> None:
        with suppress(OSError):  # If it has died, the wait will tell.
            self._socket.sendall(msgspec.json.encode(order) + b"\n")

    def _wait(self, cancel: threading.Event) -> None:
        """Record until the program pauses or ends."""
        writer = self.run.writer
        line = b""
        give_up_at = None
        while not line.endswith(b"\n"):
            if select.select([self._socket], [], [], 0 if writer.drain.backlog else _POLL_S)[0]:
                with suppress(OSError):
                    line += self._socket.recv(4096)
                if line:
                    continue
                with suppress(subprocess.TimeoutExpired):
                    self.run.child.wait(_POLL_S)
            if self.run.is_over:
                self._end()
                return
            self.run.pump()
            if cancel.is_set() and give_up_at is None:
                self._send(Pause())
                give_up_at = monotonic() + _PAUSE_PATIENCE_S
            if give_up_at and monotonic() > give_up_at and not line:
                writer.pump(everything=True)
                raise Cancelled
        self.paused = msgspec.json.decode(line, type=Paused)
        writer.pump(everything=True)
        if writer.failure:
            self._end()
            raise NpudbgError(writer.failure)

    def resume(self, order: Resume, cancel: threading.Event) -> None:
        """Run the program to its next pause. Raises Cancelled if it is told to pause, but has no task to do so at."""
        if self.paused:
            self.paused = None
            self._send(order)
        self._wait(cancel)

    def hold(self, device: int, number: int, held: bool) -> None:
        if self.paused and self.paused.line:  # A replay could not tell where among the calls the hold belongs.
            raise NpudbgError("The program stands on a line of plain Python. `step` to a task first.")
        if self.paused is None:
            why = (
                "The program has ended; `restart` it"
                if self.exit_code is not None
                else "The program is running; `step`"
            )
            raise NpudbgError(f"{why} first.")
        self._send(Hold(device, number, held))
        self._wait(threading.Event())
        if held:
            self.held.add((device, number))
        else:
            self.held.discard((device, number))

    def _end(self) -> None:
        if self.exit_code is None:
            self.paused = None
            self.exit_code = self.run.close()
            with suppress(OSError):  # The whole group, so that nothing it started stays behind.
                os.killpg(self.run.child.pid, signal.SIGKILL)
            self._socket.close()

    def restart(self) -> None:
        self._end()
        os.write(self._output.fileno(), "── restarted ──\n".encode())
        self.held.clear()
        self._start(self.path, True)

    def close(self) -> None:
        """End the program and keep its trace. Close the trace's readers first."""
        self._end()
        seal(self.path)
        self._output.close()
