"""Run Keras's LSTM and GRU layers through the kernel in recurrent.h, on the layers' own weights.

Keras runs a loop of small operations for each time step; the kernel does a whole sequence in one.
"""

import math
from functools import partial

from tapetrain import keras_compat
from tapetrain.base.runtime import keras, tf
from tapetrain.kernels import library, recurrent_cell
from tapetrain.kernels.gradients import second_gradients, shaped_like
from tapetrain.kernels.recurrent_cell import Sequences

_MOST_UNITS = 512  # Beyond that, Keras's large matrix products are the faster.
_UNITS_A_STEP_REPAYS = 64  # Each call rearranges the weights, which short sequences do not repay.


def obstacle(layer: keras.layers.LSTM | keras.layers.GRU) -> str | None:
    """Name what keeps a layer from running on the kernel. None if nothing does."""
    cell = layer.cell
    obstacles = {
        "precision": cell.compute_dtype != "float32",
        "size": cell.units > _MOST_UNITS,
        "short sequences": _steps_of(layer) * _UNITS_A_STEP_REPAYS < cell.units,
    }
    return recurrent_cell.obstacle(layer) or next((name for name, applies in obstacles.items() if applies), None)


def _steps_of(layer: keras.layers.RNN) -> float:
    built = layer.get_build_config() or {}
    shape = built.get("input_shape") or built.get("shapes_dict", {}).get("sequences_shape")
    return (shape and shape[1]) or math.inf


def run(given: Sequences, return_sequences: bool) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A `recurrent_cell.Loop`."""
    return library.operations().tapetrain_recurrent(*given, return_sequences)[:3]


@tf.RegisterGradient("TapetrainRecurrent")
def _gradient(operation: tf.Operation, *of_results: tf.Tensor | None) -> list[tf.Tensor | None]:
    inputs, results = operation.inputs[:7], operation.outputs
    given = [tf.zeros_like(results[index]) if of_results[index] is None else of_results[index] for index in range(3)]
    wanted = keras_compat.needs_gradient(operation, 0)
    found = library.operations().tapetrain_recurrent_gradient(*inputs, results[3], *given, wanted)
    of_sequences = tf.ensure_shape(found[0], inputs[0].shape) if wanted else None
    return [of_sequences, None, *shaped_like(found[1:], inputs[2:]), None]


@tf.RegisterGradient("TapetrainRecurrentGradient")
def _second_gradient(operation: tf.Operation, *of_gradients: tf.Tensor | None) -> list[tf.Tensor | None]:
    sequences, mask, *others, _, of_outputs, of_hidden, of_carry, _ = operation.inputs
    (of_sequences, *of_others), (of_given, *of_states) = second_gradients(
        partial(_in_standard_operations, mask),
        [sequences, *others],
        [_filled_up(of_outputs, sequences), of_hidden, of_carry],
        [None if of_gradients[0] is None else _filled_up(of_gradients[0], sequences), *of_gradients[1:]],
    )
    return [of_sequences, None, *of_others, None, of_given[:, : tf.shape(of_outputs)[1]], *of_states, None]


def _filled_up(values: tf.Tensor, sequences: tf.Tensor) -> tf.Tensor:
    """Pad to the sequences' length with zeros. The kernel returns no steps for a result that is not wanted."""
    return tf.pad(values, [[0, 0], [0, tf.shape(sequences)[1] - tf.shape(values)[1]], [0, 0]])


def _in_standard_operations(mask: tf.Tensor, sequences: tf.Tensor, *weights_and_states: tf.Tensor) -> list[tf.Tensor]:
    given = Sequences(sequences, mask, *weights_and_states)
    kernel, recurrent_kernel = given.kernels_for_all_slots()

    def step(state: list[tf.Tensor], entries: tuple[tf.Tensor, tf.Tensor]) -> list[tf.Tensor]:
        inputs, real = entries
        slots = inputs @ kernel + state[0] @ recurrent_kernel + given.bias
        return recurrent_cell.next_state(given.is_gru, slots, real, state)

    by_step = tf.transpose(sequences, [1, 0, 2]), tf.transpose(mask)
    hidden, carry = tf.scan(step, by_step, [given.hidden, given.carry])
    return [tf.transpose(hidden, [1, 0, 2]), hidden[-1], carry[-1]]
