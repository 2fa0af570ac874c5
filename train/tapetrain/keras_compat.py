"""Every use of a private name of Keras or TensorFlow. If a release moves one, importing this module fails."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from tapetrain.base.contexts import all_of
from tapetrain.base.errors import JobError
from tapetrain.base.runtime import keras, tf

# isort: split
from keras.src.backend.common.autocast_scope import AutocastScope
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.tensorflow import rnn
from keras.src.backend.tensorflow.ops import nn, numpy
from keras.src.backend.tensorflow.random import _cast_seed
from keras.src.callbacks.monitor_callback import MonitorCallback
from keras.src.losses import loss as loss_module
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.random.seed_generator import draw_seed, global_seed_generator
from keras.src.trainers.compile_utils import CompileMetrics
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as SavedModel
from tensorflow.python.autograph.core.converter import ConversionOptions
from tensorflow.python.autograph.impl.api import converted_call
from tensorflow.python.client.device_lib import list_local_devices
from tensorflow.python.eager.context import context
from tensorflow.python.framework import config as tf_config
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.ops import random_ops_util

# Nothing would raise if Keras stopped using these names. Each is listed with a function that must still use it.
USED_BY: dict[str, Callable[..., Any]] = {
    "_all_reduce_sum_gradients": keras.Optimizer._backend_update_step,
    "_compile_config": keras.Model.compile,
    "_direction": keras.metrics.AUC.__init__,
    "_exclude_from_weight_decay": keras.Optimizer.exclude_from_weight_decay,
    "_exclude_from_weight_decay_pattern": keras.Optimizer.exclude_from_weight_decay,
    "_fn": keras.metrics.MeanMetricWrapper.__init__,
    "_is_gpu_available": rnn.cudnn_ok,
    "_keras_logits": keras.activations.sigmoid,
    "_losses_override": keras.Layer.losses.fget,
    "_moments": keras.layers.BatchNormalization.call,
    "inner_loop": keras.layers.RNN.call,
    "scale_loss_for_distribution": loss_module.reduce_values,
    "use_cudnn": keras.layers.LSTM.inner_loop,
}


def check_names(used_by: dict[str, Callable[..., Any]]) -> None:
    for name, function in used_by.items():
        if name not in inspect.unwrap(function).__code__.co_names:
            raise JobError(
                f"Keras {keras.__version__} no longer uses {name}. Install the Keras that tapetrain asks for."
            )


check_names(USED_BY)

_STOCK_TIME_LOOPS = {kind: kind.inner_loop for kind in (keras.layers.LSTM, keras.layers.GRU)}


@contextmanager
def patched(target: object, name: str, value: Any, exists: bool = True) -> Iterator[None]:
    """Replace an attribute for a while, so that a job leaves a model as it found it."""
    if exists:
        getattr(target, name)
    attributes = vars(target)  # Past Keras's __setattr__, which tracks what it is given.
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer itself, and all that are nested in it."""
    return list(layer._flatten_layers())


def is_stock(layer: keras.Layer) -> bool:
    """Whether a layer runs only Keras's own code."""
    return type(layer).__module__.startswith("keras.") and not isinstance(layer, keras.layers.Lambda)


def seed_states(layers: list[keras.Layer]) -> list[keras.Variable]:
    """The states of the layers' seed generators, and last that of Keras's global one."""
    generators = [generator for layer in layers for generator in layer._seed_generators]
    return [generator.state for generator in dict.fromkeys([*generators, global_seed_generator()])]


def own_non_trainable_variables(layer: keras.Layer) -> list[keras.Variable]:
    return layer._non_trainable_variables


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def added_losses(layer: keras.Layer) -> list[tf.Tensor]:
    """What the layer itself gave `add_loss` in the last call."""
    return layer._get_own_losses()


def with_losses(model: keras.Model, losses: list[tf.Tensor]) -> AbstractContextManager[None]:
    """Make `model.losses` give these."""
    return patched(model, "_losses_override", losses)


