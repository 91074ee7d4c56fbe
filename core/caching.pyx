"""torch_npu's caching allocator, its expandable segments, and the store of a stream-ordered pool."""

from libc.stdint cimport int64_t, uint64_t, uintptr_t

from npudbg._core.allocator cimport INDEXES, MIB, NORMAL_ONLY, PAGE, UNPADDED, Allocator, Budget
from npudbg._core.blocks cimport Block, __builtin_clzll, bin_from, find, round_up
from npudbg._core.tally cimport INACTIVE_SPLIT, INACTIVE_SPLIT_BYTES, Tally

from npudbg._core.allocator import BestFit

cdef uint64_t UNLIMITED = 1ULL << 62
cdef uint64_t GIB = 1ULL << 30
FIRST_PRIVATE_STREAM = 1 << 30
"""From here on, the number of a stream stands for one stream's part of a private pool."""

cdef enum:
    SIZE_BANDS = 16  # The doublings from 1 MiB up, each of which can have its own rounding.


cdef inline bint is_small(uint64_t key) noexcept:
    """Whether a key is of the small pool."""
    return key & 1


cdef inline bint is_private(uint64_t key) noexcept:
    return key >> 31


cdef inline bint is_whole(const Block *block) noexcept:
    """Whether a block covers its whole segment."""
    return block.lower == NULL and block.higher == NULL


cdef list gather(Block *node, list found):
    """Append the mapped blocks of a treap to a list, as (when it was freed, address, pointer)."""
    while node != NULL:
        if not node.unmapped:
            found.append((node.freed_at, node.address, <uintptr_t>node))
        gather(node.left, found)
        node = node.right
    return found


