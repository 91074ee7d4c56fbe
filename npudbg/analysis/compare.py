"""Differences between two traces."""

from itertools import zip_longest
from typing import Any, NamedTuple

from npudbg.analysis import summary
from npudbg.analysis.compare_profiles import compare_profiles, is_a_profile
from npudbg.analysis.work import work_of
from npudbg.kernels.effects import only_rounding_apart
from npudbg.trace.queries import comparison, totals
from npudbg.trace.reader import Trace
from npudbg.trace.rows import END, Frame, Moment, Task

Difference = dict[str, Any]
ProblemsByKey = dict[tuple[object, ...], list[dict[str, Any]]]
_TIME_VERBS = {"submit_ns": "was submitted", "start_ns": "started", "end_ns": "ended"}


class Mismatch(NamedTuple):
    """How two tasks differ."""

    kind: str
    """`task`, `code`, `data`, `time`, `output` or `rounding`."""
    predicate: str
    """The rest of a sentence whose subject is the task."""


def _outcome(trace: Trace, task: Task) -> str:
    error = trace.error_of(task) if task.status == "failed" else None
    return f"failed with {error.code}" if error else task.status


def _signature(trace: Trace, launch_id: int, in_cards_words: bool) -> str:
    launch = trace.launch(launch_id)
    title = trace.card_title(launch.plan) if in_cards_words else launch.plan.title
    shapes = ", ".join(f"{operand.dtype}{list(operand.shape)}" for operand in launch.operands)
    return f"{title}({shapes})" if shapes else title


def _time_text(time_ns: int | None) -> str:
    return "no time" if time_ns is None else f"{time_ns:,} ns"


