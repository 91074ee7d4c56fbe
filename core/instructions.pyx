"""A kernel's instructions as the core's loops read them. kernels/tile/program.py describes the tables."""

cimport cython
from libc.stdlib cimport free, malloc, realloc

cdef enum:
    ALIGNMENT = 32

cdef int64_t FARTHEST = 1LL << 61


cdef void *grown(void *items, Py_ssize_t count, size_t item_bytes) except NULL:
    """Return an array with room for one more item. Its room doubles whenever its count is a power of two."""
    if count & (count - 1):
        return items
    items = realloc(items, max(2 * count, 1) * item_bytes)
    if items == NULL:
        raise MemoryError
    return items


@cython.final
cdef class Tables:
    """Instructions and their operands, with the layouts and the buffers that those refer to."""

    def __cinit__(self, const int64_t[:, ::1] code not None, const int64_t[:, ::1] operands not None):
        if code.shape[1] != COLUMNS or operands.shape[1] != OPERAND_COLUMNS or code.shape[0] >= 1 << 31:
            raise ValueError("a table has the wrong shape")
        self.code = code
        self.operands = operands
        self.described = []

    def __dealloc__(self):
        cdef Py_ssize_t at
        for at in range(self.layout_count):
            free(self.layouts[at].shape)
        free(self.layouts)
        free(self.buffers)

    def add_layout(self, described, int64_t item):
        """Add a `Layout` of program.py, whose elements have `item` bytes."""
        cdef Layout layout
        cdef Py_ssize_t at
        cdef tuple picks = described.picks
        axes = list(zip(described.shape, described.strides, strict=True))
        if item < 1 or len(axes) > MOST_AXES or min(described.shape + described.strides + picks, default=0) < 0:
            raise ValueError("a view has an impossible shape")
        if picks and (not axes or axes.pop()[0] != len(picks)):
            raise ValueError("a view's picks are not its last axis")
        elements = len(picks) or 1
        span = max(picks, default=0) + item
        for size, stride in axes:
            elements *= size
            span += (size - 1) * stride
        # Such a view is in no memory, so it is never walked.
        layout.elements = min(elements, FARTHEST)
        layout.span = 0 if elements == 0 else min(span, FARTHEST)
        axes = [axis for axis in axes if axis[0] != 1] if elements < FARTHEST > span else []
        layout.item = layout.width = item
        while axes and not picks and axes[len(axes) - 1][1] == layout.width:
            layout.width *= axes.pop()[0]
        layout.rank = len(axes)
        layout.pick_count = len(picks)
        words = [size for size, _ in axes] + [stride for _, stride in axes] + [min(one, FARTHEST) for one in picks]
        self.layouts = <Layout *>grown(self.layouts, self.layout_count, sizeof(Layout))
        layout.shape = <int64_t *>malloc((len(words) + 1) * sizeof(int64_t))
        if layout.shape == NULL:
            raise MemoryError
        layout.strides = layout.shape + layout.rank
        layout.picks = layout.strides + layout.rank
        for at in range(len(words)):
            layout.shape[at] = words[at]
        self.layouts[self.layout_count] = layout
        self.layout_count += 1
        self.described.append(described)

    def add_buffer(self, int64_t memory, int64_t address, int64_t low, int64_t high):
        if memory < 0 or not (0 <= address < FARTHEST and -address <= low and high < FARTHEST):
            raise ValueError("a buffer lies at an impossible place")
        self.buffers = <Buffer *>grown(self.buffers, self.buffer_count, sizeof(Buffer))
        self.buffers[self.buffer_count] = Buffer(memory, address, low, high)
        self.buffer_count += 1

    cdef int check_row(self, int64_t number) except -1:
        """Raise ValueError unless all that the instruction refers to is in the tables."""
        cdef int64_t at
        cdef const int64_t *operand
        if not 0 <= number < self.code.shape[0]:
            raise ValueError(f"there is no instruction {number}")
        cdef const int64_t *row = &self.code[number, 0]
        cdef bint is_whole = (
            0 <= row[PIPE] < PIPES
            and 0 <= row[TARGETS] <= min(row[COUNT], 1)
            and 0 <= row[FIRST] <= self.operands.shape[0] - row[COUNT]
        )
        for at in range(row[COUNT] if is_whole else 0):
            operand = &self.operands[row[FIRST] + at, 0]
            if operand[BUFFER] >= 0:
                is_whole &= operand[BUFFER] < self.buffer_count and 0 <= operand[LAYOUT] < self.layout_count
            elif at < row[TARGETS]:
                is_whole = False
        if not is_whole:
            raise ValueError(f"instruction {number} refers to something that is not there")
        return 0

    cdef bint is_sound(self, const int64_t *row, int64_t slot, int64_t offset) noexcept:
        """Whether an instruction's view can be reached at that offset, and is aligned."""
        cdef const int64_t *operand = &self.operands[row[FIRST] + slot, 0]
        cdef const Buffer *buffer = &self.buffers[operand[BUFFER]]
        cdef int64_t span = self.layouts[operand[LAYOUT]].span
        if buffer.high < buffer.low:
            return False
        if span == 0 or row[OP] < LOAD:
            return True
        if offset < buffer.low or offset > buffer.high - span:
            return False
        if buffer.memory >= CHIP_MEMORIES or row[PIPE] == SCALAR or (slot == 0 and row[MODE] & LOOSE_TARGET):
            return True
        return (buffer.address + offset) % ALIGNMENT == 0

    def check(self):
        cdef Py_ssize_t number
        for number in range(self.code.shape[0]):
            self.check_row(number)

    def first_fault(self, const int64_t[::1] order not None):
        """Return the first of these instructions that fails whatever the values are, with its operand. Or None."""
        cdef Py_ssize_t at
        cdef int64_t slot
        cdef const int64_t *row
        cdef const int64_t *operand
        for at in range(order.shape[0]):
            self.check_row(order[at])
            row = &self.code[order[at], 0]
            if row[OP] == STOP:
                return order[at], 0
            for slot in range(row[COUNT]):
                operand = &self.operands[row[FIRST] + slot, 0]
                if operand[BUFFER] >= 0 and operand[REGISTER] < 0 and not self.is_sound(row, slot, operand[OFFSET]):
                    return order[at], slot
        return None

    def touched(self, Py_ssize_t buffer_count):
        """Return what is read and what is written of each of the first buffers, as lists of starts and stops.

        Rows that follow one another are joined. The rest are in no order, and may overlap.
        """
        cdef list found = [[] for _ in range(2 * buffer_count)]
        cdef list bounds
        cdef Py_ssize_t number, last
        cdef int64_t slot, width
        cdef int64_t start = 0
        cdef const int64_t *row
        cdef const int64_t *operand
        cdef Rows rows
        for number in range(self.code.shape[0]):
            self.check_row(number)
            row = &self.code[number, 0]
            for slot in range(row[COUNT] if row[OP] >= LOAD else 0):
                operand = &self.operands[row[FIRST] + slot, 0]
                if not (0 <= operand[BUFFER] < buffer_count and self.is_sound(row, slot, operand[OFFSET])):
                    continue
                bounds = found[2 * operand[BUFFER] + (slot < row[TARGETS])]
                width = self.layouts[operand[LAYOUT]].width
                begin_rows(&rows, &self.layouts[operand[LAYOUT]], operand[OFFSET])
                while next_row(&rows, &start):
                    last = len(bounds) - 1
                    if last > 0 and <int64_t>bounds[last - 1] <= start <= <int64_t>bounds[last]:
                        bounds[last] = max(start + width, <int64_t>bounds[last])
                    else:
                        bounds.append(start)
                        bounds.append(start + width)
        return list(zip(found[::2], found[1::2]))
