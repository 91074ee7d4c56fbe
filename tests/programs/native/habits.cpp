// What real programs do around their calls: report threads, exception callbacks, signals, forks, OpenMP and exits.
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <clocale>
#include <thread>

#include "kit.h"

static aclrtContext context;

// As the vendor's samples do it: the thread starts before it is subscribed, and a plain flag ends it.
static void report_thread() {
    static volatile bool is_over;
    pthread_t thread;
    int calls = 0;
    aclrtStream stream = new_stream();
    auto serve = [](void *) -> void * {
        OK(aclrtSetCurrentContext(context));
        while (!is_over) aclrtProcessReport(100);
        return nullptr;
    };
    OK(pthread_create(&thread, nullptr, serve, nullptr));
    OK(aclrtSubscribeReport(thread, stream));
    for (int i = 0; i < 3; i++)
        OK(aclrtLaunchCallback([](void *count) { ++*static_cast<int *>(count); }, &calls, ACL_CALLBACK_BLOCK, stream));
    OK(aclrtSynchronizeStream(stream));
    EXPECT(calls, 3);
    is_over = true;
    OK(pthread_join(thread, nullptr));
    OK(aclrtUnSubscribeReport(thread, stream));
    OK(aclrtDestroyStream(stream));
}

static void wait_for_a_signal() {
    static sem_t stop;
    sem_init(&stop, 0, 0);
    signal(SIGALRM, [](int) { sem_post(&stop); });
    itimerval soon = {{0, 0}, {0, 50000}};
    setitimer(ITIMER_REAL, &soon, nullptr);
    while (sem_wait(&stop) != 0) continue;
    signal(SIGALRM, SIG_DFL);
}

static void other_processes() {
    int status;
    if (fork() == 0) _exit(7);
    while (wait(&status) > 0) EXPECT(WEXITSTATUS(status), 7);  // No helper of npudbg's is among the children.
    OK(system("true"));
}

static void compute_in_parallel() {
    int sum = 0;
#pragma omp parallel for num_threads(3) reduction(+ : sum)
    for (int i = 1; i <= 100; i++) sum += i;
    EXPECT(sum, 5050);
}

int main() {
    struct sigaction interrupt;
    OK(aclrtSetDevice(0));
    OK(aclrtGetCurrentContext(&context));
    OK(strcmp(setlocale(LC_ALL, nullptr), "C"));
    OK(sigaction(SIGINT, nullptr, &interrupt));
    TRUE(interrupt.sa_handler == SIG_DFL || interrupt.sa_handler == SIG_IGN);
    report_thread();
    wait_for_a_signal();
    other_processes();
    compute_in_parallel();
    std::thread([] { puts("done"), exit(0); }).join();
    return 1;
}
