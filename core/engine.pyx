"""The device: a discrete-event engine in virtual nanoseconds.

A stream runs its tasks in order. The task at its head becomes ready once the device can see it,
queues for a resource by priority, readiness and id, and then runs to its end unpreempted. Within
one instant, tasks end first (by id), then arrive (by id), and only then are resources handed out.
Every task lasts at least a nanosecond, so (end, id) is the order in which effects happen.

Each task also learns what is bound to be over before it under every schedule: `seen`, a vector clock.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport free, realloc

from npudbg._core.records cimport NONE, SUBMIT, SUBMIT_FIELDS, TASK, TASK_FIELDS

# The two phases of an instant. With a task's id they make up the order of its event in the heap.
cdef int64_t END = 0
cdef int64_t ARRIVE = <int64_t>1 << 62


@cython.final
cdef class Resource:
    """Interchangeable units, such as the cube cores of a device or its host-to-device copy engines.

    The tasks that wait for it form a queue, linked through their `ahead` and `behind` fields.
    If `choose(waiting tasks, the task that last freed it)` is set, it gives the index of the task that goes next.
    """

    def __cinit__(self, int capacity):
        self.capacity = capacity
        self.free = capacity

    cdef void _insert(self, Task task, Task ahead) noexcept:
        """Put the task into the queue just behind `ahead`, or at the front if that is None."""
        cdef Task behind = self.first if ahead is None else ahead.behind
        task.ahead = ahead
        task.behind = behind
        if ahead is None:
            self.first = task
        else:
            ahead.behind = task
        if behind is None:
            self.last = task
        else:
            behind.ahead = task

    cdef void _remove(self, Task task) noexcept:
        if task.ahead is None:
            self.first = task.behind
        else:
            task.ahead.behind = task.behind
        if task.behind is None:
            self.last = task.ahead
        else:
            task.behind.ahead = task.ahead
        task.ahead = None
        task.behind = None

    cdef int _put_choice_first(self) except -1:
        cdef list waiting = []
        cdef Task task = self.first
        while task is not None:
            waiting.append(task)
            task = task.behind
        task = waiting.pop(self.choose(waiting, self.freed_by))
        self._remove(task)
        self._insert(task, None)
        return 0


@cython.final
cdef class Flag:
    """A bit on the device that tasks set, clear and wait for. Events and notifies are made of these.

    A wait is ordered only after what every record that could have released it had `seen`.
    """

    def __cinit__(self):
        self.set_by = NONE
        self.waiters = []


cdef class Launch:
    """What a task does. Repeats share one.

    `on_end(task)` is the task's effect, and fails the task by setting its code. It is skipped while
    `idle_at` equals the engine's `epoch`. `on_start(task)` runs when a wait reaches the head.
    `pace(task, duration)` gives the time that a starting task takes. If what a task does depends on values,
    `resolve(task)` gives the launch that takes this one's place, once the task is ready.
    """

    def __init__(self, Action action, int64_t duration_ns, Resource resource=None, int units=1):
        if resource is not None and (action != RUN or not 0 < units <= resource.capacity):
            raise ValueError("only a running task takes a resource, and no more of it than exists")
        self.action = action
        self.duration_ns = duration_ns
        self.resource = resource
        self.units = units
        self.idle_at = -1
        self.is_work = action == RUN


cdef class Waiter:
    """Something on the host that a task wakes when it ends."""

    cdef int wake(self, int64_t time_ns) except -1:
        return 0


@cython.final
cdef class _Watcher(Waiter):
    cdef object function

    cdef int wake(self, int64_t time_ns) except -1:
        self.function()
        return 0


cdef class Observer:
    """Hears of each task just before its effect, and of each that is dropped."""

    cdef int ended(self, Task task) except -1:
        return 0


@cython.final
@cython.freelist(64)
cdef class Task:
    """One entry of a stream's queue. Times that have not come yet are -1. A `cancelled` one is dropped in its turn."""

    def when_over(self, function):
        """Call the function when the task has ended, in whatever way."""
        cdef _Watcher watcher = _Watcher()
        watcher.function = function
        if self.status != PENDING:
            function()
        else:
            self.waiters = [*(self.waiters or ()), watcher]

    @property
    def hardware_id(self):
        return self.position & 0xFFFF

    cpdef Clock stamp(self):
        """Return all that is known to be over once this task is."""
        return None if self.seen is None else self.seen.advanced(self.stream.slot, self.id)


