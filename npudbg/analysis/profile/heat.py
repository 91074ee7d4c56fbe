"""A job's ranks by its steps, for the heat map, and who waits for whom."""

from collections.abc import Callable
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np

from npudbg.analysis.profile import split
from npudbg.analysis.profile.schedule import Schedule
from npudbg.analysis.profile.split import Split
from npudbg.analysis.profile.steps import Steps
from npudbg.analysis.profile.stragglers import Job, job_of
from npudbg.text import duration
from npudbg.trace.reader import Trace

MEASURES: dict[str, Callable[[Split], int]] = {
    "own time": lambda time: sum(time) - time.exposed_communication_ns,
    "compute": lambda time: time.compute_ns,
    "idle": lambda time: time.idle_ns,
    "communication": lambda time: time.exposed_communication_ns,
}
"""What a cell can show. Ranks that wait for each other all take equally long, so the whole time would tell nothing."""
_LEAST_SHARE_DRAWN = 0.02
_MOST_EXACT_WAITS = 16


class Heat(NamedTuple):
    job: Job
    steps: dict[int | None, dict[int, Split]]
    """Each step's split on each device. A run with no steps has the one step None."""
    first_tasks: dict[tuple[int | None, int], int]
    """The id of the first task of each step and device, where the trace has tasks."""

    def usual(self, measure: str) -> dict[int | None, tuple[int, int]]:
        """Return for each step the usual rank's measure, and its whole time."""
        return {
            step: (median_low(map(MEASURES[measure], splits.values())), median_low(map(sum, splits.values())))
            for step, splits in self.steps.items()
        }


def heat_of(trace: Trace) -> Heat:
    steps = Steps(Schedule.of(trace))
    whole = steps.whole
    times = split.times_of(whole, None)
    by_step: dict[int | None, dict[int, Split]] = {}
    all_splits: dict[Any, dict[int, Split]] = steps.by_device or {None: times.by_device}
    for step, splits in all_splits.items():
        if told := {device: time for device, time in splits.items() if device not in times.untold}:
            by_step[step] = told
    first_tasks: dict[tuple[int | None, int], int] = {}
    for step, indices in [(None, np.arange(len(whole.id))), *steps.indices.items()]:
        devices, firsts = np.unique(whole.device[indices], return_index=True)
        first_tasks |= {
            (step, int(device)): int(whole.id[indices[at]]) for device, at in zip(devices, firsts, strict=True)
        }
    return Heat(job_of(whole, times, None), by_step, first_tasks)


def longest_waits(job: Job) -> list[dict[str, Any]]:
    """Return for each rank the one that it waited for longest, as `wait_graph` takes them. Brief waits are left out."""
    least_ns = _LEAST_SHARE_DRAWN * median_low([*map(sum, job.times.by_device.values())] or [0])
    slow = {straggler.rank for straggler in job.stragglers}
    longest = {}
    for (rank, last), wait_ns in job.waits.between_ns.most_common():
        if wait_ns > least_ns and rank not in slow and rank not in longest:
            longest[rank] = last, wait_ns
    waits = []
    for rank, (last, wait_ns) in sorted(longest.items()):
        is_exact = len(longest) <= _MOST_EXACT_WAITS  # Otherwise like waits are rounded, so that they share a line.
        text = (
            f"for {duration(wait_ns)}" if is_exact else f"for about {duration(round(wait_ns, 1 - len(str(wait_ns))))}"
        )
        waits.append({"rank": rank, "waits_for": [last], "text": text})
    return waits
