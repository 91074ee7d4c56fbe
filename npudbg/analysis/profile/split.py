"""Time as compute, exposed communication, copies and idle, and the cause of each idle gap."""

from typing import NamedTuple

import numpy as np

from npudbg.analysis.profile.schedule import (
    COLLECTIVE,
    COPY,
    KERNEL,
    MEMSET,
    UNKNOWN,
    WAIT,
    Schedule,
    is_sorted,
)
from npudbg.trace.columns import Numbers, whole
from npudbg.trace.reader import Trace

CAUSES = {
    "host": "the host launched the next task late",
    "sync": "the host synchronised, so nothing was queued",
    "copy": "a blocking copy kept the host from queueing",
    "wait": "the next task waited for an event or a callback",
    "dispatch": "the next task had been launched, and was on its way",
    "unknown": "unknown: the files have no launch times",
}
HOST, SYNC, BLOCKING_COPY, EVENT, DISPATCH, NO_CAUSE = range(6)


class Split(NamedTuple):
    """Each moment counts once, for the first of these that applies."""

    compute_ns: int = 0
    exposed_communication_ns: int = 0
    copy_ns: int = 0
    idle_ns: int = 0


def window(schedule: Schedule, device: int) -> tuple[int, int]:
    """From the first work to the last. Where the files have steps or communication, as the profiler's own
    step_trace_time does: copies at the two ends do not count."""
    main = schedule.of_kind(device, KERNEL, COLLECTIVE)
    as_profiler = schedule.collectives.size or schedule.trace.value("SELECT 1 FROM _step")
    work = main if as_profiler and len(main.starts) else schedule.of_kind(device, KERNEL, COLLECTIVE, COPY, MEMSET)
    return int(work.starts[0]), int(work.ends[-1])


def split_of(schedule: Schedule, device: int) -> Split:
    start, end = window(schedule, device)
    compute, main = schedule.of_kind(device, KERNEL), schedule.of_kind(device, KERNEL, COLLECTIVE)
    copies = schedule.of_kind(device, COPY, MEMSET).within(start, end).outside(main)
    return Split(compute.total, main.total - compute.total, copies, end - start - main.total - copies)


def stated_splits(trace: Trace) -> dict[int, Split]:
    """Those of an imported step_trace_time table, which counts copies as idle."""
    sql = """SELECT coalesce(device, 0), total(compute_ns), total(exposed_communication_ns), 0, total(free_ns)
             FROM _step GROUP BY 1"""
    return {device: Split(*map(int, rest)) for device, *rest in trace.rows(sql)}


class Gaps(NamedTuple):
    start: Numbers
    end: Numbers
    cause: Numbers
    following: Numbers
    """The index of the task that ends it."""
    call: Numbers
    """The id of the call that made the host wait, or 0."""


def _waiting_calls(trace: Trace) -> Numbers:
    """The end, id and cause of each call that waits for the device, by end."""
    syncs = "SELECT id FROM _name WHERE text LIKE '%synchronize%'"
    copies = """SELECT id FROM _name WHERE text NOT LIKE '%async%' AND (
                  text LIKE '%memcpy%' OR text LIKE 'runtime.Tensor.%' OR text IN ('aten::copy_', 'aten::item'))"""
    names = {row[0]: cause for sql, cause in ((copies, BLOCKING_COPY), (syncs, SYNC)) for row in trace.rows(sql)}
    ids, name_ids, ends = whole(trace, "_call", ("id", "name_id", "end_ns"))
    at = np.flatnonzero(np.isin(name_ids, list(names)) & (ends != UNKNOWN))
    at = at[np.argsort(ends[at], kind="stable")]
    causes = np.where(np.isin(name_ids[at], [key for key in names if names[key] == SYNC]), SYNC, BLOCKING_COPY)
    return np.asarray(np.c_[[UNKNOWN, 0, HOST], np.stack([ends[at], ids[at], causes])])


def _gaps_on(schedule: Schedule, device: int, calls: Numbers) -> Gaps:
    busy = schedule.of_kind(device, KERNEL, COLLECTIVE, COPY, MEMSET).within(*window(schedule, device))
    start, end = busy.ends[:-1], busy.starts[1:]
    own = np.flatnonzero(schedule.device == device)
    if not len(own):
        return Gaps(*np.empty((5, 0), np.int64))
    ranks = (schedule.start[own] << 4) + schedule.kind[own]  # Of tasks that start together, work comes first.
    if not is_sorted(ranks):
        order = np.argsort(ranks, kind="stable")
        own, ranks = own[order], ranks[order]
    following = own[np.minimum(np.searchsorted(ranks, end << 4), len(own) - 1)]
    submit, before = schedule.submit[following], schedule.previous[following]
    cause, call = np.where(submit == UNKNOWN, NO_CAUSE, DISPATCH), np.zeros(len(start), np.int64)
    at = np.flatnonzero((before >= 0) & (schedule.kind[before] >= WAIT))
    cause[at[(2 * schedule.end[before[at]] >= start[at] + end[at]) & (schedule.start[before[at]] <= start[at])]] = EVENT
    late = (submit != UNKNOWN) & (submit + schedule.launch_lag_ns > start)
    cause[late] = HOST
    latest = np.searchsorted(calls[0, 1:], submit, "right")
    at = np.flatnonzero(late & (calls[0][latest] >= start))
    call[at], cause[at] = calls[1:, latest[at]]
    return Gaps(start, end, cause, following, call)


def gaps_of(schedule: Schedule) -> Gaps:
    calls = _waiting_calls(schedule.trace)
    found = [_gaps_on(schedule, device, calls) for device in schedule.devices] or [Gaps(*np.empty((5, 0), np.int64))]
    return Gaps(*map(np.concatenate, zip(*found, strict=True))) if found[1:] else found[0]
