/* A kernel's plain loads, stores and loops make no call of their own, so npudbg has the compiler add the calls that
   it has for sanitizers. These lines lead them to npudbg's library, and so no sanitizer is needed or disturbed. */
#ifndef NPUDBG_ASCENDC_INSTRUMENTED_H
#define NPUDBG_ASCENDC_INSTRUMENTED_H

#define NPUDBG_LEAD(name, own) __asm__(".set " #name ", npudbg_" #own);
#define NPUDBG_LEAD_ACCESSES(size) \
    NPUDBG_LEAD(__tsan_read##size, read##size)                    \
    NPUDBG_LEAD(__tsan_write##size, write##size)                    \
    NPUDBG_LEAD(__tsan_unaligned_read##size, read##size)                    \
    NPUDBG_LEAD(__tsan_unaligned_write##size, write##size)
#define NPUDBG_LEAD_ATOMIC(bits, name, own) NPUDBG_LEAD_NAMED(__tsan_atomic##bits##_##name, atomic##bits##_##own)
#define NPUDBG_LEAD_NAMED(name, own) NPUDBG_LEAD(name, own)
#define NPUDBG_LEAD_ATOMICS(bits)                           \
    NPUDBG_LEAD_ATOMIC(bits, load, load)                    \
    NPUDBG_LEAD_ATOMIC(bits, store, exchange)               \
    NPUDBG_LEAD_ATOMIC(bits, exchange, exchange)            \
    NPUDBG_LEAD_ATOMIC(bits, fetch_add, fetch_add)          \
    NPUDBG_LEAD_ATOMIC(bits, fetch_sub, fetch_sub)          \
    NPUDBG_LEAD_ATOMIC(bits, fetch_and, fetch_and)          \
    NPUDBG_LEAD_ATOMIC(bits, fetch_or, fetch_or)            \
    NPUDBG_LEAD_ATOMIC(bits, fetch_xor, fetch_xor)          \
    NPUDBG_LEAD_ATOMIC(bits, fetch_nand, fetch_nand)        \
    NPUDBG_LEAD_ATOMIC(bits, compare_exchange_strong, swap) \
    NPUDBG_LEAD_ATOMIC(bits, compare_exchange_weak, swap)   \
    NPUDBG_LEAD_ATOMIC(bits, compare_exchange_val, swap_value)

NPUDBG_LEAD(__sanitizer_cov_trace_pc, step)
NPUDBG_LEAD(__tsan_init, nothing)
NPUDBG_LEAD(__tsan_func_entry, nothing)
NPUDBG_LEAD(__tsan_func_exit, nothing)
NPUDBG_LEAD(__tsan_vptr_update, nothing)
NPUDBG_LEAD(__tsan_vptr_read, nothing)
NPUDBG_LEAD(__tsan_ignore_thread_begin, nothing)
NPUDBG_LEAD(__tsan_ignore_thread_end, nothing)
NPUDBG_LEAD(__tsan_read_range, read_range)
NPUDBG_LEAD(__tsan_write_range, write_range)
NPUDBG_LEAD(__tsan_atomic_thread_fence, fence)
NPUDBG_LEAD(__tsan_atomic_signal_fence, fence)
NPUDBG_LEAD(__tsan_memcpy, memmove)
NPUDBG_LEAD(__tsan_memmove, memmove)
NPUDBG_LEAD(__tsan_memset, memset)
NPUDBG_LEAD(memcpy, memmove)
NPUDBG_LEAD(memmove, memmove)
NPUDBG_LEAD(memset, memset)
NPUDBG_LEAD_ACCESSES(1)
NPUDBG_LEAD_ACCESSES(2)
NPUDBG_LEAD_ACCESSES(4)
NPUDBG_LEAD_ACCESSES(8)
NPUDBG_LEAD_ACCESSES(16)
NPUDBG_LEAD_ATOMICS(8)
NPUDBG_LEAD_ATOMICS(16)
NPUDBG_LEAD_ATOMICS(32)
NPUDBG_LEAD_ATOMICS(64)

#endif
