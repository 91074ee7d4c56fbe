"""Pools of hardware ids."""


cdef class IdPool:
    """Ids 0 to capacity - 1, handed out in rotation so that a freed one comes back last."""

    cdef readonly Py_ssize_t capacity
    cdef Py_ssize_t following
    cdef set taken

    def __cinit__(self, Py_ssize_t capacity):
        self.capacity = capacity
        self.taken = set()

    @property
    def used(self):
        return len(self.taken)

    def take(self):
        """Return a free id, or None when all are in use."""
        if len(self.taken) >= self.capacity:
            return None
        while self.following in self.taken:
            self.following = (self.following + 1) % self.capacity
        found = self.following
        self.following = (self.following + 1) % self.capacity
        self.taken.add(found)
        return found

    def give_back(self, Py_ssize_t number):
        self.taken.remove(number)
