"""Makes recorded calls on a new cluster, each on its own thread and in the recorded order."""

import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

from npudbg._core.engine import host_slowness
from npudbg._core.host import Closed
from npudbg.diagnosis.codes import Code
from npudbg.errors import DeadlockError, NpudbgError, NpuError
from npudbg.replay import older_rules
from npudbg.replay.operations import RecordedOperations
from npudbg.replay.order import RecordedOrder, Turn
from npudbg.replay.script import Script, is_place
from npudbg.runtime.host import threads
from npudbg.runtime.ops import streams
from npudbg.runtime.state.process import HostThread, Process, visible_devices_key
from npudbg.settings.options import Options
from npudbg.trace.queries import replay as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call, Thread
from npudbg.trace.run_options import options_of

Progress = Callable[[int, int], object]
_COSTS = ("local", "query", "launch", "create")
_MOST_THREADS = 4096
_CALLS_PER_REPORT = 512
_POINTER_CODES = (Code.INVALID_PARAM, Code.PARAM_INVALID)
_NEVER_RETURNED = -1


class _Abandoned(Exception):
    """Another thread of the replay has failed."""


def _abandon() -> None:
    raise _Abandoned


def _look_ahead_ns(recorded: Options) -> int:
    """Return how long after a call's start a thread can start, and still have been created before the call's id."""
    costs = recorded.chip.costs
    return max(costs.create_ns, costs.launch_ns, costs.query_ns) * host_slowness(recorded.seed) + costs.create_ns


