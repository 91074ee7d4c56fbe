"""Memory as the Memory tab shows it: one device, or one nested pool, at one time."""

from dataclasses import dataclass, field
from typing import Any

from npudbg.analysis.memory import failures, picture, totals
from npudbg.analysis.memory.history import History, Layout, Pool, history_of
from npudbg.analysis.memory.holders import Holder, Holders, held_blocks, natural_grouping, peak_of, pools_of
from npudbg.analysis.memory.usage import Usage, usage_of
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID

PoolKey = tuple[int | None, str]
"""A pool's device and name."""
_BEFORE_THE_PROFILE = "(allocated before the profile began)"
_MOST_LAYERS = 5


@dataclass(frozen=True)
class Blocks:
    """The places of blocks after `count` events, where the trace has addresses."""

    history: History
    axis: picture.Axis
    layouts: list[Layout]
    count: int


@dataclass(frozen=True)
class MemoryMoment:
    pools: list[dict[str, Any]] = field(default_factory=list)
    """Every pool that was ever used, of any device, as `npudbg memory` describes it."""
    picked: PoolKey | None = None
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    grouping: str = "line"
    holders: list[Holder] = field(default_factory=list)
    usage: Usage | None = None
    blocks: Blocks | None = None
    failure: dict[str, Any] | None = None
    """The verdict on an allocation that failed at this very time."""


class MemoryReader:
    """Reads moments of one trace, and keeps whatever stays the same from one to the next."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.history = history = history_of(trace)
        self.has_addresses = any(pool.has_addresses for pool in history.pools)
        self._holders = Holders(trace, history)
        self._failures = {int(history.time[index]): index for index in reversed(failures.failed(history))}
        self._peak_device, self._peak_count = peak_of(history)
        self._usages: dict[object, Usage] = {}
        self._axes: dict[object, picture.Axis] = {}
        self._verdicts: dict[int, dict[str, Any]] = {}

    def is_current(self, trace: Trace) -> bool:
        return trace is self.trace and history_of(trace) is self.history

    def opening_ns(self) -> int | None:
        """Return the time of the first failed allocation, or else of the peak. None if nothing is on record."""
        if self._failures:
            return min(self._failures)
        usage = self.at(LAST_ID).usage
        return usage.peak_ns if usage else None

    def at(self, time_ns: int, picked: PoolKey | None = None, grouping: str | None = None) -> MemoryMoment:
        """Describe the device of the picked pool. By default that is the one that failed, or else the fullest."""
        grouping = grouping or natural_grouping(self.history)
        summed = [] if self.has_addresses else totals.pools_at(self.trace, time_ns)
        if summed:
            return self._from_totals(summed, time_ns, picked, grouping)
        return self._from_events(time_ns, picked, grouping) if len(self.history.events) else MemoryMoment()

    def _from_totals(
        self, summed: list[dict[str, Any]], time_ns: int, picked: PoolKey | None, grouping: str
    ) -> MemoryMoment:
        used = [pool for pool in summed if pool["peak_reserved_bytes"] or pool["peak_allocated_bytes"]] or summed
        pool = next((pool for pool in used if (pool["device"], pool["name"]) == picked), used[0])
        key = pool["device"], pool["name"]
        if key not in self._usages:
            self._usages[key] = Usage.of_totals(totals.overview(self.trace, pool))
        own = [one for one in self.history.pools if (one.device, one.name) == key]
        holders = self._holders.of(held_blocks(self.history, own, self.history.count_at(time_ns)), grouping)
        allocated = pool["allocated_bytes"] or 0
        unlisted = allocated - sum(holder.size_bytes for holder in holders)
        if own and unlisted > 0:
            holders = sorted([*holders, Holder(_BEFORE_THE_PROFILE, unlisted, 0, 0)], key=lambda one: -one.size_bytes)
        return MemoryMoment(used, key, allocated, pool["reserved_bytes"] or 0, grouping, holders, self._usages[key])

    def _default_pool(self) -> Pool:
        pools = self.history.pools
        if self._failures:
            pool_id = self.history.events["pool"][min(self._failures.values())]
            return next(pool for pool in pools if pool.id == pool_id)
        own = pools_of(self.history, self._peak_device) or pools
        return max(own, key=lambda pool: self.history.running_totals([pool])[0][self._peak_count])

    def _count_at(self, time_ns: int) -> int:
        """Return how many events lie before a time. Several can share one, and of those the telling one counts."""
        if time_ns in self._failures:
            return self._failures[time_ns] + 1
        if self._peak_count and time_ns == self.history.time[self._peak_count - 1]:
            return self._peak_count
        return self.history.count_at(time_ns)

    def _verdict(self, index: int) -> dict[str, Any]:
        if index not in self._verdicts:
            self._verdicts[index] = failures.failure(self.trace, self.history, index)
        return self._verdicts[index]

    def _from_events(self, time_ns: int, picked: PoolKey | None, grouping: str) -> MemoryMoment:
        history = self.history
        pool = (
            next((pool for pool in history.pools if (pool.device, pool.name) == picked), None) or self._default_pool()
        )
        shown = [pool] if pool.is_nested else pools_of(history, pool.device)
        key = tuple(shown)
        if key not in self._usages:
            self._usages[key] = usage_of(self.trace, history, shown, _MOST_LAYERS)
            self._axes[key] = picture.Axis(history, [one.id for one in shown])
        count = self._count_at(time_ns)
        layouts = {one: history.layout(one, count) for one in history.pools if one.has_addresses}
        described = {one: history.describe(layout) for one, layout in layouts.items()}
        holders = self._holders.of(held_blocks(history, shown, count), grouping)
        own_layouts = [layouts[one] for one in shown if one in layouts]
        return MemoryMoment(
            pools=[row for row in described.values() if row["peak_reserved_bytes"] or row["allocated_bytes"]],
            picked=(pool.device, pool.name),
            allocated_bytes=sum(holder.size_bytes for holder in holders),
            reserved_bytes=sum(described[one]["reserved_bytes"] for one in shown if one in described),
            grouping=grouping,
            holders=holders,
            usage=self._usages[key],
            blocks=Blocks(history, self._axes[key], own_layouts, count) if own_layouts else None,
            failure=self._verdict(self._failures[time_ns]) if time_ns in self._failures else None,
        )
