"""Traps the program's own loads and stores on protected pages, logs them, and lets them go on.

A fault opens its page: first for reading, and for writing if it faults again. A trace hook and a profile hook close
opened pages again, at the next line or call.

The kernel answers a protected address with an error and no signal, so a guard could make a system call fail. Hence
there are two kinds. A full guard is for pages that no correct program touches; it is lifted around calls that are
known to do input or output. A cautious guard is for pages that a correct program may touch. It is in force only
while Python indexes, compares or computes, or while NumPy runs a method, since those make no system calls.
"""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.signal cimport SIG_DFL, SIGBUS, SIGSEGV, raise_
from libc.stdint cimport uintptr_t
from libc.string cimport memset, strcmp, strncmp, strstr
from posix.mman cimport PROT_NONE, PROT_READ, PROT_WRITE, mprotect
from posix.signal cimport SA_SIGINFO, sigaction, sigaction_t, siginfo_t
from posix.unistd cimport _SC_PAGESIZE, sysconf

from npudbg._core.stacks cimport frames_here, set_in_runtime

import sys
import dis

cdef extern from "Python.h":
    """
    #define take_number(p) __atomic_fetch_add(p, 1, __ATOMIC_SEQ_CST)
    #define c_function_name(f) (PyCFunction_Check(f) ? ((PyCFunctionObject *)(f))->m_ml->ml_name : "")
    #define c_function_self(f) (((PyCFunctionObject *)(f))->m_self)
    #define profile_hook() (PyThreadState_Get()->c_profilefunc)
    #define trace_hook() (PyThreadState_Get()->c_tracefunc)
    """
    ctypedef struct PyFrameObject
    ctypedef int (*Py_tracefunc)(PyObject *, PyFrameObject *, int, PyObject *) noexcept
    enum:
        PyTrace_OPCODE
        PyTrace_C_CALL
        PyTrace_C_RETURN
        PyTrace_C_EXCEPTION
    Py_tracefunc profile_hook()
    Py_tracefunc trace_hook()
    PyObject *c_function_self(PyObject *)
    void PyEval_SetTrace(Py_tracefunc, PyObject *)
    int take_number(int *) nogil
    const char *c_function_name(PyObject *)
    unsigned long PyThread_get_thread_ident() nogil
    void *PyGILState_GetThisThreadState() nogil
    void PyEval_SetProfile(Py_tracefunc, PyObject *)
    void PyErr_Fetch(PyObject **, PyObject **, PyObject **)
    void PyErr_Restore(PyObject *, PyObject *, PyObject *)
    int PyFrame_GetLasti(PyFrameObject *)
    object PyFrame_GetCode "(PyObject *)PyFrame_GetCode"(PyFrameObject *)
    int PyGC_Disable()
    int PyGC_Enable()

cdef enum:
    MOST_GUARDS = 4096
    MOST_FAULTS = 64
    IDLE_EVENTS = 2000
    CAUTIOUS_INSTRUCTIONS = 5000  # So many are watched after each runtime call, since watching them is slow.

ctypedef struct Guard:
    uintptr_t start, stop
    int protection
    bint is_cautious

ctypedef struct Fault:
    uintptr_t address, size
    unsigned long thread
    bint write, is_open
    PyObject *frames

cdef Guard[MOST_GUARDS] guards
cdef Fault[MOST_FAULTS] faults
cdef int guard_count = 0, fault_count = 0, closed_count = 0, idle_events = 0
cdef bint lifted = False, passed_on = False
cdef uintptr_t page_bytes = sysconf(_SC_PAGESIZE)
cdef sigaction_t[2] previous
cdef PyObject *lifted_for = NULL
cdef int cautious_count = 0
cdef int cautious_instructions_left = 0
cdef bint cautious_in_force = False
cdef frozenset HARMLESS_INSTRUCTIONS = frozenset(
    dis.opmap[name]
    for name in ("BINARY_SUBSCR", "STORE_SUBSCR", "BINARY_SLICE", "STORE_SLICE", "BINARY_OP", "COMPARE_OP")
    if name in dis.opmap
)


cdef int guard_at(uintptr_t address) noexcept nogil:
    cdef int i
    for i in range(guard_count):
        if guards[i].start <= address < guards[i].stop:
            return i
    return -1


cdef void allow(int index, int protection) noexcept nogil:
    mprotect(<void *>guards[index].start, guards[index].stop - guards[index].start, protection)


cdef int protection_now(int index) noexcept nogil:
    if lifted or (guards[index].is_cautious and not cautious_in_force):
        return PROT_READ | PROT_WRITE
    return guards[index].protection


