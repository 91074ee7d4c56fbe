"""What the program made and never gave back."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from npudbg._core.calls import Gate
from npudbg.runtime.state.findings import Findings, at
from npudbg.runtime.state.objects import Context
from npudbg.runtime.state.process import HostThread, Process
from npudbg.text import counted, size
from npudbg.trace.rows import Site

_FEWEST_ROUNDS = 4


class Held(NamedTuple):
    process: Process
    noun: str
    stack_id: int
    size_bytes: int
    context: Context | None
    time_ns: int
    round: int
    """The kernels and frees before it. These tell a loop that works from one that only sets up."""


class Leaks:
    def __init__(self, findings: Findings, gate: Gate) -> None:
        self._findings = findings
        self._gate = gate
        self._held: dict[Hashable, Held] = {}
        self._frees = 0

    def opened(self, me: HostThread, thing: Hashable, noun: str, context: Context | None, size_bytes: int) -> None:
        work_so_far = self._gate.kernel_count + self._frees
        self._held[thing] = Held(me.process, noun, me.call.stack_id, size_bytes, context, me.clock_ns, work_so_far)

    def forget(self, thing: Hashable) -> None:
        self._held.pop(thing, None)

    def closed(self, thing: Hashable) -> None:
        if self._held.pop(thing, None):
            self._frees += 1

    def report(self, process: Process, ended_well: bool) -> None:
        """Warn of what is still held. A program that failed had no chance to clean up, so there only growth counts."""
        by_site: dict[tuple[str, int], list[Held]] = defaultdict(list)
        for thing, held in list(self._held.items()):
            if held.process is process:
                by_site[held.noun, held.stack_id].append(self._held.pop(thing))
        for group in by_site.values():
            rounds = len({held.round for held in group})
            is_released = all(held.context and held.context.releases_all for held in group)
            if rounds >= _FEWEST_ROUNDS or (ended_well and not is_released):
                self._tell(group, rounds)

    def _tell(self, group: list[Held], rounds: int) -> None:
        first = group[0]
        finding = self._findings.first("leak", first.noun, first.stack_id)
        if finding is None:
            return
        total_bytes = sum(held.size_bytes for held in group)
        made, undo = ("allocated", "Free") if total_bytes else ("created", "Destroy")
        things = counted(len(group), first.noun).replace("notifys", "notifies")
        if total_bytes:
            things = f"{size(total_bytes)} in {things}"
        summary = f"The program never {undo.lower()}s {things} {made} at {at(first.stack_id)}."
        advice = f"{undo} {'it' if len(group) == 1 else 'them'} before the end."
        if rounds >= _FEWEST_ROUNDS:
            each = size(total_bytes / rounds) if total_bytes else counted(round(len(group) / rounds), first.noun)
            summary += f" That grows by {each} per iteration, over {rounds:,} iterations."
            advice = f"{undo} each in its own iteration, or reuse one."
        finding.count = len(group)
        site = Site(made, first.stack_id, f"it is {made}", time_ns=first.time_ns)
        finding.tell(summary, advice, [site], is_error=False)
