"""`acl.util`: between Python objects and pointers, and threads. These calls raise when they fail."""

import math
import threading
import warnings
from typing import Any

import numpy as np

from npudbg._core.memory import bytes_address
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.table import Table, state
from npudbg.kernels.tensors import Array
from npudbg.runtime.host import threads
from npudbg.runtime.host.entries import shown_memory
from npudbg.runtime.ops import memory
from npudbg.runtime.state.host_memory import Region, region_of
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.remote import in_engine

_BY_NUMBER = {np.dtype(letter).num: np.dtype(letter) for letter in "?bBhHiIlLqQefdgFDG"}


class BadAddress(NpuError, ValueError):
    """Raised where the real call would crash."""


def _warn(me: HostThread, *messages: str) -> None:
    def warn() -> None:
        for message in messages:
            warnings.warn(message, Warning, stacklevel=2)

    me.call.after = warn


def _bytes_to_ptr(me: HostThread, data: object) -> int:
    if not isinstance(data, bytes):
        raise ValueError(f"acl.util.bytes_to_ptr takes bytes, not {type(data).__name__}")
    pointer = bytes_address(data)
    shown_memory(me).show(Region(pointer, len(data), data))
    return pointer


@in_engine
def _reach(me: HostThread, name: str, pointer: int, size_bytes: int, write: bool) -> memoryview:
    try:
        return memory.host_access(me, me.process.locate(pointer), size_bytes, write)
    except NpuError as error:
        raise BadAddress(error.code, f"acl.util.{name}: {error.message}") from None


def _ptr_to_bytes(me: HostThread, pointer: int, size_bytes: int) -> bytes:
    return bytes(_reach(me, "ptr_to_bytes", pointer, size_bytes, False)) if size_bytes else b""


def _show(me: HostThread, array: Array) -> int:
    if region := region_of(array):
        shown_memory(me).show(region)
    return _simulated(me, array)


def _simulated(me: HostThread, array: Array) -> int:
    """Return the array's pointer. A view of device memory, in run mode device, gives the device's address."""
    pointer: int = array.ctypes.data
    for device in me.cluster.devices:
        if device.exposed and (address := device.memory.address_of(pointer)):
            return address
    return pointer


def _array(name: str, value: object) -> Array:
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        raise ValueError(f"acl.util.{name} takes a NumPy array of numbers, not {type(value).__name__}")
    return value


def _numpy_to_ptr(me: HostThread, value: object) -> int:
    array = _array("numpy_to_ptr", value)
    gaps = [] if array.flags.c_contiguous else ["acl.util.numpy_to_ptr: the array is not contiguous"]
    _warn(me, "acl.util.numpy_to_ptr is deprecated; use acl.util.bytes_to_ptr", *gaps)
    return _show(me, array)


def _numpy_contiguous_to_ptr(me: HostThread, value: object) -> tuple[int, Array]:
    array = np.asarray(_array("numpy_contiguous_to_ptr", value), order="C")
    _warn(me, "acl.util.numpy_contiguous_to_ptr is deprecated; use acl.util.bytes_to_ptr")
    return _show(me, array), array


def _ptr_to_numpy(me: HostThread, pointer: int, shape: object, number: int) -> Array:
    if not isinstance(shape, tuple) or not all(isinstance(size, int | np.integer) for size in shape):
        raise TypeError("acl.util.ptr_to_numpy args parse failed: the shape must be a tuple of integers")
    if number not in _BY_NUMBER or min(shape, default=0) < 0:
        raise ValueError(f"acl.util.ptr_to_numpy: {shape} and {number} are no shape and NumPy type number")
    _warn(me, "acl.util.ptr_to_numpy is deprecated; use acl.util.ptr_to_bytes")
    size_bytes = math.prod(map(int, shape)) * _BY_NUMBER[number].itemsize
    view = _reach(me, "ptr_to_numpy", pointer, size_bytes, True) if size_bytes else bytearray()
    return np.frombuffer(view, _BY_NUMBER[number]).reshape(shape)


class _Worker(threading.Thread):
    """A thread from start_thread. Like the plain pthread that it stands for, it is not waited for at exit."""

    def __init__(self, function: Any, argument: object) -> None:
        name = getattr(function, "__name__", "thread")
        super().__init__(target=function, args=() if argument is None else (argument,), name=name, daemon=True)
        self.failure: BaseException | None = None

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:
            self.failure = error
            raise


def _start_thread(me: HostThread, function: object, argument: object) -> int:
    if not callable(function):
        raise TypeError("acl.util.start_thread args parse failed: the function is not callable")
    worker = _Worker(function, argument)
    threads.start(me, worker)
    state(me).threads[worker.ident or 0] = worker
    return worker.ident or 0


def _stop_thread(me: HostThread, ident: int) -> None:
    worker: _Worker | None = state(me).threads.pop(ident, None)
    if worker is None or worker is threading.current_thread():
        raise NpuError(Code.INVALID_PARAM, "the id is not that of another thread from start_thread")
    threads.join(me, worker)
    if worker.failure:
        raise RuntimeError(f"acl.util.stop_thread: {worker.name} raised {worker.failure!r}") from worker.failure


UTIL = Table("acl.util")
UTIL.raising("bytes_to_ptr", "O", _bytes_to_ptr)
UTIL.raising("ptr_to_bytes", "KK", _ptr_to_bytes)
UTIL.raising("numpy_to_ptr", "O", _numpy_to_ptr)
UTIL.raising("numpy_contiguous_to_ptr", "O", _numpy_contiguous_to_ptr)
UTIL.raising("ptr_to_numpy", "KOi", _ptr_to_numpy)
UTIL.values("start_thread", "OO", _start_thread, "create")
UTIL.code("stop_thread", "K", _stop_thread)
for _entry in UTIL.entries.values():
    _entry.in_program = _entry.body is not _ptr_to_bytes  # The others handle objects of the program's own process.
