"""Arithmetic on sets of intervals. A profile has millions, so each operation has a short cut for its usual case."""

from typing import NamedTuple

import numpy as np

from npudbg.trace.columns import Numbers


def is_sorted(values: Numbers) -> bool:
    return bool((values[1:] >= values[:-1]).all())


class Intervals(NamedTuple):
    """A set of times, as sorted intervals that do not touch each other."""

    starts: Numbers
    ends: Numbers

    @classmethod
    def covering(cls, starts: Numbers, ends: Numbers) -> "Intervals":
        """Return the union of intervals that may overlap and come in any order."""
        if not len(starts):
            return cls(starts, ends)
        if not is_sorted(starts):
            order = np.argsort(starts, kind="stable")
            starts, ends = starts[order], ends[order]
        latest_end = ends if is_sorted(ends) else np.maximum.accumulate(ends)
        is_gap = np.r_[True, starts[1:] > latest_end[:-1], True]
        if is_gap.all():
            return cls(starts, latest_end)
        return cls(starts[is_gap[:-1]], latest_end[is_gap[1:]])

    def union(self, other: "Intervals") -> "Intervals":
        few, many = sorted((self, other), key=lambda intervals: len(intervals.starts))
        if not len(few.starts):
            return many
        places = np.searchsorted(many.starts, few.starts)
        return Intervals.covering(np.insert(many.starts, places, few.starts), np.insert(many.ends, places, few.ends))

    def within(self, start: int, end: int) -> "Intervals":
        """Return the part that lies between two times."""
        if len(self.starts) and start <= self.starts[0] < self.ends[0] and self.starts[-1] < self.ends[-1] <= end:
            return self
        kept = slice(np.searchsorted(self.ends, start, "right"), np.searchsorted(self.starts, end))
        return Intervals(np.maximum(self.starts[kept], start), np.minimum(self.ends[kept], end))

    @property
    def total(self) -> int:
        """The summed length."""
        # The two sums may wrap around. Their difference is right anyway, and as arrays they wrap with no warning.
        return int((self.ends.sum(keepdims=True) - self.starts.sum(keepdims=True))[0])

    def length_before(self, times: Numbers) -> Numbers:
        """Return, for each of these times, the length of the part that lies before it."""
        whole = np.r_[0, np.cumsum(self.ends - self.starts)]
        begun = np.searchsorted(self.starts, times)
        still_to_come = np.maximum(np.r_[0, self.ends][begun] - times, 0)
        return np.asarray(whole[begun] - still_to_come)

    def outside(self, other: "Intervals") -> int:
        """Return the length of the part that `other` does not cover."""
        first_met = np.searchsorted(other.ends, self.starts)
        after_last_met = np.searchsorted(other.starts, self.ends)
        counts = after_last_met - first_met
        if 4 * counts.sum() < len(other.starts):  # Few of the other's intervals meet ours, and only those matter.
            met = np.unique(np.repeat(after_last_met - np.cumsum(counts), counts) + np.arange(counts.sum()))
            other = Intervals(other.starts[met], other.ends[met])
        return self.union(other).total - other.total
