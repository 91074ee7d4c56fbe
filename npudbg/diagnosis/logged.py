"""Words for a fault that a card's log tells of: what failed, why, and what to do."""

import re
from typing import Any

from npudbg.diagnosis import failures, logged_memory
from npudbg.diagnosis.codes import is_known, meaning
from npudbg.diagnosis.error_bits import bits_from_words, error_bits_meaning
from npudbg.diagnosis.groups import IN_A_RING
from npudbg.text import duration, ranks_text, sentence

Details = dict[str, Any]
_RET_CODES = {
    0x25: "a core ran out of time",
    0x26: "an AI Core raised an exception",
    0x2A: "an AI CPU raised an exception",
    0x31: "a vector core raised an exception",
    0x91: "a task inside a model or a captured graph failed",
}
_LIMIT = (
    "A log does not show the Python line that launched the task, its input values, or who wrote them. Launches are "
    "asynchronous, so a traceback beside it shows only where the error surfaced."
)
_CORE_TIMEOUTS = (507014, 507017, 507034)
_ON_A_CORE_TIMEOUT = (
    "The kernel never ended: it loops, waits for a flag that is never set, or is a fused collective whose peer stayed "
    "away."
)
_LONGEST_REASON = 300
_ONLY_REPORTS = re.compile(r"rts?(?:GetDevMsg|\w*Synchronize)")
"""The runtime's inner calls at which a fault of something else surfaces."""


def bits_of(details: Details) -> int | None:
    """Return the core's error bits. Newer releases log them as three words, and only the first in the older field."""
    try:
        words = [int(word, 0) for word in details["facts"].get("error_words", "").split(", ") if word]
        return (bits_from_words(words) if words else 0) or int(details["facts"]["error_bits"], 0)
    except (KeyError, ValueError):
        return None


def operator_of(details: Details) -> str | None:
    facts: dict[str, str] = details["facts"]
    collective = facts.get("collective") if details["kind"] not in failures.ON_THE_DEVICE else None
    aicpu_operator = details["kernel"] if "aicpu" in facts else None
    call = facts.get("call", "").removesuffix("GetWorkspaceSize")
    if _ONLY_REPORTS.match(call) and details["kind"] in (*failures.ON_THE_DEVICE, "device-unavailable"):
        call = ""
    return collective or aicpu_operator or facts.get("operator") or call or None


def explanations(details: Details) -> list[str]:
    """Return a line for each code in a fault's log lines, saying what it means."""
    facts = details["facts"]
    lines = [f"{code}: {meaning(code)}" for code in details["codes"]]
    if (ret_code := facts.get("ret_code")) and int(ret_code, 16) in _RET_CODES:
        lines.append(f"retCode {ret_code}: {_RET_CODES[int(ret_code, 16)]}")
    if (bits := bits_of(details)) is not None:
        lines.append(f"error bits {bits:#x}: {error_bits_meaning(bits)}")
    if "aicpu_code" in facts:
        lines.append(f"errcode {facts['aicpu_code']}: what the AI CPU's kernel returned")
    if result := facts.get("hccl_result"):
        lines.append(f"HCCL result {result}: {failures.HCCL_RESULTS.get(int(result), 'a failure inside HCCL')}")
    for code in details["e_codes"]:
        if failures.is_empty(code):
            lines.append(f"{code}: only says that there was an internal error")
        else:
            lines.append(f"{code}: {failures.E_CODES.get(code, ('', 'its own text gives the cause'))[1]}")
    return lines


def _reason(details: Details) -> str | None:
    """Return the log's own words for the cause."""
    cause: str | None = (
        details["cause"] if "e_code" in details["facts"] else details["facts"].get("cause", details["cause"])
    )
    return cause if cause is None or len(cause) <= _LONGEST_REASON else f"{cause[:_LONGEST_REASON]}…"


def _what_the_code_says(details: Details) -> str | None:
    code = failures.main_code(details["codes"])
    if code is None:
        return _RET_CODES.get(int(details["facts"].get("ret_code", "0"), 16))
    return meaning(code) if is_known(code) else f"code {code}"


