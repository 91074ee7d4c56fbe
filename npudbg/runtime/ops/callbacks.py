"""Host functions in stream order, and the report threads that run them."""

from collections.abc import Callable

from npudbg._core.engine import Action, Flag, Status, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.device.plans import Plans, control_work
from npudbg.runtime.ops import streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.process import WAITS_FOR_REPORT, HostThread, Process, Report


def _served_by(process: Process, thread_id: int) -> list[Stream]:
    """Return the streams of which this thread is the report thread."""
    subscribed = (stream for stream in process.cluster.streams.values() if stream.report_thread == thread_id)
    return [stream for stream in subscribed if stream.context.share.process is process]


def _wake(process: Process, thread_id: int) -> None:
    thread = process.threads.get(thread_id)
    if thread and thread.waits_for is WAITS_FOR_REPORT:
        thread.wake_now()


@operation("callbacks.subscribe")
def subscribe(me: HostThread, thread_id: int, stream_handle: int) -> None:
    stream = streams.find(me, stream_handle)
    if stream.report_thread is not None:
        raise NpuError(Code.STREAM_SUBSCRIBE, f"{stream} already has a report thread")
    if any(other.context.device is not stream.context.device for other in _served_by(me.process, thread_id)):
        raise NpuError(Code.THREAD_SUBSCRIBE, "the thread already serves a stream of another device")
    stream.report_thread = thread_id


@operation("callbacks.unsubscribe")
def unsubscribe(me: HostThread, thread_id: int, stream_handle: int) -> None:
    stream = streams.find(me, stream_handle)
    if stream.report_thread != thread_id:
        code = Code.STREAM_SUBSCRIBE if stream.report_thread is None else Code.THREAD_SUBSCRIBE
        raise NpuError(code, f"the thread is not the report thread of {stream}")
    stream.report_thread = None
    _wake(me.process, thread_id)


def _post(task: Task) -> None:
    """Hand a callback that its stream has reached to the report thread."""
    process = task.stream.context.share.process
    thread_id, function = task.payload
    if thread_id in process.threads:
        process.threads[thread_id].reports.append((task, function))
        _wake(process, thread_id)


@operation("callbacks.launch")
def launch(me: HostThread, stream_handle: int, blocking: bool) -> Task:
    """Queue a callback that does nothing until `attach` gives it a function."""
    stream = streams.find(me, stream_handle)
    if stream.report_thread is None:
        raise NpuError(Code.STREAM_NO_CB_REG, f"{stream} has no report thread. Call subscribe_report first")
    return launch_on(me, stream_handle, blocking, stream.report_thread)


@operation("callbacks.launch_on")
def launch_on(me: HostThread, stream_handle: int, blocking: bool, thread_id: int) -> Task:
    """Queue a callback for this thread to run, whether or not it is subscribed to the stream."""
    stream = streams.find(me, stream_handle)
    name = "blocking callback" if blocking else "callback"
    launches = me.cluster.part(Plans).launches
    if name not in launches:
        launches[name] = control_work(stream.context.share, "callback", name, Action.WAIT if blocking else Action.RUN)
        if blocking:
            launches[name].on_start = _post
        else:
            launches[name].on_end = _post
    task = streams.submit(me, stream, launches[name], Flag() if blocking else None)
    task.payload = thread_id, None
    return task


def attach(task: Task, function: Callable[[], object]) -> None:
    """Give a queued callback the program's function. No trace holds the function, so this is no operation."""
    thread_id, _ = task.payload
    task.payload = thread_id, function


def collect(me: HostThread, timeout_ms: int) -> list[Report]:
    """Wait for callbacks that are due on this thread. The caller runs each, and then `finish` if it blocks."""
    if timeout_ms == 0 or timeout_ms < -1:
        raise NpuError(Code.INVALID_PARAM, f"the timeout is {timeout_ms} ms. It must be positive, or -1 for ever")
    gate = me.cluster.gate
    deadline_ns = me.deadline(timeout_ms)
    if not me.reports and not _served_by(me.process, me.id):
        me.call.idle = True
        gate.miss(me)
        raise NpuError(Code.THREAD_SUBSCRIBE, "the thread is subscribed to no stream")
    while not me.reports:
        if not _served_by(me.process, me.id) or not gate.wait(me, WAITS_FOR_REPORT, deadline_ns, idle=True):
            me.call.idle = True
            raise NpuError(Code.REPORT_TIMEOUT, "no callback came")
    return take(me, tuple(task.stream.id for task, _ in me.reports))


@operation("callbacks.take")
def take(me: HostThread, stream_ids: tuple[int, ...]) -> list[Report]:
    """Take one callback of each of these streams. Under another schedule, a replay has to wait for them."""
    taken = []
    for stream_id in stream_ids:
        while not (due := [report for report in me.reports if report[0].stream.id == stream_id]):
            me.cluster.gate.wait(me, WAITS_FOR_REPORT)
        task, _ = due[0]
        me.reports.remove(due[0])
        me.learn(task.stamp())
        taken.append(due[0])
    return taken


@operation("callbacks.finish")
def finish(me: HostThread, stream_id: int) -> None:
    """Let a stream go on that a blocking callback held."""
    stream = me.cluster.streams.get(stream_id)
    task = stream.head() if stream else None
    if task and task.flag and task.status == Status.PENDING and task.launch.on_start:
        me.cluster.engine.set_flag(task.flag, seen=me.seen)
