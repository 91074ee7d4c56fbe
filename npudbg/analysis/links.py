"""Traffic between devices, and collectives lined up by rank."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from npudbg.chips.topology import Link, Topology
from npudbg.diagnosis.groups import Members
from npudbg.settings.options import topology_of
from npudbg.trace.columns import Numbers
from npudbg.trace.queries import links as queries
from npudbg.trace.queries.links import StoredPart
from npudbg.trace.reader import Trace
from npudbg.trace.run_options import options_of

_FEWEST_PEERS_COMPARED = 3


class Part(NamedTuple):
    """One rank's part in a collective. Its time beyond `wait_ns` and `transfer_ns` is not accounted for."""

    device: int
    start_ns: int
    dur_ns: int
    wait_ns: int
    """How long it waited for the last rank."""
    transfer_ns: int | None
    size_bytes: int | None
    step: str | None


class Absent(NamedTuple):
    """A rank that was not profiled, and that even the last of the profiled ones waited for."""

    rank: int | None
    member: int
    is_assumed: bool
    """Whether its global rank rests on the assumption that its group's ranks are consecutive."""

    def __str__(self) -> str:
        return f"member {self.member}" if self.rank is None else f"rank {self.rank}"


class Aligned(NamedTuple):
    """One collective, with the part of each rank."""

    name: str
    parts: list[Part]
    absent: Sequence[Absent] = ()

    @property
    def start_ns(self) -> int:
        return min(part.start_ns for part in self.parts)

    @property
    def end_ns(self) -> int:
        return max(part.start_ns + part.dur_ns for part in self.parts)

    @property
    def wait_ns(self) -> int:
        return max(part.wait_ns for part in self.parts)

    @property
    def straggler(self) -> int | None:
        """The device that came last, if any rank waited for one. Ranks end together, so its part is the shortest."""
        return min(self.parts, key=lambda part: part.dur_ns).device if self.wait_ns and not self.absent else None

    @property
    def bus_gbps(self) -> float | None:
        """The bus bandwidth in GB/s, over the ranks whose bytes and transfer time are known."""
        known = [(part.size_bytes, part.transfer_ns) for part in self.parts if part.size_bytes and part.transfer_ns]
        if not known:
            return None
        return sum(size_bytes for size_bytes, _ in known) / sum(transfer_ns for _, transfer_ns in known)


class _PeerWait(NamedTuple):
    member: int
    peer: int
    peer_rank: int
    wait_ns: int


def _peer_waits(part: StoredPart) -> list[_PeerWait]:
    """Return a part's waits, the longest first."""
    numbers = list(map(int, part.peer_waits.split(","))) if part.peer_waits else []
    waits = [_PeerWait(*numbers[at : at + 4]) for at in range(0, len(numbers), 4)]
    return sorted(waits, key=lambda wait: -wait.wait_ns)


def _holding_waits(part: StoredPart) -> list[_PeerWait]:
    """Return the waits for a peer that take most of a part's time, and are more than waits for the data.

    In a ring, a rank waits for its neighbour all along. So the wait must stand out from the transfer or other waits.
    """
    waits = _peer_waits(part)
    if len(waits) >= _FEWEST_PEERS_COMPARED:
        usual_ns = waits[len(waits) // 2].wait_ns
    elif waits and part.transit_ns:
        usual_ns = part.transit_ns
    else:
        return []
    return [wait for wait in waits if 2 * (wait.wait_ns - usual_ns) >= part.dur_ns]


def _aligned(name: str, stored: list[StoredPart], ranks: dict[int, int]) -> Aligned:
    last = min(stored, key=lambda part: part.dur_ns)
    absent = []
    shared_ns = last.dur_ns
    if holding := _holding_waits(last):
        waits = {part.device: _peer_waits(part) for part in stored}
        known = {own[0].member: ranks.get(device, device) for device, own in waits.items() if own}
        size = 1 + max(max(wait.member, wait.peer) for own in waits.values() for wait in own)
        members = Members(known, size, max(ranks.values(), default=0) + 1)
        profiled = {ranks.get(part.device, part.device) for part in stored}
        for wait in holding:
            rank = members.global_rank(wait.peer) if wait.peer_rank < 0 else wait.peer_rank
            if rank not in profiled:
                absent.append(Absent(rank, wait.peer, members.is_assumed))
                shared_ns = min(shared_ns, max(last.dur_ns - wait.wait_ns, 0))
    parts = [
        Part(
            part.device,
            part.start_ns,
            part.dur_ns,
            part.dur_ns - shared_ns,
            part.transit_ns,
            part.size_bytes,
            part.step,
        )
        for part in stored
    ]
    return Aligned(name, sorted(parts, key=lambda part: part.device), absent)


def aligned_collectives(trace: Trace) -> Iterator[Aligned]:
    """Yield the collectives by name. The nth part of one name on each device of a group belongs to the same one.

    Waits come from durations alone, so the ranks' clocks need not agree.
    """
    ranks = queries.ranks_by_device(trace)
    for name, namesakes in groupby(queries.collective_parts(trace), lambda part: part.name):
        stored = list(namesakes)
        has_groups = all(part.group for part in stored)  # A name has only three digits of its group.
        occurrences = Counter[tuple[int, str | None]]()
        parts_of: dict[tuple[str | None, int], list[StoredPart]] = defaultdict(list)
        for part in stored:
            group = part.group if has_groups else None
            occurrences[part.device, group] += 1
            parts_of[group, occurrences[part.device, group]].append(part)
        for parts in parts_of.values():
            yield _aligned(str(name), parts, ranks)


class Traffic:
    """The transfers between a run's devices. An import has no topology and no transfers."""

    def __init__(self, trace: Trace) -> None:
        self.topology: Topology | None = None if trace.is_imported else topology_of(options_of(trace))
        self.count = self.topology.devices if self.topology else 0
        """The number of devices."""
        self._source, self._target, self._start, self._end, self._size = queries.transfers(trace)
        devices = np.concatenate([self._source, self._target])
        if devices.size and not 0 <= devices.min() <= devices.max() < self.count:
            raise trace.damaged("a transfer names a device that the run lacks")

    def _sum_by_pair(self, selected: np.ndarray, values: np.ndarray) -> Numbers:
        pairs = self._source[selected] * self.count + self._target[selected]
        return np.bincount(pairs, values, self.count**2).astype(np.int64).reshape(self.count, self.count)

    def matrix(self, until_ns: int) -> Numbers:
        """Return the bytes that have gone from each device to each other one by then."""
        sent = self._end <= until_ns
        return self._sum_by_pair(sent, self._size[sent])

    def loads(self, start_ns: int, end_ns: int) -> dict[Link, float]:
        """Return the share of that time in which each link was busy. Idle links are left out."""
        if self.topology is None:
            return {}
        inside = (self._end > start_ns) & (self._start < end_ns)
        overlap_ns = np.minimum(self._end[inside], end_ns) - np.maximum(self._start[inside], start_ns)
        busy_ns = self._sum_by_pair(inside, overlap_ns)
        loads: dict[Link, float] = defaultdict(float)
        for source, target in np.argwhere(busy_ns).tolist():
            for link in self.topology.route(source, target).links:
                loads[link] += int(busy_ns[source, target]) / (end_ns - start_ns)
        return dict(loads)
