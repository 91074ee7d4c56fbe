cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Bus:
    cdef double bytes_per_ns
    cdef int64_t l2_bytes
    cdef int64_t filled_bytes  # All that has ever come into L2.
    cdef int64_t free_ns  # When the running tasks' bytes will have been moved.
    cdef list ends  # When each running task ends.
    cdef dict lines
    cdef public object on_delay, on_start


@cython.final
cdef class Line:
    cdef int64_t size_bytes
    cdef int64_t filled_at  # The bus's `filled_bytes` at its last use.


@cython.final
cdef class Demand:
    cdef Bus bus
    cdef list reads, writes
    cdef int64_t moved_bytes, cold_bytes, cold_ns
    cdef int64_t start(self, object task, int64_t now_ns, int64_t base_ns) except -1
