"""Runs a kernel's code in this process, and answers what the library's kernel_*.c ask for on the way."""

import ctypes
import os
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from npudbg._core.instructions import Tables
from npudbg._core.machine import Machine, Unsound
from npudbg._core.memory import SparseMemory, host_accessible, host_view
from npudbg.chips.chip import Chip
from npudbg.chips.cost import resource_for
from npudbg.frontends.native.ascendc import protocol
from npudbg.frontends.native.ascendc.protocol import CHUNK_BYTES, REQUESTS, SPACE_BYTES
from npudbg.frontends.native.structs import ctype_of
from npudbg.kernels.tensors import EVERY_TYPE, NUMPY_TYPES, Array
from npudbg.kernels.tile.operations import FUNCTIONS
from npudbg.kernels.tile.program import CHIP_MEMORIES, COLUMNS, MOST_BLOCKS, SPACES, Layout, dense
from npudbg.kernels.tile.tracer import capacities
from npudbg.runtime.state.reach import Reach, Region
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW

EFFORT_VARIABLE = "NPUDBG_KERNEL_STEPS"
_USUAL_EFFORT = 2_000_000_000
_BIAS_BYTES = 1024
_MOST_DEVICES = 64
_ANYWHERE = 1 << 60
GLOBAL = SPACES.index("gm")


def most_effort() -> int:
    """Return how many steps a block may take before it counts as endless."""
    text = os.environ.get(EFFORT_VARIABLE, "")
    return min(int(text), _ANYWHERE) if text.isdecimal() else _USUAL_EFFORT


@cache
def library() -> Any:
    """Return the toolkit's library, which this process has loaded. Its functions keep the interpreter to themselves."""
    return ctypes.PyDLL("libascendcl.so", os.RTLD_NOLOAD)


