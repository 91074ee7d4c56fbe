// The words of Ascend C, and what npudbg's bisheng turns entries and launches into. It includes this file by itself.
#pragma once

#include "library.h"
#include "numbers.h"

#ifdef __NPUDBG_BISHENG__
#include "instrumented.h"
#define __global__ __npudbg_global__
#define __vector__ __npudbg_cores_vector__
#define __cube__ __npudbg_cores_cube__
#define __mix__(cubes, vectors) __npudbg_cores_mix##cubes##vectors##__
#define __CCE__ 1
#define __CCE_AICORE__ (__NPU_ARCH__ / 10)
#else
#define __global__
#define __vector__
#define __cube__
#define __mix__(cubes, vectors)
#endif
#ifndef __NPU_ARCH__
#define __NPU_ARCH__ 2201
#endif

#define __aicore__
#define __host__
#define __host_aicore__
#define __schedmode__(mode)
#define __gm__
#define __ubuf__
#define __cbuf__
#define __ca__
#define __cb__
#define __cc__
#define __forceinline__ inline
#define __inout_pipe__(...)
#define __in_pipe__(...)
#define __out_pipe__(...)
#define __BLOCK_LOCAL__
#ifndef GM_ADDR
#define GM_ADDR __gm__ uint8_t *
#endif

#if defined(__x86_64__)
__asm__(".ifndef npudbg_has_trap\n.set npudbg_has_trap, 1\n.macro trap\nud2\n.endm\n.endif");
#elif defined(__aarch64__)
__asm__(".ifndef npudbg_has_trap\n.set npudbg_has_trap, 1\n.macro trap\nbrk #0\n.endm\n.endif");
#endif

extern const volatile int64_t block_idx __asm__("npudbg_block_index");
extern const volatile int64_t block_num __asm__("npudbg_block_count");
inline int64_t get_block_idx() { return npudbg_this_core()->block; }
inline int64_t get_block_num() { return npudbg_this_core()->blocks; }
inline int64_t get_subblockid() { return npudbg_this_core()->lane; }
inline int64_t get_subblockdim() { return npudbg_this_core()->lanes; }

namespace npudbg {
// The line of a call. It is each call's last parameter, which no program gives.
struct Here : npudbg_site {
    struct Unsaid {};
    Here(Unsaid = Unsaid(), const char *file = __builtin_FILE(), int line = __builtin_LINE(),
         const char *function = __builtin_FUNCTION())
        : npudbg_site{file, function, "", line} {}
    const npudbg_site *as(const char *name) {
        call = name;
        return this;
    }
};

// How a kernel's arguments are packed: as the fields of a struct would be.
template <typename... Given>
struct Packing {
    static constexpr size_t count = sizeof...(Given);
    npudbg_parameter parameters[count + 1] = {};
    size_t size = 0;

    template <typename T>
    constexpr void add(size_t at) {
        using Pointed = std::remove_cv_t<std::remove_pointer_t<T>>;
        size = (size + alignof(T) - 1) / alignof(T) * alignof(T);
        parameters[at] = {int32_t(size), int32_t(sizeof(T)), -1};
        if constexpr (std::is_pointer_v<T> && (std::is_arithmetic_v<Pointed> || is_real<Pointed>))
            parameters[at].dtype = type_number<Pointed>();
        size += sizeof(T);
    }
    constexpr Packing() {
        [[maybe_unused]] size_t at = 0;
        (add<std::decay_t<Given>>(at++), ...);
    }
};

template <typename... Given>
struct Entry {
    static constexpr Packing<Given...> packing{};

    template <size_t... at>
    static void call(void (*body)(), [[maybe_unused]] char *packed, std::index_sequence<at...>) {
        reinterpret_cast<void (*)(Given...)>(body)(
            *reinterpret_cast<std::decay_t<Given> *>(packed + packing.parameters[at].offset)...);
    }
    static void unpack(void (*body)(), void *packed) {
        call(body, static_cast<char *>(packed), std::index_sequence_for<Given...>());
    }
};

// Run a kernel's body if a core calls it. On the host, stash it with its arguments for the launch that follows.
template <typename... Given>
inline void enter(npudbg_kernel &kernel, void (*body)(Given...), const std::decay_t<Given> &...arguments) {
    if (npudbg_is_in_kernel()) return body(const_cast<std::decay_t<Given> &>(arguments)...);
    constexpr auto &packing = Entry<Given...>::packing;
    char packed[packing.size + 1] = {};
    [[maybe_unused]] size_t at = 0;
    (__builtin_memcpy(packed + packing.parameters[at++].offset, &arguments, sizeof arguments), ...);
    kernel.parameter_count = packing.count;
    kernel.parameters = packing.parameters;
    kernel.argument_bytes = packing.size;
    kernel.enter = Entry<Given...>::unpack;
    npudbg_stash(&kernel, reinterpret_cast<void (*)()>(body), packed);
}

// A pointer of any type, which programs also write as 0.
struct Handle {
    void *pointer = nullptr;
    Handle() = default;
    Handle(std::nullptr_t) {}
    template <typename T, std::enable_if_t<std::is_pointer_v<T> || std::is_integral_v<T>, int> = 0>
    Handle(T given) : pointer((void *)(uintptr_t)given) {}
};

inline void fire(uint32_t blocks, Handle = {}, Handle stream = {}) { npudbg_fire(blocks, stream.pointer); }

template <typename... Given>
inline const npudbg_kernel *describe(void (*kernel)(Given...), void (**body)()) {
    alignas(64) static char zeros[(sizeof(Given) + ... + 1)];
    kernel(*reinterpret_cast<std::decay_t<Given> *>(zeros)...);
    return npudbg_stashed(body);
}
} // namespace npudbg
