"""Works out a profile as a fold over the stretches of a run. A short run, or one step, is a single stretch."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from npudbg.analysis.profile import advice, operators, split, summaries, trust
from npudbg.analysis.profile.advice import Advice
from npudbg.analysis.profile.path import Path, PathFinder
from npudbg.analysis.profile.schedule import Schedule
from npudbg.analysis.profile.split import Gaps, Split, Times
from npudbg.analysis.profile.summaries import Details
from npudbg.chips.chip import Chip
from npudbg.text import duration
from npudbg.trace.rows import LAST_ID

MOST_GAPS = 1000


class Gap(NamedTuple):
    """A stretch in which a device was idle."""

    device: int
    start_ns: int
    dur_ns: int
    cause: str
    task_id: int
    """The task that ends the gap."""
    before: str
    """The name of that task."""


class Totals(NamedTuple):
    """All that a profile takes from the tasks."""

    times: Times
    details: Details
    gaps: list[Gap]
    path: Path
    host: trust.HostCost | None


def _longest_gaps(schedule: Schedule, gaps: Gaps, shortest_ns: int) -> list[Gap]:
    lengths = gaps.end - gaps.start
    if len(lengths) > MOST_GAPS:
        shortest_ns = max(np.sort(lengths)[-MOST_GAPS], shortest_ns)
    kept = np.r_[np.flatnonzero(lengths > shortest_ns), np.flatnonzero(lengths == shortest_ns)[:MOST_GAPS]]
    cause_names = list(split.CAUSES)
    longest = []
    for place in kept[np.argsort(-lengths[kept], kind="stable")[:MOST_GAPS]]:
        following = gaps.following[place]
        gap = Gap(
            device=int(schedule.device[following]),
            start_ns=int(gaps.start[place]),
            dur_ns=int(lengths[place]),
            cause=cause_names[gaps.cause[place]],
            task_id=int(schedule.id[following]),
            before=schedule.trace.launch(int(schedule.launch[following])).plan.title,
        )
        longest.append(gap)
    return longest


def _idle_by_cause(gaps: Gaps) -> dict[str, int]:
    """Return the idle time of each cause that occurs."""
    lengths = gaps.end - gaps.start
    totals = {name: int(lengths.sum(where=gaps.cause == number)) for number, name in enumerate(split.CAUSES)}
    return {name: time_ns for name, time_ns in totals.items() if time_ns}


def own_part(schedule: Schedule) -> Schedule:
    """Return a schedule of only the tasks that start within this one's reach."""
    start_ns, end_ns = schedule.reach
    if schedule.reach == (-LAST_ID, LAST_ID):
        return schedule
    indices = np.flatnonzero((schedule.start >= start_ns) & (schedule.start < end_ns))
    return schedule.part(indices, (start_ns, end_ns - 1))


class Fold:
    """Takes the stretches of a run from the last to the first. `outline` has at least the outline of all its tasks."""

    def __init__(self, outline: Schedule, step: int | None, chip: Chip | None) -> None:
        self._step = step
        self._chip = chip
        self._times = split.times_of(outline, step)
        self._splits: dict[int, list[Split]] = defaultdict(list)
        self._details = summaries.Sum()
        self._gaps: list[Gap] = []
        self._path = PathFinder(outline)
        self._host_costs: list[tuple[trust.HostCost, int]] = []
        self._starts_ns: list[int] = []

    def add(self, schedule: Schedule, own: Schedule) -> None:
        """Add a stretch. `own` is its `own_part`."""
        self._path.follow(schedule)
        splits = {device: split.split_of(schedule, device) for device in split.devices_with_own_tasks(schedule)}
        for device, time in splits.items():
            self._splits[device].append(time)
        time = split.summed((self._times.by_device | splits if own is schedule else splits).values())
        gaps = split.gaps_of(schedule)
        found = _longest_gaps(schedule, gaps, self._gaps[-1].dur_ns if len(self._gaps) == MOST_GAPS else 0)
        self._gaps = sorted(found + self._gaps, key=lambda gap: -gap.dur_ns)[:MOST_GAPS]
        idle_by_cause = _idle_by_cause(gaps)
        if own is not schedule:
            places = np.searchsorted(own.id, schedule.id[gaps.following])
            is_own = places < len(own.id)  # A gap may end at a collective, whose pieces start later.
            gaps = Gaps(*(column[is_own] for column in gaps._replace(following=places)))
        uses = operators.uses_of(own)
        # A table of totals by operator is about all steps together.
        has_operators = bool(uses) or (self._step is None and own is schedule)
        details = Details(
            groups={by: operators.grouped(own, uses, by) if has_operators else [] for by in operators.GROUPINGS},
            idle_by_cause=idle_by_cause,
            advice=advice.advise(advice.Facts(own, time, gaps, uses, self._chip)),
        )
        self._details.add(len(self._starts_ns), details)
        self._starts_ns.append(max(schedule.reach[0], 0))
        if cost := trust.host_cost(own, time, gaps, self._chip):
            self._host_costs.append((cost, sum(time)))

    def _merged_advice(self, found: list[tuple[int, Advice]]) -> Advice:
        """Return the advice of the stretch that would save the most, with the savings of all."""
        number, worst = max(found, key=lambda pair: pair[1].saves_ns)
        if len(self._starts_ns) == 1:
            return worst
        extent = f"This shows in {len(found):,} of the run's {len(self._starts_ns):,} stretches."
        evidence = f"{extent} In the worst alone, from {duration(self._starts_ns[number])}: {worst.evidence}"
        return worst._replace(evidence=evidence, saves_ns=sum(one.saves_ns for _, one in found))

    def result(self) -> Totals:
        by_device = self._times.by_device | {device: split.summed(own) for device, own in self._splits.items()}
        whole = split.summed(by_device.values())
        details = self._details.result(self._merged_advice)
        if len(self._starts_ns) > 1:
            least_ns = advice.LEAST_SHARE_SAVED * whole.compute_ns / max(len(by_device), 1)
            details = details._replace(advice=[one for one in details.advice if one.saves_ns > least_ns])
        host = trust.merged_host_cost(self._host_costs, sum(whole))
        return Totals(self._times._replace(by_device=by_device), details, self._gaps, self._path.path, host)
