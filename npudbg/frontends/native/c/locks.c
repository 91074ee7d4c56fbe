/* Makes mutexes, condition variables, semaphores, barriers and futexes order the program's threads, and makes their
   waits hand the turn over.

   The C library's objects stay in charge of who holds what. A thread that would block on one queues itself at its
   address in the runtime, tries once more, and parks there. Objects that processes share are left alone. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "library.h"

enum { FOR_EVER = -1, ALL = INT_MAX };
enum { SHARED_MUTEX = 128, SHARED_CONDITION = 1, MONOTONIC_CONDITION = 2, ONCE_RUNS = 1 }; /* glibc's flags. */

static const double LOOK_AGAIN_S = 0.1;
static const char A_MUTEX[] = "a mutex", A_SEMAPHORE[] = "a semaphore";
static int queued_threads;
static __thread const void *latest_released;
static __thread unsigned long crossings_at_release;

static bool is_seen(void) { return switches.has_threads && is_program(); }

/* A thread that takes and releases one lock over and over, with nothing between, has nothing new to tell or learn. */
static bool is_repeat(const void *address) {
    return address == latest_released && crossings == crossings_at_release && !guards_memory();
}

static void queue_at(const void *address) {
    __atomic_add_fetch(&queued_threads, 1, __ATOMIC_SEQ_CST);
    hook_queues(address);
}

/* Leave the queue once woken, or after that many seconds. Return whether the thread was woken. */
static bool park(const void *address, const char *noun, double seconds) {
    int holder = noun == A_MUTEX ? ((const pthread_mutex_t *)address)->__data.__owner : 0;
    bool was_woken = hook_parks(address, noun, seconds, holder);
    __atomic_sub_fetch(&queued_threads, 1, __ATOMIC_SEQ_CST);
    return was_woken;
}

static void wake(const void *address, int count) {
    if (__atomic_load_n(&queued_threads, __ATOMIC_SEQ_CST)) hook_wakes(address, count);
}

static void acquired(const void *address) {
    if (!is_repeat(address)) hook_acquired(address);
}

static void releasing(const void *address) {
    if (!is_repeat(address)) hook_releases(address);
    latest_released = address;
    crossings_at_release = crossings;
}

static double seconds_left(clockid_t clock, const struct timespec *deadline) {
    return deadline ? seconds_until(clock, deadline) : FOR_EVER;
}

/* A server's main thread waits for its signal handler. The runtime cannot hear a handler that interrupts it, so that
   thread looks again and again, and its wait is no deadlock. */
static bool may_await_signal(void) {
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP, SIGALRM, SIGUSR1, SIGUSR2};
    if (REAL(syscall)(SYS_gettid) != getpid()) return false;
    for (unsigned i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction action;
        if (sigaction(signals[i], NULL, &action) == 0 && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN)
            return true;
    }
    return false;
}

/* Repeat `attempt` until it no longer says EBUSY, and wait in virtual time between. */
static int acquire(void *object, const char *noun, int (*attempt)(void *), clockid_t clock,
                   const struct timespec *deadline) {
    int error = attempt(object);
    while (error == EBUSY) {
        queue_at(object);
        error = attempt(object);
        bool looks_again = !deadline && noun == A_SEMAPHORE && may_await_signal();
        double seconds = looks_again ? LOOK_AGAIN_S : seconds_left(clock, deadline);
        bool was_woken = park(object, noun, error == EBUSY ? seconds : 0);
        if (error == EBUSY) error = was_woken || looks_again ? attempt(object) : ETIMEDOUT;
    }
    if (error == 0) acquired(object);
    return error;
}

static int tried(void *object, int error) {
    if (error == 0) acquired(object);
    if (error == EBUSY) hook_yields();
    return error;
}

static int release(void *object, int (*unlock)(void *)) {
    releasing(object);
    int error = unlock(object);
    wake(object, ALL);
    return error;
}

/* Mutexes. */

static bool is_seen_mutex(pthread_mutex_t *mutex) { return is_seen() && !(mutex->__data.__kind & SHARED_MUTEX); }

static int try_mutex(void *mutex) { return REAL(pthread_mutex_trylock)(mutex); }

static int unlock_mutex(void *mutex) { return REAL(pthread_mutex_unlock)(mutex); }

EXPORTED int pthread_mutex_lock(pthread_mutex_t *mutex) {
    return is_seen_mutex(mutex) ? acquire(mutex, A_MUTEX, try_mutex, 0, NULL) : REAL(pthread_mutex_lock)(mutex);
}

