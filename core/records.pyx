"""The record buffer: a ring of bytes from the simulating process to the one that writes SQLite.

Every record is in shared memory as soon as it is made, so a crash of the producer loses none.
"""

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memmove
from posix.unistd cimport usleep

cdef extern from *:
    """
    #define load_acquire(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
    #define store_release(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
    """
    uint64_t load_acquire(uint64_t *) nogil
    void store_release(uint64_t *, uint64_t) nogil

cdef enum:
    HEADER_BYTES = 128


cdef class Ring:
    """One end of a ring over a writable buffer, which starts out zeroed."""

    def __cinit__(self, memory, *_):
        self.memory = memory
        if self.memory.shape[0] < 2 * HEADER_BYTES:
            raise ValueError("the record buffer is too small")
        self.header = <Header *>&self.memory[0]
        self.data = &self.memory[HEADER_BYTES]
        self.capacity = self.memory.shape[0] - HEADER_BYTES

    @property
    def interrupts(self):
        """How many interrupt signals the producer has seen."""
        return load_acquire(&self.header.interrupts)


cdef class Recorder(Ring):
    """The producer. When the ring is full it calls `on_full`, or else waits for the consumer."""

    def __init__(self, memory, on_full=None):
        self.on_full = on_full

    cdef int _copy(self, const unsigned char *source, uint64_t size) except -1:
        cdef uint64_t written = self.header.written, room, at
        while size:
            room = self.capacity - (written - load_acquire(&self.header.taken))
            if room == 0:
                if load_acquire(&self.header.abandoned):
                    self.detached = True
                    return 0
                if self.on_full is not None:
                    self.on_full()
                else:
                    usleep(500)  # With the GIL held, so that no other record cuts into this one.
                continue
            at = written % self.capacity
            room = min(room, size, self.capacity - at)
            memcpy(self.data + at, source, room)
            source += room
            size -= room
            written += room
            store_release(&self.header.written, written)
        return 0

    cdef int put(self, int kind, const void *payload, uint64_t size) except -1:
        cdef uint64_t tag = size << 8 | kind
        if not self.detached:
            self._copy(<const unsigned char *>&tag, sizeof(tag))
            self._copy(<const unsigned char *>payload, size)
        return 0

    def put_packed(self, bytes packed not None):
        """Queue an encoded row of a table that has no fixed-size record."""
        self.put(PACKED, <const char *>packed, len(packed))

    def count_interrupt(self):
        if not self.detached:
            store_release(&self.header.interrupts, self.header.interrupts + 1)

    def detach(self):
        """Drop all later records."""
        self.detached = True


ctypedef struct Submitted:
    int64_t fields[SUBMIT_FIELDS]
    bint reported


cdef class Batch:
    """Rows to insert. Fixed-size rows lie flat, as multi-row statements bind them."""

    cdef readonly list tasks, tasks_again, calls, calls_again, packed

    def __cinit__(self):
        self.tasks, self.tasks_again, self.calls, self.calls_again, self.packed = [], [], [], [], []


cdef int extend(list flat, const int64_t *fields, int count) except -1:
    cdef int i
    for i in range(count):
        flat.append(fields[i])
    return 0


cdef class Drain(Ring):
    """The consumer. It holds submissions back, so that most tasks are written once, when they end."""

    cdef bytearray partial
    cdef Submitted *window
    cdef int64_t first_id, held, room, aged

    def __init__(self, memory):
        self.partial = bytearray()

    def __dealloc__(self):
        free(self.window)

    @property
    def backlog(self):
        """Bytes waiting in the ring."""
        return load_acquire(&self.header.written) - self.header.taken

    def abandon(self):
        """Tell the producer that nobody reads any more."""
        store_release(&self.header.abandoned, 1)

    def take(self, uint64_t limit):
        """The whole records among the next `limit` bytes."""
        cdef uint64_t taken = self.header.taken, at = taken % self.capacity
        cdef uint64_t size = min(load_acquire(&self.header.written) - taken, limit, self.capacity)
        cdef uint64_t front = min(size, self.capacity - at), have = len(self.partial), tag
        PyByteArray_Resize(self.partial, have + size)
        cdef char *start = PyByteArray_AS_STRING(self.partial)
        memcpy(start + have, self.data + at, front)
        memcpy(start + have + front, self.data, size - front)
        store_release(&self.header.taken, taken + size)
        have += size

        cdef Batch batch = Batch()
        at = 0
        while have - at >= sizeof(tag):
            memcpy(&tag, start + at, sizeof(tag))
            if have - at - sizeof(tag) < tag >> 8:
                break
            self._sort(batch, tag & 255, start + at + sizeof(tag), tag >> 8)
            at += sizeof(tag) + (tag >> 8)
        del self.partial[:at]
        return batch

    cdef int _sort(self, Batch batch, int kind, const char *payload, uint64_t size) except -1:
        cdef int64_t fields[TASK_FIELDS]
        cdef int64_t index
        if kind == PACKED:
            batch.packed.append(PyBytes_FromStringAndSize(payload, size))
            return 0
        if size > sizeof(fields):
            raise ValueError("the record buffer is damaged")
        memcpy(fields, payload, size)
        if kind == SUBMIT:
            return self._hold(fields)
        if kind == TASK:
            index = fields[0] - self.first_id
            if 0 <= index < self.held and not self.window[index].reported:
                self.window[index].reported = True
                return extend(batch.tasks, fields, TASK_FIELDS)
            return extend(batch.tasks_again, fields, TASK_FIELDS)
        return extend(batch.calls if kind == CALL else batch.calls_again, fields, CALL_FIELDS)

    cdef int _hold(self, const int64_t *fields) except -1:
        cdef Submitted *grown
        if self.held == self.room:
            grown = <Submitted *>realloc(self.window, (2 * self.room + 1024) * sizeof(Submitted))
            if grown == NULL:
                raise MemoryError
            self.window, self.room = grown, 2 * self.room + 1024
        if self.held == 0:
            self.first_id = fields[0]
        memcpy(self.window[self.held].fields, fields, SUBMIT_FIELDS * sizeof(int64_t))
        self.window[self.held].reported = False
        self.held += 1
        return 0

    def take_pending(self, bint everything):
        """Rows for unfinished tasks: those held since the last call, or all of them."""
        cdef Batch batch = Batch()
        cdef int64_t i, count = self.held if everything else self.aged
        for i in range(count):
            if not self.window[i].reported:
                extend(batch.tasks, self.window[i].fields, SUBMIT_FIELDS)
                batch.tasks.extend([NONE] * (TASK_FIELDS - SUBMIT_FIELDS))
        if count:
            memmove(self.window, self.window + count, (self.held - count) * sizeof(Submitted))
        self.first_id += count
        self.held -= count
        self.aged = self.held
        return batch
