"""The tables of tasks and of time: op_summary, kernel_details, task_time, op_statistic and step_trace_time."""

import math
import re
from array import array
from collections.abc import Iterator
from itertools import pairwise

from npudbg._core.staged import Type
from npudbg.formats import descriptions
from npudbg.formats.builder import Builder
from npudbg.formats.collectives import Collectives
from npudbg.formats.runs import Run
from npudbg.formats.staging import Staging, Track
from npudbg.formats.tables import KINDS, Table, key_of
from npudbg.trace.importing.records import OperatorStatistic, StepTimes

_ALIASES = {
    "OP Type": "optype|type",
    "Task Type": "tasktype|acceleratorcore|kerneltype",
    "Block Num": "blocknum|blockdim",
    "Mix Block Num": "mixblocknum|mixblockdim",
}
_COUNTER = re.compile(
    r"ai[cv]_|aicore_time|hbm_latency|.*(_ratio|_cycles|_rate|_fops|_bw|_bw_\w+|_datas|_hit|_allocate|memory_bound|utilization)\b"
    r"|(vec|mac|scalar|mte\d|fixpipe)\w*_time"
)
_TOO_LATE_NS = 1 << 62


def finish_table(builder: Builder, table: Table, count: int) -> None:
    source = table.source
    if table.unreadable and not count:
        raise source.refuse(f"has no readable row among its {table.unreadable:,}")
    builder.note(source, "read", "rows", count)
    builder.note(source, "skipped", "rows that are cut off or have no usable time", table.unreadable)
    builder.note(source, "left out", "lines above the header", table.lines_before)


def _start_digits(builder: Builder, table: Table, start: str, duration: str) -> int:
    """Some releases wrote start times in ns, with no unit. Read as µs, they would lie absurdly far apart."""
    if table.unit(start) is None and not any(re.search("[.,]", table.text(row, start) or "") for row in table.sample):
        times = sorted((table.scaled(row, start) or 0, table.scaled(row, duration) or 0) for row in table.sample)
        is_far = [later - earlier >= 900 * took > 0 for (earlier, took), (later, _) in pairwise(times) if took]
        if (times and times[-1][0] > 10**17) or sum(is_far) > len(is_far) / 2:
            builder.note(table.source, "repaired", "start times have no unit, and were read as ns")
            return 0
    return table.digits_to_ns(start)


def _is_rounded(table: Table, start: str, digits: int) -> bool:
    """A spreadsheet keeps 15 digits, and a double about 16. Profilers write 19."""
    times = [time_ns for row in table.sample if (time_ns := table.scaled(row, start, digits))]
    return bool(times) and all(
        time_ns > 10**17 and time_ns % (1000 if len(times) < 8 else 50) == 0 for time_ns in times
    )


def _values(table: Table, row: list[str], columns: list[int]) -> Iterator[float]:
    for at in columns:
        try:
            yield float(table.plain_number(row[at]) if table.has_decimal_commas or "," in row[at] else row[at])
        except ValueError:
            yield math.nan


def read_tasks(builder: Builder, staging: Staging, collectives: Collectives, run: Run, table: Table) -> None:
    source, count = table.source, 0
    start, duration, name = KINDS[source.kind]
    digits, duration_digits = _start_digits(builder, table, start, duration), table.digits_to_ns(duration)
    is_rounded = _is_rounded(table, start, digits)
    if is_rounded:
        builder.note(
            source, "warning", "its timestamps were rounded, as by a spreadsheet, so order and gaps are inexact"
        )
    track = staging.add_track(Track(run, source, source.kind, "", "rounded" if is_rounded else "device"))
    described = {title: table.column(_ALIASES.get(title, key_of(title))) for title in descriptions.COLUMNS[1:]}
    titles = {
        at: re.sub(r"\((gb/s|kb)\)", lambda unit: unit[0].upper().replace("/S", "/s"), title.lower())
        for at, title in enumerate(table.titles)
    }
    counted = [at for at, title in titles.items() if _COUNTER.match(title)]
    names, kind = [titles[at] for at in counted], Type.DETAIL if source.kind == "op_summary" else Type.TASK
    for row in table:
        start_ns, duration_ns = table.scaled(row, start, digits), table.scaled(row, duration, duration_digits)
        if (
            start_ns is None
            or duration_ns is None
            or min(start_ns, duration_ns) < 0
            or start_ns + duration_ns >= _TOO_LATE_NS
        ):
            table.unreadable += 1
            continue
        about = {title: text for title, at in described.items() if (text := table.text_at(row, at))}
        title, device = table.text(row, name), table.identifier(row, "deviceid")
        about["Kind"] = descriptions.kind_of(title, about)
        if run.own_device is None:
            run.own_device = device
        if about["Kind"] == "collective":
            collectives.add(
                run, device, title or "unnamed", about.get("OP Type"), start_ns, duration_ns, not is_rounded
            )
        if table.text(row, "opstate") == "simulated":
            builder.facts["source"] = "simulated"
        extra = staging.add_counters((names, array("d", _values(table, row, counted)))) if counted else 0
        staging.add(
            kind, track, start_ns, duration_ns, title, hardware_id=table.identifier(row, "taskid"),
            stream=table.identifier(row, "streamid"), device=device, about=about, extra=extra,
        )  # fmt: skip
        count += 1
    finish_table(builder, table, count)


def read_totals(builder: Builder, run: Run, table: Table) -> None:
    """op_statistic and step_trace_time, which go into views of their own."""
    is_steps, count = table.source.kind == "step_trace_time", 0
    times = ("computing", "communicationnotoverlapped", "overlapped", "free", "stage")
    for row in table:
        spent = [
            table.scaled(row, name, table.digits_to_ns(name))
            for name in (times if is_steps else ("totaltime", "mintime", "maxtime"))
        ]
        if spent[0] is None or (not is_steps and table.scaled(row, "count") is None):
            table.unreadable += 1
            continue
        device, count = builder.device(run, table.identifier(row, "deviceid")), count + 1
        if is_steps:
            builder.add_step_times(device, StepTimes(table.text(row, "step"), *spent))
        else:
            facts = table.text(row, "optype"), table.text(row, "coretype"), table.scaled(row, "count")
            builder.add_operator_statistic(device, OperatorStatistic(*facts, *spent))
    finish_table(builder, table, count)
