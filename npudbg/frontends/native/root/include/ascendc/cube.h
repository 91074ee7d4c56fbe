// The cube's calls. A matrix lies in fractals of 512 bytes: 16 rows of 32 bytes in l0a, and as many columns in l0b.
#pragma once

#include "copies.h"
#include "queues.h"

enum QuantMode_t { NoQuant, F322F16, F322BF16, DEQF16, VDEQF16, QF322B8_PRE, VQF322B8_PRE, REQ8, VREQ8 };

namespace AscendC {
using ::QuantMode_t;
enum class CO2Layout : uint8_t { NZ, ROW_MAJOR };
enum class HF32Mode { DISABLE, ENABLE };

// Indices, strides and gaps count fractals.
struct LoadData2DParams {
    uint16_t startIndex = 0;
    uint8_t repeatTimes = 0;
    uint16_t srcStride = 0;
    uint8_t sid = 0;
    uint16_t dstGap = 0;
    bool ifTranspose = false;
    uint8_t addrMode = 0;
    LoadData2DParams() {}
    LoadData2DParams(uint16_t first, uint8_t repeats, uint16_t stride, uint8_t id, uint16_t gap, bool transposes,
                     uint8_t mode)
        : startIndex(first),
          repeatTimes(repeats),
          srcStride(stride),
          sid(id),
          dstGap(gap),
          ifTranspose(transposes),
          addrMode(mode) {}
};
using LoadData2dParams = LoadData2DParams;

// The index and the stride count squares, and the gaps count fractals.
struct LoadData2dTransposeParams {
    uint16_t startIndex = 0;
    uint8_t repeatTimes = 0;
    uint16_t srcStride = 0, dstGap = 0, dstFracGap = 0;
    uint8_t addrMode = 0;
    LoadData2dTransposeParams() {}
    LoadData2dTransposeParams(uint16_t first, uint8_t repeats, uint16_t stride, uint16_t gap, uint16_t fractalGap,
                              uint8_t mode = 0)
        : startIndex(first),
          repeatTimes(repeats),
          srcStride(stride),
          dstGap(gap),
          dstFracGap(fractalGap),
          addrMode(mode) {}
};

struct MmadParams {
    uint16_t m = 0, n = 0, k = 0;
    bool isBias = false, cmatrixSource = false, cmatrixInitVal = true, kDirectionAlign = false, disableGemv = false;
    uint8_t unitFlag = 0;
    MmadParams() {}
    MmadParams(uint16_t rows, uint16_t columns, uint16_t depth, uint8_t flag, bool hasBias, bool startsAtZero)
        : m(rows), n(columns), k(depth), cmatrixSource(hasBias), cmatrixInitVal(startsAtZero), unitFlag(flag) {}
    MmadParams(uint16_t rows, uint16_t columns, uint16_t depth, bool adds, int32_t, bool, bool, bool)
        : m(rows), n(columns), k(depth), isBias(adds) {}
};

struct FixpipeConfig {
    CO2Layout format;
};
inline constexpr FixpipeConfig CFG_NZ = {CO2Layout::NZ}, CFG_ROW_MAJOR = {CO2Layout::ROW_MAJOR};

// `srcStride` counts rows of 16 results. `dstStride` counts elements, or for fractals blocks of 32 bytes.
struct FixpipeParamsV220 {
    uint16_t nSize = 0, mSize = 0, srcStride = 0;
    uint32_t dstStride = 0;
    bool reluEn = false;
    QuantMode_t quantPre = NoQuant;
    uint64_t deqScalar = 0;
    uint16_t ndNum = 1, srcNdStride = 0, dstNdStride = 0;
    uint8_t unitFlag = 0;
    bool isChannelSplit = false;
    FixpipeParamsV220() {}
    FixpipeParamsV220(uint16_t columns, uint16_t rows, uint16_t source, uint32_t target, bool rectifies,
                      QuantMode_t mode = NoQuant, int64_t scale = 0, uint16_t count = 1, uint16_t sourceMatrix = 0,
                      uint16_t targetMatrix = 0, uint8_t flag = 0)
        : nSize(columns),
          mSize(rows),
          srcStride(source),
          dstStride(target),
          reluEn(rectifies),
          quantPre(mode),
          deqScalar(scale),
          ndNum(count),
          srcNdStride(sourceMatrix),
          dstNdStride(targetMatrix),
          unitFlag(flag) {}
};

template <typename T>
struct InitConstValueParams {
    uint16_t repeatTimes = 0, blockNum = 0, dstGap = 0;
    T initValue = 0;
};
} // namespace AscendC

