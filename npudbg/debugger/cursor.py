"""The cursor, and how it moves through the past and into a live run's future."""

from __future__ import annotations

import sqlite3
import threading
from typing import TYPE_CHECKING, NamedTuple

from npudbg.debugger.conditions import (
    ALWAYS,
    FIRST_FAULT,
    NEVER,
    Breakpoint,
    Condition,
    all_of,
    any_of,
    matching,
)
from npudbg.errors import Cancelled, NpudbgError
from npudbg.runner.orders import Resume
from npudbg.trace import query
from npudbg.trace.reader import Trace
from npudbg.trace.rows import END, LAST_ID, START, Moment, Task

if TYPE_CHECKING:
    from npudbg.analysis.kernel import Inside
    from npudbg.runner.live import LiveRun


class Position(NamedTuple):
    """A moment, and the task in view: the one that has just ended, or a pending one."""

    moment: Moment = START
    task: Task | None = None


class Stop(NamedTuple):
    reason: str
    """step, breakpoint, fault, oom, start, end, pause or stall."""
    breakpoint: Breakpoint | None = None
    memory_event_id: int | None = None


class Cursor:
    def __init__(self, trace: Trace, live: LiveRun | None, stops_at_first_fault: bool) -> None:
        self.trace, self.live = trace, live
        self.stops_at_first_fault = stops_at_first_fault
        self.position = Position()
        self.inside: Inside | None = None
        """The place within the kernel of the task in view, until the cursor moves from that task."""
        self.breakpoints: list[Breakpoint] = []
        self.filter = ALWAYS
        self.cancel = threading.Event()

    @property
    def position(self) -> Position:
        return self._position

    @position.setter
    def position(self, position: Position) -> None:
        self._position, self.inside = position, None

    def interrupt(self) -> None:
        """Stop a long move, from another thread."""
        self.cancel.set()
        if self.live is None:
            self.trace.db.interrupt()

    def present(self) -> Position:
        last = self.trace.first_from(END, False)
        return Position(last.moment, last) if last else Position()

    def frontier(self) -> Position:
        """The latest moment of a run that stands still, with whatever is stuck in view."""
        last = self.present()
        sql = """SELECT max(max(submit_ns, coalesce(ready_ns, 0))) FROM _task INDEXED BY _task_by_end
                 WHERE end_ns IS NULL"""
        stuck_ns = self.trace.value(sql)
        if stuck_ns is None or stuck_ns <= last.moment.time_ns:
            return last
        return Position(Moment(stuck_ns, LAST_ID), last.task)

    def go_to(self, task: Task) -> None:
        self.position = Position(self.frontier().moment if task.end_ns is None else task.moment, task)

    def _find(self, moment: Moment, forward: bool, where: Condition, stream_id: int | None) -> Task | None:
        if where == NEVER:
            return None
        try:
            return self.trace.first_from(moment, forward, where.sql, where.parameters, stream_id)
        except NpudbgError as error:
            cause = error.__context__
            if any(b.expression for b in self.breakpoints) and type(cause) is sqlite3.OperationalError:
                with query.explained():  # A user's condition can fail on a value, in a sound trace.
                    raise cause from None
            raise

    def _oom(self, moment: Moment, forward: bool) -> tuple[Position, Stop] | None:
        found: list[tuple[int, int, Breakpoint]] = []
        for point in self.breakpoints:
            if point.kind == "oom":
                beyond = "(e.time_ns, ?3) > (?1, ?2)" if forward else "(e.time_ns, ?3) < (?1, ?2)"
                sql = f"""SELECT e.time_ns, e.id FROM _memory_event e WHERE e.action = 4 AND {beyond}
                          AND {point.test("memory_events", "e")} ORDER BY e.id {"" if forward else "DESC"} LIMIT 1"""
                found += [(row[0], row[1], point) for row in self.trace.rows(sql, (*moment, LAST_ID))]
        if not found:
            return None
        time_ns, event_id, point = (min if forward else max)(found, key=lambda row: row[1])
        at = Moment(time_ns, LAST_ID)
        return Position(at, self.trace.first_from(at, False)), Stop("oom", point, event_id)

    def _seek(
        self,
        forward: bool,
        where: Condition,
        coarse: Condition,
        stream_id: int | None = None,
        ooms: bool = False,
    ) -> Stop | None:
        """Move to the next task that meets `where`. None, and no move, if there is none.

        `coarse` is true wherever `where` may be, and is what a live run needs to know.
        """
        moment, task = self.position
        start = moment if forward or task is None or task.moment != moment else task.moment_before
        order = Resume(watching=coarse != NEVER, dull=False, forget=True)
        while True:
            found = self._find(start, forward, where, stream_id)
            oom = self._oom(moment, forward) if ooms else None
            if oom and (found is None or (oom[0].moment < found.moment) == forward):
                self.position = oom[0]
                return oom[1]
            if found:
                self.go_to(found)
                return Stop("step")
            live = self.live
            if not forward or live is None or live.exit_code is not None:
                return None
            stalled = not order.forget and live.paused is not None and live.paused.reason == "stall"
            if stalled or self.cancel.is_set():
                self.position = max(self.position, self.frontier(), key=lambda position: position.moment)
                return Stop("stall" if stalled else "pause")
            start = max(start, self.present().moment)
            try:
                live.resume(order, self.cancel)
            except Cancelled:
                pass
            finally:
                self.trace.refresh()
            last = self.trace.task(live.paused.task_id) if live.paused and live.paused.task_id else None
            dull = last is not None and last.status == "ok" and not matching(self.trace, coarse, [last.id])
            order = Resume(order.watching, dull, forget=False)

    def step(self, forward: bool, stream_id: int | None = None) -> Stop:
        """To the next task that passes the filter: of any stream, or of one."""
        lane = ALWAYS if stream_id is None else Condition(f"t.stream_id = {stream_id:d}")
        stop = self._seek(forward, self.filter, all_of(self.filter, lane), stream_id)
        if stop is None and not forward and stream_id is None:
            self.position = Position()
        return stop or Stop("end" if forward else "start")

    def run(self, forward: bool) -> Stop:
        """To the next breakpoint, or else to the end or the start."""
        may_fault = self.live is not None or self.trace.error_count() > 0  # Looking for one walks every task.
        fault = FIRST_FAULT if self.stops_at_first_fault and may_fault else NEVER
        where = any_of(fault, *(point.condition for point in self.breakpoints))
        watched = any_of(*(point.place for point in self.breakpoints if point.kind not in ("error", "nonfinite")))
        stop = self._seek(forward, where, watched, ooms=True)
        if stop is None:
            self.position = self.frontier() if forward else Position()
            return Stop("end" if forward else "start")
        if stop.reason != "step" or self.position.task is None:
            return stop
        here = [self.position.task.id]
        point = next((point for point in self.breakpoints if matching(self.trace, point.condition, here)), None)
        return Stop("breakpoint", point) if point else Stop("fault")

    def go_to_id(self, task_id: int) -> Stop:
        """A live run goes on until that task has ended."""
        task = self.trace.task(task_id)
        if (task is None or task.end_ns is None) and self.live and 0 < task_id <= LAST_ID:
            stop = self._seek(True, Condition(f"t.id = {task_id:d}"), ALWAYS)
            if stop:
                return stop
            task = self.trace.task(task_id)
        if task is None:
            count = self.trace.extent[0]
            known = f"Task ids run from 1 to {count:,}" if count else "This trace has no tasks"
            raise NpudbgError(f"There is no task {task_id}. {known}.")
        self.go_to(task)
        return Stop("step")
