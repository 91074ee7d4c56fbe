"""Runs a recorded call's operations again, with the replay's addresses and the recorded costs."""

from functools import cache
from typing import Any, cast

from npudbg._core import engine
from npudbg.analysis.work import work_of
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.replay.program_memory import Addresses, HostData
from npudbg.replay.rows_of_calls import RowsOfCalls
from npudbg.replay.script import Script, is_place
from npudbg.runtime.device.plans import Plans, plan_for
from npudbg.runtime.ops import kernels, launches
from npudbg.runtime.ops.catalog import OPERATIONS
from npudbg.runtime.ops.recorded import COMPOUND, compound
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.host_memory import NOWHERE
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import Work
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call

_POLLS = ("streams.is_idle", "events.is_complete", "events.waits_are_over")
_ONLY_ORDERING = ("events.", "spans.", "streams.synchronize", "streams.is_idle", "devices.synchronize")
"""The operations that neither move data nor change what a handle or an address means."""
_MOST_REPEATS = 20_000


class RecordedOperations:
    def __init__(self, trace: Trace, script: Script, cluster: Cluster, recost: bool) -> None:
        self._trace = trace
        self._script = script
        self._recost = recost
        self._plans = cluster.part(Plans)
        self.rows = RowsOfCalls(trace, cluster, script.has_recorded_times)
        self._addresses = Addresses()
        self.data = HostData(trace, cluster, self.rows)
        self._repeats: dict[tuple[object, ...], launches.Repeat] = {}
        """Launches that can be made again as they are, by their context and their recorded arguments."""
        self._plans.stored_listing = self._listed
        self._cost = cache(lambda plan_id: trace.cost(trace.plan(plan_id)))
        self.stack = cache(lambda stack_id: cluster.recording.stack(trace.stack(stack_id)))
        """Gives the replay's id for a recorded stack."""

    def run(self, me: HostThread, call: Call, name: str, arguments: tuple[Any, ...]) -> None:
        self.rows.begin(me.call.id, call)
        if name == COMPOUND:
            _run_steps(me, self, call, arguments)
        else:
            self.run_one(me, call, name, arguments)

    def run_step(self, me: HostThread, call: Call, operation_id: int) -> None:
        self.run_one(me, call, *self._script.operation(operation_id))

    def run_one(self, me: HostThread, call: Call, name: str, arguments: tuple[Any, ...]) -> None:
        if name == launches.LAUNCH:
            self._launch_or_repeat(me, call, arguments)
            return
        if name not in OPERATIONS:
            raise self._trace.damaged(f"{name!r} is no operation")
        if not name.startswith(_ONLY_ORDERING):
            self._repeats.clear()
            self._use_cost_of(self._next_launch_id(me, call))
        given = [
            self._addresses.place(one[0], one[1], at) if is_place(one) else one for at, one in enumerate(arguments)
        ]
        own_stack_id = me.call.stack_id
        for free in self.rows.late_frees.of(call) if name.startswith("memory.free") else ():
            if free.address == arguments[0][1]:
                me.call.stack_id = self.stack(free.stack_id)
        try:
            value = OPERATIONS[name](me, *given)
        finally:
            me.call.stack_id = own_stack_id
        while name in _POLLS and not value:  # The program went on only once it was true.
            me.cluster.gate.spend(me, me.cluster.chip.costs.query_ns)
            value = OPERATIONS[name](me, *given)
        if name.startswith(("memory.allocate", "pools.allocate")) and (blocks := self.rows.blocks.of(call)):
            self._addresses.allocated(blocks.popleft(), value)

    def _next_launch_id(self, me: HostThread, call: Call) -> int | None:
        """Return the launch of the call's next task, past the moves of managed memory that it queues first."""
        ordinal = me.call.submitted
        while task := self.rows.task_of(call, ordinal):
            if not self._trace.plan_of(task).name.startswith("migrate "):
                return task.launch_id
            ordinal += 1
        return None

    def _use_cost_of(self, launch_id: int | None) -> None:
        """Have the next new plan cost what this recorded launch did."""
        self._plans.stored_cost = None
        if launch_id and not self._recost:
            plan = self._trace.launch(launch_id).plan
            self._plans.stored_cost = self._cost(plan.id), plan.workspace_bytes

    def _listed(self, task: engine.Task) -> Work:
        """Return the launch of an Ascend C kernel's task, with the instructions that it had in the trace."""
        recorded = self.rows.recorded_as(task)
        work = work_of(self._trace, recorded.launch_id) if recorded else None
        if recorded is None or work is None or work.recipe.tiled is None:
            return cast(Work, task.launch)
        recipe = work.recipe._replace(foreign=self.data.kernels[False] if work.recipe.foreign else None)
        cost = None if self._recost else self._cost(self._trace.plan_of(recorded).id)
        self._plans.stored_cost = None
        cluster = cast(Work, task.launch).share.process.cluster
        name = recipe.op_type or ""
        plan = plan_for(cluster, recipe.tiled, lambda: launches.draft_stored(cluster, recipe, name, cost))
        operands = filter(None, (*work.inputs, *work.outputs))
        places = [self._addresses.place(one.space, one.address, at) for at, one in enumerate(operands)]
        return kernels.work_for(task, plan, places)

    def _launch_or_repeat(self, me: HostThread, call: Call, arguments: tuple[Any, ...]) -> None:
        key = me.context, arguments
        is_plain = call.result == 0 and me.steps is None
        if is_plain and (known := self._repeats.get(key)):
            stream, work, me.call.operation_id = known
            me.cluster.gate.submit(me, stream, work)
        elif (repeat := self._launch(me, *arguments)) and is_plain and len(self._repeats) < _MOST_REPEATS:
            self._repeats[key] = repeat

    def _launch(self, me: HostThread, stream_handle: int, launch_id: int) -> launches.Repeat | None:
        self._use_cost_of(launch_id)
        launch = self._trace.launch(launch_id)
        work = work_of(self._trace, launch_id)
        recipe = work.recipe
        problem = recipe.problem
        foreign = recipe.foreign
        if foreign and not foreign.call:
            foreign = self.data.kernels[foreign.on_aicpu]
        attrs = tuple(sorted(problem.attrs.items()))
        request = launches.Request(recipe.op_type or "", tuple(problem.inputs), tuple(problem.outputs), attrs, foreign)
        operands = (*work.inputs, *work.outputs)
        places = [
            self._addresses.place(one.space, one.address, at) if one else NOWHERE for at, one in enumerate(operands)
        ]
        strides = [one.strides if one else None for one in operands]
        keeps_instructions = recipe.tiled and (recipe.is_users or not self._recost)
        self._plans.stored_kernel = (recipe, launch.plan.name) if keeps_instructions else None
        forward_stack_id = self.stack(launch.forward_stack_id) if launch.forward_stack_id else None
        return launches.launch(me, stream_handle, request, places, launch.node, forward_stack_id, strides)


@compound
def _run_steps(me: HostThread, operations: RecordedOperations, call: Call, steps: tuple[int, ...]) -> None:
    """Run every step of a compound call. The steps after one that failed are those that cleaned up."""
    failures = []
    for step in steps:
        try:
            operations.run_step(me, call, step)
        except NpuError as error:
            failures.append(error)
    if failures:
        raise failures[0]
    if call.result and call.result < Code.INTERNAL_ERROR:
        raise NpuError(call.result, "the call refused its arguments")
