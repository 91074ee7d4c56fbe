"""A capture in progress: it stores the tasks of its streams, and bars what cannot be stored."""

from dataclasses import dataclass, field
from typing import NamedTuple

from npudbg._core.engine import Action, Flag, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import Allocation, Event, HostThread, Stream
from npudbg.runtime.state.work import Work

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


class Step(NamedTuple):
    lane: int
    work: Work
    flag: Flag | None
    limit_ns: int
    stack_id: int
    blank: Task
    """It never runs. Its payload is what each run's task gets."""
    owners: dict[int, Allocation]
    """What its operands lay in, by position."""


@dataclass(eq=False)
class Capture:
    noun = "graph"
    machine: Machine
    name: str
    thread: HostThread
    mode: int
    streams: list[Stream]
    """The first is where it began."""
    handle: int = 0
    steps: list[Step] = field(default_factory=list)
    spoiled_by: str | None = None
    lanes: list[int] = field(default_factory=list)
    """Once it has ended: the handles of the streams on which its side streams' tasks run."""
    last: list[Task] = field(default_factory=list)
    """The last tasks of the runs that may not be over."""

    def take(self, me: HostThread, stream: Stream, work: Work, flag: Flag | None, limit_ns: int) -> Task:
        self.check_whole()
        checks, owners = self.machine.memory_checks, {}
        for position, operand in enumerate((*work.inputs, *work.outputs)):
            if (
                checks
                and operand
                and operand.address
                and (owner := checks.live_in(operand.address, operand.address + 1))
            ):
                owners[position] = owner
        self.steps.append(Step(self.streams.index(stream), work, flag, limit_ns, me.call.stack_id, Task(), owners))
        return self.steps[-1].blank

    def check_whole(self) -> None:
        if self.spoiled_by:
            raise NpuError(Code.STREAM_CAPTURE_INVALIDATED, f"the capture has been spoiled: {self.spoiled_by}")

    def spoil(self, code: Code, why: str) -> NpuError:
        self.spoiled_by = self.spoiled_by or why
        return NpuError(code, why)

    def unjoined(self) -> list[Stream]:
        """The side streams whose last work the first stream has not waited for."""
        seen: list[dict[int, int]] = [{} for _ in self.streams]
        records: dict[Flag | None, dict[int, int]] = {}
        last = {}
        for index, step in enumerate(self.steps):
            clock = seen[step.lane]
            if step.flag in records and step.work.action == Action.WAIT:
                clock.update({lane: max(at, clock.get(lane, 0)) for lane, at in records[step.flag].items()})
            clock[step.lane] = index
            if step.work.action == Action.SET:
                records[step.flag] = dict(clock)
            elif step.work.signal is None or step.lane not in last:
                last[step.lane] = index
        return [self.streams[lane] for lane, index in last.items() if seen[0].get(lane, -1) < index]


def joins(machine: Machine, stream: Stream, event: Event) -> bool:
    """Whether this wait belongs to a capture. A stream joins one by waiting for a captured record."""
    capture: Capture | None = event.captured_in if event.captured_in in machine.captures else None
    if stream.capture and stream.capture is not capture:
        why = f"{stream} is being captured, but waits for the event {event.name}, whose record is not in that capture"
        raise stream.capture.spoil(Code.CAPTURE_DEPENDENCY, why)
    if capture and not stream.capture:
        capture.check_whole()
        if stream.handle == 0:
            raise capture.spoil(Code.STREAM_CAPTURE_IMPLICIT, "the default stream waits for a captured event")
        stream.capture = capture
        capture.streams.append(stream)
    return capture is not None


def refuse_blocking_copy(machine: Machine, me: HostThread, stream: Stream) -> None:
    if stream.capture:
        raise stream.capture.spoil(Code.PARAM_INVALID, "a captured copy needs pinned host memory. Use malloc_host")
    for capture in machine.captures if me.capture_mode != RELAXED else ():
        is_mine = capture.thread is me and capture.mode != RELAXED
        if is_mine or (capture.mode == GLOBAL and me.capture_mode != THREAD_LOCAL):
            barred = (
                f"is barred while {capture.streams[0]} is being captured. Make it before, or capture in relaxed mode"
            )
            if stream.number is None:
                raise NpuError(Code.CAPTURE_MODE_NOT_SUPPORT, f"a synchronous copy or memset {barred}")
            raise NpuError(Code.CAPTURE_MODE_BLOCK_ASYNC, f"a copy of unpinned memory {barred}")
