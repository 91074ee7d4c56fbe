/* What the parts that list an Ascend C kernel share.

   Each block runs on a stack of its own. When it needs something that only Python has, it puts a request into the
   listing and returns from npudbg_resume. ascendc/listing.py answers, and resumes it. */
#ifndef NPUDBG_KERNEL_H
#define NPUDBG_KERNEL_H

#include <ucontext.h>

#include "library.h"
#include "listing.h" /* Generated from ascendc/protocol.py. */

#pragma GCC visibility push(default)
#include "ascendc/library.h"
#pragma GCC visibility pop

enum {
    STACK_BYTES = 1 << 20,
    BLOCK_BYTES = 32,
    MOST_QUEUES = 128,
    MOST_IN_QUEUE = 64,
    FLAG_NUMBERS = 16,
    MEETING_FLAGS = 17,
    GLOBAL_TRACKS = 256,
};

enum tensor_state { UNSEEN, READY, TAKEN, PUSHED, FREED };

/* An on-chip buffer as one block has it. It counts only if `stamp` is that block's. */
struct tensor {
    int64_t stamp, event; /* `event` is the latest instruction that changed its state. */
    enum tensor_state state;
    int source, target; /* The pipes of that instruction's flag. */
};

struct queue {
    int count, depth, cursor, first, pushed;
    int buffers[MOST_IN_QUEUE], waiting[MOST_IN_QUEUE];
};

/* The sets of a flag that no wait has matched yet, or the other way round. They are linked by their partners. */
struct flag {
    int64_t first, last, surplus;
};

/* The serial number of the latest read and write of some bytes, by each pipe that the scalar unit may have to wait for.
 */
struct track {
    int64_t latest[2][3];
};

struct core {
    ucontext_t context;
    char *stack, *chip;
    npudbg_core *registers;
    struct track *tracks; /* For global buffers, and then for each block of ub. */
    struct tensor tensors[LISTING_MOST_BUFFERS];
    struct queue queues[MOST_QUEUES];
    struct { /* All of this is cleared for each block. */
        bool is_live;
        int64_t number, stamp, site, latest[NPUDBG_PIPE_COUNT], synced[3], work, steps_at_start;
        int queue_count, awaited_flag, buffer_count, buffers[256];
        struct flag flags[NPUDBG_PIPE_COUNT][NPUDBG_PIPE_COUNT][FLAG_NUMBERS];
        struct {
            int64_t arrivals, first, count, meetings[FLAG_NUMBERS];
        } inbox[MEETING_FLAGS];
        uintptr_t cached_lines[256];
    } block;
};

extern listing_state *listing;
extern struct core *core;
extern uintptr_t kernel_stack; /* Where the running block's stack starts, or an address that no stack has. */
extern int64_t steps, next_tick, serial_base;

/* kernel_blocks.c */
void ask(int request);
void give_way_to_blocks(void);
void restart_as(int kind) __attribute__((noreturn));
void stop_kernel(int64_t site, int reason, const char *format, ...) __attribute__((noreturn, format(printf, 3, 4)));
void spend(int64_t effort, int64_t work);
void tick(uintptr_t place);
void note_scalar_code(void);

/* kernel_rows.c */
void begin_rows(void);
int64_t intern(listing_pool *pool, const int64_t *words, int64_t count);
int64_t site_of(const npudbg_site *site);
int64_t site_at(uintptr_t place, const char *call);
int64_t *row_at(int64_t number);
int64_t add_row(int64_t site, int op, int pipe, int mode);
int64_t add_mark(int64_t site, int op, int pipe, int mode);
int64_t add_operand(const npudbg_operand *operand, int buffer);
void run_pending(void);
void remark(int kind, int64_t other, int64_t amount);
int64_t item_bytes(int dtype);
bool has_space(int space);

/* kernel_memory.c */
void begin_memory(void);
void finish_store(void);
int global_buffer(int64_t address);
void reach_global(int buffer, int64_t address, int64_t size, bool writes);
void track(int buffer, int64_t offset, int64_t size, bool writes, int pipe);
void touch(uintptr_t address, size_t size, bool writes, uintptr_t place);

/* kernel_queues.c */
struct tensor *tensor_of(int buffer);
int whole_buffer(int space);
void wait_for_instruction(int64_t site, int pipe, int64_t awaited);
void end_flags(struct core *ended);

static inline bool is_cut(void) { return listing->listed >= 0; }

static inline bool is_on_kernel_stack(const void *address) { return (uintptr_t)address - kernel_stack < STACK_BYTES; }

#endif
