"""Finds the few lines of a large log that may tell of a failure, at the speed of reading it.

A line passes if it holds one of the marks, in any letter case, or an E-code. A job that fails in a loop writes the
same lines without end, so a line passes only a limited number of times, and so does one wording with other numbers.
The counts are kept in tables of a fixed size, by hash.
"""

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memchr, memcmp, memcpy

from random import Random

cdef enum:
    MARK_SLOTS = 1 << 16
    COUNT_SLOTS = 1 << 22
    LOWER_CASE = 0x20
    LOUD = 1
    QUIET = 2
    MOST_MARKS = 255
    LONGEST_MARK = 64
    CODE_DIGITS = 6

cdef struct Mark:
    uint8_t text[LONGEST_MARK]
    uint8_t length
    uint8_t level
    uint8_t next  # The number of the next mark in the same slot, or 0.

cdef uint64_t HASH_FACTOR = 0x9e3779b97f4a7c15
# A line's hash is the sum of its characters' weights, which needs no step to wait for the one before.
cdef uint64_t WEIGHTS[256]
cdef int character
for character in range(256):
    # The letters a to f may be the digits of an address, so they weigh nothing.
    WEIGHTS[character] = 0 if c'a' <= character <= c'f' else Random(character).getrandbits(64)


cdef inline uint32_t slot_of(const uint8_t *text) noexcept nogil:
    """Hash four characters, whatever their case."""
    cdef uint32_t word
    memcpy(&word, text, 4)
    return ((word | <uint32_t>0x20202020) * <uint32_t>0x9e3779b1) >> 16


cdef inline bint is_digit(uint8_t character) noexcept nogil:
    return c'0' <= character <= c'9'


cdef inline bint is_e_code(const uint8_t *text, Py_ssize_t length) noexcept nogil:
    if length < 6 or not (is_digit(text[1]) or c'A' <= text[1] <= c'Z'):
        return False
    return is_digit(text[2]) and is_digit(text[3]) and is_digit(text[4]) and is_digit(text[5])


cdef inline bint has_e_code(const uint8_t *line, Py_ssize_t length) noexcept nogil:
    cdef const uint8_t *end = line + length
    cdef const uint8_t *at = <const uint8_t *>memchr(line, c'E', length)
    while at != NULL and not is_e_code(at, end - at):
        at = <const uint8_t *>memchr(at + 1, c'E', end - at - 1)
    return at != NULL


cdef inline bint is_quiet(const uint8_t *line, Py_ssize_t length) noexcept nogil:
    """Return whether this is a plog line of a level below WARNING."""
    if length < 12 or line[0] != c'[':
        return False
    if memcmp(line, b"[INFO] ", 7) and memcmp(line, b"[DEBUG] ", 8) and memcmp(line, b"[EVENT] ", 8):
        return False
    return memchr(line, c'(', min(length, 24)) != NULL


cdef inline bint is_in_time(const uint8_t *line, Py_ssize_t start, Py_ssize_t stop, Py_ssize_t length) noexcept nogil:
    """Return whether the digits from start to stop are joined to others by punctuation, as a time's are."""
    if start >= 2 and line[start - 1] in b":.-" and is_digit(line[start - 2]):
        return True
    return stop + 1 < length and line[stop] in b":.-" and is_digit(line[stop + 1])


