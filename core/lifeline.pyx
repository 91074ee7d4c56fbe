"""Ties this process's life to its parent's, and reports its exit status, which Python's exit handlers are not told."""

from libc.errno cimport ECONNRESET, EINTR, errno
from libc.signal cimport SIG_DFL, SIGKILL, SIGTERM, signal
from libc.stdint cimport intptr_t
from libc.stdio cimport snprintf
from libc.string cimport strlen
from posix.signal cimport SA_RESTART, SIG_SETMASK, kill, sigaction, sigaction_t, sigfillset, sigset_t
from posix.unistd cimport getpid, read

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    int pthread_create(pthread_t *, void *, void *(*)(void *) noexcept nogil, void *)
    int pthread_sigmask(int, const sigset_t *, sigset_t *)


cdef extern from "<sys/socket.h>" nogil:
    enum:
        MSG_NOSIGNAL
    Py_ssize_t send(int, const void *, size_t, int)


cdef void terminate() noexcept nogil:
    signal(SIGTERM, SIG_DFL)
    kill(getpid(), SIGTERM)


cdef void *watch(void *descriptor) noexcept nogil:
    cdef char byte
    cdef Py_ssize_t got = -1
    while True:
        got = read(<int><intptr_t>descriptor, &byte, 1)
        if got == 0 or (got < 0 and errno == ECONNRESET):
            kill(getpid(), SIGKILL)
        if got > 0 and byte == b"!":
            terminate()
        if got < 0 and errno != EINTR:
            return NULL


def die_at_end_of(int descriptor):
    """Kill this process when the socket's other end closes. A C thread watches, so the GIL is no bar.

    An exclamation mark that comes through the socket ends the process with SIGTERM.
    """
    cdef pthread_t thread
    cdef sigset_t everything, before
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &before)
    cdef int failed = pthread_create(&thread, NULL, watch, <void *><intptr_t>descriptor)
    pthread_sigmask(SIG_SETMASK, &before, NULL)
    if failed:
        raise OSError(failed, "cannot start the thread that watches the parent process")


cdef extern from *:
    """
    #include <stdlib.h>
    #ifndef __GLIBC__
    #define on_exit(handler, argument) ((void)(handler), (void)(argument), 0)
    #endif
    """
    int on_exit(void (*)(int, void *) noexcept nogil, void *)

cdef int own_pid = 0
cdef int status_socket = -1


cdef void send_status(int status, void *unused) noexcept nogil:
    cdef char[64] notice
    if getpid() == own_pid:  # A forked process inherits the handler.
        send(status_socket, notice, snprintf(notice, 64, '{"type":"Exits","status":%d}', status & 255), MSG_NOSIGNAL)


def send_status_at_exit(int descriptor):
    """Send the exit status through this socket when the process calls `exit`. Only glibc offers that."""
    global own_pid, status_socket
    own_pid = getpid()
    status_socket = descriptor
    if on_exit(send_status, NULL) != 0:
        raise MemoryError()


cdef void on_terminate(int number) noexcept nogil:
    cdef const char *notice = '{"type":"Terminated"}'
    if getpid() != own_pid or send(status_socket, notice, strlen(notice), MSG_NOSIGNAL) < 0:
        terminate()


def report_termination():
    """Have SIGTERM reported through the socket of the exit status, unless the program has a use for that signal."""
    cdef sigaction_t action
    if sigaction(SIGTERM, NULL, &action) == 0 and action.sa_handler == SIG_DFL:
        action.sa_handler = on_terminate
        action.sa_flags = SA_RESTART
        sigaction(SIGTERM, &action, NULL)
