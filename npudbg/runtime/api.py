"""The typed API: objects that close themselves, and failures as exceptions."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from npudbg._core.calls import Entry, active_gate
from npudbg.chips.catalog import DEFAULT_CHIP
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels import registry
from npudbg.kernels.operator import UnknownValue
from npudbg.kernels.tensors import NUMPY_TYPES, Array, Spec
from npudbg.runtime import copies, devices, events, launches, memory, pools, spans, streams
from npudbg.runtime.host_memory import Place, Region
from npudbg.runtime.machine import Machine
from npudbg.runtime.objects import HostThread
from npudbg.runtime.options import Fidelity, Options, chip_with
from npudbg.runtime.simulation import in_this_process


@contextmanager
def simulate(
    chip: str = DEFAULT_CHIP,
    *,
    devices: int = 1,
    hbm_bytes: int | None = None,
    allocator: str = "tiered",
    external_bytes: int = 0,
    timing_only: bool = False,
    seed: int = 0,
    fidelity: Fidelity = "fast",
    trace: str | os.PathLike[str] | None = None,
) -> Iterator[None]:
    """Simulate a machine inside the block, and record into `trace` if it is given.

    Under `npudbg run` the block joins that run, whose options and trace then hold.
    """
    if active_gate() is not None:
        yield
        return
    options = Options(
        chip_with(chip, hbm_bytes),
        devices,
        timing_only=timing_only,
        seed=seed,
        allocator=allocator,
        external_bytes=external_bytes,
        fidelity=fidelity,
    )
    with in_this_process(options, None if trace is None else Path(trace)):
        yield


@cache
def _entry(name: str, body: Callable[..., Any], cost: str) -> Entry:
    return Entry(f"runtime.{name}", body, cost)


def _call(name: str, cost: str, body: Callable[..., Any], *arguments: object) -> Any:
    return _entry(name, body, cost)(*arguments)


def _milliseconds(seconds: float | None) -> int:
    return -1 if seconds is None else max(0, round(seconds * 1000))


@contextmanager
def span(name: str) -> Iterator[None]:
    """Name a stretch of this thread in the trace."""
    _call("span", "local", spans.push, name)
    try:
        yield
    finally:
        _call("span_end", "local", spans.pop)


class _Closing:
    _closed = False

    def _release(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Give it back. Closing twice does nothing."""
        if not self._closed:
            self._release()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Context(_Closing):
    """A context on a device, current on this thread. Closing it releases its streams, events and memory."""

    def __init__(self, device: int = 0) -> None:
        self.device = device
        self._handle: int = _call("Context", "create", devices.create_context, device)

    def make_current(self) -> None:
        """Each thread has one current context, and a new thread has none."""
        _call("Context.make_current", "query", devices.set_context, self._handle)

    def synchronize(self, timeout: float | None = None) -> None:
        """Make it current, and wait for all its streams, for at most `timeout` seconds."""
        self.make_current()
        _call("Context.synchronize", "query", devices.synchronize, _milliseconds(timeout))

    def empty_cache(self) -> None:
        """Make it current, and give what a caching allocator holds idle back to the device."""
        self.make_current()
        _call("Context.empty_cache", "create", memory.empty_cache)

    def _release(self) -> None:
        _call("Context.close", "create", devices.destroy_context, self._handle, True)


class Buffer(_Closing):
    """Memory of the current context: on the device, `pinned` on the host, or `managed` between the two.

    `stream` is the stream that a caching allocator keeps the block for. With `pool`, the buffer is allocated
    and freed in that stream's order.
    """

    def __init__(
        self, size_bytes: int, *, pinned: bool = False, managed: bool = False, stream: Stream | None = None,
        pool: MemoryPool | None = None, name: str | None = None, purpose: str | None = None,
    ) -> None:  # fmt: skip
        if pinned + managed + (pool is not None) > 1:
            raise NpuError(Code.INVALID_PARAM, "a buffer is pinned, managed or from a pool, not several of these")
        self.size_bytes, self.pinned, self.managed = size_bytes, pinned, managed
        self._pool, self._stream = pool, stream._handle if stream else 0
        if pinned:
            self._place: Place = _call("Buffer", "create", memory.allocate_pinned, size_bytes)
        elif managed:
            self._place = Place("device", _call("Buffer", "create", memory.allocate_in, "managed", size_bytes))
        elif pool:
            self._place = Place(
                "device", _call("Buffer", "launch", pools.allocate, pool._handle, size_bytes, self._stream)
            )
        else:
            self._place = Place("device", _call("Buffer", "create", memory.allocate, size_bytes, 0, True, self._stream))
        if name or purpose:
            _call("label", "local", pools.label, self._place, name, purpose)

    @property
    def address(self) -> int:
        """Its address, as the trace shows it."""
        return self._place.address or 0

    def view(self, dtype: DTypeLike = np.uint8) -> Array:
        """Pinned or managed memory as an array that shares its bytes. Managed memory moves to the host."""
        if not (self.pinned or self.managed):
            raise NpuError(Code.PARAM_INVALID, "only a pinned or managed buffer has a view. Copy this one to one")
        return np.frombuffer(_call("Buffer.view", "local", _host_view, self._place, self.size_bytes), dtype)

    def record_stream(self, stream: Stream) -> None:
        """Mark it as used by another stream: once it is freed, its block waits for that stream's work."""
        _call("Buffer.record_stream", "local", memory.record_stream, self._place, stream._handle)

    def _release(self) -> None:
        if self.pinned:
            _call("Buffer.close", "create", memory.free_pinned, self._place)
        elif self._pool:
            _call("Buffer.close", "launch", pools.free, self._pool._handle, self._place, self._stream)
        else:
            _call("Buffer.close", "create", memory.free, self._place, "managed" if self.managed else None)


