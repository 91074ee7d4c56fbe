/* Two programs that a script starts. The "waiter" exports a notify through a file, and the other comes late. */
#include <unistd.h>

#include "expect.h"

int main(int count, char **arguments) {
    char key[65];
    aclrtNotify notify;
    FILE *file;
    OK(aclrtSetDevice(0));
    if (count > 1 && strcmp(arguments[1], "waiter") == 0) {
        OK(aclrtCreateNotify(&notify, ACL_NOTIFY_DEFAULT));
        OK(aclrtNotifyGetExportKey(notify, key, sizeof key, ACL_RT_NOTIFY_EXPORT_FLAG_DISABLE_PID_VALIDATION));
        file = fopen("key.part", "w");
        fputs(key, file);
        fclose(file);
        OK(rename("key.part", "key"));
        OK(aclrtWaitAndResetNotify(notify, NULL, 0));
        OK(aclrtSynchronizeStream(NULL));
        puts("notified");
    } else {
        while (!(file = fopen("key", "r"))) usleep(10000);
        TRUE(fgets(key, sizeof key, file));
        usleep(100000);
        OK(aclrtNotifyImportByKey(&notify, key, ACL_RT_NOTIFY_IMPORT_FLAG_DEFAULT));
        OK(aclrtRecordNotify(notify, NULL));
        OK(aclrtSynchronizeStream(NULL));
    }
    return aclrtDestroyNotify(notify);
}
