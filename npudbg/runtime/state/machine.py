"""One simulated machine: its devices, its host threads and its recording."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable
from functools import reduce, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast
from weakref import WeakSet

from npudbg._core.calls import Gate
from npudbg._core.clocks import Clock
from npudbg._core.engine import Engine, Task, host_slowness
from npudbg._core.records import Recorder
from npudbg._core.stacks import Stacks
from npudbg.chips.cost import Cost
from npudbg.diagnosis.codes import Code
from npudbg.errors import NpuError
from npudbg.runtime.checks import calls
from npudbg.runtime.checks.leaks import Leaks
from npudbg.runtime.device.checkpoints import Checkpoints
from npudbg.runtime.state.fabric import Fabric
from npudbg.runtime.state.findings import Findings
from npudbg.runtime.state.handles import Handles
from npudbg.runtime.state.host_memory import HostMemory, Place
from npudbg.runtime.state.objects import Context, Device, HostThread, Stream
from npudbg.settings.addresses import DEVICE_BASE, DEVICE_WINDOW
from npudbg.settings.options import Options, topology_of
from npudbg.text import plain
from npudbg.trace.recording import Recording

if TYPE_CHECKING:
    from npudbg.kernels.effects import Recipe
    from npudbg.kernels.operator import KernelFault
    from npudbg.kernels.tile.hazards import Hazard
    from npudbg.kernels.tile.interpreter import TiledKernel
    from npudbg.runtime.checks.memory import MemoryChecks
    from npudbg.runtime.device.faults import Fault
    from npudbg.runtime.services.libraries import Library
    from npudbg.runtime.services.models import Loaded
    from npudbg.runtime.state.capture import Capture
    from npudbg.runtime.state.communicators import Group, Meeting
    from npudbg.runtime.state.work import Plan, Work

P = ParamSpec("P")
R = TypeVar("R")
COMPOUND = "compound"
_LOCAL_COST_NS = 50
_LONGEST_ERROR_TEXT = 1 << 16


class Machine:
    def __init__(self, options: Options, recorder: Recorder | None) -> None:
        self.options = options
        self.chip = options.chip
        self.recording = Recording(recorder, options.max_data_bytes)
        self.engine = Engine(recorder, options.seed)
        self.gate = Gate(self.engine, recorder, Stacks(self.recording.stack))
        self.gate.machine = self
        self.gate.describe = self.describe
        self.gate.on_adopt = self.adopt_thread
        self.gate.kernel_limit_ns = self.chip.limits.kernel_timeout_s * 10**9
        self.devices = [Device(number, options) for number in range(options.devices)]
        self.topology = topology_of(options)
        self.fabric = Fabric(self.topology, self.recording)
        self.breaks_link: Callable[[int, int, Task], str | None] = lambda source, target, task: None
        """Gives the `--inject` spec that fails this transfer."""
        self.meetings: dict[Task, Meeting] = {}
        self.has_timed_out = False
        self.groups: dict[int, Group] = {}
        self.handles = Handles(0x7A00_0000)
        self.host_memory = HostMemory()
        self.threads: dict[int, HostThread] = {}
        self.ended_threads: WeakSet[threading.Thread] = WeakSet()
        self.streams: dict[int, Stream] = {}
        self.plans: dict[Hashable, Plan] = {}
        self.launches: dict[Hashable, Work] = {}
        self.unreported: dict[int, list[Fault]] = {}
        """By stream."""
        self.failed: dict[tuple[int, int | None, int], Task] = {}
        """By device, stream number and hardware id."""
        self.spans: dict[int, list[Any]] = {}
        self.ranges: dict[int, int] = {}
        self.init_count = 0
        self.init_config: str | None = None
        self.give_context: Callable[[HostThread], None] | None = None
        """Set when the configuration names a default device, for threads that have no context."""
        self.wait_limit_ns = 0
        self.exception_callback: Callable[[Task], object] | None = None
        self.take_effect: Callable[[Task], None]
        self.compute: Callable[[Task], None]
        self.compute_at_launch: Callable[[Task], None]
        self.checkpoints = Checkpoints(self.recording, [device.memory for device in self.devices])
        self.pool_ids: dict[tuple[int | None, str], int] = {}
        self.before_teardown: int | None = None
        """The last memory event before a context was destroyed, unless something was allocated since."""
        self.debugged = False
        self.held: set[tuple[int, int]] = set()
        """The device and number of each stream that the user holds, even before it exists."""
        self.seen_nonfinite = self.seen_nan = False
        self.scales_loss = False
        """Then a backward pass is meant to overflow now and then."""
        self.computed: dict[int, KernelFault | None] = {}
        """The unfinished tasks that were computed at launch, each with the fault that its end brings."""
        self.refuses_allocation: Callable[[int], bool] = lambda device: False
        self.on_pause_point: Callable[[str], object] = lambda reason: None
        """Hears of `oom`, a failed allocation, and `stall`, when only held streams could go on."""
        self.stored_cost: tuple[Cost, int] | None = None
        """Set by a replay: the cost and the workspace bytes that the next new plan had in the trace."""
        self.stored_kernel: tuple[Recipe, str] | None = None
        """Set by a replay: the recipe and name that the next launch had in the trace, if it was tiled."""
        self.hazards: dict[TiledKernel, list[Hazard]] = {}
        self.front_ends: dict[Hashable, Any] = {}
        self.findings = Findings(self.recording, self.engine, options.checks)
        self.leaks = Leaks(self.findings, self.gate)
        self.memory_checks: MemoryChecks | None = None
        self.blamed_task: Task | None = None
        """The latest task whose addresses a finding objects to."""
        self.first_clamped_at: int | None = None
        self.captures: list[Capture] = []
        self.models: dict[int, Loaded] = {}
        self.libraries: dict[Path, Library] = {}
        self.before_end: list[Callable[[], object]] = []
        """These may still call the runtime; `on_end` may not."""
        self.on_end: list[Callable[[], object]] = []
        self._told: set[str] = set()

    def tell(self, text: str) -> None:
        """Say something to the person, once. The program might keep it to itself."""
        if text not in self._told:
            self._told.add(text)
            print(f"npudbg: {plain(text)}", file=sys.stderr)

    def note_operation(self, me: HostThread, name: str, arguments: tuple[Hashable, ...]) -> None:
        operation_id = self.recording.operation(name, arguments)
        if me.steps is None:
            me.call.operation_id = operation_id
        else:
            me.steps.append(operation_id)

    def new_thread(self, name: str, clock_ns: int) -> HostThread:
        thread_id = self.recording.new_id("_thread") - 1
        thread = self.threads[thread_id] = HostThread(self.gate, thread_id, name, clock_ns)
        self.recording.row("_thread", thread_id, name, clock_ns)
        return thread

    def adopt_thread(self) -> HostThread:
        """A host thread for the caller, which is running already."""
        thread = self.new_thread(threading.current_thread().name, self.engine.now_ns)
        thread.os_ids = threading.get_ident(), threading.get_native_id()
        if self.memory_checks:  # Who started it is unknown, so it may know all that any thread does.
            thread.seen = reduce(Clock.joined, [other.seen for other in self.threads.values()], Clock())
        return thread

    def context_of(self, me: HostThread, only_asks: bool = False) -> Context:
        """A call that `only_asks` whether there is one makes no finding."""
        if me.context is None and self.give_context:
            self.give_context(me)
        if not (only_asks or (me.context and me.context.alive)):
            calls.no_context(self, me)
        if me.context is None:
            raise NpuError(
                Code.CONTEXT_NULL,
                f"the thread {me.name!r} has no context. Call set_device or set_context on it first",
            )
        if not me.context.alive:
            raise NpuError(Code.CONTEXT_NULL, f"the context of the thread {me.name!r} has been destroyed")
        return me.context

    def device(self, number: int) -> Device:
        if not 0 <= number < len(self.devices):
            raise NpuError(
                Code.INVALID_DEVICEID,
                f"there is no device {number}: this run has {len(self.devices)}. Pass --devices for more",
            )
        return self.devices[number]

    def device_at(self, address: int) -> Device | None:
        """The device in whose window the address lies."""
        number = (address - DEVICE_BASE) // DEVICE_WINDOW
        return self.devices[number] if 0 <= number < len(self.devices) else None

    def locate(self, pointer: int) -> Place:
        """What kind of memory a program's pointer leads to."""
        return Place("device", pointer) if self.device_at(pointer) else self.host_memory.locate(pointer)

    def describe(self, name: str, cost: str) -> tuple[int, int]:
        """The id of a call's name, and what the call costs on this chip."""
        cost_ns = _LOCAL_COST_NS if cost == "local" else getattr(self.chip.costs, f"{cost}_ns")
        return self.recording.name(name, cost), cost_ns * host_slowness(self.options.seed)

    def note_error(self, me: HostThread, error: NpuError) -> None:
        if error.code == Code.REPORT_TIMEOUT or me.call.idle:
            return
        me.last_error = error.code
        me.error_text = f"{me.error_text or ''}{error}\n"[-_LONGEST_ERROR_TEXT:]
        self.recording.row("_call_message", me.call.id, self.recording.name(error.message))


