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
