"""Finds faults in plog files and console text. Lines may be cut, prefixed and mixed, so every field is optional.

A fault is told over many lines, and the lines of several processes may alternate. So each process has one open fault,
which takes the facts of that process's lines until one of them cannot belong to it.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from npudbg.formats.files import Source
from npudbg.formats.logs import memory_messages
from npudbg.formats.logs.fault import CONSEQUENCE_CODES, Fault, extend_with_new, merged
from npudbg.formats.logs.memory_messages import MemoryMessage

_LONGEST_LINE = 20_000
_MOST_FAULTS = 1000
_FIRST_DEVICE_CODE = 500_000
"""Smaller codes tell of a call that was used wrongly, and not of a fault on the device."""

_MAY_MATTER = re.compile(
    r"rror|ERR|ail|retCode|out of memory|AIC_INFO|xception|allocate|E[A-Z]\d{4}|Ascend\d|PID|result"
)
_BELOW_WARNING = re.compile(r"\[(INFO|DEBUG|EVENT)\] ?[A-Z_]+\(")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CHIP = re.compile(r"\bAscend(?:[39]10[A-Z]\w*|910_\d+)")
_PROCESS = re.compile(r"\] ?[A-Z_]+\((?P<in_prefix>\d{1,9}),|PID: ?(?P<in_message>\d{1,9})")
_TIME = re.compile(r"\d{4}-\d\d-\d\d-\d\d:\d\d:\d\d(?:\.\d{3}\.\d{3})?")
_CODE = re.compile(
    r"(?:runtime result ?=|error code(?: is|:| ?=)|ErrCode ?=|failed:|\bret(?:urn)?(?: is|:| ?=)) ?([125]0[07]\d{3})\b"
)
_FACTS = {
    "ret_code": re.compile(r"retCode=(0x[0-9a-fA-F]{1,2})(?![0-9a-fA-F]|$)"),
    "error_bits": re.compile(r"core id is \d+, error code = (0x[0-9a-fA-F]{1,48}|\d{1,30})\b(?!$)"),
    "pc_start": re.compile(r"pc start: ?(0x[0-9a-fA-F]+),"),
    "pc_current": re.compile(r"current: ?(0x[0-9a-fA-F]+),"),
    "error_text": re.compile(r"(?:errorStr:|error string =) ?(.+?)\.?(?: fixp_error| dump info|\[FUNC|\s*$)"),
    "core_kind": re.compile(r"\b((?:fftsplus )?ai(?:core|vector|vec)) error"),
    "chip_id": re.compile(r"The error from device\((?:chipId:)?(\d{1,6})"),
    "block": re.compile(r"\bblk:(\d{1,9}),"),
    "error_words": re.compile(r"errcode:\(([0-9a-fA-Fx]{1,18}, [0-9a-fA-Fx]{1,18}, [0-9a-fA-Fx]{1,18})\)"),
    "dump_file": re.compile(r"dump exception to file, file: ?(\S+)"),
}
_TENSOR = re.compile(
    r"(in|out)put: ?(\d{1,4});shape:\[([-\d, ]*)\];format:(\w+);dtype:(\w+);addr:(0x[0-9a-fA-F]+);size:(\d{1,18})"
)


def _integer(pattern: str, line: str) -> int | None:
    found = re.search(pattern, line)
    return int(found[1]) if found else None


def _with_following(lines: Iterable[str]) -> Iterator[tuple[str, Iterable[str]]]:
    """Yield each line with the few after it, over which a message may go on."""
    window: deque[str] = deque()
    for line in lines:
        window.append(line)
        if len(window) >= memory_messages.MOST_LINES:
            yield window.popleft(), window
    while window:
        yield window.popleft(), window


def _failed_task(line: str) -> tuple[int | None, int | None, int | None, str] | None:
    """Return the device, stream, task and kernel of a line that names a failed kernel."""
    kernel = re.search(r"fault kernel_name=([^,\s\[]+)", line)
    if not kernel:
        return None
    device = _integer(r"(?<![a-z_])dev(?:ice)?_id=(\d{1,9})", line)
    stream = _integer(r"(?<![a-z_])stream_id=(\d{1,9})", line)
    task = _integer(r"(?<![a-z_])task_id=(\d{1,9})", line)
    return device, stream, task, kernel[1].rstrip(".")


def _tensors(line: str) -> dict[str, dict[str, Any]]:
    """Return the operands that a line describes, by names such as in0."""
    tensors: dict[str, dict[str, Any]] = {}
    for side, slot, shape, layout, dtype, address, size_bytes in _TENSOR.findall(line):
        sizes = [int(size[:18]) for size in re.findall(r"-?\d+", shape)]
        facts = {"dtype": dtype, "shape": sizes, "format": layout, "address": address, "size_bytes": int(size_bytes)}
        tensors.setdefault(f"{side}{slot}", facts)
    return tensors


@dataclass
class _Clues:
    """The facts of one line that tell faults apart."""

    task: tuple[int | None, int | None, int | None, str] | None
    core: int | None
    memory: MemoryMessage | None
    codes: list[int]

    def contradict(self, fault: Fault) -> bool:
        """Return whether the line must belong to another fault than this one."""
        if self.task and fault.kernel and self.task != (fault.device, fault.stream, fault.task, fault.kernel):
            return True
        # A fault's cores are reported before its kernel, so a core after that starts the next fault.
        if self.core is not None and (fault.kernel or fault.memory):
            return True
        if self.memory and fault.is_located and (self.memory.sizes, self.memory.device) != (fault.memory, fault.device):
            return True
        if not fault.codes:
            return False
        is_host_error = not fault.is_located and fault.codes[0] < _FIRST_DEVICE_CODE
        if (self.task or self.core is not None) and (is_host_error or fault.is_consequence):
            return True
        if self.codes and self.codes[0] not in fault.codes:
            return not fault.is_located or self.codes[0] in CONSEQUENCE_CODES
        return False


class LogReader:
    """Collects the faults of any number of logs."""

    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self.chip: str | None = None
        self._open_faults: dict[object, Fault] = {}
        self._process: object = None
        """The process that wrote the last line. A process is known by its rank, its id, or else its file."""
        self._process_by_id: dict[object, object] = {}

    def read(self, source: Source) -> int:
        """Read one log, and return its number of lines."""
        self._process = source
        number = 0
        for number, (line, following) in enumerate(_with_following(source.lines()), 1):
            if _MAY_MATTER.search(line) and len(self.faults) < _MOST_FAULTS:
                line = _COLOUR.sub("", line[:_LONGEST_LINE]).rstrip()
                if self.chip is None and (chip := _CHIP.search(line)):
                    self.chip = chip[0]
                if not _BELOW_WARNING.search(line):
                    self._read_line(source, number, line, following)
        return number

    def merged(self) -> list[Fault]:
        """Return the faults with repeats merged, first causes first."""
        return merged(self.faults)

    def _follow_process(self, line: str, rank: int | None) -> None:
        """Note which process wrote the line. A line that names none goes on from the line before."""
        found = _PROCESS.search(line)
        process_id = found and (found["in_prefix"] or found["in_message"])
        if rank is not None:
            self._process = "rank", rank
        elif found and process_id in self._process_by_id:
            self._process = self._process_by_id[process_id]
        elif found:
            # PyTorch ends a message with its process id, which then names the process whose lines came just before.
            is_unnamed = self._process in self._open_faults and self._process not in self._process_by_id.values()
            if found["in_prefix"] or not is_unnamed:
                self._process = process_id
        if found:
            self._process_by_id[process_id] = self._process

    def _read_line(self, source: Source, number: int, line: str, following: Iterable[str]) -> None:
        rank = _integer(r"\[rank(\d{1,6})\]", line)
        self._follow_process(line, rank)
        clues = _Clues(
            task=_failed_task(line),
            core=_integer(r"core id is (\d{1,6}),", line),
            memory=memory_messages.read(line, following),
            codes=[int(code) for code in _CODE.findall(line)],
        )
        fault = self._open_faults.get(self._process)
        if fault is None or clues.contradict(fault):
            fault = self._open_faults[self._process] = Fault(number, source.path.name)
            self.faults.append(fault)
        if not fault.is_real:
            fault.line = number
        _add_facts(fault, clues, line)
        extend_with_new(fault.ranks, [_integer(r"RankID:(\d{1,6})", line) if rank is None else rank])
        if fault.is_real and fault.time is None and (time := _TIME.search(line)):
            fault.time = time[0]


def _add_facts(fault: Fault, clues: _Clues, line: str) -> None:
    if clues.task:
        fault.device, fault.stream, fault.task, fault.kernel = clues.task
    if clues.memory:
        fault.memory = clues.memory.sizes
        fault.device = clues.memory.device
        fault.kernel = clues.memory.kernel or fault.kernel
        if clues.memory.pool:
            fault.facts["memory_pool"] = clues.memory.pool
    extend_with_new(fault.cores, [clues.core])
    extend_with_new(fault.codes, clues.codes)
    extend_with_new(fault.e_codes, re.findall(r"\b(E[A-Z]\d{4})\b", line))
    extend_with_new(fault.devices, [_integer(r"Device:(\d{1,6})", line)])
    for name, pattern in _FACTS.items():
        if name not in fault.facts and (found := pattern.search(line)):
            fault.facts[name] = found[1]
    for name, tensor in _tensors(line).items():
        fault.tensors.setdefault(name, tensor)
