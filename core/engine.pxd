cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from npudbg._core.clocks cimport Clock
from npudbg._core.records cimport Recorder
from npudbg._core.traffic cimport Demand

cdef extern from *:
    """
    #define NEVER INT64_MAX
    """
    const int64_t NEVER

cpdef enum Action:
    RUN
    SET
    CLEAR
    WAIT
    TAKE

cpdef enum Status:
    PENDING = -1
    OK = 0
    FAILED = 1
    DROPPED = 2

cdef class Task
cdef class Stream


@cython.final
cdef class Resource:
    cdef readonly int capacity, free
    cdef Task first, last, freed_by
    cdef bint is_touched
    cdef Resource touched_before
    cdef public object choose
    cdef void _insert(self, Task task, Task ahead) noexcept
    cdef void _remove(self, Task task) noexcept
    cdef int _put_choice_first(self) except -1


@cython.final
cdef class Flag:
    cdef readonly bint is_set
    cdef readonly int64_t set_by
    cdef list waiters
    cdef Clock seen, seen_before
    cdef readonly Task cleared_by


cdef class Launch:
    cdef public int64_t id, duration_ns, idle_at
    cdef readonly Action action
    cdef readonly Resource resource
    cdef readonly int units
    cdef public object on_start, on_end, footprint, pace, resolve
    cdef public Demand demand
    cdef public bint is_kernel, is_work


cdef class Waiter:
    cdef int wake(self, int64_t time_ns) except -1


cdef class Observer:
    cdef int ended(self, Task task) except -1


@cython.final
cdef class Task:
    cdef readonly int64_t id, position, call_id, stack_id
    cdef readonly int64_t submit_ns, ready_ns, start_ns, end_ns
    cdef public int64_t cause_id, digest, magnitude, code
    cdef readonly Status status
    cdef readonly bint timed_out
    cdef readonly Stream stream
    cdef readonly Launch launch
    cdef readonly Flag flag
    cdef public object payload, thread, execution, numbers
    cdef public int64_t ordinal
    cdef public bint cancelled
    cdef int64_t visible_ns, limit_ns, ticket
    cdef list waiters
    cdef Task ahead, behind
    cdef readonly Clock seen
    cpdef Clock stamp(self)


cdef class Stream:
    cdef readonly int64_t id, submitted, finished, reaped, depth, latency_ns
    cdef readonly int priority
    cdef readonly bint held
    cdef public Task fault
    cdef public object context, refusal, capture
    cdef readonly int64_t busy_ns
    cdef list slots
    cdef public Clock seen
    cdef public int slot
    cdef readonly int64_t last_id
    cdef Clock seen_by_host
    cdef int _learn(self, Task task, Clock more) except -1
    cdef Task _at(self, int64_t position)
    cdef int _append(self, Task task) except -1
    cpdef Task head(self)
    cpdef int64_t reap(self) except -1


ctypedef struct Due:
    int64_t time_ns
    int64_t order
    int64_t ticket
    PyObject *task


@cython.final
cdef class Engine:
    cdef readonly int64_t now_ns, task_count, progress
    cdef public int64_t epoch
    cdef public object on_fault, on_task
    cdef public Observer observer
    cdef readonly Task ending
    cdef uint64_t seed
    cdef int64_t alarms
    cdef Recorder recorder
    cdef Due *heap
    cdef Py_ssize_t size, room
    cdef Resource touched
    cdef int _push(self, Task task, int64_t time_ns, int64_t phase) except -1
    cdef Task _pop(self)
    cpdef int64_t next_ns(self) except? -1
    cpdef Task submit(
        self, Stream stream, Launch launch, Flag flag=*, int64_t limit_ns=*, int64_t call_id=*,
        int64_t stack_id=*)
    cpdef int step(self) except -1
    cpdef int run_until(self, int64_t time_ns) except -1
    cpdef int set_flag(self, Flag flag, int64_t task_id=*, Clock seen=*) except -1
    cdef int _offer_head(self, Stream stream) except -1
    cdef int _arrive(self, Task task) except -1
    cdef int _pass(self, Task task) except -1
    cdef int _start(self, Task task) except -1
    cdef int _release(self, Task task) except -1
    cdef int _touch(self, Resource resource) except -1
    cdef int _dispatch(self) except -1
    cdef int _end(self, Task task) except -1
    cdef int _retire(self, Task task, Status status) except -1
    cdef int _discard(self, Task task) except -1
    cdef int _record(self, Task task, int kind) except -1
