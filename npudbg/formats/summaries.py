"""Reads the tables of tasks and of time: op_summary, kernel_details, task_time, op_statistic and step_trace_time."""

import re
from array import array
from itertools import pairwise

from npudbg._core.staged import Type
from npudbg.formats import descriptions
from npudbg.formats.builder import Builder
from npudbg.formats.collectives import Collectives
from npudbg.formats.headers import REQUIRED_COLUMNS, folded
from npudbg.formats.runs import Run, small_number
from npudbg.formats.staging import Staging, Track
from npudbg.formats.tables import Row, Table
from npudbg.trace.importing.records import OperatorStatistic, StepTimes

_TEXT_COLUMNS = {
    "OP Type": "OP Type|Type",
    "Task Type": "Task Type|Accelerator Core|kernel_type",
    "HF32 Eligible": "HF32 Eligible",
    **{title: title for title in descriptions.TENSOR_COLUMNS},
}
_COUNT_COLUMNS = {"Block Num": "Block Num|Block Dim", "Mix Block Num": "Mix Block Num|Mix Block Dim"}
_WAIT_COLUMN = "Task Wait Time|Wait Time"
_COUNTER = re.compile(
    r"ai[cv]_|aicore_time|hbm_latency|(vec|mac|scalar|mte\d|fixpipe)\w*_time"
    r"|.*(_ratio|_cycles|_rate|_fops|_bw|_bw_\w+|_datas|_hit|_allocate|memory_bound|utilization)\b"
)
_TOO_LATE_NS = 1 << 62
_CALENDAR_TIME_NS = 10**17
"""A time beyond this counts from 1970, and so has more digits than a spreadsheet keeps."""
_STEP_DEPTH = -1


def finish_table(builder: Builder, table: Table, count: int) -> None:
    """Note what was read from a table and what was not. Refuse a table none of whose rows could be used."""
    source = table.source
    rows = table.skipped_rows
    cells = table.unreadable_cells
    if rows.count and not count:
        example = f", such as {cells.first}" if cells.count else ""
        raise source.refuse(
            f"has no usable row: all {rows.count:,} are cut off or lack a value that is needed{example}"
        )
    if not count:
        builder.note(source, "warning", "the table has no rows of a device")
    builder.note(source, "read", "rows", count)
    builder.note(source, "skipped", f"rows that are cut off or lack a needed value, first at {rows.first}", rows.count)
    builder.note(source, "skipped", f"cells that hold no usable number, first {cells.first}", cells.count)
    builder.note(source, "left out", "lines above the header", table.lines_above)
    builder.note(source, "left out", "rows of totals", table.total_rows)


def is_rounded(table: Table, names: str, unstated_unit: str = "us") -> bool:
    """Return whether timestamps have lost digits. Profilers write 19, a double keeps about 16 and a spreadsheet 15."""
    column = table.column(names)
    if column is None or any(row.cells[column].endswith("\t") for row in table.sample):
        return False  # The tab after a profiler's timestamp is gone once anything has taken it for a number.
    times_ns = table.sampled(names, unstated_unit)
    # Among few times, a round last digit could be chance.
    step_ns = 50 if len(times_ns) >= 8 else 1000
    return bool(times_ns) and all(time > _CALENDAR_TIME_NS and time % step_ns == 0 for time in times_ns)


def _counter_name(title: str) -> str:
    """Return a counter's name as msprof spells it, whatever became of its letter case and underscores."""
    name = re.sub(r"\s+", "_", re.sub(r"\s+\(", "(", folded(title)))
    return name.replace("(gb/s)", "(GB/s)").replace("(kb)", "(KB)")


def counter_columns_of(table: Table) -> dict[int, str]:
    return {column: name for column, name in enumerate(map(_counter_name, table.titles)) if _COUNTER.match(name)}