class TaskComparison:
    """Pairs the tasks of two traces in order. `labels` name the traces in messages; `times` compares schedules too."""

    def __init__(self, a: Trace, b: Trace, labels: tuple[str, str], times: bool) -> None:
        self.a = a
        self.b = b
        self.labels = labels
        self.times = times
        self.may_round = a.meta.get("arithmetic") != b.meta.get("arithmetic")
        """Whether the traces come from machines whose floats may round differently."""
        self.rounded = False
        """Whether a difference in rounding has been seen."""
        self.unchecked = 0
        """The number of tasks whose outputs only one of the traces has a hash of."""
        self.without_values = 0
        """The number of tasks that ran well, and whose outputs neither trace has a hash of."""

    def _contrast(self, in_a: str, in_b: str) -> str:
        return f"{in_a} in {self.labels[0]}, but {in_b} in {self.labels[1]}"

    def _was_cut_off(self, task: Task) -> bool:
        """Return whether the first run was killed before the task and its call were recorded in full."""
        return "drained" not in self.a.meta and (task.status == "pending" or not self.a.call(task.call_id))

    def _is_same_work(self, launch_a: int, stream_a: int, launch_b: int, stream_b: int) -> bool:
        one, other = self.a.stream(stream_a), self.b.stream(stream_b)
        is_on_same_stream = (one.device, one.number) == (other.device, other.number)
        return is_on_same_stream and _signature(self.a, launch_a, False) == _signature(self.b, launch_b, False)

    def _alike_until(self) -> int:
        """Return an id up to which the tasks of both traces ran well and agree. In a replay, nearly all do."""
        last_id = 0
        for one, other in comparison.columns_side_by_side(self.a, self.b, self.times):
            if one.shape != other.shape or (one[2:] != other[2:]).any() or one[2].any():
                break
            pairs = dict.fromkeys(zip(*one[:2].tolist(), *other[:2].tolist(), strict=True))
            if not all(self._is_same_work(*pair) for pair in pairs):
                break
            last_id = int(one[3, -1])
        return last_id

    def _mismatch(self, one: Task | None, other: Task | None) -> Mismatch | None:
        if one is None:
            return Mismatch("task", f"is only in {self.labels[1]}")
        if self._was_cut_off(one):
            return None
        if other is None:
            return Mismatch("task", f"is only in {self.labels[0]}")
        mismatch = self._work_mismatch(one, other)
        if mismatch is None and self.times:
            mismatch = self._schedule_mismatch(one, other)
        return mismatch or self._output_mismatch(one, other)

    def _work_mismatch(self, one: Task, other: Task) -> Mismatch | None:
        ran_without_inputs = other.status == "ok" and other.digest is None and "data_budget" in self.a.meta
        if one.status == "failed" and ran_without_inputs:
            return Mismatch("data", "failed, but its inputs are not recorded, so whether it would again is unknown")
        in_cards_words = self.a.is_imported != self.b.is_imported
        in_a = _signature(self.a, one.launch_id, in_cards_words)
        in_b = _signature(self.b, other.launch_id, in_cards_words)
        if in_a != in_b:
            return Mismatch("task", self._contrast(f"is {in_a}", in_b))
        in_a, in_b = _outcome(self.a, one), _outcome(self.b, other)
        if in_a != in_b:
            return Mismatch("code", self._contrast(in_a if one.status == "failed" else f"is {in_a}", in_b))
        return None

    def _schedule_mismatch(self, one: Task, other: Task) -> Mismatch | None:
        stream_a, stream_b = self.a.stream(one.stream_id), self.b.stream(other.stream_id)
        if (stream_a.device, stream_a.number) != (stream_b.device, stream_b.number):
            name_a, name_b = self.a.stream_name(one.stream_id), self.b.stream_name(other.stream_id)
            return Mismatch("task", self._contrast(f"ran on {name_a}", name_b))
        for field, verb in _TIME_VERBS.items():
            time_a, time_b = getattr(one, field), getattr(other, field)
            if time_a != time_b:
                return Mismatch("time", self._contrast(f"{verb} at {_time_text(time_a)}", _time_text(time_b)))
        return None

    def _output_mismatch(self, one: Task, other: Task) -> Mismatch | None:
        if one.digest is None and other.digest is None and one.status == "ok":
            self.without_values += 1
        if one.digest == other.digest:
            return None
        if one.digest is None or other.digest is None:
            self.unchecked += 1
            return None
        if one.magnitude is None:  # Outputs that are not floats may follow from floats that were rounded differently.
            is_rounding = self.rounded
        else:
            is_rounding = only_rounding_apart(work_of(self.a, one.launch_id).recipe, one.magnitude, other.magnitude)
        if self.may_round and is_rounding:
            self.rounded = True
            text = "gives floats that differ only in their last bits, as another machine's arithmetic may"
            return Mismatch("rounding", text)
        return Mismatch("output", f"wrote other values in {self.labels[1]} than in {self.labels[0]}")

    def _describe(self, mismatch: Mismatch, one: Task | None, other: Task | None) -> Difference:
        trace = self.a if one else self.b
        task = one or other
        assert task is not None
        name = trace.plan_of(task).title
        frames = trace.stack(task.stack_id)
        return {
            "kind": mismatch.kind,
            "task_id": task.id,
            "other_task_id": other.id if other else None,
            "name": name,
            "file": frames[0].file if frames else None,
            "line": frames[0].line if frames else None,
            "message": f"Task {task.id} ({name}, {trace.site(task.stack_id)}) {mismatch.predicate}.",
        }

    def first(self, data_only: bool, until: Moment = END) -> Difference | None:
        """Return the first real difference, or else the first that is only rounding.

        `data_only` leaves out tasks with no operands, and `until` those that end later in the first trace.
        """
        first_rounding = None
        after_id = 0 if data_only else self._alike_until()
        pairs = zip_longest(*(comparison.tasks_in_order(trace, data_only, after_id) for trace in (self.a, self.b)))
        for one, other in pairs:
            if until != END and (one is None or one.moment > until):
                continue
            mismatch = self._mismatch(one, other)
            if mismatch is None:
                continue
            if mismatch.kind != "rounding":
                return self._describe(mismatch, one, other)
            first_rounding = first_rounding or self._describe(mismatch, one, other)
        return first_rounding


