"""The aclnn operators that join, cut, pad and reorder tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npudbg.kernels.aclnn.definition import (
    Call,
    Definition,
    axes_in,
    axis_in,
    computed_by,
    inferred_by,
    require,
    require_rank,
    spec_of,
    with_size,
)
from npudbg.kernels.aclnn.promotion import converted, promoted, type_of
from npudbg.kernels.indexing import Indexing, Pick
from npudbg.kernels.operator import Problem, axis_of
from npudbg.kernels.tensors import Array, Shape, Spec


def _through(
    name: str, signature: str, op_type: str, attrs: Callable[[Call], dict[str, Any]], header: str = ""
) -> Definition:
    """Build an operator that is one of the registry's on `self`, with attributes that follow from the call."""
    return Definition(
        name,
        signature,
        lambda call: inferred_by(op_type, call.self, **attrs(call)),
        lambda call: computed_by(op_type, call.self, **attrs(call))[0],
        header,
    )


def _joined(call: Call) -> list[Any]:
    """Return the tensors to join. As in PyTorch, an empty vector fits anything, and is left out."""
    require(call.tensors, "the list has no tensors")
    return [one for one in call.tensors if one.shape != (0,)] or call.tensors[:1]


def _infer_cat(call: Call) -> Spec:
    shapes = [Spec("float32", one.shape) for one in _joined(call)]
    return Spec(promoted(*call.tensors), inferred_by("ConcatD", *shapes, concat_dim=call.dim).shape)


def _cat(call: Call) -> Array:
    dtype = promoted(*call.tensors)
    return np.concatenate([converted(one, dtype) for one in _joined(call)], call.dim)


def _infer_stack(call: Call) -> Spec:
    shapes = {one.shape for one in call.tensors}
    require(len(shapes) == 1, f"the tensors must have one shape, but have {sorted(map(list, shapes))}")
    shape = list(shapes.pop())
    shape.insert(axis_of(call.dim, len(shape) + 1), len(call.tensors))
    return Spec(promoted(*call.tensors), tuple(shape))


def _stack(call: Call) -> Array:
    dtype = promoted(*call.tensors)
    return np.stack([converted(one, dtype) for one in call.tensors], call.dim)


