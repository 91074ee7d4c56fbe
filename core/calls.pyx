"""The gate between a program and the runtime: every call passes through here and leaves a row."""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLongMask
from cpython.number cimport PyNumber_Index
from libc.stdint cimport int64_t, uint64_t

from npudbg._core.engine cimport Engine, Flag, Launch, Stream, Task
from npudbg._core.host cimport Host, Thread
from npudbg._core.records cimport CALL, CALL_AGAIN, CALL_FIELDS, NONE, Recorder
from npudbg._core.stacks cimport Stacks

import sys


@cython.final
@cython.freelist(8)
cdef class Call:
    """A call in progress. `operation_id` names what it asked of the runtime, for a replay.

    `after` runs once the call has returned, as the program's own code. A call that sets `idle`
    shares one row with the idle calls from the same place just before it.
    """

    cdef readonly int64_t id, name_id, submitted
    cdef public int64_t stack_id, start_ns, operation_id, repeats
    cdef public object after
    cdef public bint idle
    cdef int64_t thread_id, end_ns, result, misses
    cdef bint written
    cdef Call outer


cdef class Gate(Host):
    """The host threads of a simulation, and the calls that they make.

    `process` is the process of the program that this interpreter runs. A call that fails raises `failure_type`,
    which has a `code`. There are three hooks:

    - `describe(name, cost)` gives the id of an entry's name, and its cost in ns.
    - `on_error(thread, error)` hears of each call that fails.
    - `on_submit(stream, launch, flag)` may give another (launch, flag) to queue.
    """

    cdef public object process, describe, on_error, on_submit
    cdef object failure_type
    cdef readonly int64_t call_count, kernel_count
    cdef Recorder recorder
    cdef readonly Stacks stacks
    cdef dict idle_calls

    def __init__(self, Engine engine not None, Recorder recorder, Stacks stacks not None, failure_type):
        Host.__init__(self, engine)
        self.recorder = recorder
        self.stacks = stacks
        self.failure_type = failure_type
        self.idle_calls = {}

    cpdef Call begin(self, Thread me, int64_t name_id, int64_t cost_ns, int64_t stack_id):
        cdef Call call = Call.__new__(Call)
        call.start_ns = max(me.clock_ns, self.engine.now_ns)
        self.enter(me, cost_ns)
        self.call_count += 1
        call.id = self.call_count
        call.thread_id = me.id
        call.name_id = name_id
        call.stack_id = stack_id
        call.end_ns = call.result = call.operation_id = NONE
        call.repeats = 1
        call.misses = me.misses
        call.outer = me.call
        me.call = call
        return call

    cpdef int end(self, Thread me, Call call, int64_t result) except -1:
        call.end_ns = me.clock_ns
        call.result = result
        me.call = call.outer
        call.outer = None
        if me.misses == call.misses and not call.idle:
            me.misses = self.idle_rounds = 0
        if call.idle or self.idle_calls:
            self._fold(me, call)
        else:
            self._write(call)
        self.leave(me)
        if me.for_program is not None:
            return self._pass_on(me, call)
        if call.after is not None:
            call.after()
        while me.process.deferred and me.depth == 0:
            me.process.deferred.pop(0)()
        return 0

    cdef int _pass_on(self, Thread me, Call call) except -1:
        if call.after is not None:
            me.for_program.append(call.after)
        if me.depth == 0:
            me.for_program += me.process.deferred
            me.process.deferred.clear()
        return 0

    cdef Call _idle_twin(self, Thread me, Call call):
        cdef Call last = self.idle_calls.get(me)
        if last is not None and last.name_id == call.name_id and last.stack_id == call.stack_id:
            return last
        return None

    cdef int _fold(self, Thread me, Call call) except -1:
        """Write a call, or only count it if it is one more idle call from the same place."""
        cdef Call last = self._idle_twin(me, call)
        if call.idle and last is not None and last.result == call.result and not call.written:
            last.end_ns = call.end_ns
            last.repeats += 1
            if call.id == self.call_count:
                self.call_count -= 1
            if last.repeats & (last.repeats - 1) == 0:  # The row is brought up to date at each power of two.
                self._write(last)
            return 0
        last = self.idle_calls.pop(me, None)
        if last is not None and last.repeats > 1:
            self._write(last)
        if call.idle:
            self.idle_calls[me] = call
        return self._write(call)

    cpdef int miss(self, Thread me) except -1:
        if me.call is not None:
            (<Call>me.call).operation_id = NONE  # It changed nothing, so a replay only lets its time pass.
        return Host.miss(self, me)

    cdef int _before_blocking(self, Thread me) except -1:
        """Write a call that is about to block, so that it shows even if it never returns."""
        cdef Call call = me.call
        if call is not None and not call.written and self._idle_twin(me, call) is None:
            self._write(call)
        return 0

    def write_open_calls(self):
        """Bring the rows of all unfinished and folded calls up to date."""
        for thread in self.threads:
            self._before_blocking(thread)
        for call in self.idle_calls.values():
            self._write(call)

    cdef int _write(self, Call call) except -1:
        if self.recorder is None:
            return 0
        cdef int64_t[CALL_FIELDS] row = [
            call.id, call.thread_id, call.name_id, call.start_ns, call.end_ns, call.result, call.stack_id,
            call.operation_id, call.repeats,
        ]
        self.recorder.put(CALL_AGAIN if call.written else CALL, row, sizeof(row))
        call.written = True
        return 0

    cpdef Task submit(self, Thread me, Stream stream, Launch launch, Flag flag=None, int64_t limit_ns=0):
        """Queue a task for the thread's current call. A full stream blocks the thread."""
        cdef Call call = me.call
        if stream.capture is not None:
            return stream.capture.take(me, stream, launch, flag, limit_ns)
        while stream.refusal is None and stream.reap() <= 0:
            self.wait_task(me, stream.head())
        if stream.refusal is not None:
            raise self.failure_type(*stream.refusal)
        if self.on_submit is not None:
            launch, flag = self.on_submit(stream, launch, flag)
        if launch.is_kernel:
            limit_ns = me.process.kernel_limit_ns
        cdef Task task = self.engine.submit(stream, launch, flag, limit_ns, call.id, call.stack_id)
        task.thread = me
        task.seen = me.seen
        task.ordinal = call.submitted
        call.submitted += 1
        me.task_count += 1
        if launch.is_kernel:
            self.kernel_count += 1
        return task


