"""A device's time split into compute, exposed communication, copies and idle, and the cause of each idle gap."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from npudbg.analysis.profile.intervals import is_sorted
from npudbg.analysis.profile.schedule import COLLECTIVE, COPY, KERNEL, MEMSET, UNKNOWN, WAIT, Schedule
from npudbg.trace.columns import Numbers
from npudbg.trace.queries import profile as queries
from npudbg.trace.reader import Trace

CAUSES = {
    "host": "the host launched the next task late",
    "sync": "the host synchronised, so nothing was queued",
    "copy": "a blocking copy kept the host from queueing",
    "wait": "the next task waited for an event or a callback",
    "dispatch": "the next task had been launched, and was on its way",
    "unknown": "unknown: the files have no launch times",
}
HOST, SYNC, BLOCKING_COPY, EVENT, DISPATCH, NO_CAUSE = range(len(CAUSES))
_KIND_BITS = 4
_LONGEST_ECHO_NS = 1_000_000
"""A launch that comes later than this after a waiting call has returned is late for a reason of the host's own."""


class Split(NamedTuple):
    """A device's time. Each moment counts once, for the first of these that applies."""

    compute_ns: int = 0
    exposed_communication_ns: int = 0
    copy_ns: int = 0
    idle_ns: int = 0


def follows_profiler(schedule: Schedule) -> bool:
    """Say whether copies at the two ends of a run or a step are left out, as the profiler's own tables do."""
    return bool(schedule.collectives.size) or queries.has_stated_steps(schedule.trace)


def window(schedule: Schedule, device: int) -> tuple[int, int]:
    """Return the time from a device's first work to its last.

    Where the trace has steps or communication, copies at the two ends do not count, as in the profiler's own
    step_trace_time table. As there, a step lasts until the next one begins.
    """
    work = schedule.of_kind(device, KERNEL, COLLECTIVE)
    if not (follows_profiler(schedule) and len(work.starts)):
        work = schedule.of_kind(device, KERNEL, COLLECTIVE, COPY, MEMSET)
    return int(work.starts[0]), max(int(work.ends[-1]), schedule.lasts_until.get(device, 0))


def split_of(schedule: Schedule, device: int) -> Split:
    start_ns, end_ns = np.clip(window(schedule, device), *schedule.reach).tolist()
    compute_ns = schedule.of_kind(device, KERNEL).within(start_ns, end_ns).total
    busy = schedule.of_kind(device, KERNEL, COLLECTIVE).within(start_ns, end_ns)
    busy_ns = busy.total
    copy_ns = schedule.of_kind(device, COPY, MEMSET).within(start_ns, end_ns).outside(busy)
    return Split(compute_ns, busy_ns - compute_ns, copy_ns, end_ns - start_ns - busy_ns - copy_ns)


def summed(splits: Iterable[Split]) -> Split:
    return Split(*map(sum, zip(*splits, strict=True)))


class Times(NamedTuple):
    by_device: dict[int, Split]
    untold: frozenset[int]
    """The devices of which the files have only the collectives. Their compute and idle time are unknown, and 0 here."""


def stated_splits(trace: Trace) -> dict[str | None, dict[int, Split]]:
    """Return the splits of a folded job or of a step_trace_time table, by step and device. The table has no copies."""
    by_step: dict[str | None, dict[int, Split]] = {}
    if trace.is_folded:
        for number, device, *times in queries.folded_times(trace):
            by_step.setdefault(None if number is None else str(number), {})[device] = Split(*(ns or 0 for ns in times))
        return by_step
    for step, device, compute_ns, communication_ns, free_ns in queries.stated_step_times(trace):
        by_step.setdefault(step, {})[device] = Split(int(compute_ns), int(communication_ns), 0, int(free_ns))
    return by_step


def _stated_by_device(trace: Trace, step_number: int | None) -> dict[int, Split]:
    """Return each device's stated split, for one step or for all."""
    stated = stated_splits(trace)
    if step_number is not None or trace.is_folded:
        return stated.get(None if step_number is None else str(step_number), {})
    devices = {device for step in stated.values() for device in step}
    return {device: summed(step[device] for step in stated.values() if device in step) for device in devices}


