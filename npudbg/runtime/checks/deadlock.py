"""Tells a deadlock from an idle program, and follows its chain of waits.

A deadlock ends the run, so it is looked for even when the checks are off.
"""

import signal
import sys
import threading
import traceback
from typing import cast

from npudbg._core.engine import Action, Status, Task
from npudbg.runtime.checks import mismatches
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.communicators import Communicators
from npudbg.runtime.state.findings import Finding, at
from npudbg.runtime.state.objects import Signal, Stream
from npudbg.runtime.state.process import WAITS_FOR_REPORT, HostThread, Process
from npudbg.runtime.state.work import work_of
from npudbg.text import sentence
from npudbg.trace.recording import FrameRow, is_own_frame, is_standard_library
from npudbg.trace.rows import Site

Waiter = HostThread | Stream
_LONGEST_CHAIN = 64
_BREAK_THE_CYCLE = "These wait for each other. Move one of the waits after what the others need."
_HEADING = "Deadlock: nothing can make progress."


def _frames_of(ident: int | None) -> list[FrameRow]:
    top = sys._current_frames().get(ident or 0)
    walked = traceback.walk_stack(top) if top else ()
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked]
    return [frame for frame in frames if not is_own_frame(frame[0])]


def _frames(thread: HostThread) -> list[FrameRow]:
    """Return the stack at which the thread stands now, without npudbg's own frames."""
    return thread.process.at_home(_frames_of, thread.os_ids[0] if thread.process.home else thread.ident)


def _has_signal_handler() -> bool:
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        is_own = str(getattr(handler, "__module__", "")).startswith("npudbg.")
        if callable(handler) and handler is not signal.default_int_handler and not is_own:
            return True
    return False


def _signal_may_come(main: HostThread) -> bool:
    """Return whether the program has a signal handler, or waits for Ctrl-C as servers do with `Event().wait()`."""
    if main.process.at_home(_has_signal_handler):
        return True
    inner = [(file.rpartition("/")[2], name) for file, _, name in _frames(main) if is_standard_library(file)][:3]
    in_event_wait = inner[:2] == [("threading.py", "wait"), ("threading.py", "wait")]
    return in_event_wait and not any(file == "queue.py" for file, _ in inner)


class _Chain:
    """The waits that lead from one thread or stream to the next, as the sites of a finding."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.sites: list[Site] = []
        self._advice: list[str] = []
        self._visited: set[Waiter] = set()

    def follow(self, waiter: Waiter | None) -> None:
        path: list[Waiter] = []
        while waiter and waiter not in self._visited and len(self.sites) < _LONGEST_CHAIN:
            self._visited.add(waiter)
            path.append(waiter)
            waiter = self._add_thread(waiter) if isinstance(waiter, HostThread) else self._add_stream(waiter)
        if waiter in path:
            self._advice.append(_BREAK_THE_CYCLE)

    def _add_thread(self, thread: HostThread) -> Waiter | None:
        """Add the thread's wait, and return what it waits for."""
        what = thread.waits_for
        following: Waiter | None = None
        if isinstance(what, Task):
            following = stream = cast(Stream, what.stream)
            target = f"{stream.full_name} to finish task {what.id} ({work_of(what).plan.name})"
        elif isinstance(what, HostThread):
            following = what
            target = f"the thread {what.name!r} to end"
        elif thread.native_wait and not thread.call:
            _, target, holding = thread.native_wait
            if holding:
                following = holding
                target += f" that the thread {holding.name!r} holds"
        elif (owner_id := getattr(what, "owner_id", None)) != thread.id and owner_id in thread.process.threads:
            following = holder = thread.process.threads[owner_id]
            target = f"a lock that the thread {holder.name!r} holds"
        else:
            target = what if isinstance(what, str) else "a Python lock, queue or event"
        if thread.call:
            stack_id = thread.call.stack_id
        elif thread.native_wait:
            stack_id = thread.native_wait.stack_id
        else:
            frames = [frame for frame in _frames(thread) if not is_standard_library(frame[0])]
            stack_id = self._cluster.recording.stack(frames)
        text = f"{thread.title} waits at {at(stack_id)} for {target}"
        self.sites.append(Site("thread", stack_id, text, None, thread.id, thread.clock_ns))
        return following

    def _add_head(self, stream: Stream, head: Task, why: str) -> None:
        task = f"task {head.id} ({work_of(head).plan.name}, from {at(head.stack_id)})"
        self.sites.append(Site("stream", head.stack_id, f"{stream.full_name} stands at {task}: {why}", head.id))

    def _add_stream(self, stream: Stream) -> Waiter | None:
        """Add the task at which the stream stands, and return what that task waits for."""
        head = stream.head()
        if head is None:
            return None
        work = work_of(head)
        if work.injected or stream.held:
            why = f"it hangs (injected by {work.injected})" if work.injected else "the stream is held"
            self._add_head(stream, head, why)
            self._advice.append("Synchronise with a timeout, to survive a task that never ends.")
            return None
        if work.plan.recipe.kind == "collective":
            why, late = mismatches.waits_for(self._cluster, head)
            self._add_head(stream, head, why)
            if late is None:
                self._advice.append("Make all ranks take part, with the same call.")
            return late
        if work.signal is None and work.plan.recipe.kind == "wait":
            self._add_head(stream, head, "no task that can still run will release it")
            self._advice.append("Queue what it waits for on another stream, before the synchronisation.")
            return None
        if work.signal is None:
            self._add_head(stream, head, "its report thread has not run it to the end")
            self._advice.append(
                "Keep the report thread in process_report, and let no callback wait for its own stream."
            )
            threads = stream.context.share.process.threads
            return None if stream.report_thread is None else threads.get(stream.report_thread)
        return self._add_wait(stream, head, work.signal)

    def _add_wait(self, stream: Stream, wait: Task, awaited: Signal) -> Stream | None:
        queued = (task for other in self._cluster.streams.values() for task in other.unfinished())
        record = next((task for task in queued if task.flag is wait.flag and task.launch.action == Action.SET), None)
        if record is None:
            self._add_head(stream, wait, "no record that can still run will release it")
            self._add_lost_record(wait, awaited)
            return None
        other = cast(Stream, record.stream)
        self._add_head(stream, wait, f"the record is queued on {other.full_name}")
        text = f"that record (task {record.id}, from {at(record.stack_id)}) is behind the head of {other.full_name}"
        self.sites.append(Site("record", record.stack_id, text, record.id))
        return other

    def _add_lost_record(self, wait: Task, lost: Signal) -> None:
        record = lost.last_record
        if record is None:
            self._advice.append(f"{lost.name} was never recorded. Record it, or drop the wait at {at(wait.stack_id)}.")
            return
        fate = "was dropped" if record.status == Status.DROPPED else "has run"
        text = f"the last record of {lost.name} (task {record.id}, from {at(record.stack_id)}) {fate}"
        self.sites.append(Site("record", record.stack_id, text, record.id))
        if record.status == Status.DROPPED:
            self._advice.append("After an abort or a stop, also abort the streams that wait for the lost work.")
        elif reset := lost.flag.cleared_by:
            text = f"the reset at {at(reset.stack_id)} (task {reset.id}) cleared that record, and no other is queued"
            self.sites.append(Site("reset", reset.stack_id, text, reset.id))
            self._advice.append("Order each record after the reset before it, or use an event for each round.")
        else:
            self._advice.append(f"An earlier wait took that record. {lost.name} needs one record for each wait.")

    def tell(self, heading: str, is_error: bool) -> Finding | None:
        finding = self._cluster.findings.first("deadlock", self._cluster.engine.progress, is_error)
        if finding:
            lines = [heading, *(f"  {sentence(site.text)}." for site in self.sites)]
            advice = next(iter(self._advice), "No thread is left to end this wait. Check for one that failed.")
            finding.tell("\n".join(lines), advice, self.sites, is_error)
        return finding


