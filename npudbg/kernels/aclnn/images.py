"""The aclnn operators for convolution, pooling and resizing. Channels come before the spatial axes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from npudbg.kernels.aclnn.definition import (
    Call,
    Definition,
    computed_by,
    inferred_by,
    require,
    require_choice,
    require_rank,
    require_shape,
    require_type,
)
from npudbg.kernels.aclnn.products import for_the_cube, require_cube, tiles_in_flight
from npudbg.kernels.aclnn.promotion import promoted
from npudbg.kernels.tensors import FLOATS, Array, Shape, Spec, widened

_CHANNELS_LAST = ("NHWC", "NDHWC", "HWCN")


def _each_axis(call: Call, name: str, rank: int, lowest: int, default: Shape | None = None) -> Shape:
    """Return an argument that has a value for each spatial axis, or one for all."""
    given = tuple(getattr(call, name) or default or ())
    wrong = f"{name} is {list(given)}, but must have 1 or {rank} values, each at least {lowest}"
    require(len(given) in (1, rank) and min(given) >= lowest, wrong)
    return given * rank if len(given) == 1 else given


def _require_channels_first(call: Call, names: str) -> None:
    for name in names.split():
        layout = getattr(call, name).format
        require(
            layout not in _CHANNELS_LAST, f"npudbg does not simulate this operator on {name} in the format {layout}"
        )


class _Convolution(NamedTuple):
    strides: Shape
    dilations: Shape
    pads: list[Shape]
    """What is added before and after each spatial axis."""
    shape: Shape
    """The shape of the result."""


def _convolution(call: Call) -> _Convolution:
    batch, channels, *image = call.input.shape
    rank = len(image)
    first, second, *window = call.weight.shape
    strides, dilations = _each_axis(call, "stride", rank, 1), _each_axis(call, "dilation", rank, 1)
    if len(call.padding) == 2 * rank and min(call.padding) >= 0:
        pads = [tuple(call.padding[2 * axis : 2 * axis + 2]) for axis in range(rank)]
    else:
        pads = [(pad, pad) for pad in _each_axis(call, "padding", rank, 0)]
    groups = call.groups
    fits = groups > 0 and first % groups == 0 and channels == (first if call.transposed else second * groups)
    wrong = f"weight has the shape {list(call.weight.shape)}, which does not fit {channels} channels in {groups} groups"
    require(fits and min(window) > 0, wrong)
    reach = [dilation * (size - 1) + 1 for dilation, size in zip(dilations, window, strict=True)]
    if call.transposed:
        extra = _each_axis(call, "outputPadding", rank, 0, (0,))
        sizes = [(image[at] - 1) * strides[at] - sum(pads[at]) + reach[at] + extra[at] for at in range(rank)]
    else:
        sizes = [(image[at] + sum(pads[at]) - reach[at]) // strides[at] + 1 for at in range(rank)]
    require(min(*sizes, *image) > 0, f"the window {window} does not fit into the image {image}")
    return _Convolution(strides, dilations, pads, (batch, second * groups if call.transposed else first, *sizes))


def _infer_convolution(call: Call) -> Spec:
    require_cube(call, "input weight bias")
    require_rank(call, "input", 3, 4, 5)
    require_rank(call, "weight", len(call.input.shape))
    _require_channels_first(call, "input weight")
    shape = _convolution(call).shape
    require_shape(call, "bias", shape[1:2])
    return Spec(promoted(call.input, call.weight), shape)


def _convolved(x: Array, weight: Array, strides: Shape, dilations: Shape, groups: int) -> Array:
    """Convolve an image that is already padded. One of three spatial axes is a sum over the window's planes."""
    if x.ndim == 3:
        return _convolved(x[:, :, None], weight[:, :, None], (1, *strides), (1, *dilations), groups)[:, :, 0]
    if x.ndim == 4:
        return computed_by("Conv2D", x, weight, strides=strides, dilations=dilations, groups=groups)[0]
    depth = weight.shape[2]
    planes = []
    for start in range(0, x.shape[2] - dilations[0] * (depth - 1), strides[0]):
        pairs = ((x[:, :, start + at * dilations[0]], weight[:, :, at]) for at in range(depth))
        planes.append(np.sum([_convolved(*pair, strides[1:], dilations[1:], groups) for pair in pairs], 0))
    return np.stack(planes, 2)


