"""Builds the trace file of an import.

An import has two phases. While its files are read, rows are added with the files' own times. Then `start_clock` finds
the earliest time and makes those rows count from it. Tasks, calls and spans follow in bulk, and their times already
count from that origin.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sqlite_utils

from npudbg.trace.format import view_definitions
from npudbg.trace.importing.buffer import RowBuffer
from npudbg.trace.importing.folded import FoldedRows
from npudbg.trace.importing.records import (
    Allocation,
    CollectiveDetails,
    LinkUse,
    LoggedFault,
    MemoryEvent,
    OperatorStatistic,
    PeerWait,
    StepTimes,
    Tensor,
    Work,
)
from npudbg.trace.recording import FrameRow
from npudbg.trace.writer import create_tables, insert_flat, seal, set_meta

_TIME_COLUMNS = {"_sample": ["time_ns"], "_collective": ["start_ns"]}
_MEMORY_TIME_COLUMNS = {"_memory_event": ["time_ns"], "_allocation": ["alloc_ns", "free_ns"], "_error": ["time_ns"]}
_END_COLUMNS = {"_span": "end_ns", "_call": "end_ns", "_sample": "time_ns", "_memory_event": "time_ns"}
# See `insert_flat` for the marks on these names.
_TASK_COLUMNS = (
    "stream_id launch_id position start_ns end_ns busy_ns hardware_id? submit_ns call_id? span_id? stack_id? status=0"
)
_CALL_COLUMNS = "thread_id name_id start_ns end_ns stack_id? repeats=1"
_SPAN_COLUMNS = "kind name thread_id depth start_ns end_ns stack_id?"
_COLLECTIVES_THREAD = -1
"""The `thread_id` that sets a device's collectives apart from its other tasks, where neither has a stream number."""
_INSTRUCTIONS_BETWEEN_SIGNAL_CHECKS = 100_000


