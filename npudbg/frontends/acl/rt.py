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
from npudbg.frontends.native import headers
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


def _utilization_in_c(me: HostThread, number: int) -> dict[str, int]:
    rates = _utilization(me, number)
    return {f"{name}Utilization": rates[f"{name}_utilization"] for name in ("cube", "vector", "aicpu", "memory")}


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


RT = Table("acl.rt", headers.RT)
RT.code("set_device", "aclrtSetDevice(int32_t deviceId)", devices.set_device, "create")
RT.code("reset_device", "aclrtResetDevice(int32_t deviceId)", _with(devices.reset_device, False), "create")
RT.code("reset_device_force", "aclrtResetDeviceForce(int32_t deviceId)", _with(devices.reset_device, True), "create")
RT.values("get_device", "aclrtGetDevice(out int32_t *deviceId)", lambda me: devices.current_context(me).share.number)
RT.values("get_device_count", "aclrtGetDeviceCount(out uint32_t *count)", _device_count, "local")
RT.values(
    "get_run_mode",
    "aclrtGetRunMode(out aclrtRunMode *runMode)",
    lambda me: int(me.cluster.options.run_mode == "host"),
    "local",
)
RT.code("synchronize_device", "aclrtSynchronizeDevice()", _with(devices.synchronize, -1))
RT.code("synchronize_device_with_timeout", "aclrtSynchronizeDeviceWithTimeout(int32_t timeout)", devices.synchronize)
RT.values(
    "query_device_status",
    "aclrtQueryDeviceStatus(int32_t deviceId, out aclrtDeviceStatus *status)",
    lambda me, number: int(me.process.share(number).device.broken_by is not None),
)
RT.values(
    "get_device_info", "aclrtGetDeviceInfo(uint32_t deviceId, aclrtDevAttr attr, out int64_t *value)", _device_info
)
RT.values("get_device_utilization_rate", "i", _utilization, fallback={})
RT.header.call("aclrtGetDeviceUtilizationRate(int32_t deviceId, out aclrtUtilizationInfo *info)", _utilization_in_c)
RT.values(
    "device_get_stream_priority_range",
    "aclrtDeviceGetStreamPriorityRange(optional out int32_t *least, optional out int32_t *greatest)",
    lambda *_: (streams.LOWEST_PRIORITY, 0),
    "local",
)
RT.code("set_device_sat_mode", "aclrtSetDeviceSatMode(aclrtFloatOverflowMode mode)", _set_saturation)
RT.values(
    "get_device_sat_mode",
    "aclrtGetDeviceSatMode(out aclrtFloatOverflowMode *mode)",
    lambda me: int(not devices.current_context(me).share.saturates),
)
RT.values(
    "create_context",
    "aclrtCreateContext(out aclrtContext *context, int32_t deviceId)",
    devices.create_context,
    "create",
)
RT.code("destroy_context", "aclrtDestroyContext(aclrtContext context)", devices.destroy_context, "create")
RT.code("set_context", "aclrtSetCurrentContext(aclrtContext context)", devices.set_context)
RT.values(
    "get_context", "aclrtGetCurrentContext(out aclrtContext *context)", lambda me: devices.current_context(me).handle
)

RT.values("create_stream", "aclrtCreateStream(out aclrtStream *stream)", _with(streams.create, 0, 0), "create")
RT.values("create_stream_with_config", "qK", streams.create, "create")
RT.header.call(
    "aclrtCreateStreamWithConfig(out aclrtStream *stream, uint32_t priority, uint32_t flag)", streams.create, "create"
)
RT.code("destroy_stream", "aclrtDestroyStream(aclrtStream stream)", _with(streams.destroy, False), "create")
RT.code("destroy_stream_force", "aclrtDestroyStreamForce(aclrtStream stream)", _with(streams.destroy, True), "create")
RT.code("stream_abort", "aclrtStreamAbort(aclrtStream stream)", _abort)
RT.code("synchronize_stream", "aclrtSynchronizeStream(aclrtStream stream)", _with(streams.synchronize, -1))
RT.code(
    "synchronize_stream_with_timeout",
    "aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout)",
    streams.synchronize,
)
RT.values(
    "stream_query",
    "aclrtStreamQuery(aclrtStream stream, out aclrtStreamStatus *status)",
    _status(streams.is_idle, 0, 1),
)
RT.values("stream_get_id", "aclrtStreamGetId(aclrtStream stream, out int32_t *streamId)", streams.number_of)
RT.code(
    "set_stream_failure_mode",
    "aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode)",
    lambda me, s, on: streams.configure(me, s, "stop_on_failure", on),
)
RT.code(
    "set_stream_overflow_switch",
    "aclrtSetStreamOverflowSwitch(aclrtStream stream, uint32_t flag)",
    lambda me, s, on: streams.configure(me, s, "overflow_switch", on),
)
RT.values(
    "get_stream_overflow_switch",
    "aclrtGetStreamOverflowSwitch(aclrtStream stream, out uint32_t *flag)",
    _with(streams.setting_of, "overflow_switch"),
)
RT.code(
    "set_stream_attribute",
    "aclrtSetStreamAttribute(aclrtStream stream, aclrtStreamAttr attr, in aclrtStreamAttrValue *value)",
    _set_attribute,
)
RT.values(
    "get_stream_attribute",
    "aclrtGetStreamAttribute(aclrtStream stream, aclrtStreamAttr attr, out aclrtStreamAttrValue *value)",
    _get_attribute,
    fallback={},
)
RT.code("set_op_wait_timeout", "aclrtSetOpWaitTimeout(uint32_t timeout)", streams.set_wait_timeout)
RT.code("set_op_execute_timeout", "aclrtSetOpExecuteTimeOut(uint32_t timeout)", streams.set_kernel_timeout)
RT.code(
    "get_overflow_status",
    "aclrtGetOverflowStatus(void *outputAddr, size_t outputSize, aclrtStream stream)",
    _located(copies.read_overflow_status, 0),
    "launch",
)
RT.code("reset_overflow_status", "aclrtResetOverflowStatus(aclrtStream stream)", copies.reset_overflow_status, "launch")

