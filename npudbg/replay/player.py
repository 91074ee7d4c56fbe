"""Makes recorded calls on a new cluster, each on its own thread and in the recorded order.

A call starts as long after the latest call that had ended before it as it did in the recording. So
the same machine gives the same times, and another keeps every order that the host had seen.
"""

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from npudbg.analysis.work import frozen, work_of
from npudbg.diagnosis.codes import Code
from npudbg.errors import DeadlockError, NpudbgError, NpuError
from npudbg.replay.program_memory import Addresses, HostData
from npudbg.runtime.device.plans import Plans
from npudbg.runtime.host import threads
from npudbg.runtime.ops import (
    launches,
    streams,
)
from npudbg.runtime.ops.catalog import OPERATIONS
from npudbg.runtime.ops.recorded import COMPOUND, compound
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread
from npudbg.trace import rows
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call

_POLLS = ("streams.is_idle", "events.is_complete", "events.waits_are_over")
_COSTS = ("local", "query", "launch", "create")
_MOST_THREADS = 4096
_POINTER_CODES = (Code.INVALID_PARAM, Code.PARAM_INVALID)
CREATIONS = ("events.create", "events.create_notify")


@dataclass
class Script:
    calls: list[Call]
    operations: dict[int, tuple[str, tuple[Any, ...]]]
    holds: list[Any]
    skipped: frozenset[int] = frozenset()
    """Calls that are left out, but that took a handle which later calls count on."""

    @classmethod
    def of(cls, trace: Trace) -> "Script":
        operations = {row[0]: (row[1], frozen(trace.parse(row[2]))) for row in trace.rows("SELECT * FROM _operation")}
        calls = trace.all(Call, "SELECT * FROM _call ORDER BY id")
        return cls(calls, operations, trace.parse(trace.meta.get("holds", "[]")))

    def operation(self, call: Call) -> tuple[str, tuple[Any, ...]]:
        return self.operations.get(call.operation_id or 0, ("", ()))


