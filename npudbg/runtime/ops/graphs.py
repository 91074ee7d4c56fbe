"""Graph capture: beginning and ending one, what it bars meanwhile, and running what it stored."""

from contextlib import suppress

from npudbg._core.engine import Flag
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.ops import executions, steering, streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.capture import GLOBAL, RELAXED, THREAD_LOCAL, Capture, CapturedTask
from npudbg.runtime.state.objects import Event, Stream
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.remote import in_engine

NONE, ACTIVE, INVALIDATED = range(3)
"""The capture statuses of a stream."""


def _check_mode(mode: int) -> None:
    if not GLOBAL <= mode <= RELAXED:
        raise NpuError(Code.INVALID_PARAM, f"{mode} is no capture mode")


@operation("graphs.begin")
def begin(me: HostThread, stream_handle: int, mode: int) -> None:
    if not me.cluster.chip.features.capture:
        raise NpuError(Code.FEATURE_NOT_SUPPORT, f"{me.cluster.chip.name} cannot capture graphs")
    _check_mode(mode)
    stream = streams.find(me, stream_handle)
    if stream_handle == 0:
        raise NpuError(Code.STREAM_CAPTURE_IMPLICIT, "the default stream cannot be captured. Create a stream")
    streams.refuse_if_captured(stream)
    name = f"graph {me.cluster.recording.new_id('graph')}"
    capture = stream.capture = Capture(name, me, mode, [stream], me.call.stack_id)
    capture.handle = me.process.handles.add(capture)
    me.process.captures.append(capture)
    stream.context.on_close[capture] = lambda: _forget(me, capture)


def join_capture(me: HostThread, stream: Stream, event: Event) -> bool:
    """Return whether this wait belongs to a capture. A stream joins one by waiting for a captured record."""
    if stream.capture and (stream.capture.is_built or event.is_external):
        return True
    capture = event.captured_in if event.captured_in in me.process.captures else None
    if stream.capture and stream.capture is not capture:
        why = f"{stream} is being captured, but waits for the event {event.name}, whose record is not in that capture"
        raise stream.capture.invalidate(Code.CAPTURE_DEPENDENCY, why)
    if capture and not stream.capture:
        capture.require_valid()
        if stream.handle == 0:
            raise capture.invalidate(Code.STREAM_CAPTURE_IMPLICIT, "the default stream waits for a captured event")
        stream.capture = capture
        capture.streams.append(stream)
    return capture is not None


def refuse_blocking_copy(me: HostThread, stream: Stream) -> None:
    """Fail if a capture in progress bars this thread from a copy that waits."""
    if stream.capture:
        me.cluster.observer.waited_in_capture(me, stream, "A copy that waits for its stream")
        raise stream.capture.invalidate(Code.PARAM_INVALID, "a captured copy needs pinned host memory. Use malloc_host")
    if me.capture_mode == RELAXED:
        return
    for capture in me.process.captures:
        is_mine = capture.thread is me and capture.mode != RELAXED
        if is_mine or (capture.mode == GLOBAL and me.capture_mode != THREAD_LOCAL):
            why = f"is barred while {capture.streams[0]} is being captured. Make it before, or capture in relaxed mode"
            if stream.number is None:
                raise NpuError(Code.CAPTURE_MODE_NOT_SUPPORT, f"a synchronous copy or memset {why}")
            raise NpuError(Code.CAPTURE_MODE_BLOCK_ASYNC, f"a copy of unpinned memory {why}")


def _stop(me: HostThread, capture: Capture) -> None:
    if capture in me.process.captures:
        me.process.captures.remove(capture)
        for stream in capture.streams:
            stream.capture = None


def _forget(me: HostThread, capture: Capture) -> None:
    _stop(me, capture)
    me.process.handles.remove(capture.handle)
    capture.streams[0].context.on_close.pop(capture, None)


@operation("graphs.status")
def status(me: HostThread, stream_handle: int) -> tuple[int, int]:
    """Return the stream's capture status and the handle of its graph."""
    capture = streams.find(me, stream_handle).capture
    if capture is None:
        return NONE, 0
    return INVALIDATED if capture.invalidated_by else ACTIVE, capture.handle


@operation("graphs.exchange_mode")
def exchange_mode(me: HostThread, mode: int) -> int:
    """Set the thread's capture mode, and return the one that it had."""
    _check_mode(mode)
    before = me.capture_mode
    me.capture_mode = mode
    return GLOBAL if before is None else before


