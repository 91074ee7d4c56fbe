"""Graph capture: beginning and ending one, and running what it stored."""

from contextlib import suppress

from npudbg._core.engine import Flag
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.checks import lifetimes
from npudbg.runtime.ops import streams
from npudbg.runtime.state import executions
from npudbg.runtime.state.capture import GLOBAL, RELAXED, Capture
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import HostThread, Notify

NONE, ACTIVE, INVALIDATED = range(3)


def _check_mode(mode: int) -> None:
    if not GLOBAL <= mode <= RELAXED:
        raise NpuError(Code.INVALID_PARAM, f"{mode} is no capture mode")


@operation("graphs.begin")
def begin(machine: Machine, me: HostThread, stream_handle: int, mode: int) -> None:
    _check_mode(mode)
    stream = streams.find(machine, me, stream_handle)
    if stream_handle == 0:
        raise NpuError(Code.STREAM_CAPTURE_IMPLICIT, "the default stream cannot be captured. Create a stream")
    streams.refuse_if_captured(stream)
    capture = stream.capture = Capture(machine, f"graph {machine.recording.new_id('graph')}", me, mode, [stream])
    capture.handle = machine.handles.add(capture)
    machine.captures.append(capture)
    stream.context.on_close[capture] = lambda: _forget(machine, capture)


def _stop(machine: Machine, capture: Capture) -> None:
    if capture in machine.captures:
        machine.captures.remove(capture)
        for stream in capture.streams:
            stream.capture = None


def _forget(machine: Machine, capture: Capture) -> None:
    _stop(machine, capture)
    machine.handles.remove(capture.handle)
    capture.streams[0].context.on_close.pop(capture, None)


@operation("graphs.status")
def status(machine: Machine, me: HostThread, stream_handle: int) -> tuple[int, int]:
    """And the graph's handle."""
    capture = streams.find(machine, me, stream_handle).capture
    return (INVALIDATED if capture.spoiled_by else ACTIVE, capture.handle) if capture else (NONE, 0)


@operation("graphs.exchange_mode")
def exchange_mode(machine: Machine, me: HostThread, mode: int) -> int:
    _check_mode(mode)
    before, me.capture_mode = me.capture_mode, mode
    return GLOBAL if before is None else before


@operation("graphs.end")
def end(machine: Machine, me: HostThread, stream_handle: int) -> int:
    stream = streams.find(machine, me, stream_handle)
    capture: Capture | None = stream.capture
    if capture is None:
        raise NpuError(Code.STREAM_NOT_CAPTURED, f"{stream} is not being captured")
    if stream is not capture.streams[0]:
        raise NpuError(Code.STREAM_CAPTURE_UNMATCHED, f"the capture began on {capture.streams[0]}. End it there")
    if me is not capture.thread and capture.mode != RELAXED:
        raise NpuError(
            Code.STREAM_CAPTURE_WRONG_THREAD, f"the thread {capture.thread.name!r} began it, and must end it"
        )
    _stop(machine, capture)
    try:
        capture.check_whole()
        for side in capture.unjoined():
            raise NpuError(Code.STREAM_UNJOINED, f"{stream} must wait for an event after the last task of {side}")
        for side in capture.streams[1:]:
            capture.lanes.append(streams.open_stream(machine, me, stream.context, side.priority, False).handle)
    except NpuError:
        _release(machine, me, capture)
        raise
    machine.leaks.opened(capture, me, "graph", stream.context)
    return capture.handle


def _captured(machine: Machine, handle: int) -> Capture:
    graph = machine.handles.get(handle, Capture)
    if graph in machine.captures:
        raise NpuError(Code.MODEL_CAPTURED, f"{graph.name} is still being captured. End the capture first")
    return graph


@operation("graphs.execute")
def execute(machine: Machine, me: HostThread, handle: int, stream_handle: int) -> None:
    """Each task gets the stack of the call that was captured."""
    graph, home, own_stack_id = _captured(machine, handle), streams.find(machine, me, stream_handle), me.call.stack_id
    streams.refuse_if_captured(home)
    if home.context is not graph.streams[0].context:
        raise NpuError(Code.STREAM_CONTEXT, f"{graph.name} was captured in another context than that of {home}")
    lanes = [home, *(streams.find(machine, me, lane) for lane in graph.lanes)]
    flags: dict[Flag | None, Flag] = {}
    executions.begin(machine, me, graph.name, stream_handle)
    try:
        for step in graph.steps:
            for position, owner in step.owners.items():
                if owner.free_ns is not None and machine.memory_checks:
                    lifetimes.captured_late(machine.memory_checks, step, position, owner, graph.name, own_stack_id)
            me.call.stack_id, payload = step.stack_id, step.blank.payload
            if isinstance(payload, dict):
                streams.submit_with(machine, me, lanes[step.lane], step.work, payload)
                continue
            is_shared = step.flag is None or isinstance(step.work.signal, Notify)
            flag = step.flag if is_shared else flags.setdefault(step.flag, Flag())
            streams.submit(machine, me, lanes[step.lane], step.work, flag, step.limit_ns).payload = payload
    finally:
        me.call.stack_id = own_stack_id
        if (execution := executions.end(machine, me)) and execution.last:
            graph.last = [task for task in graph.last if task.stream is not home]
            graph.last.append(execution.last)


def _release(machine: Machine, me: HostThread, graph: Capture) -> None:
    _forget(machine, graph)
    for last in graph.last:
        machine.gate.wait_task(me, last)
        me.learn(last.stamp())
    for lane in graph.lanes:
        with suppress(NpuError):  # Its context may have gone meanwhile.
            streams.retire(machine, me, lane)


@operation("graphs.destroy")
def destroy(machine: Machine, me: HostThread, handle: int) -> None:
    """It waits for the graph's runs."""
    graph = _captured(machine, handle)
    machine.leaks.closed(graph)
    _release(machine, me, graph)
