"""A selection from a tensor, with everything about it that is too slow to work out while drawing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npudbg.analysis import pictures, statistics
from npudbg.analysis.pictures import Framing, Picture
from npudbg.analysis.statistics import Statistics
from npudbg.analysis.values import Values
from npudbg.kernels.tensors import Array, widened
from npudbg.tui.widgets.lines import Span

_BINS = 64


def shares(numbers: Array, found: Statistics) -> Array:
    """Return where each number lies between the least and the greatest, from 0 to 1."""
    low = float(found.min or 0) / 2  # Halves cannot overflow when they are subtracted.
    high = float(found.max or 0) / 2
    return np.asarray((numbers.astype(np.float64) / 2 - low) / ((high - low) or 1))


@dataclass(frozen=True)
class Loaded:
    """The elements of a selection. Apart from `coordinates`, the arrays are flat."""

    shape: tuple[int, ...]
    raw: Array
    numbers: Array
    known: Array | None
    changed: Array | None
    coordinates: list[Array]
    """For each axis of the whole tensor, each element's index along it, in the selection's shape."""
    statistics: Statistics
    histogram: Array
    framings: Sequence[Framing] = ()
    """The pictures that its bytes are known to hold."""

    @classmethod
    def of(
        cls, values: Values, changed: Array | None, coordinates: list[Array], framings: Sequence[Framing] = ()
    ) -> "Loaded":
        raw = np.ravel(values.array)
        found = statistics.summarize(values)
        bins = (shares(statistics.finite_elements(values), found) * _BINS).astype(np.intp)
        return cls(
            shape=values.array.shape,
            raw=raw,
            numbers=widened(raw),
            known=None if values.known is None else np.ravel(values.known),
            changed=None if changed is None else np.ravel(changed),
            coordinates=coordinates,
            statistics=found,
            histogram=np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS),
            framings=framings,
        )

    @property
    def picture_count(self) -> int:
        return pictures.count_in(self.raw.reshape(self.shape), self.framings)

    def picture(self, number: int) -> Picture:
        return pictures.picture_in(self.raw.reshape(self.shape), self.framings, number)

    def index_of(self, element: int) -> list[int]:
        """Return an element's index in the whole tensor."""
        place = np.unravel_index(element, self.shape)
        return [int(along[place]) for along in self.coordinates]

    def is_known(self, element: int) -> bool:
        return self.known is None or bool(self.known[element])

    def has_changed(self, element: int) -> bool:
        return self.changed is not None and bool(self.changed[element])

    def text(self, element: int) -> Span:
        if not self.is_known(element):
            return "?", "muted"
        text = statistics.number(self.numbers[element].item())
        if not np.isfinite(self.numbers[element]):
            return text, "fail strong"
        if self.has_changed(element):
            return text, "warn"
        return text, "muted" if text == "0" else ""
