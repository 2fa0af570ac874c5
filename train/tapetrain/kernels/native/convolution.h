// A convolution's outputs, and the gradient of its kernel. That of its inputs is another convolution.
#pragma once
#include "vectors.h"

#define TILE_VECTORS (3 * TILE_ROWS)

typedef struct {
    int64_t example, first_row, rows;
} Band;

INLINE Band band_of(const Convolution *layer, int64_t number) {
    const int64_t first_row = number % layer->bands * layer->band_rows;
    return (Band){number / layer->bands, first_row, smaller(layer->band_rows, layer->out_height - first_row)};
}

// Copies up to PADDING values, and fills the rest with zeros.
INLINE void copy_padded(float *to, const float *from, int64_t count) {
    for (int i = 0; i < PADDING; i += LANES) AT(to + i) = count > i ? load(from + i, count - i) : all(0);
}

INLINE void copy_band(const Convolution *layer, Band band, float *to) {
    const int64_t rows = band.rows + (layer->taps_down - 1) * layer->step_down;
    for (int64_t channel = 0; channel < layer->channels; channel += PADDING) {
        float *at = to + channel * layer->positions, *const end = at + layer->positions * PADDING;
        const int64_t channels = layer->channels, width = layer->width;
        for (int64_t y = band.first_row - layer->top; y < band.first_row - layer->top + rows; y++) {
            const bool is_inside = y >= 0 && y < layer->height;
            const int64_t first = (band.example * layer->height + y) * width * channels + channel;
            for (int64_t x = -layer->left; x < layer->padded_width - layer->left; x++, at += PADDING)
                if (is_inside && x >= 0 && x < width)
                    copy_padded(at, layer->inputs + first + x * channels, channels - channel);
                else
                    copy_padded(at, NULL, 0);
        }
        clear(at, end - at);
    }
}

INLINE int64_t tap_offset(const Convolution *layer, int64_t down, int64_t across) {
    return (down * layer->step_down * layer->padded_width + across * layer->step_across) * PADDING;
}

// Adds the product with one tap's matrix to the sums for one or two vectors of filters, which fill the registers.
INLINE void add_tap_product(Vector *tile, const Convolution *layer, const float *x, const float *weights,
                            const int vectors) {
    for (int64_t channel = 0; channel < layer->channels; channel += PADDING) {
        const float *at = x + channel * layer->positions, *const end = at + smaller(PADDING, layer->channels - channel);
        for (; at < end; at++, weights += PANEL)
#pragma GCC unroll 24
            for (int i = 0; i < TILE_VECTORS; i++) tile[i] += at[i / vectors * PADDING] * AT(weights + i % vectors * LANES);
    }
}

INLINE void output_tile(const Convolution *layer, const float *x, const float *kernel, float *results, const int vectors) {
    Vector tile[TILE_VECTORS];
#pragma GCC unroll 24
    for (int i = 0; i < TILE_VECTORS; i++) tile[i] = AT(kernel + panel_size(layer) - PANEL + i % vectors * LANES);
    for (int64_t down = 0; down < layer->taps_down; down++)
        for (int64_t across = 0; across < layer->taps_across; across++, kernel += layer->padded_channels * PANEL)
            add_tap_product(tile, layer, x + tap_offset(layer, down, across), kernel, vectors);
#pragma GCC unroll 24
    for (int i = 0; i < TILE_VECTORS; i++) AT(results + i * LANES) = tile[i];
}

INLINE Vector activated(const Convolution *layer, Vector sums) { return layer->has_relu ? relu(sums) : sums; }

TARGET static void convolution(const void *work, int64_t task, int thread) {
    const Convolution own = *(const Convolution *)work, *layer = &own;
    const Band band = band_of(layer, task);
    const int64_t positions = (band.rows - 1) * layer->padded_width + layer->out_width;
    float *x = layer->scratch + thread * layer->scratch_size, results[TILE_VECTORS * LANES];
    copy_band(layer, band, x);
    for (int64_t filter = 0; filter < layer->filters; filter += 2 * LANES) {
        const float *kernel = layer->kernel + filter / PANEL * panel_size(layer) + filter % PANEL;
        const int64_t count = smaller(2 * LANES, layer->filters - filter);
        const int vectors = count > LANES ? 2 : 1, tile_rows = TILE_VECTORS / vectors;
        float *to = layer->outputs + (band.example * layer->out_height + band.first_row) * layer->out_width * layer->filters;
        for (int64_t first = 0, column = 0; first < positions; first += tile_rows) {
            if (vectors == 2)
                output_tile(layer, x + first * PADDING, kernel, results, 2);
            else
                output_tile(layer, x + first * PADDING, kernel, results, 1);
            for (int64_t row = 0; row < smaller(tile_rows, positions - first); row++) {
                if (column < layer->out_width) {  // The other positions lie in the padding.
                    for (int i = 0; i < vectors * LANES; i += LANES)
                        store(to + filter + i, count - i, activated(layer, AT(results + vectors * row * LANES + i)));
                    to += layer->filters;
                }
                column = column + 1 == layer->padded_width ? 0 : column + 1;
            }
        }
    }
}

