"""Ties this process's life to its parent's."""

from libc.errno cimport EINTR, errno
from libc.signal cimport SIGKILL
from libc.stdint cimport intptr_t
from posix.signal cimport SIG_SETMASK, kill, sigfillset, sigset_t
from posix.unistd cimport getpid, read

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t *, void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_sigmask(int, const sigset_t *, sigset_t *)


cdef void *watch(void *descriptor) noexcept nogil:
    cdef char byte
    cdef Py_ssize_t got = -1
    while True:
        got = read(<int><intptr_t>descriptor, &byte, 1)
        if got == 0:
            kill(getpid(), SIGKILL)
        if got < 0 and errno != EINTR:
            return NULL


def die_at_end_of(int descriptor):
    """Kill this process when the pipe's other end closes. A C thread watches, so the GIL is no bar."""
    cdef pthread_t thread
    cdef sigset_t everything, before
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &before)
    cdef int failed = pthread_create(&thread, NULL, watch, <void *><intptr_t>descriptor)
    pthread_sigmask(SIG_SETMASK, &before, NULL)
    if failed:
        raise OSError(failed, "cannot start the thread that watches the parent process")
