// The runtime's features that only C has, each used correctly and checked by the values that come out.
#include <pthread.h>

#include <vector>

#include "kit.h"

static aclrtStream one, two;

static aclrtDrvMemHandle new_physical() {
    aclrtPhysicalMemProp properties = {};
    properties.memAttr = ACL_HBM_MEM_HUGE;
    properties.location.type = ACL_MEM_LOCATION_TYPE_DEVICE;
    size_t granularity;
    OK(aclrtMemGetAllocationGranularity(&properties, ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM, &granularity));
    EXPECT(granularity, 2 * MIB);
    aclrtDrvMemHandle handle;
    EXPECT(aclrtMallocPhysical(&handle, 1, &properties, 0), ACL_ERROR_RT_PARAM_INVALID);
    OK(aclrtMallocPhysical(&handle, granularity, &properties, 0));
    return handle;
}

static void virtual_memory() {
    void *reserved;
    OK(aclrtReserveMemAddress(&reserved, 32ULL << 30, 0, nullptr, 1));
    char *base = static_cast<char *>(reserved);
    aclrtDrvMemHandle first = new_physical(), second = new_physical();
    OK(aclrtMapMem(base, 2 * MIB, 0, first, 0));
    OK(aclrtMapMem(base + 2 * MIB, 2 * MIB, 0, second, 0));
    EXPECT(aclrtMapMem(base, 2 * MIB, 0, second, 0), ACL_ERROR_RT_PARAM_INVALID);
    aclrtMemAccessDesc rights = {};
    rights.flags = ACL_RT_MEM_ACCESS_FLAGS_READWRITE;
    OK(aclrtMemSetAccess(base, 4 * MIB, &rights, 1));
    OK(aclrtMemset(base, 4 * MIB, 1, 4 * MIB));  // One operand spans both mappings.
    put(base + 2 * MIB, 42);

    OK(aclrtMapMem(base + 8 * MIB, 2 * MIB, 0, second, 0));  // A second mapping shows the same bytes.
    EXPECT(get<int>(base + 8 * MIB), 42);
    OK(aclrtUnmapMem(base + 8 * MIB));

    OK(aclrtUnmapMem(base));  // The bytes go with the memory, not with the addresses.
    OK(aclrtUnmapMem(base + 2 * MIB));
    OK(aclrtMapMem(base, 2 * MIB, 0, second, 0));
    OK(aclrtMapMem(base + 2 * MIB, 2 * MIB, 0, first, 0));
    EXPECT(get<int>(base), 42);
    EXPECT(get<int>(base + 2 * MIB), 0x01010101);

    OK(aclrtUnmapMem(base));
    OK(aclrtUnmapMem(base + 2 * MIB));
    OK(aclrtFreePhysical(first));
    OK(aclrtFreePhysical(second));
    OK(aclrtReleaseMemAddress(base));
}

static void words() {
    char *word = holding<uint64_t>(0), *data = holding(0), *copy = holding(0);
    OK(aclrtValueWait(word, 5, ACL_STREAM_WAIT_VALUE_GEQ, one));
    OK(aclrtMemcpyAsync(copy, 4, data, 4, ACL_MEMCPY_DEVICE_TO_DEVICE, one));
    OK(aclrtValueWrite(word, 4, 0, two));
    OK(aclrtSynchronizeStream(two));
    aclrtStreamStatus status;
    OK(aclrtStreamQuery(one, &status));
    EXPECT(status, ACL_STREAM_STATUS_NOT_READY);
    OK(aclrtMemsetAsync(data, 4, 2, 4, two));
    OK(aclrtValueWrite(word, 6, 0, two));
    OK(aclrtSynchronizeStream(one));
    EXPECT(get<int>(copy), 0x02020202);
    EXPECT(get<uint64_t>(word), 6);
    for (char *buffer : {word, data, copy}) OK(aclrtFree(buffer));
}

static void add(char *sum, char *term, aclrtStream stream) {
    OK(aclrtReduceAsync(sum, term, 4, ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM, ACL_INT32, stream, nullptr));
}

