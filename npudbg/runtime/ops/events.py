"""Events and notifies.

A plain or `ex` event gets a new flag with each record, so a wait binds to the record before it. A
flagged event and a notify are one flag for life, which records set and resets or waits clear.
"""

from typing import TypeVar, cast

from npudbg._core.engine import Action, Flag, Status, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.device import faults
from npudbg.runtime.device.plans import control_work
from npudbg.runtime.ops import graphs, streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.devices import Device
from npudbg.runtime.state.objects import Event, Notify, Signal, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.trace import rows

S = TypeVar("S", Event, Notify)

# The flags with which an event is created.
SYNC = 0x1
_PROGRESS = 0x2
_CROSS_STREAM = 0x4
TIME_LINE = 0x8
_DEVICE_ONLY = 0x10
EXTERNAL = 0x20
_IPC = 0x40

_KINDS_AND_VERBS = {
    Action.SET: ("record", "record"),
    Action.WAIT: ("wait", "wait"),
    Action.TAKE: ("wait", "wait"),
    Action.CLEAR: ("control", "reset"),
}


def _write(me: HostThread, signal: Signal, destroyed_ns: int | None) -> None:
    row = rows.Signal(
        signal.id,
        signal.name,
        signal.flavour,
        signal.context.device.number,
        signal.context.id,
        signal.stack_id,
        signal.created_ns,
        destroyed_ns,
    )
    me.cluster.recording.write(row)


def _open(me: HostThread, kind: type[S], flavour: str, hardware_id: int | None) -> S:
    context = me.require_context()
    recording = me.cluster.recording
    noun = kind.__name__.lower()
    name = f"{noun[0]}{recording.new_id(noun)}"
    signal = kind(recording.next_id(rows.Signal), name, flavour, context, me.call.stack_id, me.clock_ns)
    signal.handle = me.process.handles.add(signal)
    signal.hardware_id = hardware_id
    context.signals[signal.id] = signal
    _write(me, signal, None)
    me.cluster.observer.created(me, signal, noun, context)
    return signal


def close_signal(me: HostThread, signal: Signal) -> None:
    """Release an event or a notify. Tasks that are queued keep its flag."""
    device = signal.context.device
    del signal.context.signals[signal.id]
    signal.context.share.process.handles.remove(signal.handle)
    if signal.hardware_id is not None:
        ids = device.notify_ids if isinstance(signal, Notify) else device.event_ids
        ids.give_back(signal.hardware_id)
    _write(me, signal, me.clock_ns)


def _destroy(me: HostThread, handle: int, signal: Signal) -> None:
    if handle != signal.handle or signal.context.share.process is not me.process:  # It was imported.
        me.process.handles.remove(handle)
        return
    close_signal(me, signal)
    me.cluster.observer.destroyed(signal)


def _uncaptured(me: HostThread, handle: int) -> Event:
    event = me.process.handles.get(handle, Event)
    if event.captured_in in me.process.captures:
        why = f"the record of the event {event.name} is part of a capture, and does not run"
        raise NpuError(Code.EVENT_CAPTURED, why)
    return event


def _submit(me: HostThread, stream: Stream, signal: Signal, action: Action, flag: Flag, limit_ns: int = 0) -> Task:
    kind, verb = _KINDS_AND_VERBS[action]
    if verb not in signal.launches:
        signal.launches[verb] = control_work(signal.context.share, kind, f"{verb} {signal.name}", action, signal)
    return streams.submit(me, stream, signal.launches[verb], flag, limit_ns)


def _take_event_id(me: HostThread, device: Device, may_block: bool) -> int:
    """Return a free hardware id. Records that have run give theirs back first."""
    lent = device.lent_event_ids
    while lent and lent[0][0].status != Status.PENDING:
        _, number = lent.popleft()
        device.event_ids.give_back(number)
    while (free := device.event_ids.take()) is None:
        for record_task, number in lent:
            if record_task.status != Status.PENDING:
                lent.remove((record_task, number))
                return number
        if not (may_block and lent):
            limit = device.event_ids.capacity
            me.cluster.observer.exhausted(me, device, "events", limit)
            why = f"all {limit:,} events of device {device.number} are in use. Destroy some"
            raise NpuError(Code.NO_EVENT_RESOURCE, why)
        me.cluster.gate.wait_any(me, [task for task, _ in lent])
    return free


def check_flag_combination(flavour: str, flags: int) -> None:
    """Refuse the flags that must stand alone. Traces of format 1 hold such events, so `create` accepts them."""
    if flags & (_DEVICE_ONLY | EXTERNAL) and (flavour == "ex" or flags not in (_DEVICE_ONLY, EXTERNAL)):
        why = f"the event flags {_DEVICE_ONLY:#x} and {EXTERNAL:#x} go with no other flag, and with no Ex event"
        raise NpuError(Code.PARAM_INVALID, why)


