"""Scans Chrome trace JSON in pieces, and parses decimals exactly.

The scanner looks at each byte about twice, and builds no Python objects except for texts that it has not seen before.
Of a value that it has no use for, it only checks that the brackets balance. Its methods take a pointer into the input
and return the pointer after what they read, or NULL if they cannot get there. The input always ends with a zero byte.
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
    LARGEST_EXPONENT = 1000
    NOT_GIVEN = -1
    UNKNOWN = -2

# Where the scanner is in the file. The events are an array, which may be a member of an object.
cdef enum Place:
    BEFORE, IN_OBJECT, IN_EVENTS, AFTER

cdef int64_t LIMIT = (1LL << 62) - 1
cdef int64_t BAD = -(1LL << 62)

# A stretch of the input. `start` is NULL for a member that is missing.
ctypedef struct Text:
    const char *start
    const char *stop

# The members of an event that matter.
ctypedef struct Event:
    char phase
    Text name, category, ts, dur, pid, tid, args, id


class ScanError(ValueError):
    """The input is not a timeline that can be read. The message continues a sentence that names the file."""


cdef inline bint is_digit(char c) noexcept:
    return c'0' <= c <= c'9'


cdef inline bint is_in_word(char c) noexcept:
    """Return whether the character can be part of a number, or of a word such as `null`."""
    return is_digit(c) or c'a' <= c <= c'z' or c'A' <= c <= c'Z' or c == c'.' or c == c'-' or c == c'+'


cdef inline bint is_opening(char c) noexcept:
    return c == c'{' or c == c'['


cdef inline bint is_padding(char c) noexcept:
    return c == c'"' or 0 < c <= c' '


cdef inline int64_t read_exponent(const char *p, const char *stop) noexcept:
    """Return the value of a text like `e-12`, 0 for an empty text, and BAD for any other."""
    cdef int64_t value = 0
    if p == stop:
        return 0
    if stop - p < 2 or (p[0] != c'e' and p[0] != c'E'):
        return BAD
    p += 1
    cdef bint is_negative = p[0] == c'-'
    if (is_negative or p[0] == c'+') and p + 1 < stop:
        p += 1
    while p < stop:
        if not is_digit(p[0]):
            return BAD
        value = min(value * 10 + p[0] - c'0', <int>LARGEST_EXPONENT)
        p += 1
    return -value if is_negative else value


cdef inline int64_t rounded_digits(const char *p, const char *stop, int64_t kept) noexcept:
    """Return the first `kept` digits as a number, rounded half to even, or BAD if that is too large.

    A point among the digits is passed over, and zeros stand in for digits after the last.
    """
    cdef int64_t value = 0
    cdef int64_t index = 0
    cdef int digit
    cdef int first_dropped = 0
    cdef bint has_later_digits = False
    while p < stop or index < kept:
        digit = 0
        if p < stop:
            digit = p[0] - c'0'
            p += 1
            if digit == c'.' - c'0':
                continue
        if index < kept:
            if value > LIMIT // 10 - 1:
                return BAD
            value = value * 10 + digit
        elif index == kept:
            first_dropped = digit
        elif digit:
            has_later_digits = True
        index += 1
    if first_dropped > 5 or (first_dropped == 5 and (has_later_digits or value & 1)):
        value += 1
    return value


cdef int64_t scale(const char *p, const char *stop, int digits) noexcept:
    """Return the decimal times 10 ** digits, rounded half to even. BAD means that it is no number, or too large."""
    while p < stop and is_padding(p[0]):
        p += 1
    while p < stop and is_padding((stop - 1)[0]):
        stop -= 1
    cdef bint is_negative = p < stop and p[0] == c'-'
    if is_negative or (p < stop and p[0] == c'+'):
        p += 1
    cdef const char *digits_stop = p
    while digits_stop < stop and is_digit(digits_stop[0]):
        digits_stop += 1
    cdef int64_t whole_count = digits_stop - p
    cdef bint has_digits = whole_count > 0
    if digits_stop < stop and digits_stop[0] == c'.':
        digits_stop += 1
        while digits_stop < stop and is_digit(digits_stop[0]):
            digits_stop += 1
            has_digits = True
    cdef int64_t exponent = read_exponent(digits_stop, stop)
    if not has_digits or exponent == BAD:
        return BAD
    cdef int64_t value = rounded_digits(p, digits_stop, whole_count + exponent + digits)
    return -value if is_negative and value != BAD else value


def scaled(str text not None, int digits):
    """Return the decimal times 10 ** digits, rounded half to even, or None if it is no number or beyond 62 bits."""
    cdef bytes raw = text.encode("utf-8", "replace")
    cdef int64_t value = scale(raw, <const char *>raw + len(raw), digits)
    return None if value == BAD else value


cdef inline bint equals(Text text, const char *word, Py_ssize_t size) noexcept:
    """Return whether the text is this word in quotes."""
    return text.stop - text.start == size + 2 and memcmp(text.start + 1, word, size) == 0


cdef inline int64_t identifier(Text text, int64_t otherwise) noexcept:
    """Return the id in the text, or `otherwise` if it holds one of the values that stand for none."""
    cdef int64_t value = scale(text.start, text.stop, 0)
    return otherwise if value < 0 or value == 4294967295 else value


cdef inline int64_t nanoseconds(Text microseconds) noexcept:
    return BAD if microseconds.start == NULL else scale(microseconds.start, microseconds.stop, 3)


cdef uint64_t hashed(Text text) noexcept:
    """Return the text's FNV-1a hash. Quotes do not count, since files write one id as both 7 and "7"."""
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


