// Convolutions with 3 or 3 x 3 taps by Winograd's F(2, 3), which saves a third of the multiplications for each axis.
//
// A block is 2 outputs along each such axis, a dilation apart. Its 4 inputs and the 3 taps each become 4 points, the
// points are multiplied, and the products add up to the outputs. Larger blocks would save more, but in them an input
// changes the rounding of outputs that should not see it, such as the earlier ones of a causal layer.
//
// `across` is a constant in all these functions: the points across a block, 1 or 4.
#include "convolution.h"

#define UNROLLED _Pragma("GCC unroll 16")

typedef struct {
    int64_t example, y, x;  // Of its first output.
} Block;

INLINE int64_t first_output(uint32_t block, uint32_t step) { return step == 1 ? 2 * block : block + block / step * step; }

// A group's blocks are taken together. They may come from several examples, so small images waste nothing.
INLINE int64_t find_blocks(const Convolution *layer, int64_t group, Block *blocks, const int across) {
    const int64_t in_example = layer->blocks_down * layer->blocks_across, first = group * GROUP_BLOCKS;
    const int64_t count = smaller(GROUP_BLOCKS, layer->batch * in_example - first);
    Block at = {first / in_example, first % in_example / layer->blocks_across, first % layer->blocks_across};
    for (int64_t i = 0; i < count; i++) {
        const int64_t x = across == 1 ? at.x : first_output(at.x, layer->step_across);
        blocks[i] = (Block){at.example, first_output(at.y, layer->step_down), x};
        if (++at.x == layer->blocks_across) at.x = 0, at.y++;
        if (at.y == layer->blocks_down) at.y = 0, at.example++;
    }
    return count;
}

// Each transform changes one axis in place. `apart` is the distance between its values.
typedef void Transform(Vector *v, const int apart);

INLINE void from_inputs(Vector *v, const int apart) {
    const Vector a = v[0], b = v[apart], c = v[2 * apart], d = v[3 * apart];
    v[0] = a - c, v[apart] = b + c, v[2 * apart] = c - b, v[3 * apart] = b - d;
}

INLINE void from_taps(Vector *v, const int apart) {
    const Vector b = v[apart], c = v[2 * apart];
    v[apart] = (v[0] + c + b) * 0.5f, v[2 * apart] = (v[0] + c - b) * 0.5f, v[3 * apart] = c;
}

INLINE void to_outputs(Vector *v, const int apart) {
    const Vector b = v[apart], c = v[2 * apart];
    v[0] += b + c, v[apart] = b - c - v[3 * apart];
}

// The gradients go through the last two backwards.
INLINE void from_outputs(Vector *v, const int apart) {
    const Vector b = v[apart];
    v[apart] = v[0] + b, v[2 * apart] = v[0] - b, v[3 * apart] = -b;
}

INLINE void to_taps(Vector *v, const int apart) {
    const Vector mean = (v[apart] + v[2 * apart]) * 0.5f, half_difference = (v[apart] - v[2 * apart]) * 0.5f;
    v[0] += mean, v[apart] = half_difference, v[2 * apart] = mean + v[3 * apart];
}

INLINE void transform(Transform *one_axis, Vector *points, const int across) {
    UNROLLED for (int x = 0; x < across; x++) one_axis(points + x, across);
    if (across == 1) return;
    UNROLLED for (int y = 0; y < 4; y++) one_axis(points + y * across, 1);
}

