"""The cursor, and how it moves through the past and into a live run's future."""

from __future__ import annotations

import sqlite3
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from npudbg.analysis import findings
from npudbg.debugger.conditions import Breakpoint
from npudbg.errors import Cancelled, NpudbgError
from npudbg.runner.orders import LinePause, Resume
from npudbg.trace import query
from npudbg.trace.queries import stops
from npudbg.trace.queries import task_conditions as tasks
from npudbg.trace.queries.task_conditions import ALWAYS, NEVER, Condition, all_of, any_of, matching
from npudbg.trace.reader import Trace
from npudbg.trace.rows import END, LAST_ID, START, Finding, Frame, Moment, Task

if TYPE_CHECKING:
    from npudbg.analysis.kernel import Inside
    from npudbg.runner.live import LiveRun


_MOST_FINDINGS_WEIGHED = 100
_ONLY_FAULTS = (any_of(tasks.FIRST_FAULT), any_of(tasks.FAILED), any_of(tasks.FIRST_FAULT, tasks.FAILED))
"""The conditions that only a failed task can meet. Those are listed, so there is no need to walk all tasks."""


class Position(NamedTuple):
    """A moment, and the task in view: the one that has just ended, or a pending one."""

    moment: Moment = START
    task: Task | None = None


class Stop(NamedTuple):
    """Why a move ended."""

    reason: str
    """step, breakpoint, fault, oom, finding, start, end, pause or stall."""
    breakpoint: Breakpoint | None = None
    allocation: stops.FailedAllocation | None = None
    finding: Finding | None = None


class Candidate(NamedTuple):
    """A place at which a move could end."""

    position: Position
    stop: Stop


