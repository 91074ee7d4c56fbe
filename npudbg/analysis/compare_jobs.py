"""Differences between two runs, with the processes that they started."""

from typing import Any

from npudbg.analysis.compare import diff
from npudbg.analysis.workers import Worker, workers_of
from npudbg.trace.queries.comparison import problems
from npudbg.trace.reader import Trace


def _results_differ(result: dict[str, Any]) -> bool:
    return any(result[key] for key in ("findings_gone", "findings_new", "first_difference"))


def _entry(in_a: Worker | None, in_b: Worker | None, result: dict[str, Any]) -> dict[str, Any]:
    return {
        "a": in_a.number if in_a else None,
        "b": in_b.number if in_b else None,
        **{key: result[key] for key in ("identical", "findings_gone", "findings_new", "first_difference")},
    }


def _only_in_one(worker: Worker, side: str) -> dict[str, Any]:
    found = [problem._asdict() for problem in problems(worker.trace)]
    for problem in found:
        del problem["identity"]
    difference = dict.fromkeys(("task_id", "other_task_id", "name", "file", "line"))
    result = {
        "identical": False,
        "findings_gone": found if side == "A" else [],
        "findings_new": found if side == "B" else [],
        "first_difference": difference | {"kind": "process", "message": f"It is only in {side}."},
    }
    return _entry(worker, None, result) if side == "A" else _entry(None, worker, result)


def _compare_workers(in_a: list[Worker], in_b: list[Worker], tolerance: float) -> list[dict[str, Any]]:
    """Pair the processes and compare them.

    Processes are numbered by their first calls, whose order may change from run to run. So each is paired with one
    that gave the same results if there is one, and only the rest are paired in order.
    """
    entries = []
    unpaired_a = []
    unpaired_b = list(in_b)
    for worker in in_a:
        for other in unpaired_b:
            if not _results_differ(result := diff(worker.trace, other.trace, tolerance)):
                entries.append(_entry(worker, other, result))
                unpaired_b.remove(other)
                break
        else:
            unpaired_a.append(worker)
    for worker, other in zip(unpaired_a, unpaired_b, strict=False):
        entries.append(_entry(worker, other, diff(worker.trace, other.trace, tolerance)))
    entries += [_only_in_one(worker, "A") for worker in unpaired_a[len(unpaired_b) :]]
    entries += [_only_in_one(worker, "B") for worker in unpaired_b[len(unpaired_a) :]]
    return entries


def diff_jobs(a: Trace, b: Trace, tolerance: float) -> dict[str, Any]:
    """Return what `diff` does, with the differences of other processes added. The figures stay the main process's.

    Runs with a process whose trace cannot be read do not count as identical.
    """
    result = diff(a, b, tolerance)
    with workers_of(a) as of_a, workers_of(b) as of_b:
        unread = [f"{side}: {text}" for side, own in (("A", of_a), ("B", of_b)) for text in own.unread.values()]
        entries = _compare_workers(of_a.opened, of_b.opened, tolerance)
    if unread:  # The partner of a process that is left over may be the one that is missing.
        entries = [entry for entry in entries if entry["a"] and entry["b"]]
    for entry in entries:
        number = entry["a"] or entry["b"]
        result["findings_gone"] += [found | {"process": entry["a"]} for found in entry["findings_gone"]]
        result["findings_new"] += [found | {"process": entry["b"]} for found in entry["findings_new"]]
        if result["first_difference"] is None and (first := entry["first_difference"]):
            result["first_difference"] = first | {"process": number, "message": f"Process {number}: {first['message']}"}
    result["identical"] = result["identical"] and not unread and all(entry["identical"] for entry in entries)
    result["processes"] = [{key: entry[key] for key in ("a", "b", "identical")} for entry in entries]
    result["unread_traces"] = unread
    return result
