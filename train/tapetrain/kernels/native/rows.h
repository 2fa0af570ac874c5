// An attention's softmax and LayerNormalization, forward and backward, each in one pass over the rows of a task.
#include <math.h>

#include "vectors.h"

#define EACH_OF_THE_ROWS(layer, task) \
    for (int64_t row = task * ROWS_TASK; row < smaller(layer.rows, (task + 1) * ROWS_TASK); row++)

// A vector of a row's values from `first` on, with `fill` past the row's end.
INLINE Vector part_of(const float *row, int64_t first, int64_t count, float fill) {
    if (first + LANES <= count) return AT(row + first);
    Vector lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    return where((Bits)(lanes < (float)(count - first)), load(row + first, count - first), all(fill));
}

INLINE void set_part(float *row, int64_t first, int64_t count, Vector values) { store(row + first, count - first, values); }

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

INLINE const bool *mask_of(const Rows *layer, int64_t row) {
    if (!layer->mask) return NULL;
    return layer->mask + (row / (layer->heads * layer->queries) * layer->queries + row % layer->queries) * layer->columns;
}

TARGET static void softmax(const void *work, int64_t task, int thread) {
    const Rows layer = *(const Rows *)work;
    const int64_t n = layer.columns;
    EACH_OF_THE_ROWS(layer, task) {
        const float *x = layer.inputs + row * n;
        const uint8_t *mask = (const uint8_t *)mask_of(&layer, row);
        float *y = layer.results + row * n;
        if (mask) {
            for (int64_t c = 0; c < n; c++) {
                const float value = x[c];
                y[c] = mask[c] ? value : -INFINITY;
            }
            x = y;
        }
        Vector most = all(-INFINITY), sums = {0};
        for (int64_t c = 0; c < n; c += LANES) {
            const Vector values = part_of(x, c, n, -INFINITY);
            most = where((Bits)(values > most), values, most);
        }
        const float greatest = greatest_of(most);
        if (mask && !memchr(mask, 1, n)) {
            for (int64_t c = 0; c < n; c++) y[c] = layer.if_all_masked / n;
            continue;
        }
        for (int64_t c = 0; c < n; c += LANES) {
            const Vector below = part_of(x, c, n, -INFINITY) - greatest;
            const Vector powers = where((Bits)(below < -87.0f), all(0), exp_minus(below, 0));
            sums += powers;
            set_part(y, c, n, powers);
        }
        const float factor = 1 / sum_of(sums);
        for (int64_t c = 0; c < n; c += LANES) set_part(y, c, n, part_of(y, c, n, 0) * factor);
    }
}

// The inputs are the softmax's outputs.
TARGET static void softmax_gradient(const void *work, int64_t task, int thread) {
    const Rows layer = *(const Rows *)work;
    const int64_t n = layer.columns;
    EACH_OF_THE_ROWS(layer, task) {
        const float *y = layer.inputs + row * n, *of_y = layer.of_outputs + row * n;
        const bool *mask = mask_of(&layer, row);
        float *result = layer.results + row * n;
        Vector sums = {0};
        for (int64_t c = 0; c < n; c += LANES) sums += part_of(y, c, n, 0) * part_of(of_y, c, n, 0);
        const float mean = sum_of(sums);
        for (int64_t c = 0; c < n; c += LANES) set_part(result, c, n, part_of(y, c, n, 0) * (part_of(of_y, c, n, 0) - mean));
        if (mask && !memchr(mask, 1, n)) clear(result, n);
    }
}

typedef struct {
    float mean, scale;
} Standardising;

INLINE Standardising standardising(const float *x, int64_t n, float epsilon) {
    Vector sums = {0}, squares = {0};
    for (int64_t c = 0; c < n; c += LANES) sums += part_of(x, c, n, 0);
    const float mean = sum_of(sums) / n;
    for (int64_t c = 0; c < n; c += LANES) {
        const Vector offsets = part_of(x, c, n, mean) - mean;
        squares += offsets * offsets;
    }
    return (Standardising){mean, 1 / sqrtf(sum_of(squares) / n + epsilon)};
}

TARGET static void layer_normalization(const void *work, int64_t task, int thread) {
    const Rows layer = *(const Rows *)work;
    const int64_t n = layer.columns;
    EACH_OF_THE_ROWS(layer, task) {
        const float *x = layer.inputs + row * n;
        const Standardising by = standardising(x, n, layer.epsilon);
        float *restrict y = layer.results + row * n;
        for (int64_t c = 0; c < n; c++) y[c] = (x[c] - by.mean) * by.scale * layer.gamma[c] + layer.beta[c];
    }
}

TARGET static void layer_normalization_gradient(const void *work, int64_t task, int thread) {
    const Rows layer = *(const Rows *)work;
    const int64_t n = layer.columns;
    float *restrict of_gamma = layer.sums + task * 2 * n, *restrict of_beta = of_gamma + n;
    clear(of_gamma, n), clear(of_beta, n);
    EACH_OF_THE_ROWS(layer, task) {
        const float *x = layer.inputs + row * n, *of_y = layer.of_outputs + row * n;
        const Standardising by = standardising(x, n, layer.epsilon);
        Vector sums = {0}, products = {0};
        for (int64_t c = 0; c < n; c += LANES) {
            const Vector scaled = part_of(of_y, c, n, 0) * part_of(layer.gamma, c, n, 0);
            sums += scaled, products += scaled * (part_of(x, c, n, 0) - by.mean);
        }
        const float shift = sum_of(sums) / n, slope = sum_of(products) * by.scale / n;
        float *restrict result = layer.results + row * n;
        for (int64_t c = 0; c < n; c++) {
            const float standard = (x[c] - by.mean) * by.scale;
            result[c] = (of_y[c] * layer.gamma[c] - shift - standard * slope) * by.scale;
            of_gamma[c] += of_y[c] * standard, of_beta[c] += of_y[c];
        }
    }
}
