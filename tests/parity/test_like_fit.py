"""What a `fit` script does beside compiling a model: it works as there, or is refused with what to do."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import reference
import tapetrain
from parity.programs import AMOUNT, FLAG, X
from support import assert_all_close, command, fit, save, serve, started, trained, weights_of
from tapetrain import InputError
from tapetrain.settings import parse_settings

JOB = {"batch_size": 12, "shuffle": False}


def test_callbacks_get_a_val_loss_without_class_weights_also_from_a_model_that_is_not_compiled():
    seen, data = [], {"X": X, "y": FLAG}
    listener = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs["val_loss"]))
    run = trained("mlp", data, validation=data, allow_overlap=True, class_weight={1: 9}, callbacks=[listener])
    assert seen == [pytest.approx(float(np.mean(reference.cross_entropy(FLAG, run.trainer.model(X)))), rel=1e-5)]
    alone = trained("mlp", data, validation=data, allow_overlap=True, class_weight={1: 9})
    assert run.trainer.state.history[0]["val_loss"] == alone.trainer.state.history[0]["val_loss"] > seen[0]


def test_a_job_runs_each_file_once_also_if_another_imports_it():
    Path("shared_net.py").write_text(
        "import keras\nbuilt = []\n"
        "def build():\n    built.append(keras.Sequential([keras.layers.Dense(1)]))\n    return built[0]\n"
        "def same(example, rng):\n    assert built\n    return example\n"
    )
    Path("hooks.py").write_text("from shared_net import built\ndef make():\n    assert built\n    return []\n")
    job = {"augment": "shared_net.py:same", "callbacks": "hooks.py:make"}
    first, second = (started("shared_net.py:build", {"X": X, "y": AMOUNT}, **job) for _ in range(2))
    assert first.trainer.model is not second.trainer.model


@pytest.mark.parametrize(
    "change", [lambda model: model.compile("sgd", "mae"), lambda model: setattr(model.layers[0], "trainable", True)]
)
def test_a_callback_that_begins_a_second_phase_is_refused_and_the_first_is_kept(change):
    def build():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3, trainable=False), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def job(epochs):
        hook = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 1 and change(hook.model))
        return trained(build, {"X": X, "y": AMOUNT}, callbacks=[hook], checkpoints="c", epochs=epochs, **JOB)

    with pytest.raises(InputError, match=r"In epoch 2 a callback compiled .* Set epochs=1"):
        job(3)
    assert job(1).resumed_from_step == 3


def test_an_output_with_no_loss_is_served_and_renames_no_metric(capsys):
    x = keras.Input((4,))
    hidden = layers.Dense(5, "tanh", name="features")(x)
    model = keras.Model(x, [layers.Dense(1, name="price")(hidden), hidden])
    model.compile("sgd", ["mse", None])
    fit(model, {"X": X, "y": AMOUNT}, verbose=0)
    served = serve(X=X)
    assert_all_close([served["y"], served["features"]], model(X))
    assert command("evaluate", "out", "train.npz", "--json", "--allow-overlap") == 0
    assert "rmse" in json.loads(capsys.readouterr().out)


class TwoViews(keras.Model):
    def __init__(self, rows=None):
        super().__init__()
        self.tower, self.rows = keras.Sequential([keras.Input((4,)), layers.Dense(2)]), rows
        self.compile("sgd")

    def distance(self, views):
        left, right = views
        noise = tf.linspace(0.0, 1.0, self.rows)[:, None] if self.rows else 0.0
        return ops.mean((self.tower(left + noise) - self.tower(right)) ** 2)

    def train_step(self, views):
        with tf.GradientTape() as tape:
            loss = self.distance(views)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

    def test_step(self, views):
        return {"loss": self.distance(views)}


@pytest.mark.parametrize(("rows", "validated"), [(None, 26), (12, 24)])
def test_two_views_with_drop_remainder_equal_fit_on_a_zipped_dataset(rows, validated):
    views, expected = {"left": X, "right": X[::-1]}, reference.built(lambda: TwoViews(rows))
    job = {"input_keys": list(views), "label_keys": [], "validation": views, "allow_overlap": True, "epochs": 2, **JOB}
    if rows:
        with pytest.raises(InputError, match=r"last batch of the train data has 2 examples\. Set drop_remainder"):
            started(lambda: TwoViews(rows), views, **job)
    run = trained(lambda: TwoViews(rows), views, drop_remainder=True, **job)
    batches = tf.data.Dataset.from_tensor_slices(tuple(views.values())).batch(12, drop_remainder=True)
    expected.fit(batches, epochs=2, verbose=0, shuffle=False)
    assert_all_close(weights_of(run), expected.get_weights())
    assert [record["examples"] for record in run.trainer.state.history] == [24, 24]
    last = slice((validated - 1) // 12 * 12, validated)  # A value that no metric tracks is the last batch's.
    assert run.trainer.state.history[1]["val_loss"] == pytest.approx(
        float(expected.distance((X[last], X[::-1][last]))), 1e-4
    )


def test_a_loss_for_one_batch_size_is_refused_before_training_and_a_dataset_drops_its_remainder():
    def build():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
        model.compile("sgd", lambda y, output: ops.mean(ops.eye(12) * (output - ops.transpose(y)) ** 2))
        return model

    with pytest.raises(InputError, match="drop_remainder"):
        started(build, {"X": X, "y": AMOUNT[:, None]}, **JOB)
    assert [len(x) for x, _ in tapetrain.dataset(save("a.npz", X=X, y=AMOUNT), 12, drop_remainder=True)] == [12, 12]


def test_the_arguments_of_fit_are_accepted_or_lead_to_their_counterparts():
    assert parse_settings({"initial_epoch": 0, "validation_freq": "1", "steps_per_epoch": None, "verbose": 2}).verbose
    for name, value, hint in [
        ("steps_per_epoch", 2, "one pass over the data"),
        ("sample_weight", np.ones(3), "an array named sample_weight"),
        ("validation_data", (X, FLAG), "as validation:"),
        ("initial_epoch", 3, "from its checkpoint"),
    ]:
        with pytest.raises(InputError, match=hint):
            parse_settings({name: value})
