"""What the parent tells the child process that runs a program."""

from msgspec import Struct

from npudbg.runtime.options import Options


class Job(Struct, frozen=True):
    options: Options
    buffer_fd: int
    lifeline_fd: int
