// Comparing, selecting, gathering and rearranging in the unified buffer.
#pragma once

#include "vector.h"

namespace AscendC {
enum class CMPMODE : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class SELMODE : uint8_t { VSEL_CMPMASK_SPR, VSEL_TENSOR_SCALAR_MODE, VSEL_TENSOR_TENSOR_MODE };

struct BrcbRepeatParams {
    uint16_t dstBlkStride = 1, dstRepStride = 8;
    BrcbRepeatParams() {}
    BrcbRepeatParams(uint16_t block, uint16_t repeat) : dstBlkStride(block), dstRepStride(repeat) {}
};

struct GatherMaskParams {
    uint8_t src0BlockStride = 1;
    uint16_t repeatTimes = 0, src0RepeatStride = 8;
    uint8_t src1RepeatStride = 8;
    GatherMaskParams() {}
    GatherMaskParams(uint8_t block, uint16_t repeats, uint16_t repeat, uint8_t patternRepeat)
        : src0BlockStride(block), repeatTimes(repeats), src0RepeatStride(repeat), src1RepeatStride(patternRepeat) {}
};
} // namespace AscendC

namespace npudbg {
// The second operand of a comparison or a selection: a tensor, or a number.
struct Second {
    bool is_tensor;
    Start start;
    npudbg_operand value;
    npudbg_operand row(int64_t count) const { return is_tensor ? start.row(count) : value; }
    npudbg_operand under(const Lanes &lanes, int64_t block, int64_t repeat) const {
        return is_tensor ? lanes.of(start, block, repeat) : value;
    }
};

template <typename T, typename Given>
inline Second second(const Given &given) {
    if constexpr (std::is_base_of_v<Tensor<T>, Given>) return {true, given.start, {}};
    else return {false, {}, number(static_cast<T>(given))};
}

inline void compare(const npudbg_site *site, Start bits, Start a, Second b, AscendC::CMPMODE mode, int64_t count) {
    compute(site, NPUDBG_OP_COMPARE,
            {bits.as<uint8_t>().row(parts_of(count, 8)), a.row(count), b.row(count), number(mode)});
}

// On this chip a comparison takes whole repeats, whatever its mask says.
inline void compare(const npudbg_site *site, Start bits, Start a, Second b, AscendC::CMPMODE mode, const Repeats &how) {
    int64_t width = REPEAT / a.item;
    for_lanes(how.mask, how.is_given, how.repeats, a.item, [&](Lanes lanes) {
        lanes = {lanes.first, lanes.repeats, width, low_bits(width), low_bits(width - 64)};
        compute(site, NPUDBG_OP_COMPARE,
                {bits.as<uint8_t>().moved(lanes.first * width / 8).view({{lanes.repeats, width / 8}, {width / 8, 1}}),
                 lanes.of(a, how.block_strides[1], how.repeat_strides[1]),
                 b.under(lanes, how.block_strides[2], how.repeat_strides[2]), number(mode)},
                NPUDBG_MODE_LOOSE_TARGET);
    });
}

// Return the table that some offsets gather from, as far as they reach.
inline npudbg_operand table_for(Start table, Start offsets, int64_t count) {
    uint32_t farthest = 0, some[256];
    for (int64_t first = 0; first < count; first += 256) {
        int64_t taken = count - first < 256 ? count - first : 256;
        npudbg_operand place = offsets.moved(4 * first).row(taken);
        npudbg_peek(&place, 4 * taken, some);
        for (int64_t at = 0; at < taken; at++) farthest = some[at] > farthest ? some[at] : farthest;
    }
    return table.row(farthest / table.item + 1);
}

// Pack the lanes of each repeat that a pattern picks, and return their number. `pattern(repeat, words)` gives its bits.
template <typename Pattern>
inline uint64_t gather_lanes(const npudbg_site *site, Start target, Start source, bool counts, int64_t count,
                             const AscendC::GatherMaskParams &how, Pattern pattern) {
    int64_t width = REPEAT / source.item, total = counts ? count : width, kept = 0;
    for (int64_t repeat = 0; repeat < (counts && !how.repeatTimes ? 1 : how.repeatTimes); repeat++) {
        for (int64_t first = 0; first < total; first += width) {
            uint64_t words[2] = {};
            pattern(repeat, first, words);
            int64_t left = total - first < width ? total - first : width;
            Lanes lanes = {0, 1, width, words[0] & low_bits(left), words[1] & low_bits(left - 64)};
            Start from =
                source.moved((repeat * how.src0RepeatStride + first / width * 8 * how.src0BlockStride) * BLOCK);
            if (lanes.enabled())
                compute(site, NPUDBG_OP_COPY,
                        {target.moved(kept * target.item).row(lanes.enabled()), lanes.of(from, how.src0BlockStride, 0)},
                        NPUDBG_MODE_LOOSE_TARGET);
            kept += lanes.enabled();
        }
    }
    return kept;
}
} // namespace npudbg

