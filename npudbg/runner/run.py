"""The parent's side of a run: starts the child, and writes what it records."""

import mmap
import os
import re
import select
import shlex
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
from npudbg.runner.descendants import Descendants
from npudbg.runner.job import Job
from npudbg.runtime.host.run_folder import RUN_FOLDER
from npudbg.settings.options import Options
from npudbg.trace.run_options import run_meta
from npudbg.trace.writer import BUFFER_BYTES, TraceWriter, free_name

_NOTEBOOK_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(cells|metadata|nbformat)"\s*:')
_IDLE_S = 0.02
_INTERRUPT_ECHO_S = 0.3


def check_program(program: str) -> None:
    path = Path(program)
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise NpudbgError(f"The program {program} {problem}. Pass the path of a Python script.")
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        raise NpudbgError(f"Cannot read the program {program}: {error.strerror}.") from None
    if start.startswith(b"SQLite format 3"):
        raise NpudbgError(f"{program} is a database, not a program. To look at a trace, use `npudbg open`.")
    if path.suffix.lower() == ".ipynb" or _NOTEBOOK_START.match(start):
        raise NpudbgError(
            f"{program} is a notebook, and npudbg runs scripts. Convert it with "
            f"`jupyter nbconvert --to script {shlex.quote(program)}`, and give npudbg the .py file that this writes."
        )
    if b"\0" in start:
        raise NpudbgError(f"{program} is not a Python script in UTF-8. Pass the path of one.")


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
        check_program(program)
        self.path = output or free_name(Path(program).stem)
        if self.path.exists() and self.path.samefile(program):
            raise NpudbgError(f"{self.path} is the program itself. Choose another name with -o.")
        command = {"program": program, "arguments": msgspec.json.encode(arguments).decode()}
        meta = run_meta(options) | (meta or {}) | command
        with _shared_file() as shared:
            shared.truncate(BUFFER_BYTES)
            self.writer = TraceWriter(self.path, mmap.mmap(shared.fileno(), 0), meta, replace)
            self.descendants = Descendants(self.path, options, meta, replace)
            streams["env"] = {**streams.get("env", os.environ), RUN_FOLDER: str(self.descendants.folder)}
            watched, self._lifeline = os.pipe()
            job = msgspec.json.encode(Job(options, shared.fileno(), watched, control_fd)).decode()
            self.child = subprocess.Popen(
                [sys.executable, "-P", "-m", "npudbg.runner", job, program, *arguments],
                pass_fds=[fd for fd in (shared.fileno(), watched, control_fd) if fd is not None],
                **streams,
            )
            os.close(watched)
        self.was_stopped = False
        """Whether this process was asked to stop while the program ran."""
        self._interrupts = 0
        self._forward_at: float | None = None

    def pump(self) -> None:
        self.writer.pump()
        self.descendants.pump()

    def wait(self, on_tick: Callable[[], object] = lambda: None) -> int:
        """Record until the program ends, and close the trace. Return the status as a shell would."""
        try:
            with self._forwarding_signals():
                while self.child.poll() is None or (self.descendants.pump(last_look=True) and not self.was_stopped):
                    self.pump()
                    self._forward_interrupt()
                    on_tick()
                    if (not self.writer.drain.backlog or self.writer.failure) and not self.descendants.backlog:
                        select.select([], [], [], _IDLE_S)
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
