// One example and head of an attention, some queries at a time, so that their weights stay in the cache throughout.
// The vectors are read and written where Keras has them.
#include <math.h>

#include "vectors.h"

INLINE Matrix head_of(const Attention *layer, const float *vectors, int64_t task, int64_t steps, int64_t size) {
    const int64_t first = task / layer->heads * steps * layer->heads + task % layer->heads;
    return (Matrix){(float *)vectors + first * size, layer->heads * size};
}

INLINE Matrix from_row(Matrix matrix, int64_t row) { return (Matrix){matrix.values + row * matrix.stride, matrix.stride}; }

INLINE Strided as_it_is(Matrix matrix) { return (Strided){matrix.values, matrix.stride, 1}; }

INLINE Strided transposed(Matrix matrix) { return (Strided){matrix.values, 1, matrix.stride}; }

// Takes a matrix with padded rows from the scratch space.
INLINE Matrix take(float **scratch, int64_t rows, int64_t columns) {
    const Matrix matrix = {*scratch, round_up(columns, PADDING)};
    *scratch += rows * matrix.stride;
    return matrix;
}

INLINE Matrix zeros(float **scratch, int64_t rows, int64_t columns) {
    const Matrix matrix = take(scratch, rows, columns);
    clear(matrix.values, rows * matrix.stride);
    return matrix;
}

INLINE Matrix padded_copy(float **scratch, Matrix from, int64_t rows, int64_t columns) {
    const Matrix to = take(scratch, rows, columns);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t c = 0; c < to.stride; c += LANES)
            AT(from_row(to, row).values + c) = c < columns ? load(from_row(from, row).values + c, columns - c) : all(0);
    return to;
}

INLINE Matrix transposed_copy(float **scratch, Matrix from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) prefetch(from_row(from, row).values, columns);
    const Matrix to = zeros(scratch, columns, rows);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t c = 0; c < columns; c++) to.values[c * to.stride + row] = from.values[row * from.stride + c];
    return to;
}

INLINE void copy_back(Matrix to, Matrix from, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t c = 0; c < columns; c += LANES)
            store(from_row(to, row).values + c, columns - c, AT(from_row(from, row).values + c));
}

INLINE Matrix weights_of(const Attention *layer, int64_t task, int64_t query) {
    const Matrix weights = {layer->weights, round_up(layer->key_steps, PADDING)};
    return from_row(weights, task * layer->query_steps + query);
}

INLINE const uint8_t *mask_of(const Attention *layer, int64_t task, int64_t query) {
    return (const uint8_t *)layer->mask + (task / layer->heads * layer->query_steps + query) * layer->key_steps;
}

INLINE bool is_all_masked(const Attention *layer, int64_t task, int64_t query) {
    return layer->mask && !memchr(mask_of(layer, task, query), 1, layer->key_steps);
}

// Each part goes over all rows before the next, so that no row waits for the one before.
INLINE void softmax(const Attention *layer, int64_t task, int64_t first, int64_t rows) {
    const Matrix weights = weights_of(layer, task, first);
    const int64_t n = layer->key_steps;
    float greatest[ATTENTION_ROWS], factors[ATTENTION_ROWS];
    for (int64_t row = 0; row < rows && layer->mask; row++) {
        float *restrict x = from_row(weights, row).values;
        const uint8_t *mask = mask_of(layer, task, first + row);
        for (int64_t c = 0; c < n; c++) {
            const float value = x[c];
            x[c] = mask[c] ? value : -INFINITY;
        }
    }
    for (int64_t row = 0; row < rows; row++) {
        Vector most = all(-INFINITY);
        for (int64_t c = 0; c < n; c += LANES) {
            const Vector values = load_or(from_row(weights, row).values + c, n - c, -INFINITY);
            most = where((Bits)(values > most), values, most);
        }
        greatest[row] = greatest_of(most);
    }
    for (int64_t row = 0; row < rows; row++) {
        float *x = from_row(weights, row).values;
        Vector sums = {0};
        for (int64_t c = 0; c < n; c += LANES) {
            const Vector below = (load_or(x + c, n - c, -INFINITY) - greatest[row]) * layer->scale;
            sums += AT(x + c) = where((Bits)(below < -87.0f), all(0), exp_minus(below, 0));
        }
        factors[row] = 1 / sum_of(sums);
    }
    for (int64_t row = 0; row < rows; row++) {
        float *x = from_row(weights, row).values;
        for (int64_t c = 0; c < n; c += LANES) AT(x + c) *= factors[row];
        if (is_all_masked(layer, task, first + row))
            for (int64_t c = 0; c < n; c += LANES) AT(x + c) = all(layer->if_all_masked / n);
    }
}

