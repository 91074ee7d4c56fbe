"""Reads the kernels of an operator library: a Python module, or a shared object. It registers nothing."""

import _ctypes
import ctypes
import inspect
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, c_char, c_char_p, c_double, c_int32, c_int64, c_void_p
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.operator import Attrs, Foreign, KernelFault, Operator, Problem, bad_input
from npudbg.kernels.tensors import EVERY_TYPE, TYPE_NUMBERS, Array, Spec

ABI = 1
_MOST_OPERANDS = 64
_MARGIN_BYTES, _UNTOUCHED = 1 << 16, 0xA5
"""Around each output of native code, so that an overrun is seen and harms nothing."""


class _Tensor(Structure):
    _fields_ = (
        ("data", c_void_p), ("shape", POINTER(c_int64)), ("elements", c_int64), ("rank", c_int32), ("dtype", c_int32),
    )  # fmt: skip


class _Attr(Structure):
    _fields_ = (("name", c_char_p), ("text", c_char_p), ("number", c_double))


class _Call(Structure):
    _fields_ = (
        ("inputs", POINTER(_Tensor)), ("outputs", POINTER(_Tensor)), ("attrs", POINTER(_Attr)),
        ("attr_count", c_int32), ("message", c_char * 256),
    )  # fmt: skip


class _Kernel(Structure):
    _fields_ = (
        ("name", c_char_p), ("inputs", c_int32), ("outputs", c_int32),
        ("run", ctypes.PYFUNCTYPE(c_int32, POINTER(_Call))),
    )  # fmt: skip


class Entry(NamedTuple):
    run: Callable[[Sequence[Array], Sequence[Array], Attrs], object]
    inputs: int
    outputs: int


class Rejected(NpuError):
    def __init__(self, path: Path, why: str) -> None:
        super().__init__(Code.INVALID_FILE, f"cannot load the library {path}: {why}")


@dataclass(eq=False)
class LibraryCode:
    """One version of a library, in memory."""

    kernels: dict[str, Entry]
    handle: int | None = None
    is_open: bool = True

    def close(self) -> None:
        was_open, self.is_open = self.is_open, False
        if was_open and self.handle:
            _ctypes.dlclose(self.handle)

    def _run(self, entry: Entry, problem: Problem, arrays: Sequence[Any], before: Sequence[Array]) -> list[Array]:
        if not self.is_open:
            raise KernelFault("its library has been unloaded")
        outputs = [array.copy() for array in before]
        try:
            entry.run([array.copy() for array in arrays], outputs, problem.attrs)
        except KernelFault:
            raise
        except Exception as error:
            raise KernelFault(f"it raised {type(error).__name__}: {error}") from None
        return outputs

    def operator(self, name: str) -> Operator:
        entry = self.kernels[name]

        def infer(problem: Problem) -> Sequence[Spec]:
            first = [problem.input(slot) for slot in range(entry.inputs)][0]  # noqa: RUF015 - none may be missing
            if len(problem.outputs) not in (0, entry.outputs):
                raise bad_input(f"it has {entry.outputs} outputs, not {len(problem.outputs)}")
            for spec in problem.outputs:
                if spec.dtype not in EVERY_TYPE or min(spec.shape, default=0) < 0:
                    raise bad_input(f"an output cannot be {spec}")
            return problem.outputs or [Spec(first.dtype, first.shape)] * entry.outputs

        foreign = Foreign(partial(self._run, entry))
        return Operator(
            (name,), (entry.inputs, entry.inputs), EVERY_TYPE, infer, None, any_format=True, foreign=foreign
        )


def _check_version(path: Path, version: object) -> None:
    if version != ABI:
        raise Rejected(path, f"it is written for interface version {version!r}, and this npudbg has {ABI}")


def _python_entry(path: Path, name: str, given: Any) -> Entry:
    function, outputs = given if isinstance(given, tuple) and len(given) == 2 else (given, 1)
    if not inspect.isfunction(function) or not isinstance(outputs, int):
        raise Rejected(path, f"its kernel {name!r} is neither a function nor (function, number of outputs)")
    inputs = function.__code__.co_argcount - outputs
    return Entry(lambda sources, targets, attrs: function(*sources, *targets, **attrs), inputs, outputs)