namespace npudbg {
constexpr int64_t FRACTAL = 512, SIDE = 16;

inline void multiply(const npudbg_site *site, Start c, Start a, Start b, const Start *bias,
                     const AscendC::MmadParams &how) {
    if (how.m == 0 || how.n == 0 || how.k == 0) return;
    int64_t item = a.item, width = BLOCK / item, down = parts_of(how.m, SIDE), across = parts_of(how.n, SIDE);
    int64_t deep = parts_of(how.k, width), pitch = how.kDirectionAlign && item == 4 ? parts_of(how.k, SIDE) * 2 : deep;
    // One row is a vector, which lies in l0a as it is.
    int64_t rows = how.m == 1 ? 1 : SIDE;
    npudbg_operand left =
        a.view({{down, pitch * FRACTAL}, {rows, BLOCK}, {deep, how.m == 1 ? BLOCK : FRACTAL}, {width, item}});
    npudbg_operand right = b.view({{deep, across * FRACTAL}, {width, item}, {across, FRACTAL}, {SIDE, BLOCK}});
    npudbg_operand sums =
        c.view({{down, SIDE * SIDE * 4}, {rows, SIDE * 4}, {across, down * SIDE * SIDE * 4}, {SIDE, 4}});
    if (how.unitFlag) npudbg_follow(site, NPUDBG_PIPE_CUBE, NPUDBG_PIPE_FIXPIPE);
    npudbg_operand all[] = {sums, left, right, number(how.k), sums};
    bool has_bias = bias && npudbg_space_of(bias->buffer) == NPUDBG_SPACE_BIAS;
    if (has_bias) all[4] = bias->view({{down, 0}, {rows, 0}, {across, SIDE * 4}, {SIDE, 4}});
    npudbg_emit(site, NPUDBG_OP_MMAD, NPUDBG_PIPE_CUBE, 0, has_bias || how.isBias || !how.cmatrixInitVal ? 5 : 4, all);
}

inline void drain(const npudbg_site *site, Start target, Start source, bool is_row_major,
                  const AscendC::FixpipeParamsV220 &how) {
    if (how.quantPre == VDEQF16 || how.quantPre == VQF322B8_PRE || how.quantPre == VREQ8 || how.isChannelSplit)
        npudbg_stop(site, "asks for a tensor of scales or split channels, which npudbg does not simulate");
    if (how.unitFlag) npudbg_follow(site, NPUDBG_PIPE_FIXPIPE, NPUDBG_PIPE_CUBE);
    int64_t item = target.item, from_column = how.srcStride * SIDE * 4,
            to_column = is_row_major ? SIDE * item : how.dstStride * BLOCK;
    for (int64_t first : {0, how.nSize / 16}) {
        bool is_rest = first * SIDE + SIDE > how.nSize;
        int64_t columns = is_rest ? 1 : how.nSize / SIDE, width = is_rest ? how.nSize % SIDE : SIDE;
        if (width == 0) return;
        npudbg_operand to = target.moved(first * to_column)
                                .view({{how.ndNum, how.dstNdStride * item},
                                       {how.mSize, is_row_major ? how.dstStride * item : SIDE * item},
                                       {columns, to_column},
                                       {width, item}});
        npudbg_operand from = source.moved(first * from_column)
                                  .view({{how.ndNum, how.srcNdStride * 2 * FRACTAL},
                                         {how.mSize, SIDE * 4},
                                         {columns, from_column},
                                         {width, 4}});
        float scale = same_bits<float>(uint32_t(how.deqScalar) & 0xFFFFE000);
        if (how.quantPre >= DEQF16)
            emit(site, NPUDBG_OP_DEQUANTISE, NPUDBG_PIPE_FIXPIPE, {to, from, number(scale), number(how.reluEn)});
        else move(site, to, from, how.reluEn ? NPUDBG_OP_FIXPIPE_RELU : NPUDBG_OP_FIXPIPE);
        if (is_rest) return;
    }
}
} // namespace npudbg

