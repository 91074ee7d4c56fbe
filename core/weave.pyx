"""Turns staged events into a trace's rows: nests host events, and leads each task to what launched it.

The weaver takes events in batches of rising time, and remembers only what is open or recent. An id of -1 means none.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t

from npudbg._core.staged cimport (
    ABOUT, CALL, CATEGORY, DEVICE, DURATION, EXTRA, FLOW_END, FLOW_START, HARDWARE_ID, LINK, NAME, OPERATOR, PYTHON,
    STREAM, TASK, TIME, TRACK, TYPE, mixed,
)

cdef enum:
    REMEMBERED = 100_000
    DEEPEST = 1000
    MOST_FRAMES = 256
    ROWS_BETWEEN_SIGNAL_CHECKS = 16384


@cython.final
@cython.no_gc
cdef class Open:
    """A call, operator or Python frame that may still enclose later events.

    `stack_id` is 0 until the stack is asked for. It then comes from `text`, or else from the chain of `python` frames.
    """

    cdef int64_t id, start_ns, end_ns, name, text, stack_id
    cdef Open python


@cython.final
@cython.no_gc
cdef class Origin:
    """What launched a task: the runtime's call, the framework's operator, their stack, and the time."""

    cdef int64_t call_id, span_id, stack_id, time_ns


@cython.final
cdef class Recent:
    """A map that forgets its older half when it is full."""

    cdef dict new, old

    def __cinit__(self):
        self.new = {}
        self.old = {}

    cdef Origin get(self, int64_t key):
        if not self.new:
            return None
        found = self.new.get(key)
        return self.old.get(key) if found is None and self.old else found

    cdef int put(self, int64_t key, Origin origin) except -1:
        if len(self.new) >= REMEMBERED:
            self.old = self.new
            self.new = {}
        self.new[key] = origin
        return 0


@cython.final
cdef class Stream:
    """A stream's id, its number of tasks, its busy time so far, and the end of its last work."""

    cdef int64_t id, count, busy_ns, end_ns


cdef Open innermost(list stack, int64_t time_ns):
    """Drop the events that are over at this time, and return the innermost that is left.

    An event of no duration lasts for its one moment.
    """
    cdef Open event
    while stack:
        event = <Open>stack[len(stack) - 1]
        if time_ns < event.end_ns or time_ns <= event.start_ns:
            return event
        stack.pop()
    return None


cdef Origin merged(Origin one, Origin other):
    """Join what two flows tell of a task. The one with no call is the framework's, and gives the operator and stack."""
    if one is None or other is None:
        return other if one is None else one
    cdef Origin both = Origin.__new__(Origin)
    cdef Origin framework = other if other.call_id < 0 <= one.call_id else one
    cdef Origin runtime = one if framework is other else other
    both.call_id = runtime.call_id if runtime.call_id >= 0 else framework.call_id
    both.span_id = framework.span_id if framework.span_id >= 0 else runtime.span_id
    both.stack_id = framework.stack_id if framework.stack_id >= 0 else runtime.stack_id
    both.time_ns = runtime.time_ns
    return both


