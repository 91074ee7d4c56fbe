"""Numbers about a tensor's values, and the values as text and as JSON."""

from typing import Any, NamedTuple

import numpy as np

from npudbg.analysis.values import Values
from npudbg.kernels.tensors import Array, widened


class Statistics(NamedTuple):
    """The least, greatest and mean of a tensor's finite elements, and counts of the other elements."""

    min: float | None
    max: float | None
    mean: float | None
    nan: int
    inf: int
    not_recorded: int


def finite_elements(values: Values) -> Array:
    """Return the elements that are known and finite, as one flat array."""
    known = values.array if values.known is None else values.array[values.known]
    flat = widened(known).reshape(-1)
    return flat[np.isfinite(flat)] if flat.dtype.kind == "f" else flat


def summarize(values: Values) -> Statistics:
    finite = finite_elements(values)
    unknown = 0 if values.known is None else int(np.count_nonzero(~values.known))
    nan = int(np.count_nonzero(np.isnan(widened(values.array))))
    inf = values.array.size - finite.size - nan - unknown
    if finite.size == 0:
        return Statistics(None, None, None, nan, inf, unknown)
    with np.errstate(all="ignore"):
        mean = float(finite.mean(dtype=np.float64))
    return Statistics(finite.min().item(), finite.max().item(), mean, nan, inf, unknown)


def as_lists(values: Values) -> Any:
    """Return the values nested as `tolist` does, with None for an unknown element, or None alone if all are unknown."""
    if values.missing:
        return None
    array = widened(values.array)
    if values.known is None:
        return array.tolist()
    return np.where(values.known, array.astype(object), np.array(None)).tolist()


def number(value: Any) -> str:
    """Return an element as text: a float with five digits, and `?` if it is unknown."""
    if value is None:
        return "?"
    if isinstance(value, float):
        return f"{value:.5g}".replace("nan", "NaN").replace("inf", "Inf")
    return str(value)


def describe(statistics: Statistics) -> str:
    parts = []
    if statistics.min is not None:
        parts += [f"min {number(statistics.min)}", f"max {number(statistics.max)}", f"mean {number(statistics.mean)}"]
    parts += [f"NaN {statistics.nan:,}", f"Inf {statistics.inf:,}"]
    if statistics.not_recorded:
        parts.append(f"not recorded {statistics.not_recorded:,}")
    return " · ".join(parts)
