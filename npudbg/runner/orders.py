"""What the parent and the child of a debugged run tell each other."""

from msgspec import Struct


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
