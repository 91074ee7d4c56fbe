/* Writes a kernel's instructions into the tables that kernels/tile/program.py describes. */
#include "kernel.h"

enum { ROWS_AT_ONCE = 1024, MOST_LANES = 128, EFFORT_OF_A_CALL = 400 };

static const int64_t FARTHEST = 1LL << 50;

void begin_rows(void) {
    listing_pool *pools[] = {&listing->sites, &listing->layouts, &listing->buffers};
    for (int i = 0; i < 3; i++) {
        for (int64_t at = 0; at < pools[i]->count; at++) pools[i]->slots[pools[i]->homes[at]] = 0;
        pools[i]->count = 0;
        pools[i]->starts[0] = 0;
    }
    serial_base += LISTING_ROWS;
    listing->count = listing->executed = listing->operand_count = listing->remark_count = 0;
    listing->text_bytes = listing->text_count = 0;
    listing->listed = -1;
}

/* Return the number of these words in the pool, where they are added if they are new. A full pool gives -1. */
int64_t intern(listing_pool *pool, const int64_t *words, int64_t count) {
    uint64_t hash = count;
    for (int64_t i = 0; i < count; i++) hash = (hash ^ hash >> 29 ^ words[i]) * 0x9E3779B97F4A7C15ULL;
    uint64_t slot = (hash >> 32) % LISTING_SLOTS;
    for (; pool->slots[slot]; slot = (slot + 1) % LISTING_SLOTS) {
        const int64_t *start = &pool->starts[pool->slots[slot] - 1];
        if (start[1] - start[0] == count && !memcmp(pool->words + start[0], words, count * sizeof *words))
            return pool->slots[slot] - 1;
    }
    int64_t start = pool->starts[pool->count];
    if (pool->count == LISTING_SLOTS / 2 || start + count > LISTING_WORDS) return -1;
    memcpy(pool->words + start, words, count * sizeof *words);
    pool->homes[pool->count] = slot;
    pool->slots[slot] = ++pool->count;
    pool->starts[pool->count] = start + count;
    return pool->count - 1;
}

static int64_t intern_site(const int64_t *words) {
    int64_t site = intern(&listing->sites, words, 5);
    return site < 0 ? core->block.site : site;
}

int64_t site_of(const npudbg_site *site) {
    npudbg_this_core();
    return intern_site(
        (int64_t[]){(intptr_t)site->file, site->line, (intptr_t)site->function, (intptr_t)site->call, 0});
}

/* The site of a return address. Python looks its line up. */
int64_t site_at(uintptr_t place, const char *call) { return intern_site((int64_t[]){0, 0, 0, (intptr_t)call, place}); }

int64_t *row_at(int64_t number) { return listing->code + number * COLUMN_COUNT_OF_ALL; }

int64_t item_bytes(int dtype) { return listing->item_bytes[dtype]; }

/* Have Python give the instructions so far their effects. Those past the end of the list are then forgotten. */
void run_pending(void) {
    if (listing->executed < listing->count) ask(LISTING_RUN);
    if (is_cut()) {
        listing->count = listing->listed;
        listing->operand_count = listing->listed_operands;
    }
    listing->executed = listing->count;
}

static void make_room(void) {
    bool is_full = listing->count >= LISTING_ROWS - 2 * ROWS_AT_ONCE;
    if (!is_cut() && (is_full || listing->operand_count >= LISTING_OPERANDS - 16 * ROWS_AT_ONCE)) {
        listing->listed = listing->count;
        listing->listed_operands = listing->operand_count;
        listing->listed_work = listing->work;
    }
    if (is_cut() && listing->count >= listing->listed + ROWS_AT_ONCE) run_pending();
}

