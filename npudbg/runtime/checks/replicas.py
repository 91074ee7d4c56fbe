"""Weights that all ranks should hold alike, and the first step and operator at which they do not."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from npudbg._core.engine import Status, Task
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.communicators import Communicator, Comparison, Replica
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.work import work_of
from npudbg.text import ranks_text
from npudbg.trace.rows import Site

_TASKS_KEPT = 20_000
_MOST_OPEN = 256
_LONGEST_CHAIN = 200


class _Seen(NamedTuple):
    """A rank's replicas at one comparison: a digest of each, and when they were taken."""

    comparison: Comparison
    device: int
    time_ns: int
    digests: dict[tuple[int, int], int]


class _Cause(NamedTuple):
    why: str
    advice: str
    tasks: tuple[Task | None, Task | None]


def _writes(task: Task, start: int, size_bytes: int) -> bool:
    outputs = work_of(task).outputs
    return any(
        one.address and one.address < start + size_bytes and start < one.address + one.size_bytes for one in outputs
    )


def _likeness(task: Task | None) -> object:
    return task and (work_of(task).plan.title, task.stack_id)


class _History:
    """The latest tasks of one rank, up to a comparison."""

    def __init__(self, tasks: deque[Task], until_ns: int) -> None:
        self._tasks = [task for task in tasks if task.end_ns <= until_ns]
        self._places = {task: place for place, task in enumerate(self._tasks)}

    def writer(self, address: int, size_bytes: int, before: Task | None) -> Task | None:
        earlier = self._tasks[: self._places[before]] if before else self._tasks
        return next((task for task in reversed(earlier) if _writes(task, address, size_bytes)), None)

    def input_writers(self, task: Task) -> Iterator[Task | None]:
        for operand in work_of(task).inputs:
            yield self.writer(operand.address, operand.size_bytes, task) if operand and operand.address else None


def _is_of_the_model(task: Task) -> bool:
    """Whether a task belongs to a forward or backward pass, in which ranks are meant to differ."""
    work = work_of(task)
    return bool(work.node or work.forward_stack_id)


def _differ(one: Task | None, other: Task | None) -> bool:
    if one is None or other is None:
        return one is not other
    are_collectives = work_of(one).plan.recipe.kind == work_of(other).plan.recipe.kind == "collective"
    return one.digest != other.digest and not are_collectives


def _cause(histories: tuple[_History, _History], writers: tuple[Task | None, Task | None]) -> _Cause:
    """Follow two ranks' last writers back, for as long as the same operator got inputs that differ."""
    for _ in range(_LONGEST_CHAIN):
        one, other = writers
        if one is None or other is None or _likeness(one) != _likeness(other):
            return _Cause(
                "The ranks write them with different operators", "Make every rank do the same to them.", writers
            )
        pairs = zip(histories[0].input_writers(one), histories[1].input_writers(other), strict=False)
        earlier = next((pair for pair in pairs if _differ(*pair)), None)
        if earlier is None:
            why = "They first differ at an operator whose tensors agree, so its numbers or its random draws differ"
            return _Cause(why, "Give every rank the same learning rate, schedule and seed.", writers)
        if any(task and _is_of_the_model(task) for task in earlier):
            why = "They first differ at an operator that takes a value of the rank's own forward or backward pass"
            return _Cause(
                why, "All-reduce the gradients first: look for no_sync, or a call past the DDP wrapper.", writers
            )
        writers = earlier
    return _Cause("They differ at least since this operator", "Make every rank do the same to them.", writers)