def _python(path: Path, source: bytes) -> LibraryCode:
    names: dict[str, Any] = {"__name__": path.stem, "__file__": str(path)}
    try:
        exec(compile(source, str(path.absolute()), "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        raise Rejected(path, f"it raised {type(error).__name__}: {error}") from None
    if "NPUDBG_ABI" not in names or not isinstance(names.get("KERNELS"), dict):
        raise Rejected(path, f"it must define NPUDBG_ABI = {ABI}, and KERNELS as a dict of functions by name")
    _check_version(path, names["NPUDBG_ABI"])
    return LibraryCode({name: _python_entry(path, name, given) for name, given in names["KERNELS"].items()})


def _tensors(arrays: Sequence[Array]) -> Any:
    return (_Tensor * len(arrays))(
        *(
            _Tensor(a.ctypes.data, (c_int64 * a.ndim)(*a.shape), a.size, a.ndim, TYPE_NUMBERS[a.dtype.name])
            for a in arrays
        )
    )


def _run_native(function: Any, inputs: Sequence[Array], outputs: Sequence[Array], attrs: Attrs) -> None:
    items = [
        _Attr(name.encode(), item.encode(), 0) if isinstance(item, str) else _Attr(name.encode(), None, item)
        for name, value in attrs.items()
        for item in np.ravel(value).tolist()
    ]
    rooms = [np.full(array.nbytes + 2 * _MARGIN_BYTES, _UNTOUCHED, np.uint8) for array in outputs]
    targets = [np.ndarray(a.shape, a.dtype, room, _MARGIN_BYTES) for a, room in zip(outputs, rooms, strict=True)]
    for target, output in zip(targets, outputs, strict=True):
        target[...] = output
    call = _Call(_tensors(inputs), _tensors(targets), (_Attr * len(items))(*items), len(items))
    if status := function(ctypes.byref(call)):
        raise KernelFault(call.message.decode("utf-8", "replace") or f"it returned {status}")
    for slot, (output, target, room) in enumerate(zip(outputs, targets, rooms, strict=True)):
        for where, margin in (("past the end of", room[-_MARGIN_BYTES:]), ("before", room[_MARGIN_BYTES - 1 :: -1])):
            for reach in np.flatnonzero(margin != _UNTOUCHED)[-1:].tolist():
                raise KernelFault(f"it wrote {reach + 1:,} bytes {where} out{slot}", operand=f"out{slot}", overrun=True)
        output[...] = target


def _native(path: Path) -> LibraryCode:
    """It is loaded from a copy, so that the file can be rebuilt meanwhile, and first in a process that may crash."""
    with tempfile.TemporaryDirectory(prefix="npudbg-") as folder:
        copy = shutil.copy(path, folder)
        trial = [sys.executable, "-I", "-S", "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", copy]
        done = subprocess.run(trial, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if done.returncode:
            why = done.stderr.strip().rpartition(f"{copy}: ")[2] if done.returncode > 0 else "loading it crashes"
            raise Rejected(path, f"it is neither a .py file nor a shared object for this machine ({why})")
        shared = ctypes.PyDLL(copy)
    code = LibraryCode({}, shared._handle)
    try:
        for name in ("npudbg_abi", "npudbg_kernels"):
            if not hasattr(shared, name):
                raise Rejected(path, f"it lacks the entry point {name}. See npudbg_kernel.h")
        _check_version(path, shared.npudbg_abi())
        shared.npudbg_kernels.restype = POINTER(_Kernel)
        table = shared.npudbg_kernels()
        for kernel in takewhile(lambda one: one.name, (table[at] for at in count())) if table else ():
            name = kernel.name.decode("utf-8", "replace")
            if not kernel.run or name in code.kernels:
                raise Rejected(path, f"its kernel {name!r} has no function, or comes twice")
            code.kernels[name] = Entry(partial(_run_native, kernel.run), kernel.inputs, kernel.outputs)
    except Rejected:
        code.close()
        raise
    return code


def read_library(path: Path) -> LibraryCode:
    try:
        code = _python(path, path.read_bytes()) if path.suffix == ".py" else _native(path)
    except OSError as error:
        raise Rejected(path, error.strerror or str(error)) from None
    for name, entry in code.kernels.items():
        if not (isinstance(name, str) and name and all(1 <= n <= _MOST_OPERANDS for n in entry[1:])):
            code.close()
            raise Rejected(path, f"its kernel {name!r} needs a name, and from 1 to {_MOST_OPERANDS} inputs and outputs")
    if not code.kernels:
        code.close()
        raise Rejected(path, "it has no kernels")
    return code
