"""Streams: their lives, their settings, and waiting for them."""

from npudbg._core.engine import Flag, Launch, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.checks import calls
from npudbg.runtime.device import faults
from npudbg.runtime.ops import memory
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import Context, HostThread, Stream

LOWEST_PRIORITY = 7
_PERSISTENT = 0x4
_SETTINGS = ("stop_on_failure", "overflow_switch", "tag")


def _write(machine: Machine, stream: Stream, destroyed_ns: int | None) -> None:
    context = stream.context
    machine.recording.row(
        "_stream", stream.id, context.device.number, stream.number, context.id, stream.thread_id,
        stream.number is not None and stream.handle == 0, stream.priority, stream.stack_id, stream.created_ns,
        destroyed_ns,
    )  # fmt: skip


def _new(machine: Machine, me: HostThread, context: Context, priority: int, latency_ns: int) -> Stream:
    stream = Stream(machine.recording.new_id("_stream"), priority, machine.chip.limits.pending_tasks, latency_ns)
    stream.context, stream.created_ns, stream.stack_id = context, me.clock_ns, me.call.stack_id
    machine.streams[stream.id] = stream
    if machine.memory_checks:
        machine.memory_checks.stream_opened(me, stream)
    return stream


def open_stream(machine: Machine, me: HostThread, context: Context, priority: int, is_default: bool) -> Stream:
    ids = context.device.stream_ids
    number = ids.take()
    if number is None:
        calls.exhausted(machine, me, context.device, "streams", ids.capacity)
        raise NpuError(
            Code.NO_STREAM_RESOURCE,
            f"all {ids.capacity:,} streams of device {context.device.number} are in use. Destroy some",
        )
    stream = context.streams[number] = _new(machine, me, context, priority, machine.chip.costs.submit_latency_ns)
    stream.number, stream.saturates = number, context.device.saturates
    stream.handle = 0 if is_default else machine.handles.add(stream)
    if context.stopped_by:
        faults.refuse_after(stream, context.stopped_by)
    if (context.device.number, number) in machine.held:
        machine.engine.hold(stream, True)
    _write(machine, stream, None)
    return stream


def hold(machine: Machine, device: int, number: int, held: bool) -> None:
    """Keep a stream's tasks from starting while the others run on, or let them start again."""
    (machine.held.add if held else machine.held.discard)((device, number))
    for stream in machine.streams.values():
        if (stream.context.device.number, stream.number) == (device, number) and not stream.persistent:
            machine.engine.hold(stream, held)


def own_stream(machine: Machine, me: HostThread) -> Stream:
    """Where the thread's synchronous copies run: in no order with any stream of the program."""
    context = machine.context_of(me)
    stream = me.own_streams.get(context.device.number)
    if stream is None:
        stream = me.own_streams[context.device.number] = _new(machine, me, context, 0, 0)
        stream.thread_id = me.id
        _write(machine, stream, None)
    stream.context, stream.refusal = context, None
    if context.device.broken_by:
        faults.refuse_after(stream, context.device.broken_by)
    return stream


def close_stream(machine: Machine, me: HostThread, stream: Stream, wait: bool) -> None:
    if wait and not stream.persistent:
        while last := stream.tail():
            machine.gate.wait_task(me, last)
    if machine.streams.pop(stream.id, None) is None:
        return  # Another thread was faster.
    machine.engine.drop(stream)
    me.learn(stream.stamp())
    if machine.memory_checks:
        machine.memory_checks.stream_closed(stream)
    gone = Code.INVALID_HANDLE if stream.handle else Code.CONTEXT_NULL
    stream.refusal = gone, f"{stream} has been destroyed"
    assert stream.number is not None
    del stream.context.streams[stream.number]
    stream.context.device.stream_ids.give_back(stream.number)
    machine.handles.remove(stream.handle)
    if stream.workspace:
        memory.give_back(machine, me, stream.workspace)
    _write(machine, stream, me.clock_ns)


def find(machine: Machine, me: HostThread, handle: int, any_context: bool = False) -> Stream:
    """The stream behind a handle; 0 is the current context's default stream."""
    context = machine.context_of(me)
    if handle == 0:
        return context.default_stream
    stream = machine.handles.get(handle, Stream)
    if stream.context is not context and not any_context:
        calls.wrong_context(machine, me, stream, context)
        raise NpuError(
            Code.STREAM_CONTEXT,
            f"{stream} belongs to context {stream.context.id}, but the thread's is {context.id}. "
            "Call set_context first",
        )
    return stream


def submit(
    machine: Machine,
    me: HostThread,
    stream: Stream,
    launch: Launch,
    flag: Flag | None = None,
    limit_ns: int = 0,
) -> Task:
    if stream.persistent and stream.reap() <= 0:
        raise NpuError(Code.STREAM_TASK_FULL, f"the persistent {stream} is full")
    task = machine.gate.submit(me, stream, launch, flag, limit_ns)
    if stream.capture is None:
        if me.execution:
            me.execution.add(task)
        if on_submit := getattr(task.launch, "on_submit", None):
            on_submit(task)
    return task


