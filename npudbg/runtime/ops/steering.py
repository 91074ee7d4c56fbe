"""Graphs whose course is decided while they run: built ones, with branches, and those with tasks that can be replaced.

A run of such a graph holds the program's stream with one wait. Its tasks are queued piece by piece on streams of the
graph's own, each piece when the task before it has ended.
"""

from dataclasses import dataclass
from functools import partial
from typing import cast

from npudbg._core.clocks import Clock
from npudbg._core.engine import Action, Flag, Status, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.device.plans import Plans, control_work
from npudbg.runtime.ops import executions, streams
from npudbg.runtime.ops.recorded import operation
from npudbg.runtime.state.capture import RELAXED, Capture, CapturedTask, Position
from npudbg.runtime.state.executions import Execution
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.process import HostThread

_LONGEST_PIECE = 1000
"""No chip's stream is shallower than this."""


def submit_control(me: HostThread, stream: Stream, kind: str, name: str, flag: Flag | None = None) -> Task:
    """Queue a task that only marks its place in the stream. With a flag, it waits for that."""
    launches = me.cluster.part(Plans).launches
    if (kind, name) not in launches:
        launches[kind, name] = control_work(stream.context.share, kind, name, Action.WAIT if flag else Action.RUN)
    return streams.submit(me, stream, launches[kind, name], flag)


class _Run:
    def __init__(self, me: HostThread, graph: Capture, execution: Execution, done: Flag) -> None:
        self._thread = me
        self._engine = me.cluster.engine
        self._graph = graph
        self._execution = execution
        self._done = done
        self._call_id = me.call.id
        self._submitted = me.call.submitted
        self._flags: dict[Flag, Flag] = {}
        self._numbers = {captured: captured.template.numbers for captured in graph.tasks}
        """Each task's numbers as they were at the call. A later run gives random operators others."""
        self._running_lanes = 0
        self._seen: Clock | None = None

    def start(self, cause: Task) -> None:
        graph = self._graph
        lanes = graph.heads if graph.is_built else range(len(graph.streams))
        self._running_lanes = 1
        self._go_on(cause, [(lane, 0) for lane in lanes])

    def _go_on(self, cause: Task, positions: list[Position]) -> None:
        """Queue what follows a task, which was the last of its piece. End the run if nothing does."""
        stamp = cause.stamp()
        self._seen = stamp.joined(self._seen) if stamp else None
        if cause.status != Status.DROPPED or cause.cancelled:
            for lane, index in positions:
                self._queue_piece(lane, index, stamp)
        self._running_lanes -= 1
        if self._running_lanes == 0:
            self._engine.set_flag(self._done, cause.id, self._seen)

    def _queue_piece(self, lane: int, first: int, stamp: Clock | None) -> None:
        stream = self._graph.lanes.get(lane)
        if stream is None or stream.refusal:
            return
        if stream.seen is not None:
            stream.seen = stream.seen.joined(stamp)
        last: tuple[Task, int] | None = None
        for index, captured in enumerate(self._graph.tasks[first:], first):
            if captured.lane != lane:
                continue
            if last and (captured.starts_group or stream.submitted - stream.finished >= _LONGEST_PIECE):
                break
            last = self._submit(stream, captured), index
            if captured.turn:
                break
        if last:
            self._running_lanes += 1
            last[0].when_over(partial(self._after_piece, *last))

    def _after_piece(self, task: Task, index: int) -> None:
        captured = self._graph.tasks[index]
        started, goes_on = captured.turn() if captured.turn and task.status == Status.OK else ([], True)
        self._go_on(task, [*started, (captured.lane, index + 1)] if goes_on else started)

    def _submit(self, stream: Stream, captured: CapturedTask) -> Task:
        work = captured.work
        limit_ns = self._thread.process.kernel_limit_ns if work.is_kernel else captured.limit_ns
        flag = captured.flag_for_run(self._flags)
        task = cast(Task, self._engine.submit(stream, work, flag, limit_ns, self._call_id, captured.stack_id))
        task.thread = self._thread
        task.ordinal = self._submitted
        self._submitted += 1
        task.payload = captured.template.payload
        task.numbers = self._numbers.get(captured, captured.template.numbers)
        self._execution.add(task)
        captured.note_submitted(task)
        if work.on_submit:
            work.on_submit(task)
        if isinstance(task.payload, dict) and task.payload:
            self._thread.cluster.observer.host_operands_submitted(task)
        return task


def execute(me: HostThread, graph: Capture, home: Stream) -> None:
    for lane in sorted({captured.lane for captured in graph.tasks} - set(graph.lanes)):
        graph.lanes[lane] = streams.open_stream(me, home.context, graph.streams[lane].priority, False)
        graph.side_handles.append(graph.lanes[lane].handle)
    for captured in graph.tasks:
        me.cluster.observer.captured_task_replayed(captured, graph.name, me.call.stack_id)
    done = Flag()
    executions.begin(me, graph.name, home.handle)
    try:
        start = submit_control(me, home, "control", f"start {graph.name}")
        last = submit_control(me, home, "wait", f"wait for {graph.name}", done)
    finally:
        execution = cast(Execution, executions.end(me))
    start.when_over(partial(_Run(me, graph, execution, done).start, start))
    graph.last_tasks = [*(task for task in graph.last_tasks if task.stream is not home), last]


