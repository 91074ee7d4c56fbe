"""Follows Inf and NaN from the task where they begin, and reports those that matter.

An overflow is reported at once. Other values are followed through the tasks that pass them on, since programs make
them on purpose and then select them away. They are reported when they reach a model's weights, its output or the host.
A NaN or an infinite gradient is also reported at the end of the run, unless the last task that read it dropped it.
"""

from collections.abc import Sequence

import numpy as np

from npudbg._core.engine import Task
from npudbg.kernels.effects import Operand, is_sparse_write, picks_of
from npudbg.kernels.tensors import FLOATS, NUMPY_TYPES, Array, float_limits
from npudbg.runtime.checks.carriers import Carrier, Cause, Source, Worst, worst_of
from npudbg.runtime.checks.memory import WatchedMemory
from npudbg.runtime.checks.overflow_findings import Reached, report
from npudbg.runtime.checks.overflow_sources import Sources, is_alarming, only_moves, writes_a_part
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.work import Work, work_of

_MOST_UNSETTLED = 10_000


def _matters(source: Source) -> bool:
    """Whether a source's values are a mistake where the program sees them."""
    if source.is_expected or not is_alarming(source):
        return False
    if source.cause is Cause.ASKED_FOR:  # Inf is a fair distance to a node that cannot be reached.
        return source.was_computed_with and source.first_nan is not None
    return source.was_computed_with or source.cause is not Cause.UPLOADED  # An upload may just come back.


def _is_dense(operand: Operand) -> bool:
    return operand.size_bytes <= operand.spec.size_bytes


def _worst_in_copy(carrier: Carrier, operand: Operand, data: Array) -> Worst:
    """Classify the carrier's values among the bytes that a copy reads."""
    dtype = NUMPY_TYPES[carrier.dtype]
    address = operand.address or 0
    data = data.ravel().view(np.uint8)
    if operand.pitch is None:
        start = max(carrier.start, address)
        data = data[start + -start % dtype.itemsize - address : carrier.stop - address]
    return worst_of(data[: len(data) - len(data) % dtype.itemsize].view(dtype))


