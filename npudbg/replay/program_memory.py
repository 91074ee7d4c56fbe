"""What stands in for the program's memory during a replay."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import cast

from npudbg._core.engine import Task
from npudbg._core.memory import SparseMemory
from npudbg.analysis import values
from npudbg.analysis.work import pytorch_for
from npudbg.kernels import effects
from npudbg.kernels.operator import Foreign, KernelFault
from npudbg.kernels.tensors import Array
from npudbg.replay.rows_of_calls import RowsOfCalls
from npudbg.runtime.device.execution import executor_of
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.host_memory import NOWHERE, Place, Region
from npudbg.runtime.state.operands import arrays_of
from npudbg.runtime.state.work import Work, work_of
from npudbg.trace import rows
from npudbg.trace.queries import replay as queries
from npudbg.trace.queries import values as value_queries
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace

_SCRATCH_BYTES = 1 << 36


class _Scratch(Region):
    """Stands for any pageable buffer of the program. It takes memory only as it is used."""

    def view(self, offset: int, size_bytes: int, write: bool) -> memoryview:
        return cast(SparseMemory, self.owner).view(offset, size_bytes)


def _scratch_place(position: int) -> Place:
    pointer = position + 1  # Nothing follows it, but it must not be null, nor that of another operand.
    return Place("pageable", None, pointer, _Scratch(pointer, _SCRATCH_BYTES, SparseMemory(0, _SCRATCH_BYTES)))


class Addresses:
    """Maps recorded addresses to the replay's. They differ where allocations do, as in a minimised trace."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._targets: list[tuple[int, Place]] = []
        """For each recorded start: the block's size, and where the replay has it."""
        self._scratch: dict[int, Place] = {}

    def allocated(self, block: queries.RequestedBlock, result: int | Place) -> None:
        """Note where the replay got a recorded block."""
        _, start, size_bytes = block
        replaced = slice(bisect_left(self._starts, start), bisect_left(self._starts, start + size_bytes))
        self._starts[replaced] = [start]
        self._targets[replaced] = [(size_bytes, result if isinstance(result, Place) else Place("device", result))]

    def place(self, space: str, address: int | None, position: int) -> Place:
        """Return the replay's place for a recorded one. Pageable memory gets a scratch buffer for each position."""
        if address is None:
            return self._pageable(position)
        if address == 0:
            return NOWHERE
        index = bisect_right(self._starts, address) - 1
        if index >= 0:
            offset = address - self._starts[index]
            size_bytes, base = self._targets[index]
            if base.space == space and (offset < size_bytes or space == "pinned"):
                pointer = base.pointer + offset if base.region else 0
                return Place(space, (base.address or 0) + offset, pointer, base.region)
        return Place("device", address) if space == "device" else self._pageable(position)

    def _pageable(self, position: int) -> Place:
        if position not in self._scratch:
            self._scratch[position] = _scratch_place(position)
        return self._scratch[position]