@operation("events.create")
def create(me: HostThread, flavour: str, flags: int) -> int:
    if flags <= 0 or flags & ~(SYNC | TIME_LINE | _PROGRESS | _CROSS_STREAM | _DEVICE_ONLY | EXTERNAL | _IPC):
        raise NpuError(Code.PARAM_INVALID, f"{flags:#x} is no combination of event flags")
    if flags & _IPC and (flavour, flags) != ("ex", _IPC):
        raise NpuError(Code.FEATURE_NOT_SUPPORT, "ACL_EVENT_IPC goes with no other flag, and only with an Ex event")
    device = me.require_context().device
    can_wait = bool(flags & ~(TIME_LINE | _PROGRESS))
    takes_id = can_wait or not me.cluster.chip.features.free_timing_events
    hardware_id = _take_event_id(me, device, may_block=False) if takes_id and flavour == "flagged" else None
    event = _open(me, Event, flavour, hardware_id)
    event.can_wait = can_wait
    event.takes_hardware_id = takes_id
    event.has_time = bool(flags & TIME_LINE)
    event.is_external = flags == EXTERNAL
    event.is_exportable = flags == _IPC
    return event.handle


def create_internal(me: HostThread, flags: int) -> int:
    """Create an `ex` event that the runtime or a framework looks after, so that it is no leak of the program."""
    handle = create(me, "ex", flags)
    me.cluster.observer.taken_over(me.process.handles.get(handle, Event))
    return handle


@operation("events.destroy")
def destroy(me: HostThread, handle: int) -> None:
    _destroy(me, handle, _uncaptured(me, handle))


@operation("events.record")
def record(me: HostThread, handle: int, stream_handle: int) -> None:
    event = me.process.handles.get(handle, Event)
    stream = streams.find(me, stream_handle)
    if stream.capture:
        _record_in_capture(me, event, stream)
        return
    event.captured_in = None
    if stream.context.share.after_sync:  # Only stream-ordered pools need to know.
        event.after = {**stream.after, stream.id: stream.submitted}
    if event.flavour == "flagged":
        event.last_record = _submit(me, stream, event, Action.SET, event.flag)
        return
    device = stream.context.device
    flag = Flag()
    if not event.takes_hardware_id:
        event.last_record = _submit(me, stream, event, Action.SET, flag)
        event.flag = flag
        return
    hardware_id = _take_event_id(me, device, may_block=True)
    try:
        event.last_record = _submit(me, stream, event, Action.SET, flag)
    except BaseException:
        device.event_ids.give_back(hardware_id)
        raise
    event.flag = flag
    device.lent_event_ids.append((event.last_record, hardware_id))


def _record_in_capture(me: HostThread, event: Event, stream: Stream) -> None:
    is_built = stream.capture is not None and stream.capture.is_built
    if event.flavour == "flagged" and (event.is_external or is_built):
        _submit(me, stream, event, Action.SET, event.flag)
        return
    if event.flavour != "ex" and not is_built:
        raise NpuError(Code.FEATURE_NOT_SUPPORT, "a capture takes only events from create_event_ex_with_flag")
    flag = Flag()
    _submit(me, stream, event, Action.SET, flag)
    event.flag = flag
    event.captured_in = stream.capture
    event.last_record = None


@operation("events.make_external")
def make_external(me: HostThread, handle: int) -> None:
    """Make the event one flag for life, which a graph shares with the streams outside it."""
    event = me.process.handles.get(handle, Event)
    event.flavour = "flagged"
    event.is_external = True


@operation("events.open_shared")
def open_shared(me: HostThread, signal_id: int) -> int:
    """Return a handle for an event or a notify that may be another process's."""
    me.require_context()
    for device in me.cluster.devices:
        for context in device.contexts.values():
            if signal_id in context.signals:
                return me.process.handles.add(context.signals[signal_id])
    raise NpuError(Code.PARAM_INVALID, "what was exported has been destroyed")


def _waitable(me: HostThread, handle: int) -> Event:
    event = me.process.handles.get(handle, Event)
    if not event.can_wait:
        raise NpuError(Code.FEATURE_NOT_SUPPORT, f"the event {event.name} was created without ACL_EVENT_SYNC")
    return event


@operation("events.wait")
def wait(me: HostThread, stream_handle: int, handle: int, limit_ns: int = 0) -> None:
    """Make the stream wait for the event. Without `limit_ns`, the process's limit holds."""
    limit_ns = limit_ns or me.process.wait_limit_ns
    event = _waitable(me, handle)
    stream = streams.find(me, stream_handle)
    if graphs.join_capture(me, stream, event):
        _submit(me, stream, event, Action.WAIT, event.flag, limit_ns)
        return
    if event.last_record is None and event.flavour != "flagged":
        if event.flavour == "plain":
            raise NpuError(Code.PARAM_INVALID, f"the event {event.name} has not been recorded yet")
        return
    event.waits[stream.id] = _submit(me, stream, event, Action.WAIT, event.flag, limit_ns)
    if event.after:
        learned = {other: max(count, stream.after.get(other, 0)) for other, count in event.after.items()}
        stream.after = {**stream.after, **learned}


