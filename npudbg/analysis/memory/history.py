"""All memory events as arrays, and the layout of each pool after any number of them.

A moment is a count of events. A block is known by the index of the event that allocated it.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from npudbg.kernels.tensors import Array
from npudbg.settings.policies import POLICIES, Policy, parse_policy
from npudbg.trace.queries import memory as queries
from npudbg.trace.reader import Trace
from npudbg.trace.rows import MemoryAction, Process
from npudbg.trace.run_options import options_of

ALLOC, FREE, RESERVE, RELEASE, OOM, DEFER = MemoryAction
EVENT = np.dtype(
    [(name, np.int64) for name in ("time", "pool", "action", "address", "size", "actual", "life", "stack", "stream")]
)
"""`size` is what was asked for, `actual` what it took, and `life` the id of the allocation."""
_HIGHEST_ID = 1 << 28
_LOADED: "WeakKeyDictionary[Trace, History]" = WeakKeyDictionary()


class Pool(NamedTuple):
    id: int
    device: int | None
    name: str
    """Where processes have pools of one name on one device, the process follows in brackets."""
    process: Process | None = None
    """The process that owns the pool, if the run has several processes."""
    has_addresses: bool = True
    """False for the pools of a profile, which tells allocations but not the ranges that they come from."""

    @property
    def is_main(self) -> bool:
        """Whether the pool belongs to the device's main allocator, which is the one that a what-if replaces."""
        return self.name.partition(" (")[0].partition(".")[0] in (*POLICIES, "PTA")

    @property
    def is_nested(self) -> bool:
        """Whether this is the program's own pool inside one buffer, so that its bytes are counted already."""
        return self.name.startswith("in ")

    @property
    def joins(self) -> bool:
        """Whether a block can span reserved ranges that touch."""
        return not self.name.startswith(("caching", "stream-pool", "pinned"))


@dataclass(frozen=True)
class Layout:
    """One pool at one moment. Ranges are given as their starts and their stops, in address order."""

    pool: Pool
    reserved: tuple[Array, Array]
    blocks: Array
    """The blocks that are taken, in address order."""
    live: Array
    """Which of those the program still holds. The others were freed, and wait for another stream."""
    holes: tuple[Array, Array]

    @property
    def reserved_bytes(self) -> int:
        starts, stops = self.reserved
        return int((stops - starts).sum())


class _PoolEvents:
    """One pool's events, arranged so that its layout at any moment takes no loop over them."""

    def __init__(self, events: Array, indices: Array) -> None:
        action = events["action"][indices]
        self.changes = indices[(action == RESERVE) | (action == RELEASE)]
        self.signs = np.where(events["action"][self.changes] == RESERVE, 1, -1)
        self.sizes = events["size"][self.changes]
        starts = events["address"][self.changes]
        self.edges, places = np.unique(np.concatenate([starts, starts + self.sizes]), return_inverse=True)
        self.start_edges, self.stop_edges = np.split(places, 2)
        allocs = indices[action == ALLOC]
        self.blocks = allocs[np.argsort(events["address"][allocs], kind="stable")]
        """Every block that the pool ever had, in address order."""

    def reserved(self, count: int, joins: bool) -> tuple[Array, Array]:
        """Return the starts and stops of the ranges that are reserved at a moment."""
        changes_so_far = np.searchsorted(self.changes, count)
        starts = self.start_edges[:changes_so_far]
        signs = self.signs[:changes_so_far]
        opened = np.bincount(starts, signs, len(self.edges))
        if joins:
            closed = np.bincount(self.stop_edges[:changes_so_far], signs, len(self.edges))
            is_reserved_above = np.cumsum(opened - closed) > 0
            turns = self.edges[np.diff(is_reserved_above, prepend=False)]
            stops = turns[1::2]
            return turns[::2][: len(stops)], stops
        latest_sizes = np.zeros(len(self.edges), np.int64)
        latest_sizes[starts] = self.sizes[:changes_so_far]
        return self.edges[opened > 0], (self.edges + latest_sizes)[opened > 0]


class Limits(NamedTuple):
    """The bytes that bound what a device's main allocator can get."""

    capacity: int
    """The size of the device. In a snapshot, the most that the process could have had at a failure, or else 0."""
    external: int = 0
    """What other processes hold."""
    allowed: int | None = None
    """The process's own cap, if it has one."""
    side_bytes: int = 0
    """What the process holds in pools that the history leaves out, as a what-if does."""


def cap_of(policy: Policy, available: int) -> int | None:
    """Return the most that an allocator lets itself reserve of the available bytes, or None if it has no cap."""
    fraction = policy.options.get("memory_fraction")
    return None if fraction is None else int(fraction * available)