int64_t add_row(int64_t site, int op, int pipe, int mode) {
    if (op != NPUDBG_OP_STOP) {
        finish_store();
        if (op != NPUDBG_OP_SCALAR_CODE) note_scalar_code();
        make_room();
    }
    int64_t *row = row_at(listing->count);
    memset(row, 0, COLUMN_COUNT_OF_ALL * sizeof *row);
    row[COLUMN_OP] = op;
    row[COLUMN_PIPE] = pipe;
    row[COLUMN_BLOCK] = core->block.number;
    row[COLUMN_SITE] = core->block.site = site;
    row[COLUMN_NOTE] = row[COLUMN_PARTNER] = -1;
    row[COLUMN_MODE] = mode;
    row[COLUMN_FIRST] = listing->operand_count;
    if (op < NPUDBG_OP_COPY && listing->executed == listing->count) listing->executed++;
    return listing->count++;
}

/* Add an instruction that touches no memory. Past the end of the list, that gives -1. */
int64_t add_mark(int64_t site, int op, int pipe, int mode) {
    core->block.site = site;
    spend(EFFORT_OF_A_CALL / 8, 2);
    int64_t number = is_cut() ? -1 : add_row(site, op, pipe, mode);
    return is_cut() ? -1 : number;
}

/* Write a view's layout as its type, rank, shape, strides and picks. Return the number of words, and give its span. */
static int64_t describe(const npudbg_operand *view, int64_t *words, int64_t *span) {
    int rank = view->rank;
    int64_t item = item_bytes(view->dtype), count = 2 + 2 * rank;
    int64_t *shape = words + 2, *strides = shape + rank;
    words[0] = view->dtype;
    words[1] = rank;
    memcpy(shape, view->shape, rank * sizeof *shape);
    memcpy(strides, view->strides, rank * sizeof *strides);
    *span = item;
    if (view->is_masked) {
        int64_t per_block = BLOCK_BYTES / item, farthest = 0;
        for (int lane = 0; lane < MOST_LANES && lane < view->shape[rank - 1]; lane++) {
            if (!(view->mask[lane / 64] >> lane % 64 & 1)) continue;
            words[count] = lane / per_block * strides[rank - 1] + lane % per_block * item;
            if (words[count] > farthest) farthest = words[count];
            count++;
        }
        shape[rank - 1] = count - 2 - 2 * rank;
        strides[rank - 1] = 0;
        *span += farthest;
    }
    bool is_empty = false;
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0 || strides[axis] < 0 || (double)shape[axis] * (strides[axis] + 1) > FARTHEST)
            stop_kernel(core->block.site, LISTING_MISUSE,
                        "is given a negative count or stride, or one past any memory");
        is_empty |= shape[axis] == 0;
        *span += (shape[axis] - 1) * strides[axis];
    }
    if (is_empty) *span = 0;
    return count;
}

/* Give the latest instruction another operand, and return its span. `buffer` is that of a view. */
int64_t add_operand(const npudbg_operand *operand, int buffer) {
    int64_t words[2 + 2 * NPUDBG_MOST_AXES + MOST_LANES], span = 0, layout = 0;
    if (buffer >= 0 && (layout = intern(&listing->layouts, words, describe(operand, words, &span))) < 0)
        stop_kernel(core->block.site, LISTING_OWN_LIMIT, "has more different shapes than npudbg can list");
    int64_t *row = listing->operands + 4 * listing->operand_count++;
    row[0] = buffer;
    row[1] = layout;
    row[2] = operand->offset;
    row[3] = -1;
    row_at(listing->count - 1)[COLUMN_COUNT]++;
    return span;
}

/* Note a mistake of the latest instruction. */
void remark(int kind, int64_t other, int64_t amount) {
    if (is_cut() || listing->remark_count == LISTING_MOST_REMARKS) return;
    int64_t *remarks = listing->remarks, number = listing->count - 1;
    for (int64_t at = 0; at < listing->remark_count && kind != LISTING_LOST_TAIL; at++)
        if (remarks[4 * at] == kind && row_at(remarks[4 * at + 1])[COLUMN_SITE] == row_at(number)[COLUMN_SITE]) return;
    memcpy(remarks + 4 * listing->remark_count++, (int64_t[]){kind, number, other, amount}, 4 * sizeof *remarks);
}

