"""Findings for what tasks did: overflows, faults, and faults that the program never heard of."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code, meaning
from npudbg.kernels.tensors import Array
from npudbg.runtime.checks.accesses import name_of, stream_of
from npudbg.runtime.state.findings import at
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.work import work_of
from npudbg.text import counted, sentence
from npudbg.trace.rows import Site

if TYPE_CHECKING:
    from npudbg.runtime.device.faults import Fault


def overflow(machine: Machine, task: Task, inputs: Sequence[Array | None], count: int) -> None:
    """`count` values came out as Inf or NaN. Clamped ones look finite, so what follows from them is left out."""
    recipe, findings = work_of(task).plan.recipe, machine.findings
    if not findings.enabled or machine.first_clamped_at not in (None, task.stack_id):
        return
    if any(isinstance(value, float) and not math.isfinite(value) for value in recipe.problem.attrs.values()):
        return
    if work_of(task).device.has_framework:
        if any(machine.computed.values()):
            return  # It may have read what a failed task never wrote.
        if machine.scales_loss and work_of(task).forward_stack_id:
            return
        in_place = {operand.address for operand in work_of(task).outputs}
        inputs = [a for one, a in zip(work_of(task).inputs, inputs, strict=True) if one and one.address not in in_place]
    if not all(array is None or np.isfinite(array).all() for array in inputs):
        return
    if recipe.saturates:
        machine.first_clamped_at = task.stack_id
    if finding := findings.first("overflow", task.stack_id):
        output = recipe.problem.outputs[0]
        values = (
            f"{count:,} of {counted(sum(spec.elements for spec in recipe.problem.outputs), f'{output.dtype} value')}"
        )
        what = f"overflows on finite inputs, and saturation clamps {values}" if recipe.saturates else ""
        finding.tell(
            sentence(
                f"{name_of(task)} ({at(task.stack_id)}) {what or f'makes Inf or NaN from finite inputs: {values}'}."
            ),
            f"Scale its inputs down, or compute it in a wider type. `goto {task.id}` and `print` show the values.",
            [Site("overflow", task.stack_id, f"{name_of(task)} overflows", task.id)],
            is_error=False,
        )


def _fault_site(task: Task) -> Site:
    return Site("fault", task.stack_id, f"{name_of(task)} fails with {int(task.code)}", task.id)


def fault(machine: Machine, failed: "Fault") -> None:
    """An injected fault is the user's wish, and a remote one only follows from another, so they only warn."""
    task, injected = failed.task, "injected" in failed.details
    if machine.blamed_task is task and "address" in failed.details:
        return
    kind = "out-of-bounds" if {"valid", "overrun"} & set(failed.details) else "device-fault"
    kind = "pipe-hazard" if "hangs" in failed.details else kind
    if finding := machine.findings.first(kind, task.stack_id, task.code):
        finding.tell(
            sentence(
                f"{failed.message}. Launched at {at(task.stack_id)}, it gives {task.code} ({meaning(task.code)})."
            ),
            "`npudbg dump` shows who wrote the bad index."
            if "valid" in failed.details
            else "`npudbg dump` has the details.",
            [_fault_site(task)],
            not injected and task.code != Code.SUSPECT_REMOTE_ERROR,
        )


def unseen_faults(machine: Machine) -> None:
    for failed in [failed for faults in machine.unreported.values() for failed in faults[:1]]:
        task, stream = failed.task, stream_of(failed.task)
        if stream and not failed.called_back and (finding := machine.findings.first("unseen-error", task.stack_id)):
            finding.tell(
                sentence(
                    f"{name_of(task)} ({at(task.stack_id)}) failed with {task.code} ({meaning(task.code)}), and the "
                    "program never saw that code, because it never synchronised the stream afterwards."
                ),
                f"Synchronise {stream.full_name} before using its results or ending, and check the return code.",
                [_fault_site(task)],
            )
