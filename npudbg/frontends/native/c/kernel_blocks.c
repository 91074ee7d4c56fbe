/* Runs a kernel's blocks, each on a stack of its own, and ends it when it crashes, hangs or loops for ever. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "kernel.h"

enum {
    MOST_CORES = 256,
    GUARD_BYTES = 1 << 20,
    QUIET_STEPS = 256, /* So many basic blocks between two instructions take no time of their own. */
    STEPS_PER_TICK = 1 << 16,
    CYCLES_PER_STEP = 2,
    SWITCH = -1,       /* A request that the scheduler answers itself. */
    ALL_OF_A_KIND = 0, /* Whom a flag between cores reaches, as CrossCoreSetFlag numbers it. */
    VECTORS_OF_A_GROUP,
    OTHERS_OF_A_GROUP,
    EVERY_CORE,
};

static const uintptr_t NO_STACK = -(uintptr_t)STACK_BYTES;
static const uintptr_t FIRST_CHIP = 0x12b000000000; /* The low half of an on-chip address is then its offset. */
static const int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT};
enum { SIGNAL_COUNT = sizeof SIGNALS / sizeof *SIGNALS };

listing_state *listing;
struct core *core;
uintptr_t kernel_stack = NO_STACK;
int64_t steps, next_tick, serial_base, npudbg_block_index, npudbg_block_count;

static struct core *cores[MOST_CORES];
static int present, core_count, request;
static int64_t last_effort; /* The latest block to start counts as endless once steps and effort come to this. */
static int64_t started, stamps, effort, steps_at_row, meeting_count;
static uintptr_t loop_place;
static ucontext_t scheduler;
static __thread bool is_listing;
static struct sigaction earlier_actions[SIGNAL_COUNT];
static stack_t earlier_signal_stack;

/* A meeting that some have yet to arrive at. */
static struct meeting {
    int64_t key, round, number, arrivals;
} meetings[MOST_CORES * FLAG_NUMBERS];
static int open_count;

static int64_t lanes(void) {
    return !listing->is_split                      ? 1
           : listing->kind == NPUDBG_CORES_MIX_1_2 ? 3
           : listing->kind == NPUDBG_CORES_MIX_1_1 ? 2
                                                   : 1;
}

bool npudbg_is_in_kernel(void) {
    char here;
    return is_on_kernel_stack(&here);
}

npudbg_core *npudbg_this_core(void) {
    if (npudbg_is_in_kernel()) return core->registers;
    fputs("npudbg: host code calls a function of Ascend C that only a kernel may. Launch the kernel with <<<>>>.\n",
          stderr);
    abort();
}

void ask(int wanted) {
    request = wanted;
    swapcontext(&core->context, &scheduler);
}

void give_way_to_blocks(void) {
    finish_store();
    note_scalar_code();
    run_pending();
    ask(SWITCH);
}

void restart_as(int kind) {
    listing->kind = kind;
    for (;;) ask(LISTING_RESTART);
}

void npudbg_declare_cores(int kind) {
    npudbg_this_core();
    if (kind != listing->kind) restart_as(kind);
}

bool npudbg_is_on_cube(void) {
    npudbg_core *registers = npudbg_this_core();
    bool is_unnamed = listing->kind == NPUDBG_CORES_UNNAMED || listing->kind == NPUDBG_CORES_UNNAMED_CUBE;
    if (is_unnamed && listing->kernel->may_use_cube) restart_as(NPUDBG_CORES_MIX_1_2);
    return registers->is_cube && !registers->is_vector;
}

static void add_stop(int64_t site, int reason) {
    finish_store();
    add_row(site, NPUDBG_OP_STOP, NPUDBG_PIPE_SCALAR, 0);
    listing->answer = reason;
}

void stop_kernel(int64_t site, int reason, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(listing->message, sizeof listing->message, format, values);
    va_end(values);
    add_stop(site, reason);
    for (;;) ask(LISTING_STOPPED);
}

void npudbg_stop(const npudbg_site *site, const char *why) { stop_kernel(site_of(site), LISTING_TRAPS, "%s", why); }

/* Count what the listing costs this machine, and roughly the cycles that the card would take. */
void spend(int64_t more_effort, int64_t work) {
    effort += more_effort;
    listing->work += work;
    core->block.work += work;
    if (steps + effort > last_effort) stop_kernel(core->block.site, LISTING_ENDLESS, "is in a loop");
}

