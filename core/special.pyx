"""Functions that kernels need and NumPy lacks."""

cimport cython
from libc cimport math


def erf(cython.floating[::1] values not None):
    """Replace each value by its error function."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            values[i] = math.erf(values[i])


def absolute_sum(const cython.floating[::1] values not None):
    """Return the sum of the absolute values, as a double. The processor can work on eight running sums at once."""
    cdef double[8] sums = [0, 0, 0, 0, 0, 0, 0, 0]
    cdef Py_ssize_t i, lane
    cdef Py_ssize_t count = values.shape[0]
    cdef Py_ssize_t whole = count - count % 8
    cdef const cython.floating *data = &values[0] if count else NULL
    for i in range(0, whole, 8):
        for lane in range(8):
            sums[lane] += math.fabs(data[i + lane])
    for i in range(whole, count):
        sums[0] += math.fabs(data[i])
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7]
