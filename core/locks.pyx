"""A stand-in for `threading.Lock` whose waits hand the turn over. The rest of `threading` builds on it."""

from libc.math cimport ceil
from libc.stdint cimport int64_t

from npudbg._core.host cimport Host, Thread

from _thread import allocate_lock

from npudbg._core.calls import active_gate
from npudbg._core.host import Closed


def deadline(Thread me not None, seconds):
    """The thread's clock after that many seconds, kept within 64 bits."""
    return me.clock_ns + <int64_t>ceil(min(seconds * 1e9, 1e18))


cdef class Lock:
    """Outside a simulation it is the plain lock that it wraps."""

    cdef object plain
    cdef list waiters
    cdef object __weakref__

    def __cinit__(self):
        self.plain = allocate_lock()
        self.waiters = []

    def acquire(self, blocking=True, timeout=-1):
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
