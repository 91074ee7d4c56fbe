// npudbg's stand-in for the vendor's CPU mode. A kernel runs on the simulated device, on copies of GmAlloc's memory.
#pragma once

#include "kernel_operator.h"

enum class KernelMode { MIX_MODE, AIC_MODE, AIV_MODE, MIX_AIC_1_1 };

namespace AscendC {
using ::KernelMode;
inline void *GmAlloc(size_t size) { return npudbg_shared_malloc(size); }
inline void GmFree(void *pointer) { npudbg_shared_free(pointer); }
inline void SetKernelMode(KernelMode mode) {
    const int cores[] = {NPUDBG_CORES_MIX_1_2, NPUDBG_CORES_CUBE, NPUDBG_CORES_VECTOR, NPUDBG_CORES_MIX_1_1};
    npudbg_kernel_mode = cores[int(mode)];
}
} // namespace AscendC

#define ICPU_SET_TILING_KEY(key) (npudbg_tiling_key = (key))
#define ICPU_RUN_KF(kernel, blocks, ...)                                                               \
    [&](auto... npudbg_given) {                                                                        \
        static npudbg_kernel npudbg_facts{#kernel, "", __FILE__, __LINE__};                            \
        static auto npudbg_function = kernel;                                                          \
        void (*npudbg_body)(decltype(npudbg_given)...) = [](auto... all) { npudbg_function(all...); }; \
        ::npudbg::enter(npudbg_facts, npudbg_body, npudbg_given...);                                   \
        npudbg_fire_on_shared(blocks);                                                                 \
    }(__VA_ARGS__)