RT.values(
    "create_event",
    "aclrtCreateEvent(out aclrtEvent *event)",
    _with(events.create, "plain", events.SYNC | events.TIME_LINE),
    "create",
)
RT.values(
    "create_event_with_flag",
    "aclrtCreateEventWithFlag(out aclrtEvent *event, uint32_t flag)",
    _create_event("flagged"),
    "create",
)
RT.values(
    "create_event_ex_with_flag",
    "aclrtCreateEventExWithFlag(out aclrtEvent *event, uint32_t flag)",
    _create_event("ex"),
    "create",
)
RT.code("destroy_event", "aclrtDestroyEvent(aclrtEvent event)", events.destroy)
RT.code("record_event", "aclrtRecordEvent(aclrtEvent event, aclrtStream stream)", events.record, "launch")
RT.code("reset_event", "aclrtResetEvent(aclrtEvent event, aclrtStream stream)", events.reset, "launch")
RT.code("stream_wait_event", "aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event)", events.wait, "launch")
RT.code("synchronize_event", "aclrtSynchronizeEvent(aclrtEvent event)", _with(events.synchronize, -1))
RT.code(
    "synchronize_event_with_timeout",
    "aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t timeout)",
    events.synchronize,
)
RT.values("query_event", "aclrtQueryEvent(aclrtEvent event, out aclrtEventStatus *status)", _status(_query_event, 0, 1))
RT.values(
    "query_event_status",
    "aclrtQueryEventStatus(aclrtEvent event, out aclrtEventRecordedStatus *status)",
    _status(events.is_complete, 1, 0),
)
RT.values(
    "query_event_wait_status",
    "aclrtQueryEventWaitStatus(aclrtEvent event, out aclrtEventWaitStatus *status)",
    _status(_query_waits, 0, 1),
)
RT.values(
    "event_elapsed_time",
    "aclrtEventElapsedTime(out float *ms, aclrtEvent start, aclrtEvent end)",
    events.elapsed_ms,
    fallback=0.0,
)
RT.values(
    "event_get_timestamp",
    "aclrtEventGetTimestamp(aclrtEvent event, out uint64_t *timestamp)",
    lambda me, event: events.timestamp_ns(me, event) // 1000,
)
RT.values(
    "create_notify",
    "aclrtCreateNotify(out aclrtNotify *notify, uint64_t flag)",
    lambda me, _: events.create_notify(me),
    "create",
)
RT.code("record_notify", "aclrtRecordNotify(aclrtNotify notify, aclrtStream stream)", events.record_notify, "launch")
RT.code(
    "wait_and_reset_notify",
    "aclrtWaitAndResetNotify(aclrtNotify notify, aclrtStream stream, uint32_t timeout)",
    events.wait_notify,
    "launch",
)
RT.code("destroy_notify", "aclrtDestroyNotify(aclrtNotify notify)", events.destroy_notify)
RT.values(
    "get_notify_id",
    "aclrtGetNotifyId(aclrtNotify notify, out uint32_t *notifyId)",
    lambda me, notify: me.process.handles.get(notify, Notify).hardware_id,
)

