"""Names the ranks that hold a job up, and tells slow compute from a slow host and a slow link.

A rank that others wait for may itself have waited for a third. So a slow rank is one that is late and that, unlike
the rest, hardly waits.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import median, median_high
from typing import NamedTuple

from npudbg.analysis.profile.schedule import Schedule
from npudbg.analysis.profile.slow_links import SLOWER, slow_links
from npudbg.analysis.profile.split import Split, Times
from npudbg.analysis.profile.waits import Waits, waits_of
from npudbg.text import counted, duration, ranks_text
from npudbg.trace.queries.links import ranks_by_device

_LEAST_SHARE = 0.05
"""A rank is slow only if it holds the others up for this share of their time."""
_PLAINLY_SLOW = 3
"""A rank that waits less by this many times that share is slow however long all of them communicate."""
_DEVIATIONS = 5
_FEWEST_FOR_DEVIATIONS = 4
REMEDIES = {
    "compute": "Even out the work, as between a pipeline's stages. If it is even, check that card's clock and heat.",
    "host": "Look at that rank's host: its data loader, Python's garbage collection, and which CPUs it is bound to.",
    "link": "Check that link's port and cable, with `hccn_tool -i ID -link -g` or `npu-smi info -t hccs -i ID -c 0`.",
    None: "Profile that rank too. It may itself be waiting for another.",
}


class Straggler(NamedTuple):
    rank: int
    cause: str | None
    """`compute`, `host` or `link`, or None if the files do not have the rank's own time."""
    cost_ns: int
    """The time that it cost the other ranks, summed over them."""
    delay_ns: int
    """The time by which it held the job up."""
    is_profiled: bool
    evidence: str


class Job(NamedTuple):
    """A trace's ranks side by side."""

    ranks: dict[int, int]
    """The global rank of each device that has one."""
    times: Times
    waits: Waits
    stragglers: list[Straggler]
    """The slow ranks, the costliest first."""

    def number(self, device: int) -> int:
        """Return what a device goes by among the ranks."""
        return self.ranks.get(device, device)

    def names(self, numbers: list[int]) -> str:
        """Return ranks as text. Those that are known only by their devices are called so."""
        text = ranks_text(numbers)
        return text if self.ranks or not self.times.by_device.keys() >= set(numbers) else text.replace("rank", "device")


def _waiting_least(waited_ns: Mapping[int, int], least_ns: float) -> dict[int, int]:
    """Return the ranks that wait much less than is usual, and by how much."""
    ordered = sorted(waited_ns.values())
    usual_ns = median_high(ordered)
    spread_ns = median(abs(wait_ns - usual_ns) for wait_ns in ordered)
    # Where up to half of the ranks are slow, only those that wait long show how much the waits vary by chance.
    upper_spread_ns = median(wait_ns - usual_ns for wait_ns in ordered if wait_ns >= usual_ns)
    plain_gap_ns = max(_PLAINLY_SLOW * least_ns, _DEVIATIONS * upper_spread_ns)
    gaps = {}
    for rank, wait_ns in waited_ns.items():
        gap_ns = usual_ns - wait_ns
        is_far_out = len(ordered) >= _FEWEST_FOR_DEVIATIONS and gap_ns >= _DEVIATIONS * spread_ns
        if gap_ns > least_ns and (2 * wait_ns <= usual_ns or is_far_out or gap_ns >= plain_gap_ns):
            gaps[rank] = gap_ns
    return gaps


