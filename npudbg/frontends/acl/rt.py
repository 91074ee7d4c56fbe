"""`acl.rt`: devices, contexts, streams, events, memory and callbacks. Also the memory of `acl.media`."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.table import Body, Table, lookup, state
from npudbg.runtime.host.entries import Entry, Style
from npudbg.runtime.ops import callbacks, copies, devices, events, memory, streams
from npudbg.runtime.state.objects import Event, Notify, Stream
from npudbg.runtime.state.process import HostThread, Report
from npudbg.settings.visible_devices import VARIABLE

_NO_VALUE = 0xFFFFFFFF
_STREAM_ATTRIBUTES = {
    1: ("failureMode", "stop_on_failure"),
    2: ("overflowSwitch", "overflow_switch"),
    3: ("userCustomTag", "tag"),
}
_DDR_ATTRIBUTES = (0, 2, 3, 6, 7)
_HBM_ATTRIBUTES = (1, 4, 5, 8, 9)


def _with(body: Body, *last: object) -> Body:
    """Return the operation with its last arguments fixed."""
    return lambda me, *first: body(me, *first, *last)


def _located(body: Body, *positions: int) -> Body:
    """Return the operation for raw pointers at these positions."""

    def translated(me: HostThread, *arguments: Any) -> object:
        return body(me, *[me.process.locate(a) if i in positions else a for i, a in enumerate(arguments)])

    return translated


def _status(body: Body, when_done: int, otherwise: int) -> Body:
    """Return the poll with the numbers that this call has for its two answers."""
    return lambda me, handle: when_done if body(me, handle) else otherwise


def _device_count(me: HostThread) -> int:
    if not me.process.visible:
        raise NpuError(Code.NO_DEVICE, f"{VARIABLE} leaves no device")
    return len(me.process.visible)


def _device_info(me: HostThread, number: int, attribute: int) -> int:
    me.process.share(number)
    chip = me.cluster.chip
    values = {1: chip.cores.aicpu, 101: chip.cores.cube, 102: chip.cores.cube, 201: chip.cores.vector}
    values |= {204: chip.buffers.ub_bytes, 301: chip.memory.size_bytes, 302: chip.memory.l2_bytes}
    if attribute not in values:
        raise NpuError(Code.INVALID_PARAM, f"npudbg does not support the device attribute {attribute}")
    return values[attribute]


def _utilization(me: HostThread, number: int) -> dict[str, int]:
    """Return the percentage of each kind of core that is busy now; -1 where the chip has none, and for memory."""
    device = me.process.share(number).device
    rates = {}
    for name in ("cube", "vector", "aicpu"):
        cores = device.resources.get(name)
        rates[f"{name}_utilization"] = 100 * (cores.capacity - cores.free) // cores.capacity if cores else -1
    return rates | {"memory_utilization": -1, "utilization_extend": 0}


def _set_saturation(me: HostThread, mode: int) -> None:
    if mode not in (0, 1):
        raise NpuError(Code.INVALID_PARAM, f"{mode} is no overflow mode")
    devices.set_saturation(me, mode == 0)


def _stream_attribute(attribute: int) -> tuple[str, str]:
    if attribute not in _STREAM_ATTRIBUTES:
        raise NpuError(Code.INVALID_PARAM, f"{attribute} is no stream attribute")
    return _STREAM_ATTRIBUTES[attribute]


def _set_attribute(me: HostThread, stream: int, attribute: int, values: object) -> None:
    key, setting = _stream_attribute(attribute)
    if not isinstance(values, dict) or not isinstance(values.get(key), int):
        raise TypeError(f"acl.rt.set_stream_attribute args parse failed: expected {{{key!r}: int}}")
    streams.configure(me, stream, setting, values[key])


def _get_attribute(me: HostThread, stream: int, attribute: int) -> dict[str, int]:
    key, setting = _stream_attribute(attribute)
    return {key: streams.setting_of(me, stream, setting)}


def _abort(me: HostThread, handle: int) -> None:
    streams.find(me, handle)  # Only a stream of the current context can be aborted.
    streams.abort(me, handle)


def _create_event(flavour: str) -> Body:
    def create(me: HostThread, flags: int) -> int:
        events.check_flag_combination(flavour, flags)
        return events.create(me, flavour, flags)

    return create


def _older_event(me: HostThread, handle: int) -> Event:
    """Return the event for one of the two older queries, which do not know Ex events."""
    event = me.process.handles.get(handle, Event)
    if event.flavour == "ex":
        raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{event.name} is an Ex event. Ask with query_event_status")
    return event


def _query_event(me: HostThread, handle: int) -> bool:
    """Return whether the event is complete. Unlike for query_event_status, one that was never recorded is."""
    event = _older_event(me, handle)
    if event.last_record is None and not event.context.stopped_by:
        return True
    return events.is_complete(me, handle)


def _query_waits(me: HostThread, handle: int) -> bool:
    _older_event(me, handle)
    return events.waits_are_over(me, handle)


def _memory_info(me: HostThread, attribute: int) -> tuple[int, int]:
    if attribute not in _DDR_ATTRIBUTES + _HBM_ATTRIBUTES:
        raise NpuError(Code.INVALID_PARAM, f"{attribute} is no memory attribute")
    found = memory.usage(me)
    return (0, 0) if attribute in _DDR_ATTRIBUTES and me.cluster.chip.memory.kind == "HBM" else found


def _enable_peer(me: HostThread, peer: int, flags: int) -> None:
    if flags:
        raise NpuError(Code.INVALID_PARAM, "the flags of peer access must be 0")
    devices.set_peer_access(me, peer, True)


def _thread_id(me: HostThread, os_id: int) -> int:
    """Return a thread's logical id. A number that belongs to no live thread gets a negative one of its own."""
    known = state(me).thread_ids
    live = next((thread.id for thread in me.process.threads.values() if os_id in thread.os_ids), None)
    if live is not None:
        known[os_id] = live
    return known.setdefault(os_id, -1 - len(known))


