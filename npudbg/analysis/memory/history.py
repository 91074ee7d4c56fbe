"""All memory events as arrays, and the layout of each pool after any number of them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from npudbg.kernels.tensors import Array
from npudbg.settings.policies import POLICIES
from npudbg.trace.reader import Trace
from npudbg.trace.rows import MemoryAction
from npudbg.trace.run_options import options_of

ALLOC, FREE, RESERVE, RELEASE, OOM, DEFER = MemoryAction
EVENT = np.dtype(
    [(name, np.int64) for name in ("time", "pool", "action", "address", "size", "actual", "life", "stack", "stream")]
)
_LOADED: "WeakKeyDictionary[Trace, History]" = WeakKeyDictionary()


class Pool(NamedTuple):
    id: int
    device: int | None
    name: str

    @property
    def is_main(self) -> bool:
        return self.name.partition(".")[0] in (*POLICIES, "PTA")

    @property
    def has_addresses(self) -> bool:
        """A profile's operator_memory has only sizes."""
        return self.name not in ("PTA", "GE")

    @property
    def is_nested(self) -> bool:
        """The program's own pool inside one buffer, whose bytes are counted already."""
        return self.name.startswith("in ")

    @property
    def joins(self) -> bool:
        """Whether a block can span reserved ranges that touch."""
        return not self.name.startswith(("caching", "stream-pool", "pinned"))


@dataclass(frozen=True)
class Layout:
    """One pool at one moment. Ranges are (starts, stops), in address order."""

    pool: Pool
    reserved: tuple[Array, Array]
    blocks: Array
    """The indices of the alloc events whose blocks are taken, in address order."""
    live: Array
    """Which of them the program still holds. The others wait for another stream."""
    holes: tuple[Array, Array]


class _PoolEvents:
    def __init__(self, events: Array, indices: Array) -> None:
        action = events["action"][indices]
        self.changes = indices[(action == RESERVE) | (action == RELEASE)]
        self.signs = np.where(events["action"][self.changes] == RESERVE, 1, -1)
        self.sizes, starts = events["size"][self.changes], events["address"][self.changes]
        self.edges, groups = np.unique(np.concatenate([starts, starts + self.sizes]), return_inverse=True)
        self.start_edges, self.stop_edges = np.split(groups, 2)
        born = indices[action == ALLOC]
        self.born = born[np.argsort(events["address"][born], kind="stable")]

    def reserved(self, count: int, joins: bool) -> tuple[Array, Array]:
        upto, edges = np.searchsorted(self.changes, count), self.edges
        starts, signs = self.start_edges[:upto], self.signs[:upto]
        net = np.bincount(starts, signs, len(edges))
        if joins:
            inside = np.cumsum(net - np.bincount(self.stop_edges[:upto], signs, len(edges))) > 0
            turns = edges[np.diff(inside, prepend=False)]
            return turns[: len(turns) // 2 * 2 : 2], turns[1::2]
        sizes = np.zeros(len(edges), np.int64)
        sizes[starts] = self.sizes[:upto]
        return edges[net > 0], (edges + sizes)[net > 0]


class History:
    """A moment is a count of events. `teardown` is the count before the last contexts were destroyed."""

    def __init__(
        self, events: Array, pools: list[Pool], capacity: int, external: int, teardown: int, is_measured: bool = False
    ) -> None:
        self.is_measured = is_measured
        """Then a failure's `actual` is what the process could have had, and `capacity` is 0 if none failed."""
        self.events, self.pools = events, pools
        self.capacity, self.external, self.teardown = capacity, external, teardown
        self.address, self.actual, self.size = (
            np.ascontiguousarray(events[name]) for name in ("address", "actual", "size")
        )
        self.time, action, life = (np.ascontiguousarray(events[name]) for name in ("time", "action", "life"))
        self._by_pool = {pool.id: _PoolEvents(events, np.flatnonzero(events["pool"] == pool.id)) for pool in pools}
        ends = np.full((2, int(life.max(initial=0)) + 1), len(events) + 1)
        for row, ending in ((0, FREE), (1, FREE), (1, DEFER)):
            at = np.flatnonzero(action == ending)
            ends[row, life[at]] = at
        self.reusable_at, self.freed_at = ends[:, life]
        """For an alloc event, the index of the event that frees its block, and of the program's free."""
        self._ends = {pool.id: self.reusable_at[self._by_pool[pool.id].born] for pool in pools}

    def count_at(self, time_ns: int) -> int:
        return int(np.searchsorted(self.time, time_ns, "right"))

    def layout(self, pool: Pool, count: int) -> Layout:
        own = self._by_pool[pool.id]
        reserved, blocks = (
            own.reserved(count, pool.joins),
            own.born[(own.born < count) & (self._ends[pool.id] >= count)],
        )
        taken = self.address[blocks]
        starts = np.sort(np.concatenate([reserved[0], taken + self.actual[blocks]]), kind="stable")
        stops = np.sort(np.concatenate([reserved[1], taken]), kind="stable")
        return Layout(
            pool, reserved, blocks, self.freed_at[blocks] >= count, (starts[stops > starts], stops[stops > starts])
        )

    def layouts(self, device: int | None, count: int) -> list[Layout]:
        return [self.layout(pool, count) for pool in self.pools if pool.device == device and not pool.is_nested]

    def running_totals(self, pools: list[Pool]) -> tuple[Array, Array]:
        """Allocated and reserved bytes of these pools after each count of events, from 0."""
        action, mine = self.events["action"], np.isin(self.events["pool"], [pool.id for pool in pools])
        born, allocated = np.flatnonzero(mine & (action == ALLOC)), np.zeros(len(action) + 3, np.int64)
        allocated[born + 1] = self.actual[born]
        allocated[self.freed_at[born] + 1] -= self.actual[born]
        reserved = np.where(mine, self.size * ((action == RESERVE).astype(np.int8) - (action == RELEASE)), 0)
        return np.cumsum(allocated[:-2]), np.cumsum(np.concatenate([[0], reserved]))

    def device_totals(self, device: int | None) -> tuple[Array, Array]:
        return self.running_totals([pool for pool in self.pools if pool.device == device and not pool.is_nested])

    @cached_property
    def _peaks(self) -> dict[int, int]:
        return {i: int(np.cumsum(own.signs * own.sizes).max(initial=0)) for i, own in self._by_pool.items()}

    def describe(self, layout: Layout) -> dict[str, Any]:
        live, holes = layout.blocks[layout.live], layout.holes[1] - layout.holes[0]
        allocated, requested = int(self.actual[live].sum()), int(self.size[live].sum())
        return {
            "device": layout.pool.device, "name": layout.pool.name, "nested": layout.pool.is_nested,
            "reserved_bytes": int((layout.reserved[1] - layout.reserved[0]).sum()), "allocated_bytes": allocated,
            "requested_bytes": requested, "waste_bytes": allocated - requested, "allocations": len(live),
            "free_bytes": int(holes.sum()), "largest_free_bytes": int(holes.max(initial=0)),
            "fragmentation": fragmentation(holes), "peak_reserved_bytes": self._peaks[layout.pool.id],
        }  # fmt: skip

    def pools_at(self, count: int) -> list[dict[str, Any]]:
        return [self.describe(self.layout(pool, count)) for pool in self.pools if pool.has_addresses]

    def by_stack(self, blocks: Array) -> list[tuple[int, int, int]]:
        """(stack id, blocks, bytes) for these alloc events, most bytes first."""
        stacks = self.events["stack"][blocks]
        counts, sizes = np.bincount(stacks), np.bincount(stacks, self.actual[blocks])
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(counts)]
        return [(int(stack), int(counts[stack]), int(sizes[stack])) for stack in order]


