"""The memory that a kernel can reach from bare addresses, and the allocation that each address is meant for."""

from collections.abc import Sequence
from typing import NamedTuple

from npudbg._core.memory import SparseMemory
from npudbg.chips.chip import Chip
from npudbg.runtime.state.devices import DeviceShare
from npudbg.runtime.state.objects import Allocation
from npudbg.text import size

_NEAR_BYTES = 32


class Region(NamedTuple):
    """An allocation as the program sees it. With no allocation, `start` and `stop` are both the address itself."""

    start: int
    stop: int
    origin: tuple[tuple[str, int, str], ...] = ()
    title: str = ""
    is_freed: bool = False


class Source(NamedTuple):
    """Where the bytes of a range are: in a device's memory at `address`, or with no `memory` at the pointer itself."""

    memory: SparseMemory | None
    address: int


class Reach:
    """Answers for one launch. A framework may free a tensor before its task runs, so it looks arguments up now."""

    def __init__(self, share: DeviceShare, words: Sequence[int]) -> None:
        self._share = share
        self._process = share.process
        self._given = [found for word in words if (found := self._allocation_at(word))]

    def settings(self) -> tuple[Chip, bool]:
        """Return the chip, and whether the run has values."""
        cluster = self._process.cluster
        return cluster.chip, not cluster.options.timing_only

    def _allocation_at(self, pointer: int) -> tuple[int, Allocation] | None:
        """Return the latest allocation at a pointer, live or not, with the pointer to its start."""
        cluster = self._process.cluster
        if not (cluster.device_at(pointer) or self._reaches_the_host):
            return None
        place = self._process.locate(pointer)
        address = place.address or 0
        found = place.pinned_allocation
        if place.space == "device" and (device := cluster.device_at(address)):
            freed = (old for old in reversed(device.freed) if old.overlaps(address, address + 1))
            found = device.allocation_at(address) or next(freed, None)
        return (pointer - (address - found.address), found) if found else None

    @property
    def _reaches_the_host(self) -> bool:
        return self._process.shows_host_memory or self._process.cluster.options.run_mode == "device"

    def find(self, pointer: int) -> tuple[Region, int, int]:
        """Return the region that a pointer is meant for, and the start and size of the pointers that share that."""

        def distance(candidate: tuple[int, Allocation]) -> int:
            return max(candidate[0] - pointer, pointer - (candidate[0] + candidate[1].size_bytes - 1), 0)

        found = min(self._given, key=distance, default=None)
        if found is None or distance(found):
            other = self._allocation_at(pointer)
            if other and (found is None or other[1].free_ns is None):
                found = other
            elif not self._process.cluster.device_at(pointer):
                found = None
        if found is None:
            return Region(pointer, pointer), pointer, 1
        start, allocation = found
        recording = self._process.cluster.recording
        title = f"the {size(allocation.size_bytes)} buffer allocated at {recording.site(allocation.alloc_stack_id)}"
        if allocation.free_ns is not None:
            title += f" and freed at {recording.site(allocation.free_stack_id)}"
        origin = tuple(
            (frame.file, frame.line, frame.function) for frame in recording.frames(allocation.alloc_stack_id)
        )
        region = Region(start, start + allocation.size_bytes, origin, title, allocation.free_ns is not None)
        return (region, pointer, _NEAR_BYTES) if distance(found) else (region, start, allocation.size_bytes)

    def source(self, pointer: int, size_bytes: int) -> Source | str:
        """Return where a range's bytes are, or else why the kernel cannot reach it."""
        cluster = self._process.cluster
        place = self._process.locate(pointer)
        address = place.address or 0
        device = cluster.device_at(address) if place.space == "device" else None
        if device is None:
            if pointer < 1 << 24:
                return "comes from a null pointer"
            if not self._reaches_the_host:
                return "is host memory or a wild pointer, which a kernel cannot reach. Copy the data to the device"
            if place.region and place.region.before_use:
                place.region.before_use(place.region)
            return Source(None, pointer)
        if device is not self._share.device and device.number not in self._share.peers:
            return f"is on device {device.number}, to which device {self._share.device.number} has no peer access"
        if device.memory.first_unmapped(address, size_bytes) is not None:
            return "is not mapped"
        return Source(device.memory, address)