def _living_threads() -> list[int | None]:
    return [thread.ident for thread in threading.enumerate()]


def has_outsiders(process: Process) -> bool:
    """Return whether a Python thread lives that takes no part, such as one from before the simulation."""
    if process.home:
        own = {thread.os_ids[0] for thread in process.threads.values()}
        return not own.issuperset(process.at_home(_living_threads))
    cluster = process.cluster
    own = {thread.ident for thread in cluster.threads}
    return any(one.ident not in own and one not in cluster.ended_threads for one in threading.enumerate())


def _is_only_idle(threads: list[HostThread]) -> bool:
    """Return whether the threads wait only for something that may still come from outside."""
    main = threads[0]
    if any(isinstance(thread.waits_for, Task) for thread in threads):
        return False
    joined = [thread.waits_for for thread in threads if isinstance(thread.waits_for, HostThread)]
    if any(thread.waits_for is WAITS_FOR_REPORT for thread in (main, *joined)):
        return False
    polls = any(thread.waits_for == "a poll" for thread in threads)
    return polls or has_outsiders(main.process) or _signal_may_come(main)


def find(cluster: Cluster, group: list[Process]) -> str | None:
    """Record a deadlock and return its message, if there is one. Call this when nothing of the group can act."""
    threads = [thread for thread in cluster.threads if thread.process in group]
    if _is_only_idle(threads):
        return None
    causes = []
    if all(process in group for process in cluster.processes if process.is_linked and not process.ending):
        cluster.observer.standstill()
        causes = [one for one in cluster.findings.known.values() if one.kind == "collective-mismatch"]
    on_tasks = [thread for thread in threads if isinstance(thread.waits_for, Task)]
    streams = [stream for stream in cluster.streams.values() if stream.context.share.process in group]
    waiters: list[Waiter] = [*on_tasks, *threads, *streams]
    chain = _Chain(cluster)
    for waiter in waiters[:1] if causes else waiters:
        chain.follow(waiter)
    is_of_a_group = bool(causes) and any(group.title for group in cluster.part(Communicators).by_id.values())
    finding = None if is_of_a_group else chain.tell(_HEADING, is_error=True)
    if causes:
        message = "\n".join([_HEADING, *(f"{cause.summary}\n{cause.advice}" for cause in causes)])
    else:
        message = f"{finding.summary}\n{finding.advice}" if finding else _HEADING
    return cluster.findings.rendered(message)


def report_stranded_streams(cluster: Cluster, processes: list[Process]) -> None:
    """Warn of streams that could never finish, in a program that ended without waiting for them."""
    chain = _Chain(cluster)
    for stream in cluster.streams.values():
        is_theirs = stream.context.share.process in processes
        if is_theirs and not stream.persistent and (head := stream.head()) and work_of(head).signal:
            chain.follow(stream)
    if chain.sites and not (cluster.findings.has("deadlock") or cluster.findings.has("collective-mismatch")):
        chain.tell("The program ended with streams that could never finish.", is_error=False)
