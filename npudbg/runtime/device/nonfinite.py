"""Decides whether a task that wrote NaN or Inf is where they come from. `break nonfinite` stops at such tasks."""

from collections.abc import Sequence

import numpy as np

from npudbg.kernels.effects import picks_of
from npudbg.kernels.tensors import Array, widened
from npudbg.runtime.state.work import MASK_SUMS, Work


def _has(test: np.ufunc, arrays: Sequence[Array | None]) -> bool:
    return any(array is not None and array.dtype.kind not in "iub" and test(array).any() for array in arrays)


class Origins:
    """Remembers what has been seen, since the first NaN or Inf of a run is an origin even if it was uploaded."""

    def __init__(self) -> None:
        self._seen_nonfinite = False
        self._seen_nan = False

    def is_origin(self, work: Work, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> bool:
        if work.share.has_framework:
            return self._is_origin_in_framework(work, inputs, outputs)
        made_it = work.plan.recipe.kind == "kernel" and not (_has(np.isnan, inputs) or _has(np.isinf, inputs))
        is_first = not self._seen_nonfinite
        self._seen_nonfinite = True
        return made_it or is_first

    def _is_origin_in_framework(self, work: Work, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> bool:
        """Leave out the Inf that models put into masks on purpose."""
        recipe = work.plan.recipe
        picks = picks_of(recipe, inputs)
        outputs = [array[picks[at]] if at in picks else array for at, array in enumerate(outputs, len(inputs))]
        if picks and not (_has(np.isnan, outputs) or _has(np.isinf, outputs)):
            return False  # They lie in rows that the task did not touch.
        kept = work.surviving_inputs(inputs)
        has_all_inputs = len(kept) == len(inputs)
        if _has(np.isnan, outputs):
            is_first = not self._seen_nan
            self._seen_nan = True
            return is_first or (has_all_inputs and bool(kept) and not _has(np.isnan, kept))
        is_first = not self._seen_nonfinite
        self._seen_nonfinite = True
        was_asked_for = any(value in ("inf", "-inf") for value in recipe.problem.attrs.values())
        if was_asked_for or not inputs:
            return False
        if recipe.op_type in MASK_SUMS and not any(np.isposinf(widened(array)).any() for array in outputs):
            return False
        return not _has(np.isinf, kept) and (has_all_inputs or is_first)
