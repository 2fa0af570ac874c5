"""The arithmetic of LSTM and GRU cells in one layout, and what any faster loop over time needs around it.

Both cells have four slots of `units` values each, which hold `inputs @ kernel + hidden @ recurrent_kernel + bias`.
An LSTM's slots are its four gates. A GRU's are its candidate's input part, its two gates, and its candidate's
recurrent part. So a GRU's kernel feeds the first three slots, and its recurrent kernel the last three.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tapetrain import keras_compat
from tapetrain.base.runtime import keras, tf
from tapetrain.kernels import masked_steps

_CELLS = {keras.layers.LSTM: keras.layers.LSTMCell, keras.layers.GRU: keras.layers.GRUCell}


class Sequences(NamedTuple):
    """What a loop over time is given. The batch comes first, and the steps are in running order."""

    inputs: tf.Tensor
    real: tf.Tensor  # False at masked steps.
    kernel: tf.Tensor
    recurrent_kernel: tf.Tensor
    bias: tf.Tensor
    hidden: tf.Tensor
    carry: tf.Tensor  # A GRU has none, and passes this one through.

    @property
    def is_gru(self) -> bool:
        return self.recurrent_kernel.shape[1] == 3 * self.recurrent_kernel.shape[0]

    def kernels_for_all_slots(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The kernel and the recurrent kernel, with zeros for the slot that a GRU's do not feed."""
        if not self.is_gru:
            return self.kernel, self.recurrent_kernel
        units = self.recurrent_kernel.shape[0]
        return tf.pad(self.kernel, [[0, 0], [0, units]]), tf.pad(self.recurrent_kernel, [[0, 0], [units, 0]])


# Gives the hidden state after each step, the last hidden state and the last carry. The flag asks for the first.
Loop = Callable[[Sequences, bool], tuple[tf.Tensor, tf.Tensor, tf.Tensor]]


def lstms_and_grus(layers: Iterable[keras.Layer]) -> list[keras.layers.RNN]:
    return [layer for layer in layers if isinstance(layer, keras.layers.LSTM | keras.layers.GRU)]


def obstacle(layer: keras.layers.LSTM | keras.layers.GRU) -> str | None:
    """Name what makes a layer compute anything other than `next_state`. None if nothing does."""
    cell, activations = layer.cell, keras.activations
    if type(cell) is not _CELLS.get(type(layer)):
        return "own class"
    obstacles = {
        "activation": cell.activation is not activations.tanh or cell.recurrent_activation is not activations.sigmoid,
        "recurrent_dropout": cell.recurrent_dropout,
        "dropout with implementation=1": cell.dropout and cell.implementation == 1,
        "dropout of 1": cell.dropout >= 1,  # Keras then drops nothing.
        # Keras then zeroes the outputs by a mask that it has not reversed, and so does the export.
        "unroll with go_backwards": layer.unroll and layer.go_backwards and layer.zero_output_for_mask,
        "reset_after=False": not getattr(cell, "reset_after", True),
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def next_state(is_gru: bool, slots: tf.Tensor, real: tf.Tensor, state: list[tf.Tensor]) -> list[tf.Tensor]:
    """The hidden state and the carry after one step. A masked step leaves both as they were."""
    hidden, carry = state
    a, b, c, d = tf.split(slots, 4, axis=-1)
    if is_gru:
        kept = tf.sigmoid(b)
        hidden = kept * hidden + (1 - kept) * tf.tanh(a + tf.sigmoid(c) * d)
    else:
        carry = tf.sigmoid(b) * carry + tf.sigmoid(a) * tf.tanh(c)
        hidden = tf.sigmoid(d) * tf.tanh(carry)
    pairs = zip((hidden, carry), state, strict=True)
    return [tf.ensure_shape(tf.where(real[:, None], new, old), old.shape) for new, old in pairs]


def time_loop(
    loop: Loop,
    layer: keras.layers.RNN,
    stock: Callable,
    sequences: tf.Tensor,
    initial_state: list[tf.Tensor],
    mask: Any,
    training: bool = False,
) -> masked_steps.LoopResult:
    """Stand in for the layer's inner_loop: apply its dropout, direction and mask, and let `loop` run the steps."""
    mask = keras.tree.flatten(mask)[0]
    if mask is not None and tuple(mask.shape[2:]) not in ((), (1,)):  # It masks each unit on its own.
        return stock(sequences, initial_state, mask, training)
    sequences = tf.cast(sequences, layer.cell.compute_dtype)  # As the cell would. The layer lets integers through.
    if training and layer.cell.dropout:
        sequences *= layer.cell.get_dropout_mask(sequences[:, 0])[:, None]
    sequences, mask = masked_steps.in_running_order(layer, sequences, mask)
    rows, steps = keras.ops.shape(sequences)[:2]
    units = layer.cell.units
    real = tf.broadcast_to(True if mask is None else mask, [rows, steps])
    hidden, carry = (tf.broadcast_to(initial_state[index], [rows, units]) for index in (0, -1))
    with keras_compat.in_own_precision(layer.cell):
        weights = _weights(layer.cell)
    outputs, *states = loop(Sequences(sequences, real, *weights, hidden, carry), layer.return_sequences)
    states = [tf.ensure_shape(state, [sequences.shape[0], units]) for state in states[: len(initial_state)]]
    if layer.return_sequences:
        outputs = tf.ensure_shape(outputs, [*sequences.shape[:2], units])
    else:
        outputs = states[0][:, None]
        if mask is not None:  # As the mask of a single step.
            mask = mask[:, -1:] if layer.zero_output_for_mask else tf.reduce_any(mask, axis=1, keepdims=True)
    if mask is None:
        return states[0], outputs, states
    outputs = masked_steps.as_outputs(layer, outputs, mask)
    return outputs[:, -1], outputs, states


def _weights(cell: keras.Layer) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The kernel, the recurrent kernel and the bias, in the order of the slots."""
    kernel, recurrent_kernel, units = *map(tf.convert_to_tensor, (cell.kernel, cell.recurrent_kernel)), cell.units
    bias = tf.convert_to_tensor(cell.bias) if cell.use_bias else tf.zeros([4 * units], kernel.dtype)
    if isinstance(cell, keras.layers.GRUCell):
        kernel = tf.roll(kernel, units, axis=1)
        if cell.use_bias:
            of_input, of_state = tf.unstack(bias)
            bias = tf.pad(tf.roll(of_input, units, axis=0), [[0, units]]) + tf.pad(of_state, [[units, 0]])
    return kernel, recurrent_kernel, bias
