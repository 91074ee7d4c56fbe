"""Collectives as stream tasks: each rank's waits at the head of its stream, the steps run, and all end together."""

from collections.abc import Sequence
from functools import partial, reduce
from math import ceil
from typing import cast

import numpy as np

from npudbg._core.clocks import Clock
from npudbg._core.engine import Action, Flag, Status, Task
from npudbg.chips.algorithms import Step, bus_factor, steps_for
from npudbg.chips.cost import Cost, reduce_ns_per_byte
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.effects import Operand, Recipe
from npudbg.kernels.operator import Foreign, KernelFault, Problem
from npudbg.kernels.tensors import EVERY_TYPE, Array, Spec, widened
from npudbg.runtime.checks import mismatches
from npudbg.runtime.device import execution
from npudbg.runtime.ops import streams
from npudbg.runtime.state.communicators import Call, Group, Meeting, member
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import HostThread
from npudbg.runtime.state.work import link_fault, plan_for, work_of, work_on

REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _sizes(call: Call, rank: int, ranks: int) -> tuple[int | None, int | None]:
    """The elements that this rank gives and gets."""
    one, whole, is_root = call.elements, call.elements * ranks, rank == call.root
    return {
        "AllReduce": (one, one), "AllGather": (one, whole), "ReduceScatter": (whole, one), "AlltoAll": (whole, whole),
        "Broadcast": (one, None) if is_root else (None, one), "Reduce": (one, one if is_root else None),
        "Send": (one, None), "Recv": (None, one), "Barrier": (None, None),
    }[call.op_type]  # fmt: skip


def _results(call: Call, given: Sequence[Array], ranks: int) -> Sequence[Array]:
    """For each rank. Halves are reduced in float32 and rounded once."""
    if call.op_type == "AlltoAll":
        return list(np.stack([one.reshape(ranks, -1) for one in given], 1).reshape(ranks, -1))
    if call.reduction:
        with np.errstate(all="ignore"):
            whole = reduce(REDUCTIONS[call.reduction], map(widened, given)).astype(given[0].dtype)
    else:
        whole = np.concatenate(given)
    return np.split(whole, ranks) if call.op_type == "ReduceScatter" else [whole] * ranks


class _Rank:
    """One rank's side of one kind of call. It is what the launch's hooks lead to."""

    def __init__(self, machine: Machine, group: Group, rank: int, call: Call) -> None:
        self.machine, self.group, self.rank, self.call = machine, group, rank, call
        self.foreign = Foreign(self._outputs)
        self._ending: Meeting

    def submitted(self, task: Task) -> None:
        meeting = self.machine.meetings[task] = self.group.enrol(self.rank, self.call, task)
        task.when_over(partial(self._over, task))
        mismatches.on_call(self.machine, meeting, self.rank)

    def arrived(self, task: Task) -> None:
        machine, meeting = self.machine, self.machine.meetings[task]
        meeting.arrived.append(self.rank)
        if self.group.aborted_by:
            fail(machine, meeting, Code.SUSPECT_REMOTE_ERROR, KernelFault(self.group.aborted_by))
        elif task.cancelled:
            machine.engine.set_flag(cast(Flag, task.flag))
        elif meeting.failure:
            fail(machine, meeting, *meeting.failure)
        elif len(meeting.arrived) == len(meeting.ranks) and not meeting.disagrees:
            _begin(machine, meeting)
        elif len(machine.groups) > 1 or self.call.is_pairwise or len(self.group.made) > self.group.size:
            mismatches.on_wait(machine, meeting)

    def ended(self, task: Task) -> None:
        meeting = self._ending = self.machine.meetings[task]
        if meeting.failure:
            task.code, task.payload = meeting.failure
        self.machine.take_effect(task)
        task.launch.idle_at = -1  # A later one may fail.

    def _outputs(self, *_: object) -> list[Array]:
        """All ranks' come from the first task that ends, before any rank has written."""
        meeting = self._ending
        if meeting.results is None:
            tasks = [meeting.tasks[rank] for rank in meeting.ranks]
            given = [execution.arrays_of(self.machine, task)[0] for task in tasks if work_of(task).inputs]
            results = _results(self.call, cast("list[Array]", given), len(tasks)) if given else []
            meeting.results = {
                rank: [result] for rank, result in zip(meeting.ranks, results, strict=False)
                if work_of(meeting.tasks[rank]).outputs
            }  # fmt: skip
        return meeting.results.get(self.rank, [])

    def _over(self, task: Task) -> None:
        machine, meeting, call = self.machine, self.machine.meetings.pop(task), self.call
        if task.status == Status.OK and meeting.started_ns is not None:
            moved = _whole_bytes(call, len(meeting.ranks)) * bus_factor(call.op_type, len(meeting.ranks))
            pair = "_{}to{}".format(*meeting.ranks) if call.is_pairwise else ""
            name = f"{'SendRecv' if pair else call.op_type}_{self.group.id}{pair}_{meeting.number}"
            machine.recording.add(
                "_collective", self.group.devices[self.rank], name, call.op_type, task.start_ns,
                task.end_ns - task.start_ns, None, "p2p" if pair else "collective", str(self.group.id),
                task.end_ns - meeting.started_ns, meeting.started_ns - task.start_ns, 0, round(moved),
            )  # fmt: skip
        elif not meeting.is_over and (meeting.started_ns is not None or task.status == Status.FAILED):
            why = f"rank {self.rank}'s task {task.id} {'failed' if task.status == Status.FAILED else 'was dropped'}"
            fail(machine, meeting, Code.SUSPECT_REMOTE_ERROR, KernelFault(why, follows_task_id=task.id))


