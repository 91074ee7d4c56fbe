"""Operators that only move elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from npudbg.kernels import indexing
from npudbg.kernels.indexing import Indexing, Pick
from npudbg.kernels.operator import (
    Operator,
    Problem,
    axis_of,
    bad_attr,
    bad_index,
    bad_input,
    bad_type,
)
from npudbg.kernels.tensors import EVERY_TYPE, INTEGERS, Array, Shape, Spec


def gather_axes(problem: Problem) -> tuple[int, int]:
    """Return the axis that a gather indexes, and the number of batch dimensions."""
    x, indices = problem.input(0), problem.input(1)
    if indices.dtype not in INTEGERS:
        raise bad_type(f"the indices are {indices.dtype}, but must be integers")
    if not x.shape:
        raise bad_input("it cannot gather from a scalar")
    batch = problem.attrs["batch_dims"]
    if batch < 0:
        batch += len(indices.shape)
    axis = axis_of((problem.integers(2, "axis") or [batch])[0], len(x.shape))
    if not 0 <= batch <= min(axis, len(indices.shape)) or x.shape[:batch] != indices.shape[:batch]:
        raise bad_attr(f"batch_dims {batch} does not fit {x}, {indices} and axis {axis}")
    return axis, batch


def _infer_gather(problem: Problem) -> list[Spec]:
    axis, batch = gather_axes(problem)
    x = problem.input(0)
    return [Spec(x.dtype, x.shape[:axis] + problem.input(1).shape[batch:] + x.shape[axis + 1 :])]


def _gather(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    x, indices = arrays[:2]
    axis, batch = gather_axes(problem)
    rows = x.shape[axis]
    lowest = -rows if problem.attrs["negative_index_support"] else 0
    is_bad = (indices < lowest) | (indices >= rows)
    if is_bad.any():
        raise bad_index(1, indices, is_bad, lowest, rows - 1)
    indices = indices.astype(np.intp)
    if not batch:
        return [np.take(x, indices, axis)]
    return [np.array([np.take(x[at], indices[at], axis - batch) for at in np.ndindex(x.shape[:batch])])]


def _gathered(problem: Problem, arrays: Sequence[Any], shape: Shape) -> Pick:
    axis, batch = gather_axes(problem)
    return indexing.rows(shape, axis, arrays[1], batch)


def _slices(problem: Problem) -> tuple[slice, ...]:
    x = problem.input(0)
    offsets, sizes = problem.integers(1, "offsets", "begin"), problem.integers(2, "size")
    if offsets is None or sizes is None:
        raise bad_attr("it needs offsets and size, as inputs or as attributes")
    if not len(offsets) == len(sizes) == len(x.shape):
        raise bad_input(f"offsets {offsets} and size {sizes} need one entry for each dimension of {x}")
    slices = []
    for offset, size, length in zip(offsets, sizes, x.shape, strict=True):
        stop = length if size == -1 else offset + size
        if not 0 <= offset <= stop <= length:
            raise bad_input(f"offsets {offsets} and size {sizes} reach outside {x}")
        slices.append(slice(offset, stop))
    return tuple(slices)


def _infer_slice(problem: Problem) -> list[Spec]:
    return [Spec(problem.input(0).dtype, tuple(part.stop - part.start for part in _slices(problem)))]


def _permutation(problem: Problem) -> list[int]:
    rank = len(problem.input(0).shape)
    given = problem.integers(1, "perm")
    order = list(range(rank))[::-1] if given is None else [axis_of(axis, rank) for axis in given]
    if sorted(order) != list(range(rank)):
        raise bad_attr(f"perm {given} is no permutation of {rank} dimensions")
    return order


def _infer_transpose(problem: Problem) -> list[Spec]:
    x = problem.input(0)
    return [Spec(x.dtype, tuple(x.shape[axis] for axis in _permutation(problem)))]


def _concat(names: tuple[str, ...], axis_first: bool) -> Operator:
    """Build a concatenation. Its axis is an attribute, or an input before (Concat) or after (ConcatV2) the tensors."""

    def axis_slots(problem: Problem) -> list[int]:
        """Return the slot of the input that holds the axis, in a list that is empty if none does."""
        last = len(problem.inputs) - 1
        slot = 0 if axis_first else last
        candidate = problem.input(slot)
        tensor = problem.input(last - slot)
        has_attribute = "concat_dim" in problem.attrs or "axis" in problem.attrs
        is_one_integer = candidate.dtype in ("int32", "int64") and candidate.shape in ((), (1,))
        if is_one_integer and last > 0 and (not has_attribute or candidate.dtype != tensor.dtype):
            return [slot]
        return []

    def layout(problem: Problem) -> tuple[list[int], int]:
        """Return the slots of the tensors to join, and the axis."""
        given = axis_slots(problem)
        slots = [slot for slot in range(len(problem.inputs)) if slot not in given]
        axis = problem.integers(given[0] if given else len(problem.inputs), "concat_dim", "axis") or [0]
        return slots, axis_of(axis[0], len(problem.input(slots[0]).shape))

    def infer(problem: Problem) -> list[Spec]:
        slots, axis = layout(problem)
        shapes = [problem.input(slot).shape for slot in slots]
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1 or not shapes[0]:
            raise bad_input(f"shapes {[list(shape) for shape in shapes]} do not join along axis {axis}")
        joined = (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
        return [Spec(problem.same_type(*slots), joined)]

    def compute(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
        slots, axis = layout(problem)
        return [np.concatenate([arrays[slot] for slot in slots], axis)]

    return Operator(
        names,
        (1, 4096),
        EVERY_TYPE,
        infer,
        compute,
        other_attrs=("concat_dim", "axis"),
        parameters=axis_slots,
        typed_by=-1 if axis_first else 0,
    )


OPERATORS = [
    Operator(
        ("Gather", "GatherV2", "GatherV2D", "GatherV3"),
        (2, 3),
        EVERY_TYPE,
        _infer_gather,
        _gather,
        {"batch_dims": 0, "negative_index_support": False},
        other_attrs=("axis",),
        parameters=lambda _: (2,),
        indexing=Indexing((0,), (1, 2), _gathered),
    ),
    Operator(
        ("Slice", "SliceD"),
        (1, 3),
        EVERY_TYPE,
        _infer_slice,
        lambda problem, arrays: [arrays[0][_slices(problem)]],
        other_attrs=("offsets", "begin", "size"),
        parameters=lambda _: (1, 2),
        indexing=Indexing((0,), (1, 2), lambda problem, *_: _slices(problem)),
    ),
    Operator(
        ("Transpose", "TransposeD"),
        (1, 2),
        EVERY_TYPE,
        _infer_transpose,
        lambda problem, arrays: [arrays[0].transpose(_permutation(problem))],
        other_attrs=("perm",),
        parameters=lambda _: (1,),
    ),
    _concat(("Concat", "ConcatD"), axis_first=True),
    _concat(("ConcatV2", "ConcatV2D"), axis_first=False),
]
