// What the operations and the arithmetic know of each other.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// The widest vector. Rows that are computed on are padded to a multiple of it.
#define PADDING 16

typedef struct {
    float *values;
    int64_t stride;  // From one row to the next.
} Matrix;

// One call of an LSTM or a GRU. Tensors have Keras's shapes, with the batch first.
//
// A step adds up four slots of `padded` values. An LSTM's are its gates. A GRU's are the candidate's part from the
// input, the update gate, the reset gate, and the candidate's part from the state. So the kernel feeds the first
// `width` values, and the recurrent kernel the last `width`.
typedef struct {
    bool is_lstm;
    int64_t batch, steps, features, units;
    int64_t padded, padded_features, width;
    int64_t task_rows;  // A task is this many examples, which one thread takes through all steps.
    const float *sequences;
    const bool *mask;
    Matrix kernel, recurrent_kernel;  // Padded, and transposed in the backward pass.
    const float *bias;
    float *records;  // For each example and step: the four slots after their activations, and the states before it.
    // The backward pass has the gradients of these, and so reads the last states and writes the first.
    float *first_hidden, *first_carry, *last_hidden, *last_carry;
    float *outputs;       // NULL if only the last states are wanted.
    float *of_sequences;  // NULL if it is not wanted, as for a model's first layer.
    float *of_weights;    // For each task, 4 slots for each feature, for each unit, and for the bias.
    float *scratch;       // For each thread.
    int64_t scratch_size;
} Recurrent;

enum { RECORD_SLOTS = 6 };

typedef struct {
    int64_t count;
    uint64_t key, counter[2];
    float rate, scale;
    const float *inputs;
    float *outputs;
} Dropout;

// One call of a BatchNormalization whose last axis is the channels. All other axes make up the rows.
typedef struct {
    int64_t rows, channels;
    const float *inputs, *of_outputs;  // The second is NULL in the forward pass.
    const bool *mask;
    float *mean, *scale, *shift, *slope;  // For each channel.
    float *sums, *counts;                 // Two sums for each task and channel, and each task's unmasked rows.
    float *results;
} Normalization;

// A convolution with a stride of 1 and its channels last. A sequence is an image of width 1, and so are the rows of a
// Dense layer. Each task takes bands of rows, and copies their inputs with the zeros around them, so that every tap is a
// product with the same matrix from another position on.
typedef struct {
    int64_t batch, height, width, channels, filters;
    int64_t taps_down, taps_across, step_down, step_across, top, left, out_height, out_width;
    int64_t band_rows, bands;          // Of one example.
    int64_t padded_width, positions;   // Of a band's copy. It has PADDING channels together, for each position.
    int64_t padded_channels, panels;   // A panel is PANEL filters.
    int64_t points;                    // Of a block in winograd.h, or 0 if the taps are applied as they are.
    int64_t blocks_down, blocks_across;
    int64_t tasks, scratch_size;
    bool has_relu;
    const float *inputs, *of_outputs;
    float *kernel;  // For each panel, tap or point, and padded channel, and then for the bias.
                    // Its gradient has one for each task.
    float *outputs, *scratch;
} Convolution;

enum { PANEL = 2 * PADDING, MOST_TILE_ROWS = 24, GROUP_BLOCKS = 2 * MOST_TILE_ROWS };

static inline int64_t panel_size(const Convolution *layer) {
    return ((layer->points ? layer->points : layer->taps_down * layer->taps_across) * layer->padded_channels + 1) * PANEL;
}

// An attention. Vectors are (batch, steps, heads, size), and a task is one example and head.
typedef struct {
    int64_t heads, query_steps, key_steps, key_size, value_size;
    const float *queries, *keys, *values, *of_outputs;
    const bool *mask;   // (batch, queries, keys), or NULL if all keys count.
    const float *kept;  // The dropout's factors: (batch, heads, queries, keys), or NULL.
    float scale, if_all_masked;
    float *weights;  // After the softmax, with padded rows. The backward pass reads them.
    float *outputs, *of_queries, *of_keys, *of_values, *scratch;
    int64_t scratch_size;
} Attention;

// A LayerNormalization along the last axis.
typedef struct {
    int64_t rows, columns;
    float epsilon;
    const float *inputs, *of_outputs, *gamma, *beta;
    float *results, *sums;  // Two sums for each task and column.
} LayerNormalization;

// The room after a task's sums keeps the cores from fetching each other's.
static inline int64_t sums_size(const LayerNormalization *layer) { return 2 * (layer->columns + 16 * PADDING); }

enum { DROPOUT_TASK = 4096 };                                                           // In values.
enum { ATTENTION_ROWS = 64, NORMALIZATION_TASK = 256, LAYER_NORMALIZATION_TASK = 128 };  // In rows.

// One more vector keeps the rows of a matrix out of each other's places in the cache.
static inline int64_t stride_for(int64_t columns) { return columns + PADDING; }

static inline int64_t parts_of(int64_t count, int64_t part) { return (count + part - 1) / part; }

static inline int64_t round_up(int64_t count, int64_t multiple) { return parts_of(count, multiple) * multiple; }

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

typedef void Task(const void *work, int64_t task, int thread);

typedef struct {
    Task *recurrent_forward, *recurrent_backward, *dropout;
    Task *normalization_moments, *normalization_sums, *normalization_results;
    Task *convolution, *kernel_gradient, *winograd_convolution, *winograd_kernel_gradient, *taps_to_points;
    Task *attention, *attention_gradient, *layer_normalization, *layer_normalization_gradient;
} Kernels;

extern const Kernels avx512_kernels, avx2_kernels, baseline_kernels;
