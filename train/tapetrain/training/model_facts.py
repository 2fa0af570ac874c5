"""Find out what the execution plan needs to know of a model."""

import math
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from tapetrain import keras_compat
from tapetrain.base.runtime import keras, tf
from tapetrain.data.streaming.loader import Loader
from tapetrain.kernels import cudnn, recurrent, recurrent_cell
from tapetrain.program.overrides import overrides
from tapetrain.training.execution import Activations, ModelFacts, RecurrentLayer
from tapetrain.training.host_stage import HostStage, lookup_layers
from tapetrain.training.steps.learner import Learner
from tapetrain.training.steps.tracing import largest_batch_spec

_ROWS = 1009  # The batch size of the trace: a prime, so that tensors with a part for each example are told from others.
_PRODUCTS = ("Conv", "DepthwiseConv", "MatMul", "BatchMatMul", "Einsum", "Gather", "ResourceGather")
_KEPT_FOR_EACH_UNIT = 6  # By a recurrent layer at each time step: the gates and the state.


def facts_of(learner: Learner, loader: Loader) -> ModelFacts:
    """Call this in the learner's scope."""
    program, on_gpu = learner.program, learner.devices.hardware.gpu is not None
    layers = [layer for layer in learner.layers if not isinstance(layer, keras.Model | keras.layers.InputLayer)]
    lstms_and_grus, lookups = recurrent_cell.lstms_and_grus(layers), lookup_layers(layers)
    reads_text = any(described.dtype == "string" for described in loader.format.inputs.values())
    has_host_stage = on_gpu and HostStage.of(learner, loader.format, training=True) is not None
    # Keras says that LSTM and GRU layers cannot be compiled, because it gives them to cuDNN.
    refusing = [layer for layer in layers if not layer.supports_jit and layer not in (*lstms_and_grus, *lookups)]
    trace = _trace(learner, loader) if on_gpu else None
    hides_tokens = trace is not None and _has_embedding_in_own_function(trace.graph, layers)
    return ModelFacts(
        layer_types=tuple(type(layer).__name__ for layer in layers),
        parameters=sum(math.prod(variable.shape) for variable in program.model.trainable_variables),
        state_bytes=sum(4 * math.prod(variable.shape) for variable in learner.changeable_variables()),
        has_known_code=program.handling.has_known_code,
        may_lower_precision=program.handling.may_lower_precision,
        stock_layers=all(map(keras_compat.is_stock, learner.layers)),
        own_train_step=overrides(program.model, "train_step"),
        is_float32=not any("16" in layer.compute_dtype for layer in layers),
        has_recurrence=any(isinstance(layer, keras.layers.RNN) for layer in layers),
        lstms_and_grus=tuple(
            RecurrentLayer(layer.name, recurrent.obstacle(layer), recurrent_cell.obstacle(layer), cudnn.suits(layer))
            for layer in lstms_and_grus
        ),
        reads_text=reads_text,
        suits_xla=not (refusing or hides_tokens) and (has_host_stage or not (reads_text or lookups)),
        activations=_activations(trace) if trace else Activations(),
    )


class _Trace(NamedTuple):
    graph: tf.Graph
    rows: int
    loops: list[tuple[int, int]]  # The steps and the units of each call of an LSTM or a GRU.


def _trace(learner: Learner, loader: Loader) -> _Trace | None:
    """Trace the model on the largest examples. Nothing runs."""
    for rows in (_ROWS, loader.batching.batch_size):
        loops: list[tuple[int, int]] = []
        # A model may take only some batch sizes, such as even ones. A real fault shows when the step is traced.
        with suppress(Exception), tf.distribute.ReplicaContext(learner.devices.strategy, 0), ExitStack() as stack:
            for layer in recurrent_cell.lstms_and_grus(learner.layers):
                stack.enter_context(keras_compat.replacing_time_loop(layer, partial(_noted_loop, loops, layer)))
            run = tf.function(partial(learner.run_model, training=True), autograph=False)
            return _Trace(run.get_concrete_function(largest_batch_spec(loader, rows)).graph, rows, loops)
    return None


def _has_embedding_in_own_function(graph: tf.Graph, layers: list[keras.Layer]) -> bool:
    """Inside a user's tf.function only an assertion can check the tokens, and XLA drops assertions."""
    passed = {id(given) for op in graph.get_operations() if "PartitionedCall" in op.type for given in op.inputs}
    handles = {id(outer) for outer, inner in graph.captures if id(inner) in passed}
    tables = [it.value for layer in layers if isinstance(layer, keras.layers.Embedding) for it in layer.weights]
    return any(id(getattr(table, "values", [table])[0].handle) in handles for table in tables)


def _activations(trace: _Trace) -> Activations:
    graph, rows, loops = trace
    sizes = [(tensor, tensor.shape.num_elements() or 0) for op in graph.get_operations() for tensor in op.outputs]
    by_example = [(tensor, size // rows) for tensor, size in sizes if size % rows == 0]
    products = [(tensor.dtype.size, size) for tensor, size in by_example if tensor.op.type.startswith(_PRODUCTS)]
    products += [(4, _KEPT_FOR_EACH_UNIT * steps * units) for steps, units in loops]
    return Activations(
        values=sum(size for _, size in products),
        bytes=sum(width * size for width, size in products),
        largest=max(size for _, size in (*by_example, *products)),
        time_steps=sum(steps for steps, _ in loops),
    )


def _noted_loop(
    loops: list[tuple[int, int]],
    layer: keras.layers.RNN,
    sequences: tf.Tensor,
    initial_state: list[tf.Tensor],
    mask: Any,
    training: bool = False,
) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
    """Stand in for a loop over time, which takes long to trace and hides its tensors. Only its shapes are right."""
    if keras_compat.in_nested_function():  # Training or the export could reuse such a trace.
        return type(layer).inner_loop(layer, sequences, initial_state, mask, training)
    loops.append((sequences.shape[1] or 1, layer.cell.units))
    outputs = tf.zeros_like(sequences[..., :1], initial_state[0].dtype) + initial_state[0][:, None]
    return initial_state[0], outputs, initial_state
