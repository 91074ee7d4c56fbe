"""Merges the reports of all processes into faults, and tells causes from consequences."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from npudbg.diagnosis import failures
from npudbg.formats.logs import waiting
from npudbg.formats.logs.fault import Fault
from npudbg.formats.logs.statements import Weight
from npudbg.formats.logs.writers import Process

_MOST_FAULTS = 1000
_CLEAR_LEAD_S = 1
"""Ranks print in any order and their clocks differ, so a smaller lead does not count."""
_LATEST_CAUSE_S = 300
"""How long after the timeouts that it caused a fault may still surface."""


class Report(NamedTuple):
    """What one process says of one fault. `order` counts the reports as they were read."""

    fault: Fault
    process: Process
    order: int


@dataclass
class Job:
    """What the logs tell of the job as a whole."""

    world_size: int = 0
    ranks: set[int] = field(default_factory=set)
    is_deduplicated: bool = False
    """Whether Ray has folded lines that several ranks wrote into one."""


def identity(fault: Fault) -> tuple[object, ...]:
    """Return what two reports of one fault have in common."""
    facts = fault.facts
    if fault.is_follower or fault.kind in ("error", "collective-mismatch"):
        return (fault.kind,)
    if fault.kernel or fault.memory:
        return fault.device, fault.stream, fault.task, fault.kernel, tuple(sorted((fault.memory or {}).items()))
    if fault.cores:
        return fault.kind, facts.get("error_bits"), facts.get("error_text")
    if fault.weight == Weight.CODE:
        return fault.kind, fault.code
    wording = re.sub(r"0x[0-9a-f]+|\d+", "", fault.cause or "")
    return fault.kind, fault.code, facts.get("operator"), wording


def _owner(report: Report) -> object:
    """Return what stands for the report's process, which several files may tell of."""
    return report.process if report.process.rank is None else report.process.rank


def _lead_s(one: Fault, other: Fault) -> float:
    """Return by how much a fault came before another, or 0 if that is unknown."""
    first, second = one.seconds, other.seconds
    return 0 if first is None or second is None else int(second) - int(first)


def _name_the_process(report: Report) -> None:
    fault = report.fault
    process = report.process
    device = int(fault.facts["own_device"]) if "own_device" in fault.facts else process.device
    rank = process.rank
    if rank is None and fault.kind == "link-timeout" and "group_rank" in fault.facts:
        rank = int(fault.facts["group_rank"])
    fault.ranks = [] if rank is None else [rank]
    fault.devices = [] if device is None else [device]
    fault.pids = [] if process.pid is None else [process.pid]


def _vagueness(report: Report) -> tuple[int, bool, bool]:
    fault = report.fault
    return -fault.weight, not (fault.kernel or fault.memory), not fault.cores


class _Merger:
    """Takes reports from the most telling to the least, and adds each to the fault that it repeats."""

    def __init__(self) -> None:
        self.members: dict[Fault, list[Report]] = {}
        self._by_identity: dict[object, Fault] = {}
        self._by_code: dict[int, Fault] = {}
        self._by_error: dict[object, Fault] = {}
        self._by_owner: dict[object, list[Fault]] = defaultdict(list)
        self._first_cause: Fault | None = None

    def add(self, report: Report) -> None:
        new = report.fault
        key = identity(new)
        if new.kind == "hardware":  # Each card's is a fault of its own.
            key = new.kind, new.code, _owner(report)
        elif new.kind == "error":
            key = new.kind, _owner(report)
        fault = self._by_identity.get(key) or self._echoed_by(report) or new
        if fault is not new:
            fault.absorb(new)
        self._by_identity.setdefault(key, fault)
        self.members.setdefault(fault, []).append(report)
        if fault not in self._by_owner[_owner(report)]:
            self._by_owner[_owner(report)].append(fault)
        for code in new.codes:
            self._by_code.setdefault(code, fault)
        if new.cores:
            self._by_error.setdefault((new.facts.get("error_bits"), new.facts.get("error_text")), fault)
        if self._first_cause is None and not fault.is_follower and fault.weight >= Weight.VAGUE:
            self._first_cause = fault

    def _echoed_by(self, report: Report) -> Fault | None:
        """Return the more telling fault of which this report is only an echo."""
        new = report.fault
        own = self._by_owner[_owner(report)]
        if new.kernel or new.memory:
            return None
        if new.cores:
            return self._by_error.get((new.facts.get("error_bits"), new.facts.get("error_text")))
        if new.weight == Weight.CAUSE:
            return next((fault for fault in own if fault.kind == new.kind and fault.is_located), None)
        if new.weight == Weight.CODE:
            for fault in own:
                if new.code in fault.codes or (fault.kind == new.kind and not fault.codes):
                    return fault
            first = self._first_cause
            if first and first.kind == new.kind and not first.codes:
                return first
            return None if new.kind == "hardware" else self._by_code.get(new.code or 0)
        is_far_from = [
            fault for fault in own if new.weight == Weight.EXCEPTION and _lead_s(fault, new) > _LATEST_CAUSE_S
        ]
        if near := next((fault for fault in own if fault not in is_far_from), None):
            return near
        if new.weight == Weight.VAGUE and not new.is_follower:
            return self._by_code.get(new.code or 0) or (self._first_cause if report.process.is_anonymous else None)
        return None


