"""What the parent and the child process that runs a program tell each other."""

from msgspec import Struct

from npudbg.runtime.options import Options


class Job(Struct, frozen=True):
    options: Options
    buffer_fd: int
    lifeline_fd: int
    control_fd: int | None
    """A socket for the messages below, one JSON value a line. Only a debugged run has one."""


class Resume(Struct, tag=True):
    """Run on. The child pauses after a task that fails or makes a NaN, and on an allocation that fails.

    With `watching` it also pauses after each task, until it is told that tasks of that launch, stack and
    stream are `dull`. So breakpoints are judged in one place only: the parent, on the trace.
    """

    watching: bool
    dull: bool
    """About the task that it paused after."""
    forget: bool


class Hold(Struct, tag=True):
    device: int
    number: int
    held: bool


class Pause(Struct, tag=True):
    pass


class Paused(Struct):
    reason: str
    """start, task, oom or stall."""
    task_id: int | None


Order = Resume | Hold | Pause
