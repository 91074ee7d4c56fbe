"""What stands for a rank's tasks in a folded job, and how the summaries of many ranks merge into one profile."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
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
    """All of a profile but its split of time. Nothing in it names a task."""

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


def merged(trace: Trace, step: int | None, job: Job) -> Details:
    """Return the details of all ranks together."""
    groups: dict[str, dict[str, list[Group]]] = {grouping: defaultdict(list) for grouping in operators.GROUPINGS}
    idle_by_cause = Counter[str]()
    advice: dict[str, list[tuple[int, Advice]]] = defaultdict(list)
    peak_bytes = 0
    for device, details in details_by_device(trace, step):
        for grouping, by_name in groups.items():
            for group in details.groups.get(grouping, ()):
                namesakes = by_name[group.name]
                namesakes.append(group)
                if len(namesakes) >= _MERGED_AT_ONCE:
                    namesakes[:] = [operators.merged(namesakes)]
        idle_by_cause.update(details.idle_by_cause)
        for one in details.advice:
            advice[one.kind].append((device, one))
        peak_bytes = max(peak_bytes, details.peak_bytes)
    return Details(
        groups={
            grouping: sorted(map(operators.merged, by_name.values()), key=lambda group: (-group.total_ns, group.name))
            for grouping, by_name in groups.items()
        },
        idle_by_cause=dict(idle_by_cause.most_common()),
        advice=[_merged_advice(found, job) for found in advice.values()],
        peak_bytes=peak_bytes,
    )
