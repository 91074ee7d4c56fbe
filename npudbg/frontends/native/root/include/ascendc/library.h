/* What Ascend C's calls ask of npudbg's library. A kernel runs on the host's processor, and lists its instructions. */
#ifndef NPUDBG_ASCENDC_LIBRARY_H
#define NPUDBG_ASCENDC_LIBRARY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "launching.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { NPUDBG_MOST_AXES = 5, NPUDBG_BY_MEMORIES = -1 };

/* What stands in an operand's `buffer` if it is not on the chip. */
enum { NPUDBG_INTEGER = -1, NPUDBG_REAL = -2, NPUDBG_GLOBAL = -4, NPUDBG_NO_BUFFER = -5 };

typedef struct npudbg_site {
    const char *file, *function, *call;
    int line;
} npudbg_site;

/* A number, or a view of memory. Offsets and strides count bytes. */
typedef struct npudbg_operand {
    int32_t buffer, dtype, rank;
    bool
        is_masked; /* Its last axis is the lanes of a repeat that `mask` enables, and has the stride of their blocks. */
    int64_t offset; /* Within its buffer, or the address in global memory, or the number's bits. */
    int64_t base;   /* The address from which a global tensor was derived. It tells which allocation is meant. */
    int64_t shape[NPUDBG_MOST_AXES], strides[NPUDBG_MOST_AXES];
    uint64_t mask[2];
} npudbg_operand;

/* The registers of the core that runs the present block. */
typedef struct npudbg_core {
    int64_t block, blocks, lane, lanes;
    uint64_t tiling_key, mask[2], compared[2], quantiser, pad_value;
    int64_t nd_count, nd_source_stride, nd_target_stride;
    int32_t atomic_op; /* The operation with which copies combine, or 0. */
    bool is_cube, is_vector, counts_mask;
    double reduced;
    void *pipe, *workspace;
} npudbg_core;

typedef struct npudbg_printed {
    char kind; /* i for an integer, f for a real, s for a pointer that may be a text. */
    int64_t integer;
    double real;
} npudbg_printed;

extern int64_t npudbg_block_index, npudbg_block_count;

bool npudbg_is_in_kernel(void);
npudbg_core *npudbg_this_core(void);
void npudbg_declare_cores(int kind);
bool npudbg_is_on_cube(void);
int64_t npudbg_cycles(void);
void npudbg_stop(const npudbg_site *site, const char *why) __attribute__((noreturn));

void npudbg_emit(const npudbg_site *site, int op, int pipe, int mode, int count, const npudbg_operand *operands);
void npudbg_scalar(const npudbg_site *site, const npudbg_operand *place, bool writes, void *value);
void npudbg_peek(const npudbg_operand *place, int64_t size, void *bytes);
void npudbg_lost_tail(int64_t size);
void npudbg_follow(const npudbg_site *site, int pipe, int awaited);
void npudbg_flag(const npudbg_site *site, bool sets, int source, int target, int number);
void npudbg_barrier(const npudbg_site *site, int pipe);
void npudbg_arrive(const npudbg_site *site, int pipe, int reach, int flag, int64_t count);
void npudbg_meet(const npudbg_site *site, int flag);

int npudbg_buffer(const npudbg_site *site, int space, int64_t address, int64_t size, int slot);
void npudbg_type_buffer(int buffer, int dtype);
int npudbg_space_of(int buffer);
int64_t npudbg_size_of(int buffer);
int64_t npudbg_capacity(int space);
char *npudbg_pointer_to(int buffer);
int npudbg_new_queue(const npudbg_site *site, int space, int64_t address, int count, int64_t size, int depth);
int npudbg_take(const npudbg_site *site, int queue);
bool npudbg_push(const npudbg_site *site, int queue, int buffer, int producer, int consumer);
int npudbg_pop(const npudbg_site *site, int queue);
void npudbg_free(const npudbg_site *site, int buffer, int producer, int consumer);
int npudbg_queued(int queue, bool counts_free);

void npudbg_print(const npudbg_site *site, const char *format, int count, const npudbg_printed *values);
void npudbg_dump(const npudbg_site *site, const npudbg_operand *tensor, uint32_t tag, int64_t row_length);

void npudbg_stash(const npudbg_kernel *kernel, void (*body)(void), const void *arguments);
uint32_t npudbg_fire(uint32_t blocks, void *stream);
const npudbg_kernel *npudbg_stashed(void (**body)(void));
void *npudbg_shared_malloc(size_t size);
void npudbg_shared_free(void *pointer);
void npudbg_fire_on_shared(uint32_t blocks);
extern uint64_t npudbg_tiling_key;
extern int npudbg_kernel_mode;

#ifdef __cplusplus
}
#endif

#endif