def _problems(trace: Trace) -> ProblemsByKey:
    """Return the findings and faults, keyed by what stays the same when the program's lines move."""
    by_key: ProblemsByKey = {}
    for problem in comparison.problems(trace):
        code = trace.code(Frame(problem.file, problem.line or 0, "")) if problem.file else None
        described = problem._asdict()
        identity = described.pop("identity")
        if not trace.is_a_job:
            del described["process"]
        by_key.setdefault((identity, code or problem.line), []).append(described)
    return by_key


def _only_in(one: ProblemsByKey, other: ProblemsByKey) -> list[dict[str, Any]]:
    return [problem for key, problems in one.items() for problem in problems[len(other.get(key, [])) :]]


def _operator_rows(a: Trace, b: Trace) -> list[dict[str, Any]]:
    """Return each operator's runs and time in both traces, the longest time first."""
    rows: dict[str, dict[str, Any]] = {}
    for side, trace in (("a", a), ("b", b)):
        for operator in totals.operator_times(trace, by_card_type=a.is_imported != b.is_imported):
            blank = {"op_type": operator.name, "a_runs": 0, "b_runs": 0, "a_ns": 0, "b_ns": 0}
            row = rows.setdefault(operator.name, blank)
            row[f"{side}_runs"] = operator.runs
            row[f"{side}_ns"] = operator.total_ns
    timed = [row for row in rows.values() if row["a_ns"] or row["b_ns"]]
    return sorted(timed, key=lambda row: -max(row["a_ns"], row["b_ns"]))


def _span_ns(trace: Trace) -> int:
    start_ns, end_ns = summary.device_span(trace)
    return end_ns - start_ns


def diff(a: Trace, b: Trace, tolerance: float) -> dict[str, Any]:
    """Compare two traces. Times and memory count as equal within `tolerance`, a share of the first trace's figure.

    Records and waits are left out when tasks are paired, so that adding one does not shift the rest.
    """

    def are_apart(in_a: int, in_b: int) -> bool:
        return abs(in_a - in_b) > tolerance * in_a

    problems_a, problems_b = _problems(a), _problems(b)
    peak_a, peak_b = totals.peak_memory(a), totals.peak_memory(b)
    operators = _operator_rows(a, b)
    tasks = TaskComparison(a, b, ("A", "B"), times=False)
    result = {
        "source": [a.meta.get("source"), b.meta.get("source")],
        "findings_gone": _only_in(problems_a, problems_b),
        "findings_new": _only_in(problems_b, problems_a),
        "first_difference": tasks.first(data_only=True),
        "outputs_not_compared": tasks.unchecked + tasks.without_values,
        "operators": operators,
        "span_ns": {"a": _span_ns(a), "b": _span_ns(b)},
        "peak_memory_bytes": {"a": peak_a, "b": peak_b},
    }
    if is_a_profile(a) and is_a_profile(b):
        result |= compare_profiles(a, b, tolerance)
        if not result["kernels_differ"]:  # On a card, the tasks of two streams end in another order each time.
            result["first_difference"] = None
        keys = "findings_gone", "findings_new", "kernels_differ", "time_differs", "memory_differs"
        return {"identical": not any(result[key] for key in keys)} | result
    results_differ = any(result[key] for key in ("findings_gone", "findings_new", "first_difference"))
    costs_differ = are_apart(peak_a, peak_b) or any(are_apart(row["a_ns"], row["b_ns"]) for row in operators)
    if a.is_imported or b.is_imported:  # Their tasks may have no operands to be paired by, and their waits are real.
        runs_differ = any(row["a_runs"] != row["b_runs"] for row in operators)
        costs_differ = costs_differ or runs_differ or are_apart(_span_ns(a), _span_ns(b))
    return {"identical": not (results_differ or costs_differ)} | result
