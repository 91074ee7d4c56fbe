// The host's side of the tests' Ascend C programs.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "acl/acl.h"
#include "kernel_operator.h"

using namespace AscendC;

struct Host {
    aclrtStream stream;
    void *buffers[64];
    int count = 0;

    Host() {
        aclInit(nullptr);
        aclrtSetDevice(0);
        aclrtCreateStream(&stream);
    }
    ~Host() {
        while (count) aclrtFree(buffers[--count]);
        aclrtDestroyStream(stream);
        aclrtResetDevice(0);
        aclFinalize();
    }
    uint8_t *zeros(size_t size) {
        aclrtMalloc(&buffers[count], size, ACL_MEM_MALLOC_HUGE_FIRST);
        aclrtMemset(buffers[count], size, 0, size);
        return (uint8_t *)buffers[count++];
    }
    uint8_t *upload(const void *data, size_t size) {
        uint8_t *buffer = zeros(size);
        aclrtMemcpy(buffer, size, data, size, ACL_MEMCPY_HOST_TO_DEVICE);
        return buffer;
    }
    uint8_t *load(const char *path) {
        static char data[1 << 20];
        FILE *file = fopen(path, "rb");
        return upload(data, fread(data, 1, sizeof data, file));
    }
    // Return the code of the stream's work.
    int download(void *data, const void *buffer, size_t size) {
        int code = aclrtSynchronizeStream(stream);
        aclrtMemcpy(data, size, buffer, size, ACL_MEMCPY_DEVICE_TO_HOST);
        return code;
    }
    int save(const char *path, const void *buffer, size_t size) {
        void *data = malloc(size);
        int code = download(data, buffer, size);
        FILE *file = fopen(path, "wb");
        fwrite(data, 1, size, file);
        return fclose(file) || code;
    }
};
