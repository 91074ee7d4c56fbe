/* Programs read files straight into pinned memory, and write them from it. The kernel answers a guarded page with
   an error and no signal, so the runtime hears of these calls first, and lifts the guard. */
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include "library.h"

static void announce(const void *buffer, size_t size, bool is_filled) {
    if (guards_memory() && is_program()) hook_transfers(buffer, size, is_filled);
}

#define TRANSFER(result, name, parameters, arguments, size, is_filled) \
    EXPORTED result name parameters {                                  \
        announce(buffer, size, is_filled);                             \
        return REAL(name) arguments;                                   \
    }

TRANSFER(ssize_t, read, (int file, void *buffer, size_t size), (file, buffer, size), size, true)
TRANSFER(ssize_t, write, (int file, const void *buffer, size_t size), (file, buffer, size), size, false)
TRANSFER(ssize_t, pread, (int file, void *buffer, size_t size, off_t at), (file, buffer, size, at), size, true)
TRANSFER(ssize_t, pwrite, (int file, const void *buffer, size_t size, off_t at), (file, buffer, size, at), size, false)
TRANSFER(ssize_t, recv, (int file, void *buffer, size_t size, int flags), (file, buffer, size, flags), size, true)
TRANSFER(ssize_t, send, (int file, const void *buffer, size_t size, int flags), (file, buffer, size, flags), size, false)
TRANSFER(size_t, fread, (void *buffer, size_t size, size_t count, FILE *file), (buffer, size, count, file),
         size * count, true)
TRANSFER(size_t, fwrite, (const void *buffer, size_t size, size_t count, FILE *file), (buffer, size, count, file),
         size * count, false)

/* This is how an ofstream writes a large block. */
EXPORTED ssize_t writev(int file, const struct iovec *parts, int count) {
    for (int i = 0; i < count; i++) announce(parts[i].iov_base, parts[i].iov_len, false);
    return REAL(writev)(file, parts, count);
}
