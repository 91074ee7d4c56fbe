from libc.stdint cimport int64_t

cdef enum Figure:
    ALLOCATION
    ALLOCATED_BYTES
    ACTIVE
    ACTIVE_BYTES
    REQUESTED_BYTES
    SEGMENT
    RESERVED_BYTES
    INACTIVE_SPLIT
    INACTIVE_SPLIT_BYTES
    OVERSIZE_ALLOCATIONS
    OVERSIZE_SEGMENTS
    FIGURES

ctypedef struct Total:
    int64_t current, peak, allocated, freed


cdef class Tally:
    cdef Total totals[11][3]  # By figure, and then for both pools, the small one and the large one.
    cdef int64_t oversize_bytes
    cdef void change(self, Figure figure, bint is_small, int64_t amount) noexcept
