/* A block's on-chip buffers, its queues, and the flags between its pipes. */
#include <stdio.h>

#include "kernel.h"

enum { SPACE, ADDRESS, SIZE, SITE, SLOT }; /* The words of a buffer. SLOT is its place in a queue, or -1. */

static const int64_t *words_of(int buffer) { return listing->buffers.words + listing->buffers.starts[buffer]; }

int npudbg_space_of(int buffer) { return buffer < 0 ? NPUDBG_SPACE_GM : words_of(buffer)[SPACE]; }

int64_t npudbg_size_of(int buffer) { return buffer < 0 ? 0 : words_of(buffer)[SIZE]; }

int64_t npudbg_capacity(int space) { return listing->capacities[space]; }

char *npudbg_pointer_to(int buffer) {
    return buffer < 0 ? NULL : core->chip + words_of(buffer)[SPACE] * LISTING_SPACE_BYTES + words_of(buffer)[ADDRESS];
}

/* A buffer has no type. It is shown with the first that it is used as. */
void npudbg_type_buffer(int buffer, int dtype) {
    if (buffer >= 0 && listing->extents[4 * buffer] < 0) listing->extents[4 * buffer] = dtype;
}

struct tensor *tensor_of(int buffer) {
    struct tensor *tensor = &core->tensors[buffer];
    if (tensor->stamp != core->block.stamp) *tensor = (struct tensor){core->block.stamp, -1, UNSEEN, 0, 0};
    return tensor;
}

static void add_buffer_operand(int buffer) {
    npudbg_operand whole = {.dtype = NPUDBG_TYPE_UINT8, .rank = 1, .shape = {npudbg_size_of(buffer)}, .strides = {1}};
    add_operand(&whole, buffer);
}

static int buffer_with(const int64_t *words) {
    int64_t known = listing->buffers.count, buffer = intern(&listing->buffers, words, 5);
    if (buffer < 0 || buffer >= LISTING_MOST_BUFFERS)
        stop_kernel(core->block.site, LISTING_OWN_LIMIT, "makes more different tensors than npudbg can list");
    if (buffer == known) listing->extents[4 * buffer] = -1;
    return buffer;
}

int whole_buffer(int space) { return buffer_with((int64_t[]){space, 0, npudbg_capacity(space), -1, -1}); }

int npudbg_buffer(const npudbg_site *place, int space, int64_t address, int64_t size, int slot) {
    int64_t site = site_of(place);
    if (address < 0 || size < 0) stop_kernel(site, LISTING_MISUSE, "is given a negative address or size");
    int buffer = buffer_with((int64_t[]){space, address, size, site, slot});
    struct tensor *tensor = tensor_of(buffer);
    if (tensor->state == UNSEEN) {
        if (core->block.buffer_count < 256) core->block.buffers[core->block.buffer_count++] = buffer;
        if (has_space(space) && add_mark(site, NPUDBG_OP_ALLOC, NPUDBG_PIPE_SCALAR, 0) >= 0) add_buffer_operand(buffer);
    }
    tensor->state = READY;
    tensor->event = -1;
    return buffer;
}

static bool has_pipe(int pipe) {
    if (pipe == NPUDBG_PIPE_VECTOR) return core->registers->is_vector;
    bool is_cubes = pipe == NPUDBG_PIPE_MTE1 || pipe == NPUDBG_PIPE_CUBE || pipe == NPUDBG_PIPE_FIXPIPE;
    return !is_cubes || core->registers->is_cube;
}

/* List one end of a flag, on the pipe `own`. Return its number, or -1 if it is not listed. */
static int64_t add_flag(int64_t site, int op, int own, int other, int event, int number) {
    if (!has_pipe(own) || !has_pipe(other)) return -1;
    if (!listing->has_fixpipe) {
        own = own == NPUDBG_PIPE_FIXPIPE ? NPUDBG_PIPE_MTE3 : own;
        other = other == NPUDBG_PIPE_FIXPIPE ? NPUDBG_PIPE_MTE3 : other;
    }
    return add_mark(site, op, own, event | other << 4 | number << 8);
}

