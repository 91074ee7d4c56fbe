"""The interface of all allocators, and those that model the driver's: best-fit and tiered.

No method lets go of the GIL, so each is atomic for Python's threads.
"""

from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from npudbg._core.blocks cimport add_to_index, find, prefetch, remove_from_index, round_up

cdef enum:
    ARENA_BLOCKS = 1024


cdef inline uint64_t slot_of(uint64_t address, uint64_t mask) noexcept:
    return (address * 0x9E3779B97F4A7C15ULL >> 24) & mask


cdef class Budget:
    """What the allocators of one device share: its bytes, and its window of addresses."""

    def __cinit__(self, uint64_t capacity, uint64_t base, uint64_t window):
        self.capacity = capacity
        self.next_address = base
        self.end_address = base + window

    cdef uint64_t claim(self, uint64_t wanted) noexcept:
        """Take a range of addresses, but at most half of those left. Return its start; it ends at `next_address`."""
        cdef uint64_t start = self.next_address
        self.next_address += min(round_up(wanted, PAGE), (self.end_address - start) // 2 // PAGE * PAGE)
        return start

    def claim_from_top(self, uint64_t size):
        """Take this many addresses from the end of the window. Return their start, or None if too few are left."""
        if size > self.end_address - self.next_address:
            return None
        self.end_address -= size
        return self.end_address


cdef class Allocator:
    """The base of all allocators: it keeps the blocks, and a subclass chooses among them in `_take` and `_give`.

    Unless it is None, `changes` collects (reserved, tier, address, size) as memory joins and leaves a tier.
    """

    tiers = ("",)

    def __cinit__(self, Budget budget not None, *_, **__):
        self.budget = budget
        self.changes = []
        self.arenas = []
        self.slot_mask = 63
        self.slots = <Slot *>calloc(64, sizeof(Slot))
        self.indexes = <Index *>calloc(INDEXES, sizeof(Index))
        if self.slots == NULL or self.indexes == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.indexes)
        free(self.slots)

    cdef Block *_take(self, uint64_t size, uint64_t stream, int pages) except? NULL:
        raise NotImplementedError

    cdef int _give(self, Block *block) except -1:
        raise NotImplementedError

    cdef int _tier(self, Block *block) noexcept:
        return 0

    cdef Block *take(self, uint64_t size, uint64_t stream, int pages) except? NULL:
        cdef Block *block = self._take(size, stream, pages) if 0 < size <= 1ULL << 50 else NULL
        if block != NULL:
            block.used = True
            self.allocated_bytes += block.size
            self._remember(block)
        return block

    cdef int _remember(self, Block *block) except -1:
        """Enter a live block in the hash table, which doubles when it is half full."""
        cdef Slot *old = self.slots
        cdef uint64_t at, count = self.slot_mask + 1
        if 2 * self.live >= count:
            self.slots = <Slot *>calloc(2 * count, sizeof(Slot))
            if self.slots == NULL:
                self.slots = old
                raise MemoryError
            self.slot_mask = 2 * count - 1
            self.live = 0
            for at in range(count):
                if old[at].block != NULL:
                    self._remember(old[at].block)
            free(old)
        at = slot_of(block.address, self.slot_mask)
        while self.slots[at].block != NULL:
            at = (at + 1) & self.slot_mask
        self.slots[at] = Slot(block.address, block)
        self.live += 1
        return 0

    cdef int give(self, uint64_t address) except -1:
        cdef uint64_t mask = self.slot_mask
        cdef uint64_t at = slot_of(address, mask)
        cdef uint64_t later
        while self.slots[at].block != NULL and self.slots[at].address != address:
            at = (at + 1) & mask
        cdef Block *block = self.slots[at].block
        if block == NULL:
            raise KeyError(address)
        prefetch(block.lower)
        prefetch(block.higher)
        later = (at + 1) & mask
        while self.slots[later].block != NULL:  # Close the gap in the run of probes.
            if (later - slot_of(self.slots[later].address, mask)) & mask >= (later - at) & mask:
                self.slots[at] = self.slots[later]
                at = later
            later = (later + 1) & mask
        self.slots[at].block = NULL
        self.live -= 1
        self.allocated_bytes -= block.size
        block.used = False
        return self._give(block)

    def allocate(self, size, uint64_t stream=0, int pages=HUGE_FIRST):
        """Return the (address, actual size, tier) of a new block, or None if there is no room."""
        cdef Block *block = self.take(min(size, 1 << 60), stream, pages)
        return None if block == NULL else (block.address, block.size, self._tier(block))

    def release(self, uint64_t address):
        """Free the block that starts there. If none does, raise KeyError and change nothing."""
        self.give(address)

    def trim(self, uint64_t keep_bytes=0):
        """Give cached memory back to the device, until no more than this is reserved."""

    def replay(self, const int64_t[:, ::1] requests not None, int64_t[::1] addresses not None, int64_t[:, ::1] results):
        """Serve a list of requests, and return whether one failed.

        Each request is (slot, size, stream); size 0 frees the slot, and -1 empties the cache.
        `addresses` has an entry per slot, 0 while it is empty. `results` gets each request's (address, actual size,
        tier, length of `changes`). Without it, the first failure ends the replay.
        """
        cdef Py_ssize_t index, slot
        cdef Block *block
        cdef bint failed = False
        cdef bint reports = results is not None
        if requests.shape[1] != 3 or (reports and (results.shape[0] != requests.shape[0] or results.shape[1] != 4)):
            raise ValueError("a request has three numbers, and a result four")
        for index in range(requests.shape[0]):
            slot = requests[index, 0]
            block = NULL
            if not 0 <= slot < addresses.shape[0]:
                raise IndexError("a request names no slot")
            if requests[index, 1] > 0:
                block = self.take(requests[index, 1], requests[index, 2], HUGE_FIRST)
                if block == NULL:
                    failed = True
                    if not reports:
                        break
            elif requests[index, 1] < 0:
                self.trim()
            elif addresses[slot]:
                self.give(addresses[slot])
            addresses[slot] = 0 if block == NULL else block.address
            if reports:
                results[index, 3] = len(self.changes)
                if block != NULL:
                    results[index, 0] = block.address
                    results[index, 1] = block.size
                    results[index, 2] = self._tier(block)
        return failed

    cdef Block *new_block(self, uint64_t key, uint64_t address, uint64_t size) except NULL:
        cdef Block *block
        cdef int i
        if self.spare == NULL:
            arena = bytearray((ARENA_BLOCKS + 1) * sizeof(Block))
            self.arenas.append(arena)
            block = <Block *><uintptr_t>round_up(<uintptr_t><char *>arena, sizeof(Block))
            for i in range(ARENA_BLOCKS):
                self.recycle(block + i)
        block = self.spare
        self.spare = block.left
        memset(block, 0, sizeof(Block))
        block.key = key
        block.address = address
        block.size = size
        return block

    cdef void recycle(self, Block *block) noexcept:
        block.left = self.spare
        self.spare = block

    cdef void add_free(self, Block *block) noexcept:
        add_to_index(&self.indexes[block.key % INDEXES], block)

    cdef void remove_free(self, Block *block) noexcept:
        remove_from_index(&self.indexes[block.key % INDEXES], block)

    cdef Block *fitting(self, uint64_t key, uint64_t size) noexcept:
        """Return the smallest free block that fits, and of those the lowest."""
        return find(&self.indexes[key % INDEXES], key, size, 0)

    cdef Block *split(self, Block *block, uint64_t size) except NULL:
        """Cut the block to this size, and return the rest, which is not yet in the index."""
        cdef Block *rest = self.new_block(block.key, block.address + size, block.size - size)
        rest.lower = block
        rest.higher = block.higher
        rest.unmapped = block.unmapped
        if rest.higher != NULL:
            rest.higher.lower = rest
        block.higher = rest
        block.size = size
        return rest

    cdef void absorb_higher(self, Block *block) noexcept:
        cdef Block *gone = block.higher
        block.size += gone.size
        block.higher = gone.higher
        if block.higher != NULL:
            block.higher.lower = block
        self.recycle(gone)

    cdef Block *merged(self, Block *block) noexcept:
        """Join a block that is not in the index with its free neighbours, if they are mapped as it is."""
        if block.higher != NULL and not block.higher.used and block.higher.unmapped == block.unmapped:
            self.remove_free(block.higher)
            self.absorb_higher(block)
        if block.lower != NULL and not block.lower.used and block.lower.unmapped == block.unmapped:
            block = block.lower
            self.remove_free(block)
            self.absorb_higher(block)
        return block

    cdef bint reserve(self, int tier, uint64_t address, uint64_t size) except -1:
        cdef Budget budget = self.budget
        if budget.reserved_bytes + size > budget.capacity:
            return False
        budget.reserved_bytes += size
        budget.peak_bytes = max(budget.peak_bytes, budget.reserved_bytes)
        self.reserved_bytes += size
        self.note_change(True, tier, address, size)
        return True

    cdef int unreserve(self, int tier, uint64_t address, uint64_t size) except -1:
        self.budget.reserved_bytes -= size
        self.reserved_bytes -= size
        return self.note_change(False, tier, address, size)

    cdef int note_change(self, bint reserved, int tier, uint64_t address, uint64_t size) except -1:
        if self.changes is not None and size:
            self.changes.append((reserved, tier, address, size))
        return 0


