// Tensors, and the views of them that instructions take.
#pragma once

#include <initializer_list>

#include "language.h"

#define NPUDBG_HERE ::npudbg::Here here = {}

namespace AscendC {
enum class TPosition : int32_t {
    GM,
    A1,
    A2,
    B1,
    B2,
    C1,
    C2,
    CO1,
    CO2,
    VECIN,
    VECOUT,
    VECCALC,
    LCM = VECCALC,
    SPM,
    SHM = SPM,
    TSCM,
    C2PIPE2GM,
    MAX
};
using QuePosition = TPosition;
enum class Hardware : uint8_t { GM, UB, L1, L0A, L0B, L0C, BIAS, FIXBUF, MAX };
enum class DataFormat : uint8_t { ND, NZ, NCHW, NC1HWC0, NHWC };
enum class CacheMode { CACHE_MODE_DISABLE, CACHE_MODE_NORMAL, CACHE_MODE_LAST, CACHE_MODE_PERSISTENT };
enum class CacheRwMode { READ = 1, WRITE, RW };

constexpr int32_t ONE_BLK_SIZE = 32, ONE_REPEAT_BYTE_SIZE = 256, BLOCK_CUBE = 16, CUBE_MAX_SIZE = 256;
constexpr int32_t DEFAULT_BLK_NUM = 8, DEFAULT_BLK_STRIDE = 1, DEFAULT_REPEAT_STRIDE = 8, DEFAULT_C0_SIZE = 32;
constexpr int32_t MAX_REPEAT_TIMES = 255, ONE_BYTE_BIT_SIZE = 8, B16_BYTE_SIZE = 2, B32_BYTE_SIZE = 4;
constexpr int32_t TOTAL_UB_SIZE = 192 * 1024, TOTAL_L1_SIZE = 512 * 1024, TOTAL_L0C_SIZE = 128 * 1024;
constexpr int32_t TOTAL_L0A_SIZE = 64 * 1024, TOTAL_L0B_SIZE = 64 * 1024, K_MAX_DIM = 8;

template <typename T>
using PrimT = T;
template <typename A, typename B>
using IsSameType = std::is_same<A, B>;
namespace Std = ::std;

struct ShapeInfo {
    uint8_t shapeDim = 0, originalShapeDim = 0;
    uint32_t shape[K_MAX_DIM] = {}, originalShape[K_MAX_DIM] = {};
    DataFormat dataFormat = DataFormat::ND;
    ShapeInfo() = default;
    ShapeInfo(uint8_t rank, const uint32_t sizes[], DataFormat format = DataFormat::ND)
        : ShapeInfo(rank, sizes, rank, sizes, format) {}
    ShapeInfo(uint8_t rank, const uint32_t sizes[], uint8_t originalRank, const uint32_t original[], DataFormat format)
        : shapeDim(rank), originalShapeDim(originalRank), dataFormat(format) {
        for (int axis = 0; axis < rank; axis++) shape[axis] = sizes[axis];
        for (int axis = 0; axis < originalRank; axis++) originalShape[axis] = original[axis];
    }
};
} // namespace AscendC

namespace npudbg {
using AscendC::TPosition;

constexpr int64_t BLOCK = 32, REPEAT = 256;

constexpr int64_t parts_of(int64_t whole, int64_t part) { return (whole + part - 1) / part; }
constexpr int64_t in_blocks(int64_t bytes) { return parts_of(bytes, BLOCK) * BLOCK; }

constexpr int space_of(TPosition position) {
    switch (position) {
        case TPosition::GM: return NPUDBG_SPACE_GM;
        case TPosition::A1:
        case TPosition::B1:
        case TPosition::C1:
        case TPosition::TSCM: return NPUDBG_SPACE_L1;
        case TPosition::A2: return NPUDBG_SPACE_L0A;
        case TPosition::B2: return NPUDBG_SPACE_L0B;
        case TPosition::CO1: return NPUDBG_SPACE_L0C;
        case TPosition::C2:
        case TPosition::C2PIPE2GM: return NPUDBG_SPACE_BIAS;
        default: return NPUDBG_SPACE_UB;
    }
}

struct Axis {
    int64_t size, stride;
    template <typename A, typename B>
    Axis(A count, B bytes) : size(count), stride(bytes) {}
};

// Where a tensor starts, and the type and size of its elements.
struct Start {
    int32_t buffer, dtype;
    int64_t item, offset, base;

