cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Bus:
    cdef double bytes_per_ns
    cdef int64_t l2_bytes, filled_bytes, free_ns
    cdef list ends
    cdef dict lines
    cdef public object on_delay, on_start


@cython.final
cdef class Line:
    cdef int64_t size_bytes, filled_at


@cython.final
cdef class Demand:
    cdef Bus bus
    cdef list reads, writes
    cdef int64_t moved_bytes, cold_bytes, cold_ns
    cdef int64_t start(self, object task, int64_t now_ns, int64_t base_ns) except -1
