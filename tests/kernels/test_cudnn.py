"""Recurrent layers through cuDNN against Keras's own loop: on a simulated GPU, and on a real one if there is one."""

from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from simulated_gpu import simulated_gpu, uses_cudnn
from support import assert_all_close, fit, serve, started, table, trained, weights_of
from tapetrain import InputError, keras_compat
from tapetrain.kernels import cudnn, masked_steps
from tapetrain.program.trials import trial
from tapetrain.serving import export

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0], [0, 1, 0, 0, 0]])
TOKENS = {"X": MASK * np.random.default_rng(0).integers(1, 9, MASK.shape), "y": np.arange(6) % 2}
BOTH = {"return_sequences": True, "return_state": True}
LAYERS = {
    "lstm, dropout": lambda: layers.LSTM(4, dropout=0.3, **BOTH),
    "gru, backwards": lambda: layers.GRU(4, go_backwards=True, **BOTH),
    "gru, last output, zeros": lambda: layers.GRU(4, zero_output_for_mask=True),
    "bidirectional": lambda: layers.Bidirectional(layers.LSTM(4, **BOTH)),
}


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "simulated":
        with simulated_gpu():
            yield
    else:
        tf.config.experimental.enable_tensor_float_32_execution(False)  # It rounds to three digits.
        yield
        tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.mark.parametrize("name", LAYERS)
def test_outputs_states_and_gradients_equal_the_own_loops(gpu, name):
    random, layer = np.random.default_rng(0), LAYERS[name]()
    x = tf.constant(random.normal(size=(6, 5, 3)), tf.float32)
    states = {"l": 2, "g": 1, "b": 4}[name[0]]
    state = [tf.constant(random.normal(size=(6, 4)), tf.float32) for _ in range(states)]
    layer.build(x.shape)
    for variable in layer.trainable_variables:
        variable.assign(random.normal(0, 0.5, variable.shape))
    start = [variable.numpy() for variable in layer.variables]

    def outputs_and_gradients():
        for variable, value in zip(layer.variables, start, strict=True):
            variable.assign(value)
        with tf.GradientTape() as tape:
            tape.watch([x, state])
            outputs = keras.tree.flatten(layer(x, initial_state=state, mask=tf.constant(MASK > 0), training=True))
            loss = sum(tf.reduce_sum(tf.sin(3 * output)) for output in outputs)
        return [*outputs, *map(tf.convert_to_tensor, tape.gradient(loss, [x, *state, *layer.trainable_variables]))]

    with cudnn.switched_off(keras_compat.all_layers(layer)):
        expected = outputs_and_gradients()
    with cudnn.with_any_mask():
        traced = tf.function(outputs_and_gradients, autograph=False).get_concrete_function()
    assert uses_cudnn(traced.graph)
    assert_all_close(traced(), expected, 1e-4)
    assert layers.LSTM.inner_loop.__module__.startswith("keras")


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu"},
        {"recurrent_dropout": 0.1},
        {"use_cudnn": False},
        {"unroll": True},
        {"reset_after": False},
        {"dtype": "mixed_bfloat16"},
    ],
)
def test_what_cudnn_cannot_run_is_left_to_keras(options):
    assert cudnn.suits(layers.GRU(2)) and not cudnn.suits(layers.GRU(2, **options))


def classifier(kind=layers.LSTM, **options):
    """Flatten drops the mask, so the outputs at masked steps count."""
    recurrent = kind(3, return_sequences=True, name="recurrent", **options)
    stack = [layers.Embedding(9, 2, mask_zero=True), recurrent, layers.Flatten(), layers.Dense(1, "sigmoid")]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *stack])


