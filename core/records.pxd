from libc.stdint cimport int64_t, uint64_t

cdef enum:
    # Record kinds.
    SUBMIT = 1
    TASK = 2
    CALL = 3
    CALL_AGAIN = 4
    PACKED = 5
    # Integers in each fixed-size record. A SUBMIT has the first fields of a TASK.
    SUBMIT_FIELDS = 7
    TASK_FIELDS = 15
    CALL_FIELDS = 9
    # Stands for SQL NULL.
    NONE = -1

ctypedef struct Header:
    uint64_t written
    uint64_t interrupts
    char padding[48]  # Keeps the fields of the two ends in different cache lines.
    uint64_t taken
    uint64_t abandoned


cdef class Ring:
    cdef unsigned char[::1] memory
    cdef Header *header
    cdef unsigned char *data
    cdef uint64_t capacity


cdef class Recorder(Ring):
    cdef object on_full
    cdef bint detached
    cdef int put(self, int kind, const void *payload, uint64_t size) except -1
    cdef int _copy(self, const unsigned char *source, uint64_t size) except -1
