"""Streams: their lives and settings, queueing tasks on them, and waiting for them."""

from npudbg._core.engine import Flag, Launch, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.device import faults
from npudbg.runtime.device.execution import executor_of
from npudbg.runtime.ops import memory
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.cluster import Cluster
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.objects import Context, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.trace import rows

LOWEST_PRIORITY = 7
_PERSISTENT = 0x4
STOP_ON_OWN_FAILURE = "stop_on_own_failure"
"""What `stop_on_failure` meant in traces of format 1: the faults of other streams do not count."""
_SETTINGS = ("stop_on_failure", STOP_ON_OWN_FAILURE, "overflow_switch", "tag")


class _HeldStreams(set[tuple[int, int]]):
    """The device and number of each stream that the person debugging holds, even before it exists."""


def _write(me: HostThread, stream: Stream, destroyed_ns: int | None) -> None:
    row = rows.Stream(
        id=stream.id,
        device=stream.context.device.number,
        number=stream.number,
        context_id=stream.context.id,
        thread_id=stream.thread_id,
        is_default=stream.number is not None and stream.handle == 0,
        priority=stream.priority,
        stack_id=stream.stack_id,
        created_ns=stream.created_ns,
        destroyed_ns=destroyed_ns,
        process_id=me.process.id,
    )
    me.cluster.recording.write(row)


def _new(me: HostThread, context: Context, priority: int, latency_ns: int) -> Stream:
    cluster = me.cluster
    stream = Stream(cluster.recording.next_id(rows.Stream), priority, cluster.chip.limits.pending_tasks, latency_ns)
    stream.context = context
    stream.created_ns = me.clock_ns
    stream.stack_id = me.call.stack_id
    cluster.streams[stream.id] = stream
    cluster.observer.stream_opened(me, stream)
    return stream


def open_stream(me: HostThread, context: Context, priority: int, is_default: bool) -> Stream:
    cluster = me.cluster
    device = context.device
    number = device.stream_ids.take()
    if number is None:
        limit = device.stream_ids.capacity
        cluster.observer.exhausted(me, device, "streams", limit)
        why = f"all {limit:,} streams of device {device.number} are in use. Destroy some"
        raise NpuError(Code.NO_STREAM_RESOURCE, why)
    stream = context.streams[number] = _new(me, context, priority, cluster.chip.costs.submit_latency_ns)
    stream.number = number
    stream.saturates = context.share.saturates
    stream.handle = 0 if is_default else me.process.handles.add(stream)
    if context.stopped_by:
        faults.refuse_after(stream, context.stopped_by)
    if (device.number, number) in cluster.part(_HeldStreams):
        cluster.engine.hold(stream, True)
    _write(me, stream, None)
    return stream


def hold(cluster: Cluster, device: int, number: int, held: bool) -> None:
    """Keep a stream's tasks from starting while the others run on, or let them start again."""
    if held:
        cluster.part(_HeldStreams).add((device, number))
    else:
        cluster.part(_HeldStreams).discard((device, number))
    for stream in cluster.streams.values():
        if (stream.context.device.number, stream.number) == (device, number) and not stream.persistent:
            cluster.engine.hold(stream, held)


def own_stream(me: HostThread) -> Stream:
    """Return the stream of the thread's synchronous copies, which is in no order with any stream of the program."""
    context = me.require_context()
    stream = me.own_streams.get(context.device.number)
    if stream is None:
        stream = me.own_streams[context.device.number] = _new(me, context, 0, 0)
        stream.thread_id = me.id
        _write(me, stream, None)
    stream.context = context
    stream.refusal = None
    if context.device.broken_by:
        faults.refuse_after(stream, context.device.broken_by)
    return stream


