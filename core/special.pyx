"""Functions that kernels need and NumPy lacks."""

cimport cython
from libc cimport math


def erf(cython.floating[::1] values not None):
    """The error function, in place."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            values[i] = math.erf(values[i])
