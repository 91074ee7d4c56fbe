// Sums and extremes of a tensor, of each repeat, of each block and of each pair, and sorting.
#pragma once

#include "copies.h"
#include "vector.h"

namespace AscendC {
enum class ReduceOrder { ORDER_VALUE_INDEX, ORDER_INDEX_VALUE, ORDER_ONLY_VALUE, ORDER_ONLY_INDEX };
enum class ReduceType { SUM, MAX, MIN };

struct MrgSort4Info {
    uint16_t elementLengths[4] = {};
    bool ifExhaustedSuspension = false;
    uint16_t validBit = 0;
    uint8_t repeatTimes = 1;
    MrgSort4Info() {}
    MrgSort4Info(const uint16_t lengths[4], bool stopsEarly, uint16_t valid, uint16_t repeats)
        : elementLengths{lengths[0], lengths[1], lengths[2], lengths[3]},
          ifExhaustedSuspension(stopsEarly),
          validBit(valid),
          repeatTimes(repeats) {}
};

template <typename T>
struct MrgSortSrcList {
    LocalTensor<T> src1, src2, src3, src4;
    MrgSortSrcList() {}
    MrgSortSrcList(const LocalTensor<T> &a, const LocalTensor<T> &b, const LocalTensor<T> &c, const LocalTensor<T> &d)
        : src1(a), src2(b), src3(c), src4(d) {}
};
} // namespace AscendC

namespace npudbg {
// Reduce a whole view into one element, or two with its index. A card also overwrites the start of the scratch tensor.
template <typename T>
inline void reduce(const npudbg_site *site, int op, Start target, npudbg_operand source, Start scratch, bool has_index,
                   int64_t width) {
    if (source.shape[0] == 0) return;
    int order = int(has_index ? AscendC::ReduceOrder::ORDER_VALUE_INDEX : AscendC::ReduceOrder::ORDER_ONLY_VALUE);
    if (op == NPUDBG_OP_REDUCE_SUM) compute(site, NPUDBG_OP_TOTAL, {target.row(1), source}, NPUDBG_MODE_LOOSE_TARGET);
    else compute(site, op, {target.row(1 + has_index), source, number(order), number(width)}, NPUDBG_MODE_LOOSE_TARGET);
    bool is_apart = scratch.buffer >= 0 && scratch.buffer != target.buffer &&
                    npudbg_pointer_to(scratch.buffer) != npudbg_pointer_to(target.buffer);
    if (is_apart && source.rank * source.shape[0] * target.item > REPEAT)
        compute(site, NPUDBG_OP_FILL, {scratch.row(1), number(same_bits<T>(FRESH_WORD))}, NPUDBG_MODE_LOOSE_TARGET);
}

// Reduce each group of `group` lanes of each repeat into one element. A repeat's results are `stride` results apart.
inline void reduce_groups(const npudbg_site *site, int op, Start target, Start source, const Lanes &lanes,
                          int64_t group, int64_t stride, int64_t block_stride, int64_t repeat_stride) {
    int64_t item = target.item, per_repeat = lanes.width / group, per_block = BLOCK / item, done = 0;
    target = target.moved(lanes.first * stride * per_repeat * item);
    Axis each = {lanes.repeats, stride * per_repeat * item};
    if (lanes.are_leading() && (group == per_block || block_stride == 1) && (done = lanes.enabled() / group))
        compute(site, op,
                {target.view({each, {done, item}}),
                 source.moved(lanes.first * repeat_stride * BLOCK)
                     .view({{lanes.repeats, repeat_stride * BLOCK},
                            {done, group == per_block ? block_stride * BLOCK : group * item},
                            {group, item}})},
                NPUDBG_MODE_LOOSE_TARGET);
    for (int64_t at = done; at < per_repeat; at++) {
        Lanes own = lanes;
        own.low &= low_bits((at + 1) * group) & ~low_bits(at * group);
        own.high &= low_bits((at + 1) * group - 64) & ~low_bits(at * group - 64);
        if (own.enabled())
            compute(site, op, {target.moved(at * item).view({each}), own.of(source, block_stride, repeat_stride)},
                    NPUDBG_MODE_LOOSE_TARGET);
    }
}
} // namespace npudbg

