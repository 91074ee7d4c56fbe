"""Buffers, pools and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tensors import Array
from npudbg.runtime.api.base import Closing, call
from npudbg.runtime.ops import copies, memory, pools
from npudbg.runtime.state.host_memory import Place, pageable
from npudbg.runtime.state.process import HostThread

if TYPE_CHECKING:
    from npudbg.runtime.api.streams import Stream


class Buffer(Closing):
    """Memory of the current context: on the device, `pinned` on the host, or `managed` between the two.

    `stream` is the stream that a caching allocator keeps the block for. With `pool`, the buffer is allocated
    and freed in that stream's order.
    """

    def __init__(
        self,
        size_bytes: int,
        *,
        pinned: bool = False,
        managed: bool = False,
        stream: Stream | None = None,
        pool: MemoryPool | None = None,
        name: str | None = None,
        purpose: str | None = None,
    ) -> None:
        if [bool(pinned), bool(managed), pool is not None].count(True) > 1:
            raise NpuError(Code.INVALID_PARAM, "a buffer is pinned, managed or from a pool, not several of these")
        self.size_bytes = size_bytes
        self.pinned = pinned
        self.managed = managed
        self._pool = pool
        self._stream = stream._handle if stream else 0
        if pinned:
            self._place: Place = call("Buffer", "create", memory.allocate_pinned, size_bytes)
        elif managed:
            self._place = Place("device", call("Buffer", "create", memory.allocate_in, "managed", size_bytes))
        elif pool:
            self._place = Place(
                "device", call("Buffer", "launch", pools.allocate, pool._handle, size_bytes, self._stream)
            )
        else:
            self._place = Place("device", call("Buffer", "create", memory.allocate, size_bytes, 0, True, self._stream))
        if name or purpose:
            call("label", "local", pools.label, self._place, name, purpose)

    @property
    def address(self) -> int:
        """The buffer's address, as the trace shows it."""
        return self._place.address or 0

    def view(self, dtype: DTypeLike = np.uint8) -> Array:
        """Return pinned or managed memory as an array that shares its bytes. Managed memory moves to the host."""
        if not (self.pinned or self.managed):
            raise NpuError(Code.PARAM_INVALID, "only a pinned or managed buffer has a view. Copy this one to one")
        return np.frombuffer(call("Buffer.view", "local", _host_view, self._place, self.size_bytes), dtype)

    def record_stream(self, stream: Stream) -> None:
        """Mark the buffer as used by another stream: once it is freed, its block waits for that stream's work."""
        call("Buffer.record_stream", "local", memory.record_stream, self._place, stream._handle)

    def _release(self) -> None:
        if self.pinned:
            call("Buffer.close", "create", memory.free_pinned, self._place)
        elif self._pool:
            call("Buffer.close", "launch", pools.free, self._pool._handle, self._place, self._stream)
        else:
            call("Buffer.close", "create", memory.free, self._place, "managed" if self.managed else None)


def _host_view(me: HostThread, place: Place, size_bytes: int) -> memoryview:
    if place.space == "device":
        pools.bring_to_host(me, place)
    return memory.peek(me, place, size_bytes, write=True)


class MemoryPool(Closing):
    """A stream-ordered pool. At each sync it gives back what is idle above `release_threshold` bytes.

    A freed block serves its own stream at once, and another stream that has waited for an event recorded after
    the free. An `opportunistic` pool also reuses blocks whose stream happens to have passed the free.
    """

    def __init__(self, release_threshold: int = 0, *, opportunistic: bool = True) -> None:
        self._handle: int = call("MemoryPool", "create", pools.create, release_threshold, opportunistic)

    def trim(self, keep_bytes: int = 0) -> None:
        call("MemoryPool.trim", "query", pools.trim, self._handle, keep_bytes)

    def _release(self) -> None:
        call("MemoryPool.close", "create", pools.destroy, self._handle)


class SubAllocation(Closing):
    """Declares a part of a device buffer that the program's own pool has handed out, so that it shows."""

    def __init__(self, address: int, size_bytes: int, name: str | None = None) -> None:
        self._place = Place("device", address)
        call("SubAllocation", "local", pools.declare, self._place, size_bytes, name)

    def _release(self) -> None:
        call("SubAllocation.close", "local", pools.undeclare, self._place)


def label(address: int, name: str | None = None, purpose: str | None = None) -> None:
    """Name the device allocation at that address, or set its purpose: buffer, weight or workspace."""
    call("label", "local", pools.label, Place("device", address), name, purpose)


@dataclass(frozen=True)
class Tensor(Closing):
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
        copy("Tensor.from_numpy", tensor.buffer._place, pageable(array), array.nbytes, array.nbytes, None)
        return tensor

    def numpy(self) -> Array:
        """Download with a synchronous copy. As on a card, it waits for no stream."""
        array = np.zeros(self.shape, self.dtype)
        copy("Tensor.numpy", pageable(array), self.buffer._place, array.nbytes, array.nbytes, None)
        return array

    def close(self) -> None:
        self.buffer.close()


def copy(name: str, dst: Place, src: Place, room: int, count: int, stream: int | None) -> None:
    call(name, "launch", copies.copy, dst, room, src, count, copies.ANY_KIND, stream)