def _host_view(machine: Machine, me: HostThread, place: Place, size_bytes: int) -> memoryview:
    if place.space == "device":
        pools.bring_to_host(machine, me, place)
    return memory.peek(machine, place, size_bytes, write=True)


class MemoryPool(_Closing):
    """A stream-ordered pool. At each sync it gives back what is idle above `release_threshold` bytes.

    A freed block serves its own stream at once, and another stream that has waited for an event recorded after
    the free. An `opportunistic` pool also reuses blocks whose stream happens to have passed the free.
    """

    def __init__(self, release_threshold: int = 0, *, opportunistic: bool = True) -> None:
        self._handle: int = _call("MemoryPool", "create", pools.create, release_threshold, opportunistic)

    def trim(self, keep_bytes: int = 0) -> None:
        _call("MemoryPool.trim", "query", pools.trim, self._handle, keep_bytes)

    def _release(self) -> None:
        _call("MemoryPool.close", "create", pools.destroy, self._handle)


class SubAllocation(_Closing):
    """Declares a part of a device buffer that the program's own pool has handed out, so that it shows."""

    def __init__(self, address: int, size_bytes: int, name: str | None = None) -> None:
        self._place = Place("device", address)
        _call("SubAllocation", "local", pools.declare, self._place, size_bytes, name)

    def _release(self) -> None:
        _call("SubAllocation.close", "local", pools.undeclare, self._place)


def label(address: int, name: str | None = None, purpose: str | None = None) -> None:
    """Name the device allocation at that address, or set its purpose: buffer, weight or workspace."""
    _call("label", "local", pools.label, Place("device", address), name, purpose)


def _pageable(array: Array) -> Place:
    return Place("pageable", None, array.ctypes.data, Region(array.ctypes.data, array.nbytes, array))


@dataclass(frozen=True)
class Tensor(_Closing):
    """A dense array in a buffer. Closing it closes the buffer."""

    buffer: Buffer
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
        item = np.dtype(dtype)
        return cls(Buffer(max(1, int(np.prod(shape)) * item.itemsize)), tuple(shape), item)

    @classmethod
    def from_numpy(cls, values: ArrayLike) -> Tensor:
        """Upload with a synchronous copy."""
        array = np.asarray(values, order="C")
        tensor = cls.empty(array.shape, array.dtype)
        _copy("Tensor.from_numpy", tensor.buffer._place, _pageable(array), array.nbytes, array.nbytes, None)
        return tensor

    def numpy(self) -> Array:
        """Download with a synchronous copy. As on a card, it waits for no stream."""
        array = np.zeros(self.shape, self.dtype)
        _copy("Tensor.numpy", _pageable(array), self.buffer._place, array.nbytes, array.nbytes, None)
        return array

    def close(self) -> None:
        self.buffer.close()


def _copy(name: str, dst: Place, src: Place, room: int, count: int, stream: int | None) -> None:
    _call(name, "launch", copies.copy, dst, room, src, count, copies.ANY_KIND, stream)


class Event(_Closing):
    """A point in a stream, with a timestamp. A wait binds to the latest record before it."""

    def __init__(self) -> None:
        self._handle: int = _call("Event", "create", events.create, "ex", events.SYNC | events.TIME_LINE)

    def synchronize(self, timeout: float | None = None) -> None:
        _call("Event.synchronize", "query", events.synchronize, self._handle, _milliseconds(timeout))

    def is_complete(self) -> bool:
        return bool(_call("Event.is_complete", "query", events.is_complete, self._handle))

    def elapsed_ms(self, end: Event) -> float:
        """Simulated milliseconds from this event to `end`."""
        return float(_call("Event.elapsed_ms", "query", events.elapsed_ms, self._handle, end._handle))

    def _release(self) -> None:
        _call("Event.close", "query", events.destroy, self._handle)