cdef inline bint may_describe(Text key) noexcept:
    """Rule out most keys cheaply. Of those in lower case, only some of a piece of a collective describe it."""
    if c'A' <= key.start[1] <= c'Z':
        return True
    return (
        equals(key, "src rank", 8) or equals(key, "dst rank", 8) or equals(key, "size(Byte)", 10)
        or equals(key, "link type", 9)
    )


cdef class Scanner:
    """Turns the pieces of one file into staged rows.

    `texts` collects each raw JSON value once, and `ids` maps it to its index there. An argument whose key is in `about`
    goes into a task's description. `track_of(pid, tid)` numbers a new track. It gets raw JSON, as do
    `on_metadata(event)` and `on_header(key, value)`.
    """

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
        self.ids = ids
        self.texts = texts
        self.about = about
        self.track_of = track_of
        self.on_metadata = on_metadata
        self.on_header = on_header
        self.tracks = {}
        self.rest = b""

    @property
    def is_complete(self):
        return self.place == AFTER

    cdef inline const char *_fail(self, const char *p) noexcept:
        """Give up at this point. If it is the end of the input so far, the next piece may complete what is there."""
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
            if (p - back) & 1:  # An even number of backslashes does not escape the quote.
                return p + 1

    cdef const char *_value(self, const char *p) noexcept:
        cdef int depth = 0
        cdef const char *start = p
        if p[0] == c'"':
            return self._string(p)
        if not is_opening(p[0]):
            while is_in_word(p[0]):
                p += 1
            return p if start < p < self.end else self._fail(p)
        while True:
            if p[0] == c'"':
                p = self._string(p)
                if p == NULL:
                    return NULL
                continue
            if is_opening(p[0]):
                depth += 1
            elif p[0] == c'}' or p[0] == c']':
                depth -= 1
            if p[0] == 0 or depth > DEEPEST:
                return self._fail(p)
            p += 1
            if depth == 0:
                return p

    cdef inline const char *_key(self, const char *p, Text *key) noexcept:
        """Read a member's key, and return the start of its value."""
        key.start = p
        p = key.stop = self._string(p) if p[0] == c'"' else self._fail(p)
        if p == NULL:
            return NULL
        p = past_spaces(p)
        return past_spaces(p + 1) if p[0] == c':' else self._fail(p)

    cdef inline const char *_member(self, const char *p, Text *key, Text *value) noexcept:
        """Read a member, and return the start of the next one, or the closing brace."""
        p = value.start = self._key(p, key)
        if p != NULL:
            p = value.stop = self._value(p)
        if p == NULL:
            return NULL
        p = past_spaces(p)
        if p[0] == c',':
            return past_spaces(p + 1)
        return p if p[0] == c'}' else self._fail(p)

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
        row[<int>TYPE] = kind
        row[<int>TRACK] = track
        row[<int>TIME] = time_ns
        row[<int>HARDWARE_ID] = row[<int>STREAM] = row[<int>DEVICE] = row[<int>LINK] = NOT_GIVEN
        return row

    cdef int _arguments(self, const char *p, int64_t *row) except -1:
        """Fill the row from a slice's arguments."""
        cdef Text key, value
        cdef int64_t connection
        cdef bytes about = None
        p = past_spaces(p + 1)
        while p[0] != c'}' and (p := self._member(p, &key, &value)) != NULL:
            if equals(key, "Task Id", 7):
                row[<int>HARDWARE_ID] = identifier(value, UNKNOWN)
            elif equals(key, "Physic Stream Id", 16) or equals(key, "Stream Id", 9) or equals(key, "stream", 6):
                row[<int>STREAM] = identifier(value, UNKNOWN)
            elif equals(key, "device", 6):
                row[<int>DEVICE] = identifier(value, NOT_GIVEN)
            elif equals(key, "connection_id", 13) or equals(key, "correlation", 11):
                connection = identifier(value, NOT_GIVEN)
                row[<int>LINK] = mixed(0, connection) if connection >= 0 else NOT_GIVEN
            elif equals(key, "Call stack", 10) or equals(key, "Counters", 8):
                row[<int>EXTRA] = self._text(value)
            elif may_describe(key) and raw(key) in self.about:
                member = raw(Text(key.start, value.stop))
                about = member if about is None else about + b"," + member
        if about is not None:
            row[<int>ABOUT] = self._intern(about)
        return 0

    cdef int _samples(self, const char *p, int64_t track, int64_t time_ns, int64_t name) except -1:
        """Add a row for each number among a counter event's arguments."""
        cdef Text key, value
        cdef int64_t *row
        cdef double amount
        cdef char *stop
        p = past_spaces(p + 1)
        while p[0] != c'}' and (p := self._member(p, &key, &value)) != NULL:
            if scale(value.start, value.stop, -100) != BAD:  # Scaled down that far, a number is not too large.
                if value.start[0] == c'"':
                    value.start += 1
                try:
                    amount = PyOS_string_to_double(past_spaces(value.start), &stop, NULL)
                except ValueError:
                    continue
                row = self._row(SAMPLE, track, time_ns)
                row[<int>NAME] = name
                row[<int>CATEGORY] = self._text(key)
                memcpy(&row[<int>DURATION], &amount, sizeof(amount))
        return 0

    cdef inline const char *_members(self, const char *p, Event *event) noexcept:
        """Read the object that starts here into the event."""
        cdef Text key, value
        memset(event, 0, sizeof(Event))
        p = past_spaces(p + 1)
        while p[0] != c'}':
            p = self._member(p, &key, &value)
            if p == NULL:
                return NULL
            if equals(key, "name", 4):
                event.name = value
            elif equals(key, "ph", 2):
                event.phase = value.start[1] if value.stop - value.start == 3 else 0
            elif equals(key, "ts", 2):
                event.ts = value
            elif equals(key, "pid", 3):
                event.pid = value
            elif equals(key, "tid", 3):
                event.tid = value
            elif equals(key, "dur", 3):
                event.dur = value
            elif equals(key, "cat", 3):
                event.category = value
            elif equals(key, "id", 2):
                event.id = value
            elif equals(key, "args", 4) and value.start[0] == c'{':
                event.args = value
        return p + 1

    cdef int _stage(self, Event *event) except -1:
        """Add the rows of a slice (X), a counter event (C), or the start (s) or end (f) of a flow."""
        cdef int64_t time_ns = nanoseconds(event.ts)
        cdef int64_t duration_ns = nanoseconds(event.dur) if event.phase == c'X' else 0
        cdef int64_t *row
        if time_ns < 0 or duration_ns < 0 or time_ns + duration_ns > LIMIT:
            self.damaged += 1
            return 0
        key = mixed(hashed(event.pid), hashed(event.tid))
        track = self.tracks.get(key)
        if track is None:
            track = self.tracks[key] = self.track_of(raw(event.pid), raw(event.tid))
        if event.phase == c'X':
            row = self._row(SLICE, track, time_ns)
            row[<int>DURATION] = duration_ns
            row[<int>NAME] = self._text(event.name)
            row[<int>CATEGORY] = self._text(event.category)
            if event.args.start != NULL:
                self._arguments(event.args.start, row)
        elif event.phase != c'C':
            row = self._row(FLOW_START if event.phase == c's' else FLOW_END, track, time_ns)
            row[<int>LINK] = mixed(hashed(event.category), hashed(event.id))
        elif event.args.start != NULL:
            self._samples(event.args.start, track, time_ns, self._text(event.name))
        return 0

    cdef const char *_event(self, const char *start) except? NULL:
        cdef Event event
        cdef const char *stop = self._members(start, &event)
        if stop == NULL:
            return NULL
        if event.phase:
            self.events += 1
        if event.phase == c'M':
            self.on_metadata(raw(Text(start, stop)))
        elif event.phase in b"XCsf":
            self._stage(&event)
        else:
            self.unused += 1
        return stop

    cdef const char *_header(self, const char *p) except? NULL:
        """Read a member of the outer object. Of the one that holds the events, read only up to the first event."""
        cdef Text key
        p = self._key(p, &key)
        if p == NULL:
            return NULL
        if p[0] == c'[' and equals(key, "traceEvents", 11):
            self.place = IN_EVENTS
            return p + 1
        cdef const char *stop = self._value(p)
        if stop != NULL:
            self.on_header(raw(key), raw(Text(p, stop)))
        return stop

    cdef const char *_step(self, const char *p) except? NULL:
        """Read one bracket, comma, event or header."""
        if self.place == IN_EVENTS and p[0] == c'{':
            return self._event(p)
        if self.place == IN_OBJECT and p[0] == c'"':
            return self._header(p)
        if self.place == BEFORE and is_opening(p[0]):
            self.has_object = p[0] == c'{'
            self.place = IN_OBJECT if self.has_object else IN_EVENTS
        elif self.place == IN_EVENTS and p[0] == c']':
            self.place = IN_OBJECT if self.has_object else AFTER
        elif self.place == IN_OBJECT and p[0] == c'}':
            self.place = AFTER
        elif p[0] != c',' or self.place == BEFORE or self.place == AFTER:
            return self._fail(p)
        return p + 1

    cdef int _raise_unless_unfinished(self, const char *start, const char *p) except -1:
        """Raise ScanError for the step that failed at `p`, unless more input may complete it."""
        if self.reached < self.end:
            is_deep = is_opening(self.reached[0]) and self.reached - p >= DEEPEST
            what = f"is nested more than {<int>DEEPEST} deep" if is_deep else "is not valid JSON"
            raise ScanError(f"{what} at byte {self.offset + (self.reached - start):,}")
        if self.end - p > LARGEST_EVENT:
            raise ScanError(f"has an event of more than 16 MiB at byte {self.offset + (p - start):,}")
        return 0

    def feed(self, bytes piece not None):
        """Take the next piece of the file, and return the staged rows of the events that it completes."""
        cdef bytes data = self.rest + piece
        cdef const char *start = data
        cdef const char *p = past_spaces(start)
        cdef const char *after
        self.end = start + len(data)
        self.rows = bytearray()
        self.count = 0
        while p < self.end:
            after = self._step(p)
            if after == NULL:
                self._raise_unless_unfinished(start, p)
                break
            p = past_spaces(after)
        self.offset += p - start
        self.rest = data[p - start:]
        PyByteArray_Resize(self.rows, self.count * FIELDS * sizeof(int64_t))
        return self.rows
