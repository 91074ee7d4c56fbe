"""Words for a fault that a card's log tells of."""

from typing import Any

from npudbg.diagnosis.codes import meaning
from npudbg.diagnosis.error_bits import bits_from_words, error_bits_meaning
from npudbg.diagnosis.verdicts import Verdict, judge
from npudbg.text import size

Details = dict[str, Any]
_RET_CODES = {
    0x25: "a core ran out of time",
    0x26: "an AI Core raised an exception",
    0x2A: "an AI CPU raised an exception",
    0x31: "a vector core raised an exception",
    0x91: "a task inside a model or a captured graph failed",
}
_E_CODES = {"EZ9903": "a runtime call inside an aclnn operator failed", "EL0008": "the device has no event left"}
_OWN_OVERHEAD = 0.1
LIMITS = (
    "A log does not show the Python line that launched the task, its input values, or who wrote them. Launches are "
    "asynchronous, so a traceback beside it shows only where the error surfaced.",
    "To learn those, run the program under `npudbg check`, or on the card with ASCEND_LAUNCH_BLOCKING=1.",
)
MEMORY_LIMITS = (
    "The message does not show the largest free block, the lines that hold the memory, or whether use grows. Its "
    "sizes are rounded.",
    "To learn those, open a snapshot from torch.npu.memory._dump_snapshot.",
)


def bits_of(details: Details) -> int | None:
    """Newer releases give the mask as three words, of which the older field holds only the first."""
    try:
        words = [int(word, 0) for word in details["facts"].get("error_words", "").split(", ") if word]
        return (bits_from_words(words) if words else 0) or int(details["facts"]["error_bits"], 0)
    except (KeyError, ValueError):
        return None


def explanations(details: Details) -> list[str]:
    facts = details["facts"]
    found = [f"{code}: {meaning(code)}" for code in details["codes"]]
    if "ret_code" in facts:
        found.append(
            f"retCode {facts['ret_code']}: {_RET_CODES.get(int(facts['ret_code'], 16), 'npudbg does not know it')}"
        )
    if (bits := bits_of(details)) is not None:
        found.append(f"error bits {bits:#x}: {error_bits_meaning(bits)}")
    for code in details["e_codes"]:
        general = "only says that there was an internal error" if code.endswith(("9999", "8888")) else None
        found.append(f"{code}: {general or _E_CODES.get(code, 'npudbg does not know it')}")
    return found


def memory_verdict(sizes: dict[str, int]) -> Verdict | None:
    """The runtime itself always holds a little outside the allocator. Only more than that can be to blame."""
    if "capacity" not in sizes or "free" not in sizes:
        return None
    total, free = sizes["capacity"], sizes["free"]
    if "allocated" not in sizes or "reserved" not in sizes:
        return judge(sizes["requested"], total, 0, max(total - free, 0), None, 0)
    external = max(total - sizes["reserved"] - free, 0)
    if sizes.get("allowed", total) < total - external:
        total, external = sizes["allowed"], 0
    return judge(sizes["requested"], total, external, sizes["allocated"], None, 0, external > total * _OWN_OVERHEAD)


def headline(details: Details) -> str:
    facts, codes = details["facts"], details["codes"]
    if sizes := details["memory"]:
        verdict = memory_verdict(sizes)
        return f"Out of memory for {size(sizes['requested'])}" + (
            f": the cause is {verdict.verdict}" if verdict else ""
        )
    what = meaning(codes[0]) if codes else _RET_CODES.get(int(facts.get("ret_code", "0"), 16))
    cause = ": ".join(filter(None, (what, facts.get("error_text"))))
    cause = cause or (", ".join(details["e_codes"]) + " with no cause given" if details["e_codes"] else "")
    subject = details["kernel"] or ("A kernel" if details["cores"] or details.get("dump") else "A call")
    if cause.startswith("a task inside a model"):
        return f"{subject} failed inside a model or a graph{cause.removeprefix(what or '')}"
    return f"{subject} failed" + (f": {cause}" if cause else "")
