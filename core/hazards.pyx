"""Finds the accesses of a kernel that nothing orders, and its reads of on-chip bytes that nothing has written.

Each memory is cut wherever some access begins or ends. A piece between two cuts is a cell, which remembers its last
writer and its last reader on each pipe. So the work follows the rows that are accessed, and not their bytes.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from npudbg._core.instructions cimport (
    ARRIVE, ATOMIC, BLOCK, BUFFER, CHIP_MEMORIES, COUNT, FIRST, LAYOUT, LOAD, MEET, MODE, OFFSET, OP, PARTNER, PIPE,
    PIPES, REGISTER, SCALAR, SITE, TARGETS, Rows, Tables, begin_rows, next_row,
)

cdef extern from *:
    int popcount "__builtin_popcountll"(unsigned long long) nogil
    int lowest_bit "__builtin_ctzll"(unsigned long long) nogil

cdef enum:
    ALIGNMENT = 32
    MOST_MEETING_BLOCKS = 1024

ctypedef struct Cell:
    # Each is the number of an instruction plus one, or 0 for none.
    int32_t writer
    int32_t[PIPES + 1] readers  # The last stands for the readers in other blocks.

ctypedef struct Memory:
    bint is_watched
    int64_t size, cell_count
    uint64_t *cuts  # A bit for each byte.
    int32_t *ranks  # For each word of those, how many cuts lie before it.
    int64_t *starts
    Cell *cells

cdef enum Pass:
    MEASURE, CUT, COMPARE


cdef void *zeros(size_t count, size_t item_bytes) except NULL:
    cdef void *items = calloc(count + 1, item_bytes)
    if items == NULL:
        raise MemoryError
    return items


cdef inline int64_t cell_at(const Memory *memory, int64_t address) noexcept:
    return memory.ranks[address >> 6] + popcount(memory.cuts[address >> 6] & ((1ULL << (address & 63)) - 1))


@cython.final
@cython.internal
cdef class Finder:
    cdef Tables tables
    cdef const int32_t[:, ::1] seen
    cdef Memory *memories
    cdef Py_ssize_t memory_count, blocks
    # For each block, and for each meeting: the last instruction on each pipe of each block that it knows to be over.
    cdef int32_t *known
    cdef int32_t **met
    cdef dict hazards, unwritten

    def __dealloc__(self):
        cdef Py_ssize_t at
        for at in range(self.memory_count):
            free(self.memories[at].cuts)
            free(self.memories[at].ranks)
            free(self.memories[at].starts)
            free(self.memories[at].cells)
        free(self.memories)
        free(self.known)
        for at in range(self.seen.shape[0] if self.met != NULL else 0):
            free(self.met[at])
        free(self.met)

    cdef bint is_before(self, int64_t earlier, int64_t later) noexcept:
        cdef const int64_t *one = &self.tables.code[earlier, 0]
        cdef int64_t block = self.tables.code[later, BLOCK]
        if one[BLOCK] == block:
            return earlier == later or earlier <= self.seen[later, one[PIPE]]
        return self.known != NULL and earlier < self.known[(block * self.blocks + one[BLOCK]) * PIPES + one[PIPE]]

    cdef int compare(self, int64_t earlier, bint wrote, int64_t later, bint writes, int64_t memory,
                     int64_t cell) except -1:
        if earlier < 0 or self.is_before(earlier, later):
            return 0
        cdef const int64_t *one = &self.tables.code[earlier, 0]
        cdef const int64_t *other = &self.tables.code[later, 0]
        if one[MODE] & other[MODE] & ATOMIC and memory >= CHIP_MEMORIES:
            return 0
        cdef const int64_t *starts = self.memories[memory].starts
        key = min(one[SITE], other[SITE]), max(one[SITE], other[SITE]), one[BLOCK] != other[BLOCK]
        found = self.hazards.get(key)
        if found is None:
            self.hazards[key] = [earlier, wrote, later, writes, memory, starts[cell], starts[cell + 1]]
        elif found[6] == starts[cell] and found[:5] == [earlier, wrote, later, writes, memory]:
            found[6] = starts[cell + 1]
        return 0

    cdef int access(self, int64_t number, bint writes, int64_t memory, int64_t start, int64_t stop) except -1:
        cdef Memory *there = &self.memories[memory]
        cdef int64_t pipe = self.tables.code[number, PIPE]
        cdef int64_t at, reader
        cdef Cell *cell
        cdef int p
        for at in range(cell_at(there, start), cell_at(there, stop)):
            cell = &there.cells[at]
            self.compare(cell.writer - 1, True, number, writes, memory, at)
            if writes:
                for p in range(PIPES + 1):
                    self.compare(cell.readers[p] - 1, False, number, True, memory, at)
                    cell.readers[p] = 0
                cell.writer = number + 1
                continue
            reader = cell.readers[pipe] - 1
            if reader >= 0 and self.tables.code[reader, BLOCK] != self.tables.code[number, BLOCK]:
                cell.readers[PIPES] = reader + 1
            cell.readers[pipe] = number + 1
        return 0

    cdef int find_unwritten(self, int64_t number, int64_t slot, int64_t memory, Rows *rows) except -1:
        """Note a view's first run of unwritten bytes. The rest of a 32-byte block that is partly written is padding."""
        cdef Memory *there = &self.memories[memory]
        cdef int64_t grain = 1 if self.tables.code[number, PIPE] == SCALAR else ALIGNMENT
        cdef int64_t width = rows.layout.width
        cdef int64_t start = 0
        cdef int64_t at, low, high, last
        cdef int64_t first_low = 0
        cdef int64_t first_high = 0
        cdef bint has_written = False
        while next_row(rows, &start):
            at = cell_at(there, start)
            last = cell_at(there, start + width)
            while at < last:
                if there.cells[at].writer:
                    has_written = True
                    at += 1
                    continue
                low = (there.starts[at] + grain - 1) // grain * grain
                while at < last and not there.cells[at].writer:
                    at += 1
                high = there.starts[at]
                if low < high and first_low == first_high:
                    first_low = low
                    first_high = high
        if first_low < first_high:
            key = self.tables.code[number, SITE], slot
            self.unwritten.setdefault(key, (number, slot, memory, first_low, first_high, has_written))
        return 0

    cdef int visit(self, int64_t number, Pass task, bint on_chip) except -1:
        """Take an instruction's views in one kind of memory through a pass, with the target last."""
        cdef const int64_t *row = &self.tables.code[number, 0]
        cdef const int64_t *operand
        cdef int64_t slot, memory, address, width
        cdef int64_t start = 0
        cdef Memory *there
        cdef Rows rows
        for slot in reversed(range(row[COUNT] if row[OP] >= LOAD else 0)):
            operand = &self.tables.operands[row[FIRST] + slot, 0]
            if operand[BUFFER] < 0 or operand[REGISTER] >= 0 or self.tables.layouts[operand[LAYOUT]].span == 0:
                continue
            memory = self.tables.buffers[operand[BUFFER]].memory
            if (memory < CHIP_MEMORIES) != on_chip or not self.tables.is_sound(row, slot, operand[OFFSET]):
                continue
            there = &self.memories[memory]
            address = self.tables.buffers[operand[BUFFER]].address + operand[OFFSET]
            if task == MEASURE:
                there.size = max(there.size, address + self.tables.layouts[operand[LAYOUT]].span)
                there.is_watched |= on_chip or slot < row[TARGETS]
                continue
            if not there.is_watched:
                continue
            width = self.tables.layouts[operand[LAYOUT]].width
            begin_rows(&rows, &self.tables.layouts[operand[LAYOUT]], address)
            while next_row(&rows, &start):
                if task == COMPARE:
                    self.access(number, slot < row[TARGETS], memory, start, start + width)
                else:
                    there.cuts[start >> 6] |= 1ULL << (start & 63)
                    there.cuts[start + width >> 6] |= 1ULL << (start + width & 63)
            if task == COMPARE and on_chip and slot >= row[TARGETS]:
                begin_rows(&rows, &self.tables.layouts[operand[LAYOUT]], address)
                self.find_unwritten(number, slot, memory, &rows)
        return 0

    cdef int make_cells(self, Memory *memory) except -1:
        cdef int64_t words = (memory.size >> 6) + 1
        cdef int64_t word, count = 0
        cdef uint64_t bits
        memory.ranks = <int32_t *>zeros(words, sizeof(int32_t))
        for word in range(words):
            if memory.cuts[word]:  # No other word's rank is ever asked for.
                memory.ranks[word] = count
                count += popcount(memory.cuts[word])
        if count >= 1 << 31:
            raise MemoryError
        memory.cell_count = count
        memory.cells = <Cell *>zeros(count, sizeof(Cell))
        memory.starts = <int64_t *>zeros(count, sizeof(int64_t))
        count = 0
        for word in range(words):
            bits = memory.cuts[word]
            while bits:
                memory.starts[count] = (word << 6) + lowest_bit(bits)
                bits &= bits - 1
                count += 1
        return 0

    cdef int meet(self, int64_t number) except -1:
        """Pass what a block knows on to the meeting at which it arrives, or take in what that meeting knows."""
        cdef const int64_t *row = &self.tables.code[number, 0]
        cdef int64_t size = self.blocks * PIPES
        cdef int64_t at
        if self.known == NULL:
            self.known = <int32_t *>zeros(self.blocks * size, sizeof(int32_t))
            self.met = <int32_t **>zeros(self.seen.shape[0], sizeof(int32_t *))
        if not 0 <= row[PARTNER] < self.seen.shape[0]:
            raise ValueError(f"instruction {number} names no meeting")
        if self.met[row[PARTNER]] == NULL:
            self.met[row[PARTNER]] = <int32_t *>zeros(size, sizeof(int32_t))
        cdef int32_t *own = self.known + row[BLOCK] * size
        cdef int32_t *shared = self.met[row[PARTNER]]
        if row[OP] == MEET:
            for at in range(size):
                own[at] = max(own[at], shared[at])
            return 0
        for at in range(size):
            shared[at] = max(own[at], shared[at])
        shared += row[BLOCK] * PIPES
        for at in range(PIPES):
            shared[at] = max(shared[at], 1 + (number if at == row[PIPE] else self.seen[number, at]))
        return 0