def close_stream(me: HostThread, stream: Stream, wait: bool) -> None:
    cluster = me.cluster
    if wait and not stream.persistent:
        while last := stream.tail():
            cluster.gate.wait_task(me, last)
    if cluster.streams.pop(stream.id, None) is None:
        return  # Another thread was faster.
    cluster.engine.drop(stream)
    me.learn(stream.stamp())
    cluster.observer.stream_closed(stream)
    code = Code.INVALID_HANDLE if stream.handle else Code.CONTEXT_NULL
    stream.refusal = code, f"{stream} has been destroyed"
    assert stream.number is not None
    del stream.context.streams[stream.number]
    stream.context.device.stream_ids.give_back(stream.number)
    me.process.handles.remove(stream.handle)
    if stream.workspace:
        memory.give_back(me, stream.workspace)
    _write(me, stream, me.clock_ns)


def find(me: HostThread, handle: int, any_context: bool = False) -> Stream:
    """Return the stream behind a handle. The handle 0 is the current context's default stream."""
    context = me.require_context()
    if handle == 0:
        return context.default_stream
    stream = me.process.handles.get(handle, Stream)
    if stream.context is not context and not any_context:
        me.cluster.observer.wrong_context(me, stream, context)
        raise NpuError(
            Code.STREAM_CONTEXT,
            f"{stream} belongs to context {stream.context.id}, but the thread's is {context.id}. "
            "Call set_context first",
        )
    return stream


def submit(me: HostThread, stream: Stream, launch: Launch, flag: Flag | None = None, limit_ns: int = 0) -> Task:
    """Queue a task for the thread's current call."""
    if stream.persistent and stream.reap() <= 0:
        raise NpuError(Code.STREAM_TASK_FULL, f"the persistent {stream} is full")
    task = me.cluster.gate.submit(me, stream, launch, flag, limit_ns)
    if stream.capture is None:
        if me.execution:
            me.execution.add(task)
        if on_submit := getattr(task.launch, "on_submit", None):
            on_submit(task)
    return task


def submit_with(me: HostThread, stream: Stream, launch: Launch, on_host: dict[int, Place]) -> Task:
    """Queue a task with operands that the call does not wait for. `on_host` has its host operands, by position."""
    task = submit(me, stream, launch)
    task.payload = on_host
    if stream.capture is None:
        if stream.context.share.computes_at_launch:
            executor_of(me.cluster).compute_at_launch(task)
        if on_host:
            me.cluster.observer.host_operands_submitted(task)
    return task


def refuse_if_captured(stream: Stream) -> None:
    if stream.capture and not stream.capture.is_built:
        raise NpuError(Code.STREAM_CAPTURED, f"{stream} is being captured, so it runs nothing. End the capture first")


def refuse_sync_if_captured(me: HostThread, stream: Stream) -> None:
    if stream.capture:
        me.cluster.observer.waited_in_capture(me, stream, "A sync")
        refuse_if_captured(stream)


def wait_for(me: HostThread, stream: Stream, last: Task | None, deadline_ns: int = -1) -> None:
    """Block until the stream has finished `last`. With None, the stream has no work to wait for."""
    if last is None or stream.persistent:
        me.learn(stream.stamp())
    elif me.cluster.gate.wait_task(me, last, deadline_ns):
        me.learn(last.stamp())
    else:
        me.cluster.observer.wait_timed_out()
        raise NpuError(Code.STREAM_SYNC_TIMEOUT, f"{stream} had not finished when the timeout ran out")
    for hook in list(stream.context.share.after_sync.values()):
        hook(me, stream)


@operation("streams.create")
def create(me: HostThread, priority: int, flags: int) -> int:
    priority = min(max(priority, 0), LOWEST_PRIORITY)
    stream = open_stream(me, me.require_context(), priority, is_default=False)
    me.cluster.observer.created(me, stream, "stream", stream.context)
    stream.flags = flags
    if flags & _PERSISTENT:
        stream.persistent = True
        me.cluster.engine.hold(stream, True)
    return stream.handle


def create_internal(me: HostThread, priority: int) -> int:
    """Create a stream that the runtime or a framework looks after, so that it is no leak of the program."""
    handle = create(me, priority, 0)
    me.cluster.observer.taken_over(me.process.handles.get(handle, Stream))
    return handle


