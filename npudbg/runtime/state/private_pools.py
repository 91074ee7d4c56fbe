"""Parts of a framework's allocator whose blocks serve only one graph or one `MemPool`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from npudbg._core.caching import FIRST_PRIVATE_STREAM

if TYPE_CHECKING:
    from npudbg.runtime.state.objects import Stream
    from npudbg.runtime.state.process import HostThread

PoolId = tuple[int, int]
"""As PyTorch has it: (n, 0) for the pool that a graph makes for itself, and (0, n) for one that the program makes."""
SHARED: PoolId = (0, 0)


class Route(NamedTuple):
    """Sends allocations to a pool: those of the capture that began on `stream`, or without one those of `thread`."""

    pool: PoolId
    thread: HostThread
    stream: Stream | None

    def takes(self, me: HostThread, stream: Stream) -> bool:
        if self.stream is None:
            return me is self.thread
        return stream.capture is not None and stream.capture is self.stream.capture


class PrivatePools:
    """The private pools of one process on one device. To the allocator each is a further set of streams."""

    def __init__(self) -> None:
        self.routes: list[Route] = []
        self.users: Counter[PoolId] = Counter()
        self.lenders: list[PoolId] = []
        """The pools whose cached blocks may serve any request that would otherwise fail."""
        self.keys: dict[tuple[PoolId, int], int] = {}
        """The allocator's key for each pool and stream key."""
        self._owners: list[tuple[PoolId, int]] = []

    @property
    def is_capturing(self) -> bool:
        return any(route.stream for route in self.routes)

    def key_for(self, me: HostThread, stream: Stream) -> int:
        """Return the allocator's key for a request of this thread on this stream. The latest route counts."""
        pool = next((route.pool for route in reversed(self.routes) if route.takes(me, stream)), None)
        if pool is None:
            return stream.key
        if (pool, stream.key) not in self.keys:
            self.keys[pool, stream.key] = FIRST_PRIVATE_STREAM + len(self._owners)
            self._owners.append((pool, stream.key))
        return self.keys[pool, stream.key]

    def owner_of(self, key: int) -> tuple[PoolId, int]:
        """Return the pool and the stream's own key that one of the allocator's keys stands for."""
        return (SHARED, key) if key < FIRST_PRIVATE_STREAM else self._owners[key - FIRST_PRIVATE_STREAM]
