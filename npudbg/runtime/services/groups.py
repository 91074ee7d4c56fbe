"""A framework's process groups: how their ranks find one communicator, and what their watchdogs hear."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from npudbg._core.engine import Status, Task
from npudbg.runtime.ops import collectives, memory, streams
from npudbg.runtime.ops.collectives import Pieces
from npudbg.runtime.state.communicators import CollectiveCall, Communicator, Communicators, Comparison, Replica
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread, Process
from npudbg.runtime.state.remote import in_engine
from npudbg.runtime.state.work import FaultLog

_BUFFERS = "hccl"


class Membership(NamedTuple):
    """One rank's place in a group. `job` tells apart groups of one name: in other jobs, or made again."""

    job: str
    name: str
    title: str
    job_ranks: tuple[int, ...]
    rank: int


class Failure(NamedTuple):
    record_id: int
    code: int
    waited_ns: int
    cause: str


class Progress(NamedTuple):
    """How long after its call a task started and ended, if it has."""

    started_ns: int | None
    ended_ns: int | None


class _Latest(dict[tuple[object, ...], Communicator]):
    """The latest communicator of each job and group."""


class _Watched:
    """What a process's watchdog follows. A trace holds no code, so none of this passes through an operation."""

    def __init__(self) -> None:
        self.on_failure: Callable[[Failure], object] | None = None
        self.most_kept = 0
        self.tasks: OrderedDict[int, Task] = OrderedDict()


def _is_of_an_earlier_start(group: Communicator, process: Process) -> bool:
    """Whether a rank had ended before this process began, as when a launcher starts its job again."""
    ends_ns = [other.row.end_ns for other in group.processes.values() if other.row.end_ns is not None]
    return any(end_ns <= (process.row.start_ns or 0) for end_ns in ends_ns)


def join(me: HostThread, member: Membership, device: int, buffer_bytes: int) -> tuple[int, int]:
    """Join the group's communicator, which the first rank makes. Return its id, and the address of its buffers."""
    latest = me.cluster.part(_Latest)
    key = member.job, member.name, member.job_ranks
    group = latest.get(key)
    if group is None or member.rank in group.devices or _is_of_an_earlier_start(group, me.process):
        group = latest[key] = me.cluster.part(Communicators).by_id[collectives.create(me, None)]
        collectives.describe(me, group.id, member.title, member.job_ranks)
    collectives.join(me, group.id, len(member.job_ranks), member.rank, device)
    if not buffer_bytes:
        return group.id, 0
    address = memory.allocate_in(me, _BUFFERS, buffer_bytes)
    me.cluster.observer.taken_over(me.require_context().device.allocations[address])
    return group.id, address


def leave(me: HostThread, group_id: int, rank: int, buffers: int) -> None:
    collectives.destroy(me, group_id, rank)
    if buffers:
        memory.free(me, Place("device", buffers), _BUFFERS)


def watch(me: HostThread, on_failure: Callable[[Failure], object], most_kept: int) -> None:
    watched = me.process.part(_Watched)
    watched.on_failure = on_failure
    watched.most_kept = most_kept


def _over(me: HostThread, task: Task, record_id: int) -> None:
    on_failure = me.process.part(_Watched).on_failure
    if task.status == Status.FAILED and on_failure:
        faults = me.process.part(FaultLog).unreported.get(task.stream.id, ())
        cause = next((fault.message for fault in faults if fault.task is task), str(task.payload))
        failure = Failure(record_id, int(task.code), task.end_ns - task.submit_ns, cause)
        me.process.deferred.append(partial(on_failure, failure))


def queue(
    me: HostThread, ids: tuple[int, int, int], sources: Pieces, targets: Pieces, call: CollectiveCall, record_id: int
) -> None:
    """Queue a collective for the watchdog to follow. `ids` are the communicator's, the rank and the stream's handle."""
    collectives.submit_pieces(me, *ids, sources, targets, *call)
    stream = streams.find(me, ids[2])
    if stream.capture is None and (task := stream.tail()):
        task.when_over(partial(_over, me, task, record_id))
        watched = me.process.part(_Watched)
        watched.tasks[record_id] = task
        if len(watched.tasks) > watched.most_kept:
            watched.tasks.popitem(last=False)


def progress(me: HostThread) -> dict[int, Progress]:
    """Return how far each of the latest collectives is, by its record."""
    return {
        record_id: Progress(
            task.start_ns - task.submit_ns if task.start_ns >= 0 and task.status != Status.DROPPED else None,
            task.end_ns - task.submit_ns if task.status == Status.OK else None,
        )
        for record_id, task in me.process.part(_Watched).tasks.items()
    }


def mark(me: HostThread, addresses: list[int], stream_handle: int) -> list[tuple[int, int]]:
    """Mark blocks as used by a group's stream. Return the address and the id of each allocation, for `unmark`."""
    share = me.require_context().share
    found = [one for one in map(share.allocation_from, addresses) if one and one.source is share.main]
    for allocation in found:
        memory.record_stream(me, Place("device", allocation.address), stream_handle)
    return [(allocation.address, allocation.id) for allocation in found]


def unmark(me: HostThread, marks: list[tuple[int, int]], stream_handle: int, also_freed: bool) -> None:
    share = me.require_context().share
    for address, allocation_id in marks:
        freed = (allocation for allocation, _ in share.deferred if also_freed)
        if any(one and one.id == allocation_id for one in (share.allocation_from(address), *freed)):
            memory.erase_stream(me, address, stream_handle)


@in_engine
def compare_replicas(
    me: HostThread,
    ids: tuple[int, int, int],
    kind: str,
    moment: str,
    stack_id: int,
    replicas: dict[tuple[int, int], Replica],
) -> None:
    """Have the checks compare these weights with the other ranks', once the stream has done what it has queued."""
    group_id, rank, stream_handle = ids
    group = me.cluster.part(Communicators).by_id[group_id]
    comparison = Comparison(group, rank, kind, moment, stack_id, replicas)
    me.cluster.observer.replicas_should_agree(comparison, streams.find(me, stream_handle))