@operation("graphs.end")
def end(me: HostThread, stream_handle: int) -> int:
    """End the capture, and return the handle of its graph."""
    stream = streams.find(me, stream_handle)
    capture: Capture | None = stream.capture
    if capture is None:
        raise NpuError(Code.STREAM_NOT_CAPTURED, f"{stream} is not being captured")
    if stream is not capture.streams[0]:
        raise NpuError(Code.STREAM_CAPTURE_UNMATCHED, f"the capture began on {capture.streams[0]}. End it there")
    if me is not capture.thread and capture.mode != RELAXED:
        why = f"the thread {capture.thread.name!r} began it, and must end it"
        raise NpuError(Code.STREAM_CAPTURE_WRONG_THREAD, why)
    _stop(me, capture)
    try:
        capture.require_valid()
        if unjoined := capture.unjoined():
            why = f"{stream} must wait for an event after the last task of {unjoined[0]}"
            raise NpuError(Code.STREAM_UNJOINED, why)
        for side in capture.streams[1:]:
            capture.side_handles.append(streams.open_stream(me, stream.context, side.priority, False).handle)
    except NpuError:
        _release(me, capture)
        raise
    me.cluster.observer.created(me, capture, "graph", stream.context)
    return capture.handle


def _finished_graph(me: HostThread, handle: int) -> Capture:
    graph = me.process.handles.get(handle, Capture)
    if graph in me.process.captures or any(stream.capture is graph for stream in graph.streams):
        raise NpuError(Code.MODEL_CAPTURED, f"{graph.name} is still being captured. End the capture first")
    return graph


@in_engine
def newest_captured(me: HostThread, stream_handle: int) -> int | None:
    """Return the index of the latest task in the stream's capture, or None if the stream is not being captured."""
    capture = streams.find(me, stream_handle).capture
    return len(capture.tasks) - 1 if capture in me.process.captures else None


@in_engine
def listing(me: HostThread, handle: int) -> list[str]:
    """Return a line for each task of a graph."""
    site = me.cluster.recording.site
    tasks = _finished_graph(me, handle).tasks
    return [f"stream {task.lane}: {task.work.plan.title}, captured at {site(task.stack_id)}" for task in tasks]


def _submit_captured(me: HostThread, stream: Stream, captured: CapturedTask, flags: dict[Flag, Flag]) -> None:
    """Queue one task of a graph. `flags` has this run's own flag for each captured event record."""
    payload = captured.template.payload
    if isinstance(payload, dict):
        task = streams.submit_with(me, stream, captured.work, payload)
    else:
        task = streams.submit(me, stream, captured.work, captured.flag_for_run(flags), captured.limit_ns)
        task.payload = payload
    task.numbers = captured.template.numbers
    captured.note_submitted(task)


@operation("graphs.execute")
def execute(me: HostThread, handle: int, stream_handle: int) -> None:
    """Queue a run of the graph. Each task gets the stack of the call that was captured."""
    graph = _finished_graph(me, handle)
    home = streams.find(me, stream_handle)
    streams.refuse_if_captured(home)
    if home.context is not graph.streams[0].context:
        raise NpuError(Code.STREAM_CONTEXT, f"{graph.name} was captured in another context than that of {home}")
    if graph.is_built or any(captured.starts_group for captured in graph.tasks):
        steering.execute(me, graph, home)
        return
    lanes = [home, *(streams.find(me, side) for side in graph.side_handles)]
    flags: dict[Flag, Flag] = {}
    own_stack_id = me.call.stack_id
    executions.begin(me, graph.name, stream_handle)
    try:
        for captured in graph.tasks:
            me.cluster.observer.captured_task_replayed(captured, graph.name, own_stack_id)
            me.call.stack_id = captured.stack_id
            _submit_captured(me, lanes[captured.lane], captured, flags)
    finally:
        me.call.stack_id = own_stack_id
        execution = executions.end(me)
        if execution and execution.last:
            graph.last_tasks = [task for task in graph.last_tasks if task.stream is not home]
            graph.last_tasks.append(execution.last)


def _release(me: HostThread, graph: Capture) -> None:
    _forget(me, graph)
    for last in graph.last_tasks:
        me.cluster.gate.wait_task(me, last)
        me.learn(last.stamp())
    for side in graph.side_handles:
        with suppress(NpuError):  # Its context may have gone meanwhile.
            streams.retire(me, side)


@operation("graphs.destroy")
def destroy(me: HostThread, handle: int) -> None:
    """Wait for the graph's runs, and release it."""
    if (graph := me.process.handles.get(handle, Capture)).is_built:
        steering.end_building(me, handle)
    _finished_graph(me, handle)
    me.cluster.observer.destroyed(graph)
    _release(me, graph)