def devices_with_own_tasks(schedule: Schedule) -> set[int]:
    """Return the devices whose split follows from their tasks. An import may have only a device's collectives."""
    if not schedule.trace.is_imported:
        return set(schedule.devices)
    return set(schedule.devices) & set(np.unique(schedule.device[schedule.kind != COLLECTIVE]).tolist())


def times_of(schedule: Schedule, step: int | None) -> Times:
    """Return each device's split: from its tasks, or else as the files state it."""
    trace = schedule.trace
    by_device = _stated_by_device(trace, step)
    by_device |= {device: split_of(schedule, device) for device in devices_with_own_tasks(schedule)}
    if trace.is_folded:
        untold = {device for _, device, compute_ns, *_ in queries.folded_times(trace) if compute_ns is None}
    else:
        untold = set(schedule.devices) - set(by_device)
        by_device |= {
            device: Split(exposed_communication_ns=schedule.of_kind(device, COLLECTIVE).total) for device in untold
        }
    return Times(dict(sorted(by_device.items())), frozenset(untold))


class Gaps(NamedTuple):
    """The stretches in which a device was idle, as one array for each fact."""

    start: Numbers
    end: Numbers
    cause: Numbers
    """A place in CAUSES."""
    following: Numbers
    """The index of the task that ends the gap."""
    call: Numbers
    """The id of the call that made the host wait, or 0."""


_NO_GAPS = Gaps(*np.empty((len(Gaps._fields), 0), np.int64))


def _first_starting(schedule: Schedule, indices: Numbers, times: Numbers) -> Numbers:
    """Return the first of these tasks that starts from each time on. Of tasks that start together, work is first."""
    keys = (schedule.start[indices] << _KIND_BITS) + schedule.kind[indices]
    if not is_sorted(keys):
        order = np.argsort(keys, kind="stable")
        indices, keys = indices[order], keys[order]
    return np.asarray(indices[np.minimum(np.searchsorted(keys, times << _KIND_BITS), len(indices) - 1)])


def _gaps_on(schedule: Schedule, device: int) -> Gaps:
    """Return the gaps that end on a device within the schedule's reach. Each cause overrides those before it."""
    on_device = np.flatnonzero(schedule.device == device)
    if not len(on_device):
        return _NO_GAPS
    busy = schedule.of_kind(device, KERNEL, COLLECTIVE, COPY, MEMSET).within(*window(schedule, device))
    within_reach = slice(*np.searchsorted(busy.starts[1:], schedule.reach))
    start, end = busy.ends[:-1][within_reach], busy.starts[1:][within_reach]
    following = _first_starting(schedule, on_device, end)
    submit = schedule.submit[following]
    cause = np.where(submit == UNKNOWN, NO_CAUSE, DISPATCH)

    # A wait stood before the next task in its stream, and lasted through at least the first half of the gap.
    previous = schedule.previous[following]
    after_wait = np.flatnonzero((previous >= 0) & (schedule.kind[previous] >= WAIT))
    waits = previous[after_wait]
    began_before = schedule.start[waits] <= start[after_wait]
    lasted = 2 * schedule.end[waits] >= start[after_wait] + end[after_wait]
    cause[after_wait[began_before & lasted]] = EVENT

    is_launched_late = (submit != UNKNOWN) & (submit + schedule.launch_lag_ns > start)
    cause[is_launched_late] = HOST

    # The host was late because it sat in a call that returned only once the device had run dry.
    calls = schedule.background.waiting_calls
    last_call = np.searchsorted(calls.end[1:], submit, "right")
    returned = calls.end[last_call]
    after_call = np.flatnonzero(is_launched_late & (returned >= start) & (submit <= returned + _LONGEST_ECHO_NS))
    cause[after_call] = np.where(calls.synchronizes[last_call[after_call]], SYNC, BLOCKING_COPY)
    call = np.zeros(len(start), np.int64)
    call[after_call] = calls.id[last_call[after_call]]
    return Gaps(start, end, cause, following, call)


def gaps_of(schedule: Schedule) -> Gaps:
    """Return the gaps of all devices."""
    by_device = [_gaps_on(schedule, device) for device in sorted(devices_with_own_tasks(schedule))] or [_NO_GAPS]
    if len(by_device) == 1:
        return by_device[0]
    return Gaps(*map(np.concatenate, zip(*by_device, strict=True)))
