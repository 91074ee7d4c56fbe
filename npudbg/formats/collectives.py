"""Communication operators. Up to three files tell of each, and it gets one row."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from npudbg._core.events import scaled
from npudbg._core.staged import Type
from npudbg.formats.builder import Builder
from npudbg.formats.files import Source, decoded
from npudbg.formats.runs import Run
from npudbg.formats.staging import Staging, Track

_SAME_WITHIN_NS = 20_000
_LARGEST_BYTES = 1 << 30


@dataclass
class Collective:
    device: int | None
    name: str
    op_type: str | None
    start_ns: int
    duration_ns: int
    details: tuple[object, ...] = (None,) * 7


class Collectives:
    def __init__(self) -> None:
        self._known: dict[tuple[Run, str], list[Collective]] = defaultdict(list)

    def add(
        self, run: Run, device: int | None, name: str, op_type: str | None, start_ns: int, duration_ns: int,
        is_exact: bool = True,
    ) -> Collective:  # fmt: skip
        others = self._known[run, name]
        for other in reversed(others):
            is_near = abs(other.start_ns - start_ns) <= min(_SAME_WITHIN_NS, 1000 + duration_ns // 2)
            if (is_near or abs(other.duration_ns - duration_ns) <= 1 < duration_ns // 10_000) and (
                None in (device, other.device) or device == other.device
            ):
                other.op_type = other.op_type or op_type
                if is_exact and abs(other.start_ns - start_ns) > 2:
                    other.start_ns, other.duration_ns = start_ns, duration_ns
                return other
        others.append(Collective(device, name, op_type, start_ns, duration_ns))
        return others[-1]

    def write(self, builder: Builder) -> None:
        found = [(run, one) for (run, _), ones in self._known.items() for one in ones]
        for run, one in sorted(found, key=lambda pair: pair[1].start_ns):
            device = builder.device(run, one.device)
            builder.add("_collective", device, one.name, one.op_type, one.start_ns, one.duration_ns, *one.details)


def _scaled(value: object, digits: int) -> int | None:
    return scaled(str(value), digits)


def read_communication(builder: Builder, staging: Staging, collectives: Collectives, run: Run, source: Source) -> None:
    """Its operators are tasks only in a run that has no others."""
    is_alone = not any(other.kind in ("chrome", "database", "op_summary", "task_time") for other in run.sources)
    track, count = staging.add_track(Track(run, source, "communication", "", "device")), 0
    try:
        steps: dict[str, Any] = json.loads(decoded(b"".join(source.text_pieces())[:_LARGEST_BYTES]), parse_float=str)
        listed: list[Any] = [
            (step, kind, *op) for step, kinds in steps.items() for kind, ops in kinds.items() for op in ops.items()
        ]
        for step, kind, key, facts in (entry for entry in listed if entry[2] != "Total Op Info"):
            times, (name, _, group) = facts["Communication Time Info"], key.partition("@")
            start_ns, duration_ns = (
                _scaled(times.get("Start Timestamp(us)"), 3),
                _scaled(times.get("Elapse Time(ms)"), 6),
            )
            if start_ns is None or duration_ns is None or min(start_ns, duration_ns) < 0:
                builder.note(source, "skipped", "operators with no usable time", 1)
                continue
            links = facts.get("Communication Bandwidth Info", {})
            moved = [_scaled(one.get("Transit Size(MB)"), 6) or 0 for link, one in links.items() if link != "SDMA"]
            spent = [_scaled(times.get(f"{part} Time(ms)"), 6) for part in ("Transit", "Wait", "Idle")]
            one = collectives.add(run, None, name, None, start_ns, duration_ns, is_exact=False)
            one.details, count = (step, kind, group or None, *spent, min(sum(moved), 1 << 62)), count + 1
            if is_alone:
                staging.add(Type.TASK, track, start_ns, duration_ns, name, about={"Kind": "collective"})
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise source.refuse(f"is a damaged communication.json ({type(error).__name__}: {error})") from None
    builder.note(source, "read", "communication operators", count)
