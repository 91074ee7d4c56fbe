"""Device faults: how they are recorded, what they stop, and how a later call reports them."""

import json
from functools import partial
from typing import cast

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import FATAL, Code, fault_code, meaning
from npudbg.errors import NpuError
from npudbg.kernels.operator import KernelFault
from npudbg.runtime.device.execution import executor_of
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.devices import Device
from npudbg.runtime.state.objects import Context, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.work import Fault, FaultLog, work_of
from npudbg.text import duration
from npudbg.trace import records, rows

_LONGEST_ERROR_TEXT = 1 << 16


def _write(cluster: Cluster, fault: Fault, report_call_id: int | None) -> None:
    task = fault.task
    details = json.dumps(fault.details)
    device = task.stream.context.device.number
    row = rows.Error(fault.id, task.end_ns, task.code, task.id, fault.message, details, report_call_id, device)
    cluster.recording.write(row)


def _cause_of(task: Task) -> KernelFault:
    """Return a copy of the task's cause, since the ranks of a collective share one. A task with none timed out."""
    if isinstance(task.payload, KernelFault):
        return KernelFault(str(task.payload), **task.payload.details)
    task.code = fault_code(work_of(task).plan.cost.resource, timed_out=True)
    return KernelFault(f"it timed out after {duration(task.end_ns - task.start_ns)}")


def _describe(task: Task, cause: KernelFault) -> str:
    work = work_of(task)
    message = f"{work.plan.title} failed: {cause}"
    if work.node and task.execution:
        message += f", in the node {work.node!r} of {task.execution.title}"
    elif work.node:
        message += f", in {work.node}"
    elif task.execution:
        message += f", in {task.execution.title}"
    if work.injected:
        message += f" (injected by {work.injected})"
    return message


def on_fault(cluster: Cluster, task: Task) -> None:
    """Record the fault of a task that has just failed, and stop what it stops."""
    work = work_of(task)
    stream = cast(Stream, task.stream)
    process = stream.context.share.process
    cause = _cause_of(task)
    if work.plan.recipe.foreign:
        cause.details["cause"] = str(cause)
    reporter = stream
    if task.execution and task.code not in FATAL:
        cause.details["core_code"] = int(task.code)
        task.code = Code.MODEL_EXECUTE
        reporter = task.execution.fail(task, cause)
    if work.injected:
        cause.details["injected"] = work.injected

    fault_id = cluster.recording.next_id(rows.Error)
    fault = Fault(fault_id, task, _describe(task, cause), cause.details, process.exception_callback is not None)
    _write(cluster, fault, None)
    executor_of(cluster).keep_operands(task)
    log = process.part(FaultLog)
    log.failed_tasks[stream.context.device.number, stream.number, task.hardware_id] = task
    cluster.observer.task_failed(fault)
    log.unreported.setdefault(stream.id, []).append(fault)

    if task.code in FATAL:
        _stop_device(cluster, stream.context.device, task)
    elif reporter.stop_on_failure or (reporter.context.stops_on_failure and reporter.number is not None):
        _stop_context(cluster, reporter.context, task)
    if process.exception_callback:
        process.deferred.append(partial(process.exception_callback, task))


def _stop_device(cluster: Cluster, device: Device, task: Task) -> None:
    device.broken_by = task
    for context in device.contexts.values():
        _stop_context(cluster, context, task)
    for stream in cluster.streams.values():
        if stream.context.device is device:
            cluster.engine.drop(stream)


def _stop_context(cluster: Cluster, context: Context, task: Task) -> None:
    """Drop the work of every stream of the context, and refuse more."""
    if context.stopped_by is None:
        context.stopped_by = task
        for stream in context.streams.values():
            refuse_after(stream, task)
            cluster.engine.drop(stream)


def refuse_after(stream: Stream, task: Task) -> None:
    """Make every later submission to the stream fail with the task's code."""
    stream.refusal = task.code, f"the context has stopped, because {work_of(task).plan.name} failed"


def report(me: HostThread, stream: Stream, up_to: Task | None = None) -> None:
    """Raise what a synchronising call on this stream returns, if that is not success."""
    stream.reap()
    task = stream.context.stopped_by if stream.number is not None else stream.context.device.broken_by
    if task is None and stream.fault and (up_to is None or stream.fault.id <= up_to.id):
        task = stream.fault
        stream.fault = None
    if task is not None:
        me.collected.append(task)
        raise NpuError(task.code, _report_text(me, task))
    if me.call.id in stream.aborted_calls:
        raise NpuError(Code.STREAM_ABORT, f"{stream} was aborted")


def refuse_if_stopped(me: HostThread, context: Context) -> None:
    """Raise the fault that has stopped the context, if one has."""
    if context.stopped_by:
        me.collected.append(context.stopped_by)
        raise NpuError(context.stopped_by.code, _report_text(me, context.stopped_by))


def _report_text(me: HostThread, task: Task) -> str:
    work = work_of(task)
    stream = cast(Stream, task.stream)
    name = work.node if task.execution and work.node else work.plan.name
    text = f"EZ9999: {meaning(task.code)}, device_id={stream.context.device.number}, "
    if stream.number is not None:
        text += f"stream_id={stream.number}, task_id={task.hardware_id}, "
    text += f"fault kernel_name={name}, launched at {me.cluster.recording.site(task.stack_id)}"
    for fault in reversed(me.process.part(FaultLog).unreported.get(stream.id, ())):
        if fault.task is task:
            return f"{text}. {fault.message}"
    return text


def on_error(me: HostThread, error: NpuError) -> None:
    """Note that the thread's call fails, and record which faults the program has heard of through it.

    Those are the faults with the call's code that it collected, or that stopped its context.
    """
    _note_error(me, error)
    stopped_by = (me.context.stopped_by or me.context.device.broken_by) if me.context else None
    unreported = me.process.part(FaultLog).unreported
    for task in filter(None, (*me.collected, stopped_by)):
        if task is stopped_by and task.code != error.code:
            continue
        faults = unreported.get(task.stream.id, [])
        while faults and faults[0].task.id <= task.id:
            fault = faults.pop(0)
            if fault.task.code == error.code:
                _write(me.cluster, fault, me.call.id)
    me.collected.clear()


def _note_error(me: HostThread, error: NpuError) -> None:
    """Keep the error for `get_recent_err_msg` and for the trace. A poll that found nothing is no error."""
    if error.code == Code.REPORT_TIMEOUT or me.call.idle:
        return
    me.last_error = me.process.last_error = error.code
    me.error_text = f"{me.error_text or ''}{error}\n"[-_LONGEST_ERROR_TEXT:]
    recording = me.cluster.recording
    recording.write(records.CallMessage(me.call.id, recording.name(error.message)))