cdef class BestFit(Allocator):
    """One address range. A request takes the front of the smallest hole that fits, lowest first.

    The range is reserved up to its highest block, and grows only when no hole fits.
    """

    cdef Block *top  # An empty, used block at the end of what is reserved.
    cdef uint64_t limit

    def __cinit__(self, Budget budget):
        self.top = self.new_block(0, budget.claim(budget.capacity), 0)
        self.top.used = True
        self.limit = budget.next_address

    cdef Block *carve(self, uint64_t size) except? NULL:
        """Take exactly this size from the best hole, or else from the end of the range."""
        cdef Block *block = self.fitting(0, size)
        if block != NULL:
            self.remove_free(block)
            if block.size > size:
                self.add_free(self.split(block, size))
        elif self.top.address + size <= self.limit and self.reserve(0, self.top.address, size):
            block = self.top
            block.size = size
            self.top = self.split(block, size)
            self.top.used = True
        return block

    cdef int uncarve(self, Block *block) except -1:
        """Free a block. If it is the highest, the reserved range shrinks."""
        block = self.merged(block)
        if block.higher != self.top:
            self.add_free(block)
            return 0
        self.unreserve(0, block.address, block.size)
        self.absorb_higher(block)
        block.size = 0
        block.used = True
        self.top = block
        return 0

    cdef Block *_normal(self, uint64_t size) except? NULL:
        return self.carve(size)

    cdef Block *_take(self, uint64_t size, uint64_t stream, int pages) except? NULL:
        cdef uint64_t padded = round_up(round_up(size, 32) + (0 if pages & UNPADDED else 32), 64)
        cdef Block *block = NULL
        pages &= ~UNPADDED
        if pages == GIANT:
            return self.carve(round_up(size, 1 << 30))
        if pages == HUGE_ONLY or (pages == HUGE_FIRST and size > MIB):
            block = self.carve(round_up(padded, PAGE))
        if block != NULL or pages == HUGE_ONLY:
            return block
        return self._normal(padded)

    cdef int _give(self, Block *block) except -1:
        return self.uncarve(block)


