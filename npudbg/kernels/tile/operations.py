"""What each operation computes, from its sources as arrays and numbers. Floats of 16 bits come as float32."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from npudbg.kernels.tensors import FLOATS, NUMPY_TYPES, Array
from npudbg.kernels.tile.program import OPS, Layout

COMPARISONS = (np.less, np.greater, np.equal, np.less_equal, np.greater_equal, np.not_equal)
_AS_NEEDED, _TO_EVEN, _DOWN, _UP, _AWAY, _TOWARDS_ZERO, _TO_ODD = range(7)
VALUE_INDEX, INDEX_VALUE, ONLY_VALUE, ONLY_INDEX = range(4)
_REGION_BYTES = 8
"""A sort gives each score as a region: the score, and in its last four bytes its index."""


def _product(a: Array, b: Array, *added: Array) -> Any:
    wide = np.float32 if a.dtype.kind == "f" else np.int64
    return sum(added, a.astype(wide, copy=False) @ b.astype(wide, copy=False))


def _fractal_product(a: Array, b: Array, depth: int, *added: Array) -> Any:
    """Multiply matrices whose rows and columns each take two axes. Only the first `depth` products count."""
    left = a.reshape(a.shape[0] * a.shape[1], -1)[:, :depth]
    right = b.reshape(b.shape[0] * b.shape[1], -1)[:depth]
    return _product(left, right, *(one.reshape(len(left), -1) for one in added))


def _in_a_register(compute: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Compute as the scalar unit does, whose integers wrap at 64 signed bits."""
    result = compute(a, b)
    return (result + (1 << 63)) % (1 << 64) - (1 << 63) if type(result) is int else result


def _padded(target: Layout, source: Array, left: int, filler: Any = None) -> Array:
    """Put each row `left` elements into a longer one. With no filler, the row's first element fills the rest."""
    rows = np.empty(target.shape, source.dtype)
    rows[...] = source[..., :1] if filler is None else filler
    rows[..., left : left + source.shape[-1]] = source
    return rows


def _to_whole(x: Array, mode: int) -> Array:
    if mode == _AWAY:
        return np.asarray(np.trunc(x + np.copysign(0.5, x)))
    return np.asarray({_DOWN: np.floor, _UP: np.ceil, _TOWARDS_ZERO: np.trunc}.get(mode, np.rint)(x))


def _narrowed(x: Array, dtype: np.dtype[Any], mode: int) -> Array:
    """Round to a narrower float type. A directed rounding moves the nearest value by one step where it must."""
    nearest = x.astype(dtype)
    if mode in (_AS_NEEDED, _TO_EVEN):
        return nearest
    exact = x.astype(np.longdouble)
    bits = nearest.view(f"u{dtype.itemsize}")
    inner = bits - (np.abs(nearest.astype(np.float64)) > np.abs(exact))  # The neighbour that is nearer to zero.
    low, high = (np.abs(one.view(dtype).astype(np.float64)) for one in (inner, inner + 1))
    goes_out = {
        _DOWN: exact < 0,
        _UP: exact > 0,
        _AWAY: (np.abs(exact) - low >= high - np.abs(exact)) | (bits != inner),
        _TO_ODD: inner % 2 == 0,
    }.get(mode, False)
    return np.asarray(inner + (goes_out & (low < np.abs(exact)))).view(dtype)


def _converted(target: Layout, x: Array, mode: int, is_same_type: int) -> Array:
    """Convert as Ascend C's Cast does. Integers saturate, NaN gives 0, and a float to its own type becomes whole."""
    dtype = NUMPY_TYPES[target.dtype]
    if target.dtype in FLOATS:
        if is_same_type:
            return x if mode == _AS_NEEDED else _to_whole(x.astype(np.float64), mode)
        if x.dtype == np.float32 and mode <= _TO_EVEN:
            return x
        return _narrowed(x, dtype, mode)
    limits = np.iinfo(dtype)
    if x.dtype.kind == "f":
        x = np.nan_to_num(_to_whole(x.astype(np.float64), mode))
    result = x.astype(dtype)
    result[x >= limits.max] = limits.max
    result[x <= limits.min] = limits.min
    return result


def _compared(target: Layout, a: Array, b: Any, mode: int) -> Array:
    """Return one bit for each element, lowest first. Each row of the target takes one row of the operands."""
    bits = COMPARISONS[mode](a, b).reshape(*target.shape[:-1], -1)
    return np.packbits(bits, -1, "little")


def _enabled(lanes: tuple[int, ...]) -> Array:
    """Return the numbers of the lanes that the two words of a vector mask enable."""
    return np.flatnonzero(np.unpackbits(np.array(lanes, np.int64).view(np.uint8), bitorder="little"))


