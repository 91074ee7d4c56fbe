"""Traffic between devices, and collectives lined up by rank."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from npudbg.chips.topology import Link, Topology
from npudbg.settings.options import topology_of
from npudbg.trace.columns import Numbers, table
from npudbg.trace.reader import Trace
from npudbg.trace.run_options import options_of


class Part(NamedTuple):
    """One rank's part in a collective. It waited for the last rank, and the rest of its time is not accounted for."""

    device: int
    start_ns: int
    dur_ns: int
    wait_ns: int
    transfer_ns: int | None
    size_bytes: int | None


class Aligned(NamedTuple):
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
        known = [(part.size_bytes, part.transfer_ns) for part in self.parts if part.size_bytes and part.transfer_ns]
        return sum(size for size, _ in known) / sum(ns for _, ns in known) if known else None


def collectives_of(trace: Trace) -> list[Aligned]:
    """By start. Waits come from durations alone, so the ranks' clocks need not agree."""
    seen, rows = Counter[object](), defaultdict(list)
    sql = (
        "SELECT name, coalesce(device, 0), start_ns, dur_ns, transit_ns, size_bytes FROM _collective ORDER BY start_ns"
    )
    for name, device, *rest in trace.rows(sql):
        seen[name, device] += 1
        rows[name, seen[name, device]].append((device, *rest))
    found = []
    for (name, _), parts in rows.items():
        shortest = min(part[2] for part in parts)
        found.append(Aligned(str(name), [Part._make((*one[:3], one[2] - shortest, *one[3:])) for one in sorted(parts)]))
    return found


class Traffic:
    """An import has no topology and no transfers."""

    def __init__(self, trace: Trace) -> None:
        self.topology: Topology | None = None if trace.is_imported else topology_of(options_of(trace))
        sql = "SELECT source, target, start_ns, end_ns, size_bytes FROM _transfer"
        self._source, self._target, self._start, self._end, self._size = transfers = table(trace, sql, 5)
        self.count = self.topology.devices if self.topology else 0
        if transfers.size and not 0 <= transfers[:2].min() <= transfers[:2].max() < self.count:
            raise trace.damaged("a transfer names a device that the run lacks")

    def _by_pair(self, mask: np.ndarray, values: np.ndarray) -> Numbers:
        pairs = self._source[mask] * self.count + self._target[mask]
        return np.bincount(pairs, values, self.count**2).astype(np.int64).reshape(self.count, self.count)

    def matrix(self, until_ns: int) -> Numbers:
        """The bytes that have gone from each device to each other by then."""
        sent = self._end <= until_ns
        return self._by_pair(sent, self._size[sent])

    def loads(self, start_ns: int, end_ns: int) -> dict[Link, float]:
        """The share of that time in which each link was busy, unless that is none."""
        inside = (self._end > start_ns) & (self._start < end_ns)
        busy = self._by_pair(inside, np.minimum(self._end[inside], end_ns) - np.maximum(self._start[inside], start_ns))
        found: dict[Link, float] = defaultdict(float)
        for source, target in np.argwhere(busy).tolist():
            for link in self.topology.route(source, target).links if self.topology else ():
                found[link] += int(busy[source, target]) / (end_ns - start_ns)
        return dict(found)