def submit_with(machine: Machine, me: HostThread, stream: Stream, launch: Launch, on_host: dict[int, Place]) -> Task:
    """For a task that runs behind the call's back. `on_host` has its host operands, by position."""
    task = submit(machine, me, stream, launch)
    task.payload = on_host
    if stream.context.device.has_framework and not stream.capture:
        machine.compute_at_launch(task)
    if on_host and machine.memory_checks and not stream.capture:
        machine.memory_checks.flights.submitted(task)
    return task


def refuse_if_captured(stream: Stream) -> None:
    if stream.capture:
        raise NpuError(Code.STREAM_CAPTURED, f"{stream} is being captured, so it runs nothing. End the capture first")


def wait_for(machine: Machine, me: HostThread, stream: Stream, last: Task | None, deadline_ns: int) -> None:
    if last and not stream.persistent and not machine.gate.wait_task(me, last, deadline_ns):
        machine.has_timed_out = True
        raise NpuError(Code.STREAM_SYNC_TIMEOUT, f"{stream} had not finished when the timeout ran out")
    me.learn((stream if last is None or stream.persistent else last).stamp())
    for hook in list(stream.context.device.after_sync.values()):
        hook(me, stream)


@operation("streams.create")
def create(machine: Machine, me: HostThread, priority: int, flags: int) -> int:
    priority = min(max(priority, 0), LOWEST_PRIORITY)
    stream = open_stream(machine, me, machine.context_of(me), priority, is_default=False)
    machine.leaks.opened(stream, me, "stream", stream.context)
    if flags & _PERSISTENT:
        stream.persistent = True
        machine.engine.hold(stream, True)
    return stream.handle


@operation("streams.destroy")
def destroy(machine: Machine, me: HostThread, handle: int, force: bool) -> None:
    if handle == 0:
        raise NpuError(Code.INVALID_PARAM, "the default stream cannot be destroyed")
    stream = find(machine, me, handle)
    refuse_if_captured(stream)
    close_stream(machine, me, stream, wait=not force)
    machine.leaks.closed(stream)


@operation("streams.retire")
def retire(machine: Machine, me: HostThread, handle: int) -> None:
    """Destroy a stream of the runtime's own, whatever the current context."""
    close_stream(machine, me, machine.handles.get(handle, Stream), wait=True)


@operation("streams.reach")
def reach(machine: Machine, me: HostThread, stream_id: int, count: int) -> None:
    """Wait until the stream's first `count` tasks are over. It reports no fault."""
    if stream := machine.streams.get(stream_id):
        waiting = stream.unfinished()[: max(count - stream.finished, 0)]
        wait_for(machine, me, stream, waiting[-1] if waiting else None, -1)


@operation("streams.abort")
def abort(machine: Machine, me: HostThread, handle: int) -> None:
    stream = find(machine, me, handle, any_context=True)
    stream.aborted_at = stream.submitted
    machine.engine.drop(stream)
    me.learn(stream.stamp())


@operation("streams.synchronize")
def synchronize(machine: Machine, me: HostThread, handle: int, timeout_ms: int) -> None:
    stream = find(machine, me, handle, any_context=True)
    refuse_if_captured(stream)
    if machine.memory_checks:
        machine.memory_checks.syncs.append((machine.engine.task_count, stream, me.call.stack_id))
    wait_for(machine, me, stream, stream.tail(), me.deadline(timeout_ms))
    faults.report(machine, me, stream)


@operation("streams.is_idle")
def is_idle(machine: Machine, me: HostThread, handle: int) -> bool:
    stream = find(machine, me, handle, any_context=True)
    refuse_if_captured(stream)
    if stream.head():
        machine.gate.miss(me)
        return False
    me.learn(stream.stamp())
    return True


@operation("streams.number_of")
def number_of(machine: Machine, me: HostThread, handle: int) -> int:
    return find(machine, me, handle, any_context=True).number or 0


@operation("streams.configure")
def configure(machine: Machine, me: HostThread, handle: int, setting: str, value: int) -> None:
    stream = find(machine, me, handle)
    if setting not in _SETTINGS or (setting != "tag" and value not in (0, 1)):
        raise NpuError(Code.PARAM_INVALID, f"{value} is no value for a stream's {setting}")
    if setting == "stop_on_failure":
        if handle == 0 and not machine.chip.features.default_stream_failure_mode:
            raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{machine.chip.name} has no failure mode on the default stream")
        if stream.stop_on_failure and not value:
            raise NpuError(Code.FEATURE_NOT_SUPPORT, "a stream cannot go back from stop to continue on failure")
    setattr(stream, setting, value)


def setting_of(machine: Machine, me: HostThread, handle: int, setting: str) -> int:
    return int(getattr(find(machine, me, handle, any_context=True), setting))


@operation("streams.set_wait_timeout")
def set_wait_timeout(machine: Machine, me: HostThread, seconds: int) -> None:
    machine.wait_limit_ns = seconds * 10**9


@operation("streams.set_kernel_timeout")
def set_kernel_timeout(machine: Machine, me: HostThread, seconds: int) -> None:
    longest = machine.chip.limits.kernel_timeout_s
    machine.gate.kernel_limit_ns = min(seconds or longest, longest) * 10**9
