"""The start and the end of a simulation in this process."""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from time import monotonic

from npudbg._core.calls import activate, active_gate
from npudbg._core.records import Recorder
from npudbg.errors import DeadlockError, NpudbgError
from npudbg.kernels.effects import arithmetic
from npudbg.runtime.checks import deadlock, mismatches, outcomes
from npudbg.runtime.checks.memory import MemoryChecks
from npudbg.runtime.device import execution, faults
from npudbg.runtime.device.injection import Injector
from npudbg.runtime.device.sampling import Sampler
from npudbg.runtime.host import threads
from npudbg.runtime.ops import spans
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import HostThread
from npudbg.settings.options import Options
from npudbg.trace.run_options import run_meta
from npudbg.trace.writer import BUFFER_BYTES, TraceWriter

_OUTSIDERS_GRACE_S = 2


class Simulation:
    """The calling thread becomes the machine's first. `on_deadlock` gets the message and must not return.

    A replay lacks the program's locks and its own accesses, so it cannot check memory.
    """

    def __init__(
        self, options: Options, recorder: Recorder | None, on_deadlock: Callable[[str], object], is_replay: bool = False
    ) -> None:
        if active_gate() is not None:
            raise NpudbgError("A simulation is running in this process already. End it before starting another.")
        machine = self.machine = Machine(options, recorder)
        self._on_deadlock = on_deadlock
        machine.take_effect = partial(execution.take_effect, machine)
        machine.compute = partial(execution.compute, machine)
        machine.compute_at_launch = partial(execution.compute_at_launch, machine)
        machine.recording.meta("arithmetic", arithmetic())
        if options.checks and not is_replay:
            machine.memory_checks = MemoryChecks(machine)
        self.ended_well = True
        self._judged = False
        self._stuck_since = -1, 0.0
        self._sampler = Sampler(machine) if options.sample_interval_ns else None
        for device in machine.devices:
            device.bus.on_delay = lambda task, *delays: machine.recording.row("_task_delay", task.id, *delays)
        if options.inject:
            Injector(machine)
        machine.engine.on_fault = partial(faults.on_fault, machine)
        machine.gate.on_error = partial(faults.on_error, machine)
        machine.gate.on_away = self._on_away
        machine.gate.on_stuck = self._on_stuck
        self.main = machine.adopt_thread()
        machine.gate.bind(self.main)
        machine.gate.enter(self.main, 0)
        machine.gate.leave(self.main)
        self._undo = ExitStack()
        self._undo.enter_context(threads.in_virtual_time())
        activate(machine.gate)

    def _on_away(self, thread: HostThread) -> None:
        name = "lost its turn outside the runtime; the order of threads may differ between runs from here"
        spans.end(self.machine, thread, spans.begin(self.machine, thread, "away", name))
        self.machine.recording.meta("thread_order", "depends on the wall clock")

    def _held(self) -> list[int]:
        return [s.id for s in self.machine.streams.values() if s.held and not s.persistent and s.head()]

    def _on_stuck(self) -> bool:
        if self._held():
            before = self._held()
            self.machine.on_pause_point("stall")
            if self.machine.debugged or self._held() != before:
                return True
        if deadlock.has_outsiders(self.machine):  # One may yet call the runtime, so it gets a little time.
            if self._stuck_since[0] != self.machine.engine.progress:
                self._stuck_since = self.machine.engine.progress, monotonic()
            if monotonic() - self._stuck_since[1] < _OUTSIDERS_GRACE_S:
                return False
        if message := deadlock.find(self.machine):
            self.ended_well = False
            self.machine.findings.write_all()
            self.machine.recording.meta("drained", "yes")
            self.write_unfinished()
            self._on_deadlock(message)
        return False

    def write_unfinished(self) -> None:
        """Bring the rows of calls and tasks that are under way up to date."""
        self.machine.gate.write_open_calls()
        for stream in self.machine.streams.values():
            self.machine.engine.record_head(stream)

    def _judge_the_end(self) -> None:
        machine, judged, self._judged = self.machine, self._judged, True
        if machine.findings.enabled and not judged:
            outcomes.unseen_faults(machine)
            if self.ended_well or machine.has_timed_out:
                mismatches.on_standstill(machine)
            if self.ended_well:
                deadlock.stranded(machine)
            if machine.memory_checks:
                machine.leaks.report(self.ended_well)

    def drain(self) -> None:
        """Let the device finish all that it can, and stop the other threads for good."""
        gate = self.machine.gate
        me = gate.current()
        while self.machine.before_end:
            self.machine.before_end.pop()()
        gate.enter(me, 0)
        try:
            for stream_id in self._held():
                self.machine.engine.hold(self.machine.streams[stream_id], False)
            self.machine.engine.run()
            self.machine.recording.meta("drained", "yes")
            self._judge_the_end()
        finally:
            if self.machine.memory_checks:
                self.machine.memory_checks.flights.close()
            if self._sampler:
                self._sampler.write()
            self.machine.findings.write_all()
            self.write_unfinished()
            for thread in list(gate.threads):
                if thread is not me:
                    gate.finish(thread)
            gate.deferred.clear()
            gate.leave(me)

    def close(self) -> None:
        try:
            self.drain()
        finally:
            self.machine.gate.closed = True
            if self.machine.memory_checks:  # The collector cannot see what the shadow refers to.
                self.machine.memory_checks.shadow.forget(0, 1 << 63)
            for release in self.machine.on_end:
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
) -> Iterator[Machine]:
    """Simulate for the length of a `with` block, and record if a path is given."""
    writer = recorder = None
    if trace is not None:
        buffer = mmap.mmap(-1, BUFFER_BYTES)
        writer = TraceWriter(trace, buffer, run_meta(options) | (meta or {}), replace)
        recorder = Recorder(buffer, writer.pump)
    status, owner = "complete", os.getpid()
    try:
        simulation = Simulation(options, recorder, _raise_deadlock, is_replay)
        try:
            yield simulation.machine
        except BaseException:
            simulation.ended_well = False
            raise
        finally:
            simulation.close()
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        if writer and os.getpid() == owner:
            writer.close({"status": status})
    if writer and writer.failure:
        raise NpudbgError(writer.failure)