class Replicas:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.latest: dict[int, deque[Task]] = {}
        """The latest tasks of each device that holds replicas."""
        self._repeats: dict[tuple[Communicator, int, str], tuple[int, int]] = {}
        """For each rank and kind, its count of collectives at the latest comparison, and the comparisons since that."""
        self._open: dict[object, dict[int, _Seen]] = defaultdict(dict)
        self._has_agreed: set[tuple[Communicator, tuple[int, int]]] = set()

    def note(self, task: Task) -> None:
        if (tasks := self.latest.get(work_of(task).device.number)) is not None:
            tasks.append(task)

    def compare(self, comparison: Comparison, stream: Stream) -> None:
        """Ranks' comparisons belong together if they follow the same collective, and as many others of their kind."""
        communicator, rank, kind, *_ = comparison
        self.latest.setdefault(stream.context.device.number, deque(maxlen=_TASKS_KEPT))
        collectives = communicator.calls_made[(rank,)]
        before, repeats = self._repeats.get((communicator, rank, kind), (collectives, 0))
        place = self._repeats[communicator, rank, kind] = collectives, repeats + 1 if before == collectives else 1
        last = stream.tail()
        look = partial(self._look, (communicator, kind, place), comparison, stream, last)
        if last:
            last.when_over(look)
        else:
            look()

    def _look(self, key: object, comparison: Comparison, stream: Stream, last: Task | None) -> None:
        device = stream.context.device
        if stream.context.stopped_by or (last and last.status != Status.OK):
            return
        digests = {
            name: xxh3_64_intdigest(device.memory.view(one.address, one.size_bytes))
            for name, one in comparison.replicas.items()
            if one.size_bytes and device.memory.first_unmapped(one.address, one.size_bytes) is None
        }
        seen = self._open[key]
        seen[comparison.rank] = _Seen(comparison, device.number, self._cluster.engine.now_ns, digests)
        if len(seen) == comparison.communicator.size:
            self._judge(self._open.pop(key))
        elif len(self._open) > _MOST_OPEN:
            del self._open[next(iter(self._open))]

    def _judge(self, seen: dict[int, _Seen]) -> None:
        communicator = seen[0].comparison.communicator
        common = [name for name in seen[0].digests if all(name in one.digests for one in seen.values())]
        drifted = [name for name in common if len({one.digests[name] for one in seen.values()}) > 1]
        self._has_agreed.update((communicator, name) for name in common if name not in drifted)
        if drifted:
            replicas = seen[0].comparison.replicas
            first = next((name for name in drifted if replicas[name].is_certain), drifted[0])
            self._tell(seen, first, len(drifted))

    def _tell(self, seen: dict[int, _Seen], name: tuple[int, int], count: int) -> None:
        communicator = seen[0].comparison.communicator
        replica: Replica = seen[0].comparison.replicas[name]
        finding = self._cluster.findings.first_or_graver(replica.is_certain, "replica-drift", communicator)
        if finding is None:
            return
        usual, _ = Counter(seen[rank].digests[name] for rank in sorted(seen)).most_common(1)[0]
        alike = [rank for rank in sorted(seen) if seen[rank].digests[name] == usual]
        apart = [rank for rank in sorted(seen) if rank not in alike]
        pair = seen[alike[0]], seen[apart[0]]
        one, other = (_History(self.latest[side.device], side.time_ns) for side in pair)
        copies = [side.comparison.replicas[name] for side in pair]
        writers = one.writer(*copies[0][1:3], None), other.writer(*copies[1][1:3], None)
        if (communicator, name) in self._has_agreed:
            cause = _cause((one, other), writers)
        else:
            advice = (
                "Broadcast the weights from one rank before training, and update them only with all-reduced gradients."
            )
            cause = _Cause("They have never been seen to agree", advice, writers)
        others = f", as do {count - 1} more" if count > 1 else ""
        shown = [ranks_text(communicator.known_as(ranks)) for ranks in (alike, apart)]
        lines = [
            f"The replicas in {communicator.name} drift apart: {seen[0].comparison.moment}, {replica.name} on "
            f"{shown[1]} differs from that on {shown[0]}{others}. {cause.why}:"
        ]
        sites = []
        for side, task in zip(pair, cause.tasks, strict=True):
            [rank] = communicator.known_as([side.comparison.rank])
            stack_id = task.stack_id if task else side.comparison.stack_id
            doing = f"{work_of(task).plan.title} (task {task.id})" if task else "no operator; the weights are compared"
            lines.append(f"  rank {rank}  {doing}, at {at(stack_id)}")
            sites.append(Site("rank", stack_id, str(rank), task.id if task else None))
        finding.tell("\n".join(lines), cause.advice, sites[::-1], replica.is_certain)
