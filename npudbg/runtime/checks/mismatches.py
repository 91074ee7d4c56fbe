"""Ranks whose collective calls do not agree, shown side by side at their first difference."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from npudbg._core import engine
from npudbg._core.engine import Action, Task
from npudbg.diagnosis.codes import Code
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.communicators import INIT, CollectiveInstance, Communicator, Communicators, ended_members
from npudbg.runtime.state.findings import Finding, at
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.process import Process
from npudbg.text import ranks_text
from npudbg.trace.processes import FIRST_SIGNAL_STATUS
from npudbg.trace.rows import Site

_MOST_SITES = 16


class _Doing(NamedTuple):
    """What a rank does at a collective, and where."""

    text: str
    stack_id: int | None
    before_line: str = ", at"


def _shown(communicator: Communicator, ranks: Sequence[int]) -> str:
    return ranks_text(communicator.known_as(ranks))


def waits_for(cluster: Cluster, task: Task) -> tuple[str, Stream | None]:
    """Return why a collective's task stands still, and the stream that holds it up."""
    instance = cluster.part(Communicators).instance_of.get(task)
    if instance is None or instance.disagrees:
        return "the ranks' calls do not agree", None
    late = [rank for rank in instance.ranks if rank not in instance.arrived]
    behind = next((instance.tasks[rank].stream for rank in late if rank in instance.tasks), None)
    return f"{instance.title} waits for {_shown(instance.communicator, late)}", cast("Stream | None", behind)


def _cause_of_death(cluster: Cluster, process: Process) -> Finding | None:
    """Return the failed allocation or device fault that a process has died of, if it has died of one."""
    if not process.last_error or (process.row.exit_code or FIRST_SIGNAL_STATUS) >= FIRST_SIGNAL_STATUS:
        return None
    for finding in reversed(cluster.findings.known.values()):
        if process.id in finding.processes:
            if finding.kind == "out-of-memory" and process.last_error == Code.MEMORY_ALLOCATION:
                return finding
            faults = (site for site in finding.sites if site.role == "fault")
            if any(site.text.endswith(f" {process.last_error}") for site in faults):
                return finding
    return None


