"""What the front end knows about one process, and the gate through which its calls reach the runtime."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from npudbg._core.calls import Gate, active_gate
from npudbg.diagnosis.trailers import with_trailer
from npudbg.errors import NpudbgError, NpuError
from npudbg.frontends.pytorch import environment, forks
from npudbg.frontends.pytorch.accounts import Account
from npudbg.frontends.pytorch.extension import extension
from npudbg.runtime.host.entries import Entry, current_context, needed_gate
from npudbg.runtime.ops import devices, memory, streams
from npudbg.runtime.ops.framework import Origin, OutOfMemory
from npudbg.runtime.ops.recorded import compound
from npudbg.runtime.services import loans
from npudbg.runtime.state import objects
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread, Process

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.forwards: dict[int, Origin] = {}
        """The origin of the backward operators of each autograd node, by its sequence number."""
        self.last_noted_node = -1

    @property
    def device(self) -> int:
        return int(extension.current_device())

    @device.setter
    def device(self, number: int) -> None:
        extension.set_device(number)


class Session:
    """The front end's state for one simulated process."""

    def __init__(self, gate: Gate) -> None:
        process: Process = gate.process
        self.process = process
        self.cluster = process.cluster
        self.gate = gate
        self.thread = _PerThread()
        self.timing_only = self.cluster.options.timing_only
        self.stops_on_failure = environment.stops_on_failure()
        self.accounts: dict[int, Account] = {}
        """The allocator's account for each device that is in use."""
        self.dropped: list[tuple[Place, int]] = []
        """Memory whose last tensor has died, with the stack. That can happen anywhere, so the next call frees it."""
        self.stream_handles: dict[tuple[int, int], int] = {}
        """The runtime's handle of each stream, by its device and PyTorch's id for it."""
        self.capturing: Any = None
        """The graph that is being captured, if one is."""
        self.postponed: Callable[[], None] | None = None
        """What is to be done before the next call that uses a device."""
        self.branches: Counter[int] = Counter()
        """How often each stack has read a flag from the device under --timing-only."""
        self.spent_events: list[int] = []
        """The handles of events that nothing refers to any more. They are destroyed when the next is created."""
        self.history_length: int | None = None
        self.cluster.recording.hidden += (_TORCH_FOLDER,)
        process.before_end.append(self.settle)
        extension.reset_thread()
        extension.set_capturing(False)

    @cached_property
    def device_count(self) -> int:
        return len(self.process.visible)

    def settle(self) -> None:
        """Free the memory of tensors that have died since the last call."""
        self._catch_up()
        if self.dropped:
            _free_now(self)

    def _catch_up(self) -> None:
        if action := self.postponed:
            self.postponed = None
            action()

    def index(self, device: Any = None) -> int:
        """Return the number of a device that is given in any of the forms that PyTorch takes."""
        if device is not None and not isinstance(device, int):
            device = torch.device(device)
            if device.type not in DEVICE_TYPES:
                raise ValueError(f"Expected an npu device, but got: {device}")
            device = device.index
        number: int = self.thread.device if device is None or device < 0 else device
        if number >= self.device_count:
            raise RuntimeError(
                f"Invalid device ID: there is no npu:{number}, as this run has {self.device_count}. "
                "Pass --devices for more (error code is 107001)"
            )
        return number

    def use(self, number: int) -> Account:
        """Make the device's context the thread's current one, and return the device's account."""
        if self.postponed:
            self._catch_up()
        account = self.accounts.get(number)
        if account is None:
            self.index(number)
        if account is None or not account.is_current(current_context(self.gate)):
            _set_device(number)
        if account is None:
            setting = environment.allocator_setting(self.cluster.chip.features.huge_1g_pages)
            for warning in setting.warnings:
                self.cluster.tell(warning)
            _attach(setting.policy, self.stops_on_failure)
            account = self.accounts[number] = Account(self.process.share(number))
            account.keep_history(self.history_length)
        return account

    def handle_of(self, device: int, stream_id: int) -> int:
        """Return the runtime's handle of a stream, and make its device's context the thread's current one."""
        self.use(device)
        if not stream_id:
            return 0
        if (device, stream_id) not in self.stream_handles:
            self.stream_handles[device, stream_id] = _new_stream(self, self.stops_on_failure)
        return self.stream_handles[device, stream_id]


@compound
def _take_over_device(me: HostThread, allocator: str, stops_on_failure: bool) -> None:
    devices.attach_framework(me, allocator, True)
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
        _latest = Session(gate)
    return _latest


def check_device(number: int) -> None:
    current().index(number)


def is_in_use(number: int) -> bool:
    return _latest is not None and _latest.gate is active_gate() and number in _latest.accounts


def _free_dropped(me: HostThread, dropped: list[tuple[Place, int]]) -> None:
    """Free memory as part of the current call, each block under the stack at which its tensor died."""
    call = me.call
    own_stack_id = call.stack_id
    try:
        for place, call.stack_id in dropped:
            if place.space != "device":
                memory.free_pinned(me, place)
            elif not (me.process.shares_memory and loans.give_back(me, place)):
                memory.free(me, place)
    finally:
        call.stack_id = own_stack_id


def plain_entry(name: str, body: Callable[..., Any], cost: str = "query") -> Callable[..., Any]:
    """Return a function of (session, *arguments) that runs `body(me, *arguments)` as one recorded call."""

    def whole(me: HostThread, dropped: list[tuple[Place, int]], *arguments: Any) -> Any:
        if dropped:
            _free_dropped(me, dropped)
        return body(me, *arguments)

    recorded = Entry(name, compound(whole), cost)

    def call(session: Session, *arguments: Any) -> Any:
        dropped = session.dropped
        session.dropped = []
        try:
            return recorded(dropped, *arguments)
        except OutOfMemory as error:
            kind, text = torch.OutOfMemoryError, error.shown
        except NpuError as error:
            kind, text = RuntimeError, f"NPU function error: {name}, error code is {error.code}\n{error.message}"
            text = with_trailer(text, "ERR00100")
        raise kind(text)  # Outside the handlers, the exception keeps none of the failed call's tensors alive.

    return call


def _create_stream(me: HostThread, stops_on_failure: bool) -> int:
    handle = streams.create(me, 0, 0)  # Every stream has the same priority, whichever pool it is of.
    if stops_on_failure:
        streams.configure(me, handle, "stop_on_failure", 1)
    me.cluster.observer.taken_over(me.process.handles.get(handle, objects.Stream))
    return handle


_new_stream = plain_entry("torch.npu.Stream", _create_stream, "local")
_free_now = plain_entry("torch.npu.free", lambda me: None, "local")
