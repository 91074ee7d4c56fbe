"""Operators of the cube cores: matrix products and convolution."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npudbg.kernels.operator import Operator, Problem, bad_attr, bad_input, broadcast
from npudbg.kernels.tensors import FLOATS, INTEGERS, NUMBERS, Array, Shape, Spec, widened

_TILE = 16  # The cube multiplies 16×16 tiles, so sizes round up to that.


def _padded(size: int) -> int:
    """Round a size up to whole tiles."""
    return (size + _TILE - 1) // _TILE * _TILE


def _output_type(problem: Problem) -> str:
    """Return the result's type. It may be the accumulator's: float32 for 16-bit floats, int32 for 8-bit integers."""
    dtype = problem.same_type(0, 1)
    if dtype in FLOATS:
        return problem.declared_type((dtype, "float32"), dtype)
    return problem.declared_type(INTEGERS, "int32" if problem.input(0).item_bytes == 1 else dtype)


def _accumulating(array: Array) -> Array:
    """Convert an array to the type in which its products are summed."""
    return array.astype(np.int64) if array.dtype.name in INTEGERS else widened(array)


def _check_bias(problem: Problem, channels: int, output: Shape | None = None) -> None:
    bias = problem.optional(2)
    if bias and bias.shape != (channels,) and (output is None or broadcast(bias.shape, output) != output):
        raise bad_input(f"the bias is {bias}, but the result has {channels} channels")


def is_transposed(problem: Problem, slot: int) -> bool:
    return bool(problem.attrs[f"transpose_x{slot + 1}"] or problem.attrs[f"adj_x{slot + 1}"])


def _rows_and_columns(problem: Problem, slot: int) -> tuple[int, int]:
    rows, columns = problem.input(slot).shape[-2:]
    return (columns, rows) if is_transposed(problem, slot) else (rows, columns)


def matrix_sizes(problem: Problem) -> tuple[Shape, int, int, int]:
    """Return the batch's shape, then m, k and n of the product [m, k] × [k, n]."""
    a, b = problem.input(0), problem.input(1)
    if len(a.shape) < 2 or len(b.shape) < 2:
        raise bad_input(f"{a} and {b} must have two dimensions or more")
    m, k = _rows_and_columns(problem, 0)
    k_again, n = _rows_and_columns(problem, 1)
    if k != k_again:
        raise bad_input(f"{a} and {b} do not multiply: their inner sizes are {k} and {k_again}")
    return broadcast(a.shape[:-2], b.shape[:-2]), m, k, n


def _infer_product(problem: Problem) -> list[Spec]:
    batch, m, _, n = matrix_sizes(problem)
    _check_bias(problem, n, (*batch, m, n))
    return [Spec(_output_type(problem), (*batch, m, n))]


def _product(problem: Problem, arrays: Sequence[Any]) -> list[Array]:
    a, b = (
        _accumulating(arrays[slot].swapaxes(-1, -2) if is_transposed(problem, slot) else arrays[slot])
        for slot in (0, 1)
    )
    return [a @ b + _accumulating(arrays[2]) if problem.optional(2) else a @ b]


def _as_product(problem: Problem) -> Problem:
    """Return the MatMul that is in a GEMM."""
    attrs = {"transpose_x1": problem.attrs["transpose_a"], "transpose_x2": problem.attrs["transpose_b"]}
    return Problem(problem.inputs[:2], attrs | {"adj_x1": False, "adj_x2": False})


def _infer_gemm(problem: Problem) -> list[Spec]:
    """Describe alpha A B + beta C. The inputs are A, B, C, alpha and beta."""
    batch, m, _, n = matrix_sizes(_as_product(problem))
    problem.same_type(0, 1)
    if broadcast(problem.input(2).shape, (*batch, m, n)) != (*batch, m, n):
        raise bad_input(f"C is {problem.input(2)}, but the product has {m} rows and {n} columns")
    if problem.input(3).elements != 1 or problem.input(4).elements != 1:
        raise bad_input("alpha and beta must have one element each")
    return [Spec(problem.same_type(2, 3, 4), (*batch, m, n))]


def _gemm(problem: Problem, arrays: Sequence[Any]) -> list[Array]:
    c, alpha, beta = (_accumulating(array) for array in arrays[2:])
    scaled = alpha.reshape(()) * _product(_as_product(problem), arrays)[0]
    return [scaled + beta.reshape(()) * c if beta.any() else scaled]


def _product_workspace(problem: Problem) -> int:
    """Return the bytes for padded copies of the matrices whose rows are not whole tiles."""
    matrices = problem.input(0), problem.input(1)
    ragged = [spec for spec in matrices if spec.shape[-1] % _TILE]
    return sum(prod(spec.shape[:-1]) * _padded(spec.shape[-1]) * spec.item_bytes for spec in ragged)


class Convolution(NamedTuple):
    """A convolution's sizes in NCHW order. `x_order` and `filter_order` transpose the operands into that order."""

    x_order: Shape
    filter_order: Shape
    filter_shape: Shape
    strides: Shape
    dilations: Shape
    pads: Shape
    groups: int
    output_shape: Shape


