"""A fault as logs tell of it, gathered from the statements of one process and then merged with those of others."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from npudbg.diagnosis import failures
from npudbg.formats.logs.statements import Statement, Weight

_MOST_LINES_KEPT = 12
_LONGEST_LINE_KEPT = 1200
_MOST_CODES = 32
_SECONDS_IN_A_DAY = 86_400
_CLOCK = re.compile(r"(\d\d)-(\d\d)[-T ](\d\d):(\d\d):(\d\d)(?:\.(\d{3})\.(\d{3}))?$")
_COLLECTIVES_KERNEL = re.compile(r"RunAicpu|Hccl|hcom_|^aiv_(?:all|reduce|broadcast)", re.IGNORECASE)


def extend_with_new(values: list[Any], others: Iterable[Any]) -> None:
    """Append those of the others that are not None and not in the list yet."""
    for value in others:
        if value is not None and value not in values:
            values.append(value)


def seconds_of(time: str | None) -> float | None:
    """Return a number that orders the times in logs. Some of them have no year, so it counts within one."""
    found = _CLOCK.search(time or "")
    if not found:
        return None
    month, day, hour, minute, second = map(int, found.groups()[:5])
    # A time without a fraction ranks as the end of its second, so that a precise one of that second comes first.
    fraction = int(found[6] + found[7]) / 1e6 if found[6] else 0.9999999
    return (month * 31 + day) * _SECONDS_IN_A_DAY + hour * 3600 + minute * 60 + second + fraction


@dataclass
class Wait:
    """A rank that is stuck in a collective. `waits_for` has global ranks, and is empty where none is known."""

    rank: int | None
    waits_for: list[int] = field(default_factory=list)
    collective: str | None = None
    group: str | None = None
    seq: int | None = None


@dataclass(eq=False)
class Fault:
    """What the logs say of one fault. `line` and `file` tell where they first say it."""

    line: int
    file: str
    kind: str = "error"
    weight: Weight = Weight.NONE
    cause: str | None = None
    """The log's own words for what went wrong."""
    cause_weight: Weight = Weight.NONE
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
    """The devices that the framework's messages name."""
    pids: list[int] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)
    memory: dict[str, int] | None = None
    reports: int = 1
    stack: list[dict[str, Any]] = field(default_factory=list)
    """The Python frames at which it surfaced, innermost first."""
    log_lines: list[dict[str, Any]] = field(default_factory=list)
    waits: list[Wait] = field(default_factory=list)
    suspect_ranks: list[int] = field(default_factory=list)
    suspicion: str | None = None
    """Why those ranks are suspected, or why none can be."""
    caused_by: int | None = None
    """The place, from 1, of the fault that this one follows from."""

    @property
    def is_located(self) -> bool:
        """Whether the logs name the kernel, core or allocation that failed."""
        return bool(self.kernel or self.cores or self.memory)

    @property
    def is_follower(self) -> bool:
        return self.kind in failures.FOLLOWERS

    @property
    def seconds(self) -> float | None:
        return seconds_of(self.time)

    @property
    def code(self) -> int | None:
        return failures.main_code(self.codes)

    def take(self, statement: Statement) -> bool:
        """Add what a line states, and return whether that was anything new."""
        known = self._extent()
        is_echo = statement.weight <= Weight.VAGUE and self.weight >= Weight.CODE
        self._take_kind(statement)
        if statement.text_weight > self.cause_weight:
            self.cause = statement.text
            self.cause_weight = statement.text_weight
        if not is_echo and len(self.codes) < _MOST_CODES:
            extend_with_new(self.codes, statement.codes)
        if len(self.e_codes) < _MOST_CODES:
            extend_with_new(self.e_codes, statement.e_codes)
        self._take_place(statement)
        self.facts = statement.facts | self.facts
        self.tensors = statement.tensors | self.tensors
        if statement.weight >= Weight.VAGUE or self.time is None:
            self._take_time(statement.time)
        return known != self._extent()

    def _extent(self) -> tuple[object, ...]:
        return len(self.facts), len(self.codes), self.weight, self.cause_weight

    def _take_kind(self, statement: Statement) -> None:
        if statement.kind is None:
            return
        # The lack of memory is then only the reason why the device could not be opened.
        stays = self.kind == "hardware" or (self.kind == "device-unavailable" and statement.kind == "out-of-memory")
        is_more_telling = statement.weight > self.weight or (
            statement.weight >= min(self.weight, Weight.CODE)
            and (self.kind == "failed-call" or statement.kind in ("hardware", "device-unavailable"))
        )
        is_in_a_collective = self.kind == "kernel-fault" and statement.kind == "collective-timeout"
        if not stays and (is_more_telling or is_in_a_collective):
            self.kind = statement.kind
        self.weight = max(self.weight, statement.weight)

    def _take_place(self, statement: Statement) -> None:
        kernel = statement.facts.get("kernel")
        if statement.task and ((kernel and not self.kernel) or self.task is None):
            self.device, self.stream, self.task = statement.task
        elif statement.task and self.device is None and statement.task[1:] == (self.stream, self.task):
            self.device = statement.task[0]
        self.kernel = self.kernel or kernel
        if "core" in statement.facts:
            extend_with_new(self.cores, [int(statement.facts["core"])])
        if memory := statement.memory:
            self.kind = "out-of-memory"
            self.memory = memory.sizes
            self.device = memory.device
            self.kernel = memory.kernel or self.kernel
            if memory.pool:
                self.facts["memory_pool"] = memory.pool

    def _take_time(self, time: str | None) -> None:
        seconds = seconds_of(time)
        own = self.seconds
        if seconds is not None and (own is None or seconds < own):
            self.time = time

    @property
    def may_be_a_stuck_collective(self) -> bool:
        """Whether all that failed is a graph or a kernel that HCCL itself runs, as when a peer stays away."""
        if self.kernel:
            return _COLLECTIVES_KERNEL.search(self.kernel) is not None
        return self.kind == "kernel-fault" and not self.cores

    def keep_line(self, file: str, number: int, text: str) -> None:
        if len(self.log_lines) < _MOST_LINES_KEPT:
            self.log_lines.append({"file": file, "line": number, "text": text[:_LONGEST_LINE_KEPT].strip()})

    def absorb(self, other: "Fault") -> None:
        """Add the facts of another report of the same fault."""
        if other.weight > Weight.VAGUE or self.weight <= Weight.VAGUE:
            extend_with_new(self.codes, other.codes)
        for name in ("e_codes", "cores"):
            extend_with_new(getattr(self, name), getattr(other, name))
        for name in ("ranks", "devices", "pids"):  # These are made distinct at the end, since they can be thousands.
            getattr(self, name).extend(getattr(other, name))
        self.facts = other.facts | self.facts
        self.tensors = other.tensors | self.tensors
        self.time = self.time or other.time
        if other.cause_weight > self.cause_weight:
            self.cause = other.cause
            self.cause_weight = other.cause_weight
        self.stack = self.stack or other.stack
        self.reports += other.reports

    def details(self) -> dict[str, Any]:
        details = asdict(self)
        if self.cause_weight == Weight.ERROR_LINE and (self.codes or self.weight > Weight.VAGUE):
            details["cause"] = None  # Such a line only says again that something failed.
        del details["weight"], details["cause_weight"]
        return details | {name: list(dict.fromkeys(details[name])) for name in ("ranks", "devices", "pids")}
