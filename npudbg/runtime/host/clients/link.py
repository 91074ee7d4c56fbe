"""A client's way to the engine. It takes the gate's place in the client, and sends each call on."""

from __future__ import annotations

import dataclasses
import gc
import os
import socket
from _thread import get_native_id
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, cast

from npudbg._core import guard
from npudbg._core.calls import Entry
from npudbg._core.stacks import Stacks
from npudbg.errors import NpudbgError
from npudbg.kernels import registry
from npudbg.kernels.operator import Foreign
from npudbg.runtime.host.clients import client as engine_side
from npudbg.runtime.host.clients import messages
from npudbg.runtime.host.clients.channel import Channel, Gone
from npudbg.runtime.host.clients.client_memory import pageable_place
from npudbg.runtime.host.clients.locks import ClientLocks
from npudbg.runtime.host.clients.output import Tee
from npudbg.runtime.host.clients.packing import Reduced
from npudbg.runtime.host.clients.peer import Peer
from npudbg.runtime.host.clients.program_side import ProgramMemory
from npudbg.runtime.host.process_table import own_waits_and_writes
from npudbg.runtime.host.threads import start_unseen
from npudbg.runtime.state.host_memory import Place
from npudbg.runtime.state.process import HostThread, Process
from npudbg.runtime.state.remote import Kept, Remote, is_remote, stays_here
from npudbg.trace.recording import FrameRow

_MOST_ERRANDS = 1000
_PLAIN_TYPES = (int, float, str, bool, type(None))


class Caller:
    """A thread of the client that takes part. `depth` counts the requests that it is inside."""

    me: HostThread

    def __init__(self, descriptor: int) -> None:
        self.channel = Channel(descriptor)
        self.native_id = get_native_id()
        self.depth = 0
        self.due: list[Callable[[], object]] = []
        """The program's code that runs once the current call has returned."""
        self.signals: list[Callable[[], object]] = []
        self.context: object = None
        """A proxy of its current context, which the engine keeps up to date."""
        self.waits_and_writes = 0, b""
        """How often the thread had blocked and written when it last went back to the program's code."""


