cimport cython
from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport int64_t

from npudbg._core.clocks cimport Clock
from npudbg._core.engine cimport Engine, Task, Waiter

cpdef enum State:
    READY
    BLOCKED
    AWAY
    DONE

cdef class Host


cdef class Process:
    cdef public int64_t kernel_limit_ns
    cdef readonly list deferred


cdef class Thread(Waiter):
    cdef readonly int64_t id
    cdef readonly Process process
    cdef public int64_t clock_ns
    cdef public unsigned long ident
    cdef readonly State state
    cdef readonly object waits_for
    cdef readonly int depth
    cdef public object context, call
    cdef public list signals, for_program
    cdef public bint adopted
    cdef readonly int64_t skipped_ns
    cdef readonly int64_t task_count
    cdef public Clock seen
    cpdef int learn(self, Clock more) except -1
    cdef Host host
    cdef int64_t deadline_ns, misses
    cdef double wall_deadline, patience, busy_patience
    cdef readonly bint idling
    cdef bint paced, parked
    cdef PyThread_type_lock gate
    cdef int64_t _due(self) noexcept
    cdef bint _is_idle(self) noexcept


cdef class Host:
    cdef readonly Engine engine
    cdef readonly list threads
    cdef readonly Thread holder
    cdef public object on_adopt, on_away, on_stuck, before_runtime, before_program, lock_orders_threads
    cdef public object on_return, may_leap
    cdef public bint closed, is_shared, is_unsettled
    cdef dict by_ident
    cdef object token  # Stands for it where it must not be kept alive.
    cdef readonly int64_t turns
    cdef int64_t watched_turn, idle_rounds, idle_progress
    cdef double watched_at, watched_cpu, busy_since
    cdef readonly bint stepping
    cdef bint gc_paused
    cpdef Thread current(self, bint adopt=*)
    cpdef int enter(self, Thread me, int64_t cost_ns) except -1
    cpdef int leave(self, Thread me) except -1
    cpdef bint wait(self, Thread me, object what, int64_t deadline_ns=*, bint paced=*, bint idle=*) except -1
    cpdef bint wait_task(self, Thread me, Task task, int64_t deadline_ns=*) except -1
    cdef int _follow(self, Thread me, Task task) except -1
    cpdef int miss(self, Thread me) except -1
    cdef int _before_blocking(self, Thread me) except -1
    cdef int _run_signals(self, Thread me) except -1
    cdef int _take_turn(self, Thread me) except -1
    cdef Thread _earliest(self)
    cdef Thread _choose(self)
    cdef bint _may_still_act(self) noexcept
    cpdef bint has_away_thread(self) noexcept
    cdef bint _time_stands_still(self) noexcept
    cdef Thread _first_to_time_out(self)
    cdef void _hand_to(self, Thread thread) noexcept
    cdef int _park(self, Thread me) except -1
    cdef int _watch_holder(self) except -1
    cdef void _pause_gc(self) noexcept
