"""Capture of the Python stack, interned by code object and instruction."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport PyObject, Py_XDECREF, Py_XINCREF
from libc.string cimport memcmp

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    ctypedef struct PyCodeObject
    PyFrameObject *PyEval_GetFrame()
    PyFrameObject *PyFrame_GetBack(PyFrameObject *)
    PyCodeObject *PyFrame_GetCode(PyFrameObject *)
    int PyFrame_GetLasti(PyFrameObject *)
    int PyCode_Addr2Line(PyCodeObject *, int)

cdef enum:
    MAX_DEPTH = 256
    MAX_KNOWN = 200_000

ctypedef struct Site:
    PyCodeObject *code
    Py_ssize_t instruction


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
    """Return the (file, line, function) of each frame, innermost first, without running any Python code."""
    cdef Site sites[MAX_DEPTH]
    cdef int i
    cdef list frames = []
    for i in range(walk(sites)):
        code = <object><PyObject *>sites[i].code
        frames.append((code.co_filename, max(PyCode_Addr2Line(sites[i].code, sites[i].instruction), 0), code.co_name))
    return frames


cdef class Stacks:
    """Gives each Python stack an id. `resolve` makes the id of a new one from its frames."""

    def __cinit__(self, resolve):
        self.resolve = resolve
        self.known = {}
        self.codes = []

    cpdef int64_t capture(self) except? -1:
        cdef Site sites[MAX_DEPTH]
        cdef int i, depth = walk(sites)
        cdef Py_ssize_t size = depth * sizeof(Site)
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
