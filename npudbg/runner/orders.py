"""What the parent and the child of a debugged run tell each other."""

from msgspec import Struct


class Resume(Struct, tag=True):
    """Run on. The child always pauses after a task that fails or makes a NaN, and on an allocation that fails.

    Breakpoints on tasks are judged in one place only: by the parent, on the trace. So while the parent `watches`, the
    child pauses after each task, until it hears that tasks of that launch, stack and stream match no breakpoint.
    """

    watches: bool
    matches_nothing: bool = False
    """Whether no breakpoint can match tasks like the one that the child paused after."""
    has_new_conditions: bool = False
    """Whether the child must forget which tasks match nothing."""
    lines: list[tuple[str, int]] = []
    """The lines to pause at if they launch no task. Each is the ending of a path, from a slash on, and a number."""


class Hold(Struct, tag=True):
    device: int
    number: int
    held: bool


class Pause(Struct, tag=True):
    pass


class Variable(Struct):
    """A local variable. One that stands for device memory has an address, and its layout as far as that is known."""

    name: str
    text: str
    address: int | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    """In bytes, for a view that is not laid out in order."""


class LinePause(Struct):
    """A pause at a line of plain Python."""

    frames: list[tuple[str, int, str]]
    """The file, line and function of each frame, innermost first."""
    variables: list[Variable]
    has_run: bool
    """False if the program stands before the line. True if the line had to run to show that it launches nothing."""
    process: str | None = None
    """The title of the process, if the run has several."""


class Paused(Struct):
    reason: str
    """start, task, oom, stall or line."""
    task_id: int | None
    line: LinePause | None = None


Order = Resume | Hold | Pause