#define NPUDBG_REDUCTION(name, op)                                                                                     \
    template <typename T, bool isSetMask = true>                                                                       \
    inline void name(NPUDBG_TWO_SOURCES, int32_t count, bool withIndex = false, NPUDBG_HERE) {                         \
        npudbg::reduce<T>(here.as(#name), NPUDBG_OP_##op, dst.start, src.start.row(count), other.start, withIndex, 0); \
    }                                                                                                                  \
    template <typename T, bool isSetMask = true>                                                                       \
    inline void name(NPUDBG_TWO_SOURCES, npudbg::Mask mask, int32_t repeats, int32_t srcRepStride,                     \
                     bool withIndex = false, NPUDBG_HERE) {                                                            \
        if (npudbg_this_core()->counts_mask) return name(dst, src, other, int32_t(mask.words[0]), withIndex, here);    \
        npudbg::for_lanes(mask, isSetMask, repeats, sizeof(T), [&](const npudbg::Lanes &lanes) {                       \
            npudbg::reduce<T>(here.as(#name), NPUDBG_OP_##op, dst.start, lanes.of(src.start, 1, srcRepStride),         \
                              other.start, withIndex, srcRepStride * 32 / sizeof(T));                                  \
        });                                                                                                            \
    }

#define NPUDBG_STRIDES int32_t dstRepStride, int32_t srcBlkStride, int32_t srcRepStride
#define NPUDBG_GROUPS(name, op, group, first, second)                                                               \
    NPUDBG_ONE_TYPE inline void name(NPUDBG_ONE_SOURCE, first, second, NPUDBG_STRIDES, NPUDBG_HERE) {               \
        npudbg::for_lanes(mask, isSetMask, repeats, sizeof(T), [&](const npudbg::Lanes &lanes) {                    \
            npudbg::reduce_groups(here.as(#name), NPUDBG_OP_##op, dst.start, src.start, lanes, group, dstRepStride, \
                                  srcBlkStride, srcRepStride);                                                      \
        });                                                                                                         \
    }

#define NPUDBG_EXTREMES(name, op)                                                                                      \
    NPUDBG_ONE_TYPE inline void name(NPUDBG_ONE_SOURCE, npudbg::Mask mask, int32_t repeats, NPUDBG_STRIDES,            \
                                     ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, NPUDBG_HERE) {                \
        using npudbg::number;                                                                                          \
        npudbg::Start target = order == ReduceOrder::ORDER_ONLY_INDEX ? dst.start.template as<uint32_t>() : dst.start; \
        int64_t count = order < ReduceOrder::ORDER_ONLY_VALUE ? 2 : 1, step = dstRepStride * count * target.item;      \
        npudbg::for_lanes(mask, isSetMask, repeats, sizeof(T), [&](const npudbg::Lanes &lanes) {                       \
            npudbg::compute(here.as(#name), NPUDBG_OP_##op,                                                            \
                            {target.moved(lanes.first * step).view({{lanes.repeats, step}, {count, target.item}}),     \
                             lanes.of(src.start, srcBlkStride, srcRepStride), number(order), number(0),                \
                             number(lanes.low), number(lanes.high)},                                                   \
                            NPUDBG_MODE_LOOSE_TARGET);                                                                 \
        });                                                                                                            \
    }

namespace AscendC {
NPUDBG_REDUCTION(ReduceSum, REDUCE_SUM)
NPUDBG_REDUCTION(ReduceMax, FIND_MAX)
NPUDBG_REDUCTION(ReduceMin, FIND_MIN)
NPUDBG_EXTREMES(WholeReduceMax, FIND_MAX)
NPUDBG_EXTREMES(WholeReduceMin, FIND_MIN)
NPUDBG_GROUPS(WholeReduceSum, REDUCE_SUM, lanes.width, npudbg::Mask mask, int32_t repeats)
NPUDBG_GROUPS(BlockReduceSum, REDUCE_SUM, 32 / sizeof(T), int32_t repeats, npudbg::Mask mask)
NPUDBG_GROUPS(BlockReduceMax, REDUCE_MAX, 32 / sizeof(T), int32_t repeats, npudbg::Mask mask)
NPUDBG_GROUPS(BlockReduceMin, REDUCE_MIN, 32 / sizeof(T), int32_t repeats, npudbg::Mask mask)
NPUDBG_GROUPS(PairReduceSum, REDUCE_SUM, 2, int32_t repeats, npudbg::Mask mask)

NPUDBG_ONE_TYPE
inline void RepeatReduceSum(NPUDBG_ONE_SOURCE, int32_t repeats, int32_t count, int32_t, int32_t srcBlkStride,
                            int32_t dstRepStride, int32_t srcRepStride, NPUDBG_HERE) {
    WholeReduceSum<T, isSetMask>(dst, src, count, repeats, dstRepStride, srcBlkStride, srcRepStride, here);
}

template <ReduceType type, typename T, typename U = T, bool isSetMask = true>
inline void ReduceRepeat(NPUDBG_MIXED_SOURCE, npudbg::Mask mask, int32_t repeats, NPUDBG_STRIDES,
                         ReduceOrder order = ReduceOrder::ORDER_VALUE_INDEX, NPUDBG_HERE) {
    if (type == ReduceType::SUM)
        WholeReduceSum<T, isSetMask>(dst, src, mask, repeats, dstRepStride, srcBlkStride, srcRepStride, here);
    else if (type == ReduceType::MAX)
        WholeReduceMax<T, isSetMask>(dst, src, mask, repeats, dstRepStride, srcBlkStride, srcRepStride, order, here);
    else WholeReduceMin<T, isSetMask>(dst, src, mask, repeats, dstRepStride, srcBlkStride, srcRepStride, order, here);
}
template <ReduceType type, typename T, typename U = T, bool isSetMask = true>
inline void ReduceDataBlock(NPUDBG_MIXED_SOURCE, npudbg::Mask mask, int32_t repeats, NPUDBG_STRIDES, NPUDBG_HERE) {
    auto call = type == ReduceType::SUM   ? BlockReduceSum<T, isSetMask>
                : type == ReduceType::MAX ? BlockReduceMax<T, isSetMask>
                                          : BlockReduceMin<T, isSetMask>;
    call(dst, src, repeats, mask, dstRepStride, srcBlkStride, srcRepStride, here);
}

// Sort each 32 scores, the highest first, into regions of 8 bytes: a score, and in the last four bytes its index.
template <typename T>
inline void Sort32(const LocalTensor<T> &dst, const LocalTensor<T> &scores, const LocalTensor<uint32_t> &indices,
                   int32_t repeats, NPUDBG_HERE) {
    npudbg::compute(here.as("Sort32"), NPUDBG_OP_SORT,
                    {dst.start.template as<uint8_t>().row(repeats * 256),
                     scores.start.view({{repeats, 32 * sizeof(T)}, {32, sizeof(T)}}),
                     indices.start.view({{repeats, 128}, {32, 4}}), npudbg::number(sizeof(T))});
}

template <typename T>
inline void MrgSort(const LocalTensor<T> &dst, const MrgSortSrcList<T> &lists, const MrgSort4Info &how, NPUDBG_HERE) {
    if (how.ifExhaustedSuspension)
        npudbg_stop(here.as("MrgSort"), "is given ifExhaustedSuspension, which npudbg does not simulate");
    const LocalTensor<T> *sources[] = {&lists.src1, &lists.src2, &lists.src3, &lists.src4};
    int count = __builtin_popcount(how.validBit & 15);
    int64_t bytes = 0;
    for (int at = 0; at < count; at++) bytes += 8 * how.elementLengths[at];
    for (int repeat = 0; repeat < how.repeatTimes; repeat++) {
        npudbg_operand all[6] = {dst.start.template as<uint8_t>().moved(repeat * bytes).row(bytes),
                                 npudbg::number(sizeof(T))};
        for (int at = 0; at < count; at++)
            all[2 + at] =
                sources[at]->start.template as<uint8_t>().moved(repeat * bytes).row(8 * how.elementLengths[at]);
        npudbg_emit(here.as("MrgSort"), NPUDBG_OP_MERGE, NPUDBG_PIPE_VECTOR, 0, 2 + count, all);
    }
}
} // namespace AscendC
