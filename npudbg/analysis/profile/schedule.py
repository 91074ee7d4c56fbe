"""The tasks that ran, as arrays, and arithmetic on sets of intervals."""

from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npudbg.trace.reader import Trace

Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]
UNKNOWN = -(1 << 62)
KINDS = ("kernel", "collective", "copy", "memset", "wait", "record", "callback", "control")
KERNEL, COLLECTIVE, COPY, MEMSET, WAIT, RECORD = range(6)


class Intervals(NamedTuple):
    """Sorted, and apart from each other."""

    starts: Numbers
    ends: Numbers

    @classmethod
    def covering(cls, starts: Numbers, ends: Numbers) -> "Intervals":
        if not len(starts):
            return cls(starts, ends)
        order = np.argsort(starts, kind="stable")
        starts, reach = starts[order], np.maximum.accumulate(ends[order])
        opens = np.flatnonzero(np.r_[True, starts[1:] > reach[:-1]])
        return cls(starts[opens], reach[np.r_[opens[1:] - 1, -1]])

    def union(self, other: "Intervals") -> "Intervals":
        return Intervals.covering(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends])

    def within(self, start: int, end: int) -> "Intervals":
        kept = (self.ends > start) & (self.starts < end)
        return Intervals(np.maximum(self.starts[kept], start), np.minimum(self.ends[kept], end))

    @property
    def total(self) -> int:
        return int((self.ends - self.starts).sum())

    def outside(self, other: "Intervals") -> int:
        """How much of it the other does not cover."""
        return self.union(other).total - other.total


def table(trace: Trace, sql: str, columns: int) -> Numbers:
    """The result of a query of integers, by column."""
    try:
        return np.fromiter(chain.from_iterable(trace.rows(sql)), np.int64).reshape(-1, columns).T
    except (TypeError, ValueError, OverflowError):
        raise trace.damaged("a time is not a whole number") from None


def _looked_up(keys: Numbers, pairs: Numbers, trace: Trace) -> Numbers:
    at = np.searchsorted(pairs[0], keys)
    if len(keys) and at.max() >= len(pairs[0]):
        raise trace.damaged("a task has no stream or no launch")
    return np.asarray(pairs[1][at])


class Schedule:
    """In the order of task ids. A place in the arrays is called an index."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        sql = f"""SELECT id, stream_id, launch_id, iif(coalesce(call_id, span_id), submit_ns, {UNKNOWN}), start_ns,
                  end_ns, coalesce(cause_id, 0) FROM _task WHERE start_ns NOT NULL AND end_ns NOT NULL"""
        self.id, self.stream, self.launch, self.submit, self.start, self.end, self.cause = table(trace, sql, 7)
        cases = " ".join(f"WHEN '{kind}' THEN {number}" for number, kind in enumerate(KINDS))
        sql = f"SELECT l.id, CASE kind {cases} ELSE {len(KINDS)} END FROM _launch l JOIN _plan p ON p.id = l.plan_id"
        self.kind = _looked_up(self.launch, table(trace, sql + " ORDER BY 1", 2), trace)
        devices = table(trace, "SELECT id, coalesce(device, 0) FROM _stream ORDER BY 1", 2)
        self.device = _looked_up(self.stream, devices, trace)
        self.collectives = table(trace, "SELECT coalesce(device, 0), start_ns, start_ns + dur_ns FROM _collective", 3)
        self.devices: list[int] = np.unique(np.r_[self.device[self.kind <= MEMSET], self.collectives[0]]).tolist()

    def covered(self, mask: Mask) -> Intervals:
        return Intervals.covering(self.start[mask], self.end[mask])

    def of_kind(self, device: int, *kinds: int) -> Intervals:
        found = self.covered((self.device == device) & np.isin(self.kind, kinds))
        whole = self.collectives[1:, self.collectives[0] == device]
        return found.union(Intervals(*whole)) if COLLECTIVE in kinds else found

    @cached_property
    def previous(self) -> Numbers:
        """The index of the task before each in its stream, or -1."""
        order, found = np.lexsort((self.id, self.end, self.stream)), np.full(len(self.id), -1)
        follows = np.flatnonzero(self.stream[order][1:] == self.stream[order][:-1])
        found[order[follows + 1]] = order[follows]
        return found

    @cached_property
    def launch_lag_ns(self) -> int:
        """How long a launch takes to reach an idle device."""
        lags = (self.start - self.submit)[(self.submit != UNKNOWN) & (self.kind == KERNEL)]
        return int(lags.min()) if len(lags) else 0

    def longest(self, mask: Mask) -> int:
        """The id of the longest of these tasks."""
        return int(self.id[mask][np.argmax((self.end - self.start)[mask])])