def _whole_bytes(call: Call, ranks: int) -> int:
    return Spec(call.dtype, (max(size or 0 for size in _sizes(call, 0, ranks)),)).size_bytes


def _begin(machine: Machine, meeting: Meeting) -> None:
    group, call, meeting.started_ns = meeting.group, meeting.calls[meeting.ranks[0]], machine.engine.now_ns
    for rank, task in meeting.tasks.items():
        try:
            execution.check_addresses(machine, work_of(task))
        except KernelFault as fault:
            return fail(machine, meeting, Code.SYS_DMA, KernelFault(f"on rank {rank}, {fault}"))
    steps = group.steps.get(call)
    if steps is None or call.is_pairwise:
        first = 0 if call.is_pairwise else call.root or 0
        devices = [group.devices[rank] for rank in meeting.ranks[first:] + meeting.ranks[:first]]
        size_bytes = _whole_bytes(call, len(devices))
        steps = group.steps[call] = steps_for(machine.topology, call.op_type, devices, size_bytes, group.algorithm)
    return _step(machine, meeting, steps, 0, {group.devices[rank]: task for rank, task in meeting.tasks.items()})


def _step(machine: Machine, meeting: Meeting, steps: list[Step], index: int, tasks: dict[int, Task]) -> None:
    if meeting.failure:
        return None
    if index == len(steps):
        return _release(machine, meeting)
    end_ns = now_ns = machine.engine.now_ns
    for source, target, size_bytes in steps[index].transfers:
        if machine.options.inject and (spec := machine.breaks_link(source, target, tasks[source])):
            return fail(machine, meeting, Code.LINK_ERROR, link_fault(source, target, spec))
        end_ns = max(end_ns, machine.fabric.carry(source, target, size_bytes, now_ns, tasks[source].id))
    end_ns += ceil(steps[index].reduced_bytes * reduce_ns_per_byte(machine.chip))
    return machine.engine.call_at(end_ns, partial(_step, machine, meeting, steps, index + 1, tasks))


