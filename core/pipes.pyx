"""Times the instructions of each block on the pipes of its core, in cycles.

The scalar unit issues every instruction in program order, and runs its own. Each other pipe works through
its queue in order. An instruction holds its pipe for `cycles`, and its result arrives `latency` later.
Only flags and barriers order one pipe after another, and only meetings order one block after another.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from npudbg._core.instructions cimport (
    ARRIVE, BARRIER, COLUMNS, CYCLES, LATENCY, MEET, OP, PARTNER, PIPE, PIPE_BARRIER, PIPES, SCALAR, SET_FLAG,
    WAIT_FLAG,
)

cdef enum:
    ISSUE_CYCLES = 2

cdef int64_t LONGEST_CYCLES = 1LL << 40

cdef enum:  # The columns of `times`.
    ISSUED, START, END

ctypedef struct Pipe:
    Py_ssize_t head  # Its next instruction.
    int64_t free_at  # When it can start another.
    int64_t done_at  # When the results of all that it has started are there.
    int32_t last  # The latest instruction that it has started.
    int32_t[PIPES] seen  # For each pipe, the last instruction that it knows to be over.

ctypedef struct Core:
    Py_ssize_t issued, stop
    Pipe[PIPES] pipes

ctypedef struct Meeting:
    int64_t missing  # How many have yet to arrive.
    int64_t whole_at


cdef inline void join(int32_t *into, const int32_t *other) noexcept nogil:
    cdef int p
    for p in range(PIPES):
        if other[p] > into[p]:
            into[p] = other[p]


@cython.final
@cython.internal
cdef class Schedule:
    cdef const int64_t[:, ::1] code
    cdef int64_t[:, ::1] times
    cdef int32_t[:, ::1] seen
    cdef int loose_pipes
    cdef Core *cores
    cdef Meeting *meetings
    cdef Py_ssize_t *following  # For each instruction, the next one on its pipe.

    def __dealloc__(self):
        free(self.cores)
        free(self.meetings)
        free(self.following)

    cdef bint execute(self, Pipe *pipe, Py_ssize_t i) noexcept:
        """Run instruction `i` on its pipe. Return false if it waits for something that has not happened yet."""
        cdef const int64_t *row = &self.code[i, 0]
        cdef int64_t start = max(self.times[i, ISSUED], pipe.free_at)
        cdef int64_t partner = row[PARTNER]
        cdef int64_t end
        self.times[i, START] = start
        if row[OP] == WAIT_FLAG:
            if partner < 0 or self.times[partner, END] < 0:
                return False
            end = pipe.free_at = max(start, self.times[partner, END])
            join(pipe.seen, &self.seen[partner, 0])
            pipe.seen[self.code[partner, PIPE]] = max(pipe.seen[self.code[partner, PIPE]], <int32_t>partner)
        elif row[OP] == MEET:
            if self.meetings[partner].missing:
                return False
            end = pipe.free_at = max(start, self.meetings[partner].whole_at) + row[LATENCY]
        elif row[OP] == SET_FLAG or row[OP] == ARRIVE:
            self.times[i, START] = max(start, pipe.done_at)
            end = self.times[i, START] + 1
            if row[OP] == ARRIVE:
                self.meetings[partner].missing -= 1
                self.meetings[partner].whole_at = max(self.meetings[partner].whole_at, end)
        elif row[OP] == PIPE_BARRIER:
            end = pipe.free_at = max(start, pipe.done_at)
        else:
            pipe.free_at = start + row[CYCLES]
            end = pipe.done_at = max(pipe.free_at + row[LATENCY], pipe.done_at)
        self.times[i, END] = end
        join(pipe.seen, &self.seen[i, 0])
        pipe.last = <int32_t>i
        if row[OP] == PIPE_BARRIER or not self.loose_pipes >> row[PIPE] & 1:
            pipe.seen[row[PIPE]] = pipe.last
        memcpy(&self.seen[i, 0], pipe.seen, sizeof(pipe.seen))
        return True

    cdef bint issue(self, Pipe *pipes, Py_ssize_t i) noexcept:
        """Have the scalar unit issue instruction `i`. Return false if it has to wait."""
        cdef Pipe *scalar = &pipes[SCALAR]
        cdef int p
        cdef int64_t issued_at = scalar.free_at + ISSUE_CYCLES
        self.times[i, ISSUED] = issued_at
        memcpy(&self.seen[i, 0], scalar.seen, sizeof(scalar.seen))
        if self.code[i, PIPE] != SCALAR:
            scalar.free_at = issued_at
            return True
        if self.code[i, OP] != BARRIER:
            if not self.execute(scalar, i):
                return False
            scalar.free_at = max(scalar.free_at, issued_at)
            return True
        self.times[i, START] = issued_at
        for p in range(1, PIPES):
            if pipes[p].head < i:
                return False
        scalar.free_at = issued_at
        for p in range(1, PIPES):
            scalar.free_at = max(scalar.free_at, pipes[p].free_at, pipes[p].done_at)
            scalar.seen[p] = pipes[p].last
        self.times[i, END] = scalar.free_at
        scalar.seen[SCALAR] = <int32_t>i
        memcpy(&self.seen[i, 0], scalar.seen, sizeof(scalar.seen))
        return True

    cdef int prepare(self, Core *core, Py_ssize_t first, Py_ssize_t stop) except -1:
        cdef Py_ssize_t i
        cdef int p, q
        cdef const int64_t *row
        core.issued = first
        core.stop = stop
        for p in range(PIPES):
            core.pipes[p].head = stop
            core.pipes[p].last = -1
            for q in range(PIPES):
                core.pipes[p].seen[q] = -1
        for i in reversed(range(first, stop)):
            row = &self.code[i, 0]
            if not (0 <= row[PIPE] < PIPES and 0 <= row[CYCLES] < LONGEST_CYCLES and 0 <= row[LATENCY] < 1 << 30):
                raise ValueError(f"instruction {i} has an impossible pipe or cost")
            if row[OP] == ARRIVE or row[OP] == MEET:
                if not 0 <= row[PARTNER] < self.code.shape[0]:
                    raise ValueError(f"instruction {i} names no meeting")
                self.meetings[row[PARTNER]].missing += row[OP] == ARRIVE
            elif row[PARTNER] != -1 and not first <= row[PARTNER] < stop:
                raise ValueError(f"instruction {i} waits for another block")
            self.following[i] = core.pipes[row[PIPE]].head
            core.pipes[row[PIPE]].head = i
            self.times[i, ISSUED] = self.times[i, START] = self.times[i, END] = -1
        return 0

    cdef bint advance(self, Core *core) noexcept:
        """Take a core as far as it can go. Return whether it moved."""
        cdef bint moved = True
        cdef int rounds = 0
        cdef int p
        while moved:
            moved = False
            rounds += 1
            while core.issued < core.stop and self.issue(core.pipes, core.issued):
                core.issued += 1
                moved = True
            for p in range(1, PIPES):
                while core.pipes[p].head < core.issued and self.execute(&core.pipes[p], core.pipes[p].head):
                    core.pipes[p].head = self.following[core.pipes[p].head]
                    moved = True
        return rounds > 1


def run(const int64_t[:, ::1] code not None, list block_starts not None, int loose_pipes,
        int64_t[:, ::1] times not None, int32_t[:, ::1] seen not None):
    """Fill in `times` and `seen`, which have a row for each instruction.

    A row of `times` is when it was issued, started and ended; -1 for never. A row of `seen` is, for each pipe, the
    last of its instructions that is bound to be over by then. `loose_pipes` has a bit for each pipe on which an
    instruction may overtake the one before, so that only a flag or a barrier proves that one to be over.
    """
    cdef Py_ssize_t count = code.shape[0]
    cdef Py_ssize_t blocks = len(block_starts)
    cdef Py_ssize_t block, first, stop
    cdef bint moved = True
    if not (count < 1 << 31 and times.shape[0] == seen.shape[0] == count):
        raise ValueError("the tables differ in length")
    if (code.shape[1], times.shape[1], seen.shape[1]) != (COLUMNS, 3, PIPES):
        raise ValueError("a table has the wrong columns")
    cdef Schedule schedule = Schedule()
    schedule.code = code
    schedule.times = times
    schedule.seen = seen
    schedule.loose_pipes = loose_pipes
    schedule.cores = <Core *>calloc(blocks + 1, sizeof(Core))
    schedule.meetings = <Meeting *>calloc(count + 1, sizeof(Meeting))
    schedule.following = <Py_ssize_t *>calloc(count + 1, sizeof(Py_ssize_t))
    if schedule.cores == NULL or schedule.meetings == NULL or schedule.following == NULL:
        raise MemoryError
    for block in range(blocks):
        first = block_starts[block]
        stop = block_starts[block + 1] if block + 1 < blocks else count
        if not 0 <= first <= stop <= count:
            raise ValueError("the blocks are out of order")
        schedule.prepare(&schedule.cores[block], first, stop)
    while moved:
        moved = False
        for block in range(blocks):
            moved |= schedule.advance(&schedule.cores[block])