namespace AscendC {
template <typename T>
inline void LoadData(const LocalTensor<T> &dst, const npudbg::Tensor<T> &src, const LoadData2DParams &how,
                     NPUDBG_HERE) {
    using namespace npudbg;
    constexpr int64_t item = sizeof(T), width = BLOCK / item;
    if (how.ifTranspose && item != 2)
        npudbg_stop(here.as("LoadData"), "can transpose only elements of 16 bits. Use LoadDataWithTranspose");
    move(here.as("LoadData"),
         dst.start.view({{how.repeatTimes, (how.dstGap + 1) * FRACTAL}, {SIDE, BLOCK}, {width, item}}),
         src.start.moved(how.startIndex * FRACTAL)
             .view({{how.repeatTimes, how.srcStride * FRACTAL},
                    {SIDE, how.ifTranspose ? item : BLOCK},
                    {width, how.ifTranspose ? BLOCK : item}}));
}

// A square is one fractal of 16-bit elements, two above each other of 8-bit ones, and two side by side of 32-bit ones.
template <typename T>
inline void LoadDataWithTranspose(const LocalTensor<T> &dst, const LocalTensor<T> &src,
                                  const LoadData2dTransposeParams &how, NPUDBG_HERE) {
    using namespace npudbg;
    constexpr int64_t item = sizeof(T), square = item == 2 ? FRACTAL : 2 * FRACTAL;
    Axis to = {how.repeatTimes, (how.dstGap + 1) * FRACTAL},
         halves = {square / FRACTAL, (how.dstFracGap + 1) * FRACTAL};
    Axis from = {how.repeatTimes, how.srcStride * square};
    Start first = src.start.moved(how.startIndex * square);
    move(here.as("LoadDataWithTranspose"), dst.start.view({to, halves, {FRACTAL / item, item}}),
         item == 4 ? first.view({from, {2, 8 * BLOCK}, {2, FRACTAL}, {8, item}, {8, BLOCK}})
                   : first.view({from, {BLOCK / item, item}, {BLOCK / item, BLOCK}}));
}

template <typename T, typename U, typename S>
inline void Mmad(const LocalTensor<T> &c, const LocalTensor<U> &a, const LocalTensor<S> &b, const MmadParams &how,
                 NPUDBG_HERE) {
    npudbg::multiply(here.as("Mmad"), c.start, a.start, b.start, nullptr, how);
}
template <typename T, typename U, typename S, typename V>
inline void Mmad(const LocalTensor<T> &c, const LocalTensor<U> &a, const LocalTensor<S> &b, const LocalTensor<V> &bias,
                 const MmadParams &how, NPUDBG_HERE) {
    npudbg::multiply(here.as("Mmad"), c.start, a.start, b.start, &bias.start, how);
}

template <typename T, typename U, const FixpipeConfig &config = CFG_ROW_MAJOR>
inline void Fixpipe(const npudbg::Tensor<T> &dst, const LocalTensor<U> &src, const FixpipeParamsV220 &how,
                    NPUDBG_HERE) {
    npudbg::drain(here.as("Fixpipe"), dst.start, src.start, config.format == CO2Layout::ROW_MAJOR, how);
}

template <typename T>
inline void InitConstValue(const LocalTensor<T> &dst, const InitConstValueParams<std::common_type_t<T>> &how,
                           NPUDBG_HERE) {
    int64_t unit = npudbg_space_of(dst.start.buffer) == NPUDBG_SPACE_L1 ? npudbg::BLOCK : npudbg::FRACTAL;
    npudbg::emit(here.as("InitConstValue"), NPUDBG_OP_FILL, NPUDBG_BY_MEMORIES,
                 {npudbg::pieces(dst.start, how.repeatTimes, how.blockNum * unit, (how.blockNum + how.dstGap) * unit),
                  npudbg::number(how.initValue)});
}
template <typename T>
inline void Fill(const LocalTensor<T> &dst, const InitConstValueParams<std::common_type_t<T>> &how, NPUDBG_HERE) {
    InitConstValue(dst, how, here);
}

// Products are computed in full float32 whatever the mode.
template <typename Mode>
inline void SetHF32Mode(Mode) {}
template <typename Mode>
inline void SetHF32TransMode(Mode) {}

template <typename... Types>
struct Matmul {
    static_assert(sizeof...(Types) < 0, "npudbg does not simulate the Matmul class. Use LoadData, Mmad and Fixpipe");
};
} // namespace AscendC
