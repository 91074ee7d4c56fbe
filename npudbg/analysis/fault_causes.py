"""Which faults are only consequences of earlier ones.

A task that fails or is dropped leaves its outputs stale, and whatever is computed from them is spoiled too. So the
tasks from the first fault to the last are walked in order, keeping the addresses that each first cause has spoiled.
"""

from typing import Any

from npudbg.analysis import logged_dumps
from npudbg.analysis.work import work_of
from npudbg.diagnosis.codes import FATAL, Code
from npudbg.trace.queries.faults import was_record_dropped
from npudbg.trace.ranges import Ranges
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Error, Task

_MOST_TASKS_FOLLOWED = 200_000


def failed_task(trace: Trace, error: Error) -> Task:
    task = trace.task(error.task_id)
    if task is None:
        raise trace.damaged(f"the failed task {error.task_id} is missing")
    return task


class _Walk:
    """The state of the walk. A `root` is the id of a fault that follows from no other."""

    def __init__(self, trace: Trace, faults: list[Error]) -> None:
        self.trace = trace
        self.faults = faults
        self.roots: dict[int, int] = {}
        """The root of each fault that is a consequence."""
        self._fault_of_task = {fault.task_id: fault for fault in faults}
        self._spoiled_by: dict[int, Ranges] = {}
        self._latest_root = faults[0].id
        self._is_served = trace.has_requests()
        self._first_with_value: dict[tuple[str | None, object], int] = {}

    def visit(self, task: Task) -> None:
        work = work_of(self.trace, task.launch_id)
        root = next((root for root, ranges in self._spoiled_by.items() if ranges.overlaps(work.reads)), None)
        if fault := self._fault_of_task.get(task.id):
            cause = self._cause_of(fault, task, root)
            if cause is not None:
                self.roots[fault.id] = cause
            root = self._latest_root = self.roots.get(fault.id, fault.id)
        elif task.status == "dropped":
            root = self._latest_root
        for ranges in self._spoiled_by.values():
            ranges.remove(work.writes)
        if root is not None:
            self._spoiled_by.setdefault(root, Ranges()).add(work.writes)

    def _cause_of(self, fault: Error, task: Task, spoiler_of_inputs: int | None) -> int | None:
        details = self.trace.parse(fault.details)
        if self.trace.plan_of(task).kind == "collective" and (first := self._fault_of_other_rank(fault, details)):
            return self.roots.get(first, first)
        if "injected" in details or "address" in details or fault.code in FATAL:
            return None  # Such a fault happens whatever the task reads.
        if self._is_served and "value" in details:  # A server runs a bad sample again, to find it.
            node = self.trace.launch(task.launch_id).node
            first = self._first_with_value.setdefault((node, details["value"]), fault.id)
            return None if first == fault.id else first
        if fault.code == Code.WAIT_TIMEOUT and fault.id != self._latest_root and was_record_dropped(self.trace, task):
            return self._latest_root
        return spoiler_of_inputs

    def _fault_of_other_rank(self, fault: Error, details: dict[str, Any]) -> int | None:
        """Return the earlier fault that this rank of a collective only heard of."""
        for earlier in self.faults:
            is_same_event = (earlier.time_ns, earlier.code) == (fault.time_ns, fault.code)
            if earlier.id < fault.id and (is_same_event or earlier.task_id == details.get("follows_task_id")):
                return earlier.id
        return None


def causes(trace: Trace, errors: list[Error]) -> dict[int, int]:
    """Return, for each error that follows from an earlier one, the id of the first cause."""
    if trace.is_imported:
        return logged_dumps.causes(trace, errors)
    faults = [error for error in errors if error.task_id]
    if len(faults) < 2:
        return {}
    walk = _Walk(trace, faults)
    last = failed_task(trace, faults[-1]).moment
    for task in trace.tasks_from(failed_task(trace, faults[0]).moment_before, True, limit=_MOST_TASKS_FOLLOWED):
        if task.moment > last:
            break
        walk.visit(task)
    return walk.roots