def _by_thread(body: Body) -> Body:
    return lambda me, os_id, stream: body(me, _thread_id(me, os_id), stream)


def _call_and_print_errors(function: Callable[[], object]) -> None:
    try:
        function()
    except Exception:  # As in pyACL, it does not reach the caller.
        traceback.print_exc()


def _launch_callback(me: HostThread, function: object, argument: object, block_type: int, stream: int) -> None:
    if not callable(function):
        raise TypeError("acl.rt.launch_callback args parse failed: the callback is not callable")
    if block_type not in (0, 1):
        raise NpuError(Code.INVALID_PARAM, f"{block_type} is no block type")
    callbacks.attach(callbacks.launch(me, stream, block_type == 1), partial(function, argument))


_callback_returned = Entry("(callback returned)", callbacks.finish, "local", Style.CODE)


def _run_reports(reports: list[Report]) -> None:
    for task, function in reports:
        try:
            if function:
                _call_and_print_errors(function)
        finally:
            if task.flag:
                _callback_returned(task.stream.id)


def _process_report(me: HostThread, timeout_ms: int) -> None:
    me.call.after = partial(_run_reports, callbacks.collect(me, timeout_ms))


@dataclass
class ExceptionInfo:
    noun = "exception info"
    task_id: int
    stream_id: int
    thread_id: int
    device_id: int
    error_code: int


def _set_exception_callback(me: HostThread, function: object = None) -> None:
    if function is not None and not callable(function):
        raise TypeError("acl.rt.set_exception_info_callback args parse failed: the callback is not callable")

    def tell(task: Task) -> None:
        stream = cast(Stream, task.stream)
        thread = cast(HostThread, task.thread)
        number = _NO_VALUE if stream.number is None else stream.number
        info = ExceptionInfo(task.hardware_id, number, thread.os_ids[1] or 0, stream.context.share.number, task.code)
        _call_and_print_errors(partial(cast(Body, function), state(me).handles.add(info)))

    me.process.exception_callback = None if function is None else tell


def _last_error(me: HostThread, level: int, clear: bool) -> int:
    if level != 0:
        return Code.INVALID_PARAM.value
    code = me.last_error
    if clear:
        me.last_error = 0
    return code


RT = Table("acl.rt")
RT.code("set_device", "i", devices.set_device, "create")
RT.code("reset_device", "i", _with(devices.reset_device, False), "create")
RT.code("reset_device_force", "i", _with(devices.reset_device, True), "create")
RT.values("get_device", "", lambda me: devices.current_context(me).share.number)
RT.values("get_device_count", "", _device_count, "local")
RT.values("get_run_mode", "", lambda me: int(me.cluster.options.run_mode == "host"), "local")
RT.code("synchronize_device", "", _with(devices.synchronize, -1))
RT.code("synchronize_device_with_timeout", "i", devices.synchronize)
RT.values("query_device_status", "i", lambda me, number: int(me.process.share(number).device.broken_by is not None))
RT.values("get_device_info", "Ki", _device_info)
RT.values("get_device_utilization_rate", "i", _utilization, fallback={})
RT.values("device_get_stream_priority_range", "", lambda *_: (streams.LOWEST_PRIORITY, 0), "local")
RT.code("set_device_sat_mode", "i", _set_saturation)
RT.values("get_device_sat_mode", "", lambda me: int(not devices.current_context(me).share.saturates))
RT.values("create_context", "i", devices.create_context, "create")
RT.code("destroy_context", "K", devices.destroy_context, "create")
RT.code("set_context", "K", devices.set_context)
RT.values("get_context", "", lambda me: devices.current_context(me).handle)

