"""Choices by affinity that need no placement of work: devices for ranks, and the next task for some cores."""

import json
from collections.abc import Mapping, Sequence

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import work_of
from npudbg.trace import records

_MOST_OVERTAKINGS = 8


def record_decision(
    cluster: Cluster,
    task_id: int | None,
    subject: str,
    chosen: str,
    reason: str,
    costs: Mapping[str, Mapping[str, float]],
) -> None:
    """Record a choice. `costs` has the terms of each candidate's cost."""
    recording = cluster.recording
    decision_id = recording.next_id(records.Decision)
    recording.write(records.Decision(decision_id, cluster.engine.now_ns, task_id, subject, chosen, reason))
    for position, (name, terms) in enumerate(costs.items()):
        recording.write(records.Candidate(decision_id, position, name, json.dumps(terms)))


def devices_for(me: HostThread, numa_nodes: Sequence[int]) -> list[int]:
    """Return a device for each rank, near its NUMA node.

    The nearest pairs are matched first, so that a rank with no near device left does not take another's.
    """
    topology = me.cluster.topology
    visible = [share.device.number for share in me.process.visible]
    if len(numa_nodes) > len(visible) or not all(0 <= node < topology.numa_nodes for node in numa_nodes):
        has = f"{len(visible)} devices and {topology.numa_nodes} NUMA nodes"
        raise NpuError(Code.INVALID_PARAM, f"ranks on the nodes {list(numa_nodes)} do not fit a run with {has}")
    distances = [[topology.numa_distance(node, device) for device in visible] for node in numa_nodes]
    pairs = [(far, rank, device) for rank, row in enumerate(distances) for device, far in enumerate(row)]
    chosen: dict[int, int] = {}
    for _, rank, device in sorted(pairs):
        if rank not in chosen and device not in chosen.values():
            free = {
                f"device {number}": {"numa_distance": far}
                for number, far in enumerate(distances[rank])
                if number not in chosen.values()
            }
            reason = f"nearest to NUMA node {numa_nodes[rank]}"
            record_decision(me.cluster, None, f"rank {rank}", f"device {device}", reason, free)
            chosen[rank] = device
    return [chosen[rank] for rank in range(len(numa_nodes))]


class _Preference:
    """Chooses, among the waiting tasks of the highest priority, one that reads what the last task wrote."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._overtakings = 0

    def __call__(self, waiting: list[Task], last: Task | None) -> int:
        if last is None or last.end_ns != self._cluster.engine.now_ns:
            return 0
        equals = [task for task in waiting if task.stream.priority == waiting[0].stream.priority]
        shared = [_shared_bytes(last, task) for task in equals]
        best = shared.index(max(shared)) if self._overtakings < _MOST_OVERTAKINGS else 0
        if best == 0:
            self._overtakings = 0
            return 0
        self._overtakings += 1
        costs = {f"task {task.id}": {"bytes_from_last_task": count} for task, count in zip(equals, shared, strict=True)}
        reason = f"it reads what task {last.id} has just written, so it went before task {waiting[0].id}"
        record_decision(self._cluster, equals[best].id, "order", f"task {equals[best].id}", reason, costs)
        return best


def _shared_bytes(writer: Task, reader: Task) -> int:
    """Return how many bytes the one task reads of those that the other wrote."""
    if not reader.stream.context.prefers_dependents:
        return 0
    total = 0
    for written in work_of(writer).outputs:
        for read in work_of(reader).inputs:
            if read and read.address and written.address:
                stop = min(written.address + written.size_bytes, read.address + read.size_bytes)
                total += max(stop - max(written.address, read.address), 0)
    return total


@operation("affinity.prefer_dependents")
def prefer_dependents(me: HostThread) -> None:
    context = me.require_context()
    context.prefers_dependents = True
    for name, resource in context.device.resources.items():
        if name in ("cube", "vector") and resource.choose is None:
            resource.choose = _Preference(me.cluster)
