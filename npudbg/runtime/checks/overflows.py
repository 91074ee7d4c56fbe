"""Findings for kernels that make Inf or NaN from finite inputs."""

import math
from collections.abc import Sequence

import numpy as np

from npudbg._core.engine import Task
from npudbg.kernels.tensors import Array
from npudbg.runtime.checks.accesses import name_of
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.work import work_of
from npudbg.text import counted, sentence
from npudbg.trace.rows import Site


class Overflows:
    def __init__(self, cluster: Cluster) -> None:
        self._findings = cluster.findings
        self.scales_loss = False
        """True once a GradScaler is in use, which makes overflow in backward passes expected."""
        self._first_clamped_at: int | None = None
        """The stack of the first clamped overflow. Clamped values look finite, so later lines are left out."""

    def check(self, task: Task, inputs: Sequence[Array | None], count: int) -> None:
        """Judge a task of which `count` values came out as Inf or NaN."""
        work = work_of(task)
        recipe = work.plan.recipe
        if self._first_clamped_at not in (None, task.stack_id):
            return
        if any(isinstance(value, float) and not math.isfinite(value) for value in recipe.problem.attrs.values()):
            return
        if work.share.has_framework:
            if self.scales_loss and work.forward_stack_id:
                return
            inputs = work.surviving_inputs(inputs)
        if not all(array is None or np.isfinite(array).all() for array in inputs):
            return
        if recipe.saturates:
            self._first_clamped_at = task.stack_id
        self._tell(task, count)

    def _tell(self, task: Task, count: int) -> None:
        finding = self._findings.first("overflow", task.stack_id)
        if finding is None:
            return
        recipe = work_of(task).plan.recipe
        outputs = recipe.problem.outputs
        values = f"{count:,} of {counted(sum(spec.elements for spec in outputs), f'{outputs[0].dtype} value')}"
        if recipe.saturates:
            what = f"overflows on finite inputs, and saturation clamps {values}"
        else:
            what = f"makes Inf or NaN from finite inputs: {values}"
        finding.tell(
            sentence(f"{name_of(task)} ({at(task.stack_id)}) {what}."),
            f"Scale its inputs down, or compute it in a wider type. `goto {task.id}` and `print` show the values.",
            [Site("overflow", task.stack_id, f"{name_of(task)} overflows", task.id)],
            is_error=False,
        )
