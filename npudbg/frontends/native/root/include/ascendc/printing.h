// Printing from a kernel, and stopping one.
#pragma once

#include <cassert>
#include <cstdio>

#include "tensors.h"

namespace npudbg {
// A format, with the line of the call that it is given to.
struct Format {
    const char *text;
    Here here;
    Format(const char *given, Here place = {}) : text(given), here(place) {}
};

template <typename T>
inline npudbg_printed printed(T value) {
    if constexpr (is_real<T>) return {'f', 0, double(value)};
    else if constexpr (std::is_pointer_v<T> || std::is_null_pointer_v<T>) return {'s', (intptr_t)value, 0};
    else return {'i', int64_t(value), 0};
}

template <typename T>
inline auto for_the_host(T value) {
    if constexpr (is_real<T>) return double(value);
    else return value;
}

template <typename... Values>
inline int print(Format format, Values... values) {
    if (!npudbg_is_in_kernel()) return std::fprintf(stdout, format.text, for_the_host(values)..., 0);
    npudbg_printed all[] = {printed(values)..., {}};
    npudbg_print(format.here.as("printf"), format.text, sizeof...(values), all);
    return 0;
}

template <typename... Values>
[[noreturn]] inline void fail(Here here, const char *condition, const char *format = "", Values... values) {
    if (!npudbg_is_in_kernel()) {
        std::fprintf(stderr, "%s:%d: %s: Assertion `%s' failed.\n", here.file, here.line, here.function, condition);
        __builtin_abort();
    }
    print({"[ASSERT] %s:%d: Assertion `%s' failed. ", here}, here.file, here.line, condition);
    print({format, here}, values...);
    if (!*format || format[__builtin_strlen(format) - 1] != '\n') print({"\n", here});
    char why[256];
    std::snprintf(why, sizeof why, "fails, since `%s` is false", condition);
    npudbg_stop(here.as("assert"), why);
}

template <typename... Values>
inline void check(Here here, const char *text, bool holds, Values... message) {
    if (!holds) fail(here, text, message...);
}

template <typename T>
inline void dump(Here here, const Tensor<T> &tensor, uint32_t tag, uint32_t count, int64_t row_length = 0) {
    npudbg_operand view = tensor.start.row(count);
    npudbg_dump(here.as("DumpTensor"), &view, tag, row_length);
}
} // namespace npudbg

// Kernels and hosts write printf with and without a namespace, so one function serves them all.
#define printf(...) npudbg_printf(__VA_ARGS__)
#define PRINTF(...) npudbg_printf(__VA_ARGS__)
template <typename... Values>
inline int npudbg_printf(npudbg::Format format, Values... values) {
    return npudbg::print(format, values...);
}
namespace std {
using ::npudbg_printf;
}

template <typename... Values>
inline void npudbg_assert(npudbg::Here here, const char *text, bool holds, Values... message) {
    npudbg::check(here, text, holds, message...);
}
#define ascendc_assert(condition, ...) npudbg_assert(::npudbg::Here(), #condition, bool(condition), ##__VA_ARGS__)
#undef assert
#define assert(...) ascendc_assert(__VA_ARGS__)
#define ASCENDC_ASSERT(...)
#ifndef ASSERT
#define ASSERT(...)
#endif

// A later <cassert> brings back the C library's assert, which ends here.
extern "C" inline __attribute__((gnu_inline, always_inline, noreturn)) void __assert_fail(
    const char *condition, const char *file, unsigned line, const char *function) noexcept {
    npudbg::fail({{}, file, int(line), function}, condition);
}

namespace AscendC {
using ::npudbg_assert;
using ::npudbg_printf;

inline void Trap(NPUDBG_HERE) { npudbg_stop(here.as("Trap"), "stops the core"); }
inline void PrintTimeStamp(uint32_t) {}

template <typename T>
inline void DumpTensor(const npudbg::Tensor<T> &tensor, uint32_t tag, uint32_t count, NPUDBG_HERE) {
    npudbg::dump(here, tensor, tag, count);
}
template <typename T>
inline void DumpTensor(const npudbg::Tensor<T> &tensor, uint32_t tag, uint32_t count, const ShapeInfo &info,
                       NPUDBG_HERE) {
    npudbg::dump(here, tensor, tag, count, info.shapeDim > 1 ? info.shape[info.shapeDim - 1] : 0);
}
template <template <typename> class Kind, typename T>
inline void DumpAccChkPoint(const Kind<T> &tensor, uint32_t tag, uint32_t first, uint32_t count, NPUDBG_HERE) {
    npudbg::dump(here, tensor[first], tag, count);
}
} // namespace AscendC

inline void trap(NPUDBG_HERE) { AscendC::Trap(here); }
