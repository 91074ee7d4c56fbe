# Blocks of address space. Those of a segment form a list by address, and the free ones also sit in
# treaps ordered by (key, rank, address). A key says who may take a block; the rank is its size.

from libc.stdint cimport uint32_t, uint64_t

ctypedef struct Block:
    uint64_t key, rank, address
    Block *left
    Block *right
    uint32_t weight
    bint used, unmapped
    uint64_t size, freed_at
    Block *lower
    Block *higher


cdef inline uint64_t round_up(uint64_t size, uint64_t step) noexcept:
    return (size + step - 1) // step * step


cdef inline bint precedes(const Block *a, uint64_t key, uint64_t rank, uint64_t address) noexcept:
    if a.key != key:
        return a.key < key
    return a.rank < rank or (a.rank == rank and a.address < address)


cdef inline void insert(Block **link, Block *block) noexcept:
    cdef uint64_t x = block.address * 0x9E3779B97F4A7C15ULL
    block.weight = ((x ^ x >> 32) * 0xBF58476D1CE4E5B9ULL) >> 32
    while link[0] != NULL and link[0].weight >= block.weight:
        link = &link[0].right if precedes(link[0], block.key, block.rank, block.address) else &link[0].left
    cdef Block *rest = link[0]
    cdef Block **left = &block.left
    cdef Block **right = &block.right
    link[0] = block
    while rest != NULL:
        if precedes(rest, block.key, block.rank, block.address):
            left[0] = rest
            left, rest = &rest.right, rest.right
        else:
            right[0] = rest
            right, rest = &rest.left, rest.left
    left[0] = right[0] = NULL


cdef inline void remove(Block **link, Block *block) noexcept:
    while link[0] != block:
        link = &link[0].right if precedes(link[0], block.key, block.rank, block.address) else &link[0].left
    cdef Block *left = block.left
    cdef Block *right = block.right
    while left != NULL and right != NULL:
        if left.weight >= right.weight:
            link[0] = left
            link, left = &left.right, left.right
        else:
            link[0] = right
            link, right = &right.left, right.left
    link[0] = left if left != NULL else right


cdef inline Block *first_from(Block *node, uint64_t key, uint64_t rank, uint64_t address) noexcept:
    """The first block with this key that does not precede the rank and address."""
    cdef Block *best = NULL
    while node != NULL:
        if precedes(node, key, rank, address):
            node = node.right
        else:
            best, node = node, node.left
    return best if best != NULL and best.key == key else NULL
