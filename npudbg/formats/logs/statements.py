"""What one line of a log states. Lines may be cut anywhere, so every field is optional."""

import re
import signal
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from npudbg.diagnosis import failures
from npudbg.diagnosis.codes import is_known
from npudbg.formats.logs import memory_messages
from npudbg.formats.logs.lines import Line
from npudbg.formats.logs.memory_messages import MemoryMessage
from npudbg.formats.logs.wordings import WORDINGS
from npudbg.formats.logs.writers import Prefixes, prefixes_of

MARKS = (
    *(
        "error",
        "fail",
        "exception",
        "critical",
        "fatal",
        "[func:",
        "aic_info",
        "put:",
        "result",
        "ret_",
        "ret=",
        "ret =",
    ),
    *("ret:", "ret is", "errcode", "solution:", "possible cause", "allocate", "segmentation fault", "exitcode"),
    *(wording.mark for wording in WORDINGS),
)
"""Only a line that holds one of these, or an E-code, can state anything."""


class Weight(IntEnum):
    """How much a line says about the cause."""

    NONE = 0
    ERROR_LINE = 1
    EXCEPTION = 2
    VAGUE = 3
    """A code or a text that follows faults of any kind."""
    CODE = 4
    CAUSE = 5


_E_CODE = r"E[A-Z0-9]\d{4}"
_FULL_TIME = r"\d{4}-\d\d-\d\d-\d\d:\d\d:\d\d(?:\.\d{3}\.\d{3})?"
_E_HEADER = re.compile(
    rf"(?:\b(?P<plain>{_E_CODE})(?: ?:|(?=\[PID)|(?=  ))|\((?P<titled>{_E_CODE})\):)\s*"
    rf"(?:\[PID: ?\d+\]\s*)?(?:{_FULL_TIME}\s*)?(?:\w*\({_E_CODE}\):\s*)?(?P<text>.*)"
)
_NAMED_E_CODE = re.compile(rf"(?:module_name=|error_code[=: ]+|ErrorNo: )({_E_CODE})\b")
_CODE = re.compile(
    r"(?:result|\bret\w{0,4}|code|status|err(?:or)?(?:No)?|fail(?:ed|ure))"
    r"(?: is)?\s?[:=]?\s?\[?([1235]\d{5})(?![\d.]\d|\w)",
    re.IGNORECASE,
)
_ADVICE = re.compile(r"\b(Possible Cause|Solution):\s*(.*)")
_SOURCE_PLACE = re.compile(r"\[(?:FUNC|THREAD):.*| \(function \w+\)$")
_PLOG = re.compile(
    r"\[(?P<level>[A-Z]{4,8})\] ?(?P<module>[A-Z_0-9]{2,20})\([^)]{1,100}\):[-\d:.]+ ?"
    r"(?:\[[^\]]{1,200}:\d+\])? ?(?:\[?(?:tid:)?\d+\]? ?)?(?:\w+[:\]] ?)?(?:\[[A-Z]{4,7}\]){0,2}(?P<text>.*)"
)
_ERROR_LEVEL = re.compile(r"\[(?:ERROR|CRITICAL|FATAL|error)\]|\b(?:ERROR|CRITICAL|FATAL)\b[ :|]|^\s?\[?[EF]\d{3,4} \d")
_CRASH = re.compile(r"Segmentation fault|Fatal Python error|terminate called|CANN error|^\s?[Ee]rror: ")
_EXCEPTION = re.compile(r"\s{0,2}(?:E {3})?(?P<type>[A-Za-z_][\w.]{0,100}(?:Error|Exception))(?:: (?P<text>.*)|:?$)")
_WRAPPERS = re.compile(
    r"ChildFailed|SignalException|EngineDead|EngineGenerate|ActorDied|RayTask|CalledProcess|EOFError|BrokenPipe|"
    r"ConnectionRe|Cancelled|ProcessRaised|ProcessExited|initialization failed|Worker failed|root cause|"
    r"main process disappeared|Inner error is reported"
)
"""Exceptions that only pass on the death of another process."""
_KILLED = re.compile(
    r"failed \(exitcode: -(?P<signal>4|7|8|9|11)\) local_rank: (?P<slot>\d{1,6}) \(pid: (?P<pid>\d{1,9})"
)
_SPAWNED_AND_KILLED = re.compile(r"process (?P<slot>\d{1,6}) terminated with signal (?P<signal>SIG(?!TERM|INT)[A-Z]+)")
_TIME = re.compile(rf"{_FULL_TIME}|\d{{4}}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")
_GLOG_TIME = re.compile(r"\b[EWIF](\d{1,2})(\d\d) (\d\d:\d\d:\d\d)")
_TASK_LINE = re.compile(
    r"(?:execut(?:e|ion)|copy|task run|run task) failed|AICPU execution|fault kernel_name", re.IGNORECASE
)
_TASK_FIELD = re.compile(r"(?<![a-z_])(?<!model )(dev|stream|task)(?:ice)?_id[=:] ?(\d{1,9})")
_TENSOR = re.compile(
    r"(in|out)put: ?(\d{1,4});shape:\[([-\d, ]*)\];format:(\w+);dtype:(\w+);addr:(0x[0-9a-fA-F]+);size:(\d{1,18})"
)
_LONG_MESSAGE = re.compile(r"Notify register|Watchdog caught|inconsistent between")
_END_OF_A_LONG_MESSAGE = re.compile(r"rankId\[\d+\]|timing out|remote(?: end)? ?\[\w+\]")
_SAYS_NOTHING = re.compile(
    r"Inner Error.?|report error module_type.*|TraceBack .*|The error from device.*|\W*|"
    r".{0,60}RankID: ?-?\d+\) ERR\d{5} \w+ call \w+ api failed",
    re.IGNORECASE,
)
_ONLY_PASSES_ON = re.compile(
    r"(?:execut\w+|synchroni[sz]e|finish|submit) (?:\w+ )?failed|happen error|failed: ?\d{6}|ErrCode=|hcclRet ->|"
    r"runtime result =|\[PTA\]",
    re.IGNORECASE,
)
_LONGEST_CAUSE = 600


