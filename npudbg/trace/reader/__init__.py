"""`Trace`, through which screens and commands read a trace. Each module here holds its lookups on one topic.

These lookups are index seeks, so their time does not grow with the trace. Queries that serve a single analysis or
screen are in `npudbg.trace.queries`.
"""

from pathlib import Path

from npudbg.trace import opening
from npudbg.trace.reader.facts import FactLookups
from npudbg.trace.reader.host import HostLookups
from npudbg.trace.reader.launches import LaunchLookups
from npudbg.trace.reader.memory import MemoryLookups
from npudbg.trace.reader.problems import ProblemLookups
from npudbg.trace.reader.stacks import StackLookups
from npudbg.trace.reader.tasks import TaskLookups


class Trace(TaskLookups, LaunchLookups, HostLookups, StackLookups, ProblemLookups, MemoryLookups):
    """An open trace: one read-only connection, for one thread at a time. Call `refresh` when a live trace has grown."""

    def refresh(self) -> None:
        """Forget whatever was cached and may have changed since."""
        for name in ("meta", "streams", "threads", "processes", "extent", "devices"):
            vars(self).pop(name, None)
        self.is_helper.cache_clear()


class TraceOutline(FactLookups, ProblemLookups):
    """A trace that is opened only to be listed. It is not migrated, since these lookups suit every format."""

    def _open(self, path: Path) -> opening.Opened:
        return opening.open_as_stored(path)
