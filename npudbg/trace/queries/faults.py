"""Queries for crash dumps."""

from npudbg.trace.reader import Trace
from npudbg.trace.rows import Error, Task


def logged_errors(trace: Trace) -> list[Error]:
    """Return the faults that an imported log or dump tells of."""
    return trace.all(Error, "SELECT * FROM _error WHERE time_ns IS NULL ORDER BY id")


def count_dropped_with(trace: Trace, failed: Task) -> int:
    """Return how many tasks were dropped at the instant at which this one failed."""
    return int(trace.value("SELECT count(*) FROM _task WHERE end_ns = ? AND status = 2", failed.end_ns))


def was_record_dropped(trace: Trace, wait: Task) -> bool:
    """Return whether a task on the event or notify that this one waits for was dropped before it ended."""
    where = "t.status = 2 AND t.launch_id IN (SELECT id FROM _launch WHERE signal_id = ?)"
    return trace.first_from(wait.moment, False, where, (trace.launch(wait.launch_id).signal_id,)) is not None
