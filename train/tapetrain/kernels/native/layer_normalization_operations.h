// LayerNormalization and its gradient as operations.
#include "tensorflow.h"
#include "threads.h"

// The inputs are the rows, gamma, beta and epsilon. The first output has the shape of the rows.
static LayerNormalization layer_normalization_of(Call *call) {
    const int64_t n = count_of(call, 1);
    LayerNormalization layer = {.rows = n ? count_of(call, 0) / n : 0, .columns = n};
    layer.inputs = input(call, 0, layer.rows * n), layer.gamma = input(call, 1, n), layer.beta = input(call, 2, n);
    const float *epsilon = input(call, 3, 1);
    if (is_fine(call)) layer.epsilon = *epsilon;
    layer.results = next_output_like(call, 0);
    return layer;
}

static void run_rows(Call *call, const LayerNormalization *layer, Task *run) {
    const int64_t tasks = parts_of(layer->rows, LAYER_NORMALIZATION_TASK);
    if (is_fine(call)) run_tasks(run, layer, tasks, threads_for(tasks, 32 * layer->rows * layer->columns));
}

static void run_layer_normalization(void *unused, void *context) {
    Call call = begin(context);
    const LayerNormalization layer = layer_normalization_of(&call);
    run_rows(&call, &layer, kernels()->layer_normalization);
    end(&call);
}

static void run_layer_normalization_gradient(void *unused, void *context) {
    Call call = begin(context);
    LayerNormalization layer = layer_normalization_of(&call);
    const int64_t n = layer.columns, tasks = parts_of(layer.rows, LAYER_NORMALIZATION_TASK);
    layer.of_outputs = input(&call, 4, layer.rows * n);
    float *of_gamma = NEXT_OUTPUT(&call, n), *of_beta = NEXT_OUTPUT(&call, n);
    layer.sums = NEXT_OUTPUT(&call, tasks, sums_size(&layer));
    run_rows(&call, &layer, kernels()->layer_normalization_gradient);
    for (int64_t c = 0; c < 2 * n && is_fine(&call); c++) {
        double sum = 0;
        for (int64_t task = 0; task < tasks; task++) sum += layer.sums[(2 * task + c / n) * sums_size(&layer) / 2 + c % n];
        (c < n ? of_gamma : of_beta)[c % n] = sum;
    }
    end(&call);
}

#define LAYER_NORMALIZATION_INPUTS "inputs: float", "gamma: float", "beta: float", "epsilon: float"

static void define_layer_normalization(void) {
    define_operation("TapetrainLayerNormalization", LIST(LAYER_NORMALIZATION_INPUTS), LIST("outputs: float"),
                     run_layer_normalization);
    define_operation("TapetrainLayerNormalizationGradient", LIST(LAYER_NORMALIZATION_INPUTS, "of_outputs: float"),
                     LIST("of_inputs: float", "of_gamma: float", "of_beta: float", "scratch: float"),
                     run_layer_normalization_gradient);
}
