"""Differences between two traces."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from npudbg.analysis import summary
from npudbg.analysis.work import work_of
from npudbg.kernels.effects import only_rounding_apart
from npudbg.trace.reader import Trace
from npudbg.trace.rows import END, Frame, Moment, Task

Difference = dict[str, Any]
_TIMES = {"submit_ns": "was submitted", "start_ns": "started", "end_ns": "ended"}
_WITH_DATA = "t.launch_id IN (SELECT launch_id FROM _operand)"


def _tasks(trace: Trace, where: str) -> Iterator[Task]:
    return map(Task._make, trace.rows(f"SELECT t.* FROM _task t WHERE {where} ORDER BY t.id"))


def _outcome(trace: Trace, task: Task) -> str:
    error = trace.error_of(task) if task.status == "failed" else None
    return f"failed with {error.code}" if error else task.status


def _signature(trace: Trace, task: Task) -> str:
    launch = trace.launch(task.launch_id)
    shapes = ", ".join(f"{operand.dtype}{list(operand.shape)}" for operand in launch.operands)
    return f"{launch.plan.title}({shapes})" if shapes else launch.plan.title


def _time(time_ns: int | None) -> str:
    return "no time" if time_ns is None else f"{time_ns:,} ns"


class TaskComparison:
    """Pairs the tasks of two traces in order. `labels` name the two in messages."""

    def __init__(self, a: Trace, b: Trace, labels: tuple[str, str], times: bool) -> None:
        self.a, self.b, self.labels, self.times = a, b, labels, times
        self.may_round = a.meta.get("arithmetic") != b.meta.get("arithmetic")
        self.rounded = False
        self.unchecked = 0
        """Tasks whose outputs one of the traces has no hash of."""

    def _contrast(self, verb: str, one: object, other: object) -> str:
        return f"{verb} {one} in {self.labels[0]}, but {other} in {self.labels[1]}"

    def _between(self, one: Task | None, other: Task | None) -> tuple[str, str] | None:
        if one and "drained" not in self.a.meta and (one.status == "pending" or not self.a.call(one.call_id)):
            return None  # That run was cut off here.
        if one is None or other is None:
            return "task", f"is only in {self.labels[one is None]}"
        if (one.status, other.status, other.digest) == ("failed", "ok", None) and "data_budget" in self.a.meta:
            return "data", "failed, but its inputs are not recorded, so whether it would again is unknown"
        for kind, verb, fact in (("task", "is", _signature), ("code", "is", _outcome)):
            if fact(self.a, one) != fact(self.b, other):
                return kind, self._contrast(verb, fact(self.a, one), fact(self.b, other)).replace("is failed", "failed")
        if self.times:
            streams = self.a.stream_name(one.stream_id), self.b.stream_name(other.stream_id)
            if self.a.stream(one.stream_id)[1:3] != self.b.stream(other.stream_id)[1:3]:
                return "task", self._contrast("ran on", *streams)
            for field, verb in _TIMES.items():
                if getattr(one, field) != getattr(other, field):
                    return "time", self._contrast(
                        f"{verb} at", _time(getattr(one, field)), _time(getattr(other, field))
                    )
        if one.digest is None or other.digest is None:
            self.unchecked += one.digest != other.digest
        elif one.digest != other.digest:
            recipe = work_of(self.a, one.launch_id).recipe
            near = (
                self.rounded if one.magnitude is None else only_rounding_apart(recipe, one.magnitude, other.magnitude)
            )
            if self.may_round and near:
                self.rounded = True
                return (
                    "rounding",
                    "gives floats that differ only in their last bits, as another machine's arithmetic may",
                )
            return "output", f"wrote other values in {self.labels[1]} than in {self.labels[0]}"
        return None

    def first(self, data_only: bool, until: Moment = END) -> Difference | None:
        """The first real difference; or else the first that is only rounding."""
        where, rounding = _WITH_DATA if data_only else "1", None
        for one, other in zip_longest(_tasks(self.a, where), _tasks(self.b, where)):
            found = self._between(one, other) if until == END or (one and one.moment <= until) else None
            if found:
                trace, task = (self.a, one) if one else (self.b, other)
                name, frames = trace.plan_of(task).title, trace.stack(task.stack_id)
                difference = {
                    "kind": found[0], "task_id": task.id, "other_task_id": other and other.id, "name": name,
                    "file": frames[0].file if frames else None, "line": frames[0].line if frames else None,
                    "message": f"Task {task.id} ({name}, {trace.site(task.stack_id)}) {found[1]}.",
                }  # fmt: skip
                if found[0] != "rounding":
                    return difference
                rounding = rounding or difference
        return rounding


def _problems(trace: Trace) -> dict[tuple[object, ...], list[dict[str, Any]]]:
    """Findings and faults, keyed by what stays the same when lines move."""
    sql = """SELECT kind, severity, message, file, line, kind FROM findings
             WHERE id NOT IN (SELECT finding_id FROM finding_sites WHERE role IN ('fault', 'request'))
                OR kind = 'unseen-error' UNION ALL
             SELECT iif(task_id, 'device-fault', 'out-of-memory'), 'error', message, file, line,
                    code || coalesce(kernel, '') FROM errors"""
    found: dict[tuple[object, ...], list[dict[str, Any]]] = {}
    for kind, severity, message, file, line, key in trace.rows(sql):
        text = (file and trace.code(Frame(file, line, ""))) or line
        entry = {"kind": kind, "severity": severity, "message": message, "file": file, "line": line}
        found.setdefault((key, text), []).append(entry)
    return found


def _only_in(one: dict[Any, list[dict[str, Any]]], other: dict[Any, list[dict[str, Any]]]) -> list[dict[str, Any]]:
    return [entry for key, entries in one.items() for entry in entries[len(other.get(key, [])) :]]


def diff(a: Trace, b: Trace, tolerance: float) -> dict[str, Any]:
    """Records and waits are left out of the pairing, so that adding one shifts nothing."""

    def apart(one: int, other: int) -> bool:
        return abs(one - other) > tolerance * one

    problems, comparison = (_problems(a), _problems(b)), TaskComparison(a, b, ("A", "B"), times=False)
    times = [{row.name: row for row in summary.operator_times(trace)} for trace in (a, b)]
    totals = [Counter({name: row.total_ns for name, row in rows.items()}) for rows in times]
    operators = [
        {"op_type": name}
        | {f"{side}_runs": rows[name].runs if name in rows else 0 for side, rows in zip("ab", times, strict=True)}
        | {"a_ns": totals[0][name], "b_ns": totals[1][name]}
        for name, _ in (totals[0] | totals[1]).most_common()
    ]
    spans, peaks = ([summary.device_span(t) for t in (a, b)], [summary.peak_memory(t) for t in (a, b)])
    result = {
        "source": [a.meta.get("source"), b.meta.get("source")],
        "findings_gone": _only_in(*problems),
        "findings_new": _only_in(*problems[::-1]),
        "first_difference": comparison.first(data_only=True),
        "outputs_not_compared": comparison.unchecked,
        "operators": operators,
        "span_ns": {side: end - start for side, (start, end) in zip("ab", spans, strict=True)},
        "peak_memory_bytes": dict(zip("ab", peaks, strict=True)),
    }
    differs = any(result[key] for key in ("findings_gone", "findings_new", "first_difference"))
    differs = differs or apart(*peaks) or any(apart(totals[0][name], totals[1][name]) for name in totals[0] | totals[1])
    return {"identical": not differs} | result
