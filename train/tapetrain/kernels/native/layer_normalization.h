// LayerNormalization, forward and backward, each in one pass over the rows of a task.
#include <math.h>

#include "vectors.h"

#define EACH_OF_THE_ROWS(layer, task) \
    for (int64_t row = task * LAYER_NORMALIZATION_TASK; \
         row < smaller(layer.rows, (task + 1) * LAYER_NORMALIZATION_TASK); row++)

typedef struct {
    float mean, scale;
} Standardising;

INLINE Standardising standardising(const float *x, int64_t n, float epsilon) {
    Vector sums = {0}, squares = {0};
    for (int64_t c = 0; c < n; c += LANES) sums += load(x + c, n - c);
    const float mean = sum_of(sums) / n;
    for (int64_t c = 0; c < n; c += LANES) {
        const Vector offsets = load_or(x + c, n - c, mean) - mean;
        squares += offsets * offsets;
    }
    return (Standardising){mean, 1 / sqrtf(sum_of(squares) / n + epsilon)};
}

TARGET static void layer_normalization(const void *work, int64_t task, int thread) {
    const LayerNormalization layer = *(const LayerNormalization *)work;
    const int64_t n = layer.columns;
    EACH_OF_THE_ROWS(layer, task) {
        const float *x = layer.inputs + row * n;
        const Standardising by = standardising(x, n, layer.epsilon);
        float *restrict y = layer.results + row * n;
        for (int64_t c = 0; c < n; c++) y[c] = (x[c] - by.mean) * by.scale * layer.gamma[c] + layer.beta[c];
    }
}

TARGET static void layer_normalization_gradient(const void *work, int64_t task, int thread) {
    const LayerNormalization layer = *(const LayerNormalization *)work;
    const int64_t n = layer.columns;
    float *of_gamma = layer.sums + task * sums_size(&layer), *of_beta = of_gamma + sums_size(&layer) / 2;
    clear(of_gamma, sums_size(&layer));
    EACH_OF_THE_ROWS(layer, task) {
        const float *x = layer.inputs + row * n, *of_y = layer.of_outputs + row * n;
        const Standardising by = standardising(x, n, layer.epsilon);
        Vector sums = {0}, products = {0};
        for (int64_t c = 0; c < n; c += LANES) {
            const Vector scaled = load(of_y + c, n - c) * load(layer.gamma + c, n - c);
            sums += scaled, products += scaled * (load(x + c, n - c) - by.mean);
        }
        const float shift = sum_of(sums) / n, slope = sum_of(products) * by.scale / n;
        for (int64_t c = 0; c < n; c += LANES) {
            const Vector standard = (load(x + c, n - c) - by.mean) * by.scale, gradient = load(of_y + c, n - c);
            const Vector scaled = gradient * load(layer.gamma + c, n - c);
            store(layer.results + row * n + c, n - c, (scaled - shift - standard * slope) * by.scale);
            AT(of_gamma + c) += gradient * standard, AT(of_beta + c) += gradient;
        }
    }
}