static void host_memory() {
    char *term = holding(5);
    void *managed, *mapped;
    OK(aclrtMemAllocManaged(&managed, 4, ACL_RT_MEM_ATTACH_GLOBAL));
    *static_cast<int *>(managed) = 1;
    add(static_cast<char *>(managed), term, one);
    OK(aclrtSynchronizeStream(one));
    EXPECT(*static_cast<int *>(managed), 6);
    OK(aclrtFree(managed));

    int *own = static_cast<int *>(aligned_alloc(4096, 4096));
    *own = 2;
    EXPECT(aclrtHostGetDevicePointer(own, &mapped, 0), ACL_ERROR_RT_HOST_MEMORY_NOT_REGISTERED);
    OK(aclrtHostRegisterV2(own, 4096, ACL_HOST_REG_MAPPED));
    OK(aclrtHostGetDevicePointer(own, &mapped, 0));
    add(static_cast<char *>(mapped), term, one);
    OK(aclrtSynchronizeStream(one));
    EXPECT(*own, 7);
    OK(aclrtHostUnregister(own));

    aclrtPtrAttributes attributes;
    OK(aclrtPointerGetAttributes(term, &attributes));
    EXPECT(attributes.location.type, ACL_MEM_LOCATION_TYPE_DEVICE);
    OK(aclrtPointerGetAttributes(own, &attributes));
    EXPECT(attributes.location.type, ACL_MEM_LOCATION_TYPE_UNREGISTERED);
    free(own);
    OK(aclrtFree(term));
}

static void stream_pool() {
    aclrtMemPoolProps properties = {};
    aclrtMemPool pool;
    void *first, *second;
    OK(aclrtMemPoolCreate(&pool, &properties));
    OK(aclrtMemPoolMallocAsync(&first, MIB, pool, one));
    OK(aclrtMemsetAsync(first, MIB, 0, MIB, one));
    OK(aclrtMemPoolFreeAsync(first, one));
    OK(aclrtMemPoolMallocAsync(&second, MIB, pool, one));
    TRUE(first == second);
    OK(aclrtMemPoolFreeAsync(second, one));
    OK(aclrtSynchronizeStream(one));
    OK(aclrtMemPoolDestroy(pool));
}

static void host_functions() {
    static int *pinned, seen;
    static pthread_t runner;
    char *value = holding(9);
    OK(aclrtMallocHost(reinterpret_cast<void **>(&pinned), 4));
    OK(aclrtMemcpyAsync(pinned, 4, value, 4, ACL_MEMCPY_DEVICE_TO_HOST, one));
    OK(aclrtLaunchHostFunc(one, [](void *more) { seen = *pinned += *static_cast<int *>(more), runner = pthread_self(); }, &(seen = 1)));
    OK(aclrtMemcpyAsync(value, 4, pinned, 4, ACL_MEMCPY_HOST_TO_DEVICE, one));
    OK(aclrtSynchronizeStream(one));
    EXPECT(seen, 10);
    EXPECT(get<int>(value), 10);
    TRUE(runner != pthread_self());
    OK(aclrtFreeHost(pinned));
    OK(aclrtFree(value));

    std::vector<int> states;
    auto note = [](aclrtStream stream, aclrtStreamState state, void *log) {
        int32_t id;
        OK(aclrtStreamGetId(stream, &id));
        static_cast<std::vector<int> *>(log)->push_back(state);
    };
    OK(aclrtRegStreamStateCallback("log", note, &states));
    OK(aclrtDestroyStream(new_stream()));
    OK(aclrtRegStreamStateCallback("log", nullptr, nullptr));
    TRUE((states == std::vector<int>{ACL_RT_STREAM_STATE_CREATE_POST, ACL_RT_STREAM_STATE_DESTROY_PRE}));
}

