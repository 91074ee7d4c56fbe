"""The words of an `overflow` finding."""

from typing import NamedTuple

from npudbg._core.engine import Task
from npudbg.runtime.checks.accesses import name_of
from npudbg.runtime.checks.carriers import Cause, Source
from npudbg.runtime.state.findings import Findings, at
from npudbg.runtime.state.work import work_of
from npudbg.text import counted, sentence
from npudbg.trace.rows import Site

_DOES = {
    Cause.OVERFLOW: "makes Inf or NaN from finite inputs",
    Cause.POLE: "makes Inf or NaN from a zero among its inputs",
    Cause.INVALID: "makes NaN from finite inputs",
    Cause.UNMASKED: "turns the -Inf of a mask into NaN or +Inf",
    Cause.UPLOADED: "passes on Inf or NaN that no kernel computed",
    Cause.ASKED_FOR: "is given Inf or NaN as an argument",
    Cause.MASK: "makes or passes on -Inf",
}
_ADVICE = {
    Cause.OVERFLOW: "Scale its inputs down, or compute it in a wider type.",
    Cause.POLE: "Add a small epsilon, or clamp the input away from zero.",
    Cause.INVALID: "Keep its inputs within the function's domain, and do not average over nothing.",
    Cause.UNMASKED: "Leave a position of each row unmasked, or mask with the type's lowest finite value.",
    Cause.UPLOADED: "Check the weights and inputs that were uploaded: a cast to float16 makes Inf above 65,504.",
    Cause.ASKED_FOR: "Pass a finite value, or select those elements away before computing with them.",
    Cause.MASK: "Keep masks out of the weights.",
}
_ABOUT_BACKWARD = " A root or a norm has an infinite gradient at zero, though its value is finite."


class Reached(NamedTuple):
    """The place where non-finite values came to matter."""

    what: str
    stack_id: int | None
    task_id: int | None


def _first_sentence(source: Source) -> str:
    task = source.task
    work = work_of(task)
    recipe = work.plan.recipe
    does = _DOES[source.cause]
    if source.position is not None:
        does += f", from {work.operand_name(source.position)}"
    outputs = recipe.problem.outputs
    values = f"{source.count:,} of {counted(sum(spec.elements for spec in outputs), f'{outputs[0].dtype} value')}"
    if not recipe.saturates:
        return f"{name_of(task)} ({at(task.stack_id)}) {does}: {values}."
    if source.cause is Cause.OVERFLOW:
        does = "overflows on finite inputs"
    return f"{name_of(task)} ({at(task.stack_id)}) {does}, and saturation clamps {values}."


def _site(role: str, task: Task, does: str) -> Site:
    return Site(role, task.stack_id, f"{name_of(task)} {does}", task.id)


def report(findings: Findings, source: Source, reached: Reached | None = None) -> None:
    """Make a finding at the task where the values began. A source is reported once, and its line's repeats fold."""
    if source.is_reported:
        return
    source.is_reported = True
    task = source.task
    forward_stack_id = work_of(task).forward_stack_id
    finding = findings.first("overflow", task.stack_id, forward_stack_id)
    if finding is None:
        return
    summary = sentence(_first_sentence(source))
    advice = _ADVICE[source.cause]
    sites = [_site("overflow", task, "overflows" if source.cause is Cause.OVERFLOW else _DOES[source.cause])]
    if forward_stack_id:
        sites.append(Site("forward", forward_stack_id, "its forward operator runs"))
        if source.cause is Cause.POLE:
            advice += _ABOUT_BACKWARD
    if source.mask:
        sites.append(_site("mask", source.mask.task, "brings the -Inf in"))
    if source.first_nan and source.first_nan is not task:
        summary += f" It becomes NaN in {name_of(source.first_nan)} ({at(source.first_nan.stack_id)})."
        sites.append(_site("nan", source.first_nan, "makes NaN of it"))
    if reached:
        summary += f" It reaches {reached.what} at {at(reached.stack_id)}."
        sites.append(Site("reached", reached.stack_id, f"it reaches {reached.what}", reached.task_id))
    finding.tell(summary, f"{advice} `goto {task.id}` and `print` show the values.", sites, is_error=False)
