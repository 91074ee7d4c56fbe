"""Turns staged events into a trace's rows: nests host events, and leads each task to what launched it.

It takes the events in batches of rising time, and remembers only what is open or recent.
"""

cimport cython
from libc.stdint cimport int64_t

from npudbg._core.staged cimport (
    ABOUT, CALL, CATEGORY, DEVICE, DURATION, EXTRA, FLOW_END, FLOW_START, HARDWARE_ID, LINK, NAME, OPERATOR, PYTHON,
    STREAM, TASK, TIME, TRACK, TYPE, mixed,
)

cdef enum:
    REMEMBERED = 100_000
    DEEPEST = 1000


@cython.final
@cython.no_gc
cdef class Open:
    """A host event. A stack is found only when asked for: from `text`, or else from the `python` frames."""

    cdef int64_t id, start_ns, end_ns, name, text, stack_id
    cdef Open python


@cython.final
@cython.no_gc
cdef class Origin:
    cdef int64_t call_id, span_id, stack_id, time_ns


@cython.final
cdef class Recent:
    """A map that forgets its older half when it is full."""

    cdef dict new, old

    def __cinit__(self):
        self.new, self.old = {}, {}

    cdef Origin get(self, int64_t key):
        if not self.new:
            return None
        found = self.new.get(key)
        return self.old.get(key) if found is None and self.old else found

    cdef int put(self, int64_t key, Origin origin) except -1:
        if len(self.new) >= REMEMBERED:
            self.new, self.old = {}, self.new
        self.new[key] = origin
        return 0


@cython.final
cdef class Lane:
    cdef int64_t id, count, busy_ns, end_ns


cdef Open innermost(list stack, int64_t time_ns):
    while stack and (<Open>stack[len(stack) - 1]).end_ns <= time_ns > (<Open>stack[len(stack) - 1]).start_ns:
        stack.pop()
    return stack[len(stack) - 1] if stack else None


