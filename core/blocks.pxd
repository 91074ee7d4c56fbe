# Blocks of address space, and the index that finds a free one.
#
# The blocks of a segment form a list by address. The free ones are also in an index, ordered by (key, rank, address).
# A block's key says which requests may take it. Its rank is its size, or 0 if it is unmapped. The index has a bin for
# each narrow band of ranks, and a bitmap of the bins in use. Each bin is a treap: a search tree that stays balanced
# because every node has a pseudo-random weight, which is at least that of its children.

from libc.stdint cimport uint32_t, uint64_t

ctypedef struct Block:  # It fills one cache line.
    uint64_t address, size
    Block *left  # The children in the treap.
    Block *right
    Block *lower  # The neighbours in the segment.
    Block *higher
    uint32_t key, weight, freed_at
    char used, unmapped

cdef extern from *:
    int __builtin_clzll(uint64_t)
    int __builtin_ctzll(uint64_t)
    void prefetch "__builtin_prefetch"(const void *)

cdef enum:
    WORDS = 60

ctypedef struct Index:
    uint64_t words_in_use
    uint64_t bins_in_use[WORDS]
    Block *bins[WORDS * 64]


cdef inline uint64_t round_up(uint64_t size, uint64_t step) noexcept:
    return (size + step - 1) // step * step


cdef inline uint64_t rank_of(const Block *block) noexcept:
    return 0 if block.unmapped else block.size


cdef inline bint precedes(const Block *a, uint64_t key, uint64_t rank, uint64_t address) noexcept:
    if a.key != key:
        return a.key < key
    return rank_of(a) < rank or (rank_of(a) == rank and a.address < address)


cdef inline void insert(Block **link, Block *block) noexcept:
    """Add a block to a treap: descend to the depth of its weight, and split the subtree there into its children."""
    cdef uint64_t x = block.address * 0x9E3779B97F4A7C15ULL
    block.weight = ((x ^ x >> 32) * 0xBF58476D1CE4E5B9ULL) >> 32
    while link[0] != NULL and link[0].weight >= block.weight:
        link = &link[0].right if precedes(link[0], block.key, rank_of(block), block.address) else &link[0].left
    cdef Block *rest = link[0]
    cdef Block **left = &block.left
    cdef Block **right = &block.right
    link[0] = block
    while rest != NULL:
        if precedes(rest, block.key, rank_of(block), block.address):
            left[0] = rest
            left = &rest.right
            rest = rest.right
        else:
            right[0] = rest
            right = &rest.left
            rest = rest.left
    left[0] = right[0] = NULL


cdef inline void remove(Block **link, Block *block) noexcept:
    """Take a block out of a treap, and merge its children into its place."""
    while link[0] != block:
        link = &link[0].right if precedes(link[0], block.key, rank_of(block), block.address) else &link[0].left
    cdef Block *left = block.left
    cdef Block *right = block.right
    while left != NULL and right != NULL:
        if left.weight >= right.weight:
            link[0] = left
            link = &left.right
            left = left.right
        else:
            link[0] = right
            link = &right.left
            right = right.left
    link[0] = left if left != NULL else right


cdef inline Block *first_from(Block *node, uint64_t key, uint64_t rank, uint64_t address) noexcept:
    """Return the first block with this key that does not precede the rank and address."""
    cdef Block *best = NULL
    while node != NULL:
        if precedes(node, key, rank, address):
            node = node.right
        else:
            best = node
            node = node.left
    return best if best != NULL and best.key == key else NULL


cdef inline uint64_t bin_of(uint64_t rank) noexcept:
    """Return a rank's bin. There are 64 bins to each doubling."""
    cdef int shift = 57 - __builtin_clzll(rank | 64)
    return (shift << 6) + (rank >> shift)


cdef inline void add_to_index(Index *index, Block *block) noexcept:
    cdef uint64_t at = bin_of(rank_of(block))
    insert(&index.bins[at], block)
    index.bins_in_use[at >> 6] |= 1ULL << (at & 63)
    index.words_in_use |= 1ULL << (at >> 6)


cdef inline void remove_from_index(Index *index, Block *block) noexcept:
    cdef uint64_t at = bin_of(rank_of(block))
    remove(&index.bins[at], block)
    if index.bins[at] == NULL:
        index.bins_in_use[at >> 6] &= ~(1ULL << (at & 63))
        if index.bins_in_use[at >> 6] == 0:
            index.words_in_use &= ~(1ULL << (at >> 6))


cdef inline int bin_from(const Index *index, uint64_t at) noexcept:
    """Return the first bin in use from this one on, or -1."""
    cdef uint64_t word = at >> 6
    cdef uint64_t bits = index.bins_in_use[word] & (~0ULL << (at & 63))
    if bits == 0:
        bits = index.words_in_use & (~1ULL << word)
        if bits == 0:
            return -1
        word = __builtin_ctzll(bits)
        bits = index.bins_in_use[word]
    return (word << 6) + __builtin_ctzll(bits)


cdef inline Block *find(const Index *index, uint64_t key, uint64_t rank, uint64_t address) noexcept:
    """Do as `first_from` does, over all the bins."""
    cdef int at = bin_from(index, bin_of(rank))
    cdef Block *block
    while at >= 0:
        block = first_from(index.bins[at], key, rank, address)
        if block != NULL:
            return block
        at = bin_from(index, at + 1)
    return NULL
