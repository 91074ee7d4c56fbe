"""`acl.rt`: callbacks, exception callbacks and the last error."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.frontends.acl.rt.base import RT, with_last
from npudbg.frontends.acl.table import Body, lookup, state
from npudbg.runtime.host.entries import Entry, Style
from npudbg.runtime.ops import callbacks
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.process import HostThread, Report

_NO_VALUE = 0xFFFFFFFF


def thread_id(me: HostThread, os_id: int) -> int:
    """Return a thread's logical id. A number that belongs to no live thread gets a negative one of its own."""
    known = state(me).thread_ids
    live = next((thread.id for thread in me.process.threads.values() if os_id in thread.os_ids), None)
    if live is not None:
        known[os_id] = live
    return known.setdefault(os_id, -1 - len(known))


def _by_thread(body: Body) -> Body:
    return lambda me, os_id, stream: body(me, thread_id(me, os_id), stream)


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


def run_reports(reports: list[Report]) -> None:
    for task, function in reports:
        try:
            if function:
                _call_and_print_errors(function)
        finally:
            if task.flag:
                _callback_returned(task.stream.id)


def _process_report(me: HostThread, timeout_ms: int) -> None:
    me.call.after = partial(run_reports, callbacks.collect(me, timeout_ms))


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


RT.code(
    "subscribe_report", "aclrtSubscribeReport(uint64_t threadId, aclrtStream stream)", _by_thread(callbacks.subscribe)
)
RT.code(
    "unsubscribe_report",
    "aclrtUnSubscribeReport(uint64_t threadId, aclrtStream stream)",
    _by_thread(callbacks.unsubscribe),
)
RT.code("process_report", "aclrtProcessReport(int32_t timeout)", _process_report)
RT.code("launch_callback", "OOiK", _launch_callback, "launch")
RT.header.call(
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
RT.value("peek_at_last_error", "int aclrtPeekAtLastError(aclrtLastErrLevel level)", with_last(_last_error, False))
RT.value("get_last_error", "int aclrtGetLastError(aclrtLastErrLevel level)", with_last(_last_error, True))
