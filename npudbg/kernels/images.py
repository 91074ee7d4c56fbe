"""Pooling and batch normalisation, on tensors whose channels come second."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from npudbg.kernels.operator import Operator, Problem, bad_attr, bad_input
from npudbg.kernels.tensors import FLOATS, Array, Spec, widened

_WINDOW_ATTRS = ("ksize", "strides", "dilations", "pads")
_LARGEST_WINDOW = 1 << 16


class _Axis(NamedTuple):
    """How a pooling window moves along one spatial axis."""

    window: int
    stride: int
    dilation: int
    pad_before: int
    pad_after: int
    output_size: int

    def slices(self) -> list[slice]:
        """Return, for each position within the window, the elements that it meets as the window moves."""
        length = (self.output_size - 1) * self.stride + 1
        starts = (position * self.dilation for position in range(self.window))
        return [slice(start, start + length, self.stride) for start in starts]


def _axes(problem: Problem) -> list[_Axis]:
    x = problem.input(0)
    attrs = problem.attrs
    rank = len(x.shape) - 2
    window, strides, dilations = (attrs.get(name) or (1,) * rank for name in ("ksize", "strides", "dilations"))
    pads = attrs.get("pads") or (0,) * 2 * rank
    if {len(window), len(strides), len(dilations), len(pads) / 2} != {rank} or rank < 1:
        raise bad_attr(f"ksize, strides and dilations need one entry for each spatial axis of {x}, and pads two")
    if min(*window, *strides, *dilations) < 1 or min(pads) < 0 or np.prod(window, dtype=float) > _LARGEST_WINDOW:
        raise bad_attr("ksize, strides and dilations must be positive, and pads not negative")
    found = []
    for axis, size in enumerate(x.shape[2:]):
        before, after = pads[2 * axis : 2 * axis + 2]
        stride = strides[axis]
        travel = size + before + after - dilations[axis] * (window[axis] - 1) - 1
        count = travel // stride + 1
        if attrs["ceil_mode"]:
            count = (travel + stride - 1) // stride + 1
            if (count - 1) * stride >= size + before:  # The last window would start in the padding.
                count -= 1
        if count < 1:
            raise bad_input(f"the window {list(window)} does not fit into {x}")
        found.append(_Axis(window[axis], stride, dilations[axis], before, after, count))
    return found


def _infer_pool(problem: Problem) -> list[Spec]:
    x = problem.input(0)
    return [Spec(x.dtype, (*x.shape[:2], *(axis.output_size for axis in _axes(problem))))]


def _slide(problem: Problem, x: Array, join: np.ufunc, padding: float, beyond: float) -> Any:
    """Join the elements of each window. `beyond` is the value of what a last window covers past the padding."""
    axes = _axes(problem)
    x = np.pad(x, [(0, 0), (0, 0), *((axis.pad_before, axis.pad_after) for axis in axes)], constant_values=padding)
    overhangs = (max(axis.slices()[-1].stop - size, 0) for axis, size in zip(axes, x.shape[2:], strict=True))
    x = np.pad(x, [(0, 0), (0, 0), *((0, overhang) for overhang in overhangs)], constant_values=beyond)
    positions = product(*(axis.slices() for axis in axes))
    return reduce(join, (x[:, :, *position] for position in positions))


def _max_pool(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    return [_slide(problem, widened(arrays[0]), np.maximum, -np.inf, -np.inf)]


def _average_pool(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    x = widened(arrays[0])
    if divisor := problem.attrs.get("divisor_override"):
        return [_slide(problem, x, np.add, 0, 0) / divisor]
    weight_of_padding = 0 if problem.attrs["exclusive"] else 1
    counts = _slide(problem, np.ones((1, 1, *x.shape[2:]), x.dtype), np.add, weight_of_padding, 0)
    return [_slide(problem, x, np.add, 0, 0) / counts]


def _infer_norm(problem: Problem) -> list[Spec]:
    x = problem.input(0)
    if len(x.shape) < 2 or any(problem.input(slot).shape != x.shape[1:2] for slot in range(1, 5)):
        raise bad_input(f"the scale, offset, mean and variance need one value for each channel of {x}")
    return [Spec(x.dtype, x.shape)]


def _batch_norm(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    x = widened(arrays[0])
    scale, offset, mean, variance = (widened(array).reshape(-1, *[1] * (x.ndim - 2)) for array in arrays[1:])
    return [(x - mean) * (scale / np.sqrt(variance + problem.attrs["epsilon"])) + offset]


OPERATORS = [
    Operator(("MaxPool",), (1, 1), FLOATS, _infer_pool, _max_pool, {"ceil_mode": False}, _WINDOW_ATTRS),
    Operator(
        ("AvgPool",),
        (1, 1),
        FLOATS,
        _infer_pool,
        _average_pool,
        {"ceil_mode": False, "exclusive": True},
        (*_WINDOW_ATTRS, "divisor_override"),
    ),
    Operator(("BNInfer",), (5, 5), FLOATS, _infer_norm, _batch_norm, {"epsilon": 1e-5}),
]
