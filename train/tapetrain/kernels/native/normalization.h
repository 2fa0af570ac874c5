// BatchNormalization's passes over the rows of one task, one vector of channels at a time.
#include "vectors.h"

#define EACH_ROW(layer, task) \
    for (int64_t row = task * NORMALIZATION_TASK; row < smaller(layer.rows, (task + 1) * NORMALIZATION_TASK); row++)

// The task's own mean, and the sum of the squared offsets from that, which loses nothing to a large mean.
TARGET static void normalization_moments(const void *work, int64_t task, int thread) {
    const Normalization layer = *(const Normalization *)work;
    const int64_t n = layer.channels;
    int count = 0;
    EACH_ROW(layer, task) count += layer.mask[row];
    layer.counts[task] = count;
    for (int64_t c = 0; c < n; c += LANES) {
        Vector mean = {0}, offsets = {0}, squares = {0};
        EACH_ROW(layer, task) if (layer.mask[row]) mean += load(layer.inputs + row * n + c, n - c);
        mean /= count ? (float)count : 1;
        EACH_ROW(layer, task) if (layer.mask[row]) {
            const Vector offset = load(layer.inputs + row * n + c, n - c) - mean;
            offsets += offset, squares += offset * offset;
        }
        const Vector correction = offsets / (count ? (float)count : 1);  // For the rounding of the first sum.
        store(layer.sums + 2 * task * n + c, n - c, mean + correction);
        store(layer.sums + (2 * task + 1) * n + c, n - c, squares - offsets * correction);
    }
}

// Sums the gradients, and their products with the offsets from the mean.
TARGET static void normalization_sums(const void *work, int64_t task, int thread) {
    const Normalization layer = *(const Normalization *)work;
    const int64_t n = layer.channels;
    int count = 0;
    EACH_ROW(layer, task) count += layer.mask[row];
    layer.counts[task] = count;
    for (int64_t c = 0; c < n; c += LANES) {
        const Vector mean = load(layer.mean + c, n - c);
        Vector sums = {0}, products = {0};
        EACH_ROW(layer, task) {
            const Vector of_output = load(layer.of_outputs + row * n + c, n - c);
            sums += of_output, products += of_output * (load(layer.inputs + row * n + c, n - c) - mean);
        }
        store(layer.sums + 2 * task * n + c, n - c, sums);
        store(layer.sums + (2 * task + 1) * n + c, n - c, products);
    }
}

// Gives the outputs, or the gradient of the inputs. A masked row has had no part in the statistics.
TARGET static void normalization_results(const void *work, int64_t task, int thread) {
    const Normalization layer = *(const Normalization *)work;
    const int64_t n = layer.channels;
    EACH_ROW(layer, task)
        for (int64_t c = 0; c < n; c += LANES) {
            const int64_t at = row * n + c, rest = n - c;
            const Vector offset = load(layer.inputs + at, rest) - load(layer.mean + c, rest);
            const Vector scale = load(layer.scale + c, rest), shift = load(layer.shift + c, rest);
            if (layer.of_outputs) {
                Vector gradient = load(layer.of_outputs + at, rest);
                if (layer.mask[row]) gradient -= offset * load(layer.slope + c, rest) + shift;
                store(layer.results + at, rest, gradient * scale);
            } else
                store(layer.results + at, rest, offset * scale + shift);
        }
}