#define NPUDBG_COMPARISON(name, Params)                                                                                \
    template <typename T, typename U, bool isSetMask = true, typename Other>                                           \
    inline void name(const LocalTensor<U> &dst, const LocalTensor<T> &a, const Other &b, CMPMODE mode, uint32_t count, \
                     NPUDBG_HERE) {                                                                                    \
        npudbg::compare(here.as(#name), dst.start, a.start, npudbg::second<T>(b), mode, count);                        \
    }                                                                                                                  \
    template <typename T, typename U, bool isSetMask = true, typename Other>                                           \
    inline void name(const LocalTensor<U> &dst, const LocalTensor<T> &a, const Other &b, CMPMODE mode,                 \
                     npudbg::Mask mask, uint8_t repeats, const Params &how, NPUDBG_HERE) {                             \
        npudbg::compare(here.as(#name), dst.start, a.start, npudbg::second<T>(b), mode,                                \
                        {mask, isSetMask, repeats, how});                                                              \
    }

namespace AscendC {
NPUDBG_COMPARISON(Compare, BinaryRepeatParams)
NPUDBG_COMPARISON(CompareScalar, UnaryRepeatParams)
NPUDBG_COMPARISON(Compares, UnaryRepeatParams)

template <typename T, typename U, bool isSetMask = true, typename Other>
inline void Select(const LocalTensor<T> &dst, const LocalTensor<U> &bits, const LocalTensor<T> &a, const Other &b,
                   SELMODE mode, uint32_t count, NPUDBG_HERE) {
    int64_t used = mode == SELMODE::VSEL_CMPMASK_SPR && count > 256 / sizeof(T) ? 256 / sizeof(T) : count;
    npudbg::compute(here.as("Select"), NPUDBG_OP_SELECT,
                    {dst.start.row(count), bits.start.template as<uint8_t>().row(npudbg::parts_of(used, 8)),
                     a.start.row(count), npudbg::second<T>(b).row(count)});
}
template <typename T, typename U, bool isSetMask = true, typename Other>
inline void Select(const LocalTensor<T> &dst, const LocalTensor<U> &bits, const LocalTensor<T> &a, const Other &b,
                   SELMODE mode, npudbg::Mask mask, uint8_t repeats, const BinaryRepeatParams &how, NPUDBG_HERE) {
    npudbg::for_lanes(mask, isSetMask, repeats, sizeof(T), [&](const npudbg::Lanes &lanes) {
        int64_t bytes = lanes.width / 8, step = mode == SELMODE::VSEL_CMPMASK_SPR ? 0 : bytes;
        npudbg::Start first = bits.start.template as<uint8_t>();
        // The bits of earlier repeats are part of the view, so that it starts on a block.
        npudbg::compute(here.as("Select"), NPUDBG_OP_SELECT,
                        {lanes.of(dst.start, how.dstBlkStride, how.dstRepStride),
                         first.view({{lanes.first + lanes.repeats, step}, {bytes, 1}}),
                         lanes.of(a.start, how.src0BlkStride, how.src0RepStride),
                         npudbg::second<T>(b).under(lanes, how.src1BlkStride, how.src1RepStride),
                         npudbg::number(lanes.low), npudbg::number(lanes.high)});
    });
}

// These keep one repeat's bits in a register of the core.
template <typename T, bool isSetMask = true>
inline void Compare(const LocalTensor<T> &a, const LocalTensor<T> &b, CMPMODE mode, npudbg::Mask,
                    const BinaryRepeatParams &how, NPUDBG_HERE) {
    constexpr int PER_BLOCK = npudbg::BLOCK / sizeof(T);
    uint64_t *bits = npudbg_this_core()->compared;
    bits[0] = bits[1] = 0;
    for (int lane = 0; lane < 8 * PER_BLOCK; lane++) {
        float x = a.GetValue(lane / PER_BLOCK * how.src0BlkStride * PER_BLOCK + lane % PER_BLOCK, here);
        float y = b.GetValue(lane / PER_BLOCK * how.src1BlkStride * PER_BLOCK + lane % PER_BLOCK, here);
        const bool outcomes[] = {x<y, x> y, x == y, x <= y, x >= y, x != y};
        bits[lane / 64] |= uint64_t{outcomes[int(mode)]} << lane % 64;
    }
}
template <typename T>
inline void GetCmpMask(const LocalTensor<T> &dst, NPUDBG_HERE) {
    for (int word : {0, 1})
        dst.template ReinterpretCast<uint64_t>().SetValue(word, npudbg_this_core()->compared[word], here);
}

template <typename T>
inline void Gather(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<uint32_t> &offsets,
                   uint32_t base, uint32_t count, NPUDBG_HERE) {
    npudbg_operand table = npudbg::table_for(src.start.moved(base / 32 * 32), offsets.start, count);
    table.shape[0] += base % 32 / sizeof(T);
    npudbg::compute(
        here.as("Gather"), NPUDBG_OP_GATHER,
        {dst.start.row(count), table, offsets.start.row(count), npudbg::number(sizeof(T)), npudbg::number(base % 32)});
}
template <typename T>
inline void Gather(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<uint32_t> &offsets,
                   uint32_t base, npudbg::Mask mask, uint8_t repeats, uint16_t dstRepStride, NPUDBG_HERE) {
    npudbg::for_lanes(mask, true, repeats, sizeof(T), [&](const npudbg::Lanes &lanes) {
        int64_t used =
            (lanes.first + lanes.repeats - 1) * lanes.width + (lanes.are_leading() ? lanes.enabled() : lanes.width);
        npudbg_operand table = npudbg::table_for(src.start.moved(base / 32 * 32), offsets.start, used);
        table.shape[0] += base % 32 / sizeof(T);
        npudbg::compute(here.as("Gather"), NPUDBG_OP_GATHER,
                        {lanes.of(dst.start, 1, dstRepStride), table, lanes.of(offsets.start, 1, lanes.width / 8),
                         npudbg::number(sizeof(T)), npudbg::number(base % 32)});
    });
}

template <typename T>
inline void GatherMask(const LocalTensor<T> &dst, const LocalTensor<T> &src, uint8_t pattern, bool counts,
                       uint32_t count, const GatherMaskParams &how, uint64_t &kept, NPUDBG_HERE) {
    constexpr uint64_t SECOND = 0x5555555555555555, FOURTH = 0x1111111111111111;
    uint64_t bits = pattern == 7 ? ~0ULL : pattern < 3 ? SECOND << (pattern == 2) : FOURTH << (pattern - 3 & 3);
    kept = npudbg::gather_lanes(here.as("GatherMask"), dst.start, src.start, counts, count, how,
                                [&](int64_t, int64_t, uint64_t *words) { words[0] = words[1] = bits; });
}
template <typename T, typename U>
inline void GatherMask(const LocalTensor<T> &dst, const LocalTensor<T> &src, const LocalTensor<U> &pattern, bool counts,
                       uint32_t count, const GatherMaskParams &how, uint64_t &kept, NPUDBG_HERE) {
    kept = npudbg::gather_lanes(
        here.as("GatherMask"), dst.start, src.start, counts, count, how,
        [&](int64_t repeat, int64_t first, uint64_t *words) {
            npudbg_operand place =
                pattern.start.moved(repeat * how.src1RepeatStride * npudbg::BLOCK + first / 8).row(1);
            npudbg_peek(&place, 32 / sizeof(T), words);
        });
}

template <typename T>
inline void Brcb(const LocalTensor<T> &dst, const LocalTensor<T> &src, uint8_t repeats, const BrcbRepeatParams &how,
                 NPUDBG_HERE) {
    constexpr int64_t item = sizeof(T), block = npudbg::BLOCK;
    npudbg::compute(
        here.as("Brcb"), NPUDBG_OP_COPY,
        {dst.start.view({{repeats, how.dstRepStride * block}, {8, how.dstBlkStride * block}, {block / item, item}}),
         src.start.view({{repeats, 8 * item}, {8, item}, {block / item, 0}})});
}

template <typename T, int32_t rank, int32_t axis, bool isReuseSource = false>
inline void Broadcast(const LocalTensor<T> &dst, const LocalTensor<T> &src, const uint32_t dstShape[],
                      const uint32_t srcShape[], NPUDBG_HERE) {
    int64_t rows = rank > 1 ? dstShape[0] : 1, columns = dstShape[rank - 1], given = srcShape[rank - 1],
            item = sizeof(T);
    npudbg::compute(
        here.as("Broadcast"), NPUDBG_OP_COPY,
        {dst.start.row(rows * columns),
         src.start.view({{rows, rank > 1 && srcShape[0] > 1 ? given * item : 0}, {columns, given > 1 ? item : 0}})});
}
template <typename T, int32_t rank, int32_t axis, bool isReuseSource = false>
inline void Broadcast(const LocalTensor<T> &dst, const LocalTensor<T> &src, const uint32_t dstShape[],
                      const uint32_t srcShape[], const LocalTensor<uint8_t> &, NPUDBG_HERE) {
    Broadcast<T, rank, axis>(dst, src, dstShape, srcShape, here);
}
#define BroadCast Broadcast

// Transpose a square of 16 by 16 elements.
template <typename T>
inline void Transpose(const LocalTensor<T> &dst, const LocalTensor<T> &src, NPUDBG_HERE) {
    npudbg::compute(here.as("Transpose"), NPUDBG_OP_COPY,
                    {dst.start.row(256), src.start.view({{16, sizeof(T)}, {16, 16 * sizeof(T)}})});
}
} // namespace AscendC
