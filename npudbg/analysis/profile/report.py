"""A whole profile, for the screen and for `report`."""

from typing import Any, NamedTuple

import numpy as np

from npudbg.analysis.profile import advice, operators, split
from npudbg.analysis.profile.advice import Advice
from npudbg.analysis.profile.operators import Group
from npudbg.analysis.profile.path import critical_path
from npudbg.analysis.profile.schedule import KINDS, MEMSET, Intervals, Schedule
from npudbg.analysis.profile.serving import Served, served
from npudbg.analysis.profile.split import Split
from npudbg.analysis.summary import chip_of, likely_chip
from npudbg.chips.chip import Chip
from npudbg.text import duration
from npudbg.trace.columns import Numbers
from npudbg.trace.reader import Trace

MOST_GAPS = 1000
SPLIT_NAMES = ("compute", "communication", "copies", "idle")


class Gap(NamedTuple):
    device: int
    start_ns: int
    dur_ns: int
    cause: str
    task_id: int
    """The task that ends it."""
    before: str


class Profile(NamedTuple):
    chip: Chip | None
    is_inferred: bool
    """Whether the chip is only one that fits the counters."""
    span_ns: int
    time: Split
    """Summed over the devices."""
    devices: dict[int, Split]
    groups: dict[str, list[Group]]
    idle_by_cause: dict[str, int]
    gaps: list[Gap]
    """The longest."""
    path: Numbers
    """The ids of the critical path's tasks, in the order of time."""
    path_ns: dict[str, int]
    """Its time by kind of task."""
    advice: list[Advice]
    served: Served | None


def _longest_gaps(schedule: Schedule, gaps: split.Gaps) -> list[Gap]:
    found, trace = [], schedule.trace
    lengths = gaps.end - gaps.start
    least = np.sort(lengths)[-MOST_GAPS] if len(lengths) > MOST_GAPS else 0
    longest = np.r_[np.flatnonzero(lengths > least), np.flatnonzero(lengths == least)[:MOST_GAPS]]
    for at in longest[np.argsort(-lengths[longest], kind="stable")[:MOST_GAPS]]:
        start, end, cause, index, _ = (int(column[at]) for column in gaps)
        title = trace.launch(int(schedule.launch[index])).plan.title
        cause_name = list(split.CAUSES)[cause]
        found.append(Gap(int(schedule.device[index]), start, end - start, cause_name, int(schedule.id[index]), title))
    return found


def _path_time(schedule: Schedule, path: Numbers) -> dict[str, int]:
    """Each task counts from the end of the one before it."""
    if not len(path):
        return {}
    ends = np.maximum.accumulate(schedule.end[path])
    own = np.maximum(
        schedule.end[path] - np.maximum(schedule.start[path], np.r_[schedule.start[path[0]], ends[:-1]]), 0
    )
    found = {KINDS[kind]: int(own[schedule.kind[path] == kind].sum()) for kind in range(MEMSET + 1)}
    if schedule.collectives.size and not found["collective"]:  # A real timeline has only their pieces as tasks.
        worked, on_path = schedule.kind[path] <= MEMSET, np.isin(schedule.collectives[0], schedule.device[path])
        whole = Intervals.covering(*schedule.collectives[1:, on_path]).within(schedule.start[path[0]], ends[-1])
        found["collective"] = whole.outside(
            Intervals.covering(schedule.start[path][worked], schedule.end[path][worked])
        )
    found["host and waits"] = int(ends[-1] - schedule.start[path[0]]) - sum(found.values())
    return {name: ns for name, ns in found.items() if ns}


def profile_of(trace: Trace) -> Profile:
    schedule, chip = Schedule(trace), chip_of(trace)
    uses = operators.uses_of(schedule)
    chip, is_inferred = chip or likely_chip(trace), chip is None
    stated = split.stated_splits(trace)
    devices = {device: split.split_of(schedule, device) for device in schedule.devices}
    devices = devices if len(schedule.id) else stated or devices
    time, gaps = Split(*map(sum, zip(*devices.values(), strict=True))), split.gaps_of(schedule)
    lengths = gaps.end - gaps.start
    by_cause = {name: int(lengths.sum(where=gaps.cause == n)) for n, name in enumerate(split.CAUSES)}
    span_ns = (
        int(schedule.end.max() - schedule.start.min())
        if len(schedule.id)
        else max(map(sum, devices.values()), default=0)
    )
    path = critical_path(schedule)
    return Profile(
        chip, is_inferred, span_ns, time, devices,
        {by: operators.grouped(trace, uses, by) for by in operators.GROUPINGS},
        {name: ns for name, ns in sorted(by_cause.items(), key=lambda item: -item[1]) if ns},
        _longest_gaps(schedule, gaps), schedule.id[path], _path_time(schedule, path),
        advice.advise(advice.Facts(schedule, time, gaps, uses, chip)), served(trace),
    )  # fmt: skip


def nothing_to_profile(profile: Profile) -> str | None:
    if profile.devices or profile.groups["type"]:
        return None
    return "No work on a device is on record here. Open a profile's folder, or record a run with `npudbg run`."


def saving(one: Advice) -> str:
    return f"saves at most {duration(one.saves_ns)}"


def _advice_json(trace: Trace, one: Advice) -> dict[str, Any]:
    task = trace.task(one.task_id)
    stack_id = task and task.stack_id
    frame = trace.stack(stack_id)[trace.telling_depth(stack_id) :][:1]
    return {
        "kind": one.kind,
        "message": f"{one.evidence} {one.remedy} That {saving(one)}.",
        **one._asdict(),
        "file": frame[0].file if frame else None,
        "line": frame[0].line if frame else None,
    }


def as_json(trace: Trace, profile: Profile, groups: list[Group], most: int) -> dict[str, Any]:
    total_ns = max(sum(group.total_ns for group in groups), 1)
    return {
        "source": trace.meta.get("source"),
        "chip": profile.chip.name if profile.chip and not profile.is_inferred else None,
        "span_ns": profile.span_ns or None,
        "time": profile.time._asdict() if profile.devices else None,
        "devices": [{"device": device} | time._asdict() for device, time in profile.devices.items()],
        "top_ops": [group._asdict() | {"share": group.total_ns / total_ns} for group in groups[:most]],
        "idle_by_cause": profile.idle_by_cause,
        "gaps": [gap._replace(start_ns=gap.start_ns + trace.origin_ns)._asdict() for gap in profile.gaps[:most]],
        "critical_path": {"task_ids": profile.path.tolist(), "time_ns": profile.path_ns},
        "serving": profile.served and profile.served._asdict(),
        "advice": [_advice_json(trace, one) for one in profile.advice],
    }


ORDERS = {
    "total": lambda group: -group.total_ns,
    "runs": lambda group: -group.runs,
    "mean": lambda group: -group.total_ns / max(group.runs, 1),
    "name": lambda group: group.name,
}
