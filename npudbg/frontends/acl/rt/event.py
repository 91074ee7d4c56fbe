"""`acl.rt`: events and notifies."""

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.rt.base import RT, answering, with_last
from npudbg.frontends.acl.table import Body
from npudbg.runtime.ops import events
from npudbg.runtime.state.objects import Event, Notify
from npudbg.runtime.state.process import HostThread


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


RT.values(
    "create_event",
    "aclrtCreateEvent(out aclrtEvent *event)",
    with_last(events.create, "plain", events.SYNC | events.TIME_LINE),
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
RT.code("synchronize_event", "aclrtSynchronizeEvent(aclrtEvent event)", with_last(events.synchronize, -1))
RT.code(
    "synchronize_event_with_timeout",
    "aclrtSynchronizeEventWithTimeout(aclrtEvent event, int32_t timeout)",
    events.synchronize,
)
RT.values(
    "query_event", "aclrtQueryEvent(aclrtEvent event, out aclrtEventStatus *status)", answering(_query_event, 0, 1)
)
RT.values(
    "query_event_status",
    "aclrtQueryEventStatus(aclrtEvent event, out aclrtEventRecordedStatus *status)",
    answering(events.is_complete, 1, 0),
)
RT.values(
    "query_event_wait_status",
    "aclrtQueryEventWaitStatus(aclrtEvent event, out aclrtEventWaitStatus *status)",
    answering(_query_waits, 0, 1),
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
