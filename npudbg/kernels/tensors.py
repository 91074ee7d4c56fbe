"""Element types, formats and tensor descriptions."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from npudbg._core.special import convert_halves

Array = NDArray[Any]
Shape = tuple[int, ...]

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMBERS = FLOATS + INTEGERS
EVERY_TYPE = (*NUMBERS, "bool")
_EXTRA_TYPES = (
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn",
    "int4",
    "uint4",
    "int2",
    "uint2",
)
STORED_TYPES = (*EVERY_TYPE, *_EXTRA_TYPES[1:])
"""The types that an operand can have. Built-in kernels take only EVERY_TYPE. Each element takes a byte or more."""
_HALF = np.dtype(np.float16)
_FLOAT = np.dtype(np.float32)
_HALF_CONVERSIONS = ((_HALF, _FLOAT), (_FLOAT, _HALF))
_FEWEST_CONVERTED = 2048


class _NumpyTypes(dict[str, np.dtype[Any]]):
    """NumPy's types by name. Importing ml_dtypes takes most of a second, so that waits until one of its is used."""

    def __missing__(self, name: str) -> np.dtype[Any]:
        if name not in _EXTRA_TYPES:
            raise KeyError(name)
        import ml_dtypes

        return self.setdefault(name, np.dtype(getattr(ml_dtypes, name)))


NUMPY_TYPES = _NumpyTypes({name: np.dtype(name) for name in EVERY_TYPE if name != "bfloat16"})

# AscendCL's numbers for element types. Operators' attributes use them too.
TYPE_NAMES = {
    0: "float32",
    1: "float16",
    2: "int8",
    3: "int32",
    4: "uint8",
    6: "int16",
    7: "uint16",
    8: "uint32",
    9: "int64",
    10: "uint64",
    11: "float64",
    12: "bool",
    13: "string",
    16: "complex64",
    17: "complex128",
    27: "bfloat16",
    29: "int4",
    30: "uint1",
    33: "complex32",
    34: "hifloat8",
    35: "float8_e5m2",
    36: "float8_e4m3fn",
}
TYPE_NUMBERS = dict.fromkeys(STORED_TYPES, -1) | {name: number for number, name in TYPE_NAMES.items()}
FORMAT_NAMES = {
    -1: "ND",
    0: "NCHW",
    1: "NHWC",
    2: "ND",
    3: "NC1HWC0",
    4: "FRACTAL_Z",
    12: "NC1HWC0_C04",
    16: "HWCN",
    27: "NDHWC",
    29: "FRACTAL_NZ",
    30: "NCDHW",
    32: "NDC1HWC0",
    33: "FRACTAL_Z_3D",
    35: "NC",
    47: "NCL",
}
FORMAT_NUMBERS = {name: number for number, name in FORMAT_NAMES.items()}
TILED_FORMATS = ("NC1HWC0", "FRACTAL_Z", "NC1HWC0_C04", "FRACTAL_NZ", "NDC1HWC0", "FRACTAL_Z_3D")


class Spec(NamedTuple):
    """A tensor's type, shape and format, with no address. `constant` holds its bytes when they are known at launch."""

    dtype: str
    shape: Shape
    format: str = "ND"
    constant: bytes | None = None

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return NUMPY_TYPES[self.dtype].itemsize

    @property
    def size_bytes(self) -> int:
        return self.elements * self.item_bytes

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def contiguous(shape: Shape) -> Shape:
    """Return the strides of a dense tensor, in elements."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def converted(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return `array.astype(dtype, copy=False)`. Between float16 and float32, NumPy alone is many times slower."""
    if array.size < _FEWEST_CONVERTED or (array.dtype, dtype) not in _HALF_CONVERSIONS or not array.flags.c_contiguous:
        return array.astype(dtype, copy=False)
    source = array.reshape(-1)
    target = np.empty(array.size, dtype)
    done = convert_halves(source.view(np.uint8), target.view(np.uint8))
    target[done:] = source[done:]
    return target.reshape(array.shape)


def widened(array: Array) -> Array:
    """Convert narrow floats to float32, in which cores compute, and leave other types as they are."""
    return converted(array, _FLOAT) if array.itemsize <= 2 and array.dtype.kind not in "iub" else array


def float_limits(dtype: str) -> tuple[float, float]:
    """Return a float type's largest value, and the distance from 1 to its next value."""
    if dtype == "bfloat16":
        return (2 - 2.0**-7) * 2.0**127, 2.0**-7
    info = np.finfo(NUMPY_TYPES[dtype])
    return float(info.max), float(info.eps)
