"""model=auto, on data of each kind whose answer is known."""

import re

import numpy as np
import pytest

from support import (
    assert_all_close,
    assert_identical,
    fit,
    objects,
    plan,
    prepared,
    save,
    serve,
    started,
    table,
    trained,
    weights_of,
)
from tapetrain.base.runtime import keras, tf
from tapetrain.builtin import recipe
from tapetrain.settings import parse_settings


def rng():
    return np.random.default_rng(0)


def waves(count=48, steps=24):
    """The class is the frequency; the phase is random."""
    y = np.arange(count) % 2
    x = np.sin(np.arange(steps) * (0.3 + 0.5 * y[:, None]) + rng().uniform(0, 6, (count, 1)))
    return {"X": x[..., None].astype(np.float32), "y": y}


def ragged_waves():
    data = waves()
    return data | {"X": objects([row[: 12 + index % 12] for index, row in enumerate(data["X"])])}


def tokens(count=96):
    """The class is whether one id, in the middle of their range, occurs."""
    x, y = rng().integers(0, 19, (count, 10)), np.arange(count) % 2
    x += x >= 9
    x[y == 1, rng().integers(0, 10, count // 2)] = 9
    return {"X": x, "y": y}


def bars(count=48):
    x, y = rng().normal(0, 0.1, (count, 10, 10)).astype(np.float32), np.arange(count) % 2
    for image, upright, at in zip(x, y, rng().integers(10, size=count), strict=True):
        (image.T if upright else image)[at] += 1
    return {"X": x, "y": y}


def per_step(lengths=None):
    x = rng().normal(size=(32, 12, 2)).astype(np.float32)
    y = (x[..., 0] > 0).astype(int) + (x[..., 0] > 0.8)
    if lengths:
        x, y = (objects([row[: lengths[index % len(lengths)]] for index, row in enumerate(it)]) for it in (x, y))
    return {"X": x, "y": y}


def per_pixel():
    x = rng().normal(size=(32, 8, 10, 3)).astype(np.float32)
    return {"X": x, "y": x[..., :3].argmax(-1)}


def chosen(data, **settings):
    return recipe.choose(prepared(save("train.npz", **data), **settings), parse_settings(settings))


@pytest.mark.parametrize(
    ("x", "kind"),
    [
        (rng().normal(size=(60, 30)), "table"),
        (rng().integers(0, 2, (60, 30)), "table"),
        (rng().integers(0, [2, 90, 5, 3000, 2, 7, 40, 3, 900, 5], (60, 10)), "table"),
        (rng().normal(size=(60, 30)).cumsum(1), "sequence"),
        (rng().normal(size=(60, 30, 3)), "sequence"),
        (rng().normal(size=(60, 2, 80)).cumsum(2), "sequence_channels_first"),
        (rng().integers(0, 500, (60, 20)), "tokens"),
        (rng().integers(1, 500, (60, 20)) * (np.arange(20) < rng().integers(5, 20, (60, 1))), "padded_tokens"),
        (rng().random((60, 12, 12)), "image"),
        (rng().random((60, 12, 16, 3)), "image"),
        (rng().random((60, 3, 12, 16)), "image_channels_first"),
    ],
)
def test_what_an_input_is_taken_for(x, kind):
    assert chosen({"X": x, "y": np.arange(60) % 2})["model_reads"] == kind


def test_small_data_gets_many_steps_and_large_data_few_epochs():
    small, large = chosen(waves(20)), chosen({"X": np.zeros((400_000, 2, 1), np.uint8), "y": np.arange(400_000) % 2})
    assert small["epochs"] * -(-20 // small["batch_size"]) >= 600
    assert 3 <= large["epochs"] <= 5


def test_what_the_user_set_is_not_chosen():
    given = {"epochs": 7, "batch_size": 5, "learning_rate": 0.1, "lr_schedule": "plateau"}
    assert not chosen(waves(), **given).keys() & given.keys()


@pytest.mark.parametrize(
    ("data", "name", "epochs"),
    [(ragged_waves, "tcn", 12), (tokens, "tcn", 25), (bars, "resnet", 12), (lambda: per_step((7, 12, 9)), "tcn", 30)],
)
@pytest.mark.processes
def test_it_learns_and_the_export_is_as_good_as_the_log(data, name, epochs):
    data = data()
    final = fit(None, data, epochs=epochs)["final"]
    loaded = tf.saved_model.load("out/model/000000001")
    served = [loaded.signatures["serving_default"](X=tf.constant(x[None]))["y"].numpy()[0] for x in data["X"]]
    answers = [it.argmax(-1) if it.shape[-1] > 1 else it[..., 0] > 0.5 for it in served]
    right = np.concatenate([np.ravel(answer == y) for answer, y in zip(answers, data["y"], strict=True)])
    assert name in keras.saving.load_model("out/model/model.keras").name
    assert final["accuracy"] > 0.85
    assert right.mean() > final["accuracy"] - 0.05


def test_labels_per_pixel():
    assert trained(None, per_pixel(), epochs=15).trainer.state.history[-1]["accuracy"] > 0.7


def test_several_steps_ahead():
    series = np.sin(np.arange(20) * 0.4 + rng().uniform(0, 6, (64, 1)))[..., None].astype(np.float32) * 50 + 1000
    run = trained(None, {"X": series[:, :16], "y": series[:, 16:]}, epochs=15)
    assert run.trainer.model.output.shape == (None, 4, 1)
    assert run.trainer.state.history[-1]["rmse"] < 0.3 * series.std()


def test_a_label_that_is_the_next_input_is_not_looked_up():
    series = rng().normal(size=(16, 13, 1)).astype(np.float32)
    model = started(None, {"X": series[:, :-1], "y": series[:, 1:]}).trainer.model
    changed = series[:, :-1] + (np.arange(12) >= 8)[:, None]
    np.testing.assert_allclose(model(series[:, :-1])[:, :8], model(changed.astype(np.float32))[:, :8], atol=1e-6)


def test_a_split_batch_and_its_padding_change_nothing():
    job = {"epochs": 1, "batch_size": 16, "model_reads": "sequence", "model_dropout": 0, "optimizer": "sgd", "lr": 0.1}
    whole, split = (trained(None, ragged_waves(), micro_batch_size=n, precision="float32", **job) for n in (16, 3))
    assert_all_close(weights_of(split), weights_of(whole), 1e-4)


@pytest.mark.usefixtures("equal_bits")
def test_the_plan_prints_settings_that_repeat_the_run():
    first = trained(None, table(), epochs=2)
    again = trained(None, table(), epochs=2, **dict(re.findall(r"(\w+)=(\S+)", plan(first)["chosen"])))
    assert "chosen" not in plan(again)
    assert_identical(weights_of(again), weights_of(first))


@pytest.mark.parametrize("settings", [{"model": "mlp"}, {"model": "mlp", "model_units": 64}])
def test_the_named_models_keep_their_defaults(settings):
    run = started(data=table(200), epochs=None, **settings)
    (optimizer,) = run.trainer.learner.update.optimizers
    assert (run.settings.epochs, run.trainer.runner.batching.batch_size, type(optimizer)) == (
        10,
        64,
        keras.optimizers.Adam,
    )
    assert run.trainer.learner.learning_rate() == pytest.approx(0.001)


@pytest.mark.parametrize("model", ["auto", "mlp"])
def test_the_unit_of_a_target_changes_nothing(model):
    data, answers = table(classes=None), []
    data["y"] += np.abs(data["X"][:, 2])  # With nothing left to learn, Adam would follow the rounding.
    for scale, offset in ((1, 0), (1e5, 3e5), (1e-4, 0)):
        run = trained(model, data | {"y": data["y"] * scale + offset}, epochs=5)
        answers.append(
            ((run.trainer.model(data["X"]).numpy() - offset) / scale, run.trainer.state.history[-1]["rmse"] / scale)
        )
    for answer in answers[1:]:
        assert_all_close(answer, answers[0], 2e-3)


def test_prices_are_quantities_and_many_even_classes_are_classes():
    x = table(600)["X"]
    prices = started(None, {"X": x, "y": np.exp(x[:, 0] + 5).astype(int)})
    assert "read as quantities" in plan(prices)["head y"]
    assert "task" not in chosen({"X": x, "y": np.arange(600) % 50})


def test_batch_normalisation_is_exported_with_fresh_statistics():
    data = table(64)
    logged = fit("mlp", data, model_batch_norm=True, model_dropout=0, epochs=20, lr=0.01, normalize=False)["final"]
    model = keras.saving.load_model("out/model/model.keras")
    norm = next(it for it in model.layers if isinstance(it, keras.layers.BatchNormalization))
    seen = keras.Model(model.input, norm.input)(data["X"]).numpy()
    assert_all_close([norm.moving_mean, norm.moving_variance], [seen.mean(0), seen.var(0)], 1e-3)
    assert np.mean((serve(X=data["X"])["y"][:, 0] > 0.5) == data["y"]) >= logged["accuracy"] - 0.02


@pytest.mark.parametrize(("momentum", "warns"), [(0.999, True), (0.5, False)])
@pytest.mark.usefixtures("equal_bits")
def test_stale_statistics_in_a_users_model_stay_and_are_warned_of(capsys, momentum, warns):
    def build():
        norm = keras.layers.BatchNormalization(momentum=momentum)
        return keras.Sequential([keras.Input((5,)), norm, keras.layers.Dense(1, "sigmoid")])

    data = table(64)
    run = trained(build, data | {"X": data["X"] + 30}, epochs=30, lr=0.05)
    before = weights_of(run)
    run.trainer.choose_weights()
    assert ("statistics are stale" in capsys.readouterr().err) == warns
    assert_identical(weights_of(run), before)


def test_a_batch_given_as_micro_batches_gets_the_same_schedule():
    whole = chosen(waves(2000), batch_size=1024)
    assert chosen(waves(2000), micro_batch_size=256, accumulation_steps=4) == whole


@pytest.mark.parametrize(
    ("settings", "task"),
    [
        ({}, "regression"),
        ({"loss": "mae"}, "regression"),
        ({"loss": "sparse_categorical_crossentropy"}, None),
        ({"label_smoothing": 0.1}, None),
        ({"metrics": "accuracy"}, None),
        ({"monitor": "val_accuracy", "validation_split": 0.1}, None),
    ],
)
def test_a_setting_for_classes_keeps_counts_classes(settings, task):
    counts = np.unique(rng().binomial(200, 0.5, 4000), return_inverse=True)[1]
    assert chosen({"X": np.zeros((4000, 1)), "y": counts}, **settings).get("task") == task


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("form", ["one-hot inputs", "one-hot labels", "padded after", "padded before", "ignored"])
def test_the_next_token_is_recognised_in_any_form(form, shift):
    ids, real = rng().integers(1, 30, (40, 13)), np.arange(12) < rng().integers(5, 13, (40, 1))
    x, y = ids[:, :12], ids[:, shift : 12 + shift]
    x, y = {
        "one-hot inputs": (np.eye(30)[x], y),
        "one-hot labels": (x, np.eye(30)[y]),
        "padded after": (x * real, y * real),
        "padded before": (x * real[:, ::-1], y * real[:, ::-1]),
        "ignored": (x, np.where(real, y, -100)),
    }[form]
    settings = {"ignore_label": -100} if form == "ignored" else {}
    assert chosen({"X": x, "y": y}, task="multiclass", **settings).get("model_causal", False) == bool(shift)
