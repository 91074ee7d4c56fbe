"""The start and the end of a simulation in this process."""

import math
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import monotonic

from npudbg._core.calls import activate, active_gate
from npudbg._core.engine import Task
from npudbg._core.records import Recorder
from npudbg.errors import DeadlockError, NpudbgError
from npudbg.kernels.effects import arithmetic
from npudbg.runtime.checks import deadlock
from npudbg.runtime.checks.observers import AllChecks, CallChecks
from npudbg.runtime.device import collectives, faults
from npudbg.runtime.device.execution import executor_of
from npudbg.runtime.device.injection import injector_of
from npudbg.runtime.device.sampling import Sampler
from npudbg.runtime.host import threads
from npudbg.runtime.host.program_shape import lock_orders_threads
from npudbg.runtime.host.published import OwnWriter
from npudbg.runtime.host.standard_library import in_virtual_time
from npudbg.runtime.ops import spans
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.process import HostThread, Process
from npudbg.settings.options import Options
from npudbg.trace import records
from npudbg.trace.run_options import run_meta
from npudbg.trace.writer import BUFFER_BYTES, TraceWriter

_OUTSIDERS_GRACE_S = 2


class Simulation:
    """A cluster with one process, whose first thread is the caller.

    `on_deadlock` gets the message, and must not return. A replay lacks the program's locks and its own loads and
    stores, so it runs no checks of memory. Without `has_program`, the caller only serves other processes.
    In the replay of a job it only starts the recorded threads, and has no row.
    """

    def __init__(
        self,
        options: Options,
        recorder: Recorder | None,
        on_deadlock: Callable[[str], object],
        is_replay: bool = False,
        has_program: bool = True,
        plays_a_job: bool = False,
    ) -> None:
        if active_gate() is not None:
            raise NpudbgError("A simulation is running in this process already. End it before starting another.")
        cluster = self.cluster = Cluster(options, recorder)
        self.process = Process(cluster)
        self.ended_well = True
        self.exception: str | None = None
        """What the program of this process has died of."""
        self.others_may_act: Callable[[], bool] = lambda: False
        """Tells whether other processes take part, or are about to. Then their door looks for deadlocks."""
        self.is_debugged = False
        """Whether a person may yet let go of the streams that they hold."""
        self._on_deadlock = on_deadlock
        self._has_ended = False
        self._stuck_at_progress = -1
        self._stuck_since_s = 0.0
        self._sampler = Sampler(cluster) if options.sample_interval_ns else None
        cluster.recording.meta("arithmetic", arithmetic())
        if options.checks:
            cluster.observer = CallChecks(cluster) if is_replay else AllChecks(cluster)
        injector_of(cluster).start()
        self._connect_core()
        self._undo = ExitStack()
        if has_program:
            cluster.gate.process = self.process
            main = self._unrecorded_thread() if plays_a_job else self._adopt_thread()
            cluster.gate.bind(main)
            threads.take_turn(main)
            self._undo.enter_context(in_virtual_time())
        activate(cluster.gate)

    def _connect_core(self) -> None:
        cluster = self.cluster
        for device in cluster.devices:
            device.bus.on_delay = self._on_delay
        cluster.engine.on_fault = partial(faults.on_fault, cluster)
        cluster.gate.on_adopt = self._adopt_thread
        cluster.gate.lock_orders_threads = lock_orders_threads
        cluster.gate.on_error = faults.on_error
        cluster.gate.on_away = self._on_away
        cluster.gate.on_stuck = self._on_stuck

    def _on_delay(self, task: Task, cold_ns: int, shared_ns: int) -> None:
        self.cluster.recording.write(records.TaskDelay(task.id, cold_ns, shared_ns))

    def _unrecorded_thread(self) -> HostThread:
        return HostThread(self.process, -1, "replay", 0)

    def _adopt_thread(self) -> HostThread:
        """Return a new host thread for the caller, which is running already."""
        thread = self.process.new_thread(threading.current_thread().name, self.cluster.engine.now_ns)
        thread.os_ids = threading.get_ident(), threading.get_native_id()
        self.cluster.observer.thread_adopted(thread)
        return thread

    def _on_away(self, thread: HostThread) -> None:
        name = "lost its turn outside the runtime; the order of threads may differ between runs from here"
        spans.end(thread, spans.begin(thread, "away", name))
        self.cluster.recording.meta("thread_order", "depends on the wall clock")
        self.cluster.observer.thread_went_away(thread)

    def held_streams(self) -> list[Stream]:
        """Return the streams with work that the person debugging holds."""
        return [one for one in self.cluster.streams.values() if one.held and not one.persistent and one.head()]

    def _outsider_may_call(self, group: list[Process]) -> bool:
        """Give a thread that takes no part a little time, since it may yet call the runtime."""
        if not any(map(deadlock.has_outsiders, group)):
            return False
        if self._stuck_at_progress != self.cluster.engine.progress:
            self._stuck_at_progress = self.cluster.engine.progress
            self._stuck_since_s = monotonic()
        return monotonic() - self._stuck_since_s < _OUTSIDERS_GRACE_S

    def _on_stuck(self) -> bool:
        """Deal with a moment at which nothing can act by itself. Return whether something may be able to now."""
        if held := self.held_streams():
            self.cluster.on_pause_point("stall")
            if self.is_debugged or self.held_streams() != held:
                return True
        if self.others_may_act():
            return False
        if collectives.time_out_hung(self.cluster):
            return True
        if message := self.find_deadlock(self.cluster.processes):
            self.cluster.recording.meta("drained", "yes")
            self._on_deadlock(message)
        return False

    def find_deadlock(self, group: list[Process]) -> str | None:
        """Record the deadlock of processes none of whose threads can go on, and return its message, if it is one."""
        message = None if self._outsider_may_call(group) else deadlock.find(self.cluster, group)
        if message:
            self.ended_well = self.ended_well and self.process not in group
            self.cluster.findings.write_all()
            executor_of(self.cluster).kept.write_latest()
            self.write_unfinished()
        return message

    def write_unfinished(self) -> None:
        """Bring the rows of calls and tasks that are under way up to date."""
        self.cluster.gate.write_open_calls()
        for stream in self.cluster.streams.values():
            self.cluster.engine.record_head(stream)

    def _finish_work(self, me: HostThread | None, deadline_s: float) -> None:
        cluster = self.cluster
        try:
            for stream in self.held_streams():
                cluster.engine.hold(stream, False)
            while monotonic() < deadline_s and cluster.engine.step():
                pass
            executor_of(cluster).kept.write_latest()
            if monotonic() >= deadline_s:
                return
            cluster.recording.meta("drained", "yes")
            if not self._has_ended:
                self._has_ended = True
                cluster.observer.run_ended(self.ended_well)
        finally:
            cluster.observer.stop_watching()
            if self._sampler:
                self._sampler.write()
            cluster.findings.write_all()
            self.write_unfinished()
            for thread in list(cluster.gate.threads):
                if thread is not me:
                    cluster.gate.finish(thread)
            for process in cluster.processes:
                process.deferred.clear()

    def drain(self, longest_s: float = math.inf) -> None:
        """Let the devices finish all that they can in that much wall time, and stop the other threads for good."""
        deadline_s = monotonic() + longest_s
        gate = self.cluster.gate
        if gate.process is None:
            self._finish_work(None, deadline_s)
            return
        me = gate.current()
        while self.process.before_end:
            self.process.before_end.pop()()
        with threads.inside(me):
            self._finish_work(me, deadline_s)

    def close(self) -> None:
        try:
            self.drain()
        finally:
            self.cluster.gate.closed = True
            self.cluster.observer.close()
            for process in self.cluster.processes:
                for release in process.on_end:
                    release()
            activate(None)
            self._undo.close()


def _raise_deadlock(message: str) -> None:
    raise DeadlockError(message)


@contextmanager
def in_this_process(
    options: Options,
    trace: Path | None = None,
    replace: bool = False,
    meta: dict[str, object] | None = None,
    is_replay: bool = False,
    plays_a_job: bool = False,
) -> Iterator[Process]:
    """Simulate for the length of a `with` block, and record if a path is given."""
    writer = None
    recorder = None
    if trace is not None:
        buffer = mmap.mmap(-1, BUFFER_BYTES)
        writer = TraceWriter(trace, buffer, run_meta(options) | (meta or {}), replace)
        recorder = Recorder(buffer, writer.pump)
    status = "complete"
    own_pid = os.getpid()
    try:
        simulation = Simulation(options, recorder, _raise_deadlock, is_replay, plays_a_job=plays_a_job)
        simulation.cluster.part(OwnWriter).writer = writer
        try:
            yield simulation.process
        except BaseException:
            simulation.ended_well = False
            raise
        finally:
            simulation.close()
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        if writer and os.getpid() == own_pid:  # A forked child must leave the file alone.
            writer.close({"status": status})
    if writer and writer.failure:
        raise NpudbgError(writer.failure)