void wait_for_instruction(int64_t site, int pipe, int64_t awaited) {
    int64_t wait = add_flag(site, NPUDBG_OP_WAIT_FLAG, pipe, row_at(awaited)[COLUMN_PIPE], NPUDBG_EVENT_IMPLIED, 0);
    if (wait >= 0) row_at(wait)[COLUMN_PARTNER] = awaited;
}

/* Hold a pipe until another has done its latest work, as the hardware itself does for a unit flag. */
void npudbg_follow(const npudbg_site *place, int pipe, int awaited) {
    int64_t site = site_of(place);
    if (core->block.latest[awaited]) wait_for_instruction(site, pipe, core->block.latest[awaited] - 1);
}

void npudbg_flag(const npudbg_site *place, bool sets, int source, int target, int number) {
    int64_t site = site_of(place);
    if (number < 0 || number >= 8)
        stop_kernel(site, LISTING_MISUSE, "is given the event %d, and they go from 0 to 7", number);
    int64_t own = sets ? add_flag(site, NPUDBG_OP_SET_FLAG, source, target, NPUDBG_EVENT_PLAIN, number)
                       : add_flag(site, NPUDBG_OP_WAIT_FLAG, target, source, NPUDBG_EVENT_PLAIN, number);
    if (own < 0) return;
    struct flag *flag = &core->block.flags[source][target][number];
    if (sets ? flag->surplus < 0 : flag->surplus > 0) {
        int64_t other = flag->first;
        flag->first = row_at(other)[COLUMN_PARTNER];
        row_at(other)[COLUMN_PARTNER] = sets ? own : -1;
        row_at(own)[COLUMN_PARTNER] = sets ? -1 : other;
    } else {
        if (sets && flag->surplus) remark(LISTING_SET_TWICE, flag->last, 0);
        *(flag->surplus ? &row_at(flag->last)[COLUMN_PARTNER] : &flag->first) = own;
        flag->last = own;
    }
    flag->surplus += sets ? 1 : -1;
}

/* Unlink the flags of a block that found no partner. */
void end_flags(struct core *ended) {
    struct flag *flags = &ended->block.flags[0][0][0];
    for (size_t at = 0; at < sizeof ended->block.flags / sizeof *flags; at++) {
        for (int64_t number = flags[at].surplus ? flags[at].first : -1; number >= 0;) {
            int64_t *partner = &row_at(number)[COLUMN_PARTNER];
            number = *partner;
            *partner = -1;
        }
    }
}

void npudbg_barrier(const npudbg_site *place, int pipe) {
    int64_t site = site_of(place);
    if (has_pipe(pipe))
        add_mark(site, pipe == NPUDBG_PIPE_SCALAR ? NPUDBG_OP_BARRIER : NPUDBG_OP_PIPE_BARRIER, pipe, 0);
}

int npudbg_new_queue(const npudbg_site *place, int space, int64_t address, int count, int64_t size, int depth) {
    int64_t site = site_of(place);
    if (count < 1 || count > MOST_IN_QUEUE)
        stop_kernel(site, LISTING_MISUSE, "asks for %d buffers, and a queue has from 1 to %d", count, MOST_IN_QUEUE);
    int number = core->block.queue_count++ % MOST_QUEUES; /* A pipe that is reset makes its queues anew. */
    core->queues[number] =
        (struct queue){.count = count, .depth = depth > 0 && depth < MOST_IN_QUEUE ? depth : MOST_IN_QUEUE};
    for (int slot = 0; slot < count; slot++)
        core->queues[number].buffers[slot] = npudbg_buffer(place, space, address + slot * size, size, slot);
    return number;
}

static struct queue *queue_of(int64_t site, int number) {
    if (number < 0) stop_kernel(site, LISTING_MISUSE, "uses a queue that has had no InitBuffer");
    return &core->queues[number];
}

static bool is_free(int buffer) { return tensor_of(buffer)->state == READY || tensor_of(buffer)->state == FREED; }

