"""Times the instructions of one block on the pipes of one core, in cycles.

The scalar unit issues every instruction in program order, and runs its own. Each other pipe works through
its queue in order. An instruction holds its pipe for `cycles`, and its result arrives `latency` later.
Only flags and barriers order one pipe after another.
"""

from libc.stdint cimport int32_t, int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

cdef enum:
    PIPES = 7
    SCALAR = 0
    ISSUE_CYCLES = 2

cdef enum:  # The columns of `code`.
    PIPE, KIND, CYCLES, LATENCY, PARTNER

cdef enum:
    WORK, SET, WAIT, BARRIER

cdef enum:  # The columns of `times`.
    ISSUED, START, END

ctypedef struct Pipe:
    Py_ssize_t head  # Its next instruction.
    int64_t free_at  # When it can start another.
    int64_t done_at  # When the results of all that it has started are there.
    int32_t[PIPES] seen  # For each pipe, the last instruction that it knows to be over.


cdef inline void join(int32_t *into, const int32_t *other) noexcept nogil:
    cdef int p
    for p in range(PIPES):
        if other[p] > into[p]:
            into[p] = other[p]


cdef inline bint execute(
    Pipe *pipe, Py_ssize_t i, const int64_t[:, ::1] code, int64_t[:, ::1] times, int32_t[:, ::1] seen
) noexcept nogil:
    """Run instruction `i` on its pipe. Return false if it waits for a flag that is not set yet."""
    cdef int64_t start = max(times[i, ISSUED], pipe.free_at)
    cdef int64_t partner = code[i, PARTNER]
    cdef int64_t end
    if code[i, KIND] == WAIT:
        times[i, START] = start
        if partner < 0 or times[partner, END] < 0:
            return False
        end = pipe.free_at = max(start, times[partner, END])
        join(pipe.seen, &seen[partner, 0])
    elif code[i, KIND] == SET:
        start = max(start, pipe.done_at)
        end = start + 1
    else:
        pipe.free_at = start + code[i, CYCLES]
        end = pipe.done_at = max(pipe.free_at + code[i, LATENCY], pipe.done_at)
    times[i, START] = start
    times[i, END] = end
    join(pipe.seen, &seen[i, 0])
    pipe.seen[code[i, PIPE]] = <int32_t>i
    memcpy(&seen[i, 0], pipe.seen, sizeof(pipe.seen))
    return True


cdef bint issue(
    Pipe *pipes, Py_ssize_t i, const int64_t[:, ::1] code, int64_t[:, ::1] times, int32_t[:, ::1] seen
) noexcept nogil:
    """Have the scalar unit issue instruction `i`. Return false if it has to wait."""
    cdef Pipe *scalar = &pipes[SCALAR]
    cdef int p
    cdef int64_t before = scalar.free_at
    times[i, ISSUED] = before + ISSUE_CYCLES
    memcpy(&seen[i, 0], scalar.seen, sizeof(scalar.seen))
    if code[i, PIPE] != SCALAR:
        scalar.free_at = times[i, ISSUED]
        return True
    if code[i, KIND] != BARRIER:
        if not execute(scalar, i, code, times, seen):
            return False
        scalar.free_at = max(scalar.free_at, times[i, ISSUED])
        return True
    times[i, START] = times[i, ISSUED]
    for p in range(1, PIPES):
        if pipes[p].head < i:
            return False
    scalar.free_at = times[i, ISSUED]
    for p in range(1, PIPES):
        scalar.free_at = max(scalar.free_at, pipes[p].free_at, pipes[p].done_at)
        join(scalar.seen, pipes[p].seen)
    times[i, END] = scalar.free_at
    scalar.seen[SCALAR] = <int32_t>i
    memcpy(&seen[i, 0], scalar.seen, sizeof(scalar.seen))
    return True


def run(const int64_t[:, ::1] code not None, Py_ssize_t first, Py_ssize_t stop, int64_t[:, ::1] times not None,
        int32_t[:, ::1] seen not None):
    """Fill in the rows [first, stop) of `times` and `seen`.

    A row of `code` is pipe, kind, cycles, latency and, for a wait, the row of its set or -1. A row of `times` is
    when it was issued, started and ended; -1 for never. A row of `seen` is, for each pipe, the last of its
    instructions that is bound to be over by then.
    """
    cdef Py_ssize_t i
    cdef Py_ssize_t count = code.shape[0]
    cdef Py_ssize_t issued = first
    cdef Pipe[PIPES] pipes
    cdef int p, q
    cdef bint moved = True
    if not (0 <= first <= stop <= count < 1 << 31 and times.shape[0] == seen.shape[0] == count):
        raise ValueError("the tables differ in length")
    if (code.shape[1], times.shape[1], seen.shape[1]) != (5, 3, PIPES):
        raise ValueError("a table has the wrong columns")
    for i in range(first, stop):
        if not (0 <= code[i, PIPE] < PIPES and 0 <= code[i, CYCLES] < 1 << 30 and 0 <= code[i, LATENCY] < 1 << 30):
            raise ValueError(f"instruction {i} has an impossible pipe or cost")
        if code[i, PARTNER] != -1 and not first <= code[i, PARTNER] < stop:
            raise ValueError(f"instruction {i} waits for another block")
    # For each instruction, the next one on its pipe.
    cdef Py_ssize_t *following = <Py_ssize_t *>malloc((stop - first + 1) * sizeof(Py_ssize_t))
    if following == NULL:
        raise MemoryError
    for p in range(PIPES):
        pipes[p].head = stop
        pipes[p].free_at = 0
        pipes[p].done_at = 0
        for q in range(PIPES):
            pipes[p].seen[q] = -1
    for i in reversed(range(first, stop)):
        following[i - first] = pipes[code[i, PIPE]].head
        pipes[code[i, PIPE]].head = i
        times[i, ISSUED] = times[i, START] = times[i, END] = -1
    while moved:
        moved = False
        while issued < stop and issue(pipes, issued, code, times, seen):
            issued += 1
            moved = True
        for p in range(1, PIPES):
            while pipes[p].head < issued and execute(&pipes[p], pipes[p].head, code, times, seen):
                pipes[p].head = following[pipes[p].head - first]
                moved = True
    free(following)
