// One stream uploads batches into two buffers in turn, and another adds them up. It prints the right sum, by luck.
#include <acl/acl.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define CHECK(call)                                                        \
    if (aclError code = (call)) {                                          \
        std::printf("%s gave %d: %s\n", #call, code, aclGetRecentErrMsg()); \
        std::exit(1);                                                      \
    }

constexpr int BATCHES = 4;
constexpr int64_t LENGTH = 1 << 18;
constexpr size_t BYTES = LENGTH * sizeof(float);

// A vector of floats on the device.
struct Vector {
    void *memory;
    aclTensorDesc *desc = aclCreateTensorDesc(ACL_FLOAT, 1, &LENGTH, ACL_FORMAT_ND);
    aclDataBuffer *buffer;

    Vector() {
        CHECK(aclrtMalloc(&memory, BYTES, ACL_MEM_MALLOC_HUGE_FIRST));
        buffer = aclCreateDataBuffer(memory, BYTES);
    }

    ~Vector() {
        aclDestroyTensorDesc(desc);
        CHECK(aclDestroyDataBuffer(buffer));
        CHECK(aclrtFree(memory));
    }

    void add(Vector &other, aclrtStream stream) {
        aclTensorDesc *descs[] = {desc, other.desc};
        aclDataBuffer *buffers[] = {buffer, other.buffer};
        CHECK(aclopExecuteV2("Add", 2, descs, buffers, 1, &desc, &buffer, nullptr, stream));
    }
};

float sum_of_batches(const float *batches, aclrtStream upload, aclrtStream compute, bool is_fixed) {
    Vector sum, slots[2];
    aclrtEvent uploaded, added[2];
    for (aclrtEvent *event : {&uploaded, &added[0], &added[1]}) CHECK(aclrtCreateEventExWithFlag(event, ACL_EVENT_SYNC));
    CHECK(aclrtMemset(sum.memory, BYTES, 0, BYTES));

    for (int batch = 0; batch < BATCHES; batch++) {
        Vector &slot = slots[batch % 2];
        if (is_fixed) CHECK(aclrtStreamWaitEvent(upload, added[batch % 2]));  // The bug is to leave this out.
        CHECK(aclrtMemcpyAsync(slot.memory, BYTES, batches + batch * LENGTH, BYTES, ACL_MEMCPY_HOST_TO_DEVICE, upload));
        CHECK(aclrtRecordEvent(uploaded, upload));
        CHECK(aclrtStreamWaitEvent(compute, uploaded));
        sum.add(slot, compute);
        CHECK(aclrtRecordEvent(added[batch % 2], compute));
    }

    float first;
    CHECK(aclrtSynchronizeStream(compute));
    CHECK(aclrtMemcpy(&first, sizeof first, sum.memory, sizeof first, ACL_MEMCPY_DEVICE_TO_HOST));
    for (aclrtEvent event : {uploaded, added[0], added[1]}) CHECK(aclrtDestroyEvent(event));
    return first;
}

int main(int count, char **arguments) {
    aclrtStream upload, compute;
    float *batches;
    CHECK(aclInit(nullptr));
    CHECK(aclrtSetDevice(0));
    CHECK(aclrtCreateStream(&upload));
    CHECK(aclrtCreateStream(&compute));
    CHECK(aclrtMallocHost(reinterpret_cast<void **>(&batches), BATCHES * BYTES));
    for (int batch = 0; batch < BATCHES; batch++) std::fill_n(batches + batch * LENGTH, LENGTH, batch + 1.0f);

    bool is_fixed = count > 1 && std::strcmp(arguments[1], "--fixed") == 0;
    std::printf("1 + 2 + 3 + 4 = %g\n", sum_of_batches(batches, upload, compute, is_fixed));

    CHECK(aclrtFreeHost(batches));
    CHECK(aclrtDestroyStream(upload));
    CHECK(aclrtDestroyStream(compute));
    CHECK(aclrtResetDevice(0));
    CHECK(aclFinalize());
}