@operation("streams.destroy")
def destroy(me: HostThread, handle: int, force: bool) -> None:
    if handle == 0:
        raise NpuError(Code.INVALID_PARAM, "the default stream cannot be destroyed")
    stream = find(me, handle)
    refuse_if_captured(stream)
    close_stream(me, stream, wait=not force)
    me.cluster.observer.destroyed(stream)


@operation("streams.retire")
def retire(me: HostThread, handle: int) -> None:
    """Destroy a stream of the runtime's own, whatever the current context."""
    close_stream(me, me.process.handles.get(handle, Stream), wait=True)


@operation("streams.reach")
def reach(me: HostThread, stream_id: int, count: int) -> None:
    """Wait until the stream's first `count` tasks are over. No fault is reported."""
    if stream := me.cluster.streams.get(stream_id):
        waiting = stream.unfinished()[: max(count - stream.finished, 0)]
        wait_for(me, stream, waiting[-1] if waiting else None)


def reach_task(me: HostThread, task: Task) -> None:
    """Wait until the task is over, through an operation that a replay can repeat."""
    reach(me, task.stream.id, task.position + 1)


@operation("streams.abort")
def abort(me: HostThread, handle: int) -> None:
    """Drop the stream's tasks. Syncs that wait for it now fail, and later ones succeed."""
    stream = find(me, handle, any_context=True)
    waiting = [one for one in me.cluster.threads if isinstance(one.waits_for, Task) and one.waits_for.stream is stream]
    stream.aborted_calls = frozenset(thread.call.id for thread in waiting)
    me.cluster.engine.drop(stream)
    me.learn(stream.stamp())


@operation("streams.synchronize")
def synchronize(me: HostThread, handle: int, timeout_ms: int) -> None:
    stream = find(me, handle, any_context=True)
    refuse_sync_if_captured(me, stream)
    me.cluster.observer.stream_synchronizing(me, stream)
    wait_for(me, stream, stream.tail(), me.deadline(timeout_ms))
    faults.report(me, stream)


@operation("streams.is_idle")
def is_idle(me: HostThread, handle: int) -> bool:
    stream = find(me, handle, any_context=True)
    refuse_if_captured(stream)
    faults.refuse_if_stopped(me, stream.context)
    if stream.head():
        me.cluster.gate.miss(me)
        return False
    me.learn(stream.stamp())
    return True


@operation("streams.number_of")
def number_of(me: HostThread, handle: int) -> int:
    return find(me, handle, any_context=True).number or 0


@operation("streams.configure")
def configure(me: HostThread, handle: int, setting: str, value: int) -> None:
    stream = find(me, handle)
    chip = me.cluster.chip
    if setting not in _SETTINGS or (setting != "tag" and value not in (0, 1)):
        code = Code.INVALID_PARAM if setting == "overflow_switch" else Code.PARAM_INVALID
        raise NpuError(code, f"{value} is no value for a stream's {setting}")
    if setting == "stop_on_failure":
        if handle == 0 and not chip.features.default_stream_failure_mode:
            raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{chip.name} has no failure mode on the default stream")
        if stream.stop_on_failure and not value:
            raise NpuError(Code.FEATURE_NOT_SUPPORT, "a stream cannot go back from stop to continue on failure")
        if value:
            stream.context.stops_on_failure = True
    setattr(stream, "stop_on_failure" if setting == STOP_ON_OWN_FAILURE else setting, value)


def setting_of(me: HostThread, handle: int, setting: str) -> int:
    return int(getattr(find(me, handle, any_context=True), setting))


@operation("streams.set_wait_timeout")
def set_wait_timeout(me: HostThread, seconds: int) -> None:
    me.process.wait_limit_ns = seconds * 10**9


@operation("streams.set_kernel_timeout")
def set_kernel_timeout(me: HostThread, seconds: int) -> None:
    """Set how long a kernel may run. Zero, or more than the chip allows, gives the longest that it allows."""
    limits = me.cluster.chip.limits
    longest = limits.longest_kernel_timeout_s or limits.kernel_timeout_s
    me.process.kernel_limit_ns = min(seconds or longest, longest) * 10**9
