/* Makes the program's threads, joins and sleeps take part in virtual time. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "library.h"

enum role { RUNTIMES, PROGRAMS, BYSTANDER };

struct start {
    void *(*function)(void *);
    void *argument;
    enum role role;
    uint64_t token;
};

static pthread_key_t ending;

/* Thread-local destructors have run by now, and they may have called the runtime. */
static void end_thread(void *unused) {
    (void)unused;
    hook_thread_ends();
    drop_thread_state();
}

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&ending, end_thread); }

static void *begin_thread(void *pointer) {
    struct start start = *(struct start *)pointer;
    free(pointer);
    in_runtime = start.role == RUNTIMES;
    if (start.role == PROGRAMS) {
        keep_thread_state();
        pthread_setspecific(ending, &ending);
        hook_thread_begins(start.token);
    }
    return start.function(start.argument);
}

/* The workers of these libraries compute side by side and spin on each other, so they cannot take turns. */
static bool is_compute_pool(void *function) {
    static const char *const names[] = {"libgomp", "libomp", "libiomp", "blas", "libmkl", "libtbb", "libggml"};
    Dl_info found;
    if (!dladdr(function, &found) || !found.dli_fname) return false;
    for (unsigned i = 0; i < sizeof names / sizeof *names; i++)
        if (strstr(basename(found.dli_fname), names[i]) && strstr(found.dli_fname, ".so")) return true;
    return false;
}

EXPORTED int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*function)(void *),
                            void *argument) {
    struct start *start = malloc(sizeof *start);
    if (!start) return EAGAIN;
    bool takes_part = !in_runtime && can_own_python() && !is_compute_pool((void *)function);
    uint64_t token = takes_part ? hook_thread_starts() : 0;
    *start = (struct start){function, argument, in_runtime ? RUNTIMES : token ? PROGRAMS : BYSTANDER, token};
    int error = REAL(pthread_create)(thread, attributes, begin_thread, start);
    if (error) free(start);
    if (token) hook_thread_started(token, error ? 0 : (uint64_t)*thread);
    return error;
}

EXPORTED int pthread_join(pthread_t thread, void **result) {
    if (is_program() && switches.has_threads) hook_joins((uint64_t)thread);
    return REAL(pthread_join)(thread, result);
}

EXPORTED int sched_yield(void) {
    if (is_program() && switches.has_threads) hook_yields();
    return REAL(sched_yield)();
}

static bool is_valid(const struct timespec *time) {
    return time && time->tv_sec >= 0 && time->tv_nsec >= 0 && time->tv_nsec < 1000000000;
}

static bool has_slept(double seconds) {
    if (!is_program() || !hook_sleeps(seconds)) return false;
    if (switches.shares_memory) hook_hears(); /* It may poll in any way, such as with stat. */
    return true;
}

EXPORTED unsigned sleep(unsigned seconds) { return has_slept(seconds) ? 0 : REAL(sleep)(seconds); }

EXPORTED int usleep(useconds_t microseconds) { return has_slept(microseconds * 1e-6) ? 0 : REAL(usleep)(microseconds); }

EXPORTED int nanosleep(const struct timespec *time, struct timespec *left) {
    return is_valid(time) && has_slept(seconds_of(time)) ? 0 : REAL(nanosleep)(time, left);
}

EXPORTED int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
    if (is_valid(time) && has_slept(flags & TIMER_ABSTIME ? seconds_until(clock, time) : seconds_of(time))) return 0;
    return REAL(clock_nanosleep)(clock, flags, time, left);
}
