"""Gathers communication operators, and reads communication.json. Up to three files of a run tell of each operator."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from npudbg._core.events import scaled
from npudbg._core.staged import Type
from npudbg.formats.builder import Builder
from npudbg.formats.files import Source
from npudbg.formats.peers import Piece, Stretch, group_in, write_pieces
from npudbg.formats.runs import Run, small_number
from npudbg.formats.staging import Staging, Track
from npudbg.trace.importing.records import CollectiveDetails
from npudbg.trace.rows import collective_type

_SAME_WITHIN_NS = 20_000
_TELLING_DURATION_NS = 20_000
"""Two operators of one name that last this long, and equally long to the nanosecond, are taken for the same."""
_ROUNDING_NS = 2
_KINDS_WITH_TASKS = ("chrome", "database", "op_summary", "task_time")


@dataclass
class Collective:
    device: int | None
    name: str
    op_type: str | None
    start_ns: int
    duration_ns: int
    details: CollectiveDetails = field(default_factory=CollectiveDetails)
    owner: object = None
    """What its pieces know it by: its row of a timeline, or its id in a database."""

    told_by: set[str] = field(default_factory=set)
    """The kinds of files that have told of it. Each tells of it once."""

    def starts_at(self, start_ns: int, duration_ns: int) -> bool:
        return abs(self.start_ns - start_ns) <= min(_SAME_WITHIN_NS, 1000 + duration_ns // 2)

    def lasts(self, duration_ns: int) -> bool:
        return duration_ns >= _TELLING_DURATION_NS and abs(self.duration_ns - duration_ns) <= 1


class Collectives:
    """The communication operators of all runs, each of them once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Run, str, int | None], list[Collective]] = defaultdict(list)
        self._pieces: dict[Run, list[Piece]] = defaultdict(list)

    def add_piece(self, run: Run, piece: Piece | None) -> None:
        if piece:
            self._pieces[run].append(piece)

    def add(
        self,
        run: Run,
        kind: str,
        device: int | None,
        name: str,
        op_type: str | None,
        start_ns: int,
        duration_ns: int,
        is_exact: bool = True,
    ) -> Collective:
        """Return the operator that a file of this kind tells of, and add it if it is new. Exact times win."""
        namesakes = self._known[run, name, device if run.has_all_ranks else None]
        is_news = not namesakes or namesakes[0].told_by == namesakes[-1].told_by == {kind}
        untold = [] if is_news else [one for one in namesakes if kind not in one.told_by]
        untold = [one for one in untold if None in (device, one.device) or device == one.device]
        known = next((one for one in untold if one.starts_at(start_ns, duration_ns)), None)
        known = known or next((one for one in untold if one.lasts(duration_ns)), None)
        if known is None:
            known = Collective(device, name, op_type, start_ns, duration_ns)
            namesakes.append(known)
        known.told_by.add(kind)
        known.op_type = known.op_type or op_type
        if is_exact and abs(known.start_ns - start_ns) > _ROUNDING_NS:
            known.start_ns = start_ns
            known.duration_ns = duration_ns
        return known

    def write(self, builder: Builder) -> None:
        found = [(run, one) for (run, *_), namesakes in self._known.items() for one in namesakes]
        stretches: dict[Run, list[Stretch]] = defaultdict(list)
        for run, one in sorted(found, key=lambda pair: pair[1].start_ns):
            device = builder.device(run, one.device)
            op_type = one.op_type or collective_type(one.name)
            row_id = builder.add_collective(device, one.name, op_type, one.start_ns, one.duration_ns, one.details)
            if run in self._pieces:
                group = one.details.group or group_in(one.name)
                stretches[run].append(
                    Stretch(one.start_ns, one.start_ns + one.duration_ns, row_id, device, group, one.owner)
                )
        for run, pieces in self._pieces.items():
            write_pieces(builder, run, stretches[run], pieces)


def _number(facts: dict[str, Any], key: str, digits: int) -> int | None:
    return scaled(str(facts.get(key)), digits)


def _operators(source: Source) -> Iterator[tuple[int | None, str, str, str, dict[str, Any]]]:
    """Yield the step, the kind, the key and the facts of each operator, after its rank if the file has several."""
    # Floats stay text, since a double cannot hold their digits. As Python code, the hook lets Ctrl-C stop the parser.
    content = json.loads(source.text(), parse_float=str, object_hook=lambda members: members)
    for outer, middle in content.items():
        for inner, operators in middle.items():
            for key, facts in operators.items():
                if key.startswith("Total Op Info"):
                    continue
                if source.kind == "communication":
                    yield None, outer, inner, key, facts
                    continue
                for rank, own in facts.items():
                    if small_number(rank) is None:
                        raise ValueError(f"{rank[:40]!r} is no rank")
                    yield small_number(rank), inner, "p2p" if outer == "p2p" else "collective", key, own


def _bytes_over_links(facts: dict[str, Any]) -> int:
    """Return the bytes that the operator moved. The figure for SDMA is the sum of two others, so it is left out."""
    links = facts.get("Communication Bandwidth Info", {})
    total = sum(_number(traffic, "Transit Size(MB)", 6) or 0 for link, traffic in links.items() if link != "SDMA")
    return min(total, 1 << 62)


def read_communication(builder: Builder, staging: Staging, collectives: Collectives, run: Run, source: Source) -> None:
    """Read a communication.json, or a whole cluster's. A rank's operators become tasks if it has no others."""
    gives_tasks = not run.has_all_ranks and not any(other.kind in _KINDS_WITH_TASKS for other in run.sources)
    track = staging.add_track(Track(run, source, "communication", "", "device"))
    try:
        for rank, step, kind, key, facts in _operators(source):
            name, _, group = key.partition("@")
            times = facts["Communication Time Info"]
            start_ns = _number(times, "Start Timestamp(us)", 3)
            duration_ns = _number(times, "Elapse Time(ms)", 6)
            if start_ns is None or duration_ns is None or min(start_ns, duration_ns) < 0:
                builder.note(source, "skipped", "operators with no usable time", 1)
                continue
            collective = collectives.add(run, source.kind, rank, name, None, start_ns, duration_ns, is_exact=False)
            collective.details = CollectiveDetails(
                step=step,
                kind=kind,
                group=group or None,
                transit_ns=_number(times, "Transit Time(ms)", 6),
                wait_ns=_number(times, "Wait Time(ms)", 6),
                idle_ns=_number(times, "Idle Time(ms)", 6),
                size_bytes=_bytes_over_links(facts),
            )
            builder.note(source, "read", "communication operators", 1)
            if gives_tasks:
                staging.add(Type.TASK, track, start_ns, duration_ns, name, about={"Kind": "collective"})
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise source.refuse(f"is a damaged {source.kind}.json ({type(error).__name__}: {error})") from None
