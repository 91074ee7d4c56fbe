// One bug for each first argument. A comment names each line that a finding must point to.
#include <fcntl.h>
#include <unistd.h>

#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "kit.h"

static aclrtStream one, two;
static char *buffer;
constexpr size_t SIZE = 16 * MIB;

static inline __attribute__((always_inline)) void clear(aclrtStream stream) {
    OK(aclrtMemsetAsync(buffer, SIZE, 0, SIZE, stream));  // inlined
}

static char *pinned() {
    void *pointer;
    OK(aclrtMallocHost(&pointer, SIZE));
    return static_cast<char *>(pointer);
}

int main(int, char **arguments) {
    std::string bug = arguments[1];
    OK(aclrtSetDevice(0));
    one = new_stream();
    two = new_stream();
    buffer = on_device(SIZE);
    clear(one);  // first clear
    if (bug == "race") {
        clear(two);  // second clear
    } else if (bug == "early-free") {
        std::unique_ptr<void, decltype(&aclrtFree)> owner(on_device(SIZE), aclrtFree);
        OK(aclrtMemsetAsync(owner.get(), SIZE, 0, SIZE, one));
    }  // destructor
    if (bug == "early-read" || bug == "early-write") {
        char *result = pinned();
        OK(aclrtMemcpyAsync(result, SIZE, buffer, SIZE, ACL_MEMCPY_DEVICE_TO_HOST, one));
        if (bug == "early-read") printf("%d\n", *static_cast<volatile char *>(result));  // early read
        else EXPECT(write(open("out.bin", O_WRONLY | O_CREAT, 0600), result, SIZE), SIZE);  // early write
        OK(aclrtSynchronizeStream(one));
        OK(aclrtFreeHost(result));
    } else if (bug == "dereference") {
        printf("%d\n", *static_cast<volatile char *>(buffer + 8));  // dereference
    } else if (bug == "no-context") {
        std::thread([] { EXPECT(aclrtSynchronizeDevice(), ACL_ERROR_RT_CONTEXT_NULL); }).join();
    } else if (bug == "abort") {
        abort();  // abort
    } else if (bug == "deadlock") {
        std::mutex first, second;
        std::lock_guard<std::mutex> held(first);
        std::thread other([&] {
            std::lock_guard<std::mutex> held(second);
            std::lock_guard<std::mutex> wanted(first);  // other waits
        });
        usleep(1000);
        std::lock_guard<std::mutex> wanted(second);  // main waits
        other.join();
    }
    OK(aclrtSynchronizeDevice());
    OK(aclrtFree(buffer));
    OK(aclrtDestroyStream(one));
    OK(aclrtDestroyStream(two));
}
