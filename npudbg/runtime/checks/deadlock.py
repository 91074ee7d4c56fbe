"""Tells a deadlock from an idle program, and follows its chain of waits."""

import signal
import sys
import threading
import traceback
from typing import cast

from npudbg._core.engine import Action, Status, Task
from npudbg._core.locks import Lock
from npudbg.runtime.checks import mismatches
from npudbg.runtime.ops.callbacks import WAITS_FOR_REPORT
from npudbg.runtime.state.findings import Finding, at
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import HostThread, Stream
from npudbg.runtime.state.work import work_of
from npudbg.text import sentence
from npudbg.trace.recording import FrameRow, is_own_frame, is_standard_library
from npudbg.trace.rows import Site

Node = HostThread | Stream
_LONGEST_CHAIN = 64
_BREAK_THE_CYCLE = "These wait for each other. Move one of the waits after what the others need."


def _frames(thread: HostThread) -> list[FrameRow]:
    frame = sys._current_frames().get(thread.ident)
    walked = traceback.walk_stack(frame) if frame else ()
    return [
        (f.f_code.co_filename, line, f.f_code.co_name) for f, line in walked if not is_own_frame(f.f_code.co_filename)
    ]


def _something_outside_may_act(main: HostThread) -> bool:
    """A signal handler of the program, or the Ctrl-C that a server waits for."""
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        is_own = str(getattr(handler, "__module__", "")).startswith("npudbg.")
        if callable(handler) and handler is not signal.default_int_handler and not is_own:
            return True
    inner = [(file.rpartition("/")[2], name) for file, _, name in _frames(main) if is_standard_library(file)][:3]
    return inner[:2] == [("threading.py", "wait")] * 2 and not any(file == "queue.py" for file, _ in inner)


class _Chain:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.sites: list[Site] = []
        self.advice: list[str] = []
        self._visited: set[Node] = set()

    def follow(self, node: Node | None) -> None:
        path: list[Node] = []
        while node and node not in self._visited and len(self.sites) < _LONGEST_CHAIN:
            self._visited.add(node)
            path.append(node)
            node = self._thread(node) if isinstance(node, HostThread) else self._stream(node)
        if node in path:
            self.advice.append(_BREAK_THE_CYCLE)

    def _thread(self, thread: HostThread) -> Node | None:
        what, following = thread.waits_for, None
        if isinstance(what, Task):
            stream = cast(Stream, what.stream)
            target = f"{stream.full_name} to finish task {what.id} ({work_of(what).plan.name})"
            following = cast(Node | None, stream)
        elif isinstance(what, HostThread):
            target, following = f"the thread {what.name!r} to end", what
        elif isinstance(what, Lock) and what.owner_id != thread.id and what.owner_id in self.machine.threads:
            following = holder = self.machine.threads[what.owner_id]
            target = f"a lock that the thread {holder.name!r} holds"
        else:
            target = what if isinstance(what, str) else "a Python lock, queue or event"
        if thread.call:
            stack_id = thread.call.stack_id
        else:
            stack_id = self.machine.recording.stack([f for f in _frames(thread) if not is_standard_library(f[0])])
        text = f"the thread {thread.name!r} waits at {at(stack_id)} for {target}"
        self.sites.append(Site("thread", stack_id, text, None, thread.id, thread.clock_ns))
        return following

    def _stream(self, stream: Stream) -> Node | None:
        head = stream.head()
        if head is None:
            return None
        work = work_of(head)

        def stands(why: str) -> None:
            text = f"{stream.full_name} stands at task {head.id} ({work.plan.name}, from {at(head.stack_id)}): {why}"
            self.sites.append(Site("stream", head.stack_id, text, head.id))

        if work.injected or stream.held:
            stands(f"it hangs (injected by {work.injected})" if work.injected else "the stream is held")
            self.advice.append("Synchronise with a timeout, to survive a task that never ends.")
            return None
        if work.plan.recipe.kind == "collective":
            why, late = mismatches.waits_for(self.machine, head)
            stands(why)
            if late is None:
                self.advice.append("Make all ranks take part, with the same call.")
            return late
        if work.signal is None:
            stands("its report thread has not run it to the end")
            self.advice.append("Keep the report thread in process_report, and let no callback wait for its own stream.")
            return self.machine.threads.get(-1 if stream.report_thread is None else stream.report_thread)
        queued = (task for other in self.machine.streams.values() for task in other.unfinished())
        record = next((task for task in queued if task.flag is head.flag and task.launch.action == Action.SET), None)
        if record:
            behind = cast(Stream, record.stream)
            stands(f"the record is queued on {behind.full_name}")
            text = (
                f"that record (task {record.id}, from {at(record.stack_id)}) is behind the head of {behind.full_name}"
            )
            self.sites.append(Site("record", record.stack_id, text, record.id))
            return behind
        stands("no record that can still run will release it")
        self._lost_record(head)
        return None

    def _lost_record(self, wait: Task) -> None:
        lost = work_of(wait).signal
        assert lost
        record, reset = lost.last_record, lost.flag.cleared_by
        if record is None:
            self.advice.append(f"{lost.name} was never recorded. Record it, or drop the wait at {at(wait.stack_id)}.")
            return
        fate = "was dropped" if record.status == Status.DROPPED else "has run"
        text = f"the last record of {lost.name} (task {record.id}, from {at(record.stack_id)}) {fate}"
        self.sites.append(Site("record", record.stack_id, text, record.id))
        if record.status == Status.DROPPED:
            self.advice.append("After an abort or a stop, also abort the streams that wait for the lost work.")
        elif reset:
            text = f"the reset at {at(reset.stack_id)} (task {reset.id}) cleared that record, and no other is queued"
            self.sites.append(Site("reset", reset.stack_id, text, reset.id))
            self.advice.append("Order each record after the reset before it, or use an event for each round.")
        else:
            self.advice.append(f"An earlier wait took that record. {lost.name} needs one record for each wait.")

    def tell(self, heading: str, is_error: bool) -> Finding | None:
        finding = self.machine.findings.first("deadlock", self.machine.engine.progress, is_error)
        if finding:
            lines = [heading, *(f"  {sentence(site.text)}." for site in self.sites)]
            advice = self.advice[0] if self.advice else "No thread is left to end this wait. Check for one that failed."
            finding.tell("\n".join(lines), advice, self.sites, is_error)
        return finding


