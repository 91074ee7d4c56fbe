"""The running totals that PyTorch's `memory_stats` shows."""

_FIGURES = (
    "allocation", "allocated_bytes", "active", "active_bytes", "requested_bytes", "segment", "reserved_bytes",
    "inactive_split", "inactive_split_bytes", "oversize_allocations", "oversize_segments",
)
_POOLS = ("all", "small_pool", "large_pool")


cdef inline void add(Total *total, int64_t amount) noexcept:
    total.current += amount
    total.peak = max(total.peak, total.current)
    if amount > 0:
        total.allocated += amount
    else:
        total.freed -= amount


cdef class Tally:
    """Each figure's current value, its peak, and all that was ever added to it and taken from it."""

    def __init__(self, int64_t oversize_bytes):
        self.oversize_bytes = oversize_bytes

    cdef void change(self, Figure figure, bint is_small, int64_t amount) noexcept:
        add(&self.totals[<int>figure][0], amount)
        add(&self.totals[<int>figure][1 if is_small else 2], amount)

    def count_held(self, bint is_small, int sign, int64_t actual_bytes):
        """Count a block that the program gets (`sign` 1) or lets go of (-1)."""
        self.change(ALLOCATION, is_small, sign)
        self.change(ALLOCATED_BYTES, is_small, sign * actual_bytes)
        if actual_bytes >= self.oversize_bytes:
            self.change(OVERSIZE_ALLOCATIONS, is_small, sign)

    def count_active(self, bint is_small, int sign, int64_t actual_bytes, int64_t requested_bytes):
        """Count a block that leaves the cache (`sign` 1) or returns to it (-1)."""
        self.change(ACTIVE, is_small, sign)
        self.change(ACTIVE_BYTES, is_small, sign * actual_bytes)
        self.change(REQUESTED_BYTES, is_small, sign * requested_bytes)

    def count_reserved(self, bint is_small, int segments, int64_t size_bytes):
        self.change(SEGMENT, is_small, segments)
        self.change(RESERVED_BYTES, is_small, size_bytes)
        if max(size_bytes, -size_bytes) >= self.oversize_bytes:
            self.change(OVERSIZE_SEGMENTS, is_small, segments)

    def reset_peaks(self):
        cdef int figure, pool
        for figure in range(FIGURES):
            for pool in range(3):
                self.totals[figure][pool].peak = self.totals[figure][pool].current

    def reset_sums(self):
        cdef int figure, pool
        for figure in range(FIGURES):
            for pool in range(3):
                self.totals[figure][pool].allocated = 0
                self.totals[figure][pool].freed = 0

    def nested(self):
        """Return the totals as dicts: by figure, by pool, and by `current`, `peak`, `allocated` or `freed`."""
        cdef int figure, pool
        found = {}
        for figure in range(FIGURES):
            if figure >= OVERSIZE_ALLOCATIONS:  # These are not shown by pool.
                found[_FIGURES[figure]] = self.totals[figure][0]
                continue
            by_pool = found[_FIGURES[figure]] = {}
            for pool in range(3):
                by_pool[_POOLS[pool]] = self.totals[figure][pool]
        return found