class Pool:
    """The word lists that the library has interned."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared
        self._words = np.zeros(protocol.WORDS, np.int64)
        self._starts, self._slots, self._homes = np.zeros((3, protocol.SLOTS), np.int64)
        shared.words, shared.starts, shared.slots, shared.homes = (
            array.ctypes.data for array in (self._words, self._starts, self._slots, self._homes)
        )

    def entries(self, first: int = 0) -> list[list[int]]:
        if first == self._shared.count:
            return []
        starts = self._starts[first : self._shared.count + 1].tolist()
        return [self._words[start:stop].tolist() for start, stop in pairwise(starts)]


class Workbench:
    """The tables into which every kernel of this process is listed. They take memory only as far as they are used."""

    def __init__(self) -> None:
        self.state = state = ctype_of("listing_state")()
        self.code = np.empty((protocol.ROWS, len(COLUMNS)), np.int64)
        self.operands = np.empty((protocol.OPERANDS, 4), np.int64)
        self.remarks = np.empty((protocol.MOST_REMARKS, 4), np.int64)
        self.extents = np.empty((protocol.MOST_BUFFERS, 4), np.int64)
        self.chips = np.empty(3 * MOST_BLOCKS, np.int64)
        self.text = np.empty(protocol.TEXT_BYTES, np.uint8)
        for name in ("code", "operands", "remarks", "extents", "chips", "text"):
            setattr(state, name, getattr(self, name).ctypes.data)
        self.sites = Pool(state.sites)
        self.layouts = Pool(state.layouts)
        self.buffers = Pool(state.buffers)
        for number, name in enumerate(EVERY_TYPE):
            state.item_bytes[number] = dense(name, ()).item_bytes
            state.type_names[number].value = name.encode()
        state.device_start = DEVICE_BASE
        state.device_bytes = _MOST_DEVICES * DEVICE_WINDOW

    def set_chip(self, chip: Chip) -> dict[str, int]:
        """Describe the chip to the library, and return the sizes of its on-chip memories."""
        sizes = {space: min(size, SPACE_BYTES) for space, size in capacities(chip).items()} | {"bias": _BIAS_BYTES}
        state = self.state
        state.capacities[:] = [sizes[space] for space in CHIP_MEMORIES]
        state.is_split = chip.split
        state.has_fixpipe = chip.features.fixpipe
        state.cube_cores = chip.cores.cube
        state.vector_cores = resource_for(chip, False)[1]
        return sizes


workbench = cache(Workbench)


class ScratchMemory:
    """Global memory as a kernel sees it while it is listed: at its own addresses, but with no lasting effect.

    Device memory is copied there piece by piece, and is gone afterwards, so that host code still crashes on it. Memory
    that is at its address anyway is put back as it was.
    """

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._chunks: dict[int, tuple[SparseMemory | None, memoryview]] = {}
        """By address: the copy of a piece of device memory, or None if it is used in place, and its bytes before."""
        self._saved: list[tuple[int, bytes]] = []

    def prepare(self, pointer: int, size_bytes: int) -> bool | str:
        """Make a range real. Return whether whole chunks are then there, or else why the kernel cannot reach it."""
        source = self._reach.source(pointer, size_bytes)
        if isinstance(source, str):
            return source
        if source.memory is None:
            if not host_accessible(pointer, size_bytes, True):
                return "is not mapped"
            self._saved.append((pointer, bytes(host_view(pointer, size_bytes, False))))
            return False
        for start in range(pointer - pointer % CHUNK_BYTES, pointer + size_bytes, CHUNK_BYTES):
            if start in self._chunks:
                continue
            address = start + source.address - pointer
            held = source.memory.view(address, CHUNK_BYTES)
            if source.memory.address_of(start) == address:
                self._chunks[start] = None, memoryview(bytes(held))
                self._saved.append((start, bytes(held)))
                continue
            copy = SparseMemory(start, CHUNK_BYTES)
            copy.prefers_own_addresses = True
            if copy.pointer_to(start, CHUNK_BYTES) != start:
                raise MemoryError
            copy.view(start, CHUNK_BYTES)[:] = held
            self._chunks[start] = copy, held
        return True

    def changes(self, pointer: int, size_bytes: int) -> tuple[Array, Array]:
        """Return which bytes of a range the kernel has changed, and what the range holds now."""
        is_chunked = self.prepare(pointer, size_bytes) is True
        now = np.frombuffer(host_view(pointer, size_bytes, False), np.uint8).copy()
        if not is_chunked:
            return np.ones(size_bytes, bool), now
        skipped = pointer % CHUNK_BYTES
        before = b"".join(
            self._chunks[start][1] for start in range(pointer - skipped, pointer + size_bytes, CHUNK_BYTES)
        )
        return now != np.frombuffer(before, np.uint8, size_bytes, skipped), now

    def close(self) -> None:
        for pointer, data in reversed(self._saved):
            host_view(pointer, len(data), True)[:] = data
        self._saved.clear()
        self._chunks.clear()


class Lister:
    """One attempt at listing a launch, whose kernel and arguments are in the workbench's state."""

    def __init__(self, reach: Reach) -> None:
        self.bench = bench = workbench()
        self.memory = ScratchMemory(reach)
        self.layouts: list[Layout] = []
        self.regions: list[Region] = []
        self.failed: int | None = None
        """The instruction at which the kernel has stopped, if it has."""
        self.unreachable = ""
        """Why that instruction cannot reach global memory, if that is its fault."""
        self._reach = reach
        self._tables = Tables(bench.code, bench.operands)
        pointers = np.array([*range(0, GLOBAL * SPACE_BYTES, SPACE_BYTES), 0], np.int64)
        self._machine = Machine(self._tables, FUNCTIONS, NUMPY_TYPES, pointers, bench.chips)

    def catch_up(self) -> None:
        """Take in the layouts and buffers that the library has added."""
        for dtype, rank, *words in self.bench.layouts.entries(len(self.layouts)):
            shape, strides, picks = words[:rank], words[rank : 2 * rank], words[2 * rank :]
            self.layouts.append(Layout(EVERY_TYPE[dtype], tuple(shape), tuple(strides), tuple(picks)))
            self._tables.add_layout(self.layouts[-1], self.layouts[-1].item_bytes)
        for space, address, *_ in self.bench.buffers.entries(self._tables.buffer_count):
            if space == GLOBAL:  # The library has seen to it that every access to one is sound.
                self._tables.add_buffer(space, 0, 0, _ANYWHERE)
            else:
                self._tables.add_buffer(space, address, -address, self.bench.state.capacities[space] - address)

    def _run(self) -> bool:
        state = self.bench.state
        self.catch_up()
        try:
            self._machine.run_between(state.executed, state.count)
        except (Unsound, ValueError, TypeError, LookupError, OverflowError):  # The task's own run will say what it is.
            self.failed = self._machine.current
        return self.failed is None

    def _find(self) -> bool:
        state = self.bench.state
        region, state.address, state.size = self._reach.find(state.address % (1 << 64))
        if region not in self.regions:
            self.regions.append(region)
        state.answer = self.regions.index(region)
        return True

    def _map(self) -> bool:
        state = self.bench.state
        answer = self.memory.prepare(state.address % (1 << 64), state.size)
        if isinstance(answer, str):
            self.unreachable = answer
            self.failed = state.count - 1
        else:
            state.answer = answer
        return self.failed is None

    def run(self) -> str:
        """Run the kernel as far as it goes, and return the last request."""
        state = self.bench.state
        answers = {"run": self._run, "find": self._find, "map": self._map}
        resume = library().npudbg_resume
        library().npudbg_begin_listing(ctypes.byref(state))
        try:
            with np.errstate(all="ignore"):
                while (request := REQUESTS[resume()]) in answers and answers[request]():
                    pass
        except MemoryError:
            request = "no_memory"
        finally:
            library().npudbg_end_listing()
        if request in ("stopped", "outside"):
            self.failed = state.count - 1
        self.catch_up()
        return request
