"""A client's host memory, as the engine reaches it.

Pinned memory lies in a file that both processes map. Pageable memory is fetched when a call or a task uses it, and what
was fetched to be written goes back with the call's reply, which is the first moment at which the program could look.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds

from npudbg._core import guard
from npudbg._core.memory import SparseMemory, Window, host_view, map_file
from npudbg.kernels.tensors import Array
from npudbg.runtime.host.clients import program_side
from npudbg.runtime.host.clients.channel import Gone
from npudbg.runtime.host.clients.packing import Reduced
from npudbg.runtime.state.host_memory import BadPointer, HostMemory, Place, Region

if TYPE_CHECKING:
    from npudbg.runtime.host.clients.client import Client


class _PinnedRegion(Region):
    memory: ClientMemory

    @property
    def has_views(self) -> bool:
        with suppress(Gone):
            return bool(self.memory.client.call(program_side.has_views, self.memory.client, self.pointer))
        return False


class _PageableRegion(Region):
    def view(self, offset: int, size_bytes: int, write: bool) -> memoryview:
        return cast(ClientMemory, self.owner).fetch(self.pointer + offset, size_bytes, write)


@dataclass(eq=False, slots=True)
class _PageablePlace(Place):
    memory: Any = None
    was_searched: bool = False

    def find_buffer(self) -> None:
        if self.region is None and not self.was_searched:
            self.was_searched = True
            self.region = self.memory.region_at(self.pointer, searches=True)

    def check(self, size_bytes: int, write: bool) -> None:
        """Refuse what `Place.check` refuses, without fetching the bytes."""
        if write:
            self.find_buffer()
        if self.region is None:
            self.memory.ask(program_side.probe, self.pointer, size_bytes, write)
        elif write and self.bytes_past_end(size_bytes):
            self.view(size_bytes, write)

    def raw_view(self, size_bytes: int, write: bool) -> memoryview:
        return cast(ClientMemory, self.memory).fetch(self.pointer, size_bytes, write)


def pageable_place(client: Client, pointer: int, bounds: program_side.Bounds | None) -> Place:
    """Return the engine's form of a place that the client has made."""
    memory = client.memory
    return _PageablePlace("pageable", None, pointer, bounds and _PageableRegion(*bounds, memory), memory)


class ClientMemory(HostMemory):
    def __init__(self, client: Client) -> None:
        super().__init__(client.process.cluster.pinned)
        self.client = client
        self.file = os.memfd_create("npudbg pinned memory")
        self._file_bytes = 0
        self._written: list[tuple[int, bytearray]] = []
        """The fetched ranges that go back to the client, each with its pointer."""

    def close(self) -> None:
        """Give the pages back. Tasks are dropped with their process, so nothing uses them any more."""
        for region in self._regions.values():
            cast(Window, region.owner).discard()
        os.close(self.file)

    def ask(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self.client.call(function, *arguments)
        except Gone:
            raise BadPointer("the process that has this memory has ended") from None

    def _new_region(self, size_bytes: int, mapped_bytes: int) -> Region:
        offset = self._file_bytes
        window = map_file(self.file, offset, mapped_bytes)
        if mapped_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"):
            raise MemoryError  # As a private mapping of that size would.
        os.ftruncate(self.file, offset + mapped_bytes)
        self._file_bytes += mapped_bytes
        region = _PinnedRegion(self.ask(program_side.map_pinned, self.client, offset, mapped_bytes), size_bytes, window)
        region.memory = self
        return region

    def _forget(self, region: Region) -> None:
        super()._forget(region)
        cast(Window, region.owner).discard()
        self.client.errands.append((program_side.unmap_pinned, (self.client, region.pointer)))

    def region_at(self, pointer: int, searches: bool) -> Region | None:
        bounds = self.ask(program_side.bounds_of, self.client, pointer, searches)
        return None if bounds is None else _PageableRegion(bounds[0], bounds[1], self)

    def locate(self, pointer: int) -> Place:
        place = super().locate(pointer)
        if place.space == "pinned" or pointer == 0:
            return place
        return _PageablePlace("pageable", None, pointer, self.region_at(pointer, searches=False), self)

    def fetch(self, pointer: int, size_bytes: int, write: bool) -> memoryview:
        for start, data in self._written:
            if start <= pointer and pointer + size_bytes <= start + len(data):
                return memoryview(data)[pointer - start : pointer - start + size_bytes]
            if start < pointer + size_bytes and pointer < start + len(data):
                self.client.errands.append((program_side.write, (start, data)))
        data = self.ask(program_side.read, pointer, size_bytes, write)
        if write:
            self._written.append((pointer, data))
        return memoryview(data)

    def write_back(self) -> None:
        """Have the next message carry the ranges that were fetched to be written."""
        self.client.errands += [(program_side.write, written) for written in self._written]
        self._written.clear()

    def reduce_view(self, view: memoryview) -> Reduced:
        """Say how the client gets its own view of the same bytes. A view of anything else is copied."""
        pointer = np.frombuffer(view, np.uint8).ctypes.data if view.contiguous else 0
        for device in self.client.process.cluster.devices:
            if address := device.memory.address_of(pointer):
                return program_side.device_view, (self.client, device.number, address, view.nbytes)
        for region in self._regions.values() if isinstance(view.obj, Window) else ():
            if region.owner is view.obj:
                offset = pointer - cast(Window, view.obj).pointer
                return program_side.pinned_view, (self.client, region.pointer, offset, view.nbytes)
        for start, data in self._written:
            if data is view.obj:
                return host_view, (start + pointer - np.frombuffer(data, np.uint8).ctypes.data, view.nbytes, True)
        return memoryview, (view.tobytes(),)

    def reduce_array(self, array: Array) -> Reduced | None:
        """Say how the client gets an array over the same device memory, which a kernel there may change in place."""
        low, high = byte_bounds(array)
        for device in self.client.process.cluster.devices if array.size else ():
            if address := device.memory.address_of(low):
                layout = array.shape, array.dtype, array.ctypes.data - low, array.strides
                return program_side.device_array, (self.client, device.number, address, high - low, layout)
        return None

    def reduce_device_memory(self, memory: SparseMemory) -> Reduced | None:
        numbers = (device.number for device in self.client.process.cluster.devices if device.memory is memory)
        return next(((program_side.device_memory, (self.client, number)) for number in numbers), None)


class ClientGuard:
    """Stands for core/guard.pyx in a client. The orders go with the next reply, and the faults come with requests."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.faults: list[Any] = []

    def protect(self, *arguments: object) -> None:
        self._client.errands.append((guard.protect, arguments))

    def release(self, *arguments: object) -> None:
        self._client.errands.append((guard.release, arguments))

    def resume(self) -> None:
        self._client.errands.append((program_side.resume_guards, (self._client,)))

    def watch(self) -> bool:
        self._client.errands.append((guard.watch, ()))
        return True

    def take_faults(self) -> list[Any]:
        faults = self.faults
        self.faults = []
        return faults
