// The vector calls that work element by element. Each has a form with a count and one with repeats.
#pragma once

#include "repeats.h"

namespace AscendC {
enum class RoundMode : uint8_t { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD };

struct CopyRepeatParams {
    uint16_t dstStride = 1, srcStride = 1, dstRepeatSize = 8, srcRepeatSize = 8;
    CopyRepeatParams() {}
    CopyRepeatParams(uint16_t dstBlock, uint16_t srcBlock, uint16_t dstRepeat, uint16_t srcRepeat)
        : dstStride(dstBlock), srcStride(srcBlock), dstRepeatSize(dstRepeat), srcRepeatSize(srcRepeat) {}
};
} // namespace AscendC

namespace npudbg {
template <typename T>
constexpr bool has_arithmetic = sizeof(T) > 1 && !std::is_same_v<T, bfloat16_t>;
template <typename T>
inline Start bits_of(const AscendC::LocalTensor<T> &tensor) {
    return tensor.start.template as<Word<sizeof(T)>>();
}
} // namespace npudbg

// In each of these macros, `operands` are written with `at(tensor's start, its place among the tensors)`.
#define NPUDBG_BODY(name, op, item, form, ...) \
    (form).visit(item, [&](auto at) { npudbg::compute(here.as(#name), NPUDBG_OP_##op, {__VA_ARGS__}); });

#define NPUDBG_FORMS(name, op, Params, heading, parameters, check, ...)                                        \
    heading inline void name(parameters, int64_t count, NPUDBG_HERE) {                                         \
        check;                                                                                                 \
        NPUDBG_BODY(name, op, 0, npudbg::Count{count}, __VA_ARGS__)                                            \
    }                                                                                                          \
    heading inline void name(parameters, npudbg::Mask mask, uint8_t repeats, const Params &how, NPUDBG_HERE) { \
        check;                                                                                                 \
        int64_t item = dst.start.item > src.start.item ? dst.start.item : src.start.item;                      \
        NPUDBG_BODY(name, op, item, npudbg::Repeats(mask, isSetMask, repeats, how), __VA_ARGS__)               \
    }

#define NPUDBG_ONE_TYPE template <typename T, bool isSetMask = true>
#define NPUDBG_TWO_TYPES template <typename T, typename U, bool isSetMask = true>
#define NPUDBG_AND_SCALAR template <typename T, bool isSetMask = true, typename Scalar>
#define NPUDBG_ONE_SOURCE const LocalTensor<T> &dst, const LocalTensor<T> &src
#define NPUDBG_TWO_SOURCES NPUDBG_ONE_SOURCE, const LocalTensor<T> &other
#define NPUDBG_WITH_SCALAR NPUDBG_ONE_SOURCE, Scalar scalar
#define NPUDBG_MIXED_SOURCE const LocalTensor<T> &dst, const LocalTensor<U> &src
#define NPUDBG_MIXED_SOURCES NPUDBG_MIXED_SOURCE, const LocalTensor<U> &other
#define NPUDBG_MIXED_WITH_SCALAR NPUDBG_MIXED_SOURCE, std::common_type_t<U> scalar
#define NPUDBG_MIXED_WITH_MODE NPUDBG_MIXED_SOURCE, RoundMode mode
#define NPUDBG_COMPUTES \
    static_assert(npudbg::has_arithmetic<T>, "this chip has no such call for bfloat16_t or 8-bit types: Cast first")
#define NPUDBG_DST at(dst.start, 0)
#define NPUDBG_SRC at(src.start, 1)
#define NPUDBG_OTHER at(other.start, 2)

#define NPUDBG_UNARY(name, op)                                                                                 \
    NPUDBG_FORMS(name, op, UnaryRepeatParams, NPUDBG_ONE_TYPE, NPUDBG_ONE_SOURCE, NPUDBG_COMPUTES, NPUDBG_DST, \
                 NPUDBG_SRC)
#define NPUDBG_BINARY(name, op, ...)                                                                             \
    NPUDBG_FORMS(name, op, BinaryRepeatParams, NPUDBG_ONE_TYPE, NPUDBG_TWO_SOURCES, NPUDBG_COMPUTES, NPUDBG_DST, \
                 __VA_ARGS__)
#define NPUDBG_PLAIN_BINARY(name, op) NPUDBG_BINARY(name, op, NPUDBG_SRC, NPUDBG_OTHER)
#define NPUDBG_BITWISE(name, op)                                                                                   \
    NPUDBG_FORMS(name, op, BinaryRepeatParams, NPUDBG_ONE_TYPE, NPUDBG_TWO_SOURCES, , at(npudbg::bits_of(dst), 0), \
                 at(npudbg::bits_of(src), 1), at(npudbg::bits_of(other), 2))
#define NPUDBG_SCALAR(name, op)                                                                                   \
    NPUDBG_FORMS(name, op, UnaryRepeatParams, NPUDBG_AND_SCALAR, NPUDBG_WITH_SCALAR, NPUDBG_COMPUTES, NPUDBG_DST, \
                 NPUDBG_SRC, npudbg::number(static_cast<T>(scalar)))

// The high-level library's calls take an optional scratch tensor, and an optional count.
#define NPUDBG_LIBRARY(name, ...)                                                                    \
    template <typename T, bool isReuseSource = false>                                                \
    inline void name(NPUDBG_ONE_SOURCE, uint32_t count, NPUDBG_HERE) {                               \
        using npudbg::number;                                                                        \
        auto to = dst.start.row(count), from = src.start.row(count);                                 \
        auto step = [&](int op, std::initializer_list<npudbg_operand> all) {                         \
            npudbg::compute(here.as(#name), op, all);                                                \
        };                                                                                           \
        __VA_ARGS__;                                                                                 \
    }                                                                                                \
    template <typename T, bool isReuseSource = false>                                                \
    inline void name(NPUDBG_ONE_SOURCE, const LocalTensor<uint8_t> &, uint32_t count, NPUDBG_HERE) { \
        name<T>(dst, src, count, here);                                                              \
    }                                                                                                \
    template <typename T, bool isReuseSource = false>                                                \
    inline void name(NPUDBG_ONE_SOURCE, const LocalTensor<uint8_t> &, NPUDBG_HERE) {                 \
        name<T>(dst, src, src.GetSize(), here);                                                      \
    }                                                                                                \
    template <typename T, bool isReuseSource = false>                                                \
    inline void name(NPUDBG_ONE_SOURCE, NPUDBG_HERE) {                                               \
        name<T>(dst, src, src.GetSize(), here);                                                      \
    }
#define NPUDBG_FUNCTION(name, op) NPUDBG_LIBRARY(name, step(NPUDBG_OP_##op, {to, from}))

namespace AscendC {
NPUDBG_UNARY(Abs, ABSOLUTE)
NPUDBG_UNARY(Exp, EXP)
NPUDBG_UNARY(Ln, LOG)
NPUDBG_UNARY(Sqrt, SQRT)
NPUDBG_UNARY(Rsqrt, RSQRT)
NPUDBG_UNARY(Reciprocal, RECIPROCAL)
NPUDBG_UNARY(Relu, RELU)
NPUDBG_FORMS(Not, BIT_NOT, UnaryRepeatParams, NPUDBG_ONE_TYPE, NPUDBG_ONE_SOURCE, , at(npudbg::bits_of(dst), 0),
             at(npudbg::bits_of(src), 1))

NPUDBG_PLAIN_BINARY(Add, ADD)
NPUDBG_PLAIN_BINARY(Sub, SUB)
NPUDBG_PLAIN_BINARY(Mul, MUL)
NPUDBG_PLAIN_BINARY(Div, DIV)
NPUDBG_PLAIN_BINARY(Max, MAXIMUM)
NPUDBG_PLAIN_BINARY(Min, MINIMUM)
NPUDBG_PLAIN_BINARY(AddRelu, ADD_RELU)
NPUDBG_PLAIN_BINARY(SubRelu, SUB_RELU)
NPUDBG_BINARY(FusedMulAdd, MUL_ADD, NPUDBG_SRC, NPUDBG_DST, NPUDBG_OTHER)
NPUDBG_BINARY(FusedMulAddRelu, MUL_ADD_RELU, NPUDBG_SRC, NPUDBG_DST, NPUDBG_OTHER)
NPUDBG_BINARY(MulAddRelu, MUL_ADD_RELU, NPUDBG_SRC, NPUDBG_DST, NPUDBG_OTHER)
NPUDBG_BITWISE(And, BIT_AND)
NPUDBG_BITWISE(Or, BIT_OR)
NPUDBG_BITWISE(Xor, BIT_XOR)
NPUDBG_FORMS(MulAddDst, MUL_ADD, BinaryRepeatParams, NPUDBG_TWO_TYPES, NPUDBG_MIXED_SOURCES, NPUDBG_COMPUTES,
             NPUDBG_DST, NPUDBG_SRC, NPUDBG_OTHER, NPUDBG_DST)
NPUDBG_FORMS(MulCast, MUL, BinaryRepeatParams, NPUDBG_TWO_TYPES, NPUDBG_MIXED_SOURCES, , NPUDBG_DST, NPUDBG_SRC,
             NPUDBG_OTHER)

NPUDBG_SCALAR(Adds, ADD)
NPUDBG_SCALAR(Muls, MUL)
NPUDBG_SCALAR(Maxs, MAXIMUM)
NPUDBG_SCALAR(Mins, MINIMUM)
NPUDBG_SCALAR(ShiftLeft, SHIFT_LEFT)
NPUDBG_SCALAR(ShiftRight, SHIFT_RIGHT)
NPUDBG_SCALAR(LeakyRelu, LEAKY_RELU)
NPUDBG_FORMS(Axpy, MUL_ADD, UnaryRepeatParams, NPUDBG_TWO_TYPES, NPUDBG_MIXED_WITH_SCALAR, NPUDBG_COMPUTES, NPUDBG_DST,
             NPUDBG_SRC, npudbg::number(scalar), NPUDBG_DST)
NPUDBG_FORMS(Cast, CONVERT, UnaryRepeatParams, NPUDBG_TWO_TYPES, NPUDBG_MIXED_WITH_MODE, , NPUDBG_DST, NPUDBG_SRC,
             npudbg::number(mode), npudbg::number(std::is_same_v<T, U>))

NPUDBG_FUNCTION(Log, LOG)
NPUDBG_FUNCTION(Log2, LOG2)
NPUDBG_FUNCTION(Log10, LOG10)
NPUDBG_FUNCTION(Sigmoid, SIGMOID)
NPUDBG_FUNCTION(Tanh, TANH)
NPUDBG_FUNCTION(Sin, SIN)
NPUDBG_FUNCTION(Cos, COS)
NPUDBG_FUNCTION(Tan, TAN)
NPUDBG_FUNCTION(Asin, ASIN)
NPUDBG_FUNCTION(Acos, ACOS)
NPUDBG_FUNCTION(Atan, ATAN)
NPUDBG_FUNCTION(Sinh, SINH)
NPUDBG_FUNCTION(Cosh, COSH)
NPUDBG_FUNCTION(Erf, ERF)
NPUDBG_FUNCTION(Floor, FLOOR)
NPUDBG_FUNCTION(Ceil, CEIL)
NPUDBG_FUNCTION(Trunc, TRUNC)
NPUDBG_FUNCTION(Round, RINT)
NPUDBG_FUNCTION(Sign, SIGN)
NPUDBG_LIBRARY(Silu, step(NPUDBG_OP_SIGMOID, {to, from}); step(NPUDBG_OP_MUL, {to, to, from}))

template <typename T, bool isReuseSource = false>
inline void Power(NPUDBG_TWO_SOURCES, uint32_t count, NPUDBG_HERE) {
    npudbg::compute(here.as("Power"), NPUDBG_OP_POWER,
                    {dst.start.row(count), src.start.row(count), other.start.row(count)});
}
template <typename T, bool isReuseSource = false>
inline void Power(NPUDBG_ONE_SOURCE, std::common_type_t<T> exponent, uint32_t count, NPUDBG_HERE) {
    npudbg::compute(here.as("Power"), NPUDBG_OP_POWER,
                    {dst.start.row(count), src.start.row(count), npudbg::number(exponent)});
}

template <typename T, bool isSetMask = true, typename Scalar>
inline void Duplicate(const LocalTensor<T> &dst, Scalar value, int64_t count, NPUDBG_HERE) {
    npudbg::compute(here.as("Duplicate"), NPUDBG_OP_FILL,
                    {dst.start.row(count), npudbg::number(static_cast<T>(value))});
}
template <typename T, bool isSetMask = true, typename Scalar>
inline void Duplicate(const LocalTensor<T> &dst, Scalar value, npudbg::Mask mask, uint8_t repeats, uint16_t blockStride,
                      uint8_t repeatStride, NPUDBG_HERE) {
    npudbg::for_lanes(mask, isSetMask, repeats, sizeof(T), [&](const npudbg::Lanes &lanes) {
        npudbg_operand target = lanes.of(dst.start, blockStride, repeatStride);
        npudbg::compute(here.as("Duplicate"), NPUDBG_OP_FILL, {target, npudbg::number(static_cast<T>(value))});
    });
}

template <typename T, typename Scalar>
inline void CreateVecIndex(const LocalTensor<T> &dst, Scalar first, uint32_t count, NPUDBG_HERE) {
    npudbg::compute(here.as("CreateVecIndex"), NPUDBG_OP_COUNT_UP,
                    {dst.start.row(count), npudbg::number(static_cast<T>(first))});
}
template <typename T, typename Scalar>
inline void CreateVecIndex(const LocalTensor<T> &dst, Scalar first, npudbg::Mask mask, uint8_t repeats,
                           uint16_t blockStride, uint8_t repeatStride, NPUDBG_HERE) {
    npudbg::for_lanes(mask, true, repeats, sizeof(T), [&](const npudbg::Lanes &lanes) {
        npudbg_operand target = lanes.of(dst.start, blockStride, repeatStride);
        npudbg::compute(here.as("CreateVecIndex"), NPUDBG_OP_COUNT_UP, {target, npudbg::number(static_cast<T>(first))});
    });
}
template <typename T>
inline void ArithProgression(const LocalTensor<T> &dst, std::common_type_t<T> first, std::common_type_t<T> step,
                             int32_t count, NPUDBG_HERE) {
    CreateVecIndex(dst, 0, count, here);
    npudbg::compute(&here, NPUDBG_OP_MUL_ADD,
                    {dst.start.row(count), dst.start.row(count), npudbg::number(step), npudbg::number(first)});
}

NPUDBG_ONE_TYPE
inline void Copy(NPUDBG_ONE_SOURCE, npudbg::Mask mask, uint8_t repeats, const CopyRepeatParams &how, NPUDBG_HERE) {
    npudbg::for_lanes(mask, isSetMask, repeats, sizeof(T), [&](const npudbg::Lanes &lanes) {
        npudbg::compute(here.as("Copy"), NPUDBG_OP_COPY,
                        {lanes.of(dst.start, how.dstStride, how.dstRepeatSize),
                         lanes.of(src.start, how.srcStride, how.srcRepeatSize)});
    });
}

template <typename T, typename U, RoundMode mode>
inline U ScalarCast(T value) {
    if constexpr (npudbg::is_real<U>) return value;
    else if constexpr (mode == RoundMode::CAST_FLOOR) return __builtin_floor(value);
    else if constexpr (mode == RoundMode::CAST_CEIL) return __builtin_ceil(value);
    else if constexpr (mode == RoundMode::CAST_ROUND) return __builtin_round(value);
    else return mode == RoundMode::CAST_TRUNC ? U(value) : U(__builtin_rint(value));
}
} // namespace AscendC