def _selected(mask: Array, a: Array, b: Any, *lanes: int) -> Array:
    """Pick `a` where a bit is set. The bits repeat if they run out. Under a vector mask, each repeat has a row."""
    bits = np.unpackbits(mask, -1, bitorder="little")
    if lanes:
        bits = bits[-len(a) :, _enabled(lanes)]
    return np.where(np.resize(bits, a.shape), a, b)


def _gathered(table: Array, offsets: Array, item_bytes: int, base: int) -> Array:
    return np.asarray(table[(offsets + base) // item_bytes])


def _found(find: Callable[..., Any], target: Layout, x: Array, order: int, pitch: int, *lanes: int) -> Array:
    """Return an extreme and the raw bits of its index, in the asked order.

    That is one for each row under the vector mask `lanes`, or else one in all, of rows that lie `pitch` apart.
    """
    dtype = NUMPY_TYPES[target.dtype]
    rows = x if lanes else x.reshape(1, -1)
    index = find(rows, -1, keepdims=True)
    value = np.take_along_axis(rows, index, -1).astype(dtype)
    index = _enabled(lanes)[index] if lanes else index // x.shape[-1] * pitch + index % x.shape[-1]
    index = index.astype(f"u{dtype.itemsize}").view(dtype)
    parts = {VALUE_INDEX: [value, index], INDEX_VALUE: [index, value], ONLY_VALUE: [value], ONLY_INDEX: [index]}
    return np.concatenate(parts[order], -1)


def _sorted(scores: Array, indices: Array, item_bytes: int) -> Array:
    """Return each row's regions, the highest score first, as bytes."""
    order = np.argsort(-scores, -1, kind="stable")
    regions = np.zeros(
        scores.shape, {"names": ["score", "index"], "formats": [f"f{item_bytes}", "u4"], "offsets": [0, 4]}
    )
    regions["score"] = np.take_along_axis(scores, order, -1)
    regions["index"] = np.take_along_axis(indices, order, -1)
    return regions.view(np.uint8)


def _merged(item_bytes: int, *lists: Array) -> Array:
    regions = np.concatenate(lists).reshape(-1, _REGION_BYTES)
    return np.asarray(regions[np.argsort(-regions.view(f"f{item_bytes}")[:, 0], kind="stable")])


def _dequantised(target: Layout, x: Array, scale: Any, rectifies: int) -> Array:
    scaled = (np.maximum(x, 0) if rectifies else x).astype(np.float32) * scale
    return _converted(target, scaled, _TO_EVEN, False)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def _relu(x: Any) -> Any:
    return np.maximum(x, 0)


_SCALAR = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_SCALAR |= {"//": operator.floordiv, "%": operator.mod}
_SAME_IN_NUMPY = "add maximum minimum exp log sqrt tanh absolute sin cos tan asin acos atan sinh cosh log2 log10 power"
_SAME_IN_NUMPY += " floor ceil trunc rint sign reciprocal where"
_OF_SOURCES: dict[str, Callable[..., Any]] = {
    **{name: partial(_in_a_register, compute) for name, compute in _SCALAR.items()},
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **dict.fromkeys(("fill", "cast", "set", "fixpipe"), np.asarray),
    "get": np.ndarray.item,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "matmul": _product,
    "mmad": _fractal_product,
    "fixpipe_relu": _relu,
    "relu": _relu,
    "reduce_sum": partial(np.add.reduce, axis=-1),
    "total": np.ndarray.sum,
    "reduce_max": partial(np.maximum.reduce, axis=-1),
    "reduce_min": partial(np.minimum.reduce, axis=-1),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "mul_add": lambda a, b, c: a * b + c,
    "mul_add_relu": lambda a, b, c: _relu(a * b + c),
    "add_relu": lambda a, b: _relu(a + b),
    "sub_relu": lambda a, b: _relu(a - b),
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _erf,
    "test": lambda a, b, mode: COMPARISONS[mode](a, b),
    "select": _selected,
    "gather": _gathered,
    "sort": _sorted,
    "merge": _merged,
}
_OF_TARGET: dict[str, Callable[..., Any]] = {
    "copy_pad": _padded,
    "count_up": lambda target, first: first + np.arange(math.prod(target.shape)),
    "convert": _converted,
    "compare": _compared,
    "find_max": partial(_found, np.argmax),
    "find_min": partial(_found, np.argmin),
    "dequantise": _dequantised,
}
FUNCTIONS = [(_OF_TARGET.get(name) or _OF_SOURCES.get(name), name in _OF_TARGET) for name in OPS]
"""By operation: its function, unless the core does it itself, and whether that takes the target's layout first."""
