"""A client as the engine sees it, and the functions by which its link asks for what is no call of the program's."""

from __future__ import annotations

import os
import signal
import socket
from _thread import RLock, get_ident
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from npudbg._core.calls import DECLARED, Entry
from npudbg._core.memory import SparseMemory
from npudbg.errors import NpudbgError
from npudbg.kernels import registry
from npudbg.kernels.operator import Foreign, Operator
from npudbg.runtime.host import threads
from npudbg.runtime.host.clients import messages, program_side
from npudbg.runtime.host.clients.channel import Channel, Gone
from npudbg.runtime.host.clients.client_memory import ClientGuard, ClientMemory
from npudbg.runtime.host.clients.folders import WorkingFolder
from npudbg.runtime.host.clients.leaving import wait_for_own_work
from npudbg.runtime.host.clients.output import Printed
from npudbg.runtime.host.clients.packing import Reduced
from npudbg.runtime.host.clients.peer import Errand, Peer
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread, Process
from npudbg.trace.recording import FrameRow


class StandIn:
    """A thread of the engine's process that makes the calls of one thread of a client, as its host thread."""

    def __init__(self, client: Client, me: HostThread, descriptor: int) -> None:
        self.client = client
        self.me = me
        self.channel = Channel(descriptor, shows_waits=True)
        self.due: list[Callable[[], object]] = []
        self.context: object = None
        """The thread's context, as the client last heard it."""
        self.has_stopped = False
        me.for_program = self.due

    def serve(self) -> None:
        client = self.client
        gate = self.me.cluster.gate
        self.folder = WorkingFolder(self.me.cluster)
        registry.OF_CLIENT.set(client.operators)
        gate.bind(self.me)
        client.serving[get_ident()] = self
        try:
            while True:
                client.answer(self.channel, self.channel.receive())
        except Gone as gone:
            client.complaint = client.complaint or gone.complaint
        finally:
            del client.serving[get_ident()]
            gate.unbind(self.me)
            self.channel.close()
            self.has_stopped = True

    def interrupt(self) -> None:
        """Have the client run the handlers of its signals, in the wait that the thread is in or after its call."""
        self.me.signals.append(partial(self.client.call, program_side.run_signal_handlers, self.client))
        self.me.wake_now()


