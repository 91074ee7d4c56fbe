"""Collectives on the devices: each rank's task waits at the head of its stream, the steps run, and all end together."""

from functools import partial, reduce
from math import ceil
from typing import cast

from npudbg._core.clocks import Clock
from npudbg._core.engine import Flag, Status, Task
from npudbg.chips.algorithms import Step, as_one_device_sees, bus_factor, steps_for, uneven_exchange
from npudbg.chips.cost import reduce_ns_per_byte
from npudbg.diagnosis.codes import Code
from npudbg.kernels.operator import Foreign, KernelFault
from npudbg.kernels.tensors import Array, Spec
from npudbg.runtime.device.collective_values import results_of
from npudbg.runtime.device.execution import executor_of
from npudbg.runtime.device.injection import injector_of
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.communicators import (
    INIT,
    CollectiveCall,
    CollectiveInstance,
    Communicator,
    Communicators,
    ended_members,
)
from npudbg.runtime.state.operands import check_addresses
from npudbg.runtime.state.work import work_of
from npudbg.text import duration
from npudbg.trace import records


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
        elif ended_members(cluster.processes, instance):
            fail_for_ended(cluster, instance)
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
            instance.results = results_of(self._cluster, instance)
        return instance.results[self._rank]

    def _over(self, task: Task) -> None:
        instance = self._instance_of.pop(task)
        if task.status == Status.OK and instance.started_ns is not None:
            self._write(instance, task, instance.started_ns)
        elif not instance.is_over and (instance.started_ns is not None or task.status == Status.FAILED):
            fate = "failed" if task.status == Status.FAILED else "was dropped"
            [rank] = self._communicator.known_as([self._rank])
            fault = KernelFault(f"rank {rank}'s task {task.id} {fate}", follows_task_id=task.id)
            fail(self._cluster, instance, Code.SUSPECT_REMOTE_ERROR, fault)

    def _write(self, instance: CollectiveInstance, task: Task, started_ns: int) -> None:
        call = self._call
        communicator = self._communicator
        ranks = instance.ranks if call.is_pairwise else range(communicator.size)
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
            size_bytes=round(_whole_bytes(call, len(ranks)) * bus_factor(call.op_type.removesuffix("V"), len(ranks))),
        )
        self._cluster.recording.write(row)


def _whole_bytes(call: CollectiveCall, ranks: int) -> int:
    """Return the size of a rank's larger buffer. Parts that differ take as long as if all were the largest."""
    if call.op_type in ("AllGatherV", "ReduceScatterV"):
        elements = max(call.counts) * ranks
    else:
        elements = max(call.sizes(0 if call.is_pairwise else call.root or 0, ranks))
    return Spec(call.dtype, (elements,)).size_bytes


def _steps(cluster: Cluster, instance: CollectiveInstance) -> list[Step]:
    communicator = instance.communicator
    call = instance.calls[instance.ranks[0]]
    if call in communicator.steps:
        return communicator.steps[call]
    if communicator.has_twins:
        devices = list(communicator.job_ranks)
        devices[instance.ranks[0]] = communicator.devices[instance.ranks[0]]
    else:
        devices = [communicator.devices[rank] for rank in instance.ranks]
    if call.op_type == "AlltoAllV":
        item_bytes = Spec(call.dtype, (1,)).size_bytes
        calls = [instance.calls.get(rank, call) for rank in range(len(devices))]
        steps = uneven_exchange(devices, [[count * item_bytes for count in one.counts] for one in calls])
    else:
        first = 0 if call.is_pairwise else call.root or 0
        op_type = "Barrier" if call.op_type == INIT else call.op_type.removesuffix("V")
        from_root = devices[first:] + devices[:first]
        steps = steps_for(
            cluster.topology, op_type, from_root, _whole_bytes(call, len(devices)), communicator.algorithm
        )
    if start_ns := cluster.topology.server.collective_start_ns:
        steps = [Step([], least_ns=start_ns), *steps]
    if communicator.has_twins:
        steps = as_one_device_sees(cluster.topology, steps, devices[instance.ranks[0]])
    if not (call.is_pairwise or call.counts):
        communicator.steps[call] = steps
    return steps


