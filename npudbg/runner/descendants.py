"""Writes a trace for each process that a recorded program starts and that calls the runtime."""

import fcntl
import mmap
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import IO

import msgspec

from npudbg._core.records import Drain
from npudbg.errors import NpudbgError
from npudbg.runtime.host.run_folder import BUFFER_SUFFIX, LIFELINE, OPTIONS, STATUS_SUFFIX
from npudbg.settings.options import Options
from npudbg.trace.writer import TraceWriter, free_name

_LOOK_EVERY_S = 0.02


def _has_ended(buffer: IO[bytes]) -> bool:
    try:
        fcntl.lockf(buffer, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


class Descendants:
    """The traces lie beside the program's own, as NAME-process1.db and so on, in the order of their first calls."""

    def __init__(self, trace: Path, options: Options, meta: dict[str, object], replace: bool) -> None:
        self._trace = trace
        self._meta = meta
        self._replace = replace
        self.folder = Path(tempfile.mkdtemp(prefix="npudbg-"))
        (self.folder / OPTIONS).write_bytes(msgspec.json.encode(options))
        os.mkfifo(self.folder / LIFELINE)
        self._lifeline = os.open(self.folder / LIFELINE, os.O_RDWR)
        self._writers: dict[IO[bytes], TraceWriter] = {}
        self._looked_at = 0.0
        self.paths: list[Path] = []
        self.failure: str | None = None

    def _adopt(self, path: Path) -> None:
        buffer = path.open("r+b")
        stem = f"{self._trace.stem}-process{len(self.paths) + 1}"
        path.unlink()
        target = self._trace.with_name(f"{stem}.db") if self._replace else free_name(stem, self._trace.parent)
        memory = mmap.mmap(buffer.fileno(), 0)
        try:
            self._writers[buffer] = TraceWriter(target, memory, self._meta | {"process": len(self.paths) + 1}, True)
            self.paths.append(target)
        except NpudbgError as error:
            self.failure = str(error)
            Drain(memory).abandon()

    def pump(self, last_look: bool = False) -> bool:
        """Write what the processes have recorded, and return whether any still runs."""
        if last_look or monotonic() - self._looked_at >= _LOOK_EVERY_S:
            self._looked_at = monotonic()
            for path in sorted(self.folder.glob(f"*{BUFFER_SUFFIX}")):
                self._adopt(path)
        for buffer, writer in list(self._writers.items()):
            if _has_ended(buffer):
                self._finish(buffer)
            else:
                writer.pump()
        return bool(self._writers)

    @property
    def backlog(self) -> bool:
        return any(writer.drain.backlog and not writer.failure for writer in self._writers.values())

    def _finish(self, buffer: IO[bytes]) -> None:
        writer = self._writers.pop(buffer)
        writer.pump(everything=True)
        ending: dict[str, object] = {"status": "complete" if writer.is_drained else "interrupted"}
        with suppress(OSError, ValueError):  # A process that was killed leaves no status.
            ending["exit_code"] = int(Path(buffer.name).with_suffix(STATUS_SUFFIX).read_text())
        writer.close(ending)
        self.failure = self.failure or writer.failure
        buffer.close()

    def close(self) -> None:
        """End the processes that still run."""
        os.close(self._lifeline)
        self.pump(last_look=True)
        for buffer in list(self._writers):
            self._finish(buffer)
        shutil.rmtree(self.folder, ignore_errors=True)
