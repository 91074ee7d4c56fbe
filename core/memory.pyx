"""Sparse device memory, and safe access to raw host addresses."""

from cpython.buffer cimport PyBUF_READ, PyBUF_WRITE, PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp, memcpy, memset
from posix.mman cimport (
    MAP_ANON, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap,
    munmap,
)
from posix.resource cimport RLIM_INFINITY, RLIMIT_AS, getrlimit, rlimit
from posix.uio cimport iovec, readv, writev
from posix.unistd cimport close, ftruncate, pipe, read

import os
from collections import deque
from weakref import WeakSet

cdef extern from "<sys/mman.h>":
    """
    #ifndef MADV_REMOVE
    #define MADV_REMOVE -1
    #endif
    """
    enum:
        MADV_REMOVE

cdef enum:
    PAGE_SHIFT = 21
    HOST_PAGE = 4096
    PROBES = 256
    WINDOW_STEP = 1 << 24
    RECENT_WINDOWS = 4

PAGE_BYTES = 1 << PAGE_SHIFT
cdef int SPARSE = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE
cdef int SHARED = MAP_SHARED | MAP_NORESERVE


cdef class Window:
    """The bytes from offset `start` to `stop` of a SparseMemory, mapped into this process. It is a buffer."""

    cdef uint64_t start, stop
    cdef char *data
    cdef object __weakref__

    def __dealloc__(self):
        if self.data != NULL:
            munmap(self.data, self.stop - self.start)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.stop - self.start, 0, flags)

    def __len__(self):
        return self.stop - self.start

    @property
    def pointer(self):
        return <uintptr_t>self.data

    def discard(self):
        """Give the pages of a window onto a file back to the system."""
        madvise(self.data, self.stop - self.start, MADV_REMOVE)


cdef Window map_window(uint64_t start, uint64_t stop, int flags, int file, uintptr_t wish):
    """Return a new window, at the pointer `wish` if that is free. Return None if the system has no room for it."""
    cdef void *data = mmap(<void *>wish, stop - start, PROT_READ | PROT_WRITE, flags, file, start)
    if data == MAP_FAILED:
        return None
    cdef Window window = Window.__new__(Window)
    window.start = start
    window.stop = stop
    window.data = <char *>data
    return window


def map_file(int file, uint64_t start, uint64_t size):
    """Return a window onto a range of a file, which shows what other processes write there."""
    cdef Window window = map_window(start, start + size, MAP_SHARED, file, 0)
    if window is None:
        raise MemoryError(f"this process has no address space left for {size:,} bytes")
    return window


cdef bint is_blank(const char *page) noexcept:
    return page[0] == 0 and memcmp(page, page + 1, HOST_PAGE - 1) == 0


cdef bint address_space_is_limited() noexcept:
    cdef rlimit limit
    return getrlimit(RLIMIT_AS, &limit) == 0 and limit.rlim_cur != <uint64_t>RLIM_INFINITY


