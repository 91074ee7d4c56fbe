/* What launches.py does, through aclnn. With a second argument, each stream keeps one repeatable executor. */
#include <acl/acl.h>
#include <aclnnop/aclnn_add.h>
#include <stdlib.h>

enum { STREAMS = 8, ELEMENTS = 256, BYTES = 4 * ELEMENTS };

static aclTensor *new_tensor(void) {
    void *memory;
    int64_t shape = ELEMENTS;
    aclrtMalloc(&memory, BYTES, ACL_MEM_MALLOC_HUGE_FIRST);
    aclrtMemset(memory, BYTES, 0, BYTES);
    return aclCreateTensor(&shape, 1, ACL_FLOAT, NULL, 0, ACL_FORMAT_ND, &shape, 1, memory);
}

int main(int count, char **arguments) {
    int failures = aclInit(NULL) | aclrtSetDevice(0);
    bool is_repeatable = count > 2;
    aclrtStream streams[STREAMS];
    aclrtEvent events[STREAMS];
    aclOpExecutor *executors[STREAMS];
    aclTensor *sums[STREAMS], *one = new_tensor();
    aclScalar *alpha = aclCreateScalar(&(float){1}, ACL_FLOAT);
    uint64_t size;
    for (int i = 0; i < STREAMS; i++) {
        aclrtCreateStream(&streams[i]);
        aclrtCreateEvent(&events[i]);
        sums[i] = new_tensor();
        aclnnAddGetWorkspaceSize(sums[i], one, alpha, sums[i], &size, &executors[i]);
        aclSetAclOpExecutorRepeatable(executors[i]);
    }
    for (int round = 0; round < atoi(arguments[1]) / 400; round++) {
        for (int i = 0; i < STREAMS; i++) {
            for (int launch = 0; launch < 50; launch++) {
                if (!is_repeatable) aclnnAddGetWorkspaceSize(sums[i], one, alpha, sums[i], &size, &executors[i]);
                failures |= aclnnAdd(NULL, size, executors[i], streams[i]);
            }
            aclrtRecordEvent(events[i], streams[i]);
        }
        for (int i = 0; i < STREAMS; i++) aclrtStreamWaitEvent(streams[i], events[(i + STREAMS - 1) % STREAMS]);
    }
    return (failures | aclrtSynchronizeDevice()) != 0;
}
