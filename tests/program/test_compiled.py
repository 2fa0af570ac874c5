"""Models as people write them for `compile` and `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import reference
from support import assert_all_close, started, table, trained, weights_of
from tapetrain import InputError


def functional(top):
    x = keras.Input((5,))
    return keras.Model(x, top(x))


def dense(x, units=1, activation=None):
    return layers.Dense(units, activation)(x)


class InAFunction(keras.Model):
    def __init__(self):
        super().__init__()
        self.last = layers.Dense(1, "sigmoid")
        self.last.build((None, 5))

    @tf.function
    def call(self, x):
        return self.last(x)


ENDINGS = {
    "a gate on logits": (lambda: functional(lambda x: dense(x, 1, "sigmoid") * dense(x)), None),
    "attention": (lambda: functional(lambda x: keras.ops.sum(dense(x, 5, "softmax") * x, -1, keepdims=True)), None),
    "a scaled sigmoid": (lambda: functional(lambda x: dense(x, 1, "sigmoid") * 5), None),
    "an ensemble": (
        lambda: functional(lambda x: layers.Average()([dense(x, 1, "sigmoid") for _ in range(3)])),
        "sigmoid",
    ),
    "a reshaped sigmoid": (lambda: functional(lambda x: keras.ops.squeeze(dense(x, 1, "sigmoid"), -1)), "sigmoid"),
    "a tf.function": (InAFunction, "sigmoid"),
    "a softmax by hand": (
        lambda: functional(lambda x: (e := dense(x, 2, "exponential")) / keras.ops.sum(e, -1, True)),
        "softmax",
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_probabilities_are_told_from_logits(ending):
    build, expected = ENDINGS[ending]
    assert started(build, table()).served.network.activations["y"] == expected


def compiled(top, *arguments, **options):
    def build():
        model = functional(top)
        model.compile(*arguments, **options)
        return model

    return build


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 / 2 ** tf.cast(step, tf.float32)


def smoothed(labels, probabilities):
    return -tf.math.log(probabilities[:, 0]) * (0.1 * tf.reshape(labels, [-1]) + 1)


X, TWO, THREE = table()["X"], table()["y"], table(classes=3)["y"]
AS_UNDER_FIT = {
    "a softmax with binary cross-entropy": (
        lambda: compiled(lambda x: dense(x, 2, "softmax"), "sgd", "binary_crossentropy"),
        np.eye(2)[TWO],
    ),
    "a loss that computes with labels": (lambda: compiled(lambda x: dense(x, 3, "softmax"), "sgd", smoothed), THREE),
    "a schedule with no config": (lambda: compiled(dense, keras.optimizers.SGD(Halving()), "mse"), 2 * X[:, 0]),
    "a rate from a function": (
        lambda: compiled(dense, keras.optimizers.SGD(lambda: 0.05), "mse", metrics=["accuracy"]),
        2 * X[:, 0],
    ),
}


@pytest.mark.parametrize("case", AS_UNDER_FIT)
def test_the_update_equals_fit(case):
    make, y = AS_UNDER_FIT[case]
    run, model = (
        trained(make(), {"X": X, "y": y}, batch_size=8, micro_batch_size=3, shuffle=False),
        reference.built(make()),
    )
    model.fit(X, y, 8, shuffle=False, verbose=0)
    assert_all_close(weights_of(run), model.get_weights())


def two_by_key(x):
    return {"z": dense(x), "a": dense(x)}


def test_a_list_of_losses_follows_a_dicts_sorted_keys_as_in_keras():
    build, labels = compiled(two_by_key, "sgd", ["mae", "mse"], [1, 9]), {"z": 2 * X[:, :1], "a": -X[:, 1:2]}
    run = trained(build, {"X": X, **labels}, label_keys="z,a")
    expected = reference.built(build).evaluate(X, labels, 40, verbose=0, return_dict=True)["loss"]
    assert run.trainer.state.history[0]["loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(InputError, match="compiled with loss for 'zz'"):
        started(compiled(two_by_key, "sgd", {"zz": "mae", "a": "mse"}), label_keys="z,a")


class Within(keras.metrics.Mean):
    def __init__(self, tolerance):
        super().__init__(name="within")
        self.tolerance = tolerance

    def update_state(self, labels, values, sample_weight=None):
        super().update_state(abs(labels - values) < self.tolerance)


def test_a_users_metrics_keep_their_names_and_equal_evaluate():
    chosen = [keras.metrics.SparseTopKCategoricalAccuracy(k, name=f"top_{k}") for k in (1, 2)]
    chosen += [keras.metrics.MeanIoU(3, sparse_y_pred=False, name="iou"), keras.metrics.SparseCategoricalAccuracy()]
    model = compiled(lambda x: dense(x, 3, "softmax"), "sgd", "sparse_categorical_crossentropy", metrics=chosen)()
    record = trained(model, {"X": X, "y": THREE}, validation={"X": -X, "y": THREE}).trainer.state.history[0]
    expected = model.evaluate(-X, THREE, verbose=0, return_dict=True)
    assert {name: record[f"val_{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_direction_of_a_users_metric_is_read_from_its_name_or_asked_for():
    def rmse(labels, values):
        return tf.sqrt(tf.reduce_mean((labels - values) ** 2))

    build = compiled(dense, "sgd", "mse", metrics=[rmse, Within(0.5)])
    assert not started(build, table(classes=None), monitor="rmse").trainer.best.higher_is_better
    with pytest.raises(InputError, match="does not say which way is better"):
        started(build, table(classes=None), monitor="within")


def test_a_train_step_that_fails_is_refused_with_its_line():
    class OwnStep(keras.Sequential):
        def train_step(self, data):
            raise NotImplementedError

    model = OwnStep([keras.Input((5,)), layers.Dense(1)])
    model.compile("sgd", lambda labels, values: tf.reduce_sum(abs(labels - values)))
    with pytest.raises(InputError, match=r"train_step cannot run on a batch: NotImplementedError \(at .*, line"):
        started(model, table(classes=None))


def test_a_token_past_the_end_of_a_nested_embedding_is_an_error():
    def build():
        inner = keras.Sequential([layers.Embedding(10, 2), layers.Flatten(), layers.Dense(1, "sigmoid")])
        return functional(inner)

    x = np.ones((200, 5))
    x[150, 0] = 500
    with pytest.raises(InputError, match=r"failed on a batch: .*500 is not in \[0, 10\)"):
        trained(build, {"X": x, "y": np.arange(200) % 2}, batch_size=2)


def test_a_changed_loss_is_another_run_and_odd_layer_configs_are_no_obstacle():
    class Odd(layers.Layer):
        def get_config(self):
            return {"kernel_regularizer": "l2", "table": np.ones(3)}

        def call(self, x):
            return x

    def huber(delta):
        return compiled(lambda x: dense(Odd()(x)), "sgd", keras.losses.Huber(delta))

    trained(huber(1.0), table(classes=None), checkpoints="c")
    with pytest.raises(InputError, match=r"delta of the loss of y was 1\.0 and is 0\.01"):
        started(huber(0.01), checkpoints="c")
