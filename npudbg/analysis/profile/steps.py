"""A run's steps side by side: each one's tasks and time, and which of them stand out."""

from functools import cached_property
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from npudbg.analysis.profile import split
from npudbg.analysis.profile.schedule import COLLECTIVE, COPY, KERNEL, MEMSET, Schedule
from npudbg.analysis.profile.split import Split
from npudbg.analysis.structure import structure_of
from npudbg.errors import NpudbgError
from npudbg.text import counted, duration
from npudbg.trace.columns import Numbers
from npudbg.trace.queries.structure import stated_steps
from npudbg.trace.rows import LAST_ID

_FEWEST_STEPS_COMPARED = 3
_OUTLIER_RATIO = 1.2
_OUTLIER_DEVIATIONS = 5


class StepTime(NamedTuple):
    """A step's time on a device. With several devices it is their mean."""

    number: int
    time: Split
    """From the step's first work to the next step's."""
    is_outlier: bool = False

    @property
    def duration_ns(self) -> int:
        return sum(self.time)


def _mean(splits: list[Split]) -> Split:
    return Split(*(part // len(splits) for part in split.summed(splits)))


def _with_outliers(steps: list[StepTime]) -> list[StepTime]:
    """Mark the steps that are a fifth slower than the median, and far beyond the usual spread around it."""
    if len(steps) < _FEWEST_STEPS_COMPARED:
        return steps
    usual_ns = median(step.duration_ns for step in steps)
    spread_ns = median(abs(step.duration_ns - usual_ns) for step in steps)
    limit_ns = max(_OUTLIER_RATIO * usual_ns, usual_ns + _OUTLIER_DEVIATIONS * spread_ns)
    return [step._replace(is_outlier=step.duration_ns > limit_ns) for step in steps]


def step_times(by_device: dict[int, dict[int, Split]]) -> list[StepTime]:
    return _with_outliers([StepTime(number, _mean(list(splits.values()))) for number, splits in by_device.items()])


def describe_steps(steps: list[StepTime]) -> str:
    usual_ns = median(step.duration_ns for step in steps)
    text = f"{counted(len(steps), 'step')}, with a median of {duration(usual_ns)}."
    outliers = [step for step in steps if step.is_outlier]
    if not outliers:
        return text
    worst = max(outliers, key=lambda step: step.duration_ns)
    others = f", the worst of {len(outliers):,}" if len(outliers) > 1 else ""
    return f"{text} Step {worst.number} takes {worst.duration_ns / max(usual_ns, 1):.1f}× the median{others}."


class Steps:
    """A schedule, divided by the step in which each task was launched."""

    def __init__(self, whole: Schedule, are_told_apart: bool = True) -> None:
        self.whole = whole
        self.structure = structure_of(whole.trace)
        self.indices: dict[int, Numbers] = {}
        """The indices of each step's tasks, by its number. Steps in which no task ran are left out."""
        if self.structure.steps and are_told_apart:
            launched = whole.launched
            order = np.argsort(launched, kind="stable")
            bounds = np.searchsorted(launched[order], [(step.start_ns, step.end_ns) for step in self.structure.steps])
            for step, (first, stop) in zip(self.structure.steps, bounds, strict=True):
                if first < stop:
                    self.indices[step.number] = np.sort(order[first:stop])
        self._following = dict(pairwise(self.indices))

    @cached_property
    def _stated_numbers(self) -> list[int]:
        return sorted(
            int(step) for step in stated_steps(self.whole.trace) if step.isdecimal() and str(int(step)) == step
        )

    def schedule_of(self, number: int) -> Schedule:
        whole = self.whole
        if number not in self.indices:
            if number in self._stated_numbers and not len(whole.id):
                return whole
            if number in self._stated_numbers and not self.structure.steps:
                raise NpudbgError("These files do not say which step each task belongs to. Add the trace_view.json.")
            if self._stated_numbers and not len(whole.id):
                raise NpudbgError(
                    f"This table has no step {number}. It has {', '.join(map(str, self._stated_numbers))}."
                )
            self.structure.step_numbered(number)
            raise NpudbgError(f"No task ran in step {number}. Choose another step.")
        schedule = self._tasks_of(number)
        if number in self._following:
            following = self._tasks_of(self._following[number])
            schedule.lasts_until = {device: split.window(following, device)[0] for device in following.devices}
        return schedule

    def _tasks_of(self, number: int) -> Schedule:
        whole = self.whole
        indices = self.indices[number]
        last_ns = int(whole.end[indices].max())
        if number in self._following:
            last_ns = min(last_ns, int(whole.start[self.indices[self._following[number]]].min()) - 1)
        first_ns = int(whole.start[indices].min())
        return whole.part(indices, (first_ns, last_ns))

    @cached_property
    def by_device(self) -> dict[int, dict[int, Split]]:
        """Each step's split on each device, by the step's number."""
        stated = split.stated_splits(self.whole.trace)
        if not self.indices:
            return {number: stated[str(number)] for number in self._stated_numbers}
        with_tasks = split.devices_with_own_tasks(self.whole)
        found = {
            number: {device: time for device, time in stated.get(str(number), {}).items() if device not in with_tasks}
            for number in self.indices
        }
        step_of_task = np.full(len(self.whole.id), -1)
        for place, indices in enumerate(self.indices.values()):
            step_of_task[indices] = place
        numbers = list(self.indices)
        for device in sorted(with_tasks):
            places, splits = self._splits_on(device, step_of_task)
            for place, row in zip(places.tolist(), splits.tolist(), strict=True):
                found[numbers[place]][device] = Split(*row)
        return {number: splits for number, splits in found.items() if splits}

    @cached_property
    def times(self) -> list[StepTime]:
        return step_times(self.by_device)

    def _splits_on(self, device: int, step_of_task: Numbers) -> tuple[Numbers, Numbers]:
        """Return the places of the steps that work on a device, and a row with the split of each.

        There may be thousands of steps, so this cuts the whole run's intervals, and makes no schedule for each.
        """
        whole = self.whole
        compute = whole.of_kind(device, KERNEL)
        busy = whole.of_kind(device, KERNEL, COLLECTIVE)
        work = whole.of_kind(device, KERNEL, COLLECTIVE, COPY, MEMSET)
        last_kind = COLLECTIVE if split.follows_profiler(whole) and len(busy.starts) else MEMSET
        counted_tasks = (whole.device == device) & (whole.kind <= last_kind) & (step_of_task >= 0)
        starts = np.full(len(self.indices), LAST_ID)
        np.minimum.at(starts, step_of_task[counted_tasks], whole.start[counted_tasks])
        places = np.flatnonzero(starts < LAST_ID)
        if not len(places):
            return places, np.zeros((0, len(Split._fields)), np.int64)
        last_step = self._tasks_of(list(self.indices)[places[-1]])
        edges = np.maximum.accumulate(np.r_[starts[places], split.window(last_step, device)[1]])
        edges = np.clip(edges, *whole.reach)
        compute_ns, busy_ns, work_ns = (np.diff(intervals.length_before(edges)) for intervals in (compute, busy, work))
        return places, np.c_[compute_ns, busy_ns - compute_ns, work_ns - busy_ns, np.diff(edges) - work_ns]
