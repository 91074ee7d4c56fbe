"""The types in which aclnn's operators compute, and how their results reach the type of `out`."""

from functools import cache, reduce
from typing import Any

import numpy as np

from npudbg.kernels.elementwise import float_to_integer
from npudbg.kernels.operator import bad_type
from npudbg.kernels.tensors import FLOATS, INTEGERS, NUMPY_TYPES, Array, widened

Number = bool | int | float
_ONLY_WITH_THEMSELVES = ("uint16", "uint32", "uint64")
NAMES: dict[Any, str] = {}
"""The name of each of NumPy's types that has been met. Asking the type itself is slow."""


def type_of(tensor: Any) -> str:
    """Return the type's name, for a tensor's description or for its array."""
    dtype = tensor.dtype
    if isinstance(dtype, str):
        return dtype
    return NAMES.get(dtype) or NAMES.setdefault(dtype, dtype.name)


@cache
def _common(one: str, other: str) -> str:
    if one == other:
        return one
    if one in _ONLY_WITH_THEMSELVES or other in _ONLY_WITH_THEMSELVES:
        raise bad_type(f"{one} and {other} have no common type")
    if (one in FLOATS) != (other in FLOATS):
        return one if one in FLOATS else other
    if one in FLOATS:
        return "float64" if "float64" in (one, other) else "float32"
    return np.promote_types(one, other).name


def _with_number(dtype: str, number: Number) -> str:
    if dtype in FLOATS or isinstance(number, bool):
        return dtype
    if isinstance(number, int):
        return "int64" if dtype == "bool" else dtype
    if dtype in _ONLY_WITH_THEMSELVES:
        raise bad_type(f"a {dtype} tensor and a float scalar have no common type")
    return "float32"


def promoted(*operands: Any) -> str:
    """Return the type in which these tensors and numbers are combined. None stands for an operand that is left out."""
    dtype = reduce(_common, [type_of(one) for one in operands if hasattr(one, "dtype")])
    return reduce(_with_number, [one for one in operands if isinstance(one, Number)], dtype)


def as_float(dtype: str) -> str:
    return dtype if dtype in FLOATS else "float32"


def converted(values: Any, dtype: str) -> Array:
    """Return an array or a number in a type. Floats are rounded towards zero into integers, and integers wrap."""
    array = np.asarray(values)
    wanted = NUMPY_TYPES[dtype]
    if array.dtype == wanted:
        return array
    array = widened(array)
    if array.dtype.kind == "f" and dtype in INTEGERS:
        return float_to_integer(array, wanted)
    return array.astype(wanted)


def computing(values: Any, dtype: str) -> Array:
    """Return an operand as a core has it when it computes in a type. A number does not pass through a narrow float."""
    if isinstance(values, Number) and dtype in ("float16", "bfloat16"):
        return np.asarray(values, np.float32)
    return widened(converted(values, dtype))
