// An attention and its gradient as operations.
#include <math.h>

#include "tensorflow.h"
#include "threads.h"

enum { QUERIES, KEYS, VALUES, KEY_MASK, KEPT, IF_ALL_MASKED };

// The mask and the dropout's factors are empty if there are none.
static Attention attention_of(Call *call) {
    const int64_t batch = size_of(call, QUERIES, 0), heads = size_of(call, QUERIES, 2);
    Attention layer = {.heads = heads, .query_steps = size_of(call, QUERIES, 1), .key_steps = size_of(call, KEYS, 1)};
    layer.key_size = size_of(call, QUERIES, 3), layer.value_size = size_of(call, VALUES, 3);
    layer.queries = input(call, QUERIES, batch * layer.query_steps * heads * layer.key_size);
    layer.keys = input(call, KEYS, batch * layer.key_steps * heads * layer.key_size);
    layer.values = input(call, VALUES, batch * layer.key_steps * heads * layer.value_size);
    if (count_of(call, KEY_MASK)) layer.mask = input(call, KEY_MASK, batch * layer.query_steps * layer.key_steps);
    if (count_of(call, KEPT)) layer.kept = input(call, KEPT, batch * heads * layer.query_steps * layer.key_steps);
    const float *if_all_masked = input(call, IF_ALL_MASKED, 1);
    if (is_fine(call)) layer.if_all_masked = *if_all_masked, layer.scale = 1 / sqrt(layer.key_size);
    return layer;
}

static void run_heads(Call *call, Attention *layer, Task *run) {
    const int64_t tasks = size_of(call, QUERIES, 0) * layer->heads, keys = round_up(layer->key_steps, PADDING);
    const int64_t sizes = round_up(layer->key_size, PADDING) + round_up(layer->value_size, PADDING);
    const int threads = threads_for(tasks, 2 * tasks * layer->query_steps * keys * sizes);
    layer->scratch_size = 2 * (keys + ATTENTION_ROWS) * sizes + ATTENTION_ROWS * keys;  // Enough for either pass.
    layer->scratch = NEXT_OUTPUT(call, threads, layer->scratch_size);
    if (is_fine(call)) run_tasks(run, layer, tasks, threads);
    end(call);
}

static void run_attention(void *unused, void *context) {
    Call call = begin(context);
    Attention layer = attention_of(&call);
    const int64_t batch = size_of(&call, QUERIES, 0);
    layer.outputs = NEXT_OUTPUT(&call, batch, layer.query_steps, layer.heads, layer.value_size);
    layer.weights = NEXT_OUTPUT(&call, batch, layer.heads, layer.query_steps, round_up(layer.key_steps, PADDING));
    run_heads(&call, &layer, kernels()->attention);
}

static void run_attention_gradient(void *unused, void *context) {
    enum { WEIGHTS = IF_ALL_MASKED + 1, OF_OUTPUTS };
    Call call = begin(context);
    Attention layer = attention_of(&call);
    const int64_t rows = size_of(&call, QUERIES, 0) * layer.heads * layer.query_steps;
    layer.weights = input(&call, WEIGHTS, rows * round_up(layer.key_steps, PADDING));
    layer.of_outputs = input(&call, OF_OUTPUTS, rows * layer.value_size);
    layer.of_queries = next_output_like(&call, QUERIES);
    layer.of_keys = next_output_like(&call, KEYS);
    layer.of_values = next_output_like(&call, VALUES);
    run_heads(&call, &layer, kernels()->attention_gradient);
}

#define ATTENTION_INPUTS \
    "queries: float", "keys: float", "values: float", "mask: bool", "kept: float", "if_all_masked: float"

static void define_attention(void) {
    define_operation("TapetrainAttention", LIST(ATTENTION_INPUTS),
                     LIST("outputs: float", "weights: float", "scratch: float"), run_attention);
    define_operation("TapetrainAttentionGradient", LIST(ATTENTION_INPUTS, "weights: float", "of_outputs: float"),
                     LIST("of_queries: float", "of_keys: float", "of_values: float", "scratch: float"),
                     run_attention_gradient);
}
