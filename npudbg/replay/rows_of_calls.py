"""What each recorded call submitted, allocated and freed. It is read as the replay gets to it, and then forgotten."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from npudbg._core import engine
from npudbg.runtime.state.cluster import Cluster
from npudbg.trace.queries import replay as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, Call, Task

Row = TypeVar("Row", queries.LateFree, queries.RequestedBlock)
_FEWEST_CALLS_FORGOTTEN = 4096


class _ByCall(Generic[Row]):
    """Rows that come in the order of their calls."""

    def __init__(self, rows: Iterator[Row]) -> None:
        self._rows: Iterator[Row] = rows
        self._next: Row | None = next(rows, None)
        self.read: dict[int | None, deque[Row]] = defaultdict(deque)

    def of(self, call: Call) -> deque[Row]:
        while self._next and self._next.call_id <= call.id:
            self.read[self._next.call_id].append(self._next)
            self._next = next(self._rows, None)
        return self.read[call.id]


class RowsOfCalls:
    def __init__(self, trace: Trace, cluster: Cluster, has_recorded_times: bool) -> None:
        self._trace = trace
        self._cluster = cluster
        self._has_recorded_times = has_recorded_times
        self.late_frees = _ByCall(queries.late_frees(trace))
        self.blocks = _ByCall(queries.requested_blocks(trace))
        self._unread_tasks: Iterator[Task] | None = None
        self._read_until_id = 0
        self._read_until_ns = -1
        self._forgotten_before = 0
        self._still_needed: set[int] = set()
        """The calls before that one which are not forgotten."""
        self._tasks: dict[int | None, list[Task]] = defaultdict(list)
        self._recorded_ids: dict[int, int] = {}
        """The id in the recording of each call of the replay that may still need its rows."""
        self._forget_at = _FEWEST_CALLS_FORGOTTEN

    def begin(self, new_id: int, call: Call) -> None:
        """Note that the replay's call with this id stands for a recorded one."""
        self._recorded_ids[new_id] = call.id
        if len(self._recorded_ids) >= self._forget_at:
            self._forget_before(call.id)

    def _forget_before(self, call_id: int) -> None:
        """Forget the earlier calls that have returned and whose tasks have ended."""
        cluster = self._cluster
        in_use = {task.call_id for stream in cluster.streams.values() for task in stream.unfinished()}
        in_use |= {thread.call.id for thread in cluster.threads if thread.call}
        self._recorded_ids = {new: old for new, old in self._recorded_ids.items() if new in in_use}
        self._forget_at = 2 * len(self._recorded_ids) + _FEWEST_CALLS_FORGOTTEN
        self._forgotten_before = call_id
        self._still_needed = set(self._recorded_ids.values())
        self._unread_tasks = None
        for rows in (self._tasks, self.late_frees.read, self.blocks.read):
            for old in list(filter(self._is_forgotten, rows)):
                del rows[old]

    def _is_forgotten(self, call_id: int | None) -> bool:
        return (call_id or 0) < self._forgotten_before and call_id not in self._still_needed

    def _nth_task(self, call_id: int, ordinal: int, until_ns: int) -> Task | None:
        own = self._tasks[call_id]
        if self._unread_tasks is None:
            first_needed = min(self._still_needed, default=self._forgotten_before)
            self._unread_tasks = queries.tasks_as_submitted(self._trace, self._read_until_id, first_needed)
        while len(own) <= ordinal and self._read_until_ns <= until_ns:
            task = next(self._unread_tasks, None)
            if task is None:
                break
            if not self._is_forgotten(task.call_id):
                self._tasks[task.call_id].append(task)
            self._read_until_id = task.id
            self._read_until_ns = task.submit_ns
        return own[ordinal] if ordinal < len(own) else None

    def task_of(self, call: Call, ordinal: int) -> Task | None:
        """Return the nth of the tasks that a recorded call had submitted when it returned."""
        until_ns = call.end_ns if self._has_recorded_times and call.end_ns is not None else LAST_ID
        return self._nth_task(call.id, ordinal, until_ns)

    def recorded_as(self, task: engine.Task) -> Task | None:
        """Return the recorded task that one of the replay stands for."""
        call_id = self._recorded_ids.get(task.call_id)
        return None if call_id is None else self._nth_task(call_id, task.ordinal, LAST_ID)
