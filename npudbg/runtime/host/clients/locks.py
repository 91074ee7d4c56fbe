"""A client's locks in virtual time.

The plain lock inside each stays in charge of who holds it. Taking and releasing a free lock only leaves an errand for
the next message, by which the engine orders the threads. Only a wait, and the release that ends one, are round trips.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from npudbg._core.clocks import Clock
from npudbg._core.locks import Lock, deadline
from npudbg.runtime.host import threads
from npudbg.runtime.host.clients import messages
from npudbg.runtime.host.program_shape import lock_orders_threads
from npudbg.runtime.state.process import HostThread
from npudbg.runtime.state.remote import in_engine

if TYPE_CHECKING:
    from npudbg.runtime.host.clients.link import Caller, Link

# The engine's side.


@dataclass(eq=False)
class Twin:
    """What the engine knows of a client's lock."""

    seen: Clock | None = None
    owner_id: int = -1


class _Twins(dict[int, Twin]):
    """The twins of a process's locks, by number."""

    def __missing__(self, number: int) -> Twin:
        twin = self[number] = Twin()
        return twin


class _Roused(set[HostThread]):
    """The threads whose lock has been released since they last tried it."""


def _learn(me: HostThread, number: int, takes: bool) -> None:
    twin = me.process.part(_Twins)[number]
    me.learn(twin.seen)
    if takes:
        twin.owner_id = me.id


def _teach(me: HostThread, number: int) -> None:
    if me.seen is not None:
        twin = me.process.part(_Twins)[number]
        twin.seen = me.seen.joined(twin.seen)


def _forget(me: HostThread, numbers: list[int]) -> None:
    for number in numbers:
        me.process.part(_Twins).pop(number, None)


def rouse(waiter: HostThread) -> None:
    waiter.process.part(_Roused).add(waiter)
    if isinstance(waiter.waits_for, Twin):
        waiter.wake_now()


@in_engine
def _rouse_all(me: HostThread, waiters: list[HostThread]) -> None:
    for waiter in waiters:
        rouse(waiter)


@in_engine
def _wait(me: HostThread, number: int, timeout_s: float, deadline_ns: int | None) -> int | None:
    """Wait for a release. Return the deadline for the next wait, or None if it has passed."""
    roused = me.process.part(_Roused)
    with threads.inside(me):
        if deadline_ns is None:
            deadline_ns = -1 if timeout_s < 0 else deadline(me, timeout_s)
        twin = me.process.part(_Twins)[number]
        was_woken = me in roused or me.cluster.gate.wait(me, twin, deadline_ns, paced=True)
        roused.discard(me)
    return deadline_ns if was_woken else None


# The client's side.


class _Known:
    """What a client keeps with a lock that its threads have used."""

    def __init__(self, locks: ClientLocks) -> None:
        self.locks = locks
        self.number = next(locks.numbers)
        self.waiters: list[Caller] = []
        self.only_guards_output = False

    def __del__(self) -> None:
        self.locks.dead.append(self.number)


class ClientLocks:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.numbers = count()
        self.dead: list[int] = []

    def _known(self, lock: Lock) -> _Known:
        known: _Known | None = lock.in_client
        if known is None or known.locks is not self:  # It may be a parent process's.
            known = lock.in_client = _Known(self)
        return known

    def _ordered_caller(self) -> Caller | None:
        """Return the calling thread, if there is another to order it with."""
        caller = self._link.caller() if self._link.is_threaded else None
        if caller and self.dead:
            dead = self.dead
            self.dead = []
            self._link.tell(caller, _forget, dead)
        return caller

    def observe(self, lock: Lock) -> None:
        if caller := self._ordered_caller():
            self._link.tell(caller, _learn, self._known(lock).number, False)

    def publish(self, lock: Lock) -> None:
        if caller := self._ordered_caller():
            self._link.tell(caller, _teach, self._known(lock).number)

    def _wait_for(self, lock: Lock, caller: Caller, timeout_s: float) -> bool:
        known = self._known(lock)
        known.waiters.append(caller)
        try:
            deadline_ns = None
            while not lock.plain.acquire(False):
                deadline_ns = _wait(caller.me, known.number, timeout_s, deadline_ns)
                if deadline_ns is None:
                    return False
            return True
        finally:
            known.waiters.remove(caller)

    def acquire(self, lock: Lock, blocking: bool, timeout_s: float) -> bool:
        if not blocking or (timeout_s < 0 and timeout_s != -1):
            got = lock.plain.acquire(blocking, timeout_s)
        elif lock.plain.acquire(False):
            got = True
        elif caller := self._link.caller():
            got = self._wait_for(lock, caller, timeout_s)
        else:
            got = lock.plain.acquire(True, timeout_s)
        if got and (caller := self._ordered_caller()):
            known = self._known(lock)
            known.only_guards_output = not lock_orders_threads()
            if not known.only_guards_output:
                self._link.tell(caller, _learn, known.number, True)
        return got

    def release(self, lock: Lock) -> None:
        known = self._known(lock) if self._link.is_threaded or lock.in_client else None
        if known and not known.only_guards_output:
            self.publish(lock)
        lock.plain.release()
        if known is None or not known.waiters:
            return
        if caller := self._link.caller():
            _rouse_all(caller.me, [waiter.me for waiter in known.waiters])
        else:
            for waiter in known.waiters[:]:
                self._link.notify(messages.Rouse(waiter.native_id))
