"""Streams, and their tasks by id, by moment and by position."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from npudbg.trace.reader.file import as_tuple
from npudbg.trace.reader.processes import ProcessLookups
from npudbg.trace.rows import END, LAST_ID, Execution, Moment, Signal, Stream, Task

_PENDING_IN_STREAM = "SELECT * FROM _task INDEXED BY _task_by_stream WHERE stream_id = ? AND end_ns IS NULL"


class TaskLookups(ProcessLookups):
    @cached_property
    def streams(self) -> dict[int, Stream]:
        """The streams that have tasks. On each device the program's come first, then those of synchronous calls."""
        sql = """SELECT * FROM _stream s WHERE EXISTS (SELECT 1 FROM _task WHERE stream_id = s.id)
                 ORDER BY device, number IS NULL, number, id"""
        return {stream.id: stream for stream in self.all(Stream, sql)}

    @cached_property
    def devices(self) -> list[int]:
        """The devices that have tasks."""
        return sorted({stream.device for stream in self.streams.values()})

    def stream(self, stream_id: int) -> Stream:
        return self.streams.get(stream_id) or self._required(Stream, "_stream", stream_id)

    def _owner_prefix(self, stream: Stream, is_short: bool) -> str:
        """Return what tells a stream from those of other processes and devices."""
        if not self.is_a_job:
            return f"d{stream.device} " if stream.device != 0 or any(self.devices) else ""
        process = self.process(stream.process_id)
        own = (other for other in self.streams.values() if other.process_id == process.id)
        is_plain = all(other.device == stream.device for other in own)
        shows_device = not is_plain or (process.rank is None and any(self.devices))
        return (process.tag if is_short else process.title) + (f" d{stream.device} " if shows_device else " ")

    def stream_name(self, stream_id: int, is_short: bool = False) -> str:
        """Return a name such as `stream 2`. Before it stands its rank, or its device unless only device 0 was used."""
        stream = self.stream(stream_id)
        prefix = self._owner_prefix(stream, is_short)
        if stream.number is not None:
            return f"{prefix}stream {stream.number}"
        if self.is_imported:
            return prefix + ("communication" if stream.thread_id else "any stream")
        sql = "SELECT min(id) FROM _thread WHERE process_id = ?"
        main_id = self.value(sql, stream.process_id) if self.is_a_job else 0
        return f"{prefix}sync copies" + ("" if stream.thread_id in (None, main_id) else f" {stream.thread_id}")

    def signal(self, signal_id: int) -> Signal:
        """Return an event or a notify."""
        return self._required(Signal, "_signal", signal_id)

    def task(self, task_id: int | None) -> Task | None:
        if task_id is None or abs(task_id) > LAST_ID:
            return None
        return self.one(Task, "SELECT * FROM _task WHERE id = ?", task_id)

    def tasks_from(
        self,
        moment: Moment,
        forward: bool,
        where: str = "1",
        parameters: Sequence[object] = (),
        stream_id: int | None = None,
        limit: int = -1,
    ) -> Iterator[Task]:
        """Yield ended tasks, nearest to the moment first: those after it if `forward`, or else those up to it.

        `where` is a further SQL condition, in which the task is called `t`.
        """
        if stream_id is None:
            source = "_task t INDEXED BY _task_by_end WHERE"
        else:
            source = f"_task t INDEXED BY _task_by_stream WHERE t.stream_id = {stream_id:d} AND"
        if forward:
            beyond = "t.end_ns >= ? AND (t.end_ns != ? OR t.id > ?)"
            order = "t.end_ns, t.id"
        else:
            beyond = "t.end_ns <= ? AND (t.end_ns != ? OR t.id <= ?)"
            order = "t.end_ns DESC, t.id DESC"
        sql = f"SELECT t.* FROM {source} {beyond} AND ({where}) ORDER BY {order} LIMIT {limit:d}"
        return map(Task._make, self.rows(sql, (moment.time_ns, *moment, *parameters)))

    def first_from(
        self,
        moment: Moment,
        forward: bool,
        where: str = "1",
        parameters: Sequence[object] = (),
        stream_id: int | None = None,
    ) -> Task | None:
        """Return the first task that `tasks_from` yields, if there is one."""
        found = list(self.tasks_from(moment, forward, where, parameters, stream_id, 1))
        return found[0] if found else None

    def has_pending(self) -> bool:
        """Return whether any task has not ended."""
        return bool(self.value("SELECT 1 FROM _task INDEXED BY _task_by_end WHERE end_ns IS NULL LIMIT 1"))

    def pending(self, stream_id: int, limit: int) -> list[Task]:
        """Return the first tasks of a stream that have not ended."""
        return self.all(Task, f"{_PENDING_IN_STREAM} ORDER BY id LIMIT ?", stream_id, limit)

    def following(self, stream_id: int, moment: Moment, limit: int) -> list[Task]:
        """Return the stream's tasks that have not ended at the moment, in order, pending ones too."""
        ended = list(self.tasks_from(moment, True, stream_id=stream_id, limit=limit))
        return ended + self.pending(stream_id, limit - len(ended))

    def preceding(self, task: Task, limit: int) -> list[Task]:
        """Return the tasks before this one in its stream, latest first."""
        pending = []
        if task.end_ns is None:
            sql = f"{_PENDING_IN_STREAM} AND id < ? ORDER BY id DESC LIMIT ?"
            pending = self.all(Task, sql, task.stream_id, task.id, limit)
        ended = self.tasks_from(task.moment_before, False, stream_id=task.stream_id, limit=limit - len(pending))
        return pending + list(ended)

    def from_position(self, stream_id: int, position: int, limit: int) -> list[Task]:
        """Return a stream's tasks from the given position on.

        Positions have no index. They rise with end times, so a bisection over time finds the first task.
        """
        low_ns = 0
        high_ns = self.extent[1] + 1
        while low_ns < high_ns:
            middle_ns = (low_ns + high_ns) // 2
            task = self.first_from(Moment(middle_ns, 0), True, stream_id=stream_id)
            if task is None or task.position >= position:
                high_ns = middle_ns
            else:
                low_ns = task.moment.time_ns + 1
        ended = list(self.tasks_from(Moment(low_ns - 1, 0), True, "t.position >= ?", (position,), stream_id, limit))
        sql = f"{_PENDING_IN_STREAM} AND position >= ? ORDER BY id LIMIT ?"
        return ended + self.all(Task, sql, stream_id, position, limit - len(ended))

    def last_of(self, stream_id: int) -> Task | None:
        """Return the last task that was submitted to a stream."""
        pending = self.one(Task, f"{_PENDING_IN_STREAM} ORDER BY id DESC LIMIT 1", stream_id)
        return pending or self.first_from(END, False, stream_id=stream_id)

    def execution(self, task: Task) -> Execution | None:
        """Return the run of a model or a captured graph that the task belongs to."""
        return self.one(Execution, "SELECT * FROM _execution WHERE call_id = ?", task.call_id)

    def delays(self, task: Task) -> tuple[int, int]:
        """Return the time that a task took beyond its plan's: for inputs not in L2, and for shared bandwidth."""
        return self.one(as_tuple, "SELECT cold_ns, shared_ns FROM _task_delay WHERE task_id = ?", task.id) or (0, 0)

    def task_counters(self, task: Task) -> dict[str, float]:
        return dict(self.rows("SELECT metric, value FROM pmc_samples WHERE task_id = ?", (task.id,)))

    def hardware_id(self, task: Task) -> int | None:
        """Return the task's 16-bit id within its stream, as logs print it."""
        return task.hardware_id if self.is_imported else task.position & 0xFFFF

    def data_pieces(self, task_id: int, is_output: bool, slot: int) -> list[int]:
        """Return the ids of the blobs that hold an operand's bytes. The list is empty if they were not recorded."""
        sql = "SELECT blob_id FROM _task_data WHERE task_id = ? AND is_output = ? AND slot = ? ORDER BY piece"
        return self.all(int, sql, task_id, is_output, slot)
