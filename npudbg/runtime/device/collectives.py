"""Collectives on the devices: each rank's task waits at the head of its stream, the steps run, and all end together."""

from collections.abc import Sequence
from functools import partial, reduce
from math import ceil
from typing import cast

import numpy as np

from npudbg._core.clocks import Clock
from npudbg._core.engine import Flag, Status, Task
from npudbg.chips.algorithms import Step, bus_factor, steps_for
from npudbg.chips.cost import reduce_ns_per_byte
from npudbg.diagnosis.codes import Code
from npudbg.kernels.operator import Foreign, KernelFault
from npudbg.kernels.tensors import Array, Spec, widened
from npudbg.runtime.device.execution import executor_of
from npudbg.runtime.device.injection import injector_of
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.communicators import CollectiveCall, CollectiveInstance, Communicator, Communicators
from npudbg.runtime.state.operands import arrays_of, check_addresses
from npudbg.runtime.state.work import work_of
from npudbg.trace import records

REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


class RankSide:
    """One rank's side of one kind of call. The hooks of that call's launch lead here."""

    def __init__(self, cluster: Cluster, communicator: Communicator, rank: int, call: CollectiveCall) -> None:
        self._cluster = cluster
        self._communicator = communicator
        self._rank = rank
        self._call = call
        self._instance_of = cluster.part(Communicators).instance_of
        self._ending: CollectiveInstance
        self.kernel = Foreign(self._outputs)

    def submitted(self, task: Task) -> None:
        instance = self._instance_of[task] = self._communicator.add_call(self._rank, self._call, task)
        task.when_over(partial(self._over, task))
        self._cluster.observer.collective_changed(instance)

    def arrived(self, task: Task) -> None:
        """The task has reached the head of its stream. The last rank to arrive starts the collective."""
        cluster = self._cluster
        instance = self._instance_of[task]
        instance.arrived.append(self._rank)
        if self._communicator.aborted_by:
            fail(cluster, instance, Code.SUSPECT_REMOTE_ERROR, KernelFault(self._communicator.aborted_by))
        elif task.cancelled:
            cluster.engine.set_flag(cast(Flag, task.flag))
        elif instance.failure:
            fail(cluster, instance, *instance.failure)
        elif len(instance.arrived) == len(instance.ranks) and not instance.disagrees:
            _begin(cluster, instance)
        else:
            cluster.observer.collective_waits(instance)

    def ended(self, task: Task) -> None:
        instance = self._ending = self._instance_of[task]
        if instance.failure:
            task.code, task.payload = instance.failure
        executor_of(self._cluster).take_effect(task)
        task.launch.idle_at = -1  # The launch's next task may fail, so this hook must run for it too.

    def _outputs(self, *_: object) -> list[Array]:
        """Return this rank's outputs. The first task to end computes those of all ranks, before any is written."""
        instance = self._ending
        if instance.results is None:
            tasks = [instance.tasks[rank] for rank in instance.ranks]
            given = [arrays_of(self._cluster, task)[0] for task in tasks if work_of(task).inputs]
            results = _results(self._call, cast("list[Array]", given), len(tasks)) if given else []
            instance.results = {
                rank: [result]
                for rank, result in zip(instance.ranks, results, strict=False)
                if work_of(instance.tasks[rank]).outputs
            }
        return instance.results.get(self._rank, [])

    def _over(self, task: Task) -> None:
        instance = self._instance_of.pop(task)
        if task.status == Status.OK and instance.started_ns is not None:
            self._write(instance, task, instance.started_ns)
        elif not instance.is_over and (instance.started_ns is not None or task.status == Status.FAILED):
            fate = "failed" if task.status == Status.FAILED else "was dropped"
            fault = KernelFault(f"rank {self._rank}'s task {task.id} {fate}", follows_task_id=task.id)
            fail(self._cluster, instance, Code.SUSPECT_REMOTE_ERROR, fault)

    def _write(self, instance: CollectiveInstance, task: Task, started_ns: int) -> None:
        call = self._call
        communicator = self._communicator
        ranks = instance.ranks
        if call.is_pairwise:
            name = f"SendRecv_{communicator.id}_{ranks[0]}to{ranks[1]}_{instance.number}"
        else:
            name = f"{call.op_type}_{communicator.id}_{instance.number}"
        row = records.Collective(
            id=self._cluster.recording.next_id(records.Collective),
            device=communicator.devices[self._rank],
            name=name,
            op_type=call.op_type,
            start_ns=task.start_ns,
            dur_ns=task.end_ns - task.start_ns,
            step=None,
            kind="p2p" if call.is_pairwise else "collective",
            group=str(communicator.id),
            transit_ns=task.end_ns - started_ns,
            wait_ns=started_ns - task.start_ns,
            idle_ns=0,
            size_bytes=round(_whole_bytes(call, len(ranks)) * bus_factor(call.op_type, len(ranks))),
        )
        self._cluster.recording.write(row)