cdef class SparseMemory:
    """`size` bytes at simulated address `base`. Only the host pages that are touched cost anything.

    Its page table counts the users of each 2 MiB page. A page with none is unmapped, though it keeps its bytes, as
    memory on a card does.

    Where address space is free, one window of private memory covers all of it, which is the fastest. Under
    `ulimit -v`, or on a kernel with short addresses, the bytes live in a sparse memory file, and windows of that
    are mapped as they are needed. Windows that overlap then show the same bytes. Memory that processes share
    lives in such a file too.
    """

    cdef readonly uint64_t base, size
    cdef public bint prefers_own_addresses
    cdef uint32_t *users
    cdef uint64_t used_bytes  # No byte beyond these has ever been mapped.
    cdef Window whole
    cdef int file
    cdef object windows, recent_windows
    cdef set kept_windows

    def __cinit__(self, uint64_t base, uint64_t size):
        self.file = -1
        if not 0 < size <= 1ULL << 44 or base > 1ULL << 62:
            raise ValueError("device memory has an impossible size or base")
        self.base = base
        self.size = size
        self.users = <uint32_t *>calloc((size >> PAGE_SHIFT) + 1, sizeof(uint32_t))
        if self.users == NULL:
            raise MemoryError

    def __dealloc__(self):
        free(self.users)
        if self.file >= 0:
            close(self.file)

    cdef int _open(self) except -1:
        if not address_space_is_limited():
            wish = self.base if self.prefers_own_addresses else 0
            self.whole = map_window(0, self.size, SPARSE if self.file < 0 else SHARED, self.file, wish)
            if self.whole is not None:
                return 0
        if self.file < 0:
            self.file = self._new_file()
        self.windows = WeakSet()
        self.recent_windows = deque(maxlen=RECENT_WINDOWS)
        self.kept_windows = set()
        return 0

    cdef int _new_file(self) except -1:
        cdef int file = os.memfd_create("npudbg device memory")
        if ftruncate(file, self.size):
            close(file)
            raise MemoryError("`ulimit -f` leaves no room for device memory that lives in a file. Lift it.")
        return file

    def attach(self, int file):
        """Make this unused memory show the bytes that another process has shared. It takes the descriptor over."""
        self.file = file

    def share(self):
        """Return the descriptor of a file that holds the bytes from now on. Views and pointers stay valid."""
        if self.file >= 0:
            return self.file
        cdef int file = self._new_file()
        if self.whole is not None:
            try:
                self._move_into(file)
            except BaseException:
                close(file)
                raise
        self.file = file
        return file

    cdef int _move_into(self, int file) except -1:
        cdef uint64_t size = min(((self.used_bytes >> PAGE_SHIFT) + 1) << PAGE_SHIFT, self.size)
        cdef Window target = map_file(file, 0, size)
        cdef uint64_t page, offset
        for page in range(size >> PAGE_SHIFT):
            if self.users[page]:
                for offset in range(page << PAGE_SHIFT, (page + 1) << PAGE_SHIFT, HOST_PAGE):
                    if not is_blank(self.whole.data + offset):
                        memcpy(target.data + offset, self.whole.data + offset, HOST_PAGE)
        if mmap(self.whole.data, self.size, PROT_READ | PROT_WRITE, SHARED | MAP_FIXED, file, 0) == MAP_FAILED:
            raise MemoryError("the system cannot map device memory for several processes")
        return 0

    cdef Window _window(self, uint64_t address, uint64_t size):
        """Return a window that holds the range."""
        cdef Window window
        self._check(address, size)
        if self.whole is None and self.windows is None:
            self._open()
        if self.whole is not None:
            return self.whole
        cdef uint64_t start = address - self.base
        cdef uint64_t stop = start + size
        for window in self.windows:
            if window.start <= start and stop <= window.stop:
                return window
        start -= start % WINDOW_STEP
        stop = min((stop + WINDOW_STEP - 1) // WINDOW_STEP * WINDOW_STEP, self.size)
        window = map_window(start, stop, MAP_SHARED, self.file, 0)
        if window is None:
            self.recent_windows.clear()
            window = map_window(start, stop, MAP_SHARED, self.file, 0)
        if window is None:
            raise MemoryError(f"this process has no address space left for {size:,} bytes. Raise `ulimit -v`.")
        self.windows.add(window)
        self.recent_windows.append(window)
        return window

    def view(self, uint64_t address, uint64_t size):
        """Return a writable view of the range, which stays valid for as long as it lives."""
        if size == 0:
            return memoryview(bytearray())
        cdef Window window = self._window(address, size)
        cdef uint64_t offset = address - self.base - window.start
        return memoryview(window)[offset:offset + size]

    def pointer_to(self, uint64_t address, uint64_t size):
        """Return where the range lies in this process, for as long as this object lives.

        With `prefers_own_addresses` set before the first use, that is the address itself if nothing else lies there.
        """
        cdef Window window = self._window(address, size)
        if window is not self.whole:
            self.kept_windows.add(window)
        return <uintptr_t>window.data + (address - self.base - window.start)

    def address_of(self, uintptr_t pointer):
        """Return the simulated address of a pointer into this memory, or None for any other pointer."""
        cdef Window window
        for window in (self.whole,) if self.whole is not None else self.windows or ():
            if pointer - <uintptr_t>window.data < window.stop - window.start:
                return self.base + window.start + (pointer - <uintptr_t>window.data)
        return None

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
        self.used_bytes = max(self.used_bytes, address + size - self.base)

    def unmap(self, uint64_t address, uint64_t size):
        """Undo a `map`. Return whether that left a page unmapped."""
        return self._count(address, size, -1)

    def first_unmapped(self, address, size):
        """Return the lowest address of the range that is not mapped, or None."""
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
        cdef Window window = self._window(address, size)
        cdef uint64_t start = address - self.base - window.start
        cdef uint64_t stop = start + size
        cdef uint64_t first = (start + (1 << PAGE_SHIFT) - 1) >> PAGE_SHIFT << PAGE_SHIFT
        cdef uint64_t last = stop >> PAGE_SHIFT << PAGE_SHIFT
        if value == 0 and first < last and self._release_pages(window.data + first, last - first):
            memset(window.data + start, 0, first - start)
            memset(window.data + last, 0, stop - last)
        else:
            memset(window.data + start, value, size)

    cdef bint _release_pages(self, char *pages, uint64_t size) noexcept:
        """Give pages back to the system, so that they read as zeros. Return whether that worked."""
        if self.file >= 0:
            return madvise(pages, size, MADV_REMOVE) == 0
        return mmap(pages, size, PROT_READ | PROT_WRITE, SPARSE | MAP_FIXED, -1, 0) != MAP_FAILED


def bytes_address(bytes data not None):
    """Return where the object keeps its bytes."""
    return <uintptr_t>PyBytes_AS_STRING(data)


def host_accessible(uint64_t address, uint64_t size, bint write):
    """Return whether this process may read (or write) the range.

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
    """Return a view of raw host memory, which the caller knows to be there."""
    return PyMemoryView_FromMemory(<char *>address, size, PyBUF_WRITE if write else PyBUF_READ)
