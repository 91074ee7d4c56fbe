"""What stands for the tasks of a rank, or of a stretch of a long run, and how many such summaries merge into one."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from npudbg.analysis.profile import operators
from npudbg.analysis.profile.advice import Advice
from npudbg.analysis.profile.operators import Group
from npudbg.analysis.profile.stragglers import Job
from npudbg.trace.queries import profile as queries
from npudbg.trace.reader import Trace

_LARGEST_BYTES = 256 << 20
_MERGED_AT_ONCE = 64


class Details(NamedTuple):
    """All of a profile but its split of time, its gaps and its critical path."""

    groups: dict[str, list[Group]]
    idle_by_cause: dict[str, int]
    advice: list[Advice]
    peak_bytes: int = 0


def packed(details: Details) -> bytes:
    return zlib.compress(msgspec.json.encode(details), 1)


def details_by_device(trace: Trace, step: int | None) -> Iterator[tuple[int, Details]]:
    for device, data in queries.folded_details(trace, step):
        try:
            yield device, msgspec.json.decode(zlib.decompressobj().decompress(data, _LARGEST_BYTES), type=Details)
        except (zlib.error, msgspec.DecodeError, TypeError) as error:
            raise trace.damaged(f"the summary of device {device} cannot be read: {error}") from None


def _merged_advice(found: list[tuple[int, Advice]], job: Job) -> Advice:
    """Return the advice of the rank that would save the most, with the mean saving of all ranks."""
    device, worst = max(found, key=lambda pair: pair[1].saves_ns)
    others = f", and likewise on {len(found) - 1:,} more" if len(found) > 1 else ""
    evidence = f"On {job.names([job.number(device)])}{others}: {worst.evidence}"
    saves_ns = -(-sum(advice.saves_ns for _, advice in found) // len(job.times.by_device))
    return worst._replace(evidence=evidence, task_id=None, saves_ns=saves_ns)


class Sum:
    """Adds up the details of parts, each of which is known by a number."""

    def __init__(self) -> None:
        self._groups: dict[str, dict[str, list[Group]]] = {by: defaultdict(list) for by in operators.GROUPINGS}
        self._idle_by_cause = Counter[str]()
        self._advice: dict[str, list[tuple[int, Advice]]] = defaultdict(list)
        self._peak_bytes = 0

    def add(self, number: int, details: Details) -> None:
        for grouping, by_name in self._groups.items():
            for group in details.groups.get(grouping, ()):
                namesakes = by_name[group.name]
                namesakes.append(group)
                if len(namesakes) >= _MERGED_AT_ONCE:
                    namesakes[:] = [operators.merged(namesakes)]
        self._idle_by_cause.update(details.idle_by_cause)
        for one in details.advice:
            self._advice[one.kind].append((number, one))
        self._peak_bytes = max(self._peak_bytes, details.peak_bytes)

    def result(self, merge_advice: Callable[[list[tuple[int, Advice]]], Advice]) -> Details:
        """Return the sum. The function makes one piece of advice of those of one kind, with their parts' numbers."""
        return Details(
            groups={
                grouping: sorted(map(operators.merged, by_name.values()), key=lambda one: (-one.total_ns, one.name))
                for grouping, by_name in self._groups.items()
            },
            idle_by_cause=dict(self._idle_by_cause.most_common()),
            advice=[merge_advice(found) for found in self._advice.values()],
            peak_bytes=self._peak_bytes,
        )


def merged(trace: Trace, step: int | None, job: Job) -> Details:
    """Return the details of all ranks together. They name no task, since the trace has none."""
    total = Sum()
    for device, details in details_by_device(trace, step):
        total.add(device, details)
    details = total.result(lambda found: _merged_advice(found, job))
    groups = {by: [group._replace(task_id=None) for group in own] for by, own in details.groups.items()}
    return details._replace(groups=groups)
