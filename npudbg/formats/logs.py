"""plog files and pasted console text. Lines may be cut, prefixed and mixed, so every field is optional."""

import re
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

from npudbg.formats.files import Source
from npudbg.text import parse_size

_QUIET = re.compile(r"\[(INFO|DEBUG|EVENT)\] ?[A-Z_]+\(")
_MAY_MATTER = re.compile(
    r"rror|ERR|ail|retCode|out of memory|AIC_INFO|xception|allocate|E[A-Z]\d{4}|Ascend\d|PID|result"
)
_PROCESS = re.compile(r"\] ?[A-Z_]+\((\d{1,9}),|PID: ?(\d{1,9})")
_TIME = re.compile(r"\d{4}-\d\d-\d\d-\d\d:\d\d:\d\d(?:\.\d{3}\.\d{3})?")
_CODE = re.compile(
    r"(?:runtime result ?=|error code(?: is|:| ?=)|ErrCode ?=|failed:|\bret(?:urn)?(?: is|:| ?=)) ?([125]0[07]\d{3})\b"
)
_FIELDS = {
    "ret_code": r"retCode=(0x[0-9a-fA-F]{1,2})(?![0-9a-fA-F]|$)",
    "error_bits": r"core id is \d+, error code = (0x[0-9a-fA-F]{1,48}|\d{1,30})\b(?!$)",
    "pc_start": r"pc start: ?(0x[0-9a-fA-F]+),",
    "pc_current": r"current: ?(0x[0-9a-fA-F]+),",
    "error_text": r"(?:errorStr:|error string =) ?(.+?)\.?(?: fixp_error| dump info|\[FUNC|\s*$)",
    "core_kind": r"\b((?:fftsplus )?ai(?:core|vector|vec)) error",
    "chip_id": r"The error from device\((?:chipId:)?(\d{1,6})",
    "block": r"\bblk:(\d{1,9}),",
    "error_words": r"errcode:\(([0-9a-fA-Fx]{1,18}, [0-9a-fA-Fx]{1,18}, [0-9a-fA-Fx]{1,18})\)",
    "dump_file": r"dump exception to file, file: ?(\S+)",
}
_PATTERNS = {name: re.compile(pattern) for name, pattern in _FIELDS.items()}
_TENSOR = re.compile(
    r"(in|out)put: ?(\d{1,4});shape:\[([-\d, ]*)\];format:(\w+);dtype:(\w+);addr:(0x[0-9a-fA-F]+);size:(\d{1,18})"
)
_AMOUNT = r"(\d{1,15}(?:\.\d{1,9})? ?(?:[KMGT]iB|bytes))"
_AMOUNTS = {
    "requested": rf"ried to allocate {_AMOUNT}",
    "capacity": rf"{_AMOUNT} total capacity",
    "allocated": rf"{_AMOUNT} already allocated",
    "active": rf"{_AMOUNT} current active",
    "free": rf"{_AMOUNT} free",
    "allowed": rf"{_AMOUNT} allowed",
    "reserved": rf"{_AMOUNT} reserved in total",
}
_CONSEQUENCES = (507057, 507046, 507047, 107019, 107020, 107022, 107023)
_LONGEST_LINE = 20_000
_MOST_FAULTS = 1000


@dataclass(eq=False)
class Fault:
    line: int
    file: str
    time: str | None = None
    device: int | None = None
    stream: int | None = None
    task: int | None = None
    kernel: str | None = None
    codes: list[int] = field(default_factory=list)
    e_codes: list[str] = field(default_factory=list)
    cores: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    devices: list[int] = field(default_factory=list)
    """Those that the framework's messages name."""
    facts: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)
    memory: dict[str, int] | None = None
    reports: int = 1

    @property
    def is_located(self) -> bool:
        return bool(self.kernel or self.cores or self.memory)

    @property
    def is_real(self) -> bool:
        return bool(self.is_located or self.codes or self.e_codes or self.facts.keys() & {"ret_code", "error_text"})

    def absorb(self, other: "Fault") -> None:
        for name in ("codes", "e_codes", "cores", "ranks", "devices"):
            setattr(self, name, list(dict.fromkeys([*getattr(self, name), *getattr(other, name)])))
        self.facts, self.tensors = other.facts | self.facts, other.tensors | self.tensors
        self.time, self.reports = self.time or other.time, self.reports + other.reports

    def details(self) -> dict[str, Any]:
        return asdict(self)


def _integer(pattern: str, line: str) -> int | None:
    found = re.search(pattern, line)
    return int(found[1]) if found else None


def _once(values: list[Any], *new: Any) -> None:
    values += [value for value in dict.fromkeys(new) if value is not None and value not in values]


