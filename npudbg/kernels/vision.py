"""The operators of models that give pictures back: resizing, transposed convolution and instance normalisation."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from npudbg.kernels.operator import Operator, Problem, bad_attr, bad_input
from npudbg.kernels.tensors import FLOATS, NUMBERS, Array, Spec, widened

TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TAPS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
"""For each mode, the neighbours that it reads, counted from the one before the place."""


def _infer_resize(problem: Problem) -> list[Spec]:
    x = problem.input(0)
    attrs = problem.attrs
    rank = len(x.shape)
    if len(attrs["sizes"]) != rank or len(attrs["scales"]) not in (0, rank):
        raise bad_attr(f"sizes, and any scales, need one entry for each axis of {x}")
    if min((*attrs["sizes"], *attrs["scales"], *x.shape), default=0) <= 0:
        raise bad_attr("sizes and scales must be positive, and the input not empty")
    for name, known in (("mode", _TAPS), ("coordinate_transformation_mode", TRANSFORMS), ("nearest_mode", ROUNDINGS)):
        if attrs[name] not in known:
            raise bad_attr(f"{name} must be one of {', '.join(known)}")
    if attrs["mode"] != "nearest" and x.dtype not in FLOATS:
        raise bad_input(f"only floats are interpolated, not {x}")
    return [Spec(x.dtype, tuple(attrs["sizes"]))]


def _source_places(problem: Problem, axis: int) -> Array:
    """Return where each element of the result lies along an axis of the input."""
    attrs = problem.attrs
    old, new = problem.input(0).shape[axis], attrs["sizes"][axis]
    transform = attrs["coordinate_transformation_mode"]
    places = np.arange(new, dtype=np.float64)
    if transform == "align_corners" or (transform == "pytorch_half_pixel" and new == 1):
        return np.asarray(places * (old - 1) / max(new - 1, 1))
    centre = 0 if transform == "asymmetric" else 0.5
    scaled = (places + centre) / attrs["scales"][axis] if attrs["scales"] else (places + centre) * old / new
    return np.asarray(scaled - centre)


def _weights(problem: Problem, distances: Array) -> Array:
    if problem.attrs["mode"] == "linear":
        return 1 - distances
    a = problem.attrs["cubic_coeff_a"]
    near = ((a + 2) * distances - (a + 3)) * distances**2 + 1
    far = ((distances - 5) * distances + 8) * distances * a - 4 * a
    return np.asarray(np.where(distances <= 1, near, far))


def _resize(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    mode = problem.attrs["mode"]
    x = arrays[0] if mode == "nearest" else widened(arrays[0])
    for axis, old in enumerate(x.shape):
        places = _source_places(problem, axis)
        if np.array_equal(places, np.arange(old)):
            continue
        if mode == "nearest":
            x = x.take(ROUNDINGS[problem.attrs["nearest_mode"]](places).astype(np.intp), axis, mode="clip")
            continue
        total: Any = 0
        for tap in _TAPS[mode]:
            neighbours = np.floor(places).astype(np.intp) + tap
            weights = _weights(problem, np.abs(places - neighbours)).astype(x.dtype)
            total = total + x.take(neighbours, axis, mode="clip") * weights.reshape(-1, *[1] * (x.ndim - axis - 1))
        x = total
    return [x]


def _infer_transposed(problem: Problem) -> list[Spec]:
    x, weights, bias = problem.input(0), problem.input(1), problem.optional(2)
    attrs = problem.attrs
    groups = attrs["groups"]
    if len(x.shape) != 4 or len(weights.shape) != 4 or x.shape[1] != weights.shape[0]:
        raise bad_input(f"{x} and {weights} must have four dimensions, and the filter's first must be the channels")
    if [len(attrs[name]) for name in ("strides", "dilations", "output_padding", "pads")] != [2, 2, 2, 4]:
        raise bad_attr("strides, dilations and output_padding need two entries, and pads four")
    if min(*attrs["strides"], *attrs["dilations"], groups) < 1 or min(*attrs["pads"], *attrs["output_padding"]) < 0:
        raise bad_attr("strides, dilations and groups must be positive, and no padding negative")
    filters = weights.shape[1] * groups
    sizes = [_spread_size(problem, axis) - sum(attrs["pads"][2 * axis : 2 * axis + 2]) for axis in (0, 1)]
    if x.shape[1] % groups or (bias and bias.shape != (filters,)) or min(*sizes, *x.shape, *weights.shape) < 1:
        raise bad_input(f"the filter {weights}, its bias or its pads do not fit {x} in {groups} groups")
    return [Spec(problem.same_type(0, 1), (x.shape[0], filters, *sizes))]


def _spread_size(problem: Problem, axis: int) -> int:
    """Return the result's height or width before its pads are cut off."""
    size, window = (problem.input(slot).shape[2 + axis] for slot in (0, 1))
    stride, dilation, extra = (problem.attrs[name][axis] for name in ("strides", "dilations", "output_padding"))
    return int((size - 1) * stride + (window - 1) * dilation + 1 + extra)


