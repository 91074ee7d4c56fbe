"""Decides where the Inf or NaN in a task's results began: in that task, or in what one of its inputs came from."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from npudbg._core.engine import Task
from npudbg.chips.families import kind_of
from npudbg.kernels.effects import Operand
from npudbg.kernels.indexing import Pick
from npudbg.kernels.tensors import Array, widened
from npudbg.runtime.checks.carriers import Carrier, Carriers, Cause, Source, Worst, worst_of
from npudbg.runtime.checks.memory import WatchedMemory
from npudbg.runtime.state.work import MASK_SUMS, SCALER, Work, work_of

_MOVING_FAMILIES = ("gather", "slice", "fill", "copy", "transpose", "layout", "cast")
_ALSO_MOVES = re.compile(r"where|select|masked_?fill|reshape|clone|scalar_tensor|sort|topk", re.IGNORECASE)
_LOGARITHM = re.compile(
    r"(^|::|_|\.|aclnn|inplace)(x?log(?!ical)|ctc_loss|a(rc)?tanh|erfinv|lgamma|digamma)", re.IGNORECASE
)
_DIVISION = re.compile(r"div|reciprocal|rsqrt|pow", re.IGNORECASE)
_PARTIAL_WRITE = re.compile(r"aten::(masked_fill|masked_scatter|fill_diagonal|tri[ul])_")
_ALARMING = (Cause.OVERFLOW, Cause.POLE, Cause.INVALID, Cause.UNMASKED, Cause.UPLOADED, Cause.ASKED_FOR)


@cache
def only_moves(op_type: str) -> bool:
    """Whether an operator puts values elsewhere, and does no arithmetic on them."""
    is_moving = kind_of(op_type).family in _MOVING_FAMILIES or bool(_ALSO_MOVES.search(op_type))
    return is_moving and not re.search("add|reduce|_bag|unpermute|finalize|_grad$", op_type, re.IGNORECASE)


def writes_a_part(work: Work) -> bool:
    """Whether a task changes some elements of its output in place, and leaves the rest as they were."""
    recipe = work.plan.recipe
    if recipe.indexing:
        return len(work.inputs) in recipe.indexing.tables
    return bool(_PARTIAL_WRITE.fullmatch(recipe.op_type or ""))


def is_alarming(source: Source) -> bool:
    return source.cause in _ALARMING


def _rank(source: Source) -> tuple[bool, bool, bool, bool, int]:
    """Order the sources that meet in one task, the one to blame first."""
    is_mask = source.cause is Cause.MASK
    return not is_alarming(source), is_mask, source.is_expected, source.first_nan is None, source.task.id


def _non_finite_arguments(work: Work) -> list[float]:
    """PyTorch's front end stores such an argument as text."""
    values = work.plan.recipe.problem.attrs.values()
    numbers = [float(value) for value in values if isinstance(value, float) or value in ("inf", "-inf", "nan")]
    return [number for number in numbers if not math.isfinite(number)]


def _address_of_worst(operand: Operand, array: Array, pick: Pick | None) -> int:
    """Return the address of an element that is NaN or +Inf, among those that the task reads."""
    is_bad = ~(widened(array) < np.inf)
    if pick is not None:
        is_picked = np.zeros(array.shape, bool)
        is_picked[pick] = True
        is_bad &= is_picked
    element = np.unravel_index(int(np.argmax(is_bad)), array.shape)
    return (operand.address or 0) + sum(int(at) * stride for at, stride in zip(element, array.strides, strict=True))


