"""A device's hardware, and the share of it that each process has."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from npudbg._core.allocator import Allocator, Budget
from npudbg._core.engine import Resource, Task
from npudbg._core.ids import IdPool
from npudbg._core.memory import SparseMemory
from npudbg._core.traffic import Bus
from npudbg.chips.dvpp import engine_counts
from npudbg.runtime.state.private_pools import PrivatePools
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.settings.options import Options
from npudbg.settings.policies import parse_policy

if TYPE_CHECKING:
    from npudbg.runtime.state.books import Books
    from npudbg.runtime.state.objects import Allocation, Context, Stream
    from npudbg.runtime.state.process import HostThread, Process

_FREED_KEPT = 4096


class Device:
    """One NPU: its memory, its cores and copy engines, and its hardware ids. All processes compete for these."""

    def __init__(self, number: int, options: Options) -> None:
        chip = options.chip
        base = DEVICE_BASE + number * DEVICE_WINDOW
        self.number = number
        self.memory = SparseMemory(base, DEVICE_WINDOW)
        self.budget = Budget(chip.memory.size_bytes - options.external_bytes, base, DEVICE_WINDOW)
        self.allocated_bytes = 0
        self.allocations: dict[int, Allocation] = {}
        """The live allocations of all processes, by address."""
        self.freed: deque[Allocation] = deque(maxlen=_FREED_KEPT)
        self.exposed: list[tuple[int, int]] = []
        """The ranges that the host can write without calling the runtime."""
        counts = chip.units() | engine_counts(chip)
        self.resources = {name: Resource(units) for name, units in counts.items() if units}
        self.bus = Bus(chip.memory.bandwidth_gbps, chip.memory.l2_bytes)
        self.stream_ids = IdPool(chip.limits.streams)
        self.event_ids = IdPool(chip.limits.events)
        self.notify_ids = IdPool(chip.limits.notifies)
        self.lent_event_ids: deque[tuple[Task, int]] = deque()
        """The ids that queued records hold until they have run."""
        self.contexts: dict[int, Context] = {}
        self.broken_by: Task | None = None
        """The task whose fatal fault stopped the whole device."""
        self.slowness = 1.0

    def expose(self, start: int, stop: int) -> None:
        """Note that the host can write this range without calling the runtime."""
        if (start, stop) not in self.exposed:
            self.exposed.append((start, stop))

    def allocation_at(self, address: int) -> Allocation | None:
        """Return the live allocation that holds the address. An address inside one takes a scan."""
        if address in self.allocations:
            return self.allocations[address]
        return next((one for one in self.allocations.values() if one.overlaps(address, address + 1)), None)


@dataclass(eq=False)
class Pool:
    """An allocator that takes its memory from one device, for one process."""

    share: DeviceShare
    name: str
    allocator: Allocator
    caches: bool
    """Whether freed memory stays reserved and mapped."""
    alignment: int = 0
    """The multiple at which each block must start, if the allocator's own is too small."""

    def tier_name(self, tier: int) -> str:
        return f"{self.name}.{self.allocator.tiers[tier]}".rstrip(".")


class DeviceShare:
    """What one process has on one device: its default context, its allocators and its settings."""

    def __init__(self, process: Process, device: Device) -> None:
        self.process = process
        self.device = device
        self.default_context: Context | None = None
        self.references = 0
        """The calls of set_device that no reset_device has undone."""
        self.used_without_reference = False
        self.use_allocator(process.cluster.options.allocator)
        self.side_pools: dict[str, Pool] = {}
        self.deferred: list[tuple[Allocation, list[Task]]] = []
        """Freed blocks, each with the tasks of other streams that must end before it is reused."""
        self.managed: dict[int, Allocation] = {}
        self.orphans: dict[int, Allocation] = {}
        """Allocations that went with their context, and that the program may still free."""
        self.after_sync: dict[int, Callable[[HostThread, Stream], None]] = {}
        """What each stream-ordered pool does after a sync, by the pool's handle."""
        self.private_pools = PrivatePools()
        self.books: Books | None = None
        """What a framework shows of its allocator."""
        self.core_limits: dict[str, int] = {}
        """The most cube or vector cores that an operator may use, unless its stream has a limit of its own."""
        self.peers: set[int] = set()
        self.saturates = not process.cluster.chip.features.inf_nan
        self.has_framework = False
        self.computes_at_launch = False
        """True in the replay of a trace from the time when a framework's values did not wait for their tasks."""

    @property
    def number(self) -> int:
        """The number by which the process knows the device."""
        return self.process.visible.index(self)

    def use_allocator(self, text: str) -> None:
        policy = parse_policy(text)
        self.policy = text
        self.main = Pool(self, policy.name, policy.build(self.device.budget), policy.caches)

    def allocation_from(self, address: int) -> Allocation | None:
        """Return the live allocation of this process that starts at the address."""
        found = self.device.allocations.get(address)
        return found if found and found.source and found.source.share is self else None
