"""What the engine asks of a client about the program's own memory and code. All of this runs in the client."""

from __future__ import annotations

import sys
from _thread import get_native_id
from bisect import bisect_right, insort
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from npudbg._core import guard
from npudbg._core.memory import SparseMemory, Window, host_view, map_file
from npudbg.kernels.operator import Foreign
from npudbg.kernels.tensors import Array
from npudbg.runtime.state.host_memory import HostMemory, PinnedMemory, Place
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW

if TYPE_CHECKING:
    from npudbg.runtime.host.clients.link import Link

Bounds = tuple[int, int]
"""The pointer and the size of a buffer."""


class ProgramMemory:
    """The memory that the client shares with the engine, and the buffers whose bounds the program has shown."""

    def __init__(self, pinned_file: int, device_files: list[int]) -> None:
        self.pinned_file = pinned_file
        self.pinned: dict[int, Window] = {}
        self.pinned_pointers: list[int] = []
        self.shown = HostMemory(PinnedMemory())
        self.devices = [SparseMemory(DEVICE_BASE + n * DEVICE_WINDOW, DEVICE_WINDOW) for n in range(len(device_files))]
        for memory, file in zip(self.devices, device_files, strict=True):
            memory.attach(file)
            memory.prefers_own_addresses = True

    def is_pinned(self, pointer: int) -> bool:
        index = bisect_right(self.pinned_pointers, pointer)
        start = self.pinned_pointers[index - 1] if index else None
        return start is not None and pointer < start + len(self.pinned[start])


def run_after_call(link: Link, functions: list[Callable[[], object]]) -> None:
    link.callers[get_native_id()].due += functions


def set_context(link: Link, context: object) -> None:
    link.callers[get_native_id()].context = context


def run_kernel(kernel: Foreign, *arguments: Any) -> object:
    return kernel.run(*arguments)


def device_array(link: Link, number: int, start: int, size_bytes: int, layout: tuple[Any, ...]) -> Array:
    """Return an array over device memory. The layout is its shape, type, offset and strides."""
    shape, dtype, offset, strides = layout
    return np.ndarray(shape, dtype, link.memory.devices[number].view(start, size_bytes), offset, strides)


def run_signal_handlers(link: Link) -> None:
    """Run the handlers of signals that have come during the current call, as the program's own code."""
    caller = link.callers[get_native_id()]
    depth = caller.depth
    caller.depth = 0
    try:
        while caller.signals:
            caller.signals.pop(0)()
    finally:
        caller.depth = depth


def device_memory(link: Link, number: int) -> SparseMemory:
    return link.memory.devices[number]


def device_view(link: Link, number: int, address: int, size_bytes: int) -> memoryview:
    return link.memory.devices[number].view(address, size_bytes)


def map_pinned(link: Link, offset: int, size_bytes: int) -> int:
    window = map_file(link.memory.pinned_file, offset, size_bytes)
    link.memory.pinned[window.pointer] = window
    insort(link.memory.pinned_pointers, window.pointer)
    return window.pointer


def unmap_pinned(link: Link, pointer: int) -> None:
    del link.memory.pinned[pointer]  # Views keep it mapped.
    link.memory.pinned_pointers.remove(pointer)


def pinned_view(link: Link, pointer: int, offset: int, size_bytes: int) -> memoryview:
    return memoryview(link.memory.pinned[pointer])[offset : offset + size_bytes]


def has_views(link: Link, pointer: int) -> bool:
    return pointer in link.memory.pinned and sys.getrefcount(link.memory.pinned[pointer]) > 2


def resume_guards(link: Link) -> None:
    link.is_guarded = True
    guard.resume()


def bounds_of(link: Link, pointer: int, searches: bool) -> Bounds | None:
    """Return the buffer that holds a pointer. With `searches`, the program's nearby variables are looked at too."""
    place = link.memory.shown.locate(pointer)
    if searches:
        place.find_buffer()
    return None if place.region is None else (place.region.pointer, place.region.size_bytes)


def check(pointer: int, size_bytes: int, write: bool) -> memoryview:
    """Return memory of unknown bounds, or raise what a copy with it fails with."""
    return Place("pageable", None, pointer).raw_view(size_bytes, write)


def probe(pointer: int, size_bytes: int, write: bool) -> None:
    check(pointer, size_bytes, write)


def read(pointer: int, size_bytes: int, write: bool) -> bytearray:
    return bytearray(check(pointer, size_bytes, write))


def write(pointer: int, data: bytearray) -> None:
    host_view(pointer, len(data), True)[:] = data