// Multiplies by the dropout's factors into `to`, which may be `from`. With no dropout, it gives `from`.
INLINE Matrix after_dropout(const Attention *layer, int64_t task, int64_t first, int64_t rows, Matrix from, Matrix to) {
    if (!layer->kept) return from;
    const int64_t n = layer->key_steps;
    const float *kept = layer->kept + (task * layer->query_steps + first) * n;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t c = 0; c < n; c += LANES)
            AT(from_row(to, row).values + c) = AT(from_row(from, row).values + c) * load(kept + row * n + c, n - c);
    return to;
}

TARGET static void attention(const void *work, int64_t task, int thread) {
    const Attention own = *(const Attention *)work, *layer = &own;
    const int64_t steps = layer->query_steps, n = layer->key_steps, key_size = layer->key_size, size = layer->value_size;
    float *scratch = layer->scratch + thread * layer->scratch_size;
    const Matrix queries = head_of(layer, layer->queries, task, steps, key_size);
    const Matrix keys = transposed_copy(&scratch, head_of(layer, layer->keys, task, n, key_size), n, key_size);
    const Matrix values = padded_copy(&scratch, head_of(layer, layer->values, task, n, size), n, size);
    for (int64_t first = 0; first < steps; first += ATTENTION_ROWS) {
        const int64_t rows = smaller(ATTENTION_ROWS, steps - first);
        float *rest = scratch;
        const Matrix weights = weights_of(layer, task, first), outputs = zeros(&rest, rows, size);
        clear(weights.values, rows * weights.stride);
        add_product(weights, as_it_is(from_row(queries, first)), keys, rows, key_size, keys.stride);
        softmax(layer, task, first, rows);
        const Matrix kept = after_dropout(layer, task, first, rows, weights, take(&rest, rows, n));
        add_product(outputs, as_it_is(kept), values, rows, n, values.stride);
        copy_back(from_row(head_of(layer, layer->outputs, task, steps, size), first), outputs, rows, size);
    }
}

// Turns the weights' gradients into those of the products of queries and keys.
INLINE void softmax_gradient(const Attention *layer, int64_t task, int64_t first, int64_t rows, Matrix gradients) {
    const int64_t n = layer->key_steps;
    const Matrix weights = weights_of(layer, task, first);
    for (int64_t row = 0; row < rows; row++) {
        const float *y = from_row(weights, row).values;
        float *of_y = from_row(gradients, row).values;
        Vector sums = {0};
        for (int64_t c = 0; c < n; c += LANES) sums += load(y + c, n - c) * AT(of_y + c);
        const float mean = sum_of(sums), scale = is_all_masked(layer, task, first + row) ? 0 : layer->scale;
        for (int64_t c = 0; c < n; c += LANES) AT(of_y + c) = AT(y + c) * scale * (AT(of_y + c) - mean);
    }
}

TARGET static void attention_gradient(const void *work, int64_t task, int thread) {
    const Attention own = *(const Attention *)work, *layer = &own;
    const int64_t steps = layer->query_steps, n = layer->key_steps, key_size = layer->key_size, size = layer->value_size;
    float *scratch = layer->scratch + thread * layer->scratch_size;
    const Matrix keys = padded_copy(&scratch, head_of(layer, layer->keys, task, n, key_size), n, key_size);
    const Matrix values = transposed_copy(&scratch, head_of(layer, layer->values, task, n, size), n, size);
    const Matrix all_queries = head_of(layer, layer->queries, task, steps, key_size);
    const Matrix of_all_outputs = head_of(layer, layer->of_outputs, task, steps, size);
    const Matrix of_keys = zeros(&scratch, n, key_size), of_values = zeros(&scratch, n, size);
    for (int64_t first = 0; first < steps; first += ATTENTION_ROWS) {
        const int64_t rows = smaller(ATTENTION_ROWS, steps - first);
        float *rest = scratch;
        const Matrix queries = padded_copy(&rest, from_row(all_queries, first), rows, key_size);
        const Matrix of_outputs = padded_copy(&rest, from_row(of_all_outputs, first), rows, size);
        const Matrix of_queries = zeros(&rest, rows, key_size), gradients = take(&rest, rows, n);
        const Matrix kept = after_dropout(layer, task, first, rows, weights_of(layer, task, first), gradients);
        add_product(of_values, transposed(kept), of_outputs, n, rows, of_values.stride);
        clear(gradients.values, rows * gradients.stride);
        add_product(gradients, as_it_is(of_outputs), values, rows, size, gradients.stride);
        softmax_gradient(layer, task, first, rows, after_dropout(layer, task, first, rows, gradients, gradients));
        add_product(of_queries, as_it_is(gradients), keys, rows, n, of_queries.stride);
        add_product(of_keys, transposed(gradients), queries, n, rows, of_keys.stride);
        copy_back(from_row(head_of(layer, layer->of_queries, task, steps, key_size), first), of_queries, rows, key_size);
    }
    copy_back(head_of(layer, layer->of_keys, task, n, key_size), of_keys, n, key_size);
    copy_back(head_of(layer, layer->of_values, task, n, size), of_values, n, size);
}
