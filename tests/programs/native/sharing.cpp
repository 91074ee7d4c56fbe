// A parent shares memory, physical memory, an event and a notify with its child, and each orders what it should.
#include <sys/wait.h>
#include <unistd.h>

#include "kit.h"

struct Keys {
    char memory[65], notify[65];
    uint64_t physical;
    aclrtIpcEventHandle event;
};

template <typename T> void tell(int channel, const T &value) { EXPECT(write(channel, &value, sizeof value), sizeof value); }

template <typename T> T hear(int channel) {
    T value;
    EXPECT(read(channel, &value, sizeof value), sizeof value);
    return value;
}

static void *mapped(aclrtDrvMemHandle physical) {
    void *address;
    OK(aclrtReserveMemAddress(&address, 2 * MIB, 0, nullptr, 0));
    OK(aclrtMapMem(address, 2 * MIB, 0, physical, 0));
    return address;
}

static void let_go(void *address, aclrtDrvMemHandle physical, aclrtEvent event, aclrtNotify notify) {
    OK(aclrtUnmapMem(address));
    OK(aclrtReleaseMemAddress(address));
    OK(aclrtFreePhysical(physical));
    OK(aclrtDestroyEvent(event));
    OK(aclrtDestroyNotify(notify));
}

static void child(int from_parent, int to_parent) {
    int32_t pid;
    void *memory;
    aclrtDrvMemHandle physical;
    aclrtEvent filled;
    aclrtNotify copied;
    OK(aclrtSetDevice(0));
    OK(aclrtDeviceGetBareTgid(&pid));
    tell(to_parent, pid);
    Keys keys = hear<Keys>(from_parent);
    OK(aclrtIpcMemImportByKey(&memory, keys.memory, 0));
    OK(aclrtMemImportFromShareableHandle(keys.physical, 0, &physical));
    OK(aclrtIpcOpenEventHandle(keys.event, &filled));
    OK(aclrtNotifyImportByKey(&copied, keys.notify, 0));
    void *address = mapped(physical);
    OK(aclrtStreamWaitEvent(nullptr, filled));
    OK(aclrtMemcpyAsync(address, MIB, memory, MIB, ACL_MEMCPY_DEVICE_TO_DEVICE, nullptr));
    OK(aclrtRecordNotify(copied, nullptr));
    OK(aclrtSynchronizeStream(nullptr));
    OK(aclrtIpcMemClose(keys.memory));
    let_go(address, physical, filled, copied);
}

int main() {
    int down[2], up[2], status;
    OK(pipe(down) || pipe(up));
    if (fork() == 0) return child(down[0], up[1]), 0;
    Keys keys;
    aclrtPhysicalMemProp properties = {};
    properties.location.type = ACL_MEM_LOCATION_TYPE_DEVICE;
    aclrtDrvMemHandle physical;
    aclrtEvent filled;
    aclrtNotify copied;
    OK(aclrtSetDevice(0));
    int32_t pid = hear<int32_t>(up[0]);
    char *memory = on_device(MIB);
    OK(aclrtMallocPhysical(&physical, 2 * MIB, &properties, 0));
    void *address = mapped(physical);
    OK(aclrtCreateEventExWithFlag(&filled, ACL_EVENT_IPC));
    OK(aclrtCreateNotify(&copied, 0));
    OK(aclrtIpcMemGetExportKey(memory, MIB, keys.memory, sizeof keys.memory, 0));
    OK(aclrtIpcMemSetImportPid(keys.memory, &pid, 1));
    OK(aclrtMemExportToShareableHandle(physical, ACL_MEM_HANDLE_TYPE_NONE, 0, &keys.physical));
    OK(aclrtMemSetPidToShareableHandle(keys.physical, &pid, 1));
    OK(aclrtIpcGetEventHandle(filled, &keys.event));
    OK(aclrtNotifyGetExportKey(copied, keys.notify, sizeof keys.notify, 0));
    OK(aclrtNotifySetImportPid(copied, &pid, 1));
    OK(aclrtMemsetAsync(memory, MIB, 7, MIB, nullptr));
    OK(aclrtRecordEvent(filled, nullptr));
    tell(down[1], keys);
    OK(aclrtWaitAndResetNotify(copied, nullptr, 0));
    OK(aclrtSynchronizeStream(nullptr));
    EXPECT(get<char>(address), 7);
    wait(&status);
    OK(status);
    OK(aclrtIpcMemClose(keys.memory));
    OK(aclrtFree(memory));
    let_go(address, physical, filled, copied);
    puts("done");
}