cdef PyObject *stack_of_fault() noexcept with gil:
    cdef PyObject *kind
    cdef PyObject *value
    cdef PyObject *traceback
    cdef bint collects = PyGC_Disable()
    PyErr_Fetch(&kind, &value, &traceback)
    try:
        frames = frames_here()
        Py_INCREF(frames)
        return <PyObject *>frames
    finally:
        PyErr_Restore(kind, value, traceback)
        if collects:
            PyGC_Enable()


cdef void pass_on(int number, siginfo_t *info) noexcept nogil:
    """Treat the signal as a real crash: the instruction faults again, under the handler that was there before."""
    global passed_on
    cdef sigaction_t *earlier = &previous[number == SIGBUS]
    if passed_on:
        memset(earlier, 0, sizeof(sigaction_t))
        earlier.sa_handler = SIG_DFL
    passed_on = True
    sigaction(number, earlier, NULL)
    if info.si_code <= 0:
        raise_(number)


cdef void on_fault(int number, siginfo_t *info, void *context) noexcept nogil:
    cdef uintptr_t address = <uintptr_t>info.si_addr, page = address // page_bytes * page_bytes
    cdef unsigned long thread = PyThread_get_thread_ident()
    cdef int i, index = guard_at(address) if info.si_code > 0 else -1
    if index < 0:
        pass_on(number, info)
        return
    cdef bint was_in_runtime, write = guards[index].protection == PROT_READ
    for i in range(min(fault_count, <int>MOST_FAULTS)):
        write |= faults[i].is_open and faults[i].thread == thread and faults[i].address - page < page_bytes
    i = take_number(&fault_count)
    if i >= MOST_FAULTS:
        allow(index, PROT_READ | PROT_WRITE)
        return
    faults[i] = Fault(address, 1, thread, write, True, NULL)
    if PyGILState_GetThisThreadState() != NULL:
        was_in_runtime = set_in_runtime(True)
        faults[i].frames = stack_of_fault()
        set_in_runtime(was_in_runtime)
    mprotect(<void *>page, page_bytes, PROT_READ | PROT_WRITE if write else PROT_READ)