@dataclass
class Statement:
    weight: Weight = Weight.NONE
    kind: str | None = None
    text: str = ""
    """The line's own words, without what loggers put around them."""
    text_weight: Weight = Weight.NONE
    """How much those words are worth as the cause."""
    time: str | None = None
    codes: list[int] = field(default_factory=list)
    e_codes: list[str] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)
    memory: MemoryMessage | None = None
    is_exception: bool = False

    def tell(self, weight: Weight, kind: str) -> None:
        """Take this kind, unless something of the same weight or more was found before."""
        if weight > self.weight:
            self.weight = weight
            self.kind = kind

    @property
    def task(self) -> tuple[int | None, ...] | None:
        """The device, stream and task that the line names."""
        ids = [self.facts.get(name) for name in ("device", "stream", "task")]
        return tuple(None if text is None else int(text) for text in ids) if ids[2] else None


def _trimmed(text: str) -> str:
    text = " ".join(_SOURCE_PLACE.sub("", _ADVICE.sub("", text)).split()).rstrip(".")
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]}…"


def _unwrapped(line: Line, body: str) -> str:
    """Return a long message whole, if a terminal has broken it over several lines of one width."""
    width = len(line.text)
    for later in line.following():
        if _END_OF_A_LONG_MESSAGE.search(body) or len(later) > width + 1 or prefixes_of(later).body != later:
            break
        if _E_HEADER.search(later) or _ADVICE.search(later) or _ERROR_LEVEL.search(later) or _EXCEPTION.match(later):
            break
        body += later
    return body


def _time_in(body: str, prefixes: Prefixes) -> str | None:
    if found := _TIME.search(body):
        return found[0]
    if found := _GLOG_TIME.search(body, 0, 60):
        return f"{int(found[1]):02}-{found[2]} {found[3]}"
    return prefixes.time


def _read_wordings(statement: Statement, body: str) -> None:
    lowered = body.lower()
    for mark, pattern, kind in WORDINGS:
        if mark in lowered and (found := pattern.search(body)):
            statement.facts = {name: value for name, value in found.groupdict().items() if value} | statement.facts
            if kind:
                statement.tell(Weight.CAUSE, kind)
    if "_id" in body and _TASK_LINE.search(body) and "model execute task" not in body:
        for name, number in reversed(_TASK_FIELD.findall(body)):
            statement.facts["device" if name == "dev" else name] = number
    if "kernel" in statement.facts:
        statement.facts["kernel"] = statement.facts["kernel"].rstrip(".")
    if "guilty_card" in statement.facts:  # Every release's card is shown as SERVER/DEVICE.
        statement.facts["guilty_card"] = re.sub(r"\], ?deviceId\[", "/", statement.facts["guilty_card"])


def _read_e_codes(statement: Statement, body: str) -> None:
    statement.e_codes = _NAMED_E_CODE.findall(body)
    if header := _E_HEADER.search(body):
        e_code = header["plain"] or header["titled"]
        statement.e_codes.append(e_code)
        statement.text = header["text"]
        statement.text_weight = Weight.VAGUE if failures.is_vague(e_code) else Weight.CAUSE
        if not failures.is_vague(e_code):
            kind, _ = failures.E_CODES.get(e_code, ("failed-call", ""))
            statement.tell(Weight.CAUSE, kind)
            statement.facts["e_code"] = e_code
    if statement.e_codes:
        statement.tell(Weight.VAGUE, "hccl-error" if statement.e_codes[-1].startswith("EI") else "failed-call")


