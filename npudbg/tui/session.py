"""An open trace as the interface sees it: frozen scenes to draw, and slow work on other threads."""

from __future__ import annotations

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from npudbg.analysis import findings
from npudbg.analysis.structure import Structure, structure_of
from npudbg.debugger.conditions import Breakpoint
from npudbg.debugger.language import Debugger, Reply
from npudbg.errors import Cancelled
from npudbg.runner.orders import LinePause
from npudbg.trace.queries.stops import findings_version
from npudbg.trace.queries.structure import row_counts
from npudbg.trace.queries.task_conditions import ALWAYS, Condition, any_of
from npudbg.trace.reader import Trace
from npudbg.trace.rows import START, Finding, Moment, Site, Task
from npudbg.trace.side_files import is_being_written

if TYPE_CHECKING:
    from npudbg.analysis.kernel import Inside

R = TypeVar("R")
_MOST_MARKED = 20
_MARKED_ROLES = ("read", "write", "submitted")
_MOST_ROWS_READ_AT_ONCE = 30_000
_KEYS_WAIT_FOR_LOADING_S = 0.5


@dataclass(frozen=True)
class Scene:
    """All that panes draw from. Its trace belongs to the interface's own thread."""

    trace: Trace
    moment: Moment = START
    task: Task | None = None
    structure: Structure = field(default_factory=Structure)
    breakpoints: tuple[Breakpoint, ...] = ()
    filter: Condition = ALWAYS
    filter_text: str = ""
    held: frozenset[tuple[int, int]] = frozenset()
    state: str = ""
    """paused, running or ended in a live run; recording while another process writes the trace; else empty."""
    findings: tuple[Finding, ...] = ()
    marked: tuple[Site, ...] = ()
    """The sites that the timeline marks."""
    lit: frozenset[int] = frozenset()
    """If there are any, the timeline dims the other tasks."""
    inside: Inside | None = None
    line: LinePause | None = None
    """The line of plain Python at which a live program stands."""

    @property
    def stops(self) -> Condition:
        return any_of(*(point.condition for point in self.breakpoints))

    def is_held(self, stream_id: int) -> bool:
        stream = self.trace.stream(stream_id)
        return (stream.device, stream.number) in self.held


def is_quickly_structured(trace: Trace) -> bool:
    """Say whether a trace's steps and modules can be read between two frames."""
    return sum(row_counts(trace)) <= _MOST_ROWS_READ_AT_ONCE


class Background:
    """A thread with its own connection, for one purpose. A new job interrupts the one before."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._pool = ThreadPoolExecutor(1)
        self._trace: Trace | None = None
        self._opened_for: Trace | None = None
        self._latest = 0
        self._running = 0

    def cancel(self) -> None:
        self._latest += 1
        if self._trace:
            with suppress(sqlite3.ProgrammingError):
                self._trace.db.interrupt()

    async def run(self, job: Callable[[Trace], R], replace: bool = True) -> R:
        """Run a job on the thread. It raises Cancelled if a later job replaces it."""
        if replace:
            self.cancel()
        number = self._latest
        current = self._session.trace

        def work() -> R:
            if number != self._latest:
                raise Cancelled
            if self._trace is None or self._opened_for is not current:
                self._trace = Trace(current.path)
                self._opened_for = current
                self._trace.db.set_progress_handler(lambda: self._running != self._latest, 20_000)
            self._running = number
            self._trace.refresh()
            return job(self._trace)

        with self._session.holding_keys(_KEYS_WAIT_FOR_LOADING_S):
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
    """Runs commands one after another, on a thread that alone touches the debugger."""

    def __init__(self, debugger: Debugger) -> None:
        self._debugger = debugger
        self.live = debugger.cursor.live
        self.trace = Trace(debugger.trace.path)
        self.queued = 0
        """The number of commands that have not ended."""
        self.lit: frozenset[int] = frozenset()
        self.structure = Structure()
        self._structure_version: object = None
        self._opened_for = debugger.trace
        self._pool = ThreadPoolExecutor(1)
        self._backgrounds: list[Background] = []
        self._structure_loader = self.background()
        self._jobs: dict[asyncio.Future[None], float] = {}
        """Each running job, with the time until which keys wait for it."""
        self._submitted = 0
        self._cancelled_up_to = 0
        self._findings_version: object = None
        self._findings: tuple[Finding, ...] = ()
        self._marked: tuple[Site, ...] = ()

    def background(self) -> Background:
        self._backgrounds.append(Background(self))
        return self._backgrounds[-1]

    def state(self) -> str:
        if self.live is None:
            return "recording" if is_being_written(self.trace.path) else ""
        if self.live.exit_code is not None:
            return "ended"
        return "paused" if self.live.paused else "running"

    def scene(self) -> Scene:
        cursor = self._debugger.cursor
        if self._opened_for is not cursor.trace:  # The program was restarted, into a new file.
            self.trace = Trace(self.trace.path)
            self._opened_for = cursor.trace
        state = self.state()
        if state or self.trace.meta.get("status") != "complete":
            self.trace.refresh()
        self._update_findings()
        if self.structure_is_stale and is_quickly_structured(self.trace):
            self._structure_version = self.trace, self.trace.extent
            self.structure = structure_of(self.trace)
        return Scene(
            self.trace,
            *cursor.position,
            structure=self.structure,
            breakpoints=tuple(cursor.breakpoints),
            filter=cursor.filter,
            filter_text=self._debugger.filter_text,
            held=self._debugger.held,
            state=state,
            findings=self._findings,
            marked=self._marked,
            lit=self.lit,
            inside=cursor.inside,
            line=cursor.line,
        )

    @property
    def structure_is_stale(self) -> bool:
        """Whether steps and modules have to be read. While a trace grows by itself, the old ones have to do."""
        if self._structure_version == (self.trace, self.trace.extent):
            return False
        return self._structure_version is None or self.state() not in ("running", "recording")

    async def load_structure(self) -> None:
        """Read the steps and modules of a large trace, which would hold up a frame."""
        self._structure_version = self.trace, self.trace.extent
        self.structure = await self._structure_loader.run(structure_of)

    def _update_findings(self) -> None:
        """Read the findings that no comment suppresses, and the accesses of the errors among them."""
        version = self.trace, findings_version(self.trace)
        if version != self._findings_version:
            self._findings_version = version
            self._findings = tuple(findings.shown(self.trace))
            errors = [finding for finding in self._findings[:_MOST_MARKED] if finding.severity == "error"]
            sites = [site for finding in errors for site in self.trace.sites(finding)]
            self._marked = tuple(site for site in sites if site.role in _MARKED_ROLES)

    @contextmanager
    def holding_keys(self, longest_s: float) -> Iterator[None]:
        """Make the next key wait until the block has ended, though no longer than this."""
        job: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._jobs[job] = monotonic() + longest_s
        try:
            yield
        finally:
            del self._jobs[job]
            job.set_result(None)

    async def wait_for_quick_jobs(self) -> bool:
        """Wait for the jobs that have only just begun, and say whether there were any."""
        now = monotonic()
        recent = {job: deadline for job, deadline in self._jobs.items() if deadline > now}
        if recent:
            await asyncio.wait(recent, timeout=max(recent.values()) - now)
        return bool(recent)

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
