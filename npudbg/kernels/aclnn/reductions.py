"""The aclnn operators that reduce, scan or sort along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from npudbg.kernels.aclnn.definition import (
    Call,
    Definition,
    axes_in,
    axis_in,
    computed_by,
    inferred_by,
    named_type,
    require,
    require_rank,
    require_shape,
    require_type,
    spec_of,
    with_size,
)
from npudbg.kernels.aclnn.promotion import computing, promoted, type_of
from npudbg.kernels.tensors import FLOATS, NUMBERS, Array, Spec, widened

_PARTIAL_RESULT_BYTES = 2048
_INDEX_BYTES = 8


def partial_results(_: Call) -> int:
    """Return the room in which the cores of a reduction join their parts."""
    return _PARTIAL_RESULT_BYTES


def _reduction(
    name: str,
    signature: str,
    op_type: str,
    read: Callable[[Call], tuple[Sequence[int], bool, str]],
    dtypes: Sequence[str] = (*NUMBERS, "bool"),
) -> Definition:
    """Build a reduction. `read` gives a call's axes, whether they stay, and the type. No axes means all."""

    def infer(call: Call) -> Spec:
        axes, keeps, dtype = read(call)
        require(dtype in dtypes, f"it cannot compute in {dtype}, only in {', '.join(dtypes)}")
        shape = inferred_by(op_type, Spec("float32", call.self.shape), axes=axes_in(call.self, axes), keep_dims=keeps)
        return Spec(dtype, shape.shape)

    def compute(call: Call) -> Array:
        axes, _, dtype = read(call)
        values = computing(call.self, dtype)
        if dtype == "bool":
            values = values.astype(np.int64)
        return computed_by(op_type, values, axes=axes_in(values, axes))[0]

    return Definition(name, signature, infer, compute, scratch=partial_results)


def _infer_norm(call: Call) -> Spec:
    require_type(call, "self", FLOATS)
    op_type = "ReduceMax" if math.isinf(call.pScalar) else "ReduceSum"
    return inferred_by(op_type, call.self, axes=axes_in(call.self, call.dim), keep_dims=call.keepdim)


def _norm(call: Call) -> Any:
    sizes = np.abs(widened(call.self))
    axes = axes_in(sizes, call.dim) or None
    order = float(call.pScalar)
    if math.isinf(order):
        return sizes.max(axes) if order > 0 else sizes.min(axes)
    if order == 0:
        return (sizes != 0).sum(axes)
    return (sizes**order).sum(axes) ** (1 / order)


def _infer_arg_max(call: Call) -> Spec:
    require_type(call, "self", NUMBERS)
    axis_in(call.self, call.dim)
    return Spec("int64", inferred_by("ReduceMax", call.self, axes=(call.dim,), keep_dims=call.keepdim).shape)


def _infer_scan(call: Call) -> Spec:
    axis_in(call.self, call.dim)
    return Spec(named_type(call.dtype), call.self.shape)


def _scan(call: Call) -> Any:
    values = np.atleast_1d(computing(call.self, named_type(call.dtype)))
    return values.cumsum(call.dim, values.dtype)


def _order(call: Call, is_descending: bool) -> Array:
    """Return the places of the elements in sorted order. Equal ones keep their order, and NaN is the largest."""
    values = np.atleast_1d(widened(call.self))
    if not is_descending:
        return values.argsort(call.dim, stable=True)
    from_the_end = np.flip(values, call.dim).argsort(call.dim, stable=True)
    return np.asarray(values.shape[call.dim] - 1 - np.flip(from_the_end, call.dim))


def _infer_sort(call: Call) -> tuple[Spec, Spec]:
    axis_in(call.self, call.dim)
    return spec_of(call.self), Spec("int64", call.self.shape)


def _with_values(call: Call, order: Array) -> tuple[Array, Array]:
    return np.take_along_axis(np.atleast_1d(call.self), order, call.dim), order


def _infer_top(call: Call) -> tuple[Spec, Spec]:
    axis = axis_in(call.self, call.dim)
    length = call.self.shape[axis] if call.self.shape else 1
    require(0 <= call.k <= length, f"k is {call.k}, but axis {axis} has {length} elements")
    values = with_size(call.self, axis, call.k)
    return values, Spec("int64", values.shape)


