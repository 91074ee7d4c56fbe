"""Runs a program on real values. Instructions take effect in the order in which they end, so a missing flag shows."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import cast

import msgspec
import numpy as np

from npudbg._core.instructions import Tables
from npudbg._core.machine import Machine, Unsound
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import NUMPY_TYPES, Array
from npudbg.kernels.tile import faults, format_1
from npudbg.kernels.tile.operations import FUNCTIONS
from npudbg.kernels.tile.program import (
    BLOCK,
    BUFFER,
    CHIP_MEMORIES,
    FIRST,
    FRESH_BYTE,
    MEET,
    OFFSET,
    OP,
    REGISTER,
    TARGETS,
    Program,
    Table,
    View,
)
from npudbg.kernels.tile.timing import Timing, run_pipes

_FARTHEST = 1 << 56


def memory_of(program: Program, buffer: int) -> int:
    """Return the number of a buffer's memory. After those on the chip, each global buffer is a memory of its own."""
    space = program.buffers[buffer].space
    return len(CHIP_MEMORIES) + buffer if space == "gm" else CHIP_MEMORIES.index(space)


def tables_of(program: Program, operands: Table) -> Tables:
    tables = Tables(program.code, operands)
    for layout in program.layouts:
        tables.add_layout(layout, layout.item_bytes)
    for number, buffer in enumerate(program.buffers):
        address = 0 if buffer.space == "gm" else buffer.address
        tables.add_buffer(memory_of(program, number), address, *faults.reachable(program, number))
    return tables


class TiledKernel:
    """A program whose instructions have their costs, with the facts about it that do not depend on values."""

    def __init__(self, program: Program, timing: Timing | None = None) -> None:
        self.program = program
        self.timing = timing or run_pipes(program)
        self.tables = tables_of(program, program.operands)

    @classmethod
    def decode(cls, data: bytes) -> "TiledKernel":
        """Read a stored kernel. Raises ValueError for bytes that no run could have written."""
        try:
            program = format_1.decode(data) if format_1.is_format_1(data) else Program.decode(data)
            program.check()
            kernel = cls(program)
            kernel.tables.check()
        except (msgspec.DecodeError, OverflowError, LookupError, TypeError) as error:
            raise ValueError(str(error)) from None
        return kernel

    def encode(self) -> bytes:
        return self.program.encode()

    @cached_property
    def has_meetings(self) -> bool:
        """Whether blocks wait for one another, so that they cannot run one after the other."""
        return bool((self.program.code[:, OP] == MEET).any())

    @cached_property
    def by_block(self) -> Table:
        """The instructions block after block, in the order in which they end, without those that never do."""
        order = np.lexsort((self.timing.end, self.program.code[:, BLOCK]))
        return np.ascontiguousarray(order[self.timing.end[order] >= 0])

    @cached_property
    def order(self) -> Table:
        """The instructions in the order in which they take effect."""
        if not self.has_meetings:
            return self.by_block
        # A meeting is over a latency after its last arrival, so no two blocks tie where their order matters.
        return np.ascontiguousarray(self.by_block[np.argsort(self.timing.end[self.by_block], kind="stable")])

    def place_in_order(self, number: int) -> int:
        """Return how many instructions take effect before this one. One that never ends comes last of its block."""
        found = np.flatnonzero(self.order == number)
        if len(found):
            return int(found[0])
        if self.has_meetings:
            return len(self.order)
        return int(np.searchsorted(self.program.code[self.order, BLOCK], self.block_of(number), "right"))

    @cached_property
    def is_dynamic(self) -> bool:
        """Whether values decide an address."""
        return bool((self.program.operands[:, REGISTER] >= 0).any())

    @cached_property
    def writes_an_input(self) -> bool:
        code = self.program.code
        return bool((self.program.operands[code[code[:, TARGETS] > 0, FIRST], BUFFER] < self.program.inputs).any())

    @cached_property
    def certain_fault(self) -> KernelFault | None:
        """The first fault that happens whatever the values are."""
        program = self.program
        found = self.tables.first_fault(self.order)
        if found is None and program.gap:  # The sets of some waits were not listed.
            return faults.view_fault(program, program.stop.instruction, 0) if program.stop else None
        stuck = np.flatnonzero(self.timing.end < 0)
        if found and (program.is_native or not len(stuck) or self.block_of(found[0]) <= self.block_of(stuck[0])):
            return faults.view_fault(program, *found)
        causes = stuck[program.code[stuck, OP] != MEET]
        causes = causes[self.timing.start[causes] >= 0]
        return faults.hang_fault(program, int((causes if len(causes) else stuck)[0])) if len(stuck) else None

    @cached_property
    def chip_sizes(self) -> list[int]:
        """The bytes that a block can reach of each on-chip memory."""
        sizes = [0] * len(CHIP_MEMORIES)
        for number, buffer in enumerate(self.program.buffers):
            low, high = faults.reachable(self.program, number)
            if buffer.space != "gm" and low <= high:
                memory = memory_of(self.program, number)
                sizes[memory] = max(sizes[memory], buffer.address + high)
        return sizes

    @cached_property
    def touched(self) -> list[tuple[list[tuple[int, int]], ...]]:
        """For each input and output, the sorted ranges of offsets that are read, and those that are written."""
        both = self.tables.touched(self.program.inputs + self.program.outputs)
        return [tuple(sorted(zip(bounds[::2], bounds[1::2], strict=True)) for bounds in pair) for pair in both]

    def block_of(self, number: int) -> int:
        return int(self.program.code[number, BLOCK])


