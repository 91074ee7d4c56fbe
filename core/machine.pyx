"""Gives instructions their effects.

Copies and stores happen here. For any other instruction the operands are gathered into arrays, a NumPy function
computes, and its result is scattered into the target. Floats of 16 bits are computed as float32.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t, uint16_t, uint32_t, uintptr_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memmove

from npudbg._core.instructions cimport (
    BLOCK, BUFFER, CHIP_MEMORIES, COPY, COUNT, FIRST, LAYOUT, LOAD, OFFSET, OP, REGISTER, STORE, TARGETS, Buffer,
    Layout, Rows, Tables, begin_rows, next_row,
)

import numpy as np

cdef enum:  # What stands in the column BUFFER of an operand that is no view.
    INTEGER = -1
    REAL = -2

cdef int64_t MOST_ELEMENTS = 1LL << 34
cdef int64_t FARTHEST = 1LL << 61  # Sums of offsets below this do not overflow.
cdef object FLOAT32 = np.dtype(np.float32)
cdef object new_array = np.empty
cdef object ndarray = np.ndarray

ctypedef union Single:
    float real
    uint32_t bits


class Unsound(Exception):
    """A view leaves its memory or is misaligned. The arguments are its slot and its offset."""


cdef inline uint32_t from_half(uint32_t half) noexcept nogil:
    cdef uint32_t sign = (half & 0x8000) << 16
    cdef uint32_t size = half & 0x7FFF
    cdef Single small
    if size >= 0x7C00:
        return sign | 0x7F800000U | (size & 0x3FF) << 13
    if size >= 0x400:
        return sign | ((size << 13) + (112U << 23))
    small.real = size * <float>5.9604644775390625e-08
    return sign | small.bits


cdef inline uint16_t to_half(uint32_t bits) noexcept nogil:
    """Round to the nearest, with ties to even."""
    cdef uint32_t sign = bits >> 16 & 0x8000
    cdef uint32_t size = bits & 0x7FFFFFFFU
    cdef Single small
    if size > 0x7F800000U:
        return sign | 0x7C00 | max(size >> 13 & 0x3FF, 1)
    if size >= 143U << 23:
        return sign | 0x7C00
    if size >= 113U << 23:
        return sign | (size - (112U << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    small.bits = size
    small.real += <float>0.5  # The sum's last bit is worth the smallest half.
    return sign | (small.bits - (126U << 23))


cdef inline uint16_t to_bfloat(uint32_t bits) noexcept nogil:
    if bits & 0x7FFFFFFFU > 0x7F800000U:
        return bits >> 16 & 0x8000 | 0x7FC0
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


cdef void move_rows(const Layout *layout, char *memory, char *dense, bint is_write) noexcept nogil:
    cdef Rows rows
    cdef int64_t start = 0
    begin_rows(&rows, layout, 0)
    while next_row(&rows, &start):
        if is_write:
            memcpy(memory + start, dense, layout.width)
        else:
            memcpy(dense, memory + start, layout.width)
        dense += layout.width


cdef char *data_of(array) except? NULL:
    """Return where a contiguous array keeps its elements."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)
    cdef char *data = <char *>view.buf
    PyBuffer_Release(&view)
    return data