def _top(call: Call) -> tuple[Array, Array]:
    return _with_values(call, _order(call, call.largest).take(range(call.k), call.dim))


def _sorting_room(call: Call) -> int:
    return int(call.self.elements * (call.self.item_bytes + _INDEX_BYTES))


def _softmax(name: str, header: str = "") -> Definition:
    def infer(call: Call) -> Spec:
        require_type(call, "self", FLOATS)
        return inferred_by(name, call.self, axes=(axis_in(call.self, call.dim),))

    def compute(call: Call) -> Array:
        return computed_by(name, widened(call.self), axes=(call.dim,))[0]

    return Definition(name, "self, int64_t dim, out out", infer, compute, header, is_elementwise=True)


def _infer_cross_entropy(call: Call) -> tuple[Spec, Spec]:
    require_type(call, "features labels", FLOATS)
    require_rank(call, "features", 2)
    require_shape(call, "labels", call.features.shape)
    return Spec(call.features.dtype, call.features.shape[:1]), spec_of(call.features)


def _cross_entropy(call: Call) -> tuple[Array, Array]:
    (logarithms,) = computed_by("LogSoftmax", widened(call.features))
    labels = widened(call.labels)
    return -(labels * logarithms).sum(1), np.exp(logarithms) - labels


def _infer_dot(call: Call) -> Spec:
    require_type(call, "self tensor", NUMBERS)
    require_rank(call, "self", 1)
    require_shape(call, "tensor", call.self.shape)
    return Spec(promoted(call.self, call.tensor), ())


def _dot(call: Call) -> Any:
    dtype = promoted(call.self, call.tensor)
    return computing(call.self, dtype) @ computing(call.tensor, dtype)


DEFINITIONS = [
    _reduction("Max", "self, out out", "ReduceMax", lambda call: ((), False, type_of(call.self))),
    _reduction("Min", "self, out out", "ReduceMin", lambda call: ((), False, type_of(call.self))),
    _reduction(
        "Amax",
        "self, ints dim, bool keepDim, out out",
        "ReduceMax",
        lambda call: (call.dim, call.keepDim, type_of(call.self)),
    ),
    _reduction(
        "Mean",
        "self, ints dim, bool keepDim, dtype dtype, out out",
        "ReduceMean",
        lambda call: (call.dim, call.keepDim, named_type(call.dtype)),
        NUMBERS,
    ),
    _reduction(
        "ReduceSum",
        "self, ints dims, bool keepDims, dtype dtype, out out",
        "ReduceSum",
        lambda call: (call.dims, call.keepDims, named_type(call.dtype)),
    ),
    Definition(
        "Norm", "self, scalar pScalar, ints dim, bool keepdim, out out", _infer_norm, _norm, scratch=partial_results
    ),
    Definition(
        "ArgMax",
        "self, int64_t dim, bool keepdim, out out",
        _infer_arg_max,
        lambda call: np.atleast_1d(widened(call.self)).argmax(call.dim),
        "argmax",
        partial_results,
    ),
    Definition("Cumsum", "self, int64_t dim, dtype dtype, out out", _infer_scan, _scan, scratch=partial_results),
    Definition("Dot", "self, tensor, out out", _infer_dot, _dot, scratch=partial_results),
    Definition(
        "Argsort",
        "self, int64_t dim, bool descending, out out",
        lambda call: _infer_sort(call)[1],
        lambda call: _order(call, call.descending),
        scratch=_sorting_room,
    ),
    Definition(
        "Sort",
        "self, bool stable, int64_t dim, bool descending, out valuesOut, out indicesOut",
        _infer_sort,
        lambda call: _with_values(call, _order(call, call.descending)),
        scratch=_sorting_room,
    ),
    Definition(
        "Topk",
        "self, int64_t k, int64_t dim, bool largest, bool sorted, out valuesOut, out indicesOut",
        _infer_top,
        _top,
        scratch=_sorting_room,
    ),
    _softmax("Softmax"),
    _softmax("LogSoftmax", "logsoftmax"),
    Definition(
        "SoftmaxCrossEntropyWithLogits",
        "features, mutable labels, out loss, out backprop",
        _infer_cross_entropy,
        _cross_entropy,
    ),
]
