"""The parent's side of a run: starts the child, and writes what it records."""

import mmap
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import IO, Any

import msgspec

from npudbg.errors import NpudbgError
from npudbg.runner.descendants import Descendants
from npudbg.runner.job import Descriptors, Job
from npudbg.runner.programs import as_first_rank, find_program, with_standins
from npudbg.runtime.host.run_folder import RUN_FOLDER, TRACE, pid_behind, socket_address
from npudbg.settings.options import Options
from npudbg.trace.run_options import run_meta
from npudbg.trace.writer import BUFFER_BYTES, TraceWriter, free_name

_IDLE_S = 0.02
_INTERRUPT_ECHO_S = 0.3


def _shared_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("npudbg"), "r+b")
    return tempfile.TemporaryFile()


class Run:
    """A program that runs in a child process. `streams` are the child's stdin, stdout and stderr."""

    def __init__(
        self,
        program: str,
        arguments: Sequence[str],
        options: Options,
        output: Path | None,
        replace: bool = False,
        control_fd: int | None = None,
        meta: dict[str, object] | None = None,
        **streams: Any,
    ) -> None:
        found = find_program(program, arguments)
        self.path = output or free_name(found.name)
        if self.path.exists() and os.path.exists(program) and self.path.samefile(program):
            raise NpudbgError(f"{self.path} is the program itself. Choose another name with -o.")
        command = {"program": program, "arguments": msgspec.json.encode(arguments).decode()}
        meta = run_meta(options) | (meta or {}) | command
        self._shared = _shared_file()
        self._shared.truncate(BUFFER_BYTES)
        self.writer = TraceWriter(self.path, mmap.mmap(self._shared.fileno(), 0), meta, replace)
        self.descendants = Descendants(self.path, options, meta, replace)
        streams["env"] = {**streams.get("env", os.environ), RUN_FOLDER: str(self.descendants.folder)}
        streams["env"][TRACE] = str(self.path.absolute())
        if options.ranks:
            streams["env"] |= as_first_rank(options)
        self._door = socket.socket(socket.AF_UNIX)
        with socket_address(str(self.descendants.folder)) as address:
            self._door.bind(address)
        self._door.listen()
        watched, self._lifeline = os.pipe()
        control = None if control_fd is None else os.dup(control_fd)
        self._job = Job(options, Descriptors(self._shared.fileno(), watched, self._door.fileno(), control))
        self._fds = [fd for fd in self._job.descriptors if fd is not None]
        self._is_hosted = found.is_python
        if found.is_python:
            job = msgspec.json.encode(self._job).decode()
            words = [sys.executable, "-P", "-m", "npudbg.runner", job, *found.words]
            self.child = subprocess.Popen(words, pass_fds=self._fds, **streams)
        else:
            streams["env"] = with_standins(streams["env"])
            self.child = subprocess.Popen(found.words, **streams)
        self.was_stopped = False
        """Whether this process was asked to stop while the program ran."""
        self._interrupts = 0
        self._forward_at: float | None = None

    def pump(self) -> None:
        self.writer.pump()
        self.descendants.pump()
        if select.select([self._door], [], [], 0)[0]:
            with self._door.accept()[0] as connection:
                if pid_behind(connection) == self.child.pid and not self._is_hosted:
                    self._is_hosted = True
                    socket.send_fds(connection, [msgspec.json.encode(self._job)], self._fds)

    def wait(self, on_tick: Callable[[], object] = lambda: None) -> int:
        """Record until the program ends, and close the trace. Return the status as a shell would."""
        try:
            with self._forwarding_signals():
                while self.child.poll() is None or (self.descendants.pump(last_look=True) and not self.was_stopped):
                    self.pump()
                    self._forward_interrupt()
                    on_tick()
                    if (not self.writer.drain.backlog or self.writer.failure) and not self.descendants.backlog:
                        select.select([self._door], [], [], _IDLE_S)
                return self.close()
        finally:
            self.close()

    def close(self) -> int:
        """End the program if it still runs, and finish the trace."""
        if self._lifeline >= 0:
            if self.child.poll() is None:
                self.child.kill()
            code = self.child.wait()
            os.close(self._lifeline)
            self._lifeline = -1
            self._door.close()
            self._shared.close()
            for fd in self._fds[1::2]:
                os.close(fd)
            self.descendants.close()
            self.status = 128 - code if code < 0 else code
            self.interrupted = code < 0 or code == 128 + signal.SIGINT
            names = [path.name for path in self.descendants.paths]
            others: dict[str, object] = {"process_traces": msgspec.json.encode(names).decode()} if names else {}
            self.writer.close(
                {"status": "interrupted" if self.interrupted else "complete", "exit_code": self.status, **others}
            )
            self.writer.failure = self.writer.failure or self.descendants.failure
        return self.status

    @contextmanager
    def _forwarding_signals(self) -> Iterator[None]:
        def on_interrupt(*_: object) -> None:
            self.was_stopped = True
            self._forward_at = self._forward_at or monotonic() + _INTERRUPT_ECHO_S

        def pass_on(*_: object) -> None:
            self.was_stopped = True
            self.child.send_signal(signal.SIGTERM)

        with ExitStack() as undo:
            for number, handler in {
                signal.SIGINT: on_interrupt,
                signal.SIGTERM: pass_on,
                signal.SIGHUP: pass_on,
            }.items():
                with suppress(ValueError):  # Not on the main thread.
                    if signal.getsignal(number) != signal.SIG_IGN:
                        undo.callback(signal.signal, number, signal.signal(number, handler))
            yield

    def _forward_interrupt(self) -> None:
        """Pass on a Ctrl-C that was sent to this process alone. A terminal's reaches the child by itself."""
        if self._forward_at is not None and monotonic() >= self._forward_at:
            seen = self.writer.drain.interrupts
            if seen == self._interrupts:
                self.child.send_signal(signal.SIGINT)
                seen += 1
            self._interrupts = seen
            self._forward_at = None
