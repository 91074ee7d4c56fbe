"""One run of a model or a captured graph: tasks on several streams that succeed or fail together."""

from npudbg._core.engine import Status, Task
from npudbg.kernels.operator import KernelFault
from npudbg.runtime.state.objects import Stream
from npudbg.runtime.state.work import work_of
from npudbg.trace import rows
from npudbg.trace.recording import Recording


class Execution:
    def __init__(self, recording: Recording, call_id: int, model: str, stream: Stream) -> None:
        self._recording = recording
        self.call_id = call_id
        self.model = model
        self.stream = stream
        self.number = recording.new_id(f"execution of {model}")
        self.title = f"{model} #{self.number}"
        self.failed: Task | None = None
        self.fault: KernelFault | None = None
        self.last: Task | None = None
        """The last task on the stream that the program named. The run is over when that task is."""
        self._tasks: list[Task] = []
        self._start_ns: int | None = None
        self._end_ns: int | None = None
        self._write()

    def _write(self) -> None:
        failed_id = self.failed.id if self.failed else None
        times = self._start_ns, self._end_ns
        self._recording.write(rows.Execution(self.call_id, self.model, self.number, self.stream.id, *times, failed_id))

    def add(self, task: Task) -> None:
        task.execution = self
        task.cancelled = self.failed is not None and work_of(task).signal is None
        self._tasks.append(task)
        if task.stream is self.stream:
            self.last = task

    def ended(self) -> None:
        assert self.last is not None
        self._start_ns = min((task.start_ns for task in self._tasks if task.start_ns >= 0), default=None)
        self._end_ns = self.last.end_ns
        self._tasks = []
        self._write()

    def fail(self, task: Task, fault: KernelFault) -> Stream:
        """Drop the rest of the run, except its events. Return the stream that reports the fault."""
        self.failed = task
        self.fault = fault
        for other in self._tasks:
            other.cancelled = other.status == Status.PENDING and work_of(other).signal is None
        if task.stream is not self.stream:
            task.stream.reap()
            task.stream.fault = None
            self.stream.fault = task
        self._write()
        return self.stream
