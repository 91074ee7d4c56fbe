"""What panes ask of the screen. Panes never reach into each other."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from textual.message import Message

from npudbg.trace.rows import Frame


@dataclass
class Go(Message):
    """Show a task, a source line, or both, in the Streams tab. Task 0 is the start."""

    task_id: int | None
    frame: Frame | None = None
    note: str = ""
    memory_ns: int | None = None
    """If given, show the Memory tab at this time instead."""
    time_ns: int | None = None
    """The time to move the cursor to, where there is no task."""


@dataclass
class OpenTrace(Message):
    """Show another trace in a screen of its own, after these commands. Escape leads back."""

    path: Path
    lines: list[str]


@dataclass
class Execute(Message):
    """Run a debugger command."""

    line: str


@dataclass
class Ask(Message):
    """Open the prompt, with this text typed already."""

    text: str
    label: str = ":"
    on_answer: Callable[[str], object] | None = None
    """What gets the answer. Without it, the answer is a debugger command."""


@dataclass
class Tell(Message):
    """Show a note above the footer."""

    text: str
    is_error: bool = False


@dataclass
class Light(Message):
    """Dim all tasks but these on the timeline. If some are lit already, stop dimming instead."""

    task_ids: frozenset[int]
    note: str


@dataclass
class PickStream(Message):
    stream_id: int