// The graph waits for an external event, so that its task can be replaced after its run has been queued.
static void updated_graph() {
    char *sum = holding(0), *small = holding(1), *large = holding(100);
    aclrtEvent updated;
    aclrtTaskGrp group;
    aclmdlRI graph;
    OK(aclrtCreateEventWithFlag(&updated, ACL_EVENT_EXTERNAL));
    OK(aclmdlRICaptureBegin(one, ACL_MODEL_RI_CAPTURE_MODE_GLOBAL));
    add(sum, small, one);
    OK(aclrtStreamWaitEvent(one, updated));
    OK(aclrtResetEvent(updated, one));
    OK(aclmdlRICaptureTaskGrpBegin(one));
    add(sum, small, one);
    OK(aclmdlRICaptureTaskGrpEnd(one, &group));
    OK(aclmdlRICaptureEnd(one, &graph));
    OK(aclmdlRIDebugJsonPrint(graph, "graph.json", 0));
    for (int run = 0; run < 2; run++) {
        OK(aclmdlRIExecuteAsync(graph, one));
        OK(aclmdlRICaptureTaskUpdateBegin(two, group));
        if (run == 1) add(sum, large, two);
        OK(aclmdlRICaptureTaskUpdateEnd(two));
        OK(aclrtRecordEvent(updated, two));
        OK(aclrtSynchronizeStream(one));
        EXPECT(get<int>(sum), run == 0 ? 2 : 103);
    }
    OK(aclmdlRIDestroy(graph));
    OK(aclrtDestroyEvent(updated));
    for (char *buffer : {sum, small, large}) OK(aclrtFree(buffer));
}

// A loop that counts to a limit in memory, and then a jump by an index in memory.
static void built_graph() {
    char *count = holding(0), *step = holding(1), *limit = holding(5), *index = holding(1), *result = holding(0);
    aclrtStream head = new_stream(ACL_STREAM_PERSISTENT), loop = new_stream(ACL_STREAM_PERSISTENT);
    aclrtLabel labels[2];
    aclrtLabelList list;
    aclmdlRI graph;
    OK(aclmdlRIBuildBegin(&graph, 0));
    EXPECT(aclmdlRIBindStream(graph, one, ACL_MODEL_STREAM_FLAG_HEAD), ACL_ERROR_RT_STREAM_MODEL);
    OK(aclmdlRIBindStream(graph, head, ACL_MODEL_STREAM_FLAG_HEAD));
    OK(aclmdlRIBindStream(graph, loop, ACL_MODEL_STREAM_FLAG_DEFAULT));
    for (aclrtLabel &label : labels) OK(aclrtCreateLabel(&label));
    OK(aclrtCreateLabelList(labels, 2, &list));
    OK(aclrtMemsetAsync(count, 4, 0, 4, head));
    OK(aclrtActiveStream(loop, head));
    add(count, step, loop);
    OK(aclrtSwitchStream(count, ACL_RT_LESS, limit, ACL_RT_SWITCH_INT32, loop, nullptr, loop));
    OK(aclrtSwitchLabelByIndex(index, 2, list, loop));
    OK(aclrtSetLabel(labels[0], loop));
    add(result, count, loop);
    OK(aclrtSetLabel(labels[1], loop));
    add(result, count, loop);
    OK(aclmdlRIEndTask(graph, loop));
    OK(aclmdlRIBuildEnd(graph, nullptr));

    OK(aclmdlRIExecuteAsync(graph, one));
    OK(aclrtSynchronizeStream(one));
    EXPECT(get<int>(result), 5);
    put(index, 0);
    put(limit, 3);
    OK(aclmdlRIExecute(graph, -1));
    EXPECT(get<int>(result), 5 + 3 + 3);

    for (aclrtStream stream : {head, loop}) OK(aclmdlRIUnbindStream(graph, stream));
    for (aclrtStream stream : {head, loop}) OK(aclrtDestroyStream(stream));
    OK(aclmdlRIDestroy(graph));
    OK(aclrtDestroyLabelList(list));
    for (char *buffer : {count, step, limit, index, result}) OK(aclrtFree(buffer));
}

int main() {
    OK(aclrtSetDevice(0));
    one = new_stream();
    two = new_stream();
    virtual_memory();
    words();
    stream_pool();
    host_functions();
    updated_graph();
    built_graph();
    host_memory();
    OK(aclrtDestroyStream(one));
    OK(aclrtDestroyStream(two));
    OK(aclrtResetDevice(0));
    puts("done");
}
