"""What xla=auto compiles, and what compiling must leave as it is."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from support import assert_identical, started, trained, weights_of
from tapetrain.kernels.fused_layers import for_xla

pytestmark = pytest.mark.usefixtures("cpu_plan")


def sequences(count=201):
    x = np.random.default_rng(0).normal(size=(count, 4, 3)).astype(np.float32)
    return {"X": x, "y": x[:, 0, 0] > 0}


def around(middle):
    def build():
        x = keras.Input((4, 3))
        return keras.Model(x, layers.Dense(1, "sigmoid")(layers.Flatten()(middle(layers.Dense(8)(x)))))

    return build


@pytest.mark.parametrize(
    ("middle", "count", "compiled"),
    [
        (lambda x: layers.Dropout(0.5)(x), 201, True),
        (lambda x: layers.Dropout(0.5)(x), 21, False),
        (lambda x: layers.MaxPooling1D()(x), 201, False),
        (lambda x: layers.MultiHeadAttention(1, 2)(x, x), 201, False),
    ],
)
def test_the_choice_follows_the_layers_and_the_length_of_an_epoch(middle, count, compiled):
    run = started(around(middle), sequences(count), batch_size=2, validation_split=0, epochs=1000)
    assert run.trainer.runner.training.xla == compiled


@pytest.mark.usefixtures("equal_bits")
def test_more_epochs_resume_a_compiled_run_with_dropout_and_a_short_batch_exactly():
    build, job = around(lambda x: layers.Dropout(0.5)(x)), {"batch_size": 2, "validation_split": 0}
    trained(build, sequences(), checkpoints="c", **job)
    resumed, unbroken = (trained(build, sequences(), checkpoints=folder, epochs=2, **job) for folder in "cd")
    assert resumed.trainer.runner.training.xla and resumed.resumed_from_step == 101
    assert_identical(weights_of(resumed), weights_of(unbroken))


def test_a_compiled_dropout_draws_independent_masks_at_its_rate():
    layer = layers.Dropout(0.25, seed=1)
    with for_xla([layer]):
        kept = tf.function(lambda: layer(tf.ones((200, 500)), training=True) > 0, jit_compile=True)
        first, second = kept().numpy(), kept().numpy()
    assert first.mean() == pytest.approx(0.75, abs=0.01)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert (first & other).mean() == pytest.approx(0.75**2, abs=0.01)
