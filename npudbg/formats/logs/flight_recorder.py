"""Reads the dumps of torch_npu's flight recorder, one for each rank, and finds the collective at which they part."""

import json
import re
from collections import defaultdict
from typing import Any, NamedTuple

from npudbg._core.pickles import RefusedPickle, loads
from npudbg.formats.builder import Builder
from npudbg.formats.files import Source
from npudbg.formats.logs import waiting
from npudbg.formats.logs.fault import Fault, Wait
from npudbg.formats.logs.statements import Weight
from npudbg.text import ranks_text

_RANK_IN_NAME = re.compile(r"(\d{1,6})(?:\.[A-Za-z]+)?$")
_UNEVEN = re.compile(r"all_?to_?all|^gather|^scatter|coalesced")
_PEER = re.compile(r"(?:send|recv) (\d{1,6})(?:->|<-)(\d{1,6})")
_MOST_FRAMES = 60
_MOST_TENSORS = 8
_LATEST_CALLS_KEPT = 64


class _Call(NamedTuple):
    seq: int
    name: str
    inputs: str
    """The types and shapes of its inputs, as text."""
    is_finished: bool
    has_started: bool
    timeout_ms: int | None
    stack: list[dict[str, Any]]

    @property
    def signature(self) -> tuple[str, str]:
        return self.name, "" if _UNEVEN.search(self.name) else self.inputs

    def __str__(self) -> str:
        return " of ".join(part for part in (self.name or "a collective", self.inputs) if part)


class _Progress(NamedTuple):
    """How far one rank came in one group."""

    latest: dict[int, _Call]
    """The first unfinished collective, and some on either side of it."""
    last_seq: int
    stuck: _Call | None
    stuck_transfer: _Call | None


class _Stop(NamedTuple):
    """The first collective of a group that some rank has not finished."""

    group: str
    calls: dict[int, _Call]
    absent: list[int]
    odd: list[int]

    @property
    def usual(self) -> tuple[int, _Call]:
        return min(self.calls.items(), key=lambda pair: (pair[0] in self.odd, pair[1].is_finished, pair[0]))


def _call_of(entry: dict[str, Any]) -> _Call:
    shapes = [[int(size) for size in shape[:_MOST_FRAMES]] for shape in entry.get("input_sizes", [])[:_MOST_TENSORS]]
    dtypes = [_text(dtype) for dtype in entry.get("input_dtypes", [])[:_MOST_TENSORS]]
    dtypes += [""] * (len(shapes) - len(dtypes))
    return _Call(
        seq=_seq_of(entry),
        name=_text(entry.get("profiling_name") or "").rpartition("ccl:")[2],
        inputs=", ".join(f"{dtype}{shape}" for dtype, shape in zip(dtypes, shapes, strict=False)),
        is_finished=_is_finished(entry),
        has_started=entry.get("state") != "scheduled",
        timeout_ms=int(entry["timeout_ms"]) if entry.get("timeout_ms") else None,
        stack=[
            {"file": _text(frame["filename"]), "line": int(frame["line"]), "function": _text(frame["name"])}
            for frame in (entry.get("frames") or [])[:_MOST_FRAMES]
        ],
    )


def _text(value: object) -> str:
    """Return a name. A pickle can hold anything in its place, also a list that would take ages to print."""
    if not isinstance(value, str | int):
        raise TypeError(f"a {type(value).__name__} stands where a name should")
    return str(value)[:500]


def _seq_of(entry: dict[str, Any]) -> int:
    if entry.get("is_p2p"):
        return int(entry["p2p_seq_id"])
    number: Any = entry.get("collective_seq_id", entry.get("seq_id"))
    return int(number)


def _is_finished(entry: dict[str, Any]) -> bool:
    return entry.get("state") == "completed" or bool(entry.get("retired") and "state" not in entry)


def _progress_in(entries: list[dict[str, Any]]) -> _Progress:
    collectives = [entry for entry in entries if not entry.get("is_p2p")]
    # A stream runs in order, so all before a finished collective is finished, whatever the recorder has noticed.
    done = max((index + 1 for index, entry in enumerate(collectives) if _is_finished(entry)), default=0)
    kept = [_call_of(entry) for entry in collectives[max(done - _LATEST_CALLS_KEPT, 0) : done + 1]]
    stuck = kept[-1] if done < len(collectives) else None
    transfer = next((entry for entry in entries if entry.get("is_p2p") and not _is_finished(entry)), None)
    last_seq = _seq_of(collectives[-1]) if collectives else 0
    return _Progress({call.seq: call for call in kept}, last_seq, stuck, _call_of(transfer) if transfer else None)


def _load(source: Source) -> dict[str, Any]:
    data = source.whole()
    try:
        dump: dict[str, Any] = loads(data) if data.startswith(b"\x80") else json.loads(source.text())
    except RefusedPickle as error:
        raise ValueError(f"it is a pickle that {error}") from None
    return dump


