"""The runtime's objects. The modules beside this one hold the operations on them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from npudbg._core import engine, host
from npudbg._core.allocator import Allocator, Budget
from npudbg._core.calls import Call
from npudbg._core.engine import Flag, Resource, Task
from npudbg._core.ids import IdPool
from npudbg._core.memory import SparseMemory
from npudbg._core.traffic import Bus
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.settings.options import Options
from npudbg.settings.policies import parse_policy
from npudbg.trace.rows import MemoryAction


@dataclass(eq=False)
class Pool:
    device: Device
    name: str
    allocator: Allocator
    caches: bool
    """Whether freed memory stays reserved and mapped."""

    def tier_name(self, tier: int) -> str:
        return f"{self.name}.{self.allocator.tiers[tier]}".rstrip(".")


class Device:
    def __init__(self, number: int, options: Options) -> None:
        self.number = number
        base, chip = DEVICE_BASE + number * DEVICE_WINDOW, options.chip
        self.memory = SparseMemory(base, DEVICE_WINDOW)
        self.budget = Budget(chip.memory.size_bytes - options.external_bytes, base, DEVICE_WINDOW)
        self.use_allocator(options.allocator)
        self.side_pools: dict[str, Pool] = {}
        self.allocated_bytes = 0
        self.deferred: list[tuple[Allocation, list[Task]]] = []
        """Freed blocks that other streams use until these tasks have ended."""
        self.managed: dict[int, Allocation] = {}
        self.after_sync: dict[int, Callable[[HostThread, Stream], None]] = {}
        self.allocations: dict[int, Allocation] = {}
        self.freed: deque[Allocation] = deque(maxlen=4096)
        self.orphans: dict[int, Allocation] = {}
        """Allocations that went with their context, and that the program may still free."""
        self.exposed: list[tuple[int, int]] = []
        """Ranges that the host can write behind the runtime's back."""
        self.resources = {name: Resource(units) for name, units in chip.units().items() if units}
        self.bus = Bus(chip.memory.bandwidth_gbps, chip.memory.l2_bytes)
        self.stream_ids = IdPool(chip.limits.streams)
        self.event_ids = IdPool(chip.limits.events)
        self.notify_ids = IdPool(chip.limits.notifies)
        self.lent_event_ids: deque[tuple[Task, int]] = deque()
        self.default_context: Context | None = None
        self.references = 0
        self.used_without_reference = False
        self.contexts: dict[int, Context] = {}
        self.peers: set[int] = set()
        self.broken_by: Task | None = None
        """The fatal fault that stopped the whole device."""
        self.has_framework = False
        """A framework needs each result's shape at once, so there values are computed at launch."""
        self.on_memory_event: Callable[[MemoryAction, str, int | None, int, int, int], object] | None = None
        """Hears the action, pool, address, size, stream key and stack of each."""
        self.slowness = 1.0
        self.saturates = not chip.features.inf_nan

    def use_allocator(self, text: str) -> None:
        policy = parse_policy(text)
        self.main = Pool(self, policy.name, policy.build(self.budget), policy.caches)


@dataclass(eq=False)
class Context:
    id: int
    device: Device
    is_default: bool
    made_by: str
    closed_stack_id: int | None = None
    releases_all: bool = False
    """Whether the program asked it to release what it owns, so that nothing of it is a leak."""
    handle: int = 0
    alive: bool = True
    default_stream: Stream = field(init=False)
    streams: dict[int, Stream] = field(default_factory=dict)
    signals: dict[int, Event | Notify] = field(default_factory=dict)
    allocations: dict[int, Allocation] = field(default_factory=dict)
    stopped_by: Task | None = None
    prefers_dependents: bool = False
    kernels: Counter[str] = field(default_factory=Counter)
    """Its references to the operators of libraries."""
    on_close: dict[object, Callable[[], object]] = field(default_factory=dict)


