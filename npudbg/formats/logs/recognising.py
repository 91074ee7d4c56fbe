"""Tells a log from other text."""

import re

from npudbg.formats.files import Source
from npudbg.formats.logs import memory_messages

LOG_MARKS = re.compile(
    r"\[[A-Z]+\] ?[A-Z_]+\(\d+,[^)]{0,100}\):\d{4}-|\bE[A-Z][0-9]{4}\b(?: :|[:\[)])|"
    r"fault kernel_name|The error from device|"
    rf"{memory_messages.MARK}|PTA call acl api|runtime result ?=|retCode=0x|Watchdog caught collective|"
    r"(?:error code|ErrCode|failed)(?: is ?:?|:|=) ?[125]0[07]\d{3}\b"
)
"""Marks that tell a log whatever its name."""
FLIGHT_RECORDER_MARKS = re.compile(rb"pg_config|collective_seq_id")


def tells_of_a_failure(source: Source) -> bool:
    """Return whether any line of a file tells of a failure."""
    from npudbg.formats.logs import lines, statements  # A command on a trace need not wait for their patterns.
    from npudbg.formats.logs.writers import prefixes_of

    for line in lines.marked_lines(source, lines.new_sieve(statements.MARKS)):
        statement = statements.statement_of(line, prefixes_of(line.text))
        if statement and statement.weight:
            return True
    return False
