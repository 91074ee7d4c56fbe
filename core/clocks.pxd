cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Clock:
    cdef int64_t *ticks
    cdef int size
    cpdef bint covers(self, int slot, int64_t tick) noexcept
    cdef bint _includes(self, Clock other) noexcept
    cdef Clock _copy(self, int size)
    cpdef Clock advanced(self, int slot, int64_t tick)
    cpdef Clock joined(self, Clock other)
    cdef Clock met(self, Clock other)
