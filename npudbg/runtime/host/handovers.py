"""Orders threads that hand over through pipes, sockets, asyncio or multiprocessing, as a lock would.

Each channel has a lock that is never taken. A sender publishes on it what it knows to be over, and a receiver
learns that. Once a run has several processes, a receiver learns what any thread knows, and after a send the engine
waits for those whom it may have woken.
"""

import os
import stat
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

from npudbg._core.calls import active_link
from npudbg._core.locks import Lock
from npudbg.runtime.host.replacing import Replacement
from npudbg.runtime.host.threads import calling_thread, give_way, learn_from_all, may_have_woken_others
from npudbg.runtime.state.process import HostThread

_MOST_CHANNELS = 4096
_ANY_SOCKET = "a socket whose other end is unknown"
_STORE_SENDERS = ("set", "add", "append", "compare_set", "multi_set", "queue_push")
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


_NO_CHANNELS = _Channels()


def _remember(table: dict[Any, Any], key: Hashable, value: object) -> None:
    if len(table) >= _MOST_CHANNELS:
        del table[next(iter(table))]
    table[key] = value


def _tell_the_job(function: Callable[[HostThread], None], key_of: KeyOf, subject: object) -> bool:
    """If the run has several processes, have the engine run the function for the caller, and return True.

    The other end may then be in any process, so no channel is told from another.
    """
    link = active_link()
    me = calling_thread()
    if me is None or not (link or me.cluster.gate.is_shared):
        return False
    with suppress(OSError, TypeError, ValueError, OverflowError):  # The call itself will say what is wrong.
        if key_of(_NO_CHANNELS, subject) is None:
            return True
    if link:
        link.tell(link.caller(), function)
    else:
        function(me)
    return True


def _publish(key_of: KeyOf, subject: object) -> None:
    if _tell_the_job(may_have_woken_others, key_of, subject):
        return
    me = calling_thread()
    if me and me.seen is not None and len(me.cluster.threads) > 1:
        channels = me.process.part(_Channels)
        with suppress(OSError, TypeError, ValueError, OverflowError):
            key = key_of(channels, subject)
            if key is not None:
                if key not in channels.locks:
                    _remember(channels.locks, key, Lock())
                channels.locks[key].publish()


def _observe(key_of: KeyOf, subject: object) -> None:
    if _tell_the_job(learn_from_all, key_of, subject):
        return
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


def _polling(
    plain: Callable[..., Any],
    has_found: Callable[[Any], object] = bool,
    learn: Callable[[HostThread], None] = learn_from_all,
) -> Callable[..., Any]:
    """Wrap a function that asks whether another process has acted, so that asking in vain lets that one run."""

    @wraps(plain)
    def poll(*arguments: object, **keywords: object) -> Any:
        result = plain(*arguments, **keywords)
        if _tell_the_job(learn, _anything, None) and not has_found(result):
            give_way()
        return result

    return poll


def _waiting(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a wait for another process that looks, from outside, like one for a thread of the caller's own."""

    def note(me: HostThread, begins: bool) -> None:
        if link := active_link():
            link.note_wait(begins)
        else:
            me.waits_for_others = begins

    @wraps(plain)
    def wait(*arguments: object, **keywords: object) -> Any:
        me = calling_thread()
        if me is None:
            return plain(*arguments, **keywords)
        note(me, True)
        try:
            return plain(*arguments, **keywords)
        finally:
            note(me, False)

    return wait


def _learn_if_sharing(me: HostThread) -> None:
    """After a collective of the host. It may order the use of shared memory, and must not hide other races."""
    may_have_woken_others(me)
    if me.process.shares_memory:
        learn_from_all(me)


def _anything(channels: _Channels, subject: object) -> Hashable:
    return "another process"


def _both_ways(owner: object, senders: str, receivers: str, key_of: KeyOf) -> list[Replacement]:
    found: list[Replacement] = [(owner, name, _sending(getattr(owner, name), key_of)) for name in senders.split()]
    return found + [(owner, name, _receiving(getattr(owner, name), key_of)) for name in receivers.split()]


def _in_os(module: ModuleType) -> list[Replacement]:
    waitpid = module, "waitpid", _polling(module.waitpid, lambda found: found[0])
    return [waitpid, *_both_ways(module, "write writev", "read readv", _Channels.of_descriptor)]


def _in_socket(module: ModuleType) -> list[Replacement]:
    plain_pair = module.socketpair

    @wraps(plain_pair)
    def socketpair(*arguments: object, **keywords: object) -> Any:
        ends = plain_pair(*arguments, **keywords)
        if not active_link() and (me := calling_thread()):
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
    poll = module.Connection, "_poll", _polling(module.Connection._poll)
    return [poll, *_both_ways(module.Connection, "_send", "_recv", _Channels.of_connection)]


def _in_semaphores(module: ModuleType) -> list[Replacement]:
    """Cover multiprocessing's locks and semaphores, on which its events, conditions and barriers are built."""
    semaphore_type = module._multiprocessing.SemLock
    acquire = _polling(_receiving(_waiting(semaphore_type.acquire), _Channels.of_semaphore))
    release = _sending(semaphore_type.release, _Channels.of_semaphore)

    def make_methods(self: Any) -> None:
        self.acquire = acquire.__get__(self._semlock)
        self.release = release.__get__(self._semlock)

    return [
        (module.SemLock, "_make_methods", make_methods),
        (module.SemLock, "__enter__", lambda self: acquire(self._semlock)),
        (module.SemLock, "__exit__", lambda self, *_: release(self._semlock)),
    ]


def _in_torch_distributed(module: ModuleType) -> list[Replacement]:
    """Cover the stores, and the waits for gloo's collectives."""
    if not module.is_available():
        return []
    store = module.Store
    senders = [name for name in _STORE_SENDERS if hasattr(store, name)]
    found = _both_ways(store, " ".join(senders), "get multi_get wait", _anything)
    found.append((store, "check", _polling(store.check)))
    found.append((module.Work, "is_completed", _polling(module.Work.is_completed, learn=_learn_if_sharing)))
    found.append((module.Work, "wait", _polling(_waiting(module.Work.wait), learn=_learn_if_sharing)))
    return found


BY_MODULE: dict[str, Callable[[ModuleType], list[Replacement]]] = {
    "os": _in_os,
    "socket": _in_socket,
    "torch.distributed": _in_torch_distributed,
    "asyncio.base_events": _in_asyncio,
    "multiprocessing.connection": _in_connections,
    "multiprocessing.synchronize": _in_semaphores,
}
