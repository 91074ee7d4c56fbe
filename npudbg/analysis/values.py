"""Device memory at any moment, rebuilt from the nearest checkpoint, host bytes and re-execution.

Going backwards from the moment, it collects the tasks that the wanted bytes depend on. Then it runs
those forwards on scratch memory. Each result is checked against the hash that the run recorded, so a
value is either the run's own or is reported as not recorded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from npudbg._core.memory import SparseMemory
from npudbg.analysis.work import Work, operand_of, work_of
from npudbg.errors import NpudbgError
from npudbg.kernels import effects
from npudbg.kernels.effects import Operand
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.tensors import NUMPY_TYPES, Array
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.text import size
from npudbg.trace import rows
from npudbg.trace.format import CHECKPOINT_PAGE_BYTES
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace
from npudbg.trace.recording import PIECE_BYTES
from npudbg.trace.rows import START, Moment, Task
from npudbg.trace.run_options import options_of

LARGEST_BYTES = 2 << 30
OVER_BUDGET = "not recorded: the run's data budget was used up. Record it again with a larger --max-data"
TIMING_ONLY = "not recorded: the run was made with --timing-only. Record it again without"
_UNMAPPED = "not recorded: these addresses are outside the device's memory"
_HOST = "not recorded: host memory is kept only where a task read it"
_UNLIKE = "not recorded: running a task again gave another result than the run's"
_ROUNDED = "recomputed on this machine, so the last bits of floats may differ from the run's"


@dataclass(frozen=True)
class Values:
    array: Array
    known: Array | None = None
    """Which elements are known, unless all are. The others hold zero."""
    note: str | None = None

    def __getitem__(self, index: Any) -> "Values":
        known = None if self.known is None else np.asarray(self.known[index])
        return Values(np.asarray(self.array[index]), known, self.note)

    @property
    def missing(self) -> bool:
        """Whether no element is known."""
        return self.known is not None and not self.known.any()


def _nothing(operand: Operand, note: str) -> Values:
    shape = operand.spec.shape
    zeros = np.broadcast_to(np.zeros((), NUMPY_TYPES[operand.spec.dtype]), shape)
    return Values(zeros, np.broadcast_to(False, shape), note)


def recorded(trace: Trace, task: Task, is_output: bool, slot: int, operand: Operand) -> Array | None:
    """An operand's bytes, if the trace holds them as data."""
    pieces = trace.data_pieces(task.id, is_output, slot)
    if not pieces and operand.spec.elements:
        return None
    data = b"".join(map(trace.blob, pieces))
    if len(data) != operand.spec.size_bytes:
        raise trace.damaged(f"the data of task {task.id} has the wrong size")
    return operand._replace(pitch=None, strides=None).over(data)