Operation = Callable[Concatenate[Machine, HostThread, P], R]
OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(name: str) -> Callable[[Operation[P, R]], Operation[P, R]]:
    """Mark a function that a front end calls to change the machine or to ask about it.

    A call's row names the first operation that it ran, with the arguments: plain values and places.
    Stored traces hold `name` and the order of the arguments, so neither may ever change.
    """

    def register(body: Operation[P, R]) -> Operation[P, R]:
        run: Callable[..., R] = body

        @wraps(body)
        def noted(machine: Machine, me: HostThread, *arguments: Any) -> R:
            steps = me.steps
            if me.call.operation_id < 0 or steps is not None:
                machine.note_operation(me, name, tuple([a.portable() if type(a) is Place else a for a in arguments]))
            me.steps = None
            try:
                return run(machine, me, *arguments)
            finally:
                me.steps = steps

        OPERATIONS[name] = noted
        return cast("Operation[P, R]", noted)

    return register


def compound(body: Operation[P, R]) -> Operation[P, R]:
    """Marks a function that is made of operations. Its call's row lists them, so a replay needs only those."""
    run: Callable[..., R] = body

    @wraps(body)
    def listed(machine: Machine, me: HostThread, *arguments: Any) -> R:
        if me.steps is not None:
            return run(machine, me, *arguments)
        steps = me.steps = []
        me.call.operation_id = 0
        try:
            return run(machine, me, *arguments)
        finally:
            me.steps = None
            me.call.operation_id = machine.recording.operation(COMPOUND, tuple(steps)) if steps else -1

    return cast("Operation[P, R]", listed)
