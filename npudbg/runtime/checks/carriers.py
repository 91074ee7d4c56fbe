"""Which ranges of device memory hold Inf or NaN, and where those values began."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from npudbg._core.engine import Task
from npudbg.kernels.tensors import Array, widened


class Worst(IntEnum):
    """The worst value in an array. -Inf is the mildest, since masks are made of it."""

    FINITE = 0
    NEGATIVE_INF = 1
    POSITIVE_INF = 2
    NAN = 3


def worst_of(array: Array, infinite_from: float = np.inf) -> Worst:
    """Classify an array. On a chip that saturates, `infinite_from` is the value that stands for Inf."""
    if not array.size or array.dtype.kind in "iub":
        return Worst.FINITE
    values = widened(array)
    highest = values.max()
    if np.isnan(highest):
        return Worst.NAN
    if highest >= infinite_from:
        return Worst.POSITIVE_INF
    return Worst.NEGATIVE_INF if values.min() <= -infinite_from else Worst.FINITE


class Cause(Enum):
    OVERFLOW = auto()
    """A result was too large for its type."""
    POLE = auto()
    """A logarithm of 0 or a division by it. Programs do that on purpose, and then select."""
    INVALID = auto()
    """A NaN from finite inputs, such as the root of a negative number."""
    UNMASKED = auto()
    """A mask's -Inf became NaN or +Inf, as in a softmax over a row that is all masked."""
    UPLOADED = auto()
    """An input held +Inf or NaN that no kernel had computed."""
    ASKED_FOR = auto()
    """The program gave +Inf or NaN as an argument."""
    MASK = auto()
    """-Inf that the program gave or built on purpose."""
    IGNORED = auto()
    """The bytes of unwritten memory, or an injected value."""


@dataclass(eq=False)
class Source:
    """Where some non-finite values began."""

    cause: Cause
    task: Task
    count: int
    """How many of the task's results were not finite."""
    position: int | None = None
    """The input that held them, if they were uploaded."""
    mask: "Source | None" = None
    """The mask that they came from, if they were unmasked."""
    is_expected: bool = False
    """Whether a GradScaler provoked them."""
    was_computed_with: bool = False
    """Whether a task has done more with them than move them."""
    first_nan: Task | None = None
    is_reported: bool = False


class Carrier(NamedTuple):
    """A range of addresses in which a task left values from a source. Not every value in it need be one of them."""

    start: int
    stop: int
    dtype: str
    source: Source
    task_id: int


_start = attrgetter("start")
_stop = attrgetter("stop")


class Carriers(list[Carrier]):
    """Carriers by address. No two overlap."""

    def _span(self, start: int, stop: int) -> slice:
        return slice(bisect_right(self, start, key=_stop), bisect_left(self, stop, key=_start))

    def within(self, start: int, stop: int) -> list[Carrier]:
        return self[self._span(start, stop)]

    def overwrite(self, start: int, stop: int, new: Carrier | None = None) -> None:
        """Cut a range out of the carriers, and put `new` in its place."""
        span = self._span(start, stop)
        covered = self[span]
        kept = []
        if covered and covered[0].start < start:
            kept.append(covered[0]._replace(stop=start))
        if new:
            kept.append(new)
        if covered and covered[-1].stop > stop:
            kept.append(covered[-1]._replace(start=stop))
        self[span] = kept
