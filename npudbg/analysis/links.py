"""Traffic between devices, and collectives lined up by rank."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from npudbg.chips.topology import Link, Topology
from npudbg.settings.options import topology_of
from npudbg.trace.columns import Numbers
from npudbg.trace.queries import links as queries
from npudbg.trace.reader import Trace
from npudbg.trace.run_options import options_of


class Part(NamedTuple):
    """One rank's part in a collective. Its time beyond `wait_ns` and `transfer_ns` is not accounted for."""

    device: int
    start_ns: int
    dur_ns: int
    wait_ns: int
    """How long it waited for the last rank."""
    transfer_ns: int | None
    size_bytes: int | None


class Aligned(NamedTuple):
    """One collective, with the part of each rank."""

    name: str
    parts: list[Part]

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
        """The device that came last, if any rank waited. Ranks end together, so its part is the shortest."""
        return min(self.parts, key=lambda part: part.dur_ns).device if self.wait_ns else None

    @property
    def bus_gbps(self) -> float | None:
        """The bus bandwidth in GB/s, over the ranks whose bytes and transfer time are known."""
        known = [(part.size_bytes, part.transfer_ns) for part in self.parts if part.size_bytes and part.transfer_ns]
        if not known:
            return None
        return sum(size_bytes for size_bytes, _ in known) / sum(transfer_ns for _, transfer_ns in known)


def collectives_of(trace: Trace) -> list[Aligned]:
    """Return the collectives by their start. The nth part of one name on each device belongs to the same collective.

    Waits come from durations alone, so the ranks' clocks need not agree.
    """
    occurrences = Counter[tuple[str, int]]()
    parts_of: dict[tuple[str, int], list[Part]] = defaultdict(list)
    for name, device, start_ns, dur_ns, transfer_ns, size_bytes in queries.collective_parts(trace):
        occurrences[name, device] += 1
        parts_of[name, occurrences[name, device]].append(Part(device, start_ns, dur_ns, 0, transfer_ns, size_bytes))
    collectives = []
    for (name, _), parts in parts_of.items():
        shortest_ns = min(part.dur_ns for part in parts)
        with_waits = [part._replace(wait_ns=part.dur_ns - shortest_ns) for part in sorted(parts)]
        collectives.append(Aligned(str(name), with_waits))
    return collectives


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
