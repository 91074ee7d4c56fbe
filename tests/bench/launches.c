/* What launches.py does, in C. It prints the seconds that its first call took. */
#include <acl/acl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { STREAMS = 8, BYTES = 1024 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static aclDataBuffer *new_buffer(void) {
    void *memory;
    aclrtMalloc(&memory, BYTES, ACL_MEM_MALLOC_HUGE_FIRST);
    aclrtMemset(memory, BYTES, 0, BYTES);
    return aclCreateDataBuffer(memory, BYTES);
}

int main(int count, char **arguments) {
    double start = now();
    int failures = aclInit(NULL);
    printf("%f\n", now() - start);
    aclrtSetDevice(0);
    aclrtStream streams[STREAMS];
    aclrtEvent events[STREAMS];
    aclTensorDesc *desc = aclCreateTensorDesc(ACL_FLOAT, 1, (int64_t[]){BYTES / 4}, ACL_FORMAT_ND), *descs[] = {desc, desc};
    aclDataBuffer *buffers[STREAMS][2], *one = new_buffer();
    for (int i = 0; i < STREAMS; i++) {
        aclrtCreateStream(&streams[i]);
        aclrtCreateEvent(&events[i]);
        buffers[i][0] = new_buffer();
        buffers[i][1] = one;
    }
    for (int round = 0; count > 1 && round < atoi(arguments[1]) / 400; round++) {
        for (int i = 0; i < STREAMS; i++) {
            for (int launch = 0; launch < 50; launch++)
                failures |= aclopExecuteV2("Add", 2, descs, buffers[i], 1, descs, buffers[i], NULL, streams[i]);
            aclrtRecordEvent(events[i], streams[i]);
        }
        for (int i = 0; i < STREAMS; i++) aclrtStreamWaitEvent(streams[i], events[(i + STREAMS - 1) % STREAMS]);
    }
    return (failures | aclrtSynchronizeDevice()) != 0;
}
