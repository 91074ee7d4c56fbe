// Copies between memories. Lengths and gaps count blocks of 32 bytes, unless a comment says otherwise.
#pragma once

#include "tensors.h"

namespace AscendC {
struct DataCopyParams {
    uint16_t blockCount = 1, blockLen = 0;
    union {
        uint16_t srcStride = 0, srcGap;
    };
    union {
        uint16_t dstStride = 0, dstGap;
    };
    DataCopyParams() {}
    DataCopyParams(uint16_t count, uint16_t length, uint16_t sourceGap, uint16_t targetGap)
        : blockCount(count), blockLen(length), srcStride(sourceGap), dstStride(targetGap) {}
};

// The length is in bytes, and so is the gap in global memory.
struct DataCopyExtParams {
    uint16_t blockCount = 1;
    uint32_t blockLen = 0, srcStride = 0, dstStride = 0, rsv = 0;
    DataCopyExtParams() {}
    DataCopyExtParams(uint16_t count, uint32_t length, uint32_t sourceGap, uint32_t targetGap, uint32_t reserved)
        : blockCount(count), blockLen(length), srcStride(sourceGap), dstStride(targetGap), rsv(reserved) {}
};

template <typename T>
struct DataCopyPadExtParams {
    bool isPad = false;
    uint8_t leftPadding = 0, rightPadding = 0;
    T paddingValue = 0;
    DataCopyPadExtParams() {}
    DataCopyPadExtParams(bool pads, uint8_t left, uint8_t right, T value)
        : isPad(pads), leftPadding(left), rightPadding(right), paddingValue(value) {}
};

struct DataCopyPadParams : DataCopyPadExtParams<uint64_t> {
    using DataCopyPadExtParams::DataCopyPadExtParams;
};

// Values and source strides count elements, and so does the stride between target matrices.
struct Nd2NzParams {
    uint16_t ndNum = 0, nValue = 0;
    uint32_t dValue = 0;
    uint64_t srcNdMatrixStride = 0, srcDValue = 0;
    uint16_t dstNzC0Stride = 0, dstNzNStride = 0;
    uint32_t dstNzMatrixStride = 0;
    Nd2NzParams() {}
    Nd2NzParams(uint16_t count, uint16_t rows, uint32_t columns, uint64_t sourceMatrix, uint64_t sourceRow,
                uint16_t targetColumn, uint16_t targetRow, uint32_t targetMatrix)
        : ndNum(count),
          nValue(rows),
          dValue(columns),
          srcNdMatrixStride(sourceMatrix),
          srcDValue(sourceRow),
          dstNzC0Stride(targetColumn),
          dstNzNStride(targetRow),
          dstNzMatrixStride(targetMatrix) {}
};

// Source strides count fractals and rows of 16 elements, and target strides count elements.
struct Nz2NdParamsFull {
    uint16_t ndNum = 1, nValue = 0, dValue = 0, srcNdMatrixStride = 1, srcNStride = 0, dstDStride = 0,
             dstNdMatrixStride = 1;
    Nz2NdParamsFull() {}
    Nz2NdParamsFull(uint16_t count, uint16_t rows, uint16_t columns, uint16_t sourceMatrix, uint16_t sourceColumn,
                    uint16_t targetRow, uint16_t targetMatrix)
        : ndNum(count),
          nValue(rows),
          dValue(columns),
          srcNdMatrixStride(sourceMatrix),
          srcNStride(sourceColumn),
          dstDStride(targetRow),
          dstNdMatrixStride(targetMatrix) {}
};
} // namespace AscendC

