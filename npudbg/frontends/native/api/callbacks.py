"""Host functions, and the callbacks that hear of streams and devices coming and going."""

import os
import threading
from functools import cache, partial
from typing import cast

from npudbg.frontends.acl.rt import callback
from npudbg.frontends.native import program
from npudbg.frontends.native.declarations import FUNCTIONS
from npudbg.frontends.native.headers import RT
from npudbg.frontends.native.program import ProgramFunction
from npudbg.runtime.host.entries import Entry, Style
from npudbg.runtime.ops import callbacks, streams
from npudbg.runtime.state.process import WAITS_FOR_REPORT, HostThread

_CREATED, _TO_BE_DESTROYED = 1, 2
_BEFORE_SET, _AFTER_SET, _BEFORE_RESET, _AFTER_RESET = range(4)
Listeners = dict[str, tuple[ProgramFunction, int]]
"""The program's functions with their own argument, by the name under which it has registered them."""
_stream_listeners: Listeners = {}
_device_listeners: Listeners = {}


def _take_host_functions(me: HostThread) -> None:
    while not me.reports:
        me.cluster.gate.wait(me, WAITS_FOR_REPORT, idle=True)
    me.call.after = partial(callback.run_reports, callbacks.take(me, tuple(task.stream.id for task, _ in me.reports)))


_next_host_functions = Entry("(wait for a host function)", _take_host_functions, "query", Style.CODE)


def _serve() -> None:
    while True:
        _next_host_functions()


@cache
def _host_function_thread(_process: int) -> int:
    """Start the runtime's thread that runs host functions, and return its `pthread_t`."""
    program.switches.has_threads = True
    thread = threading.Thread(target=_serve, name="host functions", daemon=True)
    thread.start()
    return cast(int, thread.ident)


def _launch_host_function(me: HostThread, stream: int, function: ProgramFunction, argument: int, runner: int) -> None:
    """Queue a function that holds its stream. It runs on the thread that the program has subscribed, if any."""
    subscribed = streams.find(me, stream).report_thread
    thread_id = callback.thread_id(me, runner) if subscribed is None else subscribed
    callbacks.attach(callbacks.launch_on(me, stream, True, thread_id), partial(function, argument))


def _register(listeners: Listeners, name: str, function: ProgramFunction | None, argument: int) -> tuple[()]:
    if function is None:
        listeners.pop(name, None)
    else:
        listeners[name] = function, argument
    return ()


def _tell(listeners: Listeners, state: int, subject: int, *rest: object) -> tuple[object, ...]:
    """Call the listeners, and return the call's arguments as they were."""
    for function, argument in list(listeners.values()):
        function(subject, state, argument)
    return subject, *rest


def _tell_after(listeners: Listeners, state: int, _: object, device: int) -> None:
    _tell(listeners, state, device)


RT.call(
    "aclrtLaunchHostFunc(aclrtStream stream, aclrtHostFunc fn, void *args)",
    _launch_host_function,
    "launch",
    before=lambda *arguments: (*arguments, _host_function_thread(os.getpid())),
)
RT.call("aclrtSubscribeHostFunc(uint64_t hostFuncThreadId, aclrtStream stream)", FUNCTIONS["aclrtSubscribeReport"].body)
RT.call(
    "aclrtUnSubscribeHostFunc(uint64_t hostFuncThreadId, aclrtStream stream)", FUNCTIONS["aclrtUnSubscribeReport"].body
)
RT.call("aclrtProcessHostFunc(int32_t timeout)", FUNCTIONS["aclrtProcessReport"].body)

RT.call(
    "aclrtRegStreamStateCallback(const char *regName, optional aclrtStreamStateCallback callback, void *args)",
    lambda _: None,
    "local",
    before=partial(_register, _stream_listeners),
)
RT.call(
    "aclrtRegDeviceStateCallback(const char *regName, optional aclrtDeviceStateCallback callback, void *args)",
    lambda _: None,
    "local",
    before=partial(_register, _device_listeners),
)


def let_listeners_hear() -> None:
    """Make the calls that create and destroy streams, and set and reset devices, tell the program's listeners."""
    for name in ("aclrtCreateStream", "aclrtCreateStreamWithConfig", "aclrtCreateStreamV2"):
        FUNCTIONS[name].after = lambda stream, *_: _tell(_stream_listeners, _CREATED, stream)
    for name in ("aclrtDestroyStream", "aclrtDestroyStreamForce"):
        FUNCTIONS[name].before = partial(_tell, _stream_listeners, _TO_BE_DESTROYED)
    for name, before, after in (
        ("aclrtSetDevice", _BEFORE_SET, _AFTER_SET),
        ("aclrtResetDevice", _BEFORE_RESET, _AFTER_RESET),
        ("aclrtResetDeviceForce", _BEFORE_RESET, _AFTER_RESET),
    ):
        FUNCTIONS[name].before = partial(_tell, _device_listeners, before)
        FUNCTIONS[name].after = partial(_tell_after, _device_listeners, after)
