// One thread fills a buffer and hands it to another, in every way that C++ and POSIX offer. All are correct.
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <future>
#include <latch>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "kit.h"

using namespace std::chrono_literals;

static aclrtContext context;
static char *buffer;

static void fill() {
    OK(aclrtSetCurrentContext(context));
    aclrtStream stream = new_stream();
    OK(aclrtMemsetAsync(buffer, MIB, 1, MIB, stream));
    OK(aclrtSynchronizeStream(stream));
    OK(aclrtDestroyStream(stream));
}

// Runs `tell` on another thread after its fill, and `hear` on this one before its own.
template <typename Tell, typename Hear> void hand_over(Tell tell, Hear hear) {
    std::thread other([&] { fill(), tell(); });
    hear();
    fill();
    other.join();
}

static void by_condition(bool is_timed) {
    std::mutex mutex;
    std::condition_variable changed;
    bool is_ready = false;
    hand_over([&] { std::lock_guard held(mutex); is_ready = true; changed.notify_one(); },
              [&] {
                  std::unique_lock held(mutex);
                  if (is_timed) TRUE(changed.wait_for(held, 60s, [&] { return is_ready; }));
                  else changed.wait(held, [&] { return is_ready; });
              });
    std::unique_lock held(mutex);
    TRUE(changed.wait_for(held, 1ms) == std::cv_status::timeout);

    // The time between reading the clock and waiting differs from run to run. It must not change the simulated wait.
    auto deadline = std::chrono::steady_clock::now() + 5ms;
    for (volatile int spins = getpid() % 7 * 100000; spins > 0; spins = spins - 1) continue;
    TRUE(changed.wait_until(held, deadline) == std::cv_status::timeout);
}

template <typename Mutex, typename Pause> void by_polling(Pause pause) {
    Mutex mutex;
    bool is_ready = false;
    auto ready = [&] { std::lock_guard held(mutex); return is_ready; };
    hand_over([&] { std::lock_guard held(mutex); is_ready = true; }, [&] { while (!ready()) pause(); });
}

// The mutex is held before the program has any second thread, and while the runtime is called.
static void by_contended_mutex() {
    std::mutex mutex;
    std::unique_lock held(mutex);
    std::thread other([&] { std::lock_guard also_held(mutex); fill(); });
    fill();
    held.unlock();
    other.join();
}

static void by_call_once() {
    std::once_flag once;
    std::thread other([&] { std::call_once(once, fill); });
    std::call_once(once, fill);
    fill();
    other.join();
}

struct Owner {
    char *pointer = nullptr;
    ~Owner() { if (pointer) OK(aclrtFree(pointer)); }
};
static Owner freed_after_main;

int main() {
    OK(aclrtSetDevice(0));
    OK(aclrtGetCurrentContext(&context));
    freed_after_main.pointer = buffer = on_device(MIB);

    by_contended_mutex();
    std::thread(fill).join();
    fill();
    std::async(std::launch::async, fill).get();
    by_condition(false);
    by_condition(true);
    by_polling<std::mutex>([] { usleep(100); });
    by_polling<std::recursive_mutex>([] { std::this_thread::sleep_for(100us); });
    by_polling<std::shared_mutex>([] { std::this_thread::yield(); });
    by_call_once();

    std::promise<void> promise;
    hand_over([&] { promise.set_value(); }, [&] { promise.get_future().wait(); });
    std::latch latch(1);
    hand_over([&] { latch.count_down(); }, [&] { latch.wait(); });
    sem_t semaphore;
    sem_init(&semaphore, 0, 0);
    hand_over([&] { sem_post(&semaphore); }, [&] { sem_wait(&semaphore); });
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, nullptr, 2);
    hand_over([&] { pthread_barrier_wait(&barrier); }, [&] { pthread_barrier_wait(&barrier); });
    std::atomic<bool> is_ready(false);
    hand_over([&] { is_ready = true; }, [&] { while (!is_ready) usleep(100); });

    std::thread([] {
        static thread_local Owner freed_with_thread;
        OK(aclrtSetCurrentContext(context));
        freed_with_thread.pointer = on_device(8);
        pthread_exit(nullptr);
    }).join();
    std::thread([] { sleep(1000); }).detach();
    puts("done");
}