cdef Gate active = None
cdef object link = None
cdef object start_gate = None
cdef int overflow
cdef Py_ssize_t MOST_REPEATS = 20_000


def activate(gate):
    """Send all entries through this gate from now on. In a client, it is the link to the engine's process."""
    global active, link
    active = gate if isinstance(gate, Gate) else None
    link = gate if active is None else None


def active_gate():
    return link if active is None else active


def active_link():
    return link


DECLARED = {}
"""The entries that each module of npudbg has made when it was imported, by the module's name and theirs."""


cdef object declare(entry, str name):
    """Return where another process finds the entry, or None if it is not made by an import."""
    frame = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    module = "" if frame is None else str(frame.f_globals.get("__name__"))
    if not module.startswith("npudbg."):
        return None
    namesakes = DECLARED.setdefault((module, name), [])
    namesakes.append(entry)
    return module, name, len(namesakes) - 1


def when_inactive(start):
    """An entry that finds no active gate calls `start(its name)`, which returns a gate or raises."""
    global start_gate
    start_gate = start


cdef object unsigned(object value):
    if type(value) is int and 0 <= PyLong_AsLongLongAndOverflow(value, &overflow):
        return value
    return PyLong_AsUnsignedLongLongMask(PyNumber_Index(value))


cdef object convert(object value, Py_UCS4 letter):
    if letter == "K":
        return unsigned(value)
    if letter == "I":
        return unsigned(value) & 0xFFFFFFFF
    if letter == "i":
        return <int>PyNumber_Index(value)
    if letter == "q":
        return <int64_t>PyNumber_Index(value)
    if letter == "f":
        return <double>value
    if letter == "O" or (letter == "s" and isinstance(value, str)):
        return value
    if letter == "L" and isinstance(value, list):
        return tuple([unsigned(item) for item in value])
    if letter == "Q" and isinstance(value, list):
        return tuple([<int64_t>PyNumber_Index(item) for item in value])
    raise TypeError


cpdef enum Style:
    RAISES
    CODE
    VALUE
    VALUES_AND_CODE


