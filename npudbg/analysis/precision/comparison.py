"""Compares two runs node by node."""

from pathlib import Path
from typing import NamedTuple

from npudbg.analysis.precision.cause import Cause, Inquiry, narrowest_type
from npudbg.analysis.precision.distance import Distance, aligned, distance
from npudbg.analysis.precision.nodes import Node, Pair, adopt_names, nodes_of, paired
from npudbg.analysis.precision.sweep import Results, Sweep
from npudbg.errors import NpudbgError
from npudbg.kernels.tensors import FLOATS, Array, float_limits
from npudbg.text import listed
from npudbg.trace import progress
from npudbg.trace.reader import Trace

LOWEST_COSINE = 0.99


class Row(NamedTuple):
    """A node, at the run in which it first diverged, or else at its worst."""

    pair: Pair
    distance: Distance | None
    output: int = 0
    """Which of its results lie furthest apart."""
    note: str | None = None
    """Why there is no distance."""

    @property
    def name(self) -> str:
        return self.pair.a.name


class ValueDiff(NamedTuple):
    paths: tuple[Path, Path]
    names: tuple[str, str]
    lowest_cosine: float
    rows: list[Row]
    first: Row | None
    cause: Cause | None
    types: dict[Pair, tuple[str, str]]
    """For the nodes of the cause, the least precise type in which each side computed."""
    unpaired: tuple[list[str], list[str]]
    """The nodes that only A has, and those that only B has."""

    def diverges(self, row: Row) -> bool:
        return row.distance is not None and row.distance.diverges(self.lowest_cosine)


def _is_clamped(array: Array, element: int) -> bool:
    """Whether an element has what saturation makes of Inf or NaN."""
    dtype = array.dtype.name
    return dtype in FLOATS and abs(float(array.flat[element])) in (0, float_limits(dtype)[0])


def _compared(pair: Pair, a: Results, b: Results) -> Row:
    if a.missing or b.missing:
        return Row(pair, None, note=f"its values in {'A' if a.missing else 'B'} are {a.missing or b.missing}")
    found = []
    arrays = []
    for one, other in zip(a.tensors, b.tensors, strict=False):
        both = aligned(one, other)
        if both is None:
            return Row(pair, None, note=f"its shapes differ: {list(one.array.shape)} and {list(other.array.shape)}")
        found.append(distance(*both))
        arrays.append(both)
    worst = max(found, key=lambda one: one.badness)
    output = found.index(worst)
    if a.is_saturated != b.is_saturated and worst.max_abs_error and worst.loss != "not finite":
        clamped = arrays[output][0 if a.is_saturated else 1]
        if _is_clamped(clamped, worst.worst_element):  # Otherwise only a mask was.
            worst = worst._replace(loss="saturated", lost_in="A" if a.is_saturated else "B")
    return Row(pair, worst, output)


def _nodes(a: Trace, b: Trace) -> tuple[list[Node], list[Node]]:
    sides = nodes_of(a), nodes_of(b)
    if not any(sides):  # Neither ran a model, so operators are all that there is.
        sides = nodes_of(a, by_operator=True), nodes_of(b, by_operator=True)
    for trace, nodes in zip((a, b), sides, strict=True):
        if not nodes and trace.is_imported:
            raise NpudbgError(f"{trace.name_shown} holds no results of kernels. Give a recorded run, or tensor dumps.")
        if not nodes:
            raise NpudbgError(f"{trace.name_shown} ran no node of a model or a module. Use `diff` without --values.")
    adopt_names(sides[0], b, sides[1])
    adopt_names(sides[1], a, sides[0])
    return sides


def _names(nodes: list[Node]) -> list[str]:
    return list(dict.fromkeys(node.name for node in nodes))


def _one_row_each(every: list[Row], lowest_cosine: float) -> list[Row]:
    """Pick a row for each name, and order them as the nodes first ran. A module's own kernels stay at their line."""
    places: dict[tuple[str, int | None], int] = {}
    picked: dict[str, Row] = {}

    def place(row: Row) -> int:
        node = row.pair.a
        return places.setdefault((node.name, node.last.stack_id if node.is_pytorchs else None), len(places))

    for row in every:
        place(row)
        known = picked.setdefault(row.name, row).distance
        if row.distance and (not known or (not known.diverges(lowest_cosine) and row.distance.badness > known.badness)):
            picked[row.name] = row
    return sorted(picked.values(), key=place)


def _measured(a: Trace, b: Trace, pairs: list[Pair]) -> list[Row]:
    sweeps = Sweep(a, [pair.a for pair in pairs]), Sweep(b, [pair.b for pair in pairs])
    every = []
    for done, pair in enumerate(pairs):
        progress.report(f"comparing values: node {done + 1:,} of {len(pairs):,}")
        every.append(_compared(pair, sweeps[0].take(pair.a), sweeps[1].take(pair.b)))
    return every


def compare_values(a: Trace, b: Trace, lowest_cosine: float = LOWEST_COSINE) -> ValueDiff:
    if not -1 <= lowest_cosine <= 1:
        raise NpudbgError(f"A cosine lies from -1 to 1, so {lowest_cosine} cannot be its limit. Try {LOWEST_COSINE}.")
    sides = _nodes(a, b)
    pairs = paired(*sides)
    if not pairs:
        raise NpudbgError(
            f"The two have no node in common. {a.name_shown} has {listed(_names(sides[0]))}, and {b.name_shown} has "
            f"{listed(_names(sides[1]))}. Give two runs of one model."
        )
    try:
        every = _measured(a, b, pairs)
        distances = {row.pair: row.distance for row in every if row.distance}
        if not distances:
            raise NpudbgError(f"No node can be compared. For {every[0].name}, {every[0].note}.")
        first = next((row for row in every if row.distance and row.distance.diverges(lowest_cosine)), None)
        cause = Inquiry((a, b), distances, first.pair).cause() if first else None
    finally:
        progress.report("")
    blamed = [verdict.pair for verdict in cause.chain] if cause else []
    shared = {pair.a.name for pair in pairs}
    only_a, only_b = ([name for name in _names(nodes) if name not in shared] for nodes in sides)
    return ValueDiff(
        paths=(a.path, b.path),
        names=(a.name_shown, b.name_shown),
        lowest_cosine=lowest_cosine,
        rows=_one_row_each(every, lowest_cosine),
        first=first,
        cause=cause,
        types={pair: (narrowest_type(a, pair.a), narrowest_type(b, pair.b)) for pair in blamed},
        unpaired=(only_a, only_b),
    )
