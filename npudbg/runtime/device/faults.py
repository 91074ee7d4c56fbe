"""Device faults: how they are recorded, what they stop, and how a later call reports them."""

import json
from dataclasses import dataclass
from functools import partial
from typing import cast

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import FATAL, Code, fault_code, meaning
from npudbg.errors import NpuError
from npudbg.kernels.operator import KernelFault
from npudbg.runtime.checks import outcomes
from npudbg.runtime.state.machine import Machine
from npudbg.runtime.state.objects import Context, HostThread, Stream
from npudbg.runtime.state.work import work_of
from npudbg.text import duration


@dataclass
class Fault:
    id: int
    task: Task
    message: str
    details: dict[str, object]
    called_back: bool

    def write(self, machine: Machine, report_call_id: int | None) -> None:
        task = self.task
        machine.recording.row(
            "_error", self.id, task.end_ns, task.code, task.id, self.message, json.dumps(self.details),
            report_call_id, task.stream.context.device.number,
        )  # fmt: skip


def on_fault(machine: Machine, task: Task) -> None:
    plan, stream = work_of(task).plan, cast(Stream, task.stream)
    cause = task.payload
    if isinstance(cause, KernelFault):
        cause = KernelFault(str(cause), **cause.details)  # The ranks of a collective share one.
    else:
        task.code = fault_code(plan.cost.resource, timed_out=True)
        cause = KernelFault(f"it timed out after {duration(task.end_ns - task.start_ns)}")
    message = f"{plan.recipe.op_type or plan.name} failed: {cause}"
    if plan.recipe.foreign:
        cause.details["cause"] = str(cause)
    if node := work_of(task).node:
        message += f", in the node {node!r}" if task.execution else f", in {node}"
    if task.execution:
        message += f" of {task.execution.title}" if node else f", in {task.execution.title}"
    if task.execution and task.code not in FATAL:
        cause.details["core_code"], task.code = int(task.code), Code.MODEL_EXECUTE
        stream = task.execution.fail(task, cause)
    if injected := work_of(task).injected:
        message += f" (injected by {injected})"
        cause.details["injected"] = injected
    fault = Fault(machine.recording.new_id("_error"), task, message, cause.details, bool(machine.exception_callback))
    fault.write(machine, None)
    machine.failed[stream.context.device.number, cast(Stream, task.stream).number, task.hardware_id] = task
    outcomes.fault(machine, fault)
    machine.unreported.setdefault(task.stream.id, []).append(fault)
    if task.code in FATAL:
        device = stream.context.device
        device.broken_by = task
        for context in device.contexts.values():
            stop(machine, context, task)
        for other in machine.streams.values():
            if other.context.device is device:
                machine.engine.drop(other)
    elif stream.stop_on_failure:
        stop(machine, stream.context, task)
    if machine.exception_callback:
        machine.gate.deferred.append(partial(machine.exception_callback, task))


def stop(machine: Machine, context: Context, task: Task) -> None:
    """Drop the work of every stream of the context, and refuse more."""
    if context.stopped_by is None:
        context.stopped_by = task
        for stream in context.streams.values():
            refuse_after(stream, task)
            machine.engine.drop(stream)


def refuse_after(stream: Stream, task: Task) -> None:
    stream.refusal = task.code, f"the context has stopped, because {work_of(task).plan.name} failed"


def report(machine: Machine, me: HostThread, stream: Stream, up_to: Task | None = None) -> None:
    """Raise what a synchronising call on this stream returns, if it is not success."""
    stream.reap()
    task = stream.context.stopped_by if stream.number is not None else stream.context.device.broken_by
    if task is None and stream.fault and (up_to is None or stream.fault.id <= up_to.id):
        task, stream.fault = stream.fault, None
    if task is None:
        if stream.aborted_at == stream.submitted:
            raise NpuError(Code.STREAM_ABORT, f"{stream} was aborted")
        return
    fault = next((f for f in reversed(machine.unreported.get(task.stream.id, ())) if f.task is task), None)
    me.collected.append(task)
    failed, name = cast(Stream, task.stream), (task.execution and work_of(task).node) or work_of(task).plan.name
    raise NpuError(
        task.code,
        f"EZ9999: {meaning(task.code)}, device_id={failed.context.device.number}, "
        + ("" if failed.number is None else f"stream_id={failed.number}, task_id={task.hardware_id}, ")
        + f"fault kernel_name={name}, launched at {machine.recording.site(task.stack_id)}"
        + (f". {fault.message}" if fault else ""),
    )


def on_error(machine: Machine, me: HostThread, error: NpuError) -> None:
    """A call fails. It reports each fault with its code that it collected, or that stopped its context."""
    machine.note_error(me, error)
    stopped_by = (me.context.stopped_by or me.context.device.broken_by) if me.context else None
    for task in filter(None, (*me.collected, stopped_by)):
        faults = machine.unreported.get(task.stream.id, [])
        while faults and faults[0].task.id <= task.id and (task.code == error.code or task is not stopped_by):
            fault = faults.pop(0)
            if fault.task.code == error.code:
                fault.write(machine, me.call.id)
    me.collected.clear()
