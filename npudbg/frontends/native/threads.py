"""A native program's threads in virtual time, and the objects at which they wait for each other.

c/threads.c and c/locks.c lead here. Each object is known by its address, and stands on the locks that Python's own
threads use.
"""

import threading
from _thread import get_ident
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from npudbg._core.locks import Lock
from npudbg.frontends.native import program
from npudbg.runtime.host import standard_library, threads
from npudbg.runtime.host.entries import stack_here
from npudbg.runtime.host.threads import calling_thread
from npudbg.runtime.state.process import HostThread, NativeWait
from npudbg.runtime.state.remote import in_engine

_MOST_OBJECTS = 100_000


_tokens = count(1)
_starting: dict[int, HostThread] = {}
_by_ident: dict[int, HostThread] = {}
"""The threads that have not been joined, by their `pthread_t`."""
_orders: dict[int, Lock] = {}
"""A lock for each mutex or its kin. It is never taken, and only carries what those who released that had seen."""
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


@in_engine
def _set_wait(me: HostThread, stack_id: int | None, noun: str, holder_id: int) -> None:
    holder = next((thread for thread in me.process.threads.values() if thread.os_ids[1] == holder_id), None)
    me.native_wait = None if stack_id is None else NativeWait(stack_id, noun, holder)


@contextmanager
def _waiting(noun: str, holder_id: int = 0) -> Iterator[None]:
    """Keep where the thread waits and for what, in case that turns out to be a deadlock."""
    me = calling_thread()
    if me:
        _set_wait(me, stack_here(), noun, holder_id)
    yield
    if me:
        _set_wait(me, None, noun, 0)


def joins(ident: int) -> None:
    me = calling_thread()
    other = _by_ident.pop(ident, None)
    if me and other and other is not me:
        with _waiting("a thread"):
            threads.wait_for_end(me, other)


def yields() -> None:
    threads.give_way()


def sleeps(seconds: float) -> bool:
    """Sleep in virtual time, and return whether the caller is a thread that can. Any native sleep may be a poll."""
    me = calling_thread()
    if me:
        standard_library.sleep_as(me, seconds, lambda: True)
    return me is not None


def _order_at(address: int) -> Lock:
    found = _orders.get(address)
    if found is None:
        if len(_orders) >= _MOST_OBJECTS:
            for oldest in list(_orders)[: _MOST_OBJECTS // 2]:
                del _orders[oldest]
        found = _orders[address] = Lock()
    return found


def acquired(address: int) -> None:
    _order_at(address).observe()


def releases(address: int) -> None:
    _order_at(address).publish()


def _taken_lock() -> Lock:
    lock = Lock()
    lock.acquire()
    return lock


def queues(address: int) -> None:
    lock = _queued[get_ident()] = _taken_lock()
    _queues.setdefault(address, deque()).append(lock)


def _wait(lock: Lock, noun: str, seconds: float, holder: int = 0) -> bool:
    with _waiting(noun, holder):
        return lock.acquire(True, min(seconds, threading.TIMEOUT_MAX))


def parks(address: int, noun: str, seconds: float, holder: int) -> bool:
    """Wait until woken, for that long at most, or for ever if it is -1. Return whether the thread was woken.

    `holder` is the system's id for the thread that holds the object, or 0.
    """
    lock = _queued.pop(get_ident())
    if _wait(lock, noun, seconds, holder):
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
        _wait(lock, "a barrier", -1)
        return False
    for other in _barriers.pop(address):
        other.release()
    return True
