"""`acl.rt`: streams and their settings."""

from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.rt.base import RT, answering, located, with_last
from npudbg.runtime.ops import copies, streams
from npudbg.runtime.state.process import HostThread

_STREAM_ATTRIBUTES = {
    1: ("failureMode", "stop_on_failure"),
    2: ("overflowSwitch", "overflow_switch"),
    3: ("userCustomTag", "tag"),
}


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


RT.values("create_stream", "aclrtCreateStream(out aclrtStream *stream)", with_last(streams.create, 0, 0), "create")
RT.values("create_stream_with_config", "qK", streams.create, "create")
RT.header.call(
    "aclrtCreateStreamWithConfig(out aclrtStream *stream, uint32_t priority, uint32_t flag)", streams.create, "create"
)
RT.code("destroy_stream", "aclrtDestroyStream(aclrtStream stream)", with_last(streams.destroy, False), "create")
RT.code(
    "destroy_stream_force", "aclrtDestroyStreamForce(aclrtStream stream)", with_last(streams.destroy, True), "create"
)
RT.code("stream_abort", "aclrtStreamAbort(aclrtStream stream)", _abort)
RT.code("synchronize_stream", "aclrtSynchronizeStream(aclrtStream stream)", with_last(streams.synchronize, -1))
RT.code(
    "synchronize_stream_with_timeout",
    "aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout)",
    streams.synchronize,
)
RT.values(
    "stream_query",
    "aclrtStreamQuery(aclrtStream stream, out aclrtStreamStatus *status)",
    answering(streams.is_idle, 0, 1),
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
    with_last(streams.setting_of, "overflow_switch"),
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
    located(copies.read_overflow_status, 0),
    "launch",
)
RT.code("reset_overflow_status", "aclrtResetOverflowStatus(aclrtStream stream)", copies.reset_overflow_status, "launch")