namespace npudbg {
constexpr uint64_t FRESH_WORD = 0x4B4B4B4B4B4B4B4B;

// Copy a view, or convert it with `op`. Into global memory it is combined with what is there, if the core is set to.
inline void move(const npudbg_site *site, const npudbg_operand &target, const npudbg_operand &source,
                 int op = NPUDBG_OP_COPY) {
    if (int atomic = npudbg_this_core()->atomic_op; atomic && target.buffer == NPUDBG_GLOBAL)
        return emit(site, atomic, NPUDBG_BY_MEMORIES, {target, source, target}, NPUDBG_MODE_ATOMIC);
    emit(site, op, NPUDBG_BY_MEMORIES, {target, source});
}

inline npudbg_operand pieces(Start start, int64_t count, int64_t bytes, int64_t pitch) {
    return count == 1 ? start.row(bytes / start.item) : start.view({{count, pitch}, {bytes / start.item, start.item}});
}

inline void copy_blocks(const npudbg_site *site, Start target, Start source, const AscendC::DataCopyParams &how) {
    // The bias table counts in blocks of twice the size, and holds floats of 32 bits.
    int64_t unit = npudbg_space_of(target.buffer) == NPUDBG_SPACE_BIAS ? 2 * BLOCK : BLOCK;
    int64_t bytes = how.blockLen * unit, written = bytes / source.item * target.item;
    move(site, pieces(target, how.blockCount, written, written + how.dstStride * unit),
         pieces(source, how.blockCount, bytes, bytes + how.srcStride * BLOCK),
         target.dtype == source.dtype ? NPUDBG_OP_COPY : NPUDBG_OP_CAST);
}

inline void copy_elements(const npudbg_site *site, Start target, Start source, int64_t count) {
    int64_t lost = count * source.item % BLOCK;
    move(site, target.row(count - lost / source.item), source.row(count - lost / source.item));
    if (lost) npudbg_lost_tail(lost);
}

inline void copy_padded(const npudbg_site *site, Start target, Start source, const AscendC::DataCopyExtParams &how,
                        int64_t left, int64_t right, npudbg_operand filler) {
    int64_t bytes = how.blockLen, padded = in_blocks(bytes + (left + right) * source.item);
    if (bytes % source.item)
        npudbg_stop(site, "is given a length that is no whole number of elements. It counts bytes");
    if (left * source.item > BLOCK || right * source.item > BLOCK)
        npudbg_stop(site, "is given over 32 bytes of padding on a side");
    npudbg_operand to = pieces(target, how.blockCount, padded, padded + int64_t{how.dstStride} * BLOCK);
    npudbg_operand from = pieces(source, how.blockCount, bytes, bytes + how.srcStride);
    if (padded == bytes || bytes == 0) move(site, bytes ? to : target.row(0), from);
    else if (left + right == 0) emit(site, NPUDBG_OP_COPY_PAD, NPUDBG_BY_MEMORIES, {to, from, number(0)});
    else emit(site, NPUDBG_OP_COPY_PAD, NPUDBG_BY_MEMORIES, {to, from, number(left), filler});
}

// Copy row-major matrices into columns of 32 bytes. The last column is padded with zeros.
inline void copy_to_fractals(const npudbg_site *site, Start target, Start source, const AscendC::Nd2NzParams &how) {
    int64_t item = source.item, width = BLOCK / item, whole = how.dValue / width, rest = how.dValue % width;
    Axis to[] = {{how.ndNum, how.dstNzMatrixStride * item}, {how.nValue, how.dstNzNStride * BLOCK}};
    Axis from[] = {{how.ndNum, how.srcNdMatrixStride * item}, {how.nValue, how.srcDValue * item}};
    if (whole)
        move(site, target.view({to[0], to[1], {whole, how.dstNzC0Stride * BLOCK}, {width, item}}),
             source.view({from[0], from[1], {whole * width, item}}));
    if (rest)
        emit(site, NPUDBG_OP_COPY_PAD, NPUDBG_BY_MEMORIES,
             {target.moved(whole * how.dstNzC0Stride * BLOCK).view({to[0], to[1], {width, item}}),
              source.moved(whole * BLOCK).view({from[0], from[1], {rest, item}}), number(0), number(0)});
}
} // namespace npudbg

