"""The end of a task: it reads its inputs and writes its outputs, or it faults."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import fault_code
from npudbg.kernels import effects
from npudbg.kernels.effects import Operand
from npudbg.kernels.media import operators as media
from npudbg.kernels.operator import KernelFault, too_large
from npudbg.kernels.tensors import Array
from npudbg.runtime.device import nonfinite
from npudbg.runtime.device.kept_values import KeptValues
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.devices import Device
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.operands import arrays_of, check_addresses, views_of
from npudbg.runtime.state.work import Work, work_of
from npudbg.trace import records


def executor_of(cluster: Cluster) -> "Executor":
    return cluster.part(Executor, cluster)


class Executor:
    """Computes the tasks of a cluster. A task's payload holds the places of its host operands, by position."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.kept = KeptValues(cluster)
        self.compute: Callable[[Task], None] = self.compute_values
        """A replay puts its own function here, which first supplies the bytes that came from the host."""
        self._computed_early: dict[int, KernelFault | None] = {}
        """The unfinished tasks that were computed at their launch, each with the fault that its end will bring."""
        self._origins = nonfinite.Origins()
        self.after_write: Callable[[Task], None] | None = None
        """Hears of each task that has written its outputs, once a stream has waited for a value in memory."""

    def take_effect(self, task: Task) -> None:
        """Give a task that has just ended its effect, or its fault."""
        if task.code:
            return
        if task.payload:
            self._cluster.observer.host_operands_reached(task)
        fault = self._computed_early.pop(task.id) if task.id in self._computed_early else self._run(task)
        if fault:
            resource = None if "on_host" in fault.details else work_of(task).plan.cost.resource
            task.code = fault_code(resource, timed_out="hangs" in fault.details)
            task.payload = fault
        elif self.after_write:
            self.after_write(task)

    def compute_at_launch(self, task: Task) -> None:
        """Compute the values now, as older traces had them. The task's time and its fault come when it runs."""
        self._computed_early[task.id] = self._run(task)
        work_of(task).idle_at = -1

    def keep_operands(self, task: Task) -> None:
        """Keep what a kernel that has just failed was given."""
        work = work_of(task)
        if work.is_kernel and not self._cluster.options.timing_only and work.plan.recipe.problem.inputs:
            with suppress(KernelFault, MemoryError):  # Its addresses may be the fault.
                check_addresses(self._cluster, work)
                views = views_of(self._cluster, work)
                self.kept.keep_operands(task, views[: len(work.inputs)])

    def _run(self, task: Task) -> KernelFault | None:
        cluster = self._cluster
        work = work_of(task)
        try:
            if work.checked_at != cluster.engine.epoch:
                check_addresses(cluster, work)
                work.checked_at = cluster.engine.epoch
            if not cluster.options.timing_only:
                self.compute(task)
            elif tiled := work.plan.recipe.tiled:
                cluster.observer.tiles_ran(task, tiled, None)
                if certain := tiled.certain_fault:
                    return KernelFault(str(certain), **certain.details)
            elif work.plan.recipe.op_type in media.ENGINE_OF:
                media.check_refusal(work.plan.recipe.problem)
            elif not task.payload:
                work.idle_at = work.checked_at  # Its repeats have nothing to do until memory is unmapped.
        except KernelFault as fault:
            return fault.with_traceback(None)
        except MemoryError:
            return too_large()
        return None

    def compute_values(self, task: Task) -> None:
        """Evaluate the task, record what a later rebuild cannot compute again, and write the outputs."""
        work = work_of(task)
        recipe = work.plan.recipe
        arrays = arrays_of(self._cluster, task)
        inputs = arrays[: len(work.inputs)]
        targets = cast("list[Array]", arrays[len(work.inputs) :])
        is_in_trace = self._record_host_inputs(task, inputs) if task.payload or work.device.exposed else True
        if task.numbers:
            self._cluster.recording.numbers(task.id, task.numbers)

        is_users = recipe.is_users
        if recipe.foreign and is_users and not work.share.computes_at_launch:
            result = self._evaluate_foreign(task, inputs, targets)
        else:
            result = effects.evaluate(recipe, inputs, targets if recipe.foreign or is_users else (), task.numbers)
        outputs, parts, magnitude, overflowed, run = result
        if recipe.tiled:
            self._cluster.observer.tiles_ran(task, recipe.tiled, run)
        if work.change_outputs:
            outputs = [output.copy() for output in outputs]
            work.change_outputs(task, outputs)
            parts = outputs
            magnitude = None if magnitude is None else effects.magnitude_of(recipe, outputs)
        if work.change_outputs or is_users:
            for slot, output in enumerate(outputs):
                self.kept.keep_data(task, True, slot, output)
        elif recipe.foreign and not effects.is_sparse_write(recipe):
            self.kept.keep_latest(task, parts)

        if magnitude is not None and not math.isfinite(magnitude):
            magnitude = math.inf if self._origins.is_origin(work, inputs, outputs) else math.nan
        self._note_results(task, inputs, outputs, overflowed if recipe.kind == "kernel" else 0)
        task.digest = effects.digest(recipe, parts)
        task.magnitude = effects.magnitude_bits(magnitude)
        self.write(task, targets, outputs, is_in_trace)

    def _evaluate_foreign(self, task: Task, inputs: list[Array | None], targets: list[Array]) -> effects.Result:
        """Evaluate a kernel whose code is not in the trace. If it crashes the process, the trace names it."""
        recording = self._cluster.recording
        recipe = work_of(task).plan.recipe
        recording.write(records.TaskInput(task.id, effects.input_digest(inputs)))
        if recipe.foreign and recipe.foreign.on_aicpu:
            return effects.evaluate(recipe, inputs, targets)
        where = recording.site(task.stack_id)
        recording.meta("in_kernel", f"the kernel {recipe.op_type} of task {task.id}, launched at {where}")
        try:
            return effects.evaluate(recipe, inputs, targets, task.numbers)
        finally:
            recording.meta("in_kernel", "")

    def _note_results(
        self, task: Task, inputs: Sequence[Array | None], outputs: Sequence[Array], overflowed: int
    ) -> None:
        if overflowed:
            stream = cast(Stream, task.stream)
            if stream.overflow_switch:
                stream.overflowed = True
        self._cluster.observer.computed(task, inputs, outputs, overflowed)

    def _record_host_inputs(self, task: Task, inputs: Sequence[Array | None]) -> bool:
        """Return whether the trace has room for all that the task reads from the host."""
        work = work_of(task)
        has_all = True
        for slot, (operand, array) in enumerate(zip(work.inputs, inputs, strict=True)):
            if operand and array is not None and _is_from_host(work, operand):
                has_all &= self.kept.keep_data(task, False, slot, array)
        return has_all

    def write(self, task: Task, targets: Sequence[Array], outputs: Sequence[Array], is_in_trace: bool = False) -> None:
        """Put a task's outputs in their places. `is_in_trace` says that the trace holds its inputs from the host."""
        work = work_of(task)
        checkpoints = self.kept.checkpoints
        is_memset = work.plan.recipe.kind == "memset"
        for operand, target, output in zip(work.outputs, targets, outputs, strict=True):
            address = operand.address or 0
            if is_memset and operand.space == "device":
                cast(Device, self._cluster.device_at(address)).memory.fill(address, target.size, output[0])
            elif target is not output:
                target[...] = output
            if checkpoints.active and operand.space == "device" and target.size:
                covers = is_memset or (is_in_trace and work.plan.name == "H2D" and operand.pitch is None)
                checkpoints.note_write(address, operand.size_bytes, task.id if covers else None)
        if checkpoints.active:
            checkpoints.after(task)


def _is_from_host(work: Work, operand: Operand) -> bool:
    """Return whether the host may have written the operand's bytes with no task."""
    if operand.space != "device":
        return operand.space != "constant"
    start = operand.address or 0
    return any(low < start + operand.size_bytes and start < high for low, high in work.device.exposed)