def compute_loss(model: keras.Model, *arguments: Any) -> tf.Tensor:
    """Call the model's compute_loss with x, y, y_pred, sample_weight and, if it takes it, training."""
    return model._compute_loss(*arguments)


def on_one_device(model: keras.Model) -> AbstractContextManager[None]:
    """Detach the model's strategy, so that a callback's `predict` or `evaluate` waits for no other host."""
    return patched(model, "_distribute_strategy", None)


def metrics_of(model: keras.Model, compiled: bool = True) -> list[keras.Metric]:
    """The model's metrics, each once, with the compiled ones taken out of their container."""
    listed = [metric for metric in model.metrics if compiled or not isinstance(metric, CompileMetrics)]
    groups = [metric.metrics if isinstance(metric, CompileMetrics) else [metric] for metric in listed]
    return list({id(metric): metric for group in groups for metric in group}.values())


def loss_trackers(model: keras.Model) -> list[keras.Metric]:
    """The metrics that track losses: that of the whole loss, and then one for each compiled loss."""
    if not model.compiled:
        return []
    return [model._loss_tracker, *(model._compile_loss.metrics if model._compile_loss else ())]


def loss_of_function(function: Callable[..., tf.Tensor]) -> keras.Loss:
    return LossFunctionWrapper(function, name="loss")


def loss_arguments(loss: LossFunctionWrapper) -> dict[str, Any]:
    """The arguments of a stock loss. Not all are attributes, and a subclass may have no config."""
    return loss._fn_kwargs


def without_division_by_replicas() -> AbstractContextManager[Any]:
    """Stop Keras from dividing a loss by the number of replicas. A job weights each micro-batch itself."""
    names = ("scale_loss_for_distribution", "unscale_loss_for_distribution")
    identities: dict[str, Any] = dict.fromkeys(names, lambda value: value)
    return mock.patch.multiple(loss_module, **identities)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Convert a function with AutoGraph, as tf.function would, but run it in the caller's graph."""
    return lambda *arguments: converted_call(function, arguments, None, options=ConversionOptions(True, True))


def is_monitoring(callback: keras.callbacks.Callback) -> bool:
    return isinstance(callback, MonitorCallback)


def settle_monitor(callback: keras.callbacks.Callback) -> None:
    """Set a callback's direction now. Keras would after the first epoch, flipping min_delta's sign each time."""
    if is_monitoring(callback) and callback.monitor_op is None and callback.mode in ("min", "max"):
        callback._set_monitor_op()


def profiles(callback: keras.callbacks.TensorBoard) -> bool:
    return callback._should_trace


def layers_that_read(model_input: keras.KerasTensor) -> list[keras.Layer]:
    return [node.operation for node in model_input._keras_history.operation._outbound_nodes]


@contextmanager
def unbuilt_if_failing(model: keras.Model) -> Iterator[None]:
    """Undo a first call that fails. Keras would note its inputs' structure, and save the model by that."""
    before = model.built, model._build_shapes_dict
    try:
        yield
    except Exception:
        model.built, model._build_shapes_dict = before
        raise


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The arguments of `compile`. The public get_compile_config serialises them, and loses a user's functions."""
    return model._compile_config.config if model.compiled else {}


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    return get_keras_mask(tensor)


