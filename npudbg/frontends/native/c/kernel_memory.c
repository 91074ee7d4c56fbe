/* The memory that a kernel reaches, and the loads and stores of its scalar code. */
#define _GNU_SOURCE
#include <link.h>

#include "kernel.h"

enum { SPANS = 256, CHUNKS = 1 << 14, IMAGES = 16, LINE_BYTES = 64, FIRST_PATIENCE = 64, ACCESS_CYCLES = 10 };

/* Addresses that are known to belong to a global buffer, or to the program's own constants and variables. */
struct span {
    uintptr_t start, stop;
    int buffer;
};

static struct span spans[SPANS], images[IMAGES], *latest_span = spans;
static int64_t span_count, image_count, chunks[CHUNKS], generation;

/* The latest store, whose bytes are noted once the program has written them. */
static struct {
    const char *bytes;
    int64_t first, count;
} store;

/* A run of loads from one address, which may be waiting for another block. */
static struct {
    uintptr_t address;
    int64_t count;
} polling;

void begin_memory(void) {
    span_count = image_count = store.count = polling.address = 0;
    latest_span->stop = latest_span->start = 0;
    generation = generation % 1023 + 1;
    if (generation == 1) memset(chunks, 0, sizeof chunks);
}

void finish_store(void) {
    for (int64_t at = 0; at < store.count; at++) {
        int64_t *operands = listing->operands + 4 * row_at(store.first + at)[COLUMN_FIRST];
        const int64_t *layout = listing->layouts.words + listing->layouts.starts[operands[1]];
        int64_t size = item_bytes(layout[0]);
        memcpy(&operands[4 + 2], store.bytes, size);
        store.bytes += size;
    }
    store.count = 0;
}

/* Return the buffer of the allocation that an address is meant for. */
int global_buffer(int64_t address) {
    if (address - latest_span->start < latest_span->stop - latest_span->start) return latest_span->buffer;
    for (latest_span = spans; latest_span < spans + (span_count < SPANS ? span_count : SPANS); latest_span++)
        if (address - latest_span->start < latest_span->stop - latest_span->start) return latest_span->buffer;
    latest_span = &spans[span_count++ % SPANS];
    listing->address = address;
    ask(LISTING_FIND);
    int64_t known = listing->buffers.count;
    int64_t buffer = intern(&listing->buffers, (int64_t[]){NPUDBG_SPACE_GM, 0, 0, 0, listing->answer}, 5);
    if (buffer >= LISTING_MOST_BUFFERS)
        stop_kernel(core->block.site, LISTING_OWN_LIMIT, "uses more allocations than npudbg can list");
    if (buffer == known)
        memcpy(listing->extents + 4 * buffer, (int64_t[]){INT64_MAX, 0, INT64_MAX, 0}, 4 * sizeof(int64_t));
    *latest_span = (struct span){listing->address, listing->address + listing->size, buffer};
    return buffer;
}

static bool is_ready(int64_t address, int64_t size) {
    if (address < 0 || address > (1LL << 56)) return false;
    for (int64_t chunk = address / LISTING_CHUNK_BYTES; chunk <= (address + size - 1) / LISTING_CHUNK_BYTES; chunk++)
        if (chunks[chunk % CHUNKS] != chunk * 1024 + generation) return false;
    return true;
}

static void extend(int buffer, int64_t address, int64_t size, bool writes) {
    int64_t *extent = listing->extents + 4 * buffer + 2 * writes;
    if (address < extent[0]) extent[0] = address;
    if (address + size > extent[1]) extent[1] = address + size;
}

/* Make a range of the latest instruction real memory. If it is not mapped, Python ends the listing there. */
void reach_global(int buffer, int64_t address, int64_t size, bool writes) {
    if (!is_ready(address, size)) {
        listing->address = address;
        listing->size = size;
        listing->answer = buffer;
        ask(LISTING_MAP); /* The answer says whether whole chunks are there now. */
        for (int64_t at = address; listing->answer && at < address + size;
             at += LISTING_CHUNK_BYTES - at % LISTING_CHUNK_BYTES)
            chunks[at / LISTING_CHUNK_BYTES % CHUNKS] = at / LISTING_CHUNK_BYTES * 1024 + generation;
    }
    extend(buffer, address, size, writes);
}

static const int TRACKED_PIPES[] = {NPUDBG_PIPE_MTE2, NPUDBG_PIPE_VECTOR, NPUDBG_PIPE_MTE3};