RT.values(
    "malloc",
    "aclrtMalloc(out void **devPtr, size_t size, aclrtMemMallocPolicy policy)",
    _with(memory.allocate, True),
    "create",
)
RT.values(
    "malloc_cached",
    "aclrtMallocCached(out void **devPtr, size_t size, aclrtMemMallocPolicy policy)",
    _with(memory.allocate, True),
    "create",
)
RT.values(
    "malloc_align32",
    "aclrtMallocAlign32(out void **devPtr, size_t size, aclrtMemMallocPolicy policy)",
    _with(memory.allocate, False),
    "create",
)
RT.values(
    "malloc_host",
    "aclrtMallocHost(out void **hostPtr, size_t size)",
    lambda me, size: memory.allocate_pinned(me, size).pointer,
    "create",
)
RT.code("free", "aclrtFree(void *devPtr)", _located(_with(memory.free, None, True), 0), "launch")
RT.code("free_host", "aclrtFreeHost(void *hostPtr)", _located(memory.free_pinned, 0), "launch")
RT.code(
    "memcpy",
    "aclrtMemcpy(void *dst, size_t destMax, const void *src, size_t count, aclrtMemcpyKind kind)",
    _located(_with(copies.copy, None), 0, 2),
)
RT.code(
    "memcpy_async",
    "aclrtMemcpyAsync(void *dst, size_t destMax, const void *src, size_t count, aclrtMemcpyKind kind, "
    "aclrtStream stream)",
    _located(copies.copy, 0, 2),
    "launch",
)
RT.code(
    "memcpy2d",
    "aclrtMemcpy2d(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width, size_t height, "
    "aclrtMemcpyKind kind)",
    _located(_with(copies.copy_2d, None), 0, 2),
)
RT.code(
    "memcpy2d_async",
    "aclrtMemcpy2dAsync(void *dst, size_t dpitch, const void *src, size_t spitch, size_t width, size_t height, "
    "aclrtMemcpyKind kind, aclrtStream stream)",
    _located(copies.copy_2d, 0, 2),
    "launch",
)
RT.code(
    "memset",
    "aclrtMemset(void *devPtr, size_t maxCount, int32_t value, size_t count)",
    _located(_with(copies.memset, None), 0),
)
RT.code(
    "memset_async",
    "aclrtMemsetAsync(void *devPtr, size_t maxCount, int32_t value, size_t count, aclrtStream stream)",
    _located(copies.memset, 0),
    "launch",
)
RT.code("mem_flush", "aclrtMemFlush(void *devPtr, size_t size)", _located(memory.maintain_cache, 0))
RT.code("mem_invalidate", "aclrtMemInvalidate(void *devPtr, size_t size)", _located(memory.maintain_cache, 0))
RT.values(
    "get_mem_info",
    "aclrtGetMemInfo(aclrtMemAttr attr, out size_t *free, out size_t *total)",
    _memory_info,
    fallback=(0, 0),
)
RT.values(
    "device_can_access_peer",
    "aclrtDeviceCanAccessPeer(out int32_t *canAccessPeer, int32_t deviceId, int32_t peerDeviceId)",
    lambda me, one, other: int(me.process.share(one) is not me.process.share(other)),
)
RT.code("device_enable_peer_access", "aclrtDeviceEnablePeerAccess(int32_t peerDeviceId, uint32_t flags)", _enable_peer)
RT.code(
    "device_disable_peer_access",
    "aclrtDeviceDisablePeerAccess(int32_t peerDeviceId)",
    _with(devices.set_peer_access, False),
)

RT.code(
    "subscribe_report", "aclrtSubscribeReport(uint64_t threadId, aclrtStream stream)", _by_thread(callbacks.subscribe)
)
RT.code(
    "unsubscribe_report",
    "aclrtUnSubscribeReport(uint64_t threadId, aclrtStream stream)",
    _by_thread(callbacks.unsubscribe),
)
RT.code("process_report", "aclrtProcessReport(int32_t timeout)", _process_report)
RT.code(
    "launch_callback",
    "aclrtLaunchCallback(aclrtCallback fn, void *userData, aclrtCallbackBlockType blockType, aclrtStream stream)",
    _launch_callback,
    "launch",
)
RT.code(
    "set_exception_info_callback",
    "aclrtSetExceptionInfoCallback(optional aclrtExceptionInfoCallback callback)",
    _set_exception_callback,
    "local",
)
for _field in ExceptionInfo.__annotations__:
    RT.value(
        f"get_{_field}_from_exception_info",
        f"uint32_t aclrtGet{_field.title().replace('_', '')}FromExceptionInfo(const aclrtExceptionInfo *info)",
        lambda me, info, field=_field: getattr(lookup(me, info, ExceptionInfo), field),
        _NO_VALUE,
    )
RT.value("peek_at_last_error", "int aclrtPeekAtLastError(aclrtLastErrLevel level)", _with(_last_error, False))
RT.value("get_last_error", "int aclrtGetLastError(aclrtLastErrLevel level)", _with(_last_error, True))

MEDIA = Table("acl.media")
MEDIA.values("dvpp_malloc", "K", lambda me, size: memory.allocate_in(me, "dvpp", size), "create")
MEDIA.code("dvpp_free", "K", _located(_with(memory.free, "dvpp"), 0), "launch")
