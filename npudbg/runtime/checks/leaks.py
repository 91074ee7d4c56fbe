"""What the program made and never gave back."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from npudbg._core.calls import Gate
from npudbg.runtime.state.findings import Findings, at
from npudbg.runtime.state.objects import Context, HostThread
from npudbg.text import counted, size
from npudbg.trace.rows import Site

_FEWEST_ROUNDS = 4


class Held(NamedTuple):
    noun: str
    stack_id: int
    size_bytes: int
    context: Context | None
    time_ns: int
    round: int
    """Rises with each kernel and each free, so that it tells a loop of work from one that only sets up."""


class Leaks:
    def __init__(self, findings: Findings, gate: Gate) -> None:
        self._findings, self._gate = findings, gate
        self._held: dict[Hashable, Held] = {}
        self._frees = 0

    def opened(self, key: Hashable, me: HostThread, noun: str, context: Context | None, size_bytes: int = 0) -> None:
        work = self._gate.kernel_count + self._frees
        self._held[key] = Held(noun, me.call.stack_id, size_bytes, context, me.clock_ns, work)

    def forget(self, key: Hashable) -> None:
        """It is part of something else that is tracked."""
        self._held.pop(key, None)

    def closed(self, key: Hashable) -> None:
        self._frees += self._held.pop(key, None) is not None

    def report(self, ended_well: bool) -> None:
        """A program that failed had no chance to clean up, so there only growth counts."""
        groups: dict[tuple[str, int], list[Held]] = defaultdict(list)
        for held in self._held.values():
            groups[held.noun, held.stack_id].append(held)
        for (noun, stack_id), group in groups.items():
            rounds, total = len({held.round for held in group}), sum(held.size_bytes for held in group)
            grows = rounds >= _FEWEST_ROUNDS
            released = all(held.context and held.context.releases_all for held in group)
            if (grows or (ended_well and not released)) and (finding := self._findings.first("leak", noun, stack_id)):
                made, undo = ("allocated", "Free") if total else ("created", "Destroy")
                things, them = counted(len(group), noun).replace("notifys", "notifies"), "them" if group[1:] else "it"
                things = f"{size(total)} in {things}" if total else things
                summary = f"The program never {'frees' if total else 'destroys'} {things} {made} at {at(stack_id)}."
                advice = f"{undo} {them} before the end."
                if grows:
                    each = size(total / rounds) if total else counted(round(len(group) / rounds), noun)
                    summary += f" That grows by {each} per iteration, over {rounds:,} iterations."
                    advice = f"{undo} each in its own iteration, or reuse one."
                finding.count = len(group)
                finding.tell(summary, advice, [Site(made, stack_id, f"it is {made}", time_ns=group[0].time_ns)], False)
