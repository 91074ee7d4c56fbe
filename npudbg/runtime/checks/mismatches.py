"""Ranks whose collective calls do not agree, shown side by side at their first difference."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from npudbg._core.engine import Task
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.communicators import CollectiveInstance, Communicator, Communicators
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.objects import Stream
from npudbg.trace.rows import Site

_MOST_SITES = 8


class _Doing(NamedTuple):
    """What a rank does at a collective, and where."""

    text: str
    stack_id: int | None


def ranks_text(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if len(ranks) > 2 and list(ranks) == list(range(ranks[0], ranks[-1] + 1)):
        return f"ranks {ranks[0]}–{ranks[-1]}"
    return f"ranks {', '.join(map(str, ranks))}"


def waits_for(cluster: Cluster, task: Task) -> tuple[str, Stream | None]:
    """Return why a collective's task stands still, and the stream that holds it up."""
    instance = cluster.part(Communicators).instance_of.get(task)
    if instance is None or instance.disagrees:
        return "the ranks' calls do not agree", None
    late = [rank for rank in instance.ranks if rank not in instance.arrived]
    behind = next((instance.tasks[rank].stream for rank in late if rank in instance.tasks), None)
    return f"{instance.title} waits for {ranks_text(late)}", cast("Stream | None", behind)


class Mismatches:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._communicators = cluster.part(Communicators)
        self._first: dict[Communicator, CollectiveInstance] = {}
        """Each communicator's first mismatch. Only that is told, since the later ones follow from it."""

    def on_change(self, instance: CollectiveInstance) -> None:
        if instance.disagrees:
            first, *others = instance.calls.values()
            words = dict.fromkeys(word for call in others for word in call.differences(first))
            advice = "Make every rank call the same collectives in the same order, with equal counts and types."
            self._tell(instance, f"the ranks differ in {' and '.join(words)}", advice, sorted(instance.calls))
        elif any(gone in instance.ranks and gone not in instance.calls for gone in instance.communicator.left):
            self._tell_absent(instance)
        elif instance.arrived and len(instance.calls) == len(instance.ranks):
            self._look_for_cycle(instance)

    def on_wait(self, instance: CollectiveInstance) -> None:
        communicator = instance.communicator
        has_pairs = instance.is_pairwise or len(communicator.calls_made) > communicator.size
        if has_pairs or len(self._communicators.by_id) > 1:  # Otherwise all collectives are in one order.
            self._look_for_cycle(instance)

    def on_standstill(self) -> None:
        """Report a collective that lacks a call, since no more calls will come."""
        everything = (one for group in self._communicators.by_id.values() for one in group.instances.values())
        waiting = [instance for instance in everything if instance.arrived]
        for instance in sorted(waiting, key=lambda instance: min(task.id for task in instance.tasks.values())):
            joined = instance.communicator.devices
            devices = [self._cluster.devices[joined[rank]] for rank in instance.ranks if rank in joined]
            is_explained = bool(self._first) or any(device.broken_by for device in devices)
            if len(instance.calls) < len(instance.ranks) and not is_explained:
                self._tell_absent(instance)

    def _instance_of(self, task: Task | None) -> CollectiveInstance | None:
        return self._communicators.instance_of.get(task) if task else None

    def _look_for_cycle(self, instance: CollectiveInstance) -> None:
        """Look for a ring of collectives, each of which has a rank's task queued behind the next."""
        visited = set()
        frontier = [instance]
        while frontier:
            here = frontier.pop()
            heads = {task.stream.head() for task in here.tasks.values() if task.start_ns < 0}
            for other in filter(None, map(self._instance_of, heads - set(here.tasks.values()))):
                if other is instance:
                    advice = "Queue the collectives in one order on all ranks. Let one side of each pair receive first."
                    self._tell(instance, "the ranks differ in order", advice, instance.ranks)
                    return
                if other not in visited and other.started_ns is None:
                    frontier.append(other)
                visited.add(other)

    def _tell_absent(self, instance: CollectiveInstance) -> None:
        if instance.failure or instance.communicator.aborted_by:
            return
        missing = [rank for rank in instance.ranks if rank not in instance.calls]
        what = f"{ranks_text(missing)} never {'calls' if len(missing) == 1 else 'call'}"
        advice = "Make every rank reach this call: look for a branch, an early return or a loop of another length."
        self._tell(instance, what, advice, instance.ranks)

    def _doing_instead(self, communicator: Communicator, rank: int) -> _Doing:
        """Describe a rank that has not made the call."""
        if rank in communicator.left:
            return _Doing("no call: it destroys its communicator", communicator.left[rank])
        if rank not in communicator.devices:
            return _Doing("no call: it has not joined the communicator", None)
        for stream in self._cluster.streams.values():
            head = stream.head() if stream.context.device.number == communicator.devices[rank] else None
            if head and (other := self._instance_of(head)):
                return _Doing(f"no call: it waits in {other.call_of(head)}, {other.title}", head.stack_id)
        return _Doing("no call", None)

    def _doing(self, instance: CollectiveInstance, rank: int) -> _Doing:
        if rank not in instance.calls:
            return self._doing_instead(instance.communicator, rank)
        task = instance.tasks[rank]
        call = instance.calls[rank]
        head = task.stream.head()
        if not instance.disagrees and head and head is not task and (other := self._instance_of(head)):
            return _Doing(f"first {other.call_of(head)}, {other.title}, and only then {call}", head.stack_id)
        return _Doing(str(call), task.stack_id)

    def _tell(self, instance: CollectiveInstance, what: str, advice: str, ranks_shown: Sequence[int]) -> None:
        communicator = instance.communicator
        if self._first.setdefault(communicator, instance) is not instance:
            return
        alike: dict[_Doing, list[int]] = {}
        for rank in ranks_shown:
            alike.setdefault(self._doing(instance, rank), []).append(rank)
        width = max(len(ranks_text(ranks)) for ranks in alike.values())
        lines = [f"At {instance.title}, {what}:"]
        sites = []
        for doing, ranks in alike.items():
            line = f"  {ranks_text(ranks):<{width}}  {doing.text}"
            if doing.stack_id:
                line += f", at {at(doing.stack_id)}"
                task = instance.tasks.get(ranks[0])
                numbers = ranks_text(ranks).partition(" ")[2]
                sites.append(Site("rank", doing.stack_id, numbers, task.id if task else None))
            lines.append(line)
        findings = self._cluster.findings
        key = "collective-mismatch", communicator
        if finding := findings.known.get(key) or findings.first(*key):
            finding.tell("\n".join(lines), advice, sites[:_MOST_SITES])