class Stream(engine.Stream):
    context: Context
    number: int | None = None
    thread_id: int | None = None
    handle = 0
    created_ns = 0
    stack_id: int | None = None
    persistent = False
    saturates = False
    stop_on_failure = False
    overflow_switch = False
    overflowed = False
    tag = 0
    aborted_at = -1
    """How many tasks had been submitted at the last abort."""
    report_thread: int | None = None
    workspace: Allocation | None = None
    after: Mapping[int, int] = MappingProxyType({})
    """For other streams, how many of their tasks its later ones are ordered after by events."""

    def __str__(self) -> str:
        return "a synchronous call" if self.number is None else f"stream {self.number}"

    @property
    def full_name(self) -> str:
        device = self.context.device.number
        return f"{self}{f' of device {device}' if device else ''}"


@dataclass(eq=False)
class Signal:
    """What events and notifies share."""

    id: int
    name: str
    flavour: str
    context: Context
    stack_id: int
    created_ns: int
    handle: int = 0
    hardware_id: int | None = None
    flag: Flag = field(default_factory=Flag)
    last_record: Task | None = None
    launches: dict[str, engine.Launch] = field(default_factory=dict)


@dataclass(eq=False)
class Event(Signal):
    """Its flavour is `plain`, `flagged` or `ex`, after the three calls that create one."""

    can_wait: bool = True
    has_time: bool = True
    last_reset: Task | None = None
    after: Mapping[int, int] = field(default_factory=dict)
    """What its latest record is ordered after, as in `Stream.after`."""
    waits: dict[int, Task] = field(default_factory=dict)
    """The latest wait of each stream."""
    captured_in: Any = None
    """The capture that holds its latest record."""


class Notify(Signal):
    pass


@dataclass(eq=False, slots=True)
class Allocation:
    id: int
    device: int | None
    pool: str
    address: int
    size_bytes: int
    actual_bytes: int
    context: Context | None
    purpose: str
    alloc_ns: int
    alloc_stack_id: int
    alloc_call_id: int
    free_ns: int | None = None
    free_stack_id: int | None = None
    free_call_id: int | None = None
    source: Pool | None = None
    """None for pinned memory and for a sub-allocation."""
    stream: int | None = None
    stream_key: int = 0
    """Tells streams apart for the caching allocators; 0 is the default stream."""
    name: str | None = None
    is_runtimes: bool = False
    is_frameworks: bool = False
    on_host: bool = False
    users: list[Stream] = field(default_factory=list)
    parts: dict[int, Allocation] = field(default_factory=dict)
    declared_pool: str | None = None
    born: int = 0
    """How many tasks had been submitted when it was allocated; `died` is the same for its free."""
    died: int = 0

    def overlaps(self, start: int, stop: int) -> bool:
        return self.address < stop and start < self.address + self.size_bytes

    @property
    def frees_in_stream_order(self) -> bool:
        """Whether its allocator lets the program free it while a stream still has work on it."""
        is_cached = self.stream is not None and self.source is not None and self.source.caches
        return self.is_frameworks or is_cached or bool(self.users)


class HostThread(host.Thread):
    context: Context | None
    call: Call
    name = ""
    os_ids: tuple[int | None, int | None] = (None, None)
    """Python's `ident` and `native_id`. No row holds them."""
    lost_context: Context | None = None
    last_error = 0
    error_text: str | None = None
    steps: list[int] | None = None
    """The operations of its current call, if that is made of several."""
    execution: Any = None
    """The run of a model or graph that its current call queues."""
    numa_node: int | None = None
    capture_mode: int | None = None

    def __init__(self, gate: host.Host, thread_id: int, name: str, clock_ns: int) -> None:
        super().__init__(gate, thread_id, clock_ns)
        self.name = name
        self.joiners: list[HostThread] = []
        self.own_streams: dict[int, Stream] = {}
        """By device: where its synchronous copies run."""
        self.reports: list[tuple[Task, Callable[[], object] | None]] = []
        self.collected: list[Task] = []
        """Failed tasks that its current call has taken from completion queues."""
        self.open_spans: list[int] = []

    def deadline(self, timeout_ms: int) -> int:
        """The time at which a wait of this many milliseconds ends; -1 means never, for both."""
        if timeout_ms < -1:
            raise NpuError(Code.PARAM_INVALID, f"the timeout is {timeout_ms} ms; -1 means for ever")
        return -1 if timeout_ms == -1 else self.clock_ns + timeout_ms * 1_000_000
