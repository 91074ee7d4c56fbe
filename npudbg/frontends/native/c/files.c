/* Programs read files straight into pinned memory, and write them from it. The kernel answers a guarded page with
   an error and no signal, so the runtime hears of these calls first, and lifts the guard.

   Processes that share device memory take turns through files and pipes, so the runtime hears of those too. */
#undef _FORTIFY_SOURCE
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "library.h"

static void announce(const void *buffer, size_t size, bool is_filled) {
    if (guards_memory() && is_program()) hook_transfers(buffer, size, is_filled);
}

static void may_have_heard(void) {
    if (switches.shares_memory && is_program()) hook_hears();
}

#define TRANSFER(result, name, parameters, arguments, size, is_filled) \
    EXPORTED result name parameters {                                  \
        announce(buffer, size, is_filled);                             \
        result given = REAL(name) arguments;                           \
        if (is_filled) may_have_heard();                               \
        return given;                                                  \
    }

#define LOOK(result, name, parameters, arguments) \
    EXPORTED result name parameters {             \
        result given = REAL(name) arguments;      \
        may_have_heard();                         \
        return given;                             \
    }

LOOK(FILE *, fopen, (const char *path, const char *mode), (path, mode))
LOOK(FILE *, fopen64, (const char *path, const char *mode), (path, mode))
LOOK(int, access, (const char *path, int mode), (path, mode))
LOOK(pid_t, wait, (int *status), (status))
LOOK(pid_t, waitpid, (pid_t child, int *status, int options), (child, status, options))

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
