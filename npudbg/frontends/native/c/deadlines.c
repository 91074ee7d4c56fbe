/* Turns a deadline on the wall clock back into the length of time that the program asked for.

   A program makes a deadline by adding a length to a reading of the clock. Measured from that reading, the length is
   the same in every run, however long the thread took to get to its wait. */
#define _GNU_SOURCE
#include <sys/select.h> /* Not sys/time.h, whose declaration of gettimeofday differs between releases of glibc. */

#include "library.h"

static const double OLDEST_READING_S = 0.25, LONGEST_WAIT_S = 1e9;

/* The thread's latest reading of CLOCK_REALTIME and of CLOCK_MONOTONIC, until a wait has used it. */
static __thread struct timespec readings[2];

static struct timespec *reading_of(clockid_t clock) {
    if (clock == CLOCK_REALTIME) return &readings[0];
    return clock == CLOCK_MONOTONIC ? &readings[1] : NULL;
}

EXPORTED int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = REAL(clock_gettime)(clock, now);
    if (result == 0 && !in_runtime && reading_of(clock)) *reading_of(clock) = *now;
    return result;
}

EXPORTED int gettimeofday(struct timeval *now, void *zone) {
    int result = REAL(gettimeofday)(now, zone);
    if (result == 0 && !in_runtime && now) readings[0] = (struct timespec){now->tv_sec, now->tv_usec * 1000};
    return result;
}

static double seconds_between(const struct timespec *start, const struct timespec *end) {
    return (double)(end->tv_sec - start->tv_sec) + (end->tv_nsec - start->tv_nsec) * 1e-9;
}

double seconds_until(clockid_t clock, const struct timespec *deadline) {
    struct timespec start, *reading = reading_of(clock);
    REAL(clock_gettime)(clock, &start);
    if (reading && seconds_between(reading, &start) < OLDEST_READING_S) start = *reading;
    if (reading) *reading = (struct timespec){0};
    double left = seconds_between(&start, deadline);
    if (left <= 0) return 0;
    return left < LONGEST_WAIT_S ? left + 1e-9 : LONGEST_WAIT_S; /* The sum must not fall short by a rounding. */
}