class Cursor:
    def __init__(self, trace: Trace, live: LiveRun | None, interactive: bool) -> None:
        self.trace = trace
        self.live = live
        self.interactive = interactive
        self.position = Position()
        self.inside: Inside | None = None
        """The place within the kernel of the task in view, until the cursor moves from that task."""
        self.breakpoints: list[Breakpoint] = []
        self.filter = ALWAYS
        self.cancel = threading.Event()
        self._at_line: tuple[LinePause, Position] | None = None

    @property
    def position(self) -> Position:
        return self._position

    @position.setter
    def position(self, position: Position) -> None:
        self._position = position
        self.inside = None

    @property
    def line(self) -> LinePause | None:
        """The line of plain Python on which a live program stands, while the cursor is there too."""
        paused = self.live.paused if self.live else None
        if self._at_line and paused and paused.line is self._at_line[0] and self.position == self._at_line[1]:
            return paused.line
        return None

    def _stop_at_line(self) -> Stop | None:
        """Move to the line on which a live program has paused, unless the cursor has just come from there."""
        paused = self.live.paused if self.live else None
        if paused is None or paused.line is None or self.line:
            return None
        point = next((point for point in self.breakpoints if point.is_at(Frame(*paused.line.frames[0]))), None)
        if point is None:
            return None
        self.position = self.frontier()
        self._at_line = paused.line, self.position
        return Stop("breakpoint", point)

    def interrupt(self) -> None:
        """Stop a long move, from another thread."""
        self.cancel.set()
        if self.live is None:
            self.trace.db.interrupt()

    def at_time(self, time_ns: int) -> Position:
        """Return the position after everything that happened up to that time."""
        moment = Moment(time_ns, LAST_ID)
        return Position(moment, self.trace.first_from(moment, False))

    def present(self) -> Position:
        """Return the position after the last task that has ended."""
        last = self.trace.first_from(END, False)
        return Position(last.moment, last) if last else Position()

    def frontier(self) -> Position:
        """Return the latest position of a run that stands still, which is late enough to show its stuck tasks."""
        if self.live is None and not self.trace.extent[0] and self.trace.is_imported:
            return self.at_time(self.trace.extent[1])
        last = self.present()
        stuck_ns = stops.latest_pending_ns(self.trace)
        if stuck_ns is None or stuck_ns <= last.moment.time_ns:
            return last
        return Position(Moment(stuck_ns, LAST_ID), last.task)

    def go_to(self, task: Task) -> None:
        self.position = Position(self.frontier().moment if task.end_ns is None else task.moment, task)

    def _find_task(self, moment: Moment, forward: bool, where: Condition, stream_id: int | None) -> Task | None:
        if where == NEVER:
            return None
        if where in _ONLY_FAULTS and not self.trace.is_imported:
            return stops.next_fault(self.trace, moment, forward, where)
        try:
            return self.trace.first_from(moment, forward, where.sql, where.parameters, stream_id)
        except NpudbgError as error:
            cause = error.__context__
            if any(point.expression for point in self.breakpoints) and type(cause) is sqlite3.OperationalError:
                with query.explained():  # A user's condition can fail on a value, in a sound trace.
                    raise cause from None
            raise

    def _stops_at_problems(self, forward: bool) -> bool:
        """Say whether `continue` stops at the run's first fault and failed allocation with no breakpoint on them.

        A script that has set breakpoints counts on stopping at those alone, and in a live run at the first fault.
        """
        return self.interactive or (forward and not self.breakpoints)

    def _first_finding(self) -> Candidate | None:
        """Return the place at which the earliest error that the checks found had happened in full."""
        found = []
        for finding in findings.shown(self.trace)[:_MOST_FINDINGS_WEIGHED]:
            sites = self.trace.sites(finding)
            if finding.severity != "error" or any(site.role in ("fault", "request") for site in sites):
                continue  # A fault or a failed allocation is a stop of its own.
            involved = [task for site in sites if (task := self.trace.task(site.task_id))]
            if involved and all(task.end_ns is not None for task in involved):
                last = max(involved, key=lambda task: task.moment)
                found.append(Candidate(Position(last.moment, last), Stop("finding", finding=finding)))
            elif not involved or self.live is None:
                found.append(Candidate(self.at_time(finding.time_ns), Stop("finding", finding=finding)))
        return min(found, key=lambda candidate: candidate.position.moment, default=None)

    def _other_stops(self, forward: bool) -> list[Candidate]:
        """Return the stops ahead that no condition on tasks describes: failed allocations, and the first finding."""
        now = self.position.moment
        found: list[Candidate] = []
        for point in self.breakpoints:
            if point.kind != "oom":
                continue
            if failed := stops.next_failed_allocation(self.trace, now, forward, point.expression):
                found.append(Candidate(self.at_time(failed.time_ns), Stop("oom", point, failed)))
        if self._stops_at_problems(forward) and (failed := stops.next_failed_allocation(self.trace, START, True)):
            found.append(Candidate(self.at_time(failed.time_ns), Stop("oom", None, failed)))
        if self.interactive and (finding := self._first_finding()):
            found.append(finding)
        return [one for one in found if (one.position.moment > now if forward else one.position.moment < now)]

    def _resume(self, live: LiveRun, watched: Condition, is_first: bool, is_continuing: bool) -> None:
        """Let the program run to its next pause. It need not pause again after a task that nothing watches."""
        order = Resume(watches=watched != NEVER, has_new_conditions=is_first)
        paused_after = self.trace.task(live.paused.task_id) if live.paused and live.paused.task_id else None
        if not is_first and paused_after and paused_after.status == "ok":
            order.matches_nothing = not matching(self.trace, watched, [paused_after.id])
        if is_continuing:  # A condition is about a task, which a plain line does not have.
            sites = [point.site for point in self.breakpoints if point.site and not point.expression]
            order.lines = [(site.path_ending, site.line) for site in sites]
        try:
            with suppress(Cancelled):
                live.resume(order, self.cancel)
        finally:
            self.trace.refresh()

    def _seek(
        self,
        forward: bool,
        where: Condition,
        watched: Condition,
        stream_id: int | None = None,
        is_continuing: bool = False,
    ) -> Stop | None:
        """Move to the next task that meets `where`. If there is none, stay and return None.

        `watched` is true wherever `where` may be, and tells a live run after which tasks to pause.
        With `is_continuing`, the move can also end between tasks.
        """
        moment, task = self.position
        start = task.moment_before if not forward and task and task.moment == moment else moment
        has_resumed = False
        while True:
            candidates = self._other_stops(forward) if is_continuing else []
            if found := self._find_task(start, forward, where, stream_id):
                candidates.insert(0, Candidate(Position(found.moment, found), Stop("step")))
            if candidates:
                nearest = min if forward else max
                self.position, stop = nearest(candidates, key=lambda candidate: candidate.position.moment)
                return stop
            live = self.live
            if not forward or live is None or live.exit_code is not None:
                return None
            if is_continuing and (at_line := self._stop_at_line()):
                return at_line
            is_stalled = has_resumed and live.paused is not None and live.paused.reason == "stall"
            if is_stalled or self.cancel.is_set():
                self.position = max(self.position, self.frontier(), key=lambda position: position.moment)
                return Stop("stall" if is_stalled else "pause")
            start = max(start, self.present().moment)
            self._resume(live, watched, not has_resumed, is_continuing)
            has_resumed = True

    def step(self, forward: bool, stream_id: int | None = None) -> Stop:
        """Move to the next task that passes the filter, on any stream or on one."""
        if self.live is None and not self.trace.extent[0]:
            return self.step_in_memory(forward)
        on_stream = ALWAYS if stream_id is None else tasks.on_stream(stream_id)
        stop = self._seek(forward, self.filter, all_of(self.filter, on_stream), stream_id)
        if stop is None and not forward and stream_id is None:
            self.position = Position()
        return stop or Stop("end" if forward else "start")

    def step_in_memory(self, forward: bool) -> Stop:
        """Move to the next time at which memory changed."""
        time_ns = stops.next_memory_event_ns(self.trace, self.position.moment.time_ns, forward)
        if time_ns is not None:
            self.position = self.at_time(time_ns)
            return Stop("step")
        if not forward:
            self.position = Position()
        return Stop("end" if forward else "start")

    def run(self, forward: bool) -> Stop:
        """Move to the next breakpoint or to what went wrong first, or else to the end or the start."""
        has_fault = self.trace.error_count() > 0  # Looking for one that is not there would walk every task.
        fault = tasks.FIRST_FAULT if self.live or (has_fault and self._stops_at_problems(forward)) else NEVER
        where = any_of(fault, *(point.condition for point in self.breakpoints))
        watched = any_of(*(point.place for point in self.breakpoints if point.kind not in ("error", "nonfinite")))
        stop = self._seek(forward, where, watched, is_continuing=True)
        if stop is None:
            self.position = self.frontier() if forward else Position()
            return Stop("end" if forward else "start")
        if stop.reason != "step" or self.position.task is None:
            return stop
        for point in self.breakpoints:
            if matching(self.trace, point.condition, [self.position.task.id]):
                return Stop("breakpoint", point)
        return Stop("fault")

    def go_to_id(self, task_id: int) -> Stop:
        """Move to a task. A live run goes on until that task has ended."""
        task = self.trace.task(task_id)
        if (task is None or task.end_ns is None) and self.live and 0 < task_id <= LAST_ID:
            stop = self._seek(True, tasks.with_id(task_id), ALWAYS)
            if stop:
                return stop
            task = self.trace.task(task_id)
        if task is None:
            count = self.trace.extent[0]
            known = f"Task ids run from 1 to {count:,}" if count else "This trace has no tasks"
            raise NpudbgError(f"There is no task {task_id}. {known}.")
        self.go_to(task)
        return Stop("step")
