"""What panes ask of the screen. They never reach into each other."""

from dataclasses import dataclass

from textual.message import Message

from npudbg.trace.rows import Frame


@dataclass
class Go(Message):
    """Show this task, or this source line, or both. Task 0 is the start."""

    task_id: int | None
    frame: Frame | None = None
    note: str = ""
    memory_ns: int | None = None
    """Or else: show the Memory tab at this time."""
    time_ns: int | None = None
    """With no task: move the cursor to this time."""


@dataclass
class Execute(Message):
    """Run a debugger command."""

    line: str


@dataclass
class Ask(Message):
    """Open the prompt with this debugger command begun."""

    line: str


@dataclass
class Tell(Message):
    text: str
    is_error: bool = False


@dataclass
class Light(Message):
    """Dim all tasks but these on the timeline; or none, if these are lit already."""

    task_ids: frozenset[int]
    note: str


@dataclass
class PickStream(Message):
    stream_id: int
