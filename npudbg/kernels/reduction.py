"""Reductions, and the normalisations that are built on them."""

from collections.abc import Callable, Sequence
from itertools import dropwhile
from typing import Any

import numpy as np

from npudbg.kernels.operator import Operator, Problem, axis_of, bad_attr, bad_input, broadcast
from npudbg.kernels.tensors import FLOATS, NUMBERS, Array, Shape, Spec, widened

_SPLIT_ELEMENTS = 1 << 16  # A row this long is split among cores, which join their sums in the workspace.
_PARTIAL_SUM_BYTES = 64 * 32


def _axes(given: Sequence[int], rank: int) -> Shape:
    return tuple(sorted({axis_of(axis, rank) for axis in given})) if rank else ()


def _reduced(shape: Shape, axes: Shape, keep: bool = True) -> Shape:
    """Return the shape after a reduction, whose axes become 1 or, without `keep`, go."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes)


def reduction_axes(problem: Problem) -> Shape:
    rank = len(problem.input(0).shape)
    given = problem.integers(1, "axes", "axis")
    if given == [] and problem.attrs["noop_with_empty_axes"]:
        return ()
    return _axes(given or range(rank), rank)


def _reduction(name: str, function: Callable[[Array, Shape], Any], needs_elements: bool = False) -> Operator:
    def infer(problem: Problem) -> list[Spec]:
        x = problem.input(0)
        axes = reduction_axes(problem)
        if needs_elements and any(x.shape[axis] == 0 for axis in axes):
            raise bad_input(f"{x} has no elements to reduce")
        keep = problem.attrs["keep_dims"] or problem.attrs.get("keepdims", False)
        return [Spec(x.dtype, _reduced(x.shape, axes, keep))]

    def workspace(problem: Problem) -> int:
        results = max(problem.outputs[0].elements, 1)
        return results * _PARTIAL_SUM_BYTES if problem.input(0).elements // results >= _SPLIT_ELEMENTS else 0

    return Operator(
        (name, name + "D"),
        (1, 2),
        NUMBERS,
        infer,
        lambda problem, arrays: [function(widened(arrays[0]), reduction_axes(problem))],
        {"keep_dims": False, "noop_with_empty_axes": False},
        other_attrs=("axes", "axis", "keepdims"),
        parameters=lambda _: (1,),
        workspace=workspace,
        variant=lambda problem: "split" if workspace(problem) else "",
    )


def _position_of_extreme(name: str, function: Callable[[Array, int], Any]) -> Operator:
    """Return ArgMax or ArgMin. The axis is an input, or in the forms that end in D an attribute."""

    def axis(problem: Problem) -> int:
        given = problem.integers(1, "dimension", "axis")
        if given is None or len(given) != 1:
            raise bad_input("it needs exactly one axis, as in1 or as the attribute dimension")
        return axis_of(given[0], len(problem.input(0).shape))

    def infer(problem: Problem) -> list[Spec]:
        x = problem.input(0)
        if not x.shape or x.shape[axis(problem)] == 0:
            raise bad_input(f"{x} has no elements to choose from")
        return [Spec(problem.declared_type(("int32", "int64"), "int32"), _reduced(x.shape, (axis(problem),), False))]

    return Operator(
        (name + "V2", name + "D", name),
        (1, 2),
        NUMBERS,
        infer,
        lambda problem, arrays: [function(widened(arrays[0]), axis(problem))],
        other_attrs=("dimension", "axis", "output_type"),
        parameters=lambda _: (1,),
    )


def _mean(x: Array, axes: Shape) -> Any:
    count = int(np.prod([x.shape[axis] for axis in axes]))
    total = x.sum(axes, keepdims=True)
    if x.dtype.kind == "f":
        return total / count
    return (total - np.fmod(total, count)) // count  # Integers round towards zero, as in C.


def softmax_axes(problem: Problem) -> Shape:
    given = problem.integers(1, "axes", "axis") or [-1]
    return _axes(given, len(problem.input(0).shape))


def _infer_softmax(problem: Problem) -> list[Spec]:
    softmax_axes(problem)
    x = problem.input(0)
    return [Spec("float32" if problem.attrs["half_to_float"] else x.dtype, x.shape)]


def _softmax(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    x = widened(arrays[0])
    axes = softmax_axes(problem)
    powers = np.exp(x - x.max(axes, keepdims=True, initial=-np.inf))
    return [powers / powers.sum(axes, keepdims=True)]


def _log_softmax(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    x = widened(arrays[0])
    axes = softmax_axes(problem)
    shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
    # The largest element adds exp(0) = 1, which would round the small terms away. log1p adds it back exactly.
    is_largest = shifted == 0
    rest = np.where(is_largest, 0, np.exp(shifted)).sum(axes, keepdims=True)
    return [shifted - np.log1p(rest + (is_largest.sum(axes, x.dtype, keepdims=True) - 1))]


def _check_scales(problem: Problem) -> None:
    x = problem.input(0)
    for slot, spec in enumerate(problem.inputs[1:], 1):
        if spec and broadcast(spec.shape, x.shape) != x.shape:
            raise bad_input(f"in{slot} is {spec}, which is larger than {x}")
    if problem.attrs["epsilon"] < 0:
        raise bad_attr("epsilon cannot be negative")


def layer_axes(problem: Problem) -> Shape:
    """Return the axes to normalise: those from `begin_norm_axis` on or, without it, those that gamma covers."""
    rank = len(problem.input(0).shape)
    gamma = problem.optional(1)
    covered = len(list(dropwhile(lambda size: size == 1, gamma.shape))) if gamma else 1
    return tuple(range(axis_of(problem.attrs.get("begin_norm_axis", -max(covered, 1)), rank), rank))


def _norm_outputs(problem: Problem, statistics: int, default: str) -> list[Spec]:
    """Describe the normalised tensor and its statistics, such as the mean, whose type is `default` unless declared."""
    _check_scales(problem)
    x = problem.input(0)
    shape = _reduced(x.shape, layer_axes(problem))
    kept = [Spec(problem.declared_type(FLOATS, default, slot + 1), shape) for slot in range(statistics)]
    return [Spec(x.dtype, x.shape), *kept]


def _layer_norm(problem: Problem, arrays: Sequence[Any]) -> list[Array]:
    x = widened(arrays[0])
    axes = layer_axes(problem)
    mean = _mean(x, axes)
    variance = _mean(np.square(x - mean), axes)
    y = (x - mean) / np.sqrt(variance + problem.attrs["epsilon"])
    if problem.optional(1):
        y = y * widened(arrays[1])
    if problem.optional(2):
        y = y + widened(arrays[2])
    return [y, mean, variance]


def _rms_norm(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    x = widened(arrays[0])
    reciprocal = 1 / np.sqrt(_mean(np.square(x), layer_axes(problem)) + problem.attrs["epsilon"])
    return [x * reciprocal * widened(arrays[1]), reciprocal]


OPERATORS = [
    _reduction("ReduceSum", lambda x, axes: x.sum(axes)),
    _reduction("ReduceMean", _mean),
    _reduction("ReduceMax", lambda x, axes: x.max(axes), needs_elements=True),
    _reduction("ReduceMin", lambda x, axes: x.min(axes), needs_elements=True),
    _position_of_extreme("ArgMax", np.argmax),
    _position_of_extreme("ArgMin", np.argmin),
    *(
        Operator(
            (name, name + "V2"), (1, 1), FLOATS, _infer_softmax, compute, {"half_to_float": False}, ("axes", "axis")
        )
        for name, compute in (("Softmax", _softmax), ("LogSoftmax", _log_softmax))
    ),
    Operator(
        ("LayerNorm",),
        (1, 3),
        FLOATS,
        lambda problem: _norm_outputs(problem, 2, problem.input(0).dtype),
        _layer_norm,
        {"epsilon": 1e-7},
        other_attrs=("begin_norm_axis", "begin_params_axis"),
    ),
    Operator(
        ("RmsNorm",),
        (2, 2),
        FLOATS,
        lambda problem: _norm_outputs(problem, 1, "float32"),
        _rms_norm,
        {"epsilon": 1e-6},
    ),
]
