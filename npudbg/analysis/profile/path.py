"""The critical path. It runs backwards from the last work, through whatever each task waited for last."""

import numpy as np

from npudbg._core.paths import follow
from npudbg.analysis.profile.intervals import is_sorted
from npudbg.analysis.profile.schedule import MEMSET, UNKNOWN, WAIT, Mask, Schedule
from npudbg.trace.columns import Numbers


def _last_ended(schedule: Schedule, candidates: Mask, times: Numbers) -> Numbers:
    """Return the index of the candidate that ended last by each time, or -1."""
    indices = np.flatnonzero(candidates)
    ends = schedule.end[indices]
    if not is_sorted(ends):
        order = np.argsort(ends, kind="stable")
        indices, ends = indices[order], ends[order]
    return np.asarray(np.r_[-1, indices][np.searchsorted(ends, times, "right")])


def _latest_before(schedule: Schedule, times: Numbers) -> Numbers:
    """Given a time for each task, return the index of the task that ended last by then, or -1.

    Waits do not count. In an import only the task's own device does, since the devices' clocks may differ.
    """
    candidates = (schedule.kind != WAIT) & (schedule.end > schedule.start)
    if not schedule.trace.is_imported:
        return _last_ended(schedule, candidates, times)
    latest = np.full(len(times), -1)
    for device in np.unique(schedule.device):
        here = schedule.device == device
        latest[here] = _last_ended(schedule, candidates & here, times[here])
    return latest


def _preconditions(schedule: Schedule) -> Numbers:
    """Return, for each task, the index of the one that it waited for last, or -1.

    A task that was queued waited for the one before it in its stream. A task that the host launched late is taken to
    depend on whatever ended last before the launch.
    """
    start, end, previous = schedule.start, schedule.end, schedule.previous
    has_launch = schedule.submit != UNKNOWN
    was_queued = (previous >= 0) & has_launch & (end[previous] >= schedule.submit + schedule.launch_lag_ns)
    before_launch = _latest_before(schedule, np.where(has_launch, schedule.submit, start))
    preconditions = np.where(was_queued, previous, before_launch)
    if schedule.trace.is_imported:  # An import does not say what released a wait.
        releaser = _latest_before(schedule, end)
        was_released = (schedule.kind == WAIT) & (releaser >= 0) & (end[releaser] > start)
        return np.where(was_released, releaser, preconditions)
    with_cause = np.flatnonzero(schedule.cause > 0)
    cause = np.minimum(np.searchsorted(schedule.id, schedule.cause[with_cause]), len(start) - 1)
    was_held = (schedule.id[cause] == schedule.cause[with_cause]) & (end[cause] >= start[with_cause])
    preconditions[with_cause[was_held]] = cause[was_held]
    return preconditions


def critical_path(schedule: Schedule) -> Numbers:
    """Return the indices of the tasks on the critical path, in the order of time."""
    work = np.flatnonzero(schedule.kind <= MEMSET)
    if not len(work):
        return work
    last = int(work[np.argmax(schedule.end[work])])
    path = np.empty_like(schedule.id)
    length = follow(_preconditions(schedule), last, path)
    return np.asarray(path[:length][::-1])
