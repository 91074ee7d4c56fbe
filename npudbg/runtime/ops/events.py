"""Events and notifies.

A plain or `ex` event gets a new flag with each record, so a wait binds to the record before it. A
flagged event and a notify are one flag for life, which records set and resets or waits clear.
"""

from typing import TypeVar

from npudbg._core.engine import Action, Flag, Status, Task
from npudbg._core.ids import IdPool
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.checks import calls
from npudbg.runtime.device import faults
from npudbg.runtime.ops import streams
from npudbg.runtime.state import capture
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import Device, Event, HostThread, Notify, Signal, Stream
from npudbg.runtime.state.work import control_work

S = TypeVar("S", Event, Notify)

SYNC, TIME_LINE = 0x1, 0x8
_PROGRESS, _DEVICE_ONLY, _EXTERNAL, _IPC = 0x2, 0x10, 0x20, 0x40
_TASKS = {
    Action.SET: ("record", "record"),
    Action.WAIT: ("wait", "wait"),
    Action.TAKE: ("wait", "wait"),
    Action.CLEAR: ("control", "reset"),
}


def _write(machine: Machine, signal: Signal, destroyed_ns: int | None) -> None:
    context = signal.context
    machine.recording.row(
        "_signal", signal.id, signal.name, signal.flavour, context.device.number, context.id, signal.stack_id,
        signal.created_ns, destroyed_ns,
    )  # fmt: skip


def _open(machine: Machine, me: HostThread, kind: type[S], flavour: str, hardware_id: int | None) -> S:
    context, letter = machine.context_of(me), kind.__name__[0].lower()
    name = f"{letter}{machine.recording.new_id(kind.__name__)}"
    signal = kind(machine.recording.new_id("_signal"), name, flavour, context, me.call.stack_id, me.clock_ns)
    signal.handle, signal.hardware_id = machine.handles.add(signal), hardware_id
    context.signals[signal.id] = signal
    _write(machine, signal, None)
    machine.leaks.opened(signal, me, kind.__name__.lower(), context)
    return signal


def _ids_of(signal: Signal) -> IdPool:
    device = signal.context.device
    return device.notify_ids if isinstance(signal, Notify) else device.event_ids


def close_signal(machine: Machine, me: HostThread, signal: Signal) -> None:
    """Tasks that are queued keep its flag."""
    del signal.context.signals[signal.id]
    machine.handles.remove(signal.handle)
    if signal.hardware_id is not None:
        _ids_of(signal).give_back(signal.hardware_id)
    _write(machine, signal, me.clock_ns)


def _destroy(machine: Machine, me: HostThread, signal: Signal) -> None:
    close_signal(machine, me, signal)
    machine.leaks.closed(signal)


def _uncaptured(machine: Machine, handle: int) -> Event:
    event = machine.handles.get(handle, Event)
    if event.captured_in in machine.captures:
        raise NpuError(
            Code.EVENT_CAPTURED, f"the record of the event {event.name} is part of a capture, and does not run"
        )
    return event


def _submit(
    machine: Machine,
    me: HostThread,
    stream: Stream,
    signal: Signal,
    action: Action,
    flag: Flag,
    limit_ns: int = 0,
) -> Task:
    kind, verb = _TASKS[action]
    if verb not in signal.launches:
        name = f"{verb} {signal.name}"
        signal.launches[verb] = control_work(machine, signal.context.device, kind, name, action, signal)
    return streams.submit(machine, me, stream, signal.launches[verb], flag, limit_ns)


def _take_event_id(machine: Machine, me: HostThread, device: Device, may_block: bool) -> int:
    """Records that have run give their ids back."""
    lent = device.lent_event_ids
    while lent and lent[0][0].status != Status.PENDING:
        device.event_ids.give_back(lent.popleft()[1])
    while (number := device.event_ids.take()) is None:
        done = next((entry for entry in lent if entry[0].status != Status.PENDING), None)
        if done:
            lent.remove(done)
            return done[1]
        if not (may_block and lent):
            calls.exhausted(machine, me, device, "events", device.event_ids.capacity)
            raise NpuError(
                Code.NO_EVENT_RESOURCE,
                f"all {device.event_ids.capacity:,} events of device {device.number} are in use. Destroy some",
            )
        machine.gate.wait_any(me, [task for task, _ in lent])
    return number


