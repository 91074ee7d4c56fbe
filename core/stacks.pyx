"""Capture of the stack: Python's frames by code object and instruction, and native ones by return address."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport PyObject, Py_XDECREF, Py_XINCREF
from libc.stdint cimport uintptr_t
from libc.string cimport memcmp

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    ctypedef struct PyCodeObject
    PyFrameObject *PyEval_GetFrame()
    PyFrameObject *PyFrame_GetBack(PyFrameObject *)
    PyCodeObject *PyFrame_GetCode(PyFrameObject *)
    int PyFrame_GetLasti(PyFrameObject *)
    int PyCode_Addr2Line(PyCodeObject *, int)

cdef extern from "<unwind.h>":
    """
    static __thread PyObject *native_caller;
    """
    struct _Unwind_Context
    ctypedef enum _Unwind_Reason_Code:
        _URC_NO_REASON
        _URC_END_OF_STACK
    int _Unwind_Backtrace(_Unwind_Reason_Code (*)(_Unwind_Context *, void *) noexcept, void *)
    uintptr_t _Unwind_GetIPInfo(_Unwind_Context *, int *)
    uintptr_t _Unwind_GetCFA(_Unwind_Context *)
    void *__builtin_frame_address(int)
    PyObject *native_caller  # The Path of the C call that this thread is in, if it is in one.

cdef enum:
    MAX_DEPTH = 256
    MAX_KNOWN = 200_000

ctypedef struct Site:
    PyCodeObject *code
    Py_ssize_t instruction

ctypedef struct Unwound:
    int depth
    uintptr_t[MAX_DEPTH] addresses
    uintptr_t *slots[MAX_DEPTH]

ctypedef bint (*Switch)(bint) noexcept nogil

cdef Switch switch_to_runtime = NULL
cdef object describe_native = None
cdef bint is_native_program = False
cdef dict paths = {}


@cython.final
@cython.internal
cdef class Path:
    """A native stack from its innermost frame up to some frame. The paths from one stack pointer form a tree.

    `slot` is where on the stack the next return address lies. Reading those few words tells a known stack from all
    others, at a hundredth of the cost of unwinding it. A whole stack has `addresses` instead.
    """

    cdef uintptr_t *slot
    cdef dict callers
    cdef uintptr_t latest_address
    cdef Path latest
    cdef tuple addresses


cdef _Unwind_Reason_Code note_frame(_Unwind_Context *context, void *unwound) noexcept:
    cdef Unwound *found = <Unwound *>unwound
    cdef int was_interrupted = 0
    cdef uintptr_t address = _Unwind_GetIPInfo(context, &was_interrupted)
    if address == 0 or found.depth == MAX_DEPTH:
        return _URC_END_OF_STACK
    found.addresses[found.depth] = address + (1 if was_interrupted else 0)  # As if it were a return address too.
    found.slots[found.depth] = <uintptr_t *>_Unwind_GetCFA(context) - 1
    found.depth += 1
    return _URC_NO_REASON


cdef tuple unwind(Unwound *found):
    cdef int i
    found.depth = 0
    _Unwind_Backtrace(note_frame, found)
    return tuple([found.addresses[i] for i in range(found.depth)])


cdef Path learn_path(uintptr_t base):
    """Unwind the stack, and add its frames above `base` to the tree."""
    cdef Unwound found
    cdef tuple addresses = unwind(&found)
    cdef Path path = paths.setdefault(base, Path.__new__(Path))
    cdef int i
    cdef list above = [i for i in range(found.depth) if <uintptr_t>found.slots[i] > base]
    for i in above:
        if found.slots[i][0] != found.addresses[i]:  # This processor keeps return addresses elsewhere.
            path = paths.setdefault(addresses, Path.__new__(Path))
            break
    else:
        for i in above:
            path.slot = found.slots[i]
            path.callers = path.callers or {}
            path = path.callers.setdefault(addresses[i], Path.__new__(Path))
    path.addresses = addresses
    return path


cdef Path known_path(uintptr_t base):
    cdef Path caller, path = paths.get(base)
    while path is not None and path.slot != NULL:
        if path.slot[0] != path.latest_address:
            caller = path.callers.get(path.slot[0])
            if caller is None:
                return None
            path.latest_address = path.slot[0]
            path.latest = caller
        path = path.latest
    return path if path is not None and path.addresses is not None else None


cdef PyObject *enter_native_call() except? NULL:
    """Note the native stack of a call that begins. Return what `leave_native_call` needs at its end."""
    global native_caller
    cdef PyObject *outer = native_caller
    cdef uintptr_t base = <uintptr_t>__builtin_frame_address(0)
    cdef Path path
    if describe_native is not None:
        path = known_path(base)
        if path is None:
            path = learn_path(base)
        native_caller = <PyObject *>path  # No path is ever dropped from `paths`.
    return outer


cdef void leave_native_call(PyObject *outer) noexcept:
    global native_caller
    native_caller = outer


cdef bint set_in_runtime(bint wanted) noexcept nogil:
    """Tell the toolkit's library whether this thread runs npudbg's code, and return whether it did."""
    return switch_to_runtime != NULL and switch_to_runtime(wanted)


def show_native_frames(describe, bint is_native, uintptr_t switch):
    """Put native frames into stacks from now on. `describe` makes them of return addresses, innermost first.

    `is_native` says that the program is native code, which then has a stack outside the runtime's calls too.
    `switch` is the address of the library's function for `set_in_runtime`.
    """
    global describe_native, is_native_program, switch_to_runtime
    switch_to_runtime = <Switch>switch
    describe_native = describe
    is_native_program = is_native


cdef int walk(Site *sites) noexcept:
    cdef int depth = 0
    cdef PyFrameObject *frame = PyEval_GetFrame()
    cdef PyFrameObject *outer
    Py_XINCREF(<PyObject *>frame)
    while frame != NULL and depth < MAX_DEPTH:
        sites[depth] = Site(PyFrame_GetCode(frame), PyFrame_GetLasti(frame))
        Py_XDECREF(<PyObject *>sites[depth].code)  # The running frame keeps it alive.
        depth += 1
        outer = PyFrame_GetBack(frame)
        Py_XDECREF(<PyObject *>frame)
        frame = outer
    Py_XDECREF(<PyObject *>frame)
    return depth


cdef list frames_here():
    """Return the (file, line, function) of each frame, innermost first. Only native ones take Python code to find."""
    cdef Site sites[MAX_DEPTH]
    cdef Unwound found
    cdef int i
    cdef list frames = []
    if is_native_program:
        frames += describe_native(unwind(&found))
    elif native_caller != NULL:
        frames += describe_native((<Path>native_caller).addresses)
    for i in range(walk(sites)):
        code = <object><PyObject *>sites[i].code
        frames.append((code.co_filename, max(PyCode_Addr2Line(sites[i].code, sites[i].instruction), 0), code.co_name))
    return frames


cdef class Stacks:
    """Gives each stack an id. `resolve` makes the id of a new one from its frames."""

    def __cinit__(self, resolve):
        self.resolve = resolve
        self.known = {}
        self.codes = []

    cpdef int64_t capture(self) except? -1:
        cdef Site sites[MAX_DEPTH + 1]
        cdef int i, depth = walk(sites)
        cdef Py_ssize_t size = depth * sizeof(Site)
        if native_caller != NULL:
            sites[depth] = Site(NULL, <Py_ssize_t>native_caller)
            size += sizeof(Site)
        if self.latest is not None and len(self.latest) == size and memcmp(<char *>self.latest, sites, size) == 0:
            return self.latest_id
        key = PyBytes_FromStringAndSize(<char *>sites, size)
        found = self.known.get(key)
        if found is None:
            if len(self.known) >= MAX_KNOWN:
                self.known = {}
                self.codes = []
            for i in range(depth):
                self.codes.append(<object><PyObject *>sites[i].code)  # So that no other code takes this address.
            found = self.known[key] = self.resolve(frames_here())
        self.latest = key
        self.latest_id = found
        return found