class _Rebuild:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.options = options_of(trace)
        self.memories: dict[int, SparseMemory] = {}
        self.unknown = Ranges()
        self.why = OVER_BUDGET
        self.rounded = False

    def _memory(self, address: int, size_bytes: int) -> SparseMemory | None:
        number, offset = divmod(address - DEVICE_BASE, DEVICE_WINDOW)
        if not 0 <= number < self.options.devices or offset + size_bytes > DEVICE_WINDOW:
            return None
        if number not in self.memories:
            self.memories[number] = SparseMemory(address - offset, DEVICE_WINDOW)
        return self.memories[number]

    def view(self, operand: Operand) -> Array | None:
        memory = self._memory(operand.address or 0, operand.size_bytes)
        if operand.size_bytes == 0:
            return operand.over(b"")
        return None if memory is None else operand.over(memory, (operand.address or 0) - memory.base)

    def bring_to(self, moment: Moment, wanted: Ranges) -> None:
        sql = """SELECT * FROM _checkpoint WHERE (time_ns, task_id) <= (?, ?)
                 ORDER BY time_ns DESC, task_id DESC LIMIT 1"""
        *base, number = self.trace.one(lambda *row: row, sql, *moment) or (*START, 0)
        checkpoint, needed = Moment(*base), []
        for task in self.trace.tasks_from(moment, False):
            if not wanted or task.moment <= checkpoint:
                break
            work = work_of(self.trace, task.launch_id)
            if task.status == "ok" and wanted.overlaps(work.writes):
                needed.append(task)
                wanted.remove(work.writes)
                wanted.add(() if work.recipe.is_users else work.reads)
        if number:
            pages = {
                p
                for start, stop in wanted
                for p in range(start // CHECKPOINT_PAGE_BYTES, -(-stop // CHECKPOINT_PAGE_BYTES))
            }
            for page in pages:
                self._load_page(page, number)
        for task in reversed(needed):
            self._apply(task, work_of(self.trace, task.launch_id))

    def _load_page(self, page: int, checkpoint: int) -> None:
        sql = "SELECT blob_id, task_id FROM _page WHERE page = ? AND checkpoint <= ? ORDER BY checkpoint DESC"
        found, start = (
            self.trace.one(lambda *row: row, sql + " LIMIT 1", page, checkpoint),
            page * CHECKPOINT_PAGE_BYTES,
        )
        if found is None:
            return
        data = self.trace.blob(found[0]) if found[0] else self._page_from_task(start, found[1])
        memory = self._memory(start, len(data or b"."))
        if data is None or memory is None:
            self.unknown.add([(start, start + CHECKPOINT_PAGE_BYTES)])
        else:
            memoryview(memory)[start - memory.base : start - memory.base + len(data)] = data

    def _page_from_task(self, start: int, task_id: int) -> bytes | None:
        task = self.trace.task(task_id)
        if task is None:
            return None
        work = work_of(self.trace, task.launch_id)
        if work.recipe.kind == "memset":
            return bytes([work.recipe.problem.attrs["value"]]) * CHECKPOINT_PAGE_BYTES
        first, offset = divmod(start - (work.outputs[0].address or 0), PIECE_BYTES)
        pieces = self.trace.data_pieces(task.id, False, 0)[
            first : first + 1 + (offset + CHECKPOINT_PAGE_BYTES > PIECE_BYTES)
        ]
        return b"".join(map(self.trace.blob, pieces))[offset : offset + CHECKPOINT_PAGE_BYTES] or None

    def _inputs(self, task: Task, work: Work) -> list[Array | None] | None:
        arrays: list[Array | None] = []
        for slot, operand in enumerate(work.inputs):
            if operand is None:
                arrays.append(None)
                continue
            array = None
            if operand.space == "constant" or operand.size_bytes == 0:
                array = operand.over(operand.spec.constant)
            else:
                array = recorded(self.trace, task, False, slot, operand)
            if array is None and operand.space == "device" and not self.unknown.overlaps(operand.ranges()):
                array = self.view(operand)
            if array is None:
                return None
            arrays.append(array)
        return arrays

    def outputs(self, task: Task, work: Work) -> Sequence[Array] | None:
        """What the task wrote, with scratch memory standing just before it."""
        inputs = self._inputs(task, work) if task.digest is not None and not work.recipe.is_users else None
        result = None
        if inputs is not None:
            try:
                result = effects.evaluate(work.recipe, inputs)
            except KernelFault:
                self.why = _UNLIKE
            if result and effects.digest(work.recipe, result.outputs) == task.digest:
                return result.outputs
        stored = [recorded(self.trace, task, True, slot, operand) for slot, operand in enumerate(work.outputs)]
        if all(array is not None for array in stored):
            return [array for array in stored if array is not None]
        if result is None:
            return None
        bits = effects.magnitude_bits(result.magnitude)
        elsewhere = self.trace.meta.get("arithmetic") != effects.arithmetic()
        if elsewhere and (self.rounded if bits < 0 else effects.only_rounding_apart(work.recipe, bits, task.magnitude)):
            self.rounded = True
            return result.outputs
        self.why = _UNLIKE
        return None

    def _apply(self, task: Task, work: Work) -> None:
        outputs = self.outputs(task, work)
        if outputs is None:
            self.unknown.add(work.writes)
            return
        for operand, output in zip(work.outputs, outputs, strict=True):
            if operand.space == "device" and output.size:
                memory = self._memory(operand.address or 0, operand.size_bytes)
                if memory is None:
                    raise self.trace.damaged(f"task {task.id} writes outside the device")
                if work.recipe.kind == "memset":
                    memory.fill(operand.address or 0, output.size, output[0])
                else:
                    operand.over(memory, (operand.address or 0) - memory.base)[...] = output
        self.unknown.remove(work.writes)


def _too_large(operand: Operand) -> None:
    if operand.size_bytes > LARGEST_BYTES:
        raise NpudbgError(
            f"That is {size(operand.size_bytes)}, and npudbg rebuilds at most {size(LARGEST_BYTES)} at once. "
            "Look at a part with `x ADDRESS DTYPE COUNT`."
        )


def read(trace: Trace, operand: Operand, moment: Moment) -> Values:
    """A tensor in device memory as it is at the moment."""
    trace.require_recorded("Looking into device memory")
    if options_of(trace).timing_only:
        return _nothing(operand, TIMING_ONLY)
    _too_large(operand)
    rebuild = _Rebuild(trace)
    view = rebuild.view(operand)
    if view is None:
        return _nothing(operand, _UNMAPPED)
    rebuild.bring_to(moment, Ranges(operand.ranges()))
    if not rebuild.unknown.overlaps(operand.ranges()):
        return Values(view.copy(), None, _ROUNDED if rebuild.rounded else None)
    start, by_byte = operand.address or 0, np.ones(operand.size_bytes, np.uint8)
    for low, high in rebuild.unknown:
        by_byte[max(low - start, 0) : max(high - start, 0)] = 0
    known = effects.raw_bytes(operand.over(by_byte))
    mask = np.frombuffer(known, np.uint8).reshape(*view.shape, view.itemsize).all(-1)
    return Values(np.where(mask, view, np.zeros((), view.dtype)), np.asarray(mask), rebuild.why)


def operand_values(trace: Trace, task: Task, row: rows.Operand) -> Values:
    """An input as the task read it, or an output as the task left it."""
    operand = operand_of(trace, row)
    if operand.space == "constant":
        return Values(operand.over(operand.spec.constant))
    if operand.space == "dump":
        dumped = recorded(trace, task, row.is_output, row.slot, operand)
        return _nothing(operand, "not in the dump") if dumped is None else Values(dumped)
    if options_of(trace).timing_only:
        return _nothing(operand, TIMING_ONLY)
    _too_large(operand)
    data = recorded(trace, task, row.is_output, row.slot, operand)
    if data is not None:
        return Values(data)
    if operand.space == "device":
        return read(trace, operand, task.moment if row.is_output else task.moment_before)
    if task.status != "ok" or not row.is_output:
        return _nothing(operand, OVER_BUDGET if task.status == "ok" else _HOST)
    rebuild, work = _Rebuild(trace), work_of(trace, task.launch_id)
    rebuild.bring_to(task.moment_before, Ranges(work.reads))
    outputs = rebuild.outputs(task, work)
    return _nothing(operand, rebuild.why) if outputs is None else Values(np.array(outputs[row.slot]))


def changed(trace: Trace, task: Task, operand: Operand, after: Values) -> Array | None:
    """Which elements of a tensor in device memory the task changed; None if it wrote none of it."""
    if operand.space != "device" or task.status != "ok":
        return None
    if not Ranges(work_of(trace, task.launch_id).writes).overlaps(operand.ranges()):
        return None
    before, bits = read(trace, operand, task.moment_before), f"u{after.array.itemsize}"
    differs = np.asarray(np.array(before.array).view(bits) != np.array(after.array).view(bits))
    for known in (before.known, after.known):
        differs = differs if known is None else differs & known
    return np.asarray(differs)
