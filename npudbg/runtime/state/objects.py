"""What a program creates and names by handles: contexts, streams, events, notifies and allocations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING

from npudbg._core import engine
from npudbg._core.engine import Flag, Task

if TYPE_CHECKING:
    from npudbg.runtime.state.capture import Capture
    from npudbg.runtime.state.devices import DeviceShare, Pool


class Context:
    """The owner of streams, events and memory on one device. Closing it releases them."""

    default_stream: Stream

    def __init__(self, context_id: int, share: DeviceShare, is_default: bool, made_by: str) -> None:
        self.id = context_id
        self.share = share
        self.device = share.device
        self.is_default = is_default
        self.made_by = made_by
        """The name of the thread that created it."""
        self.handle = 0
        self.alive = True
        self.closed_stack_id: int | None = None
        self.releases_all = False
        """Whether the program asked it to release what it owns, so that none of that is a leak."""
        self.streams: dict[int, Stream] = {}
        self.signals: dict[int, Event | Notify] = {}
        self.allocations: dict[int, Allocation] = {}
        self.stopped_by: Task | None = share.device.broken_by
        self.stops_on_failure = False
        """Whether any of its streams was set to stop on failure, which then holds for all of them."""
        self.prefers_dependents = False
        self.kernels: Counter[str] = Counter()
        """How many references it has to each operator of a library."""
        self.on_close: dict[object, Callable[[], object]] = {}


class Stream(engine.Stream):
    """A queue of tasks. A stream with no `number` runs the synchronous copies of one thread."""

    context: Context
    number: int | None = None
    thread_id: int | None = None
    handle = 0
    created_ns = 0
    stack_id: int | None = None
    flags = 0
    persistent = False
    saturates = False
    stop_on_failure = False
    overflow_switch = False
    overflowed = False
    tag = 0
    aborted_calls: frozenset[int] = frozenset()
    """The ids of the calls that were waiting for it at its last abort."""
    report_thread: int | None = None
    workspace: Allocation | None = None
    serves_group = False
    """Whether a framework runs a group's collectives on it, out of the program's sight."""
    after: Mapping[int, int] = MappingProxyType({})
    """For each other stream, how many of its tasks this stream's later ones are ordered after by events."""

    @cached_property
    def core_limits(self) -> dict[str, int]:
        """The most cube or vector cores that its operators may use."""
        return {}

    @property
    def core_caps(self) -> tuple[tuple[str, int], ...]:
        """Its limits together with its device's."""
        of_device = self.context.share.core_limits
        return tuple((of_device | self.core_limits).items()) if of_device or self.core_limits else ()

    def __str__(self) -> str:
        return "a synchronous call" if self.number is None else f"stream {self.number}"

    @property
    def full_name(self) -> str:
        device = self.context.device.number
        return f"{self} of device {device}" if device else str(self)

    @property
    def key(self) -> int:
        """What tells streams apart for the caching allocators. A default stream has 0."""
        return self.id if self.handle else 0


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
    """An event. Its flavour is `plain`, `flagged` or `ex`, after the three calls that create one."""

    can_wait: bool = True
    takes_hardware_id: bool = True
    has_time: bool = True
    is_external: bool = False
    """Whether a graph shares it with the streams outside, in place of capturing it."""
    is_exportable: bool = False
    last_reset: Task | None = None
    after: Mapping[int, int] = field(default_factory=dict)
    """What its latest record is ordered after, as in `Stream.after`."""
    waits: dict[int, Task] = field(default_factory=dict)
    """The latest wait of each stream."""
    captured_in: Capture | None = None
    """The capture that holds its latest record."""


class Notify(Signal):
    """A signal whose every record releases exactly one wait."""


@dataclass(eq=False, slots=True)
class Allocation:
    """One lifetime of a block of device or pinned memory."""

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
    name: str | None = None
    is_runtimes: bool = False
    is_frameworks: bool = False
    on_host: bool = False
    """Whether managed memory is on the host now."""
    users: list[Stream] = field(default_factory=list)
    """The other streams that record_stream has named."""
    parts: dict[int, Allocation] = field(default_factory=dict)
    declared_pool: str | None = None
    tasks_before_alloc: int = 0
    """How many tasks had been submitted when it was allocated."""
    tasks_before_free: int = 0

    @property
    def end(self) -> int:
        """The first address past the bytes that were asked for."""
        return self.address + self.size_bytes

    def overlaps(self, start: int, stop: int) -> bool:
        return self.address < stop and start < self.address + self.size_bytes

    @property
    def is_sub_allocation(self) -> bool:
        return self.context is not None and self.source is None

    @property
    def frees_in_stream_order(self) -> bool:
        """Whether its allocator lets the program free it while a stream still has work on it."""
        is_cached = self.stream is not None and self.source is not None and self.source.caches
        return self.is_frameworks or is_cached or bool(self.users)