cdef class Stream:
    """A submission queue and a completion queue in one ring of `depth` slots.

    Tasks [finished, submitted) wait or run. Tasks [reaped, finished) keep their slots until the host
    collects them, and that is when it learns of a fault. While it has a `capture`, new tasks go there.
    """

    def __init__(self, int64_t id, int priority, int64_t depth, int64_t latency_ns):
        self.id = id
        self.priority = priority
        self.depth = depth
        self.latency_ns = latency_ns

    def __cinit__(self):
        self.slots = [None] * 4

    cdef int _learn(self, Task task, Clock more) except -1:
        if self.seen is not None:
            task.seen = self.seen = self.seen.joined(more)
        return 0

    def stamp(self):
        """Return all that is known to be over, now that the stream's finished tasks are."""
        return None if self.seen is None else self.seen.advanced(self.slot, self.last_id)

    cdef Task _at(self, int64_t position):
        return <Task>self.slots[position & (len(self.slots) - 1)]

    cdef int _append(self, Task task) except -1:
        if self.submitted - self.reaped == len(self.slots):
            self.slots = self.slots * 2  # Both halves agree, so every position still finds its task.
        self.slots[self.submitted & (len(self.slots) - 1)] = task
        self.submitted += 1
        return 0

    cpdef Task head(self):
        """Return the oldest unfinished task, if any."""
        return self._at(self.finished) if self.finished < self.submitted else None

    def tail(self):
        """Return the newest unfinished task, if any."""
        return self._at(self.submitted - 1) if self.finished < self.submitted else None

    def unfinished(self):
        return [self._at(position) for position in range(self.finished, self.submitted)]

    cpdef int64_t reap(self) except -1:
        """Collect the completion queue, keep its last failure in `fault`, and count the free slots."""
        cdef Task task
        while self.reaped < self.finished:
            task = self._at(self.reaped)
            if task.status == FAILED:
                self.fault = task
            self.slots[self.reaped & (len(self.slots) - 1)] = None
            self.reaped += 1
        return self.depth - (self.submitted - self.reaped)


cdef inline bint before(const Due *a, const Due *b) noexcept:
    return a.time_ns < b.time_ns or (a.time_ns == b.time_ns and a.order < b.order)


cdef inline bint outranks(Task a, Task b) noexcept:
    if a.stream.priority != b.stream.priority:
        return a.stream.priority < b.stream.priority
    return a.ready_ns < b.ready_ns or (a.ready_ns == b.ready_ns and a.id < b.id)


cdef inline uint64_t scramble(uint64_t x) noexcept:
    x = (x ^ x >> 31) * 0x9E3779B97F4A7C15ULL
    x = (x ^ x >> 29) * 0xBF58476D1CE4E5B9ULL
    return x ^ x >> 32


cpdef int64_t stream_lag(uint64_t seed, int64_t stream_id, int64_t latency_ns) noexcept:
    """Return the most extra latency that a seed gives a stream.

    Half of the streams get about their own latency again, and the others 4 to 1,024 times as much.
    """
    if seed == 0:
        return 0
    cdef uint64_t draw = scramble(scramble(seed) + stream_id)
    cdef int doublings = 0 if draw & 1 else 2 + 2 * ((draw >> 1) % 5)
    return max(latency_ns, 1000) << doublings


def host_slowness(uint64_t seed):
    """Return how many times longer than usual each call takes under a seed."""
    return (1, 1, 1, 1, 1, 1, 16, 256)[scramble(scramble(seed)) % 8] if seed else 1


cdef int64_t seeded_delay(uint64_t seed, Task task) noexcept:
    cdef uint64_t half = stream_lag(seed, task.stream.id, task.stream.latency_ns) // 2
    return half + scramble(scramble(seed) + task.id) % half


