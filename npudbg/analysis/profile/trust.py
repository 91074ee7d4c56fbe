"""What to know before trusting a profile's times: the host's cost for each operator, and the cost model's error."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from npudbg.analysis.profile import split
from npudbg.analysis.profile.operators import Group
from npudbg.analysis.profile.schedule import KERNEL, UNKNOWN, Schedule
from npudbg.analysis.profile.split import Gaps, Split
from npudbg.chips.chip import Chip
from npudbg.chips.engines import ENGINES
from npudbg.chips.families import kind_of
from npudbg.text import duration
from npudbg.trace.columns import Numbers

_FEWEST_INTERVALS = 8
_PAUSE_FACTOR = 10
"""An interval between launches that is so many times the 90th percentile is a pause, such as for loading data."""
_LEAST_IDLE_NS = 5000
_HOST_BOUND_SHARE = 0.2
_FAMILIES_SHOWN = 4


class HostCost(NamedTuple):
    """The host's time for each operator."""

    per_operator_ns: int
    source: str
    """`setting` in a simulated run, and in a real profile `launches` or `gaps`, for what it is estimated from."""
    idle_share: float
    """The share of the time in which devices had nothing to do because of the host."""
    is_host_bound: bool

    def __str__(self) -> str:
        cost = duration(self.per_operator_ns)
        if self.source == "setting":
            text = f"The host is taken to need {cost} an operator; --host-cost sets that."
        else:
            text = f"The host needs about {cost} an operator, the profiler's own time included."
        if self.is_host_bound:
            return f"{text} This is bound by the host: the device waits for it {self.idle_share:.0%} of the time."
        return text


class FamilyError(NamedTuple):
    family: str
    share: float
    """The family's share of the kernels' time."""
    error: float | None
    """The family's median error on real runs that the cost model had not seen, or None if that is unmeasured."""


def _launch_intervals(schedule: Schedule) -> Numbers:
    """Return the times between launches of kernels on one device, except where the host waited in between."""
    wait_ends = schedule.background.waiting_calls.end
    launched = (schedule.kind == KERNEL) & (schedule.submit != UNKNOWN)
    intervals = [np.zeros(0, np.int64)]
    for device in schedule.devices:
        times = np.sort(schedule.submit[launched & (schedule.device == device)])
        intervals.append(np.diff(times)[np.diff(np.searchsorted(wait_ends, times)) == 0])
    return np.concatenate(intervals)


def _start_intervals(schedule: Schedule) -> Numbers:
    """Return the times between the starts of kernels that both found the device idle."""
    intervals = [np.zeros(0, np.int64)]
    for device in schedule.devices:
        busy = schedule.of_kind(device, KERNEL)
        was_idle = busy.starts[1:] - busy.ends[:-1] >= _LEAST_IDLE_NS
        kernel_starts = np.sort(schedule.start[(schedule.kind == KERNEL) & (schedule.device == device)])
        starts = busy.starts[1:][was_idle]
        kernels_between = np.diff(np.searchsorted(kernel_starts, starts))
        intervals.append(np.diff(starts)[kernels_between == 1])
    return np.concatenate(intervals)


def host_cost(schedule: Schedule, time: Split, gaps: Gaps, chip: Chip | None) -> HostCost | None:
    """Return the setting of a simulated run, or an estimate for a real one if its profile allows one."""
    if not sum(time) or not (schedule.kind == KERNEL).any():
        return None
    is_late = np.isin(gaps.cause, (split.HOST, split.NO_CAUSE)) & (schedule.kind[gaps.following] == KERNEL)
    idle_share = int((gaps.end - gaps.start).sum(where=is_late)) / sum(time)
    is_host_bound = idle_share >= _HOST_BOUND_SHARE and int(is_late.sum()) >= _FEWEST_INTERVALS
    if not schedule.trace.is_imported:
        return HostCost(chip.costs.launch_ns, "setting", idle_share, is_host_bound) if chip else None
    for source, intervals_of in (("launches", _launch_intervals), ("gaps", _start_intervals)):
        intervals = intervals_of(schedule)
        if len(intervals) >= _FEWEST_INTERVALS:
            usual = intervals[intervals <= _PAUSE_FACTOR * np.percentile(intervals, 90)]
            return HostCost(round(usual.mean()), source, idle_share, is_host_bound)
    return None


def merged_host_cost(parts: Sequence[tuple[HostCost, int]], whole_ns: int) -> HostCost | None:
    """Return the host's cost in a run, from that in each of its stretches and the devices' time in it."""
    if not parts:
        return None
    idle_share = sum(cost.idle_share * time_ns for cost, time_ns in parts) / whole_ns
    is_host_bound = idle_share >= _HOST_BOUND_SHARE and any(cost.is_host_bound for cost, _ in parts)
    usual = sorted(cost for cost, _ in parts)[len(parts) // 2]
    return usual._replace(idle_share=idle_share, is_host_bound=is_host_bound)


def family_errors(groups: Sequence[Group], chip: Chip) -> list[FamilyError]:
    """Return the families that make up a simulated run's kernel time, largest first."""
    times = Counter[str]()
    for group in groups:
        if group.resource in ("cube", "vector"):
            times[kind_of(group.op_type).family] += group.total_ns
        elif group.resource == "aicpu":
            times["AI CPU"] += group.total_ns
        elif group.resource in ENGINES:
            times["DVPP"] += group.total_ns
    total_ns = max(times.total(), 1)
    return [FamilyError(family, ns / total_ns, chip.errors.get(family)) for family, ns in times.most_common()]


def describe_errors(errors: Sequence[FamilyError]) -> str:
    if all(one.error is None for one in errors):
        return "These times are modelled, and their error has not been measured for this chip and these kernels."
    parts = [
        f"{one.family} {'unmeasured' if one.error is None else format(one.error, '.0%')} ({one.share:.0%} of the time)"
        for one in errors[:_FAMILIES_SHOWN]
        if one.share >= 0.01
    ]
    return f"These times are modelled. Median error of a kernel on real runs left out of the fit: {', '.join(parts)}."