// Lays the points out as copy_band does a band: one after the other, each with a position for each block.
INLINE void transform_inputs(const Convolution *layer, const Block *blocks, int64_t count, float *to, const int across) {
    const int64_t n = layer->channels, width = layer->width;
    for (int64_t i = 0; i < count; i++) {
        const float *pixels[16];
        UNROLLED for (int p = 0; p < 4 * across; p++) {
            const uint64_t y = blocks[i].y - layer->top + p / across * layer->step_down;
            const uint64_t x = blocks[i].x - layer->left + p % across * layer->step_across;
            const bool is_inside = y < (uint64_t)layer->height && x < (uint64_t)width;
            pixels[p] = is_inside ? layer->inputs + ((blocks[i].example * layer->height + y) * width + x) * n : NULL;
        }
        for (int64_t channel = 0; channel < layer->padded_channels; channel += LANES) {
            Vector points[16];
            UNROLLED for (int p = 0; p < 4 * across; p++)
                points[p] = pixels[p] && channel < n ? load(pixels[p] + channel, n - channel) : all(0);
            transform(from_inputs, points, across);
            float *at = to + (channel / PADDING * layer->positions + i) * PADDING + channel % PADDING;
            UNROLLED for (int p = 0; p < 4 * across; p++)
                AT(at + p * layer->padded_channels * layer->positions) = points[p];
        }
    }
}

// Where the output of a block at one of its points begins, or -1 if it has none there.
INLINE int64_t output_at(const Convolution *layer, Block block, const int point, const int across) {
    const int64_t y = block.y + point / across * layer->step_down, x = block.x + point % across * layer->step_across;
    if (point / across > 1 || point % across > 1 || y >= layer->out_height || x >= layer->out_width) return -1;
    return ((block.example * layer->out_height + y) * layer->out_width + x) * layer->filters;
}

INLINE void multiply_points(const Convolution *layer, const float *x, const float *kernel, float *products, int64_t count,
                            const int vectors) {
    for (int64_t point = 0; point < layer->points; point++)
        for (int64_t first = 0; first < count; first += TILE_VECTORS / vectors) {
            Vector tile[TILE_VECTORS] = {0};
            const int64_t matrix = point * layer->padded_channels;
            add_tap_product(tile, layer, x + matrix * layer->positions + first * PADDING, kernel + matrix * PANEL, vectors);
#pragma GCC unroll 24
            for (int i = 0; i < TILE_VECTORS; i++)
                AT(products + ((point * layer->positions + first) * vectors + i) * LANES) = tile[i];
        }
}

INLINE void convolve_group(const Convolution *layer, int64_t group, float *x, const int across) {
    Block blocks[GROUP_BLOCKS];
    const int64_t count = find_blocks(layer, group, blocks, across);
    float *products = x + layer->points * layer->padded_channels * layer->positions;
    if (count < GROUP_BLOCKS) clear(x, products - x);
    transform_inputs(layer, blocks, count, x, across);
    for (int64_t filter = 0; filter < layer->filters; filter += 2 * LANES) {
        const float *kernel = layer->kernel + filter / PANEL * panel_size(layer) + filter % PANEL;
        const int vectors = layer->filters - filter > LANES ? 2 : 1;
        if (vectors == 2)
            multiply_points(layer, x, kernel, products, count, 2);
        else
            multiply_points(layer, x, kernel, products, count, 1);
        for (int64_t i = 0; i < count; i++)
            for (int v = 0; v < vectors; v++) {
                Vector points[16];
                UNROLLED for (int p = 0; p < 4 * across; p++)
                    points[p] = AT(products + ((p * layer->positions + i) * vectors + v) * LANES);
                transform(to_outputs, points, across);
                const Vector bias = AT(kernel + panel_size(layer) - PANEL + v * LANES);
                const int64_t own = filter + v * LANES;
                UNROLLED for (int p = 0; p < 4 * across; p++) {
                    const int64_t place = output_at(layer, blocks[i], p, across);
                    if (place >= 0)
                        store(layer->outputs + place + own, layer->filters - own, activated(layer, points[p] + bias));
                }
            }
    }
}

TARGET static void winograd_convolution(const void *work, int64_t task, int thread) {
    const Convolution own = *(const Convolution *)work, *layer = &own;
    float *scratch = layer->scratch + thread * layer->scratch_size;
    if (layer->points == 4)
        convolve_group(layer, task, scratch, 1);
    else
        convolve_group(layer, task, scratch, 4);
}

