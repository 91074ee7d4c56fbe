"""Runs a recorded call's operations again, with the replay's addresses and the recorded costs."""

from collections import defaultdict
from functools import cache
from typing import Any, cast

from npudbg._core import engine
from npudbg.analysis.work import work_of
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.replay.program_memory import Addresses, HostData
from npudbg.replay.script import Script, is_place
from npudbg.runtime.device.plans import Plans, plan_for
from npudbg.runtime.ops import kernels, launches
from npudbg.runtime.ops.catalog import OPERATIONS
from npudbg.runtime.ops.recorded import COMPOUND, compound
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.host_memory import NOWHERE
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import Work
from npudbg.trace.queries import replay as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Call, Task

_POLLS = ("streams.is_idle", "events.is_complete", "events.waits_are_over")


class RecordedOperations:
    def __init__(self, trace: Trace, script: Script, cluster: Cluster, recost: bool) -> None:
        self._trace = trace
        self._script = script
        self._recost = recost
        self._plans = cluster.part(Plans)
        self._tasks: dict[int | None, list[Task]] = defaultdict(list)
        for task in queries.tasks_as_submitted(trace):
            self._tasks[task.call_id].append(task)
        self._addresses = Addresses(trace)
        self.data = HostData(trace, cluster)
        self._plans.stored_listing = self._listed
        self._late_frees = queries.late_frees(trace)
        self._cost = cache(lambda plan_id: trace.cost(trace.plan(plan_id)))
        self.stack = cache(lambda stack_id: cluster.recording.stack(trace.stack(stack_id)))
        """Gives the replay's id for a recorded stack."""

    def tasks_of(self, call: Call) -> list[Task]:
        return self._tasks.get(call.id, [])

    def run(self, me: HostThread, call: Call, name: str, arguments: tuple[Any, ...]) -> None:
        self.data.expect(me.call.id, self.tasks_of(call))
        if name == COMPOUND:
            _run_steps(me, self, call, arguments)
        else:
            self.run_one(me, call, name, arguments)

    def run_step(self, me: HostThread, call: Call, operation_id: int) -> None:
        self.run_one(me, call, *self._script.operations[operation_id])

    def run_one(self, me: HostThread, call: Call, name: str, arguments: tuple[Any, ...]) -> None:
        if name == launches.LAUNCH:
            self._launch(me, *arguments)
            return
        if name not in OPERATIONS:
            raise self._trace.damaged(f"{name!r} is no operation")
        self._use_cost_of(self._next_launch_id(me, call))
        given = [
            self._addresses.place(one[0], one[1], at) if is_place(one) else one for at, one in enumerate(arguments)
        ]
        own_stack_id = me.call.stack_id
        if name.startswith("memory.free") and (freed_at := self._late_frees.get((call.id, arguments[0][1]))):
            me.call.stack_id = self.stack(freed_at)
        try:
            value = OPERATIONS[name](me, *given)
        finally:
            me.call.stack_id = own_stack_id
        while name in _POLLS and not value:  # The program went on only once it was true.
            me.cluster.gate.spend(me, me.cluster.chip.costs.query_ns)
            value = OPERATIONS[name](me, *given)
        if name.startswith(("memory.allocate", "pools.allocate")):
            self._addresses.allocated(call.id, value)

    def _next_launch_id(self, me: HostThread, call: Call) -> int | None:
        """Return the launch of the call's next task, past the moves of managed memory that it queues first."""
        tasks = self.tasks_of(call)
        for index in range(me.call.submitted, len(tasks)):
            if not self._trace.plan_of(tasks[index]).name.startswith("migrate "):
                return tasks[index].launch_id
        return None

    def _use_cost_of(self, launch_id: int | None) -> None:
        """Have the next new plan cost what this recorded launch did."""
        self._plans.stored_cost = None
        if launch_id and not self._recost:
            plan = self._trace.launch(launch_id).plan
            self._plans.stored_cost = self._cost(plan.id), plan.workspace_bytes

    def _listed(self, task: engine.Task) -> Work:
        """Return the launch of an Ascend C kernel's task, with the instructions that it had in the trace."""
        recorded = self.data.recorded_as(task)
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

    def _launch(self, me: HostThread, stream_handle: int, launch_id: int) -> None:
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
        launches.launch(me, stream_handle, request, places, launch.node, forward_stack_id, strides)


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
