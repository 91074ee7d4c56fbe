"""What holds a device's memory at a moment, by source line, module or operator.

Blocks are given as the indices of their alloc events in a History.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from npudbg.analysis.memory import totals
from npudbg.analysis.memory.history import ALLOC, History, Pool, history_of
from npudbg.analysis.structure import Scope, Structure, structure_of
from npudbg.kernels.tensors import Array
from npudbg.trace.queries import block_users
from npudbg.trace.reader import Trace
from npudbg.trace.rows import LAST_ID, Frame, Task

GROUPINGS = ("line", "module", "operator")
BEFORE_THE_PROFILE = "(before the profile began)"
_NO_STACK = "(no stack was recorded)"
_UNUSED = "(used by no task)"
_NO_MODULE = "(outside any module)"


class Holder(NamedTuple):
    name: str
    size_bytes: int
    """The bytes taken, padding included."""
    blocks: int
    stack_id: int
    """The stack that allocated its largest block, or 0."""


def pools_of(history: History, device: int | None) -> list[Pool]:
    """Return a device's pools, such that no byte counts twice."""
    pools = history.pools_of(device)
    return [pool for pool in pools if pool.name != "HAL"] or pools  # The driver's blocks hold a framework's pools.


def held_blocks(history: History, pools: list[Pool], count: int) -> Array:
    """Return the blocks of these pools that the program holds after `count` events."""
    events = history.events[:count]
    is_block = (events["action"] == ALLOC) & np.isin(events["pool"], [pool.id for pool in pools])
    return np.flatnonzero(is_block & (history.freed_at[:count] >= count))


def peak_of(history: History) -> tuple[int | None, int]:
    """Return the device that had the most allocated, and the count of events after which it first had that much."""
    devices: list[int | None] = list(dict.fromkeys(pool.device for pool in history.pools if pool.device is not None))
    curves = {device: history.running_totals(pools_of(history, device))[0] for device in devices or [None]}
    device = max(curves, key=lambda device: curves[device].max())
    return device, int(curves[device].argmax())


def _scope_name(scope: Scope) -> str:
    return scope.path or (f"({scope.phase}, outside any module)" if scope.phase else _NO_MODULE)


class Holders:
    """Groups blocks by what they belong to. Keep one for as long as its history, since it remembers what it finds."""

    def __init__(self, trace: Trace, history: History) -> None:
        self.trace = trace
        self.history = history
        self._first_users: dict[int, Task | None] = {}

    @cached_property
    def _structure(self) -> Structure:
        return structure_of(self.trace)

    @cached_property
    def _operands(self) -> Array:
        return block_users.operand_addresses(self.trace)

    @cached_property
    def _runs(self) -> tuple[Array, Array, Array]:
        """The ids, launches and submission times of all tasks, sorted by launch and then by time."""
        ids, launches, times = block_users.submissions(self.trace)
        order = np.lexsort((times, launches))
        return ids[order], launches[order], times[order]

    def _first_run(self, launch_id: int, start_ns: int, end_ns: int) -> int | None:
        ids, launches, times = self._runs
        low, high = np.searchsorted(launches, [launch_id, launch_id + 1])
        index = low + np.searchsorted(times[low:high], start_ns)
        return int(ids[index]) if index < high and times[index] <= end_ns else None

    def _first_user(self, block: int) -> Task | None:
        """Return the first kernel with an operand in the block, or else the first other task that has one."""
        if block not in self._first_users:
            history = self.history
            addresses, launches, is_kernel = self._operands
            start = history.address[block]
            inside = slice(*np.searchsorted(addresses, [start, start + history.size[block]]))
            freed_at = history.freed_at[block]
            life_ns = int(history.time[block]), int(history.time[freed_at]) if freed_at < len(history.time) else LAST_ID
            users = []
            for launch_id, kernel in set(zip(launches[inside].tolist(), is_kernel[inside].tolist(), strict=True)):
                if task_id := self._first_run(launch_id, *life_ns):
                    users.append((not kernel, task_id))
            self._first_users[block] = self.trace.task(min(users)[1]) if users else None
        return self._first_users[block]

    def _frames(self, block: int) -> tuple[Frame, ...]:
        return self.trace.stack(int(self.history.events["stack"][block]))

    def _module(self, block: int) -> str:
        if not self.trace.is_imported:
            user = self._first_user(block)
            if user is None:
                return _UNUSED
            return self.trace.launch(user.launch_id).node or _scope_name(self._structure.scope_of(self.trace, user))
        if frames := self._frames(block):  # A snapshot knows a module only by the code of its `forward`.
            return next((f"forward at {frame.site}" for frame in frames if frame.function == "forward"), _NO_MODULE)
        structure = self._structure
        if not structure.module_paths and not structure.has_phases:
            return _NO_STACK
        scopes = [structure.scope_at(thread_id, int(self.history.time[block])) for thread_id in structure.threads]
        return _scope_name(next((scope for scope in scopes if scope.modules or scope.phase), Scope()))

    def _operator(self, block: int) -> str:
        if not self.trace.is_imported:
            user = self._first_user(block)
            return self.trace.plan_of(user).title if user else _UNUSED
        frames = self._frames(block)
        if frames:
            return f"{frames[0].function} at {frames[0].site}"
        # A profile's table has no name for what was allocated before it, and is freed within it.
        is_first = self.history.time[block] == self.history.time[0] and not self.history.address[block]
        return BEFORE_THE_PROFILE if is_first else _NO_STACK

    def _names(self, blocks: Array, grouping: str) -> list[str]:
        if grouping == "line":
            stack_ids = self.history.events["stack"][blocks].tolist()
            sites = {one: self.trace.site(one) if self.trace.stack(one) else _NO_STACK for one in set(stack_ids)}
            return [sites[stack_id] for stack_id in stack_ids]
        if grouping == "module":
            return [self._module(block) for block in blocks.tolist()]
        ids = self.history.events["life"][blocks].tolist()
        stated = block_users.allocation_names(self.trace, ids) if self.trace.is_imported else {}
        return [stated.get(one) or self._operator(block) for one, block in zip(ids, blocks.tolist(), strict=True)]

    def of(self, blocks: Array, grouping: str) -> list[Holder]:
        """Return the holders of these blocks, largest first."""
        blocks = blocks[np.argsort(-self.history.actual[blocks], kind="stable")]
        sizes = self.history.actual[blocks].tolist()
        stack_ids = self.history.events["stack"][blocks].tolist()
        found: dict[str, Holder] = {}
        for name, size_bytes, stack_id in zip(self._names(blocks, grouping), sizes, stack_ids, strict=True):
            known = found.get(name) or Holder(name, 0, 0, stack_id)
            found[name] = Holder(name, known.size_bytes + size_bytes, known.blocks + 1, known.stack_id)
        return sorted(found.values(), key=lambda holder: (-holder.size_bytes, holder.name))


