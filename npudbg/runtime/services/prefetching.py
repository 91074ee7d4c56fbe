"""How far ahead, and in what pieces, placed work fetches its data, and how that adapts to what was observed."""

from typing import NamedTuple

from npudbg._core.engine import Status, Task
from npudbg.runtime.ops import affinity
from npudbg.runtime.state.cluster import Cluster

FURTHEST = 8
_LEARNING_RATE = 0.5
_LARGEST_CHUNK_BYTES = 256 << 20


class Transfer(NamedTuple):
    """The copies that bring one tensor from one device to another."""

    source: int
    target: int
    size_bytes: int
    chunks: list[Task]


class Prefetch(NamedTuple):
    transfer: Transfer
    user: Task
    """The kernel that needs the tensor."""
    before: Task | None
    """The kernel before that one on the same die."""


class Prefetching:
    def __init__(self, cluster: Cluster, distance: int, chunk_bytes: int) -> None:
        self._cluster = cluster
        self.distance = distance
        self.chunk_bytes = chunk_bytes
        self.pending: list[Prefetch] = []
        self._weights: dict[tuple[int, int], float] = {}
        """The observed time of a transfer over its expected time, by source and target."""

    def expected_ns(self, source: int, target: int, size_bytes: int) -> float:
        return size_bytes / self._cluster.topology.route(source, target).gbps * self._weights.get((source, target), 1)

    def learn(self) -> None:
        """Adapt to the prefetches whose kernels have run."""
        finished = [one for one in self.pending if one.user.status == Status.OK]
        self.pending = [one for one in self.pending if one.user.status == Status.PENDING]
        for prefetch in finished:
            self._learn_from(prefetch.transfer, prefetch.before)

    def _settings(self, source: int, target: int) -> dict[str, float]:
        weight = self._weights.get((source, target), 1)
        return {"weight": weight, "prefetch_distance": self.distance, "chunk_bytes": self.chunk_bytes}

    def _learn_from(self, transfer: Transfer, before: Task | None) -> None:
        source, target, size_bytes, chunks = transfer
        old = self._settings(source, target)
        route = self._cluster.topology.route(source, target)
        taken_ns = sum(chunk.end_ns - chunk.start_ns for chunk in chunks)
        latencies_ns = len(chunks) * (route.latency_ns + self._cluster.chip.costs.copy_latency_ns)
        slowness = max(taken_ns - latencies_ns, 1) / max(size_bytes / route.gbps, 1)
        weight = old["weight"] + _LEARNING_RATE * (slowness - old["weight"])
        self._weights[source, target] = weight
        self._weights[target, source] = weight

        if before and self.distance < FURTHEST:
            was_held_back = chunks[0].submit_ns + before.stream.latency_ns < chunks[0].ready_ns
            if was_held_back and chunks[-1].end_ns > before.end_ns:
                self.distance += 1
        if (
            len(chunks) > 1
            and latencies_ns > taken_ns / 10
            and self.chunk_bytes < min(size_bytes, _LARGEST_CHUNK_BYTES)
        ):
            self.chunk_bytes = min(2 * self.chunk_bytes, _LARGEST_CHUNK_BYTES)

        new = self._settings(source, target)
        has_new_sizes = any(new[name] != old[name] for name in ("prefetch_distance", "chunk_bytes"))
        if has_new_sizes or abs(weight - old["weight"]) > old["weight"] / 10:
            reason = f"the prefetch from device {source} to {target} took {slowness:.1f} times its link's time"
            candidates = {"before": old, "after": new}
            affinity.record_decision(self._cluster, chunks[-1].id, "feedback", "after", reason, candidates)
