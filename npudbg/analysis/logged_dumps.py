"""Crash dumps for faults that a card's log or dump tells of."""

from collections.abc import Iterator
from typing import Any

from npudbg.diagnosis import logged
from npudbg.diagnosis.codes import meaning
from npudbg.diagnosis.error_bits import error_bits_meaning
from npudbg.trace.queries.faults import logged_errors
from npudbg.trace.reader import Trace
from npudbg.trace.rows import Error

_FACTS = ("ret_code", "pc_start", "pc_current", "error_text", "core_kind", "dump_file")


def details_of(trace: Trace, error: Error) -> dict[str, Any]:
    details = trace.parse(error.details)
    if not isinstance(details, dict) or not isinstance(details.get("facts"), dict):
        raise trace.damaged(f"error {error.id} has no details")
    return details


def out_of_memory(details: dict[str, Any], device: int | None) -> dict[str, Any]:
    sizes = details["memory"]
    verdict = logged.memory_verdict(sizes) or (None, "The message is cut off before its figures", "Paste all of it.")
    found: dict[str, Any] = dict(zip(("verdict", "arithmetic", "advice"), verdict, strict=True))
    found |= {"device": device, "site": f"{details['file']}:{details['line']}", "stack": [], "lines": []}
    names = ("requested", "capacity", "allocated", "active", "reserved")
    return found | {f"{name}_bytes": sizes.get(name) for name in names} | {"device_free_bytes": sizes.get("free")}


def logged_failures(trace: Trace) -> Iterator[dict[str, Any]]:
    for error in logged_errors(trace):
        if (details := details_of(trace, error))["memory"]:
            yield out_of_memory(details, error.device)


def causes(trace: Trace, errors: list[Error]) -> dict[int, int]:
    """Timeouts and peers' suspicions follow from the first fault."""
    later = [error for error in errors[1:] if error.time_ns is None]
    return {error.id: errors[0].id for error in later if details_of(trace, error)["is_consequence"]}


def logged_dump(trace: Trace, error: Error) -> dict[str, Any]:
    details = details_of(trace, error)
    facts, bits = details["facts"], logged.bits_of(details)
    is_memory = bool(details["memory"])
    return {
        "id": error.id, "code": error.code, "meaning": meaning(error.code), "message": error.message,
        "source": trace.meta.get("source"), "chip": trace.meta.get("chip"), "time_ns": None, "device": error.device,
        "task_id": error.task_id, "launch_stack": None, "report_stack": None, "error_bits": bits,
        "error_bits_meaning": None if bits is None else error_bits_meaning(bits),
        "out_of_memory": out_of_memory(details, error.device) if is_memory else None,
        "explanations": logged.explanations(details), "logged_at": details["time"],
        "cannot_tell": list(logged.MEMORY_LIMITS if is_memory else logged.LIMITS),
        **{key: details[key] for key in ("stream", "task", "kernel", "codes", "e_codes", "cores", "ranks", "devices")},
        **{key: details[key] for key in ("file", "line", "reports", "tensors", "dump")},
        **{key: facts.get(key) for key in _FACTS},
    }  # fmt: skip