// The sums for some channels of one tap stay in registers over a band's positions.
INLINE void kernel_tile(float *sums, const float *x, const float *of_outputs, int64_t positions, const int channels,
                        const int vectors) {
    Vector tile[2 * TILE_ROWS][2] = {0};
    for (int64_t position = 0; position < positions; position++, x += PADDING, of_outputs += PANEL)
#pragma GCC unroll 16
        for (int row = 0; row < channels; row++)
            for (int v = 0; v < vectors; v++) tile[row][v] += x[row] * AT(of_outputs + v * LANES);
#pragma GCC unroll 16
    for (int row = 0; row < channels; row++)
        for (int v = 0; v < vectors; v++) AT(sums + row * PANEL + v * LANES) += tile[row][v];
}

// Copies one panel of a band's gradients, with zeros in the padding, and adds them to the bias's sums.
INLINE void copy_gradients(const Convolution *layer, Band band, int64_t filter, float *to, float *restrict of_bias) {
    const int64_t first = (band.example * layer->out_height + band.first_row) * layer->out_width;
    const float *from = layer->of_outputs + first * layer->filters + filter;
    float sums[PANEL] = {0};
    for (int64_t y = 0; y < band.rows; y++) {
        for (int64_t x = 0; x < layer->out_width; x++, to += PANEL, from += layer->filters)
            for (int64_t part = 0; part < smaller(PANEL, layer->filters - filter); part += PADDING) {
                copy_padded(to + part, from + part, layer->filters - filter - part);
                for (int i = 0; i < PADDING; i += LANES) AT(sums + part + i) += AT(to + part + i);
            }
        for (int64_t i = 0; i < (layer->padded_width - layer->out_width) * PANEL; i += PADDING, to += PADDING)
            copy_padded(to, NULL, 0);
    }
    for (int i = 0; i < PANEL; i++) of_bias[i] += sums[i];
}

INLINE void add_tap(float *sums, const Convolution *layer, const float *x, const float *of_outputs, int64_t positions,
                    int64_t filters) {
    const int step = filters > LANES ? TILE_ROWS : 2 * TILE_ROWS;
    for (int64_t channel = 0; channel < layer->channels; channel += step) {
        const float *at = x + channel / PADDING * PADDING * layer->positions + channel % PADDING;
        const bool are_few = layer->channels - channel <= 4;
        if (filters > LANES && are_few)
            kernel_tile(sums + channel * PANEL, at, of_outputs, positions, 4, 2);
        else if (filters > LANES)
            kernel_tile(sums + channel * PANEL, at, of_outputs, positions, TILE_ROWS, 2);
        else if (are_few)
            kernel_tile(sums + channel * PANEL, at, of_outputs, positions, 4, 1);
        else
            kernel_tile(sums + channel * PANEL, at, of_outputs, positions, 2 * TILE_ROWS, 1);
    }
}

TARGET static void kernel_gradient(const void *work, int64_t task, int thread) {
    const Convolution own = *(const Convolution *)work, *layer = &own;
    const int64_t bands = layer->batch * layer->bands;
    float *x = layer->scratch + thread * layer->scratch_size, *of_outputs = x + layer->padded_channels * layer->positions;
    float *const own_sums = layer->kernel + task * layer->panels * panel_size(layer);
    clear(own_sums, layer->panels * panel_size(layer));
    for (int64_t number = task * bands / layer->tasks; number < (task + 1) * bands / layer->tasks; number++) {
        const Band band = band_of(layer, number);
        const int64_t positions = (band.rows - 1) * layer->padded_width + layer->out_width;
        copy_band(layer, band, x);
        for (int64_t filter = 0; filter < layer->filters; filter += 2 * LANES) {
            float *sums = own_sums + filter / PANEL * panel_size(layer) + filter % PANEL;
            if (filter % PANEL == 0) copy_gradients(layer, band, filter, of_outputs, sums + panel_size(layer) - PANEL);
            for (int64_t down = 0; down < layer->taps_down; down++)
                for (int64_t across = 0; across < layer->taps_across; across++, sums += layer->padded_channels * PANEL)
                    add_tap(sums, layer, x + tap_offset(layer, down, across), of_outputs + filter % PANEL, positions,
                            layer->filters - filter);
        }
    }
}
