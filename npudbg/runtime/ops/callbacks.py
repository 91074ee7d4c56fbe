"""Host functions in stream order, and the report threads that run them."""

from collections.abc import Callable
from functools import partial

from npudbg._core.engine import Action, Flag, Status, Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.ops import streams
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import HostThread, Stream
from npudbg.runtime.state.work import control_work

WAITS_FOR_REPORT = "a callback to run"
Report = tuple[Task, Callable[[], object] | None]


def _served_by(machine: Machine, thread_id: int) -> list[Stream]:
    return [stream for stream in machine.streams.values() if stream.report_thread == thread_id]


def _wake(machine: Machine, thread_id: int) -> None:
    thread = machine.threads.get(thread_id)
    if thread and thread.waits_for is WAITS_FOR_REPORT:
        thread.wake_now()


@operation("callbacks.subscribe")
def subscribe(machine: Machine, me: HostThread, thread_id: int, stream_handle: int) -> None:
    stream = streams.find(machine, me, stream_handle)
    if stream.report_thread is not None:
        raise NpuError(Code.STREAM_SUBSCRIBE, f"{stream} already has a report thread")
    if any(other.context.device is not stream.context.device for other in _served_by(machine, thread_id)):
        raise NpuError(Code.THREAD_SUBSCRIBE, "the thread already serves a stream of another device")
    stream.report_thread = thread_id


@operation("callbacks.unsubscribe")
def unsubscribe(machine: Machine, me: HostThread, thread_id: int, stream_handle: int) -> None:
    stream = streams.find(machine, me, stream_handle)
    if stream.report_thread != thread_id:
        code = Code.STREAM_SUBSCRIBE if stream.report_thread is None else Code.THREAD_SUBSCRIBE
        raise NpuError(code, f"the thread is not the report thread of {stream}")
    stream.report_thread = None
    _wake(machine, thread_id)


def _post(machine: Machine, task: Task) -> None:
    thread_id, function = task.payload
    if thread_id in machine.threads:
        machine.threads[thread_id].reports.append((task, function))
        _wake(machine, thread_id)


@operation("callbacks.launch")
def launch(machine: Machine, me: HostThread, stream_handle: int, blocking: bool) -> Task:
    """Queue a callback that does nothing until `attach` gives it a function."""
    stream = streams.find(machine, me, stream_handle)
    if stream.report_thread is None:
        raise NpuError(Code.STREAM_NO_CB_REG, f"{stream} has no report thread. Call subscribe_report first")
    thread_id, name = stream.report_thread, "blocking callback" if blocking else "callback"
    work = machine.launches.get(name)
    if work is None:
        action = Action.WAIT if blocking else Action.RUN
        work = machine.launches[name] = control_work(machine, stream.context.device, "callback", name, action)
        setattr(work, "on_start" if blocking else "on_end", partial(_post, machine))
    task = streams.submit(machine, me, stream, work, Flag() if blocking else None)
    task.payload = thread_id, None
    return task


def attach(task: Task, function: Callable[[], object]) -> None:
    task.payload = task.payload[0], function


def collect(machine: Machine, me: HostThread, timeout_ms: int) -> list[Report]:
    """Wait for callbacks that are due on this thread. The caller runs each, and then `finish` if it blocks."""
    deadline_ns = me.deadline(timeout_ms)
    if not me.reports and not _served_by(machine, me.id):
        me.call.idle = True
        machine.gate.miss(me)
        raise NpuError(Code.THREAD_SUBSCRIBE, "the thread is subscribed to no stream")
    while not me.reports:
        if not _served_by(machine, me.id) or not machine.gate.wait(me, WAITS_FOR_REPORT, deadline_ns, False, True):
            me.call.idle = True
            if timeout_ms == 0:
                machine.gate.miss(me)
            raise NpuError(Code.REPORT_TIMEOUT, "no callback came")
    return take(machine, me, tuple(task.stream.id for task, _ in me.reports))


@operation("callbacks.take")
def take(machine: Machine, me: HostThread, stream_ids: tuple[int, ...]) -> list[Report]:
    """One callback of each of these streams. Under another schedule, a replay has to wait for them."""
    taken = []
    for stream_id in stream_ids:
        while not (due := [report for report in me.reports if report[0].stream.id == stream_id]):
            machine.gate.wait(me, WAITS_FOR_REPORT)
        me.reports.remove(due[0])
        me.learn(due[0][0].stamp())
        taken.append(due[0])
    return taken


@operation("callbacks.finish")
def finish(machine: Machine, me: HostThread, stream_id: int) -> None:
    """Let a stream go on that a callback held."""
    task = machine.streams[stream_id].head() if stream_id in machine.streams else None
    if task and task.flag and task.status == Status.PENDING and task.launch.on_start:
        machine.engine.set_flag(task.flag, seen=me.seen)
