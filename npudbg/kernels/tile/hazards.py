"""Finds hazards: two accesses to the same bytes, one of them a write, that nothing orders.

They arise between two pipes of a block that no flag orders, between two copies on one pipe of an Ascend C kernel, and
between two blocks that no meeting orders. The same search finds reads of on-chip bytes that nothing has written.
"""

from typing import NamedTuple

from npudbg._core import hazards
from npudbg.kernels.tile.interpreter import Run, TiledKernel, tables_of


class Access(NamedTuple):
    instruction: int
    is_write: bool


class Bytes(NamedTuple):
    """A range of a memory, as `interpreter.memory_of` numbers them."""

    memory: int
    start: int
    stop: int


class Hazard(NamedTuple):
    """Two accesses, in the order of the program, and the first bytes that they share."""

    first: Access
    second: Access
    shared: Bytes
    across_blocks: bool


class UnwrittenRead(NamedTuple):
    instruction: int
    slot: int
    unwritten: Bytes
    is_partial: bool
    """Whether other bytes of the operand were written."""


class Found(NamedTuple):
    hazards: list[Hazard]
    """One for each pair of source lines."""
    unwritten_reads: list[UnwrittenRead]


def find(kernel: TiledKernel, run: Run | None = None) -> Found:
    """Search a kernel. Addresses that depend on values count only if its finished run is given."""
    program = kernel.program
    tables = tables_of(program, run.resolved_operands()) if run and kernel.is_dynamic else kernel.tables
    pairs, reads = hazards.find(tables, kernel.timing.seen, kernel.by_block, kernel.order, len(program.block_starts))
    found = []
    for earlier, wrote, later, writes, *shared in pairs:
        first, second = sorted((Access(earlier, wrote), Access(later, writes)))
        found.append(Hazard(first, second, Bytes(*shared), kernel.block_of(earlier) != kernel.block_of(later)))
    return Found(found, [UnwrittenRead(read[0], read[1], Bytes(*read[2:5]), read[5]) for read in reads])
