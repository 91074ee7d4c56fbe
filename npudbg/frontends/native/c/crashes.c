/* Tells the runtime of a crash, and then lets it take its course. */
#define _GNU_SOURCE
#include <signal.h>
#include <time.h>

#include "library.h"

enum { PATIENCE_S = 10 };

static void on_crash(int number, siginfo_t *info, void *context) {
    (void)context;
    signal(number, SIG_DFL);
    if (!in_runtime) {
        /* The program may have crashed with a lock of malloc's in hand. Then the same signal ends the wait. */
        struct sigevent again = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
        struct itimerspec later = {.it_value.tv_sec = PATIENCE_S};
        timer_t timer;
        if (timer_create(CLOCK_MONOTONIC, &again, &timer) == 0) timer_settime(timer, 0, &later, NULL);
        hook_crashed(info->si_code > 0 ? info->si_addr : NULL);
    }
    if (info->si_code <= 0) raise(number); /* A real fault comes again by itself, at its own instruction. */
}

void catch_crashes(void) {
    static const int signals[] = {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL};
    struct sigaction ours = {.sa_sigaction = on_crash, .sa_flags = SA_SIGINFO | SA_NODEFER};
    for (unsigned i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction present;
        if (sigaction(signals[i], NULL, &present) == 0 && present.sa_handler == SIG_DFL)
            sigaction(signals[i], &ours, NULL);
    }
}