class _StartTimes:
    """Gives the start of each row of a task table, and makes up for what the column of starts has suffered."""

    def __init__(self, builder: Builder, run: Run, table: Table) -> None:
        self._table = table
        self._column, self._duration_column, _ = REQUIRED_COLUMNS[table.source.kind]
        self._unit = "us"
        if self._is_in_unstated_nanoseconds():
            builder.note(table.source, "repaired", "start times have no unit, and were read as ns")
            self._unit = "ns"
        self.are_rounded = is_rounded(table, self._column, self._unit)
        self.are_lost = self.are_rounded and self._are_lost()
        """Whether so few digits are left, as in 1.73641E+15, that the starts no longer tell the tasks apart."""
        self._last_end_ns: int | None = None
        if self.are_lost and not run.of_kind("chrome"):
            self._explain_loss(builder)
        elif self.are_rounded:
            what = "its timestamps were rounded, as by a spreadsheet, so order and gaps are inexact"
            builder.note(table.source, "warning", what)

    def _is_in_unstated_nanoseconds(self) -> bool:
        """Return True for the releases that wrote starts in ns with no unit. As µs, those lie absurdly far apart."""
        table = self._table
        texts = [table.label(row, self._column) or "" for row in table.sample]
        if table.unit(self._column) or any(re.search("[.,]", text) and "e" not in text.lower() for text in texts):
            return False
        starts = table.sampled(self._column, "ns")
        if max(starts, default=0) > _CALENDAR_TIME_NS:
            return True
        timed = sorted(zip(starts, table.sampled(self._duration_column), strict=False))
        is_far = [(later - start) * 1000 >= 900 * took for (start, took), (later, _) in pairwise(timed) if took > 0]
        return is_far.count(True) > len(is_far) / 2

    def _are_lost(self) -> bool:
        table = self._table
        starts = table.sampled(self._column, self._unit)
        if any(start % 1_000_000 for start in starts):
            return False
        has_exponents = any("e" in (table.text(row, self._column) or "").lower() for row in table.sample)
        return has_exponents or len(set(starts)) <= len(starts) / 3

    def _explain_loss(self, builder: Builder) -> None:
        table = self._table
        example = next(filter(None, (table.text(row, self._column) for row in table.sample)))
        loss = f"start times that were rounded, as by a spreadsheet, to numbers like {example}"
        if table.column(_WAIT_COLUMN) is None and len(table.sample) > 1:
            raise table.source.refuse(
                f"has {loss}, so its tasks cannot be placed", "Use the file that the profiler wrote"
            )
        what = f"it has {loss}; tasks are placed one after another by their wait times, so any overlap is lost"
        builder.note(table.source, "repaired", what)

    def of(self, row: Row, duration_ns: int) -> int | None:
        start_ns = self._table.nanoseconds(row, self._column, self._unit)
        if self.are_lost and start_ns is not None:
            if self._last_end_ns is not None:
                start_ns = self._last_end_ns + max(self._table.nanoseconds(row, _WAIT_COLUMN) or 0, 0)
            self._last_end_ns = start_ns + duration_ns
        return start_ns


def _describe(table: Table, row: Row, name: str | None) -> dict[str, str]:
    about = {title: text for title, names in _TEXT_COLUMNS.items() if (text := table.text(row, names))}
    for title, names in _COUNT_COLUMNS.items():
        if (count := table.integer(row, names)) is not None:
            about[title] = str(count)
    about["Kind"] = descriptions.kind_of(name, about)
    return about