class LogReader:
    """Each process has one open fault, which takes the facts of its lines until they tell of another."""

    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self.chip: str | None = None
        self._open: dict[object, Fault] = {}
        self._process: object = None
        self._aliases: dict[object, object] = {}

    def read(self, source: Source) -> int:
        count, self._process = 0, source
        for count, line in enumerate(source.lines(), 1):
            if _MAY_MATTER.search(line) and len(self.faults) < _MOST_FAULTS:
                line = re.sub(r"\x1b\[[0-9;]*m", "", line[:_LONGEST_LINE]).rstrip()
                if self.chip is None and (named := re.search(r"\bAscend(?:[39]10[A-Z]\w*|910_\d+)", line)):
                    self.chip = named[0]
                if not _QUIET.search(line):
                    self._take(source, count, line)
        return count

    def _fault_of(self, source: Source, number: int, line: str, is_new: bool = False) -> Fault:
        if is_new or self._process not in self._open:
            self.faults.append(Fault(number, source.path.name))
            self._open[self._process] = self.faults[-1]
        return self._open[self._process]

    def _follow_process(self, line: str) -> int | None:
        """A line with no prefix goes on from the one before. Returns the rank that it names."""
        rank, pid = _integer(r"\[rank(\d{1,6})\]", line), _PROCESS.search(line)
        names = [*[("rank", rank)] * (rank is not None), *([pid[1] or pid[2]] if pid else ())]
        if names:
            current = self._open.get(self._process)
            goes_on = (
                rank is None
                and pid
                and not pid[1]
                and current is not None
                and self._process not in self._aliases.values()
            )
            known = self._aliases.get(names[0])
            self._process = known or (self._process if goes_on else names[0])
            if pid:
                self._aliases[names[-1]] = self._process
        return _integer(r"RankID:(\d{1,6})", line) if rank is None else rank

    def _take(self, source: Source, number: int, line: str) -> None:
        rank = self._follow_process(line)
        fault = self._fault_of(source, number, line)
        core, codes = _integer(r"core id is (\d{1,6}),", line), [int(code) for code in _CODE.findall(line)]
        kernel = re.search(r"fault kernel_name=([^,\s\[]+)", line)
        where = [
            _integer(rf"(?<![a-z_]){name}=(\d{{1,9}})", line) for name in ("dev(?:ice)?_id", "stream_id", "task_id")
        ]
        place = kernel and (*where, kernel[1].rstrip("."))
        memory = self._memory(line)
        is_unrelated = not fault.is_located and fault.codes and (fault.codes[0] < 500_000 or is_consequence(fault))
        is_other = (
            (place and fault.kernel and place != (fault.device, fault.stream, fault.task, fault.kernel))
            or (core is not None and (fault.kernel or fault.memory))
            or (memory and fault.is_located and memory != fault.memory)
            or ((place or core is not None) and is_unrelated)
            or (
                codes
                and fault.codes
                and codes[0] not in fault.codes
                and (not fault.is_located or codes[0] in _CONSEQUENCES)
            )
        )
        fault = self._fault_of(source, number, line, bool(is_other))
        was_real = fault.is_real
        if place:
            fault.device, fault.stream, fault.task = where
            fault.kernel = str(place[-1])
        if memory:
            fault.memory, fault.device = memory, _integer(r"\(NPU (\d{1,6});", line)
        _once(fault.cores, core)
        _once(fault.codes, *codes)
        _once(fault.e_codes, *re.findall(r"\b(E[A-Z]\d{4})\b", line))
        _once(fault.ranks, rank)
        _once(fault.devices, _integer(r"Device:(\d{1,6})", line))
        for name, pattern in _PATTERNS.items():
            if name not in fault.facts and (found := pattern.search(line)):
                fault.facts[name] = found[1]
        for side, slot, shape, layout, dtype, address, size_bytes in _TENSOR.findall(line):
            sizes = [int(size[:18]) for size in re.findall(r"-?\d+", shape)]
            facts = {
                "dtype": dtype,
                "shape": sizes,
                "format": layout,
                "address": address,
                "size_bytes": int(size_bytes),
            }
            fault.tensors.setdefault(f"{side}{slot}", facts)
        if fault.is_real and not was_real:
            fault.line = number
        if fault.is_real and fault.time is None and (time := _TIME.search(line)):
            fault.time = time[0]

    def _memory(self, line: str) -> dict[str, int] | None:
        if "NPU out of memory" not in line and "NPUWorkspaceAllocator" not in line:
            return None
        found = {name: re.search(pattern, line) for name, pattern in _AMOUNTS.items()}
        sizes = {name: parse_size(one[1].replace("bytes", "")) for name, one in found.items() if one}
        return sizes if "requested" in sizes else None

    def merged(self) -> list[Fault]:
        """First causes first. A report that names no place joins a fault that has its code."""
        kept: list[Fault] = []
        real = [fault for fault in self.faults if fault.is_real]
        for fault in sorted(
            real, key=lambda fault: (not (fault.kernel or fault.memory), not fault.cores, not fault.codes)
        ):
            twin = next((other for other in kept if _is_same(other, fault)), None)
            twin.absorb(fault) if twin else kept.append(fault)
        kept.sort(key=real.index)
        for at in range(1, len(kept)):  # Ranks print in any order, so only a clear lead counts.
            while at and _lead_s(kept[at], kept[at - 1]) > 1:
                kept[at - 1 : at + 1], at = (kept[at], kept[at - 1]), at - 1
        return sorted(kept, key=is_consequence)


def _is_same(kept: Fault, new: Fault) -> bool:
    if new.kernel or new.memory:
        same = ("device", "stream", "task", "kernel", "memory")
        return all(getattr(kept, name) == getattr(new, name) for name in same)
    if new.cores:
        return all(kept.facts.get(name) == new.facts.get(name) for name in ("error_bits", "error_text")) and bool(
            kept.cores
        )
    return (
        not new.codes
        or not set(new.codes).isdisjoint(kept.codes)
        or (kept.is_located and not kept.codes and not is_consequence(new))
    )


def is_consequence(fault: Fault) -> bool:
    return not fault.is_located and bool(fault.codes) and fault.codes[0] in _CONSEQUENCES


def _lead_s(one: Fault, other: Fault) -> float:
    try:
        first, second = (datetime.strptime((f.time or "")[:19], "%Y-%m-%d-%H:%M:%S") for f in (one, other))
    except ValueError:
        return 0
    return (second - first).total_seconds()