@cython.final
cdef class Machine:
    """Runs instructions on memory that its user keeps alive, and that holds all that the buffers can reach.

    `functions` has, for each operation, its function and whether that takes the target's layout first.
    `pointers` has the offset of each on-chip memory within a core's, and then where each global memory lies.
    `chips` has where the on-chip memory of each block lies.
    """

    cdef Tables tables
    cdef list functions
    cdef object types
    cdef const int64_t[::1] pointers
    cdef const int64_t[::1] chips
    cdef char *scratch
    cdef int64_t scratch_bytes
    cdef readonly dict registers
    cdef readonly int64_t current

    def __cinit__(self, Tables tables not None, list functions not None, types,
                  const int64_t[::1] pointers not None, const int64_t[::1] chips not None):
        self.tables = tables
        self.functions = functions
        self.types = types
        self.pointers = pointers
        self.chips = chips
        self.registers = {}

    def __dealloc__(self):
        free(self.scratch)

    cdef char *_dense(self, const Layout *layout) except NULL:
        """Return room for a view's elements."""
        if layout.elements > MOST_ELEMENTS:
            raise MemoryError
        cdef int64_t wanted = layout.elements * layout.item + 1
        cdef char *larger
        if wanted > self.scratch_bytes:
            larger = <char *>realloc(self.scratch, wanted)
            if larger == NULL:
                raise MemoryError
            self.scratch = larger
            self.scratch_bytes = wanted
        return self.scratch

    cdef inline const int64_t *_operand(self, const int64_t *row, int64_t slot) noexcept:
        return &self.tables.operands[row[FIRST] + slot, 0]

    cdef inline const Layout *_layout(self, const int64_t *row, int64_t slot) noexcept:
        return &self.tables.layouts[self._operand(row, slot)[LAYOUT]]

    cdef char *_start(self, const int64_t *row, int64_t slot) except? NULL:
        """Return where a view starts. Raises Unsound."""
        if slot >= row[COUNT] or self._operand(row, slot)[BUFFER] < 0:
            raise ValueError("a tensor is missing")
        cdef const int64_t *operand = self._operand(row, slot)
        cdef int64_t offset = operand[OFFSET]
        cdef double moved
        if not -FARTHEST < offset < FARTHEST:
            raise Unsound(slot, offset)
        if operand[REGISTER] >= 0:
            moved = self.registers.get(operand[REGISTER], 0)
            if moved == moved:
                offset += <int64_t>max(min(moved, 2.0**56), -2.0**56) * self._layout(row, slot).item
        if not self.tables.is_sound(row, slot, offset):
            raise Unsound(slot, offset)
        cdef const Buffer *buffer = &self.tables.buffers[operand[BUFFER]]
        if buffer.memory >= self.pointers.shape[0] or not 0 <= row[BLOCK] < self.chips.shape[0]:
            raise ValueError("its memory is missing")
        offset += self.pointers[buffer.memory] + buffer.address
        if buffer.memory < CHIP_MEMORIES:
            offset += self.chips[row[BLOCK]]
        return <char *><uintptr_t>offset

    cdef int _copy(self, const int64_t *row) except -1:
        cdef char *source = self._start(row, 1)
        cdef char *target = self._start(row, 0)
        cdef const Layout *read = self._layout(row, 1)
        cdef const Layout *written = self._layout(row, 0)
        if read.elements != written.elements or read.item != written.item:
            raise ValueError("its two sides differ in size")
        if read.rank or read.pick_count or written.rank or written.pick_count:
            move_rows(read, source, self._dense(read), False)
            move_rows(written, target, self.scratch, True)
        else:
            memmove(target, source, read.span)
        return 0

    cdef int _store(self, const int64_t *row) except -1:
        cdef char *target = self._start(row, 0)
        cdef int64_t size = self._layout(row, 0).span
        if row[COUNT] != 2 or size > 8:
            raise ValueError("a store takes one word")
        memcpy(target, &self._operand(row, 1)[OFFSET], size)
        return 0

    cdef object _value(self, const int64_t *row, int64_t slot):
        cdef const int64_t *operand = self._operand(row, slot)
        cdef double real = 0
        cdef int64_t at
        if operand[BUFFER] == INTEGER:
            return operand[OFFSET]
        if operand[BUFFER] == REAL:
            memcpy(&real, &operand[OFFSET], 8)
            return real
        if operand[BUFFER] < 0:
            return self.registers[operand[OFFSET]]
        cdef char *start = self._start(row, slot)
        cdef const Layout *layout = self._layout(row, slot)
        described = self.tables.described[operand[LAYOUT]]
        cdef str dtype = described.dtype
        cdef bint is_half = dtype == "float16"
        if not is_half and dtype != "bfloat16":
            array = new_array(described.shape, self.types[dtype])
            move_rows(layout, start, data_of(array), False)
            return array
        cdef uint16_t *narrow = <uint16_t *>self._dense(layout)
        move_rows(layout, start, <char *>narrow, False)
        array = new_array(described.shape, FLOAT32)
        cdef uint32_t *wide = <uint32_t *>data_of(array)
        if is_half:
            for at in range(layout.elements):
                wide[at] = from_half(narrow[at])
        else:
            for at in range(layout.elements):
                wide[at] = <uint32_t>narrow[at] << 16
        return array

    cdef int _write(self, const int64_t *row, described, result) except -1:
        cdef char *start = self._start(row, 0)
        cdef const Layout *layout = self._layout(row, 0)
        cdef str dtype = described.dtype
        cdef bint is_half = dtype == "float16"
        cdef bint is_whole = type(result) is ndarray and result.size == layout.elements and result.flags.c_contiguous
        cdef uint32_t *wide
        cdef uint16_t *narrow
        cdef int64_t at
        if is_whole and (is_half or dtype == "bfloat16") and result.dtype is FLOAT32:
            wide = <uint32_t *>data_of(result)
            narrow = <uint16_t *>self._dense(layout)
            if is_half:
                for at in range(layout.elements):
                    narrow[at] = to_half(wide[at])
            else:
                for at in range(layout.elements):
                    narrow[at] = to_bfloat(wide[at])
            move_rows(layout, start, <char *>narrow, True)
            return 0
        wanted = self.types[dtype]
        if not is_whole or result.dtype is not wanted:
            converted = new_array(described.shape, wanted)
            converted[...] = result.reshape(described.shape) if getattr(result, "ndim", 0) else result
            result = converted
        if dtype == "bfloat16":  # Its arrays have no buffer.
            result = result.view(np.uint16)
        move_rows(layout, start, data_of(result), True)
        return 0

    cdef int _compute(self, int64_t number, const int64_t *row) except -1:
        cdef int64_t slot
        if row[OP] >= len(self.functions):
            raise ValueError("there is no such operation")
        function, takes_layout = self.functions[row[OP]]
        cdef list values = [self._value(row, slot) for slot in range(row[TARGETS], row[COUNT])]
        if not row[TARGETS]:
            self.registers[number] = function(*values)
            return 0
        described = self.tables.described[self._operand(row, 0)[LAYOUT]]
        return self._write(row, described, function(described, *values) if takes_layout else function(*values))

    cdef int _step(self, int64_t number) except -1:
        self.current = number
        self.tables.check_row(number)
        cdef const int64_t *row = &self.tables.code[number, 0]
        if row[OP] == COPY:
            self._copy(row)
        elif row[OP] == STORE:
            self._store(row)
        elif row[OP] > LOAD:
            self._compute(number, row)
        return 0

    def run(self, const int64_t[::1] order not None):
        """Run these instructions. If one raises, `current` is its number."""
        cdef Py_ssize_t at
        for at in range(order.shape[0]):
            self._step(order[at])

    def run_between(self, int64_t first, int64_t stop):
        cdef int64_t number
        for number in range(first, stop):
            self._step(number)