int64_t npudbg_cycles(void) {
    npudbg_this_core();
    return core->block.work + (steps - core->block.steps_at_start) * CYCLES_PER_STEP;
}

void tick(uintptr_t place) {
    loop_place = place;
    next_tick = steps + STEPS_PER_TICK;
    if (steps + effort > last_effort) stop_kernel(site_at(place, "The code"), LISTING_ENDLESS, "is in a loop");
}

/* List the scalar code since the latest instruction, if it was long. */
void note_scalar_code(void) {
    int64_t cycles = (steps - steps_at_row) * CYCLES_PER_STEP;
    uintptr_t place = loop_place;
    steps_at_row = steps;
    next_tick = steps + QUIET_STEPS;
    loop_place = 0;
    if (!place) return;
    listing->work += cycles;
    int64_t number = add_mark(site_at(place, "A loop"), NPUDBG_OP_SCALAR_CODE, NPUDBG_PIPE_SCALAR, 0);
    if (number >= 0) row_at(number)[COLUMN_CYCLES] = cycles;
}

static bool is_invited(const struct core *other, int reach) {
    int64_t own = core->block.number, number = other->block.number;
    bool is_alike = (own % lanes() == 0) == (number % lanes() == 0), is_near = own / lanes() == number / lanes();
    if (reach == EVERY_CORE) return true;
    return reach == ALL_OF_A_KIND ? is_alike : is_near && is_alike == (reach == VECTORS_OF_A_GROUP);
}

static void deliver(int64_t site, int64_t meeting, int reach, int flag) {
    for (int at = 0; at < core_count; at++) {
        if (!cores[at]->block.is_live || !is_invited(cores[at], reach)) continue;
        __typeof__(core->block.inbox[0]) *inbox = &cores[at]->block.inbox[flag];
        if (inbox->count == FLAG_NUMBERS - 1)
            stop_kernel(site, LISTING_MISUSE, "sets flag %d over 15 times with no wait", flag);
        inbox->meetings[(inbox->first + inbox->count++) % FLAG_NUMBERS] = meeting;
    }
}

/* Arrive at the next meeting of a flag between cores. `count` cores take part, or with 0 all that it reaches. */
void npudbg_arrive(const npudbg_site *place, int pipe, int reach, int flag, int64_t count) {
    int64_t site = site_of(place), lane = core->block.number % lanes(), of_kind = lane ? lanes() - 1 : 1;
    if (flag < 0 || flag >= MEETING_FLAGS) stop_kernel(site, LISTING_MISUSE, "is given the flag %d", flag);
    if (count <= 0)
        count = reach == EVERY_CORE      ? listing->blocks * lanes()
                : reach == ALL_OF_A_KIND ? listing->blocks * of_kind
                                         : of_kind;
    int64_t group = reach == ALL_OF_A_KIND || reach == EVERY_CORE ? 0 : core->block.number / lanes();
    int64_t key = ((group * 4 + reach) * 2 + (lane && reach != EVERY_CORE)) * MEETING_FLAGS + flag;
    int64_t round = core->block.inbox[flag].arrivals++;
    struct meeting *meeting = meetings;
    while (meeting < meetings + open_count && (meeting->key != key || meeting->round != round)) meeting++;
    if (meeting == meetings + sizeof meetings / sizeof *meetings)
        stop_kernel(site, LISTING_MISUSE, "sets flags that nothing waits for");
    if (meeting == meetings + open_count) meetings[open_count++] = (struct meeting){key, round, meeting_count++, 0};
    int64_t number = add_mark(site, NPUDBG_OP_ARRIVE, pipe, 0), met = meeting->number;
    if (number >= 0) row_at(number)[COLUMN_PARTNER] = met;
    bool is_whole = ++meeting->arrivals == count;
    if (is_whole) *meeting = meetings[--open_count];
    if (is_whole) deliver(site, met, reach, flag);
    if (reach == OTHERS_OF_A_GROUP)
        give_way_to_blocks(); /* So that the others take their flags before too many wait. */
}