/* Give the tracks that stand for a range, and return how many they are. */
static int64_t tracks_of(int buffer, int64_t offset, int64_t size, struct track **first) {
    int space = npudbg_space_of(buffer);
    *first = &core->tracks[buffer % GLOBAL_TRACKS];
    if (space != NPUDBG_SPACE_UB) return space == NPUDBG_SPACE_GM;
    int64_t address = npudbg_pointer_to(buffer) - core->chip + offset;
    if (address < 0 || size > npudbg_capacity(space) - address) return 0;
    *first = &core->tracks[GLOBAL_TRACKS + address / BLOCK_BYTES];
    return (address + size - 1) / BLOCK_BYTES - address / BLOCK_BYTES + 1;
}

/* Note that the latest instruction uses a range, for the scalar accesses that will have to wait for it. */
void track(int buffer, int64_t offset, int64_t size, bool writes, int pipe) {
    struct track *first;
    for (int kind = 0; kind < 3 && !is_cut(); kind++)
        if (pipe == TRACKED_PIPES[kind])
            for (int64_t at = tracks_of(buffer, offset, size, &first); at--;)
                first[at].latest[writes][kind] = serial_base + listing->count - 1;
}

/* Add the waits that the vendor's compiler puts before a scalar access on a vector core. */
static void wait_as_compiled(int64_t site, int buffer, int64_t offset, int64_t size, bool writes) {
    struct track *first;
    for (int kind = 0; kind < 3 && core->registers->is_vector; kind++) {
        int64_t latest = 0;
        for (int64_t at = tracks_of(buffer, offset, size, &first); at--;)
            for (int wrote = !writes; wrote < 2; wrote++)
                if (first[at].latest[wrote][kind] > latest) latest = first[at].latest[wrote][kind];
        if (latest > core->block.synced[kind]) {
            core->block.synced[kind] = latest;
            wait_for_instruction(site, NPUDBG_PIPE_SCALAR, latest - serial_base);
        }
    }
}

static int cache_mode(uintptr_t address) {
    uintptr_t *line = &core->block.cached_lines[address / LINE_BYTES % 256];
    bool is_there = *line == address / LINE_BYTES;
    *line = address / LINE_BYTES;
    return is_there ? NPUDBG_MODE_CACHED : 0;
}

/* Let the other blocks run if this one keeps loading one word, and note whether they change it. */
static void watch_polling(uintptr_t address, bool writes) {
    polling.count = !writes && address == polling.address ? polling.count + 1 : 0;
    polling.address = address;
    int64_t count = polling.count;
    if (count < FIRST_PATIENCE || (count & (count - 1))) return;
    uint64_t *word = (uint64_t *)(address / 8 * 8), before = *word;
    give_way_to_blocks();
    listing->polls |= *word != before;
    polling.address = address;
    polling.count = count;
}

static int type_of_size(int64_t size) {
    return size >= 8   ? NPUDBG_TYPE_UINT64
           : size >= 4 ? NPUDBG_TYPE_UINT32
           : size >= 2 ? NPUDBG_TYPE_UINT16
                       : NPUDBG_TYPE_UINT8;
}

/* List a load, or a store of one word. Once this returns, its bytes are real memory and are up to date. */
static void list_access(int64_t site, npudbg_operand view, int buffer, int64_t size, bool writes) {
    bool is_global = npudbg_space_of(buffer) == NPUDBG_SPACE_GM;
    int64_t number = add_row(site, writes ? NPUDBG_OP_STORE : NPUDBG_OP_LOAD, NPUDBG_PIPE_SCALAR, 0);
    row_at(number)[COLUMN_MODE] = is_global ? cache_mode(view.offset) : 0;
    row_at(number)[COLUMN_TARGETS] = writes;
    add_operand(&view, buffer);
    if (writes) add_operand(&(npudbg_operand){.offset = 0}, NPUDBG_INTEGER);
    if (is_global) return reach_global(buffer, view.offset, size, writes);
    struct tensor *tensor = tensor_of(buffer);
    if (tensor->state == FREED && tensor->event >= 0) remark(LISTING_USED_AFTER_FREE, tensor->event, buffer);
    int space = npudbg_space_of(buffer);
    int64_t address = npudbg_pointer_to(buffer) - (core->chip + space * LISTING_SPACE_BYTES) + view.offset;
    if (address < 0 || address > npudbg_capacity(space) - size) ask(LISTING_OUTSIDE);
}

