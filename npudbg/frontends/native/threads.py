"""A native program's threads in virtual time, and the objects at which they wait for each other.

c/threads.c and c/locks.c lead here. Each object is known by its address, and stands on the locks that Python's own
threads use.
"""

import threading
from _thread import get_ident
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from npudbg._core.locks import Lock
from npudbg.frontends.native import program
from npudbg.runtime.host import standard_library, threads
from npudbg.runtime.host.entries import stack_here
from npudbg.runtime.host.threads import calling_thread
from npudbg.runtime.state.process import HostThread, NativeWait

_MOST_OBJECTS = 100_000


@dataclass
class _Object:
    """A mutex or its kin. `order` is never taken: it only carries what those who released the object had seen."""

    order: Lock = field(default_factory=Lock)
    holder: HostThread | None = None


_tokens = count(1)
_starting: dict[int, HostThread] = {}
_by_ident: dict[int, HostThread] = {}
"""The threads that have not been joined, by their `pthread_t`."""
_objects: dict[int, _Object] = {}
_queues: dict[int, deque[Lock]] = {}
"""The threads that wait at each address. Each waits for a lock of its own, which the one who wakes it releases."""
_queued: dict[int, Lock] = {}
_barriers: dict[int, list[Lock]] = {}


def starts() -> int:
    """Make ready for a thread that the caller is about to create. Return its token, or 0 if it cannot take part."""
    program.switches.has_threads = True
    me = calling_thread()
    if me is None:
        return 0
    token = next(_tokens)
    _starting[token] = threads.new_child(me, f"thread {token}")
    return token


def started(token: int, ident: int) -> None:
    """Note the new thread's `pthread_t`, which is 0 if it could not be created."""
    child = _starting.get(token)
    if child and ident:
        _by_ident[ident] = child
        child.os_ids = ident, child.os_ids[1]
    elif child:
        child.cluster.gate.finish(_starting.pop(token))


def begins(token: int) -> None:
    me = _by_ident[get_ident()] = _starting[token]
    threads.begin_as(me)
    del _starting[token]


def ends() -> None:
    if me := calling_thread():
        threads.end_as(me)


def _note_wait(me: HostThread | None, noun: str | None, holder: HostThread | None = None) -> None:
    """Keep where the thread waits and for what, in case that turns out to be a deadlock. None ends the wait."""
    if me:
        me.native_wait = None if noun is None else NativeWait(stack_here(), noun, holder)


def joins(ident: int) -> None:
    me = calling_thread()
    other = _by_ident.pop(ident, None)
    if me and other and other is not me:
        _note_wait(me, "a thread")
        threads.wait_for_end(me, other)
        _note_wait(me, None)


def yields() -> None:
    threads.give_way()


def sleeps(seconds: float) -> bool:
    """Sleep in virtual time, and return whether the caller is a thread that can. Any native sleep may be a poll."""
    me = calling_thread()
    if me:
        standard_library.sleep_as(me, seconds, lambda: True)
    return me is not None


def _object_at(address: int) -> _Object:
    found = _objects.get(address)
    if found is None:
        if len(_objects) >= _MOST_OBJECTS:
            for oldest in list(_objects)[: _MOST_OBJECTS // 2]:
                del _objects[oldest]
        found = _objects[address] = _Object()
    return found


def acquired(address: int) -> None:
    found = _object_at(address)
    found.order.observe()
    found.holder = calling_thread()


def releases(address: int) -> None:
    found = _object_at(address)
    found.order.publish()
    found.holder = None


def _taken_lock() -> Lock:
    lock = Lock()
    lock.acquire()
    return lock


def queues(address: int) -> None:
    lock = _queued[get_ident()] = _taken_lock()
    _queues.setdefault(address, deque()).append(lock)


def _wait(lock: Lock, address: int, noun: str, seconds: float) -> bool:
    me = calling_thread()
    _note_wait(me, noun, _object_at(address).holder if noun == "a mutex" else None)
    was_woken = lock.acquire(True, min(seconds, threading.TIMEOUT_MAX))
    _note_wait(me, None)
    return was_woken


def parks(address: int, noun: str, seconds: float) -> bool:
    """Wait until woken, for that long at most, or for ever if it is -1. Return whether the thread was woken."""
    lock = _queued.pop(get_ident())
    if _wait(lock, address, noun, seconds):
        return True
    try:
        _queues[address].remove(lock)
    except (KeyError, ValueError):
        return True  # The wake came just after the timeout.
    return False


def wakes(address: int, most: int) -> None:
    queue = _queues.get(address)
    while queue and most:
        queue.popleft().release()
        most -= 1


def arrives(address: int, parties: int) -> bool:
    """Wait at a barrier for the other threads. Return whether this one was the last."""
    lock = _taken_lock()
    waiting = _barriers.setdefault(address, [])
    waiting.append(lock)
    if len(waiting) < parties:
        _wait(lock, address, "a barrier", -1)
        return False
    for other in _barriers.pop(address):
        other.release()
    return True