class HostData:
    """Gives each task the host bytes that it read in the recording.

    Where those are missing, the task's outputs and all that follows from them get no value and no hash.
    """

    def __init__(self, trace: Trace, cluster: Cluster, rows_of_calls: RowsOfCalls) -> None:
        self._trace = trace
        self._cluster = cluster
        self._rows_of_calls = rows_of_calls
        self._outputs: list[Array] | KernelFault = []
        self.kernels = {on_aicpu: Foreign(self._as_recorded, on_aicpu) for on_aicpu in (False, True)}
        """What stands in for code that is not in the trace."""
        self._unknown = Ranges()
        self.pytorch: str | None = None
        """PyTorch's arithmetic here, once it has been needed. It is empty if PyTorch is missing."""
        self._executor = executor_of(cluster)
        self._executor.compute = self._compute

    def _as_recorded(self, *_: object) -> Sequence[Array]:
        if isinstance(self._outputs, KernelFault):
            raise self._outputs
        return self._outputs

    def _has_same_inputs(self, task: Task, recorded: rows.Task) -> bool:
        work = work_of(task)
        if work.share.computes_at_launch:  # Then the order of launches alone decides the inputs.
            return True
        digest = effects.input_digest(arrays_of(self._cluster, task)[: len(work.inputs)])
        return queries.input_digest(self._trace, recorded.id) == digest

    def _recall(self, task: Task, recorded: rows.Task) -> bool:
        """Fetch what a foreign kernel did in the recording. Return whether that is known."""
        trace = self._trace
        work = work_of(task)
        if (error := trace.error_of(recorded)) and "injected" not in (details := trace.parse(error.details)):
            self._outputs = KernelFault(details.pop("cause", error.message), **details)
            return True
        found = [values.recorded(trace, recorded, True, slot, operand) for slot, operand in enumerate(work.outputs)]
        self._outputs = [array for array in found if array is not None]
        return len(self._outputs) == len(found)

    def _can_run_pytorch(self) -> bool:
        if self.pytorch is None:
            self.pytorch = pytorch_for(self._trace)
        return bool(self.pytorch)

    def _compute_operator(self, task: Task, recorded: rows.Task | None, is_known: bool) -> bool:
        """Compute an operator of PyTorch, or else take its fault or its outputs from the recording, with no hash."""
        work = work_of(task)
        call = work.plan.recipe.foreign and work.plan.recipe.foreign.call
        updated = [part for slot in (call.updated if call else ()) for part in work.outputs[slot].ranges()]
        if recorded and is_known and not self._unknown.overlaps(updated) and self._can_run_pytorch():
            task.numbers = value_queries.numbers_of(self._trace, recorded.id)
            self._executor.compute_values(task)
            return True
        if recorded is None or not self._recall(task, recorded):
            return False
        targets = cast("list[Array]", arrays_of(self._cluster, task)[len(work.inputs) :])
        outputs = self._as_recorded()
        for slot, output in enumerate(outputs):
            self._executor.kept.keep_data(task, True, slot, output)
        self._executor.write(task, targets, outputs)
        return True

    def _host_writes(self, work: Work) -> bool:
        """Return whether the program can write the memory of the launch's device with no task."""
        return self._cluster.options.run_mode == "device" or bool(work.device.exposed)

    def _supply(self, task: Task, recorded: rows.Task | None) -> bool:
        """Write the recorded bytes into the inputs that came from the host. Return whether all inputs are known."""
        work = work_of(task)
        host_writes_device = self._host_writes(work)
        for slot, operand in enumerate(work.inputs):
            if operand is None or operand.space == "constant" or operand.size_bytes == 0:
                continue
            on_device = operand.space == "device"
            is_unknown = on_device and bool(self._unknown) and self._unknown.overlaps(operand.ranges())
            data = None
            if recorded and (host_writes_device or is_unknown or not on_device):
                data = values.recorded(self._trace, recorded, False, slot, operand)
            if data is not None:
                if not on_device and task.payload[slot].bytes_past_end(operand.size_bytes):
                    task.payload = task.payload | {slot: _scratch_place(slot)}
                target = arrays_of(self._cluster, task, writable=True)[slot]
                assert target is not None
                target[...] = data
                if on_device and not is_unknown and operand.ranges()[0] not in work.device.exposed:
                    work.device.exposed += operand.ranges()
            elif is_unknown or not on_device:
                return False
        return True

    def _compute(self, task: Task) -> None:
        work = work_of(task)
        if not (task.payload or self._unknown or work.plan.recipe.foreign or self._host_writes(work)):
            self._executor.compute_values(task)  # It needs nothing from the recording.
            return
        recorded = self._rows_of_calls.recorded_as(task)
        is_known = self._supply(task, recorded)
        if work.plan.recipe.is_pytorchs:
            is_known = self._compute_operator(task, recorded, is_known)
        else:
            if is_known and work.plan.recipe.foreign:
                is_known = (
                    recorded is not None and self._has_same_inputs(task, recorded) and self._recall(task, recorded)
                )
            if is_known:
                self._executor.compute_values(task)
        if is_known and not self._unknown:
            return
        written = [part for output in work.outputs if output.space == "device" for part in output.ranges()]
        if is_known:
            self._unknown.remove(written)
        else:
            self._unknown.add(written)
            self._executor.kept.checkpoints.active = False
