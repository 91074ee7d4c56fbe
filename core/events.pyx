"""Scans Chrome trace JSON in pieces, and parses decimals exactly.

It looks at each byte about twice and builds no objects but new texts. Values that it has no use for are only checked
to be balanced.
"""

from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.conversion cimport PyOS_string_to_double
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memchr, memcmp, memcpy, memset

from npudbg._core.staged cimport (
    ABOUT, CATEGORY, DEVICE, DURATION, EXTRA, FIELDS, FLOW_END, FLOW_START, HARDWARE_ID, LINK, NAME, SAMPLE, SLICE,
    STREAM, TIME, TRACK, TYPE, mixed,
)

cdef enum:
    DEEPEST = 100
    LARGEST_EVENT = 16777216

cdef enum Place:
    BEFORE, IN_OBJECT, IN_EVENTS, AFTER

cdef int64_t BAD = -(1LL << 62), LIMIT = (1LL << 62) - 1

ctypedef struct Text:
    const char *start
    const char *stop


class ScanError(ValueError):
    pass


cdef inline bint is_digit(char c) noexcept:
    return c'0' <= c <= c'9'


cdef int64_t scale(const char *p, const char *stop, int digits) noexcept:
    """The decimal times 10 ** digits, rounded half to even; BAD if it is none, or too large."""
    cdef bint negative = False, after_point = False, below = False, sticky = False
    cdef int64_t count = 0, exponent = 0, whole = 0, value = 0, index = 0
    cdef int first_dropped = 0
    while p < stop and (p[0] == c'"' or 0 < p[0] <= c' '):
        p += 1
    while p < stop and ((stop - 1)[0] == c'"' or 0 < (stop - 1)[0] <= c' '):
        stop -= 1
    if p < stop and (p[0] == c'-' or p[0] == c'+'):
        negative, p = p[0] == c'-', p + 1
    cdef const char *q = p
    while q < stop and (is_digit(q[0]) or (q[0] == c'.' and not after_point)):
        after_point |= q[0] == c'.'
        count += q[0] != c'.'
        whole += not after_point
        q += 1
    cdef const char *mantissa_stop = q
    if q + 1 < stop and q[0] | 32 == c'e':
        below = q[1] == c'-'
        q += 1 + ((below or q[1] == c'+') and q + 2 < stop)
        while q < stop and is_digit(q[0]):
            exponent, q = min(exponent * 10 + q[0] - c'0', 1000), q + 1
    if count == 0 or q != stop:
        return BAD
    whole += digits + (-exponent if below else exponent)
    while p < mantissa_stop or index < whole:
        if p < mantissa_stop and p[0] == c'.':
            p += 1
            continue
        if index < whole:
            if value > LIMIT // 10 - 1:
                return BAD
            value = value * 10 + (p[0] - c'0' if p < mantissa_stop else 0)
        elif index == whole:
            first_dropped = p[0] - c'0'
        else:
            sticky |= p[0] != c'0'
        index += 1
        p += p < mantissa_stop
    value += first_dropped > 5 or (first_dropped == 5 and (sticky or value & 1))
    return -value if negative else value


def scaled(str text not None, int digits):
    """The decimal times 10 ** digits, rounded half to even; None if it is no number, or beyond 62 bits."""
    cdef bytes raw = text.encode("utf-8", "replace")
    cdef int64_t value = scale(raw, <const char *>raw + len(raw), digits)
    return None if value == BAD else value


cdef inline bint equals(Text text, const char *word, Py_ssize_t size) noexcept:
    """For a quoted text."""
    return text.stop - text.start == size + 2 and memcmp(text.start + 1, word, size) == 0


cdef inline int64_t number(Text text) noexcept:
    """-1 stands for an absent id."""
    cdef int64_t value = BAD if text.start == NULL else scale(text.start, text.stop, 0)
    return -1 if value < 0 or value == 4294967295 else value


cdef uint64_t hashed(Text text) noexcept:
    cdef uint64_t value = 0xCBF29CE484222325ULL
    while text.start < text.stop:
        if text.start[0] != c'"':
            value = (value ^ <unsigned char>text.start[0]) * 0x100000001B3ULL
        text.start += 1
    return value


cdef inline const char *past_spaces(const char *p) noexcept:
    while p[0] == c' ' or p[0] == c'\n' or p[0] == c'\r' or p[0] == c'\t':
        p += 1
    return p


cdef inline bytes raw(Text text):
    return PyBytes_FromStringAndSize(text.start, text.stop - text.start)