class Mismatches:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._communicators = cluster.part(Communicators)
        self._first: dict[Communicator, CollectiveInstance] = {}
        """Each communicator's first mismatch. Only that is told, since the later ones follow from it."""
        self._causes: dict[Finding, tuple[str, Sequence[Site]]] = {}
        """The findings that ended a rank, as they stood before the waiting ranks were added."""
        self._out_of_step: dict[Communicator, CollectiveInstance] = {}
        """The first collective that a framework's ranks have called from different lines."""

    def on_change(self, instance: CollectiveInstance) -> None:
        purposes = {call.purpose for call in instance.calls.values() if call.op_type != INIT}
        if instance.disagrees or len(purposes) > 1:
            words = ["operation"] if "operation" in instance.differences else list(instance.differences)
            advice = "Make every rank call the same collectives in the same order, with equal counts and types."
            what = f"the ranks differ in {' and '.join(words or ['operation'])}"
            self._tell(instance, what, advice, sorted(instance.calls))
        elif ended := ended_members(self._cluster.processes, instance):
            self._tell_ended(instance, ended)
        elif any(gone in instance.ranks and gone not in instance.calls for gone in instance.communicator.left):
            self._tell_absent(instance)
        elif len(instance.calls) == len(instance.ranks):
            self._note_lines(instance)
            if instance.arrived:
                self._look_for_cycle(instance, self._head_of)

    def _note_lines(self, instance: CollectiveInstance) -> None:
        """Note calls that match by chance. Barriers and calls with a root are often written once for each role."""
        call = instance.calls[instance.ranks[0]]
        is_symmetric = call.root is None and not call.purpose
        if (
            instance.communicator.title
            and is_symmetric
            and len({task.stack_id for task in instance.tasks.values()}) > 1
        ):
            self._out_of_step.setdefault(instance.communicator, instance)

    def on_wait(self, instance: CollectiveInstance) -> None:
        communicator = instance.communicator
        has_pairs = instance.is_pairwise or len(communicator.calls_made) > communicator.size
        if has_pairs or len(self._communicators.by_id) > 1:  # Otherwise all collectives are in one order.
            self._look_for_cycle(instance, self._head_of)

    def on_standstill(self) -> None:
        """Report a collective that lacks a call, since no more calls will come, or that waits for itself."""
        everything = (one for group in self._communicators.by_id.values() for one in group.instances.values())
        waiting = [instance for instance in everything if instance.arrived]
        for instance in sorted(waiting, key=lambda instance: min(task.id for task in instance.tasks.values())):
            joined = instance.communicator.devices
            devices = [self._cluster.devices[joined[rank]] for rank in instance.ranks if rank in joined]
            if self._first or any(device.broken_by for device in devices):
                continue
            if len(instance.calls) < len(instance.ranks):
                self._tell_absent(instance)
            else:
                self._look_for_cycle(instance, self._holding_up)

    def _instance_of(self, task: Task | None) -> CollectiveInstance | None:
        return self._communicators.instance_of.get(task) if task else None

    @staticmethod
    def _head_of(stream: engine.Stream) -> Task | None:
        return stream.head()

    def _holding_up(self, stream: engine.Stream) -> Task | None:
        """Return the task at which a stream stands or, if that waits for an event, what holds up its record."""
        head = stream.head()
        for _ in self._cluster.streams:
            if head is None or head.flag is None or self._instance_of(head):
                break
            queued = (task for other in self._cluster.streams.values() for task in other.unfinished())
            records = (task for task in queued if task.launch.action == Action.SET)
            head = next((record.stream.head() for record in records if record.flag is head.flag), None)
        return head

    def _look_for_cycle(self, instance: CollectiveInstance, holder: Callable[[engine.Stream], Task | None]) -> None:
        """Look for a ring of collectives, each of which has a rank's task queued behind the next."""
        visited = set()
        frontier = [instance]
        while frontier:
            here = frontier.pop()
            heads = {holder(task.stream) for task in here.tasks.values() if task.start_ns < 0}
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
        what = f"{_shown(instance.communicator, missing)} never {'calls' if len(missing) == 1 else 'call'}"
        advice = "Make every rank reach this call: look for a branch, an early return or a loop of another length."
        if instance.is_pairwise and instance.communicator.title:
            advice = "Give every send its receive, and let one side of each pair receive first."
        elif any(self._waiting_in(instance.communicator, rank) for rank in missing) and instance.communicator.title:
            advice = "Make every rank reach this call, and use the groups in one order on all ranks."
        self._tell(instance, what, advice, instance.ranks)

    def _tell_ended(self, instance: CollectiveInstance, ended: dict[int, Process]) -> None:
        """Report ranks that wait for one whose process has ended. What ended it comes first, in the same finding."""
        rank, process = min(ended.items(), key=lambda item: item[1].row.end_ns or 0)
        is_shown = self._first.get(instance.communicator) is instance
        if (instance.failure and not is_shown) or len(ended) == len(instance.ranks):
            return
        if process.row.exit_code == 0 and len(instance.calls) < len(instance.ranks) and not is_shown:
            self._tell_absent(instance)
        elif process.row.exit_code != 0 and (is_shown or not self._first):
            who = _shown(instance.communicator, [rank])
            cause = _cause_of_death(self._cluster, process)
            if cause is None:
                advice = f"The other ranks only wait. Look for the cause in {who}: `npudbg logs` has what it printed."
                self._tell(instance, f"{who} has died", advice, instance.ranks)
                return
            self._first[instance.communicator] = instance
            summary, sites = self._causes.setdefault(cause, (cause.summary, cause.sites))
            lines, more = self._side_by_side(instance, {one: self._doing(instance, one) for one in instance.ranks})
            heading = f"That ended {who}, while the others wait for it at {instance.title}:"
            cause.tell("\n".join([summary, heading, *lines]), cause.advice, [*sites, *more][:_MOST_SITES])

    def _process_of(self, communicator: Communicator, rank: int) -> Process | None:
        """Return the process of a framework's rank, even if that has not joined this communicator yet."""
        if not communicator.title:
            return None
        for group in (communicator, *reversed(self._communicators.by_id.values())):
            for its_rank, process in group.processes.items():
                if group.title and group.job_ranks[its_rank] == communicator.job_ranks[rank]:
                    return process
        return None

    def _waiting_in(self, communicator: Communicator, rank: int) -> tuple[Task, CollectiveInstance] | None:
        """Return the collective at which one of a rank's streams stands."""
        process = self._process_of(communicator, rank)
        for stream in self._cluster.streams.values():
            context = stream.context
            is_its = context.device.number == communicator.devices.get(rank) or context.share.process is process
            if is_its and (head := stream.head()) and (other := self._instance_of(head)):
                return head, other
        return None

    def _doing_instead(self, communicator: Communicator, rank: int) -> _Doing:
        """Describe a rank that has not made the call."""
        if rank in communicator.left:
            ending = "destroys the group" if communicator.title else "destroys its communicator"
            return _Doing(f"no call: it {ending}", communicator.left[rank])
        if waiting := self._waiting_in(communicator, rank):
            head, other = waiting
            return _Doing(f"no call: it waits in {other.call_of(head)}, {other.title}", head.stack_id)
        if process := self._process_of(communicator, rank):
            if calling := next((thread for thread in process.threads.values() if thread.call), None):
                return _Doing("no call: it waits for the device", calling.call.stack_id)
            if process in self._communicators.latest_stacks:
                return _Doing("no call: its last collective is earlier", self._communicators.latest_stacks[process])
        return _Doing(
            "no call" if rank in communicator.devices else "no call: it has not joined the communicator", None
        )

    def _doing(self, instance: CollectiveInstance, rank: int) -> _Doing:
        process = ended_members(self._cluster.processes, instance).get(rank)
        if process and process.row.exit_code != 0:
            return _Doing(f"it {process.ending}", process.last_stack_id, "; it was last seen at")
        if process and rank not in instance.calls and rank not in instance.communicator.left:
            return _Doing("no call: it exits with status 0", process.last_stack_id, "; its last call is at")
        if rank not in instance.calls:
            return self._doing_instead(instance.communicator, rank)
        task = instance.tasks[rank]
        call = instance.calls[rank]
        head = None if instance.disagrees else self._holding_up(task.stream)
        if head and head is not task and (other := self._instance_of(head)):
            return _Doing(f"first {other.call_of(head)}, {other.title}, and only then {call}", head.stack_id)
        return _Doing(str(call), task.stack_id)

    def _side_by_side(self, instance: CollectiveInstance, doings: dict[int, _Doing]) -> tuple[list[str], list[Site]]:
        alike: dict[_Doing, list[int]] = {}
        for rank, doing in doings.items():
            alike.setdefault(doing, []).append(rank)
        titles = [_shown(instance.communicator, ranks) for ranks in alike.values()]
        lines = []
        sites = []
        for title, (doing, ranks) in zip(titles, alike.items(), strict=True):
            line = f"  {title:<{max(map(len, titles))}}  {doing.text}"
            if doing.stack_id:
                line += f"{doing.before_line} {at(doing.stack_id)}"
                waiting = self._waiting_in(instance.communicator, ranks[0])
                task = instance.tasks.get(ranks[0], waiting[0] if waiting else None)
                sites.append(Site("rank", doing.stack_id, title.partition(" ")[2], task.id if task else None))
            lines.append(line)
        return lines, sites

    def _tell(self, instance: CollectiveInstance, what: str, advice: str, ranks_shown: Sequence[int]) -> None:
        communicator = instance.communicator
        if communicator.title and self._first and communicator not in self._first:
            return  # In a framework's job, the mismatches of other groups follow from the first.
        if self._first.setdefault(communicator, instance) is not instance:
            return
        lines, sites = self._side_by_side(instance, {rank: self._doing(instance, rank) for rank in ranks_shown})
        earlier = self._out_of_step.get(communicator)
        if earlier and earlier is not instance and not instance.is_pairwise:
            calls = {rank: _Doing(str(earlier.calls[rank]), earlier.tasks[rank].stack_id) for rank in earlier.ranks}
            more_lines, more_sites = self._side_by_side(earlier, calls)
            lines += [
                f"They may have been out of step since collective {earlier.number}, called from different lines:",
                *more_lines,
            ]
            sites += more_sites
        findings = self._cluster.findings
        key = "collective-mismatch", communicator
        if finding := findings.known.get(key) or findings.first(*key):
            finding.processes |= {one.id for one in ended_members(self._cluster.processes, instance).values()}
            finding.processes |= {one.id for rank in ranks_shown if (one := self._process_of(communicator, rank))}
            finding.tell("\n".join([f"At {instance.title}, {what}:", *lines]), advice, sites[:_MOST_SITES])
