"""Times a kernel by the rows that it uses, where a tensor on the device says how many those are."""

from typing import Any

import numpy as np

from npudbg.chips.chip import Chip
from npudbg.chips.cost import duration_ns
from npudbg.chips.workload import describe
from npudbg.kernels.operator import KernelFault
from npudbg.kernels.pytorch.calls import TensorArgument
from npudbg.kernels.tensors import Spec
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.operands import check_addresses, views_of
from npudbg.runtime.state.work import Plan, Work

_ARGUMENTS = ("context_lens", "group_list")


def deciding_input(plan: Plan) -> tuple[str, int] | None:
    """Return the name and the slot of the input whose values decide how much work the kernel has."""
    call = plan.recipe.foreign.call if plan.recipe.foreign else None
    for name in _ARGUMENTS:
        if call and name in call.names:
            tensor = call.named[name]
            if isinstance(tensor, TensorArgument) and tensor.input is not None:
                return name, tensor.input
    return None


def _duration_ns(chip: Chip, plan: Plan, more: dict[str, Any]) -> int:
    problem = plan.recipe.problem
    inputs: list[Spec] = [spec for spec in problem.inputs if spec]
    return duration_ns(chip, describe(plan.recipe.op_type or "", inputs, problem.outputs, {**problem.attrs, **more}))


def share_of_the_most(cluster: Cluster, work: Work, name: str, slot: int) -> float:
    """Return the share of its planned time that a starting kernel takes, given the values that it now finds."""
    try:
        check_addresses(cluster, work)
    except KernelFault:  # The task's end reports it.
        return 1
    values = np.asarray(views_of(cluster, work)[slot])
    rows = np.maximum(values[:, -1] if values.ndim == 2 else values.ravel(), 0).tolist()
    used_ns = _duration_ns(cluster.chip, work.plan, {name: rows})
    return used_ns / _duration_ns(cluster.chip, work.plan, {})