RT.values("create_stream", "", _with(streams.create, 0, 0), "create")
RT.values("create_stream_with_config", "qK", streams.create, "create")
RT.code("destroy_stream", "K", _with(streams.destroy, False), "create")
RT.code("destroy_stream_force", "K", _with(streams.destroy, True), "create")
RT.code("stream_abort", "K", _abort)
RT.code("synchronize_stream", "K", _with(streams.synchronize, -1))
RT.code("synchronize_stream_with_timeout", "Ki", streams.synchronize)
RT.values("stream_query", "K", _status(streams.is_idle, 0, 1))
RT.values("stream_get_id", "K", streams.number_of)
RT.code("set_stream_failure_mode", "KK", lambda me, s, on: streams.configure(me, s, "stop_on_failure", on))
RT.code(
    "set_stream_overflow_switch",
    "KK",
    lambda me, s, on: streams.configure(me, s, "overflow_switch", on),
)
RT.values("get_stream_overflow_switch", "K", _with(streams.setting_of, "overflow_switch"))
RT.code("set_stream_attribute", "KiO", _set_attribute)
RT.values("get_stream_attribute", "Ki", _get_attribute, fallback={})
RT.code("set_op_wait_timeout", "I", streams.set_wait_timeout)
RT.code("set_op_execute_timeout", "I", streams.set_kernel_timeout)
RT.code("get_overflow_status", "KKK", _located(copies.read_overflow_status, 0), "launch")
RT.code("reset_overflow_status", "K", copies.reset_overflow_status, "launch")

RT.values("create_event", "", _with(events.create, "plain", events.SYNC | events.TIME_LINE), "create")
RT.values("create_event_with_flag", "I", _create_event("flagged"), "create")
RT.values("create_event_ex_with_flag", "I", _create_event("ex"), "create")
RT.code("destroy_event", "K", events.destroy)
RT.code("record_event", "KK", events.record, "launch")
RT.code("reset_event", "KK", events.reset, "launch")
RT.code("stream_wait_event", "KK", events.wait, "launch")
RT.code("synchronize_event", "K", _with(events.synchronize, -1))
RT.code("synchronize_event_with_timeout", "Ki", events.synchronize)
RT.values("query_event", "K", _status(_query_event, 0, 1))
RT.values("query_event_status", "K", _status(events.is_complete, 1, 0))
RT.values("query_event_wait_status", "K", _status(_query_waits, 0, 1))
RT.values("event_elapsed_time", "KK", events.elapsed_ms, fallback=0.0)
RT.values("event_get_timestamp", "K", lambda me, event: events.timestamp_ns(me, event) // 1000)
RT.values("create_notify", "K", lambda me, _: events.create_notify(me), "create")
RT.code("record_notify", "KK", events.record_notify, "launch")
RT.code("wait_and_reset_notify", "KKI", events.wait_notify, "launch")
RT.code("destroy_notify", "K", events.destroy_notify)
RT.values("get_notify_id", "K", lambda me, notify: me.process.handles.get(notify, Notify).hardware_id)

RT.values("malloc malloc_cached", "Ki", _with(memory.allocate, True), "create")
RT.values("malloc_align32", "Ki", _with(memory.allocate, False), "create")
RT.values("malloc_host", "K", lambda me, size: memory.allocate_pinned(me, size).pointer, "create")
RT.code("free", "K", _located(_with(memory.free, None, True), 0), "launch")
RT.code("free_host", "K", _located(memory.free_pinned, 0), "launch")
RT.code("memcpy", "KKKKi", _located(_with(copies.copy, None), 0, 2))
RT.code("memcpy_async", "KKKKiK", _located(copies.copy, 0, 2), "launch")
RT.code("memcpy2d", "KKKKKKi", _located(_with(copies.copy_2d, None), 0, 2))
RT.code("memcpy2d_async", "KKKKKKiK", _located(copies.copy_2d, 0, 2), "launch")
RT.code("memset", "KKqK", _located(_with(copies.memset, None), 0))
RT.code("memset_async", "KKqKK", _located(copies.memset, 0), "launch")
RT.code("mem_flush mem_invalidate", "KK", _located(memory.maintain_cache, 0))
RT.values("get_mem_info", "i", _memory_info, fallback=(0, 0))
RT.values(
    "device_can_access_peer", "ii", lambda me, one, other: int(me.process.share(one) is not me.process.share(other))
)
RT.code("device_enable_peer_access", "iK", _enable_peer)
RT.code("device_disable_peer_access", "i", _with(devices.set_peer_access, False))

RT.code("subscribe_report", "KK", _by_thread(callbacks.subscribe))
RT.code("unsubscribe_report", "KK", _by_thread(callbacks.unsubscribe))
RT.code("process_report", "i", _process_report)
RT.code("launch_callback", "OOiK", _launch_callback, "launch")
RT.code("set_exception_info_callback", "|O", _set_exception_callback, "local")
for _field in ExceptionInfo.__annotations__:
    RT.value(
        f"get_{_field}_from_exception_info",
        "K",
        lambda me, info, field=_field: getattr(lookup(me, info, ExceptionInfo), field),
        _NO_VALUE,
    )
RT.value("peek_at_last_error", "i", _with(_last_error, False))
RT.value("get_last_error", "i", _with(_last_error, True))

MEDIA = Table("acl.media")
MEDIA.values("dvpp_malloc", "K", lambda me, size: memory.allocate_in(me, "dvpp", size), "create")
MEDIA.code("dvpp_free", "K", _located(_with(memory.free, "dvpp"), 0), "launch")
