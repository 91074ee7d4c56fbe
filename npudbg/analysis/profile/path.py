"""The critical path: from the last work backwards, each task's latest precondition."""

import numpy as np

from npudbg._core.paths import follow
from npudbg.analysis.profile.schedule import MEMSET, UNKNOWN, WAIT, Mask, Schedule, is_sorted
from npudbg.trace.columns import Numbers


def _latest_before(schedule: Schedule, times: Numbers) -> Numbers:
    """For each task, the one that ended last by that time, other than a wait. In an import, on the same device."""
    can_be = (schedule.kind != WAIT) & (schedule.end > schedule.start)

    def among(mask: Mask, times: Numbers) -> Numbers:
        ended = np.flatnonzero(mask)
        if not is_sorted(ends := schedule.end[ended]):
            order = np.argsort(ends, kind="stable")
            ended, ends = ended[order], ends[order]
        return np.asarray(np.r_[-1, ended][np.searchsorted(ends, times, "right")])

    if not schedule.trace.is_imported:
        return among(can_be, times)
    found = np.full(len(times), -1)
    for device in np.unique(schedule.device):
        here = schedule.device == device
        found[here] = among(can_be & here, times[here])
    return found


def _preconditions(schedule: Schedule) -> Numbers:
    """A task that the host launched late hangs on whatever ended last before the launch."""
    start, end, before = schedule.start, schedule.end, schedule.previous
    is_wait, has_launch = schedule.kind == WAIT, schedule.submit != UNKNOWN
    queued = (before >= 0) & has_launch & (end[before] >= schedule.submit + schedule.launch_lag_ns)
    found = np.where(queued, before, _latest_before(schedule, np.where(has_launch, schedule.submit, start)))
    if schedule.trace.is_imported:
        releaser = _latest_before(schedule, end)
        return np.where(is_wait & (releaser >= 0) & (end[releaser] > start), releaser, found)
    asking = np.flatnonzero(schedule.cause > 0)
    cause = np.minimum(np.searchsorted(schedule.id, schedule.cause[asking]), len(start) - 1)
    held = (schedule.id[cause] == schedule.cause[asking]) & (end[cause] >= start[asking])
    found[asking[held]] = cause[held]
    return found


def critical_path(schedule: Schedule) -> Numbers:
    """Indices, in the order of time."""
    work = np.flatnonzero(schedule.kind <= MEMSET)
    if not len(work):
        return work
    length = follow(
        _preconditions(schedule), int(work[np.argmax(schedule.end[work])]), path := np.empty_like(schedule.id)
    )
    return np.asarray(path[:length][::-1])
