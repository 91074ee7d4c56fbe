"""Maps ONNX nodes onto the registry's operators. A rule gives None for a case that it leaves to the reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from npudbg.errors import NpudbgError
from npudbg.kernels import aipp
from npudbg.kernels.operator import UnknownValue, axis_of, broadcast
from npudbg.kernels.tensors import TYPE_NUMBERS, Array, Shape, Spec
from npudbg.models.graph import Node

ONNX_TYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}
_RESIZE_ATTRS = ("mode", "coordinate_transformation_mode", "nearest_mode", "cubic_coeff_a")


def cast_node(source: str, target: str, dtype: str) -> Node:
    """Return a node that the compiler adds to change a tensor's type."""
    number = next(number for number, name in ONNX_TYPES.items() if name == dtype)
    return Node("Cast", f"cast {source} to {dtype}", (source,), (target,), {"to": number})


class Call(NamedTuple):
    """The registry's operator that computes a node. It takes the node's inputs at `slots`."""

    op_type: str
    slots: Sequence[int]
    attrs: dict[str, Any]
    input_shapes: Sequence[Shape] = ()
    """The shapes as which the operator sees its first inputs, where they differ from the node's."""
    output_shape: Shape | None = None
    """The shape of the node's output, where it differs from the operator's."""


@dataclass
class Use:
    """A node with the specs of its inputs, and the values of those that are known."""

    node: Node
    opset: int
    specs: Sequence[Spec | None]
    values: Sequence[Array | None]

    @property
    def slots(self) -> list[int]:
        return [slot for slot, spec in enumerate(self.specs) if spec]

    def shape(self, slot: int = 0) -> Shape:
        spec = self.specs[slot]
        assert spec
        return spec.shape

    def attr(self, name: str, default: Any = None) -> Any:
        value = self.node.attrs.get(name, default)
        return tuple(value) if isinstance(value, list) else value

    def given(self, slot: int, name: str = "") -> tuple[Any, ...] | None:
        """Return a parameter that is an input or, in older opsets, an attribute."""
        if slot not in self.slots:
            return None if name not in self.node.attrs else tuple(np.ravel(self.attr(name)).tolist())
        value = self.values[slot]
        if value is None:
            raise UnknownValue(self.node.inputs[slot])
        return tuple(np.ravel(value).tolist())


Rule = Callable[[Use], Call | None]


def _same(op_type: str, *attrs: str, **defaults: Any) -> Rule:
    """Return the rule for a node that maps straight onto an operator, as long as it has only these attributes."""

    def rule(use: Use) -> Call | None:
        if set(use.node.attrs) - {*attrs, *defaults}:
            return None
        return Call(op_type, use.slots, defaults | {name: use.attr(name) for name in use.node.attrs})

    return rule


def _reshape(shape: Sequence[int]) -> Call:
    return Call("Reshape", [0], {"shape": tuple(shape)})


def _to_shape(use: Use) -> Call:
    keeps_zero = use.attr("allowzero", 0)  # Otherwise a size of 0 means the input's size on that axis.
    old = use.shape()
    return _reshape([size if size or keeps_zero else old[at] for at, size in enumerate(use.given(1, "shape") or ())])


def _flatten(use: Use) -> Call:
    shape = use.shape()
    axis = use.attr("axis", 1)
    return _reshape([prod(shape[:axis]), prod(shape[axis:])])


def _squeeze(use: Use) -> Call:
    shape = use.shape()
    axes = use.given(1, "axes")
    gone = [axis_of(axis, len(shape)) for axis in axes] if axes else [at for at, n in enumerate(shape) if n == 1]
    return _reshape([size for at, size in enumerate(shape) if at not in gone])


