/* What the parts of the toolkit's library share. */
#ifndef NPUDBG_LIBRARY_H
#define NPUDBG_LIBRARY_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#include "hooks.h" /* Generated from hooks.py: what the library tells the runtime. */

#define EXPORTED __attribute__((visibility("default")))

/* The C library's own version of a function that this library stands in front of. */
#define REAL(name)                                                    \
    ({                                                                \
        static __typeof__(name) *found;                               \
        if (!found) found = (__typeof__(name) *)next_function(#name); \
        found;                                                        \
    })

/* Python sets these too, through the `Switches` of program.py. */
struct switches {
    bool has_threads;       /* More than one thread runs the program's code, so its locks count. */
    bool shares_memory;     /* Another process uses its device memory, so what it reads from files counts. */
    const int *guard_count; /* How many ranges of pinned pages are protected. */
};

extern struct switches switches;
extern bool owns_python;        /* This library has started the interpreter, and the program is native code. */
extern unsigned long crossings; /* How often any thread has gone into the runtime. */
extern __thread bool in_runtime; /* The thread runs npudbg's code. That is always so for Python's own threads. */

void *next_function(const char *name);
bool can_own_python(void);
void start_runtime(void);
void keep_thread_state(void);
void drop_thread_state(void);
void catch_crashes(void);
void stand_in_front(void);
double seconds_until(clockid_t clock, const struct timespec *deadline);
uint64_t cross(void **slot, const char *name, const uint64_t *words);

/* Whether the caller is the code of a native program whose simulation has begun. */
static inline bool is_program(void) { return owns_python && !in_runtime; }

static inline bool guards_memory(void) { return switches.guard_count && *switches.guard_count; }

static inline double seconds_of(const struct timespec *time) { return time->tv_sec + time->tv_nsec * 1e-9; }

static inline uint64_t word_of_real(double real) {
    uint64_t word;
    memcpy(&word, &real, sizeof word);
    return word;
}

static inline double real_of_word(uint64_t word) {
    double real;
    memcpy(&real, &word, sizeof real);
    return real;
}

#endif
