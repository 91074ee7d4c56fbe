/* Brings Python into the program's process at the first call, and leads every call there.

   The library has no symbols of Python, since the process may be a Python already, of another build. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "library.h"
#include "paths.h" /* Generated: PYTHON_LIBRARY, PYTHON_PROGRAM and BRIDGE_MODULE. */

#define PYTHON(type, name) ((type)python_function(name))

struct switches switches;
bool owns_python;
unsigned long crossings;
__thread bool in_runtime;

static uint64_t (*dispatch)(void **slot, const char *name, const uint64_t *words);
static pthread_once_t started = PTHREAD_ONCE_INIT;
static __thread int state_of_fork;

/* LeakSanitizer, if the program has it, must not count what the interpreter keeps. */
void __lsan_disable(void) __attribute__((weak));
void __lsan_enable(void) __attribute__((weak));

static void give_up(const char *what, const char *why) {
    fprintf(stderr, "npudbg: %s: %s. Run `npudbg sdk` again, and source the set_env.sh that it names.\n", what, why);
    fflush(NULL);
    _exit(2);
}

void *next_function(const char *name) {
    /* Asked without a version, older releases of glibc answer with the condition variables of 2002. */
    void *found = strncmp(name, "pthread_cond_", 13) == 0 ? dlvsym(RTLD_NEXT, name, "GLIBC_2.3.2") : NULL;
    if (!found) found = dlsym(RTLD_NEXT, name);
    return found ? found : dlsym(RTLD_DEFAULT, name); /* Then the C library comes before this one. */
}

static void *python_function(const char *name) {
    void *found = dlsym(RTLD_DEFAULT, name);
    if (!found) give_up("this process's Python lacks a function", name);
    return found;
}

static int take_interpreter(void) { return PYTHON(int (*)(void), "PyGILState_Ensure")(); }

static void release_interpreter(int state) { PYTHON(void (*)(int), "PyGILState_Release")(state); }

bool can_own_python(void) { return owns_python || !dlsym(RTLD_DEFAULT, "Py_IsInitialized"); }

static bool has_python(void) {
    int (*is_initialized)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    return is_initialized && is_initialized();
}

/* Without this, Python would make the thread's state anew for every call. */
void keep_thread_state(void) {
    in_runtime = true;
    take_interpreter();
    PYTHON(void *(*)(void), "PyEval_SaveThread")();
    in_runtime = false;
}

void drop_thread_state(void) {
    enum { WAS_UNLOCKED = 1 };
    in_runtime = true; /* For good, since the thread is ending. */
    PYTHON(void (*)(void *), "PyEval_RestoreThread")(PYTHON(void *(*)(void), "PyGILState_GetThisThreadState")());
    release_interpreter(WAS_UNLOCKED);
}

static void before_fork(void) {
    state_of_fork = -1;
    if (in_runtime) return;
    in_runtime = true;
    state_of_fork = take_interpreter();
    PYTHON(void (*)(void), "PyOS_BeforeFork")();
}

static void after_fork(const char *function) {
    if (state_of_fork < 0) return;
    PYTHON(void (*)(void), function)();
    release_interpreter(state_of_fork);
    in_runtime = false;
}

static void after_fork_in_parent(void) { after_fork("PyOS_AfterFork_Parent"); }

static void after_fork_in_child(void) { after_fork("PyOS_AfterFork_Child"); }

static void start_python(void) {
    if (!dlsym(RTLD_DEFAULT, "Py_IsInitialized") && !dlopen(PYTHON_LIBRARY, RTLD_NOW | RTLD_GLOBAL))
        give_up("cannot load Python", dlerror());
    void *bridge = dlopen(BRIDGE_MODULE, RTLD_NOW);
    if (!bridge) give_up("cannot load npudbg's core", dlerror());
    const char *problem = ((const char *(*)(const char *))dlsym(bridge, "npudbg_start_python"))(PYTHON_PROGRAM);
    if (problem) give_up("cannot start Python", problem);
    owns_python = true;
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

/* Run a function of the program for the runtime. Python calls this without holding the interpreter. */
static uint64_t run_program_function(uint64_t (*function)(uint64_t, uint64_t, uint64_t), uint64_t first,
                                     uint64_t second, uint64_t third) {
    bool was_in_runtime = in_runtime;
    in_runtime = false;
    uint64_t result = function(first, second, third);
    in_runtime = was_in_runtime;
    return result;
}

static int set_in_runtime(int wanted) {
    bool was_in_runtime = in_runtime;
    in_runtime = wanted;
    return was_in_runtime;
}

static void connect_to_python(void) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    enum { SIGNAL_COUNT = sizeof signals / sizeof *signals };
    struct sigaction actions[SIGNAL_COUNT];
    for (int i = 0; i < SIGNAL_COUNT; i++) sigaction(signals[i], NULL, &actions[i]);

    stand_in_front(); /* Again, for the libraries that the program has opened since its start. */
    if (!has_python()) start_python();
    int state = take_interpreter();
    if (PYTHON(void *(*)(const char *), "PyImport_ImportModule")("npudbg.frontends.native.binding"))
        dispatch = PYTHON(void *(*)(const char *, int), "PyCapsule_Import")("npudbg._core.native.DISPATCH", 0);
    if (!dispatch) {
        PYTHON(void (*)(void), "PyErr_Print")();
        give_up("cannot import npudbg", "it must be installed for the Python that this process runs");
    }
    release_interpreter(state);
    hook_connected(owns_python, &switches, run_program_function, set_in_runtime);

    /* A handler in Python would run only at the next call, which may never come. */
    for (int i = 0; i < SIGNAL_COUNT && owns_python; i++) sigaction(signals[i], &actions[i], NULL);
    catch_crashes();
}

void start_runtime(void) {
    bool was_in_runtime = in_runtime;
    in_runtime = true;
    if (__lsan_disable) __lsan_disable();
    REAL(pthread_once)(&started, connect_to_python);
    if (__lsan_enable) __lsan_enable();
    in_runtime = was_in_runtime;
}

uint64_t cross(void **slot, const char *name, const uint64_t *words) {
    int error = errno;
    bool was_in_runtime = in_runtime;
    if (!*slot && !was_in_runtime) start_runtime();
    in_runtime = true;
    crossings++;
    if (__lsan_disable) __lsan_disable();
    uint64_t result = dispatch(slot, name, words);
    if (__lsan_enable) __lsan_enable();
    in_runtime = was_in_runtime;
    errno = error;
    return result;
}

/* This runs after the program's own exit handlers and static destructors, which may still call the runtime. The
   interpreter is never finalised, so even later calls find it whole. */
__attribute__((destructor)) static void end_run(void) {
    if (is_program()) hook_exits();
}

EXPORTED void aclAppLog(int level, const char *function, const char *file, uint32_t line, const char *format, ...) {
    char text[1024] = "";
    va_list values;
    (void)function, (void)file, (void)line; /* The call's stack says the same. */
    va_start(values, format);
    if (format) vsnprintf(text, sizeof text, format, values);
    va_end(values);
    hook_logs(level, text);
}
