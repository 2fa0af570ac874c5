"""The written-out loop under XLA, against Keras's own loop."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tapetrain import keras_compat
from tapetrain.kernels import cudnn, recurrent_loop
from tapetrain.kernels.fused_layers import recurrent_for_xla

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

BOTH = {"return_sequences": True, "return_state": True}
# The layer, its number of states, its steps, and whether the trace knows their number.
CASES = {
    "lstm": (lambda: layers.LSTM(4, **BOTH), 2, 11, True),
    "lstm, last output, no bias, one step": (lambda: layers.LSTM(4, use_bias=False), 2, 1, True),
    "gru, backwards, any length": (lambda: layers.GRU(4, go_backwards=True, **BOTH), 1, 7, False),
    "gru, last output, zeros": (lambda: layers.GRU(4, zero_output_for_mask=True), 1, 6, True),
    "bidirectional": (lambda: layers.Bidirectional(layers.LSTM(4, **BOTH)), 4, 5, True),
    "dropout": (lambda: layers.GRU(4, dropout=0.4, return_sequences=True), 1, 5, True),
}


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    """Short sequences then take several turns, of which the last is filled up."""
    monkeypatch.setattr(recurrent_loop, "UNROLLED_STEPS", 3)


def both_ways(layer, states, steps, knows_steps=True, masked=True, penalty=False):
    """Outputs and gradients from the written-out loop, and from Keras's. Under XLA both draw the same dropout."""
    random = np.random.default_rng(0)
    x, *state = (random.normal(size=shape).astype(np.float32) for shape in [(6, steps, 3), *[(6, 4)] * states])
    mask = random.random((6, steps)) > np.array([0, 0.3, 0.3, 0.6, 0.6, 1])[:, None]
    layer.build(x.shape)
    for variable in layer.trainable_variables:
        variable.assign(random.normal(0, 0.5, variable.shape))
    start, weights = [variable.numpy() for variable in layer.variables], layer.trainable_variables

    def results(x, mask, state):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as tape:
                tape.watch([x, state])
                outputs = layer(x, initial_state=state, mask=mask if masked else None, training=True)
                outputs = [tf.cast(output, tf.float32) for output in keras.tree.flatten(outputs)]
                loss = sum(tf.reduce_sum(tf.sin(3 * output)) for output in outputs)
            gradients = tape.gradient(loss, [x, *state, *weights])
            squares = tf.reduce_sum(gradients[0] ** 2)
        return outer.gradient(squares, weights) if penalty else [*outputs, *gradients]

    def compiled(context, length):
        for variable, value in zip(layer.variables, start, strict=True):
            variable.assign(value)
        specs = tf.TensorSpec((6, length, 3)), tf.TensorSpec((6, length), tf.bool), [tf.TensorSpec((6, 4))] * states
        with context(keras_compat.all_layers(layer)):
            traced = tf.function(results, jit_compile=True, autograph=False).get_concrete_function(*specs)
        return traced(x, mask, state), "einsum" in str([op.name for op in traced.graph.get_operations()])

    (found, is_ours), (expected, also) = (
        compiled(recurrent_for_xla, steps if knows_steps else None),
        compiled(cudnn.switched_off, steps),
    )
    assert is_ours and not also
    return found, expected


def assert_agree(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("name", CASES)
def test_outputs_states_and_gradients_equal_those_of_keras(name):
    build, *options = CASES[name]
    assert_agree(*both_ways(build(), *options), 1e-5)


def test_with_no_mask():
    assert_agree(*both_ways(layers.LSTM(4, **BOTH), 2, 7, masked=False), 1e-5)


def test_a_gradient_penalty_has_the_right_gradient():
    assert_agree(*both_ways(layers.GRU(4), 1, 4, penalty=True), 1e-5)


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_in_16_bits(precision):
    assert_agree(*both_ways(layers.LSTM(4, dtype=precision, **BOTH), 2, 4), 0.06)