    Start moved(int64_t bytes) const { return {buffer, dtype, item, offset + bytes, base}; }
    template <typename T>
    Start as() const {
        return {buffer, type_number<T>(), sizeof(T), offset, base};
    }
    npudbg_operand view(std::initializer_list<Axis> axes) const {
        npudbg_operand made = {buffer, dtype, 0, false, offset, base};
        for (const Axis &axis : axes) {
            made.shape[made.rank] = axis.size;
            made.strides[made.rank++] = axis.stride;
        }
        return made;
    }
    npudbg_operand row(int64_t count) const { return view({{count, item}}); }
};

template <typename T>
inline npudbg_operand number(T value) {
    if constexpr (is_real<T>) return {NPUDBG_REAL, 0, 0, false, same_bits<int64_t>(double(value))};
    else return {NPUDBG_INTEGER, 0, 0, false, int64_t(value)};
}

inline void emit(const npudbg_site *site, int op, int pipe, std::initializer_list<npudbg_operand> operands,
                 int mode = 0) {
    npudbg_emit(site, op, pipe, mode, operands.size(), operands.begin());
}

inline void compute(const npudbg_site *site, int op, std::initializer_list<npudbg_operand> operands, int mode = 0) {
    emit(site, op, NPUDBG_PIPE_VECTOR, operands, mode);
}

template <typename T>
inline void scalar(const npudbg_site *site, Start start, uint64_t index, bool writes, T *value) {
    start = start.moved(index * sizeof(T));
    npudbg_operand place = type_number<T>() < 0 ? start.as<uint8_t>().row(sizeof(T)) : start.view({});
    npudbg_scalar(site, &place, writes, value);
}

// What both kinds of tensor have.
template <typename T>
class Tensor {
public:
    using PrimType = T;
    Start start = {NPUDBG_NO_BUFFER, type_number<T>(), sizeof(T), 0, 0};

    std::remove_cv_t<T> GetValue(uint64_t index, NPUDBG_HERE) const {
        std::remove_cv_t<T> value;
        scalar(here.as("GetValue"), start, index, false, &value);
        return value;
    }
    template <typename U = T>
    void SetValue(uint64_t index, U given, NPUDBG_HERE) const {
        T value = static_cast<T>(given);
        scalar(here.as("SetValue"), start, index, true, &value);
    }
    void SetShapeInfo(const AscendC::ShapeInfo &info) { shape_ = info; }
    AscendC::ShapeInfo GetShapeInfo() const { return shape_; }

private:
    AscendC::ShapeInfo shape_;
};
} // namespace npudbg

