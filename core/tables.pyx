"""Reads the integer columns of a table straight from the pages of an SQLite file.

A cursor makes an object of every value, which for ten million rows takes ten times as long. The layout is that of
SQLite's documented file format: a table is a B-tree whose leaves hold the rows, and a row is a list of serial types
followed by the values. Whatever is not a short row of integers makes the reader give up, and the caller use a cursor.
"""

from libc.stdint cimport int64_t, uint8_t, uint64_t
from posix.unistd cimport pread

cdef enum:
    LARGEST_PAGE = 8192
    MOST_COLUMNS = 32
    DEEPEST = 12
    LONGEST_ROW = 400
    # The first byte of a table's page.
    INTERIOR = 5
    LEAF = 13
    # Serial types.
    NULL_TYPE = 0
    ZERO_TYPE = 8
    ONE_TYPE = 9

# The bytes of a value of each serial type. Type 7 is a float.
cdef int[10] WIDTHS = [0, 1, 2, 3, 4, 6, 8, -1, 0, 0]


cdef inline uint64_t varint(const uint8_t **at) noexcept nogil:
    """Read one of SQLite's variable-length integers, and move the pointer past it."""
    cdef uint64_t value = 0
    cdef const uint8_t *start = at[0]
    cdef int i
    for i in range(8):
        value = value << 7 | start[i] & 127
        if start[i] < 128:
            at[0] += i + 1
            return value
    at[0] += 9
    return value << 8 | start[8]


cdef inline int64_t number(const uint8_t *at, int width) noexcept nogil:
    """Read a signed big-endian integer."""
    cdef uint64_t value = <uint64_t><int64_t><signed char>at[0]
    cdef int i
    for i in range(1, width):
        value = value << 8 | at[i]
    return <int64_t>value


cdef class _Reader:
    cdef int descriptor, page_bytes, last_column
    cdef int64_t null, count, first_key, last_key
    cdef int64_t pages_left  # Ends the walk through a damaged tree that has a loop.
    cdef int[MOST_COLUMNS] slots  # The row of `out` for each column, or -1.
    cdef int64_t[:, ::1] out

    cdef bint row(self, const uint8_t *at) noexcept nogil:
        """Append the row that starts here to `out`, and return whether that was possible."""
        cdef uint64_t size = varint(&at)
        cdef int64_t key = <int64_t>varint(&at)
        cdef int column, kind, slot
        cdef int header_bytes = at[0]
        if not self.first_key <= key <= self.last_key:
            return True
        if size > LONGEST_ROW or not self.last_column + 1 < header_bytes < 128 or self.count == self.out.shape[1]:
            return False
        cdef const uint8_t *value = at + header_bytes
        for column in range(self.last_column + 1):
            kind = at[1 + column]
            slot = self.slots[column]
            if kind > ONE_TYPE or WIDTHS[kind] < 0:
                return False
            if slot >= 0:
                if kind == NULL_TYPE:  # The first column is stored as NULL, since the row's key stands for it.
                    self.out[slot, self.count] = self.null if column else key
                elif kind >= ZERO_TYPE:
                    self.out[slot, self.count] = kind - ZERO_TYPE
                else:
                    self.out[slot, self.count] = number(value, WIDTHS[kind])
            value += WIDTHS[kind]
        self.count += 1
        return True

    cdef bint tree(self, int64_t page, int depth) noexcept nogil:
        """Append the wanted rows under a page to `out`, and return whether that was possible."""
        cdef uint8_t[LARGEST_PAGE + 2 * LONGEST_ROW] data  # With room for a damaged row to run over the end.
        cdef const uint8_t *key_bytes
        cdef int64_t highest_key
        cdef int i, offset
        self.pages_left -= 1
        if depth > DEEPEST or page < 2 or self.pages_left < 0:
            return False
        if pread(self.descriptor, data, self.page_bytes, (page - 1) * self.page_bytes) != self.page_bytes:
            return False
        cdef int cells = data[3] << 8 | data[4]
        cdef int header = 8 if data[0] == LEAF else 12
        if data[0] not in (LEAF, INTERIOR) or header + 2 * cells > self.page_bytes:
            return False
        for i in range(cells):
            offset = data[header + 2 * i] << 8 | data[header + 2 * i + 1]
            if offset >= self.page_bytes:
                return False
            if data[0] == LEAF:
                if not self.row(&data[offset]):
                    return False
                continue
            key_bytes = &data[offset + 4]
            highest_key = <int64_t>varint(&key_bytes)
            if highest_key >= self.first_key and not self.tree(number(&data[offset], 4), depth + 1):
                return False
            if highest_key >= self.last_key:
                return True
        return data[0] == LEAF or self.tree(number(&data[8], 4), depth + 1)  # The header names the last child.


def read(
    int descriptor, int page_bytes, int64_t pages, int64_t root, columns, int64_t[:, ::1] out, int64_t null,
    int64_t first_key,
):
    """Fill a row of `out` for each of these column numbers. Column 0 is the key, and `null` stands for NULL.

    The keys run from `first_key`, one for each column of `out`. Return how many of those rows the table had,
    or None if it holds anything unexpected.
    """
    if not 512 <= page_bytes <= LARGEST_PAGE or len(columns) != out.shape[0]:
        raise ValueError("the page size or the number of columns is impossible")
    if not 0 <= min(columns) <= max(columns) < MOST_COLUMNS:
        raise ValueError("a column is out of range")
    cdef _Reader reader = _Reader()
    cdef bint is_sound
    reader.descriptor = descriptor
    reader.page_bytes = page_bytes
    reader.pages_left = pages
    reader.out = out
    reader.null = null
    reader.first_key = first_key
    reader.last_key = first_key + out.shape[1] - 1
    reader.last_column = max(columns)
    reader.slots[:] = [columns.index(column) if column in columns else -1 for column in range(MOST_COLUMNS)]
    with nogil:
        is_sound = reader.tree(root, 0)
    return reader.count if is_sound else None
