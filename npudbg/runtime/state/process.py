"""A process that uses the cluster, and its threads."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from npudbg._core import guard, host
from npudbg._core.calls import Call
from npudbg._core.clocks import Clock
from npudbg._core.engine import Task
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.state.devices import DeviceShare
from npudbg.runtime.state.handles import Handles
from npudbg.runtime.state.host_memory import HostMemory, Place
from npudbg.runtime.state.owner import Owner
from npudbg.runtime.state.remote import Home
from npudbg.settings.visible_devices import VARIABLE, visible_devices
from npudbg.text import counted
from npudbg.trace import rows

if TYPE_CHECKING:
    from npudbg.runtime.state.capture import Capture
    from npudbg.runtime.state.cluster import Cluster
    from npudbg.runtime.state.executions import Execution
    from npudbg.runtime.state.objects import Context, Stream

T = TypeVar("T")
WAITS_FOR_REPORT = "a callback to run"
"""What a thread waits for inside `process_report`."""
Report = tuple[Task, Callable[[], object] | None]
"""A callback that is due: its task, and the program's function."""
_FIRST_HANDLE = 0x7A00_0000


def _visible_setting() -> str | None:
    return os.environ.get(VARIABLE)


def visible_devices_key(process_id: int) -> str:
    """Return the key in `meta` of the devices that a process was given."""
    return "visible_devices" if process_id == rows.FIRST_PROCESS else f"visible_devices of process {process_id}"


class Process(host.Process, Owner):
    """What a real process has of its own: handles, host memory, threads, callbacks and a share of each device."""

    def __init__(self, cluster: Cluster, command: str | None = None, rank: int | None = None) -> None:
        Owner.__init__(self)
        cluster.processes.append(self)
        self.id = len(cluster.processes)
        self.cluster = cluster
        self.row = rows.Process(self.id)
        if self.id != rows.FIRST_PROCESS:  # Whoever writes the trace gives that one its row.
            self.update_row(command=command, rank=rank, start_ns=cluster.engine.now_ns)
        self.home: Home | None = None
        """The way to the program's own code and memory, if they are not in the engine's process."""
        self.guard: Any = guard
        """What protects the pages of its pinned memory."""
        self.kill: Callable[[], object] = lambda: None
        """Sends it SIGKILL. A replay has no process to send that to."""
        self.last_stack_id: int | None = None
        """Once it has ended: where it last called, or raised what it died of."""
        self.last_error = 0
        """The code of the latest call of any of its threads that failed."""
        self.shares_memory = False
        """Whether it has exported or imported anything."""
        self.fate: str | None = None
        """Why npudbg itself has ended it, if it has."""
        self.seen_at_end: Clock | None = None
        """All that its threads which have ended knew to be over."""
        self.is_linked = rank is not None
        """Whether its streams and those of other processes may wait for each other."""
        self.handles = Handles(_FIRST_HANDLE)
        self.host_memory = HostMemory(cluster.pinned)
        self.threads: dict[int, HostThread] = {}
        self.shares = [DeviceShare(self, device) for device in cluster.devices]
        """The process's share of every device, by the device's number in the cluster."""
        self._visible: list[DeviceShare] | None = None
        self.kernel_limit_ns = cluster.chip.limits.kernel_timeout_s * 10**9
        self.wait_limit_ns = 0
        """How long a stream may wait for an event. Zero means for ever."""
        self.aliases: dict[int, tuple[int, int]] = {}
        """Further mappings of physical memory that is mapped already: by start, the stop and the first one's start."""
        self.shows_host_memory = False
        """Whether the program has mapped host memory for the devices, so that kernels may reach it."""
        self.captures: list[Capture] = []
        """The graph captures that are in progress."""
        self.give_context: Callable[[HostThread], None] | None = None
        """Serves threads that have no context, if the configuration names a default device."""
        self.exception_callback: Callable[[Task], object] | None = None
        self.before_end: list[Callable[[], object]] = []
        """Functions that run when the process ends, while they can still call the runtime."""
        self.on_end: list[Callable[[], object]] = []
        """Functions that run once the simulation is over."""

    def update_row(self, **fields: Any) -> None:
        self.row = self.row._replace(**fields)
        self.cluster.recording.write(self.row)

    @property
    def rank(self) -> int | None:
        return self.row.rank

    @property
    def ending(self) -> str | None:
        """How the process has ended, or None while it lives."""
        return self.row.ending

    @property
    def title(self) -> str:
        return self.row.title

    def at_home(self, function: Callable[..., T], *arguments: object) -> T:
        """Run a function of npudbg where the program is: among its stacks, its variables and its environment."""
        if self.home is None:
            return function(*arguments)
        return cast(T, self.home.call(function, *arguments))

    @property
    def visible(self) -> list[DeviceShare]:
        """The shares of the devices that the process can use. As on a card, the first use of one fixes the list."""
        if self._visible is None:
            self.set_visible(self.at_home(_visible_setting))
        assert self._visible is not None
        return self._visible

    def set_visible(self, listed: str | None) -> None:
        """Hide the devices that are not listed, as ASCEND_RT_VISIBLE_DEVICES does. None hides none."""
        if listed is None:
            self._visible = self.shares
            return
        self.cluster.recording.meta(visible_devices_key(self.id), listed)
        self._visible = [self.shares[number] for number in visible_devices(listed, len(self.shares))]
        if len(self._visible) < len(listed.split(",")):
            self.cluster.tell(
                f"{VARIABLE}={listed} leaves {counted(len(self._visible), 'device')}. It must list, in rising order, "
                f"devices that exist, and this run has {len(self.shares)}. Pass --devices for more."
            )

    def share(self, number: int) -> DeviceShare:
        """Return what the process has on the device that it knows by this number."""
        if self.visible is self.shares:
            return self.shares[self.cluster.device(number).number]
        if not 0 <= number < len(self.visible):
            why = f"there is no device {number}: {VARIABLE} leaves {len(self.visible)}, which are numbered from 0"
            raise NpuError(Code.INVALID_DEVICEID, why)
        return self.visible[number]

    def share_at(self, place: Place) -> DeviceShare | None:
        """Return what the process has on the device where the place lies. A place on the host gives None."""
        device = self.cluster.device_at(place.address or 0) if place.space == "device" else None
        return self.shares[device.number] if device else None

    def locate(self, pointer: int) -> Place:
        """Return the memory that one of the program's pointers leads to."""
        if self.cluster.device_at(pointer):
            for start, (stop, home) in self.aliases.items():
                if start <= pointer < stop:
                    return Place("device", home + pointer - start)
            return Place("device", pointer)
        return self.host_memory.locate(pointer)

    def record_thread(self, name: str, clock_ns: int) -> int:
        """Give a thread, or a lane that is shown like one, its row. Return its id, which counts from 0."""
        recording = self.cluster.recording
        thread_id = recording.next_id(rows.Thread) - 1
        recording.write(rows.Thread(thread_id, name, clock_ns, self.id))
        return thread_id

    def new_thread(self, name: str, clock_ns: int) -> HostThread:
        thread = HostThread(self, self.record_thread(name, clock_ns), name, clock_ns)
        self.threads[thread.id] = thread
        return thread


