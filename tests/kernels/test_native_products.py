"""The native convolutions, Dense layers, attention and LayerNormalization against Keras's own."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from keras import Input, Model, layers

from native_support import assert_equal_to_rounding, every_instruction_set, kernels, normal, results  # noqa: F401
from support import assert_identical
from tapetrain import keras_compat
from tapetrain.kernels.fused_layers import fused
from tapetrain.program.network import operations

SOME = settings(max_examples=25, phases=[Phase.generate])
WIDTHS = st.sampled_from([1, 3, 8, 16, 21, 40])


def assert_as_keras(kernels, layer, x, **arguments):
    expected = results(layer, x, native=False, **arguments)
    for _ in every_instruction_set(kernels):
        assert_equal_to_rounding(results(layer, x, native=True, **arguments), expected)


@SOME
@given(
    sizes=st.sampled_from([(1, 9), (3, 31), (2, 700), (2, 9, 11), (3, 8, 8), (1, 40, 37)]),
    channels=WIDTHS,
    filters=WIDTHS,
    taps=st.integers(1, 4),
    dilation=st.integers(1, 5),
    padding=st.sampled_from(["same", "valid", "causal"]),
    activation=st.sampled_from([None, "relu", "tanh"]),
    use_bias=st.booleans(),
)
def test_a_convolution_equals_keras(kernels, sizes, channels, filters, taps, dilation, padding, activation, use_bias):
    assume(padding != "causal" or len(sizes) == 2)
    assume(padding != "valid" or (taps - 1) * dilation < min(sizes[1:]))
    kind, taps = (layers.Conv1D, taps) if len(sizes) == 2 else (layers.Conv2D, (taps, 3 - taps % 2 * 2))
    assume(padding != "valid" or 2 * dilation < min(sizes[1:]))
    layer = kind(filters, taps, padding=padding, dilation_rate=dilation, activation=activation, use_bias=use_bias)
    assert_as_keras(kernels, layer, normal((*sizes, channels)), spread=0.1)


@SOME
@given(
    sizes=st.sampled_from([(5, 45), (1, 700), (7, 9, 11), (9, 8, 8), (1, 40, 37)]),
    channels=st.sampled_from([24, 37]),
    filters=st.sampled_from([5, 24, 50]),
    dilation=st.integers(1, 3),
    padding=st.sampled_from(["same", "valid"]),
    activation=st.sampled_from([None, "relu"]),
)
def test_three_taps_on_many_channels_equal_keras(kernels, sizes, channels, filters, dilation, padding, activation):
    """These sizes take Winograd's method."""
    kind = layers.Conv1D if len(sizes) == 2 else layers.Conv2D
    layer = kind(filters, 3, padding=padding, dilation_rate=dilation, activation=activation)
    assert_as_keras(kernels, layer, normal((*sizes, channels)), spread=0.1)


@pytest.mark.parametrize("step", [100, 101, 102, 103])
def test_later_steps_change_no_bit_of_a_causal_convolution(step):
    layer, x = layers.Conv1D(32, 3, padding="causal", dilation_rate=2), normal((2, 200, 32))
    changed = tf.concat([x[:, :step], 1e30 * x[:, step:]], 1)
    assert_identical(*(results(layer, it, native=True)[0][:, :step] for it in (x, changed)))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (layers.Dense(20, "relu"), (3, 100, 7)),
        (layers.Dense(9, "softmax", use_bias=False), (2, 3, 4, 33)),
        (layers.EinsumDense("abc,cde->abde", (None, 3, 5), bias_axes="de"), (2, 6, 7)),
        (layers.EinsumDense("abcd,cde->abe", (None, 10), bias_axes="e"), (2, 6, 3, 4)),
        (layers.EinsumDense("abc,cd->abd", (6, 10), bias_axes="bd"), (2, 6, 4)),
        (layers.EinsumDense("abc,bcd->abd", (6, 10)), (2, 6, 4)),
        (layers.LayerNormalization(), (300, 64)),
        (layers.LayerNormalization(scale=False, epsilon=0.1), (3, 5, 21)),
        (layers.LayerNormalization(axis=(1, 2), center=False), (3, 5, 21)),
    ],
)
def test_a_layer_for_each_step_equals_keras(kernels, layer, shape):
    assert_as_keras(kernels, layer, normal(shape, mean=1), spread=0.3)


def attention(steps, size, masking, dropout=0.0, scores=False, use_bias=True):
    x = Input((steps, 12))
    keys = x[:, : steps - 2] if masking == "other keys" else x
    real = np.random.default_rng(0).random((3, steps, steps)) < 0.6
    real[1, 2] = False
    options = {"causal": {"use_causal_mask": True}, "any": {"attention_mask": real}}.get(masking, {})
    if masking == "padding":
        options = {"value_mask": x[..., 0] > 0, "query_mask": x[..., 1] > -1, "use_causal_mask": True}
    layer = layers.MultiHeadAttention(3, size, value_dim=size + 1, dropout=dropout, use_bias=use_bias, seed=1)
    found = layer(x, keys, return_attention_scores=scores, **options)
    return Model(x, found[1] if scores else found)


@SOME
@given(
    st.sampled_from([5, 16, 70]),
    st.sampled_from([1, 4, 16, 20]),
    st.sampled_from([None, "causal", "any", "padding", "other keys"]),
    st.sampled_from([0.0, 0.3]),
)
def test_attention_equals_keras(kernels, steps, size, masking, dropout):
    assert_as_keras(kernels, attention(steps, size, masking, dropout), normal((3, steps, 12)), spread=0.3)


def test_attention_still_gives_its_scores(kernels):
    assert_as_keras(kernels, attention(5, 4, "any", scores=True), normal((3, 5, 12)), spread=0.3)


@pytest.mark.parametrize(("masking", "dropout"), [(None, 0.0), ("any", 0.0), ("any", 0.3)])
def test_a_gradient_penalty_goes_through_attention(kernels, masking, dropout):
    model = attention(5, 4, masking, dropout, use_bias=False)
    assert_as_keras(kernels, model, normal((3, 5, 12)), penalty=True, spread=0.3)


def network():
    x = Input((None, 12))
    hidden = layers.Conv1D(16, 3, padding="same", dilation_rate=2, activation="relu")(x)
    # The gradient of the keys' bias is 0, so a penalty would compare nothing but rounding errors there.
    hidden = layers.MultiHeadAttention(2, 8, use_bias=False)(hidden, hidden, use_causal_mask=True)
    hidden = layers.LayerNormalization()(hidden)
    return Model(x, layers.Dense(8)(hidden))


def test_a_gradient_penalty_goes_through_all_of_them(kernels):
    assert_as_keras(kernels, network(), normal((2, 9, 12)), penalty=True, spread=0.3)


def test_the_number_of_threads_changes_no_bit(kernels):
    model, x, found = network(), normal((24, 300, 12)), []
    for kernels.threads.value in (1, 3):
        found.append(results(model, x, native=True))
    assert_identical(*found)


def test_a_traced_step_uses_them_and_takes_an_empty_batch():
    model = network()

    @tf.function(input_signature=[tf.TensorSpec((None, None, 12))])
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x))
        return tape.gradient(loss, model.trainable_variables)

    with fused(keras_compat.all_layers(model)):
        used = operations(gradients.get_concrete_function().graph.as_graph_def())
    assert not used & {"Conv2D", "Einsum", "MatMul", "Softmax", "Rsqrt", "SpaceToBatchND"}
    assert not any(np.any(gradient) for gradient in gradients(tf.zeros((0, 5, 12))))
