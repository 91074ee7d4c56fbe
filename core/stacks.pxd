from libc.stdint cimport int64_t


cdef list frames_here()


cdef class Stacks:
    cdef dict known
    cdef list codes
    cdef object resolve
    cdef bytes latest
    cdef int64_t latest_id
    cpdef int64_t capture(self) except? -1