def _unsqueeze(use: Use) -> Call:
    shape = list(use.shape())
    axes = use.given(1, "axes") or ()
    for axis in sorted(axis_of(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _reshape(shape)


def _cast(use: Use) -> Call | None:
    like = use.specs[1] if use.node.op == "CastLike" else None
    dtype = like.dtype if like else ONNX_TYPES.get(use.attr("to"))
    return Call("Cast", [0], {"dst_type": TYPE_NUMBERS[dtype]}) if dtype in TYPE_NUMBERS else None


def _matmul(use: Use) -> Call:
    a, b = use.shape(0), use.shape(1)
    # A vector is seen as one row on the left or one column on the right, and that axis is not in the result.
    rows = a[-2:-1]
    columns = b[-1:] if len(b) > 1 else ()
    matrices = [a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)]
    return Call("MatMul", [0, 1], {}, matrices, (*broadcast(a[:-2], b[:-2]), *rows, *columns))


def _gemm(use: Use) -> Call | None:
    if use.attr("alpha", 1) != 1 or use.attr("beta", 1) != 1:
        return None
    return Call(
        "MatMul", use.slots, {"transpose_x1": bool(use.attr("transA")), "transpose_x2": bool(use.attr("transB"))}
    )


def _window(use: Use, window: Shape) -> tuple[Shape, Shape, Shape]:
    """Return the strides, the dilations, and the padding before and after each axis in turn."""
    rank = len(window)
    mode = use.attr("auto_pad", "NOTSET")
    strides = use.attr("strides", (1,) * rank)
    dilations = use.attr("dilations", (1,) * rank)
    given = use.attr("pads", (0,) * 2 * rank)
    pads = []
    for axis, size in enumerate(use.shape()[2:]):
        last_start = (ceil(size / strides[axis]) - 1) * strides[axis]
        total = max(last_start + (window[axis] - 1) * dilations[axis] + 1 - size, 0)
        smaller, larger = total // 2, total - total // 2
        if mode == "SAME_UPPER":
            pads += [smaller, larger]
        elif mode.startswith("SAME"):
            pads += [larger, smaller]
        elif mode == "VALID":
            pads += [0, 0]
        else:
            pads += [given[axis], given[axis + rank]]
    return strides, dilations, tuple(pads)


def _convolution(use: Use) -> Call | None:
    x, weights = use.shape(0), use.shape(1)
    if x[1] != weights[1] * use.attr("group", 1):
        raise NpudbgError(f"its input has {x[1]} channels, but its weights take {weights[1] * use.attr('group', 1)}")
    if len(x) not in (3, 4):
        return None
    strides, dilations, pads = _window(use, weights[2:])
    groups = use.attr("group", 1)
    if len(x) == 4:
        attrs = {"strides": strides, "dilations": dilations, "pads": pads, "groups": groups}
        return Call("Conv2D", use.slots, attrs)
    # A convolution of one dimension runs on an image that is one element wide.
    attrs = {"strides": (*strides, 1), "dilations": (*dilations, 1), "pads": (*pads, 0, 0), "groups": groups}
    length = (x[2] + pads[0] + pads[1] - dilations[0] * (weights[2] - 1) - 1) // strides[0] + 1
    return Call("Conv2D", use.slots, attrs, [(*x, 1), (*weights, 1)], (x[0], weights[0], length))


def _pool(op_type: str) -> Rule:
    def rule(use: Use) -> Call | None:
        window = use.attr("kernel_shape")
        if use.attr("count_include_pad") and use.attr("ceil_mode") and use.attr("dilations"):
            return None
        attrs: dict[str, Any] = dict(zip(("strides", "dilations", "pads"), _window(use, window), strict=True))
        if op_type == "AvgPool":
            attrs["exclusive"] = not use.attr("count_include_pad")
        rounds_up = bool(use.attr("ceil_mode")) and use.attr("auto_pad", "NOTSET") == "NOTSET"
        return Call(op_type, [0], attrs | {"ksize": window, "ceil_mode": rounds_up})

    return rule


def _global_pool(op_type: str) -> Rule:
    return lambda use: Call(op_type, [0], {"axes": tuple(range(2, len(use.shape()))), "keep_dims": True})


def _reduce(use: Use) -> Call:
    attrs = {"keep_dims": bool(use.attr("keepdims", 1)), "noop_with_empty_axes": bool(use.attr("noop_with_empty_axes"))}
    return Call(use.node.op, [0], attrs | {"axes": use.given(1, "axes") or ()})


def _softmax(use: Use) -> Call:
    rank = len(use.shape())
    axis = axis_of(use.attr("axis", -1 if use.opset >= 13 else 1), rank)
    return Call(use.node.op, [0], {"axes": tuple(range(axis, axis + 1 if use.opset >= 13 else rank))})


def _layer_norm(use: Use) -> Call:
    return Call("LayerNorm", use.slots, {"epsilon": use.attr("epsilon", 1e-5), "begin_norm_axis": use.attr("axis", -1)})


def _rms_norm(use: Use) -> Call | None:
    is_last = axis_of(use.attr("axis", -1), len(use.shape())) == len(use.shape()) - 1 and len(use.shape(1)) == 1
    return Call("RmsNorm", use.slots, {"epsilon": use.attr("epsilon", 1e-5)}) if is_last else None


def _batch_norm(use: Use) -> Call | None:
    return None if use.attr("training_mode") else Call("BNInfer", use.slots, {"epsilon": use.attr("epsilon", 1e-5)})


def _clip(use: Use) -> Call | None:
    op_type = {(0, 1, 2): "ClipByValue", (0, 1): "Maximum", (0, 2): "Minimum"}.get(tuple(use.slots))
    return Call(op_type, use.slots, {}) if op_type else None


def _slice(use: Use) -> Call:
    shape = use.shape()
    starts = use.given(1, "starts") or ()
    ends = use.given(2, "ends") or ()
    axes = use.given(3, "axes") or range(len(starts))
    steps = use.given(4) or (1,) * len(starts)
    limits = [[0, size, 1] for size in shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        limits[axis] = [max(start, -shape[axis]), end, step]
    begin, end, strides = zip(*limits, strict=True)
    return Call("StridedSlice", [0], {"begin": begin, "end": end, "strides": strides})


def _split(use: Use) -> Call:
    axis = use.attr("axis", 0)
    count = len(use.node.outputs)
    size = use.shape()[axis]
    each = ceil(size / count)
    sizes = use.given(1, "split") or tuple(max(min(each, size - each * at), 0) for at in range(count))
    return Call("SplitV", [0], {"size_splits": sizes, "split_dim": axis})


def _pad(use: Use) -> Call | None:
    rank = len(use.shape())
    pads = use.given(1, "pads") or ()
    if use.attr("mode", "constant") != "constant":
        return None
    paddings = [(0, 0)] * rank
    for at, axis in enumerate(use.given(3) or range(rank)):
        paddings[axis] = pads[at], pads[at + len(pads) // 2]
    return Call("Pad", [0], {"paddings": tuple(paddings), "value": (use.given(2, "value") or (0,))[0]})


def _resize(use: Use) -> Call | None:
    shape = use.shape()
    attrs = {name: use.attr(name) for name in _RESIZE_ATTRS if name in use.node.attrs}
    is_plain = use.attr("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not is_plain or any(use.attr(name) for name in ("axes", "antialias", "exclude_outside")):
        return None
    if use.opset < 11:
        attrs |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    sizes = use.given(3)
    scales = () if sizes else use.given(1 if use.opset < 11 else 2, "scales") or ()
    exact = sizes or [size * scale for size, scale in zip(shape, scales, strict=True)]
    transform = attrs.get("coordinate_transformation_mode", "half_pixel")
    if transform in ("align_corners", "pytorch_half_pixel") and any(size != int(size) for size in exact):
        return None  # For these, runtimes disagree on whether the size is rounded first.
    rule = transform, attrs.get("nearest_mode", "round_prefer_floor")
    repeats = rule in (("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"))
    multiples = [new / old for new, old in zip(exact, shape, strict=True)]
    if use.attr("mode", "nearest") == "nearest" and repeats and all(n >= 1 and n == int(n) for n in multiples):
        return Call("UpsampleNearest", [0], {"multiples": tuple(map(int, multiples))})
    return Call("ResizeD", [0], attrs | {"sizes": tuple(map(int, exact)), "scales": scales})


def _transposed_convolution(use: Use) -> Call | None:
    if len(use.shape()) != 4 or use.attr("output_shape") or use.attr("auto_pad", "NOTSET").startswith("SAME"):
        return None
    strides, dilations, pads = _window(use, use.shape(1)[2:])
    attrs = {"strides": strides, "dilations": dilations, "pads": pads, "groups": use.attr("group", 1)}
    return Call("Conv2DTransposeD", use.slots, attrs | {"output_padding": use.attr("output_padding", (0, 0))})


def _aipp(use: Use) -> Call:
    """Fill in the sizes that the model leaves open. The batch is the first size of the node's last input."""
    layout = use.attr("layout")
    shape = [use.shape(use.slots[-1])[0], *use.attr("shape")[1:]]
    if len(use.slots) > 1:
        return Call(aipp.OP_TYPE, use.slots, {"shape": tuple(shape), "layout": layout})
    settings = aipp.from_attrs(use.node.attrs)
    if min(shape) < 0:
        rows, shape[layout.index("W")] = use.shape()[1:3]
        shape[layout.index("H")] = rows * 2 // 3 if settings.input_format == "YUV420SP_U8" else rows
    settings = settings.sized_for(*aipp.sizes_of(shape, layout)[1:])
    return Call(aipp.OP_TYPE, use.slots, {"shape": tuple(shape), "layout": layout, **structs.asdict(settings)})


_AS_THEY_ARE = (
    "Abs Add Ceil Cos Div Equal Erf Exp Floor Greater HardSwish Less Log Mul Neg Pow PRelu Reciprocal Relu Sigmoid "
    "Sin Softplus Sqrt Sub Tanh"
)
_RENAMED = {
    "And": "LogicalAnd",
    "Or": "LogicalOr",
    "Not": "LogicalNot",
    "Max": "Maximum",
    "Min": "Minimum",
    "Sum": "Add",
    "LessOrEqual": "LessEqual",
    "GreaterOrEqual": "GreaterEqual",
    "Where": "SelectV2",
}
RULES: dict[str, Rule] = {
    **{name: _same(name) for name in _AS_THEY_ARE.split()},
    **{name: _same(own) for name, own in _RENAMED.items()},
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"), _reduce),
    aipp.OP_TYPE: _aipp,
    "AveragePool": _pool("AvgPool"),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Concat": lambda use: Call("ConcatD", use.slots, {"concat_dim": use.attr("axis")}),
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "Dropout": lambda use: None if 2 in use.slots else _reshape(use.shape()),
    "Expand": lambda use: Call("BroadcastTo", [0], {"shape": broadcast(use.shape(), use.given(1) or ())}),
    "Flatten": _flatten,
    "Gather": _same("Gather", axis=0, negative_index_support=True),
    "Gelu": _same("Gelu", "approximate"),
    "Gemm": _gemm,
    "GlobalAveragePool": _global_pool("ReduceMean"),
    "GlobalMaxPool": _global_pool("ReduceMax"),
    "HardSigmoid": _same("HardSigmoid", "beta", alpha=0.2),
    "Identity": lambda use: _reshape(use.shape()),
    "InstanceNormalization": _same("InstanceNorm", "epsilon"),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": _same("LeakyRelu", "alpha"),
    "LogSoftmax": _softmax,
    "MatMul": _matmul,
    "MaxPool": _pool("MaxPool"),
    "Pad": _pad,
    "Reshape": _to_shape,
    "Resize": _resize,
    "RMSNormalization": _rms_norm,
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda use: Call("Tile", [0], {"multiples": use.given(1)}),
    "Transpose": _same("Transpose", "perm"),
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
}