namespace AscendC {
template <typename T>
class GlobalTensor : public npudbg::Tensor<T> {
public:
    GlobalTensor() { this->start.buffer = NPUDBG_GLOBAL; }
    void SetGlobalBuffer(const volatile T *pointer, uint64_t elements = 0) {
        this->start.offset = this->start.base = reinterpret_cast<intptr_t>(pointer);
        elements_ = elements;
    }
    T *GetPhyAddr(uint64_t index = 0) const { return reinterpret_cast<T *>(this->start.offset) + index; }
    T &operator()(uint64_t index) const { return *GetPhyAddr(index); }
    uint64_t GetSize() const { return elements_; }
    GlobalTensor operator[](uint64_t index) const {
        GlobalTensor later = *this;
        later.start.offset += index * sizeof(T);
        later.elements_ = elements_ > index ? elements_ - index : 0;
        return later;
    }
    template <typename U>
    GlobalTensor<U> ReinterpretCast() const {
        GlobalTensor<U> other;
        other.SetGlobalBuffer(nullptr, elements_ * sizeof(T) / sizeof(U));
        other.start = this->start.template as<U>();
        return other;
    }
    template <CacheRwMode = CacheRwMode::RW>
    void SetL2CacheHint(CacheMode) {}

private:
    uint64_t elements_ = 0;
};

template <typename T>
class LocalTensor : public npudbg::Tensor<T> {
public:
    LocalTensor() = default;
    LocalTensor(TPosition position, uint32_t address, uint32_t elements, NPUDBG_HERE) {
        int64_t size = npudbg::in_blocks(int64_t{elements} * sizeof(T));
        *this = of(npudbg_buffer(here.as("LocalTensor"), npudbg::space_of(position), address, size, -1), position);
        SetSize(elements);
    }
    // The whole of one of npudbg's buffers.
    static LocalTensor of(int buffer, TPosition position) {
        LocalTensor whole;
        whole.start.buffer = buffer;
        whole.bytes_ = npudbg_size_of(buffer);
        whole.position_ = position;
        npudbg_type_buffer(buffer, whole.start.dtype);
        return whole;
    }
    uint64_t GetPhyAddr(uint32_t index = 0) const {
        return reinterpret_cast<uint64_t>(npudbg_pointer_to(this->start.buffer)) + this->start.offset +
               index * sizeof(T);
    }
    T &operator()(uint32_t index) const { return *reinterpret_cast<T *>(GetPhyAddr(index)); }
    uint32_t GetSize() const { return bytes_ / sizeof(T); }
    uint32_t GetLength() const { return bytes_; }
    int32_t GetPosition() const { return int32_t(position_); }
    void SetSize(uint32_t elements) { bytes_ = elements * sizeof(T); }
    void SetBufferLen(uint32_t bytes) { bytes_ = bytes; }
    void SetUserTag(int32_t tag) { tag_ = tag; }
    int32_t GetUserTag() const { return tag_; }
    template <typename U>
    void SetAddrWithOffset(const LocalTensor<U> &other, uint32_t index) {
        *this = other[index].template ReinterpretCast<T>();
    }
    LocalTensor operator[](uint32_t index) const {
        LocalTensor later = *this;
        later.start.offset += int32_t(index) * int64_t(sizeof(T));
        later.bytes_ = bytes_ > index * sizeof(T) ? bytes_ - index * sizeof(T) : 0;
        return later;
    }
    template <typename U>
    LocalTensor<U> ReinterpretCast() const {
        LocalTensor<U> other = LocalTensor<U>::of(NPUDBG_NO_BUFFER, position_);
        other.start = this->start.template as<U>();
        other.SetBufferLen(bytes_);
        return other;
    }

private:
    uint32_t bytes_ = 0;
    int32_t tag_ = 0;
    TPosition position_ = TPosition::VECCALC;
};

template <Hardware memory = Hardware::UB>
class LocalMemAllocator {
    static constexpr TPosition POSITIONS[] = {TPosition::GM, TPosition::VECCALC, TPosition::A1, TPosition::A2,
                                              TPosition::B2, TPosition::CO1,     TPosition::C2, TPosition::C2PIPE2GM};

public:
    uint32_t GetCurAddr() const { return next_; }
    template <TPosition position, typename T>
    LocalTensor<T> Alloc(uint32_t elements, NPUDBG_HERE) {
        LocalTensor<T> tensor(position, next_, elements, here);
        next_ += npudbg::in_blocks(int64_t{elements} * sizeof(T));
        return tensor;
    }
    template <TPosition position, typename T, uint32_t elements>
    LocalTensor<T> Alloc(NPUDBG_HERE) {
        return Alloc<position, T>(elements, here);
    }
    template <typename T>
    LocalTensor<T> Alloc(uint32_t elements, NPUDBG_HERE) {
        return Alloc<POSITIONS[int(memory)], T>(elements, here);
    }
    template <typename T, uint32_t elements>
    LocalTensor<T> Alloc(NPUDBG_HERE) {
        return Alloc<T>(elements, here);
    }

private:
    uint32_t next_ = 0;
};
} // namespace AscendC
