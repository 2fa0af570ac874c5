// A convolution and its two gradients as operations: their sizes, and the kernel in the order that the tiles read.
#include <string.h>

#include "tensorflow.h"
#include "threads.h"

enum { BAND_POSITIONS = 256, MOST_GRADIENT_TASKS = 16 };
// What the input `geometry` holds.
enum { TAPS_DOWN, TAPS_ACROSS, STEP_DOWN, STEP_ACROSS, TOP, BOTTOM, LEFT, RIGHT, GEOMETRY_SIZE };

static int64_t blocks_along(int64_t outputs, int64_t step) {
    return outputs / (2 * step) * step + smaller(outputs % (2 * step), step);
}

// Takes winograd.h where it saves more than its transforms cost. Only sizes decide, so a run can be repeated.
static void consider_winograd(Convolution *layer) {
    if (layer->taps_down != 3 || (layer->taps_across != 1 && layer->taps_across != 3)) return;
    const bool is_wide = layer->taps_across == 3;
    const int64_t points = is_wide ? 16 : 4, down = blocks_along(layer->out_height, layer->step_down);
    const int64_t across = is_wide ? blocks_along(layer->out_width, layer->step_across) : layer->out_width;
    const int64_t products = layer->out_height * layer->out_width * 3 * layer->taps_across;
    const bool is_large = layer->batch * down * across >= GROUP_BLOCKS && layer->channels >= (is_wide ? 8 : 24);
    if (!is_large || 5 * down * across * points > 4 * products) return;
    layer->points = points, layer->blocks_down = down, layer->blocks_across = across;
    layer->positions = GROUP_BLOCKS + 1;
    layer->scratch_size = points * (layer->padded_channels + PANEL) * layer->positions;
}

// The bands or the groups of blocks in a batch.
static int64_t pieces_of(const Convolution *layer) {
    if (!layer->points) return layer->batch * layer->bands;
    return parts_of(layer->batch * layer->blocks_down * layer->blocks_across, GROUP_BLOCKS);
}

// The first inputs are the images and the geometry. A gradient of inputs has the padding that the forward pass lacked.
static Convolution convolution_of(Call *call, int64_t filters, bool is_backward) {
    Convolution layer = {.batch = size_of(call, 0, 0), .height = size_of(call, 0, 1), .width = size_of(call, 0, 2)};
    layer.channels = size_of(call, 0, 3), layer.filters = filters;
    layer.inputs = input(call, 0, layer.batch * layer.height * layer.width * layer.channels);
    const int32_t *geometry = input(call, 1, GEOMETRY_SIZE);
    if (!is_fine(call)) return layer;
    layer.taps_down = geometry[TAPS_DOWN], layer.taps_across = geometry[TAPS_ACROSS];
    layer.step_down = geometry[STEP_DOWN], layer.step_across = geometry[STEP_ACROSS];
    const int64_t below = (layer.taps_down - 1) * layer.step_down, beside = (layer.taps_across - 1) * layer.step_across;
    const int64_t rows_added = geometry[TOP] + geometry[BOTTOM], columns_added = geometry[LEFT] + geometry[RIGHT];
    layer.top = is_backward ? below - geometry[TOP] : geometry[TOP];
    layer.left = is_backward ? beside - geometry[LEFT] : geometry[LEFT];
    layer.padded_width = layer.width + (is_backward ? 2 * beside - columns_added : columns_added);
    layer.out_height = layer.height + (is_backward ? below - rows_added : rows_added - below);
    layer.out_width = layer.padded_width - beside;
    require(call, layer.out_height >= 0 && layer.out_width > 0);
    if (!is_fine(call)) return layer;
    // Far taps make a band's copy longer, so such bands are higher too.
    const int64_t rows = parts_of(BAND_POSITIONS, layer.padded_width) + below / 2;
    layer.bands = parts_of(layer.out_height, rows);
    layer.band_rows = layer.bands ? parts_of(layer.out_height, layer.bands) : 0;
    layer.positions = ((layer.band_rows + below) * layer.padded_width + MOST_TILE_ROWS) | 1;  // Odd, for the cache.
    layer.padded_channels = round_up(layer.channels, PADDING), layer.panels = parts_of(filters, PANEL);
    layer.scratch_size = (layer.padded_channels + PANEL) * layer.positions;
    consider_winograd(&layer);
    return layer;
}

static int convolution_threads(const Convolution *layer) {
    const int64_t positions = layer->batch * layer->out_height * layer->out_width;
    return threads_for(layer->tasks, positions * layer->panels * panel_size(layer));
}

// Where a row of Keras's kernel begins within a panel. The row after the last is the bias.
static int64_t place_in_panel(const Convolution *layer, int64_t row) {
    if (row == layer->taps_down * layer->taps_across * layer->channels) return panel_size(layer) - PANEL;
    return (row / layer->channels * layer->padded_channels + row % layer->channels) * PANEL;
}

// Allocates the outputs, and room for the kernel's panels, which start as zeros.
static void begin_outputs(Call *call, Convolution *layer) {
    const int64_t size = layer->panels * panel_size(layer);
    layer->tasks = pieces_of(layer);
    layer->outputs = NEXT_OUTPUT(call, layer->batch, layer->out_height, layer->out_width, layer->filters);
    layer->kernel = NEXT_OUTPUT(call, size + convolution_threads(layer) * layer->scratch_size);
    if (!is_fine(call)) return;
    layer->scratch = layer->kernel + size;
    memset(layer->kernel, 0, size * sizeof(float));
}