def _release(machine: Machine, meeting: Meeting) -> None:
    """What came before it on any rank is over after it on all."""
    tasks = [meeting.tasks[rank] for rank in meeting.arrived]
    stamps = [stamp for task in tasks if (stamp := task.stream.stamp())]
    seen = reduce(Clock.joined, stamps) if stamps else None
    before = tasks[-1].stream.last_id if tasks else 0
    for task in tasks:
        machine.engine.set_flag(cast(Flag, task.flag), before if before and task is not tasks[-1] else -1, seen)
    if len(meeting.tasks) == len(meeting.ranks) and not meeting.is_over:
        del meeting.group.meetings[meeting.number, *meeting.ranks * meeting.is_pairwise]
        meeting.is_over = True


def fail(machine: Machine, meeting: Meeting, code: int, fault: KernelFault) -> None:
    """Each rank fails: now if it has arrived, and else when it does."""
    meeting.failure = meeting.failure or (code, fault)
    _release(machine, meeting)


def _check(group: Group, rank: int, call: Call) -> None:
    if call.dtype not in EVERY_TYPE or not 0 <= call.elements < 1 << 48:
        raise NpuError(Code.INVALID_PARAM, f"{call.op_type} cannot take {call.elements} elements of {call.dtype}")
    if call.reduction not in (None, *REDUCTIONS):
        raise NpuError(Code.INVALID_PARAM, f"{call.reduction!r} is no reduction. Choose {', '.join(REDUCTIONS)}")
    if call.root is not None and (not 0 <= call.root < group.size or (call.is_pairwise and call.root == rank)):
        raise NpuError(Code.INVALID_PARAM, f"rank {rank} of {group.size} cannot call {call}")


@operation("collectives.submit")
def submit(
    machine: Machine, me: HostThread, group_id: int, rank: int, stream_handle: int, source: Place, target: Place,
    *arguments: object,
) -> None:  # fmt: skip
    group, call, stream = (
        member(machine, group_id, rank),
        Call._make(arguments),
        streams.find(machine, me, stream_handle),
    )
    _check(group, rank, call)
    if stream.context.device.number != group.devices[rank]:
        raise NpuError(
            Code.STREAM_CONTEXT, f"rank {rank} is on device {group.devices[rank]}, but {stream.full_name} is not"
        )
    sides = []
    for place, size in zip((source, target), _sizes(call, rank, group.size), strict=True):
        if size and place.space != "device":
            raise NpuError(Code.INVALID_PARAM, f"{call.op_type} needs device memory, not {place.space} host memory")
        sides.append((Operand(Spec(call.dtype, (size,)), "device", place.address),) if size else ())
    side = machine.front_ends.setdefault((group, rank, call), _Rank(machine, group, rank, call))
    attrs = {"communicator": group_id, "rank": rank, "reduction": call.reduction, "root": call.root}
    inputs, outputs = ([operand.spec for operand in operands] for operands in sides)
    problem = Problem(inputs, {name: value for name, value in attrs.items() if value is not None}, outputs)
    recipe = Recipe("collective", call.op_type, problem, foreign=side.foreign)
    plan = plan_for(machine, side, lambda: (call.op_type, recipe, Cost(None, 0, 1), 0))
    work = work_on(machine, stream.context.device, plan, sides[0], sides[1], action=Action.WAIT)
    work.on_submit, work.on_start, work.on_end, work.is_work = side.submitted, side.arrived, side.ended, True
    streams.submit(machine, me, stream, work, Flag())


@operation("collectives.destroy")
def destroy(machine: Machine, me: HostThread, group_id: int, rank: int) -> None:
    group = member(machine, group_id, rank)
    group.left[rank] = me.call.stack_id
    for meeting in list(group.meetings.values()):
        mismatches.on_call(machine, meeting, None)


@operation("collectives.abort")
def abort(machine: Machine, me: HostThread, group_id: int, why: str) -> None:
    """Let the collectives of this communicator, and of all made after it, fail in place of waiting."""
    for group in [group for group in machine.groups.values() if group.id >= group_id]:
        group.aborted_by = why
        for meeting in list(group.meetings.values()):
            fail(machine, meeting, Code.SUSPECT_REMOTE_ERROR, KernelFault(why))
