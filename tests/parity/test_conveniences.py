"""The settings that stand in for `compile`, and the facts that a job takes from types and behaviour, not names."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from sklearn.metrics import f1_score, log_loss

import reference
from parity import programs
from parity.programs import AMOUNT, FLAG, KIND, PROGRAMS, X
from support import assert_all_close, command, fit, serve, started, table, trained
from tapetrain import InputError
from tapetrain.settings import OPTIMIZERS

JOB = {"batch_size": 12, "micro_batch_size": 5, "epochs": 2, "shuffle": False}


def compiled(loss, units=1, metrics=None, activation=None):
    def build():
        model = programs.dense(units, activation)()
        model.compile(keras.optimizers.SGD(0.1), loss, metrics=metrics)
        return model

    return build


def test_every_optimizer_of_keras_has_its_name():
    classes = [value for value in vars(keras.optimizers).values() if isinstance(value, type)]
    kinds = {kind for kind in classes if issubclass(kind, keras.Optimizer)}
    wrappers = {keras.Optimizer, keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer}
    assert {type(keras.optimizers.get(name)) for name in OPTIMIZERS} == kinds - wrappers


@pytest.mark.parametrize(("units", "activation", "y"), [(1, "sigmoid", FLAG), (3, "softmax", KIND)])
def test_smoothing_a_moving_average_and_any_optimizer_equal_keras(units, activation, y):
    build = programs.dense(units, activation)
    run, model = (
        trained(build, {"X": X, "y": y}, optimizer="Adamax", lr=0.05, label_smoothing=0.2, ema_momentum=0.6, **JOB),
        reference.built(build),
    )
    loss = keras.losses.BinaryCrossentropy if units == 1 else keras.losses.CategoricalCrossentropy
    model.compile(keras.optimizers.Adamax(0.05, use_ema=True, ema_momentum=0.6), loss(label_smoothing=0.2))
    model.fit(X, y if units == 1 else np.eye(3)[y], 12, 2, 0, shuffle=False)
    assert_all_close(run.trainer.model.get_weights(), model.get_weights())


def test_the_final_metrics_are_those_of_the_averaged_weights():
    data = {"X": X, "y": FLAG}
    result = fit(
        compiled("binary_crossentropy", activation="sigmoid"),
        data,
        validation=data,
        allow_overlap=True,
        ema_momentum=0.9,
        lr=0.5,
        keep="best",
        **JOB,
    )
    assert result["final"]["val_loss"] == pytest.approx(log_loss(FLAG, serve(X=X)["y"]), rel=1e-4)
    assert result["final"]["val_loss"] > 1.1 * result["history"][-1]["val_loss"]


def test_plateau_equals_the_callback_also_across_a_resume():
    job = {
        "validation": {"X": X, "y": 1 - FLAG},
        "allow_overlap": True,
        "optimizer": "sgd",
        "lr": 0.2,
        "keep": "last",
        **JOB,
    }
    halving = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=3, min_delta=0)
    expected = trained("mlp", {"X": X, "y": FLAG}, callbacks=[halving], **job | {"epochs": 9})
    for epochs in (5, 9):
        run = trained("mlp", {"X": X, "y": FLAG}, lr_schedule="plateau", checkpoints="c", **job | {"epochs": epochs})
    assert expected.trainer.state.history[-1]["learning_rate"] == pytest.approx(0.05)
    assert_all_close(run.trainer.model.get_weights(), expected.trainer.model.get_weights())


@pytest.mark.parametrize("classes", [2, 3])
def test_f1_equals_scikit_learns(classes):
    validation = table(90, classes=classes, seed=1)
    run = trained(
        None, table(90, classes=classes), validation=validation, metrics="f1,f1_score", monitor="val_f1", lr=0.02
    )
    scores = run.trainer.model(validation["X"]).numpy()
    expected = (
        f1_score(validation["y"], scores > 0.5)
        if classes == 2
        else f1_score(validation["y"], scores.argmax(1), average="macro")
    )
    assert [run.trainer.state.history[0][name] for name in ("val_f1", "val_f1_score")] == pytest.approx(
        [expected] * 2, abs=1e-5
    )
    assert run.trainer.best.higher_is_better


@pytest.mark.parametrize(
    ("name", "mode", "higher"),
    [
        ("inferred_accuracy", "auto", True),
        ("dice_loss", "auto", False),
        ("TopError", "auto", False),
        ("terrain", "max", True),
        ("terrain", "auto", None),
    ],
)
def test_only_a_whole_word_gives_a_direction(name, mode, higher):
    def build():
        return compiled("mse", metrics=[keras.metrics.MeanMetricWrapper(lambda y, p: p[:, 0] * 0, name)])()

    if higher is None:
        with pytest.raises(InputError, match="Set monitor_mode"):
            started(build, {"X": X, "y": AMOUNT}, monitor=name)
    else:
        assert (
            started(build, {"X": X, "y": AMOUNT}, monitor=name, monitor_mode=mode).trainer.best.higher_is_better
            is higher
        )


def focal(labels, logits):
    return keras.losses.binary_focal_crossentropy(labels, logits, from_logits=True)


def binary_crossentropy(signs, scores):
    """A hinge, whatever its name says."""
    return ops.relu(1 - (2 * signs - 1) * scores)[:, 0]


@pytest.mark.parametrize(
    ("loss", "outputs", "squashed"),
    [
        (focal, "auto", True),
        (focal, "raw", False),
        (binary_crossentropy, "auto", False),
        (binary_crossentropy, "logits", True),
        (focal, "probabilities", False),
    ],
)
def test_only_logits_get_an_activation(loss, outputs, squashed):
    run = started(compiled(loss), {"X": X, "y": FLAG}, outputs=outputs)
    raw = run.served.network.predict({"X": X})
    np.testing.assert_allclose(
        run.served.served(raw)["y"], programs.sigmoid(raw["y"]) if squashed else raw["y"], atol=1e-6
    )


def test_raw_scores_keep_their_labels_in_predict_and_text_is_encoded_for_a_loss_of_ones_own(capsys):
    words, model = np.array(["no", "yes"])[FLAG], compiled(binary_crossentropy)()
    final = fit(model, {"X": X, "y": words}, validation={"X": X, "y": words}, allow_overlap=True, epochs=3)["final"]
    assert "served unchanged" in capsys.readouterr().out
    assert command("predict", "out", "train.npz", "--output", "p.npz") == 0
    np.testing.assert_allclose(np.load("p.npz")["y"], model(X), atol=1e-6)
    assert np.load("p.npz")["y_label"].tolist() == np.where(model(X)[:, 0] > 0, "yes", "no").tolist()
    assert final["val_accuracy"] == np.mean(np.load("p.npz")["y_label"] == words)


@pytest.mark.parametrize(
    "build", [programs.dense(3, "softmax"), compiled("sparse_categorical_crossentropy", 3, activation="softmax")]
)
def test_an_ignored_label_counts_nowhere(build):
    words = np.where(np.arange(26) % 3 == 0, "?", np.array(["a", "b", "c"])[KIND])
    kept, model, expected = words != "?", reference.built(build), reference.built(build)
    result = fit(
        model, {"X": X, "y": words}, ignore_label="?", batch_size="full", micro_batch_size=5, optimizer="sgd", lr=0.1
    )
    assert result["history"][0]["accuracy"] == np.mean(np.argmax(expected(X[kept]), 1) == KIND[kept])
    # Keras's mean is over the labels that count, and the job's own over all examples.
    rate = 0.1 if model.compiled else 0.1 * kept.mean()
    reference.train(
        expected,
        keras.optimizers.SGD(rate),
        [kept],
        lambda rows: reference.cross_entropy(KIND[rows], expected(X[rows])),
    )
    assert_all_close(model.get_weights(), expected.get_weights())
    assert json.loads(Path("out/model/000000001/assets.extra/labels.json").read_text()) == {"y": ["a", "b", "c"]}


def test_a_keras_file_with_a_metric_of_ones_own_names_it_or_trains_without():
    compiled("mse", metrics=[programs.root_error])().save("start.keras")
    with pytest.raises(InputError, match="needs the code of 'root_error'"):
        started("start.keras", {"X": X, "y": AMOUNT})
    assert trained("start.keras", loss="mse", metrics="mae").trainer.state.steps == 1


class Noisy(layers.Layer):
    spread = 0.5

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x, training=False):
        return x + keras.random.normal(ops.shape(x), 0, self.spread, seed=self.seeds) if training else x


def test_a_rerun_notices_a_change_in_training_only_and_more_epochs_still_resume(monkeypatch):
    def build(power=2):
        model = programs.stack(X, Noisy(), layers.Dense(1))
        model.compile("sgd", lambda y, guess: ops.abs(y - guess)[:, 0] ** power)
        return model

    trained(build, {"X": X, "y": AMOUNT}, checkpoints="c")
    assert started(build, checkpoints="c", epochs=2).resumed_from_step == 1
    with pytest.raises(InputError, match="training gives another loss"):
        started(lambda: build(2.1), checkpoints="c")
    monkeypatch.setattr(Noisy, "spread", 0.55)
    with pytest.raises(InputError, match="training gives another loss"):
        started(build, checkpoints="c")


def test_a_model_with_no_call_exports_its_parts_and_resumes():
    model = reference.built(PROGRAMS["a vae"].build)
    fit(PROGRAMS["a vae"].build, {"X": X})
    assert fit(model, {"X": X}, epochs=2)["resumed_from_step"] == 1
    loaded = tf.saved_model.load("out/model/000000001")
    (rebuilt,) = loaded.signatures["decoder"](inputs=X[:, :2]).values()
    np.testing.assert_allclose(rebuilt, model.decoder(X[:, :2]), atol=1e-6)
    assert "kl_loss" in Path("out/output/data/report.html").read_text()


@pytest.mark.parametrize(
    ("name", "data", "job", "message"),
    [
        ("a gan", {"X": X}, {"lr": 0.1}, "optimizers of its own, so learning_rate cannot apply"),
        ("a gan", {"X": X}, {"patience": 2}, "logs no loss to watch"),
        ("a vae", {"X": X}, {"loss": "mse"}, "so loss cannot apply"),
        ("a vae", {"X": X}, {"validation_split": 0.2}, "test_step cannot run"),
        (
            "train_step and test_step",
            {"X": X, "t": KIND},
            {},
            "train_step cannot run.*no key has a usual name for labels",
        ),
        ("quantiles", {"X": X, "t": KIND}, {}, "no key has a usual name for labels"),
        ("quantiles", {"X": X}, {"label_keys": []}, "compiled with a loss, but has no labels"),
        ("multilabel focal loss", {"X": X, "y": X[:, :3] > 0}, {"label_smoothing": 0.1}, "set it on the loss"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(name, data, job, message):
    with pytest.raises(InputError, match=message):
        started(PROGRAMS[name].build, data, **job)


@pytest.mark.parametrize(("shape", "saved", "micro"), [((4, 1), (4,), 2), ((4,), (4, 1), 4)])
def test_an_ignored_label_is_left_out_where_the_labels_end_in_the_positions(shape, saved, micro):
    """With as many examples as steps, a mask of the labels would also fit one loss for each example."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(4, 4, 2)).astype(np.float32), random.integers(-1, 2, (4, 4))
    stack = [layers.Dense(1, kernel_initializer="zeros"), layers.Reshape(shape), layers.Activation("sigmoid")]
    model = keras.Sequential([keras.Input((4, 2)), *stack])
    model.compile(keras.optimizers.SGD(1.0), "binary_crossentropy")
    trained(model, {"X": x, "y": y.reshape(4, *saved)}, ignore_label=-1, batch_size=4, micro_batch_size=micro)
    errors = (y - 0.5)[y >= 0, None]
    assert_all_close(model.get_weights(), [(errors * x[y >= 0]).mean(0)[:, None], errors.mean(0)])