def _kernel_fault(details: Details) -> list[str | None]:
    facts = details["facts"]
    subject = details["kernel"] or ("A kernel on the AI CPU" if "aicpu" in facts else "A kernel")
    bits = bits_of(details)
    why = facts.get("error_text") or (error_bits_meaning(bits) if bits is not None else None)
    if why is None and "aicpu_code" in facts:
        why = f"it returned {facts['aicpu_code']}"
    if why is None and "e_code" in facts:
        why = _reason(details)
    what = _what_the_code_says(details) or ""
    seen = f", as seen at {facts['operator']}" if "operator" in facts and not details["kernel"] else ""
    if what.startswith("a task inside a model"):
        return [f"{subject} failed inside a model or a graph{seen}", why]
    return [f"{subject} failed{seen}", what, why]


def _collective(details: Details) -> str:
    facts = details["facts"]
    text = facts.get("collective") or ("collective" if "seq" in facts else "a collective")
    if "seq" in facts:
        text += f" number {facts['seq']}"
    if group := facts.get("group") or facts.get("tag_group"):
        text += f" of group {group}"
    return str(text)


def _who_waits(details: Details) -> str | None:
    suspects = details["suspect_ranks"]
    waiting = [rank for rank in details["ranks"] if rank not in suspects]
    if suspects and waiting:
        return f"{ranks_text(waiting)} waited for {ranks_text(suspects)}"
    if len(suspects) > 1 and (details["suspicion"] or "").startswith(IN_A_RING):
        return f"{ranks_text(suspects)} waited for each other"
    if suspects:
        return f"{'the suspect is' if len(suspects) == 1 else 'the suspects are'} {ranks_text(suspects)}"
    if "guilty_card" in details["facts"]:
        return f"HCCL blames the card {details['facts']['guilty_card']}"
    if "peer" in details["facts"] and "group_size" in details["facts"] and int(details["facts"]["peer"]) < 1 << 31:
        return f"it waited for member {details['facts']['peer']} of the group"
    return None


def _timeout(details: Details) -> list[str | None]:
    facts = details["facts"]
    limit_ns = int(facts.get("timeout_ms", 0)) * 10**6 or int(facts.get("timeout_s", 0)) * 10**9
    after = f" after {limit_ns // 10**9} s" if limit_ns >= 10**9 else f" after {duration(limit_ns)}" if limit_ns else ""
    if "recorder" in facts:
        return [f"{_collective(details)} never finished", _who_waits(details), details["cause"]]
    if details["kind"] == "link-timeout":
        return [f"Setting up links between ranks timed out{after}", _who_waits(details) or facts.get("cause")]
    return [f"{_collective(details)} timed out{after}", _who_waits(details)]


def _mismatch(details: Details) -> list[str | None]:
    facts = details["facts"]
    why = _reason(details)
    if "local_value" in facts:
        name = facts.get("parameter", "an argument")
        why = f"{name} is {facts['local_value']} on one rank and {facts['remote_value']} on its peer"
    elif "watchdog" in facts:
        why = f"the call of {ranks_text(details['suspect_ranks'])} differs from the others'"
    return [f"Ranks disagree on {_collective(details)}", why]


def _port(details: Details) -> str | None:
    facts = details["facts"]
    if "port" not in facts:
        return None
    return f"port {facts['port']} of {facts['ip']}" if "ip" in facts else f"port {facts['port']}"


