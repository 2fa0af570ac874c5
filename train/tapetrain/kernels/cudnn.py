"""Make LSTM and GRU layers compute through cuDNN what they compute in Keras's own loop, which the export holds.

Left alone, cuDNN gives zeros at masked steps, and takes only rows of one or more real steps followed by padding.
In bfloat16 its outputs are right and its gradients are not, so a model would learn nothing.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np

from tapetrain import keras_compat
from tapetrain.base import console
from tapetrain.base.contexts import all_of
from tapetrain.base.runtime import keras, tf
from tapetrain.kernels import masked_steps

_EVERY_KIND_OF_ROW = [[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]]
_failed_the_check: WeakSet[keras.Layer] = WeakSet()


def suits(layer: keras.Layer) -> bool:
    """Whether a layer runs on cuDNN where there is a GPU."""
    return keras_compat.suits_cudnn(layer) and layer.compute_dtype != "bfloat16" and layer not in _failed_the_check


@contextmanager
def with_any_mask() -> Iterator[None]:
    """Let cuDNN take any mask, also in layers that a model builds late or a callback runs. Needs a GPU to matter."""
    with keras_compat.replacing_cudnn_loops(_time_loop):
        yield


def switched_off(layers: Iterable[keras.Layer]) -> AbstractContextManager[None]:
    """Keep these layers off cuDNN. With a GPU present, Keras would trace operations that no CPU has."""
    return all_of(keras_compat.patched(layer, "use_cudnn", False) for layer in layers if hasattr(layer, "use_cudnn"))


def _time_loop(
    layer: keras.layers.RNN, sequences: tf.Tensor, initial_state: list[tf.Tensor], mask: Any, training: bool = False
) -> masked_steps.LoopResult:
    if not (keras_compat.sees_gpu() and suits(layer)):
        with switched_off([layer] if keras_compat.sees_gpu() else []):
            return keras_compat.stock_time_loop(layer, sequences, initial_state, mask, training)
    if keras.tree.flatten(mask)[0] is None:
        return keras_compat.stock_time_loop(layer, sequences, initial_state, mask, training)
    sequences, mask = masked_steps.in_running_order(layer, sequences, mask)
    # cuDNN gives an LSTM's carried state only at a row's end, so it is told the lengths. An empty row runs one step.
    lengths = tf.reduce_sum(tf.cast(mask, tf.int32), axis=1)
    padded_right = tf.sequence_mask(tf.maximum(lengths, 1), tf.shape(mask)[1])
    with keras_compat.patched(layer, "go_backwards", False), keras_compat.patched(layer, "return_sequences", True):
        _, hidden, last = keras_compat.stock_time_loop(
            layer, masked_steps.real_first(sequences, mask), initial_state, padded_right, training
        )
    outputs = masked_steps.as_outputs(layer, masked_steps.at_each_step(initial_state[0], hidden, mask), mask)
    last = [tf.where(lengths[:, None] > 0, *states) for states in zip(last, initial_state, strict=True)]
    return outputs[:, -1], outputs, last


def drop_where_wrong(layers: Iterable[keras.Layer]) -> bool:
    """Keep each layer off cuDNN whose outputs or gradients there differ from Keras's loop. Tell whether any does.

    Each is compared alone, because later layers can shrink a gross difference to rounding.
    """
    wrong = [layer for layer in layers if keras_compat.sees_gpu() and suits(layer) and layer.built and _differs(layer)]
    for layer in wrong:
        _failed_the_check.add(layer)
        console.warn(f"cuDNN computes the layer {layer.name!r} wrongly here, so it runs on Keras's own, slower loop.")
    return bool(wrong)


def _differs(layer: keras.layers.RNN) -> bool:
    run = partial(_on_every_kind_of_row, layer)
    # Across replicas, a tape cannot watch a mirrored variable.
    with tf.distribute.ReplicaContext(tf.distribute.get_strategy(), 0):
        with with_any_mask():  # In a graph, as in training: outside one, Keras falls back when cuDNN refuses.
            found = tf.function(run, autograph=False)()
        with switched_off([layer]):
            expected = run()
    tolerance = 0.1 if "16" in layer.compute_dtype else 0.02
    pairs = zip(found, expected, strict=True)
    return not all(np.allclose(ours, theirs, 0, tolerance * np.abs(theirs).max(), True) for ours, theirs in pairs)


def _on_every_kind_of_row(layer: keras.layers.RNN) -> list[tf.Tensor]:
    """Outputs and gradients for made-up rows with every kind of mask. They are short, so rounding cannot grow."""
    random = np.random.default_rng(0)
    mask = np.array(_EVERY_KIND_OF_ROW, bool)
    features = layer.cell.kernel.shape[0]
    sequences = tf.cast(random.uniform(-1, 1, (*mask.shape, features)), layer.compute_dtype)
    state = [tf.cast(random.uniform(-0.5, 0.5, (len(mask), size)), layer.compute_dtype) for size in layer.state_size]
    with tf.GradientTape() as tape:
        tape.watch([sequences, state])
        last, outputs, last_state = keras_compat.run_time_loop(layer, sequences, state, tf.constant(mask))
        results = [tf.cast(result, tf.float32) for result in (outputs if layer.return_sequences else last, *last_state)]
        total = sum(tf.reduce_sum(result * random.uniform(0.5, 1.5, layer.cell.units)) for result in results)
    gradients = tape.gradient(total, [sequences, *state, *layer.cell.trainable_weights], unconnected_gradients="zero")
    return [*results, *(tf.cast(tf.convert_to_tensor(gradient), tf.float32) for gradient in gradients)]