def _convolve_transposed(problem: Problem, arrays: Sequence[Any]) -> list[Array]:
    """Each position of the window adds one product of matrices to every stride-th element of the result."""
    x, weights = widened(arrays[0]), widened(arrays[1])
    attrs = problem.attrs
    batch, channels, height, width = x.shape
    groups = attrs["groups"]
    pixels = x.reshape(batch, groups, channels // groups, height * width)
    spread = np.zeros((batch, weights.shape[1] * groups, _spread_size(problem, 0), _spread_size(problem, 1)), x.dtype)
    for row, column in product(*map(range, weights.shape[2:])):
        matrices = np.ascontiguousarray(weights[:, :, row, column]).reshape(groups, channels // groups, -1)
        rows = slice(row * attrs["dilations"][0], None, attrs["strides"][0])
        columns = slice(column * attrs["dilations"][1], None, attrs["strides"][1])
        reached = spread[:, :, rows, columns][:, :, :height, :width]
        reached += (matrices.swapaxes(1, 2) @ pixels).reshape(reached.shape)
    top, bottom, left, right = attrs["pads"]
    result = spread[:, :, top : spread.shape[2] - bottom, left : spread.shape[3] - right]
    return [result + widened(arrays[2])[:, None, None] if problem.optional(2) else result]


def _infer_instance_norm(problem: Problem) -> list[Spec]:
    x = problem.input(0)
    if len(x.shape) < 3 or any(problem.input(slot).shape != x.shape[1:2] for slot in (1, 2)):
        raise bad_input(f"{x} needs three dimensions or more, and one scale and one offset for each channel")
    return [Spec(x.dtype, x.shape)]


def _instance_norm(problem: Problem, arrays: Sequence[Array]) -> list[Array]:
    x = widened(arrays[0])
    axes = tuple(range(2, x.ndim))
    scale, offset = (widened(array).reshape(-1, *[1] * len(axes)) for array in arrays[1:])
    centred = x - x.mean(axes, keepdims=True)
    variance = np.square(centred).mean(axes, keepdims=True)
    return [centred * (scale / np.sqrt(variance + problem.attrs["epsilon"])) + offset]


OPERATORS = [
    Operator(
        ("ResizeD",),
        inputs=(1, 1),
        dtypes=NUMBERS,
        infer=_infer_resize,
        compute=_resize,
        defaults={
            "sizes": (),
            "scales": (),
            "mode": "nearest",
            "coordinate_transformation_mode": "half_pixel",
            "nearest_mode": "round_prefer_floor",
            "cubic_coeff_a": -0.75,
        },
    ),
    Operator(
        ("Conv2DTransposeD",),
        inputs=(2, 3),
        dtypes=FLOATS,
        infer=_infer_transposed,
        compute=_convolve_transposed,
        defaults={"strides": (1, 1), "pads": (0, 0, 0, 0), "dilations": (1, 1), "output_padding": (0, 0), "groups": 1},
    ),
    Operator(("InstanceNorm",), (3, 3), FLOATS, _infer_instance_norm, _instance_norm, {"epsilon": 1e-5}),
]