def _parts(details: Details) -> list[str | None]:
    kind = details["kind"]
    facts = details["facts"]
    operator = operator_of(details)
    reason = _reason(details)
    device = next(iter(details["devices"]), details["device"])
    match kind:
        case "kernel-fault":
            return _kernel_fault(details)
        case "collective-timeout" | "link-timeout":
            return _timeout(details)
        case "collective-mismatch":
            return _mismatch(details)
        case "hardware":
            where = "" if device is None else f" on device {device}"
            return [f"A hardware fault{where}", _what_the_code_says(details), facts.get("hardware")]
        case "copy-fault":
            amount = f" of {int(facts['copy_bytes']):,} bytes" if "copy_bytes" in facts else ""
            status = f"the SDMA engine's status is {facts['sdma_status']}" if "sdma_status" in facts else None
            return [f"A copy{amount} failed", _what_the_code_says(details), status]
        case "bad-argument":
            return [f"{operator or 'An operator'} rejected its arguments", reason or _what_the_code_says(details)]
        case "device-unavailable":
            why = "it had no memory left" if "EL0004" in details["e_codes"] else None
            return [
                f"{'The device' if device is None else f'Device {device}'} could not be opened",
                why,
                reason or _what_the_code_says(details),
            ]
        case "port-in-use":
            return [
                f"Listening failed, since {_port(details) or 'the port'} is in use",
                None if _port(details) else reason,
            ]
        case "killed":
            who = ranks_text(details["ranks"]) if details["ranks"] else f"local rank {facts['local_rank']}"
            return [f"{who} was killed by {facts['signal']}"]
        case "exception":
            return [f"{ranks_text(details['ranks']) if details['ranks'] else 'The program'} raised {reason}"]
        case "error":
            return ["The log's first error is", reason]
        case "failed-call":
            return [f"{operator or 'A call'} failed", _what_the_code_says(details), reason]
        case "hccl-error":
            result = failures.HCCL_RESULTS.get(int(facts.get("hccl_result", 0)))
            return [f"{operator or 'A call to HCCL'} failed", result, reason]
    title = failures.KINDS[kind].title
    why = reason or _what_the_code_says(details)
    return [f"{title}, in {operator}" if operator else title, None if why == title else why]


def headline(details: Details) -> str:
    """Return what failed and why, in one sentence with no full stop."""
    if details["memory"]:
        return logged_memory.headline(details)
    text = ": ".join(part for part in _parts(details) if part)
    return sentence(text) if re.match(r"(?:an?|the|collective|ranks?|local|out|no|links|another) ", text) else text


def advice(details: Details) -> str:
    """Return what to do about a fault that is no consequence of another."""
    facts = details["facts"]
    if details["memory"]:
        return str(logged_memory.describe(details)["advice"])
    if details["kind"] == "device-unavailable" and "EL0004" in details["e_codes"]:
        return (
            "Other processes hold all of the card's memory. `npu-smi info` lists them: stop them, or use another card."
        )
    is_told_by_cann = details["e_codes"] and details["cause"] and "operator" in facts
    if details["kind"] == "failed-call" and ("e_code" in facts or is_told_by_cann):
        return "Mend what the log's own text names." + (
            f" It suggests: {facts['solution']}." if "solution" in facts else ""
        )
    if details["kind"] == "kernel-fault" and failures.main_code(details["codes"]) in _CORE_TIMEOUTS:
        return f"{_ON_A_CORE_TIMEOUT} {failures.KINDS['kernel-fault'].advice}"
    if details["kind"] == "collective-timeout" and (details["suspicion"] or "").startswith(IN_A_RING):
        return f"No rank stayed away. {failures.KINDS['collective-mismatch'].advice}"
    suspects = ranks_text(details["suspect_ranks"]) if details["suspect_ranks"] else None
    if suspects is None and "guilty_card" in facts:
        suspects = f"the process on the card {facts['guilty_card']}"
    is_hccls = "host_socket" not in facts
    is_watchdogs = not facts.keys().isdisjoint({"watchdog", "recorder"})
    return failures.KINDS[details["kind"]].advice.format(
        suspects=suspects or "the rank that reports no timeout",
        port=_port(details) or "the port",
        port_setting="HCCL_IF_BASE_PORT or HCCL_NPU_SOCKET_PORT_RANGE" if is_hccls else "MASTER_PORT or --port",
        timeout_setting="the `timeout` of the process group" if is_watchdogs else "HCCL_EXEC_TIMEOUT",
    )


def limits(details: Details) -> list[str]:
    """Return what a log cannot tell of such a fault."""
    if details["memory"]:
        return list(logged_memory.LIMITS)
    return [_LIMIT] if details["kind"] in failures.ON_THE_DEVICE else []