class FlightRecorders:
    """Collects the dumps of a job's ranks."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._files: dict[int, str] = {}
        self._members: dict[str, list[int]] = {}
        self._progress: dict[str, dict[int, _Progress]] = defaultdict(dict)

    def read(self, source: Source) -> None:
        """Read one rank's dump. A damaged one is named and skipped, since the others still tell much."""
        number = _RANK_IN_NAME.search(source.unpacked_name)
        rank = int(number[1]) if number else len(self._files)
        if number is None:
            self._builder.note(source, "warning", f"its name does not end in a rank, so it is taken as rank {rank}")
        if rank in self._files:
            self._builder.note(source, "skipped", f"it is a second dump of rank {rank}")
            return
        try:
            self._add(rank, _load(source))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            source.kind = "unreadable"
            source.reason = f"the flight recorder's dump is damaged ({error})"
        else:
            self._files[rank] = source.path.name

    def _add(self, rank: int, dump: dict[str, Any]) -> None:
        by_group = defaultdict(list)
        for entry in dump.get("entries") or []:
            by_group[_text(entry["process_group"][0])].append(entry)
        progress = {group: _progress_in(entries) for group, entries in by_group.items()}
        for group, config in (dump.get("pg_config") or {}).items():
            ranks = config.get("ranks") or []
            if _text(group) not in self._members:
                self._members[_text(group)] = [int(one) for one in (json.loads(ranks) if type(ranks) is str else ranks)]
        for group, one in progress.items():
            self._progress[group][rank] = one
        if dump.get("source") == "simulated":
            self._builder.facts["source"] = "simulated"

    def _ranks_of(self, group: str) -> list[int]:
        """Return a group's ranks. The world's list is empty, and a group without any list has those that used it."""
        if group not in self._members:
            return sorted(self._progress[group])
        return self._members[group] or list(range(max(self._files) + 1))

    def _stop_of(self, group: str) -> _Stop | None:
        progress = self._progress[group]
        seq = min((one.stuck.seq for one in progress.values() if one.stuck), default=None)
        if seq is None:
            return None
        calls = {rank: one.latest[seq] for rank, one in progress.items() if seq in one.latest}
        behind = [rank for rank in self._ranks_of(group) if rank not in progress or progress[rank].last_seq < seq]
        absent = [rank for rank in behind if rank in self._files]
        odd = waiting.odd_ones_out({rank: call.signature for rank, call in calls.items()})
        if not (absent or odd) and len(behind) <= len(calls):  # A rank that died has written no dump.
            absent = behind
        return _Stop(group, calls, absent, odd)

    def _waits(self, stops: list[_Stop]) -> list[Wait]:
        waits = []
        for stop in stops:
            has_started = any(call.has_started for call in stop.calls.values())
            late = [rank for rank, call in stop.calls.items() if has_started and not call.has_started]
            for rank, call in sorted(stop.calls.items()):
                peers = stop.absent or late
                if not call.is_finished and rank not in peers:
                    waits.append(Wait(rank, peers, call.name or None, stop.group, call.seq))
        for group, progress in self._progress.items():
            members = self._ranks_of(group)
            for rank, one in sorted(progress.items()):
                if transfer := one.stuck_transfer:
                    ends = _PEER.search(transfer.name)
                    named = [members[int(end)] for end in ends.groups() if int(end) < len(members)] if ends else members
                    peers = [peer for peer in named if peer != rank and len(named) == 2]
                    waits.append(Wait(rank, peers, transfer.name or "a transfer", group, transfer.seq))
        return waits

    def fault(self) -> Fault | None:
        """Return the collective that holds the job up, or None if every rank has finished all that it began."""
        stops = [stop for group in self._progress if (stop := self._stop_of(group))]
        waits = self._waits(stops)
        if not waits:
            return None
        fault = Fault(0, "", "collective-timeout", Weight.CAUSE, waits=waits)
        fault.ranks = sorted({wait.rank for wait in waits if wait.rank is not None})
        fault.suspect_ranks, fault.suspicion = waiting.ends_of(waits)
        suspects = set(fault.suspect_ranks)
        stop = min(stops, key=lambda stop: (not stop.odd, suspects.isdisjoint(stop.absent)), default=None)
        if stop:
            rank, call = stop.usual
            group = stop.group
            self._describe(fault, stop)
        else:
            rank, group = waits[0].rank or 0, waits[0].group or ""
            call = next(one for one in [self._progress[group][rank].stuck_transfer] if one)
        fault.file = self._files[rank]
        fault.stack = call.stack
        size = len(self._ranks_of(group))
        facts = {
            "collective": call.name,
            "group": group,
            "seq": call.seq,
            "timeout_ms": call.timeout_ms,
            "group_size": size,
        }
        fault.facts |= {name: str(value) for name, value in facts.items() if value} | {"recorder": "yes"}
        return fault

    def _describe(self, fault: Fault, stop: _Stop) -> None:
        """Say how the ranks part at this collective."""
        if stop.odd:
            ranks_by_call = defaultdict(list)
            for rank, call in stop.calls.items():
                ranks_by_call[str(call)].append(rank)
            fault.kind = "collective-mismatch"
            fault.cause = "; ".join(
                f"{ranks_text(ranks)} called {call}" for call, ranks in list(ranks_by_call.items())[:4]
            )
            fault.suspect_ranks = stop.odd
            fault.suspicion = "in another call than the rest, under the same number"
        elif stop.absent:
            fault.facts["absent"] = ", ".join(map(str, stop.absent))
            if stop.absent[0] in self._files:
                fault.kind = "collective-mismatch"
                fault.cause = f"{ranks_text(stop.absent)} never called it"
            else:
                fault.cause = f"there is no dump of {ranks_text(stop.absent)}, and all others called it"
        elif missing := [rank for rank in self._ranks_of(stop.group) if rank not in self._files]:
            fault.cause = f"the dumps of {ranks_text(missing)} are needed to tell why"
        elif not fault.suspect_ranks:
            fault.cause = "every rank called it alike, so a task before it, a link or a card is stuck"
