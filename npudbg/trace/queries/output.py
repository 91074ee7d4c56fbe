"""What the processes of a job printed."""

from npudbg.trace.reader import Trace
from npudbg.trace.records import Output


def printed_by(trace: Trace, process_id: int) -> list[Output]:
    return trace.all(Output, "SELECT * FROM _output WHERE process_id = ? ORDER BY id", process_id)


def printed_until(trace: Trace, process_id: int, time_ns: int, most: int) -> list[Output]:
    """Return the last pieces that a process had printed by that time, in order."""
    sql = "SELECT * FROM _output WHERE process_id = ? AND time_ns <= ? ORDER BY time_ns DESC, id DESC LIMIT ?"
    return trace.all(Output, sql, process_id, time_ns, most)[::-1]
