cimport cython
from libc.stdint cimport int64_t

# kernels/tile/program.py gives the same numbers to all of these, and says what they mean.
cdef enum:
    OP, PIPE, BLOCK, SITE, NOTE, MODE, PARTNER, FIRST, TARGETS, COUNT, CYCLES, LATENCY, COLUMNS

cdef enum:
    BUFFER, LAYOUT, OFFSET, REGISTER, OPERAND_COLUMNS

cdef enum:
    SET_FLAG, WAIT_FLAG, BARRIER, PIPE_BARRIER, ARRIVE, MEET, ALLOC, SCALAR_CODE, PRINT, STOP, LOAD, STORE, COPY

cdef enum:
    ATOMIC = 1
    LOOSE_TARGET = 2
    PIPES = 7
    SCALAR = 0
    CHIP_MEMORIES = 6
    MOST_AXES = 64

ctypedef struct Layout:
    int64_t item, elements, span
    int64_t width  # The bytes of one row, which lie together.
    int rank  # The axes along which the rows lie.
    int64_t *shape
    int64_t *strides
    int64_t pick_count  # If it is not 0, there is a row at each pick, for each place along the axes.
    int64_t *picks

ctypedef struct Buffer:
    int64_t memory  # The on-chip memories come first. Each buffer in global memory is a memory of its own.
    int64_t address
    int64_t low, high  # The offsets that can be reached. A buffer that does not fit its memory has high < low.

ctypedef struct Rows:
    const Layout *layout
    int64_t base, pick
    bint is_over
    int64_t[MOST_AXES] index


cdef inline void begin_rows(Rows *rows, const Layout *layout, int64_t start) noexcept nogil:
    cdef int axis
    rows.layout = layout
    rows.base = start
    rows.pick = 0
    rows.is_over = layout.elements == 0
    for axis in range(layout.rank):
        rows.index[axis] = 0


cdef inline bint next_row(Rows *rows, int64_t *start) noexcept nogil:
    """Give where the next row starts, in the order of the elements. Return false after the last."""
    cdef const Layout *layout = rows.layout
    cdef int axis = layout.rank - 1
    if rows.is_over:
        return False
    start[0] = rows.base
    if layout.pick_count:
        start[0] += layout.picks[rows.pick]
        rows.pick += 1
        if rows.pick < layout.pick_count:
            return True
        rows.pick = 0
    while axis >= 0:
        rows.index[axis] += 1
        rows.base += layout.strides[axis]
        if rows.index[axis] < layout.shape[axis]:
            return True
        rows.base -= layout.strides[axis] * layout.shape[axis]
        rows.index[axis] = 0
        axis -= 1
    rows.is_over = True
    return True


@cython.final
cdef class Tables:
    cdef const int64_t[:, ::1] code
    cdef const int64_t[:, ::1] operands
    cdef Layout *layouts
    cdef Buffer *buffers
    cdef readonly Py_ssize_t layout_count, buffer_count
    cdef list described
    cdef int check_row(self, int64_t number) except -1
    cdef bint is_sound(self, const int64_t *row, int64_t slot, int64_t offset) noexcept
