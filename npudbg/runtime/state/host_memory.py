"""Host memory as the runtime sees it: pinned allocations, buffers that it was shown, and the rest."""

import ctypes
import mmap
import sys
import traceback
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.lib.array_utils import byte_bounds

from npudbg._core.memory import Window, host_accessible, host_view
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.kernels.tensors import Array
from npudbg.runtime.state.objects import Allocation
from npudbg.trace.recording import is_own_frame

# Rows hold these in place of the pointers, which differ from run to run.
_LOGICAL_BASE = 0x10_0000_0000
_LOGICAL_PAGE_BYTES = 4096
_QUARANTINE_BYTES = 256 << 20
_QUARANTINE_COUNT = 16384
_ALWAYS_KEPT = 8
_FRAMES_SEARCHED = 3


class BadPointer(NpuError):
    def __init__(self, message: str) -> None:
        super().__init__(Code.PARAM_INVALID, message)


@dataclass(eq=False)
class Region:
    """Host memory of known size, kept alive by `owner`."""

    pointer: int
    size_bytes: int
    owner: object
    allocation: Allocation | None = None
    before_use: "Callable[[Region], object] | None" = None
    """While its pages are guarded: what lifts the guard, so that the runtime can use the bytes."""

    @property
    def has_views(self) -> bool:
        """Whether anything but this region refers to the buffer."""
        return sys.getrefcount(self.owner) > 2

    @property
    def freed(self) -> bool:
        return self.allocation is not None and self.allocation.free_ns is not None

    def view(self, offset: int, size_bytes: int, write: bool) -> memoryview:
        if self.before_use:
            self.before_use(self)
        if isinstance(self.owner, mmap.mmap | Window):
            return memoryview(self.owner)[offset : offset + size_bytes]
        return host_view(self.pointer + offset, size_bytes, write)


def region_of(value: object) -> Region | None:
    """Return the whole buffer that an array is part of, if Python owns it and so knows its bounds."""
    while (inner := value.obj if isinstance(value, memoryview) else getattr(value, "base", None)) is not None:
        value = inner
    if isinstance(value, np.ndarray) and value.flags.owndata:
        low, high = byte_bounds(value)
        return Region(low, high - low, value)
    if isinstance(value, bytes | bytearray) or (isinstance(value, ctypes.Array) and value._b_needsfree_):
        view = np.frombuffer(memoryview(value), np.uint8)
        return Region(view.ctypes.data, view.size, value)
    return None


def _in_callers_variables(pointer: int) -> Region | None:
    """Find the array behind a raw pointer such as `array.ctypes.data`. It is usually a variable nearby."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if not is_own_frame(frame.f_code.co_filename))
    for frame in islice(frames, _FRAMES_SEARCHED):
        for value in list(frame.f_locals.values()):
            region = region_of(value) if isinstance(value, np.ndarray | ctypes.Array) else None
            if region and region.pointer <= pointer < region.pointer + region.size_bytes:
                return region
    return None


@dataclass(eq=False, slots=True)
class Place:
    """Where a pointer leads: to device, pinned or pageable memory. `address` is the same in every run."""

    space: str
    address: int | None
    pointer: int = 0
    region: Region | None = None

    @property
    def is_null(self) -> bool:
        return self.space == "pageable" and self.pointer == 0

    @property
    def pinned_allocation(self) -> Allocation | None:
        return self.region.allocation if self.region else None

    def portable(self) -> tuple[str, int | None]:
        """Return the place as an operation's stored argument."""
        return self.space, self.address

    def find_buffer(self) -> None:
        """Look for the bounds of a raw host pointer's buffer, if they are not known."""
        if self.space == "pageable" and self.region is None:
            self.region = _in_callers_variables(self.pointer)

    def bytes_past_end(self, size_bytes: int) -> int:
        """Return how far a range from here runs past its host buffer, as far as that buffer is known."""
        if self.region is None:
            return 0
        return max(self.pointer + size_bytes - (self.region.pointer + self.region.size_bytes), 0)

    def check(self, size_bytes: int, write: bool) -> None:
        """Refuse a host range that a copy may not use. As on a card, it may read past the end of a buffer."""
        if self.region and self.region.freed:
            raise BadPointer("the pinned memory has been freed")
        if self.space != "device" and (write or not self.bytes_past_end(size_bytes)):
            self.view(size_bytes, write)

    def source_bytes(self, size_bytes: int) -> memoryview:
        """Return what a copy reads here. What lies past the end of the buffer reads as zeros, the same in every run."""
        missing = min(self.bytes_past_end(size_bytes), size_bytes)
        if not missing:
            return self.view(size_bytes, False)
        padded = np.zeros(size_bytes, np.uint8)
        if missing < size_bytes:
            padded[: size_bytes - missing] = self.view(size_bytes - missing, False)
        return padded.data

    def raw_view(self, size_bytes: int, write: bool) -> memoryview:
        """Return host memory whose bounds are not known, if the program could reach it."""
        if size_bytes >= 1 << 62 or not host_accessible(self.pointer, size_bytes, write):
            verb = "write" if write else "read"
            raise BadPointer(f"the pointer leads neither to device memory nor to {size_bytes:,} host bytes to {verb}")
        return host_view(self.pointer, size_bytes, write)

    def view(self, size_bytes: int, write: bool) -> memoryview:
        if write:
            self.find_buffer()
        if self.region is None:
            return self.raw_view(size_bytes, write)
        if missing := self.bytes_past_end(size_bytes):
            left = size_bytes - missing
            raise BadPointer(f"the host buffer has {left:,} bytes from this pointer on, not {size_bytes:,}")
        return self.region.view(self.pointer - self.region.pointer, size_bytes, write)