@operation("events.create")
def create(machine: Machine, me: HostThread, flavour: str, flags: int) -> int:
    if flags <= 0 or flags & ~(SYNC | TIME_LINE | _PROGRESS | _DEVICE_ONLY | _EXTERNAL | _IPC):
        raise NpuError(Code.PARAM_INVALID, f"{flags:#x} is no combination of event flags")
    if flags & _IPC:
        raise NpuError(Code.FEATURE_NOT_SUPPORT, "npudbg does not support events with ACL_EVENT_IPC")
    device = machine.context_of(me).device
    number = _take_event_id(machine, me, device, may_block=False) if flavour == "flagged" else None
    event = _open(machine, me, Event, flavour, number)
    event.can_wait, event.has_time = bool(flags & ~(TIME_LINE | _PROGRESS)), bool(flags & TIME_LINE)
    return event.handle


@operation("events.destroy")
def destroy(machine: Machine, me: HostThread, handle: int) -> None:
    _destroy(machine, me, _uncaptured(machine, handle))


@operation("events.record")
def record(machine: Machine, me: HostThread, handle: int, stream_handle: int) -> None:
    event, stream = machine.handles.get(handle, Event), streams.find(machine, me, stream_handle)
    if stream.capture:
        if event.flavour != "ex":
            raise NpuError(Code.FEATURE_NOT_SUPPORT, "a capture takes only events from create_event_ex_with_flag")
        flag = Flag()
        _submit(machine, me, stream, event, Action.SET, flag)
        event.flag, event.captured_in, event.last_record = flag, stream.capture, None
        return
    event.captured_in = None
    if stream.context.device.after_sync:  # Only stream-ordered pools ask.
        event.after = {**stream.after, stream.id: stream.submitted}
    if event.flavour == "flagged":
        event.last_record = _submit(machine, me, stream, event, Action.SET, event.flag)
        return
    device, flag = stream.context.device, Flag()
    number = _take_event_id(machine, me, device, may_block=True)
    try:
        event.last_record = _submit(machine, me, stream, event, Action.SET, flag)
    except BaseException:
        device.event_ids.give_back(number)
        raise
    event.flag = flag
    device.lent_event_ids.append((event.last_record, number))


def _waitable(machine: Machine, handle: int) -> Event:
    event = machine.handles.get(handle, Event)
    if not event.can_wait:
        raise NpuError(Code.FEATURE_NOT_SUPPORT, f"the event {event.name} was created without ACL_EVENT_SYNC")
    return event


@operation("events.wait")
def wait(machine: Machine, me: HostThread, stream_handle: int, handle: int) -> None:
    event, stream = _waitable(machine, handle), streams.find(machine, me, stream_handle)
    if capture.joins(machine, stream, event):
        _submit(machine, me, stream, event, Action.WAIT, event.flag, machine.wait_limit_ns)
        return
    if event.last_record is None and event.flavour != "flagged":
        if event.flavour == "plain":
            raise NpuError(Code.PARAM_INVALID, f"the event {event.name} has not been recorded yet")
        return
    task = _submit(machine, me, stream, event, Action.WAIT, event.flag, machine.wait_limit_ns)
    event.waits[stream.id] = task
    if event.after:
        stream.after = {**stream.after, **{i: max(n, stream.after.get(i, 0)) for i, n in event.after.items()}}


@operation("events.reset")
def reset(machine: Machine, me: HostThread, handle: int, stream_handle: int) -> None:
    event, stream = _waitable(machine, handle), streams.find(machine, me, stream_handle)
    if event.flavour == "ex":
        raise NpuError(Code.FEATURE_NOT_SUPPORT, "an event from create_event_ex_with_flag needs no reset")
    # What a reset does to a plain event is undefined. Here it strands no waiter.
    flag = event.flag if event.flavour == "flagged" else Flag()
    event.last_reset = _submit(machine, me, stream, event, Action.CLEAR, flag)