EXPORTED int pthread_mutex_trylock(pthread_mutex_t *mutex) {
    return is_seen_mutex(mutex) ? tried(mutex, try_mutex(mutex)) : try_mutex(mutex);
}

EXPORTED int pthread_mutex_timedlock(pthread_mutex_t *mutex, const struct timespec *deadline) {
    if (is_seen_mutex(mutex)) return acquire(mutex, A_MUTEX, try_mutex, CLOCK_REALTIME, deadline);
    return REAL(pthread_mutex_timedlock)(mutex, deadline);
}

EXPORTED int pthread_mutex_unlock(pthread_mutex_t *mutex) {
    return is_seen_mutex(mutex) ? release(mutex, unlock_mutex) : unlock_mutex(mutex);
}

/* Locks for readers and writers. */

static bool is_seen_rwlock(pthread_rwlock_t *lock) { return is_seen() && !lock->__data.__shared; }

static int try_reading(void *lock) { return REAL(pthread_rwlock_tryrdlock)(lock); }

static int try_writing(void *lock) { return REAL(pthread_rwlock_trywrlock)(lock); }

static int unlock_rwlock(void *lock) { return REAL(pthread_rwlock_unlock)(lock); }

EXPORTED int pthread_rwlock_rdlock(pthread_rwlock_t *lock) {
    return is_seen_rwlock(lock) ? acquire(lock, "a lock", try_reading, 0, NULL) : REAL(pthread_rwlock_rdlock)(lock);
}

EXPORTED int pthread_rwlock_wrlock(pthread_rwlock_t *lock) {
    return is_seen_rwlock(lock) ? acquire(lock, "a lock", try_writing, 0, NULL) : REAL(pthread_rwlock_wrlock)(lock);
}

EXPORTED int pthread_rwlock_tryrdlock(pthread_rwlock_t *lock) {
    return is_seen_rwlock(lock) ? tried(lock, try_reading(lock)) : try_reading(lock);
}

EXPORTED int pthread_rwlock_trywrlock(pthread_rwlock_t *lock) {
    return is_seen_rwlock(lock) ? tried(lock, try_writing(lock)) : try_writing(lock);
}

EXPORTED int pthread_rwlock_unlock(pthread_rwlock_t *lock) {
    return is_seen_rwlock(lock) ? release(lock, unlock_rwlock) : unlock_rwlock(lock);
}

/* Condition variables. */

static bool is_seen_condition(pthread_cond_t *condition) {
    return is_seen() && !(condition->__data.__wrefs & SHARED_CONDITION);
}

static int await(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock, const struct timespec *deadline) {
    double seconds = !deadline && may_await_signal() ? LOOK_AGAIN_S : seconds_left(clock, deadline);
    queue_at(condition);
    release(mutex, unlock_mutex);
    bool was_woken = park(condition, "a condition variable", seconds);
    acquire(mutex, A_MUTEX, try_mutex, 0, NULL);
    return was_woken || !deadline ? 0 : ETIMEDOUT; /* A wait may always end for no reason. */
}

EXPORTED int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *mutex) {
    return is_seen_condition(condition) ? await(condition, mutex, 0, NULL) : REAL(pthread_cond_wait)(condition, mutex);
}

EXPORTED int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline) {
    if (!is_seen_condition(condition)) return REAL(pthread_cond_timedwait)(condition, mutex, deadline);
    bool is_monotonic = condition->__data.__wrefs & MONOTONIC_CONDITION;
    return await(condition, mutex, is_monotonic ? CLOCK_MONOTONIC : CLOCK_REALTIME, deadline);
}

EXPORTED int pthread_cond_signal(pthread_cond_t *condition) {
    if (is_seen()) wake(condition, 1);
    return REAL(pthread_cond_signal)(condition);
}

EXPORTED int pthread_cond_broadcast(pthread_cond_t *condition) {
    if (is_seen()) wake(condition, ALL);
    return REAL(pthread_cond_broadcast)(condition);
}

#if __GLIBC_PREREQ(2, 30)
EXPORTED int pthread_mutex_clocklock(pthread_mutex_t *mutex, clockid_t clock, const struct timespec *deadline) {
    if (is_seen_mutex(mutex)) return acquire(mutex, A_MUTEX, try_mutex, clock, deadline);
    return REAL(pthread_mutex_clocklock)(mutex, clock, deadline);
}

EXPORTED int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock,
                                    const struct timespec *deadline) {
    if (is_seen_condition(condition)) return await(condition, mutex, clock, deadline);
    return REAL(pthread_cond_clockwait)(condition, mutex, clock, deadline);
}
#endif

