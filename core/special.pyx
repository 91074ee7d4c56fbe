"""Functions that kernels need and NumPy lacks."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc cimport math
from libc.stdint cimport uint16_t


def erf(cython.floating[::1] values not None):
    """Replace each value by its error function."""
    cdef Py_ssize_t i
    with nogil:
        for i in range(values.shape[0]):
            values[i] = math.erf(values[i])


cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)
    #define WIDEST __attribute__((target_clones("avx2", "default")))
    #else
    #define WIDEST
    #endif
    /* The processor works on many running sums at once. Floats are summed in short stretches, which keeps them exact
       enough. Halves and bfloats are first moved into the bits of a float. */
    #define SUM_OF(name, type, as_float) WIDEST static double name(const type *data, Py_ssize_t count) { \
        double total = 0; \
        Py_ssize_t i = 0; \
        while (count - i >= 32) { \
            float sums[32] = {0}; \
            for (int round = 0; round < 32 && count - i >= 32; round++, i += 32) \
                for (int lane = 0; lane < 32; lane++) sums[lane] += as_float(data[i + lane]) * 0x1p-6f; \
            for (int lane = 0; lane < 32; lane++) total += sums[lane] * 64.0; \
        } \
        for (; i < count; i++) total += as_float(data[i]); \
        return total; \
    }
    static inline float from_bits(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
    static inline float of_bfloat(uint16_t bits) { return from_bits((uint32_t)(bits & 0x7FFF) << 16); }
    static inline float of_half(uint16_t bits) {
        uint32_t moved = (uint32_t)(bits & 0x7FFF) << 13;
        return from_bits(moved | (moved >= 0x0F800000 ? 0x7F800000 : 0)) * 0x1p112f;
    }
    SUM_OF(sum_of_floats, float, fabsf)
    SUM_OF(sum_of_bfloats, uint16_t, of_bfloat)
    SUM_OF(sum_of_halves, uint16_t, of_half)
    """
    double sum_of_floats(const float *data, Py_ssize_t count)
    double sum_of_bfloats(const uint16_t *data, Py_ssize_t count)
    double sum_of_halves(const uint16_t *data, Py_ssize_t count)


cdef double sum_of_doubles(const double *data, Py_ssize_t count) noexcept:
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(count):
        total += math.fabs(data[i])
    return total


def absolute_sum(list arrays not None):
    """Return the sum of the absolute values in NumPy arrays of float16, bfloat16, float32 or float64, as a double."""
    cdef double total = 0
    cdef Py_buffer view
    cdef Py_ssize_t item_bytes
    for array in arrays:
        item_bytes = array.itemsize
        PyObject_GetBuffer(array.ravel("K"), &view, PyBUF_SIMPLE)
        try:
            if item_bytes == 4:
                total += sum_of_floats(<const float *>view.buf, view.len // 4)
            elif item_bytes == 8:
                total += sum_of_doubles(<const double *>view.buf, view.len // 8)
            elif array.dtype.char == "e":
                total += sum_of_halves(<const uint16_t *>view.buf, view.len // 2)
            else:
                total += sum_of_bfloats(<const uint16_t *>view.buf, view.len // 2)
        finally:
            PyBuffer_Release(&view)
    return total


cdef extern from *:
    """
    /* Each converts whole groups of eight, and returns how many values it has done. It stops at a NaN, whose bits
       NumPy keeps and the processor may change. */
    #if defined(__x86_64__) && defined(__GNUC__)
    #include <immintrin.h>
    #define HAS_NAN(floats) _mm256_movemask_ps(_mm256_cmp_ps(floats, floats, _CMP_UNORD_Q))
    __attribute__((target("avx,f16c"))) static Py_ssize_t widen(const void *from, void *to, Py_ssize_t count) {
        Py_ssize_t i = 0;
        for (; count - i >= 8; i += 8) {
            __m256 floats = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)((const char *)from + 2 * i)));
            if (HAS_NAN(floats)) break;
            _mm256_storeu_ps((float *)to + i, floats);
        }
        return i;
    }
    __attribute__((target("avx,f16c"))) static Py_ssize_t narrow(const void *from, void *to, Py_ssize_t count) {
        Py_ssize_t i = 0;
        for (; count - i >= 8; i += 8) {
            __m256 floats = _mm256_loadu_ps((const float *)from + i);
            if (HAS_NAN(floats)) break;
            _mm_storeu_si128((__m128i *)((char *)to + 2 * i), _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
        }
        return i;
    }
    #define CONVERTS_HALVES __builtin_cpu_supports("avx2") /* Every such processor has F16C too. */
    #else
    #define CONVERTS_HALVES 0
    #define widen(from, to, count) 0
    #define narrow(from, to, count) 0
    #endif
    """
    bint CONVERTS_HALVES
    Py_ssize_t widen(const void *source, void *target, Py_ssize_t count)
    Py_ssize_t narrow(const void *source, void *target, Py_ssize_t count)


def convert_halves(const unsigned char[::1] source not None, unsigned char[::1] target not None):
    """Convert the bytes of float16 into those of float32, or back, as far as the processor can do that for NumPy.

    The two lengths say which way. Return how many values have been converted.
    """
    if not CONVERTS_HALVES or source.shape[0] == 0:
        return 0
    if target.shape[0] == 2 * source.shape[0]:
        return widen(&source[0], &target[0], source.shape[0] // 2)
    if source.shape[0] == 2 * target.shape[0]:
        return narrow(&source[0], &target[0], target.shape[0] // 2)
    return 0