class Overflows:
    def __init__(self, cluster: Cluster, memory: WatchedMemory | None = None) -> None:
        self._findings = cluster.findings
        self._judges_frameworks = memory is not None
        self.sources = Sources(memory)
        self._carriers = self.sources.carriers
        self._unsettled: dict[Source, None] = {}
        """The sources that are reported at the end of the run, unless a task drops their values before."""
        self._has_reached_the_host = False
        """Whether reported values have been downloaded. Those that are uploaded later are taken for the same."""
        self._first_clamped_at: int | None = None
        """The stack of the first clamped overflow. Clamped values look finite, so later lines are left out."""

    def check(self, task: Task, inputs: Sequence[Array | None], outputs: Sequence[Array], count: int) -> None:
        """Judge a task of which `count` values came out as Inf or NaN, or were clamped."""
        work = work_of(task)
        if not (count or self._carriers or work.change_outputs):
            return
        if work.share.has_framework and not self._judges_frameworks:
            return
        if work.change_outputs:
            for operand in work.outputs:
                self._leave(operand, Source(Cause.IGNORED, task, count), task)
        elif work.plan.recipe.kind == "copy":
            self._copied(task, inputs[0])
        elif count:
            self._not_finite(task, inputs, outputs, count)
        else:
            self._stayed_finite(task)

    def _leave(self, operand: Operand, source: Source | None, task: Task) -> None:
        """Note what a task has left in an output: values from a source, or finite ones."""
        start = operand.address
        if not start or operand.space != "device":
            return
        stop = start + operand.size_bytes
        if source:
            self._carriers.overwrite(start, stop, Carrier(start, stop, operand.spec.dtype, source, task.id))
        elif self._carriers.within(start, stop):
            may_survive_in_gaps = not _is_dense(operand) and self.sources.carriers_in(operand, task.id)
            if not may_survive_in_gaps:
                self._carriers.overwrite(start, stop)

    def _stayed_finite(self, task: Task) -> None:
        work = work_of(task)
        if self._unsettled:
            self._settle_dropped(task, work)
        if is_sparse_write(work.plan.recipe):  # Its other rows were not looked at.
            return
        for operand in work.outputs:
            self._leave(operand, None, task)

    def _settle_dropped(self, task: Task, work: Work) -> None:
        """Forgive the values that a task read and did not pass on. A test for NaN, or an argmax over it, drops none."""
        types = [operand.spec.dtype for operand in work.outputs]
        gives_floats = any(dtype in FLOATS for dtype in types)
        for operand in work.operands if writes_a_part(work) else work.inputs:
            for carrier in self.sources.carriers_in(operand, task.id):
                if gives_floats or (carrier.source.first_nan is None and "bool" not in types):
                    self._unsettled.pop(carrier.source, None)

    def _copied(self, task: Task, data: Array | None) -> None:
        work = work_of(task)
        origin, target = work.inputs[0], work.outputs[0]
        carriers = self.sources.carriers_in(origin, task.id)
        self._leave(target, None, task)
        if origin is None or data is None:
            return
        for carrier in carriers:
            if target.space == "device":
                self._carry_over(carrier, origin, target, task)
            elif _worst_in_copy(carrier, origin, data) is Worst.FINITE:
                self._unsettled.pop(carrier.source, None)
            elif _matters(carrier.source):
                report(self._findings, carrier.source, Reached("the host", task.stack_id, task.id))
                self._has_reached_the_host = True

    def _carry_over(self, carrier: Carrier, origin: Operand, target: Operand, task: Task) -> None:
        start = target.address or 0
        stop = start + target.size_bytes
        if origin.pitch is None:
            shift = start - (origin.address or 0)
            start = max(start, carrier.start + shift)
            stop = min(stop, carrier.stop + shift)
        self._carriers.overwrite(start, stop, Carrier(start, stop, carrier.dtype, carrier.source, task.id))

    def _not_finite(self, task: Task, inputs: Sequence[Array | None], outputs: Sequence[Array], count: int) -> None:
        work = work_of(task)
        recipe = work.plan.recipe
        picks = picks_of(recipe, inputs)
        results = []
        for position, array in enumerate(outputs, len(inputs)):
            is_clamped = recipe.saturates and array.dtype.name in FLOATS
            largest = float_limits(array.dtype.name)[0] if is_clamped else np.inf
            results.append(worst_of(array[picks[position]] if position in picks else array, largest))
        worst = max(results)
        if worst is Worst.FINITE and writes_a_part(work):  # The values lie in rows that it did not touch.
            if not (recipe.saturates or self.sources.carriers_in(work.outputs[0], task.id)):
                self._leave(work.outputs[0], Source(Cause.IGNORED, task, count), task)
            return
        # Saturation turns NaN into 0, which leaves no trace in the results.
        source = self.sources.of_results(task, inputs, picks, worst or Worst.NAN, count)
        if source.cause is Cause.UPLOADED and self._has_reached_the_host:
            source.is_reported = True
        if recipe.saturates:
            self._clamped(task, source)
            return
        for operand, result in zip(work.outputs, results, strict=True):
            self._leave(operand, source if result else None, task)
        self._passed_on(task, source, results)

    def _clamped(self, task: Task, source: Source) -> None:
        """Clamped values cannot be followed, so they are reported where they begin."""
        is_wanted = source.cause is Cause.ASKED_FOR or source.is_expected or not is_alarming(source)
        if not is_wanted and self._first_clamped_at in (None, task.stack_id):
            self._first_clamped_at = task.stack_id
            report(self._findings, source)

    def _passed_on(self, task: Task, source: Source, results: list[Worst]) -> None:
        """Judge a source whose values a task has just written. `results` has the worst value of each output."""
        work = work_of(task)
        recipe = work.plan.recipe
        if source.is_reported or source.cause is Cause.IGNORED:
            return
        computes = not only_moves(recipe.op_type or "")
        source.was_computed_with |= computes
        if Worst.NAN in results and source.first_nan is None:
            source.first_nan = task
        weights = recipe.foreign.weights if recipe.foreign else ()
        if any(results[slot] for slot in weights) and (computes or _matters(source)):
            report(self._findings, source, Reached("the weights", task.stack_id, task.id))
        elif _matters(source):
            is_lone_operator = not work.share.has_framework and task.execution is None
            is_a_gradient = work_of(source.task).forward_stack_id is not None
            is_due_at_the_end = Worst.NAN in results or is_a_gradient or task.execution is not None
            if source.cause is Cause.OVERFLOW or (is_lone_operator and source.cause in (Cause.POLE, Cause.INVALID)):
                report(self._findings, source)
            elif is_due_at_the_end and len(self._unsettled) < _MOST_UNSETTLED:
                self._unsettled[source] = None

    def model_returned(self, name: str, output: Operand, stack_id: int, next_task_id: int) -> None:
        """Judge an output of a framework's model. A part of a larger result may be its finite part, and is left."""
        start = output.address or 0
        for carrier in self.sources.carriers_in(output, next_task_id):
            is_inside = start <= carrier.start and carrier.stop <= start + output.size_bytes
            if is_inside and _is_dense(output) and _matters(carrier.source):
                report(self._findings, carrier.source, Reached(f"the output of {name}", stack_id, None))

    def run_ended(self) -> None:
        for source in self._unsettled:
            report(self._findings, source)
