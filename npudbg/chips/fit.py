"""Fits the five parameters of each family to measured kernels."""

from collections.abc import Mapping, Sequence
from math import exp, log, sqrt
from statistics import median
from typing import NamedTuple

from msgspec import structs

from npudbg.chips.chip import Chip, Family
from npudbg.chips.cost import duration_ns, estimate
from npudbg.chips.workload import Work

# The least and the most that is physically plausible, in the order of Family's fields.
_BOUNDS = ((800, 40_000), (5, 1000), (0.02, 0.95), (0.2, 0.95), (0.02, 0.99))
# What it costs to move each by a factor of e from its start, in units of one kernel's log error. Large kernels
# say little about the fixed cost, so that is held more firmly.
_PULL = (0.4, 0.1, 0.1, 0.4, 0.1)
# These families' instructions issue near the peak rate. Without this floor, a fit blames arithmetic for L2 misses.
_LEAST_EFFICIENCY = {"elementwise": 0.45, "cast": 0.45, "copy": 0.45, "fill": 0.45}
_NOISE = 0.05  # Errors below this count quadratically and those above it linearly, so that outliers weigh little.
_STEPS = (0.8, 0.4, 0.2, 0.1, 0.05, 0.02)
FOLDS = 5


class Sample(NamedTuple):
    chip: Chip
    work: Work
    measured_ns: float


def _loss(values: Sequence[float], start: Sequence[float], samples: Sequence[Sample]) -> float:
    """Return how badly the parameters fit the samples, plus a penalty for their distance from the start."""
    family = Family(*values)
    errors = (log(estimate(chip, family, work).total_ns / measured_ns) for chip, work, measured_ns in samples)
    moved = sum(pull * log(now / max(first, 0.001)) ** 2 for pull, now, first in zip(_PULL, values, start, strict=True))
    return sum(sqrt(error * error + _NOISE * _NOISE) for error in errors) + moved


def _fit_family(start: Family, samples: Sequence[Sample]) -> Family:
    """Fit one family by a pattern search on the logarithms. Pairs move too, since parameters trade off."""
    first: tuple[float, ...] = structs.astuple(start)
    lows, highs = map(list, zip(*_BOUNDS, strict=True))
    lows[2] = _LEAST_EFFICIENCY.get(samples[0].work.family, lows[2])
    values = [min(max(value, low), high) for value, low, high in zip(first, lows, highs, strict=True)]
    best = _loss(values, first, samples)
    axes = range(len(values))
    moves = [{i: sign} for i in axes for sign in (1, -1)]
    moves += [{i: one, j: other} for i in axes for j in range(i) for one in (1, -1) for other in (1, -1)]
    for step in _STEPS:
        before = best + 1
        while best < before - 1e-3:
            before = best
            for move in moves:
                tried = [min(max(values[i] * exp(step * move.get(i, 0)), lows[i]), highs[i]) for i in axes]
                if (loss := _loss(tried, first, samples)) < best:
                    values, best = tried, loss
    return Family(*(float(f"{value:.3g}") for value in values))


def fit(start: Mapping[str, Family], samples: Sequence[Sample]) -> dict[str, Family]:
    """Fit every family. One with no samples keeps its start, and one with few stays near it."""
    usable = [sample for sample in samples if sample.work.core != "aicpu" and sample.measured_ns > 0]
    members = {name: [sample for sample in usable if sample.work.family == name] for name in start}
    return {name: _fit_family(start[name], members[name]) if members[name] else start[name] for name in start}


def error(families: Mapping[str, Family], sample: Sample) -> float:
    chip = structs.replace(sample.chip, families=dict(families))
    return abs(duration_ns(chip, sample.work) / sample.measured_ns - 1)


def folds(samples: Sequence[Sample]) -> list[int]:
    """Give each sample a fold. Kernels that do the same work share one, so that a held-out shape is really unseen."""
    keys = [(work.family, work.read_bytes + work.written_bytes, work.operations) for _, work, _ in samples]
    fold = {key: index % FOLDS for index, key in enumerate(sorted(set(keys)))}
    return [fold[key] for key in keys]


def held_out_error(start: Mapping[str, Family], samples: Sequence[Sample]) -> float:
    """Return the median error on samples that were left out of the fit, in turn."""
    placed = list(zip(folds(samples), samples, strict=True))
    fits = [fit(start, [sample for fold, sample in placed if fold != out]) for out in range(FOLDS)]
    return median(error(fits[fold], sample) for fold, sample in placed)
