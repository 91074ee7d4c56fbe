"""Words for a fault that a card's log tells of."""

from typing import Any

from npudbg.diagnosis import logged_memory
from npudbg.diagnosis.codes import meaning
from npudbg.diagnosis.error_bits import bits_from_words, error_bits_meaning

Details = dict[str, Any]
_RET_CODES = {
    0x25: "a core ran out of time",
    0x26: "an AI Core raised an exception",
    0x2A: "an AI CPU raised an exception",
    0x31: "a vector core raised an exception",
    0x91: "a task inside a model or a captured graph failed",
}
_E_CODES = {"EZ9903": "a runtime call inside an aclnn operator failed", "EL0008": "the device has no event left"}
_UNKNOWN = "npudbg does not know it"
LIMITS = (
    "A log does not show the Python line that launched the task, its input values, or who wrote them. Launches are "
    "asynchronous, so a traceback beside it shows only where the error surfaced.",
    "To learn those, run the program under `npudbg check`, or on the card with ASCEND_LAUNCH_BLOCKING=1.",
)


def bits_of(details: Details) -> int | None:
    """Return the core's error bits. Newer releases log them as three words, and only the first in the older field."""
    try:
        words = [int(word, 0) for word in details["facts"].get("error_words", "").split(", ") if word]
        return (bits_from_words(words) if words else 0) or int(details["facts"]["error_bits"], 0)
    except (KeyError, ValueError):
        return None


def explanations(details: Details) -> list[str]:
    """Return a line for each code in a fault's log lines, saying what it means."""
    lines = [f"{code}: {meaning(code)}" for code in details["codes"]]
    if ret_code := details["facts"].get("ret_code"):
        lines.append(f"retCode {ret_code}: {_RET_CODES.get(int(ret_code, 16), _UNKNOWN)}")
    if (bits := bits_of(details)) is not None:
        lines.append(f"error bits {bits:#x}: {error_bits_meaning(bits)}")
    for code in details["e_codes"]:
        if code.endswith(("9999", "8888")):
            lines.append(f"{code}: only says that there was an internal error")
        else:
            lines.append(f"{code}: {_E_CODES.get(code, _UNKNOWN)}")
    return lines


def headline(details: Details) -> str:
    """Return what failed and why, in one sentence with no full stop."""
    if details["memory"]:
        return logged_memory.headline(details)
    facts = details["facts"]
    codes = details["codes"]
    subject = details["kernel"] or ("A kernel" if details["cores"] or details.get("dump") else "A call")
    what = meaning(codes[0]) if codes else _RET_CODES.get(int(facts.get("ret_code", "0"), 16), "")
    if what.startswith("a task inside a model"):
        parts = [f"{subject} failed inside a model or a graph", facts.get("error_text")]
    elif what or facts.get("error_text"):
        parts = [f"{subject} failed", what, facts.get("error_text")]
    elif details["e_codes"]:
        parts = [f"{subject} failed", f"{', '.join(details['e_codes'])} with no cause given"]
    else:
        parts = [f"{subject} failed"]
    return ": ".join(part for part in parts if part)