def _numbered(tensors: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Yield each tensor with its slot. Inputs and outputs are counted apart."""
    counts: Counter[bool] = Counter()
    for tensor in tensors:
        yield counts[tensor.is_output], tensor
        counts[tensor.is_output] += 1


class TraceBuilder:
    """A trace that is being filled by an import. Methods that are named after a thing return its id."""

    def __init__(self, path: Path) -> None:
        self.facts: dict[str, object] = {"source": "measured"}
        """What goes into the view `meta`."""
        self.memory_has_times = True
        """False if the times of memory events are only their order."""
        self._path = path
        self._db = sqlite3.connect(path, isolation_level=None)
        self._db.execute("PRAGMA journal_mode = OFF")
        # Calling into Python now and then lets Ctrl-C stop a long statement.
        self._db.set_progress_handler(lambda: 0, _INSTRUCTIONS_BETWEEN_SIGNAL_CHECKS)
        create_tables(self._db)
        tables = sqlite_utils.Database(self._db, execute_plugins=False, recursive_triggers=False).tables
        self._indexes = [
            (table, index) for table in tables for index in table.indexes if index.origin == "c" and not index.partial
        ]
        for _, index in self._indexes:  # It is faster to build them at the end.
            self._db.execute(f"DROP INDEX {index.name}")
        self._rows = RowBuffer(self._db)
        self._origin_ns = 0

    def close(self) -> None:
        self._db.close()

    # What other rows refer to

    def name(self, text: str) -> int:
        return self._rows.name(text)

    def stack(self, frames: Sequence[FrameRow]) -> int:
        return self._rows.stack(frames)

    def series(self, device: int | None, name: str, series: str) -> int:
        return self._rows.once("_series", device, name, series)

    def stream(self, process_id: int, device: int, number: int | None, is_for_collectives: bool = False) -> int:
        thread_id = _COLLECTIVES_THREAD if is_for_collectives and number is None else None
        return self._rows.once("_stream", device, number, None, thread_id, False, 0, None, 0, None, process_id)

    def add_process(self, rank: int | None) -> int:
        """Add a process. The first takes the place of the nameless one that every trace starts with."""
        return self._rows.add("_process", rank, None, None)

    def add_thread(self, process_id: int, name: str) -> int:
        return self._rows.add("_thread", name, 0, process_id)

    def add_launch(self, work: Work) -> int:
        attrs = json.dumps(work.attrs)
        plan = work.kind, work.name, work.op_type, attrs, work.resource, work.units, 0, 0, False
        launch_id = self._rows.add("_launch", self._rows.add("_plan", *plan), None)
        for slot, tensor in _numbered(work.tensors):
            space = "unknown" if tensor.data is None else "dump"
            layout = tensor.dtype, json.dumps(tensor.shape), tensor.format
            place = space, tensor.address, tensor.size_bytes
            self._rows.row("_operand", launch_id, tensor.is_output, slot, *layout, *place, None, None, None)
        return launch_id

    # Rows with the files' own times, or with none

    def add_sample(self, series_id: int, time_ns: int, value: float) -> None:
        self._rows.row("_sample", series_id, time_ns, value)

    def add_allocation(self, allocation: Allocation, free_ns: int | None = None) -> int:
        allocation_id = self._rows.new_id("_allocation")
        self.end_allocation(allocation_id, allocation, free_ns)
        return allocation_id

    def end_allocation(
        self, allocation_id: int, allocation: Allocation, free_ns: int | None, free_stack_id: int | None = None
    ) -> None:
        """Record when and where an allocation that was added before is freed."""
        block = allocation.device, allocation.pool, allocation.address, allocation.size_bytes, allocation.actual_bytes
        life = allocation.alloc_ns, allocation.alloc_stack_id, free_ns, free_stack_id
        self._rows.row("_allocation", allocation_id, *block, None, "buffer", *life, None, None, None, allocation.name)

    def add_memory_event(self, event: MemoryEvent) -> int:
        return self._rows.add(
            "_memory_event",
            event.time_ns,
            event.device,
            self._rows.once("_pool", event.device, event.pool),
            event.action.value,
            event.address,
            event.size_bytes,
            event.allocation_id,
            event.stack_id,
            event.allocated_bytes,
            event.actual_bytes,
            event.stream_key,
        )

    def add_failed_allocation(self, event: MemoryEvent, code: int | None, message: str) -> None:
        details = json.dumps({"memory_event_id": self.add_memory_event(event)})
        self._rows.add("_error", event.time_ns, code, None, message, details, None, event.device)

    def add_collective(
        self, device: int, name: str, op_type: str | None, start_ns: int, duration_ns: int, details: CollectiveDetails
    ) -> int:
        return self._rows.add("_collective", device, name, op_type, start_ns, duration_ns, *details)

    def add_peer_wait(self, collective_id: int, wait: PeerWait) -> None:
        self._rows.row("_peer_wait", collective_id, *wait)

    def add_link_use(self, device: int, use: LinkUse) -> None:
        self._rows.row("_link_use", device, *use)

    def add_rank(self, device: int, rank: int | None, files: Sequence[Sequence[str]]) -> None:
        self._rows.row("_rank", device, rank, json.dumps(files))

    def add_folded(self, folded: FoldedRows, devices: Mapping[int, int]) -> None:
        """Add what is kept of one rank's own trace. `devices` gives the new number of each of its devices."""
        ids = {}
        for own_id, device, *cells in folded.collectives:
            ids[own_id] = self._rows.add("_collective", devices[device], *cells)
        for own_id, *cells in folded.peer_waits:
            self._rows.row("_peer_wait", ids[own_id], *cells)
        for table, rows in folded.by_device.items():
            for device, *cells in rows:
                self._rows.row(table, devices[device], *cells)

    def add_step_times(self, device: int, times: StepTimes) -> None:
        self._rows.row("_step", device, *times)

    def add_operator_statistic(self, device: int, statistic: OperatorStatistic) -> None:
        self._rows.row("_op_statistic", device, *statistic)

    def add_logged_fault(self, fault: LoggedFault) -> None:
        details = json.dumps(fault.details)
        error_id = self._rows.add("_error", None, fault.code, fault.task_id, fault.message, details, None, fault.device)
        self._rows.row("_logged", error_id, fault.stream, fault.kernel)

    def add_note(self, file: str, level: str, text: str, count: int | None) -> None:
        self._rows.add("_import_note", file, level, text, count)

    def _value(self, sql: str, *parameters: object) -> Any:
        return self._db.execute(sql, parameters).fetchone()[0]

    def start_clock(self, earliest_elsewhere_ns: int | None) -> int:
        """Make all times so far count from the earliest one, and return that origin.

        The argument is the earliest time among the rows that are still to come.
        """
        self._rows.flush()
        timed = _TIME_COLUMNS | _MEMORY_TIME_COLUMNS if self.memory_has_times else _TIME_COLUMNS
        starts = [self._value(f"SELECT min({columns[0]}) FROM {table}") for table, columns in timed.items()]
        self._origin_ns = min((start for start in (*starts, earliest_elsewhere_ns) if start is not None), default=0)
        for table, columns in timed.items():
            changes = ", ".join(f"{column} = {column} - :origin" for column in columns)
            self._db.execute(f"UPDATE {table} SET {changes}", {"origin": self._origin_ns})
        return self._origin_ns

    # Rows whose times count from the origin. In a flat list the rows lie end to end, and an id of -1 means none.

    def write_tasks(self, flat: list[int]) -> None:
        """Append tasks in the order of their ends. Their ids count from 1.

        A row is a stream, a launch, the position in the stream, the start, the end, the stream's busy time so far, the
        hardware's id, the time of submission, and the call, span and stack that launched it.
        """
        insert_flat(self._db, "_task", tuple(_TASK_COLUMNS.split()), flat)

    def write_calls(self, flat: list[int]) -> None:
        """Append calls of the runtime. A row is a thread, a name, the start, the end and a stack."""
        insert_flat(self._db, "_call", tuple(_CALL_COLUMNS.split()), flat)

    def write_spans(self, flat: list[Any]) -> None:
        """Append spans. A row is the kind and name as texts, a thread, the depth, the start, the end and a stack."""
        insert_flat(self._db, "_span", tuple(_SPAN_COLUMNS.split()), flat)

    def write_samples(self, flat: list[Any]) -> None:
        """Append samples of counters. A row is a series, the time and the value."""
        insert_flat(self._db, "_sample", ("series_id", "time_ns", "value"), flat)

    def write_task_counters(self, flat: list[Any]) -> None:
        """Add the counters of tasks. A row is a task, the counter's name and its value."""
        insert_flat(self._db, "_task_counter", ("task_id", "name_id", "value"), flat, "REPLACE")

    def _append_task(self, work: Work, stream_id: int, **columns: int | None) -> int:
        task_id: int = self._value("SELECT coalesce(max(id), 0) + 1 FROM _task")
        position = self._value("SELECT count(*) FROM _task WHERE stream_id = ?", stream_id)
        task = {
            "id": task_id,
            "stream_id": stream_id,
            "launch_id": self.add_launch(work),
            "position": position,
        } | columns
        insert_flat(self._db, "_task", tuple(task), list(task.values()))
        return task_id

    def write_untimed_task(self, work: Work, stream_id: int, duration_ns: int) -> int:
        """Append a task of which only the duration is known, just after all others. Return its id."""
        start_ns = self._value("SELECT coalesce(max(end_ns), 0) FROM _task")
        busy_ns = duration_ns + self._value(
            "SELECT coalesce(max(busy_ns), 0) FROM _task WHERE stream_id = ?", stream_id
        )
        times = {"submit_ns": start_ns, "start_ns": start_ns, "end_ns": start_ns + duration_ns, "busy_ns": busy_ns}
        return self._append_task(work, stream_id, status=0, **times)

    def add_block_counter(self, task_id: int, block: int, core: str, metric: str, value: float) -> None:
        self._rows.row("_block_counter", task_id, block, core, self.name(metric), value)

    def write_dumped_task(
        self, work: Work, stream_id: int, hardware_id: int | None, time_ns: int, has_failed: bool
    ) -> int:
        """Append a task that takes no time and holds the bytes of its operands. Return its id."""
        times = {"submit_ns": time_ns, "end_ns": time_ns, "busy_ns": 0}
        task_id = self._append_task(work, stream_id, status=1 if has_failed else 0, hardware_id=hardware_id, **times)
        for slot, tensor in _numbered(work.tensors):
            blob_ids = self._rows.pieces(tensor.data) if tensor.data else None
            for piece, blob_id in enumerate(blob_ids or ()):
                self._rows.row("_task_data", task_id, tensor.is_output, slot, piece, blob_id)
        return task_id

    def finish(self) -> None:
        """Add the indexes, the facts and the views, and leave one sealed file."""
        self._rows.flush()
        for table, index in self._indexes:
            table.create_index(index.columns, index.name)
        ends = [self._value(f"SELECT max({column}) FROM {table}") or 0 for table, column in _END_COLUMNS.items()]
        self.facts |= {"origin_ns": self._origin_ns, "end_ns": max(ends), "status": "complete"}
        if not self.memory_has_times:
            self.facts["memory_clock"] = "order"
        set_meta(self._db, self.facts)
        self._db.executescript(view_definitions(self._origin_ns, self.memory_has_times))
        self.close()
        seal(self._path)