class NativeWait(NamedTuple):
    """Where a thread waits in native code, for what, and the thread that holds that."""

    stack_id: int
    noun: str
    holder: HostThread | None


class HostThread(host.Thread):
    """A thread of a process. Operations get the one that calls them as their first argument, `me`."""

    process: Process
    context: Context | None
    call: Call
    os_ids: tuple[int | None, int | None] = (None, None)
    """Python's `ident` and `native_id`. No row holds them, since they differ from run to run."""
    lost_context: Context | None = None
    """The context that was current when the thread destroyed it."""
    waits_for_others = False
    """Whether it is in a wait, outside the runtime, that only another process can end."""
    last_error = 0
    error_text: str | None = None
    steps: list[int] | None = None
    """The operations of the current call, if that call is made of several."""
    execution: Execution | None = None
    """The run of a model or graph that the current call queues."""
    numa_node: int | None = None
    capture_mode: int | None = None
    native_wait: NativeWait | None = None

    def __init__(self, process: Process, thread_id: int, name: str, clock_ns: int) -> None:
        super().__init__(process.cluster.gate, process, thread_id, clock_ns)
        self.cluster = process.cluster
        self.name = name
        self.joiners: list[HostThread] = []
        self.own_streams: dict[int, Stream] = {}
        """The streams on which its synchronous copies run, by device."""
        self.reports: list[Report] = []
        self.collected: list[Task] = []
        """The failed tasks that the current call has taken from completion queues."""
        self.open_spans: list[int] = []

    @property
    def title(self) -> str:
        whose = f" of {self.process.title}" if len(self.cluster.processes) > 1 else ""
        return f"the thread {self.name!r}{whose}"

    def require_context(self, only_asks: bool = False) -> Context:
        """Return the current context, or fail. A call that `only_asks` whether there is one makes no finding."""
        if self.context is None and self.process.give_context:
            self.process.give_context(self)
        if self.context and self.context.alive:
            return self.context
        if not only_asks:
            self.cluster.observer.no_context(self)
        if self.context is None:
            why = f"the thread {self.name!r} has no context. Call set_device or set_context on it first"
            raise NpuError(Code.CONTEXT_NULL, why)
        raise NpuError(Code.CONTEXT_NULL, f"the context of the thread {self.name!r} has been destroyed")

    def deadline(self, timeout_ms: int) -> int:
        """Return the time at which a wait of this many milliseconds ends. For both, -1 means never."""
        if timeout_ms < -1:
            raise NpuError(Code.PARAM_INVALID, f"the timeout is {timeout_ms} ms; -1 means for ever")
        return -1 if timeout_ms == -1 else self.clock_ns + timeout_ms * 1_000_000