cdef class Caching(Allocator):
    """torch_npu's default allocator, which keeps freed blocks for later requests of the same stream and pool.

    A block's key is twice its stream, plus 1 for the small pool. docs/memory.md describes the options.
    `placements` may list the (address, size) that the driver gave each segment in a recorded run.
    A private pool keeps its free segments until its streams' numbers are put in `released`.
    """

    tiers = ("large", "small")
    cdef public list placements
    cdef public set released
    cdef public Tally tally
    cdef readonly uint64_t allowed, max_split, retries
    cdef double collection_threshold
    cdef uint64_t non_split_slack, large_segment, segment_step, collect_above, ticks
    cdef uint64_t[SIZE_BANDS] divisions
    cdef bint fails_at_once
    cdef Allocator addresses
    cdef set placed

    def __init__(
        self, Budget budget, max_split_size_mb=None, garbage_collection_threshold=None, memory_fraction=None,
        large_segment_size_mb=20, max_non_split_rounding_mb=20, roundup_power2_divisions=(), page_size=None,
        throw_on_npumalloc_oom=False,
    ):
        self.large_segment = int(large_segment_size_mb) * MIB
        self.non_split_slack = int(max_non_split_rounding_mb * MIB)
        self.segment_step = GIB if page_size == "1g" else 1
        self.fails_at_once = throw_on_npumalloc_oom
        for band, steps in enumerate(roundup_power2_divisions[:SIZE_BANDS]):
            self.divisions[band] = steps
        self.max_split = UNLIMITED if max_split_size_mb is None else int(max_split_size_mb * MIB)
        self.allowed = UNLIMITED
        self.collect_above = UNLIMITED
        self.collection_threshold = garbage_collection_threshold or 0
        if memory_fraction is not None:
            self.limit_to(memory_fraction)
        self.placements = []
        self.placed = set()
        self.released = set()

    def limit_to(self, fraction):
        """Reserve no more than this fraction of the device from now on."""
        self.allowed = int(fraction * self.budget.capacity)
        if self.collection_threshold:
            self.collect_above = int(self.collection_threshold * self.allowed)

    cdef bint _has_segments(self, uint64_t key) noexcept:
        """Whether the blocks of this key lie in segments that can only be released whole."""
        return True

    cdef void _count_split(self, uint64_t key, int64_t blocks, int64_t size) noexcept:
        """Count a change in the free blocks that are only a part of their segment."""
        if self._has_segments(key):
            self.tally.change(INACTIVE_SPLIT, is_small(key), blocks)
            self.tally.change(INACTIVE_SPLIT_BYTES, is_small(key), size)

    cdef Block *_counted_cut(self, Block *block, uint64_t size) except NULL:
        cdef uint64_t before = block.size
        cdef bint was_split = not is_whole(block)
        block = self._cut(block, size)
        cdef int64_t rest = before - block.size
        self._count_split(block.key, <int>(rest > 0) - <int>was_split, rest - (<int64_t>before if was_split else 0))
        return block

    cdef int _tier(self, Block *block) noexcept:
        return block.key & 1

    cdef uint64_t _rounded(self, uint64_t size) noexcept:
        """Pad a request, and round it up to 512 bytes or to one of the steps between two powers of two."""
        size += 32
        cdef int power = 63 - __builtin_clzll(size)
        cdef uint64_t steps = self.divisions[min(max(power - 20, 0), SIZE_BANDS - 1)]
        if steps and size > 512 * steps:
            return round_up(size, (1ULL << power) // steps)
        return round_up(size, 512)

    def segment_for(self, size):
        """Return the size of the new segment that a request would need."""
        return self._segment_bytes(self._rounded(min(size, 1 << 60)))

    cdef uint64_t _key(self, uint64_t size, uint64_t stream) noexcept:
        return 2 * (stream & 0x7FFFFFFF) + (1 if size <= MIB else 0)

    cdef Block *_take(self, uint64_t size, uint64_t stream, int pages) except? NULL:
        size = self._rounded(size)
        cdef uint64_t key = self._key(size, stream)
        cdef Block *block = self._cached(key, size)
        self.ticks += 1
        if block != NULL:
            self.remove_free(block)
        else:
            if self.reserved_bytes > self.collect_above:
                self._collect()
            block = self._grown(key, size)
            if block == NULL and self.fails_at_once:
                return NULL
            if block == NULL and self._release_oversize(key, size):
                block = self._grown(key, size)
            if block == NULL:
                self.retries += 1
                self.trim()
                block = self._grown(key, size)
        if block == NULL:
            return NULL
        return self._cut(block, size) if self.tally is None else self._counted_cut(block, size)

    cdef Block *_cached(self, uint64_t key, uint64_t size) noexcept:
        """Return the cached block that serves a request, or NULL. max_split_size_mb rules out those far too large."""
        cdef Block *block = self.fitting(key, size)
        cdef uint64_t too_large = self.max_split if size < self.max_split else size + self.non_split_slack
        return NULL if block == NULL or block.size >= too_large else block

    cdef Block *_cut(self, Block *block, uint64_t size) except NULL:
        """Split off the part of a block that the request does not need, if that is worth keeping."""
        cdef bint splits
        if is_small(block.key):
            splits = block.size - size >= 512
        else:
            splits = size < self.max_split and block.size - size > MIB
        if splits:
            self.add_free(self.split(block, size))
        return block

    cdef uint64_t _segment_bytes(self, uint64_t size) noexcept:
        if size <= MIB:
            return PAGE
        return round_up(self.large_segment if size < 10 * MIB else round_up(size, PAGE), self.segment_step)

    cdef Block *_grown(self, uint64_t key, uint64_t size) except? NULL:
        """Return a block that fits, from memory that was not reserved before."""
        cdef uint64_t address, start, length
        cdef Block *place
        size = self._segment_bytes(size)
        if self.reserved_bytes + size > self.allowed or self.budget.reserved_bytes + size > self.budget.capacity:
            return NULL
        if self.placements and self.placements[0][1] == size:
            address = self.placements.pop(0)[0]
            self.placed.add(address)
        else:
            if self.addresses is None:  # The driver maps pages anywhere, so it has addresses to spare.
                start = self.budget.claim(3 * self.budget.capacity)
                length = self.budget.next_address - start
                self.addresses = BestFit(Budget(length, start, 2 * length))
                self.addresses.changes = None
            place = self.addresses.take(size, 0, NORMAL_ONLY | UNPADDED)
            if place == NULL:
                return NULL
            address = place.address
        self.reserve(key & 1, address, size)
        return self.new_block(key, address, size)

    cdef int _give(self, Block *block) except -1:
        cdef int64_t size = block.size
        cdef int neighbours = 0
        if self.tally is not None:
            neighbours += block.lower != NULL and not block.lower.used
            neighbours += block.higher != NULL and not block.higher.used
        block = self.merged(block)
        if self.tally is not None and is_whole(block):
            self._count_split(block.key, -neighbours, size - <int64_t>block.size)
        elif self.tally is not None:
            self._count_split(block.key, 1 - neighbours, size)
        block.freed_at = self.ticks
        self.add_free(block)
        return 0

    cdef int _release(self, Block *block) except -1:
        """Give a free block back to the device, if it is a whole segment."""
        if is_whole(block) and (not is_private(block.key) or block.key // 2 in self.released):
            self.remove_free(block)
            self.unreserve(block.key & 1, block.address, block.size)
            if block.address in self.placed:
                self.placed.remove(block.address)
            else:
                self.addresses.give(block.address)
            self.recycle(block)
        return 0

    cdef list _longest_unused_first(self):
        cdef list found = []
        cdef int number, at
        for number in range(INDEXES):
            at = -1
            while (at := bin_from(&self.indexes[number], at + 1)) >= 0:
                gather(self.indexes[number].bins[at], found)
        return [entry[2] for entry in sorted(found)]

    def trim(self, uint64_t keep_bytes=0):
        for block in self._longest_unused_first():
            if self.reserved_bytes > keep_bytes:
                self._release(<Block *><uintptr_t>block)

    cdef int _collect(self) except -1:
        """Release large segments until no more is reserved than garbage_collection_threshold allows."""
        for block in self._longest_unused_first():
            if self.reserved_bytes > self.collect_above and not is_small((<Block *><uintptr_t>block).key):
                self._release(<Block *><uintptr_t>block)
        return 0

    cdef bint _release_oversize(self, uint64_t key, uint64_t size) except -1:
        """Release cached blocks above max_split_size_mb to make room for a request. Return whether any went."""
        cdef uint64_t before = self.reserved_bytes
        cdef Block *block = self.fitting(key, max(size, self.max_split))
        cdef list oversize = []
        if block != NULL:
            self._release(block)
            return self.reserved_bytes < before
        block = self.fitting(key, self.max_split)
        while block != NULL:
            oversize.append(<uintptr_t>block)
            block = find(&self.indexes[key % INDEXES], key, block.size, block.address + 1)
        while oversize and before - self.reserved_bytes < size:
            self._release(<Block *><uintptr_t>oversize.pop())
        return self.reserved_bytes < before


cdef class Expandable(Caching):
    """Expandable segments: each stream and pool has one long range of addresses, whose pages are mapped on demand.

    Unmapped blocks sit in the same index with rank 0, so they come out in address order. Private pools keep to
    plain segments, since a range for each of many graphs would use up the device's addresses.
    """

    cdef uint64_t large_page, base_alignment
    cdef dict starts

    def __init__(self, Budget budget, segment_size_mb=20, base_addr_aligned_kb=16, **options):
        Caching.__init__(self, budget, **options)
        self.large_page = round_up(int(options.get("large_segment_size_mb", segment_size_mb)) * MIB, self.segment_step)
        self.base_alignment = max(int(base_addr_aligned_kb) * 1024, 1)
        self.starts = {}

    cdef bint _has_segments(self, uint64_t key) noexcept:
        return is_private(key)

    cdef uint64_t _page_bytes(self, uint64_t key) noexcept:
        return PAGE if is_small(key) else self.large_page

    cdef Block *_cached(self, uint64_t key, uint64_t size) noexcept:
        """Return the best cached block. One next to unmapped space ranks by what it could grow to, so it goes last."""
        cdef Block *block = self.fitting(key, size)
        cdef Block *following
        while block != NULL:
            following = find(&self.indexes[key % INDEXES], key, block.size, block.address + 1)
            if following == NULL or grown_size(following) >= grown_size(block):
                break
            block = following
        return block

    cdef Block *_cut(self, Block *block, uint64_t size) except NULL:
        if is_private(block.key):
            return Caching._cut(self, block, size)
        cdef uint64_t gap = round_up(block.address, self.base_alignment) - block.address
        if size >= PAGE and gap and gap + size <= block.size:
            block = self.split(block, gap)
            self.add_free(block.lower)
        if block.size - size >= 512:
            self.add_free(self.split(block, size))
        return block

    cdef Block *_free_run(self, uint64_t key, uint64_t size) except? NULL:
        """Return the first block of the lowest run of free and unmapped blocks that is long enough."""
        cdef Block *gap
        cdef Block *start
        cdef Block *block
        cdef uint64_t length
        cdef uint64_t page = self._page_bytes(key)
        if key not in self.starts:
            self.starts[key] = self.budget.claim(self.budget.capacity // 8 * 9 + page)
            length = (self.budget.next_address - self.starts[key]) // page * page
            if length:
                block = self.new_block(key, self.starts[key], length)
                block.unmapped = True
                self.add_free(block)
        gap = self.fitting(key, 0)
        while gap != NULL and gap.unmapped:
            start = block = gap.lower if gap.lower != NULL and not gap.lower.used else gap
            length = 0
            while block != NULL and not block.used and length < size:
                length += block.size
                block = block.higher
            if length >= size:
                return start
            gap = find(&self.indexes[key % INDEXES], key, 0, gap.address + 1)
        return NULL

    cdef Block *_grown(self, uint64_t key, uint64_t size) except? NULL:
        """Map pages until a free block is large enough, and return it."""
        if is_private(key):
            return Caching._grown(self, key, size)
        cdef uint64_t wanted
        cdef uint64_t page = self._page_bytes(key)
        cdef Block *block = self._free_run(key, size)
        cdef Block *gap
        while block != NULL and (block.unmapped or block.size < size):
            gap = block if block.unmapped else block.higher
            wanted = min(round_up(size - (0 if block.unmapped else block.size), page), gap.size)
            if self.reserved_bytes + wanted > self.allowed or not self.reserve(key & 1, gap.address, wanted):
                return NULL
            self.remove_free(gap)
            if gap.size > wanted:
                self.add_free(self.split(gap, wanted))
            gap.unmapped = False
            block = self.merged(gap)
            self.add_free(block)
        if block != NULL:
            self.remove_free(block)
        return block

    cdef int _release(self, Block *block) except -1:
        """Unmap the whole pages within a free block."""
        if is_private(block.key):
            return Caching._release(self, block)
        cdef uint64_t page = self._page_bytes(block.key)
        cdef uint64_t base = self.starts[block.key]
        cdef uint64_t start = base + round_up(block.address - base, page)
        cdef uint64_t stop = base + (block.address + block.size - base) // page * page
        if start >= stop:
            return 0
        self.remove_free(block)
        if start > block.address:
            block = self.split(block, start - block.address)
            self.add_free(block.lower)
        if block.size > stop - start:
            self.add_free(self.split(block, stop - start))
        self.unreserve(block.key & 1, start, stop - start)
        block.unmapped = True
        self.add_free(self.merged(block))
        return 0

    cdef bint _release_oversize(self, uint64_t key, uint64_t size) except -1:
        return False


cdef inline uint64_t grown_size(const Block *block) noexcept:
    """Return the size that a block could grow to by mapping the pages above it."""
    return block.size + (block.higher.size if block.higher != NULL and block.higher.unmapped else 0)


cdef class Chunked(Caching):
    """The store of a stream-ordered pool: best fit in chunks of whole pages. The pool keeps the streams in order."""

    tiers = ("",)

    cdef uint64_t _rounded(self, uint64_t size) noexcept:
        return round_up(size, 512)

    cdef uint64_t _key(self, uint64_t size, uint64_t stream) noexcept:
        return 0

    cdef uint64_t _segment_bytes(self, uint64_t size) noexcept:
        return round_up(size, PAGE)

    cdef Block *_cut(self, Block *block, uint64_t size) except NULL:
        if block.size > size:
            self.add_free(self.split(block, size))
        return block