NOWHERE = Place("pageable", None)
"""The place of a null pointer."""


def pageable(array: Array) -> Place:
    return Place("pageable", None, array.ctypes.data, Region(array.ctypes.data, array.nbytes, array))


class PinnedMemory:
    """The live pinned allocations of all processes, under logical addresses that depend only on their order."""

    def __init__(self) -> None:
        self.regions: dict[int, Region] = {}
        self.allocated_bytes = 0
        self._next_address = _LOGICAL_BASE

    def add(self, region: Region) -> tuple[int, int]:
        """Return the region's logical address, and its size in whole pages."""
        address = self._next_address
        size_bytes = region.size_bytes + -region.size_bytes % _LOGICAL_PAGE_BYTES
        self._next_address += size_bytes + _LOGICAL_PAGE_BYTES
        self.regions[address] = region
        self.allocated_bytes += size_bytes
        return address, size_bytes


class HostMemory:
    """The host memory of one process that the runtime knows.

    Freed and dropped buffers are kept alive for a while, so that a stale pointer harms nothing.
    """

    def __init__(self, pinned: PinnedMemory) -> None:
        self._pinned = pinned
        self._pointers: list[int] = []
        self._regions: dict[int, Region] = {}
        self._shown: deque[Region] = deque()
        self._shown_bytes = 0
        self._quarantine: deque[Region] = deque()
        self._quarantine_bytes = 0

    def _region_at(self, pointer: int) -> Region | None:
        index = bisect_right(self._pointers, pointer)
        region = self._regions[self._pointers[index - 1]] if index else None
        if region is None:
            return None
        reach = len(region.owner) if isinstance(region.owner, mmap.mmap | Window) else max(region.size_bytes, 1)
        return region if pointer < region.pointer + reach else None

    def locate(self, pointer: int) -> Place:
        region = self._region_at(pointer)
        if region and region.allocation:
            return Place("pinned", region.allocation.address + pointer - region.pointer, pointer, region)
        return Place("pageable", None, pointer, region)

    def _add(self, region: Region) -> None:
        if region.pointer not in self._regions:
            insort(self._pointers, region.pointer)
        self._regions[region.pointer] = region

    def _forget(self, region: Region) -> None:
        if self._regions.get(region.pointer) is region:
            del self._regions[region.pointer]
            del self._pointers[bisect_right(self._pointers, region.pointer) - 1]

    def _new_region(self, size_bytes: int, mapped_bytes: int) -> Region:
        mapping = mmap.mmap(-1, mapped_bytes, flags=mmap.MAP_PRIVATE)
        return Region(np.frombuffer(mapping, np.uint8).ctypes.data, size_bytes, mapping)

    def map_pinned(self, size_bytes: int) -> tuple[Region, int, int]:
        """Return a new mapping, with its logical address and its size in whole pages."""
        try:
            region = self._new_region(size_bytes, size_bytes + -size_bytes % mmap.PAGESIZE)
        except (OSError, OverflowError, MemoryError):
            raise NpuError(Code.MEMORY_ALLOCATION, f"the host cannot pin {size_bytes:,} bytes") from None
        self._add(region)
        return region, *self._pinned.add(region)

    def quarantine(self, region: Region, allocation: Allocation) -> None:
        """Keep a freed pinned region mapped for a while, and let the oldest such regions go."""
        del self._pinned.regions[allocation.address]
        self._quarantine.append(region)
        self._quarantine_bytes += region.size_bytes
        while len(self._quarantine) > 1 and (
            self._quarantine_bytes > _QUARANTINE_BYTES or len(self._quarantine) > _QUARANTINE_COUNT
        ):
            oldest = self._quarantine.popleft()  # Views and copies in flight still keep it mapped.
            self._quarantine_bytes -= oldest.size_bytes
            self._forget(oldest)

    def show(self, region: Region) -> None:
        """Learn the bounds of a Python buffer whose address the program is about to get."""
        pointer = region.pointer
        size_bytes = region.size_bytes
        known = self._region_at(pointer)
        if known and (known.allocation or pointer + size_bytes <= known.pointer + known.size_bytes):
            return
        self._add(region)
        self._shown.append(region)
        self._shown_bytes += size_bytes
        for _ in range(4):  # Faster than they come, so that dropped ones cannot pile up.
            crowded = self._shown_bytes > _QUARANTINE_BYTES or len(self._shown) > _QUARANTINE_COUNT
            if not crowded or len(self._shown) <= _ALWAYS_KEPT:
                break
            oldest = self._shown.popleft()
            if oldest.has_views:
                self._shown.append(oldest)
            else:
                self._shown_bytes -= oldest.size_bytes
                self._forget(oldest)