def natural_grouping(history: History) -> str:
    """Return `line`, or `operator` for a profile, whose allocations have no stacks."""
    return "line" if history.events["stack"].any() else "operator"


def _with_earlier_ones(trace: Trace, device: int | None, holders: list[Holder], total: str) -> list[Holder]:
    """Add what a profile's totals have beyond its allocations, which was allocated before it and outlives it."""
    peaks = [
        pool[total] or 0
        for pool in totals.pools_at(trace, LAST_ID)
        if pool["device"] == device and pool["name"] != "HAL"
    ]
    rest_bytes = max(peaks, default=0) - sum(holder.size_bytes for holder in holders)
    if rest_bytes <= 1024 * sum(holder.blocks for holder in holders):  # The tables round their sizes.
        return holders
    by_name = {holder.name: holder for holder in holders}
    known = by_name.get(BEFORE_THE_PROFILE, Holder(BEFORE_THE_PROFILE, 0, 0, 0))
    by_name[BEFORE_THE_PROFILE] = known._replace(size_bytes=known.size_bytes + rest_bytes)
    return sorted(by_name.values(), key=lambda holder: (-holder.size_bytes, holder.name))


def _fullest_device(trace: Trace, history: History) -> int | None:
    """Return the device with the highest peak. A profile's totals tell that better than its allocations do."""
    device, _ = peak_of(history)
    if device is None or any(pool.has_addresses for pool in history.pools):
        return device
    stated = [pool for pool in totals.pools_at(trace, LAST_ID) if pool["device"] is not None]
    peaks = {
        (pool["peak_allocated_bytes"] or 0, pool["device"]) for pool in stated if pools_of(history, pool["device"])
    }
    return int(max(peaks, default=(0, device))[1])


def _holders(trace: Trace, grouping: str | None, is_at_peak: bool) -> list[Holder]:
    history = history_of(trace)
    if not history.pools:
        return []
    device = _fullest_device(trace, history)
    pools = pools_of(history, device)
    count = int(history.running_totals(pools)[0].argmax()) if is_at_peak else history.teardown
    found = Holders(trace, history).of(held_blocks(history, pools, count), grouping or natural_grouping(history))
    if any(pool.has_addresses for pool in history.pools):
        return found
    return _with_earlier_ones(trace, device, found, "peak_allocated_bytes" if is_at_peak else "allocated_bytes")


def holders_at_peak(trace: Trace, grouping: str | None = None) -> list[Holder]:
    """Return what held the memory of the fullest device at its peak, largest first."""
    return _holders(trace, grouping, is_at_peak=True)


def holders_at_end(trace: Trace, grouping: str | None = None) -> list[Holder]:
    """Return what still held the memory of that device just before teardown."""
    return _holders(trace, grouping, is_at_peak=False)
