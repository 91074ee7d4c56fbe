// Blocks and cores, their meetings, atomics, tiling data and scalar helpers.
#pragma once

#include <algorithm>
#include <cmath>

#include "queues.h"

enum KernelMetaType {
    KERNEL_TYPE_AIV_ONLY = NPUDBG_CORES_VECTOR,
    KERNEL_TYPE_AIC_ONLY = NPUDBG_CORES_CUBE,
    KERNEL_TYPE_MIX_AIV_1_0 = NPUDBG_CORES_VECTOR,
    KERNEL_TYPE_MIX_AIC_1_0 = NPUDBG_CORES_CUBE,
    KERNEL_TYPE_MIX_AIC_1_1 = NPUDBG_CORES_MIX_1_1,
    KERNEL_TYPE_MIX_AIC_1_2 = NPUDBG_CORES_MIX_1_2,
    KERNEL_TYPE_AICORE = NPUDBG_CORES_UNNAMED,
};

#define KERNEL_TASK_TYPE_DEFAULT(type) npudbg_declare_cores(type)
#define KERNEL_TASK_TYPE(key, type) (TILING_KEY_IS(key) ? npudbg_declare_cores(type) : void())
#define g_coreType ::AscendC::npudbg_core_type()
#define ASCEND_IS_AIC (g_coreType == ::AscendC::AIC)
#define ASCEND_IS_AIV (g_coreType == ::AscendC::AIV)
#define ASCEND_IS_NOT_AIC (!ASCEND_IS_AIC)
#define ASCEND_IS_NOT_AIV (!ASCEND_IS_AIV)
#define TILING_KEY_IS(key) (npudbg_this_core()->tiling_key == (key))
#define REGISTER_TILING_DEFAULT(Type) using NpudbgTiling [[maybe_unused]] = Type
#define GET_TILING_DATA_WITH_STRUCT(Type, name, tiling) Type name = ::npudbg::read_tiling<Type>(tiling)
#ifndef GET_TILING_DATA
#define GET_TILING_DATA(name, tiling) GET_TILING_DATA_WITH_STRUCT(NpudbgTiling, name, tiling)
#endif
#ifndef likely
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#endif

namespace npudbg {
enum { ALL_OF_A_KIND = 0, EVERY_CORE = 3, SYNC_ALL_FLAG = 16 };

template <typename T>
inline T read_tiling(const volatile void *pointer, NPUDBG_HERE) {
    T tiling;
    intptr_t address = reinterpret_cast<intptr_t>(pointer);
    npudbg_operand bytes = Start{NPUDBG_GLOBAL, NPUDBG_TYPE_UINT8, 1, address, address}.row(sizeof tiling);
    npudbg_scalar(here.as("GET_TILING_DATA"), &bytes, false, &tiling);
    return tiling;
}

inline void sync_all(const npudbg_site *site, bool is_of_vectors, int64_t count) {
    if (is_of_vectors && !npudbg_this_core()->is_vector) return;
    npudbg_barrier(site, PIPE_S);
    npudbg_arrive(site, PIPE_S, is_of_vectors ? ALL_OF_A_KIND : EVERY_CORE, SYNC_ALL_FLAG, count);
    npudbg_meet(site, SYNC_ALL_FLAG);
}
} // namespace npudbg

