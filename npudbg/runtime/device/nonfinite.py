"""Whether a task that wrote NaN or Inf is where they come from, and so stops `break nonfinite`."""

import re
from collections.abc import Sequence

import numpy as np

from npudbg.kernels.tensors import Array, widened
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.work import Work

_MASK_SUMS = ("aten::add", "aten::add_", "aten::sub", "aten::sub_", "aten::_to_copy", "aten::copy_")
"""Masks of the lowest finite value are summed and cast, and are meant to come out as -Inf."""
_HAS_POLES = re.compile(r"(::|_)(log|div|reciprocal|rsqrt|ctc_loss)")


def _has(test: np.ufunc, arrays: Sequence[Array | None]) -> bool:
    return any(array is not None and array.dtype.kind not in "iub" and test(array).any() for array in arrays)


def is_suspect(work: Work, outputs: Sequence[Array]) -> bool:
    """Frameworks take the logarithm of 0 and divide by it on purpose, and then select. Only a NaN from that is news."""
    return not _HAS_POLES.search(work.plan.recipe.op_type or "") or _has(np.isnan, outputs)


def is_first(machine: Machine, work: Work, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> bool:
    is_kernel = work.plan.recipe.kind == "kernel"
    if work.device.has_framework:
        return _is_first_in_framework(machine, work, inputs, outputs)
    is_own = is_kernel and not (_has(np.isnan, inputs) or _has(np.isinf, inputs))
    seen, machine.seen_nonfinite = machine.seen_nonfinite, True
    return is_own or not seen


def _is_first_in_framework(
    machine: Machine, work: Work, inputs: Sequence[Array | None], outputs: Sequence[Array]
) -> bool:
    """Models put Inf into masks on purpose. And an operator that works in place has lost its input by now."""
    recipe, written = work.plan.recipe, {operand.address for operand in work.outputs}
    kept = [
        array for operand, array in zip(work.inputs, inputs, strict=True) if operand and operand.address not in written
    ]
    is_whole = len(kept) == len(inputs)
    if _has(np.isnan, outputs):
        seen, machine.seen_nan = machine.seen_nan, True
        return not seen or (is_whole and bool(kept) and not _has(np.isnan, kept))
    seen, machine.seen_nonfinite = machine.seen_nonfinite, True
    if {"inf", "-inf"} & {v for v in recipe.problem.attrs.values() if isinstance(v, str)} or not inputs:
        return False
    if recipe.op_type in _MASK_SUMS and not any(np.isposinf(widened(array)).any() for array in outputs):
        return False
    return not _has(np.isinf, kept) and (is_whole or not seen)