def _read_codes(statement: Statement, body: str) -> None:
    for text in _CODE.findall(body):
        if is_known(code := int(text)) or re.match(r"[125]0[07]|[135]61", text):
            statement.codes.append(code)
            weight = Weight.VAGUE if code in failures.VAGUE_CODES else Weight.CODE
            statement.tell(weight, failures.KIND_OF_CODE.get(code, "failed-call"))
    facts = statement.facts
    if "ret_code" in facts or "error_text" in facts:
        statement.tell(Weight.VAGUE, "kernel-fault")
    if "hccl_result" in facts:
        statement.tell(Weight.VAGUE, "hccl-error")
    if "operator" in facts or "[FUNC:" in body:
        statement.tell(Weight.VAGUE, "failed-call")


def _read_python(statement: Statement, body: str, line: Line) -> None:
    if "with signal" in body and (spawned := _SPAWNED_AND_KILLED.search(body)):
        statement.facts |= {"signal": spawned["signal"], "local_rank": spawned["slot"]}
        statement.tell(Weight.EXCEPTION, "killed")
    elif exception := _EXCEPTION.match(body):
        statement.is_exception = True
        is_own = statement.weight == Weight.NONE and not _WRAPPERS.search(body)
        if is_own:
            statement.text_weight = Weight.EXCEPTION
        if is_own and not exception["text"]:  # MindSpore begins its message on the next line.
            later = (prefixes_of(text).body for text in line.following())
            statement.text = f"{exception['type']}: {next((text for text in later if text.strip('- ')), '')}"
        statement.tell(Weight.EXCEPTION if is_own else Weight.ERROR_LINE, "exception" if is_own else "error")
    elif "exitcode" in body and (killed := _KILLED.search(body)):
        statement.facts |= {"signal": signal.Signals(int(killed["signal"])).name, "local_rank": killed["slot"]}
        statement.facts["killed_pid"] = killed["pid"]
        statement.tell(Weight.EXCEPTION, "killed")


def _tensors(body: str) -> dict[str, dict[str, Any]]:
    """Return the operands that a line describes, by names such as in0."""
    tensors: dict[str, dict[str, Any]] = {}
    for side, slot, shape, layout, dtype, address, size_bytes in _TENSOR.findall(body):
        sizes = [int(size[:18]) for size in re.findall(r"-?\d+", shape)]
        facts = {"dtype": dtype, "shape": sizes, "format": layout, "address": address, "size_bytes": int(size_bytes)}
        tensors.setdefault(f"{side}{slot}", facts)
    return tensors


def _is_harmless(plog: re.Match[str] | None, prefixes: Prefixes, body: str) -> bool:
    """Return whether a line is of a level at which failed calls are routine. A warning may still quote a real error."""
    level = plog["level"] if plog else prefixes.level
    if level == "WARNING":
        return not (_E_HEADER.search(body) or memory_messages.begins_in(body) or "NPU function error" in body)
    return level in ("INFO", "DEBUG", "EVENT", "TRACE")


def _weigh_the_text(statement: Statement, is_canns: bool) -> None:
    if statement.weight == Weight.ERROR_LINE:
        statement.text_weight = Weight.ERROR_LINE
    if is_canns and statement.weight:
        statement.text_weight = max(statement.text_weight, Weight.VAGUE)
    if statement.text_weight == Weight.VAGUE and _ONLY_PASSES_ON.search(statement.text):
        statement.text_weight = Weight.ERROR_LINE
    if _SAYS_NOTHING.fullmatch(statement.text):
        statement.text_weight = Weight.NONE


def statement_of(line: Line, prefixes: Prefixes) -> Statement | None:
    """Return what a line states, or None if it tells nothing of a failure."""
    body = prefixes.body
    plog = _PLOG.search(body) if "):" in body[:200] else None
    if _is_harmless(plog, prefixes, body):
        return None
    if _LONG_MESSAGE.search(body):
        body = _unwrapped(line, body)
    statement = Statement(text=plog["text"] if plog else body)
    if advice := _ADVICE.search(body):  # The vendor's advice names many failures that did not happen.
        statement.facts[advice[1].lower().replace(" ", "_")] = _trimmed(advice[2])
        body = body[: advice.start()]
    statement.memory = memory_messages.read(body, (prefixes_of(text).body for text in line.following()))
    if statement.memory:
        statement.tell(Weight.CAUSE, "out-of-memory")
    _read_wordings(statement, body)
    _read_e_codes(statement, body)
    _read_codes(statement, body)
    _read_python(statement, body, line)
    if "put:" in body:
        statement.tensors = _tensors(body)
    if prefixes.level in ("ERROR", "CRITICAL") or _ERROR_LEVEL.search(body, 0, 200) or _CRASH.search(body):
        statement.tell(Weight.ERROR_LINE, "error")
    if not (statement.weight or statement.facts or statement.tensors):
        return None
    statement.text = _trimmed(statement.text)
    _weigh_the_text(statement, is_canns="[FUNC:" in body or plog is not None)
    statement.time = _time_in(body, prefixes)
    return statement
