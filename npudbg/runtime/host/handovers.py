"""Orders threads that hand over through pipes, sockets, asyncio or multiprocessing, as a lock would.

Each channel has a lock that is never taken. A sender publishes on it what it knows to be over, and a receiver
learns that.
"""

import os
import stat
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

from npudbg._core.locks import Lock
from npudbg.runtime.host.replacing import Replacement
from npudbg.runtime.host.threads import calling_thread

_MOST_CHANNELS = 4096
_ANY_SOCKET = "a socket whose other end is unknown"
KeyOf = Callable[["_Channels", Any], Hashable | None]
"""Gives the key of the channel that a call's first argument stands for, or None if that is no channel."""


class _Channels:
    """The channels of a process on which a thread has sent something."""

    def __init__(self) -> None:
        self.locks: dict[Hashable, Lock] = {}
        self.pairs: dict[int, int] = {}
        """For the inode of each end of a socket pair, that of its first end."""

    def of_descriptor(self, descriptor: int) -> Hashable | None:
        status = os.fstat(descriptor)
        if stat.S_ISSOCK(status.st_mode):
            return self.pairs.get(status.st_ino, _ANY_SOCKET)
        return status.st_ino if stat.S_ISFIFO(status.st_mode) else None

    def of_connection(self, connection: Any) -> Hashable | None:
        return self.of_descriptor(connection.fileno())

    def of_socket(self, socket: Any) -> Hashable | None:
        if socket.type.name == "SOCK_STREAM" and socket.family.name in ("AF_INET", "AF_INET6"):
            return frozenset((socket.getsockname()[1], socket.getpeername()[1]))
        return self.of_connection(socket)

    def of_semaphore(self, semaphore: Any) -> Hashable | None:
        return "semaphore", semaphore.handle


def _remember(table: dict[Any, Any], key: Hashable, value: object) -> None:
    if len(table) >= _MOST_CHANNELS:
        del table[next(iter(table))]
    table[key] = value


def _publish(key_of: KeyOf, subject: object) -> None:
    me = calling_thread()
    if me and me.seen is not None and len(me.cluster.threads) > 1:
        channels = me.process.part(_Channels)
        with suppress(OSError, TypeError, ValueError, OverflowError):  # The call itself will say what is wrong.
            key = key_of(channels, subject)
            if key is not None:
                if key not in channels.locks:
                    _remember(channels.locks, key, Lock())
                channels.locks[key].publish()


def _observe(key_of: KeyOf, subject: object) -> None:
    me = calling_thread()
    if me and (channels := me.process.part(_Channels)).locks:
        with suppress(OSError, ValueError):
            if lock := channels.locks.get(key_of(channels, subject)):
                lock.observe()


def _sending(plain: Callable[..., Any], key_of: KeyOf) -> Callable[..., Any]:
    @wraps(plain)
    def send(subject: object, /, *arguments: object, **keywords: object) -> Any:
        _publish(key_of, subject)
        return plain(subject, *arguments, **keywords)

    return send


def _receiving(plain: Callable[..., Any], key_of: KeyOf) -> Callable[..., Any]:
    @wraps(plain)
    def receive(subject: object, /, *arguments: object, **keywords: object) -> Any:
        result = plain(subject, *arguments, **keywords)
        _observe(key_of, subject)
        return result

    return receive


def _both_ways(owner: object, senders: str, receivers: str, key_of: KeyOf) -> list[Replacement]:
    found: list[Replacement] = [(owner, name, _sending(getattr(owner, name), key_of)) for name in senders.split()]
    return found + [(owner, name, _receiving(getattr(owner, name), key_of)) for name in receivers.split()]


def _in_os(module: ModuleType) -> list[Replacement]:
    return _both_ways(module, "write writev", "read readv", _Channels.of_descriptor)


def _in_socket(module: ModuleType) -> list[Replacement]:
    plain_pair = module.socketpair

    @wraps(plain_pair)
    def socketpair(*arguments: object, **keywords: object) -> Any:
        ends = plain_pair(*arguments, **keywords)
        if me := calling_thread():
            inodes = [os.fstat(end.fileno()).st_ino for end in ends]
            for inode in inodes:
                _remember(me.process.part(_Channels).pairs, inode, inodes[0])
        return ends

    receivers = "recv recv_into recvfrom recvfrom_into recvmsg recvmsg_into"
    methods = _both_ways(module.socket, "send sendall sendto sendmsg", receivers, _Channels.of_socket)
    return [(module, "socketpair", socketpair), *methods]


def _in_asyncio(module: ModuleType) -> list[Replacement]:
    plain = module.BaseEventLoop.call_soon_threadsafe

    @wraps(plain)
    def call_soon_threadsafe(loop: object, callback: Callable[..., object], *arguments: object, **keywords: Any) -> Any:
        lock = Lock()
        lock.publish()

        def ordered(*arguments: object) -> object:
            lock.observe()
            return callback(*arguments)

        return plain(loop, ordered, *arguments, **keywords)

    return [(module.BaseEventLoop, "call_soon_threadsafe", call_soon_threadsafe)]


def _in_connections(module: ModuleType) -> list[Replacement]:
    return _both_ways(module.Connection, "_send", "_recv", _Channels.of_connection)


def _in_semaphores(module: ModuleType) -> list[Replacement]:
    """Cover multiprocessing's locks and semaphores, on which its events, conditions and barriers are built."""
    semaphore_type = module._multiprocessing.SemLock
    acquire = _receiving(semaphore_type.acquire, _Channels.of_semaphore)
    release = _sending(semaphore_type.release, _Channels.of_semaphore)

    def make_methods(self: Any) -> None:
        self.acquire = acquire.__get__(self._semlock)
        self.release = release.__get__(self._semlock)

    return [
        (module.SemLock, "_make_methods", make_methods),
        (module.SemLock, "__enter__", lambda self: acquire(self._semlock)),
        (module.SemLock, "__exit__", lambda self, *_: release(self._semlock)),
    ]


BY_MODULE: dict[str, Callable[[ModuleType], list[Replacement]]] = {
    "os": _in_os,
    "socket": _in_socket,
    "asyncio.base_events": _in_asyncio,
    "multiprocessing.connection": _in_connections,
    "multiprocessing.synchronize": _in_semaphores,
}