void npudbg_meet(const npudbg_site *place, int flag) {
    int64_t site = core->block.site = site_of(place);
    if (flag < 0 || flag >= MEETING_FLAGS) stop_kernel(site, LISTING_MISUSE, "is given the flag %d", flag);
    __typeof__(core->block.inbox[0]) *inbox = &core->block.inbox[flag];
    while (inbox->count == 0) {
        core->block.awaited_flag = flag + 1;
        give_way_to_blocks();
    }
    core->block.awaited_flag = 0;
    int64_t number = add_mark(site, NPUDBG_OP_MEET, NPUDBG_PIPE_SCALAR, 0);
    if (number >= 0) row_at(number)[COLUMN_PARTNER] = inbox->meetings[inbox->first];
    inbox->first = (inbox->first + 1) % FLAG_NUMBERS;
    inbox->count--;
}

static void run_block(void) {
    char arguments[listing->kernel->argument_bytes + 1] __attribute__((aligned(64)));
    memcpy(arguments, listing->arguments, listing->kernel->argument_bytes);
    listing->kernel->enter(listing->body, arguments);
    finish_store();
    note_scalar_code();
    run_pending();
    end_flags(core);
    core->block.is_live = false;
    ask(SWITCH);
}

static struct core *new_core(int number) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    struct core *made = calloc(1, sizeof *made);
    if (!made) return NULL;
    char *stack = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    void *wish = (void *)(FIRST_CHIP + ((uintptr_t)number << 32));
    made->chip = mmap(wish, NPUDBG_SPACE_GM * LISTING_SPACE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    made->tracks = calloc(GLOBAL_TRACKS + LISTING_SPACE_BYTES / BLOCK_BYTES, sizeof *made->tracks);
    if (stack == MAP_FAILED || made->chip == MAP_FAILED || !made->tracks) return NULL;
    mprotect(stack, GUARD_BYTES, PROT_NONE);
    made->stack = stack + GUARD_BYTES;
    made->registers = (npudbg_core *)(made->stack + STACK_BYTES) - 1; /* There the hooks take it for a variable. */
    return made;
}

static void start_block(struct core *fresh, int64_t number) {
    int64_t lane = number % lanes();
    bool is_cube =
        lanes() > 1 ? lane == 0 : listing->kind == NPUDBG_CORES_CUBE || listing->kind == NPUDBG_CORES_UNNAMED_CUBE;
    memset(&fresh->block, 0, sizeof fresh->block);
    fresh->block.is_live = true;
    fresh->block.number = number;
    fresh->block.stamp = ++stamps;
    fresh->block.steps_at_start = steps;
    last_effort = steps + effort + listing->most_effort;
    for (int kind = 0; kind < 3; kind++) fresh->block.synced[kind] = serial_base + listing->count - 1;
    *fresh->registers = (npudbg_core){
        .block = number / lanes(),
        .blocks = listing->blocks,
        .lane = lane ? lane - 1 : 0,
        .lanes = lane ? lanes() - 1 : 1,
        .tiling_key = listing->tiling_key,
        .mask = {-1, -1},
        .nd_count = 1,
        .is_cube = is_cube || !listing->is_split,
        .is_vector = !is_cube || !listing->is_split,
    };
    for (int space = 0; space < NPUDBG_SPACE_GM; space++)
        if (space == NPUDBG_SPACE_UB ? fresh->registers->is_vector : fresh->registers->is_cube)
            memset(fresh->chip + space * LISTING_SPACE_BYTES, LISTING_FRESH_BYTE, listing->capacities[space]);
    listing->chips[number] = (intptr_t)fresh->chip;
    getcontext(&fresh->context);
    fresh->context.uc_stack = (stack_t){.ss_sp = fresh->stack, .ss_size = STACK_BYTES - 2 * sizeof(npudbg_core)};
    makecontext(&fresh->context, run_block, 0);
}

/* Start the next block of the launch on cores that are free: one core, or a cube core with its vector cores. */
static bool start_group(void) {
    int64_t groups = lanes() == 1 && listing->kind != NPUDBG_CORES_CUBE && listing->kind != NPUDBG_CORES_UNNAMED_CUBE
                         ? listing->vector_cores
                         : listing->cube_cores;
    for (int first = 0; started < listing->blocks && first < groups * lanes() && first + lanes() <= MOST_CORES;
         first += lanes()) {
        bool is_free = true;
        for (int at = first; at < first + lanes(); at++) {
            if (!cores[at] && !(cores[at] = new_core(at))) return false;
            is_free &= !cores[at]->block.is_live;
        }
        if (!is_free) continue;
        for (int lane = 0; lane < lanes(); lane++) start_block(cores[first + lane], started * lanes() + lane);
        if (core_count < first + lanes()) core_count = first + lanes();
        started++;
        present = first;
        return true;
    }
    return false;
}