def with_mask(tensor: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Return a copy of the tensor that has this mask, and the same logits."""
    masked = tf.identity(tensor)
    set_keras_mask(masked, mask)
    if (logits := logits_of(tensor)) is not None:
        masked._keras_logits = logits
    return masked


def logits_of(output: tf.Tensor) -> tf.Tensor | None:
    """The input of the sigmoid or the softmax that gave this output."""
    return getattr(output, "_keras_logits", None)


def metric_function(metric: keras.Metric) -> Callable[..., Any] | None:
    return getattr(metric, "_fn", None)


def higher_is_better(metric: keras.Metric) -> bool | None:
    return {"up": True, "down": False}.get(getattr(metric, "_direction", ""))


def reduction_axes(layer: keras.layers.BatchNormalization) -> list[int]:
    return list(layer._reduction_axes)


def moments_of(layer: keras.layers.BatchNormalization) -> Callable:
    return layer._moments


def replacing_moments(layer: keras.layers.BatchNormalization, moments: Callable) -> AbstractContextManager[None]:
    """`moments(inputs, mask)` gives the mean and the variance that the layer trains with."""
    return patched(layer, "_moments", moments)


def has_replaced_moments(layer: keras.layers.BatchNormalization) -> bool:
    return "_moments" in vars(layer)


def next_seed(generator: keras.random.SeedGenerator) -> tf.Tensor:
    """Draw the generator's next seed, in the form that `keras.random` hands to TensorFlow."""
    return _cast_seed(draw_seed(generator))


def replacing_attention(layer: keras.layers.MultiHeadAttention, attend: Callable) -> AbstractContextManager[None]:
    """`attend(stock, query, key, value, ...)` stands in for what lies between the layer's projections."""
    return patched(layer, "_compute_attention", partial(attend, layer._compute_attention))


def attention_axes(layer: keras.layers.MultiHeadAttention) -> tuple[int, ...]:
    return tuple(layer._attention_axes)


def attention_dropout(layer: keras.layers.MultiHeadAttention) -> keras.layers.Dropout:
    return layer._dropout_layer


def replacing_time_loop(layer: keras.layers.RNN, loop: Callable) -> AbstractContextManager[None]:
    return patched(layer, "inner_loop", loop)


def replacing_cudnn_loops(loop: Callable) -> AbstractContextManager[None]:
    """`loop(layer, sequences, initial_state, mask, training)` stands in for that of every LSTM and GRU."""
    return all_of(mock.patch.object(kind, "inner_loop", loop) for kind in _STOCK_TIME_LOOPS)


@contextmanager
def replacing_operations(**stand_ins: Callable[..., Any]) -> Iterator[None]:
    """Replace functions of keras.ops. Each stand-in gets the stock function, and all of its arguments by name."""

    def call(stand_in: Callable[..., Any], stock: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        bound = inspect.signature(stock).bind(*arguments, **options)
        bound.apply_defaults()
        return stand_in(stock, **bound.arguments)

    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            module = nn if hasattr(nn, name) else numpy
            stack.enter_context(patched(module, name, partial(call, stand_in, getattr(module, name))))
        yield


def stock_time_loop(layer: keras.layers.RNN, *arguments: Any) -> Any:
    """Call Keras's own loop over time, which `replacing_cudnn_loops` replaces."""
    return next(loop for kind, loop in _STOCK_TIME_LOOPS.items() if isinstance(layer, kind))(layer, *arguments)


def in_own_precision(layer: keras.Layer) -> AbstractContextManager[Any]:
    """Read variables as in a call of the layer, which a wrapper such as TimeDistributed goes around."""
    return AutocastScope(layer.compute_dtype)


def run_time_loop(layer: keras.layers.RNN, sequences: tf.Tensor, state: list[tf.Tensor], mask: tf.Tensor) -> Any:
    """Run the layer's loop over time. Unlike a call of the layer, this moves neither its states nor its seeds."""
    with in_own_precision(layer):
        return layer.inner_loop(sequences, state, mask)


def sees_gpu() -> bool:
    """Whether Keras's recurrent layers find a GPU."""
    return rnn._is_gpu_available()


def gpu_memory_bytes() -> int:
    """What TensorFlow's allocator may take of the first GPU."""
    return next(device.memory_limit for device in list_local_devices(context().config) if device.device_type == "GPU")


@contextmanager
def op_determinism() -> Iterator[None]:
    """As `tf.config.experimental.enable_op_determinism`, which has no public way back."""
    was_enabled = tf_config.is_op_determinism_enabled()
    tf_config.enable_op_determinism()
    try:
        yield
    finally:
        if not was_enabled:
            tf_config.disable_op_determinism()


def is_deterministic() -> bool:
    return tf_config.is_op_determinism_enabled()


def suits_cudnn(layer: keras.Layer) -> bool:
    """Whether Keras would give this layer to cuDNN, if it found a GPU."""
    if not isinstance(layer, keras.layers.LSTM | keras.layers.GRU) or not layer.use_cudnn or layer.recurrent_dropout:
        return False
    cell = layer.cell
    reset_after = getattr(cell, "reset_after", None)
    with patched(rnn, "_is_gpu_available", lambda: True):
        return rnn.cudnn_ok(cell.activation, cell.recurrent_activation, layer.unroll, cell.use_bias, reset_after)


def learning_rate_as_given(optimizer: keras.Optimizer) -> Any:
    """The optimizer's learning rate, unevaluated: a variable, a schedule or a function."""
    return optimizer._learning_rate


def with_optimizer(model: keras.Model, optimizer: keras.Optimizer) -> AbstractContextManager[None]:
    return patched(model, "optimizer", optimizer, exists=False)


def variables_trained_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return optimizer._trainable_variables


def config_without_rate(optimizer: keras.Optimizer) -> dict[str, Any]:
    with patched(optimizer, "_learning_rate", 0.0):  # A schedule need not have a config.
        return optimizer.get_config()


def copy_weight_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """Copy what `exclude_from_weight_decay` set, which is not part of an optimizer's config."""
    names = [name for name in vars(source) if name.startswith("_exclude_from_weight")]
    vars(target).update({name: vars(source)[name] for name in names})


def without_sum_over_replicas() -> AbstractContextManager[Any]:
    """Stop optimizers from summing gradients over the replicas, for gradients that are summed already."""
    return mock.patch.object(keras.Optimizer, "_all_reduce_sum_gradients", staticmethod(list))


def without_coordination_service() -> AbstractContextManager[None]:
    """Keep TensorFlow's coordination service off. It swallows SIGTERM, and aborts when a host leaves."""
    return patched(context(), "configure_coordination_service", lambda **_: None)


def needs_gradient(operation: tf.Operation, index: int) -> bool:
    """Whether the gradient of this input is wanted. Only a tape tells which inputs it does not watch."""
    return index not in (getattr(operation, "skip_input_indices", None) or ())


def in_nested_function() -> bool:
    """Whether a tf.function is being traced inside another. The bodies of loops and conditions do not count."""
    graph, depth = tf.compat.v1.get_default_graph(), 0
    while graph.building_function:
        graph, depth = graph.outer_graph, depth + (not graph.is_control_flow_graph)
    return depth > 1


def inside_call(output: tf.Tensor) -> tf.Tensor:
    """Return the tensor inside a nested tf.function that became this output."""
    function = output.graph._get_function(output.op.get_attr("f").name)
    return function_def_to_graph(function.cached_definition).outputs[output.value_index]


def call_in_order(function: Any, tensors: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Call a loaded signature past the binding of arguments and the tapes, which take longer than a small model."""
    inputs, names = [tensors[name] for name in function._arg_keywords], sorted(function.structured_outputs)
    outputs = context().call_function(function.name, inputs + function.captured_inputs, len(names))
    return dict(zip(names, outputs, strict=True))


def compiling_threefry() -> AbstractContextManager[None]:
    """Draw seeded random numbers by Threefry in code for XLA. On a CPU, its Philox is often ten times slower."""
    stock = random_ops_util.get_key_counter_alg

    def choose(seed: Any, alg: Any) -> Any:
        is_open = alg is None or (isinstance(alg, str) and alg == "auto_select")
        return stock(seed, "threefry" if is_open and is_being_compiled() else alg)

    return patched(random_ops_util, "get_key_counter_alg", choose)


def is_being_compiled() -> bool:
    """Whether the code that is being traced is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None
