"""What the child process that runs a program starts with."""

from msgspec import Struct

from npudbg.settings.options import Options


class Job(Struct, frozen=True):
    options: Options
    buffer_fd: int
    lifeline_fd: int
    control_fd: int | None
    """A socket for the messages of orders.py, one JSON value a line. Only a debugged run has one."""
