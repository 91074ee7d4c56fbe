// The two forms of a vector call: on a count of elements, or on repeats of 256 bytes under a mask.
#pragma once

#include "tensors.h"

namespace AscendC {
enum class MaskMode : uint8_t { NORMAL, COUNTER };
constexpr uint64_t MASK_PLACEHOLDER = 0, MASK_PLACEHOLDER_LIST[2] = {0, 0};

// Strides count blocks of 32 bytes.
struct UnaryRepeatParams {
    uint16_t dstBlkStride = 1, srcBlkStride = 1;
    uint8_t dstRepStride = 8, srcRepStride = 8;
    bool repeatStrideMode = false, strideSizeMode = false, halfBlock = false;
    UnaryRepeatParams() {}
    UnaryRepeatParams(uint16_t dstBlock, uint16_t srcBlock, uint8_t dstRepeat, uint8_t srcRepeat, bool = false)
        : dstBlkStride(dstBlock), srcBlkStride(srcBlock), dstRepStride(dstRepeat), srcRepStride(srcRepeat) {}
};

struct BinaryRepeatParams {
    uint8_t dstBlkStride = 1, src0BlkStride = 1, src1BlkStride = 1, dstRepStride = 8, src0RepStride = 8,
            src1RepStride = 8;
    uint32_t blockNumber = 8;
    BinaryRepeatParams() {}
    BinaryRepeatParams(uint8_t dstBlock, uint8_t src0Block, uint8_t src1Block, uint8_t dstRepeat, uint8_t src0Repeat,
                       uint8_t src1Repeat)
        : dstBlkStride(dstBlock),
          src0BlkStride(src0Block),
          src1BlkStride(src1Block),
          dstRepStride(dstRepeat),
          src0RepStride(src0Repeat),
          src1RepStride(src1Repeat) {}
};
} // namespace AscendC

namespace npudbg {
constexpr uint64_t low_bits(int64_t count) { return count <= 0 ? 0 : count >= 64 ? ~0ULL : (1ULL << count) - 1; }

// A number of leading lanes, or two words of bits. While the core counts, it is the number of all elements.
struct Mask {
    uint64_t words[2];
    template <typename T, std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>, int> = 0>
    Mask(T count)
        : words{npudbg_this_core()->counts_mask ? uint64_t(count) : low_bits(count), low_bits(int64_t(count) - 64)} {}
    template <typename T>
    Mask(const T *bits) : words{uint64_t(bits[0]), uint64_t(bits[1])} {}

    // Return the mask that a call works under. One that gives its own also leaves it in the core.
    Mask in_force(bool is_given) const {
        uint64_t *kept = npudbg_this_core()->mask;
        if (is_given) __builtin_memcpy(kept, words, sizeof words);
        return Mask(kept);
    }
};

// Some repeats, and the lanes that they work on.
struct Lanes {
    int64_t first, repeats, width;
    uint64_t low, high;

    int64_t enabled() const { return __builtin_popcountll(low) + __builtin_popcountll(high); }
    bool are_leading() const { return low == low_bits(enabled()) && high == low_bits(enabled() - 64); }
    npudbg_operand of(Start start, int64_t block_stride, int64_t repeat_stride) const {
        start = start.moved(first * repeat_stride * BLOCK);
        bool is_dense = are_leading() && (block_stride == 1 || enabled() * start.item <= BLOCK);
        Axis each = {repeats, repeat_stride * BLOCK};
        if (is_dense) return start.view({each, {enabled(), start.item}});
        npudbg_operand view = start.view({each, {width, block_stride * BLOCK}});
        view.is_masked = true;
        view.mask[0] = low;
        view.mask[1] = high;
        return view;
    }
};

// Call `work` for the lanes of a repeat form whose widest elements have `item` bytes: once, or twice for a count's
// rest.
template <typename Work>
inline void for_lanes(Mask mask, bool is_given, int64_t repeats, int64_t item, Work work) {
    int64_t width = REPEAT / (item < 2 ? 2 : item);
    mask = mask.in_force(is_given);
    if (!npudbg_this_core()->counts_mask) {
        Lanes lanes = {0, repeats, width, mask.words[0] & low_bits(width), mask.words[1] & low_bits(width - 64)};
        if (lanes.enabled()) work(lanes);
        return;
    }
    int64_t whole = mask.words[0] / width, rest = mask.words[0] % width;
    if (whole) work(Lanes{0, whole, width, low_bits(width), low_bits(width - 64)});
    if (rest) work(Lanes{whole, 1, width, low_bits(rest), low_bits(rest - 64)});
}

// The elements that a call works on, in either form. `visit` gives `work` a function from a tensor and its place among
// the operands to its view.
struct Count {
    int64_t count;
    template <typename Work>
    void visit(int64_t, Work work) const {
        work([&](Start start, int) { return start.row(count); });
    }
};

struct Repeats {
    Mask mask;
    bool is_given;
    int64_t repeats, block_strides[3], repeat_strides[3];

    Repeats(Mask lanes, bool gives, int64_t count, const AscendC::UnaryRepeatParams &how)
        : mask(lanes),
          is_given(gives),
          repeats(count),
          block_strides{how.dstBlkStride, how.srcBlkStride},
          repeat_strides{how.dstRepStride, how.srcRepStride} {}
    Repeats(Mask lanes, bool gives, int64_t count, const AscendC::BinaryRepeatParams &how)
        : mask(lanes),
          is_given(gives),
          repeats(count),
          block_strides{how.dstBlkStride, how.src0BlkStride, how.src1BlkStride},
          repeat_strides{how.dstRepStride, how.src0RepStride, how.src1RepStride} {}
    template <typename Work>
    void visit(int64_t item, Work work) const {
        for_lanes(mask, is_given, repeats, item, [&](const Lanes &lanes) {
            work([&](Start start, int at) { return lanes.of(start, block_strides[at], repeat_strides[at]); });
        });
    }
};
} // namespace npudbg

namespace AscendC {
inline void SetMaskCount() { npudbg_this_core()->counts_mask = true; }
inline void SetMaskNorm() { npudbg_this_core()->counts_mask = false; }
template <typename T, MaskMode = MaskMode::NORMAL>
inline void SetVectorMask(uint64_t high, uint64_t low) {
    uint64_t words[] = {low, high};
    npudbg::Mask(words).in_force(true);
}
template <typename T, MaskMode mode = MaskMode::NORMAL>
inline void SetVectorMask(int32_t count) {
    if (mode == MaskMode::COUNTER) SetVectorMask<T>(0, count);
    else SetVectorMask<T>(npudbg::low_bits(count - 64), npudbg::low_bits(count));
}
inline void ResetMask() { SetVectorMask<half>(-1, -1); }
} // namespace AscendC