static bool can_run(const struct core *one) {
    return one->block.is_live && (!one->block.awaited_flag || one->block.inbox[one->block.awaited_flag - 1].count);
}

/* Pick the core that runs next. The cores take turns, and a new block starts when the turn has passed them all. */
static bool pick_core(void) {
    for (int at = present + 1; at < core_count; at++)
        if (can_run(cores[present = at])) return true;
    if (start_group()) return true;
    for (present = 0; present < core_count; present++)
        if (can_run(cores[present])) return true;
    return false;
}

static int end_of_all(void) {
    for (int at = 0; at < core_count; at++) {
        if (!cores[at]->block.is_live) continue;
        core = cores[at];
        snprintf(listing->message, sizeof listing->message, "waits for ever for other blocks: %s",
                 started < listing->blocks ? "the launch has more blocks than the chip has cores, so some never start"
                                           : "not all of them make the matching call");
        add_stop(core->block.site, LISTING_HANGS);
        return LISTING_STOPPED;
    }
    return started < listing->blocks ? LISTING_NO_MEMORY : LISTING_DONE;
}

static uintptr_t place_of(const ucontext_t *context) {
#if defined(__x86_64__)
    return context->uc_mcontext.gregs[REG_RIP];
#elif defined(__aarch64__)
    return context->uc_mcontext.pc;
#else
    return 0;
#endif
}

static void on_signal(int number, siginfo_t *info, void *context) {
    if (is_listing && kernel_stack != NO_STACK) {
        listing->address = (intptr_t)info->si_addr;
        listing->size = number;
        bool is_overflow = number == SIGSEGV && (uintptr_t)info->si_addr - (kernel_stack - GUARD_BYTES) < GUARD_BYTES;
        add_stop(site_at(place_of(context) + 1, "The code"), is_overflow ? LISTING_TOO_DEEP : LISTING_SIGNAL);
        request = LISTING_STOPPED;
        setcontext(&scheduler);
    }
    for (int at = 0; at < SIGNAL_COUNT; at++) /* It is not the kernel's, so it goes where it would have gone. */
        if (SIGNALS[at] == number) sigaction(number, &earlier_actions[at], NULL);
    if (info->si_code <= 0) raise(number);
}

EXPORTED void npudbg_begin_listing(listing_state *state) {
    static char signal_stack[1 << 16];
    struct sigaction ours = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    listing = state;
    is_listing = true;
    core = NULL;
    present = core_count = open_count = started = steps = effort = steps_at_row = meeting_count = loop_place = 0;
    listing->work = listing->polls = 0;
    request = SWITCH;
    begin_rows();
    begin_memory();
    sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, &earlier_signal_stack);
    for (int at = 0; at < SIGNAL_COUNT; at++) sigaction(SIGNALS[at], &ours, &earlier_actions[at]);
}

/* Run the kernel until it needs Python, and return its request. */
EXPORTED int npudbg_resume(void) {
    do {
        if (request == SWITCH) {
            if (!pick_core()) return end_of_all();
            core = cores[present];
            steps_at_row = steps;
            next_tick = steps + QUIET_STEPS;
        }
        npudbg_block_index = core->registers->block;
        npudbg_block_count = listing->blocks;
        kernel_stack = (uintptr_t)core->stack;
        swapcontext(&scheduler, &core->context);
        kernel_stack = NO_STACK;
    } while (request == SWITCH);
    return request;
}

EXPORTED void npudbg_end_listing(void) {
    for (int at = 0; at < core_count; at++) {
        if (cores[at]->block.is_live) end_flags(cores[at]);
        cores[at]->block.is_live = false;
    }
    for (int at = 0; at < SIGNAL_COUNT; at++) sigaction(SIGNALS[at], &earlier_actions[at], NULL);
    sigaltstack(&earlier_signal_stack, NULL);
    is_listing = false;
}