/* List the set of a flag that stands for a tensor. */
static void hand_over(int64_t site, int buffer, int event, int source, int target, enum tensor_state state) {
    int64_t set =
        has_space(npudbg_space_of(buffer)) ? add_flag(site, NPUDBG_OP_SET_FLAG, source, target, event, 0) : -1;
    if (set >= 0) add_buffer_operand(buffer);
    *tensor_of(buffer) = (struct tensor){core->block.stamp, set, state, source, target};
}

/* List the wait for a tensor's latest flag. A tensor's first use waits for nothing. */
static int take_over(int64_t site, int buffer, int event) {
    struct tensor *tensor = tensor_of(buffer);
    int64_t own = -1;
    if (tensor->event >= 0 && tensor->state != TAKEN) {
        own = add_flag(site, NPUDBG_OP_WAIT_FLAG, tensor->target, tensor->source, event, 0);
        if (own >= 0) row_at(own)[COLUMN_PARTNER] = tensor->event;
    } else if (has_space(npudbg_space_of(buffer))) {
        own = add_mark(site, NPUDBG_OP_ALLOC, NPUDBG_PIPE_SCALAR, event);
    }
    if (own >= 0) add_buffer_operand(buffer);
    tensor->state = TAKEN;
    tensor->event = own;
    return buffer;
}

int npudbg_take(const npudbg_site *place, int number) {
    int64_t site = site_of(place);
    struct queue *queue = queue_of(site, number);
    for (int tried = 0; tried < queue->count; tried++) {
        int buffer = queue->buffers[queue->cursor];
        queue->cursor = (queue->cursor + 1) % queue->count;
        if (is_free(buffer)) return take_over(site, buffer, NPUDBG_EVENT_TAKE);
    }
    int oldest = queue->buffers[queue->cursor];
    struct tensor *held = tensor_of(oldest);
    stop_kernel(site, LISTING_HANGS, "waits for ever for a free buffer of \1q%d;. Its buffer \1b%d; has %s\1i%lld;",
                oldest, oldest,
                held->state == PUSHED ? "had no DeQue since the EnQue" : "leaked, with no FreeTensor since its use",
                (long long)held->event);
}

bool npudbg_push(const npudbg_site *place, int number, int buffer, int producer, int consumer) {
    int64_t site = site_of(place);
    struct queue *queue = queue_of(site, number);
    if (buffer < 0) stop_kernel(site, LISTING_MISUSE, "is given a tensor that has no memory");
    if (queue->pushed == queue->depth) {
        if (add_mark(site, NPUDBG_OP_SCALAR_CODE, NPUDBG_PIPE_SCALAR, 0) >= 0)
            remark(LISTING_QUEUE_FULL, -1, queue->buffers[0]);
        return false;
    }
    queue->waiting[(queue->first + queue->pushed++) % MOST_IN_QUEUE] = buffer;
    hand_over(site, buffer, NPUDBG_EVENT_PUSH, producer, consumer, PUSHED);
    return true;
}

int npudbg_pop(const npudbg_site *place, int number) {
    int64_t site = site_of(place);
    struct queue *queue = queue_of(site, number);
    if (queue->pushed == 0)
        stop_kernel(site, LISTING_HANGS, "waits for ever, since \1q%d; is empty: an EnQue is missing before it",
                    queue->buffers[0]);
    int buffer = queue->waiting[queue->first];
    queue->first = (queue->first + 1) % MOST_IN_QUEUE;
    queue->pushed--;
    return take_over(site, buffer, NPUDBG_EVENT_POP);
}

void npudbg_free(const npudbg_site *place, int buffer, int producer, int consumer) {
    int64_t site = site_of(place);
    if (buffer >= 0 && words_of(buffer)[SLOT] >= 0)
        hand_over(site, buffer, NPUDBG_EVENT_FREE, consumer, producer, FREED);
}

/* Count the tensors that wait in a queue, or else its free ones. */
int npudbg_queued(int number, bool counts_free) {
    struct queue *queue = queue_of(core->block.site, number);
    int free_count = 0;
    for (int slot = 0; slot < queue->count; slot++) free_count += is_free(queue->buffers[slot]);
    return counts_free ? free_count : queue->pushed;
}