namespace AscendC {
constexpr int32_t MIX = 0, AIC = 1, AIV = 2;
enum class CacheLine { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT, CACHELINE_ATOMIC };
enum class MemDsbT { ALL, DDR, UB, SEQ };

inline int32_t npudbg_core_type() { return npudbg_is_on_cube() ? AIC : AIV; }
inline int64_t GetBlockIdx() { return get_block_idx() * get_subblockdim() + get_subblockid(); }
inline int64_t GetBlockNum() { return get_block_num(); }
inline int64_t GetSubBlockIdx() { return get_subblockid(); }
inline int64_t GetSubBlockNum() { return get_subblockdim(); }
inline int64_t GetTaskRation() { return get_subblockdim(); }
inline int64_t GetTaskRatio() { return get_subblockdim(); }
inline int64_t GetSystemCycle() { return npudbg_cycles() / 36; } // Its counter runs at 50 MHz.
inline void GetArchVersion(uint32_t &version) { version = __NPU_ARCH__ / 10; }
constexpr int16_t GetDataBlockSizeInBytes() { return npudbg::BLOCK; }
inline uint32_t GetUBSizeInBytes() { return npudbg_capacity(NPUDBG_SPACE_UB); }
inline void SetSysWorkspace(GM_ADDR workspace) { npudbg_this_core()->workspace = workspace; }
inline void SetSysWorkspaceForce(GM_ADDR workspace) { SetSysWorkspace(workspace); }
inline GM_ADDR GetSysWorkSpacePtr() { return static_cast<GM_ADDR>(npudbg_this_core()->workspace); }
inline GM_ADDR GetUserWorkspace(GM_ADDR workspace) { return workspace + (16 << 20); }

template <bool isAIVOnly = true>
inline void SyncAll(NPUDBG_HERE) {
    npudbg::sync_all(here.as("SyncAll"), isAIVOnly, 0);
}
template <bool isAIVOnly = true>
inline void SyncAll(const GlobalTensor<int32_t> &, const LocalTensor<int32_t> &, int32_t cores = 0, NPUDBG_HERE) {
    npudbg::sync_all(here.as("SyncAll"), isAIVOnly, cores);
}
template <uint8_t mode, pipe_t pipe>
inline void CrossCoreSetFlag(uint16_t flag, NPUDBG_HERE) {
    npudbg_arrive(here.as("CrossCoreSetFlag"), pipe, mode, flag, 0);
}
template <uint8_t = 0, pipe_t = PIPE_S>
inline void CrossCoreWaitFlag(uint16_t flag, NPUDBG_HERE) {
    npudbg_meet(here.as("CrossCoreWaitFlag"), flag);
}

template <typename T>
inline void SetAtomicAdd() {
    npudbg_this_core()->atomic_op = NPUDBG_OP_ADD;
}
template <typename T>
inline void SetAtomicMax() {
    npudbg_this_core()->atomic_op = NPUDBG_OP_MAXIMUM;
}
template <typename T>
inline void SetAtomicMin() {
    npudbg_this_core()->atomic_op = NPUDBG_OP_MINIMUM;
}
template <typename T>
inline void SetAtomicType() {}
inline void SetAtomicNone() { npudbg_this_core()->atomic_op = 0; }
inline void DisableDmaAtomic() { SetAtomicNone(); }
inline void InitSocState() {
    npudbg_core *core = npudbg_this_core();
    core->atomic_op = core->counts_mask = 0;
    core->mask[0] = core->mask[1] = -1;
}

// No cache is modelled as holding values, so these have nothing to do.
template <typename T, CacheLine, DcciDst = DcciDst::CACHELINE_ALL>
inline void DataCacheCleanAndInvalid(const npudbg::Tensor<T> &) {}
template <typename T>
inline void DataCachePreload(const GlobalTensor<uint64_t> &, T) {}
inline void ICachePreLoad(int64_t) {}
template <MemDsbT>
inline void DataSyncBarrier(NPUDBG_HERE) {
    npudbg_barrier(here.as("DataSyncBarrier"), PIPE_S);
}
inline void MetricsProfStart() {}
inline void MetricsProfStop() {}

template <typename A, typename B, std::enable_if_t<std::is_integral_v<A>, int> = 0>
constexpr auto Ceil(A whole, B part) {
    return part ? (whole + part - 1) / part : 0;
}
template <typename A, typename B>
constexpr auto DivCeil(A whole, B part) {
    return Ceil(whole, part);
}
template <typename A, typename B>
constexpr auto CeilDivision(A whole, B part) {
    return Ceil(whole, part);
}
template <typename A, typename B>
constexpr auto AlignUp(A value, B unit) {
    return Ceil(value, unit) * unit;
}
template <typename T>
inline float ToFloat(const T &value) {
    return value;
}
inline bfloat16_t ToBfloat16(float value) { return value; }
template <int bit>
inline int64_t ScalarGetCountOfValue(uint64_t word) {
    return __builtin_popcountll(bit ? word : ~word);
}
template <int bit>
inline int64_t ScalarGetSFFValue(uint64_t word) {
    return __builtin_ffsll(bit ? word : ~word) - 1;
}
inline int64_t ScalarCountLeadingZero(uint64_t word) { return word ? __builtin_clzll(word) : 64; }
inline int64_t CountBitsCntSameAsSignBit(int64_t word) { return word && ~word ? __builtin_clrsbll(word) : -1; }
} // namespace AscendC

// Device code has these without a namespace. Where a program also sees those of std, C++ prefers them.
template <typename A, typename B, typename Both = std::common_type_t<A, B>>
constexpr Both min(const A &a, const B &b) {
    return b < a ? Both(b) : Both(a);
}
template <typename A, typename B, typename Both = std::common_type_t<A, B>>
constexpr Both max(const A &a, const B &b) {
    return a < b ? Both(b) : Both(a);
}

enum cache_line_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum dcci_dst_t { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT, CACHELINE_ATOMIC };
inline void dcci(const volatile void *, uint64_t, uint64_t = 0) {}