class History:
    """A trace's memory events, or those of a what-if."""

    def __init__(
        self, events: Array, pools: list[Pool], limits: Limits, teardown: int, ids: Array | None = None
    ) -> None:
        self.events = events
        self.pools = pools
        self.capacity, self.external, self.allowed, self.side_bytes = limits
        self.teardown = teardown
        """The moment before the last contexts were destroyed."""
        self._ids = ids
        """The events' ids in an import, where they are not in the order of time."""
        self.is_measured = ids is not None
        """Whether the events are imported. A failure's `actual` is then all that the process could have had."""
        self.time = np.ascontiguousarray(events["time"])
        self.address = np.ascontiguousarray(events["address"])
        self.size = np.ascontiguousarray(events["size"])
        self.actual = np.ascontiguousarray(events["actual"])
        self.reusable_at = self._ending_of_each(FREE)
        """For a block, the index of the event that gives it back to its pool."""
        self.freed_at = self._ending_of_each(FREE, DEFER)
        """For a block, the index of the event at which the program frees it."""
        self._by_pool = {pool.id: _PoolEvents(events, np.flatnonzero(events["pool"] == pool.id)) for pool in pools}
        self._reusable_by_pool = {pool.id: self.reusable_at[self._by_pool[pool.id].blocks] for pool in pools}

    def _ending_of_each(self, *actions: MemoryAction) -> Array:
        """Return, for each event, the index of its allocation's event with the last of these actions that it has.

        Where it has none, that is an index beyond every moment.
        """
        life = np.ascontiguousarray(self.events["life"])
        by_life = np.full(int(life.max(initial=0)) + 1, len(self.events) + 1)
        for action in actions:
            indices = np.flatnonzero(self.events["action"] == action)
            by_life[life[indices]] = indices
        return np.asarray(by_life[life])

    def index_of(self, event_id: int) -> int:
        """Return the index of the event with this id in the `memory_events` view, or -1."""
        if self._ids is None:
            return event_id - 1
        return int(next(iter(np.flatnonzero(self._ids == event_id)), -1))

    def count_at(self, time_ns: int) -> int:
        """Return the moment that a time stands for."""
        return int(np.searchsorted(self.time, time_ns, "right"))

    def pools_of(self, device: int | None) -> list[Pool]:
        """Return the pools that together hold a device's memory."""
        return [pool for pool in self.pools if pool.device == device and not pool.is_nested]

    def available_on(self, device: int) -> int:
        """Return the capacity, which in a snapshot is the most that the process could have had on this device."""
        if not self.is_measured:
            return self.capacity
        is_own = np.isin(self.events["pool"], [pool.id for pool in self.pools_of(device)])
        return int(self.actual[is_own & (self.events["action"] == OOM)].max(initial=0))

    def layout(self, pool: Pool, count: int) -> Layout:
        own = self._by_pool[pool.id]
        reserved_starts, reserved_stops = own.reserved(count, pool.joins)
        blocks = own.blocks[(own.blocks < count) & (self._reusable_by_pool[pool.id] >= count)]
        block_starts = self.address[blocks]
        # A hole starts where a reserved range starts or a block stops, and the other way round.
        starts = np.sort(np.concatenate([reserved_starts, block_starts + self.actual[blocks]]), kind="stable")
        stops = np.sort(np.concatenate([reserved_stops, block_starts]), kind="stable")
        is_hole = stops > starts
        holes = starts[is_hole], stops[is_hole]
        return Layout(pool, (reserved_starts, reserved_stops), blocks, self.freed_at[blocks] >= count, holes)

    def layouts(self, device: int | None, count: int) -> list[Layout]:
        return [self.layout(pool, count) for pool in self.pools_of(device)]

    def running_totals(self, pools: list[Pool]) -> tuple[Array, Array]:
        """Return the allocated and the reserved bytes of these pools at each moment, from 0 on."""
        action = self.events["action"]
        is_own = np.isin(self.events["pool"], [pool.id for pool in pools])
        blocks = np.flatnonzero(is_own & (action == ALLOC))
        moments = len(action) + 1
        allocated = np.zeros(moments + 2, np.int64)  # With room for the ends of blocks that are never freed.
        allocated[blocks + 1] = self.actual[blocks]
        allocated[self.freed_at[blocks] + 1] -= self.actual[blocks]
        reserved = np.zeros(moments, np.int64)
        for change, sign in ((RESERVE, 1), (RELEASE, -1)):
            indices = np.flatnonzero(is_own & (action == change))
            reserved[indices + 1] = sign * self.size[indices]
        return np.cumsum(allocated[:moments]), np.cumsum(reserved)

    def device_totals(self, device: int | None) -> tuple[Array, Array]:
        return self.running_totals(self.pools_of(device))

    @cached_property
    def _peak_reserved(self) -> dict[int, int]:
        return {pool_id: int(np.cumsum(own.signs * own.sizes).max(initial=0)) for pool_id, own in self._by_pool.items()}

    def describe(self, layout: Layout) -> dict[str, Any]:
        live = layout.blocks[layout.live]
        holes = hole_sizes([layout])
        allocated = int(self.actual[live].sum())
        requested = int(self.size[live].sum())
        owner = layout.pool.process
        return {
            **({"process": owner.id, "rank": owner.rank} if owner else {}),
            "device": layout.pool.device,
            "name": layout.pool.name,
            "nested": layout.pool.is_nested,
            "reserved_bytes": layout.reserved_bytes,
            "allocated_bytes": allocated,
            "requested_bytes": requested,
            "waste_bytes": allocated - requested,
            "allocations": len(live),
            "free_bytes": int(holes.sum()),
            "largest_free_bytes": int(holes.max(initial=0)),
            "fragmentation": fragmentation(holes),
            "peak_reserved_bytes": self._peak_reserved[layout.pool.id],
        }

    def pools_at(self, count: int) -> list[dict[str, Any]]:
        return [self.describe(self.layout(pool, count)) for pool in self.pools if pool.has_addresses]

    def by_stack(self, blocks: Array) -> list[tuple[int, int, int]]:
        """Return the id of each stack that allocated some of these blocks, their number and their bytes, most first."""
        stacks = self.events["stack"][blocks]
        counts = np.bincount(stacks)
        sizes = np.bincount(stacks, self.actual[blocks])
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(counts)]
        return [(int(stack), int(counts[stack]), int(sizes[stack])) for stack in order]


