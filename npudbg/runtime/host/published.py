"""Lets a program read the trace of its own run, as a profiler must."""

import os
import select
from pathlib import Path

from npudbg.errors import NpudbgError
from npudbg.runtime.host.run_folder import TRACE
from npudbg.runtime.state.process import HostThread
from npudbg.trace.reader import Trace
from npudbg.trace.writer import TraceWriter

_KEY = "published"
_LOOK_EVERY_S = 0.05
_MOST_LOOKS = 2400


class OwnWriter:
    """Holds the writer of a cluster that is recorded in the process that runs it."""

    writer: TraceWriter | None = None


def publish(me: HostThread) -> str:
    """Wait until the trace's file has all that was recorded so far, and return its path."""
    writer = me.cluster.part(OwnWriter).writer
    path = writer.path.absolute() if writer else os.environ.get(TRACE)
    if path is None:
        raise NpudbgError("This simulation records no trace, which a profile is made from. Use `npudbg run`.")
    number = me.cluster.recording.new_id(_KEY)
    me.cluster.recording.meta(_KEY, number)
    for _ in range(_MOST_LOOKS):
        if writer:
            writer.pump()
        with Trace(Path(path)) as trace:
            if int(trace.meta.get(_KEY, -1)) >= number:
                return str(path)
        select.select([], [], [], _LOOK_EVERY_S)
    raise NpudbgError(f"{path} is no longer being written, so no profile can be made from it. Is the disk full?")
