"""Vector clocks. Streams and host threads each have a slot, and a stream's ticks are its tasks' ids."""

cimport cython
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy


@cython.final
cdef class Clock:
    """All that is known to be over. A clock never changes, so tasks share one until their stream learns more."""

    def __dealloc__(self):
        free(self.ticks)

    cpdef bint covers(self, int slot, int64_t tick) noexcept:
        return tick <= (self.ticks[slot] if 0 <= slot < self.size else 0)

    cdef bint _includes(self, Clock other) noexcept:
        cdef int slot
        for slot in range(other.size):
            if not self.covers(slot, other.ticks[slot]):
                return False
        return True

    cdef Clock _copy(self, int size):
        cdef Clock copy = Clock.__new__(Clock)
        copy.ticks = <int64_t *>calloc(size + 1, sizeof(int64_t))
        if copy.ticks == NULL:
            raise MemoryError
        copy.size = size
        if self.size and size:
            memcpy(copy.ticks, self.ticks, min(size, self.size) * sizeof(int64_t))
        return copy

    cpdef Clock advanced(self, int slot, int64_t tick):
        if slot < 0 or self.covers(slot, tick):
            return self
        cdef Clock later = self._copy(max(self.size, slot + 1))
        later.ticks[slot] = tick
        return later

    cpdef Clock joined(self, Clock other):
        """Return the clock of what either of the two knows."""
        if other is None or other is self or self._includes(other):
            return self
        if other._includes(self):
            return other
        cdef Clock both = self._copy(max(self.size, other.size))
        cdef int slot
        for slot in range(other.size):
            both.ticks[slot] = max(both.ticks[slot], other.ticks[slot])
        return both

    cdef Clock met(self, Clock other):
        """Return the clock of what both know."""
        if other is None or other._includes(self):
            return self
        cdef Clock common = self._copy(min(self.size, other.size))
        cdef int slot
        for slot in range(common.size):
            common.ticks[slot] = min(common.ticks[slot], other.ticks[slot])
        return common
