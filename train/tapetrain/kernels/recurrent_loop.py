"""A loop over time for XLA that leaves as little as it can inside the loop, with its backward pass written out.

On a GPU a time step costs what its kernels take to launch. Here it has one product and the gates' arithmetic, each
way. All other products are done once for the whole sequence.
"""

import math
from collections.abc import Callable

from tapetrain.base.runtime import keras, tf
from tapetrain.kernels.recurrent_cell import Sequences, next_state

Tensors = list[tf.Tensor]
UNROLLED_STEPS = 10  # In each turn of the loop. More run a little faster, and take much longer to compile.


def run(given: Sequences, return_sequences: bool) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A `recurrent_cell.Loop`. XLA drops the outputs by itself where they are not wanted."""
    kernel, recurrent_kernel = given.kernels_for_all_slots()
    steps = keras.ops.shape(given.inputs)[1]
    unrolled = _unrolled_steps(given.inputs.shape[1])
    filling = [0, -steps % unrolled]  # Masked steps fill the last turn.
    inputs = tf.pad(tf.transpose(given.inputs, [1, 0, 2]), [filling, [0, 0], [0, 0]])
    real = tf.pad(tf.transpose(given.real), [filling, [0, 0]])
    from_inputs = tf.einsum("tbi,is->tbs", inputs, kernel) + given.bias
    recur = tf.custom_gradient(lambda *tensors: _recur(given.is_gru, unrolled, *tensors))
    outputs, hidden, carry = recur(from_inputs, real, recurrent_kernel, given.hidden, given.carry)
    return tf.transpose(outputs[:steps], [1, 0, 2]), hidden, carry


def _unrolled_steps(steps: int | None) -> int:
    """Spread a known number of steps evenly over the turns, so that few are wasted."""
    if not steps:
        return UNROLLED_STEPS
    turns = math.ceil(steps / UNROLLED_STEPS)
    return math.ceil(steps / turns)


def _recur(
    is_gru: bool, unrolled: int, from_inputs: tf.Tensor, real: tf.Tensor, recurrent_kernel: tf.Tensor, *first: tf.Tensor
) -> tuple[Tensors, Callable]:
    """Give every step's hidden state and the last state, with the function for their gradient. Time comes first."""

    def forward(state: Tensors, from_input: tf.Tensor, is_real: tf.Tensor) -> tuple[Tensors, Tensors]:
        state = next_state(is_gru, from_input + state[0] @ recurrent_kernel, is_real, state)
        return state, state

    def backward(
        of_state: Tensors, of_output: tf.Tensor, slots: tf.Tensor, is_real: tf.Tensor, *before: tf.Tensor
    ) -> tuple[Tensors, Tensors]:
        with tf.GradientTape() as tape:
            tape.watch([slots, *before])
            after = next_state(is_gru, slots, is_real, list(before))
        of_slots, of_hidden, of_carry = tape.gradient(after, [slots, *before], [of_state[0] + of_output, of_state[1]])
        return [of_hidden + tf.matmul(of_slots, recurrent_kernel, transpose_b=True), of_carry], [of_slots]

    last, states = _scan(forward, list(first), [from_inputs, real], list(first), unrolled)

    def gradient(of_outputs: tf.Tensor, *of_last: tf.Tensor) -> list[tf.Tensor | None]:
        before = [tf.concat([start[None], later[:-1]], 0) for start, later in zip(first, states, strict=True)]
        slots = from_inputs + tf.einsum("tbu,us->tbs", before[0], recurrent_kernel)  # Cheaper than keeping them.
        series = [tf.convert_to_tensor(of_outputs), slots, real, *before]
        of_last_state = [tf.convert_to_tensor(part) for part in of_last]
        of_first, (of_slots,) = _scan(backward, of_last_state, series, [slots[0]], unrolled, reverse=True)
        return [of_slots, None, tf.einsum("tbu,tbs->us", before[0], of_slots), *of_first]

    return [states[0], *last], gradient


def _scan(
    step: Callable[..., tuple[Tensors, Tensors]],
    state: Tensors,
    series: Tensors,
    like: Tensors,
    unrolled: int,
    reverse: bool = False,
) -> tuple[Tensors, Tensors]:
    """Call `step(state, *entries)` along the series. Give the last state, and its results, which are `like` these."""
    turns = keras.ops.shape(series[0])[0] // unrolled
    by_turn = [tf.reshape(values, [turns, unrolled, *keras.ops.shape(values)[1:]]) for values in series]
    order = range(unrolled)[:: -1 if reverse else 1]

    def turn(count: tf.Tensor, state: Tensors, written: list[tf.TensorArray]) -> tuple:
        index = turns - 1 - count if reverse else count
        entries = [tf.unstack(values[index], unrolled) for values in by_turn]
        shapes, results = [part.shape for part in state], {}
        for place in order:
            state, results[place] = step(state, *(values[place] for values in entries))
        stacked = [tf.stack(alike) for alike in zip(*(results[place] for place in range(unrolled)), strict=True)]
        written = [array.write(index, values) for array, values in zip(written, stacked, strict=True)]
        return count + 1, list(map(tf.ensure_shape, state, shapes)), written

    empty = [tf.TensorArray(it.dtype, turns, element_shape=(unrolled, *it.shape)) for it in like]
    _, state, written = tf.while_loop(
        lambda count, *_: count < turns, turn, (0, state, empty), maximum_iterations=turns
    )
    pairs = zip(written, like, strict=True)
    return state, [tf.reshape(array.stack(), [turns * unrolled, *keras.ops.shape(it)]) for array, it in pairs]