static void compute_outputs(const Convolution *layer) {
    if (layer->points) run_tasks(kernels()->taps_to_points, layer, layer->panels, 1);
    Task *run = layer->points ? kernels()->winograd_convolution : kernels()->convolution;
    run_tasks(run, layer, layer->tasks, convolution_threads(layer));
}

static void convolve(void *context, bool has_relu) {
    enum { KERNEL = 2, BIAS };
    Call call = begin(context);
    Convolution layer = convolution_of(&call, count_of(&call, BIAS), false);
    const int64_t rows = layer.taps_down * layer.taps_across * layer.channels, n = layer.filters;
    const float *kernel = input(&call, KERNEL, rows * n), *bias = input(&call, BIAS, n);
    layer.has_relu = has_relu;
    begin_outputs(&call, &layer);
    if (is_fine(&call)) {
        for (int64_t row = 0; row <= rows; row++)
            for (int64_t filter = 0; filter < n; filter += PANEL)
                memcpy(layer.kernel + filter / PANEL * panel_size(&layer) + place_in_panel(&layer, row),
                       (row < rows ? kernel + row * n : bias) + filter, smaller(PANEL, n - filter) * sizeof(float));
        compute_outputs(&layer);
    }
    end(&call);
}

static void run_convolution(void *unused, void *context) { convolve(context, false); }

static void run_convolution_with_relu(void *unused, void *context) { convolve(context, true); }

// A convolution of the outputs' gradient, with the taps in reverse, and the channels and the filters swapped.
static void run_input_gradient(void *unused, void *context) {
    enum { KERNEL = 2 };
    Call call = begin(context);
    Convolution layer = convolution_of(&call, size_of(&call, KERNEL, 2), true);
    const int64_t taps = layer.taps_down * layer.taps_across;
    const float *kernel = input(&call, KERNEL, taps * layer.filters * layer.channels);
    begin_outputs(&call, &layer);
    if (is_fine(&call)) {
        for (int64_t tap = taps - 1; tap >= 0; tap--)
            for (int64_t filter = 0; filter < layer.filters; filter++) {
                float *to = layer.kernel + filter / PANEL * panel_size(&layer) + filter % PANEL;
                to += tap * layer.padded_channels * PANEL;
                for (int64_t channel = 0; channel < layer.channels; channel++) to[channel * PANEL] = *kernel++;
            }
        compute_outputs(&layer);
    }
    end(&call);
}

static void run_kernel_gradient(void *unused, void *context) {
    enum { OF_OUTPUTS = 2 };
    Call call = begin(context);
    Convolution layer = convolution_of(&call, size_of(&call, OF_OUTPUTS, 3), false);
    const int64_t rows = layer.taps_down * layer.taps_across * layer.channels, n = layer.filters;
    const int64_t size = layer.panels * panel_size(&layer), positions = layer.batch * layer.out_height * layer.out_width;
    layer.of_outputs = input(&call, OF_OUTPUTS, positions * n);
    // Each task has sums of its own, which only a few bands would not repay.
    layer.tasks = smaller(pieces_of(&layer), smaller(MOST_GRADIENT_TASKS, 2 * parts_of(positions, 1024)));
    const int threads = convolution_threads(&layer);
    float *of_kernel = NEXT_OUTPUT(&call, layer.taps_down, layer.taps_across, layer.channels, n);
    float *of_bias = NEXT_OUTPUT(&call, n);
    layer.kernel = NEXT_OUTPUT(&call, layer.tasks * size + threads * layer.scratch_size);
    if (is_fine(&call)) {
        layer.scratch = layer.kernel + layer.tasks * size;
        Task *run = layer.points ? kernels()->winograd_kernel_gradient : kernels()->kernel_gradient;
        run_tasks(run, &layer, layer.tasks, threads);
        for (int64_t task = 1; task < layer.tasks; task++)
            for (int64_t i = 0; i < size; i++) layer.kernel[i] += layer.kernel[task * size + i];
        for (int64_t row = 0; row <= rows; row++)
            for (int64_t filter = 0; filter < n; filter += PANEL) {
                float *to = (row < rows ? of_kernel + row * n : of_bias) + filter;
                const int64_t bytes = smaller(PANEL, n - filter) * sizeof(float);
                if (layer.tasks)
                    memcpy(to, layer.kernel + filter / PANEL * panel_size(&layer) + place_in_panel(&layer, row), bytes);
                else
                    memset(to, 0, bytes);
            }
    }
    end(&call);
}

static void define_convolution(void) {
    const char **inputs = LIST("inputs: float", "geometry: int32", "kernel: float", "bias: float");
    const char **outputs = LIST("outputs: float", "scratch: float");
    define_operation("TapetrainConvolution", inputs, outputs, run_convolution);
    define_operation("TapetrainConvolutionWithRelu", inputs, outputs, run_convolution_with_relu);
    define_operation("TapetrainInputGradient", LIST("of_outputs: float", "geometry: int32", "kernel: float"), outputs,
                     run_input_gradient);
    define_operation("TapetrainKernelGradient", LIST("inputs: float", "geometry: int32", "of_outputs: float"),
                     LIST("of_kernel: float", "of_bias: float", "scratch: float"), run_kernel_gradient);
}