@operation("steering.begin_building")
def begin_building(me: HostThread) -> int:
    """Return the handle of a new graph, to which the program binds streams."""
    context = me.require_context()
    graph = Capture(f"graph {me.cluster.recording.new_id('graph')}", me, RELAXED, [context.default_stream])
    graph.is_built = True
    graph.handle = me.process.handles.add(graph)
    me.cluster.observer.created(me, graph, "graph", context)
    return graph.handle


def _built(me: HostThread, handle: int) -> Capture:
    graph = me.process.handles.get(handle, Capture)
    if not graph.is_built:
        raise NpuError(Code.PARAM_INVALID, f"{graph.name} was captured, and takes no streams")
    return graph


@operation("steering.bind")
def bind(me: HostThread, handle: int, stream_handle: int, is_head: bool) -> None:
    """Make a persistent stream's tasks go into the graph."""
    graph = _built(me, handle)
    stream = streams.find(me, stream_handle)
    if not stream.persistent or stream.capture or stream in graph.streams:
        raise NpuError(Code.STREAM_MODEL, f"{stream} is bound already, or was not created with ACL_STREAM_PERSISTENT")
    if is_head:
        graph.heads.append(len(graph.streams))
    graph.streams.append(stream)
    stream.capture = graph


@operation("steering.unbind")
def unbind(me: HostThread, handle: int, stream_handle: int) -> None:
    graph = _built(me, handle)
    stream = streams.find(me, stream_handle)
    if stream not in graph.streams[1:]:
        raise NpuError(Code.STREAM_MODEL, f"{stream} is not bound to {graph.name}")
    stream.capture = None


@operation("steering.end_task")
def end_task(me: HostThread, handle: int, stream_handle: int) -> None:
    graph = _built(me, handle)
    stream = streams.find(me, stream_handle)
    if stream.capture is not graph:
        raise NpuError(Code.STREAM_MODEL, f"{stream} is not bound to {graph.name}, or that has been built")
    submit_control(me, stream, "control", "end of graph")


@operation("steering.end_building")
def end_building(me: HostThread, handle: int) -> None:
    graph = _built(me, handle)
    for stream in graph.streams:
        if stream.capture is graph:
            stream.capture = None


@dataclass(eq=False)
class TaskGroup:
    noun = "task group"
    graph: Capture
    tasks: list[CapturedTask]


class _OpenGroups(dict[Stream, int | TaskGroup]):
    """For each stream of a process: the index at which its open group began, or the group that it is replacing."""


@operation("steering.begin_group")
def begin_group(me: HostThread, stream_handle: int) -> None:
    stream = streams.find(me, stream_handle)
    if stream.capture is None:
        raise NpuError(Code.STREAM_NOT_CAPTURED, f"{stream} is not being captured")
    if stream in me.process.part(_OpenGroups):
        raise NpuError(Code.STREAM_TASK_GROUP_STATUS, f"{stream} has an open task group already")
    me.process.part(_OpenGroups)[stream] = len(stream.capture.tasks)


@operation("steering.end_group")
def end_group(me: HostThread, stream_handle: int) -> int:
    stream = streams.find(me, stream_handle)
    first = me.process.part(_OpenGroups).get(stream)
    graph: Capture | None = stream.capture
    if graph is None or not isinstance(first, int):
        raise NpuError(Code.STREAM_TASK_GROUP_STATUS, f"{stream} has no open task group")
    del me.process.part(_OpenGroups)[stream]
    tasks = [captured for captured in graph.tasks[first:] if graph.streams[captured.lane] is stream]
    if tasks:
        tasks[0].starts_group = True
    return me.process.handles.add(TaskGroup(graph, tasks))


@operation("steering.begin_update")
def begin_update(me: HostThread, stream_handle: int, handle: int) -> None:
    """Store the stream's next tasks, to take the place of the group's."""
    group = me.process.handles.get(handle, TaskGroup)
    stream = streams.find(me, stream_handle)
    if stream.capture:
        raise NpuError(Code.STREAM_CAPTURED, f"{stream} is being captured. Update through another stream")
    me.process.part(_OpenGroups)[stream] = group
    stream.capture = Capture(group.graph.name, me, RELAXED, [stream])


@operation("steering.end_update")
def end_update(me: HostThread, stream_handle: int) -> None:
    """Replace the group's tasks, once the stream has finished what it has queued."""
    stream = streams.find(me, stream_handle)
    group = me.process.part(_OpenGroups).get(stream)
    if not isinstance(group, TaskGroup):
        raise NpuError(Code.STREAM_TASK_GROUP_STATUS, f"{stream} is not updating a task group")
    del me.process.part(_OpenGroups)[stream]
    tasks = stream.capture.tasks
    stream.capture = None
    if tasks and len(tasks) != len(group.tasks):
        raise NpuError(Code.MODEL_UPDATE_FAILED, f"the group has {len(group.tasks)} tasks, and the update {len(tasks)}")
    if last := stream.tail():
        last.when_over(partial(_replace, group, tasks))
    else:
        _replace(group, tasks)


def _replace(group: TaskGroup, tasks: list[CapturedTask]) -> None:
    for old, new in zip(group.tasks, tasks, strict=False):
        new.lane = old.lane
        new.starts_group = old.starts_group
        group.graph.tasks[group.graph.tasks.index(old)] = new
    group.tasks = tasks or group.tasks
