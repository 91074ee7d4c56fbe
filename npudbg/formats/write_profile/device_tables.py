"""The files about the device: its kernels, its steps and its communication."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from npudbg.formats.descriptions import TENSOR_COLUMNS
from npudbg.formats.write_chrome import microseconds
from npudbg.formats.write_profile.profile import STEP_PREFIX, Profile, Row, timestamp, write_table
from npudbg.formats.write_summary import NO_MODEL
from npudbg.trace.queries import exports
from npudbg.trace.ranges import Ranges

_FIRST_COLUMNS = ["Step Id", "Device_id", "Model ID", "Task ID", "Stream ID", "Name", "Type", "OP State"]
_TIME_COLUMNS = ["Accelerator Core", "Start Time(us)", "Duration(us)", "Wait Time(us)", "Block Num"]
_LEVEL_1_COLUMNS = ["Mix Block Num", "HF32 Eligible", *TENSOR_COLUMNS, "Context ID"]
_STEP_COLUMNS = [
    *("Device_id", "Step", "Computing", "Communication(Not Overlapped)", "Overlapped", "Communication", "Free"),
    *("Stage", "Bubble", "Communication(Not Overlapped and Exclude Receive)", "Preparing"),
]
_NS_PER_MS = 1e6
_BYTES_PER_MB = 1e6


def write_kernel_details(profile: Profile, path: Path) -> None:
    columns = [*_FIRST_COLUMNS, *_TIME_COLUMNS]
    if profile.request.level:
        counters = exports.task_counter_names(profile.trace) if profile.request.has_counters else []
        columns += dict.fromkeys([*_LEVEL_1_COLUMNS, *counters])

    def rows() -> Iterator[list[object]]:
        last_end_ns = None
        for row in profile.rows:
            if row.kind in ("kernel", "collective"):
                cells = row.cells | {
                    "Step Id": row.step or None,
                    "Model ID": NO_MODEL,
                    "Name": row.cells["Op Name"],
                    "Type": row.cells.get("OP Type"),
                    "OP State": "simulated",
                    "Accelerator Core": row.cells["Task Type"],
                    "Start Time(us)": timestamp(row.start_ns),
                    "Duration(us)": microseconds(row.duration_ns),
                    "Wait Time(us)": microseconds(max(row.start_ns - (last_end_ns or row.start_ns), 0)),
                }
                last_end_ns = row.start_ns + row.duration_ns
                yield [cells.get(column) for column in columns]

    write_table(path, columns, rows())


def write_task_time(profile: Profile, path: Path) -> None:
    columns = ["Device_id", "kernel_name", "kernel_type", "stream_id", "task_id"]
    columns += ["task_time(us)", "task_start(us)", "task_stop(us)"]
    rows = (
        [
            *(row.cells[name] for name in ("Device_id", "Op Name", "Task Type", "Stream ID", "Task ID")),
            microseconds(row.duration_ns),
            timestamp(row.start_ns),
            timestamp(row.start_ns + row.duration_ns),
        ]
        for row in profile.rows
    )
    write_table(path, columns, rows)


def write_op_statistic(profile: Profile, path: Path) -> None:
    times: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for row in profile.rows:
        if row.kind == "kernel":
            times[row.cells["Device_id"], row.cells.get("OP Type"), row.cells["Task Type"]].append(row.duration_ns)
    all_ns = sum(map(sum, times.values()))
    rows = []
    for key, runs in sorted(times.items(), key=lambda item: -sum(item[1])):
        figures = map(microseconds, (sum(runs), min(runs), sum(runs) // len(runs), max(runs)))
        rows.append([*key, len(runs), *figures, round(100 * sum(runs) / all_ns, 3)])
    columns = ["Device_id", "OP Type", "Core Type", "Count"]
    write_table(path, [*columns, *(f"{word} Time(us)" for word in ("Total", "Min", "Avg", "Max")), "Ratio(%)"], rows)


def _covered_ns(rows: Iterable[Row]) -> int:
    covered = Ranges()
    covered.add(sorted((row.start_ns, row.start_ns + row.duration_ns) for row in rows))
    return sum(stop - start for start, stop in covered)


def _step_times(rows: list[Row], host_start_ns: int) -> list[int]:
    computing_ns = _covered_ns(row for row in rows if row.kind == "kernel")
    communication_ns = _covered_ns(row for row in rows if row.kind == "collective")
    receiving_ns = _covered_ns(row for row in rows if row.cells.get("OP Type") == "Recv")
    exposed_ns = _covered_ns(rows) - computing_ns
    span_ns = max(row.start_ns + row.duration_ns for row in rows) - rows[0].start_ns
    return [
        *(computing_ns, exposed_ns, communication_ns - exposed_ns, communication_ns),
        *(span_ns - computing_ns - exposed_ns, span_ns - receiving_ns, receiving_ns),
        *(max(exposed_ns - receiving_ns, 0), rows[0].start_ns - host_start_ns),
    ]


def write_step_times(profile: Profile, path: Path) -> None:
    starts = {span.name.removeprefix(STEP_PREFIX): span.start_ns for span in profile.steps}
    by_step: dict[tuple[int, str], list[Row]] = defaultdict(list)
    for row in profile.rows:
        if row.kind in ("kernel", "collective"):
            by_step[row.cells["Device_id"], row.step].append(row)
    rows = (
        [device, step, *map(microseconds, _step_times(of_step, starts.get(step, profile.trace.start_ns)))]
        for (device, step), of_step in by_step.items()
    )
    write_table(path, _STEP_COLUMNS, rows)


def _traffic(size_bytes: int, time_ns: int) -> dict[str, float]:
    return {
        "Transit Size(MB)": size_bytes / _BYTES_PER_MB,
        "Transit Time(ms)": time_ns / _NS_PER_MS,
        "Bandwidth(GB/s)": round(size_bytes / max(time_ns, 1), 4),
    }


def write_communication(profile: Profile, folder: Path) -> None:
    steps: dict[str, dict[str, Any]] = defaultdict(lambda: {"p2p": {}, "collective": {}})
    links = exports.link_totals(profile.trace)
    for row in profile.rows:
        if one := profile.collective_of(row):
            times = {"Elapse": one.duration_ns, "Transit": one.transit_ns, "Wait": one.wait_ns, "Idle": 0}
            times["Synchronization"] = one.wait_ns
            timing = {f"{word} Time(ms)": time_ns / _NS_PER_MS for word, time_ns in times.items()}
            steps[f"step{row.step}"][one.kind][f"{row.cells['Op Name']}@{one.group}"] = {
                "Communication Time Info": {"Start Timestamp(us)": one.start_ns / 1000, **timing},
                "Communication Bandwidth Info": {"HCCS": _traffic(one.size_bytes, one.transit_ns)},
            }
    if steps:
        pairs = {f"{source}-{target}": _traffic(size_bytes, time_ns) for source, target, size_bytes, time_ns in links}
        matrix = {"step": {"p2p": {}, "collective": {"Total Op Info": pairs}}}
        (folder / "communication.json").write_text(json.dumps(steps))
        (folder / "communication_matrix.json").write_text(json.dumps(matrix))
