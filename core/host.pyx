"""Host threads in virtual time.

Each thread has its own clock, and only the holder of the turn runs. It hands the turn over inside
runtime calls and waits, to whoever is earliest, after the device has caught up with that moment.
So neither the operating system's scheduler nor the wall clock decides any order.

Nothing here runs Python code between reading and changing the scheduler's state, so the GIL is its lock.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    NOWAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_get_thread_ident, PyThread_release_lock,
)
from posix.time cimport CLOCK_MONOTONIC, CLOCK_PROCESS_CPUTIME_ID, clock_gettime, clockid_t, timespec

from npudbg._core.engine cimport NEVER, PENDING

cdef extern from "Python.h":
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long, int) nogil
    int PyGC_Disable()
    int PyGC_Enable()

# Wall-clock seconds outside the runtime after which the holder loses its turn.
cdef double GRACE = 0.25  # The first time that it blocks.
cdef double GRACE_BUSY = 3.0  # The first time that it spins or computes.
cdef double GRACE_AGAIN = 0.01  # Every later time.
# How many polls may fail in a row before each further one waits longer, and the longest that one waits.
cdef int64_t FREE_MISSES = 8
cdef int64_t LONGEST_MISS_NS = 1_000_000
# Idle timeouts in a row, with nothing else able to act, that count as standing still.
cdef int64_t IDLE_ROUNDS = 20_000
# A step of the devices that is longer than this is most likely a timeout.
cdef int64_t LEAP_NS = 1_000_000_000


class Closed(SystemExit):
    """The simulation ended while this thread waited in it."""


cdef double seconds(clockid_t clock) noexcept:
    cdef timespec now
    clock_gettime(clock, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


cdef class Process:
    """The part of a process's state that the hot path needs.

    A kernel of the process times out after `kernel_limit_ns`. `deferred` holds code of the program, which runs
    after the next call of any of its threads.
    """

    def __cinit__(self):
        self.deferred = []


cdef class Thread(Waiter):
    """A host thread. `signals` holds handlers that wait for a safe moment to run.

    `seen` is what the thread knows to be over, or None if nothing checks that. `skipped_ns` is the time of its
    timeouts that passed on the wall clock alone. A thread that stands for one of another process has the list
    `for_program`, which collects the program's code that is due after a call.
    """

    def __cinit__(self):
        self.gate = PyThread_allocate_lock()
        if self.gate == NULL:
            raise MemoryError
        PyThread_acquire_lock(self.gate, NOWAIT_LOCK)
        self.signals = []
        self.patience = GRACE
        self.busy_patience = GRACE_BUSY

    def __init__(self, Host host not None, Process process not None, int64_t id, int64_t clock_ns):
        self.host = host
        self.process = process
        self.id = id
        self.clock_ns = clock_ns
        host.threads.append(self)

    def __dealloc__(self):
        if self.gate != NULL:
            PyThread_free_lock(self.gate)

    cpdef int learn(self, Clock more) except -1:
        if self.seen is not None:
            self.seen = self.seen.joined(more)
        return 0

    cdef int64_t _due(self) noexcept:
        if self.state == READY:
            return self.clock_ns
        return self.deadline_ns if self.state == BLOCKED else NEVER

    cdef bint _is_idle(self) noexcept:
        """Return whether it waits for a timeout, and is not one of the threads that give the devices work."""
        if self.state != BLOCKED or self.deadline_ns == NEVER:
            return False
        return self.idling or (self.paced and self.task_count == 0)

    cdef int wake(self, int64_t time_ns) except -1:
        if self.state == BLOCKED:
            self.state = READY
            self.clock_ns = max(self.clock_ns, min(time_ns, self.deadline_ns))
            if self.host.holder is None:
                self.host._hand_to(self)
        return 0

    def wake_now(self):
        """End the thread's wait, if it is in one. Every wait checks its condition again."""
        self.wake(self.host.engine.now_ns)

    @property
    def waits_for_ever(self):
        return self.state == BLOCKED and self.deadline_ns == NEVER