class _Search:
    def __init__(self, schedule: Schedule, job: Job) -> None:
        self._schedule = schedule
        self._job = job
        self._waits = job.waits
        self._profiled = {job.number(device) for device in job.times.by_device}
        self._times = {
            job.number(device): time for device, time in job.times.by_device.items() if device not in job.times.untold
        }
        self._least_ns = _LEAST_SHARE * median(map(sum, job.times.by_device.values()))

    def _usual_time(self, slow: Mapping[int, int]) -> Split | None:
        others = [time for rank, time in self._times.items() if rank not in slow]
        return Split(*map(median_high, zip(*others, strict=True))) if others else None

    def _why(self, rank: int, usual: Split | None) -> tuple[str | None, str]:
        own = self._times.get(rank)
        if own is None or usual is None:
            return None, "The files do not have its kernels." if rank in self._profiled else "It was not profiled."
        more_compute_ns = own.compute_ns - usual.compute_ns
        more_idle_ns = own.idle_ns + own.copy_ns - usual.idle_ns - usual.copy_ns
        if more_compute_ns > max(more_idle_ns, self._least_ns / 2):
            ratio = f"{own.compute_ns / usual.compute_ns:.1f} times as long as" if usual.compute_ns else "longer than"
            return (
                "compute",
                f"Its kernels take {ratio} theirs: {duration(own.compute_ns)} against {duration(usual.compute_ns)}.",
            )
        idle = f": its device is idle for {duration(more_idle_ns)} longer than theirs" if more_idle_ns > 0 else ""
        return "host", f"Its host is late{idle}."

    def late_to_collectives(self) -> Iterator[Straggler]:
        waits = self._waits
        if not waits.collectives:
            return
        waited_ns = {rank: waits.waited_ns[rank] for rank in waits.collectives if rank in self._profiled}
        gaps = _waiting_least(waited_ns, self._least_ns)
        gaps |= {rank: delay_ns for rank, delay_ns in waits.delayed_ns.items() if rank not in self._profiled}
        gaps = {rank: gap_ns for rank, gap_ns in gaps.items() if waits.delayed_ns[rank] > self._least_ns}
        usual = self._usual_time(gaps)
        most_collectives = max(waits.collectives.values())
        for rank, gap_ns in gaps.items():
            cause, why = self._why(rank, usual)
            if rank in waits.assumed:
                why += " Its number assumes that the ranks of its group are consecutive."
            collectives = counted(waits.collectives[rank] or most_collectives, "collective")
            late = f"comes last to {waits.times_late[rank]:,} of {collectives}"
            evidence = f"{late}, which cost the others {duration(waits.cost_ns[rank])} of waiting. {why}"
            yield Straggler(
                rank, cause, waits.cost_ns[rank], min(gap_ns, waits.delayed_ns[rank]), rank in self._profiled, evidence
            )

    def busy_for_longer(self) -> Iterator[Straggler]:
        """Yield the ranks whose time outside communication is longer by about what the others spend more within it."""
        if len(self._times) < 2:
            return
        communication = {rank: time.exposed_communication_ns for rank, time in self._times.items()}
        gaps = _waiting_least(communication, self._least_ns)
        usual = self._usual_time(gaps)
        for rank, gap_ns in gaps.items():
            own = self._times[rank]
            if usual and 2 * (sum(own) - communication[rank] - sum(usual) + usual.exposed_communication_ns) >= gap_ns:
                cost_ns = sum(max(other - communication[rank], 0) for other in communication.values()) // len(gaps)
                cause, why = self._why(rank, usual)
                evidence = f"spends {duration(gap_ns)} less in communication than the usual rank, so the others wait"
                yield Straggler(
                    rank, cause, cost_ns, gap_ns, True, f"{evidence}, for {duration(cost_ns)} in all. {why}"
                )

    def on_slow_links(self, is_whole_run: bool) -> Iterator[Straggler]:
        """Yield the ranks that most of the slow links have in common, or else those whose own transfers are slow."""
        others = max(len(self._profiled) - 1, 1)
        links = slow_links(self._schedule.trace, self._job.ranks, self._least_ns) if is_whole_run else []
        ends = Counter(end for link in links for end in (link.rank, link.peer) if end is not None)
        for rank, count in ends.items():
            if count == max(ends.values()):
                link = next(link for link in links if rank in (link.rank, link.peer))
                other = link.peer if rank == link.rank else link.rank
                where = "" if other is None else f" with {self._job.names([other])}"
                evidence = (
                    f"has a slow link: {link.link}{where} moves {link.gbps:.1f} GB/s, against {link.usual_gbps:.1f} on "
                    f"the usual one. That holds its collectives up for {duration(link.excess_ns)}."
                )
                yield Straggler(rank, "link", link.excess_ns * others, link.excess_ns, rank in self._profiled, evidence)
        for rank, excess_ns in () if links else self._waits.excess_transit_ns.items():
            ratio = self._waits.transit_ns[rank] / max(self._waits.transit_ns[rank] - excess_ns, 1)
            if excess_ns > self._least_ns and ratio >= SLOWER:
                evidence = (
                    f"has a slow link: its transfers take {ratio:.1f} times as long as the others' for the same bytes. "
                    f"That holds its collectives up for {duration(excess_ns)}."
                )
                yield Straggler(rank, "link", excess_ns * others, excess_ns, True, evidence)


def job_of(schedule: Schedule, times: Times, step: int | None) -> Job:
    ranks = ranks_by_device(schedule.trace)
    job = Job(ranks, times, waits_of(schedule, step, ranks), [])
    if not times.by_device or len({job.number(device) for device in times.by_device}) < len(times.by_device):
        return job  # Two profiles of one rank are of different runs, and do not wait for each other.
    search = _Search(schedule, job)
    late = list(search.late_to_collectives()) or list(search.busy_for_longer())
    by_rank = {one.rank: one for one in (*late, *search.on_slow_links(step is None))}
    return job._replace(stragglers=sorted(by_rank.values(), key=lambda one: (-one.cost_ns, one.rank)))


def describe(job: Job, straggler: Straggler) -> str:
    return f"{job.names([straggler.rank]).capitalize()} {straggler.evidence}"
