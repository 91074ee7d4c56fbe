"""The critical path. It runs backwards from the last work, through whatever each task waited for last."""

import zlib
from collections import Counter
from typing import NamedTuple

import numpy as np

from npudbg._core.paths import follow
from npudbg.analysis.profile.intervals import Intervals, is_sorted
from npudbg.analysis.profile.schedule import KINDS, MEMSET, UNKNOWN, WAIT, Mask, Schedule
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
    before_launch = _latest_before(schedule, schedule.launched)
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


class Path(NamedTuple):
    """The critical path. It may have millions of tasks, so their ids stay packed until they are asked for."""

    length: int
    time_ns: dict[str, int]
    """Its time by kind of task."""
    pieces: list[bytes]
    """The differences between its tasks' ids, in the order of time. Each piece starts from 0."""

    def task_ids(self) -> list[int]:
        pieces = (np.frombuffer(zlib.decompressobj().decompress(one, 8 * self.length), "<i8") for one in self.pieces)
        return [task_id for differences in pieces for task_id in np.cumsum(differences).tolist()]


def _time_by_kind(schedule: Schedule, path: Numbers, since_ns: int) -> dict[str, int]:
    """Return the time of a part of the path. A task counts only from the end of the one before it."""
    starts, ends, kinds = schedule.start[path], schedule.end[path], schedule.kind[path]
    reached = np.maximum.accumulate(ends)
    own_ns = np.maximum(ends - np.maximum(starts, np.r_[since_ns, reached[:-1]]), 0)
    by_kind = {KINDS[kind]: int(own_ns[kinds == kind].sum()) for kind in range(MEMSET + 1)}
    if schedule.collectives.size and schedule.trace.is_imported and not by_kind["collective"]:
        is_on_path = np.isin(schedule.collectives[0], schedule.device[path])  # A real timeline has only their pieces.
        collectives = Intervals.covering(*schedule.collectives[1:, is_on_path]).within(since_ns, reached[-1])
        is_work = kinds <= MEMSET
        by_kind["collective"] = collectives.outside(Intervals.covering(starts[is_work], ends[is_work]))
    return by_kind | {"host and waits": int(reached[-1] - since_ns) - sum(by_kind.values())}


class PathFinder:
    """Follows the path backwards through the stretches of a run, from the last to the first."""

    def __init__(self, outline: Schedule) -> None:
        work = np.flatnonzero(outline.kind <= MEMSET)
        self._next_id = int(outline.id[work[np.argmax(outline.end[work])]]) if len(work) else None
        self._length = 0
        self._time_ns = Counter[str]()
        self._pieces: list[bytes] = []

    def follow(self, schedule: Schedule) -> None:
        """Follow the path until it leads to a task that ended before the schedule's reach."""
        if self._next_id is None or self._next_id not in schedule.id:
            return
        is_earlier = schedule.end < schedule.reach[0]
        preconditions = _preconditions(schedule)
        preconditions[is_earlier] = -1
        path = np.empty_like(schedule.id)
        length = follow(preconditions, int(np.searchsorted(schedule.id, self._next_id)), path)
        path = path[:length][::-1]
        first = path[0]
        if is_earlier[first]:
            self._next_id = int(schedule.id[first])
            self._add(schedule, path[1:], int(schedule.end[first]))
        else:
            self._next_id = None
            self._add(schedule, path, int(schedule.start[first]))

    def _add(self, schedule: Schedule, path: Numbers, since_ns: int) -> None:
        if len(path):
            self._length += len(path)
            self._time_ns.update(_time_by_kind(schedule, path, since_ns))
            self._pieces.append(zlib.compress(np.diff(schedule.id[path], prepend=0).astype("<i8").tobytes(), 1))

    @property
    def path(self) -> Path:
        time_ns = {kind: ns for kind, ns in self._time_ns.items() if ns}
        return Path(self._length, time_ns, self._pieces[::-1])
