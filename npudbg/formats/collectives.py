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
from npudbg.formats.runs import Run
from npudbg.formats.staging import Staging, Track
from npudbg.trace.importing.records import CollectiveDetails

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

    def matches(self, device: int | None, start_ns: int, duration_ns: int) -> bool:
        """Return whether another file's operator of the same name is this one."""
        if None not in (device, self.device) and device != self.device:
            return False
        if abs(self.start_ns - start_ns) <= min(_SAME_WITHIN_NS, 1000 + duration_ns // 2):
            return True
        return duration_ns >= _TELLING_DURATION_NS and abs(self.duration_ns - duration_ns) <= 1


class Collectives:
    """The communication operators of all runs, each of them once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Run, str], list[Collective]] = defaultdict(list)

    def add(
        self,
        run: Run,
        device: int | None,
        name: str,
        op_type: str | None,
        start_ns: int,
        duration_ns: int,
        is_exact: bool = True,
    ) -> Collective:
        """Return the operator with these facts, and add it if it is new. Exact times replace those that it had."""
        namesakes = self._known[run, name]
        for known in reversed(namesakes):
            if known.matches(device, start_ns, duration_ns):
                known.op_type = known.op_type or op_type
                if is_exact and abs(known.start_ns - start_ns) > _ROUNDING_NS:
                    known.start_ns = start_ns
                    known.duration_ns = duration_ns
                return known
        namesakes.append(Collective(device, name, op_type, start_ns, duration_ns))
        return namesakes[-1]

    def write(self, builder: Builder) -> None:
        found = [(run, one) for (run, _), namesakes in self._known.items() for one in namesakes]
        for run, one in sorted(found, key=lambda pair: pair[1].start_ns):
            device = builder.device(run, one.device)
            builder.add_collective(device, one.name, one.op_type, one.start_ns, one.duration_ns, one.details)


def _number(facts: dict[str, Any], key: str, digits: int) -> int | None:
    return scaled(str(facts.get(key)), digits)


def _operators(source: Source) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """Yield the step, the kind, the key and the facts of each operator."""
    # Floats stay text, since a double cannot hold their digits. As Python code, the hook lets Ctrl-C stop the parser.
    steps = json.loads(source.text(), parse_float=str, object_hook=lambda members: members)
    for step, kinds in steps.items():
        for kind, operators in kinds.items():
            for key, facts in operators.items():
                if key != "Total Op Info":
                    yield step, kind, key, facts


def _bytes_over_links(facts: dict[str, Any]) -> int:
    """Return the bytes that the operator moved. The figure for SDMA is the sum of two others, so it is left out."""
    links = facts.get("Communication Bandwidth Info", {})
    total = sum(_number(traffic, "Transit Size(MB)", 6) or 0 for link, traffic in links.items() if link != "SDMA")
    return min(total, 1 << 62)


def read_communication(builder: Builder, staging: Staging, collectives: Collectives, run: Run, source: Source) -> None:
    """Read a communication.json. Its operators also become tasks if no other file of the run has any."""
    gives_tasks = not any(other.kind in _KINDS_WITH_TASKS for other in run.sources)
    track = staging.add_track(Track(run, source, "communication", "", "device"))
    try:
        for step, kind, key, facts in _operators(source):
            name, _, group = key.partition("@")
            times = facts["Communication Time Info"]
            start_ns = _number(times, "Start Timestamp(us)", 3)
            duration_ns = _number(times, "Elapse Time(ms)", 6)
            if start_ns is None or duration_ns is None or min(start_ns, duration_ns) < 0:
                builder.note(source, "skipped", "operators with no usable time", 1)
                continue
            collective = collectives.add(run, None, name, None, start_ns, duration_ns, is_exact=False)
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
        raise source.refuse(f"is a damaged communication.json ({type(error).__name__}: {error})") from None
