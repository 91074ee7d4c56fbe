"""Two traces side by side: their operators matched with each other, and the largest changes first."""

import re
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

from npudbg.analysis.predict import shapes_text
from npudbg.analysis.profile import operators, split
from npudbg.analysis.profile.operators import Use
from npudbg.analysis.profile.profiler import profile_of
from npudbg.analysis.profile.schedule import Schedule
from npudbg.analysis.profile.split import Split
from npudbg.analysis.profile.steps import Steps
from npudbg.trace.queries.totals import peak_memory
from npudbg.trace.reader import Trace

GROUPINGS = ("type", "shape", "module")


class Time(NamedTuple):
    runs: int = 0
    total_ns: int = 0
    longest_ns: int = 0
    task_id: int | None = None
    """The longest run."""

    def plus(self, other: "Time") -> "Time":
        longer = max(self, other, key=lambda time: (time.longest_ns, time.runs))
        return Time(self.runs + other.runs, self.total_ns + other.total_ns, longer.longest_ns, longer.task_id)


class Match(NamedTuple):
    name: str
    a: Time
    b: Time

    @property
    def change_ns(self) -> int:
        return self.b.total_ns - self.a.total_ns


class Side(NamedTuple):
    path: Path
    name: str
    source: str
    time: Split
    peak_bytes: int
    steps: int


class Comparison(NamedTuple):
    a: Side
    b: Side
    matches: dict[str, list[Match]]
    """By grouping, largest change first."""


def operator_key(title: str) -> str:
    """Return what stays the same in an operator's name between frameworks and versions: MatMulV2 is a MatMul."""
    name = re.split(r"::|\.", title)[-1]
    return re.sub(r"V\d+D?$", "", name).replace("_", "").lower() or title


def _key_and_name(use: Use, grouping: str) -> tuple[Hashable, str]:
    title = use.launch.plan.title
    detail = {"type": "", "shape": shapes_text(use.launch.operands), "module": use.launch.node or ""}[grouping]
    return (operator_key(title), detail), f"{title} {detail}".rstrip()


def _read(trace: Trace) -> tuple[Side, Callable[[str], dict[Hashable, tuple[str, Time]]]]:
    schedule = Schedule.of(trace)
    uses = operators.uses_of(schedule)
    stated = operators.whole_collectives(schedule) if uses else profile_of(trace).groups["type"]
    if stated:
        uses = [use for use in uses if not operators.is_piece_of_a_collective(use.launch)]

    def times(grouping: str) -> dict[Hashable, tuple[str, Time]]:
        found: dict[Hashable, tuple[str, Time]] = {}
        entries = [
            (*_key_and_name(use, grouping), Time(use.runs, use.total_ns, use.longest_ns, use.task_id)) for use in uses
        ]
        entries += [((operator_key(one.name), ""), one.name, Time(one.runs, one.total_ns)) for one in stated]
        for key, name, time in entries:
            names, known = found.get(key, (name, Time()))
            found[key] = " / ".join(sorted({name, *names.split(" / ")})), known.plus(time)
        return found

    time = split.summed(split.times_of(schedule, None).by_device.values())
    source = trace.meta.get("source", "")
    return Side(trace.path, trace.name_shown, source, time, peak_memory(trace), len(Steps(schedule).indices)), times


def compare(a: Trace, b: Trace) -> Comparison:
    side_a, times_a = _read(a)
    side_b, times_b = _read(b)
    by_grouping = {}
    for grouping in GROUPINGS:
        in_a = times_a(grouping)
        in_b = times_b(grouping)
        matches = []
        for key in in_a | in_b:
            name_a, time_a = in_a.get(key, ("", Time()))
            name_b, time_b = in_b.get(key, ("", Time()))
            names = dict.fromkeys(filter(None, (name_a, name_b)))
            matches.append(Match(" → ".join(names), time_a, time_b))
        by_grouping[grouping] = sorted(
            matches, key=lambda match: (-abs(match.change_ns), -match.a.total_ns, match.name)
        )
    return Comparison(side_a, side_b, by_grouping)


def change_text(before: int, after: int) -> str:
    if before == after:
        return ""
    if not before or not after:
        return "gone" if before else "new"
    share = (after - before) / before
    if share >= 9:
        return f"{after / before:.0f}×"
    return f"{share:+.1%}" if abs(share) < 0.1 else f"{share:+.0%}"


def match_json(match: Match) -> dict[str, Any]:
    sides = {"a_runs": match.a.runs, "a_ns": match.a.total_ns, "b_runs": match.b.runs, "b_ns": match.b.total_ns}
    return {"name": match.name, **sides, "change_ns": match.change_ns}
