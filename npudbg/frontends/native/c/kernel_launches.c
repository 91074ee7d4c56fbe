/* Launching a kernel. Host code first calls it like a function, which only stashes its arguments, and then fires it. */
#include <stdio.h>
#include <stdlib.h>

#include "acl/acl.h"
#include "kernel.h"

enum { MOST_SHARED = 1024 };

uint64_t npudbg_tiling_key;
int npudbg_kernel_mode;

static __thread const npudbg_kernel *stashed;
static __thread void (*stashed_body)(void);
static __thread char *stashed_arguments;

/* The memory from GmAlloc, which the host and kernels share. */
static struct {
    char *host, *device;
    size_t size;
} shared[MOST_SHARED];
static int shared_count;

void npudbg_stash(const npudbg_kernel *kernel, void (*body)(void), const void *arguments) {
    stashed = kernel;
    stashed_body = body;
    stashed_arguments = realloc(stashed_arguments, kernel->argument_bytes + 1);
    if (!stashed_arguments) abort();
    memcpy(stashed_arguments, arguments, kernel->argument_bytes);
}

const npudbg_kernel *npudbg_stashed(void (**body)(void)) {
    const npudbg_kernel *kernel = stashed;
    *body = stashed_body;
    stashed = NULL;
    return kernel;
}

static uint32_t launch(uint32_t blocks, void *stream, int cores, uint64_t tiling_key) {
    void (*body)(void);
    const npudbg_kernel *kernel = npudbg_stashed(&body);
    return aclrtLaunchAscendC(kernel, (void *)body, stashed_arguments, blocks, stream, cores, tiling_key);
}

uint32_t npudbg_fire(uint32_t blocks, void *stream) { return launch(blocks, stream, NPUDBG_CORES_UNNAMED, 0); }

void *npudbg_shared_malloc(size_t size) {
    if (shared_count == MOST_SHARED) return NULL;
    shared[shared_count].size = size;
    return shared[shared_count++].host = calloc(size + 1, 1);
}

void npudbg_shared_free(void *pointer) {
    for (int at = 0; at < shared_count; at++)
        if (shared[at].host == pointer) shared[at] = shared[--shared_count];
    free(pointer);
}

/* Run the stashed kernel to its end on copies of the shared memory, and bring those back. */
void npudbg_fire_on_shared(uint32_t blocks) {
    if (aclrtSetDevice(0)) return;
    for (int at = 0; at < shared_count; at++) {
        shared[at].device = NULL;
        if (shared[at].size == 0 ||
            aclrtMalloc((void **)&shared[at].device, shared[at].size, ACL_MEM_MALLOC_HUGE_FIRST))
            continue;
        aclrtMemcpy(shared[at].device, shared[at].size, shared[at].host, shared[at].size, ACL_MEMCPY_HOST_TO_DEVICE);
    }
    for (size_t offset = 0; offset + sizeof(char *) <= stashed->argument_bytes; offset += sizeof(char *)) {
        char **word = (char **)(stashed_arguments + offset);
        for (int at = 0; at < shared_count; at++) {
            if ((uintptr_t)(*word - shared[at].host) >= shared[at].size) continue;
            *word = shared[at].device + (*word - shared[at].host);
            break;
        }
    }
    if (launch(blocks, NULL, npudbg_kernel_mode, npudbg_tiling_key) || aclrtSynchronizeStream(NULL))
        fprintf(stderr, "npudbg: %s", aclGetRecentErrMsg());
    for (int at = 0; at < shared_count; at++) {
        if (!shared[at].device) continue;
        aclrtMemcpy(shared[at].host, shared[at].size, shared[at].device, shared[at].size, ACL_MEMCPY_DEVICE_TO_HOST);
        aclrtFree(shared[at].device);
    }
    aclrtResetDevice(0);
}
