/* Two programs that a script starts take turns on shared memory. They poll for files, as the vendor's samples do. */
#include <unistd.h>

#include "expect.h"

static void tell(const char *name, const char *text) {
    FILE *file = fopen("part", "w");
    fputs(text, file);
    fclose(file);
    OK(rename("part", name));
}

static void hear(const char *name, char *text) {
    FILE *file;
    while (!(file = fopen(name, "r"))) usleep(10000);
    TRUE(fgets(text, 65, file));
    fclose(file);
}

static void replace(void *memory, char expected, char value) {
    char found;
    OK(aclrtMemcpy(&found, 1, memory, 1, ACL_MEMCPY_DEVICE_TO_HOST));
    EXPECT(found, expected);
    OK(aclrtMemsetAsync(memory, 64, value, 64, NULL));
    OK(aclrtSynchronizeStream(NULL));
}

int main(int count, char **arguments) {
    char key[65], word[65];
    void *memory;
    OK(aclrtSetDevice(0));
    if (count > 1 && strcmp(arguments[1], "owner") == 0) {
        OK(aclrtMalloc(&memory, 64, ACL_MEM_MALLOC_HUGE_FIRST));
        OK(aclrtIpcMemGetExportKey(memory, 64, key, sizeof key, ACL_RT_IPC_MEM_EXPORT_FLAG_DISABLE_PID_VALIDATION));
        OK(aclrtMemset(memory, 64, 1, 64));
        tell("key", key);
        hear("changed", word);
        replace(memory, 2, 3);
        OK(aclrtIpcMemClose(key));
        OK(aclrtFree(memory));
        puts("done");
    } else {
        hear("key", key);
        OK(aclrtIpcMemImportByKey(&memory, key, ACL_RT_IPC_MEM_IMPORT_FLAG_DEFAULT));
        replace(memory, 1, 2);
        tell("changed", "yes");
        OK(aclrtIpcMemClose(key));
    }
    return aclrtResetDeviceForce(0);
}
