"""Accesses to the same elements, one a write, that nothing orders: between two pipes, or between two blocks."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from npudbg.kernels.tensors import Array
from npudbg.kernels.tile import faults
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.kernels.tile.program import View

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


def _over(memory: Array, access: Access) -> Array:
    item, view = memory.itemsize, access.view
    return np.ndarray(view.shape, memory.dtype, memory.data, access.offset * item, [n * item for n in view.strides])


def _overlap(one: Access, other: Access) -> bool:
    low, high = min(one.offset, other.offset), max(one.offset + one.view.reach, other.offset + other.view.reach)
    if high - low >= one.view.reach + other.view.reach:
        return False
    memory = np.empty(high - low, np.uint8)
    a, b = (_over(memory, access._replace(offset=access.offset - low)) for access in (one, other))
    return bool(np.shares_memory(a, b))


def _accesses(kernel: TiledKernel, block: int, offsets: Offsets) -> Iterator[Access]:
    """Those of outputs and on-chip buffers, in the order of their ends. Faulty ones are left to their faults."""
    program = kernel.program
    for number in kernel.orders[block]:
        one = program.instructions[number]
        for view in one.views[::-1] if one.op != "alloc" else ():
            offset = offsets(view) if view.buffer >= program.inputs and view.reach else None
            if offset is not None and not faults.view_fault(program, number, view, offset):
                yield Access(number, view is one.target, view, offset)


def _between_pipes(kernel: TiledKernel, accesses: list[Access]) -> Iterator[Hazard]:
    """Each pipe's accesses to a buffer are searched from the latest back to the first that is ordered."""
    earlier: dict[int, dict[int, list[Access]]] = defaultdict(lambda: defaultdict(list))
    told: set[tuple[int, int, int]] = set()
    instructions = kernel.program.instructions
    for access in accesses:
        own, buffer = instructions[access.instruction], access.view.buffer
        seen = kernel.timing.seen[access.instruction].tolist()
        for pipe, others in earlier[buffer].items():
            for other in reversed(others) if (own.site, buffer, pipe) not in told else ():
                if other.instruction <= seen[pipe]:
                    break
                if (access.is_write or other.is_write) and _overlap(access, other):
                    told.add((own.site, buffer, pipe))
                    first, second = sorted((other, access), key=lambda one: one.instruction)
                    yield Hazard(first, second, False)
                    break
        earlier[buffer][own.pipe].append(access)


def find(kernel: TiledKernel, offsets: Offsets) -> list[Hazard]:
    """One for each pair of source lines. `offsets` gives None for an address that is not known."""
    program, found = kernel.program, list[Hazard]()
    outputs = range(program.inputs, program.inputs + program.outputs)
    marks: dict[tuple[int, bool], Array] = {}  # By output and kind of access: a number in `shared` for each element.
    shared: list[Access | None] = [None]
    for block in range(len(program.block_starts)):
        accesses = list(_accesses(kernel, block, offsets))
        found += _between_pipes(kernel, accesses)
        outside = [access for access in accesses if access.view.buffer in outputs and len(program.block_starts) > 1]
        for access in outside:
            for is_write in (True, False) if access.is_write else (True,):
                memory = marks.get((access.view.buffer, is_write))
                if memory is not None and (other := shared[int(_over(memory, access).max())]):
                    found.append(Hazard(other, access, True))
        for access in outside:
            key = access.view.buffer, access.is_write
            if key not in marks:
                marks[key] = np.zeros(prod(program.buffers[key[0]].shape), np.int32)
            _over(marks[key], access)[...] = len(shared)
            shared.append(access)
    distinct: dict[object, Hazard] = {}
    for hazard in found:
        sites = frozenset(program.instructions[access.instruction].site for access in (hazard.first, hazard.second))
        distinct.setdefault((sites, hazard.across_blocks), hazard)
    return list(distinct.values())
