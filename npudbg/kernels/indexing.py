"""Which elements of a table an operator touches, where its indices decide that.

A *pick* has one entry for each axis of the table: a slice, or an array of coordinates. All the arrays are flat and of
one length, and hold only valid coordinates. So `table[pick]` gives the touched elements.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from npudbg.kernels.tensors import Array, Shape

if TYPE_CHECKING:
    from npudbg.kernels.operator import Problem

Pick = tuple[slice | Array, ...]
MOST_RANGES = 1 << 17
_MOST_INDICES = 1 << 21


class TooManyIndices(Exception):
    """Following the indices would cost far more than the operator itself."""


class Indexing(NamedTuple):
    """How an operator indexes."""

    tables: tuple[int, ...]
    """The positions of the operands of which it touches only a part. The outputs are counted after the inputs."""
    index_slots: tuple[int, ...]
    """The inputs whose values decide that part."""
    pick: Callable[["Problem", Sequence[Any], Shape], Pick]
    """Takes the problem, the inputs' values and the table's shape."""


def by_axes(shape: Shape, indices: Sequence[Array | None]) -> Pick:
    """Pick as NumPy's indexing with arrays does. None takes a whole axis, and a mask covers as many axes as it has.

    A negative index counts from the end. One that is out of range is left out, since it makes the task fail.
    """
    by_axis: list[Array | None] = []
    for index in indices:
        if index is not None and index.dtype.kind == "b":
            by_axis += np.nonzero(index)
        else:
            by_axis.append(index)
    given = {axis: index for axis, index in enumerate(by_axis) if index is not None}
    if prod(np.broadcast_shapes(*(index.shape for index in given.values()))) > _MOST_INDICES:
        raise TooManyIndices
    flat = [index.astype(np.int64).ravel() for index in np.broadcast_arrays(*given.values())]
    in_range = [(-shape[axis] <= index) & (index < shape[axis]) for axis, index in zip(given, flat, strict=True)]
    is_valid = np.logical_and.reduce(in_range)
    pick: list[slice | Array] = [slice(None)] * len(shape)
    for axis, index in zip(given, flat, strict=True):
        pick[axis] = index[is_valid] % max(shape[axis], 1)
    return tuple(pick)


def rows(shape: Shape, axis: int, indices: Array, batch_dims: int = 0) -> Pick:
    """Pick whole slices along one axis. The first `batch_dims` axes of the indices run along those of the table."""
    batches = np.indices(indices.shape, sparse=True)[:batch_dims]
    return by_axes(shape, [*batches, *[None] * (axis % len(shape) - batch_dims), indices])


def elements(shape: Shape, axis: int, indices: Array) -> Pick:
    """Pick one element for each index, as gather and scatter do. On the other axes it has the index's own place."""
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = indices
    return by_axes(shape, coordinates)


def flat_elements(shape: Shape, indices: Array) -> Pick:
    """Pick elements by their position in the flattened table, as take and put do."""
    (positions,) = by_axes((prod(shape),), [indices])
    return np.unravel_index(np.asarray(positions), shape)


def by_tuples(shape: Shape, indices: Array, batch_dims: int = 0) -> Pick:
    """Pick slices by the coordinates in the last axis of the indices, as GatherND does."""
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return by_axes(shape, [*batches, *np.moveaxis(indices, -1, 0)])


def _joined(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Join the ranges that touch. They are sorted, and all of one length."""
    begins_anew = np.concatenate([[True], starts[1:] > stops[:-1]])
    return starts[begins_anew], stops[np.roll(begins_anew, -1)]


def byte_ranges(address: int, shape: Shape, strides: Shape, item_bytes: int, pick: Pick) -> Array:
    """Return the (start, stop) addresses of a pick's elements. Each row has its own range, unless there are many."""
    offsets: Any = 0
    whole_axes = []
    for part, size, stride in zip(pick, shape, strides, strict=True):
        if isinstance(part, slice):
            taken = range(size)[part]
            if not taken:
                return np.empty((0, 2), np.int64)
            address += min(taken[0], taken[-1]) * stride
            whole_axes.append((abs(taken.step) * stride, len(taken)))
        else:
            offsets = offsets + part * stride
    # The innermost axes that leave no gap make up one row. Each of the others repeats the rows.
    width = item_bytes
    repeats = []
    for stride, count in sorted(whole_axes):
        if stride <= width:
            width += stride * (count - 1)
        else:
            repeats.append((stride, count))
    starts = np.unique(offsets) + address
    stops = starts + width
    copies = prod(count for _, count in repeats)
    if len(starts) * copies > MOST_RANGES:
        starts, stops = _joined(starts, stops)
    if len(starts) * copies > MOST_RANGES:
        raise TooManyIndices
    ranges = np.stack([starts, stops], 1)
    for stride, count in repeats:
        ranges = (np.arange(count)[:, None, None] * stride + ranges).reshape(-1, 2)
    return ranges
