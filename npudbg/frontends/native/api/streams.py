"""What only C does with streams and events."""

from dataclasses import dataclass
from math import ceil

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.table import creator, destroyer, lookup
from npudbg.frontends.native.headers import RT
from npudbg.frontends.native.structs import read_array
from npudbg.runtime.ops import events, streams
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.objects import Event
from npudbg.runtime.state.process import HostThread

_WORK_ADDRESS, _WORK_SIZE, _FLAG, _PRIORITY = range(4)
_EXTERNAL = 1
_SECOND_NS = 10**9


@dataclass
class _StreamConfig:
    noun = "stream configuration"
    flags: int = 0
    priority: int = 0


def _option_value(handle: int, attribute: int, address: int, size_bytes: int) -> tuple[int, int, int | None]:
    values = read_array("uint32_t", address, 1 if size_bytes >= 4 else 0)
    return handle, attribute, values[0] if values else None


def _set_option(me: HostThread, handle: int, attribute: int, value: int | None) -> None:
    config = lookup(me, handle, _StreamConfig)
    if value is None or not _WORK_ADDRESS <= attribute <= _PRIORITY:
        raise NpuError(Code.INVALID_PARAM, f"{attribute} is no option of a stream, or its value is missing")
    if attribute == _FLAG:
        config.flags = value
    elif attribute == _PRIORITY:
        config.priority = value


def _create_configured(me: HostThread, handle: int) -> int:
    config = lookup(me, handle, _StreamConfig) if handle else _StreamConfig()
    return streams.create(me, config.priority, config.flags)


def _last_task_id(me: HostThread) -> int:
    """Return the hardware id of the thread's latest task, or once that is over, of the context's latest."""
    queued = [task for stream in me.require_context().streams.values() for task in stream.unfinished()]
    mine = [task for task in queued if task.thread is me]
    if mine:
        return max(mine, key=lambda task: task.id).hardware_id
    latest = max(me.require_context().streams.values(), key=lambda stream: stream.last_id)
    return max(latest.finished - 1, 0) & 0xFFFF


def _set_kernel_timeout_us(me: HostThread, microseconds: int) -> int:
    streams.set_kernel_timeout(me, ceil(microseconds / 10**6))
    return me.process.kernel_limit_ns // 1000


def _share_with_graphs(me: HostThread, event: int, stream: int, flag: int) -> None:
    if flag not in (0, _EXTERNAL):
        raise NpuError(Code.PARAM_INVALID, f"{flag:#x} is no flag of a record or a wait")
    if flag == _EXTERNAL:
        if streams.find(me, stream).capture is None:
            raise NpuError(Code.STREAM_NOT_CAPTURED, "only a stream that is being captured has external events")
        events.make_external(me, event)


@compound
def _record(me: HostThread, event: int, stream: int, flag: int) -> None:
    _share_with_graphs(me, event, stream, flag)
    events.record(me, event, stream)


@compound
def _wait(me: HostThread, stream: int, event: int, seconds: int, flag: int = 0) -> None:
    _share_with_graphs(me, event, stream, flag)
    events.wait(me, stream, event, max(seconds, 0) * _SECOND_NS)


def _event_id(me: HostThread, handle: int) -> int:
    event = me.process.handles.get(handle, Event)
    if event.hardware_id is not None:
        return event.hardware_id
    lent = (number for task, number in event.context.device.lent_event_ids if task is event.last_record)
    if (number := next(lent, None)) is None:
        raise NpuError(Code.PARAM_INVALID, f"the event {event.name} has an id only while a record of it is queued")
    return number


RT.call("aclrtStreamConfigHandle *aclrtCreateStreamConfigHandle()", creator(_StreamConfig), "local")
RT.call("aclrtDestroyStreamConfigHandle(aclrtStreamConfigHandle *handle)", destroyer(_StreamConfig), "local")
RT.call(
    "aclrtSetStreamConfigOpt(aclrtStreamConfigHandle *handle, aclrtStreamConfigAttr attr, const void *attrValue, "
    "size_t valueSize)",
    _set_option,
    "local",
    before=_option_value,
)
RT.call(
    "aclrtCreateStreamV2(out aclrtStream *stream, const aclrtStreamConfigHandle *handle)", _create_configured, "create"
)
RT.call(
    "aclrtStreamGetFlags(aclrtStream stream, out uint32_t *flags)", lambda me, s: streams.setting_of(me, s, "flags")
)
RT.call(
    "aclrtStreamGetPriority(aclrtStream stream, out uint32_t *priority)",
    lambda me, stream: streams.setting_of(me, stream, "priority"),
)
RT.call("aclrtStreamStop(aclrtStream stream)", streams.abort)
RT.call(
    "aclrtGetStreamAvailableNum(out uint32_t *streamCount)",
    lambda me: me.require_context().device.stream_ids.capacity - me.require_context().device.stream_ids.used,
)
RT.call(
    "aclrtGetEventAvailNum(out uint32_t *eventCount)",
    lambda me: me.require_context().device.event_ids.capacity - me.require_context().device.event_ids.used,
)
RT.call("aclrtGetThreadLastTaskId(out uint32_t *taskId)", _last_task_id, "local")
RT.call("aclrtSetOpExecuteTimeOutV2(uint64_t timeout, out uint64_t *actualTimeout)", _set_kernel_timeout_us)
RT.call("aclrtSetOpExecuteTimeOutWithMs(uint32_t timeout)", lambda me, ms: _set_kernel_timeout_us(me, ms * 1000))
RT.call("aclrtGetOpExecuteTimeout(out uint32_t *timeoutMs)", lambda me: me.process.kernel_limit_ns // 10**6, "local")
RT.call("aclrtGetOpTimeOutInterval(out uint64_t *interval)", lambda _: _SECOND_NS // 1000, "local")

RT.call("aclrtRecordEventWithFlag(aclrtEvent event, aclrtStream stream, uint32_t flag)", _record, "launch")
RT.call(
    "aclrtStreamWaitEventWithFlag(aclrtStream stream, aclrtEvent event, uint32_t timeout, uint32_t flag)",
    _wait,
    "launch",
)
RT.call("aclrtStreamWaitEventWithTimeout(aclrtStream stream, aclrtEvent event, int32_t timeout)", _wait, "launch")
RT.call("aclrtGetEventId(aclrtEvent event, out uint32_t *eventId)", _event_id)
