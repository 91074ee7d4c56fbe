"""How far two tensors are apart, whatever their types and layouts."""

from math import inf, sqrt
from typing import Literal, NamedTuple

import numpy as np

from npudbg.kernels.tensors import Array, Shape, float_limits, widened

_CHUNK = 1 << 18
_MASK_IN_FLOAT32 = -1e38
_MASK_IN_FLOAT16 = -65_000
_TILED = ("NC1HWC0", "NDC1HWC0", "FRACTAL_NZ")

Side = Literal["A", "B"]


class Tensor(NamedTuple):
    array: Array
    format: str = "ND"


class Distance(NamedTuple):
    """Elements that are not finite on both sides, or that both have masked, count for nothing."""

    cosine: float | None
    """The cosine is None where only one side is finite, and 0 where only one side is all zero."""
    max_abs_error: float
    relative_error: float
    """The length of the difference over that of the longer side."""
    worst_element: int
    loss: Literal["not finite", "all zero", "saturated"] | None = None
    """What has become of one side only."""
    lost_in: Side | None = None

    def diverges(self, lowest_cosine: float) -> bool:
        return self.loss is not None or self.cosine is None or self.cosine < lowest_cosine

    @property
    def badness(self) -> tuple[bool, float, float]:
        return self.loss is not None, -(self.cosine or 0), self.relative_error


def _untiled(tensor: Tensor, other: Tensor) -> Tensor:
    """Return a tensor in one of a card's tiled formats as a plain one, without the padding that the other lacks."""
    array = tensor.array
    shape = other.array.shape
    if tensor.format == "FRACTAL_NZ" and array.ndim >= 4 and shape:
        *batch, column_tiles, row_tiles, rows, columns = array.shape
        whole = np.moveaxis(array, -4, -2).reshape(*batch, row_tiles * rows, column_tiles * columns)
        rows_wanted = other.array.size // max(shape[-1] * int(np.prod(batch)), 1)
        return Tensor(whole[..., :rows_wanted, : shape[-1]])
    if tensor.format == "NDC1HWC0" and array.ndim == 6:
        array = array.swapaxes(1, 2)
    if tensor.format != "FRACTAL_NZ" and array.ndim >= 5:
        planes = np.moveaxis(array, -1, 2).reshape(len(array), array.shape[1] * array.shape[-1], *array.shape[2:-1])
        channels = other.array.size // max(planes[:, :1].size, 1)
        return Tensor(planes[:, :channels], "NCHW")
    return tensor


def _channels_first(tensor: Tensor, other: Tensor) -> Tensor:
    """Transpose NHWC for an NCHW on the other side. A recorded tensor does not say which it is, but its shape does."""
    shape = tensor.array.shape
    if len(shape) != 4 or other.format == "NHWC" or (other.format != "NCHW" and shape == other.array.shape):
        return tensor
    moved = np.moveaxis(tensor.array, -1, 1)
    is_last = tensor.format == "NHWC" or (other.format == "NCHW" and shape != other.array.shape)
    return Tensor(moved, "NCHW") if is_last and moved.shape == other.array.shape else tensor


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def aligned(a: Tensor, b: Tensor) -> tuple[Array, Array] | None:
    """Return both tensors in one shape, or None if their elements cannot be paired."""
    if (a.format in _TILED) != (b.format in _TILED):
        a, b = (_untiled(a, b), b) if a.format in _TILED else (a, _untiled(b, a))
    a = _channels_first(a, b)
    b = _channels_first(b, a)
    one, other = a.array, b.array
    is_reshaped = one.ndim != other.ndim or _squeezed(one.shape) == _squeezed(other.shape)
    if one.size != other.size or not is_reshaped:
        return None
    shape = other.shape if one.ndim == 1 else one.shape  # A dump whose shape was lost is flat.
    return one.reshape(shape), other.reshape(shape)


def _largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def _is_masked(wide: Array, narrow: Array) -> Array:
    """Return where one side has a mask near float32's lowest value, and the other has what float16 makes of that."""
    return np.asarray((wide >= -float_limits("float32")[0]) & (wide <= _MASK_IN_FLOAT32) & (narrow <= _MASK_IN_FLOAT16))


def distance(a: Array, b: Array) -> Distance:
    """Compare two arrays of one shape in float64, a part at a time."""
    flat = a.reshape(-1), b.reshape(-1)
    parts = []
    largest_error = 0.0
    worst = 0
    for start in range(0, a.size, _CHUNK):
        x, y = (widened(one[start : start + _CHUNK]).astype(np.float64) for one in flat)
        if (is_masked := _is_masked(x, y) | _is_masked(y, x)).any():
            x, y = (np.where(is_masked, 0, one) for one in (x, y))
        is_finite = np.isfinite(x)
        if (is_one_sided := is_finite != np.isfinite(y)).any():
            at = int(is_one_sided.argmax())
            return Distance(None, inf, inf, start + at, "not finite", "B" if is_finite[at] else "A")
        if not is_finite.all():
            x, y = (np.where(is_finite, one, 0) for one in (x, y))
        with np.errstate(over="ignore"):
            errors = np.abs(x - y)
        if errors.max() > largest_error:
            largest_error = float(errors.max())
            worst = start + int(errors.argmax())
        parts.append(_Sums.of(x, y))
    return _from_sums(parts, largest_error, worst)


class _Sums(NamedTuple):
    """The sums of products over a part. Each side was first divided by its scale, so that none overflows."""

    scale_a: float
    scale_b: float
    aa: float
    bb: float
    ab: float
    apart: float
    """The sum of the squared differences, in units of the larger scale."""

    @classmethod
    def of(cls, x: Array, y: Array) -> "_Sums":
        scales = _largest(x), _largest(y)
        difference = x / (max(scales) or 1) - y / (max(scales) or 1)
        x = x / (scales[0] or 1)
        y = y / (scales[1] or 1)
        return cls(*scales, float(x @ x), float(y @ y), float(x @ y), float(difference @ difference))


def _from_sums(parts: list[_Sums], largest_error: float, worst: int) -> Distance:
    scale_a = max((part.scale_a for part in parts), default=0)
    scale_b = max((part.scale_b for part in parts), default=0)
    if largest_error == 0:
        return Distance(1.0, 0.0, 0.0, 0)
    if scale_a == 0 or scale_b == 0:
        return Distance(0.0, largest_error, 1.0, worst, "all zero", "A" if scale_a == 0 else "B")
    scale = max(scale_a, scale_b)
    length_a = sqrt(sum(part.aa * (part.scale_a / scale_a) ** 2 for part in parts))
    length_b = sqrt(sum(part.bb * (part.scale_b / scale_b) ** 2 for part in parts))
    product = sum(part.ab * (part.scale_a / scale_a) * (part.scale_b / scale_b) for part in parts)
    apart = sqrt(sum(part.apart * (max(part.scale_a, part.scale_b) / scale) ** 2 for part in parts))
    longer = max(length_a * (scale_a / scale), length_b * (scale_b / scale))
    return Distance(min(max(product / (length_a * length_b), -1.0), 1.0), largest_error, apart / longer, worst)