/* Prepare for the program's own access to `size` bytes. With no `dtype`, -1, they are plain words. */
static char *access_bytes(int64_t site, int buffer, int64_t offset, int64_t size, int dtype, bool writes) {
    bool is_global = npudbg_space_of(buffer) == NPUDBG_SPACE_GM;
    char *bytes = is_global ? (char *)offset : npudbg_pointer_to(buffer) + offset;
    if (!writes && !listing->has_values) stop_kernel(site, LISTING_NO_VALUES, "reads a value");
    run_pending();
    /* In the copy of a struct, the load is announced after the store, and before either happens. */
    __typeof__(store) unfinished = store;
    wait_as_compiled(site, buffer, offset, size, writes);
    int64_t first = -1, count = 0;
    for (int64_t done = 0; done < size; count++) {
        npudbg_operand view = {.dtype = dtype >= 0 ? dtype : type_of_size(size - done), .offset = offset + done};
        int64_t piece = item_bytes(view.dtype);
        if (!writes && size > piece) {
            view = (npudbg_operand){
                .dtype = NPUDBG_TYPE_UINT8, .rank = 1, .offset = offset, .shape = {size}, .strides = {1}};
            piece = size;
        }
        list_access(site, view, buffer, piece, writes);
        if (first < 0) first = listing->count - 1;
        done += piece;
    }
    spend(8, ACCESS_CYCLES);
    if (!writes) store = unfinished;
    else if (!is_cut()) store = (__typeof__(store)){bytes, first, count};
    if (is_global) watch_polling(offset, writes);
    return bytes;
}

void npudbg_scalar(const npudbg_site *place, const npudbg_operand *view, bool writes, void *value) {
    int64_t site = site_of(place), size = item_bytes(view->dtype) * (view->rank ? view->shape[0] : 1);
    if (view->buffer == NPUDBG_NO_BUFFER) stop_kernel(site, LISTING_MISUSE, "is given a tensor that has no memory");
    if (view->buffer >= 0 && !has_space(npudbg_space_of(view->buffer))) {
        if (!writes) memset(value, 0, size);
        return;
    }
    int buffer = view->buffer == NPUDBG_GLOBAL ? global_buffer(view->base) : view->buffer;
    char *bytes = access_bytes(site, buffer, view->offset, size, view->rank ? -1 : view->dtype, writes);
    memcpy(writes ? bytes : value, writes ? value : bytes, size);
    finish_store();
}

/* Read on-chip bytes that decide an instruction's addresses. What is outside the memory reads as zeros. */
void npudbg_peek(const npudbg_operand *view, int64_t size, void *bytes) {
    memset(bytes, 0, size);
    if (view->buffer < 0 || !listing->has_values) return;
    finish_store();
    run_pending();
    int space = npudbg_space_of(view->buffer);
    char *start = npudbg_pointer_to(view->buffer) + view->offset;
    int64_t address = start - (core->chip + space * LISTING_SPACE_BYTES);
    if (address >= 0 && address <= npudbg_capacity(space) - size) memcpy(bytes, start, size);
}

static int note_image(struct dl_phdr_info *object, size_t unused, void *address) {
    (void)unused;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &object->dlpi_phdr[i];
        uintptr_t start = part->p_type == PT_TLS ? (uintptr_t)object->dlpi_tls_data : object->dlpi_addr + part->p_vaddr;
        if (start && (part->p_type == PT_LOAD || part->p_type == PT_TLS) &&
            (uintptr_t)address - start < part->p_memsz) {
            images[image_count++ % IMAGES] = (struct span){start, start + part->p_memsz, 0};
            return true;
        }
    }
    return false;
}

static bool is_in_image(uintptr_t address) {
    for (int i = 0; i < IMAGES && i < image_count; i++)
        if (address >= images[i].start && address < images[i].stop) return true;
    return address - listing->device_start >= listing->device_bytes && dl_iterate_phdr(note_image, (void *)address);
}

/* Return the latest of the block's buffers that holds an on-chip address, or else the whole of that memory. */
static int chip_buffer(char *address) {
    for (int at = core->block.buffer_count; at--;) {
        int buffer = core->block.buffers[at];
        if ((uintptr_t)(address - npudbg_pointer_to(buffer)) < (uintptr_t)npudbg_size_of(buffer)) return buffer;
    }
    return whole_buffer((address - core->chip) / LISTING_SPACE_BYTES);
}

/* Hear of a load or store through a plain pointer, just before it happens. `place` is a return address. */
void touch(uintptr_t address, size_t size, bool writes, uintptr_t place) {
    const char *call = writes ? "A store" : "A load";
    if (size == 0) return;
    if (address - (uintptr_t)core->chip < NPUDBG_SPACE_GM * LISTING_SPACE_BYTES) {
        int buffer = chip_buffer((char *)address);
        access_bytes(site_at(place, call), buffer, (char *)address - npudbg_pointer_to(buffer), size, -1, writes);
    } else if (is_cut() && listing->executed == listing->count && is_ready(address, size)) {
        extend(global_buffer(address), address, size, writes);
        spend(1, ACCESS_CYCLES);
    } else if (!is_in_image(address)) {
        access_bytes(site_at(place, call), global_buffer(address), address, size, -1, writes);
    }
}
