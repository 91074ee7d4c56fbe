/* The interface of an operator library for npudbg. Build one with: cc -shared -fPIC -I FOLDER kernels.c */
#ifndef NPUDBG_KERNEL_H
#define NPUDBG_KERNEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NPUDBG_ABI 1

/* Dense, in row-major order. `dtype` is AscendCL's number: 0 float32, 1 float16, 3 int32, 9 int64 and so on. */
typedef struct {
    void *data;
    const int64_t *shape;
    int64_t elements;
    int32_t rank, dtype;
} npudbg_tensor;

/* A list comes as one entry for each item, all of the same name. `text` is NULL for a number. */
typedef struct {
    const char *name, *text;
    double number;
} npudbg_attr;

/* Valid only until the kernel returns. The outputs start with what their memory held. */
typedef struct {
    const npudbg_tensor *inputs, *outputs;
    const npudbg_attr *attrs;
    int32_t attr_count;
    char message[256];
} npudbg_call;

/* `run` returns 0. Any other value is a device fault, which `message` explains. */
typedef struct {
    const char *name;
    int32_t inputs, outputs;
    int32_t (*run)(npudbg_call *call);
} npudbg_kernel;

/* The two entry points. The first returns NPUDBG_ABI, and the second an array that ends with a NULL name. */
int32_t npudbg_abi(void);
const npudbg_kernel *npudbg_kernels(void);

#ifdef __cplusplus
}
#endif

#endif
