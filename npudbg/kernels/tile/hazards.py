"""Finds hazards: two accesses to the same elements, one of them a write, that nothing orders.

They arise between two pipes of a block that no flag orders, and between two blocks, which run in no order.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from npudbg.kernels.tensors import Array
from npudbg.kernels.tile import faults
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.kernels.tile.program import Program, View

Offsets = Callable[[View], int | None]


class Access(NamedTuple):
    instruction: int
    is_write: bool
    view: View
    offset: int


class Hazard(NamedTuple):
    first: Access
    second: Access
    across_blocks: bool


def _elements(memory: Array, access: Access) -> Array:
    """Return the part of an array that an access touches, where the array has one item for each element."""
    strides = [stride * memory.itemsize for stride in access.view.strides]
    return np.ndarray(access.view.shape, memory.dtype, memory.data, access.offset * memory.itemsize, strides)


def _overlap(one: Access, other: Access) -> bool:
    low = min(one.offset, other.offset)
    high = max(one.offset + one.view.reach, other.offset + other.view.reach)
    if high - low >= one.view.reach + other.view.reach:
        return False
    memory = np.empty(high - low, np.uint8)
    a, b = (_elements(memory, access._replace(offset=access.offset - low)) for access in (one, other))
    return bool(np.shares_memory(a, b))


def _accesses(kernel: TiledKernel, block: int, offsets: Offsets) -> Iterator[Access]:
    """Yield a block's accesses to outputs and on-chip buffers, in the order of their ends, without those that fault."""
    program = kernel.program
    for number in kernel.orders[block]:
        instruction = program.instructions[number]
        if instruction.op == "alloc":
            continue
        for view in reversed(instruction.views):  # The reads come before the write.
            if view.buffer < program.inputs or not view.reach:
                continue
            offset = offsets(view)
            if offset is not None and not faults.view_fault(program, number, view, offset):
                yield Access(number, view is instruction.target, view, offset)


def _between_pipes(kernel: TiledKernel, accesses: list[Access]) -> Iterator[Hazard]:
    """Yield the hazards within a block.

    Each access is compared with every pipe's earlier ones to its buffer, from the latest back to one that is ordered.
    """
    earlier: dict[int, dict[int, list[Access]]] = defaultdict(lambda: defaultdict(list))  # By buffer, then by pipe.
    reported: set[tuple[int, int, int]] = set()
    for access in accesses:
        instruction = kernel.program.instructions[access.instruction]
        buffer = access.view.buffer
        last_ordered = kernel.timing.seen[access.instruction].tolist()
        for pipe, others in earlier[buffer].items():
            if (instruction.site, buffer, pipe) in reported:
                continue
            for other in reversed(others):
                if other.instruction <= last_ordered[pipe]:
                    break
                if (access.is_write or other.is_write) and _overlap(access, other):
                    reported.add((instruction.site, buffer, pipe))
                    first, second = sorted((other, access), key=lambda one: one.instruction)
                    yield Hazard(first, second, across_blocks=False)
                    break
        earlier[buffer][instruction.pipe].append(access)


class _EarlierBlocks:
    """Remembers, for each element of the outputs, the last read and the last write by the blocks so far."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._accesses: list[Access | None] = [None]
        # By output and `is_write`: for each element, an index into `_accesses`.
        self._last: dict[tuple[int, bool], Array] = {}

    def conflicts(self, access: Access) -> Iterator[Hazard]:
        for is_write in (True, False) if access.is_write else (True,):
            last = self._last.get((access.view.buffer, is_write))
            if last is not None and (other := self._accesses[int(_elements(last, access).max())]):
                yield Hazard(other, access, across_blocks=True)

    def add(self, access: Access) -> None:
        key = access.view.buffer, access.is_write
        if key not in self._last:
            self._last[key] = np.zeros(prod(self._program.buffers[access.view.buffer].shape), np.int32)
        _elements(self._last[key], access)[...] = len(self._accesses)
        self._accesses.append(access)


def find(kernel: TiledKernel, offsets: Offsets) -> list[Hazard]:
    """Return one hazard for each pair of source lines. `offsets` gives None for an address that is not known."""
    program = kernel.program
    blocks = len(program.block_starts)
    outputs = range(program.inputs, program.inputs + program.outputs)
    earlier_blocks = _EarlierBlocks(program)
    found: list[Hazard] = []
    for block in range(blocks):
        accesses = list(_accesses(kernel, block, offsets))
        found += _between_pipes(kernel, accesses)
        if blocks > 1:
            to_outputs = [access for access in accesses if access.view.buffer in outputs]
            for access in to_outputs:
                found += earlier_blocks.conflicts(access)
            for access in to_outputs:
                earlier_blocks.add(access)
    distinct: dict[object, Hazard] = {}
    for hazard in found:
        sites = frozenset(program.instructions[access.instruction].site for access in (hazard.first, hazard.second))
        distinct.setdefault((sites, hazard.across_blocks), hazard)
    return list(distinct.values())
