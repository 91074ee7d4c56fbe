"""The links between devices at work. Each direction of a link carries one transfer at a time, in order of arrival."""

from dataclasses import dataclass
from math import ceil

from npudbg.chips.topology import Link, Topology
from npudbg.trace.recording import Recording


@dataclass(slots=True)
class _Lane:
    free_ns: int = 0


@dataclass(slots=True)
class Path:
    lanes: list[_Lane]
    latency_ns: int
    gbps: float


class Fabric:
    def __init__(self, topology: Topology, recording: Recording) -> None:
        self.topology, self._recording = topology, recording
        self._lanes: dict[Link, _Lane] = {}
        self._paths: dict[tuple[int, int], Path] = {}

    def path(self, source: int, target: int) -> Path:
        if (source, target) not in self._paths:
            route = self.topology.route(source, target)
            lanes = [self._lanes.setdefault(link, _Lane()) for link in route.links]
            self._paths[source, target] = Path(lanes, route.latency_ns, route.gbps)
        return self._paths[source, target]

    def free_ns(self, source: int, target: int) -> int:
        return max((lane.free_ns for lane in self.path(source, target).lanes), default=0)

    def carry(self, source: int, target: int, size_bytes: float, now_ns: int, task_id: int) -> int:
        """Returns when the last byte arrives."""
        path, start_ns = self.path(source, target), max(self.free_ns(source, target), now_ns)
        sent_ns = start_ns + ceil(size_bytes / path.gbps)
        for lane in path.lanes:
            lane.free_ns = sent_ns
        if size_bytes:
            self._recording.add("_transfer", task_id, source, target, start_ns, sent_ns, round(size_bytes))
        return sent_ns + path.latency_ns
