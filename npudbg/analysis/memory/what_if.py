"""The recorded requests under another allocator, or on another size of device."""

from typing import Any

import numpy as np

from npudbg._core.allocator import Allocator, Budget
from npudbg._core.caching import Caching
from npudbg.analysis.memory.history import ALLOC, EVENT, FREE, OOM, RELEASE, RESERVE, History, Pool
from npudbg.kernels.tensors import Array
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.settings.policies import Policy, parse_policy

CANDIDATES = ("tiered", "best-fit", "caching", "caching,max_split_size_mb=32", "expandable")
_STEP = 2 << 20


class Requests:
    """What one device's main allocator was asked. A request that failed is made again, and freed at once."""

    def __init__(self, history: History, device: int) -> None:
        self.history, self.device = history, device
        pools = [pool for pool in history.pools if pool.device == device and not pool.is_nested]
        events = history.events
        main = np.isin(events["pool"], [pool.id for pool in pools if pool.is_main])
        caching = [pool.id for pool in pools if pool.name.startswith(("caching", "expandable"))]
        releases = np.isin(events["pool"], caching) & (events["action"] == RELEASE)
        empties = releases & ~np.roll(releases, 1)  # The recorded run emptied its cache here.
        asked = np.flatnonzero(empties | (main & np.isin(events["action"], (ALLOC, FREE, OOM))))
        self.sources = np.repeat(asked, 1 + (events["action"][asked] == OOM))
        self.events = events[self.sources]
        failed = np.flatnonzero(self.events["action"] == OOM)
        self.events["action"][failed] = np.tile((ALLOC, FREE), len(failed) // 2)
        self.events["life"][failed] = events["life"].max(initial=0) + 1 + np.arange(len(failed)) // 2
        is_alloc = self.events["action"] == ALLOC
        sizes = self.events["size"] * is_alloc - (self.events["action"] == RELEASE)
        self.table = np.stack([self.events["life"], sizes, self.events["stream"]], 1)
        signs = is_alloc.astype(float) - (self.events["action"] == FREE)
        self.lower_bound = int(np.cumsum(signs * self.events["size"]).max(initial=0))
        side = history.running_totals([pool for pool in pools if not pool.is_main])[1]
        self.held_by_others = history.external + int(side.max())
        segments = events[main & (events["action"] == RESERVE)]
        was_caching = any(pool.name.startswith("caching") for pool in pools)
        self._placements = segments[["address", "size"]].tolist() if was_caching else []

    def _allocator(self, policy: Policy, capacity: int) -> Allocator:
        budget = Budget(
            max(capacity - self.held_by_others, 0), DEVICE_BASE + self.device % 1024 * DEVICE_WINDOW, DEVICE_WINDOW
        )
        return policy.build(budget)

    def _slots(self) -> Array:
        return np.zeros(int(self.table[:, 0].max(initial=0)) + 1, np.int64)

    def peak_if_it_fits(self, policy: Policy, capacity: int) -> int | None:
        allocator = self._allocator(policy, capacity)
        allocator.changes = None
        return None if allocator.replay(self.table, self._slots(), None) else allocator.budget.peak_bytes

    def smallest_device(self, policy: Policy) -> int | None:
        """To within 2 MiB or 1%. None if no device that npudbg can simulate would do."""
        peak = self.peak_if_it_fits(policy, DEVICE_WINDOW // 2)
        if peak is None:
            return None
        low, high = self.lower_bound + self.held_by_others, peak + self.held_by_others
        fraction = policy.options.get("memory_fraction", 1)
        high = max(high, int(peak / fraction) + _STEP * (fraction < 1))
        while policy.caches and high - low > max(_STEP, high // 100):  # Only caches shrink under pressure.
            middle = (low + high) // 2
            low, high = (middle, high) if self.peak_if_it_fits(policy, middle) is None else (low, middle)
        return high

    def replayed(self, policy: Policy, capacity: int) -> History:
        allocator, count = self._allocator(policy, capacity), len(self.table)
        if (
            type(allocator) is Caching
            and self._placements
            and not policy.options
            and self.history.capacity in (0, capacity)
        ):
            allocator.placements = list(self._placements)
        results, events = np.zeros((count, 4), np.int64), self.events.copy()
        allocator.replay(self.table, self._slots(), results)
        is_alloc = events["action"] == ALLOC
        of_life = np.zeros((int(events["life"].max(initial=0)) + 1, 3), np.int64)
        of_life[events["life"][is_alloc]] = results[is_alloc, :3]
        events["address"], events["actual"], events["pool"] = of_life[events["life"]].T
        events["action"][is_alloc & (events["address"] == 0)] = OOM
        keep = is_alloc | ((events["address"] != 0) & (events["action"] == FREE))

        changed = np.array(allocator.changes, np.int64).reshape(-1, 4)
        cause = np.searchsorted(results[:, 3], np.arange(len(changed)), "right")
        changes = np.zeros(len(changed), EVENT)
        changes["action"], changes["time"] = np.where(changed[:, 0], RESERVE, RELEASE), events["time"][cause]
        changes["pool"], changes["address"], changes["size"] = changed[:, 1:].T
        # An allocation's changes come before it, and a free's after it.
        places = np.concatenate([3 * np.flatnonzero(keep) + 1, 3 * cause + 2 * ~is_alloc[cause]])
        order = np.argsort(places, kind="stable")
        teardown = int(np.searchsorted(places[order], 3 * np.searchsorted(self.sources, self.history.teardown)))
        pools = [
            Pool(tier, self.device, f"{policy.name}.{name}".rstrip(".")) for tier, name in enumerate(allocator.tiers)
        ]
        return History(np.concatenate([events[keep], changes])[order], pools, capacity, self.held_by_others, teardown)


def requests_of(history: History) -> list[Requests]:
    devices = {pool.device for pool in history.pools if pool.is_main and pool.device is not None}
    return [Requests(history, device) for device in sorted(devices)]


def compare(history: History, capacity: int, policies: tuple[str, ...] = CANDIDATES) -> dict[str, Any]:
    """The policies side by side. With several devices, each figure is that of the fullest."""
    requests, rows = requests_of(history), []
    for text in policies:
        policy = parse_policy(text)
        peaks = [one.peak_if_it_fits(policy, capacity) for one in requests]
        smallest = [one.smallest_device(policy) for one in requests]
        rows.append({
            "policy": text, "fits": None not in peaks,
            "peak_reserved_bytes": None if None in peaks else max(filter(None, peaks), default=0),
            "smallest_device_bytes": None if None in smallest else max(filter(None, smallest), default=0),
        })  # fmt: skip
    return {
        "capacity_bytes": capacity,
        "lower_bound_bytes": max((r.lower_bound for r in requests), default=0),
        "policies": rows,
    }
