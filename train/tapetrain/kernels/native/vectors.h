// Vectors of LANES floats, their activations, and a matrix product. Each instruction set compiles its own copy.
#pragma once
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline)) TARGET

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

#define AT(pointer) (*(Vector *)(pointer))

INLINE Vector all(float value) { return value - (Vector){0}; }

INLINE Vector where(Bits condition, Vector yes, Vector no) {
    return (Vector)((condition & (Bits)yes) | (~condition & (Bits)no));
}

// The first `count` values, and zeros after them. Nothing beyond them is read.
INLINE Vector load(const float *from, int64_t count) {
    if (count >= LANES) return AT(from);
    if (count <= 0) return all(0);
#ifdef LOAD_FIRST
    return (Vector)LOAD_FIRST(from, count);
#else
    return (Vector){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
#endif
}

INLINE Vector load_or(const float *from, int64_t count, float fill) {
    if (count >= LANES) return AT(from);
    Vector lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    return where((Bits)(lanes < (float)count), load(from, count), all(fill));
}

INLINE void store(float *to, int64_t count, Vector values) {
    if (count >= LANES)
        AT(to) = values;
    else if (count > 0)
#ifdef STORE_FIRST
        STORE_FIRST(to, count, values);
#else
        memcpy(to, &values, count * sizeof(float));
#endif
}

INLINE Vector relu(Vector x) { return where((Bits)(x < 0), all(0), x); }

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t FourBits __attribute__((vector_size(16)));

INLINE float sum_of(Vector values) {
    Four sums = *(Four *)&values;
    for (int i = 1; i < LANES / 4; i++) sums += ((Four *)&values)[i];
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

INLINE float greatest_of(Vector values) {
    Four most = *(Four *)&values;
    for (int i = 1; i < LANES / 4; i++) {
        const Four other = ((Four *)&values)[i];
        const FourBits is_more = other > most;
        most = (Four)((is_more & (FourBits)other) | (~is_more & (FourBits)most));
    }
    const float first = most[0] > most[2] ? most[0] : most[2], second = most[1] > most[3] ? most[1] : most[3];
    return first > second ? first : second;
}

// exp(x) - c as 2^n * exp(r) - c, with r small enough for a short series. NaN fails both comparisons, and so stays.
INLINE Vector exp_minus(Vector x, float c) {
    x = where((Bits)(x > 88.0f), all(88.0f), x);
    x = where((Bits)(x < -87.0f), all(-87.0f), x);
    const float rounder = 0x1.8p23f + 127;  // Adding it leaves the exponent of 2^n in the lowest bits.
    Vector rounded = x * 1.44269504f + rounder;
    Vector n = rounded - rounder, power = (Vector)((Bits)rounded << 23);
    Vector r = x - n * 0.693145752f - n * 1.42860682e-6f;  // ln 2 in two parts, the first of which multiplies exactly.
    Vector tail = 1 / 2.0f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f + r * (1 / 5040.0f)))));
    return power * (r + r * r * tail) + (power - c);
}

INLINE Vector sigmoid(Vector x) { return 1.0f / (exp_minus(-x, 1) + 2.0f); }

INLINE Vector hyperbolic_tangent(Vector x) {
    Vector grown = exp_minus(x + x, 1);
    return grown / (grown + 2.0f);
}

// A matrix that is read one value at a time, so its transpose costs nothing.
typedef struct {
    const float *values;
    int64_t row_stride, column_stride;
} Strided;

// The sums for TILE_ROWS rows of one or two vectors stay in registers. Missing rows repeat the last, and are dropped.
INLINE void add_tile(Matrix sums, Strided left, Matrix right, int64_t rows, int64_t depth, const int vectors) {
    Vector tile[TILE_ROWS][2] = {0};
    for (int64_t k = 0; k < depth; k++) {
#pragma GCC unroll 8
        for (int row = 0; row < TILE_ROWS; row++) {
            float factor = left.values[smaller(row, rows - 1) * left.row_stride + k * left.column_stride];
            for (int v = 0; v < vectors; v++) tile[row][v] += factor * AT(right.values + k * right.stride + v * LANES);
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < TILE_ROWS; row++)
        for (int v = 0; v < vectors && row < rows; v++) AT(sums.values + row * sums.stride + v * LANES) += tile[row][v];
}

// sums (rows x columns) += left (rows x depth) times right (depth x columns). `columns` is padded.
TARGET static void add_product(Matrix sums, Strided left, Matrix right, int64_t rows, int64_t depth, int64_t columns) {
    const int64_t cached_depth = 128;  // So much of `right` stays in the first cache. Short sums also round less.
    for (int64_t k = 0; k < depth; k += cached_depth)
        for (int64_t column = 0; column < columns; column += 2 * LANES)
            for (int64_t row = 0; row < rows; row += TILE_ROWS) {
                Matrix to = {sums.values + row * sums.stride + column, sums.stride};
                Matrix b = {right.values + k * right.stride + column, right.stride};
                Strided a = left;
                a.values += row * left.row_stride + k * left.column_stride;
                if (columns - column > LANES)
                    add_tile(to, a, b, rows - row, smaller(cached_depth, depth - k), 2);
                else
                    add_tile(to, a, b, rows - row, smaller(cached_depth, depth - k), 1);
            }
}

INLINE void copy(float *to, const float *from, int64_t count) { memcpy(to, from, count * sizeof(float)); }

// A step touches several distant rows, which the processor does not foresee.
INLINE void prefetch(const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i += PADDING) __builtin_prefetch(values + i);
}

INLINE void clear(float *values, int64_t count) { memset(values, 0, count * sizeof(float)); }

INLINE void copy_rows(Matrix to, Matrix from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++)
        copy(to.values + row * to.stride, from.values + row * from.stride, columns);
}
