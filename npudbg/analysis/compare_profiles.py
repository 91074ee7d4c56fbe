"""What explains the change in step time between two measured profiles.

Two profiles may cover different numbers of steps and ranks, so figures are compared for one step of one rank.
"""

from typing import Any, NamedTuple

from npudbg.analysis.profile import summaries
from npudbg.analysis.profile.operators import Group
from npudbg.analysis.profile.profiler import profile_of
from npudbg.analysis.profile.report import Profile
from npudbg.analysis.profile.split import Split
from npudbg.trace.queries.totals import has_kernel_types, peak_memory
from npudbg.trace.reader import Trace

USUAL_NOISE = 0.05
"""The share of the step by which times may move without counting, unless the user sets another."""
_KINDS_WITHOUT_WORK = (
    "log",
    "dump",
    "flight_recorder",
    "snapshot",
    "run_info",
    "operator_memory",
    "memory_record",
    "memscope",
    "memscope_table",
)
_PARTS = ("compute", "exposed communication", "copies", "idle")


class _Side(NamedTuple):
    profile: Profile
    steps: int
    peak_bytes: int
    has_types: bool

    @property
    def ranks(self) -> int:
        return max(len(self.profile.devices), 1)

    @property
    def shares(self) -> int:
        """The number by which its totals are divided."""
        return self.steps * self.ranks

    @property
    def time(self) -> Split | None:
        """The split of one step on one rank, if the files tell it."""
        told = self.ranks - len(self.profile.job.times.untold)
        if not self.profile.devices or not told:
            return None
        splits = [time for device, time in self.profile.devices.items() if device not in self.profile.job.times.untold]
        return Split(*(sum(part) // (self.steps * told) for part in zip(*splits, strict=True)))


def _side(trace: Trace) -> _Side:
    profile = profile_of(trace)
    has_types = trace.meta.get("profiler_level", "").lower() != "level0" and (
        trace.is_folded or has_kernel_types(trace)
    )
    folded_peaks = (details.peak_bytes for _, details in summaries.details_by_device(trace, None))
    return _Side(profile, max(len(profile.steps), 1), max(folded_peaks, default=peak_memory(trace)), has_types)


def _shared_name(name: str, others: set[str]) -> str:
    """Return the other profile's name for an operator. Level 0 has no types, but its kernels' names hold them."""
    candidates = (name, *reversed(name.split("_")), name.rstrip("0123456789"))
    return next((candidate for candidate in candidates if candidate in others), name)


def _kind(group: Group) -> str:
    return {"link": "collective", "copy": "copy"}.get(group.resource or "", "kernel")


def _operator_rows(a: _Side, b: _Side) -> list[dict[str, Any]]:
    """Return those in both profiles by the time gained or lost, and then those that came or went."""
    rows: dict[str, dict[str, Any]] = {}
    for key, side, other in (("a", a, b), ("b", b, a)):
        others = {group.name for group in other.profile.groups["type"]} if other.has_types > side.has_types else set()
        for group in side.profile.groups["type"]:
            name = _shared_name(group.name, others)
            row = rows.setdefault(
                name, {"op_type": name, "kind": _kind(group), "a_runs": 0, "b_runs": 0, "a_ns": 0, "b_ns": 0}
            )
            row[f"{key}_runs"] += group.runs
            row[f"{key}_ns"] += group.total_ns
    for row in rows.values():
        row["change_ns"] = row["b_ns"] // b.shares - row["a_ns"] // a.shares
        row["runs_differ"] = row["a_runs"] * b.shares != row["b_runs"] * a.shares
    return sorted(
        rows.values(), key=lambda row: (not (row["a_runs"] and row["b_runs"]), -abs(row["change_ns"]), row["op_type"])
    )


def _reshaped(a: _Side, b: _Side, operators: list[dict[str, Any]]) -> list[str]:
    """Return the operators that ran equally often, but on other shapes or types, where both profiles have those."""
    shapes: dict[str, list[dict[str, int]]] = {}
    for place, (side, other) in enumerate(((a, b), (b, a))):
        for group in side.profile.groups["shape"]:
            if group.name != group.op_type:
                shapes.setdefault(group.op_type, [{}, {}])[place][group.name] = group.runs * other.shares
    alike = {row["op_type"] for row in operators if not row["runs_differ"]}
    return sorted(name for name, (in_a, in_b) in shapes.items() if name in alike and in_a and in_b and in_a != in_b)


def is_a_profile(trace: Trace) -> bool:
    """Return whether a trace is an import with times of work, and not of only logs, dumps or memory."""
    kinds = trace.meta.get("imported", "").split()
    return any(kind not in _KINDS_WITHOUT_WORK for kind in kinds)


def compare_profiles(one: Trace, other: Trace, tolerance: float) -> dict[str, Any]:
    """Return what `diff` adds for two imports. Times count as equal within `tolerance`, a share of the first's step."""
    a, b = _side(one), _side(other)
    operators = _operator_rows(a, b)
    reshaped = _reshaped(a, b, operators)
    times = a.time, b.time
    split: list[dict[str, Any]] = []
    if times[0] and times[1]:
        split = [
            {"part": part, "a_ns": in_a, "b_ns": in_b, "change_ns": in_b - in_a}
            for part, in_a, in_b in zip(_PARTS, times[0], times[1], strict=True)
            if in_a or in_b or part != "copies"
        ]
    step_ns = [None if time is None else sum(time) for time in times]
    scale_ns = step_ns[0] or sum(row["a_ns"] for row in operators) // a.shares
    changes = [row["change_ns"] for row in (*split, *operators)] + [sum(row["change_ns"] for row in split)]
    kernels = [sum(row[f"{key}_runs"] for row in operators if row["kind"] == "kernel") for key in "ab"]
    runs_differ = any(row["runs_differ"] for row in operators if row["kind"] != "copy")
    return {
        "step_ns": dict(zip("ab", step_ns, strict=True)),
        "steps": {"a": a.steps, "b": b.steps},
        "ranks": {"a": a.ranks, "b": b.ranks},
        "split": split,
        "operators": operators,
        "kernels": dict(zip("ab", kernels, strict=True)),
        "other_shapes": reshaped,
        "kernels_differ": bool(reshaped) or runs_differ,
        "time_differs": max(map(abs, changes)) > tolerance * scale_ns,
        "memory_differs": bool(a.peak_bytes and b.peak_bytes)
        and abs(a.peak_bytes - b.peak_bytes) > tolerance * a.peak_bytes,
        "tolerance": tolerance,
        "span_ns": {"a": a.profile.span_ns, "b": b.profile.span_ns},
        "peak_memory_bytes": {"a": a.peak_bytes, "b": b.peak_bytes},
        "slow_ranks": {
            key: sorted(one.rank for one in side.profile.job.stragglers) for key, side in (("a", a), ("b", b))
        },
    }
