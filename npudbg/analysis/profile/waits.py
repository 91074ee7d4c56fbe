"""Sums up, over a job's collectives, how long each rank waited and for whom."""

import re
from collections import Counter
from collections.abc import Iterator

from npudbg.analysis.links import Aligned, aligned_collectives
from npudbg.analysis.profile.schedule import Schedule

_LATE_SHARE = 4
"""A rank that waits less than a quarter as long as the first to arrive was late too."""


class Waits:
    """Ranks go by their global number here, or by their device's where they have none."""

    def __init__(self, ranks: dict[int, int]) -> None:
        self._ranks = ranks
        self.waited_ns = Counter[int]()
        """How long each rank waited for later ones."""
        self.delayed_ns = Counter[int]()
        """By how much each rank held up the collectives to which it came late."""
        self.cost_ns = Counter[int]()
        """The others' waiting in those, shared among the ranks that came late together."""
        self.between_ns = Counter[tuple[int, int]]()
        """How long the first rank of each pair waited in the collectives to which the second came last."""
        self.times_late = Counter[int]()
        self.collectives = Counter[int]()
        self.transit_ns = Counter[int]()
        self.excess_transit_ns = Counter[int]()
        """How much longer each rank's transfers took than those of the usual rank would for as many bytes."""
        self.assumed: set[int] = set()
        """The ranks without a profile whose number rests on an assumption."""

    def add(self, collective: Aligned) -> None:
        if len(collective.parts) < 2 and not collective.absent:
            return
        waits = {self._ranks.get(part.device, part.device): part.wait_ns for part in collective.parts}
        self.collectives.update(waits.keys())
        self._add_transfers(collective)
        longest_ns = max(waits.values())
        shortest = min(collective.parts, key=lambda part: part.dur_ns)
        if collective.absent:
            late = [absent.rank for absent in collective.absent if absent.rank is not None]
            self.assumed.update(one.rank for one in collective.absent if one.is_assumed and one.rank is not None)
        elif shortest.transfer_ns and shortest.dur_ns - shortest.transfer_ns > longest_ns:
            return  # Even the last of these ranks waited longer than it kept the others waiting.
        else:
            late = [rank for rank, wait_ns in waits.items() if _LATE_SHARE * wait_ns < longest_ns]
        self.waited_ns.update(waits)
        if not late:
            return
        share_ns = sum(waits.values()) // len(late)
        for rank in late:
            self.delayed_ns[rank] += longest_ns - waits.get(rank, 0)
            self.cost_ns[rank] += share_ns
            self.times_late[rank] += 1
        last = min(late, key=lambda rank: waits.get(rank, 0))
        self.between_ns.update({(rank, last): wait_ns for rank, wait_ns in waits.items() if wait_ns})

    def _add_transfers(self, collective: Aligned) -> None:
        moving = [
            (part.device, part.transfer_ns, part.size_bytes)
            for part in collective.parts
            if part.transfer_ns and part.size_bytes
        ]
        if len(moving) < 2:
            return
        paces = sorted(transfer_ns / size_bytes for _, transfer_ns, size_bytes in moving)
        usual = paces[(len(paces) - 1) // 2]
        for device, transfer_ns, size_bytes in moving:
            rank = self._ranks.get(device, device)
            self.transit_ns[rank] += transfer_ns
            self.excess_transit_ns[rank] += transfer_ns - round(usual * size_bytes)


def _collectives_in(schedule: Schedule, step: int | None) -> Iterator[Aligned]:
    first_ns, last_ns = schedule.collective_range
    for collective in aligned_collectives(schedule.trace):
        if step is not None and not len(schedule.id):  # Without tasks, only the collective's label tells its step.
            is_wanted = re.sub(r"\D", "", collective.parts[0].step or "") == str(step)
        else:
            is_wanted = first_ns <= collective.start_ns <= last_ns
        if is_wanted:
            yield collective


def waits_of(schedule: Schedule, step: int | None, ranks: dict[int, int]) -> Waits:
    waits = Waits(ranks)
    for collective in _collectives_in(schedule, step):
        waits.add(collective)
    return waits
