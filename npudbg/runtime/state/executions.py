"""One run of a model or a captured graph: tasks on several streams that stand and fall together."""

from typing import cast

from npudbg._core.engine import Status, Task
from npudbg.kernels.operator import KernelFault
from npudbg.runtime.ops import streams
from npudbg.runtime.state.machine import Machine, operation
from npudbg.runtime.state.objects import HostThread, Stream
from npudbg.runtime.state.work import work_of


class Execution:
    def __init__(self, machine: Machine, call_id: int, model: str, stream: Stream) -> None:
        self._machine, self.call_id, self.model, self.stream = machine, call_id, model, stream
        self.number = machine.recording.new_id(f"execution of {model}")
        self.title = f"{model} #{self.number}"
        self.failed: Task | None = None
        self.fault: KernelFault | None = None
        self.last: Task | None = None
        self._tasks: list[Task] = []
        self._times: tuple[int | None, int | None] = None, None
        self._write()

    def _write(self) -> None:
        failed_id = self.failed and self.failed.id
        self._machine.recording.row(
            "_execution", self.call_id, self.model, self.number, self.stream.id, *self._times, failed_id
        )

    def add(self, task: Task) -> None:
        task.execution, task.cancelled = self, bool(self.failed) and work_of(task).signal is None
        self._tasks.append(task)
        if task.stream is self.stream:
            self.last = task

    def ended(self) -> None:
        starts = [task.start_ns for task in self._tasks if task.start_ns >= 0]
        self._times = min(starts, default=None), self._machine.engine.now_ns
        self._tasks = []
        self._write()

    def fail(self, task: Task, fault: KernelFault) -> Stream:
        """Drop the rest, except its events. Returns the stream that reports the fault."""
        self.failed, self.fault = task, fault
        for other in self._tasks:
            other.cancelled = other.status == Status.PENDING and work_of(other).signal is None
        if task.stream is not self.stream:
            task.stream.reap()
            task.stream.fault, self.stream.fault = None, task
        self._write()
        return self.stream


@operation("executions.begin")
def begin(machine: Machine, me: HostThread, model: str, stream_handle: int) -> None:
    """The tasks that the call submits from now on are one run. Inside a capture they belong to that graph's."""
    stream = streams.find(machine, me, stream_handle)
    me.execution = None if stream.capture else Execution(machine, me.call.id, model, stream)


@operation("executions.end")
def end(machine: Machine, me: HostThread) -> Execution | None:
    execution, me.execution = cast("Execution | None", me.execution), None
    if execution and execution.last:
        execution.last.when_over(execution.ended)
    return execution
