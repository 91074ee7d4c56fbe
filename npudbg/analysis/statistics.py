"""Numbers about a tensor's values, and the values as text and as JSON."""

from typing import Any, NamedTuple

import numpy as np

from npudbg.analysis.values import Values
from npudbg.kernels.tensors import Array, widened


class Statistics(NamedTuple):
    """The least, greatest and mean of the finite elements, and counts of the others."""

    min: float | None
    max: float | None
    mean: float | None
    nan: int
    inf: int
    not_recorded: int


def finite_elements(values: Values) -> Array:
    array = widened(values.array if values.known is None else values.array[values.known]).reshape(-1)
    return array[np.isfinite(array)] if array.dtype.kind == "f" else array


def summarize(values: Values) -> Statistics:
    finite, unknown = finite_elements(values), 0 if values.known is None else int((~values.known).sum())
    nan = int(np.isnan(widened(values.array)).sum())
    inf = values.array.size - finite.size - nan - unknown
    if finite.size == 0:
        return Statistics(None, None, None, nan, inf, unknown)
    with np.errstate(all="ignore"):
        mean = float(finite.mean(dtype=np.float64))
    return Statistics(finite.min().item(), finite.max().item(), mean, nan, inf, unknown)


def as_lists(values: Values) -> Any:
    """As `tolist` nests them, with None for what is not known."""
    array = widened(values.array)
    if values.known is None:
        return array.tolist()
    return None if values.missing else np.where(values.known, array.astype(object), np.array(None)).tolist()


def number(value: Any) -> str:
    if value is None:
        return "?"
    return f"{value:.5g}".replace("nan", "NaN").replace("inf", "Inf") if isinstance(value, float) else str(value)


def describe(statistics: Statistics) -> str:
    parts = [f"{name} {number(getattr(statistics, name))}" for name in ("min", "max", "mean")]
    parts = [
        *(parts if statistics.min is not None else []),
        f"NaN {statistics.nan:,}",
        f"Inf {statistics.inf:,}",
    ]
    if statistics.not_recorded:
        parts.append(f"not recorded {statistics.not_recorded:,}")
    return " · ".join(parts)
