"""A fault as logs tell of it, and how the reports of several processes are merged and ordered."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

CONSEQUENCE_CODES = (507057, 507046, 507047, 107019, 107020, 107022, 107023)
"""Timeouts and aborts, which a process reports when something else went wrong first."""
_CLEAR_LEAD_S = 1


def extend_with_new(values: list[Any], others: Iterable[Any]) -> None:
    """Append those of the others that are not None and not in the list yet."""
    for value in others:
        if value is not None and value not in values:
            values.append(value)


@dataclass(eq=False)
class Fault:
    """What the logs say of one fault. `line` and `file` tell where they first say it."""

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
    """The devices that the framework's messages name."""
    facts: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, dict[str, Any]] = field(default_factory=dict)
    memory: dict[str, int] | None = None
    reports: int = 1

    @property
    def is_located(self) -> bool:
        """Whether the logs name the kernel, core or allocation that failed."""
        return bool(self.kernel or self.cores or self.memory)

    @property
    def is_real(self) -> bool:
        """Whether any line so far told of a failure, and did not merely contain a word like "error"."""
        return bool(self.is_located or self.codes or self.e_codes or self.facts.keys() & {"ret_code", "error_text"})

    @property
    def is_consequence(self) -> bool:
        return not self.is_located and bool(self.codes) and self.codes[0] in CONSEQUENCE_CODES

    def absorb(self, other: "Fault") -> None:
        """Add the facts of another report of the same fault."""
        for name in ("codes", "e_codes", "cores", "ranks", "devices"):
            extend_with_new(getattr(self, name), getattr(other, name))
        self.facts = other.facts | self.facts
        self.tensors = other.tensors | self.tensors
        self.time = self.time or other.time
        self.reports += other.reports

    def details(self) -> dict[str, Any]:
        return asdict(self)


def _is_same(kept: Fault, new: Fault) -> bool:
    """Return whether a new report, which is no more precise than the kept one, tells of the same fault."""
    if new.kernel or new.memory:
        names = ("device", "stream", "task", "kernel", "memory")
        return all(getattr(kept, name) == getattr(new, name) for name in names)
    if new.cores:
        has_same_error = all(kept.facts.get(name) == new.facts.get(name) for name in ("error_bits", "error_text"))
        return bool(kept.cores) and has_same_error
    if not new.codes or set(new.codes) & set(kept.codes):
        return True
    return kept.is_located and not kept.codes and not new.is_consequence


def _vagueness(fault: Fault) -> tuple[bool, bool, bool]:
    return not (fault.kernel or fault.memory), not fault.cores, not fault.codes


def _is_clearly_earlier(one: Fault, other: Fault) -> bool:
    """Compare the faults' times. Ranks print in any order and their clocks differ, so a small lead does not count."""
    try:
        first, second = (datetime.strptime((fault.time or "")[:19], "%Y-%m-%d-%H:%M:%S") for fault in (one, other))
    except ValueError:
        return False
    return (second - first).total_seconds() > _CLEAR_LEAD_S


def merged(reports: Iterable[Fault]) -> list[Fault]:
    """Return each fault once, first causes first. A report that names no place joins a fault that has its code."""
    real = [fault for fault in reports if fault.is_real]
    distinct: list[Fault] = []
    for fault in sorted(real, key=_vagueness):
        same = next((other for other in distinct if _is_same(other, fault)), None)
        if same:
            same.absorb(fault)
        else:
            distinct.append(fault)
    ordered: list[Fault] = []
    for fault in sorted(distinct, key=real.index):
        position = len(ordered)
        while position and _is_clearly_earlier(fault, ordered[position - 1]):
            position -= 1
        ordered.insert(position, fault)
    return sorted(ordered, key=lambda fault: fault.is_consequence)