class Notify(_Closing):
    """One record releases one wait, which may be queued first."""

    def __init__(self) -> None:
        self._handle: int = _call("Notify", "create", events.create_notify)

    def _release(self) -> None:
        _call("Notify.close", "query", events.destroy_notify, self._handle)


def _spec(operand: Tensor | ArrayLike | None) -> Spec | None:
    if operand is None:
        return None
    if isinstance(operand, Tensor):
        return Spec(operand.dtype.name, operand.shape)
    array = np.asarray(operand)
    return Spec(array.dtype.name, array.shape, constant=array.tobytes())


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


class Stream(_Closing):
    """A queue of tasks in the current context. Closing it waits for them, and raises their fault."""

    def __init__(self, priority: int = 0, *, stop_on_failure: bool = False) -> None:
        self._handle: int = _call("Stream", "create", streams.create, priority, 0)
        if stop_on_failure:
            _call("Stream.configure", "query", streams.configure, self._handle, "stop_on_failure", 1)

    def launch(
        self,
        op_type: str,
        *inputs: Tensor | ArrayLike | None,
        out: Tensor | Sequence[Tensor] | None = None,
        **attrs: Any,
    ) -> Tensor:
        """Queue an operator, and return its first output, which is allocated if `out` is not given.

        An input that is no Tensor is a constant, such as the axes of a reduction.
        """
        specs = tuple(map(_spec, inputs))
        attrs = {name: _frozen(value) for name, value in attrs.items()}
        if out is None:
            try:
                first = registry.infer(op_type, registry.problem_for(op_type, specs, attrs))[0]
            except UnknownValue as name:
                raise NpuError(Code.OP_INPUT_NOT_MATCH, f"{op_type}: {name} decides the shape, so pass `out`") from None
            out = Tensor.empty(first.shape, NUMPY_TYPES[first.dtype])
        outputs = [out] if isinstance(out, Tensor) else list(out)
        declared = tuple(Spec(tensor.dtype.name, tensor.shape) for tensor in outputs)
        request = launches.Request(op_type, specs, declared, tuple(sorted(attrs.items())))
        places = [x.buffer._place if isinstance(x, Tensor) else Place("pageable", None) for x in (*inputs, *outputs)]
        _call("Stream.launch", "launch", launches.launch, self._handle, request, places)
        return outputs[0]

    def copy(self, dst: Buffer | Tensor, src: Buffer | Tensor) -> None:
        """Queue a copy of all of `src`."""
        to, source = (x.buffer if isinstance(x, Tensor) else x for x in (dst, src))
        _copy("Stream.copy", to._place, source._place, to.size_bytes, source.size_bytes, self._handle)

    def memset(self, dst: Buffer | Tensor, value: int = 0) -> None:
        """Queue a task that sets every byte."""
        to = dst.buffer if isinstance(dst, Tensor) else dst
        _call(
            "Stream.memset",
            "launch",
            copies.memset,
            to._place,
            to.size_bytes,
            value,
            to.size_bytes,
            self._handle,
        )

    def record(self, signal: Event | Notify) -> None:
        body = events.record if isinstance(signal, Event) else events.record_notify
        _call("Stream.record", "launch", body, signal._handle, self._handle)

    def wait(self, signal: Event | Notify) -> None:
        """Hold this stream's later tasks, not the host, until the record has run."""
        if isinstance(signal, Event):
            _call("Stream.wait", "launch", events.wait, self._handle, signal._handle)
        else:
            _call("Stream.wait", "launch", events.wait_notify, signal._handle, self._handle, 0)

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the tasks queued so far, for at most `timeout` seconds. Raises a fault among them."""
        _call("Stream.synchronize", "query", streams.synchronize, self._handle, _milliseconds(timeout))

    def is_idle(self) -> bool:
        return bool(_call("Stream.is_idle", "query", streams.is_idle, self._handle))

    def _release(self) -> None:
        try:
            self.synchronize()
        finally:
            self._abandon()

    def _abandon(self) -> None:
        self._closed = True
        _call("Stream.close", "create", streams.destroy, self._handle, True)

    def __exit__(self, *failure: object) -> None:
        if failure[0] is None:
            self.close()
        elif not self._closed:  # Its tasks may never end, and a second error would hide the first.
            self._abandon()
