"""A ring that holds copies of the latest arrays that it was given. It knows nothing of NumPy but a few attributes."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdlib cimport free, malloc

from collections import deque

cdef extern from *:
    """
    #ifdef __SSE2__
    #include <emmintrin.h>
    #endif
    /* Hardly any of these copies is ever read, so they go past the processor's caches, which kernels need. */
    static void copy_past_caches(char *target, const char *source, size_t size) {
        size_t done = 0;
    #ifdef __SSE2__
        for (; done + 16 <= size; done += 16)
            _mm_stream_si128((__m128i *)(target + done), _mm_loadu_si128((const __m128i *)(source + done)));
    #endif
        memcpy(target + done, source + done, size - done);
    }
    """
    void copy_past_caches(char *target, const char *source, size_t size)

cdef enum:
    LINE_BYTES = 64


@cython.final
cdef class Latest:
    """Holds at most `room_bytes` and `most` items. An item is any label, with the bytes of an array."""

    cdef readonly Py_ssize_t room_bytes
    cdef Py_ssize_t most
    cdef Py_ssize_t written  # How far the ring has been filled, counted from its first use.
    cdef char *data
    cdef object items

    def __cinit__(self, Py_ssize_t room_bytes, Py_ssize_t most):
        self.room_bytes = max(room_bytes - room_bytes % LINE_BYTES, 0)
        self.most = most
        self.items = deque()

    def __dealloc__(self):
        free(self.data)

    def add(self, label, data):
        """Keep a copy of contiguous bytes in the place of the oldest. What is larger than the ring is left out."""
        cdef Py_buffer view
        cdef Py_ssize_t start = self.written
        PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
        try:
            if not 0 < view.len <= self.room_bytes:
                return
            if self.data == NULL:
                self.data = <char *>malloc(self.room_bytes)
                if self.data == NULL:
                    raise MemoryError
            if start % self.room_bytes + view.len > self.room_bytes:
                start += self.room_bytes - start % self.room_bytes
            copy_past_caches(self.data + start % self.room_bytes, <const char *>view.buf, view.len)
            self.written = start + (view.len + LINE_BYTES - 1) // LINE_BYTES * LINE_BYTES
            self.items.append((start, view.len, label))
        finally:
            PyBuffer_Release(&view)
        while self.items[0][0] < self.written - self.room_bytes or len(self.items) > self.most:
            self.items.popleft()

    def pop(self):
        """Remove the newest item, and return its label and its bytes."""
        cdef Py_ssize_t start, size
        start, size, label = self.items.pop()
        start %= self.room_bytes
        return label, self.data[start:start + size]

    def __len__(self):
        return len(self.items)