cdef class Weaver:
    """Makes flat rows in `tasks`, `calls` and `spans`, which the caller writes and empties after each batch.

    `counted` gets the id and the EXTRA of each task that has counters. The methods of `lookup` give the trace's ids.
    """

    cdef readonly list tasks, calls, spans, counted
    cdef int64_t task_count, span_count, call_count, origin_ns
    cdef object lookup
    # What `lookup` has answered before.
    cdef dict threads, names, kinds, stacks, launches, streams_by_key
    cdef dict streams_by_id
    # The origins of flows: by their link while they are open, and by the track and time of their end after that.
    cdef Recent by_link, by_place

    def __init__(self, lookup, int64_t origin_ns):
        self.lookup = lookup
        self.origin_ns = origin_ns
        self.tasks = []
        self.calls = []
        self.spans = []
        self.counted = []
        self.threads = {}
        self.names = {}
        self.kinds = {}
        self.stacks = {}
        self.launches = {}
        self.streams_by_key = {}
        self.streams_by_id = {}
        self.by_link = Recent()
        self.by_place = Recent()

    cdef tuple _thread(self, int64_t track):
        """Return the thread's id, its open calls, operators and frames, and whether the track has calls."""
        found = self.threads.get(track)
        if found is None:
            found = self.threads[track] = self.lookup.thread(track)
        return found

    cdef tuple _frame_names(self, Open frame):
        cdef list names = []
        while frame is not None and len(names) < MOST_FRAMES:
            names.append(frame.name)
            frame = frame.python
        return tuple(names)

    cdef int64_t _stack(self, Open event) except -2:
        if event is None:
            return -1
        if event.stack_id == 0:
            key = <object>event.text if event.text else self._frame_names(event.python)
            if key not in self.stacks:
                self.stacks[key] = self.lookup.stack(key) if key else -1
            event.stack_id = self.stacks[key]
        return event.stack_id

    cdef Origin _origin(self, int64_t track, int64_t time_ns):
        """Return the call and the operator that are open on the track at this time."""
        _, calls, operators, _, has_calls = self._thread(track)
        cdef Open call = innermost(calls, time_ns) if has_calls else None
        cdef Open op = innermost(operators, time_ns)
        cdef Origin origin = Origin.__new__(Origin)
        origin.call_id = -1 if call is None else call.id
        origin.span_id = -1 if op is None else op.id
        origin.stack_id = self._stack(op if call is None else call)
        origin.time_ns = time_ns
        return origin

    cdef int _add_call(self, Open event, thread_id) except -1:
        self.call_count += 1
        event.id = self.call_count
        if event.name not in self.names:
            self.names[event.name] = self.lookup.name(event.name)
        self.calls += (thread_id, self.names[event.name], event.start_ns, event.end_ns, self._stack(event))
        return 0

    cdef int _add_span(self, Open event, int64_t category, thread_id, int64_t depth, int64_t stack_id) except -1:
        self.span_count += 1
        event.id = self.span_count
        key = mixed(event.name, category)
        if key not in self.kinds:
            self.kinds[key] = self.lookup.span(event.name, category)
        self.spans += self.kinds[key]
        self.spans += (thread_id, depth, event.start_ns, event.end_ns, stack_id)
        return 0

    cdef int _host_event(self, const int64_t *row, int64_t start) except -1:
        thread_id, calls, operators, frames, _ = self._thread(row[<int>TRACK])
        cdef int kind = row[<int>TYPE]
        cdef list enclosing = frames
        if kind != PYTHON:
            enclosing = calls if kind == CALL else operators
        cdef Open outer = innermost(operators, start)
        cdef Open event = Open.__new__(Open)
        event.start_ns = start
        event.end_ns = start + row[<int>DURATION]
        event.name = row[<int>NAME]
        event.text = row[<int>EXTRA]
        event.python = innermost(frames, start)
        if len(frames) > DEEPEST:  # Freeing a chain of frames recurses, so it must not grow without end.
            event.python = None
        if not event.text and outer is not None and event.python is outer.python:
            event.stack_id = self._stack(outer)
        innermost(enclosing, start)
        if kind == CALL:
            self._add_call(event, thread_id)
        elif kind == OPERATOR:
            self._add_span(event, row[<int>CATEGORY], thread_id, len(enclosing), self._stack(event))
        else:  # Python frames get depths below -1, where the timeline does not show them.
            self._add_span(event, row[<int>CATEGORY], thread_id, -2 - len(enclosing), -1)
        enclosing.append(event)
        if kind != PYTHON and row[<int>LINK] >= 0 and self.by_link.get(row[<int>LINK]) is None:
            self.by_link.put(row[<int>LINK], self._origin(row[<int>TRACK], start))
        return 0

    cdef Stream _stream(self, const int64_t *row, bint is_collective):
        key = mixed(mixed(row[<int>TRACK], row[<int>DEVICE]), mixed(row[<int>STREAM], is_collective))
        cdef Stream stream = self.streams_by_key.get(key)
        if stream is None:
            stream_id = self.lookup.stream(row[<int>TRACK], row[<int>DEVICE], row[<int>STREAM], is_collective)
            stream = self.streams_by_key[key] = self.streams_by_id.setdefault(stream_id, Stream())
            stream.id = stream_id
        return stream

    cdef int _task(self, const int64_t *row, int64_t start) except -1:
        key = mixed(mixed(row[<int>NAME], row[<int>CATEGORY]), row[<int>ABOUT])
        cdef tuple launch = self.launches.get(key)
        if launch is None:
            launch = self.launches[key] = self.lookup.launch(row[<int>NAME], row[<int>CATEGORY], row[<int>ABOUT])
        launch_id, is_busy, is_collective = launch
        cdef Stream stream = self._stream(row, is_collective)
        cdef int64_t end = start + row[<int>DURATION]
        if is_busy:
            stream.busy_ns += end - max(start, min(stream.end_ns, end))
            stream.end_ns = end
        cdef Origin origin = self.by_place.get(mixed(row[<int>TRACK], start))
        origin = merged(origin, self.by_link.get(row[<int>LINK]))
        self.task_count += 1
        self.tasks += (stream.id, launch_id, stream.count, start, end, stream.busy_ns, max(row[<int>HARDWARE_ID], -1))
        if origin is None:
            self.tasks += (start, -1, -1, -1)
        else:
            self.tasks += (min(origin.time_ns, start), origin.call_id, origin.span_id, origin.stack_id)
        stream.count += 1
        if row[<int>EXTRA]:
            self.counted.append((self.task_count, row[<int>EXTRA]))
        return 0

    cdef int _flow_end(self, const int64_t *row, int64_t time_ns) except -1:
        cdef Origin origin = self.by_link.get(row[<int>LINK])
        cdef Open op
        cdef int64_t place
        if origin is None:
            return 0
        if row[<int>EXTRA]:  # The flow ends on the host, where a backward operator takes the forward one's stack.
            _, _, operators, _, _ = self._thread(row[<int>TRACK])
            op = innermost(operators, time_ns)
            if op is not None and self._stack(op) < 0:
                op.stack_id = origin.stack_id
        else:
            place = mixed(row[<int>TRACK], time_ns)
            self.by_place.put(place, merged(self.by_place.get(place), origin))
        return 0

    def weave(self, const int64_t[:, ::1] rows not None, const int64_t[::1] order not None):
        """Take the rows of one batch in the given order.

        That must be host events by their start, longer ones first, then the ends of flows, then tasks by their end.
        """
        cdef const int64_t *row
        cdef int64_t start
        cdef Py_ssize_t i
        for i in range(order.shape[0]):
            if i % ROWS_BETWEEN_SIGNAL_CHECKS == 0:
                PyErr_CheckSignals()
            row = &rows[order[i], 0]
            start = row[<int>TIME] - self.origin_ns
            if row[<int>TYPE] == TASK:
                self._task(row, start)
            elif row[<int>TYPE] == FLOW_START:
                self.by_link.put(row[<int>LINK], self._origin(row[<int>TRACK], start))
            elif row[<int>TYPE] == FLOW_END:
                self._flow_end(row, start)
            else:
                self._host_event(row, start)
