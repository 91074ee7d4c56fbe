"""The tasks that ran, as arrays, and arithmetic on sets of intervals."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from npudbg.trace.columns import NULL, Numbers, table, whole
from npudbg.trace.reader import Trace

Mask = NDArray[np.bool_]
UNKNOWN = NULL
KINDS = ("kernel", "collective", "copy", "memset", "wait", "record", "callback", "control")
KERNEL, COLLECTIVE, COPY, MEMSET, WAIT, RECORD = range(6)


def is_sorted(values: Numbers) -> bool:
    return bool((values[1:] >= values[:-1]).all())


class Intervals(NamedTuple):
    """Sorted, and apart from each other."""

    starts: Numbers
    ends: Numbers

    @classmethod
    def covering(cls, starts: Numbers, ends: Numbers) -> "Intervals":
        if not len(starts):
            return cls(starts, ends)
        if not is_sorted(starts):
            order = np.argsort(starts, kind="stable")
            starts, ends = starts[order], ends[order]
        reach = ends if is_sorted(ends) else np.maximum.accumulate(ends)
        opens = np.r_[True, starts[1:] > reach[:-1], True]
        return cls(starts, reach) if opens.all() else cls(starts[opens[:-1]], reach[opens[1:]])

    def union(self, other: "Intervals") -> "Intervals":
        few, many = sorted((self, other), key=lambda one: len(one.starts))
        if not len(few.starts):
            return many
        at = np.searchsorted(many.starts, few.starts)
        return Intervals.covering(np.insert(many.starts, at, few.starts), np.insert(many.ends, at, few.ends))

    def within(self, start: int, end: int) -> "Intervals":
        if len(self.starts) and start <= self.starts[0] < self.ends[0] and self.starts[-1] < self.ends[-1] <= end:
            return self
        kept = slice(np.searchsorted(self.ends, start, "right"), np.searchsorted(self.starts, end))
        return Intervals(np.maximum(self.starts[kept], start), np.minimum(self.ends[kept], end))

    @property
    def total(self) -> int:
        return int((self.ends.sum(keepdims=True) - self.starts.sum(keepdims=True))[0])

    def outside(self, other: "Intervals") -> int:
        """How much of it the other does not cover."""
        first, last = np.searchsorted(other.ends, self.starts), np.searchsorted(other.starts, self.ends)
        if 4 * (last - first).sum() < len(other.starts):  # Only those that it meets matter.
            near = np.unique(np.repeat(last - np.cumsum(last - first), last - first) + np.arange((last - first).sum()))
            other = Intervals(other.starts[near], other.ends[near])
        return self.union(other).total - other.total


def _looked_up(keys: Numbers, pairs: Numbers, trace: Trace) -> NDArray[np.int16]:
    """Ids count from 1, and the values are small."""
    ids, most = pairs[0], 2 * len(pairs[0]) + 1000
    if len(keys) and not (len(ids) and min(keys.min(), ids[0]) >= 0 and keys.max() <= ids[-1] <= most):
        raise trace.damaged("a task has no stream or no launch")
    by_id = np.zeros(most + 1, np.int16)
    by_id[np.clip(ids, 0, most)] = pairs[1]
    return by_id[keys]


class Schedule:
    """In the order of task ids. A place in the arrays is called an index."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        names = "id", "stream_id", "launch_id", "stack_id", "submit_ns", "start_ns", "end_ns", "cause_id", "status"
        found = whole(trace, "_task", (*names, *("call_id", "span_id") * trace.is_imported))
        if trace.is_imported:
            found[4, (found[9] == NULL) & (found[10] == NULL)] = UNKNOWN
        ran = (found[5] != NULL) & (found[6] != NULL)
        columns = list(found[:9]) if ran.all() else [column[ran] for column in found[:9]]
        self.id, self.stream, self.launch, self.stack, self.submit, self.start, self.end, self.cause, self.status = (
            columns
        )
        self._of_kind: dict[tuple[int, tuple[int, ...]], Intervals] = {}
        cases = " ".join(f"WHEN '{kind}' THEN {number}" for number, kind in enumerate(KINDS))
        sql = f"SELECT l.id, CASE kind {cases} ELSE {len(KINDS)} END FROM _launch l JOIN _plan p ON p.id = l.plan_id"
        self.kind = _looked_up(self.launch, table(trace, sql + " ORDER BY 1", 2), trace)
        devices = table(trace, "SELECT id, coalesce(device, 0) FROM _stream ORDER BY 1", 2)
        self.device = _looked_up(self.stream, devices, trace)
        self.collectives = table(trace, "SELECT coalesce(device, 0), start_ns, start_ns + dur_ns FROM _collective", 3)
        working = [device for device in np.unique(devices[1]) if (self.kind[self.device == device] <= MEMSET).any()]
        self.devices: list[int] = sorted({*map(int, working), *np.unique(self.collectives[0]).tolist()})

    def covered(self, mask: Mask) -> Intervals:
        return Intervals.covering(self.start[mask], self.end[mask])

    def of_kind(self, device: int, *kinds: int) -> Intervals:
        if (device, kinds) not in self._of_kind:
            if kinds[1:]:
                found = self.of_kind(device, *kinds[:-1]).union(self.of_kind(device, kinds[-1]))
            else:
                found = self.covered((self.device == device) & (self.kind == kinds[0]))
            if kinds == (COLLECTIVE,):
                found = found.union(Intervals.covering(*self.collectives[1:, self.collectives[0] == device]))
            self._of_kind[device, kinds] = found
        return self._of_kind[device, kinds]

    @cached_property
    def previous(self) -> Numbers:
        """The index of the task before each in its stream, or -1. A stream's tasks end in the order of their ids."""
        narrow = self.stream.astype(np.min_scalar_type(self.stream.max(initial=0)))
        order, found = np.argsort(narrow, kind="stable"), np.full(len(self.id), -1)
        found[order[1:]], ordered = order[:-1], narrow[order]
        found[order[1:][ordered[1:] != ordered[:-1]]] = -1
        return found

    @cached_property
    def launch_lag_ns(self) -> int:
        """How long a launch takes to reach an idle device."""
        known = (self.submit != UNKNOWN) & (self.kind == KERNEL)
        return int((self.start - self.submit).min(where=known, initial=-NULL)) if known.any() else 0

    def longest(self, mask: Mask) -> int:
        """The id of the longest of these tasks."""
        return int(self.id[mask][np.argmax(self.end[mask] - self.start[mask])])
