"""Sparse device memory, and safe access to raw host addresses."""

from cpython.buffer cimport PyBUF_READ, PyBUF_WRITE, PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.mman cimport MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE
from posix.mman cimport mmap, munmap
from posix.uio cimport iovec, readv, writev
from posix.unistd cimport close, pipe, read

import gc

cdef enum:
    PAGE_SHIFT = 21
    HOST_PAGE = 4096
    PROBES = 256

PAGE_BYTES = 1 << PAGE_SHIFT
cdef int SPARSE = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE


cdef class SparseMemory:
    """`size` bytes at simulated address `base`. Only the host pages that are touched cost anything.

    The object is a buffer over all of them. Its page table counts the users of each 2 MiB page; a
    page with none is unmapped, though it keeps its bytes, as memory on a card does.
    """

    cdef readonly uint64_t base, size
    cdef char *data
    cdef uint32_t *users

    def __cinit__(self, uint64_t base, uint64_t size):
        if not 0 < size <= 1ULL << 44 or base > 1ULL << 62:
            raise ValueError("device memory has an impossible size or base")
        self.base = base
        self.size = size
        self.users = <uint32_t *>calloc((size >> PAGE_SHIFT) + 1, sizeof(uint32_t))
        if self.users == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.users)
        if self.data != NULL:
            munmap(self.data, self.size)

    cdef int _reserve(self, uintptr_t wish=0) except -1:
        cdef void *data
        if self.data == NULL:
            data = mmap(<void *>wish, self.size, PROT_READ | PROT_WRITE, SPARSE, -1, 0)
            if data == MAP_FAILED:  # Earlier simulations may still hold the address space.
                gc.collect()
                data = mmap(NULL, self.size, PROT_READ | PROT_WRITE, SPARSE, -1, 0)
            if data == MAP_FAILED:
                raise MemoryError(
                    f"cannot reserve {self.size} bytes of address space for device memory. "
                    "Lift `ulimit -v`, or pass --timing-only.")
            self.data = <char *>data
        return 0

    @property
    def pointer(self):
        """Where its first byte lies in this process."""
        self._reserve()
        return <uintptr_t>self.data

    def expose(self):
        """As `pointer`, for one that the program sees. It is `base` itself if nothing lies there yet."""
        self._reserve(self.base)
        return <uintptr_t>self.data

    def __getbuffer__(self, Py_buffer *view, int flags):
        self._reserve()
        PyBuffer_FillInfo(view, self, self.data, self.size, 0, flags)

    cdef int _check(self, uint64_t address, uint64_t size) except -1:
        if address < self.base or size == 0 or size > self.size or address - self.base > self.size - size:
            raise IndexError("the range is outside this device's memory")
        return 0

    cdef bint _count(self, uint64_t address, uint64_t size, int change) except -1:
        cdef uint64_t page
        cdef bint emptied = False
        self._check(address, size)
        address -= self.base
        for page in range(address >> PAGE_SHIFT, ((address + size - 1) >> PAGE_SHIFT) + 1):
            self.users[page] += change
            emptied |= self.users[page] == 0
        return emptied

    def map(self, uint64_t address, uint64_t size):
        """Add a user to the range's pages."""
        self._count(address, size, 1)

    def unmap(self, uint64_t address, uint64_t size):
        """Undo a `map`. Returns whether that left a page unmapped."""
        return self._count(address, size, -1)

    def first_unmapped(self, address, size):
        """The lowest address of the range that is not mapped, or None."""
        cdef uint64_t page, offset, last
        if size == 0:
            return None
        if not self.base <= address < self.base + self.size:
            return address
        offset = address - self.base
        last = min(offset + size, self.size) - 1
        for page in range(offset >> PAGE_SHIFT, (last >> PAGE_SHIFT) + 1):
            if self.users[page] == 0:
                return self.base + max(offset, page << PAGE_SHIFT)
        return self.base + self.size if offset + size > self.size else None

    def fill(self, uint64_t address, uint64_t size, unsigned char value):
        """Set every byte of the range. Whole pages of zeros go back to the system."""
        self._check(address, size)
        self._reserve()
        cdef uint64_t start = address - self.base, stop = start + size
        cdef uint64_t first = (start + (1 << PAGE_SHIFT) - 1) >> PAGE_SHIFT << PAGE_SHIFT
        cdef uint64_t last = stop >> PAGE_SHIFT << PAGE_SHIFT
        if value == 0 and first < last:
            if mmap(self.data + first, last - first, PROT_READ | PROT_WRITE, SPARSE | MAP_FIXED, -1, 0) \
                    == MAP_FAILED:
                raise MemoryError
            memset(self.data + start, 0, first - start)
            memset(self.data + last, 0, stop - last)
        else:
            memset(self.data + start, value, size)


def bytes_address(bytes data not None):
    """Where the object keeps its bytes."""
    return <uintptr_t>PyBytes_AS_STRING(data)


def host_accessible(uint64_t address, uint64_t size, bint write):
    """Whether this process may read (or write) the range.

    One byte of each page goes through a pipe, and back where it was for a write. The kernel answers
    a bad address with an error where the processor would raise a signal.
    """
    cdef int[2] ends
    cdef iovec[PROBES] probes
    cdef char[PROBES] scratch
    cdef uint64_t stop = address + size
    cdef int count
    cdef bint fine = address < stop
    if pipe(ends):
        raise OSError("cannot open a pipe to test a host address")
    while fine and address < stop:
        count = 0
        while count < PROBES and address < stop:
            probes[count].iov_base = <void *>address
            probes[count].iov_len = 1
            address = min((address | (HOST_PAGE - 1)), stop - 1) + 1
            count += 1
        fine = writev(ends[1], probes, count) == count
        if fine:
            fine = (readv(ends[0], probes, count) if write else read(ends[0], scratch, count)) == count
    close(ends[0])
    close(ends[1])
    return fine


def host_view(uint64_t address, Py_ssize_t size, bint write):
    """A view of raw host memory. The caller has made sure that it is there."""
    return PyMemoryView_FromMemory(<char *>address, size, PyBUF_WRITE if write else PyBUF_READ)
