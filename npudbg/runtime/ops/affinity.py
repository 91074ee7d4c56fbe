"""Choices by affinity that need no placement of work: devices for ranks, and the next task for some cores."""

import json
from collections.abc import Mapping, Sequence
from typing import cast

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import HostThread, Stream
from npudbg.runtime.state.work import work_of

_MOST_OVERTAKINGS = 8


def record(
    machine: Machine,
    task_id: int | None,
    subject: str,
    chosen: str,
    reason: str,
    costs: Mapping[str, Mapping[str, float]],
) -> None:
    """`costs` has the terms of each candidate's cost."""
    decision_id = machine.recording.add("_decision", machine.engine.now_ns, task_id, subject, chosen, reason)
    for position, (name, terms) in enumerate(costs.items()):
        machine.recording.row("_candidate", decision_id, position, name, json.dumps(terms))


def devices_for(machine: Machine, me: HostThread, numa_nodes: Sequence[int]) -> list[int]:
    """Nearest pairs first, so that a rank with no near device left does not take another's."""
    topology, chosen = machine.topology, cast("dict[int, int]", {})
    if len(numa_nodes) > topology.devices or not all(0 <= node < topology.numa_nodes for node in numa_nodes):
        has = f"{topology.devices} devices and {topology.numa_nodes} NUMA nodes"
        raise NpuError(Code.INVALID_PARAM, f"ranks on the nodes {list(numa_nodes)} do not fit a run with {has}")
    distances = [[topology.numa_distance(node, device) for device in range(topology.devices)] for node in numa_nodes]
    for _, rank, device in sorted((far, rank, at) for rank, row in enumerate(distances) for at, far in enumerate(row)):
        if rank not in chosen and device not in chosen.values():
            free = {
                f"device {at}": {"numa_distance": far}
                for at, far in enumerate(distances[rank])
                if at not in chosen.values()
            }
            record(machine, None, f"rank {rank}", f"device {device}", f"nearest to NUMA node {numa_nodes[rank]}", free)
            chosen[rank] = device
    return [chosen[rank] for rank in range(len(numa_nodes))]


class _Preference:
    """Among tasks of the first one's priority, one that reads what the last task on these cores wrote."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._overtakings = machine, 0

    def __call__(self, waiting: list[Task], last: Task | None) -> int:
        equals = [task for task in waiting if task.stream.priority == waiting[0].stream.priority]
        may_choose = last is not None and last.end_ns == self._machine.engine.now_ns
        shared = [_shared_bytes(last, task) for task in equals] if last and may_choose else [0]
        best = shared.index(max(shared)) if self._overtakings < _MOST_OVERTAKINGS else 0
        if last and may_choose:
            self._overtakings = self._overtakings + 1 if best else 0
        if last and best:
            costs = {f"task {t.id}": {"bytes_from_last_task": n} for t, n in zip(equals, shared, strict=True)}
            reason = f"it reads what task {last.id} has just written, so it went before task {waiting[0].id}"
            record(self._machine, equals[best].id, "order", f"task {equals[best].id}", reason, costs)
        return best


def _shared_bytes(writer: Task, reader: Task) -> int:
    if not cast(Stream, reader.stream).context.prefers_dependents:
        return 0
    pairs = (
        (one.address, one.size_bytes, other.address, other.size_bytes)
        for one in work_of(writer).outputs
        for other in work_of(reader).inputs
        if other and other.address and one.address
    )
    return sum(max(min(a + m, b + n) - max(a, b), 0) for a, m, b, n in pairs)


@operation("affinity.prefer_dependents")
def prefer_dependents(machine: Machine, me: HostThread) -> None:
    context = machine.context_of(me)
    context.prefers_dependents = True
    for name, resource in context.device.resources.items():
        if name in ("cube", "vector") and resource.choose is None:
            resource.choose = _Preference(machine)
