"""Writes a trace's kernels and communication operators in the columns of msprof's op_summary."""

import csv
import heapq
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple

from npudbg.formats.descriptions import TENSOR_COLUMNS, about_launch
from npudbg.formats.write_chrome import microseconds
from npudbg.text import csv_cell
from npudbg.trace.queries import exports
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Task

_START_COLUMN = "Task Start Time(us)"
_COLUMNS = [
    "Device_id",
    "Model ID",
    "Task ID",
    "Stream ID",
    "Op Name",
    "OP Type",
    "OP State",
    "Task Type",
    _START_COLUMN,
    "Task Duration(us)",
    "Task Wait Time(us)",
    "Block Num",
    "Mix Block Num",
    "HF32 Eligible",
    *TENSOR_COLUMNS,
    "Context ID",
]
NO_MODEL = 0xFFFFFFFF


class _Row(NamedTuple):
    start_ns: int
    duration_ns: int
    cells: dict[str, Any]


def cells_of(trace: Trace, task: Task, about: dict[str, str]) -> dict[str, Any]:
    """Return what op_summary says of a task apart from its times, given what it says of the task's launch."""
    stream = trace.stream(task.stream_id)
    plan = trace.plan_of(task)
    cells = {
        "Device_id": stream.device,
        "Task ID": trace.hardware_id(task),
        "Stream ID": stream.number,
        **about,
        **trace.task_counters(task),
        "Op Name": plan.name,
    }
    if card := trace.card_kernel(plan.id):
        cells |= {"Op Name": card.name, "OP Type": card.op_type}
        if plan.resource != "aicpu":
            cells["Task Type"] = card.core
    return cells


def _task_rows(trace: Trace) -> Iterator[_Row]:
    """Yield the kernels and collectives. An import that has neither gives whatever tasks it has."""
    is_selective = exports.has_kernels_or_collectives(trace) or not trace.is_imported
    about = lru_cache(20_000)(lambda launch_id: about_launch(trace.launch(launch_id)))
    for task in exports.tasks_by_start(trace, only_kernels_and_collectives=is_selective):
        yield _Row(task.start_ns or 0, task.duration_ns or 0, cells_of(trace, task, about(task.launch_id)))


def _collective_rows(trace: Trace) -> Iterator[_Row]:
    for device, name, op_type, start_ns, duration_ns in exports.collectives_without_tasks(trace):
        cells = {"Device_id": device, "Op Name": name, "OP Type": op_type, "Task Type": "COMMUNICATION"}
        yield _Row(start_ns, duration_ns, cells)


def write_summary(trace: Trace, file: IO[str]) -> int:
    """Write the table, and return its number of rows. The column `OP State` marks simulated figures."""
    columns = list(dict.fromkeys([*_COLUMNS, *exports.task_counter_names(trace)]))
    state = "simulated" if trace.meta.get("source") == "simulated" else None
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(csv_cell, columns))
    count = 0
    last_end_ns = None
    rows = heapq.merge(_task_rows(trace), _collective_rows(trace), key=lambda row: row.start_ns)
    for start_ns, duration_ns, cells in rows:
        wait_ns = 0 if last_end_ns is None else max(start_ns - last_end_ns, 0)
        last_end_ns = start_ns + duration_ns
        cells["Model ID"] = NO_MODEL
        cells["OP State"] = state
        cells["Task Duration(us)"] = microseconds(duration_ns)
        cells["Task Wait Time(us)"] = microseconds(wait_ns)
        texts = ["N/A" if cells.get(name) is None else csv_cell(str(cells[name])) for name in columns]
        # As in msprof's own files, a tab keeps spreadsheets from rounding the start.
        texts[columns.index(_START_COLUMN)] = microseconds(trace.origin_ns + start_ns) + "\t"
        writer.writerow(texts)
        count += 1
    return count