def read_tasks(builder: Builder, staging: Staging, collectives: Collectives, run: Run, table: Table) -> None:
    """Stage the rows of an op_summary or kernel_details as details of tasks, and those of a task_time as tasks."""
    source = table.source
    _, duration_column, name_column = REQUIRED_COLUMNS[source.kind]
    starts = _StartTimes(builder, run, table)
    has_timeline = bool(run.of_kind("chrome"))
    track = staging.add_track(Track(run, source, source.kind, "", "rounded" if starts.are_rounded else "device"))
    row_type = Type.DETAIL if source.kind == "op_summary" else Type.TASK
    counters = counter_columns_of(table)
    counter_columns = list(counters)
    counter_names = list(counters.values())
    count = 0
    for row in table:
        duration_ns = table.nanoseconds(row, duration_column)
        start_ns = None if duration_ns is None or duration_ns < 0 else starts.of(row, duration_ns)
        if start_ns is None or duration_ns is None or not 0 <= start_ns < _TOO_LATE_NS - duration_ns:
            table.skip(row)
            continue
        count += 1
        name = table.text(row, name_column)
        about = _describe(table, row, name)
        device = table.identifier(row, "Device_id")
        if run.own_device is None:
            run.own_device = device
        if about["Kind"] == "collective" and not (starts.are_lost and has_timeline):
            is_exact = not starts.are_rounded
            collectives.add(
                run, source.kind, device, name or "unnamed", about.get("OP Type"), start_ns, duration_ns, is_exact
            )
        if table.text(row, "OP State") == "simulated":
            builder.facts["source"] = "simulated"
        if not has_timeline and (step := table.label(row, "Step Id")):
            run.add_to_step(step, start_ns, start_ns + duration_ns)
        extra = staging.add_counters((counter_names, array("d", table.floats(row, counter_columns)))) if counters else 0
        staging.add(
            row_type,
            track,
            start_ns,
            duration_ns,
            name,
            hardware_id=table.identifier(row, "Task ID"),
            stream=table.identifier(row, "Stream ID"),
            device=device,
            about=about,
            extra=extra,
        )
    finish_table(builder, table, count)


def write_steps(builder: Builder, run: Run, origin_ns: int) -> None:
    """Write a span for each step that only a table tells of, from the start of its first task to its last end."""
    if not run.steps:
        return
    thread_id = builder.add_thread_of(run, "steps")
    for step, (start_ns, end_ns) in sorted(run.steps.items(), key=lambda item: item[1]):
        times = start_ns - origin_ns, end_ns - origin_ns
        builder.write_spans(["step", f"step {step}", thread_id, _STEP_DEPTH, *times, -1])


def read_operator_statistics(builder: Builder, run: Run, table: Table) -> None:
    count = 0
    for row in table:
        op_type = table.text(row, "OP Type")
        runs = table.integer(row, "Count")
        total_ns = table.nanoseconds(row, "Total Time")
        if op_type is None or runs is None or total_ns is None:
            table.skip(row)
            continue
        count += 1
        statistic = OperatorStatistic(
            op_type=op_type,
            core=table.text(row, "Core Type"),
            runs=runs,
            total_ns=total_ns,
            min_ns=table.nanoseconds(row, "Min Time"),
            max_ns=table.nanoseconds(row, "Max Time"),
        )
        builder.add_operator_statistic(builder.device(run, table.identifier(row, "Device_id")), statistic)
    finish_table(builder, table, count)


def read_step_times(builder: Builder, run: Run, table: Table) -> None:
    """Read a step_trace_time, or a whole cluster's, in which the rows of stages only sum up those of ranks."""
    count = 0
    for row in table:
        if run.has_all_ranks and (table.text(row, "Type") or "").lower() == "stage":
            builder.note(table.source, "repeated", "rows of stages", 1)
            continue
        compute_ns = table.nanoseconds(row, "Computing")
        device = table.identifier(row, "Index" if run.has_all_ranks else "Device_id")
        if compute_ns is None or (run.has_all_ranks and small_number(device) is None):
            table.skip(row)
            continue
        count += 1
        times = StepTimes(
            step=table.label(row, "Step"),
            compute_ns=compute_ns,
            exposed_communication_ns=table.nanoseconds(row, "Communication(Not Overlapped)"),
            overlapped_ns=table.nanoseconds(row, "Overlapped"),
            free_ns=table.nanoseconds(row, "Free"),
            stage_ns=table.nanoseconds(row, "Stage"),
        )
        builder.add_step_times(builder.device(run, device), times)
    finish_table(builder, table, count)
