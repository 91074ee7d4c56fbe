"""Walks a chain of indices, for the critical path."""

from libc.stdint cimport int64_t

cdef enum:
    VISITED = -2


def follow(int64_t[::1] before, Py_ssize_t at, int64_t[::1] path):
    """Fill `path` with the indices from `at` back through `before`, until -1 or a loop, and return their number.

    The walk overwrites the entries of `before` that it passes.
    """
    cdef Py_ssize_t length = 0
    cdef Py_ssize_t earlier
    while 0 <= at < before.shape[0] and before[at] != VISITED and length < path.shape[0]:
        path[length] = at
        length += 1
        earlier = before[at]
        before[at] = VISITED
        at = earlier
    return length