class _ClientStacks:
    """Gives the engine's id of the caller's stack. A thread that takes no part must not come to, so it has none."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.own = Stacks(self._resolve)

    def _resolve(self, frames: list[FrameRow]) -> int:
        return int(self._link.call(engine_side.stack_id, self._link, frames))

    def capture(self) -> int:
        return self.own.capture() if get_native_id() in self._link.callers else self._link.no_stack


class Link(Peer):
    def __init__(self, connection: socket.socket, descriptors: list[int]) -> None:
        super().__init__()
        service, first, output_file, pinned_file, *device_files = descriptors
        self._connection = connection
        self.memory = ProgramMemory(pinned_file, device_files)
        self._tee = Tee(output_file)
        self.locks = ClientLocks(self)
        self.stacks = _ClientStacks(self)
        self.callers: dict[int, Caller] = {}
        """The threads that take part, by the system's id for each."""
        self.is_threaded = False
        self.is_guarded = False
        """Whether some pages of pinned memory may have a guard."""
        self._entries: dict[Entry, int] = {}
        self._operators_sent = 0
        self._folder: str | None = None
        self._is_gc_paused = False
        self._service = Channel(service)
        self._service_id: int | None = None
        start_unseen(self._serve)
        self._enrol(first)
        self.no_stack: int = self.call(engine_side.stack_id, self, [])

    @cached_property
    def process(self) -> Process:
        process: Process = self.current().process
        return process

    def notify(self, notice: messages.Notice, *descriptors: int) -> None:
        with suppress(OSError):  # The engine has gone, and this process is about to follow it.
            messages.send(self._connection, notice, descriptors)

    def leave_to_parent(self) -> None:
        """Close a forked process's copies of the sockets, so that the engine sees when their owner ends."""
        self._connection.close()
        for channel in (self._service, *(caller.channel for caller in self.callers.values())):
            channel.close()
        self.callers.clear()
        guard.release(0, 1 << 62)

    def _serve(self) -> None:
        """Answer what the engine asks while none of this process's threads is the one that it runs for."""
        self._service_id = get_native_id()
        with suppress(Gone):
            while True:
                self.answer(self._service, self._service.receive())

    # Threads.

    def _enrol(self, descriptor: int) -> Caller:
        caller = self.callers[get_native_id()] = Caller(descriptor)
        caller.me = self._request(caller, engine_side.own_thread, (self,))
        return caller

    def attach(self, me: HostThread | None) -> Caller:
        """Make the calling thread take part, as this host thread or as a new one. It waits for its first turn."""
        self.is_threaded = True
        ours, theirs = socket.socketpair()
        with theirs:
            self.notify(messages.this_thread(cast(Remote, me)._number if me else None), theirs.fileno())
        return self._enrol(ours.detach())

    def detach(self) -> None:
        self.callers.pop(get_native_id()).channel.close()

    def caller(self) -> Caller | None:
        """Return the calling thread, if it takes part and is running the program's own code."""
        caller = self.callers.get(get_native_id())
        return None if caller is None or caller.depth else caller

    def _any_caller(self) -> Caller:
        caller = self.callers.get(get_native_id())
        if caller is None and get_native_id() == self._service_id:
            raise NpudbgError("Code that runs as a task on the device cannot call the runtime.")
        return caller or self.attach(None)

    def current(self, adopt: bool = True) -> Any:
        caller = self._any_caller() if adopt else self.callers.get(get_native_id())
        return caller and caller.me

    @contextmanager
    def holding_turn(self) -> Iterator[None]:
        """Count the block as the inside of a call, so that its waits are plain ones."""
        caller = self._any_caller()
        caller.depth += 1
        try:
            yield
        finally:
            caller.depth -= 1

    def note_wait(self, begins: bool) -> None:
        self.notify(messages.Waits(get_native_id(), begins))

    def current_context(self) -> object:
        return self._any_caller().context

    def on_signal(self, handler: Callable[[], object]) -> None:
        """Run a signal's handler: now, or if the thread is in a call, once the engine has made that safe."""
        caller = self.callers.get(get_native_id())
        if caller and caller.depth:
            caller.signals.append(handler)
            self.notify(messages.Interrupt(caller.native_id))
        else:
            handler()

    # Requests.

    def tell(self, caller: Caller, function: Callable[..., object], *arguments: object) -> None:
        """Have the engine run `function(thread, *arguments)` before this process's next call."""
        self._report_faults()
        self.errands.append((function, (caller.me, *arguments)))
        if len(self.errands) > _MOST_ERRANDS:
            self.call(bool)

    def _report_faults(self) -> None:
        if self.is_guarded and (faults := guard.take_faults()):
            self.errands.append((engine_side.add_faults, (self, faults)))

    def _request(self, caller: Caller, function: object, arguments: tuple[object, ...]) -> Any:
        if gc.isenabled():  # A finaliser that called the runtime would cut into the exchange.
            gc.disable()
            self._is_gc_paused = True
        if not caller.depth:
            self._report_faults()
            if self._tee.has_news:
                self._tee.has_news = False
                self.errands.append((engine_side.has_printed, (self,)))
            if own_waits_and_writes() != caller.waits_and_writes:
                self.errands.append((engine_side.has_waited_or_written, (self,)))
        caller.depth += 1
        try:
            return self.request(caller.channel, function, arguments)
        finally:
            caller.depth -= 1
            if not caller.depth:
                caller.waits_and_writes = own_waits_and_writes()
                if self._is_gc_paused:
                    self._is_gc_paused = False
                    gc.enable()
                while caller.signals:
                    caller.signals.pop(0)()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if get_native_id() == self._service_id:
            return self.request(self._service, function, arguments)
        return self._request(self._any_caller(), function, arguments)

    def _introduce(self, entry: Entry) -> int:
        number = (
            self.call(engine_side.find_entry, self, entry.origin) if entry.origin and not entry.in_program else None
        )
        self._entries[entry] = self.call(engine_side.add_entry, self, entry) if number is None else number
        return self._entries[entry]

    def _send_operators(self) -> None:
        """Give the engine the program's own kernels. Their Python stays here, and lists instructions when asked."""
        for operator in registry.REGISTERED[self._operators_sent :]:
            tiling = operator.tiling and stays_here(operator.tiling)
            self.errands.append((engine_side.add_operator, (self, dataclasses.replace(operator, tiling=tiling))))
        self._operators_sent = len(registry.REGISTERED)

    def _report_folder(self) -> None:
        with suppress(OSError):
            if (folder := os.getcwd()) != self._folder:
                self._folder = folder
                self.errands.append((engine_side.set_folder, (self, folder)))

    def call_entry(self, entry: Entry, arguments: tuple[Any, ...]) -> Any:
        caller = self._any_caller()
        number = self._entries.get(entry)
        if number is None:
            number = self._introduce(entry)
        if len(registry.REGISTERED) != self._operators_sent:
            self._send_operators()
        if entry.cost != "launch":
            self._report_folder()
        # A callback must get the very objects that the program gave with it.
        takes_objects = "O" in (entry.signature or "")
        if entry.in_program or (takes_objects and ("feeds_callback" in vars(entry) or any(map(callable, arguments)))):
            arguments = tuple([one if type(one) in _PLAIN_TYPES else Kept(one) for one in arguments])
        try:
            return self._request(caller, number, (self.stacks.own.capture(), arguments))
        except NpudbgError as error:
            raise error.with_traceback(None) from error.__cause__  # The frames in between would tell the user nothing.
        finally:
            while caller.due:
                caller.due.pop(0)()

    def reduce_special(self, value: object) -> Reduced | None:
        if isinstance(value, Place):
            region = value.region
            if value.space != "pageable" or value.is_null or is_remote(region):
                return Place, (value.space, value.address, value.pointer, region)
            return pageable_place, (self, value.pointer, region and (region.pointer, region.size_bytes))
        if type(value) is Foreign:
            fields = {
                field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.name != "run"
            }
            return engine_side.kernel_of_client, (self, Kept(value), fields)
        if type(value) is memoryview:
            return memoryview, (value.tobytes(),)
        return None