// Changes a panel's matrices in place. `given` and `found` are how many there are along an axis: 3 taps or 4 points.
INLINE void transform_panel(Transform *one_axis, const Convolution *layer, float *panel, const int given, const int found,
                            const int across) {
    const int64_t size = layer->padded_channels * PANEL;
    for (float *at = panel; at < panel + size; at += LANES) {
        Vector points[16] = {0};
        UNROLLED for (int p = 0; p < 4 * across; p++)
            if (p / across < given && p % across < given)
                points[p] = AT(at + (p / across * smaller(across, given) + p % across) * size);
        transform(one_axis, points, across);
        UNROLLED for (int p = 0; p < 4 * across; p++)
            if (p / across < found && p % across < found)
                AT(at + (p / across * smaller(across, found) + p % across) * size) = points[p];
    }
}

TARGET static void taps_to_points(const void *work, int64_t panel, int thread) {
    const Convolution *layer = work;
    if (layer->points == 4)
        transform_panel(from_taps, layer, layer->kernel + panel * panel_size(layer), 3, 4, 1);
    else
        transform_panel(from_taps, layer, layer->kernel + panel * panel_size(layer), 3, 4, 4);
}

// Gives the points of one panel's gradients, and adds the gradients to the bias's sums.
INLINE void transform_gradients(const Convolution *layer, const Block *blocks, int64_t count, int64_t filter, float *to,
                                float *of_bias, const int across) {
    for (int64_t part = 0; part < smaller(PANEL, layer->filters - filter); part += LANES) {
        const int64_t own = filter + part;
        Vector sums = {0};
        for (int64_t i = 0; i < count; i++) {
            Vector points[16];
            UNROLLED for (int p = 0; p < 4 * across; p++) {
                const int64_t place = output_at(layer, blocks[i], p, across);
                points[p] = place < 0 ? all(0) : load(layer->of_outputs + place + own, layer->filters - own);
            }
            transform(from_outputs, points, across);
            sums += points[across == 1 ? 1 : 5];  // This point is the sum of the block.
            UNROLLED for (int p = 0; p < 4 * across; p++) AT(to + (p * layer->positions + i) * PANEL + part) = points[p];
        }
        AT(of_bias + part) += sums;
    }
}

INLINE void sum_groups(const Convolution *layer, int64_t task, float *x, const int across) {
    const int64_t groups = parts_of(layer->batch * layer->blocks_down * layer->blocks_across, GROUP_BLOCKS);
    float *of_products = x + layer->points * layer->padded_channels * layer->positions;
    float *const own_sums = layer->kernel + task * layer->panels * panel_size(layer);
    clear(own_sums, layer->panels * panel_size(layer));
    for (int64_t group = task * groups / layer->tasks; group < (task + 1) * groups / layer->tasks; group++) {
        Block blocks[GROUP_BLOCKS];
        const int64_t count = find_blocks(layer, group, blocks, across);
        transform_inputs(layer, blocks, count, x, across);
        for (int64_t filter = 0; filter < layer->filters; filter += 2 * LANES) {
            float *sums = own_sums + filter / PANEL * panel_size(layer) + filter % PANEL;
            if (filter % PANEL == 0)
                transform_gradients(layer, blocks, count, filter, of_products, sums + panel_size(layer) - PANEL, across);
            for (int64_t point = 0; point < layer->points; point++, sums += layer->padded_channels * PANEL)
                add_tap(sums, layer, x + point * layer->padded_channels * layer->positions,
                        of_products + point * layer->positions * PANEL + filter % PANEL, count, layer->filters - filter);
        }
    }
    for (int64_t panel = 0; panel < layer->panels; panel++)
        transform_panel(to_taps, layer, own_sums + panel * panel_size(layer), 4, 3, across);
}

TARGET static void winograd_kernel_gradient(const void *work, int64_t task, int thread) {
    const Convolution own = *(const Convolution *)work, *layer = &own;
    float *scratch = layer->scratch + thread * layer->scratch_size;
    if (layer->points == 4)
        sum_groups(layer, task, scratch, 1);
    else
        sum_groups(layer, task, scratch, 4);
}
