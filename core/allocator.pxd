from libc.stdint cimport int64_t, uint64_t

from npudbg._core.blocks cimport Block, Index

cdef enum:
    INDEXES = 64
    PAGE = 2097152
    MIB = 1048576

cpdef enum Pages:
    HUGE_FIRST = 0
    HUGE_ONLY = 1
    NORMAL_ONLY = 2
    GIANT = 3
    UNPADDED = 4  # A flag that combines with the others: the 32 bytes of padding are left out.

ctypedef struct Slot:
    uint64_t address
    Block *block


cdef class Budget:
    cdef readonly uint64_t capacity, reserved_bytes, peak_bytes
    cdef uint64_t next_address, end_address
    cdef uint64_t claim(self, uint64_t wanted) noexcept


cdef class Allocator:
    cdef readonly Budget budget
    cdef readonly uint64_t allocated_bytes, reserved_bytes
    cdef public list changes
    cdef Index *indexes  # The free blocks. A key's index is the key modulo INDEXES.
    cdef Block *spare  # Unused Block structures, linked through `left`.
    cdef list arenas  # The memory that holds all Block structures.
    cdef Slot *slots  # A hash table of the live blocks by address, with linear probing.
    cdef uint64_t slot_mask, live
    cdef Block *_take(self, uint64_t size, uint64_t stream, int pages) except? NULL
    cdef int _give(self, Block *block) except -1
    cdef int _tier(self, Block *block) noexcept
    cdef Block *take(self, uint64_t size, uint64_t stream, int pages) except? NULL
    cdef int give(self, uint64_t address) except -1
    cdef int _remember(self, Block *block) except -1
    cdef Block *new_block(self, uint64_t key, uint64_t address, uint64_t size) except NULL
    cdef void recycle(self, Block *block) noexcept
    cdef void add_free(self, Block *block) noexcept
    cdef void remove_free(self, Block *block) noexcept
    cdef Block *fitting(self, uint64_t key, uint64_t size) noexcept
    cdef Block *split(self, Block *block, uint64_t size) except NULL
    cdef void absorb_higher(self, Block *block) noexcept
    cdef Block *merged(self, Block *block) noexcept
    cdef bint reserve(self, int tier, uint64_t address, uint64_t size) except -1
    cdef int unreserve(self, int tier, uint64_t address, uint64_t size) except -1
    cdef int note_change(self, bint reserved, int tier, uint64_t address, uint64_t size) except -1
