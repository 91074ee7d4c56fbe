"""What the front end knows about one process, and the gate through which its calls reach the runtime."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from npudbg._core.calls import active_gate
from npudbg.diagnosis.codes import Code
from npudbg.diagnosis.trailers import with_trailer
from npudbg.errors import NpudbgError, NpuError
from npudbg.frontends.pytorch import environment, forks
from npudbg.frontends.pytorch.accounts import Account
from npudbg.runtime.host.entries import Entry, needed_gate
from npudbg.runtime.ops import devices, memory, streams
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread, Process

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class OutOfMemory(NpuError):
    """A failed allocation. The trace records `message`, and the program gets `shown`, in torch_npu's form."""

    def __init__(self, message: str, shown: str) -> None:
        super().__init__(Code.MEMORY_ALLOCATION, message)
        self.shown = shown


class Forward(NamedTuple):
    """Where an autograd node was made: the module's path, the stack, and the streams that were current."""

    path: str | None
    stack_id: int
    streams: dict[int, Any]


class _PerThread(threading.local):
    def __init__(self) -> None:
        torch._C._set_multithreading_enabled(False)  # So that a backward pass runs on the thread that asked for it.
        self.device = 0
        self.streams: dict[int, Any] = {}
        """The current stream of each device on which that is not the default one."""
        self.forwards: dict[int, Forward] = {}
        """The origin of each autograd node, by its sequence number."""
        self.last_noted_node = -1
        self.last_followed_node = -1
        """The node whose forward streams a backward pass has last switched to."""
        self.streams_before_backward: dict[int, Any] | None = None
        """The streams to return to, while a backward pass runs on others."""


class Session:
    """The front end's state for one simulated process."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.cluster = process.cluster
        self.gate = process.cluster.gate
        self.thread = _PerThread()
        self.timing_only = self.cluster.options.timing_only
        self.stops_on_failure = environment.stops_on_failure()
        self.accounts: dict[int, Account] = {}
        """The allocator's account for each device that is in use."""
        self.dropped: list[tuple[Place, int]] = []
        """Memory whose last tensor has died, with the stack. That can happen anywhere, so the next call frees it."""
        self.views: dict[Hashable, Any] = {}
        self.stream_handles: dict[tuple[int, int], int] = {}
        self.branches: Counter[int] = Counter()
        """How often each stack has read a flag from the device under --timing-only."""
        self.spent_events: list[int] = []
        """The handles of events that nothing refers to any more. They are destroyed when the next is created."""
        self.history_length: int | None = None
        self.cluster.recording.hidden += (_TORCH_FOLDER,)
        process.before_end.append(self.settle)

    def settle(self) -> None:
        """Free the memory of tensors that have died since the last call."""
        if self.dropped:
            _free_now(self)

    def index(self, device: Any = None) -> int:
        """Return the number of a device that is given in any of the forms that PyTorch takes."""
        if device is not None and not isinstance(device, int):
            device = torch.device(device)
            if device.type not in DEVICE_TYPES:
                raise ValueError(f"Expected an npu device, but got: {device}")
            device = device.index
        number: int = self.thread.device if device is None or device < 0 else device
        if number >= len(self.process.visible):
            raise RuntimeError(
                f"Invalid device ID: there is no npu:{number}, as this run has {len(self.process.visible)}. "
                "Pass --devices for more (error code is 107001)"
            )
        return number

    def use(self, number: int) -> Account:
        """Make the device's context the thread's current one, and return the device's account."""
        account = self.accounts.get(number)
        if account is None or self.gate.current().context is not account.share.default_context:
            _set_device(number)
        if account is None:
            setting = environment.allocator_setting(self.cluster.chip.features.huge_1g_pages)
            for warning in setting.warnings:
                self.cluster.tell(warning)
            _attach(setting.policy, self.stops_on_failure)
            account = self.accounts[number] = Account(self.process.share(number))
            account.keep_history(self.history_length)
        return account


@compound
def _take_over_device(me: HostThread, allocator: str, stops_on_failure: bool) -> None:
    devices.attach_framework(me, allocator)
    if stops_on_failure and me.cluster.chip.features.default_stream_failure_mode:
        streams.configure(me, 0, "stop_on_failure", 1)


DEVICE_TYPES = {"npu"}
_set_device = Entry("torch.npu.set_device", devices.set_device, "query")
_attach = Entry("torch.npu.init", _take_over_device, "query")
_latest: Session | None = None


def current() -> Session:
    global _latest
    if _latest is None or _latest.gate is not active_gate():
        forks.refuse_bad_fork()
        gate = needed_gate()
        if gate is None:
            raise NpudbgError("The npu device needs a simulation. Start the program with `npudbg run`.")
        _latest = Session(gate.process)
    return _latest


def _free_dropped(session: Session, me: HostThread) -> None:
    """Free the dropped memory as part of the current call, each block under the stack at which its tensor died."""
    call = me.call
    own_stack_id = call.stack_id
    try:
        while session.dropped:
            place, call.stack_id = session.dropped.pop(0)
            if place.space == "device":
                memory.free(me, place)
            else:
                memory.free_pinned(me, place)
    finally:
        call.stack_id = own_stack_id


def entry(name: str, body: Callable[..., Any], cost: str = "query") -> Callable[..., Any]:
    """Return a function of (session, *arguments) that runs `body(session, me, *arguments)` as one recorded call."""

    def whole(me: HostThread, session: Session, *arguments: Any) -> Any:
        if session.dropped:
            _free_dropped(session, me)
        return body(session, me, *arguments)

    recorded = Entry(name, compound(whole), cost)

    def call(*arguments: Any) -> Any:
        try:
            return recorded(*arguments)
        except OutOfMemory as error:
            kind, text = torch.OutOfMemoryError, error.shown
        except NpuError as error:
            kind, text = RuntimeError, f"NPU function error: {name}, error code is {error.code}\n{error.message}"
            text = with_trailer(text, "ERR00100")
        raise kind(text)  # Outside the handlers, the exception keeps none of the failed call's tensors alive.

    return call


def plain_entry(name: str, operation: Callable[..., Any], cost: str = "query") -> Callable[..., Any]:
    """Return a recorded call that is just one operation of the runtime."""
    return entry(name, lambda session, me, *arguments: operation(me, *arguments), cost)


_free_now = entry("torch.npu.free", lambda session, me: None, "local")
