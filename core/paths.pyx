"""Walks a chain of indices, for the critical path."""

from libc.stdint cimport int64_t


def follow(int64_t[::1] before, Py_ssize_t at, int64_t[::1] path):
    """Walk from an index to the one before it, until -1 or a loop. It uses `before` up, and returns the length."""
    cdef Py_ssize_t length = 0
    while 0 <= at < before.shape[0] and before[at] != -2 and length < path.shape[0]:
        path[length] = at
        length += 1
        before[path[length - 1]], at = -2, before[at]
    return length