cdef class Scanner:
    """`ids` and `texts` intern raw JSON values. `track_of(pid, tid)` numbers a new track, `on_metadata(event)` and
    `on_header(key, value)` get raw JSON, and an argument named in `about` goes into a task's description."""

    cdef readonly int64_t events, damaged, unused, offset
    cdef dict ids, tracks
    cdef list texts
    cdef frozenset about
    cdef object track_of, on_metadata, on_header
    cdef bytes rest
    cdef bytearray rows
    cdef Py_ssize_t count
    cdef Place place
    cdef bint has_object
    cdef const char *end
    cdef const char *reached

    def __init__(
        self, dict ids not None, list texts not None, frozenset about not None, track_of, on_metadata, on_header,
    ):
        self.ids, self.texts, self.about = ids, texts, about
        self.track_of, self.on_metadata, self.on_header = track_of, on_metadata, on_header
        self.tracks, self.rest = {}, b""

    @property
    def is_complete(self):
        return self.place == AFTER

    cdef inline const char *_fail(self, const char *p) noexcept:
        """Where that is the end of the input so far, more may mend it."""
        self.reached = p
        return NULL

    cdef inline const char *_string(self, const char *p) noexcept:
        cdef const char *back
        while True:
            p = <const char *>memchr(p + 1, c'"', self.end - p - 1)
            if p == NULL:
                return self._fail(self.end)
            back = p - 1
            while back[0] == c'\\':
                back -= 1
            if (p - back) & 1:
                return p + 1

    cdef const char *_value(self, const char *p) noexcept:
        cdef int depth = 0
        cdef const char *start = p
        if p[0] == c'"':
            return self._string(p)
        if p[0] != c'{' and p[0] != c'[':
            while is_digit(p[0]) or c'a' <= p[0] | 32 <= c'z' or p[0] == c'.' or p[0] == c'-' or p[0] == c'+':
                p += 1
            return p if start < p < self.end else self._fail(p)
        while True:
            if p[0] == c'"':
                p = self._string(p)
                if p == NULL:
                    return NULL
                continue
            if p[0] | 32 == c'{':
                depth += 1
            elif p[0] | 32 == c'}':
                depth -= 1
            if p[0] == 0 or depth > DEEPEST:
                return self._fail(p)
            p += 1
            if depth == 0:
                return p

    cdef inline const char *_key(self, const char *p, Text *key) noexcept:
        """From a member's start to its value's."""
        key.start = p
        p = key.stop = self._string(p) if p[0] == c'"' else self._fail(p)
        if p == NULL:
            return NULL
        p = past_spaces(p)
        return past_spaces(p + 1) if p[0] == c':' else self._fail(p)

    cdef inline const char *_member(self, const char *p, Text *key, Text *value) noexcept:
        """From a member's start to the next one's, or to the closing brace."""
        p = value.start = self._key(p, key)
        if p != NULL:
            p = value.stop = self._value(p)
        if p == NULL:
            return NULL
        p = past_spaces(p)
        return past_spaces(p + 1) if p[0] == c',' else p if p[0] == c'}' else self._fail(p)

    cdef int64_t _intern(self, bytes text) except -1:
        found = self.ids.get(text)
        if found is None:
            found = self.ids[text] = len(self.texts)
            self.texts.append(text)
        return found

    cdef inline int64_t _text(self, Text text) except -1:
        return 0 if text.start == NULL else self._intern(raw(text))

    cdef int64_t *_row(self, int kind, int64_t track, int64_t time_ns) except NULL:
        cdef Py_ssize_t size = FIELDS * sizeof(int64_t)
        if (self.count + 1) * size > len(self.rows):
            PyByteArray_Resize(self.rows, (2 * self.count + 1024) * size)
        cdef int64_t *row = <int64_t *>(PyByteArray_AS_STRING(self.rows) + self.count * size)
        self.count += 1
        memset(row, 0, size)
        row[<int>TYPE], row[<int>TRACK], row[<int>TIME] = kind, track, time_ns
        row[<int>HARDWARE_ID] = row[<int>STREAM] = row[<int>DEVICE] = row[<int>LINK] = -1
        return row

    cdef int _arguments(self, const char *p, int64_t *row) except -1:
        cdef Text key, value
        cdef bytes about = None
        p = past_spaces(p + 1)
        while p[0] != c'}' and (p := self._member(p, &key, &value)) != NULL:
            if equals(key, "Task Id", 7):
                row[<int>HARDWARE_ID] = number(value) if number(value) >= 0 else -2
            elif equals(key, "Physic Stream Id", 16) or equals(key, "Stream Id", 9) or equals(key, "stream", 6):
                row[<int>STREAM] = number(value) if number(value) >= 0 else -2
            elif equals(key, "device", 6):
                row[<int>DEVICE] = number(value)
            elif equals(key, "connection_id", 13) or equals(key, "correlation", 11):
                row[<int>LINK] = mixed(0, number(value)) if number(value) >= 0 else -1
            elif equals(key, "Call stack", 10) or equals(key, "Counters", 8):
                row[<int>EXTRA] = self._text(value)
            elif c'A' <= key.start[1] <= c'Z' and raw(key) in self.about:
                member = raw(Text(key.start, value.stop))
                about = member if about is None else about + b"," + member
        if about is not None:
            row[<int>ABOUT] = self._intern(about)
        return 0

    cdef int _samples(self, const char *p, int64_t track, int64_t time_ns, int64_t name) except -1:
        cdef Text key, value
        cdef int64_t *row
        cdef double amount
        cdef char *stop
        p = past_spaces(p + 1)
        while p[0] != c'}' and (p := self._member(p, &key, &value)) != NULL:
            if scale(value.start, value.stop, -100) != BAD:
                value.start += value.start[0] == c'"'
                try:
                    amount = PyOS_string_to_double(past_spaces(value.start), &stop, NULL)
                except ValueError:
                    continue
                row = self._row(SAMPLE, track, time_ns)
                row[<int>NAME], row[<int>CATEGORY] = name, self._text(key)
                memcpy(&row[<int>DURATION], &amount, sizeof(amount))
        return 0

    cdef int _event(self, const char **at) except -1:
        """Reads the event there and moves past it, or sets the pointer to NULL."""
        cdef Text key, value, none = Text(NULL, NULL)
        cdef Text name = none, category = none, ts = none, dur = none, pid = none, tid = none, args = none, id = none
        cdef const char *start = at[0]
        cdef const char *p = past_spaces(start + 1)
        cdef char phase = 0
        at[0] = NULL
        while p[0] != c'}':
            p = self._member(p, &key, &value)
            if p == NULL:
                return 0
            if equals(key, "name", 4):
                name = value
            elif equals(key, "ph", 2):
                phase = value.start[1] if value.stop - value.start == 3 else 0
            elif equals(key, "ts", 2):
                ts = value
            elif equals(key, "pid", 3):
                pid = value
            elif equals(key, "tid", 3):
                tid = value
            elif equals(key, "dur", 3):
                dur = value
            elif equals(key, "cat", 3):
                category = value
            elif equals(key, "id", 2):
                id = value
            elif equals(key, "args", 4) and value.start[0] == c'{':
                args = value
        at[0] = p + 1
        self.events += phase != 0
        if phase == c'M':
            self.on_metadata(raw(Text(start, p + 1)))
            return 0
        if phase not in b"XCsf":
            self.unused += 1
            return 0
        cdef int64_t time_ns = BAD if ts.start == NULL else scale(ts.start, ts.stop, 3)
        cdef int64_t duration = 0 if phase != c'X' else BAD if dur.start == NULL else scale(dur.start, dur.stop, 3)
        if time_ns < 0 or duration < 0 or time_ns + duration > LIMIT:
            self.damaged += 1
            return 0
        cdef int64_t *row
        both = mixed(hashed(pid), hashed(tid))
        track = self.tracks.get(both)
        if track is None:
            track = self.tracks[both] = self.track_of(raw(pid), raw(tid))
        if phase == c'X':
            row = self._row(SLICE, track, time_ns)
            row[<int>DURATION], row[<int>NAME], row[<int>CATEGORY] = duration, self._text(name), self._text(category)
            if args.start != NULL:
                self._arguments(args.start, row)
        elif phase != c'C':
            row = self._row(FLOW_START if phase == c's' else FLOW_END, track, time_ns)
            row[<int>LINK] = mixed(hashed(category), hashed(id))
        elif args.start != NULL:
            self._samples(args.start, track, time_ns, self._text(name))
        return 0

    cdef int _step(self, const char **at) except -1:
        """One bracket, comma, event or header. As `_event`."""
        cdef const char *p = at[0]
        cdef Text key
        if self.place == BEFORE and p[0] in b"[{":
            self.place, self.has_object = IN_EVENTS if p[0] == c'[' else IN_OBJECT, p[0] == c'{'
        elif self.place == IN_EVENTS and p[0] == c'{':
            return self._event(at)
        elif (self.place == IN_EVENTS and p[0] == c']') or (self.place == IN_OBJECT and p[0] == c'}'):
            self.place = IN_OBJECT if self.place == IN_EVENTS and self.has_object else AFTER
        elif self.place == IN_OBJECT and p[0] == c'"':
            p = at[0] = self._key(p, &key)
            if p == NULL:
                return 0
            if not (p[0] == c'[' and equals(key, "traceEvents", 11)):
                at[0] = self._value(p)
                if at[0] != NULL:
                    self.on_header(raw(key), raw(Text(p, at[0])))
                return 0
            self.place = IN_EVENTS
        elif p[0] != c',' or self.place == BEFORE or self.place == AFTER:
            at[0] = self._fail(p)
            return 0
        at[0] = p + 1
        return 0

    def feed(self, bytes piece not None):
        """The staged rows of the events that are whole by now."""
        cdef bytes data = self.rest + piece
        cdef const char *start = data
        cdef const char *p = past_spaces(start)
        cdef const char *after
        self.end, self.rows, self.count = start + len(data), bytearray(), 0
        while p < self.end:
            after = p
            self._step(&after)
            if after == NULL:
                if self.reached < self.end:
                    is_deep = self.reached[0] | 32 == c'{' and self.reached - p >= DEEPEST
                    what = f"is nested more than {<int>DEEPEST} deep" if is_deep else "is not valid JSON"
                    raise ScanError(f"{what} at byte {self.offset + (self.reached - start):,}")
                if self.end - p > LARGEST_EVENT:
                    raise ScanError(f"has an event of more than 16 MiB at byte {self.offset + (p - start):,}")
                break
            p = past_spaces(after)
        self.offset += p - start
        self.rest = data[p - start:]
        PyByteArray_Resize(self.rows, self.count * FIELDS * sizeof(int64_t))
        return self.rows