@cython.final
cdef class Engine:
    """The event loop. `on_fault(task)` hears of each failure, and `on_task(task)` of each task that ran."""

    def __cinit__(self, Recorder recorder=None, uint64_t seed=0):
        self.recorder = recorder
        self.seed = seed

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self.size):
            Py_DECREF(<object>self.heap[i].task)
        free(self.heap)

    cdef int _push(self, Task task, int64_t time_ns, int64_t phase) except -1:
        """Schedule the task's next event, in place of any it had."""
        cdef Due *grown
        if self.size == self.room:
            grown = <Due *>realloc(self.heap, (2 * self.room + 64) * sizeof(Due))
            if grown == NULL:
                raise MemoryError
            self.heap = grown
            self.room = 2 * self.room + 64
        task.ticket += 1
        cdef Due due = Due(time_ns, phase | task.id, task.ticket, <PyObject *>task)
        cdef Py_ssize_t at = self.size
        Py_INCREF(task)
        self.size += 1
        while at and before(&due, &self.heap[(at - 1) >> 1]):
            self.heap[at] = self.heap[(at - 1) >> 1]
            at = (at - 1) >> 1
        self.heap[at] = due
        return 0

    cdef Task _pop(self):
        cdef Task task = <Task>self.heap[0].task
        Py_DECREF(task)
        self.size -= 1
        cdef Due last = self.heap[self.size]
        cdef Py_ssize_t at = 0, child = 1
        while child < self.size:
            if child + 1 < self.size and before(&self.heap[child + 1], &self.heap[child]):
                child += 1
            if not before(&self.heap[child], &last):
                break
            self.heap[at] = self.heap[child]
            at = child
            child = 2 * child + 1
        self.heap[at] = last
        return task

    cpdef int64_t next_ns(self) except? -1:
        """Return when the device next does something by itself, or the largest int64 if never."""
        while self.size and self.heap[0].ticket != (<Task>self.heap[0].task).ticket:
            self._pop()
        return self.heap[0].time_ns if self.size else NEVER

    cpdef Task submit(
        self, Stream stream, Launch launch, Flag flag=None, int64_t limit_ns=0, int64_t call_id=NONE,
        int64_t stack_id=NONE,
    ):
        """Queue a task now, or return None if the stream is full. With `limit_ns` it times out after that long."""
        if stream is None or launch is None or (flag is None and launch.action != RUN):
            raise ValueError("a task needs a stream, a launch and, unless it only runs, a flag")
        if stream.reap() <= 0:
            return None
        cdef Task task = Task.__new__(Task)
        self.task_count += 1
        self.progress += 1
        task.id = self.task_count
        task.position = stream.submitted
        task.stream = stream
        task.launch = launch
        task.flag = flag
        task.call_id = call_id
        task.stack_id = stack_id
        task.limit_ns = limit_ns
        task.status = PENDING
        task.submit_ns = self.now_ns
        task.visible_ns = self.now_ns + stream.latency_ns
        if self.seed and stream.latency_ns:
            task.visible_ns += seeded_delay(self.seed, task)
        task.ready_ns = task.start_ns = task.end_ns = task.cause_id = task.digest = task.magnitude = NONE
        stream._append(task)
        self._record(task, SUBMIT)
        if stream.submitted == stream.finished + 1 and not stream.held:
            self._push(task, task.visible_ns, ARRIVE)
        return task

    def call_at(self, int64_t time_ns, function):
        """Call the function then, after the tasks of that instant."""
        cdef Task alarm = Task.__new__(Task)
        self.alarms += 1
        alarm.id = (ARRIVE >> 1) + self.alarms
        alarm.payload = function
        self._push(alarm, max(time_ns, self.now_ns), ARRIVE)

    cpdef int step(self) except -1:
        """Do everything that happens at the next instant. Return 0 if there is none, and otherwise 1."""
        cdef int64_t now = self.next_ns()
        if now == NEVER:
            return 0
        self.now_ns = now
        try:
            while self.next_ns() == now:
                if (<Task>self.heap[0].task).stream is None:
                    self._pop().payload()
                elif self.heap[0].order & ARRIVE:
                    self._arrive(self._pop())
                else:
                    self._end(self._pop())
        finally:
            self._dispatch()
        return 1

    cpdef int run_until(self, int64_t time_ns) except -1:
        """Do everything up to and including that time, and move the clock there."""
        while self.next_ns() <= time_ns and self.size:
            self.step()
        if self.now_ns < time_ns < NEVER:
            self.now_ns = time_ns
        return 0

    def run(self):
        """Run until no task can make progress."""
        self.run_until(NEVER)

    cdef int _offer_head(self, Stream stream) except -1:
        """Schedule the arrival of the stream's next task."""
        cdef Task task = stream.head()
        if task is None or stream.held or task.ready_ns != NONE:
            return 0
        if task.visible_ns <= self.now_ns and task.launch.resource is not None:
            return self._arrive(task)  # It only joins a queue, so its place in the instant does not matter.
        return self._push(task, max(task.visible_ns, self.now_ns), ARRIVE)

    cdef int _arrive(self, Task task) except -1:
        """Handle a task that has become the ready head of its stream."""
        if task.launch.resolve is not None and not task.cancelled:
            task.launch = <Launch?>task.launch.resolve(task)
        cdef Launch launch = task.launch
        cdef Task ahead
        task.ready_ns = self.now_ns
        if task.seen is task.stream.seen_by_host:
            task.seen = task.stream.seen
        else:
            task.stream.seen_by_host = task.seen
            task.stream._learn(task, task.seen)
        if launch.resource is not None:
            ahead = launch.resource.last
            while ahead is not None and outranks(task, ahead):
                ahead = ahead.ahead
            launch.resource._insert(task, ahead)
            return self._touch(launch.resource)
        if launch.action != WAIT and launch.action != TAKE:
            return self._start(task)
        task.start_ns = self.now_ns
        if task.flag.is_set:
            self._pass(task)
        else:
            task.flag.waiters.append(task)
            if task.limit_ns:
                task.timed_out = True  # Unless the flag is set first.
                self._push(task, self.now_ns + task.limit_ns, END)
        if launch.on_start is not None:
            launch.on_start(task)
        return 0

    cdef int _pass(self, Task task) except -1:
        """Let a wait go through its flag, which is set."""
        cdef Flag flag = task.flag
        cdef Clock seen = flag.seen
        task.timed_out = False
        task.cause_id = flag.set_by
        cdef Task reset = flag.cleared_by
        if seen is not None and task.seen is not None and reset is not None and reset.stream is not task.stream:
            if not task.seen.covers(reset.stream.slot, reset.id):  # It could have come before that reset.
                seen = seen.met(flag.seen_before)
        task.stream._learn(task, seen)
        if task.launch.action == TAKE:
            flag.is_set = False
        return self._push(task, self.now_ns + max(task.launch.duration_ns, 1), END)

    cpdef int set_flag(self, Flag flag, int64_t task_id=NONE, Clock seen=None) except -1:
        """Set the flag now, and let its waiters pass in the order they came."""
        if flag is None:
            raise ValueError("no flag to set")
        flag.seen = seen.met(flag.seen) if flag.is_set and seen is not None else seen
        flag.is_set = True
        flag.set_by = task_id
        while flag.is_set and flag.waiters:
            self._pass(flag.waiters.pop(0))
        return 0

    cdef int _start(self, Task task) except -1:
        cdef int64_t duration = max(task.launch.duration_ns, 1)
        task.start_ns = self.now_ns
        if task.cancelled:
            return self._push(task, self.now_ns + 1, END)
        if task.launch.demand is not None:
            duration = task.launch.demand.start(task, self.now_ns, duration)
        if task.launch.pace is not None:
            duration = task.launch.pace(task, duration)
        if 0 < task.limit_ns < duration:
            task.timed_out = True
            duration = task.limit_ns
        return self._push(task, self.now_ns + duration, END)

    cdef int _touch(self, Resource resource) except -1:
        """Have the next dispatch look at this resource's queue."""
        if not resource.is_touched:
            resource.is_touched = True
            resource.touched_before = self.touched
            self.touched = resource
        return 0

    cdef int _dispatch(self) except -1:
        """Start queued tasks in rank order. None overtakes, so a wide kernel cannot starve."""
        cdef Resource resource
        cdef Task task
        while self.touched is not None:
            resource = self.touched
            self.touched = resource.touched_before
            resource.touched_before = None
            resource.is_touched = False
            if resource.choose is not None and resource.first is not resource.last:
                resource._put_choice_first()
            while resource.first is not None and resource.first.launch.units <= resource.free:
                task = resource.first
                resource._remove(task)
                resource.free -= task.launch.units
                if task.ready_ns < self.now_ns:
                    task.cause_id = NONE if resource.freed_by is None else resource.freed_by.id
                self._start(task)
        return 0

    cdef int _release(self, Task task) except -1:
        """Take a task that has arrived off whatever it holds or queues for."""
        cdef Resource resource = task.launch.resource
        if resource is not None:
            if task.start_ns == NONE:
                resource._remove(task)
            else:
                resource.free += task.launch.units
                resource.freed_by = task
            if resource.first is not None:
                self._touch(resource)
        elif task.flag is not None and task in task.flag.waiters:
            task.flag.waiters.remove(task)
        return 0

    cdef int _end(self, Task task) except -1:
        cdef Launch launch = task.launch
        self._release(task)
        if task.cancelled:
            self._discard(task)
            return self._offer_head(task.stream)
        self.ending = task
        try:
            if launch.footprint is not None and self.observer is not None:
                self.observer.ended(task)
            if not task.timed_out:
                if launch.action == SET:
                    self.set_flag(task.flag, task.id, task.stamp())
                elif launch.action == CLEAR and task.flag.is_set:
                    task.flag.is_set = False
                    task.flag.seen_before = task.flag.seen
                    task.flag.cleared_by = task
                if launch.on_end is not None and launch.idle_at != self.epoch:
                    launch.on_end(task)
        finally:
            self._retire(task, FAILED if task.code or task.timed_out else OK)
            self._offer_head(task.stream)
        if task.status == FAILED and self.on_fault is not None:
            self.on_fault(task)
        task.payload = None
        self.ending = None
        if self.on_task is not None:
            self.on_task(task)
        return 0

    cdef int _retire(self, Task task, Status status) except -1:
        """Post the task to the completion queue."""
        task.status = status
        task.end_ns = self.now_ns
        task.stream.finished += 1
        task.stream.last_id = task.id
        self.progress += 1
        if task.start_ns != NONE and task.launch.is_work:
            task.stream.busy_ns += task.end_ns - task.start_ns
        self._record(task, TASK)
        if task.waiters is not None:
            for waiter in task.waiters:
                (<Waiter>waiter).wake(self.now_ns)
            task.waiters = None
        return 0

    cdef int _discard(self, Task task) except -1:
        task.timed_out = False
        task.payload = None
        task.stream._learn(task, task.seen)
        self._retire(task, DROPPED)
        if task.launch.footprint is not None and self.observer is not None:
            self.observer.ended(task)
        return 0

    def drop(self, Stream stream not None):
        """Stop the stream's running task and discard the rest, with no effects."""
        cdef Task task
        while (task := stream.head()) is not None:
            task.ticket += 1
            if task.ready_ns != NONE:
                self._release(task)
            self._discard(task)
        if self.next_ns() != self.now_ns:  # Else this instant is not over, and its end will dispatch.
            self._dispatch()

    def hold(self, Stream stream not None, bint held):
        """Keep the stream's tasks from starting, or let them again. A running task goes on."""
        cdef Task task = stream.head()
        stream.held = held
        if not held:
            if task is not None and task.ready_ns == NONE:
                self._push(task, max(task.visible_ns, self.now_ns), ARRIVE)
        elif task is not None and task.start_ns == NONE:
            task.ticket += 1
            if task.ready_ns != NONE:
                self._release(task)
                task.ready_ns = NONE
                if self.next_ns() != self.now_ns:
                    self._dispatch()

    def record_head(self, Stream stream not None):
        """Write the row of the stream's unfinished head as it stands."""
        cdef Task task = stream.head()
        if task is not None and task.ready_ns != NONE:
            self._record(task, TASK)

    cdef int _record(self, Task task, int kind) except -1:
        if self.recorder is None:
            return 0
        cdef int64_t[TASK_FIELDS] row = [
            task.id, task.stream.id, task.launch.id, task.call_id, task.stack_id, task.position,
            task.submit_ns, task.ready_ns, task.start_ns, task.end_ns, task.stream.busy_ns, task.status,
            task.cause_id, task.digest, task.magnitude,
        ]
        return self.recorder.put(kind, row, (SUBMIT_FIELDS if kind == SUBMIT else TASK_FIELDS) * 8)
