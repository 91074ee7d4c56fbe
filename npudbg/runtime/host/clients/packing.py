"""Decides how each value travels between the processes of a run: as a copy, by its name, as code, or as a proxy.

Only what never changes, and is of a library that both sides have, is copied. Whatever is the program's own, or is
state, stays where it is. So the engine never imports the program's modules, and no change is made to a mere copy.
"""

import collections
import dataclasses
import enum
import io
import marshal
import pickle
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import PurePath
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from npudbg._core.calls import Entry
from npudbg.runtime.state.remote import Kept, is_remote

_LIBRARIES = frozenset(
    "npudbg builtins operator _operator functools collections copyreg pathlib numpy ml_dtypes torch msgspec".split()  # noqa: SIM905
)
_COPIED = (
    *(enum.Enum, Struct, tuple, np.generic, np.dtype, PurePath, partial, range, slice, complex, type(...)),
    *(collections.Counter, collections.OrderedDict),
)
_COPIED_FROM_TORCH = ("dtype", "device", "layout", "memory_format")
Reduced = tuple[Any, ...]


class Exporter(Protocol):
    def reduce_special(self, value: object) -> Reduced | None:
        """Say how a value travels that the two sides must translate, such as a pointer into shared memory."""

    def reduce_to_proxy(self, value: object) -> Reduced:
        """Keep the value here, and say how the other side gets a proxy of it."""


class RaisedElsewhere(Exception):
    """Carries an exception of the program's own class through the engine. Back home, it is that exception again."""


def is_of_a_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES and not module.startswith("npudbg.demos")


def has_a_name(value: Any) -> bool:
    """Return whether the other side can import this class or function."""
    module = getattr(value, "__module__", None)
    if not is_of_a_library(module):
        return False
    found: object = sys.modules.get(str(module))
    for name in getattr(value, "__qualname__", "<none>").split("."):
        found = getattr(found, name, None)
    return found is value


def _is_copied(value: object) -> bool:
    kind = type(value)
    if kind is np.ndarray:
        return not value.dtype.hasobject  # type: ignore[attr-defined]
    if not is_of_a_library(kind.__module__):
        return False
    if isinstance(value, _COPIED) or (kind.__module__ == "torch" and kind.__name__ in _COPIED_FROM_TORCH):
        return True
    made_with = getattr(kind, "__dataclass_params__", None)
    return dataclasses.is_dataclass(kind) and made_with is not None and made_with.frozen and made_with.eq


def _new_function(module: str, code: bytes) -> FunctionType:
    loaded = marshal.loads(code)
    return FunctionType(loaded, vars(import_module(module)), closure=tuple(CellType() for _ in loaded.co_freevars))


def _fill_function(function: FunctionType, state: tuple[Any, Any, dict[int, object]]) -> None:
    function.__defaults__, function.__kwdefaults__, captured = state
    for index, cell in enumerate(function.__closure__ or ()):
        if index in captured:
            cell.cell_contents = captured[index]


def _as_code(function: FunctionType) -> Reduced:
    """Reduce a lambda or a closure of npudbg. What it has captured comes second, since that may be itself."""
    captured = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The variable has no value yet.
            captured[index] = cell.cell_contents
    code = function.__globals__["__name__"], marshal.dumps(function.__code__)
    return _new_function, code, (function.__defaults__, function.__kwdefaults__, captured), None, None, _fill_function


def _new_exception(kind: type[BaseException], arguments: tuple[object, ...], fields: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    vars(error).update(fields)
    return error


def _exception_again(error: Any, text: str) -> Any:
    return RaisedElsewhere(text, error) if is_remote(error) else error


def _as_exception(error: BaseException) -> Reduced:
    kind = type(error)
    if kind is RaisedElsewhere:
        return _exception_again, error.args[::-1]
    if not has_a_name(kind):
        return _exception_again, (Kept(error), f"{kind.__name__}: {error}")
    if kind.__module__ == "builtins":
        return tuple(error.__reduce__())
    return _new_exception, (kind, error.args, vars(error))


def _new_entry(kind: type[Entry]) -> Entry:
    return kind.__new__(kind)


def _fill_entry(entry: Entry, arguments: tuple[Any, ...]) -> None:
    Entry.__init__(entry, *arguments)


def _as_entry(entry: Entry) -> Reduced:
    if entry.made_by:
        return entry.made_by, ()
    body = Kept(entry.body) if entry.in_program else entry.body
    arguments = entry.name, body, entry.cost, int(entry.style), entry.signature, entry.fallback
    return _new_entry, (type(entry),), arguments, None, None, _fill_entry


def receiver() -> Any:
    """Stands in a pickle for the receiving side's view of the sender."""
    raise NotImplementedError


class _Packer(pickle.Pickler):
    exporter: Exporter

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is self.exporter:
            return receiver, ()
        if kind is Kept:
            return self.exporter.reduce_to_proxy(value.value)
        if is_remote(value):
            return self.exporter.reduce_to_proxy(value)
        if kind is not MethodType and callable(value) and has_a_name(value):
            return NotImplemented
        if special := self.exporter.reduce_special(value):
            return special
        if _is_copied(value):
            return NotImplemented
        if isinstance(value, BaseException):
            return _as_exception(value)
        if kind is FunctionType and str(value.__globals__.get("__name__")).startswith("npudbg."):
            return _as_code(value) if is_of_a_library(value.__globals__["__name__"]) else self._proxy(value)
        if isinstance(value, Entry):
            return _as_entry(value)
        if kind is ModuleType and is_of_a_library(value.__name__):
            return _module, (value.__name__,)
        return self._proxy(value)

    def _proxy(self, value: Any) -> Reduced:
        for plain in (int, float, str):
            if isinstance(value, plain):  # Such as a member of the program's own IntEnum.
                return plain, (str.__str__(value) if plain is str else plain(value),)
        return self.exporter.reduce_to_proxy(value)


def _module(name: str) -> ModuleType:
    return import_module(name)


class _Unpacker(pickle.Unpickler):
    exporter: Exporter

    def find_class(self, module: str, name: str) -> Any:
        if not is_of_a_library(module):
            raise pickle.UnpicklingError(f"{module}.{name} is not of a library that npudbg uses")
        found = super().find_class(module, name)
        exporter = self.exporter
        return (lambda: exporter) if found is receiver else found


def pack(value: object, exporter: Exporter) -> bytes:
    file = io.BytesIO()
    packer = _Packer(file, pickle.HIGHEST_PROTOCOL)
    packer.exporter = exporter
    packer.dump(value)
    return file.getvalue()


def unpack(data: memoryview, exporter: Exporter) -> Any:
    unpacker = _Unpacker(io.BytesIO(data))
    unpacker.exporter = exporter
    return unpacker.load()