cdef class Entry:
    """A function that programs call. It runs `body(thread, *arguments)` as one recorded call.

    `signature` has a letter per argument: I and K unsigned 32 and 64 bits (they wrap), i and q signed,
    f float, s str, L and Q lists of K and q, O anything; those after | are optional. None checks nothing.
    `style` says how results and failures reach the caller, and `fallback` is a failure's value or values.

    In a client the body runs in the engine's process, unless `in_program` is set. That process finds its own entry
    by `origin`, or calls `made_by`, or else makes a plain copy.
    """

    cdef readonly str name, cost
    cdef readonly str signature
    cdef readonly object body, fallback, origin
    cdef readonly Style style
    cdef public object made_by
    cdef public bint in_program
    cdef str letters
    cdef Py_ssize_t required
    cdef Gate gate
    cdef int64_t name_id, cost_ns
    cdef dict __dict__

    def __init__(self, str name, body, str cost, Style style=RAISES, str signature=None, fallback=None):
        self.name = name
        self.body = body
        self.cost = cost
        self.style = style
        self.fallback = fallback
        self.signature = signature
        self.origin = declare(self, name)
        self.__name__ = self.__qualname__ = name.rpartition(".")[2]
        if signature is not None:
            self.letters = signature.replace("|", "")
            self.required = len(signature.partition("|")[0])

    def __repr__(self):
        return f"<simulated function {self.name}>"

    cdef tuple _parse(self, tuple arguments):
        cdef Py_ssize_t i
        if self.letters is None:
            return arguments
        if not self.letters:
            return ()
        if self.required <= len(arguments) <= len(self.letters):
            try:
                return tuple([convert(arguments[i], self.letters[i]) for i in range(len(arguments))])
            except (TypeError, OverflowError):
                pass
        raise TypeError(f"{self.name} args parse failed")

    cdef object _prepare(self, tuple arguments):
        return self._parse(arguments)

    cdef object _run(self, Gate gate, Thread me, object arguments):
        return self.body(me, *arguments)

    def __call__(self, *arguments, **keywords):
        if keywords:
            raise TypeError(f"{self.name} takes no keyword arguments")
        if active is None:
            if link is None:
                start_gate(self.name)
            if link is not None:
                return link.call_entry(self, self._parse(arguments))
        return self._call(active, self._prepare(arguments), False, NONE)

    def call_for_client(self, int64_t stack_id, tuple arguments not None):
        """Make the call that a client has parsed, and that it has made from this stack."""
        return self._call(active, arguments, True, stack_id if stack_id > 0 else NONE)

    cdef object _call(self, Gate gate, object prepared, bint has_stack, int64_t stack_id):
        if self.gate is not gate:
            self.name_id, self.cost_ns = gate.describe(self.name, self.cost)
            self.gate = gate
        cdef Thread me = gate.current()
        cdef Call call = gate.begin(me, self.name_id, self.cost_ns, stack_id)
        cdef int64_t code = NONE
        try:
            if not has_stack:
                call.stack_id = gate.stacks.capture()
            value = self._run(gate, me, prepared)
            code = 0
        except gate.failure_type as error:
            code = error.code
            value = self.fallback
            gate.on_error(me, error)
            if self.style == RAISES:
                raise
        finally:
            gate.end(me, call, code)
        if self.style == CODE:
            return code
        if self.style != VALUES_AND_CODE:
            return value
        if isinstance(value, tuple):
            return (*value, code)
        return (value.copy() if code and isinstance(value, dict) else value), code


@cython.final
cdef class _Repeat:
    cdef object context
    cdef tuple arguments
    cdef Stream stream
    cdef Launch launch
    cdef int64_t operation_id


cdef uint64_t fingerprint(tuple arguments) noexcept:
    """Return a hash of the addresses of the arguments, and of the items of those that are lists or tuples."""
    cdef uint64_t found = 0
    for argument in arguments:
        if type(argument) is list:
            for item in <list>argument:
                found = (found ^ <uint64_t><void *>item) * 0x9E3779B97F4A7C15ULL
        elif type(argument) is tuple:
            for item in <tuple>argument:
                found = (found ^ <uint64_t><void *>item) * 0x9E3779B97F4A7C15ULL
        else:
            found = (found ^ <uint64_t><void *>argument) * 0x9E3779B97F4A7C15ULL
    return found >> 4


cdef bint is_same(tuple given, tuple parsed) except -1:
    """Return whether the given arguments are the very objects that were parsed before."""
    cdef Py_ssize_t i, j
    if len(given) != len(parsed):
        return False
    for i in range(len(given)):
        one = given[i]
        other = parsed[i]
        if one is other:
            continue
        if type(other) is not tuple or type(one) is not list or len(<list>one) != len(<tuple>other):
            return False
        else:
            for j in range(len(<list>one)):
                if (<list>one)[j] is not (<tuple>other)[j]:
                    return False
    return True


cdef class LaunchEntry(Entry):
    """An entry that queues one kernel. When it has seen the arguments before, no Python code runs.

    The body fills `cache`, from (context, arguments) to (stream, launch, operation id). Whoever changes
    what a handle means empties it. Arguments that are the same objects again are not even parsed.
    """

    cdef readonly dict cache

    def __cinit__(self):
        self.cache = {}

    cdef object _prepare(self, tuple arguments):
        cdef _Repeat repeat = self.cache.get(fingerprint(arguments))
        return repeat if repeat is not None and is_same(arguments, repeat.arguments) else self._parse(arguments)

    cdef object _run(self, Gate gate, Thread me, object prepared):
        cdef _Repeat repeat = <_Repeat>prepared if type(prepared) is _Repeat else None
        # Other threads may have run since, and emptied the cache.
        if repeat is None or repeat.context is not me.context or len(gate.threads) > 1:
            arguments = prepared if repeat is None else repeat.arguments
            known = self.cache.get((me.context, arguments))
            if known is None:
                return self.body(me, *arguments)
            repeat = _Repeat.__new__(_Repeat)
            repeat.context = me.context
            repeat.arguments = arguments
            repeat.stream, repeat.launch, repeat.operation_id = known
            if len(self.cache) < MOST_REPEATS:
                self.cache[fingerprint(arguments)] = repeat
        (<Call>me.call).operation_id = repeat.operation_id
        gate.submit(me, repeat.stream, repeat.launch)
        return None