class Run:
    """One execution of a kernel, on its own copy of the outputs."""

    def __init__(self, kernel: TiledKernel, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> None:
        self.kernel = kernel
        self.program = program = kernel.program
        self._given = inputs, outputs
        self.outputs = [np.array(output, order="C") for output in outputs]
        given = [inputs[slot] if slot < len(inputs) else None for slot in range(program.inputs)]
        operands = [np.empty(0) if array is None else array for array in given] + self.outputs
        self._global = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in operands]
        sizes = [buffer.size_bytes for buffer in program.buffers[: program.inputs + program.outputs]]
        if sizes != [len(memory) for memory in self._global] or kernel.writes_an_input:
            raise KernelFault("its instructions do not fit its operands")
        *self._chip_offsets, chip_bytes = accumulate(kernel.chip_sizes, initial=0)
        pointers = np.zeros(len(CHIP_MEMORIES) + len(program.buffers), np.int64)
        known = [*self._chip_offsets, *(memory.ctypes.data for memory in self._global)]
        pointers[: len(known)] = known

        blocks = len(program.block_starts)
        self._fresh_byte = FRESH_BYTE if program.is_native else 0
        self._chips = np.full((blocks if kernel.has_meetings else 1, chip_bytes), self._fresh_byte, np.uint8)
        chips = self._chips.ctypes.data + np.arange(blocks) % len(self._chips) * chip_bytes
        self._machine = Machine(kernel.tables, FUNCTIONS, NUMPY_TYPES, pointers, chips)
        self._done = 0
        """How many instructions of the kernel's order have been passed."""
        self._block = 0

    def again(self) -> "Run":
        """Return a new run on the same operands."""
        return Run(self.kernel, *self._given)

    def memory(self, memory: int, block: int) -> Array:
        """Return the bytes of a memory as a block now sees them."""
        if memory >= len(CHIP_MEMORIES):
            buffer = memory - len(CHIP_MEMORIES)
            return self._global[buffer] if buffer < len(self._global) else np.empty(0, np.uint8)
        start = self._chip_offsets[memory]
        return np.asarray(self._chips[block % len(self._chips), start : start + self.kernel.chip_sizes[memory]])

    def offset_of(self, view: View) -> int | None:
        """Return where a view starts, or None if that depends on a register that has no value yet."""
        moved = 0 if view.register is None else self._machine.registers.get(view.register)
        if moved is None:
            return None
        return (
            view.offset + int(max(min(moved, _FARTHEST), -_FARTHEST) if moved == moved else 0) * view.layout.item_bytes
        )

    def resolved_operands(self) -> Table:
        """Return the program's operands with the registers' values in their offsets."""
        program = self.program
        operands: Table = program.operands.copy()
        for row in np.flatnonzero((operands[:, REGISTER] >= 0) & (operands[:, BUFFER] >= 0)).tolist():
            buffer, layout, offset, register = operands[row].tolist()
            moved = self.offset_of(View(buffer, offset, program.layouts[layout], register))
            if moved is not None:
                operands[row, [OFFSET, REGISTER]] = moved, -1
        return operands

    def array(self, view: View, block: int) -> Array | None:
        """Return a copy of a view's elements, or None if it lies outside its memory."""
        layout = view.layout
        dtype = NUMPY_TYPES[layout.dtype]
        offset = self.offset_of(view)
        low, high = faults.reachable(self.program, view.buffer)
        if not layout.span:
            return np.empty(layout.shape, dtype)
        if offset is None or not low <= offset <= high - layout.span:
            return None
        buffer = self.program.buffers[view.buffer]
        memory = self.memory(memory_of(self.program, view.buffer), block)
        offset += 0 if buffer.space == "gm" else buffer.address
        if not layout.picks:
            return np.ndarray(layout.shape, dtype, memory.data, offset, layout.strides).copy()
        lanes = [
            np.ndarray(layout.shape[:-1], dtype, memory.data, offset + at, layout.strides[:-1]) for at in layout.picks
        ]
        return np.stack(lanes, -1)

    def _execute(self, order: Table) -> None:
        program = self.program
        machine = self._machine
        try:
            machine.run(order)
        except Unsound as error:
            raise faults.view_fault(program, machine.current, *error.args) from None
        except ZeroDivisionError:
            raise faults.fault_at(program, machine.current, "CCU_DIV0", "divides by zero") from None
        except (ValueError, TypeError, LookupError, OverflowError, AttributeError) as error:
            raise faults.fault_at(program, machine.current, "CCU_ILLEGAL_INSTR", f"cannot run: {error}") from None

    def enter(self, block: int) -> None:
        """Give a block fresh on-chip memory, if it takes over the memory of the one before."""
        if block != self._block and not self.kernel.has_meetings:
            self._block = block
            self._chips.fill(self._fresh_byte)

    def advance(self, place: int) -> None:
        """Run on until this many instructions of the kernel's order have taken effect. Raises any fault on the way."""
        kernel = self.kernel
        certain = kernel.certain_fault
        limit = kernel.place_in_order(cast(int, certain.details["instruction"])) if certain else place
        order = kernel.order[self._done : min(place, limit)]
        blocks = self.program.code[order, BLOCK]
        cuts = np.flatnonzero((blocks[1:] != blocks[:-1]) & (not kernel.has_meetings)) + 1
        with np.errstate(all="ignore"):
            for part in np.split(order, cuts) if len(order) else ():
                self.enter(kernel.block_of(part[0]))
                self._execute(part)
                self._done += len(part)
        if certain and place > limit:
            raise KernelFault(str(certain), **certain.details)

    def run_through(self, number: int, skips_blocks: bool = False, stops_before: bool = False) -> None:
        """Run up to and including an instruction. With `skips_blocks`, earlier blocks are left out if they can be."""
        kernel = self.kernel
        if skips_blocks and not kernel.has_meetings:
            first = np.searchsorted(self.program.code[kernel.order, BLOCK], kernel.block_of(number))
            self._done = max(self._done, int(first))
        self.advance(kernel.place_in_order(number) + (not stops_before))
        self.enter(kernel.block_of(number))

    def finish(self) -> list[Array]:
        """Run every block, and return the outputs."""
        self.advance(len(self.kernel.order) + 1)
        return self.outputs
