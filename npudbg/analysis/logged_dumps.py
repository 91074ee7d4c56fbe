"""Crash dumps for faults that a card's log or dump tells of."""

from collections.abc import Iterator
from typing import Any

from npudbg.diagnosis import failures, logged, logged_memory
from npudbg.diagnosis.codes import meaning
from npudbg.diagnosis.error_bits import error_bits_meaning
from npudbg.trace.queries.faults import logged_errors
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Error

_DETAILS_SHOWN = (
    *("kind", "cause", "stream", "task", "kernel", "codes", "e_codes", "cores", "ranks", "devices", "pids"),
    *("file", "line", "log_lines", "reports", "tensors", "dump", "waits", "suspect_ranks", "suspicion"),
)
_TEXTS_SHOWN = (
    *("ret_code", "pc_start", "pc_current", "error_text", "core_kind", "dump_file", "collective", "ip", "call"),
    *("guilty_card", "guilt", "possible_cause", "solution", "parameter", "local_value", "remote_value"),
)
_NUMBERS_SHOWN = (
    *("chip_id", "die_id", "aicpu_code", "copy_bytes", "seq", "group_size", "timeout_ms", "timeout_s", "port"),
    "hccl_result",
)


def _with_todays_keys(details: dict[str, Any]) -> dict[str, Any]:
    """Complete the details that the first release stored, which knew only kernels' faults, memory and timeouts."""
    kind = failures.KIND_OF_CODE.get(next(iter(details["codes"]), 0), "failed-call")
    if details["memory"] or details["kernel"] or details["cores"]:
        kind = "out-of-memory" if details["memory"] else "kernel-fault"
    lists: dict[str, Any] = {key: [] for key in ("pids", "log_lines", "waits", "suspect_ranks", "stack")}
    caused_by = 1 if details.get("is_consequence") else None
    return lists | {"kind": kind, "cause": None, "suspicion": None, "caused_by": caused_by} | details


def details_of(trace: Trace, error: Error) -> dict[str, Any]:
    details = trace.parse(error.details)
    if not isinstance(details, dict) or not isinstance(details.get("facts"), dict):
        raise trace.damaged(f"error {error.id} has no details")
    return details if "kind" in details else _with_todays_keys(details)


def _out_of_memory(details: dict[str, Any], device: int | None) -> dict[str, Any]:
    """Describe a logged failure like a recorded one. Its site is its place in the log."""
    place: dict[str, Any] = {"device": device, "site": f"{details['file']}:{details['line']}", "stack": [], "lines": []}
    return logged_memory.describe(details) | place


def logged_failures(trace: Trace) -> Iterator[dict[str, Any]]:
    """Yield the failed allocations that imported logs tell of."""
    for error in logged_errors(trace):
        details = details_of(trace, error)
        if details["memory"]:
            yield _out_of_memory(details, error.device)


def causes(trace: Trace, errors: list[Error]) -> dict[int, int]:
    """Return the first logged fault's id for each later one that only follows from it."""
    logged_ones = [error for error in errors if error.time_ns is None]
    return {error.id: logged_ones[0].id for error in logged_ones[1:] if details_of(trace, error)["caused_by"]}


def logged_dump(trace: Trace, error: Error) -> dict[str, Any]:
    details = details_of(trace, error)
    bits = logged.bits_of(details)
    is_memory = bool(details["memory"])
    facts = details["facts"]
    is_at_the_launch = "recorder" in facts or details["kind"] == "bad-argument"
    return {
        "id": error.id,
        "code": error.code,
        "meaning": failures.KINDS[details["kind"]].title if error.code is None else meaning(error.code),
        # The stored message of an older import may have the verdict of an older rule.
        "message": logged_memory.headline(details) if is_memory else error.message,
        "source": trace.meta.get("source"),
        "chip": trace.meta.get("chip"),
        "time_ns": None,
        "device": error.device,
        "task_id": error.task_id,
        "launch_stack": details["stack"] or None if is_at_the_launch else None,
        "report_stack": None if is_at_the_launch else details["stack"] or None,
        "source_lines": {},
        "operator": logged.operator_of(details),
        "group": facts.get("group") or facts.get("tag_group"),
        "advice": logged.advice(details),
        "error_bits": bits,
        "error_bits_meaning": None if bits is None else error_bits_meaning(bits),
        "out_of_memory": _out_of_memory(details, error.device) if is_memory else None,
        "explanations": logged.explanations(details),
        "logged_at": details["time"],
        "cannot_tell": logged.limits(details),
        **{key: details[key] for key in _DETAILS_SHOWN},
        **{key: facts.get(key) for key in _TEXTS_SHOWN},
        **{key: int(facts[key]) if key in facts else None for key in _NUMBERS_SHOWN},
    }
