"""Allocation of device address ranges."""

from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free

# Blocks tile the range in a list ordered by address. Free ones also form a treap by (size, address).
ctypedef struct Block:
    uint64_t address, size
    bint used
    Block *lower
    Block *higher
    Block *left
    Block *right


cdef inline uint64_t weight(const Block *block) noexcept:
    cdef uint64_t x = block.address * 0x9E3779B97F4A7C15ULL
    return (x ^ x >> 32) * 0xBF58476D1CE4E5B9ULL


cdef inline bint smaller(const Block *a, const Block *b) noexcept:
    return a.size < b.size or (a.size == b.size and a.address < b.address)


cdef void insert(Block **link, Block *block) noexcept:
    while link[0] != NULL and weight(link[0]) >= weight(block):
        link = &link[0].left if smaller(block, link[0]) else &link[0].right
    cdef Block *rest = link[0]
    cdef Block **left = &block.left
    cdef Block **right = &block.right
    link[0] = block
    while rest != NULL:
        if smaller(rest, block):
            left[0] = rest
            left, rest = &rest.right, rest.right
        else:
            right[0] = rest
            right, rest = &rest.left, rest.left
    left[0] = right[0] = NULL


cdef void remove(Block **link, Block *block) noexcept:
    while link[0] != block:
        link = &link[0].left if smaller(block, link[0]) else &link[0].right
    cdef Block *left = block.left
    cdef Block *right = block.right
    while left != NULL and right != NULL:
        if weight(left) >= weight(right):
            link[0] = left
            link, left = &left.right, left.right
        else:
            link[0] = right
            link, right = &right.left, right.left
    link[0] = left if left != NULL else right


cdef Block *new_block(uint64_t address, uint64_t size) except NULL:
    cdef Block *block = <Block *>calloc(1, sizeof(Block))
    if block == NULL:
        raise MemoryError
    block.address, block.size = address, size
    return block


cdef void absorb_higher(Block *block) noexcept:
    cdef Block *gone = block.higher
    block.size += gone.size
    block.higher = gone.higher
    if block.higher != NULL:
        block.higher.lower = block
    free(gone)


cdef class BestFit:
    """One address range. A request takes the front of the smallest hole that fits, lowest first."""

    cdef readonly uint64_t allocated_bytes
    cdef Block *lowest
    cdef Block *holes
    cdef dict live

    def __cinit__(self, uint64_t base, uint64_t size):
        self.lowest = self.holes = new_block(base, size)
        self.live = {}

    def __dealloc__(self):
        if self.lowest != NULL:
            while self.lowest.higher != NULL:
                absorb_higher(self.lowest)
            free(self.lowest)

    @property
    def largest_free_bytes(self):
        cdef Block *block = self.holes
        while block != NULL and block.right != NULL:
            block = block.right
        return block.size if block != NULL else 0

    def allocate(self, uint64_t size):
        """The address of a new block of exactly `size` bytes, or None when no hole fits."""
        cdef Block *node = self.holes
        cdef Block *best = NULL
        cdef Block *rest = NULL
        while node != NULL:
            if node.size >= size:
                best, node = node, node.left
            else:
                node = node.right
        if best == NULL or size == 0:
            return None
        if best.size > size:
            rest = new_block(best.address + size, best.size - size)
        remove(&self.holes, best)
        if rest != NULL:
            rest.lower, rest.higher = best, best.higher
            if rest.higher != NULL:
                rest.higher.lower = rest
            best.higher, best.size = rest, size
            insert(&self.holes, rest)
        best.used = True
        self.allocated_bytes += size
        self.live[best.address] = <uintptr_t>best
        return best.address

    def release(self, address):
        """Free the block that starts there. KeyError, and no change, if none does."""
        cdef Block *block = <Block *><uintptr_t>self.live.pop(address)
        self.allocated_bytes -= block.size
        block.used = False
        if block.higher != NULL and not block.higher.used:
            remove(&self.holes, block.higher)
            absorb_higher(block)
        if block.lower != NULL and not block.lower.used:
            block = block.lower
            remove(&self.holes, block)
            absorb_higher(block)
        insert(&self.holes, block)
