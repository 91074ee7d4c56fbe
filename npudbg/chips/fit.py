"""Fits the five parameters of each family to measured kernels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import ceil, exp, log, sqrt
from statistics import median
from typing import NamedTuple

from msgspec import structs

from npudbg.chips.chip import Chip, Family
from npudbg.chips.cost import duration_ns, estimate
from npudbg.chips.families import FAMILIES, VARIANTS
from npudbg.chips.shapes import Work

# The least and the most that is physically plausible, in the order of Family's fields.
_BOUNDS = ((800, 80_000), (5, 1000), (0.002, 0.95), (0.2, 0.95), (0.02, 0.99))
_MOST_NS_FOR_A_PIECE = 20_000  # Attention's second parameter is the time for a whole piece of its work.
# What it costs to move each by a factor of e from its start, in units of one kernel's log error. Large kernels
# say little about the fixed cost, so that is held more firmly.
_PULL = (0.4, 0.1, 0.1, 0.4, 0.1)
# These families' instructions issue near the peak rate. Without this floor, a fit blames arithmetic for L2 misses.
_LEAST_EFFICIENCY = {"elementwise": 0.45, "cast": 0.45, "copy": 0.45, "fill": 0.45}
_NOISE = 0.05  # Errors below this count quadratically and those above it linearly, so that outliers weigh little.
_STEPS = (0.8, 0.4, 0.2, 0.1, 0.05, 0.02)
_MOST_SAMPLES = 300
FOLDS = 5


class Sample(NamedTuple):
    chip: Chip
    work: Work
    measured_ns: float
    weight: float = 1


def _loss(values: Sequence[float], start: Sequence[float], samples: Sequence[Sample]) -> float:
    """Return how badly the parameters fit the samples, plus a penalty for their distance from the start."""
    family = Family(*values)
    errors = ((log(estimate(chip, family, work).total_ns / ns), weight) for chip, work, ns, weight in samples)
    moved = sum(pull * log(now / max(first, 0.001)) ** 2 for pull, now, first in zip(_PULL, values, start, strict=True))
    return sum(weight * sqrt(error * error + _NOISE * _NOISE) for error, weight in errors) + moved


def _fit_family(start: Family, samples: Sequence[Sample]) -> Family:
    """Fit one family by a pattern search on the logarithms. Pairs move too, since parameters trade off."""
    first: tuple[float, ...] = structs.astuple(start)
    lows, highs = map(list, zip(*_BOUNDS, strict=True))
    lows[2] = _LEAST_EFFICIENCY.get(samples[0].work.family, lows[2])
    if samples[0].work.family == "attention":
        highs[1] = _MOST_NS_FOR_A_PIECE
    if samples[0].work.product:  # Its formula has the cube's losses already.
        highs[2] = 1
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


def _thinned(samples: Sequence[Sample]) -> list[Sample]:
    """Return evenly spread samples that are enough to fit five parameters, and that weigh what all of them do."""
    step = ceil(len(samples) / _MOST_SAMPLES)
    return [sample._replace(weight=sample.weight * step) for sample in samples[::step]]


def fit(start: Mapping[str, Family], samples: Sequence[Sample]) -> dict[str, Family]:
    """Fit every family, and then every variant from its family. With few samples, one stays near its start."""
    members = defaultdict(list)
    for sample in samples:
        if sample.work.core != "aicpu" and sample.measured_ns > 0 and sample.work.least is None:
            members[sample.work.variant or sample.work.family].append(sample)
    fitted = dict(start)
    for name in (*FAMILIES, *VARIANTS):
        if members[name]:
            first = fitted.get(name) or fitted[VARIANTS[name][0]]
            fitted[name] = _fit_family(first, _thinned(members[name]))
    return fitted


def error(families: Mapping[str, Family], sample: Sample) -> float:
    chip = structs.replace(sample.chip, families=dict(families))
    return abs(duration_ns(chip, sample.work) / sample.measured_ns - 1)


def folds(samples: Sequence[Sample]) -> list[int]:
    """Give each sample a fold. Kernels that do the same work share one, so that a held-out shape is really unseen."""
    keys = [(work.family, work.read_bytes + work.written_bytes, work.operations) for _, work, *_ in samples]
    fold = {key: index % FOLDS for index, key in enumerate(sorted(set(keys)))}
    return [fold[key] for key in keys]


def held_out_error(start: Mapping[str, Family], samples: Sequence[Sample]) -> float:
    """Return the median error on samples that were left out of the fit, in turn."""
    placed = list(zip(folds(samples), samples, strict=True))
    fits = [fit(start, [sample for fold, sample in placed if fold != out]) for out in range(FOLDS)]
    return median(error(fits[fold], sample) for fold, sample in placed)