class Player:
    """With `recost`, tasks get the times of the cluster's chip in place of the recorded ones."""

    def __init__(self, trace: Trace, script: Script, process: Process, recost: bool, progress: Progress | None) -> None:
        self._trace = trace
        self._script = script
        self._cluster = cluster = process.cluster
        self._progress = progress
        self._main: HostThread = cluster.gate.current()
        self._look_ahead_ns = _look_ahead_ns(options_of(trace))
        self._order = RecordedOrder(script.calls(), self._look_ahead_ns)
        self._last_call_id = max(script.last_calls.values(), default=0)
        self._operations = RecordedOperations(trace, script, cluster, recost)
        self._name_and_cost = cache(self._describe)
        self._has_older_rules = older_rules.has_older_rules(trace)
        self._unstarted = deque(thread for thread in queries.threads(trace) if thread.id > self._main.id)
        self._failure: BaseException | None = None
        self.first_call_difference: dict[str, Any] | None = None
        self._prepare(process)
        cluster.recording.reads_sources = False
        for file in queries.source_files(trace):
            cluster.recording.source(file, trace.source(file) or "")
        if script.holds:
            cluster.on_pause_point = self._apply_holds
            cluster.engine.on_task = lambda task: self._apply_holds("task")

    @property
    def pytorch(self) -> str | None:
        """PyTorch's arithmetic here if the replay has needed it. That is empty if PyTorch is missing."""
        return self._operations.data.pytorch

    def _prepare(self, process: Process) -> None:
        process.set_visible(self._trace.meta.get(visible_devices_key(process.id)))

    def _process_of(self, thread: Thread) -> Process:
        """Return the thread's process. It is made now if this is its first thread, and so are all before it."""
        processes = self._cluster.processes
        if thread.process_id not in self._trace.processes or thread.process_id > len(self._trace.processes):
            raise self._trace.damaged("a thread belongs to no process")
        while len(processes) < thread.process_id:
            recorded = self._trace.process(len(processes) + 1)
            self._prepare(Process(self._cluster, recorded.command, recorded.rank))
            processes[-1].update_row(start_ns=recorded.start_ns)
        return processes[thread.process_id - 1]

    def _apply_holds(self, reason: str) -> None:
        for progress, when, device, number, held in self._script.holds:
            if (progress, when) == (self._cluster.engine.progress, reason):
                streams.hold(self._cluster, device, number, held)

    def run(self) -> None:
        if set(self._script.last_calls) - {self._main.id} - {thread.id for thread in self._unstarted}:
            raise self._trace.damaged("a call belongs to no thread")
        self._guarded(self._apply_holds, "start")
        self._guarded(self._start_threads, self._main)
        self._guarded(self._play, self._main, self._main.id)
        self._guarded(self._wait_for_others)
        if self._failure and not isinstance(self._failure, DeadlockError):
            raise self._failure

    def _start_threads(self, me: HostThread) -> None:
        """Start the threads that the recording had when the next call got its id, or all after the last call.

        So about as many threads live at once as did in the recording, however many there were in all.
        """
        call = self._order.upcoming[0] if self._order.upcoming else None
        while self._unstarted:
            thread = self._unstarted[0]
            if call and thread.id > call.thread_id and thread.start_ns > call.start_ns + self._look_ahead_ns:
                return
            self._start(me, self._unstarted.popleft())

    def _start(self, me: HostThread, thread: Thread) -> None:
        if thread.id not in self._script.last_calls:
            self._process_of(thread).record_thread(thread.name, thread.start_ns)
            return
        if len(self._cluster.threads) > _MOST_THREADS:
            raise NpudbgError(f"The run had over {_MOST_THREADS:,} threads at once, which a replay cannot handle.")
        with threads.inside(me):
            child = self._process_of(thread).new_thread(thread.name, thread.start_ns)
            child.clock_ns = max(child.clock_ns, me.clock_ns)
            arguments = self._play, child, thread.id
            threads.start_as(child, threading.Thread(target=self._guarded, args=arguments, daemon=True))

    def _guarded(self, body: Callable[..., object], *arguments: object) -> None:
        """Run the function. If it fails, end the whole replay, whichever thread this is."""
        try:
            body(*arguments)
        except (_Abandoned, Closed):
            pass
        except (NpudbgError, KeyboardInterrupt) as error:
            self._give_up(error)
        except Exception as error:  # Arguments that no run could have recorded.
            self._give_up(self._trace.damaged(f"a recorded call cannot be made: {error!r}"))

    def _give_up(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._main.signals.append(_abandon)
        self._main.wake_now()

    def _wait_for_others(self) -> None:
        with threads.inside(self._main):
            try:
                if not self._failure:
                    self._order.wait_for_all(self._main)
            finally:
                self._main.signals.clear()

    def _play(self, me: HostThread, thread_id: int) -> None:
        last_id = self._script.last_calls.get(thread_id)
        while last_id and not self._failure:
            turn = self._order.next_turn(me, thread_id)
            self._make(me, turn)
            if self._progress and turn.calls_before % _CALLS_PER_REPORT == 0:
                self._progress(turn.call.id, self._last_call_id)
            if turn.call.id == last_id:
                return

    def _describe(self, name_id: int) -> tuple[int, int]:
        """Return the new id of a recorded call's name, and what the call costs now."""
        cost = queries.cost_class(self._trace, name_id)
        return self._cluster.describe(self._trace.name(name_id), cost if cost in _COSTS else "local")

    def _make(self, me: HostThread, turn: Turn) -> None:
        gate = self._cluster.gate
        order = self._order
        call = turn.call
        order.wait_for_start(me, turn)
        name_id, cost_ns = self._name_and_cost(call.name_id)
        start_ns = max(me.clock_ns, self._cluster.engine.now_ns)
        gate.enter(me, cost_ns)  # The call gets its id after the wait, so that ids keep the order.
        try:
            order.entered.wait_for(me, turn.calls_before)
            new = gate.begin(me, name_id, 0, self._operations.stack(call.stack_id))
        finally:
            gate.leave(me)
        new.start_ns = start_ns
        result = _NEVER_RETURNED
        try:
            order.note_entry()
            if self._unstarted:
                self._start_threads(me)
            order.entered.add_one()
            result = self._repeat(me, call)
            new.repeats = call.repeats
        except NpuError as error:
            result = self._judge(call, error.code)
            if result:
                gate.on_error(me, error)
        finally:
            order.note_end(me, turn)
            gate.end(me, new, result)

    def _repeat(self, me: HostThread, call: Call) -> int:
        """Do what the call did. Return its result, unless that is an error of the runtime."""
        name, arguments = self._script.operation(call.operation_id)
        if call.result in _POINTER_CODES and any(is_place(one) and one[0] == "pageable" for one in arguments):
            name = ""  # The program's own pointer was bad, and the replay does not have it.
        if self._has_older_rules and older_rules.was_refused(name, call.result):
            name = ""
        if not name:
            if call.end_ns is not None:
                spent_ns = me.clock_ns - me.call.start_ns
                self._cluster.gate.spend(me, max(call.end_ns - call.start_ns - spent_ns, 0))
            return _NEVER_RETURNED if call.result is None else call.result
        if call.id in self._script.skipped:
            me.process.handles.skip()
        else:
            self._operations.run(me, call, name, arguments)
        return self._judge(call, 0)

    def _judge(self, call: Call, result: int) -> int:
        """Compare the call's result with the recorded one, and return the one that the replay records."""
        if call.result is None or call.result == result:
            return result
        name, _ = self._script.operation(call.operation_id)
        if self._has_older_rules and older_rules.keeps_recorded_result(name, call.result, result):
            return call.result
        if self.first_call_difference is None:
            self._note_difference(call, result)
        return result

    def _note_difference(self, call: Call, result: int) -> None:
        trace = self._trace
        task = self._operations.rows.task_of(call, 0)
        frame = next(iter(trace.stack(call.stack_id)), None)
        self.first_call_difference = {
            "kind": "code",
            "task_id": task.id if task else None,
            "call_id": call.id,
            "name": trace.name(call.name_id),
            "file": frame.file if frame else None,
            "line": frame.line if frame else None,
            "message": f"The call {trace.name(call.name_id)} at {trace.site(call.stack_id)} returned "
            f"{call.result} in the recording, but {result} in the replay.",
        }