def fragmentation(hole_sizes: Array) -> float:
    """Return the share of the free bytes that lie outside the largest hole."""
    return round(1 - int(hole_sizes.max()) / int(hole_sizes.sum()), 4) if len(hole_sizes) else 0.0


def live_blocks(layouts: list[Layout]) -> Array:
    return np.concatenate([np.zeros(0, np.int64), *(layout.blocks[layout.live] for layout in layouts)])


def hole_sizes(layouts: list[Layout]) -> Array:
    return np.concatenate([np.zeros(0, np.int64), *(layout.holes[1] - layout.holes[0] for layout in layouts)])


def own_allocator(trace: Trace) -> str:
    """Return the main allocator that a trace was recorded with, as `--what-if` would name it."""
    if not trace.is_imported:
        return trace.meta.get("framework_allocator") or options_of(trace).allocator
    return "expandable" if any(name == "expandable" for _, _, name, _ in queries.pools(trace)) else "caching"


def _pools(trace: Trace) -> list[Pool]:
    rows = list(queries.pools(trace))
    namesakes = Counter((device, name) for _, device, name, _ in rows)
    pools = []
    for pool_id, device, name, process_id in rows:
        owner = trace.process(process_id) if trace.is_a_job else None
        is_ambiguous = owner is not None and namesakes[device, name] > 1
        pools.append(Pool(pool_id, device, f"{name} ({owner.title})" if owner and is_ambiguous else name, owner))
    return pools


def _load(trace: Trace, count: int) -> History:
    events = np.fromiter(queries.events(trace, count), EVENT)
    if max(events["life"].max(initial=0), events["stack"].max(initial=0)) > _HIGHEST_ID:
        raise ValueError("an id is out of range")
    pools = _pools(trace)
    if trace.is_imported:
        allocating, reserving = (
            set(events["pool"][events["action"] == action].tolist()) for action in (ALLOC, RESERVE)
        )
        pools = [pool._replace(has_addresses=pool.id in reserving or pool.id not in allocating) for pool in pools]
        by_time = np.argsort(events["time"], kind="stable")  # Ranks are read one after another.
        most_available = int(events["actual"][events["action"] == OOM].max(initial=0))
        return History(events[by_time], pools, Limits(most_available), count, by_time + 1)
    teardown = int(trace.meta.get("last_event_before_teardown", count))
    if (events["action"][teardown:] == ALLOC).any():  # The program set the device up again.
        teardown = count
    options = options_of(trace)
    capacity = options.chip.memory.size_bytes
    allowed = cap_of(parse_policy(own_allocator(trace)), capacity - options.external_bytes)
    return History(events, pools, Limits(capacity, options.external_bytes, allowed), teardown)


def history_of(trace: Trace) -> History:
    """Return a trace's history, which is loaded again only when a live trace has more events."""
    count = queries.event_count(trace)
    if trace not in _LOADED or len(_LOADED[trace].events) != count:
        try:
            _LOADED[trace] = _load(trace, count)
        except (ValueError, TypeError, IndexError) as error:
            raise trace.damaged(f"its memory events cannot be read: {error}") from None
    return _LOADED[trace]