namespace AscendC {
template <typename T>
inline void DataCopy(const npudbg::Tensor<T> &dst, const npudbg::Tensor<T> &src, uint32_t count, NPUDBG_HERE) {
    npudbg::copy_elements(here.as("DataCopy"), dst.start, src.start, count);
}
template <typename T, typename U>
inline void DataCopy(const npudbg::Tensor<T> &dst, const npudbg::Tensor<U> &src, const DataCopyParams &how,
                     NPUDBG_HERE) {
    npudbg::copy_blocks(here.as("DataCopy"), dst.start, src.start, how);
}
template <typename T>
inline void DataCopy(const LocalTensor<T> &dst, const npudbg::Tensor<T> &src, const Nd2NzParams &how, NPUDBG_HERE) {
    npudbg::copy_to_fractals(here.as("DataCopy"), dst.start, src.start, how);
}
template <typename T>
inline void DataCopy(const GlobalTensor<T> &dst, const LocalTensor<T> &src, const Nz2NdParamsFull &how, NPUDBG_HERE) {
    constexpr int64_t item = sizeof(T), row = 16 * item;
    npudbg::move(here.as("DataCopy"),
                 dst.start.view({{how.ndNum, how.dstNdMatrixStride * item},
                                 {how.nValue, how.dstDStride * item},
                                 {how.dValue / 16, row},
                                 {16, item}}),
                 src.start.view({{how.ndNum, how.srcNdMatrixStride * 16 * row},
                                 {how.nValue, row},
                                 {how.dValue / 16, how.srcNStride * row},
                                 {16, item}}));
}

template <typename T>
inline void SetPadValue(T value) {
    npudbg_this_core()->pad_value = npudbg::same_bits<npudbg::Word<sizeof(T)>>(value);
}

template <typename T, typename U = T>
inline void DataCopyPad(const LocalTensor<T> &dst, const GlobalTensor<T> &src, const DataCopyExtParams &how,
                        const DataCopyPadExtParams<U> &pad, NPUDBG_HERE) {
    uint64_t bits = npudbg_this_core()->pad_value ?: npudbg::FRESH_WORD;
    T filler = pad.isPad ? T(pad.paddingValue) : npudbg::same_bits<T>(bits);
    npudbg::copy_padded(here.as("DataCopyPad"), dst.start, src.start, how, pad.leftPadding, pad.rightPadding,
                        npudbg::number(filler));
}
template <typename T>
inline void DataCopyPad(const LocalTensor<T> &dst, const GlobalTensor<T> &src, const DataCopyParams &how,
                        const DataCopyPadParams &pad, NPUDBG_HERE) {
    DataCopyPadExtParams<T> typed(pad.isPad, pad.leftPadding, pad.rightPadding, npudbg::same_bits<T>(pad.paddingValue));
    DataCopyPad(dst, src, DataCopyExtParams(how.blockCount, how.blockLen, how.srcStride, how.dstStride, 0), typed,
                here);
}
template <typename T>
inline void DataCopyPad(const GlobalTensor<T> &dst, const LocalTensor<T> &src, const DataCopyExtParams &how,
                        NPUDBG_HERE) {
    using namespace npudbg;
    int64_t bytes = how.blockLen;
    if (bytes % sizeof(T))
        npudbg_stop(here.as("DataCopyPad"), "is given a length that is no whole number of elements. It counts bytes");
    move(here.as("DataCopyPad"), pieces(dst.start, how.blockCount, bytes, bytes + how.dstStride),
         pieces(src.start, how.blockCount, bytes, in_blocks(bytes) + int64_t{how.srcStride} * BLOCK));
}
template <typename T>
inline void DataCopyPad(const GlobalTensor<T> &dst, const LocalTensor<T> &src, const DataCopyParams &how, NPUDBG_HERE) {
    DataCopyPad(dst, src, DataCopyExtParams(how.blockCount, how.blockLen, how.srcStride, how.dstStride, 0), here);
}

template <typename T, typename U>
inline void InitGlobalMemory(const GlobalTensor<T> &dst, uint64_t count, U value, NPUDBG_HERE) {
    npudbg::emit(here.as("InitGlobalMemory"), NPUDBG_OP_FILL, NPUDBG_PIPE_MTE3,
                 {dst.start.row(count), npudbg::number(T(value))});
    npudbg_barrier(&here, NPUDBG_PIPE_SCALAR);
}
template <typename T, typename U = T>
inline void InitOutput(const GlobalTensor<T> &dst, uint32_t count, U value = 0, NPUDBG_HERE) {
    InitGlobalMemory(dst, count, value, here);
}
template <typename T, typename U>
inline void Fill(const GlobalTensor<T> &dst, uint64_t count, U value, NPUDBG_HERE) {
    InitGlobalMemory(dst, count, value, here);
}
} // namespace AscendC
