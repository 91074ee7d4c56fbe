"""Finds attention that is given another mask than the triangle which its sparse mode stands for."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from npudbg._core.engine import Task
from npudbg.kernels.tensors import Array
from npudbg.runtime.checks.accesses import name_of, site_of
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.work import work_of

_ATTENTION = re.compile(r"npu::npu_(fusion_attention|fused_infer_attention_score\w*)|aclnnFusedInferAttention\w*")
_MODES_WITH_A_TRIANGLE = (2, 3, 4, 7, 8)
_SHAPE = (2048, 2048)
_CORNER = 384
"""How much of the mask is looked at. It holds whole tiles on the diagonal, above it and below it."""


@cache
def _triangle() -> Array:
    return ~np.tri(_CORNER, dtype=bool)


def check(task: Task, inputs: Sequence[Array | None]) -> None:
    recipe = work_of(task).plan.recipe
    attrs = recipe.problem.attrs
    mode = attrs.get("sparse_mode") or attrs.get("sparseMode")
    if mode not in _MODES_WITH_A_TRIANGLE or not _ATTENTION.fullmatch(recipe.op_type or ""):
        return
    findings = work_of(task).share.process.cluster.findings
    for slot, mask in enumerate(inputs):
        if mask is None or mask.itemsize != 1 or mask.shape[-2:] != _SHAPE or mask.size != np.prod(_SHAPE):
            continue
        wrong = np.argwhere((mask.reshape(_SHAPE)[:_CORNER, :_CORNER] != 0) != _triangle())
        if len(wrong) and (finding := findings.first("bad-mask", task.stack_id)):
            row, column = map(int, wrong[0])
            finding.tell(
                f"{name_of(task)} ({at(task.stack_id)}) has the sparse mode {mode}, but its mask, in{slot}, is "
                f"{'false' if column > row else 'true'} at [{row}, {column}]. A card gives wrong results and no error.",
                "Pass the mask that is true above the diagonal only, such as torch.ones(2048, 2048).triu(1).bool().",
                [site_of(task, False)],
            )
