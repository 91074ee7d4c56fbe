"""Which bytes a task reads and writes, as the race and lifetime checks see it.

A launch's footprint covers its operands whole. For an operator that indexes, each task narrows that to the rows that
its indices name.
"""

from collections.abc import Sequence

import numpy as np

from npudbg._core.engine import Task
from npudbg._core.shadow import Footprint
from npudbg.kernels import indexing
from npudbg.kernels.effects import Operand, picks_of
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import Array, contiguous
from npudbg.kernels.tile.interpreter import TiledKernel
from npudbg.runtime.checks.accesses import Access, HostAccess
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.operands import arrays_of, check_addresses
from npudbg.runtime.state.work import Work, work_of
from npudbg.trace.ranges import Ranges

Touched = dict[int, Array]
"""For each table of a task, by its position, the (start, stop) addresses that the task touches."""
_UNKNOWN_KEPT = 100_000


def _listed_footprint(work: Work, kernel: TiledKernel) -> Footprint:
    """Return the very bytes of an Ascend C kernel. What it reaches outside its allocations has a finding of its own."""
    program = kernel.program
    names = [buffer.name for buffer in program.buffers]
    uses = []
    for position, (operand, (read, written)) in enumerate(zip(work.operands, kernel.touched, strict=True)):
        if operand is None or not operand.address:
            continue
        low, high = program.buffers[position].bounds or (0, operand.size_bytes)
        only_read = Ranges(read)
        only_read.remove(written)
        for at, ranges in ((names.index(names[position]), only_read), (position, written)):
            for start, stop in ranges:
                start = max(start, low)
                if (at < program.inputs) == (ranges is only_read):
                    uses.append((at, ranges is written, operand.address + start, min(stop, high) - start, 0, 1))
    return Footprint(sorted(uses))


def footprint_of(work: Work) -> Footprint:
    kernel = work.plan.recipe.tiled
    if kernel and kernel.program.is_native and not kernel.program.gap:
        return _listed_footprint(work, kernel)
    uses = []
    input_count = len(work.inputs)
    for position, operand in enumerate(work.operands):
        if operand and operand.address:
            for run in operand.runs:
                uses.append((position, position >= input_count, *run))
    return Footprint(uses, work.plan.recipe.indexing is not None)


def _byte_ranges(operand: Operand, pick: indexing.Pick) -> Array:
    spec = operand.spec
    strides = operand.strides or tuple(stride * spec.item_bytes for stride in contiguous(spec.shape))
    ranges = indexing.byte_ranges(operand.address or 0, spec.shape, strides, spec.item_bytes, pick)
    return np.ascontiguousarray(ranges, np.int64)


def _constant(operand: Operand | None) -> Array | None:
    return operand.over(operand.spec.constant) if operand and operand.spec.constant else None


def _holds(operand: Operand | None, start: int, stop: int) -> bool:
    return bool(operand and operand.address and operand.address <= start < stop <= operand.address + operand.size_bytes)


def _tables(task: Task) -> list[Operand | None]:
    work = work_of(task)
    how = work.plan.recipe.indexing
    return [work.operands[position] for position in how.tables] if how else []


class TouchedRows:
    """Works out the rows that each indexing task touches, from the indices as the task reads them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._without_values: dict[int, Touched] = {}
        """Under --timing-only, the rows by launch. They are known only where the indices are constants."""
        self._unknown: set[int] = set()
        """The ids of the latest tasks whose rows are not known, and which therefore count as touching all."""
        self._forgotten_up_to = 0
        """Any task with an id up to this one may have had rows that were not known."""

    def _find(self, task: Task, inputs: Sequence[Array | None]) -> Touched:
        work = work_of(task)
        touched = {}
        for position, pick in picks_of(work.plan.recipe, inputs).items():
            operand = work.operands[position]
            try:
                if operand and operand.address:
                    touched[position] = _byte_ranges(operand, pick)
            except indexing.TooManyIndices:
                return {}
        return touched

    def _read_now(self, task: Task) -> Touched:
        work = work_of(task)
        if self._cluster.options.timing_only:
            if work.id not in self._without_values:
                self._without_values[work.id] = self._find(task, [_constant(operand) for operand in work.inputs])
            return self._without_values[work.id]
        try:
            check_addresses(self._cluster, work)
            return self._find(task, arrays_of(self._cluster, task))
        except KernelFault:
            return {}

    def at_end(self, task: Task) -> Touched:
        """Return what a task that is ending touches of its tables. It is empty if that is not known."""
        touched = self._read_now(task)
        if not touched:
            if len(self._unknown) >= _UNKNOWN_KEPT:
                self._forgotten_up_to = max(self._unknown)
                self._unknown.clear()
            self._unknown.add(task.id)
        return touched

    def _unknown_table(self, access: Access, address: int) -> Operand | None:
        """Return the table at this address of which the access touches rows that are not known."""
        if isinstance(access, HostAccess) or (access.id > self._forgotten_up_to and access.id not in self._unknown):
            return None
        return next((table for table in _tables(access) if _holds(table, address, address + 1)), None)

    def may_be_apart(self, one: Access, other: Access, address: int) -> bool:
        """Whether two accesses that seem to meet at an address may in truth touch different rows."""
        for access, rival in ((one, other), (other, one)):
            table = self._unknown_table(access, address)
            if table is None:
                continue
            start = table.address or 0
            # A task that uses the whole table meets any of its rows.
            operands = () if isinstance(rival, HostAccess) or _tables(rival) else work_of(rival).operands
            if not any(_holds(operand, start, start + table.size_bytes) for operand in operands):
                return True
        return False
