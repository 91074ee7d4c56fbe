"""Device memory at any moment, rebuilt from the nearest checkpoint, host bytes and re-execution.

A rebuild goes backwards from the moment and collects the tasks that the wanted bytes depend on. It then runs those
forwards on scratch memory. Each result is checked against the hash that the run recorded, so a value is either the
run's own or is reported as not recorded.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from npudbg._core.memory import SparseMemory
from npudbg.analysis.work import Work, operand_of, pytorch_for, work_of
from npudbg.errors import NpudbgError
from npudbg.kernels import effects
from npudbg.kernels.effects import Operand
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.pytorch import foreign
from npudbg.kernels.tensors import NUMPY_TYPES, Array
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.text import size
from npudbg.trace import progress, rows
from npudbg.trace.format import CHECKPOINT_PAGE_BYTES
from npudbg.trace.queries import values as queries
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace
from npudbg.trace.recording import PIECE_BYTES
from npudbg.trace.rows import Moment, Task
from npudbg.trace.run_options import options_of

LARGEST_BYTES = 2 << 30
_STEPS_PER_REPORT = 128
OVER_BUDGET = "not recorded: the run's data budget was used up. Record it again with a larger --max-data"
TIMING_ONLY = "not recorded: the run was made with --timing-only. Record it again without"
_UNMAPPED = "not recorded: these addresses are outside the device's memory"
_HOST = "not recorded: host memory is kept only where a task read it"
_NOT_REPRODUCED = "not recorded: running a task again gave another result than the run's"
_NEEDS_PYTORCH = f"not recorded: it is computed again on request, and {foreign.MISSING}"
_ROUNDED = "recomputed on this machine, so the last bits of floats may differ from the run's"
_UNWRITTEN = {
    "failed": "not written: the task failed",
    "dropped": "not written: the task was dropped",
    "pending": "not written: the task has not ended",
}
_DUMPED_AT_FAULT = "as the card dumped it; the kernel failed, so it may not have written these bytes"


@dataclass(frozen=True)
class Values:
    """A tensor's elements, as far as they are known."""

    array: Array
    known: Array | None = None
    """Which elements are known, or None if all are. The others hold zero."""
    note: str | None = None
    """Why elements are not known, or what else the user should know of them."""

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
    """Return an operand's values if the trace holds them as data, and otherwise None."""
    pieces = trace.data_pieces(task.id, is_output, slot)
    if not pieces and operand.spec.elements:
        return None
    data = b"".join(map(trace.blob, pieces))
    if len(data) != operand.spec.size_bytes:
        raise trace.damaged(f"the data of task {task.id} has the wrong size")
    return operand._replace(pitch=None, strides=None).over(data)


