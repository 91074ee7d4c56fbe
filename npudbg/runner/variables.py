"""Describes a paused frame's local variables, without running any code of the program's and without reading arrays.

A `repr` could launch tasks, and reading pinned memory would count as an access of the host's. Either would change the
run that is being debugged.
"""

import reprlib
import sys
from collections.abc import Iterator
from itertools import islice
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from npudbg.runner.orders import Variable
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.text import storable

SCALARS = (int, float, complex, bool, str, bytes, range, type(None))
_CONTAINERS = (list, tuple, set, frozenset, dict)
_NOT_DATA = (ModuleType, FunctionType, BuiltinFunctionType, type)
_ADDRESS_ATTRIBUTES = ("ptr", "address", "buffer", "data")
_MOST_VARIABLES = 300
_MOST_ITEMS_LISTED = 8
_MOST_DEVICES = 64


def _attributes(value: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _is_torch_tensor(value: object) -> bool:
    tensor_class = vars(sys.modules["torch"]).get("Tensor") if "torch" in sys.modules else None
    return tensor_class is not None and issubclass(type(value), tensor_class)


class _Describer(reprlib.Repr):
    """Shortens plain values as reprlib does, and names everything else by its type."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 60
        self.maxlevel = 2

    def repr1(self, x: Any, level: int) -> str:
        kind = type(x)
        if kind is int and _is_device_address(x):
            return f"{x:#x}"
        if kind is bytes:
            return f"{len(x):,} bytes"
        if kind is int and x.bit_length() > 256:
            return f"an integer of {x.bit_length():,} bits"
        if kind in SCALARS or kind in _CONTAINERS:
            return super().repr1(x, level)
        if issubclass(kind, np.generic):
            return str(x)
        if issubclass(kind, np.ndarray):
            return f"ndarray {x.dtype}{list(x.shape)}"
        if _is_torch_tensor(x):
            return f"{kind.__name__} {str(x.dtype).removeprefix('torch.')}{list(x.shape)} on {x.device}"
        return f"<{kind.__name__}>"


_describe = _Describer().repr


def _is_device_address(value: object) -> bool:
    return type(value) is int and DEVICE_BASE <= value < DEVICE_BASE + _MOST_DEVICES * DEVICE_WINDOW


def _torch_variable(name: str, tensor: Any) -> Variable:
    if tensor.device.type != "npu" or not _is_device_address(tensor.data_ptr()):
        return Variable(name, _describe(tensor))
    strides = None if tensor.is_contiguous() else tuple(step * tensor.element_size() for step in tensor.stride())
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Variable(name, _describe(tensor), tensor.data_ptr(), dtype, tuple(tensor.shape), strides)


def _held_address(value: object, depth: int = 2) -> int | None:
    """Return the device address in an attribute of the usual names, as pyACL programs' own tensor classes have."""
    if _is_device_address(value):
        return int(value)  # type: ignore[call-overload,no-any-return]
    fields = value if type(value) is dict else _attributes(value)
    inner = (_held_address(fields[name], depth - 1) for name in _ADDRESS_ATTRIBUTES if depth and name in fields)
    return next(filter(None, inner), None)


def _variable(name: str, value: Any) -> Variable:
    if _is_torch_tensor(value):
        return _torch_variable(name, value)
    variable = Variable(name, _describe(value), _held_address(value))
    fields = value if type(value) is dict else _attributes(value)
    shape = fields.get("shape")
    dtype = fields.get("dtype")
    has_shape = type(shape) in (tuple, list) and all(type(length) is int and length >= 0 for length in shape or ())
    if variable.address and has_shape and (type(dtype) is str or issubclass(type(dtype), np.dtype)):
        variable.dtype = str(dtype)
        variable.shape = tuple(shape or ())
        variable.text = f"{type(value).__name__} {variable.dtype}{list(variable.shape)} at {variable.address:#x}"
    return variable


def _with_items(name: str, value: Any) -> Iterator[Variable]:
    """Yield a variable, and then the device memory among its first items, under names such as `batch.0`."""
    yield _variable(name, value)
    if type(value) in (list, tuple):
        items: Any = enumerate(value)
    else:
        items = value.items() if type(value) is dict else _attributes(value).items() if name == "self" else ()
    for key, item in islice(items, _MOST_ITEMS_LISTED):
        if type(key) in (int, str) and (variable := _variable(f"{name}.{key}", item)).address:
            yield variable


def variables_of(frame: FrameType) -> list[Variable]:
    """Describe the data among a frame's local variables. At a module's top level, those are its globals."""
    found: list[Variable] = []
    for name, value in list(frame.f_locals.items()):
        if str(name).startswith("__") or issubclass(type(value), _NOT_DATA):
            continue
        try:
            found += _with_items(name, value)
        except Exception:  # A sparse or lazy tensor, say, refuses some questions. The program must not hear of that.
            found.append(Variable(name, f"<{type(value).__name__}>"))
    for variable in found:
        variable.name = storable(variable.name)
        variable.text = storable(variable.text)
    return found[-_MOST_VARIABLES:]
