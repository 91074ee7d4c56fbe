"""What commands work on, and what they give back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from npudbg.analysis import origin
from npudbg.debugger.cursor import Cursor
from npudbg.errors import NpudbgError
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Moment, Task

if TYPE_CHECKING:
    from npudbg.analysis.matching import Comparison
    from npudbg.analysis.precision.comparison import ValueDiff
    from npudbg.debugger.expressions import Tensor
    from npudbg.runner.live import LiveRun


class Usage(Exception):
    """The arguments do not fit the command."""


class Reply(NamedTuple):
    data: dict[str, Any]
    text: str
    inspects: bool = False
    """Whether the interface should open its inspector: on `tensor`, or else on an operand of its choice."""
    tensor: Tensor | None = None
    comparison: Comparison | None = None
    """Two traces that the interface should show side by side."""
    value_diff: ValueDiff | None = None


class Command(NamedTuple):
    run: Callable[[Debugger, str], Reply]
    usage: str
    meaning: str
    alias: str | None = None


class Debugger:
    """The state that commands share. One thread at a time may use it.

    The replies of an `interactive` debugger leave out what the interface's panes show anyway.
    """

    def __init__(self, trace: Trace, live: LiveRun | None = None, interactive: bool = False) -> None:
        self.cursor = Cursor(trace, live, interactive)
        self.interactive = interactive
        self.filter_text = ""
        self.followed: origin.Hop | None = None
        """The bytes that the last `origin` traced, so that the next can go on from them."""
        self.breakpoints_made = 0

    @property
    def trace(self) -> Trace:
        return self.cursor.trace

    @property
    def moment(self) -> Moment:
        return self.cursor.position.moment

    @property
    def held(self) -> frozenset[tuple[int, int]]:
        """The device and number of each stream that a live run holds back."""
        return frozenset(self.cursor.live.held if self.cursor.live else ())

    def close(self) -> None:
        self.trace.close()
        if self.cursor.live:
            self.cursor.live.close()

    def task(self) -> Task:
        """Return the task at the cursor, for a command that needs one."""
        task = self.cursor.position.task
        if task is None:
            raise NpudbgError("The cursor stands before the first task. Move it with `step` or `goto` first.")
        return task