cdef Origin merged(Origin one, Origin other):
    """The operator and the stack come from the one that has no call: that is the framework's own flow."""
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
    """`lookup` has the methods that give ids for new things. The lists hold flat rows; the caller empties them."""

    cdef readonly list tasks, calls, spans, counted
    cdef public int64_t task_count, span_count
    cdef int64_t call_count, origin_ns
    cdef object lookup
    cdef dict threads, names, kinds, stacks, launches, lanes, lane_keys
    cdef Recent by_link, by_place

    def __init__(self, lookup, int64_t origin_ns):
        self.lookup, self.origin_ns = lookup, origin_ns
        self.tasks, self.calls, self.spans, self.counted = [], [], [], []
        self.threads, self.names, self.kinds, self.stacks = {}, {}, {}, {}
        self.launches, self.lanes, self.lane_keys = {}, {}, {}
        self.by_link, self.by_place = Recent(), Recent()

    cdef tuple _thread(self, int64_t track):
        """The thread's id, its open calls, operators and frames, and whether the track has calls."""
        found = self.threads.get(track)
        if found is None:
            found = self.threads[track] = self.lookup.thread(track)
        return found

    cdef int64_t _stack(self, Open event) except -2:
        cdef Open frame
        if event is None:
            return -1
        if event.stack_id == 0:
            key = event.text
            if not event.text:
                frame, names = event.python, []
                while frame is not None and len(names) < 256:
                    names.append(frame.name)
                    frame = frame.python
                key = tuple(names)
            if key not in self.stacks:
                self.stacks[key] = self.lookup.stack(key) if key else -1
            event.stack_id = self.stacks[key]
        return event.stack_id

    cdef Origin _origin(self, int64_t track, int64_t time_ns):
        _, calls, operators, _, has_calls = self._thread(track)
        cdef Open call = innermost(calls, time_ns) if has_calls else None, op = innermost(operators, time_ns)
        cdef Origin origin = Origin.__new__(Origin)
        origin.call_id, origin.span_id = -1 if call is None else call.id, -1 if op is None else op.id
        origin.stack_id, origin.time_ns = self._stack(op if call is None else call), time_ns
        return origin

    cdef int _slice(self, const int64_t *row, int64_t start) except -1:
        thread_id, calls, operators, frames, _ = self._thread(row[<int>TRACK])
        cdef int kind = row[<int>TYPE]
        cdef list own = calls if kind == CALL else operators if kind == OPERATOR else frames
        cdef Open event = Open.__new__(Open), outer = innermost(operators, start)
        event.start_ns, event.end_ns = start, start + row[<int>DURATION]
        event.name, event.text, event.python = row[<int>NAME], row[<int>EXTRA], innermost(frames, start)
        if len(frames) > DEEPEST:  # Freeing a chain recurses.
            event.python = None
        if not event.text and outer is not None and event.python is outer.python:
            event.stack_id = self._stack(outer)
        innermost(own, start)
        if kind == CALL:
            self.call_count += 1
            event.id = self.call_count
            if event.name not in self.names:
                self.names[event.name] = self.lookup.name(event.name)
            self.calls += (thread_id, self.names[event.name], start, event.end_ns, self._stack(event))
        else:
            self.span_count += 1
            event.id, key = self.span_count, mixed(event.name, row[<int>CATEGORY])
            if key not in self.kinds:
                self.kinds[key] = self.lookup.span(event.name, row[<int>CATEGORY])
            self.spans += self.kinds[key]
            if kind == PYTHON:  # Below -1, where the timeline does not show them.
                self.spans += (thread_id, -2 - len(own), start, event.end_ns, -1)
            else:
                self.spans += (thread_id, len(own), start, event.end_ns, self._stack(event))
        own.append(event)
        if kind != PYTHON and row[<int>LINK] >= 0 and self.by_link.get(row[<int>LINK]) is None:
            self.by_link.put(row[<int>LINK], self._origin(row[<int>TRACK], start))
        return 0

    cdef int _task(self, const int64_t *row, int64_t start) except -1:
        key = mixed(mixed(row[<int>NAME], row[<int>CATEGORY]), row[<int>ABOUT])
        cdef tuple launch = self.launches.get(key)
        if launch is None:
            launch = self.launches[key] = self.lookup.launch(row[<int>NAME], row[<int>CATEGORY], row[<int>ABOUT])
        key = mixed(mixed(row[<int>TRACK], row[<int>DEVICE]), 2 * row[<int>STREAM] + <bint>launch[2])
        cdef Lane lane = self.lane_keys.get(key)
        if lane is None:
            stream_id = self.lookup.stream(row[<int>TRACK], row[<int>DEVICE], row[<int>STREAM], launch[2])
            lane = self.lane_keys[key] = self.lanes.setdefault(stream_id, Lane())
            lane.id = stream_id
        cdef int64_t end = start + row[<int>DURATION]
        if launch[1]:
            lane.busy_ns += end - max(start, min(lane.end_ns, end))
            lane.end_ns = end
        cdef Origin origin = self.by_place.get(mixed(row[<int>TRACK], start))
        origin = merged(origin, self.by_link.get(row[<int>LINK]))
        self.task_count += 1
        self.tasks += (lane.id, launch[0], lane.count, start, end, lane.busy_ns, max(row[<int>HARDWARE_ID], -1))
        if origin is None:
            self.tasks += (start, -1, -1, -1)
        else:
            self.tasks += (min(origin.time_ns, start), origin.call_id, origin.span_id, origin.stack_id)
        lane.count += 1
        if row[<int>EXTRA]:
            self.counted.append((self.task_count, row[<int>EXTRA]))
        return 0

    def weave(self, const int64_t[:, ::1] rows not None, const int64_t[::1] order not None):
        """Host events come by their start, longer ones first, then the ends of flows, then tasks by their end."""
        cdef const int64_t *row
        cdef int64_t start, place
        cdef Origin origin
        cdef Open op
        cdef Py_ssize_t i
        for i in range(order.shape[0]):
            row = &rows[order[i], 0]
            start = row[<int>TIME] - self.origin_ns
            if row[<int>TYPE] == TASK:
                self._task(row, start)
            elif row[<int>TYPE] == FLOW_START:
                self.by_link.put(row[<int>LINK], self._origin(row[<int>TRACK], start))
            elif row[<int>TYPE] != FLOW_END:
                self._slice(row, start)
            elif (origin := self.by_link.get(row[<int>LINK])) is None:
                pass
            elif row[<int>EXTRA]:  # It ends on the host: a backward operator takes the forward one's stack.
                op = innermost(self._thread(row[<int>TRACK])[2], start)
                if op is not None and self._stack(op) < 0:
                    op.stack_id = origin.stack_id
            else:
                place = mixed(row[<int>TRACK], start)
                self.by_place.put(place, merged(self.by_place.get(place), origin))