cdef void close_opened() noexcept:
    global closed_count
    cdef int index
    while closed_count < min(fault_count, <int>MOST_FAULTS):
        faults[closed_count].is_open = False
        index = guard_at(faults[closed_count].address)
        if index >= 0:
            mprotect(<void *>(faults[closed_count].address // page_bytes * page_bytes), 1, protection_now(index))
        closed_count += 1


cdef void set_lifted(bint wanted) noexcept:
    global lifted, lifted_for
    cdef int i
    lifted_for = NULL
    if lifted != wanted:
        lifted = wanted
        for i in range(guard_count):
            allow(i, protection_now(i))


cdef void set_cautious_in_force(bint wanted) noexcept:
    global cautious_in_force
    cdef int i
    if cautious_in_force != wanted:
        cautious_in_force = wanted
        for i in range(guard_count):
            if guards[i].is_cautious:
                allow(i, protection_now(i))


cdef bint is_harmless_call(PyObject *function, const char *name) noexcept:
    """Return whether the function is a method of an array or a ufunc that uses no file."""
    if name[0] == 0 or c_function_self(function) == NULL or does_io(name) or strstr(name, "file") != NULL:
        return False
    return strncmp(c_function_self(function).ob_type.tp_name, "numpy.", 6) == 0


cdef int follow_instructions(frame, int event) except -1:
    """Put the cautious guards in force for a harmless instruction, and lift them for anything else."""
    global cautious_instructions_left
    cdef bint is_watching = cautious_count > 0 and cautious_instructions_left > 0
    if event != PyTrace_OPCODE or not is_watching:
        set_cautious_in_force(False)
        if is_watching or event == PyTrace_OPCODE:
            frame.f_trace_opcodes = is_watching
        return 0
    cautious_instructions_left -= 1
    instruction = PyFrame_GetCode(<PyFrameObject *>frame).co_code[PyFrame_GetLasti(<PyFrameObject *>frame)]
    set_cautious_in_force(instruction in HARMLESS_INSTRUCTIONS)
    return 0


cdef bint does_io(const char *name) noexcept:
    return (
        strstr(name, "read") != NULL or strstr(name, "write") != NULL or strncmp(name, "send", 4) == 0
        or strncmp(name, "recv", 4) == 0 or strncmp(name, "tofile", 6) == 0 or strncmp(name, "dump", 4) == 0
    )


cdef void install() noexcept:
    cdef sigaction_t ours, found
    cdef int number
    memset(&ours, 0, sizeof(ours))
    ours.sa_sigaction = on_fault
    ours.sa_flags = SA_SIGINFO
    for number in (SIGSEGV, SIGBUS):
        sigaction(number, &ours, &found)
        if found.sa_sigaction != on_fault:
            previous[number == SIGBUS] = found


cdef void log_read(PyObject *array) noexcept:
    """Log the read of an array that is about to write itself to a file."""
    cdef Py_buffer view
    cdef int i
    try:
        PyObject_GetBuffer(<object>array, &view, PyBUF_SIMPLE)
    except Exception:
        return
    cdef uintptr_t start = <uintptr_t>view.buf, size = view.len
    PyBuffer_Release(&view)
    for i in range(guard_count):
        if guards[i].start < start + size and start < guards[i].stop and fault_count < MOST_FAULTS:
            i = take_number(&fault_count) % MOST_FAULTS
            faults[i] = Fault(start, size, PyThread_get_thread_ident(), False, False, stack_of_fault())
            return


cdef int on_line(PyObject *token, PyFrameObject *frame, int event, PyObject *argument) noexcept:
    if cautious_count or event == PyTrace_OPCODE:
        follow_instructions(<object>frame, event)
    if not lifted:
        close_opened()
    return 0


cdef int on_call(PyObject *token, PyFrameObject *frame, int event, PyObject *function) noexcept:
    global idle_events, lifted_for
    if guard_count == 0:
        idle_events += 1
        if idle_events > IDLE_EVENTS:
            PyEval_SetProfile(NULL, NULL)
            if trace_hook() == on_line:
                PyEval_SetTrace(NULL, NULL)
        return 0
    idle_events = 0
    if lifted_for != NULL and not (function == lifted_for and event in (PyTrace_C_RETURN, PyTrace_C_EXCEPTION)):
        return 0
    cdef const char *name = ""
    if event >= PyTrace_C_CALL:
        name = c_function_name(function)
    set_lifted(event == PyTrace_C_CALL and does_io(name))
    if cautious_count:
        is_watched = event == PyTrace_C_CALL and cautious_instructions_left > 0
        set_cautious_in_force(is_watched and is_harmless_call(function, name))
    if lifted:
        lifted_for = function
        if strcmp(name, "tofile") == 0 and c_function_self(function) != NULL:
            log_read(c_function_self(function))
    else:
        close_opened()
    if event == PyTrace_C_RETURN and strcmp(name, "enable") == 0:  # faulthandler's takes the signal.
        install()
    return 0


def count_address():
    """Return where the number of guards lies, so that native code can see at no cost whether there are any."""
    return <uintptr_t>&guard_count


def hook(*_):
    """Stand for the hooks in `sys.getprofile` and `sys.gettrace`, so that code can save one and set it again."""


def watch():
    """Make ready for faults of the calling thread. Return False if a profiler has the hook."""
    global idle_events
    idle_events = 0
    if profile_hook() != on_call:
        if sys.getprofile() not in (None, hook):
            return False
        PyEval_SetProfile(on_call, <PyObject *>hook)
    if trace_hook() == NULL:
        PyEval_SetTrace(on_line, <PyObject *>hook)
    install()
    return True


def resume():
    """Note that the program is about to go on, so that its next instructions are watched."""
    global cautious_instructions_left
    cautious_instructions_left = CAUTIOUS_INSTRUCTIONS


def protect(uintptr_t start, uintptr_t stop, bint readable, bint is_cautious):
    """Guard whole pages that have no guard yet, unless there are too many guards."""
    global guard_count, cautious_count
    set_lifted(False)
    if guard_count < MOST_GUARDS:
        guards[guard_count] = Guard(start, stop, PROT_READ if readable else PROT_NONE, is_cautious)
        guard_count += 1
        if is_cautious:
            cautious_count += 1
        allow(guard_count - 1, protection_now(guard_count - 1))


def release(uintptr_t start, uintptr_t stop):
    """Remove the guards that start in the range."""
    global guard_count, cautious_count
    cdef int i
    for i in reversed(range(guard_count)):
        if start <= guards[i].start < stop:
            allow(i, PROT_READ | PROT_WRITE)
            if guards[i].is_cautious:
                cautious_count -= 1
            guards[i] = guards[guard_count - 1]
            guard_count -= 1


def take_faults():
    """Return each fault as (address, size, is a write, thread, frames). A thread unknown to Python has no frames."""
    global fault_count, closed_count, cautious_instructions_left
    cdef int i
    set_cautious_in_force(False)
    cautious_instructions_left = 0
    if fault_count == 0:
        return ()
    found = []
    for i in range(min(fault_count, <int>MOST_FAULTS)):
        frames = None if faults[i].frames == NULL else <object>faults[i].frames
        Py_XDECREF(faults[i].frames)
        faults[i].frames = NULL
        found.append((faults[i].address, faults[i].size, faults[i].write, faults[i].thread, frames))
    if fault_count > MOST_FAULTS:
        set_lifted(True)
    set_lifted(False)
    close_opened()
    fault_count = closed_count = 0
    return found