class Player:
    def __init__(
        self, trace: Trace, script: Script, cluster: Cluster, recost: bool,
        progress: Callable[[int, int], object] | None,
    ) -> None:  # fmt: skip
        self.trace, self.script, self.cluster, self.recost, self.progress = (
            trace,
            script,
            cluster,
            recost,
            progress,
        )
        self.first_call_difference: dict[str, Any] | None = None
        self._tasks: dict[int | None, list[rows.Task]] = defaultdict(list)
        for task in trace.all(rows.Task, "SELECT * FROM _task ORDER BY id"):
            self._tasks[task.call_id].append(task)
        self._addresses, self._data = Addresses(trace), HostData(trace, cluster)
        sql = """SELECT c.id, address, free_stack_id FROM _allocation JOIN _call c ON c.id = free_call_id
                 WHERE free_stack_id != c.stack_id"""
        self._late_frees = {row[:2]: row[2] for row in trace.rows(sql)}
        """A framework frees a tensor in the call after the line that dropped it."""
        self._cost = cache(lambda plan_id: trace.cost(trace.plan(plan_id)))
        self._names: dict[int, tuple[int, int]] = {}
        self._stacks: dict[int | None, int] = {}
        self._by_end = sorted((c.end_ns, c.id) for c in script.calls if c.end_ns is not None)
        self._new_ends: dict[int, int] = {}
        self._entered = self._ended = 0
        self._waiting: dict[tuple[str, int], list[HostThread]] = defaultdict(list)
        self._failure: BaseException | None = None
        self._main = cluster.gate.current()
        cluster.recording.reads_sources = False
        for file in trace.all(str, "SELECT file FROM _source"):
            cluster.recording.source(file, trace.source(file) or "")
        if script.holds:
            cluster.on_pause_point = self._apply_holds
            cluster.engine.on_task = lambda task: self._apply_holds("task")

    def _apply_holds(self, reason: str) -> None:
        for progress, when, device, number, held in self.script.holds:
            if (progress, when) == (self.cluster.engine.progress, reason):
                streams.hold(self.cluster, device, number, held)

    def run(self) -> None:
        by_thread = defaultdict(list)
        for index, call in enumerate(self.script.calls):
            by_thread[call.thread_id].append((index, call))
        recorded = self.trace.all(rows.Thread, "SELECT * FROM _thread WHERE id > 0 ORDER BY id")
        if len(set(by_thread) - {0} - {thread.id for thread in recorded}):
            raise self.trace.damaged("a call belongs to no thread")
        if len(by_thread) > _MOST_THREADS:
            raise NpudbgError(f"The run had {len(by_thread):,} threads, and a replay handles {_MOST_THREADS:,}.")
        self._guarded(lambda: self._apply_holds("start"))
        for thread in [rows.Thread(0, "", 0), *recorded]:
            calls = by_thread.get(thread.id)
            if thread.id == 0 and not calls:
                continue
            if not calls:
                self._main.process.record_thread(thread.name, thread.start_ns)
                continue
            me = self._main if thread.id == 0 else self._main.process.new_thread(thread.name, thread.start_ns)
            if me is not self._main:
                threads.start_as(me, threading.Thread(target=self._play, args=(me, calls), daemon=True))
        self._play(self._main, by_thread.get(0, []))
        self._guarded(self._await_others)
        if self._failure and not isinstance(self._failure, DeadlockError):
            raise self._failure

    def _guarded(self, body: Callable[[], object]) -> None:
        try:
            body()
        except _Abandoned:
            pass
        except (NpudbgError, KeyboardInterrupt) as error:
            self._give_up(error)
        except Exception as error:  # Arguments that no run could have recorded.
            self._give_up(self.trace.damaged(f"a recorded call cannot be made: {error!r}"))

    def _give_up(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._main.signals.append(_abandon)
        self._main.wake_now()

    def _await_others(self) -> None:
        gate = self.cluster.gate
        gate.enter(self._main, 0)
        try:
            while not self._failure and (self._ended < len(self._by_end) or self._entered < len(self.script.calls)):
                self._await(self._main, "ended", len(self._by_end))
                self._await(self._main, "entered", len(self.script.calls))
        finally:
            self._main.signals.clear()
            gate.leave(self._main)

    def _await(self, me: HostThread, what: str, count: int) -> None:
        while (self._entered if what == "entered" else self._ended) < count:
            self._waiting[what, count].append(me)
            self.cluster.gate.wait(me, "its turn in the recorded order")

    def _reached(self, what: str, count: int) -> None:
        for thread in self._waiting.pop((what, count), ()):
            thread.wake_now()

    def _play(self, me: HostThread, calls: list[tuple[int, Call]]) -> None:
        def all_calls() -> None:
            for index, call in calls:
                if self._failure:
                    return
                self._make(me, index, call)
                if self.progress and index % 512 == 0:
                    self.progress(index, len(self.script.calls))

        self._guarded(all_calls)

    def _name(self, name_id: int) -> tuple[int, int]:
        if name_id not in self._names:
            cost = self.trace.value("SELECT cost FROM _name WHERE id = ?", name_id)
            self._names[name_id] = self.cluster.describe(self.trace.name(name_id), cost if cost in _COSTS else "local")
        return self._names[name_id]

    def _stack(self, stack_id: int | None) -> int:
        if stack_id not in self._stacks:
            self._stacks[stack_id] = self.cluster.recording.stack(self.trace.stack(stack_id))
        return self._stacks[stack_id]

    def _make(self, me: HostThread, index: int, call: Call) -> None:
        cluster, gate = self.cluster, self.cluster.gate
        earlier = bisect_right(self._by_end, (call.start_ns, call.id - 1))
        if self._ended < earlier:
            with threads.inside(me):
                self._await(me, "ended", earlier)
        end_ns, anchor = self._by_end[earlier - 1] if earlier else (0, 0)
        me.clock_ns = max(me.clock_ns, self._new_ends.get(anchor, 0) + call.start_ns - end_ns)
        (name, arguments), result = self.script.operation(call), -1
        if call.result in _POINTER_CODES and any(_is_place(a) and a[0] == "pageable" for a in arguments):
            name = ""  # The program's own pointer was bad.
        name_id, cost_ns = self._name(call.name_id)
        start_ns = max(me.clock_ns, cluster.engine.now_ns)
        with threads.inside(me, cost_ns):  # Its id comes after the wait, so that ids keep the order.
            self._await(me, "entered", index)
            new = gate.begin(me, name_id, 0, self._stack(call.stack_id))
        new.start_ns = start_ns
        try:
            self._entered += 1
            self._reached("entered", self._entered)
            if call.id in self.script.skipped:
                me.process.handles.skip()
            elif name:
                self._data.expect(new.id, self._tasks.get(call.id, []))
                (self._compound if name == COMPOUND else self._operate)(me, call, name, arguments)
            elif call.end_ns is not None:
                gate.spend(me, max(call.end_ns - call.start_ns - (me.clock_ns - new.start_ns), 0))
            result = 0 if name else -1 if call.result is None else call.result
            new.repeats = call.repeats
        except NpuError as error:
            result = error.code
            gate.on_error(me, error)
        finally:
            self._finish(me, call, name, result)
            gate.end(me, new, result)

    def _finish(self, me: HostThread, call: Call, name: str, result: int) -> None:
        if name and call.result is not None and result not in (call.result, -1) and not self.first_call_difference:
            task, frames = next(iter(self._tasks.get(call.id, ())), None), self.trace.stack(call.stack_id)
            self.first_call_difference = {
                "kind": "code", "task_id": task and task.id, "call_id": call.id, "name": self.trace.name(call.name_id),
                "file": frames[0].file if frames else None, "line": frames[0].line if frames else None,
                "message": f"The call {self.trace.name(call.name_id)} at {self.trace.site(call.stack_id)} returned "
                f"{call.result} in the recording, but {result} in the replay.",
            }  # fmt: skip
        self._new_ends[call.id] = me.clock_ns
        while self._ended < len(self._by_end) and self._by_end[self._ended][1] in self._new_ends:
            self._ended += 1
            self._reached("ended", self._ended)

    def _compound(self, me: HostThread, call: Call, _: str, steps: tuple[int, ...]) -> None:
        """The steps after one that failed are those that cleaned up."""

        def all_steps(me: HostThread) -> None:
            failures = []
            for step in steps:
                try:
                    self._operate(me, call, *self.script.operations[step])
                except NpuError as error:
                    failures.append(error)
            if failures:
                raise failures[0]
            if call.result and call.result < Code.INTERNAL_ERROR:
                raise NpuError(call.result, "the call refused its arguments")

        compound(all_steps)(me)

    def _operate(self, me: HostThread, call: Call, name: str, arguments: tuple[Any, ...]) -> None:
        cluster, tasks = self.cluster, self._tasks.get(call.id, [])[me.call.submitted : me.call.submitted + 1]
        launch_id = arguments[1] if name == launches.LAUNCH else tasks[0].launch_id if tasks else None
        cluster.part(Plans).stored_cost = None
        if launch_id and not self.recost:
            plan = self.trace.launch(launch_id).plan
            cluster.part(Plans).stored_cost = self._cost(plan.id), plan.workspace_bytes
        if name == launches.LAUNCH:
            return self._launch(me, *arguments)
        if name not in OPERATIONS:
            raise self.trace.damaged(f"{name!r} is no operation")
        given = [self._addresses.place(a[0], a[1], at) if _is_place(a) else a for at, a in enumerate(arguments)]
        own_stack_id = me.call.stack_id
        if name.startswith("memory.free") and (freed_at := self._late_frees.get((call.id, arguments[0][1]))):
            me.call.stack_id = self._stack(freed_at)
        try:
            value = OPERATIONS[name](me, *given)
        finally:
            me.call.stack_id = own_stack_id
        while name in _POLLS and not value:  # The program went on only when it was true.
            cluster.gate.spend(me, cluster.chip.costs.query_ns)
            value = OPERATIONS[name](me, *given)
        if name.startswith(("memory.allocate", "pools.allocate")):
            self._addresses.allocated(call.id, value)
        return None

    def _launch(self, me: HostThread, stream_handle: int, launch_id: int) -> None:
        work = work_of(self.trace, launch_id)
        problem, operands = work.recipe.problem, (*work.inputs, *work.outputs)
        attrs = tuple(sorted(problem.attrs.items()))
        foreign = work.recipe.foreign and self._data.kernels[work.recipe.foreign.on_aicpu]
        request = launches.Request(
            work.recipe.op_type or "", tuple(problem.inputs), tuple(problem.outputs), attrs, foreign
        )
        places = [
            self._addresses.place(operand.space, operand.address, at) if operand else Place("pageable", None)
            for at, operand in enumerate(operands)
        ]
        keeps, launch = work.recipe.tiled and (work.recipe.is_users or not self.recost), self.trace.launch(launch_id)
        self.cluster.part(Plans).stored_kernel = (work.recipe, launch.plan.name) if keeps else None
        forward = launch.forward_stack_id and self._stack(launch.forward_stack_id)
        strides = [operand and operand.strides for operand in operands]
        launches.launch(me, stream_handle, request, places, launch.node, forward, strides)


class _Abandoned(Exception):
    """Another thread of the replay has failed."""


def _abandon() -> None:
    raise _Abandoned


def _is_place(argument: object) -> bool:
    return isinstance(argument, tuple) and len(argument) == 2 and isinstance(argument[0], str)