def fragmentation(hole_sizes: Array) -> float:
    return round(1 - int(hole_sizes.max()) / int(hole_sizes.sum()), 4) if len(hole_sizes) else 0.0


def live_blocks(layouts: list[Layout]) -> Array:
    return np.concatenate([np.zeros(0, np.int64), *(layout.blocks[layout.live] for layout in layouts)])


def hole_sizes(layouts: list[Layout]) -> Array:
    return np.concatenate([np.zeros(0, np.int64), *(layout.holes[1] - layout.holes[0] for layout in layouts)])


def history_of(trace: Trace) -> History:
    count = trace.value("SELECT coalesce(max(id), 0) FROM _memory_event")
    if trace not in _LOADED or len(_LOADED[trace].events) != count:
        sql = """SELECT time_ns, pool_id, action, ifnull(address, 0), size_bytes, actual_bytes,
                        ifnull(allocation_id, 0), max(ifnull(stack_id, 0), 0), stream_key
                 FROM _memory_event WHERE id <= ? ORDER BY id"""
        pools = trace.all(Pool, "SELECT * FROM _pool ORDER BY device IS NULL, device, name")
        options = None if trace.is_imported else options_of(trace)
        try:
            events = np.fromiter(trace.rows(sql, (count,)), EVENT)
            if trace.is_imported:  # Ranks are read one after another.
                events = events[np.argsort(events["time"], kind="stable")]
            teardown = int(trace.meta.get("last_event_before_teardown", count))
            later = (events["action"][teardown:] == ALLOC).any()
            if max(events["life"].max(initial=0), events["stack"].max(initial=0)) > 1 << 28:
                raise ValueError("an id is out of range")
            had = int(events["actual"][events["action"] == OOM].max(initial=0))
            sizes = (options.chip.memory.size_bytes, options.external_bytes) if options else (had, 0)
            _LOADED[trace] = History(events, pools, *sizes, count if later else teardown, options is None)
        except (ValueError, TypeError, IndexError) as error:
            raise trace.damaged(f"its memory events cannot be read: {error}") from None
    return _LOADED[trace]
