"""A stand-in for `threading.Lock` whose waits hand the turn over. The rest of `threading` builds on it."""

from libc.math cimport ceil
from libc.stdint cimport int64_t

from npudbg._core.clocks cimport Clock
from npudbg._core.host cimport Host, Thread

from _thread import allocate_lock

from npudbg._core.calls import active_gate, active_link
from npudbg._core.host import Closed


def deadline(Thread me not None, seconds):
    """Return the thread's clock after that many seconds, kept within 64 bits."""
    return me.clock_ns + <int64_t>ceil(min(seconds * 1e9, 1e18))


cdef class Lock:
    """A lock that orders host threads. Outside a simulation it is the plain lock that it wraps.

    Whoever takes it learns what those who released it had seen. That does not hold where it only guards
    logging or printing. `owner_id` is the host thread that took it last. In a client, the link to the engine
    does all that, and keeps what it needs in `in_client`.
    """

    cdef readonly int64_t owner_id
    cdef Clock seen
    cdef object seen_in
    cdef bint only_guards_output

    cdef public object in_client
    cdef readonly object plain
    cdef list waiters
    cdef object __weakref__

    def __cinit__(self):
        self.plain = allocate_lock()
        self.waiters = []

    cdef Thread _caller(self):
        cdef Host host = active_gate()
        cdef Thread me = None if host is None else host.current(False)
        if me is None:
            return None
        if self.seen_in is not host.token:
            self.seen = None
            self.seen_in = host.token
        if host.before_runtime is not None and not me.depth and host.holder is me:
            me.depth += 1
            try:
                host.before_runtime()  # What it has touched is judged by what it knew until now.
            finally:
                me.depth -= 1
        return me

    def observe(self):
        """Learn what taking the lock would teach."""
        if (link := active_link()) is not None:
            link.locks.observe(self)
            return
        cdef Thread me = self._caller()
        if me is not None:
            me.learn(self.seen)

    def publish(self):
        """Teach later takers what releasing the lock would."""
        if (link := active_link()) is not None:
            link.locks.publish(self)
            return
        cdef Thread me = self._caller()
        if me is not None and me.seen is not None:
            self.seen = me.seen.joined(self.seen)

    def acquire(self, blocking=True, timeout=-1):
        if (link := active_link()) is not None:
            return link.locks.acquire(self, blocking, timeout)
        cdef Thread me = self._caller()
        if not self._acquire(blocking, timeout):
            return False
        self.owner_id = -1 if me is None else me.id
        self.only_guards_output = False
        if me is not None and me.seen is not None and len(me.host.threads) > 1:
            self.only_guards_output = not me.host.lock_orders_threads()
        if me is not None and not self.only_guards_output:
            me.learn(self.seen)
        return True

    cdef bint _acquire(self, blocking, timeout) except -1:
        if not blocking or (timeout < 0 and timeout != -1):
            return self.plain.acquire(blocking, timeout)
        if self.plain.acquire(False):
            return True
        cdef Host host = active_gate()
        cdef Thread me = None if host is None else host.current(False)
        if me is None or me.depth:
            return self.plain.acquire(True, timeout)
        try:
            return self._wait(host, me, timeout)
        except Closed:
            return self.plain.acquire(True, timeout)

    cdef bint _wait(self, Host host, Thread me, double timeout) except -1:
        host.enter(me, 0)
        self.waiters.append(me)
        cdef bint got = False
        try:
            limit = -1 if timeout < 0 else deadline(me, timeout)
            while not (got := self.plain.acquire(False)) and host.wait(me, self, limit, True):
                pass
        finally:
            self.waiters.remove(me)
            try:
                host.leave(me)
            except BaseException:
                if got:
                    self.release()
                raise
        return got

    def release(self):
        if (link := active_link()) is not None:
            link.locks.release(self)
            return
        cdef Thread me = self._caller()
        if me is not None and me.seen is not None and not self.only_guards_output:
            self.seen = me.seen.joined(self.seen)
        self.plain.release()
        for waiter in self.waiters:
            waiter.wake_now()

    def locked(self):
        return self.plain.locked()

    def __enter__(self):
        return self.acquire()

    def __exit__(self, *_):
        self.release()

    def _at_fork_reinit(self):
        self.plain = allocate_lock()
        self.waiters = []