def test_a_job_trains_validates_and_serves_the_own_loops_function(gpu):
    model, own, (x, y) = classifier(), classifier(use_cudnn=False), TOKENS.values()
    own.set_weights(model.get_weights())
    seen = []
    watch = keras.callbacks.LambdaCallback(on_train_end=lambda _: seen.append(model.predict_on_batch(x)))
    job = {"optimizer": "sgd", "learning_rate": 1.0, "batch_size": 6, "micro_batch_size": 3, "callbacks": [watch]}
    final = fit(model, TOKENS, validation=TOKENS, test=TOKENS, allow_overlap=True, **job)["final"]

    def loss():
        return tf.reduce_mean(keras.losses.binary_crossentropy(y[:, None], own(x)))

    with tf.GradientTape() as tape:
        before = loss()
    for variable, gradient in zip(own.trainable_variables, tape.gradient(before, own.trainable_variables), strict=True):
        variable.assign_sub(tf.convert_to_tensor(gradient))
    assert_all_close(model.get_weights(), own.get_weights())
    assert_all_close([final["loss"], final["val_loss"], final["test_loss"]], [before, loss(), loss()])
    assert_all_close([*seen, serve(X=x)["y"]], [own(x)] * 2)


def test_the_built_in_lstm_and_the_trials_use_cudnn(gpu):
    run = started("lstm", {"X": np.zeros((4, 3, 2)), "y": np.arange(4) % 2}, model_units=2)
    assert uses_cudnn(run.trainer.runner.training.loop.graph)
    layer, x = layers.LSTM(2, return_sequences=True), tf.ones((1, 5, 1))
    with trial(layer, []):
        outputs = layer(x, mask=tf.constant(MASK[1:2] > 0))
    assert np.any(outputs[0, 1]) and np.array_equal(outputs[0, 4], outputs[0, 1])


def zeros_at_masked_steps(_, hidden, mask):
    return tf.where(mask[..., None], hidden, 0.0)


def no_gradient_for_the_inputs(sequences, mask, real_first=masked_steps.real_first):
    return tf.stop_gradient(real_first(sequences, mask))


@pytest.mark.parametrize("fault", [{"as_outputs": zeros_at_masked_steps}, {"real_first": no_gradient_for_the_inputs}])
def test_a_layer_that_cudnn_gets_wrong_trains_on_the_own_loop(fault, monkeypatch, capsys):
    job = {"optimizer": "sgd", "learning_rate": 1.0}
    expected = trained(lambda: classifier(layers.GRU, use_cudnn=False), TOKENS, **job)
    monkeypatch.setattr(masked_steps, *fault, *fault.values())
    with simulated_gpu():
        run = trained(lambda: classifier(layers.GRU), TOKENS, **job)
    assert "cuDNN computes the layer 'recurrent' wrongly" in capsys.readouterr().err
    assert not uses_cudnn(run.trainer.runner.training.loop.graph) and not uses_cudnn(run.served.network.infer.graph)
    assert_all_close(weights_of(run), weights_of(expected))


def test_rounding_passes_the_check_of_a_layer_and_its_state_stays(gpu):
    layer = layers.LSTM(8, return_sequences=True, stateful=True, dtype="mixed_float16")
    layer.build((2, None, 3))
    assert not cudnn.drop_where_wrong([layer]) and cudnn.suits(layer)
    assert not any(np.any(state.numpy()) for state in layer.states)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_in_bfloat16_a_layer_stays_off_cudnn_and_learns_as_in_float32(gpu, kind):
    def moves(precision):
        run = started(lambda: classifier(kind), TOKENS, optimizer="sgd", learning_rate=1.0, precision=precision)
        before = weights_of(run)
        run.train()
        assert uses_cudnn(run.trainer.runner.training.loop.graph) == (precision == "float32")
        return [after - start for after, start in zip(weights_of(run), before, strict=True)]

    for ours, theirs in zip(moves("mixed_bfloat16")[:3], moves("float32"), strict=False):
        assert np.linalg.norm(ours - theirs) < 0.1 * np.linalg.norm(theirs)


def test_a_gpus_rounding_does_not_excuse_an_export_that_is_a_little_off(gpu, monkeypatch):
    run, loaded = started(None, table()), export.loaded_for_serving

    @contextmanager
    def slightly_off(folder):
        with loaded(folder) as model:
            yield lambda inputs: {"y": model(inputs)["y"] + 0.002}

    monkeypatch.setattr(export, "loaded_for_serving", slightly_off)
    with pytest.raises(InputError, match=r"differs from the trained model's by up to 0\.002"):
        export.Exporter(run.served, {}, Path("model")).check()
