/* Ends the program with status 3, and says why, if a call gives something else than expected. */
#include <acl/acl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(call, wanted)                                                                      \
    do {                                                                                          \
        long long got_ = (long long)(call);                                                       \
        if (got_ != (long long)(wanted)) {                                                        \
            const char *why_ = aclGetRecentErrMsg();                                              \
            fprintf(stderr, "line %d: %s gave %lld. %s\n", __LINE__, #call, got_, why_ ? why_ : ""); \
            exit(3);                                                                              \
        }                                                                                         \
    } while (0)
#define OK(call) EXPECT(call, 0)
#define TRUE(condition) EXPECT(!!(condition), 1)