class Client(Peer):
    def __init__(self, process: Process, pid: int, connection: socket.socket, service: int) -> None:
        super().__init__()
        self.process = process
        self.pid = pid
        self.connection = connection
        self.memory = process.host_memory = ClientMemory(self)
        self.guard = process.guard = ClientGuard(self)
        self.printed = Printed(process)
        process.home = self
        process.kill = self._kill
        self.stand_ins: dict[int, StandIn] = {}
        """By the system's id for the client's thread."""
        self.serving: dict[int, StandIn] = {}
        """By the ident of the engine's thread."""
        self.entries: list[Entry] = []
        self.operators: dict[str, Operator] = {}
        self.kernels: WeakValueDictionary[object, Foreign] = WeakValueDictionary()
        """The engine's form of each of its own kernels, by the proxy of that."""
        self.last_stack_id = 0
        """Where it made its latest call, or where it raised the exception that ends it."""
        self.folder: str | None = None
        self.request_count = 0
        self.is_leaving = False
        self.exception: str | None = None
        self.reported_status: int | None = None
        self.complaint: str | None = None
        """What it has done wrong, if it has sent something that makes no sense."""
        self._service = Channel(service)
        self._service_lock = RLock()
        self._errands_to_run: deque[Errand] = deque()

    def start_stand_in(self, me: HostThread, thread: messages.NewThread, descriptor: int) -> None:
        me.os_ids = thread.ident, thread.native_id
        stand_in = self.stand_ins[thread.native_id] = StandIn(self, me, descriptor)
        me.cluster.on_client_thread(me)
        threads.start_unseen(stand_in.serve)

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.connection.close()
        os.close(self.printed.file)
        self._service.close()
        self.memory.close()
        self.exported.clear()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if stand_in := self.serving.get(get_ident()):
            return self.request(stand_in.channel, function, arguments)
        with self._service_lock:
            return self.request(self._service, function, arguments)

    def run_errands(self, errands: list[Errand]) -> None:
        self._errands_to_run += errands  # They change the state, so they wait for a thread that has the turn.

    def perform(self, function: Any, arguments: tuple[Any, ...]) -> object:
        self.request_count += 1
        stand_in = self.serving.get(get_ident())
        if stand_in is None:
            return function(*arguments)
        me = stand_in.me
        if me.cluster.gate.holder is not me and not me.depth:
            threads.take_turn(me)
        while self._errands_to_run:
            errand, its_arguments = self._errands_to_run.popleft()
            errand(*its_arguments)
        stand_in.folder.follow(self.folder)
        try:
            if type(function) is not int:
                return function(*arguments)
            if not 0 <= function < len(self.entries):
                raise NpudbgError(f"{function} is the number of no function of the runtime.")
            stack, given = arguments
            if not self.is_leaving:
                self.last_stack_id = stack
            return self.entries[function].call_for_client(stack, given)
        finally:
            if not me.depth:
                self.memory.write_back()
            if me.context is not stand_in.context:
                stand_in.context = me.context
                self.errands.append((program_side.set_context, (self, me.context)))
            if stand_in.due:
                self.errands.append((program_side.run_after_call, (self, stand_in.due[:])))
                stand_in.due.clear()

    def reduce_special(self, value: object) -> Reduced | None:
        if isinstance(value, Place):
            return Place, (value.space, value.address, value.pointer, value.region)
        if type(value) is memoryview:
            return self.memory.reduce_view(value)
        if type(value) is np.ndarray:
            return self.memory.reduce_array(value)
        if type(value) is SparseMemory:
            return self.memory.reduce_device_memory(value)
        return None


def own_thread(client: Client) -> HostThread:
    return client.serving[get_ident()].me


def stack_id(client: Client, frames: list[FrameRow]) -> int:
    return client.process.cluster.recording.stack([(str(file), int(line), str(name)) for file, line, name in frames])


def add_entry(client: Client, entry: Entry) -> int:
    client.entries.append(entry)
    return len(client.entries) - 1


def find_entry(client: Client, origin: tuple[str, str, int]) -> int | None:
    """Return the number for an entry that a module of npudbg makes when it is imported, or None if it does not."""
    module, name, index = origin
    if module.startswith("npudbg."):
        import_module(module)
    with suppress(LookupError):
        return add_entry(client, DECLARED[module, name][index])
    return None


def add_operator(client: Client, operator: Operator) -> None:
    client.operators[operator.names[0]] = operator


def kernel_of_client(client: Client, proxy: object, fields: dict[str, Any]) -> Foreign:
    """Return a kernel whose facts are here, and whose code runs in the client."""
    return client.kernels.setdefault(proxy, Foreign(partial(client.call, program_side.run_kernel, proxy), **fields))


def set_folder(client: Client, folder: str) -> None:
    client.folder = os.fspath(folder)


def add_faults(client: Client, faults: list[Any]) -> None:
    client.guard.faults += faults
    if before_runtime := client.process.cluster.gate.before_runtime:
        before_runtime()


def has_printed(client: Client) -> None:
    client.printed.record()


def has_waited_or_written(client: Client) -> None:
    """A thread has waited or written in the program's code, so it may have woken a thread that is away."""
    threads.may_have_woken_others(own_thread(client))


def thread_died(client: Client, exception: str) -> None:
    client.process.cluster.recording.meta("thread_exception", exception)


def begin_to_leave(client: Client, exception: str | None, frames: list[FrameRow]) -> None:
    client.is_leaving = True
    if exception:
        client.exception = exception
        client.last_stack_id = stack_id(client, frames)


def leave(client: Client) -> None:
    wait_for_own_work(own_thread(client), client.last_stack_id)
