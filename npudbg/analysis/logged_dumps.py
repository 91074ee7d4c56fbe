"""Crash dumps for faults that a card's log or dump tells of."""

from collections.abc import Iterator
from typing import Any

from npudbg.diagnosis import logged, logged_memory
from npudbg.diagnosis.codes import meaning
from npudbg.diagnosis.error_bits import error_bits_meaning
from npudbg.trace.queries.faults import logged_errors
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Error

_DETAILS_SHOWN = (
    *("stream", "task", "kernel", "codes", "e_codes", "cores", "ranks", "devices"),
    *("file", "line", "reports", "tensors", "dump"),
)
_FACTS_SHOWN = ("ret_code", "pc_start", "pc_current", "error_text", "core_kind", "dump_file")


def details_of(trace: Trace, error: Error) -> dict[str, Any]:
    details = trace.parse(error.details)
    if not isinstance(details, dict) or not isinstance(details.get("facts"), dict):
        raise trace.damaged(f"error {error.id} has no details")
    return details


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
    """Return the first fault's id for each later one that is only a timeout or a peer's suspicion."""
    later = [error for error in errors[1:] if error.time_ns is None]
    return {error.id: errors[0].id for error in later if details_of(trace, error)["is_consequence"]}


def logged_dump(trace: Trace, error: Error) -> dict[str, Any]:
    details = details_of(trace, error)
    bits = logged.bits_of(details)
    is_memory = bool(details["memory"])
    return {
        "id": error.id,
        "code": error.code,
        "meaning": meaning(error.code),
        # The stored message of an older import may have the verdict of an older rule.
        "message": logged_memory.headline(details) if is_memory else error.message,
        "source": trace.meta.get("source"),
        "chip": trace.meta.get("chip"),
        "time_ns": None,
        "device": error.device,
        "task_id": error.task_id,
        "launch_stack": None,
        "report_stack": None,
        "error_bits": bits,
        "error_bits_meaning": None if bits is None else error_bits_meaning(bits),
        "out_of_memory": _out_of_memory(details, error.device) if is_memory else None,
        "explanations": logged.explanations(details),
        "logged_at": details["time"],
        "cannot_tell": list(logged_memory.LIMITS if is_memory else logged.LIMITS),
        **{key: details[key] for key in _DETAILS_SHOWN},
        **{key: details["facts"].get(key) for key in _FACTS_SHOWN},
    }