def _pages_of(ranges: Ranges) -> set[int]:
    """Return the numbers of the checkpoint pages that these addresses touch."""
    pages: set[int] = set()
    for start, stop in ranges:
        pages.update(range(start // CHECKPOINT_PAGE_BYTES, (stop - 1) // CHECKPOINT_PAGE_BYTES + 1))
    return pages


class Step(NamedTuple):
    """A part of a rebuild: one task, or else the loading of a checkpoint's page."""

    task: Task | None
    run: Callable[[], None]


class Rebuild:
    """Scratch memory for all devices, in which the bytes that are asked for are brought to a moment."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.options = options_of(trace)
        self.memories: dict[int, SparseMemory] = {}
        self.unknown = Ranges()
        self.why = OVER_BUDGET
        """Why the addresses in `unknown` could not be rebuilt."""
        self.rounded = False
        """Whether a result was accepted although its floats were rounded otherwise than in the run."""
        self.pytorch: str | None = None
        """PyTorch's arithmetic here, once it has been needed. It is empty if PyTorch is missing."""

    def _memory(self, address: int, size_bytes: int) -> SparseMemory | None:
        """Return the scratch memory that holds these bytes, or None if no device does."""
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
        return None if memory is None else operand.over(memory.view(operand.address or 0, operand.size_bytes))

    def steps_to(self, moment: Moment, wanted: Ranges, watched: Collection[int] = ()) -> list[Step]:
        """Return the steps, in order, that bring the wanted addresses to the moment. This changes `wanted`.

        Each watched task gets a step too, after which its outputs can be read.
        """
        steps: list[Step] = []
        unseen = set(watched)
        checkpoint = queries.checkpoint_by(self.trace, moment)
        for task in self.trace.tasks_from(moment, False):
            while checkpoint and task.moment <= Moment(checkpoint.time_ns, checkpoint.task_id) and (wanted or unseen):
                steps += [Step(None, load) for load in self._loads(checkpoint, wanted)]
                checkpoint = queries.checkpoint_before(self.trace, checkpoint)
            if not wanted and not unseen:
                break
            work = work_of(self.trace, task.launch_id)
            if task.id in unseen or (task.status == "ok" and wanted.overlaps(work.writes)):
                unseen.discard(task.id)
                wanted.remove(work.writes)
                is_stored = self._is_stored(task, work)
                if not is_stored:
                    wanted.add(work.reads)
                steps.append(Step(task, partial(self._apply, task, work, is_stored)))
        return steps[::-1]

    def bring_to(self, moment: Moment, wanted: Ranges) -> None:
        """Make the wanted addresses hold what they held at the moment. This changes `wanted`."""
        steps = self.steps_to(moment, wanted)
        try:
            for done, step in enumerate(steps, 1):
                if done % _STEPS_PER_REPORT == 0:
                    progress.report(f"computing values again: {done:,} of {len(steps):,}")
                step.run()
        finally:
            progress.report("")

    def _is_stored(self, task: Task, work: Work) -> bool:
        """Whether a task's outputs are to be read from the trace, so that its inputs are not needed."""
        if work.recipe.is_pytorchs:
            return queries.stored_output_count(self.trace, task.id) == len(work.outputs)
        return work.recipe.is_users

    def _loads(self, checkpoint: queries.Checkpoint, wanted: Ranges) -> list[Callable[[], None]]:
        """Return the steps that load the wanted pages of a checkpoint. Only those that it left out stay wanted."""
        steps: list[Callable[[], None]] = []
        for page in _pages_of(wanted):
            stored = queries.page_at(self.trace, page, checkpoint)
            address = page * CHECKPOINT_PAGE_BYTES
            if stored is None or any(stored):
                wanted.remove([(address, address + CHECKPOINT_PAGE_BYTES)])
            if stored is not None and any(stored):
                steps.append(partial(self._load_page, address, stored))
        return steps

    def _load_page(self, address: int, stored: queries.Page) -> None:
        data = self.trace.blob(stored.blob_id) if stored.blob_id else self._page_from_task(address, stored.task_id)
        memory = self._memory(address, len(data)) if data else None
        page = [(address, address + CHECKPOINT_PAGE_BYTES)]
        if data is None or memory is None:
            self.unknown.add(page)
        else:
            memory.view(address, len(data))[:] = data
            self.unknown.remove(page)

    def _page_from_task(self, address: int, task_id: int | None) -> bytes | None:
        """Return the bytes of a page that one memset or upload covered."""
        task = self.trace.task(task_id)
        if task is None:
            return None
        work = work_of(self.trace, task.launch_id)
        if work.recipe.kind == "memset":
            return bytes([work.recipe.problem.attrs["value"]]) * CHECKPOINT_PAGE_BYTES
        first_piece, offset = divmod(address - (work.outputs[0].address or 0), PIECE_BYTES)
        piece_count = 2 if offset + CHECKPOINT_PAGE_BYTES > PIECE_BYTES else 1
        pieces = self.trace.data_pieces(task.id, False, 0)[first_piece : first_piece + piece_count]
        return b"".join(map(self.trace.blob, pieces))[offset : offset + CHECKPOINT_PAGE_BYTES] or None

    def _input(self, task: Task, work: Work, slot: int, operand: Operand) -> Array | None:
        if operand.space == "constant" or operand.size_bytes == 0:
            return operand.over(operand.spec.constant)
        array = None if work.recipe.is_pytorchs else recorded(self.trace, task, False, slot, operand)
        if (
            array is None
            and operand.space == "device"
            and not (self.unknown and self.unknown.overlaps(operand.ranges()))
        ):
            return self.view(operand)
        return array

    def _inputs(self, task: Task, work: Work) -> list[Array | None] | None:
        """Return a task's inputs, with None for an optional one that was not given, or None if any is unknown."""
        arrays: list[Array | None] = []
        for slot, operand in enumerate(work.inputs):
            array = None if operand is None else self._input(task, work, slot, operand)
            if array is None and operand is not None:
                return None
            arrays.append(array)
        return arrays

    def run_again(self, task: Task, work: Work) -> effects.Result | None:
        """Compute a task's outputs, or return None if something that this needs is missing."""
        inputs = self._inputs(task, work)
        if inputs is None:
            return None
        if not work.recipe.is_pytorchs:
            return effects.evaluate(work.recipe, inputs)
        targets = [self.view(operand) for operand in work.outputs]
        if (self.unknown and self.unknown.overlaps(work.reads)) or any(target is None for target in targets):
            return None
        if self.pytorch is None:
            self.pytorch = pytorch_for(self.trace)
        if not self.pytorch:
            self.why = _NEEDS_PYTORCH
            return None
        return effects.evaluate(
            work.recipe, inputs, cast("list[Array]", targets), queries.numbers_of(self.trace, task.id)
        )

    def outputs(self, task: Task, work: Work, is_stored: bool = False) -> Sequence[Array] | None:
        """Return what a task wrote, or None if that is unknown. The scratch memory must stand just before the task."""
        result = None
        if task.digest is not None and not is_stored:
            try:
                result = self.run_again(task, work)
            except KernelFault:
                self.why = _NOT_REPRODUCED
            if result and effects.digest(work.recipe, result.parts) == task.digest:
                return result.outputs
        stored = [recorded(self.trace, task, True, slot, operand) for slot, operand in enumerate(work.outputs)]
        if all(array is not None for array in stored):
            return [array for array in stored if array is not None]
        if result is None:
            return None
        if self._is_only_rounding(task, work, effects.magnitude_bits(result.magnitude)):
            self.rounded = True
            return result.outputs
        self.why = _NOT_REPRODUCED
        if self._has_other_pytorch():
            self.why += f". The run had {self.trace.meta['pytorch']}, and this is {self.pytorch}"
        return None

    def _has_other_pytorch(self) -> bool:
        return bool(self.pytorch) and self.pytorch != self.trace.meta.get("pytorch", self.pytorch)

    def _is_only_rounding(self, task: Task, work: Work, magnitude_bits: int) -> bool:
        """Return whether this machine's arithmetic explains why a task gave other outputs than in the run."""
        # PyTorch's last bits also depend on settings that no trace holds, such as its threads at that moment.
        if self.trace.meta.get("arithmetic") == effects.arithmetic() and not self.pytorch:
            return False
        if magnitude_bits < 0:  # Outputs that are not floats may follow from floats that were rounded differently.
            return self.rounded
        return effects.only_rounding_apart(work.recipe, magnitude_bits, task.magnitude)

    def _apply(self, task: Task, work: Work, is_stored: bool) -> None:
        outputs = self.outputs(task, work, is_stored)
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
                    operand.over(memory.view(operand.address or 0, operand.size_bytes))[...] = output
        if self.unknown:
            self.unknown.remove(work.writes)


def _refuse_if_too_large(operand: Operand) -> None:
    if operand.size_bytes > LARGEST_BYTES:
        raise NpudbgError(
            f"That is {size(operand.size_bytes)}, and npudbg rebuilds at most {size(LARGEST_BYTES)} at once. "
            "Look at a part with `x ADDRESS DTYPE COUNT`."
        )


def read(trace: Trace, operand: Operand, moment: Moment) -> Values:
    """Return a tensor in device memory as it is at the moment."""
    trace.require_recorded("Looking into device memory")
    if options_of(trace).timing_only:
        return _nothing(operand, TIMING_ONLY)
    _refuse_if_too_large(operand)
    rebuild = Rebuild(trace)
    view = rebuild.view(operand)
    if view is None:
        return _nothing(operand, _UNMAPPED)
    rebuild.bring_to(moment, Ranges(operand.ranges()))
    if not rebuild.unknown.overlaps(operand.ranges()):
        return Values(view.copy(), None, _ROUNDED if rebuild.rounded else None)
    known = _known_elements(operand, rebuild.unknown, view.itemsize)
    return Values(np.where(known, view, np.zeros((), view.dtype)), known, rebuild.why)


def _known_elements(operand: Operand, unknown: Ranges, item_bytes: int) -> Array:
    """Return which elements of a tensor have none of their bytes among the unknown addresses."""
    address = operand.address or 0
    is_byte_known = np.ones(operand.size_bytes, np.uint8)
    for start, stop in unknown:
        is_byte_known[max(start - address, 0) : max(stop - address, 0)] = 0
    in_element_order = np.frombuffer(effects.raw_bytes(operand.over(is_byte_known)), np.uint8)
    return np.asarray(in_element_order.reshape(*operand.spec.shape, item_bytes).all(-1))


def why_unwritten(task: Task, row: rows.Operand) -> str | None:
    """Return why an operand is an output that its simulated task never wrote, or None if it is anything else."""
    if not row.is_output or row.space in ("dump", "unknown") or task.status == "ok":
        return None
    look = f". `x {row.address:#x} {row.dtype} COUNT` shows what the memory holds" if row.space == "device" else ""
    return _UNWRITTEN[task.status] + look


def operand_values(trace: Trace, task: Task, row: rows.Operand) -> Values:
    """Return an input as the task read it, or an output as the task wrote it."""
    operand = operand_of(trace, row)
    if note := why_unwritten(task, row):
        return _nothing(operand, note)
    if operand.space == "constant":
        return Values(operand.over(operand.spec.constant))
    if operand.space == "dump":
        dumped = recorded(trace, task, row.is_output, row.slot, operand)
        if dumped is None:
            return _nothing(operand, "not in the dump")
        return Values(dumped, note=_DUMPED_AT_FAULT if row.is_output and task.status == "failed" else None)
    if options_of(trace).timing_only:
        return _nothing(operand, TIMING_ONLY)
    _refuse_if_too_large(operand)
    data = recorded(trace, task, row.is_output, row.slot, operand)
    if data is not None:
        return Values(data)
    if operand.space == "device":
        return read(trace, operand, task.moment if row.is_output else task.moment_before)
    if not row.is_output:
        return _nothing(operand, OVER_BUDGET if task.status == "ok" else _HOST)
    return _downloaded(trace, task, operand, row.slot)


def _downloaded(trace: Trace, task: Task, operand: Operand, slot: int) -> Values:
    """Return an output in host memory, which is not recorded, by running its task again."""
    work = work_of(trace, task.launch_id)
    rebuild = Rebuild(trace)
    rebuild.bring_to(task.moment_before, Ranges(work.reads))
    outputs = rebuild.outputs(task, work)
    return _nothing(operand, rebuild.why) if outputs is None else Values(np.array(outputs[slot]))


def changed(trace: Trace, task: Task, operand: Operand, after: Values) -> Array | None:
    """Return which elements of a tensor in device memory the task changed, or None if it wrote none of it."""
    if operand.space != "device" or task.status != "ok":
        return None
    if not Ranges(work_of(trace, task.launch_id).writes).overlaps(operand.ranges()):
        return None
    before = read(trace, operand, task.moment_before)
    as_bits = f"u{after.array.itemsize}"  # NaN differs from itself, but its bits do not.
    differs = np.array(before.array).view(as_bits) != np.array(after.array).view(as_bits)
    for known in (before.known, after.known):
        if known is not None:
            differs = differs & known
    return np.asarray(differs)
