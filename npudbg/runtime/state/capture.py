"""A graph: the tasks that a capture has stored from its streams."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from npudbg._core.engine import Action, Flag, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError

if TYPE_CHECKING:
    from npudbg.runtime.state.objects import Stream
    from npudbg.runtime.state.process import HostThread
    from npudbg.runtime.state.work import Work

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
"""The capture modes."""


@dataclass(eq=False)
class CapturedTask:
    lane: int
    """The index of its stream among those of the capture."""
    work: Work
    flag: Flag | None
    limit_ns: int
    stack_id: int
    template: Task = field(default_factory=Task)
    """A task that never runs. The task of each replay gets its payload."""


@dataclass(eq=False)
class Capture:
    noun = "graph"
    name: str
    thread: HostThread
    mode: int
    streams: list[Stream]
    """The stream on which it began, and then those that joined."""
    handle: int = 0
    tasks: list[CapturedTask] = field(default_factory=list)
    invalidated_by: str | None = None
    side_handles: list[int] = field(default_factory=list)
    """Once it has ended: the streams on which the tasks of the streams that joined will run."""
    last_tasks: list[Task] = field(default_factory=list)
    """The last task of each run that may not be over."""

    def take(self, me: HostThread, stream: Stream, work: Work, flag: Flag | None, limit_ns: int) -> Task:
        """Store a task in place of queueing it. The core calls this for a stream that is being captured."""
        self.require_valid()
        captured = CapturedTask(self.streams.index(stream), work, flag, limit_ns, me.call.stack_id)
        self.tasks.append(captured)
        me.cluster.observer.task_captured(captured)
        return captured.template

    def require_valid(self) -> None:
        if self.invalidated_by:
            raise NpuError(Code.STREAM_CAPTURE_INVALIDATED, f"the capture has been spoiled: {self.invalidated_by}")

    def invalidate(self, code: Code, why: str) -> NpuError:
        """Make the capture fail from now on, and return the error for the call that is to blame."""
        self.invalidated_by = self.invalidated_by or why
        return NpuError(code, why)

    def unjoined(self) -> list[Stream]:
        """Return the side streams whose last work the first stream has not waited for."""
        # Each lane has a vector clock: for every lane, the index of the latest task that it is ordered after.
        clocks: list[dict[int, int]] = [{} for _ in self.streams]
        recorded: dict[Flag | None, dict[int, int]] = {}
        last_work = {}
        for index, task in enumerate(self.tasks):
            clock = clocks[task.lane]
            if task.flag in recorded and task.work.action == Action.WAIT:
                clock.update({lane: max(at, clock.get(lane, 0)) for lane, at in recorded[task.flag].items()})
            clock[task.lane] = index
            if task.work.action == Action.SET:
                recorded[task.flag] = dict(clock)
            elif task.work.signal is None or task.lane not in last_work:
                last_work[task.lane] = index
        return [self.streams[lane] for lane, index in last_work.items() if clocks[0].get(lane, -1) < index]
