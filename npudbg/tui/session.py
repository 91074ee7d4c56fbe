"""An open trace as the interface sees it: frozen scenes, and slow work on other threads."""

from __future__ import annotations

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from npudbg.analysis import findings
from npudbg.debugger.conditions import Breakpoint
from npudbg.debugger.language import Debugger, Reply
from npudbg.errors import Cancelled
from npudbg.trace.queries.stops import findings_version
from npudbg.trace.queries.task_conditions import Condition, any_of
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Finding, Moment, Site, Task
from npudbg.trace.side_files import is_being_written

if TYPE_CHECKING:
    from npudbg.analysis.kernel import Inside

R = TypeVar("R")
_MOST_MARKED, _MARKED_ROLES = 20, ("read", "write", "submitted")


@dataclass(frozen=True)
class Scene:
    """All that panes draw from. Its trace belongs to the interface's own thread."""

    trace: Trace
    moment: Moment
    task: Task | None
    breakpoints: tuple[Breakpoint, ...]
    filter: Condition
    filter_text: str
    held: frozenset[tuple[int, int]]
    state: str
    """recording (another process writes it), paused, running or ended for a live run; else empty."""
    findings: tuple[Finding, ...] = ()
    marked: tuple[Site, ...] = ()
    """The sites that the timeline marks."""
    lit: frozenset[int] = frozenset()
    """If there are any, the timeline dims the other tasks."""
    inside: Inside | None = None

    @property
    def stops(self) -> Condition:
        return any_of(*(point.condition for point in self.breakpoints))


class Background:
    """A thread with its own connection, for one purpose. A new job interrupts the one before."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._pool = ThreadPoolExecutor(1)
        self._trace: Trace | None = None
        self._opened_for: Trace | None = None
        self._latest = 0

    def cancel(self) -> None:
        self._latest += 1
        if self._trace:
            with suppress(sqlite3.ProgrammingError):
                self._trace.db.interrupt()

    async def run(self, job: Callable[[Trace], R], replace: bool = True) -> R:
        if replace:
            self.cancel()
        number, current = self._latest, self._session.trace

        def work() -> R:
            if number != self._latest:
                raise Cancelled
            if self._trace is None or self._opened_for is not current:
                self._trace, self._opened_for = Trace(current.path), current
                self._trace.db.set_progress_handler(lambda: self._running != self._latest, 20_000)
            self._running = number
            self._trace.refresh()
            return job(self._trace)

        result = await asyncio.wrap_future(self._pool.submit(work))
        if number != self._latest:
            raise Cancelled
        return result

    def close(self) -> None:
        self.cancel()
        self._pool.shutdown(cancel_futures=True)
        if self._trace:
            self._trace.close()


class Session:
    """Commands run one after another on a thread that alone touches the debugger."""

    def __init__(self, debugger: Debugger) -> None:
        self._debugger = debugger
        self.live = debugger.cursor.live
        self.trace = Trace(debugger.trace.path)
        self.queued = 0
        self.lit: frozenset[int] = frozenset()
        self._opened_for = debugger.trace
        self._pool = ThreadPoolExecutor(1)
        self._backgrounds: list[Background] = []
        self._cancelled_up_to = self._submitted = 0
        self._found_for: object = None
        self._found: tuple[tuple[Finding, ...], tuple[Site, ...]] = (), ()

    def background(self) -> Background:
        self._backgrounds.append(Background(self))
        return self._backgrounds[-1]

    def state(self) -> str:
        if self.live is None:
            return "recording" if is_being_written(self.trace.path) else ""
        return "ended" if self.live.exit_code is not None else "paused" if self.live.paused else "running"

    def scene(self) -> Scene:
        cursor = self._debugger.cursor
        if self._opened_for is not cursor.trace:  # The program was restarted, into a new file.
            self.trace, self._opened_for = Trace(self.trace.path), cursor.trace
        state = self.state()
        if state or self.trace.meta.get("status") != "complete":
            self.trace.refresh()
        held = frozenset(self.live.held if self.live else ())
        return Scene(
            self.trace, *cursor.position, tuple(cursor.breakpoints), cursor.filter, self._debugger.filter_text, held,
            state, *self._findings(), self.lit, cursor.inside,
        )  # fmt: skip

    def _findings(self) -> tuple[tuple[Finding, ...], tuple[Site, ...]]:
        """Those that no comment suppresses, and the accesses of the errors among them."""
        key = self.trace, findings_version(self.trace)
        if key != self._found_for:
            shown = tuple(findings.shown(self.trace))
            errors = [finding for finding in shown[:_MOST_MARKED] if finding.severity == "error"]
            sites = [site for finding in errors for site in self.trace.sites(finding) if site.role in _MARKED_ROLES]
            self._found_for, self._found = key, (shown, tuple(sites))
        return self._found

    async def run(self, command: Callable[[Debugger], Reply]) -> Reply:
        self._submitted += 1
        number = self._submitted

        def work() -> Reply:
            self._debugger.cursor.cancel.clear()
            if number <= self._cancelled_up_to:
                raise Cancelled
            self._debugger.trace.refresh()
            return command(self._debugger)

        self.queued += 1
        try:
            return await asyncio.wrap_future(self._pool.submit(work))
        finally:
            self.queued -= 1

    def prepare(self, load: Callable[[], object]) -> None:
        """Have the commands' thread load something before it is needed."""
        self._pool.submit(load)

    def interrupt(self) -> None:
        """Stop the running command, and drop those that wait behind it."""
        self._cancelled_up_to = self._submitted
        with suppress(sqlite3.ProgrammingError):
            self._debugger.cursor.interrupt()

    def close(self) -> None:
        self.interrupt()
        self._pool.shutdown(cancel_futures=True)
        for background in self._backgrounds:
            background.close()
        self.trace.close()
        self._debugger.close()