bool has_space(int space) {
    return space == NPUDBG_SPACE_GM ||
           (space == NPUDBG_SPACE_UB ? core->registers->is_vector : core->registers->is_cube);
}

/* Whether this core does what uses a memory. A kernel that names no kind of core gets the kinds that it turns out to
 * need. */
static bool takes_part(int space) {
    if (has_space(space)) return true;
    if (listing->kind == NPUDBG_CORES_UNNAMED) restart_as(NPUDBG_CORES_UNNAMED_CUBE);
    if (listing->kind == NPUDBG_CORES_UNNAMED_CUBE) restart_as(NPUDBG_CORES_MIX_1_2);
    return false;
}

static int pipe_between(int source, int target) {
    if (source == NPUDBG_SPACE_GM) return NPUDBG_PIPE_MTE2;
    if (source == NPUDBG_SPACE_L0C) return NPUDBG_PIPE_FIXPIPE;
    if (target == NPUDBG_SPACE_UB) return NPUDBG_PIPE_VECTOR;
    if (target == NPUDBG_SPACE_L1 && source == NPUDBG_SPACE_L1) return NPUDBG_PIPE_MTE2;
    return source == NPUDBG_SPACE_UB || target == NPUDBG_SPACE_GM ? NPUDBG_PIPE_MTE3 : NPUDBG_PIPE_MTE1;
}

static bool is_number(const npudbg_operand *operand) {
    return operand->buffer == NPUDBG_INTEGER || operand->buffer == NPUDBG_REAL;
}

static bool was_skipped;

/* List an instruction whose first operand is its target. */
void npudbg_emit(const npudbg_site *place, int op, int pipe, int mode, int count, const npudbg_operand *operands) {
    int64_t site = site_of(place), spans[count], bytes = 0;
    int buffers[count];
    was_skipped = true;
    for (int i = 0; i < count; i++) {
        if (operands[i].buffer == NPUDBG_NO_BUFFER)
            stop_kernel(site, LISTING_MISUSE, "is given a tensor that has no memory");
        if (operands[i].buffer >= 0 && !takes_part(npudbg_space_of(operands[i].buffer))) return;
    }
    was_skipped = false;
    for (int i = 0; i < count; i++)
        buffers[i] = operands[i].buffer == NPUDBG_GLOBAL ? global_buffer(operands[i].base) : operands[i].buffer;
    if (pipe == NPUDBG_BY_MEMORIES) {
        int source = count > 1 && !is_number(&operands[1]) ? buffers[1] : buffers[0];
        pipe = pipe_between(npudbg_space_of(source), npudbg_space_of(buffers[0]));
    }
    if (pipe == NPUDBG_PIPE_FIXPIPE && !listing->has_fixpipe) pipe = NPUDBG_PIPE_MTE3;
    int64_t number = add_row(site, op, pipe, mode);
    row_at(number)[COLUMN_TARGETS] = 1;
    core->block.latest[pipe] = is_cut() ? 0 : number + 1;
    for (int i = 0; i < count; i++) spans[i] = add_operand(&operands[i], buffers[i]);
    for (int i = 0; i < count; i++) {
        if (spans[i] == 0) continue;
        int64_t size = item_bytes(operands[i].dtype);
        for (int axis = 0; axis < operands[i].rank; axis++) size *= operands[i].shape[axis];
        bytes += size;
        if (operands[i].buffer == NPUDBG_GLOBAL) {
            reach_global(buffers[i], operands[i].offset, spans[i], i == 0);
        } else {
            npudbg_type_buffer(buffers[i], operands[i].dtype);
            struct tensor *tensor = tensor_of(buffers[i]);
            if (tensor->state == FREED && tensor->event >= 0)
                remark(LISTING_USED_AFTER_FREE, tensor->event, buffers[i]);
        }
        track(buffers[i], operands[i].offset, spans[i], i == 0, pipe);
    }
    spend(EFFORT_OF_A_CALL + bytes / 8, 10 + bytes / 128);
}

void npudbg_lost_tail(int64_t size) {
    if (!was_skipped) remark(LISTING_LOST_TAIL, -1, size);
}