def _spatial(problem: Problem, name: str, channels_last: bool) -> Shape:
    """Return the height's and the width's entries of an attribute that has one entry for each dimension."""
    values = tuple(int(value) for value in np.ravel(problem.attrs[name]))
    if len(values) == 4:
        values = values[1:3] if channels_last else values[2:]
    if len(values) != 2 or min(values) < 1:
        raise bad_attr(f"{name} must be four positive integers, in the order of the data format")
    return values


def convolution_of(problem: Problem) -> Convolution:
    x, weights = problem.input(0), problem.input(1)
    attrs = problem.attrs
    if len(x.shape) != 4 or len(weights.shape) != 4:
        raise bad_input(f"{x} and {weights} must have four dimensions")
    layout = x.format if x.format in ("NCHW", "NHWC") else attrs["data_format"]
    if layout not in ("NCHW", "NHWC"):
        raise bad_attr("data_format must be NCHW or NHWC")
    filter_layout = weights.format if weights.format in ("NHWC", "HWCN") else "NCHW"
    x_order, filter_order = (tuple(map(order.index, "NCHW")) for order in (layout, filter_layout))
    batch, channels, *image = (x.shape[axis] for axis in x_order)
    filter_shape = tuple(weights.shape[axis] for axis in filter_order)
    filters, group_channels, *window = filter_shape
    groups = attrs["groups"]
    if groups < 1 or channels != group_channels * groups or filters % groups:
        raise bad_input(f"the filter {weights} does not fit {channels} channels in {groups} groups")
    strides, dilations = (_spatial(problem, name, layout == "NHWC") for name in ("strides", "dilations"))
    pads = tuple(int(value) for value in np.ravel(attrs["pads"]))
    if len(pads) != 4 or min(pads) < 0:
        raise bad_attr("pads must be four integers, none negative: top, bottom, left, right")
    # How far the window can move along each axis of the padded image.
    travel = [image[i] + pads[2 * i] + pads[2 * i + 1] - dilations[i] * (window[i] - 1) - 1 for i in (0, 1)]
    if min(travel) < 0 or min(window) < 1:
        raise bad_input(f"the filter {weights} does not fit into the padded image {x}")
    output_shape = batch, filters, travel[0] // strides[0] + 1, travel[1] // strides[1] + 1
    return Convolution(x_order, filter_order, filter_shape, strides, dilations, pads, groups, output_shape)


def _infer_convolution(problem: Problem) -> list[Spec]:
    conv = convolution_of(problem)
    _check_bias(problem, conv.output_shape[1])
    shape = tuple(conv.output_shape[axis] for axis in np.argsort(conv.x_order))
    return [Spec(_output_type(problem), shape)]


def _convolve(problem: Problem, arrays: Sequence[Any]) -> list[Array]:
    conv = convolution_of(problem)
    x = _accumulating(arrays[0]).transpose(conv.x_order)
    weights = _accumulating(arrays[1]).transpose(conv.filter_order)
    x = np.pad(x, ((0, 0), (0, 0), conv.pads[:2], conv.pads[2:]))
    reach = [conv.dilations[i] * (conv.filter_shape[2 + i] - 1) + 1 for i in (0, 1)]
    windows = sliding_window_view(x, (reach[0], reach[1]), axis=(2, 3))[
        :, :, :: conv.strides[0], :: conv.strides[1], :: conv.dilations[0], :: conv.dilations[1]
    ]
    batch, filters, height, width = conv.output_shape
    depth = prod(conv.filter_shape[1:])
    columns = windows.transpose(0, 1, 4, 5, 2, 3).reshape(batch, conv.groups, depth, height * width)
    y = (weights.reshape(conv.groups, filters // conv.groups, depth) @ columns).reshape(conv.output_shape)
    if problem.optional(2):
        y = y + _accumulating(arrays[2])[:, None, None]
    return [y.transpose(np.argsort(conv.x_order))]


def _convolution_workspace(problem: Problem) -> int:
    """Return the bytes for a copy of the image whose channels are padded to whole tiles."""
    x = problem.input(0)
    batch, channels, height, width = (x.shape[axis] for axis in convolution_of(problem).x_order)
    return batch * _padded(channels) * height * width * x.item_bytes


OPERATORS = [
    Operator(
        ("MatMul", "MatMulV2", "BatchMatMul", "BatchMatMulV2"),
        inputs=(2, 4),
        dtypes=NUMBERS,
        infer=_infer_product,
        compute=_product,
        defaults={"transpose_x1": False, "transpose_x2": False, "adj_x1": False, "adj_x2": False},
        workspace=_product_workspace,
        variant=lambda problem: "unaligned" if _product_workspace(problem) else "",
    ),
    Operator(
        ("GEMM",),
        inputs=(5, 5),
        dtypes=NUMBERS,
        infer=_infer_gemm,
        compute=_gemm,
        defaults={"transpose_a": False, "transpose_b": False},
        kept_inputs=(2,),  # With a beta of 0, C need not have been written.
    ),
    Operator(
        ("Conv2D",),
        inputs=(2, 4),
        dtypes=NUMBERS,
        infer=_infer_convolution,
        compute=_convolve,
        defaults={
            "strides": (1, 1, 1, 1),
            "pads": (0, 0, 0, 0),
            "dilations": (1, 1, 1, 1),
            "groups": 1,
            "data_format": "NCHW",
        },
        workspace=_convolution_workspace,
    ),
]
