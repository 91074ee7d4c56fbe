"""The files about the host: its operators, its calls and its allocator."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from statistics import pvariance
from typing import NamedTuple

from npudbg.formats.write_chrome import microseconds
from npudbg.formats.write_profile.profile import Profile, Row, timestamp, write_table
from npudbg.trace.queries import exports
from npudbg.trace.rows import MemoryAction

_OPERATOR_COLUMNS = [
    *("Name", "Input Shapes", "Call Stack"),
    *(f"{side} {part} Duration(us)" for side in ("Host", "Device") for part in ("Self", "Total")),
    *(f"Device {part} Duration With AICore(us)" for part in ("Self", "Total")),
]
_TOTALS = [f"Total {word}(MB)" for word in ("Allocated", "Reserved", "Active")]
_LIFETIME_COLUMNS = [
    *("Name", "Size(KB)", "Allocation Time(us)", "Release Time(us)", "Active Release Time(us)"),
    *("Duration(us)", "Active Duration(us)"),
    *(f"{moment} {total}" for moment in ("Allocation", "Release") for total in _TOTALS),
    *("Stream Ptr", "Device Type"),
]


class Operator(NamedTuple):
    name: str
    stack_id: int | None
    host_ns: int
    rows: list[Row]
    """The tasks that it queued."""

    @property
    def device_ns(self) -> int:
        return sum(row.duration_ns for row in self.rows)


class MemoryState(NamedTuple):
    event: exports.BlockEvent
    totals: tuple[int, int, int]
    """The allocated, reserved and active bytes after the event."""

    @property
    def megabytes(self) -> list[float]:
        return [size_bytes / (1 << 20) for size_bytes in self.totals]


def operators(profile: Profile) -> Iterator[Operator]:
    by_call: dict[int | None, list[Row]] = defaultdict(list)
    for row in profile.rows:
        by_call[row.task.call_id].append(row)
    for call in profile.calls:
        if "::" in (name := profile.trace.name(call.name_id)):
            yield Operator(name, call.stack_id, (call.end_ns or 0) - call.start_ns, by_call[call.id])


def _on_cores_ns(row: Row) -> int:
    return row.duration_ns if row.kind == "kernel" and row.cells["Task Type"] != "AI_CPU" else 0


def _range_rows(profile: Profile) -> Iterator[list[object]]:
    """Yield a row for each range, such as a `record_function`. All of its device time is that of its operators."""
    by_submission = sorted(profile.rows, key=lambda row: row.task.submit_ns or 0)
    submitted = [row.task.submit_ns or 0 for row in by_submission]
    device_ns = [0, *accumulate(row.duration_ns for row in by_submission)]
    core_ns = [0, *accumulate(map(_on_cores_ns, by_submission))]
    for span in profile.spans:
        end_ns = span.end_ns or 0
        first, stop = bisect_left(submitted, span.start_ns), bisect_right(submitted, end_ns)
        times = 0, end_ns - span.start_ns, 0, device_ns[stop] - device_ns[first], 0, core_ns[stop] - core_ns[first]
        yield [span.name, "", "", *map(microseconds, times)]


def write_operator_details(profile: Profile, path: Path) -> None:
    request = profile.request

    def rows() -> Iterator[list[object]]:
        yield from _range_rows(profile)
        for one in operators(profile):
            shapes = one.rows[0].cells.get("Input Shapes", "").strip('"') if one.rows and request.has_shapes else ""
            frames = profile.trace.stack(one.stack_id) if request.has_stacks else []
            stack = ";".join(f"{frame.file}({frame.line}): {frame.function}" for frame in frames)
            core_ns = sum(map(_on_cores_ns, one.rows))
            times = one.host_ns, one.host_ns, one.device_ns, one.device_ns, core_ns, core_ns
            yield [one.name, shapes, stack, *map(microseconds, times)]

    write_table(path, _OPERATOR_COLUMNS, rows() if request.has_host else [])


def write_api_statistic(profile: Profile, path: Path) -> None:
    times: dict[str, list[int]] = defaultdict(list)
    for call in profile.calls:
        times[profile.trace.name(call.name_id)].append((call.end_ns or 0) - call.start_ns)
    rows = []
    for name, runs in sorted(times.items(), key=lambda item: -sum(item[1])):
        spread = map(microseconds, (sum(runs) // len(runs), min(runs), max(runs)))
        rows.append(["host", "acl", name, microseconds(sum(runs)), len(runs), *spread, round(pvariance(runs) / 1e6, 3)])
    columns = ["Device_id", "Level", "API Name", "Time(us)", "Count", "Avg(us)", "Min(us)", "Max(us)", "Variance"]
    write_table(path, columns, rows)


def write_stacks(profile: Profile, path: Path, of_device: bool) -> None:
    """Write the microseconds of each stack and operator, folded for a flame graph."""
    totals: Counter[str] = Counter()
    for one in operators(profile):
        frames = [f"{frame.file}({frame.line}): {frame.function}" for frame in profile.trace.stack(one.stack_id)]
        totals[";".join([*reversed(frames), one.name]).replace(" ", "_")] += one.device_ns if of_device else one.host_ns
    lines = [f"{stack} {round(time_ns / 1000)}\n" for stack, time_ns in totals.items() if time_ns]
    path.write_text("".join(lines), encoding="utf-8")


def memory_states(profile: Profile) -> Iterator[MemoryState]:
    sums: dict[int, Counter[tuple[bool, int]]] = {}
    for event in exports.block_events(profile.trace):
        if event.device not in sums:
            sums[event.device] = Counter(
                exports.bytes_by_action_before(profile.trace, event.device, profile.trace.start_ns)
            )
        total = sums[event.device]
        total[event.is_cached, event.action] += event.actual_bytes
        if event.is_cached and event.allocation_id is not None:
            others_bytes = total[False, MemoryAction.ALLOC] - total[False, MemoryAction.FREE]
            reserved_bytes = total[True, MemoryAction.RESERVE] - total[True, MemoryAction.RELEASE]
            active_bytes = total[True, MemoryAction.ALLOC] - total[True, MemoryAction.FREE]
            yield MemoryState(event, (event.allocated_bytes - others_bytes, reserved_bytes, active_bytes))


def _lifetime(states: dict[int, MemoryState]) -> list[object]:
    """Return an allocation's row. What happened outside the profile is left empty."""
    made = states.get(MemoryAction.ALLOC)
    reused = states.get(MemoryAction.FREE)
    released = states.get(MemoryAction.DEFER, reused)
    event = next(iter(states.values())).event
    return [
        event.call_name,
        event.actual_bytes / 1024,
        *(timestamp(state.event.time_ns) if state else "" for state in (made, released, reused)),
        *(microseconds(end.event.time_ns - made.event.time_ns) if made and end else "" for end in (released, reused)),
        *(size for state in (made, released) for size in (state.megabytes if state else [""] * len(_TOTALS))),
        event.stream_key,
        f"NPU:{event.device}",
    ]


def write_memory(profile: Profile, folder: Path) -> None:
    states = list(memory_states(profile))
    records = (
        ["PTA", timestamp(one.event.time_ns), *one.megabytes, one.event.stream_key, f"NPU:{one.event.device}"]
        for one in states
    )
    write_table(
        folder / "memory_record.csv", ["Component", "Timestamp(us)", *_TOTALS, "Stream Ptr", "Device Type"], records
    )
    lifetimes: dict[int | None, dict[int, MemoryState]] = defaultdict(dict)
    for state in states:
        lifetimes[state.event.allocation_id][state.event.action] = state
    write_table(folder / "operator_memory.csv", _LIFETIME_COLUMNS, map(_lifetime, lifetimes.values()))
    # The runtime's own modules hold no simulated memory.
    write_table(folder / "npu_module_mem.csv", ["Component", "Timestamp(us)", "Total Reserved(MB)", "Device Type"], [])