def has_outsiders(machine: Machine) -> bool:
    """Whether a Python thread lives that takes no part, such as one from before the simulation."""
    own = {thread.ident for thread in machine.threads.values()}
    return any(t.ident not in own and t not in machine.ended_threads for t in threading.enumerate())


def find(machine: Machine) -> str | None:
    """Call it when nothing can act by itself. Records a deadlock, and returns its message."""
    threads = cast("list[HostThread]", machine.gate.threads)
    stuck = [thread for thread in threads if isinstance(thread.waits_for, Task)]
    joined = [thread.waits_for for thread in threads if isinstance(thread.waits_for, HostThread)]
    unserved = any(thread.waits_for is WAITS_FOR_REPORT for thread in (*threads[:1], *joined))
    if not (stuck or unserved) and (
        has_outsiders(machine)
        or any(t.waits_for == "a poll" for t in threads)
        or _something_outside_may_act(threads[0])
    ):
        return None
    mismatches.on_standstill(machine)
    chain = _Chain(machine)
    nodes: list[Node] = [*stuck, *threads, *machine.streams.values()]
    causes = [one for one in machine.findings.known.values() if one.kind == "collective-mismatch"]
    for node in nodes[:1] if causes else nodes:
        chain.follow(node)
    heading = "Deadlock: nothing can make progress."
    finding = chain.tell(heading, is_error=True)
    lines = [f"{one.summary}\n{one.advice}" for one in causes or filter(None, [finding])]
    return machine.findings.rendered("\n".join([heading] * bool(causes) + lines)) or heading


def stranded(machine: Machine) -> None:
    """Warn of streams that could never finish, in a program that ended without waiting for them."""
    chain = _Chain(machine)
    for stream in machine.streams.values():
        if not stream.persistent and (head := stream.head()) and work_of(head).signal:
            chain.follow(stream)
    if chain.sites and not any(finding.kind == "deadlock" for finding in machine.findings.known.values()):
        chain.tell("The program ended with streams that could never finish.", is_error=False)