/* Semaphores. In glibc's, the word after the 64 bits of the value is zero unless processes share it. */

static bool is_seen_semaphore(sem_t *semaphore) { return is_seen() && ((const int *)semaphore)[2] == 0; }

static int try_semaphore(void *semaphore) {
    if (REAL(sem_trywait)(semaphore) == 0) return 0;
    return errno == EAGAIN ? EBUSY : errno;
}

static int post_semaphore(void *semaphore) { return REAL(sem_post)(semaphore); }

static int with_errno(int error) {
    if (error) errno = error == EBUSY ? EAGAIN : error;
    return error ? -1 : 0;
}

EXPORTED int sem_wait(sem_t *semaphore) {
    if (!is_seen_semaphore(semaphore)) return REAL(sem_wait)(semaphore);
    return with_errno(acquire(semaphore, A_SEMAPHORE, try_semaphore, 0, NULL));
}

EXPORTED int sem_timedwait(sem_t *semaphore, const struct timespec *deadline) {
    if (!is_seen_semaphore(semaphore)) return REAL(sem_timedwait)(semaphore, deadline);
    return with_errno(acquire(semaphore, A_SEMAPHORE, try_semaphore, CLOCK_REALTIME, deadline));
}

EXPORTED int sem_trywait(sem_t *semaphore) {
    if (!is_seen_semaphore(semaphore)) return REAL(sem_trywait)(semaphore);
    return with_errno(tried(semaphore, try_semaphore(semaphore)));
}

EXPORTED int sem_post(sem_t *semaphore) {
    return is_seen_semaphore(semaphore) ? release(semaphore, post_semaphore) : post_semaphore(semaphore);
}

/* Barriers. glibc's third word is the number of threads, and its fourth says whether processes share it. */

EXPORTED int pthread_barrier_wait(pthread_barrier_t *barrier) {
    const unsigned *words = (const unsigned *)barrier;
    if (!is_seen() || words[3]) return REAL(pthread_barrier_wait)(barrier);
    releasing(barrier);
    bool is_last = hook_arrives(barrier, words[2]);
    acquired(barrier);
    return is_last ? PTHREAD_BARRIER_SERIAL_THREAD : 0;
}

/* std::call_once. */

static int is_once_busy(void *once) { return __atomic_load_n((int *)once, __ATOMIC_ACQUIRE) & ONCE_RUNS ? EBUSY : 0; }

static void wake_after_once(pthread_once_t **once) { wake(*once, ALL); }

EXPORTED int pthread_once(pthread_once_t *once, void (*function)(void)) {
    if (!is_seen()) return REAL(pthread_once)(once, function);
    acquire(once, "a call_once", is_once_busy, 0, NULL);
    if (*once != PTHREAD_ONCE_INIT) return REAL(pthread_once)(once, function);
    __attribute__((cleanup(wake_after_once))) pthread_once_t *running = once; /* The function may throw. */
    int error = REAL(pthread_once)(running, function);
    releasing(once);
    return error;
}

/* The C++ library builds futures, latches, atomic waits and the guards of static variables on futexes. */

static long wait_at_futex(const int *word, int expected, double seconds) {
    queue_at(word);
    bool has_changed = __atomic_load_n(word, __ATOMIC_SEQ_CST) != expected;
    bool was_woken = park(word, "a future, a latch or an atomic", has_changed ? 0 : seconds);
    acquired(word);
    if (was_woken) return 0;
    errno = has_changed ? EAGAIN : ETIMEDOUT;
    return -1;
}

EXPORTED long syscall(long number, ...) {
    long words[6];
    va_list given;
    va_start(given, number);
    for (int i = 0; i < 6; i++) words[i] = va_arg(given, long);
    va_end(given);
    if (number == SYS_futex && is_seen()) {
        const int *word = (const int *)words[0];
        const struct timespec *time = (const struct timespec *)words[3];
        clockid_t clock = words[1] & FUTEX_CLOCK_REALTIME ? CLOCK_REALTIME : CLOCK_MONOTONIC;
        switch ((int)words[1] & FUTEX_CMD_MASK) {
        case FUTEX_WAIT:
            return wait_at_futex(word, (int)words[2], time ? seconds_of(time) : FOR_EVER);
        case FUTEX_WAIT_BITSET:
            return wait_at_futex(word, (int)words[2], seconds_left(clock, time));
        case FUTEX_WAKE:
        case FUTEX_WAKE_BITSET:
            releasing(word);
            wake(word, ALL);
        }
    }
    return REAL(syscall)(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}
