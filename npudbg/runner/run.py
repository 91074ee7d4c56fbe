"""The parent's side of a run: starts the child, and writes what it records."""

import mmap
import os
import select
import signal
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
from npudbg.runner.programs import Program, as_first_rank, find_program, with_standins
from npudbg.runner.reception import Reception
from npudbg.runner.sweep import kill_processes
from npudbg.runtime.host.run_folder import RUN_FOLDER, TRACE, VIRTUAL_CLOCK
from npudbg.settings.options import Options
from npudbg.trace.processes import ending_text, shell_status
from npudbg.trace.run_options import run_meta
from npudbg.trace.writer import BUFFER_BYTES, TraceWriter, free_name

_IDLE_S = 0.02
_INTERRUPT_ECHO_S = 0.3
_LAST_WORDS_S = 3.0
"""How long an engine may take to record the ends of processes that were killed."""


def _shared_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("npudbg"), "r+b")
    return tempfile.TemporaryFile()


def _is_in_foreground() -> bool:
    """Return whether a Ctrl-C on this process's terminal reaches it, and so its child."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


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
        with _shared_file() as shared:
            shared.truncate(BUFFER_BYTES)
            self.writer = TraceWriter(self.path, mmap.mmap(shared.fileno(), 0), meta, replace)
            self._reception = Reception(options, shared.fileno(), control_fd)
        found_at = {RUN_FOLDER: self._reception.folder, TRACE: str(self.path.absolute())}
        if options.ranks:
            found_at |= as_first_rank(options)
        if options.virtual_clock:
            found_at[VIRTUAL_CLOCK] = "1"
        self._streams: dict[str, Any] = streams | {"env": {**streams.get("env", os.environ), **found_at}}
        self._is_python = found.is_python
        self._is_closed = False
        self.status: int
        """As a shell would give it, once the run is closed."""
        self._swept_s: float | None = None
        self.was_stopped = False
        """Whether this process was asked to stop while the program ran."""
        self._interrupts = 0
        self._forward_at: float | None = None
        try:
            self.child = self._start(found)
        except OSError as error:
            self._reception.close()
            self.writer.close({})
            self.path.unlink()
            raise NpudbgError(f"Cannot start {found.words[0]}: {error.strerror}.") from None

    def _start(self, program: Program) -> "subprocess.Popen[bytes]":
        if not program.is_python:
            streams: dict[str, Any] = {**self._streams, "env": with_standins(self._streams["env"])}
            return subprocess.Popen(program.words, **streams)
        job = self._reception.new_job()
        try:
            words = [sys.executable, "-P", "-m", "npudbg.runner", msgspec.json.encode(job).decode(), *program.words]
            return subprocess.Popen(words, pass_fds=job.open_files, **self._streams)
        finally:
            self._reception.handed_over(job)

    def pump(self) -> None:
        self.writer.pump()
        is_unused = not (self.writer.has_calls or self.writer.drain.backlog or self._reception.service)
        self._reception.attend(self.child.pid, is_unused, self._streams)

    @property
    def is_over(self) -> bool:
        """Whether the command has ended, and the processes that still use a device too."""
        code = self.child.poll()
        if code is None:
            return False
        if (code < 0 or self.was_stopped) and self._swept_s is None:  # Nobody is left to end its ranks.
            self._swept_s = monotonic()
            kill_processes(self._reception.folder)
        is_overdue = self._swept_s is not None and monotonic() - self._swept_s > _LAST_WORDS_S
        return is_overdue or not self._reception.is_serving

    def wait(self, on_tick: Callable[[], object] = lambda: None) -> int:
        """Record until the program ends, and close the trace. Return the status as a shell would."""
        try:
            with self._forwarding_signals():
                while not self.is_over:
                    self.pump()
                    self._forward_interrupt()
                    on_tick()
                    if not self.writer.drain.backlog or self.writer.failure:
                        select.select([self._reception.watched], [], [], _IDLE_S)
                return self.close()
        finally:
            self.close()

    @property
    def engine_failure(self) -> str | None:
        """How the process that hosted the engine for the others ended, if it did not end well."""
        service = self._reception.service
        return ending_text(service.returncode) if service and service.returncode else None

    def close(self) -> int:
        """End the program if it still runs, and finish the trace."""
        if self._is_closed:
            return self.status
        self._is_closed = True
        if not self.is_over or self._reception.is_serving or self.engine_failure:
            self._reception.stop_service()
            self.child.kill()
            kill_processes(self._reception.folder)
        code = self.child.wait()
        self._reception.close()
        self.status = shell_status(code)
        self.interrupted = code < 0 or code == 128 + signal.SIGINT or self.engine_failure is not None
        ending: dict[str, object] = {"status": "interrupted" if self.interrupted else "complete"}
        if not (self._is_python or self.writer.has_calls or self.writer.drain.backlog):
            ending["drained"] = "yes"  # There may never have been an engine to say so.
        self.writer.close(ending | {"exit_code": self.status}, code)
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
            if seen == self._interrupts and (self._is_python or not _is_in_foreground()):
                self.child.send_signal(signal.SIGINT)
                seen += 1
            self._interrupts = seen
            self._forward_at = None