def _spread(x: Array, weight: Array, conv: _Convolution, groups: int) -> Array:
    """Compute a transposed convolution, in which each pixel adds its window to the result."""
    batch, channels, *image = x.shape
    window = weight.shape[2:]
    sizes = [size + sum(pads) for size, pads in zip(conv.shape[2:], conv.pads, strict=True)]
    result = np.zeros((*conv.shape[:2], *sizes), x.dtype)
    pixels = x.reshape(batch, groups, channels // groups, -1)
    for position in np.ndindex(window):
        taps = weight[:, :, *position].reshape(groups, channels // groups, -1)
        steps = zip(position, conv.dilations, conv.strides, image, strict=True)
        where = [slice(at * gap, at * gap + (size - 1) * stride + 1, stride) for at, gap, stride, size in steps]
        result[:, :, *where] += (taps.swapaxes(1, 2) @ pixels).reshape(*conv.shape[:2], *image)
    return result[:, :, *(slice(pads[0], size - pads[1]) for pads, size in zip(conv.pads, sizes, strict=True))]


def _convolve(call: Call) -> Any:
    conv = _convolution(call)
    x, weight = for_the_cube(call, call.input, call.weight)
    if call.transposed:
        y = _spread(x, weight, conv, call.groups)
    else:
        y = _convolved(np.pad(x, [(0, 0), (0, 0), *conv.pads]), weight, conv.strides, conv.dilations, call.groups)
    return y if call.bias is None else y + widened(call.bias).reshape(-1, *[1] * (y.ndim - 2))


def _require_image(call: Call) -> None:
    require_type(call, "self", FLOATS)
    require_rank(call, "self", 3, 4)
    _require_channels_first(call, "self")


def _average_window(call: Call) -> dict[str, Any]:
    window = _each_axis(call, "kernelSize", 2, 1)
    rows, columns = _each_axis(call, "paddings", 2, 0, (0,))
    require(2 * rows <= window[0] and 2 * columns <= window[1], "paddings may be at most half of kernelSize")
    return {
        "ksize": window,
        "strides": _each_axis(call, "strides", 2, 1, window),
        "pads": (rows, rows, columns, columns),
        "ceil_mode": call.ceilMode,
        "exclusive": not call.countIncludePad,
        "divisor_override": call.divisorOverride,
    }


def _largest_window(call: Call) -> dict[str, Any]:
    require_choice(call, "autoPad", 0)
    pads = call.pads if len(call.pads) == 4 else _each_axis(call, "pads", 2, 0, (0,)) * 2
    top, left, bottom, right = pads
    return {
        "ksize": _each_axis(call, "kernelShape", 2, 1),
        "strides": _each_axis(call, "strides", 2, 1, (1,)),
        "dilations": _each_axis(call, "dilations", 2, 1, (1,)),
        "pads": (top, bottom, left, right),
        "ceil_mode": bool(call.ceilMode),
    }


def _pool(name: str, signature: str, op_type: str, header: str = "") -> Definition:
    window = _largest_window if op_type == "MaxPool" else _average_window

    def infer(call: Call) -> Spec:
        _require_image(call)
        *leading, height, width = call.self.shape
        sizes = inferred_by(op_type, Spec(call.self.dtype, (1, 1, height, width)), **window(call)).shape[2:]
        return Spec(call.self.dtype, (*leading, *sizes))

    def compute(call: Call) -> Array:
        return computed_by(op_type, widened(call.self if call.self.ndim == 4 else call.self[None]), **window(call))[0]

    return Definition(name, signature, infer, compute, header)


def _infer_resize(call: Call) -> Spec:
    require_rank(call, "self", 3, 4)
    _require_channels_first(call, "self")
    require(min(call.self.shape[-2:]) > 0, "the image has no pixels")
    return Spec(call.self.dtype, (*call.self.shape[:-2], *_each_axis(call, "outputSize", 2, 1)))


def _infer_adaptive(call: Call) -> Spec:
    _require_image(call)
    return _infer_resize(call)


def _adaptive(call: Call) -> Array:
    x = widened(call.self)
    for axis, new in zip((-2, -1), _each_axis(call, "outputSize", 2, 1), strict=True):
        old = x.shape[axis]
        windows = [range(at * old // new, -(-(at + 1) * old // new)) for at in range(new)]
        x = np.stack([x.take(window, axis).mean(axis) for window in windows], axis)
    return x


def _nearest(call: Call) -> Array:
    x: Array = call.self
    for axis, new in zip((-2, -1), _each_axis(call, "outputSize", 2, 1), strict=True):
        x = x.take(np.arange(new) * x.shape[axis] // new, axis)
    return x


def _patches(call: Call) -> tuple[Shape, Shape, Shape, Shape]:
    """Return the window, its dilation, the padding and the stride, each for the height and the width."""
    window, dilation, stride = (_each_axis(call, name, 2, 1) for name in ("kernelSize", "dilation", "stride"))
    return window, dilation, _each_axis(call, "padding", 2, 0), stride


def _infer_columns(call: Call) -> Spec:
    _require_image(call)
    window, dilation, padding, stride = _patches(call)
    *batch, channels, height, width = call.self.shape
    counts = [
        (size + 2 * padding[at] - dilation[at] * (window[at] - 1) - 1) // stride[at] + 1
        for at, size in enumerate((height, width))
    ]
    require(min(counts) > 0, f"the window {list(window)} does not fit into the image {[height, width]}")
    return Spec(call.self.dtype, (*batch, channels * window[0] * window[1], counts[0] * counts[1]))


def _columns(call: Call) -> Array:
    window, dilation, padding, stride = _patches(call)
    x = np.pad(call.self, [*[(0, 0)] * (call.self.ndim - 2), *((pad, pad) for pad in padding)])
    reach = tuple(gap * (size - 1) + 1 for gap, size in zip(dilation, window, strict=True))
    windows = sliding_window_view(x, reach, axis=(-2, -1))
    return np.moveaxis(windows[..., :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]], (-2, -1), (-4, -3))


DEFINITIONS = [
    Definition(
        "Convolution",
        "input, weight, bias?, ints stride, ints padding, ints dilation, bool transposed, ints outputPadding?, "
        "int64_t groups, out output, int8_t cubeMathType",
        _infer_convolution,
        _convolve,
        scratch=lambda call: call.input.size_bytes + tiles_in_flight(call),
    ),
    _pool(
        "AvgPool2d",
        "self, ints kernelSize, ints strides, ints paddings, bool ceilMode, bool countIncludePad, "
        "int64_t divisorOverride, int8_t cubeMathType, out out",
        "AvgPool",
        "avgpool2d",
    ),
    _pool(
        "MaxPool",
        "self, ints kernelShape, ints strides, int64_t autoPad, ints pads, ints dilations, int64_t ceilMode, out out",
        "MaxPool",
    ),
    Definition("AdaptiveAvgPool2d", "self, ints outputSize, out out", _infer_adaptive, _adaptive),
    Definition("UpsampleNearest2d", "self, ints outputSize, out out", _infer_resize, _nearest, "upsample_nearest_2d"),
    Definition(
        "Im2col",
        "self, ints kernelSize, ints dilation, ints padding, ints stride, const_out out",
        _infer_columns,
        _columns,
    ),
]
