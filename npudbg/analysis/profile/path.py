"""The critical path: from the last work backwards, each task's latest precondition."""

import numpy as np

from npudbg.analysis.profile.schedule import MEMSET, UNKNOWN, WAIT, Numbers, Schedule


def _latest_before(schedule: Schedule, times: Numbers) -> Numbers:
    """For each task, the one that ended last by that time, other than a wait. In an import, on the same device."""
    found = np.full(len(times), -1)
    lanes = schedule.device if schedule.trace.is_imported else np.zeros_like(schedule.device)
    for lane in np.unique(lanes):
        asking = np.flatnonzero(lanes == lane)
        ended = asking[(schedule.kind[asking] != WAIT) & (schedule.end[asking] > schedule.start[asking])]
        ended = np.r_[-1, ended[np.argsort(schedule.end[ended], kind="stable")]]
        found[asking] = ended[np.searchsorted(schedule.end[ended[1:]], times[asking], "right")]
    return found


def _preconditions(schedule: Schedule) -> Numbers:
    """A task that the host launched late hangs on whatever ended last before the launch."""
    start, end, before = schedule.start, schedule.end, schedule.previous
    is_wait, has_launch = schedule.kind == WAIT, schedule.submit != UNKNOWN
    queued = (before >= 0) & has_launch & (end[before] >= schedule.submit + schedule.launch_lag_ns)
    found = np.where(queued, before, _latest_before(schedule, np.where(has_launch, schedule.submit, start)))
    cause = np.minimum(np.searchsorted(schedule.id, schedule.cause), len(start) - 1)
    held = (schedule.id[cause] == schedule.cause) & (end[cause] >= start)
    if schedule.trace.is_imported:
        releaser = _latest_before(schedule, end)
        return np.where(is_wait & (releaser >= 0) & (end[releaser] > start), releaser, found)
    return np.where(held, cause, found)


def critical_path(schedule: Schedule) -> Numbers:
    """Indices, in the order of time."""
    work = np.flatnonzero(schedule.kind <= MEMSET)
    if not len(work):
        return work
    before, at = _preconditions(schedule).tolist(), int(work[np.argmax(schedule.end[work])])
    path = []
    while at >= 0:
        path.append(at)
        before[at], at = -1, before[at]  # Clocks that disagree could make a loop.
    return np.array(list(dict.fromkeys(path))[::-1])
