"""Decides which bytes of a run go into its trace, within the data budget.

The trace needs all that running a task again cannot give: what came from the host, and what a user's own kernel wrote.
Checkpoints only shorten a rebuild. A framework's run also keeps its latest outputs and its faults' operands, which can
then be shown at once and without the framework.
"""

from collections.abc import Sequence

from npudbg._core.engine import Task
from npudbg._core.latest import Latest
from npudbg.kernels.effects import raw_bytes
from npudbg.kernels.pytorch import foreign
from npudbg.kernels.tensors import Array
from npudbg.runtime.device.checkpoints import Checkpoints
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.work import work_of
from npudbg.trace import records

_LATEST_OUTPUT_BYTES = 96 << 20
_MOST_LATEST = 4096
_MOST_PAST_BUDGET = 100_000
_FAULTS_KEPT = 8
_TASKS_PER_LOOK = 1024
_BYTES_OF_A_FAULT = 256 << 20


class KeptValues:
    def __init__(self, cluster: Cluster) -> None:
        self._recording = cluster.recording
        self.checkpoints = Checkpoints(cluster)
        self._outputs = Latest(0, 0)
        self._past_budget = Latest(0, 0)
        """The latest of the data for which the budget had no room."""
        self._missed_bytes = 0
        """How much of that there has been since a checkpoint was last asked for."""
        self._faults = 0
        self._next_look_at = 0
        """The task at which PyTorch's settings are noted again, since a program may change them."""

    def prepare_for_training(self) -> None:
        """Set parts of the budget aside, so that the last steps are kept however much data comes before them."""
        recording = self._recording
        if recording.keeps_data and not self._outputs.room_bytes:
            budget_bytes = recording.data_left
            self._outputs = Latest(min(_LATEST_OUTPUT_BYTES, budget_bytes // 4), _MOST_LATEST)
            self._past_budget = Latest(budget_bytes // 16, _MOST_PAST_BUDGET)
            recording.data_left -= self._outputs.room_bytes + self._past_budget.room_bytes
            self.checkpoints.prepare_for_training(budget_bytes // 8)

    def _write(self, task_id: int, is_output: bool, slot: int, data: memoryview, budgeted: bool) -> bool:
        pieces = self._recording.pieces(data, budgeted)
        for piece, blob_id in enumerate(pieces or ()):
            self._recording.write(records.TaskData(task_id, is_output, slot, piece, blob_id))
        return pieces is not None

    def keep_data(self, task: Task, is_output: bool, slot: int, array: Array) -> bool:
        """Keep bytes that no rebuild could compute. Return whether they are in the trace for good."""
        while self._recording.data_left < array.nbytes and self.checkpoints.give_room():
            pass
        data = raw_bytes(array)
        if self._write(task.id, is_output, slot, data, budgeted=True):
            return True
        if self._past_budget.room_bytes:
            self._past_budget.add((task.id, is_output, slot), data)
            self._missed_bytes += array.nbytes
            if self._missed_bytes > self._past_budget.room_bytes // 2:
                self._missed_bytes = 0
                self.checkpoints.is_wanted = True
        return False

    def keep_latest(self, task: Task, outputs: Sequence[Array]) -> None:
        """Hold on to a task's outputs, which must be flat, until later ones take their room."""
        latest = self._outputs
        if task.id >= self._next_look_at:
            self._next_look_at = task.id + _TASKS_PER_LOOK
            for key, value in foreign.facts().items():
                self._recording.meta(key, value)
        for slot, output in enumerate(outputs):
            if output.nbytes <= latest.room_bytes // 4:
                latest.add((task.id, True, slot), output)

    def keep_operands(self, task: Task, inputs: Sequence[Array | None]) -> None:
        """Keep the inputs of a failed task whatever the budget says, the smallest first."""
        self._faults += 1
        is_at_risk = work_of(task).plan.recipe.is_pytorchs or self._recording.has_left_data_out
        room_bytes = _BYTES_OF_A_FAULT if is_at_risk and self._faults <= _FAULTS_KEPT else 0
        arrays = {slot: array for slot, array in enumerate(inputs) if array is not None}
        for slot, array in sorted(arrays.items(), key=lambda item: item[1].nbytes):
            room_bytes -= array.nbytes
            if room_bytes > 0:
                self._write(task.id, False, slot, raw_bytes(array), budgeted=False)

    def write_latest(self) -> None:
        """Write what has only been held so far. The run is over."""
        for latest in (self._past_budget, self._outputs):
            while latest:
                (task_id, is_output, slot), data = latest.pop()
                self._write(task_id, is_output, slot, memoryview(data), budgeted=False)
