"""Operators that give a tensor another shape. Their sizes are attributes."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from npudbg.kernels.indexing import Indexing, Pick
from npudbg.kernels.operator import Operator, Problem, axis_of, bad_attr, broadcast
from npudbg.kernels.tensors import EVERY_TYPE, Array, Shape, Spec

_Shapes = Callable[..., Sequence[Shape]]


def _operator(name: str, shapes: _Shapes, values: Callable[..., Sequence[Array]], *attrs: str, **more: Any) -> Operator:
    """Build an operator of one input. `shapes` takes its shape and `values` its array, each followed by `attrs`."""

    def given(problem: Problem) -> list[Any]:
        for attr in attrs:
            if attr not in problem.attrs:
                raise bad_attr(f"the attribute {attr} is missing")
        return [problem.attrs[attr] for attr in attrs]

    def infer(problem: Problem) -> list[Spec]:
        x = problem.input(0)
        results = shapes(x.shape, *given(problem))
        if any(type(size) is not int or size < 0 for shape in results for size in shape):
            raise bad_attr(f"{', '.join(attrs)} lead from {x} to the shapes {results}")
        return [Spec(x.dtype, tuple(shape)) for shape in results]

    def compute(problem: Problem, arrays: Sequence[Array]) -> Sequence[Array]:
        return values(arrays[0], *given(problem))

    return Operator((name,), (1, 1), EVERY_TYPE, infer, compute, other_attrs=attrs, **more)


def _reshaped(old: Shape, wanted: Shape) -> list[Shape]:
    rest = prod(size for size in wanted if size != -1)
    shape = tuple(prod(old) // max(rest, 1) if size == -1 else size for size in wanted)
    if prod(shape) != prod(old) or wanted.count(-1) > 1:
        raise bad_attr(f"the shape {list(old)} cannot become {list(wanted)}")
    return [shape]


def _broadcast(old: Shape, wanted: Shape) -> list[Shape]:
    if broadcast(old, wanted) != wanted:
        raise bad_attr(f"the shape {list(old)} does not broadcast to {list(wanted)}")
    return [wanted]


def _slices(begin: Shape, end: Shape, strides: Shape) -> tuple[slice, ...]:
    return tuple(slice(*each) for each in zip(begin, end, strides, strict=True))


def _strided(shape: Shape, *limits: Shape) -> list[Shape]:
    return [tuple(len(range(size)[part]) for size, part in zip(shape, _slices(*limits), strict=True))]


def _strided_pick(problem: Problem, *_: object) -> Pick:
    return _slices(problem.attrs["begin"], problem.attrs["end"], problem.attrs["strides"])


def _parts(shape: Shape, sizes: Shape, axis: int) -> list[Shape]:
    axis = axis_of(axis, len(shape))
    if not shape or sum(sizes) != shape[axis]:
        raise bad_attr(f"the parts {list(sizes)} do not add up to axis {axis} of {list(shape)}")
    return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]


def _padded(shape: Shape, paddings: Sequence[Shape], _: float) -> list[Shape]:
    if any(len(pair) != 2 or min(pair) < 0 for pair in paddings):
        raise bad_attr("paddings must be a pair of sizes for each dimension, none negative")
    return [tuple(size + sum(pair) for size, pair in zip(shape, paddings, strict=True))]


def _multiplied(shape: Shape, multiples: Shape) -> list[Shape]:
    return [tuple(size * times for size, times in zip(shape, multiples, strict=True))]


def _repeat(x: Array, multiples: Shape) -> list[Array]:
    for axis, times in enumerate(multiples):
        if times != 1:
            x = np.repeat(x, times, axis)
    return [x]


OPERATORS = [
    _operator("Reshape", _reshaped, lambda x, _: [x], "shape"),
    _operator("BroadcastTo", _broadcast, lambda x, shape: [np.broadcast_to(x, shape)], "shape"),
    _operator(
        "StridedSlice",
        _strided,
        lambda x, *limits: [x[_slices(*limits)]],
        "begin",
        "end",
        "strides",
        indexing=Indexing((0,), (), _strided_pick),
    ),
    _operator(
        "SplitV", _parts, lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis), "size_splits", "split_dim"
    ),
    _operator("Pad", _padded, lambda x, pads, value: [np.pad(x, pads, constant_values=value)], "paddings", "value"),
    _operator("Tile", _multiplied, lambda x, multiples: [np.tile(x, multiples)], "multiples"),
    _operator("UpsampleNearest", _multiplied, _repeat, "multiples"),
]
