from cpython.ref cimport PyObject
from libc.stdint cimport int64_t


cdef list frames_here()
cdef bint set_in_runtime(bint wanted) noexcept nogil
cdef PyObject *enter_native_call() except? NULL
cdef void leave_native_call(PyObject *outer) noexcept


cdef class Stacks:
    cdef dict known
    cdef list codes
    cdef object resolve
    cdef bytes latest
    cdef int64_t latest_id
    cpdef int64_t capture(self) except? -1