def _part_sizes(call: Call) -> Shape:
    require(call.self.shape, "a tensor of no dimensions cannot be split")
    length = call.self.shape[axis_in(call.self, call.dim)]
    step = call.splitSections
    require(step or not length, "splitSections cannot be 0")
    count = -(-length // max(step, 1))
    require(count <= len(call.outputs), f"it gives {count} tensors, which is more than the list has")
    return tuple(min(step, length - start) for start in range(0, length, max(step, 1))) or (0,)


def _slices(shape: Shape, dim: int, start: int, end: int, step: int) -> tuple[slice, ...]:
    require(shape, "a tensor of no dimensions cannot be sliced")
    require(step > 0, f"step is {step}, but must be positive")
    axis = axis_of(dim, len(shape))
    return tuple(slice(start, end, step) if at == axis else slice(None) for at in range(len(shape)))


def _sliced(call: Call) -> tuple[slice, ...]:
    return _slices(call.self.shape, call.dim, call.start, call.end, call.step)


def _infer_slice(call: Call) -> Spec:
    sizes = (len(range(size)[part]) for size, part in zip(call.self.shape, _sliced(call), strict=True))
    return Spec(call.self.dtype, tuple(sizes))


def _slice_pick(problem: Problem, _: object, shape: Shape) -> Pick:
    return _slices(shape, *(problem.attrs[name] for name in ("dim", "start", "end", "step")))


def _expanded(call: Call) -> dict[str, Any]:
    old = call.self.shape
    new_axes = len(call.size) - len(old)
    require(new_axes >= 0, f"size is {list(call.size)}, which has fewer dimensions than self")
    kept = (old[at - new_axes] if size == -1 and at >= new_axes else size for at, size in enumerate(call.size))
    return {"shape": tuple(kept)}


def _with_leading_axes(call: Call) -> Shape:
    extra = len(call.repeats) - len(call.self.shape)
    require(extra >= 0, f"repeats is {list(call.repeats)}, which has fewer values than self has dimensions")
    return (*[1] * extra, *call.self.shape)


def _interleaved(call: Call) -> dict[str, Any]:
    require(call.self.shape, "a tensor of no dimensions has no axis to repeat")
    axis = axis_in(call.self, call.dim)
    return {"multiples": tuple(call.repeats if at == axis else 1 for at in range(len(call.self.shape)))}


def _infer_flip(call: Call) -> Spec:
    axes_in(call.self, call.dims)
    return spec_of(call.self)


def _infer_roll(call: Call) -> Spec:
    fit = len(call.shifts) == len(call.dims) or (len(call.shifts), len(call.dims)) == (1, 0)
    require(fit, "shifts must have a value for each of dims, or one if there are none")
    for axis in call.dims:
        axis_in(call.x, axis)
    return spec_of(call.x)


def _roll(call: Call) -> Any:
    return np.roll(call.x, call.shifts, call.dims) if call.dims and call.x.ndim else np.roll(call.x, sum(call.shifts))


def _pads(call: Call) -> list[Shape]:
    """Return what each axis gains before and after. The argument starts with the last axis, and may cut."""
    rank = len(call.self.shape)
    wrong = f"pad must have two values for each of at most {rank} axes, but has {len(call.pad)}"
    require(len(call.pad) % 2 == 0 and len(call.pad) <= 2 * rank, wrong)
    return [tuple(call.pad[2 * at : 2 * at + 2]) or (0, 0) for at in reversed(range(rank))]


def _infer_pad(call: Call) -> Spec:
    pairs = list(zip(call.self.shape, _pads(call), strict=True))
    is_left = all(size + min(before, 0) + min(after, 0) >= 0 for size, (before, after) in pairs)
    require(is_left, f"pad is {list(call.pad)}, which cuts off more than self has")
    return Spec(call.self.dtype, tuple(size + sum(pad) for size, pad in pairs))


def _pad(call: Call) -> Array:
    pairs = list(zip(call.self.shape, _pads(call), strict=True))
    kept = call.self[tuple(slice(max(-before, 0), size + min(after, 0)) for size, (before, after) in pairs)]
    result = np.full([size + sum(pad) for size, pad in pairs], converted(call.value, type_of(call.self)))
    starts = (max(before, 0) for _, (before, _) in pairs)
    result[tuple(slice(start, start + size) for start, size in zip(starts, kept.shape, strict=True))] = kept
    return result


def _infer_reflection(call: Call) -> Spec:
    require_rank(call, "self", 2, 3)
    width = call.self.shape[-1]
    fit = len(call.padding) == 2 and all(0 <= pad < width for pad in call.padding)
    require(fit, f"padding is {list(call.padding)}, but must be two values from 0 to {width - 1}")
    return with_size(call.self, len(call.self.shape) - 1, width + sum(call.padding))


def _triangle(name: str, is_kept: Callable[[Array, int], Array]) -> Definition:
    def infer(call: Call) -> Spec:
        require_rank(call, "self", *range(2, 9))
        return spec_of(call.self)

    def compute(call: Call) -> Array:
        rows, columns = call.self.shape[-2:]
        above_diagonal = np.arange(columns) - np.arange(rows)[:, None]
        return np.where(is_kept(above_diagonal, call.diagonal), call.self, np.zeros((), call.self.dtype))

    return Definition(name, "self, int64_t diagonal, out out", infer, compute, is_elementwise=True, kept_inputs=(0,))


def _infer_range(call: Call) -> Spec:
    require(all(map(math.isfinite, (call.start, call.end, call.step))) and call.step, "the range has no end")
    steps = (call.end - call.start) / call.step
    require(0 <= steps < math.inf, f"a step of {call.step} does not lead from {call.start} to {call.end}")
    out = call.outputs[0]
    # A caller that counts in float32 may round the other way.
    is_rounding = math.isclose(steps, round(steps), rel_tol=1e-6) and out.elements - round(steps) in (0, 1)
    is_float = any(isinstance(one, float) for one in (call.start, call.end, call.step))
    return Spec("float32" if is_float else "int64", (out.elements if is_float and is_rounding else math.ceil(steps),))


def _range(call: Call) -> Any:
    is_float = isinstance(call.start, float) or isinstance(call.step, float)
    dtype = "float64" if is_float else "int64"
    return converted(call.start, dtype) + np.arange(call.outputs[0].elements) * converted(call.step, dtype)


_LOWER, _UPPER = _triangle("Tril", np.less_equal), _triangle("Triu", np.greater_equal)
DEFINITIONS = [
    Definition("Cat", "tensors tensors, int64_t dim, out out", _infer_cat, _cat),
    Definition("Stack", "tensors tensors, int64_t dim, out out", _infer_stack, _stack),
    Definition(
        "SplitTensor",
        "self, uint64_t splitSections, int64_t dim, outs out",
        lambda call: [with_size(call.self, axis_in(call.self, call.dim), size) for size in _part_sizes(call)],
        lambda call: [
            part.copy() for part in computed_by("SplitV", call.self, size_splits=_part_sizes(call), split_dim=call.dim)
        ],
    ),
    Definition(
        "Slice",
        "self, int64_t dim, int64_t start, int64_t end, int64_t step, out out",
        _infer_slice,
        lambda call: call.self[_sliced(call)],
        indexing=Indexing((0,), (), _slice_pick),
    ),
    _through("Expand", "self, ints size, out out", "BroadcastTo", _expanded),
    _through("Permute", "self, ints dims, out out", "Transpose", lambda call: {"perm": call.dims}),
    _through(
        "RepeatInterleaveIntWithDim",
        "self, int64_t repeats, int64_t dim, int64_t outputSize, out out",
        "UpsampleNearest",
        _interleaved,
        "repeat_interleave",
    ),
    Definition(
        "Repeat",
        "self, ints repeats, out out",
        lambda call: inferred_by("Tile", Spec(call.self.dtype, _with_leading_axes(call)), multiples=call.repeats),
        lambda call: computed_by("Tile", call.self.reshape(_with_leading_axes(call)), multiples=call.repeats)[0],
    ),
    Definition(
        "Flip", "self, ints dims, out out", _infer_flip, lambda call: np.flip(call.self, axes_in(call.self, call.dims))
    ),
    Definition("Roll", "x, ints shifts, ints dims, out out", _infer_roll, _roll),
    Definition("ConstantPadNd", "self, ints pad, scalar value, out out", _infer_pad, _pad),
    Definition(
        "ReflectionPad1d",
        "self, ints padding, out out",
        _infer_reflection,
        lambda call: np.pad(call.self, [*[(0, 0)] * (call.self.ndim - 1), call.padding], "reflect"),
    ),
    _LOWER,
    _UPPER,
    _LOWER.in_place(),
    _UPPER.in_place("inout"),
    Definition("Arange", "scalar start, scalar end, scalar step, out out", _infer_range, _range),
]