@operation("events.reset")
def reset(me: HostThread, handle: int, stream_handle: int) -> None:
    event = _waitable(me, handle)
    stream = streams.find(me, stream_handle)
    if event.flavour == "ex":
        raise NpuError(Code.FEATURE_NOT_SUPPORT, "an event from create_event_ex_with_flag needs no reset")
    # What a reset does to a plain event is undefined. Here it strands no waiter.
    flag = event.flag if event.flavour == "flagged" else Flag()
    event.last_reset = _submit(me, stream, event, Action.CLEAR, flag)


@operation("events.synchronize")
def synchronize(me: HostThread, handle: int, timeout_ms: int) -> None:
    event = _uncaptured(me, handle)
    deadline_ns = me.deadline(timeout_ms)
    last = event.last_record
    if last is None:
        return
    if not me.cluster.gate.wait_task(me, last, deadline_ns):
        raise NpuError(Code.EVENT_SYNC_TIMEOUT, f"the event {event.name} was not reached before the timeout")
    me.learn(last.stamp())
    faults.report(me, cast(Stream, last.stream), up_to=last)


def _answer_poll(me: HostThread, is_done: bool, *tasks: Task) -> bool:
    """Return `is_done`. A yes orders the thread after these tasks, and a no lets time pass."""
    if is_done:
        for task in tasks:
            me.learn(task.stamp())
    else:
        me.cluster.gate.miss(me)
    return is_done


@operation("events.is_complete")
def is_complete(me: HostThread, handle: int) -> bool:
    event = _uncaptured(me, handle)
    faults.refuse_if_stopped(me, event.context)
    last = event.last_record
    if last is None:
        return _answer_poll(me, event.flavour == "ex")
    if last.status == Status.DROPPED:
        faults.report(me, cast(Stream, last.stream), up_to=last)
    is_cleared = event.flavour == "flagged" and event.last_reset is not None and not event.flag.is_set
    return _answer_poll(me, last.status != Status.PENDING and not is_cleared, last)


@operation("events.waits_are_over")
def waits_are_over(me: HostThread, handle: int) -> bool:
    event = me.process.handles.get(handle, Event)
    faults.refuse_if_stopped(me, event.context)
    waits = event.waits.values()
    return _answer_poll(me, all(task.status != Status.PENDING for task in waits), *waits)


@operation("events.timestamp_ns")
def timestamp_ns(me: HostThread, handle: int) -> int:
    event = _uncaptured(me, handle)
    if event.last_record is None:
        raise NpuError(Code.INTERNAL_ERROR, f"the event {event.name} has never been recorded")
    if not event.has_time:
        raise NpuError(Code.EVENT_TIMESTAMP_INVALID, f"the event {event.name} lacks ACL_EVENT_TIME_LINE")
    if event.last_record.status != Status.OK:
        raise NpuError(Code.EVENT_TIMESTAMP_INVALID, f"the event {event.name} has not been reached; synchronise first")
    me.learn(event.last_record.stamp())
    return event.last_record.end_ns


@operation("events.elapsed_ms")
def elapsed_ms(me: HostThread, start: int, end: int) -> float:
    never_recorded = [handle for handle in (start, end) if me.process.handles.get(handle, Event).last_record is None]
    if never_recorded:  # That error comes before any other.
        timestamp_ns(me, never_recorded[0])
    return (timestamp_ns(me, end) - timestamp_ns(me, start)) / 1e6


@operation("events.create_notify")
def create_notify(me: HostThread) -> int:
    device = me.require_context().device
    hardware_id = device.notify_ids.take()
    if hardware_id is None:
        limit = device.notify_ids.capacity
        me.cluster.observer.exhausted(me, device, "notifies", limit)
        why = f"all {limit:,} notifies of device {device.number} are in use. Destroy some"
        raise NpuError(Code.NO_NOTIFY_RESOURCE, why)
    return _open(me, Notify, "notify", hardware_id).handle


@operation("events.destroy_notify")
def destroy_notify(me: HostThread, handle: int) -> None:
    _destroy(me, handle, me.process.handles.get(handle, Notify))


@operation("events.record_notify")
def record_notify(me: HostThread, handle: int, stream_handle: int) -> None:
    notify = me.process.handles.get(handle, Notify)
    notify.last_record = _submit(me, streams.find(me, stream_handle), notify, Action.SET, notify.flag)


@operation("events.wait_notify")
def wait_notify(me: HostThread, handle: int, stream_handle: int, seconds: int) -> None:
    notify = me.process.handles.get(handle, Notify)
    _submit(me, streams.find(me, stream_handle), notify, Action.TAKE, notify.flag, seconds * 10**9)
