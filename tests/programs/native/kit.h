// Small helpers for the C++ programs of the tests.
#include "expect.h"

constexpr size_t MIB = 1 << 20;

inline aclrtStream new_stream(uint32_t flags = 0) {
    aclrtStream stream;
    OK(aclrtCreateStreamWithConfig(&stream, 0, flags));
    return stream;
}

inline char *on_device(size_t size) {
    void *pointer;
    OK(aclrtMalloc(&pointer, size, ACL_MEM_MALLOC_HUGE_FIRST));
    return static_cast<char *>(pointer);
}

template <typename T> void put(void *pointer, T value) {
    OK(aclrtMemcpy(pointer, sizeof value, &value, sizeof value, ACL_MEMCPY_HOST_TO_DEVICE));
}

template <typename T> T get(const void *pointer) {
    T value;
    OK(aclrtMemcpy(&value, sizeof value, pointer, sizeof value, ACL_MEMCPY_DEVICE_TO_HOST));
    return value;
}

template <typename T> char *holding(T value) {
    char *pointer = on_device(sizeof value);
    put(pointer, value);
    return pointer;
}