cdef class Sieve:
    """`quiet_marks` are those that count in plog lines below WARNING too. A mark has at least four characters."""

    cdef uint8_t levels[MARK_SLOTS]
    cdef uint8_t first_marks[MARK_SLOTS]
    cdef Mark marks[MOST_MARKS + 1]
    cdef uint8_t mark_count
    cdef uint16_t *copies
    cdef uint16_t *wordings
    cdef uint16_t most_copies
    cdef uint16_t most_of_a_wording
    cdef readonly Py_ssize_t lines
    cdef readonly Py_ssize_t copies_dropped
    cdef readonly Py_ssize_t alike_dropped

    def __cinit__(self, marks, quiet_marks, uint16_t most_copies, uint16_t most_of_a_wording):
        self.copies = <uint16_t *>calloc(COUNT_SLOTS, sizeof(uint16_t))
        self.wordings = <uint16_t *>calloc(COUNT_SLOTS, sizeof(uint16_t))
        if self.copies == NULL or self.wordings == NULL:
            raise MemoryError
        self.most_copies = most_copies
        self.most_of_a_wording = most_of_a_wording
        for mark in set(marks):
            self.add(mark.encode(), LOUD)
        for mark in quiet_marks:
            self.add(mark.encode(), LOUD | QUIET)

    def __dealloc__(self):
        free(self.copies)
        free(self.wordings)

    cdef int add(self, bytes text, uint8_t level) except -1:
        if not 4 <= len(text) <= LONGEST_MARK or self.mark_count == MOST_MARKS:
            raise ValueError(f"the mark {text!r} is too short, too long or one too many")
        cdef uint32_t slot = slot_of(text)
        self.mark_count += 1
        cdef Mark *mark = &self.marks[self.mark_count]
        memcpy(mark.text, <const uint8_t *>text, len(text))
        mark.length = len(text)
        mark.level = level
        mark.next = self.first_marks[slot]
        self.first_marks[slot] = self.mark_count
        self.levels[slot] |= level
        return 0

    cdef bint starts_with_mark(self, const uint8_t *text, Py_ssize_t length, uint8_t level) noexcept nogil:
        cdef uint8_t number = self.first_marks[slot_of(text)]
        cdef const Mark *mark
        cdef Py_ssize_t at
        while number:
            mark = &self.marks[number]
            if mark.level & level and mark.length <= length:
                at = 0
                while at < mark.length and text[at] | LOWER_CASE == mark.text[at] | LOWER_CASE:
                    at += 1
                if at == mark.length:
                    return True
            number = mark.next
        return False

    cdef bint is_marked(self, const uint8_t *line, Py_ssize_t length) noexcept nogil:
        cdef uint8_t level = QUIET if is_quiet(line, length) else LOUD
        cdef const uint8_t *levels = self.levels
        cdef Py_ssize_t at
        for at in range(length - 3):
            if levels[slot_of(line + at)] & level and self.starts_with_mark(line + at, length - at, level):
                return True
        return level == LOUD and has_e_code(line, length)

    cdef bint is_news(self, const uint8_t *line, Py_ssize_t length) noexcept nogil:
        """Count a line, and return whether it and its wording are still within their limits."""
        cdef uint64_t wording = 0
        cdef uint64_t numbers = 0
        cdef uint64_t number
        cdef Py_ssize_t at = 0
        cdef Py_ssize_t start
        while at < length:
            while at < length and not is_digit(line[at]):
                wording += WEIGHTS[line[at]]
                at += 1
            start = at
            number = 1
            while at < length and is_digit(line[at]):
                number = number * 10 + line[at]
                at += 1
            if at > start and not is_in_time(line, start, at, length):
                numbers = (numbers + number) * HASH_FACTOR
                if at - start == CODE_DIGITS and line[start] in b"1235" and line[start + 1] in b"046":
                    wording += number
        cdef uint64_t copy_slot = ((wording + numbers) * HASH_FACTOR >> 32) % COUNT_SLOTS
        cdef uint64_t wording_slot = (wording * HASH_FACTOR >> 32) % COUNT_SLOTS
        if self.wordings[wording_slot] >= (self.most_copies if is_quiet(line, length) else self.most_of_a_wording):
            self.alike_dropped += 1
            return False
        if self.copies[copy_slot] >= self.most_copies:
            self.copies_dropped += 1
            return False
        self.copies[copy_slot] += 1
        self.wordings[wording_slot] += 1
        return True

    def sift(self, bytes text, Py_ssize_t end):
        """Return the number, start and stop of each passing line before `end`. Numbers go on from the last call."""
        cdef const uint8_t *data = text
        cdef const uint8_t *newline
        cdef Py_ssize_t start = 0
        cdef Py_ssize_t stop
        passing = []
        end = min(end, len(text))
        while start < end:
            newline = <const uint8_t *>memchr(data + start, c'\n', end - start)
            stop = end if newline == NULL else newline - data
            self.lines += 1
            if self.is_marked(data + start, stop - start) and self.is_news(data + start, stop - start):
                passing.append((self.lines, start, stop))
            start = stop + 1
        return passing
