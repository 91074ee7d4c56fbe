"""A device's memory system: which buffers L2 holds, and the bandwidth that running tasks share.

A task's delay is settled when it starts. Tasks that are already running keep their pace, and the new one
gets the bandwidth that they leave, but never less than an equal share.
"""

cimport cython

cdef int64_t LONG_AGO = -(<int64_t>1 << 61)
cdef Py_ssize_t MOST_LINES = 200_000


@cython.final
cdef class Bus:
    """The way from one device's cores to its memory, through L2.

    `on_delay(task, cold_ns, shared_ns)` is called for each delayed task, and `on_start(task, end_ns, bytes)` for all.
    """

    def __cinit__(self, double bytes_per_ns, int64_t l2_bytes):
        self.bytes_per_ns = bytes_per_ns
        self.l2_bytes = l2_bytes
        self.ends = []
        self.lines = {}

    def line(self, int64_t address):
        """Return the state in L2 of the buffer that starts there."""
        if address not in self.lines:
            if len(self.lines) >= MOST_LINES:
                self.lines.clear()
            self.lines[address] = Line()
        return self.lines[address]


@cython.final
cdef class Line:
    """A buffer's state in L2. It stays there until as much as L2 holds has come in since its last use."""

    def __cinit__(self):
        self.filled_at = LONG_AGO


cdef int64_t use(Bus bus, tuple operand) except -1:
    """Bring an operand into L2, and return how many of its bytes were not there."""
    cdef Line line = <Line>operand[0]
    cdef int64_t size = operand[1]
    cdef int64_t room = bus.l2_bytes - (bus.filled_bytes - line.filled_at)
    cdef int64_t held = max(min(room, line.size_bytes), 0)
    cdef int64_t missed = max(size - held, 0)
    bus.filled_bytes += missed
    line.size_bytes = max(held, size)
    line.filled_at = bus.filled_bytes
    return missed


@cython.final
cdef class Demand:
    """What a launch asks of a bus. Operands are (address, bytes). `cold_*` come on top if no input is in L2."""

    def __cinit__(self, Bus bus not None, reads, writes, int64_t moved_bytes, int64_t cold_bytes, int64_t cold_ns):
        self.bus = bus
        self.reads = [(bus.line(address), min(size, bus.l2_bytes)) for address, size in reads]
        self.writes = [(bus.line(address), min(size, bus.l2_bytes)) for address, size in writes]
        self.moved_bytes = moved_bytes
        self.cold_bytes = cold_bytes
        self.cold_ns = cold_ns

    cdef int64_t start(self, object task, int64_t now_ns, int64_t base_ns) except -1:
        """Account for a task that starts now, and return how long it takes."""
        cdef Bus bus = self.bus
        cdef int64_t missed = 0
        cdef int64_t wanted = 0
        cdef int64_t shared_ns = 0
        cdef Py_ssize_t at
        for operand in self.reads:
            missed += use(bus, <tuple>operand)
            wanted += <int64_t>(<tuple>operand)[1]
        for operand in self.writes:
            use(bus, <tuple>operand)
        cdef double cold = <double>missed / wanted if missed else 0
        cdef int64_t cold_ns = <int64_t>(self.cold_ns * cold)
        cdef int64_t moved = self.moved_bytes + <int64_t>(self.cold_bytes * cold)
        cdef int64_t needs_ns = <int64_t>(moved / bus.bytes_per_ns)
        cdef int64_t end_ns = now_ns + base_ns + cold_ns
        cdef int64_t equal_share_end_ns
        if needs_ns:
            for at in reversed(range(len(bus.ends))):
                if <int64_t>bus.ends[at] <= now_ns:
                    del bus.ends[at]
            if bus.ends:
                bus.free_ns = max(bus.free_ns, now_ns) + needs_ns
                equal_share_end_ns = now_ns + needs_ns * (len(bus.ends) + 1)
                shared_ns = max(min(bus.free_ns, equal_share_end_ns) - end_ns, 0)
            else:
                bus.free_ns = now_ns + needs_ns
            bus.ends.append(end_ns + shared_ns)
        if (cold_ns or shared_ns) and bus.on_delay is not None:
            bus.on_delay(task, cold_ns, shared_ns)
        if bus.on_start is not None:
            bus.on_start(task, end_ns + shared_ns, moved)
        return end_ns + shared_ns - now_ns
