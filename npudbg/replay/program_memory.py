"""What stands in for the program's memory during a replay."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from npudbg._core.engine import Task
from npudbg._core.memory import SparseMemory
from npudbg.analysis import values
from npudbg.kernels import effects
from npudbg.kernels.operator import Foreign, KernelFault
from npudbg.kernels.tensors import Array
from npudbg.runtime.device.execution import executor_of
from npudbg.runtime.device.operands import arrays_of
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.host_memory import Place, Region
from npudbg.runtime.state.work import work_of
from npudbg.trace import rows
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace

_SCRATCH_BYTES = 1 << 36


class Addresses:
    """Maps recorded addresses to the replay's. They differ where allocations do, as in a minimised trace."""

    def __init__(self, trace: Trace) -> None:
        sql = """SELECT alloc_call_id, address, actual_bytes FROM _allocation
                 WHERE pool NOT LIKE 'in %' AND NOT (purpose = 'workspace' AND name IS NULL AND stream NOT NULL)
                 ORDER BY id DESC"""
        self._recorded: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for call_id, address, size_bytes in trace.rows(sql):
            self._recorded[call_id].append((address, size_bytes))
        self._starts: list[int] = []
        self._targets: list[tuple[int, Place]] = []
        self._scratch: dict[int, Place] = {}

    def allocated(self, call_id: int, result: int | Place) -> None:
        if self._recorded.get(call_id):
            start, size_bytes = self._recorded[call_id].pop()
            low, high = (
                bisect_right(self._starts, start - 1),
                bisect_right(self._starts, start + size_bytes - 1),
            )
            self._starts[low:high] = [start]
            self._targets[low:high] = [(size_bytes, result if isinstance(result, Place) else Place("device", result))]

    def place(self, space: str, address: int | None, position: int) -> Place:
        if address is None:
            return self._pageable(position)
        if address == 0:
            return Place("pageable", None)
        index = bisect_right(self._starts, address) - 1
        if index >= 0:
            offset, (size_bytes, base) = address - self._starts[index], self._targets[index]
            if base.space == space and (offset < size_bytes or space == "pinned"):
                return Place(
                    space,
                    (base.address or 0) + offset,
                    base.pointer + offset if base.region else 0,
                    base.region,
                )
        return Place("device", address) if space == "device" else self._pageable(position)

    def _pageable(self, position: int) -> Place:
        if position not in self._scratch:
            memory = SparseMemory(0, _SCRATCH_BYTES)
            pointer = memory.pointer
            self._scratch[position] = Place("pageable", None, pointer, Region(pointer, _SCRATCH_BYTES, memory))
        return self._scratch[position]


class HostData:
    """Gives each task the host bytes that it read in the recording.

    Where those are missing, the task's outputs and all that follows from them get no value and no hash.
    """

    def __init__(self, trace: Trace, cluster: Cluster) -> None:
        self._trace, self._cluster = trace, cluster
        self._recorded: dict[int, list[rows.Task]] = {}
        self._outputs: list[Array] | KernelFault = []
        self.kernels = [Foreign(self._as_recorded, on_aicpu) for on_aicpu in (False, True)]
        """What stands in for foreign code."""
        self._unknown = Ranges()
        executor_of(cluster).compute = self._compute

    def expect(self, call_id: int, recorded: list[rows.Task]) -> None:
        if recorded:
            self._recorded[call_id] = recorded

    def _as_recorded(self, *_: object) -> Sequence[Array]:
        if isinstance(self._outputs, KernelFault):
            raise self._outputs
        return self._outputs

    def _recall(self, task: Task, recorded: rows.Task) -> bool:
        """What a foreign kernel did in the recording holds only for the same inputs."""
        trace, work = self._trace, work_of(task)
        if not work.share.has_framework:  # There the order of launches alone decides the inputs.
            digest = effects.input_digest(arrays_of(self._cluster, task)[: len(work.inputs)])
            if trace.value("SELECT digest FROM _task_input WHERE task_id = ?", recorded.id) != digest:
                return False
        if (error := trace.error_of(recorded)) and "injected" not in trace.parse(error.details):
            details = trace.parse(error.details)
            self._outputs = KernelFault(details.pop("cause", error.message), **details)
            return True
        found = [values.recorded(trace, recorded, True, slot, operand) for slot, operand in enumerate(work.outputs)]
        self._outputs = [array for array in found if array is not None]
        return len(self._outputs) == len(found)

    def _supply(self, task: Task, recorded: rows.Task | None) -> bool:
        work = work_of(task)
        on_board = self._cluster.options.run_mode == "device" or bool(work.device.exposed)
        for slot, operand in enumerate(work.inputs):
            if operand is None or operand.space == "constant" or operand.size_bytes == 0:
                continue
            on_device = operand.space == "device"
            wanted = recorded and (on_board or not on_device)
            data = values.recorded(self._trace, recorded, False, slot, operand) if recorded and wanted else None
            if data is not None:
                target = arrays_of(self._cluster, task, writable=True)[slot]
                assert target is not None
                target[...] = data
                if on_device and operand.ranges()[0] not in work.device.exposed:
                    work.device.exposed += operand.ranges()
            elif not on_device or (self._unknown and self._unknown.overlaps(operand.ranges())):
                return False
        return True

    def _compute(self, task: Task) -> None:
        recorded = next(iter(self._recorded.get(task.call_id, [])[task.ordinal : task.ordinal + 1]), None)
        known = self._supply(task, recorded)
        if known and work_of(task).plan.recipe.foreign:
            known = recorded is not None and self._recall(task, recorded)
        if known:
            executor_of(self._cluster).compute_values(task)
        else:
            executor_of(self._cluster).checkpoints.active = False
        if self._unknown or not known:
            writes = [part for out in work_of(task).outputs if out.space == "device" for part in out.ranges()]
            (self._unknown.remove if known else self._unknown.add)(writes)
