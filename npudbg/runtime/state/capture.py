"""A graph: the tasks that a capture has stored from its streams."""

from __future__ import annotations

from collections.abc import Callable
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
Position = tuple[int, int]
"""A lane of a graph, and the index from which that lane's tasks are to run."""


@dataclass(eq=False)
class CapturedTask:
    lane: int
    """The index of its stream among those of the capture."""
    work: Work
    flag: Flag | None
    limit_ns: int
    stack_id: int
    template: Task = field(default_factory=Task)
    """A task that never runs. The task of each replay gets its payload and its numbers."""
    turn: Callable[[], tuple[list[Position], bool]] | None = None
    """If it is a branch: says, when it has run, which lanes it starts and whether its own goes on."""
    starts_group: bool = False
    """Whether it is the first of some tasks that the program may replace, even while a run is queued."""

    def flag_for_run(self, flags: dict[Flag, Flag]) -> Flag | None:
        """Return its flag in one run. `flags` has that run's own flag for each captured one."""
        signal = self.work.signal
        is_for_life = signal is not None and signal.flavour in ("notify", "flagged")
        return self.flag if self.flag is None or is_for_life else flags.setdefault(self.flag, Flag())

    def note_submitted(self, task: Task) -> None:
        """Let the host wait for a record that a run has queued, if the event is one that it shares."""
        signal = self.work.signal
        if signal and signal.flavour == "flagged" and self.work.action == Action.SET:
            signal.last_record = task


@dataclass(eq=False)
class Capture:
    noun = "graph"
    name: str
    thread: HostThread
    mode: int
    streams: list[Stream]
    """The stream on which it began, and then those that joined."""
    stack_id: int = 0
    """Where it began."""
    handle: int = 0
    tasks: list[CapturedTask] = field(default_factory=list)
    invalidated_by: str | None = None
    side_handles: list[int] = field(default_factory=list)
    """Once it has ended: the streams on which the tasks of the streams that joined will run."""
    last_tasks: list[Task] = field(default_factory=list)
    """The last task of each run that may not be over."""
    is_built: bool = False
    """Whether the program binds streams to it, in place of capturing. Its first lane then has no tasks."""
    heads: list[int] = field(default_factory=list)
    """The lanes of a built graph that start with each run. Branches start the others."""
    lanes: dict[int, Stream] = field(default_factory=dict)
    """If it is built or has groups: the stream on which each lane's tasks run."""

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