def _results(call: CollectiveCall, given: Sequence[Array], ranks: int) -> Sequence[Array]:
    """Return the result of each rank. Half-precision values are reduced in float32 and rounded once."""
    if call.op_type == "AlltoAll":
        return list(np.stack([one.reshape(ranks, -1) for one in given], 1).reshape(ranks, -1))
    if call.reduction:
        with np.errstate(all="ignore"):
            whole = reduce(REDUCTIONS[call.reduction], map(widened, given)).astype(given[0].dtype)
    else:
        whole = np.concatenate(given)
    return np.split(whole, ranks) if call.op_type == "ReduceScatter" else [whole] * ranks


def _whole_bytes(call: CollectiveCall, ranks: int) -> int:
    """Return the size of a rank's larger buffer."""
    elements = max(size or 0 for size in call.sizes(0, ranks))
    return Spec(call.dtype, (elements,)).size_bytes


def _begin(cluster: Cluster, instance: CollectiveInstance) -> None:
    communicator = instance.communicator
    call = instance.calls[instance.ranks[0]]
    instance.started_ns = cluster.engine.now_ns
    for rank, task in instance.tasks.items():
        try:
            check_addresses(cluster, work_of(task))
        except KernelFault as fault:
            fail(cluster, instance, Code.SYS_DMA, KernelFault(f"on rank {rank}, {fault}"))
            return
    steps = communicator.steps.get(call)
    if steps is None or call.is_pairwise:
        first = 0 if call.is_pairwise else call.root or 0
        devices = [communicator.devices[rank] for rank in instance.ranks[first:] + instance.ranks[:first]]
        size_bytes = _whole_bytes(call, len(devices))
        steps = steps_for(cluster.topology, call.op_type, devices, size_bytes, communicator.algorithm)
        communicator.steps[call] = steps
    tasks = {communicator.devices[rank]: task for rank, task in instance.tasks.items()}
    _run_step(cluster, instance, steps, 0, tasks)


def _run_step(
    cluster: Cluster, instance: CollectiveInstance, steps: list[Step], index: int, tasks: dict[int, Task]
) -> None:
    """Put one step's transfers on the links, and have the engine come back for the next. `tasks` is by device."""
    if instance.failure:
        return
    if index == len(steps):
        _release(cluster, instance)
        return
    injector = injector_of(cluster)
    now_ns = cluster.engine.now_ns
    end_ns = now_ns
    for source, target, size_bytes in steps[index].transfers:
        if fault := injector.link_fault(source, target, tasks[source]):
            fail(cluster, instance, Code.LINK_ERROR, fault)
            return
        end_ns = max(end_ns, cluster.fabric.carry(source, target, size_bytes, now_ns, tasks[source].id))
    end_ns += ceil(steps[index].reduced_bytes * reduce_ns_per_byte(cluster.chip))
    cluster.engine.call_at(end_ns, partial(_run_step, cluster, instance, steps, index + 1, tasks))


def _release(cluster: Cluster, instance: CollectiveInstance) -> None:
    """Let the tasks that have arrived end. What came before the collective on any rank is then over on all."""
    tasks = [instance.tasks[rank] for rank in instance.arrived]
    stamps = [stamp for task in tasks if (stamp := task.stream.stamp())]
    seen = reduce(Clock.joined, stamps) if stamps else None
    for task in tasks:
        # The cause of a rank's wait is the task that held up the last rank to arrive.
        held_up_by = tasks[-1].stream.last_id
        cause_id = held_up_by if held_up_by and task is not tasks[-1] else -1
        cluster.engine.set_flag(cast(Flag, task.flag), cause_id, seen)
    if len(instance.tasks) == len(instance.ranks) and not instance.is_over:
        del instance.communicator.instances[instance.key]
        instance.is_over = True


def fail(cluster: Cluster, instance: CollectiveInstance, code: int, fault: KernelFault) -> None:
    """Make every rank's task fail: now if it has arrived, and otherwise when it does."""
    instance.failure = instance.failure or (code, fault)
    _release(cluster, instance)
