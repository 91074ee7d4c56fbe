"""Reads the kernels of an operator library, which is a Python module or a shared object. The runtime registers them."""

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
_MARGIN_BYTES = 1 << 16
"""The size of the margins around each output of native code, so that an overrun is seen and harms nothing."""
_UNTOUCHED = 0xA5
"""The byte that fills the margins."""


# These four structures are those of npudbg_kernel.h.
class _Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("elements", c_int64),
        ("rank", c_int32),
        ("dtype", c_int32),
    )


class _Attr(Structure):
    _fields_ = (("name", c_char_p), ("text", c_char_p), ("number", c_double))


class _Call(Structure):
    _fields_ = (
        ("inputs", POINTER(_Tensor)),
        ("outputs", POINTER(_Tensor)),
        ("attrs", POINTER(_Attr)),
        ("attr_count", c_int32),
        ("message", c_char * 256),
    )


class _Kernel(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("inputs", c_int32),
        ("outputs", c_int32),
        ("run", ctypes.PYFUNCTYPE(c_int32, POINTER(_Call))),
    )


class Entry(NamedTuple):
    """One kernel of a library: its function, and how many inputs and outputs it has."""

    run: Callable[[Sequence[Array], Sequence[Array], Attrs], object]
    inputs: int
    outputs: int


class Rejected(NpuError):
    """A file cannot be loaded as a library."""

    def __init__(self, path: Path, why: str) -> None:
        super().__init__(Code.INVALID_FILE, f"cannot load the library {path}: {why}")


@dataclass(eq=False)
class LibraryCode:
    """One version of a library, in memory."""

    kernels: dict[str, Entry]
    handle: int | None = None
    is_open: bool = True

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            if self.handle:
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
            inputs = [problem.input(slot) for slot in range(entry.inputs)]  # This raises if one is missing.
            if len(problem.outputs) not in (0, entry.outputs):
                raise bad_input(f"it has {entry.outputs} outputs, not {len(problem.outputs)}")
            for spec in problem.outputs:
                if spec.dtype not in EVERY_TYPE or min(spec.shape, default=0) < 0:
                    raise bad_input(f"an output cannot be {spec}")
            return problem.outputs or [Spec(inputs[0].dtype, inputs[0].shape)] * entry.outputs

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


def _read_python(path: Path, source: bytes) -> LibraryCode:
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
    """Describe the arrays as a C array of tensors."""
    tensors = []
    for array in arrays:
        shape = (c_int64 * array.ndim)(*array.shape)
        tensors.append(_Tensor(array.ctypes.data, shape, array.size, array.ndim, TYPE_NUMBERS[array.dtype.name]))
    return (_Tensor * len(tensors))(*tensors)


def _check_margins(padded: Array, slot: int) -> None:
    """Raise a fault if a kernel has written into the margins around an output."""
    margins = {"past the end of": padded[-_MARGIN_BYTES:], "before": padded[_MARGIN_BYTES - 1 :: -1]}
    for where, margin in margins.items():
        written = np.flatnonzero(margin != _UNTOUCHED)
        if written.size:
            reach = int(written[-1]) + 1
            raise KernelFault(f"it wrote {reach:,} bytes {where} out{slot}", operand=f"out{slot}", overrun=True)


def _run_native(function: Any, inputs: Sequence[Array], outputs: Sequence[Array], attrs: Attrs) -> None:
    items = [
        _Attr(name.encode(), item.encode(), 0) if isinstance(item, str) else _Attr(name.encode(), None, item)
        for name, value in attrs.items()
        for item in np.ravel(value).tolist()
    ]
    buffers = [np.full(array.nbytes + 2 * _MARGIN_BYTES, _UNTOUCHED, np.uint8) for array in outputs]
    targets = [
        np.ndarray(array.shape, array.dtype, buffer, _MARGIN_BYTES)
        for array, buffer in zip(outputs, buffers, strict=True)
    ]
    for target, output in zip(targets, outputs, strict=True):
        target[...] = output
    call = _Call(_tensors(inputs), _tensors(targets), (_Attr * len(items))(*items), len(items))
    if status := function(ctypes.byref(call)):
        raise KernelFault(call.message.decode("utf-8", "replace") or f"it returned {status}")
    for slot, output in enumerate(outputs):
        _check_margins(buffers[slot], slot)
        output[...] = targets[slot]


def _read_native(path: Path) -> LibraryCode:
    """Load a shared object.

    A copy is loaded, so that the file can be rebuilt meanwhile. Another process tries it first, in case it crashes.
    """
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
        listed = (table[index] for index in count()) if table else ()
        for kernel in takewhile(lambda kernel: kernel.name, listed):  # An entry without a name ends the table.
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
        code = _read_python(path, path.read_bytes()) if path.suffix == ".py" else _read_native(path)
    except OSError as error:
        raise Rejected(path, error.strerror or str(error)) from None
    for name, entry in code.kernels.items():
        counts_fit = 1 <= entry.inputs <= _MOST_OPERANDS and 1 <= entry.outputs <= _MOST_OPERANDS
        if not (isinstance(name, str) and name and counts_fit):
            code.close()
            raise Rejected(path, f"its kernel {name!r} needs a name, and from 1 to {_MOST_OPERANDS} inputs and outputs")
    if not code.kernels:
        code.close()
        raise Rejected(path, "it has no kernels")
    return code
