"""A trace's kernels and communication operators in the columns of msprof's op_summary."""

import csv
import heapq
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, Any

from npudbg.formats.descriptions import TENSOR_COLUMNS, about_launch
from npudbg.formats.write_chrome import microseconds
from npudbg.text import csv_cell
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Task

_COLUMNS = [
    "Device_id", "Model ID", "Task ID", "Stream ID", "Op Name", "OP Type", "OP State", "Task Type",
    "Task Start Time(us)", "Task Duration(us)", "Task Wait Time(us)", "Block Num", "Mix Block Num", "HF32 Eligible",
    *TENSOR_COLUMNS, "Context ID",
]  # fmt: skip
Row = tuple[int, int, dict[str, Any]]


def _tasks(trace: Trace) -> Iterator[Row]:
    """A trace with neither kernels nor communication gives the tasks that it has."""
    listed = "SELECT l.id FROM _launch l JOIN _plan p ON p.id = l.plan_id WHERE kind IN ('kernel', 'collective')"
    where = f"launch_id IN ({listed})" if trace.value(listed + " LIMIT 1") or not trace.is_imported else "1"
    about = lru_cache(20_000)(lambda launch_id: about_launch(trace.launch(launch_id)))
    for task in map(
        Task._make, trace.rows(f"SELECT * FROM _task WHERE start_ns <= end_ns AND {where} ORDER BY start_ns, id")
    ):
        stream = trace.stream(task.stream_id)
        cells = {"Device_id": stream.device, "Task ID": trace.hardware_id(task), "Stream ID": stream.number}
        yield (
            task.start_ns or 0,
            task.duration_ns or 0,
            cells | about(task.launch_id) | trace.task_counters(task) | {"Op Name": trace.plan_of(task).name},
        )


def _collectives(trace: Trace) -> Iterator[Row]:
    sql = """SELECT start_ns, dur_ns, device, name, op_type FROM _collective
             WHERE NOT EXISTS (SELECT 1 FROM _plan WHERE kind = 'collective') ORDER BY start_ns"""
    for start_ns, duration_ns, device, name, op_type in trace.rows(sql):
        yield (
            start_ns,
            duration_ns,
            {"Device_id": device, "Op Name": name, "OP Type": op_type, "Task Type": "COMMUNICATION"},
        )


def write_summary(trace: Trace, file: IO[str]) -> int:
    """`OP State` says `simulated` where the figures are."""
    sql = """SELECT DISTINCT metric FROM _plan_counter
             UNION ALL SELECT text FROM _name WHERE id IN (SELECT name_id FROM _task_counter)"""
    columns = list(dict.fromkeys([*_COLUMNS, *trace.all(str, sql)]))
    shared = {"Model ID": 0xFFFFFFFF, "OP State": "simulated" if trace.meta.get("source") == "simulated" else None}
    writer, count, last_end = csv.writer(file, lineterminator="\n"), 0, None
    writer.writerow(map(csv_cell, columns))
    for start_ns, duration_ns, cells in heapq.merge(_tasks(trace), _collectives(trace), key=lambda row: row[0]):
        gap_ns, last_end = 0 if last_end is None else max(start_ns - last_end, 0), start_ns + duration_ns
        cells |= shared | {"Task Duration(us)": microseconds(duration_ns), "Task Wait Time(us)": microseconds(gap_ns)}
        row = ["N/A" if cells.get(name) is None else csv_cell(str(cells[name])) for name in columns]
        row[columns.index("Task Start Time(us)")] = microseconds(trace.origin_ns + start_ns) + "\t"  # So it stays text.
        writer.writerow(row)
        count += 1
    return count