@operation("events.synchronize")
def synchronize(machine: Machine, me: HostThread, handle: int, timeout_ms: int) -> None:
    event, deadline_ns = _uncaptured(machine, handle), me.deadline(timeout_ms)
    last = event.last_record
    if last is None:
        return
    if not machine.gate.wait_task(me, last, deadline_ns):
        raise NpuError(Code.EVENT_SYNC_TIMEOUT, f"the event {event.name} was not reached before the timeout")
    me.learn(last.stamp())
    assert isinstance(last.stream, Stream)
    faults.report(machine, me, last.stream, up_to=last)


def _polled(machine: Machine, me: HostThread, done: bool, *tasks: Task) -> bool:
    for task in tasks if done else ():
        me.learn(task.stamp())
    if not done:
        machine.gate.miss(me)
    return done


@operation("events.is_complete")
def is_complete(machine: Machine, me: HostThread, handle: int) -> bool:
    event = _uncaptured(machine, handle)
    last, cleared = event.last_record, event.last_reset
    if last is None:
        return _polled(machine, me, event.flavour == "ex")
    if last.status == Status.DROPPED:
        assert isinstance(last.stream, Stream)
        faults.report(machine, me, last.stream, up_to=last)
    is_cleared = event.flavour == "flagged" and cleared is not None and not event.flag.is_set
    return _polled(machine, me, last.status != Status.PENDING and not is_cleared, last)


@operation("events.waits_are_over")
def waits_are_over(machine: Machine, me: HostThread, handle: int) -> bool:
    waits = machine.handles.get(handle, Event).waits.values()
    return _polled(machine, me, all(task.status != Status.PENDING for task in waits), *waits)


@operation("events.timestamp_ns")
def timestamp_ns(machine: Machine, me: HostThread, handle: int) -> int:
    event = _uncaptured(machine, handle)
    if event.last_record is None:
        raise NpuError(Code.INTERNAL_ERROR, f"the event {event.name} has never been recorded")
    if not event.has_time:
        raise NpuError(Code.EVENT_TIMESTAMP_INVALID, f"the event {event.name} lacks ACL_EVENT_TIME_LINE")
    if event.last_record.status != Status.OK:
        raise NpuError(Code.EVENT_TIMESTAMP_INVALID, f"the event {event.name} has not been reached; synchronise first")
    me.learn(event.last_record.stamp())
    return event.last_record.end_ns


@operation("events.elapsed_ms")
def elapsed_ms(machine: Machine, me: HostThread, start: int, end: int) -> float:
    never = [handle for handle in (start, end) if machine.handles.get(handle, Event).last_record is None]
    if never:
        timestamp_ns(machine, me, never[0])
    return (timestamp_ns(machine, me, end) - timestamp_ns(machine, me, start)) / 1e6


@operation("events.create_notify")
def create_notify(machine: Machine, me: HostThread) -> int:
    device = machine.context_of(me).device
    number = device.notify_ids.take()
    if number is None:
        calls.exhausted(machine, me, device, "notifies", device.notify_ids.capacity)
        raise NpuError(
            Code.NO_NOTIFY_RESOURCE,
            f"all {device.notify_ids.capacity:,} notifies of device {device.number} are in use. Destroy some",
        )
    return _open(machine, me, Notify, "notify", number).handle


@operation("events.destroy_notify")
def destroy_notify(machine: Machine, me: HostThread, handle: int) -> None:
    _destroy(machine, me, machine.handles.get(handle, Notify))


@operation("events.record_notify")
def record_notify(machine: Machine, me: HostThread, handle: int, stream_handle: int) -> None:
    notify, stream = machine.handles.get(handle, Notify), streams.find(machine, me, stream_handle)
    notify.last_record = _submit(machine, me, stream, notify, Action.SET, notify.flag)


@operation("events.wait_notify")
def wait_notify(machine: Machine, me: HostThread, handle: int, stream_handle: int, seconds: int) -> None:
    notify, stream = machine.handles.get(handle, Notify), streams.find(machine, me, stream_handle)
    _submit(machine, me, stream, notify, Action.TAKE, notify.flag, seconds * 10**9)