class Sources:
    """Knows the carriers of a run. `memory` is None in a replay, which judges no task of a framework."""

    def __init__(self, memory: WatchedMemory | None) -> None:
        self._memory = memory
        self.carriers = Carriers()
        self.scales_loss = False
        """True once a GradScaler is in use, which makes overflow in backward passes expected."""

    def carriers_in(self, operand: Operand | None, task_id: int) -> list[Carrier]:
        """Return the carriers within an operand, without those that an earlier allocation left at its addresses."""
        if operand is None or operand.space != "device" or not operand.address:
            return []
        found = self.carriers.within(operand.address, operand.address + operand.size_bytes)
        if found and self._memory and (owner := self._memory.owner(operand.address, task_id)):
            return [carrier for carrier in found if carrier.task_id > owner.tasks_before_alloc]
        return found

    def _was_written(self, task: Task, address: int) -> bool:
        """Whether a task has written the address since it was allocated. That is taken for true once it is freed."""
        if self._memory is None:
            return True
        owner = self._memory.owner(address, task.id)
        return owner is None or owner.free_ns is not None or self._memory.shadow.is_written(address)

    def _of_inputs(
        self, task: Task, inputs: Sequence[Array | None], picks: dict[int, Pick], count: int
    ) -> Iterator[Source]:
        """Yield the sources of the non-finite values that a task has read."""
        work = work_of(task)
        for position, (operand, array) in enumerate(zip(work.inputs, inputs, strict=True)):
            if operand is None or array is None:
                continue
            known = [carrier.source for carrier in self.carriers_in(operand, task.id)]
            if work.has_overwritten(operand):  # Its old values are gone, so the carriers must tell.
                yield from known
                if not (known or self._was_written(task, operand.address or 0) or position in picks):
                    yield Source(Cause.IGNORED, task, count)
                continue
            pick = picks.get(position)
            worst = worst_of(array if pick is None else array[pick])
            if worst is Worst.FINITE:
                continue
            if known:
                yield from known
            elif worst is Worst.NEGATIVE_INF:
                yield Source(Cause.MASK, task, count, position)
            elif operand.space != "device" or self._was_written(task, _address_of_worst(operand, array, pick)):
                yield Source(Cause.UPLOADED, task, count, position)
            else:
                yield Source(Cause.IGNORED, task, count)

    def _own_cause(self, work: Work, inputs: Sequence[Array | None], worst: Worst) -> Cause:
        """Return why a task made non-finite values from finite inputs."""
        op_type = work.plan.recipe.op_type or ""
        if writes_a_part(work) and not work.plan.recipe.indexing:
            return Cause.IGNORED  # It computes nothing, so the values were there before.
        if _LOGARITHM.search(op_type):
            return Cause.INVALID if worst is Worst.NAN else Cause.POLE
        if _DIVISION.search(op_type):
            divisor = inputs[0] if "pow" in op_type.lower() else inputs[-1]
            is_unseen = len(inputs) == 1 and ("div" in op_type.lower() or work.has_overwritten(work.inputs[0]))
            if is_unseen or (divisor is not None and not np.all(divisor)):
                return Cause.POLE
        if worst is Worst.NAN:
            return Cause.INVALID
        is_in_a_model = work.share.has_framework or work.node is not None
        may_build_a_mask = is_in_a_model and op_type in MASK_SUMS and work.forward_stack_id is None
        return Cause.MASK if worst is Worst.NEGATIVE_INF and may_build_a_mask else Cause.OVERFLOW

    def of_results(
        self, task: Task, inputs: Sequence[Array | None], picks: dict[int, Pick], worst: Worst, count: int
    ) -> Source:
        """Return the source of a task's `count` non-finite results, of which `worst` is the worst."""
        work = work_of(task)
        op_type = work.plan.recipe.op_type or ""
        candidates = list(self._of_inputs(task, inputs, picks, count))
        for number in _non_finite_arguments(work):
            candidates.append(Source(Cause.MASK if number < 0 else Cause.ASKED_FOR, task, count))
        source = min(candidates, key=_rank) if candidates else Source(self._own_cause(work, inputs, worst), task, count)
        if source.cause is Cause.MASK:
            mixes_it_in = kind_of(op_type).family in ("matmul", "convolution") or "loss" in op_type
            if worst is Worst.NAN or (worst is Worst.POSITIVE_INF and mixes_it_in):
                source = Source(Cause.UNMASKED, task, count, mask=None if source.task is task else source)
        if source.task is task and source.cause in (Cause.OVERFLOW, Cause.INVALID, Cause.UNMASKED):
            source.is_expected = self.scales_loss and (work.forward_stack_id is not None or work.node == SCALER)
        return source