def _worth_showing(faults: list[Fault]) -> list[Fault]:
    """Drop the mere error lines and the exceptions that the faults which say more can explain."""
    has_cause = any(fault.weight >= Weight.VAGUE and not (fault.is_follower or fault.waits) for fault in faults)
    suspects = {rank for fault in faults for rank in fault.suspect_ranks}
    has_followers = any(fault.is_follower for fault in faults)
    shown = []
    for fault in faults:
        is_of_a_suspect = not has_cause and not suspects.isdisjoint(fault.ranks)
        if fault.weight == Weight.EXCEPTION:
            is_of_the_job = fault.ranks or (not has_cause and (fault.pids or not has_followers))
            if is_of_the_job or (fault.kind == "killed" and not has_cause):
                shown.append(fault)
        elif fault.weight > Weight.EXCEPTION or is_of_a_suspect:
            shown.append(fault)
    return shown or _in_order(faults)[:1]


def _in_order(faults: list[Fault]) -> list[Fault]:
    """Return the faults as they were read, except that one moves before those that it clearly preceded."""
    ordered: list[Fault] = []
    for fault in faults[:_MOST_FAULTS]:
        position = len(ordered)
        while position and _lead_s(fault, ordered[position - 1]) > _CLEAR_LEAD_S:
            position -= 1
        ordered.insert(position, fault)
    return ordered


def _can_cause(cause: Fault, followers: list[Fault], members: dict[Fault, list[Report]]) -> bool:
    """Return False for a fault that came long after the first timeout, or after one in its own process."""
    owners = {_owner(report) for report in members[cause]}
    for follower in followers:
        own_leads = [_lead_s(report.fault, cause) for report in members[follower] if _owner(report) in owners]
        if _lead_s(follower, cause) > _LATEST_CAUSE_S:
            return False
        if own_leads and max(own_leads) > _CLEAR_LEAD_S and follower.kind not in ("peer-fault", "hccl-error"):
            return False
    return True


def _with_roles(faults: list[Fault], members: dict[Fault, list[Report]]) -> list[Fault]:
    """Return the faults with the first cause first, then the separate causes, then the consequences."""
    followers = [fault for fault in faults if fault.is_follower]
    followers = _in_order(sorted(followers, key=lambda fault: list(failures.FOLLOWERS).index(fault.kind)))
    followers.sort(key=lambda fault: fault.weight < Weight.CODE or fault.kind in ("peer-fault", "aborted"))
    causes = _in_order([fault for fault in faults if not fault.is_follower])
    causes.sort(key=lambda fault: fault.weight == Weight.VAGUE)
    if not followers:
        return causes
    suspects = {rank for fault in followers for rank in fault.suspect_ranks}
    candidates = [cause for cause in causes if _can_cause(cause, followers, members)]
    first = min(candidates, key=lambda cause: suspects.isdisjoint(cause.ranks), default=followers[0])
    if first.suspect_ranks and not first.is_follower:
        for follower in followers:
            follower.suspect_ranks = first.suspect_ranks
            follower.suspicion = first.suspicion
    _blame(first, followers, members)
    return [first, *(fault for fault in (*causes, *followers) if fault is not first)]


def _blame(first: Fault, followers: list[Fault], members: dict[Fault, list[Report]]) -> None:
    """Make the followers consequences of the first fault, whose ranks are then the suspects."""
    origins = {
        rank for report in members[first] if report.fault.weight == first.weight for rank in report.fault.ranks[:1]
    }
    others = {rank for follower in followers for rank in follower.ranks} - origins
    for follower in followers:
        if follower is not first:
            follower.caused_by = 1
    if first.is_follower or first.suspect_ranks or not others:
        return
    if first.kind == "collective-mismatch":  # The rank that notices is no more to blame than its peer.
        return
    if origins:
        for fault in (first, *followers):
            if not fault.suspect_ranks or not origins.isdisjoint(fault.suspect_ranks):
                fault.suspect_ranks = sorted(origins)
                fault.suspicion = "the first to fail"
    else:
        first.suspect_ranks = followers[0].suspect_ranks
        first.suspicion = followers[0].suspicion


def merged(reports: list[Report], job: Job, recorded: Fault | None) -> list[Fault]:
    """Return each fault once, first causes first. `recorded` is the stuck collective that flight recorders show."""
    for report in reports:
        _name_the_process(report)
    own_facts = {report.order: dict(report.fault.facts) for report in reports}
    merger = _Merger()
    for report in sorted(reports, key=_vagueness):
        merger.add(report)
    members = merger.members
    for fault, own in members.items():
        if fault.kind in waiting.KINDS:
            stuck = [(report.process.rank, own_facts[report.order]) for report in own]
            waiting.follow(fault, stuck, max(job.world_size, max(job.ranks, default=-1) + 1), job.is_deduplicated)
    faults = sorted(members, key=lambda fault: min(report.order for report in members[fault]))
    if recorded:
        members[recorded] = []
        faults.insert(0, recorded)
    faults = _worth_showing(faults)
    if recorded and "absent" in recorded.facts:
        failed = {rank for fault in faults[1:] if not fault.is_follower for rank in fault.ranks}
        if not failed.isdisjoint(recorded.suspect_ranks):  # The rank stayed away only because it had failed.
            recorded.kind = "collective-timeout"
    return _with_roles(faults, members)
