"""Listens to the run's socket, and keeps what has come until the door can act on it."""

import os
import select
import socket
import stat
from contextlib import suppress
from typing import NamedTuple

import msgspec

from npudbg.runtime.host import process_table
from npudbg.runtime.host.clients import locks, messages
from npudbg.runtime.host.clients.client import Client
from npudbg.runtime.host.clients.terminations import Terminations
from npudbg.runtime.host.run_folder import pid_behind
from npudbg.runtime.state.process import HostThread

_decode = msgspec.json.Decoder(messages.Notice).decode


class Arrival(NamedTuple):
    pid: int
    hello: messages.Hello

    @property
    def order(self) -> tuple[int, int, int]:
        status = process_table.status_of(self.pid)
        return -1 if self.hello.rank is None else self.hello.rank, status.start_ticks if status else 0, self.pid


class Connections:
    def __init__(self, listener: int) -> None:
        self._listener = socket.socket(fileno=listener)
        self._poller = select.poll()
        self._poller.register(listener, select.POLLIN)
        self._connections: dict[int, socket.socket] = {}
        self._pidfds: dict[Client, int] = {}
        self.arrivals: dict[socket.socket, Arrival] = {}
        self.new_threads: list[tuple[Client, messages.NewThread, int]] = []
        self.clients: dict[socket.socket, Client] = {}
        self.gone: dict[Client, int | None] = {}
        """The clients that have ended but are still in the state, each with its code as `subprocess` gives it."""
        self.terminations = Terminations()

    @property
    def are_open(self) -> bool:
        return bool(self._connections)

    def close_in_fork(self) -> None:
        for connection in (self._listener, *self._connections.values()):
            connection.close()

    def note_admitted(self, client: Client) -> None:
        self.clients[client.connection] = client
        with suppress(OSError, AttributeError):  # Older systems have no such descriptors.
            self._pidfds[client] = os.pidfd_open(client.pid)

    def add(self, connection: socket.socket) -> None:
        self._connections[connection.fileno()] = connection
        self._poller.register(connection, select.POLLIN)

    def hang_up(self, connection: socket.socket, why: str | None = None) -> None:
        """Stop listening to a process that has ended, or that has done what `why` says."""
        del self._connections[connection.fileno()]
        self._poller.unregister(connection)
        self.arrivals.pop(connection, None)
        if why:
            with suppress(OSError):
                connection.setblocking(False)
                messages.send(connection, messages.Refusal(f"This process {why}."))
        client = self.clients.pop(connection, None)
        if client and why:
            client.complaint = why
            client.process.cluster.tell(f"{client.process.title.capitalize()} {why}, so it is put out of the run.")
        if client:
            self.gone[client] = self._returncode_of(client)
        connection.close()

    def _returncode_of(self, client: Client) -> int | None:
        pidfd = self._pidfds.pop(client, None)
        status = process_table.wait_status_of(client.pid, pidfd)
        if pidfd is not None:
            os.close(pidfd)
        if client.reported_status is not None or status is None:
            return client.reported_status
        return os.waitstatus_to_exitcode(status)

    def _read(self, connection: socket.socket) -> None:
        packet, descriptors = messages.receive(connection)
        try:
            if packet:
                self._hear(connection, _decode(packet), descriptors)
            else:
                self.hang_up(connection)
        except (msgspec.DecodeError, LookupError, ValueError, RecursionError):
            self.hang_up(connection, "has sent something that is no message of npudbg")
        for descriptor in descriptors:
            os.close(descriptor)

    def _hear(self, connection: socket.socket, notice: messages.Notice, descriptors: list[int]) -> None:
        if isinstance(notice, messages.Hello):
            if connection in self.clients or not 0 <= (notice.rank or 0) < 1 << 31:
                raise ValueError
            if notice.version == messages.VERSION:
                self.arrivals[connection] = Arrival(pid_behind(connection), notice)
            else:
                self.hang_up(connection, f"has {notice.version[:80]}, but the run has {messages.VERSION}")
            return
        client = self.clients[connection]
        if isinstance(notice, messages.Exits):
            client.reported_status = notice.status % 256
        elif isinstance(notice, messages.Terminated):
            self.terminations.add(client)
        elif isinstance(notice, messages.NewThread):
            self._hear_of_thread(client, notice, descriptors)
        elif stand_in := client.stand_ins.get(notice.native_id):
            if isinstance(notice, messages.Interrupt):
                stand_in.interrupt()
            elif isinstance(notice, messages.Waits):
                stand_in.me.waits_for_others = notice.begins
            else:
                locks.rouse(stand_in.me)

    def _hear_of_thread(self, client: Client, thread: messages.NewThread, descriptors: list[int]) -> None:
        if not stat.S_ISSOCK(os.fstat(descriptors[0]).st_mode):
            raise ValueError
        if thread.proxy is None:
            self.new_threads.append((client, thread, descriptors.pop(0)))
            return
        me = client.exported[thread.proxy]
        if not isinstance(me, HostThread) or me.process is not client.process or me.for_program is not None:
            raise ValueError
        client.start_stand_in(me, thread, descriptors.pop(0))

    def listen(self, timeout_s: float) -> bool:
        """Read what has come, and return whether anything had."""
        events = self._poller.poll(timeout_s * 1000)
        for descriptor, _ in events:
            if descriptor in self._connections:
                self._read(self._connections[descriptor])
            else:
                self.add(self._listener.accept()[0])
        for connection, client in list(self.clients.items()):
            if client.complaint:
                self.hang_up(connection, client.complaint)
        return bool(events)