def find(Tables tables not None, const int32_t[:, ::1] seen not None, const int64_t[::1] by_block not None,
         const int64_t[::1] in_effect not None, Py_ssize_t blocks):
    """Return the hazards, one for each pair of sites, and the unwritten reads, one for each operand of a site.

    `by_block` has the instructions in the order of their ends within each block, and `in_effect` as they take effect.
    A hazard is [earlier, it writes, later, it writes, memory, start, stop]. An unwritten read is (instruction, slot,
    memory, start, stop, whether some other bytes of the view were written).
    """
    cdef Finder finder = Finder()
    cdef Py_ssize_t at, memory
    cdef Py_ssize_t memory_count = CHIP_MEMORIES
    cdef int64_t op
    cdef int64_t block = -1
    if seen.shape[0] != tables.code.shape[0] or seen.shape[1] != PIPES or by_block.shape[0] != in_effect.shape[0]:
        raise ValueError("the tables differ in shape")
    for at in range(by_block.shape[0]):
        tables.check_row(by_block[at])
        tables.check_row(in_effect[at])
        if not (0 <= tables.code[by_block[at], BLOCK] < blocks and 0 <= tables.code[in_effect[at], BLOCK] < blocks):
            raise ValueError("an instruction is in no block")
    for at in range(tables.buffer_count):
        memory_count = max(memory_count, tables.buffers[at].memory + 1)
    finder.tables = tables
    finder.seen = seen
    finder.blocks = blocks
    finder.hazards = {}
    finder.unwritten = {}
    finder.memories = <Memory *>zeros(memory_count, sizeof(Memory))
    finder.memory_count = memory_count

    for at in range(by_block.shape[0]):
        finder.visit(by_block[at], MEASURE, True)
        finder.visit(in_effect[at], MEASURE, False)
    for memory in range(memory_count):
        if finder.memories[memory].is_watched:
            finder.memories[memory].cuts = <uint64_t *>zeros(finder.memories[memory].size >> 6, sizeof(uint64_t))
    for at in range(by_block.shape[0]):
        finder.visit(by_block[at], CUT, True)
        finder.visit(in_effect[at], CUT, False)
    for memory in range(memory_count):
        if finder.memories[memory].is_watched:
            finder.make_cells(&finder.memories[memory])

    for at in range(by_block.shape[0]):
        if tables.code[by_block[at], BLOCK] != block:
            block = tables.code[by_block[at], BLOCK]
            for memory in range(CHIP_MEMORIES):
                if finder.memories[memory].is_watched:
                    memset(finder.memories[memory].cells, 0, finder.memories[memory].cell_count * sizeof(Cell))
        finder.visit(by_block[at], COMPARE, True)
    for at in range(in_effect.shape[0]):
        op = tables.code[in_effect[at], OP]
        if op != ARRIVE and op != MEET:
            finder.visit(in_effect[at], COMPARE, False)
        elif blocks <= MOST_MEETING_BLOCKS:
            finder.meet(in_effect[at])
        else:
            break
    return list(finder.hazards.values()), list(finder.unwritten.values())
