"""The links between devices at work. Each direction of a link carries one transfer at a time, in order of arrival."""

from dataclasses import dataclass
from math import ceil

from npudbg.chips.topology import Link, Topology
from npudbg.trace import records
from npudbg.trace.recording import Recording


@dataclass(slots=True)
class _BusyLink:
    free_ns: int = 0


@dataclass(slots=True)
class Path:
    """The links from one device to another."""

    links: list[_BusyLink]
    latency_ns: int
    gbps: float


class Fabric:
    def __init__(self, topology: Topology, recording: Recording) -> None:
        self._topology = topology
        self._recording = recording
        self._links: dict[Link, _BusyLink] = {}
        self._paths: dict[tuple[int, int], Path] = {}

    def path(self, source: int, target: int) -> Path:
        if (source, target) not in self._paths:
            route = self._topology.route(source, target)
            links = [self._links.setdefault(link, _BusyLink()) for link in route.links]
            self._paths[source, target] = Path(links, route.latency_ns, route.gbps)
        return self._paths[source, target]

    def free_ns(self, source: int, target: int) -> int:
        """Return the time from which all links between the two devices are free."""
        return max((link.free_ns for link in self.path(source, target).links), default=0)

    def carry(self, source: int, target: int, size_bytes: float, now_ns: int, task_id: int) -> int:
        """Queue a transfer, and return the time at which its last byte arrives."""
        path = self.path(source, target)
        start_ns = max(self.free_ns(source, target), now_ns)
        sent_ns = start_ns + ceil(size_bytes / path.gbps)
        for link in path.links:
            link.free_ns = sent_ns
        if size_bytes:
            row_id = self._recording.next_id(records.Transfer)
            row = records.Transfer(row_id, task_id, source, target, start_ns, sent_ns, round(size_bytes))
            self._recording.write(row)
        return sent_ns + path.latency_ns
