"""The native LSTM and GRU against Keras's own."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from native_support import assert_equal_to_rounding, every_instruction_set, kernels  # noqa: F401
from simulated_gpu import simulated_gpu
from support import assert_all_close, assert_identical, fit, plan, started, trained, weights_of
from tapetrain import keras_compat
from tapetrain.base.errors import JobError
from tapetrain.kernels import library
from tapetrain.kernels.fused_layers import fused
from tapetrain.program.network import operations
from tapetrain.serving.export import loaded_for_serving

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
KINDS = [layers.LSTM, layers.GRU]
SEQUENCES = {"X": np.random.default_rng(0).normal(size=(8, 3, 2)), "y": np.arange(8) % 2}


class Case:
    """A layer with random weights, inputs and first states."""

    def __init__(self, layer, shape, masked=False, scale=1.0):
        random, self.layer = np.random.default_rng(0), layer
        self.x = tf.constant(scale * random.normal(size=shape), tf.float32)
        self.mask = tf.constant(random.random(shape[:2]) < random.random((shape[0], 1))) if masked else None
        layer.build(shape)
        inner = [part for part in keras_compat.all_layers(layer) if isinstance(part, layers.RNN)]
        sizes = [size for part in inner for size in part.state_size]
        self.state = [tf.constant(random.normal(size=(shape[0], size)), tf.float32) for size in sizes]
        for weight in layer.trainable_variables:
            weight.assign(random.normal(size=weight.shape) / np.sqrt(max(weight.shape[0], 4)))
        self.start = [variable.numpy() for variable in layer.variables]

    def by_keras(self):
        """The outputs, and the gradients of the inputs, the first states and the weights."""
        for variable, value in zip(self.layer.variables, self.start, strict=True):
            variable.assign(value)
        with tf.GradientTape() as tape:
            tape.watch([self.x, self.state])
            outputs = keras.tree.flatten(self.layer(self.x, initial_state=self.state, mask=self.mask, training=True))
            loss = sum(tf.reduce_sum(tf.sin(output + 1)) for output in outputs)
        gradients = tape.gradient(loss, [self.x, *self.state, *self.layer.trainable_variables])
        return [*outputs, *map(tf.convert_to_tensor, gradients)]

    def natively(self):
        with fused(keras_compat.all_layers(self.layer)):
            assert any("inner_loop" in vars(part) for part in keras_compat.all_layers(self.layer))
            return self.by_keras()


@settings(max_examples=25)
@given(
    st.tuples(st.integers(1, 20), st.integers(1, 5), st.integers(1, 40)),
    st.integers(1, 50),
    st.booleans(),
    st.fixed_dictionaries(
        dict.fromkeys(("return_sequences", "go_backwards", "use_bias", "zero_output_for_mask"), st.booleans())
    ),
)
@pytest.mark.parametrize("kind", KINDS)
def test_any_size_mask_and_direction_equal_keras(kernels, kind, shape, units, masked, options):
    case = Case(kind(units, return_state=True, **options), shape, masked)
    expected = case.by_keras()
    for _ in every_instruction_set(kernels):
        assert_equal_to_rounding(case.natively(), expected)


@pytest.mark.parametrize(("shape", "units"), [((19, 3, 150), 140), ((9, 40, 2), 16)])
@pytest.mark.parametrize("kind", KINDS)
def test_wide_and_long_layers_equal_keras(kernels, kind, shape, units):
    case = Case(kind(units, return_sequences=True), shape)
    expected = case.by_keras()
    for _ in every_instruction_set(kernels):
        assert_equal_to_rounding(case.natively(), expected)


@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_traced_bidirectional_layer_with_dropout_equals_keras(kind, return_sequences):
    case = Case(layers.Bidirectional(kind(4, dropout=0.3, return_sequences=return_sequences)), (6, 5, 3), masked=True)
    graph = tf.function(case.natively, autograph=False).get_concrete_function()
    found = operations(graph.graph.as_graph_def())
    assert "TapetrainRecurrentGradient" in found and "While" not in found
    assert_all_close(graph(), case.by_keras())
    assert not any("inner_loop" in vars(inner) for inner in keras_compat.all_layers(case.layer))


@pytest.mark.parametrize("scale", [1e-6, 10, 1e4, 1e30])
@pytest.mark.parametrize("kind", KINDS)
def test_small_and_large_activations_equal_keras(kernels, kind, scale):
    case = Case(kind(5, return_sequences=True), (4, 3, 1), scale=scale)
    expected = case.by_keras()
    for _ in every_instruction_set(kernels):
        assert_equal_to_rounding(case.natively(), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_what_is_not_finite_reaches_the_gradients_and_no_other_example(kernels, kind, value):
    case = Case(kind(5, return_sequences=True), (4, 3, 2))
    case.x = tf.tensor_scatter_nd_update(case.x, [[2, 1, 0]], [value])
    expected = case.by_keras()
    for _ in every_instruction_set(kernels):
        found = case.natively()
        assert_all_close(found[:1], expected[:1])
        assert np.isnan(found[0][2, 1:]).all() == np.isnan(value)
        assert np.isnan(found[-3]).any()


@pytest.mark.parametrize("kind", KINDS)
def test_the_number_of_threads_changes_no_bit(kernels, kind):
    case = Case(kind(32, return_sequences=True), (45, 100, 16), masked=True)
    kernels.threads.value = 1
    expected = case.natively()
    for kernels.threads.value in (2, 3, 8):
        assert_identical(case.natively(), expected)


def test_calls_at_the_same_time_share_the_threads(kernels):
    """Gradients that fade to nothing also show whether all threads treat tiny numbers alike."""
    random = np.random.default_rng(0)
    weights = [random.normal(size=shape).astype(np.float32) / 4 for shape in ((8, 64), (16, 64), (64,))]
    state, mask = tf.zeros([40, 16]), tf.ones([40, 300], bool)

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            last = kernels.operations.tapetrain_recurrent(x, mask, *weights, state, state, False).last_hidden
        return tape.gradient(last, x)

    inputs = [tf.constant(random.normal(size=(40, 300, 8)), tf.float32) for _ in range(12)]
    kernels.threads.value = 1
    expected = list(map(gradient, inputs))
    kernels.threads.value = 4
    with ThreadPoolExecutor(3) as pool:
        assert_identical(list(pool.map(gradient, inputs)), expected)


@pytest.mark.parametrize(("kind", "return_sequences"), [(layers.LSTM, False), (layers.GRU, True)])
def test_a_gradient_penalty_equals_keras(kind, return_sequences):
    case = Case(kind(3, return_sequences=return_sequences), (4, 3, 2), masked=True)

    def of_penalty(run):
        with tf.GradientTape() as tape:
            penalty = tf.reduce_sum(run()[1] ** 2)
        return tape.gradient(penalty, case.layer.trainable_variables)

    assert_all_close(tf.function(lambda: of_penalty(case.natively), autograph=False)(), of_penalty(case.by_keras))


def test_the_weights_gradients_are_the_same_where_the_inputs_need_none():
    case = Case(layers.LSTM(3), (4, 3, 2))

    def of_weights(fusable):
        with fused(fusable), tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.reduce_sum(case.layer(case.x) ** 2)
            gradients = inner.gradient(loss, case.layer.trainable_variables)
            size = tf.linalg.global_norm(gradients)
        return gradients + outer.gradient(size, case.layer.trainable_variables)

    assert_all_close(of_weights([case.layer]), of_weights([]))


def test_shapes_that_do_not_fit_are_an_error(kernels):
    weights, state = (tf.zeros([2, 12]), tf.zeros([3, 12]), tf.zeros([12])), tf.zeros([4, 3])
    for sequences in (tf.zeros([4, 5, 7]), tf.zeros([4, 5]), tf.zeros([9, 5, 2])):
        with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit"):
            kernels.operations.tapetrain_recurrent(sequences, tf.ones([4, 5], bool), *weights, state, state, True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"activation": "relu"}, "activation"),
        ({"recurrent_dropout": 0.1}, "recurrent_dropout"),
        ({"reset_after": False}, "reset_after=False"),
        ({"dtype": "mixed_bfloat16"}, "precision"),
        ({"units": 513}, "size"),
        ({"units": 200}, "short sequences"),
    ],
)
def test_other_layers_are_left_to_keras_and_the_plan_says_why(options, reason):
    layer = layers.GRU(**{"units": 2, "name": "mine", "recurrent_initializer": "zeros", **options})
    layer.build((None, 3, 2))
    with fused([layer]):
        assert "inner_loop" not in vars(layer)
    run = started(keras.Sequential([keras.Input((3, 2)), layer, layers.Dense(1)]), {"X": X.mT[..., :2], "y": [0.5, 2]})
    assert plan(run)["recurrent"] == f"'mine' on standard operations, for its {reason}"


class DoublingCell(layers.GRUCell):
    def call(self, inputs, states, training=False):
        return super().call(2 * inputs, states, training)


def with_own_cell():
    layer = layers.GRU(3)
    layer.cell = DoublingCell(3)
    return layer


X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
PADDED = np.array([[1, 1, 1, 0], [1, 0, 0, 0]], bool)
UNUSUAL = {
    "integers": (lambda: layers.LSTM(3), np.int32(3 * X), None),
    "in a 16-bit wrapper": (lambda: layers.TimeDistributed(layers.GRU(3), dtype="mixed_bfloat16"), X[:, None], None),
    "unrolled": (lambda: layers.Bidirectional(layers.LSTM(3, unroll=True, return_sequences=True)), X, PADDED),
    "dropout of 1": (lambda: layers.GRU(3, dropout=1.0), X, None),
    "a mask for each unit": (lambda: layers.LSTM(3), X, X > 0),
    "own cell": (with_own_cell, X, None),
    "stateful": (lambda: layers.LSTM(3, stateful=True), X, PADDED),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_layers_and_inputs_train_on_what_keras_computes(name):
    build, x, mask = UNUSUAL[name]

    def after_two_calls(native):
        keras.utils.set_random_seed(0)
        layer, options = build(), {} if mask is None else {"mask": tf.constant(mask)}
        with fused(keras_compat.all_layers(layer) if native else []):
            return [tf.cast(layer(tf.constant(x), training=True, **options), tf.float32) for _ in range(2)]

    assert_all_close(after_two_calls(native=True), after_two_calls(native=False))


def test_a_gpu_keeps_cudnn():
    layer = layers.LSTM(2)
    with simulated_gpu(), fused([layer]):
        assert "inner_loop" not in vars(layer)


def uses_kernel(run):
    return "TapetrainRecurrentGradient" in operations(run.trainer.runner.training.loop.graph.as_graph_def())


def test_a_job_without_the_library_says_so_and_trains_the_same_model(monkeypatch):
    settings = {"model_units": 3, "batch_size": 4, "optimizer": "sgd"}
    native = trained("lstm", SEQUENCES, **settings)
    monkeypatch.setattr(library, "load", lambda: None)
    standard = trained("lstm", SEQUENCES, **settings)
    assert uses_kernel(native) and not uses_kernel(standard)
    assert "the native kernel is not built" in plan(standard)["recurrent"]
    assert_all_close(weights_of(native), weights_of(standard))


class InOwnFunction(layers.Layer):
    def __init__(self):
        super().__init__()
        self.inner = layers.GRU(2)
        self.inner.build((None, 3, 2))
        self.run = tf.function(self.inner, input_signature=[tf.TensorSpec((None, 3, 2))])

    def call(self, x):
        return self.run(x)


def test_the_export_holds_standard_operations_only(capsys):
    def build():
        first = layers.GRU(2, return_sequences=True)
        return keras.Sequential([keras.Input((3, 2)), first, InOwnFunction(), layers.Dense(1)])

    fit(build, SEQUENCES)
    assert "the native kernel, with" in capsys.readouterr().out
    with open("out/model/000000001/saved_model.pb", "rb") as file:
        assert b"Tapetrain" not in file.read()


def test_an_export_that_holds_a_native_operation_is_refused():
    layer, archive = layers.GRU(2), keras.export.ExportArchive()
    layer.build(X.shape)
    archive.track(layer)
    with fused([layer]):
        archive.add_endpoint("serve", lambda x: layer(x), [tf.TensorSpec(X.shape, name="x")])
        archive.write_out("native", verbose=False)
    with pytest.raises(JobError, match="TapetrainRecurrent, which TensorFlow Serving does not have"):
        loaded_for_serving(Path("native")).__enter__()
