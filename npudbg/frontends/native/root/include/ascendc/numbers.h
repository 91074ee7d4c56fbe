// The element types that C++ lacks, and the numbers by which npudbg knows all types.
#pragma once

#include <cstdint>
#include <cstring>
#include <iosfwd>
#include <type_traits>
#include <utility>

#include "launching.h"

namespace npudbg {
template <typename To, typename From>
inline To same_bits(const From &from) {
    To to;
    __builtin_memcpy(static_cast<void *>(&to), &from, sizeof to);
    return to;
}

struct BrainFormat {
    static float widen(uint16_t bits) { return same_bits<float>(uint32_t{bits} << 16); }
    static uint16_t narrow(float value) {
        uint32_t bits = same_bits<uint32_t>(value);
        return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
};

struct HalfFormat {
    static float widen(uint16_t bits) {
        uint32_t size = (bits & 0x7FFFu) << 13;
        float value = size >= 0x0F800000 ? same_bits<float>(size | 0x7F800000) : same_bits<float>(size) * 0x1p112f;
        return bits & 0x8000 ? -value : value;
    }
    static uint16_t narrow(float value) {
        uint32_t sign = same_bits<uint32_t>(value) >> 16 & 0x8000, size = same_bits<uint32_t>(value) & 0x7FFFFFFF;
        if (size >= 143u << 23) return sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00);
        if (size >= 113u << 23) return sign | (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
        return sign | (same_bits<uint32_t>(same_bits<float>(size) + 0.5f) - (126u << 23));
    }
};

// A float of 16 bits, which computes as a float does.
template <typename Format>
struct Narrow {
    uint16_t bits;
    Narrow() = default;
    template <typename T, typename = decltype(static_cast<float>(std::declval<T>()))>
    Narrow(T value) : bits(Format::narrow(static_cast<float>(value))) {}
    operator float() const { return Format::widen(bits); }
    Narrow operator-() const { return -float(*this); }
    Narrow &operator+=(float other) { return *this = *this + other; }
    Narrow &operator-=(float other) { return *this = *this - other; }
    Narrow &operator*=(float other) { return *this = *this * other; }
    Narrow &operator/=(float other) { return *this = *this / other; }
};
} // namespace npudbg

using bfloat16_t = npudbg::Narrow<npudbg::BrainFormat>;

#ifdef __FLT16_MAX__
using half = _Float16;

// The standard library has nothing for this type, and cannot choose among the wider ones.
#define NPUDBG_ONLY_HALF template <typename T, std::enable_if_t<std::is_same_v<T, half>, int> = 0>
#define NPUDBG_AS_FLOAT(name, builtin) \
    NPUDBG_ONLY_HALF inline auto name(T x) { return builtin(float(x)); }
namespace std {
template <typename Letter, typename Traits, typename T, enable_if_t<is_same_v<T, half>, int> = 0>
basic_ostream<Letter, Traits> &operator<<(basic_ostream<Letter, Traits> &stream, T x) {
    return stream << float(x);
}
NPUDBG_AS_FLOAT(abs, __builtin_fabsf)
NPUDBG_AS_FLOAT(fabs, __builtin_fabsf)
NPUDBG_AS_FLOAT(sqrt, __builtin_sqrtf)
NPUDBG_AS_FLOAT(exp, __builtin_expf)
NPUDBG_AS_FLOAT(log, __builtin_logf)
NPUDBG_AS_FLOAT(tanh, __builtin_tanhf)
NPUDBG_AS_FLOAT(floor, __builtin_floorf)
NPUDBG_AS_FLOAT(ceil, __builtin_ceilf)
NPUDBG_AS_FLOAT(round, __builtin_roundf)
NPUDBG_AS_FLOAT(isnan, __builtin_isnan)
NPUDBG_AS_FLOAT(isinf, __builtin_isinf)
} // namespace std
#else
using half = npudbg::Narrow<npudbg::HalfFormat>;
#endif
using float16_t = half;
using float32_t = float;

namespace npudbg {
template <typename T>
constexpr bool is_real = std::is_floating_point_v<T> || std::is_same_v<T, half> || std::is_same_v<T, bfloat16_t>;

// Return a type's number. Any other type is plain words if it has their size, and otherwise -1.
template <typename Given>
constexpr int type_number() {
    using T = std::remove_cv_t<Given>;
    if constexpr (std::is_same_v<T, half>) return NPUDBG_TYPE_FLOAT16;
    else if constexpr (std::is_same_v<T, bfloat16_t>) return NPUDBG_TYPE_BFLOAT16;
    else if constexpr (std::is_same_v<T, float>) return NPUDBG_TYPE_FLOAT32;
    else if constexpr (std::is_same_v<T, double>) return NPUDBG_TYPE_FLOAT64;
    else if constexpr (std::is_same_v<T, bool>) return NPUDBG_TYPE_BOOL;
    else if constexpr (sizeof(T) > 8 || (sizeof(T) & (sizeof(T) - 1))) return -1;
    else return (std::is_signed_v<T> ? NPUDBG_TYPE_INT8 : NPUDBG_TYPE_UINT8) + __builtin_ctz(sizeof(T));
}

template <size_t size>
using Word =
    std::conditional_t<size == 1, uint8_t,
                       std::conditional_t<size == 2, uint16_t, std::conditional_t<size == 4, uint32_t, uint64_t>>>;
} // namespace npudbg
