"""The recorded requests under another allocator, or on another size of device."""

from typing import Any

import numpy as np

from npudbg._core.allocator import Allocator, Budget
from npudbg._core.caching import Caching
from npudbg.analysis.memory.history import ALLOC, EVENT, FREE, OOM, RELEASE, RESERVE, History, Limits, Pool, cap_of
from npudbg.kernels.tensors import Array
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.settings.policies import Policy, parse_policy

CANDIDATES = ("tiered", "best-fit", "caching", "caching,max_split_size_mb=32", "expandable")
_PRECISION_BYTES = 2 << 20
_MOST_DEVICES = 1024
# In the table that `Allocator.replay` takes, these sizes stand for a free and for emptying the cache.
_FREE_BLOCK = 0
_EMPTY_CACHE = -1


class Requests:
    """What one device's main allocator was asked. A request that failed is made again, and freed at once."""

    def __init__(self, history: History, device: int) -> None:
        self.history = history
        self.device = device
        pools = history.pools_of(device)
        recorded = history.events
        is_main = np.isin(recorded["pool"], [pool.id for pool in pools if pool.is_main])
        is_request = is_main & np.isin(recorded["action"], (ALLOC, FREE, OOM))
        caching_ids = [pool.id for pool in pools if pool.name.startswith(("caching", "expandable"))]
        is_release = np.isin(recorded["pool"], caching_ids) & (recorded["action"] == RELEASE)
        empties_cache = is_release & ~np.roll(is_release, 1)  # A run of releases is one emptying of the cache.
        asked = np.flatnonzero(is_request | empties_cache)
        self.sources = np.repeat(asked, np.where(recorded["action"][asked] == OOM, 2, 1))
        """For each request, the index of the recorded event that it comes from."""
        self.events = recorded[self.sources]
        failed = np.flatnonzero(self.events["action"] == OOM)
        self.events["action"][failed] = np.tile((ALLOC, FREE), len(failed) // 2)
        self.events["life"][failed] = recorded["life"].max(initial=0) + 1 + np.arange(len(failed)) // 2

        action, sizes = self.events["action"], self.events["size"]
        asked_sizes = np.select([action == ALLOC, action == RELEASE], [sizes, _EMPTY_CACHE], _FREE_BLOCK)
        self.table = np.stack([self.events["life"], asked_sizes, self.events["stream"]], 1)
        live_changes = np.select([action == ALLOC, action == FREE], [sizes, -sizes]).astype(float)
        self.lower_bound = int(np.cumsum(live_changes).max(initial=0))
        """The most bytes that were asked for at once, which no allocator can do with less than."""
        _, side_reserved = history.running_totals([pool for pool in pools if not pool.is_main])
        self.side_bytes = int(side_reserved.max())
        self.unavailable = history.external + self.side_bytes
        """What other processes hold, and the other pools at their peak."""
        segments = recorded[is_main & (recorded["action"] == RESERVE)]
        was_caching = any(pool.name.startswith("caching") for pool in pools)
        self._placements = segments[["address", "size"]].tolist() if was_caching else []

    def _allocator(self, policy: Policy, capacity: int) -> Allocator:
        base = DEVICE_BASE + self.device % _MOST_DEVICES * DEVICE_WINDOW
        return policy.build(Budget(max(capacity - self.unavailable, 0), base, DEVICE_WINDOW))

    def _slots(self) -> Array:
        """Return room for the address of each allocation, for `Allocator.replay`."""
        return np.zeros(int(self.events["life"].max(initial=0)) + 1, np.int64)

    def peak_if_it_fits(self, policy: Policy, capacity: int) -> int | None:
        """Return the most that the allocator reserves, or None if a request fails."""
        allocator = self._allocator(policy, capacity)
        allocator.changes = None
        has_failed = allocator.replay(self.table, self._slots(), None)
        return None if has_failed else allocator.budget.peak_bytes

    def smallest_device(self, policy: Policy) -> int | None:
        """Return the smallest device on which all requests fit, to within 2 MiB or 1%, or None if there is none."""
        peak = self.peak_if_it_fits(policy, DEVICE_WINDOW // 2)
        if peak is None:
            return None
        too_small = self.lower_bound + self.unavailable
        enough = peak + self.unavailable
        fraction = policy.options.get("memory_fraction", 1)
        if fraction < 1:
            enough = max(enough, int(peak / fraction) + _PRECISION_BYTES)
        while policy.caches and enough - too_small > max(_PRECISION_BYTES, enough // 100):  # Only caches can shrink.
            middle = (too_small + enough) // 2
            if self.peak_if_it_fits(policy, middle) is None:
                too_small = middle
            else:
                enough = middle
        return enough

    def _answered(self, results: Array) -> Array:
        """Return the requests as events, with the addresses, sizes and pools that the allocator answered with."""
        events = self.events.copy()
        is_alloc = events["action"] == ALLOC
        by_life = np.zeros((len(self._slots()), 3), np.int64)
        by_life[events["life"][is_alloc]] = results[is_alloc, :3]
        events["address"], events["actual"], events["pool"] = by_life[events["life"]].T
        events["action"][is_alloc & (events["address"] == 0)] = OOM
        return events

    def replayed(self, policy: Policy, capacity: int) -> History:
        """Return the history that the device would have had."""
        allocator = self._allocator(policy, capacity)
        is_as_recorded = not policy.options and self.history.capacity in (0, capacity)
        if type(allocator) is Caching and is_as_recorded:
            allocator.placements = list(self._placements)
        results = np.zeros((len(self.table), 4), np.int64)  # The address, size, pool and count of changes so far.
        allocator.replay(self.table, self._slots(), results)
        events = self._answered(results)
        is_alloc = self.events["action"] == ALLOC
        is_kept = is_alloc | ((events["address"] != 0) & (events["action"] == FREE))

        changed = np.array(allocator.changes, np.int64).reshape(-1, 4)
        causing_request = np.searchsorted(results[:, 3], np.arange(len(changed)), "right")
        changes = np.zeros(len(changed), EVENT)
        changes["action"] = np.where(changed[:, 0], RESERVE, RELEASE)
        changes["time"] = events["time"][causing_request]
        changes["pool"], changes["address"], changes["size"] = changed[:, 1:].T

        # Each request has three places: for what an allocation reserves, for itself, and for what a free releases.
        change_places = 3 * causing_request + np.where(is_alloc[causing_request], 0, 2)
        places = np.concatenate([3 * np.flatnonzero(is_kept) + 1, change_places])
        order = np.argsort(places, kind="stable")
        teardown = int(np.searchsorted(places[order], 3 * np.searchsorted(self.sources, self.history.teardown)))
        pools = [
            Pool(tier, self.device, f"{policy.name}.{name}".rstrip(".")) for tier, name in enumerate(allocator.tiers)
        ]
        cap = cap_of(policy, max(capacity - self.unavailable, 0))
        allowed = None if cap is None else cap + self.side_bytes
        limits = Limits(capacity, self.history.external, allowed, self.side_bytes)
        return History(np.concatenate([events[is_kept], changes])[order], pools, limits, teardown)


def requests_of(history: History) -> list[Requests]:
    """Return the requests of each device."""
    devices = {pool.device for pool in history.pools if pool.is_main and pool.device is not None}
    return [Requests(history, device) for device in sorted(devices)]


def _largest(sizes: list[int | None]) -> int | None:
    """Return the figure of the fullest device, or None if any device has none."""
    return None if None in sizes else max(filter(None, sizes), default=0)


def compare(history: History, capacity: int, policies: tuple[str, ...] = CANDIDATES) -> dict[str, Any]:
    """Return the policies side by side. With several devices, each figure is that of the fullest."""
    devices = requests_of(history)
    rows = []
    for text in policies:
        policy = parse_policy(text)
        peak = _largest([device.peak_if_it_fits(policy, capacity) for device in devices])
        smallest = _largest([device.smallest_device(policy) for device in devices])
        rows.append(
            {"policy": text, "fits": peak is not None, "peak_reserved_bytes": peak, "smallest_device_bytes": smallest}
        )
    return {
        "capacity_bytes": capacity,
        "lower_bound_bytes": max((device.lower_bound for device in devices), default=0),
        "policies": rows,
    }
