"""The record buffer: a ring of bytes from the simulating process to the one that writes SQLite.

Every record is in shared memory as soon as it is made, so a crash of the producer loses none. A record is an
8-byte tag, which holds its size and its kind, and then that many bytes. The header counts all bytes ever written and
ever taken, and each end changes only its own count, so the two need no lock.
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
    # A batch with fewer rows uses the general statement, since preparing a special one would take longer than it saves.
    FEWEST_FOR_OWN_STATEMENT = 1000
    KIND_BITS = 8
    KIND_MASK = 255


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
    """The producing end. When the ring is full it calls `on_full`, or if there is none waits for the consumer."""

    def __init__(self, memory, on_full=None):
        self.on_full = on_full

    cdef int _copy(self, const unsigned char *source, uint64_t size) except -1:
        cdef uint64_t written = self.header.written
        cdef uint64_t room, at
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
        cdef uint64_t tag = size << KIND_BITS | kind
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
    bint reported  # Whether the task has ended, so that its whole row is written.


cdef class Rows:
    """Fixed-size rows of one table."""

    cdef int64_t *values
    cdef readonly Py_ssize_t count
    cdef Py_ssize_t width, room

    def __cinit__(self, Py_ssize_t width):
        self.width = width

    def __dealloc__(self):
        free(self.values)

    cdef int add(self, const int64_t *fields, Py_ssize_t given) except -1:
        """Append a row, with NULL in the fields beyond those that are given."""
        cdef int64_t *row
        cdef Py_ssize_t i
        if self.count == self.room:
            row = <int64_t *>realloc(self.values, (2 * self.room + 256) * self.width * sizeof(int64_t))
            if row == NULL:
                raise MemoryError
            self.values = row
            self.room = 2 * self.room + 256
        row = self.values + self.count * self.width
        memcpy(row, fields, given * sizeof(int64_t))
        for i in range(given, self.width):
            row[i] = NONE
        self.count += 1
        return 0

    def flat(self, tuple names):
        """Return the columns and the values for `insert_flat`.

        A column that has the same value in every row becomes a constant of the statement, which saves binding it.
        """
        cdef Py_ssize_t row, column
        cdef Py_ssize_t width = 0
        cdef Py_ssize_t[TASK_FIELDS] bound
        cdef bint varies, has_null
        cdef int64_t first, value
        cdef list columns = []
        for column in range(self.width):
            varies = has_null = self.count < FEWEST_FOR_OWN_STATEMENT
            first = self.values[column] if self.count else NONE
            for row in range(self.count):
                value = self.values[row * self.width + column]
                varies |= value != first
                has_null |= value == NONE
            if varies:
                bound[width] = column
                width += 1
                mark = "?" if has_null else ""
            else:
                mark = "=NULL" if has_null else f"={first}"
            columns.append(names[column] + mark)
        cdef list values = [None] * (self.count * width)
        for row in range(self.count):
            for column in range(width):
                values[row * width + column] = self.values[row * self.width + bound[column]]
        return tuple(columns), values


cdef class Batch:
    """Rows to insert. Those in `tasks_again` and `calls_again` replace rows that were written before."""

    cdef readonly Rows tasks, tasks_again, calls, calls_again
    cdef readonly list packed

    def __cinit__(self):
        self.tasks = Rows(TASK_FIELDS)
        self.tasks_again = Rows(TASK_FIELDS)
        self.calls = Rows(CALL_FIELDS)
        self.calls_again = Rows(CALL_FIELDS)
        self.packed = []


cdef class Drain(Ring):
    """The consuming end. It holds submissions back for a while, so that most tasks are written once, when they end."""

    cdef bytearray partial  # The bytes that were taken and do not yet make a whole record.
    cdef Submitted *window  # The submissions that are held back, in the order of their ids.
    cdef int64_t first_id  # The id of the first of them.
    cdef int64_t held  # How many there are.
    cdef int64_t room  # How many fit in the window.
    cdef int64_t aged  # How many of them were there already at the last `take_pending`.

    def __init__(self, memory):
        self.partial = bytearray()

    def __dealloc__(self):
        free(self.window)

    @property
    def backlog(self):
        """The number of bytes that wait in the ring."""
        return load_acquire(&self.header.written) - self.header.taken

    def abandon(self):
        """Tell the producer that nobody reads any more."""
        store_release(&self.header.abandoned, 1)

    def take(self, uint64_t limit):
        """Take up to `limit` bytes from the ring, and return the records that are whole now."""
        cdef uint64_t taken = self.header.taken
        cdef uint64_t at = taken % self.capacity
        cdef uint64_t size = min(load_acquire(&self.header.written) - taken, limit, self.capacity)
        cdef uint64_t before_wrap = min(size, self.capacity - at)
        cdef uint64_t have = len(self.partial)
        cdef uint64_t tag, record_bytes
        PyByteArray_Resize(self.partial, have + size)
        cdef char *start = PyByteArray_AS_STRING(self.partial)
        memcpy(start + have, self.data + at, before_wrap)
        memcpy(start + have + before_wrap, self.data, size - before_wrap)
        store_release(&self.header.taken, taken + size)
        have += size

        cdef Batch batch = Batch()
        at = 0
        while have - at >= sizeof(tag):
            memcpy(&tag, start + at, sizeof(tag))
            record_bytes = tag >> KIND_BITS
            if have - at - sizeof(tag) < record_bytes:
                break
            self._add_record(batch, tag & KIND_MASK, start + at + sizeof(tag), record_bytes)
            at += sizeof(tag) + record_bytes
        del self.partial[:at]
        return batch

    cdef int _add_record(self, Batch batch, int kind, const char *payload, uint64_t size) except -1:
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
                return batch.tasks.add(fields, TASK_FIELDS)
            return batch.tasks_again.add(fields, TASK_FIELDS)
        return (batch.calls if kind == CALL else batch.calls_again).add(fields, CALL_FIELDS)

    cdef int _hold(self, const int64_t *fields) except -1:
        cdef Submitted *grown
        if self.held == self.room:
            grown = <Submitted *>realloc(self.window, (2 * self.room + 1024) * sizeof(Submitted))
            if grown == NULL:
                raise MemoryError
            self.window = grown
            self.room = 2 * self.room + 1024
        if self.held == 0:
            self.first_id = fields[0]
        memcpy(self.window[self.held].fields, fields, SUBMIT_FIELDS * sizeof(int64_t))
        self.window[self.held].reported = False
        self.held += 1
        return 0

    def take_pending(self, bint everything):
        """Return rows for the unfinished tasks that were held since before the last call, or with `everything` all."""
        cdef Batch batch = Batch()
        cdef int64_t i
        cdef int64_t count = self.held if everything else self.aged
        for i in range(count):
            if not self.window[i].reported:
                batch.tasks.add(self.window[i].fields, SUBMIT_FIELDS)
        if count:
            memmove(self.window, self.window + count, (self.held - count) * sizeof(Submitted))
        self.first_id += count
        self.held -= count
        self.aged = self.held
        return batch