def _protocol_ns(cluster: Cluster, instance: CollectiveInstance) -> int:
    """Return the time that such a collective has been measured to take on such servers, or 0."""
    communicator = instance.communicator
    call = instance.calls[instance.ranks[0]]
    ranks = len(communicator.job_ranks) if communicator.has_twins else len(instance.ranks)
    for protocol in cluster.topology.server.protocols:
        if protocol.op_type == call.op_type and communicator.algorithm is None and ranks > 1:
            return protocol.time_ns(ranks, _whole_bytes(call, ranks) * bus_factor(call.op_type, ranks))
    return 0


def _has_waited_too_long(cluster: Cluster, instance: CollectiveInstance) -> bool:
    """Fail the collective, if the rank that has just arrived comes after another's limit."""
    communicator = instance.communicator
    for rank, task in instance.tasks.items():
        limit_ns = communicator.limits_ns.get(rank)
        if limit_ns and rank in instance.arrived[:-1] and cluster.engine.now_ns - task.submit_ns > limit_ns:
            waiting, late = communicator.known_as((rank, instance.arrived[-1]))
            waited = duration(cluster.engine.now_ns - task.submit_ns)
            why = f"rank {waiting} waited {waited} for rank {late}, and its limit is {duration(limit_ns)}"
            fail(cluster, instance, Code.FFTS_PLUS_TIMEOUT, KernelFault(why, late_rank=late))
            return True
    return False


def time_out_hung(cluster: Cluster) -> bool:
    """At a standstill, fail the waiting collectives of programs that act on timeouts. Return whether there were any."""
    groups = [group for group in cluster.part(Communicators).by_id.values() if group.wants_timeouts]
    hung = [one for group in groups for one in group.instances.values() if one.arrived and not one.failure]
    if hung:
        cluster.observer.standstill()
    for instance in hung:
        fault = KernelFault(f"{instance.title} could never end, so its time limit was not waited for", hung=True)
        fail(cluster, instance, Code.FFTS_PLUS_TIMEOUT, fault)
    return bool(hung)


def _begin(cluster: Cluster, instance: CollectiveInstance) -> None:
    communicator = instance.communicator
    if communicator.limits_ns and _has_waited_too_long(cluster, instance):
        return
    instance.started_ns = cluster.engine.now_ns
    for rank, task in instance.tasks.items():
        try:
            check_addresses(cluster, work_of(task))
        except KernelFault as fault:
            fail(cluster, instance, Code.SYS_DMA, KernelFault(f"on rank {rank}, {fault}"))
            return
    tasks = {communicator.devices[rank]: task for rank, task in instance.tasks.items()}
    _run_step(cluster, instance, _steps(cluster, instance), 0, tasks)


def _run_step(
    cluster: Cluster, instance: CollectiveInstance, steps: list[Step], index: int, tasks: dict[int, Task]
) -> None:
    """Put one step's transfers on the links, and have the engine come back for the next. `tasks` is by device."""
    if instance.failure:
        return
    now_ns = cluster.engine.now_ns
    if index == len(steps):
        earliest_ns = (instance.started_ns or 0) + _protocol_ns(cluster, instance)
        if now_ns < earliest_ns:
            cluster.engine.call_at(earliest_ns, partial(_run_step, cluster, instance, steps, index, tasks))
        else:
            _release(cluster, instance)
        return
    injector = injector_of(cluster)
    end_ns = now_ns + steps[index].least_ns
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


def fail_for_ended(cluster: Cluster, instance: CollectiveInstance) -> None:
    """Fail a collective that needs a process which has ended. A card's ranks would first wait for their timeout."""
    first = min(ended_members(cluster.processes, instance).values(), key=lambda process: process.row.end_ns or 0)
    fault = KernelFault(f"{first.title} {first.ending}", ended_process=first.id)
    fail(cluster, instance, Code.SUSPECT_REMOTE_ERROR, fault)


def fail(cluster: Cluster, instance: CollectiveInstance, code: int, fault: KernelFault) -> None:
    """Make every rank's task fail: now if it has arrived, and otherwise when it does."""
    instance.failure = instance.failure or (code, fault)
    _release(cluster, instance)