cdef enum:
    LARGE = 0
    SMALL = 1
    TINY = 2
    LARGEST_TINY = 4096
    SLAB = 65536


cdef class Tiered(BestFit):
    """An allocator of three tiers, each of which takes its memory from the one above.

    Large requests get whole 2 MiB pages. Small ones get buddies, which are halves of halves of a page. Tiny ones get
    a size class within a slab, which is a buddy of 64 KiB. An empty slab or page goes back to the tier above.

    A key is 0 for pages, 1 for buddies, or 2 and up for a class.
    """

    tiers = ("large", "small", "tiny")
    cdef dict parents

    def __cinit__(self, Budget budget):
        self.parents = {}

    cdef int _tier(self, Block *block) noexcept:
        return min(block.key, <uint64_t>TINY)

    cdef Block *_lend(self, Block *parent, uint64_t key) except? NULL:
        """Hand a block to the tier below, and return a free block of that tier which covers it."""
        if parent == NULL:
            return NULL
        cdef Block *block = self.new_block(key, parent.address, parent.size)
        parent.used = True
        self.parents[parent.address + parent.key] = <uintptr_t>parent
        self.note_change(False, parent.key, parent.address, parent.size)
        self.note_change(True, parent.key + 1, parent.address, parent.size)
        return block

    cdef Block *_normal(self, uint64_t size) except? NULL:
        if size > MIB:
            return self.carve(round_up(size, PAGE))
        if size > LARGEST_TINY:
            return self._buddy(size)
        cdef uint64_t step = 64
        cdef uint64_t key = TINY
        while size > 8 * step:  # Eight classes up to 512 bytes, then four to each doubling.
            step *= 2
            key += 4
        size = round_up(size, step)
        key += size // step
        cdef Block *block = self.fitting(key, size)
        if block != NULL:
            self.remove_free(block)
        else:
            block = self._lend(self._buddy(SLAB), key)
        if block != NULL and block.size > size:
            self.add_free(self.split(block, size))
        return block

    cdef Block *_buddy(self, uint64_t size) except? NULL:
        cdef Block *block = self.fitting(SMALL, size)
        if block != NULL:
            self.remove_free(block)
        else:
            block = self._lend(self.carve(PAGE), SMALL)
        while block != NULL and block.size >= 2 * size:
            self.add_free(self.split(block, block.size // 2))
        return block

    cdef int _give(self, Block *block) except -1:
        cdef Block *other
        cdef int tier = self._tier(block)
        if tier == LARGE:
            return self.uncarve(block)
        if tier == TINY:
            block = self.merged(block)
        while tier == SMALL and block.size < PAGE:
            other = block.lower if block.address & block.size else block.higher
            if other.used or other.size != block.size:
                break
            self.remove_free(other)
            block = other if other == block.lower else block
            self.absorb_higher(block)
        if block.lower != NULL or block.higher != NULL:
            self.add_free(block)
            return 0
        # The whole slab or page is free, so it goes back to the tier above.
        other = <Block *><uintptr_t>self.parents.pop(block.address + tier - 1)
        self.note_change(False, tier, block.address, block.size)
        self.note_change(True, tier - 1, block.address, block.size)
        self.recycle(block)
        other.used = False
        return self._give(other)
