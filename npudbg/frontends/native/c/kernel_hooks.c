/* What a compiler's instrumentation calls: before each load and store, and in each basic block.

   ascendc/instrumented.h leads the sanitizers' names here. In host code these return at once. */
#include "kernel.h"

#define CALLER ((uintptr_t)__builtin_return_address(0))

static inline __attribute__((always_inline)) void hear(const volatile void *address, size_t size, bool writes,
                                                       uintptr_t place) {
    char here;
    if (is_on_kernel_stack(&here) && !is_on_kernel_stack((const void *)address))
        touch((uintptr_t)address, size, writes, place);
}

EXPORTED void npudbg_step(void) {
    char here;
    if (is_on_kernel_stack(&here) && ++steps >= next_tick) tick(CALLER);
}

EXPORTED void npudbg_nothing(void) {}

#define ACCESSES(size)                                                                     \
    EXPORTED void npudbg_read##size(void *address) { hear(address, size, false, CALLER); } \
    EXPORTED void npudbg_write##size(void *address) { hear(address, size, true, CALLER); }

ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)

EXPORTED void npudbg_read_range(void *address, size_t size) { hear(address, size, false, CALLER); }

EXPORTED void npudbg_write_range(void *address, size_t size) { hear(address, size, true, CALLER); }

EXPORTED void *npudbg_memmove(void *target, const void *source, size_t size) {
    hear(source, size, false, CALLER);
    hear(target, size, true, CALLER);
    return memmove(target, source, size);
}

EXPORTED void *npudbg_memset(void *target, int value, size_t size) {
    hear(target, size, true, CALLER);
    return memset(target, value, size);
}

/* The instrumentation also takes over the atomic operations of the host code in a kernel's file. */
#define CHANGE(bits, name, builtin)                                                                       \
    EXPORTED uint##bits##_t npudbg_atomic##bits##_##name(uint##bits##_t *address, uint##bits##_t value) { \
        return builtin(address, value, __ATOMIC_SEQ_CST);                                                 \
    }

#define ATOMICS(bits)                                                                                                  \
    CHANGE(bits, exchange, __atomic_exchange_n)                                                                        \
    CHANGE(bits, fetch_add, __atomic_fetch_add)                                                                        \
    CHANGE(bits, fetch_sub, __atomic_fetch_sub)                                                                        \
    CHANGE(bits, fetch_and, __atomic_fetch_and)                                                                        \
    CHANGE(bits, fetch_or, __atomic_fetch_or)                                                                          \
    CHANGE(bits, fetch_xor, __atomic_fetch_xor)                                                                        \
    CHANGE(bits, fetch_nand, __atomic_fetch_nand)                                                                      \
    EXPORTED uint##bits##_t npudbg_atomic##bits##_load(uint##bits##_t *address) {                                      \
        return __atomic_load_n(address, __ATOMIC_SEQ_CST);                                                             \
    }                                                                                                                  \
    EXPORTED int npudbg_atomic##bits##_swap(uint##bits##_t *address, uint##bits##_t *expected, uint##bits##_t value) { \
        return __atomic_compare_exchange_n(address, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);       \
    }                                                                                                                  \
    EXPORTED uint##bits##_t npudbg_atomic##bits##_swap_value(uint##bits##_t *address, uint##bits##_t expected,         \
                                                             uint##bits##_t value) {                                   \
        return __sync_val_compare_and_swap(address, expected, value);                                                  \
    }

ATOMICS(8)
ATOMICS(16)
ATOMICS(32)
ATOMICS(64)

EXPORTED void npudbg_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
