// BatchNormalization in training as operations: what is computed for each channel between the passes over the rows.
#include <math.h>

#include "tensorflow.h"
#include "threads.h"

enum { INPUTS, COUNTED, GAMMA, BETA, EPSILON };

// Also allocates the outputs that both passes begin with.
static Normalization normalization_of(Call *call) {
    Normalization layer = {.rows = count_of(call, COUNTED), .channels = count_of(call, GAMMA)};
    layer.inputs = input(call, INPUTS, layer.rows * layer.channels);
    layer.mask = input(call, COUNTED, layer.rows);
    layer.results = next_output_like(call, INPUTS);
    return layer;
}

static int64_t row_tasks(const Normalization *layer) { return parts_of(layer->rows, NORMALIZATION_TASK); }

static void add_scratch(Call *call, Normalization *layer) {
    const int64_t n = layer->channels, tasks = row_tasks(layer);
    layer->scale = NEXT_OUTPUT(call, (3 + 2 * tasks) * n + tasks);
    if (!is_fine(call)) return;
    layer->shift = layer->scale + n, layer->slope = layer->scale + 2 * n;
    layer->sums = layer->scale + 3 * n, layer->counts = layer->sums + 2 * tasks * n;
}

static void pass_over(const Normalization *layer, Task *run) {
    const int64_t tasks = row_tasks(layer);
    run_tasks(run, layer, tasks, threads_for(tasks, 16 * layer->rows * layer->channels));
}

// One of a channel's two sums, over the tasks in their order.
static double total(const Normalization *layer, int which, int64_t channel) {
    double sum = 0;
    for (int64_t task = 0; task < row_tasks(layer); task++)
        sum += layer->sums[(2 * task + which) * layer->channels + channel];
    return sum;
}

// If every row is masked, Keras's statistics are zero.
static double counted_rows(const Normalization *layer) {
    int64_t count = 0;
    for (int64_t task = 0; task < row_tasks(layer); task++) count += (int64_t)layer->counts[task];
    return count ? count : 1;
}

static void run_normalization(void *unused, void *context) {
    Call call = begin(context);
    Normalization layer = normalization_of(&call);
    const int64_t n = layer.channels;
    const float *gamma = input(&call, GAMMA, n), *beta = input(&call, BETA, n), *epsilon = input(&call, EPSILON, 1);
    layer.mean = NEXT_OUTPUT(&call, n);
    float *variance = NEXT_OUTPUT(&call, n);
    add_scratch(&call, &layer);
    if (is_fine(&call)) {
        pass_over(&layer, kernels()->normalization_moments);
        const double count = counted_rows(&layer);
        for (int64_t c = 0; c < n; c++) {
            const float *means = layer.sums + c;
            double mean = 0, between = 0;
            for (int64_t task = 0; task < row_tasks(&layer); task++)
                mean += (double)layer.counts[task] * means[2 * task * n];
            mean /= count;
            for (int64_t task = 0; task < row_tasks(&layer); task++)
                between += layer.counts[task] * pow(means[2 * task * n] - mean, 2);
            layer.mean[c] = mean, variance[c] = (total(&layer, 1, c) + between) / count;
            layer.scale[c] = gamma[c] / sqrt(variance[c] + *epsilon);
            layer.shift[c] = beta[c];
        }
        pass_over(&layer, kernels()->normalization_results);
    }
    end(&call);
}

static void run_normalization_gradient(void *unused, void *context) {
    enum { MEAN = EPSILON + 1, VARIANCE, OF_OUTPUTS };
    Call call = begin(context);
    Normalization layer = normalization_of(&call);
    const int64_t n = layer.channels;
    const float *gamma = input(&call, GAMMA, n), *epsilon = input(&call, EPSILON, 1);
    const float *variance = input(&call, VARIANCE, n);
    layer.mean = input(&call, MEAN, n);
    layer.of_outputs = input(&call, OF_OUTPUTS, layer.rows * n);
    float *of_gamma = NEXT_OUTPUT(&call, n), *of_beta = NEXT_OUTPUT(&call, n);
    add_scratch(&call, &layer);
    if (is_fine(&call)) {
        pass_over(&layer, kernels()->normalization_sums);
        const double count = counted_rows(&layer);
        for (int64_t c = 0; c < n; c++) {
            const double deviation = sqrt(variance[c] + *epsilon);
            of_beta[c] = total(&layer, 0, c);
            of_gamma[c] = total(&layer, 1, c) / deviation;
            layer.scale[c] = gamma[c] / deviation;
            layer.shift[c] = of_beta[c] / count;
            layer.slope[c] = of_gamma[c] / deviation / count;
        }
        pass_over(&layer, kernels()->normalization_results);
    }
    end(&call);
}

#define NORMALIZATION_INPUTS "inputs: float", "counted: bool", "gamma: float", "beta: float", "epsilon: float"

static void define_normalization(void) {
    define_operation("TapetrainNormalization", LIST(NORMALIZATION_INPUTS),
                     LIST("outputs: float", "mean: float", "variance: float", "scratch: float"), run_normalization);
    define_operation("TapetrainNormalizationGradient",
                     LIST(NORMALIZATION_INPUTS, "mean: float", "variance: float", "of_outputs: float"),
                     LIST("of_inputs: float", "of_gamma: float", "of_beta: float", "scratch: float"),
                     run_normalization_gradient);
}