cdef class Host:
    """The scheduler of host threads. It has these hooks:

    - `on_adopt()` makes a Thread for a caller whose start was not seen.
    - `on_away(thread)` hears that a thread has lost its turn outside the runtime.
    - `on_stuck()` hears that nothing can act by itself any more.
    - `before_runtime()`, if set, runs when a thread goes from the program's code into the runtime.
    - `before_program(thread)`, if set, runs when it goes back.
    - `lock_orders_threads()` tells whether the lock that the caller has just taken may guard the program's data.
    - `on_return(thread)` hears that a thread which was away is back, while the host is shared.
    - `may_leap()` then tells whether the devices may go on to an event that is far ahead.

    The host `is_shared` once other processes use it. A watcher then decides when a thread is away, and sets
    `is_unsettled` to stop all threads at their next call, until those that are on their way back have arrived.
    """

    def __init__(self, Engine engine not None):
        self.engine = engine
        self.threads = []
        self.by_ident = {}
        self.token = object()

    def bind(self, Thread me not None):
        """Make `me` stand for the calling thread."""
        me.ident = PyThread_get_thread_ident()
        self.by_ident[me.ident] = me

    def unbind(self, Thread me not None):
        """Undo `bind`, since the system may give the calling thread's ident to another."""
        self.by_ident.pop(me.ident, None)
        me.ident = 0

    cpdef Thread current(self, bint adopt=True):
        cdef unsigned long ident = PyThread_get_thread_ident()
        if self.holder is not None and self.holder.ident == ident:
            return self.holder
        cdef Thread me = self.by_ident.get(ident)
        if me is None and adopt:
            me = self.on_adopt()
            me.adopted = True
            me.state = AWAY
            self.bind(me)
        return me

    cpdef int enter(self, Thread me, int64_t cost_ns) except -1:
        """Go into the runtime: pay the cost, and return when it is this thread's turn at that time."""
        me.depth += 1
        self.turns += 1
        if self.stepping and self.holder is me:
            return 0
        cdef bint was_away = me.state == AWAY
        if was_away or me.state == BLOCKED:
            me.state = READY
            self.is_unsettled |= was_away and self.is_shared and not me.adopted
        me.clock_ns = max(me.clock_ns, self.engine.now_ns) + cost_ns
        try:
            if was_away and self.is_shared:
                self.on_return(me)
            if self.before_runtime is not None and me.depth == 1 and self.holder is me:
                self.before_runtime()
            self._take_turn(me)
        except BaseException:
            me.depth -= 1
            raise
        return 0

    cpdef int leave(self, Thread me) except -1:
        try:
            if self.before_program is not None and me.depth == 1:
                self.before_program(me)
        finally:
            me.depth -= 1
        if me.depth:
            return 0
        if self.gc_paused:
            self.gc_paused = False
            PyGC_Enable()
        if me.adopted and self.holder is me:  # Its end cannot be seen, so it keeps no turn.
            me.state = AWAY
            self._hand_to(self._earliest())
        while me.signals:
            me.signals.pop(0)()
        return 0

    def spend(self, Thread me not None, int64_t cost_ns):
        """Let time pass inside a call."""
        self.enter(me, cost_ns)
        me.depth -= 1

    cpdef bint wait(
        self, Thread me, object what, int64_t deadline_ns=-1, bint paced=False, bint idle=False
    ) except -1:
        """Block inside a call until woken (True) or until the deadline (False).

        A `paced` timeout also takes its time on the wall clock, as the program asked of Python.
        An `idle` one is no sign of progress.
        """
        if self.stepping and self.holder is me:
            raise RuntimeError("a thread cannot wait while it runs a device task")
        if me.signals:
            self._run_signals(me)
            return True
        if 0 <= deadline_ns <= me.clock_ns:
            return False
        me.state = BLOCKED
        me.waits_for = what
        me.paced = paced
        me.idling = idle
        if deadline_ns >= 0 and deadline_ns != me.deadline_ns:  # Else the same wait goes on.
            me.wall_deadline = seconds(CLOCK_MONOTONIC) + (deadline_ns - me.clock_ns) * 1e-9
        me.deadline_ns = deadline_ns if deadline_ns >= 0 else NEVER
        try:
            self._take_turn(me)
            if me.state == BLOCKED and me.clock_ns < me.deadline_ns < NEVER:
                me.skipped_ns += me.deadline_ns - me.clock_ns
                me.deadline_ns = NEVER  # Its next wait may have the same deadline, and is a new one all the same.
            return me.state == READY
        finally:
            if me.state == BLOCKED:
                me.state = READY
            me.waits_for = None

    cpdef bint wait_task(self, Thread me, Task task, int64_t deadline_ns=-1) except -1:
        """Block until the task has ended (True) or until the deadline (False)."""
        while task.status == PENDING:
            self._follow(me, task)
            if not self.wait(me, task, deadline_ns):
                return False
        return True

    def wait_any(self, Thread me not None, list tasks not None):
        """Block until one of these unfinished tasks has ended, or a little less."""
        cdef Task task
        for task in tasks:
            self._follow(me, task)
        self.wait(me, tasks[0])

    cdef int _follow(self, Thread me, Task task) except -1:
        if task.waiters is None:
            task.waiters = []
        if me not in task.waiters:
            task.waiters.append(me)
        return 0

    cpdef int miss(self, Thread me) except -1:
        """Let time pass after a poll that found nothing: longer with each in a row, but only up to the next event."""
        me.misses += 1
        if me.misses <= FREE_MISSES:
            return 0
        cdef int64_t pause = min(<int64_t>1000 << min(me.misses - FREE_MISSES, 20), LONGEST_MISS_NS)
        self.wait(me, "a poll", min(me.clock_ns + pause, self.engine.next_ns()), False, True)
        return 0

    def give_way(self, Thread me not None):
        """Count a fruitless poll of something that other threads change. After a few, let the next actor go.

        The thread may be computing between its polls, so it never sits out another's sleep.
        """
        cdef Thread thread, first = None
        me.misses += 1
        for thread in self.threads:
            if thread is not me and not (thread.state == BLOCKED and thread.idling):
                first = thread if first is None or thread._due() < first._due() else first
        cdef int64_t due = min(self.engine.next_ns(), NEVER if first is None else first._due())
        if me.misses <= FREE_MISSES or due == NEVER:
            return
        if first is not None and first.state == BLOCKED and first.paced and due == first.deadline_ns:
            if seconds(CLOCK_MONOTONIC) < first.wall_deadline:
                return
        self.wait(me, "a poll", max(due, me.clock_ns) + 1)

    def finish(self, Thread me not None):
        """Take out a thread that has ended, or that will never run again."""
        if me.state == DONE:
            return
        me.state = DONE
        self.threads.remove(me)
        self.by_ident.pop(me.ident, None)
        if self.holder is me or self.holder is None:
            self._hand_to(self._earliest())

    def send_away(self, Thread thread not None):
        """Take the turn from a thread that runs the program's code, until it next calls. Return whether it did."""
        if thread.depth or thread.state != READY:
            return False
        thread.state = AWAY
        self.is_unsettled = True
        if self.holder is thread:
            self._hand_to(None)
        return True

    def recall(self, Thread thread not None):
        """Make a thread that is away ready to run."""
        if thread.state == AWAY:
            thread.state = READY
            thread.clock_ns = max(thread.clock_ns, self.engine.now_ns)

    def settle(self):
        """Let the threads go on that `is_unsettled` has stopped."""
        self.is_unsettled = False
        if self.holder is None:
            self._hand_to(self._earliest())

    cdef int _run_signals(self, Thread me) except -1:
        """Run signal handlers in the middle of a wait, as the program's own code."""
        cdef int depth = me.depth
        me.depth = 1
        try:
            self.leave(me)
        finally:
            self.enter(me, 0)
            me.depth = depth
        return 0

    cdef int _before_blocking(self, Thread me) except -1:
        return 0

    cdef void _pause_gc(self) noexcept:
        # A finaliser that called the runtime from the middle of a runtime call would find it half changed.
        if PyGC_Disable():
            self.gc_paused = True

    cdef int _take_turn(self, Thread me) except -1:
        cdef Thread chosen
        while not (self.closed and me.state == DONE):
            if self.is_unsettled:
                if self.holder is me:
                    if me.state == BLOCKED:
                        self._before_blocking(me)
                    self._hand_to(None)
            elif self.holder is None and me.state != DONE:
                self.holder = me
            if self.holder is me:
                self._pause_gc()
                chosen = self._choose()
                if chosen is me:
                    break
                if me.state == BLOCKED:
                    self._before_blocking(me)
                self._hand_to(chosen)
            self._park(me)
        else:
            raise Closed
        return 0

    cdef Thread _earliest(self):
        """Return the thread that is due first. On a tie, one that can run goes before one that would time out."""
        cdef Thread thread, best = None
        for thread in self.threads:
            if thread.state != AWAY and (
                best is None or thread._due() < best._due()
                or (thread._due() == best._due() and thread.state < best.state)
            ):
                best = thread
        return best

    cdef bint _may_still_act(self) noexcept:
        cdef Thread thread
        for thread in self.threads:
            if thread.state != BLOCKED or (thread.deadline_ns != NEVER and not thread.idling):
                return True
        return self.engine.size > 0

    cpdef bint has_away_thread(self) noexcept:
        """Return whether a thread runs the program's code without holding the turn."""
        cdef Thread thread
        for thread in self.threads:
            if thread.state == AWAY:
                return True
        return False

    cdef bint _time_stands_still(self) noexcept:
        """Return whether only idle threads want time to pass, while a thread that is away may be back with work."""
        cdef Thread thread
        if not self.has_away_thread():
            return False
        for thread in self.threads:
            if thread.state == READY or (thread.state == BLOCKED and not thread._is_idle() and thread._due() != NEVER):
                return False
            if thread.state == BLOCKED and not thread.paced and self.engine.next_ns() != NEVER:
                return False  # It may be waiting for the device, which must run on.
        return True

    cdef Thread _first_to_time_out(self):
        """Return the idle thread whose timeout has run out first on the wall clock, or None if none has."""
        cdef Thread thread, first = None
        for thread in self.threads:
            if thread._is_idle() and (first is None or thread.wall_deadline < first.wall_deadline):
                first = thread
        if first is None or seconds(CLOCK_MONOTONIC) < first.wall_deadline:
            return None
        first.clock_ns = max(first.clock_ns, min(self.engine.now_ns, first.deadline_ns))
        return first

    cdef Thread _choose(self):
        """Run the device up to the earliest thread, and return it. None if all must wait for now."""
        cdef Thread best
        cdef int64_t due
        while True:
            best = self._earliest()
            due = best._due()
            if best._is_idle() and self._time_stands_still():
                return self._first_to_time_out()
            if self.engine.next_ns() > due or self.engine.size == 0:
                break
            if self.is_shared and self.engine.next_ns() - self.engine.now_ns > LEAP_NS and not self.may_leap():
                return None
            self.stepping = True
            try:
                self.engine.step()
            finally:
                self.stepping = False

        if best.state == BLOCKED:
            if best.idling and self.idle_progress == self.engine.progress and not self._may_still_act():
                self.idle_rounds += 1
            else:
                self.idle_rounds = 0
                self.idle_progress = self.engine.progress
            if (due == NEVER or self.idle_rounds >= IDLE_ROUNDS) and not self._may_still_act():
                self.idle_rounds = 0
                if self.on_stuck():
                    return self._choose()
            if due == NEVER:
                return None
            if seconds(CLOCK_MONOTONIC) < best.wall_deadline:
                if best.paced or self.has_away_thread():  # That thread may be back, with work, before the time is up.
                    return None
        self.engine.now_ns = best.clock_ns = max(due, self.engine.now_ns)
        return best

    cdef void _hand_to(self, Thread thread) noexcept:
        if self.is_unsettled:
            thread = None
        self.holder = thread
        self.turns += 1
        if thread is not None and thread.parked:
            thread.parked = False
            PyThread_release_lock(thread.gate)

    cdef int _park(self, Thread me) except -1:
        """Sleep until handed the turn, or for a moment."""
        cdef double pause = GRACE / 5 if self.holder is None else self.holder.patience / 5, left
        cdef bint woken
        if me.state == BLOCKED:
            left = me.wall_deadline - seconds(CLOCK_MONOTONIC)
            if left > 0:
                pause = min(pause, left)
        me.parked = True
        with nogil:
            woken = PyThread_acquire_lock_timed(me.gate, <long long>(pause * 1e6) + 1, 1) == 1
        if not woken and not me.parked:  # Handed the turn between the timeout and the GIL.
            PyThread_acquire_lock(me.gate, NOWAIT_LOCK)
        me.parked = False
        PyErr_CheckSignals()
        if self.holder is not None and self.holder is not me and not self.is_shared:
            self._watch_holder()
        return 0

    cdef int _watch_holder(self) except -1:
        """Take the turn from a holder that stays outside the runtime for too long."""
        cdef Thread holder = self.holder
        cdef double now = seconds(CLOCK_MONOTONIC), cpu = seconds(CLOCK_PROCESS_CPUTIME_ID)
        cdef bint blocked
        if self.watched_turn != self.turns or holder.depth or not holder.ident:
            self.watched_turn = self.turns
            self.watched_at = self.busy_since = now
            self.watched_cpu = cpu
            return 0
        if now - self.watched_at < holder.patience:
            return 0
        # Parked threads use a little processor time too, for this very check.
        blocked = (cpu - self.watched_cpu) / (now - self.watched_at) < (
            0.05 if holder.patience == GRACE else 0.5)
        self.watched_at = now
        self.watched_cpu = cpu
        if blocked or now - self.busy_since >= holder.busy_patience:
            holder.patience = GRACE_AGAIN
            if not blocked:
                holder.busy_patience = GRACE_AGAIN
            holder.state = AWAY
            self._hand_to(None)
            self.on_away(holder)
        return 0
