"""A built-in model starts as the best baseline, and what it reads off the data does not depend on its form."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import linear_model, metrics

from support import assert_all_close, assert_identical, fit, prepared, serve, started, table, trained, weights_of
from tapetrain import InputError
from tapetrain.builtin import blending, recipe
from tapetrain.settings import parse_settings

SMALL = {"model_units": 8}


def chosen(arrays, **settings):
    return recipe.choose(prepared(arrays, **settings), parse_settings(settings))


def weekly(rows=500, seed=0):
    time = np.arange(rows)
    return 100 + 0.3 * time + np.array([0, 1, 2, 3, 4, 9, 8])[time % 7] + np.random.default_rng(seed).normal(size=rows)


def test_training_that_only_does_harm_delivers_the_linear_model():
    data, validation = table(300), table(300, seed=1)
    data["y"][::10] ^= 1
    result = fit(None, data, validation=validation, lr=30.0, epochs=2, **SMALL)
    expected = linear_model.LogisticRegression().fit(*data.values()).predict_proba(validation["X"])
    assert result["final"]["epoch"] == 0 and np.isfinite(result["final"]["loss"])
    assert result["final"]["val_loss"] < 1.1 * metrics.log_loss(validation["y"], expected)
    assert result["final"]["val_loss"] == pytest.approx(
        metrics.log_loss(validation["y"], serve(X=validation["X"])["y"])
    )


def test_a_table_that_no_line_fits_is_learned_until_validation_stops_improving():
    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"a": random.normal(size=800), "kind": random.choice(["p", "q"], 800), "noise": random.random(800)}
    )
    rows["y"] = np.where(rows.kind == "p", 1, -1) * np.sign(rows.a) + random.normal(0, 0.3, 800)
    rows.to_csv("a.csv", index=False)
    result = fit(None, "a.csv", epochs=None, model_units="32,32")
    assert result["final"]["val_rmse"] < 0.45 and result["baselines"]["validation"]["y"]["model_is_better"]
    assert len(result["history"]) == result["final"]["epoch"] + int(result["settings"]["patience"])
    assert list(result["importance"])[2] == "noise" and result["importance"]["noise"] < 0.2 < result["importance"]["a"]
    assert "Which columns matter" in Path("out/output/data/report.html").read_text()


def test_each_member_learns_alone_and_a_split_changes_nothing():
    data, job = table(24, classes=None), {"optimizer": "sgd", "lr": 0.1, "batch_size": 24, "model_dropout": 0, **SMALL}
    run = started(None, data, **job)
    network, members = (run.trainer.model.get_layer(f"y_{name}") for name in ("values", "members"))
    network.kernel.assign(np.random.default_rng(0).normal(size=network.kernel.shape))
    before, scale = weights_of(run), run.trainer.model.get_layer("y_head")
    each = (
        keras.Model(run.trainer.model.input, members.output)(data["X"]).numpy().reshape(24, -1) * scale.scale
        + scale.offset
    )
    np.testing.assert_allclose(run.trainer.model(data["X"])[:, 0], each.mean(axis=1), atol=1e-4)
    run.train()
    assert run.trainer.state.history[0]["loss"] == pytest.approx(
        np.mean(np.square(each - data["y"][:, None])), rel=1e-4
    )
    split = started(None, data, micro_batch_size=7, **job)
    split.trainer.model.set_weights(before)
    split.train()
    assert_all_close(weights_of(split), weights_of(run))


@pytest.mark.parametrize("window", [None, 14])
@pytest.mark.usefixtures("equal_bits")
def test_a_resume_keeps_the_rule_and_every_bit(window):
    data = {"X": weekly(200)} if window else table(240)
    job = {"window": window, "label_keys": "X"} if window else SMALL
    job = job | {"ema_momentum": 0.9}
    unbroken = trained(None, data, epochs=3, **job)
    for epochs in (1, 3):
        resumed = trained(None, data, epochs=epochs, checkpoints="c", **job)
    assert resumed.resumed_from_step and resumed.trainer.state.start == unbroken.trainer.state.start != {}
    assert_identical(
        weights_of(resumed) + resumed.trainer.state.best_weights,
        weights_of(unbroken) + unbroken.trainer.state.best_weights,
    )


def test_a_forecast_follows_a_trend_far_beyond_its_training_rows_and_learns_from_the_held_out_ones():
    series = weekly(1500)
    result = fit(None, {"X": series[:400]}, window=14, horizon=3, label_keys="X", epochs=3)
    windows = sliding_window_view(series[1000:], 17).astype(np.float32)
    assert np.mean(np.square(serve(X=windows[:, :14])["X"] - windows[:, 14:])) < 1.8  # The noise's is 1.
    scores = result["baselines"]["validation"]["X"]["scores"]
    assert result["final"]["val_rmse"] == pytest.approx(scores["model"]["rmse"], rel=1e-3)
    assert scores["model"]["rmse"] <= 1.001 * min(figures["rmse"] for figures in scores.values())
    held = sliding_window_view(series[:400], 17).astype(np.float32)[
        -result["baselines"]["validation"]["X"]["examples"] :
    ]
    assert np.sqrt(np.mean(np.square(serve(X=held[:, :14])["X"] - held[:, 14:]))) < scores["model"]["rmse"]
    assert "The last forecasts" in Path("out/output/data/report.html").read_text()


def test_a_forecast_starts_with_what_another_column_tells():
    driver = np.random.default_rng(0).normal(size=600)
    sales = 3 * np.roll(driver, 2) + np.random.default_rng(1).normal(0, 0.1, 600)
    run = started(None, {"X": np.column_stack([driver, sales])}, window=6, label_keys="X[:, 1]")
    assert run.trainer.state.start["val_rmse"] < 0.15


def test_a_blend_is_no_worse_on_validation_than_the_best_rule():
    walks = np.random.default_rng(0).normal(size=(200, 3)).cumsum(axis=0)
    windows = sliding_window_view(walks, 12, axis=0).swapaxes(1, 2)
    train, validation = (blending.Windows(part[:, :10], part[:, 10:]) for part in (windows[:150], windows[160:]))
    candidates = blending.Candidates.fit(train, np.zeros(3), most_own=16)

    def errors(kernels, bias):
        return np.square(blending.predict(validation.past, kernels, bias) - validation.future).mean(axis=(0, 1))

    best = np.min([errors(*rule) for rule in zip(candidates.kernels, candidates.biases, strict=True)], axis=0)
    assert (errors(*candidates.blended(candidates.shares(validation))) <= best * (1 + 1e-9)).all()


def test_a_few_series_are_told_apart_by_their_rhythm_before_any_step():
    random, y = np.random.default_rng(0), np.arange(140) % 2
    x = np.sin(np.arange(32) * (0.6 + 0.3 * y[:, None]) + random.uniform(0, 7, (140, 1))) + random.normal(
        0, 0.3, (140, 32)
    )
    run = started(None, {"X": x[:40, :, None], "y": y[:40]}, validation={"X": x[40:, :, None], "y": y[40:]})
    assert run.trainer.state.start["val_accuracy"] > 0.95


@pytest.mark.parametrize(("model", "unit"), [("auto", 1e-13), ("mlp", 1e-13), ("mlp", 1e25)])
def test_the_unit_of_an_input_changes_nothing(model, unit):
    data = table(60)
    losses = [
        trained(model, data | {"X": data["X"] * factor}, **SMALL).trainer.state.history[0]["loss"]
        for factor in (1, unit)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


@pytest.mark.parametrize("classes", [None, 3])
def test_an_example_with_the_weight_0_has_no_effect(classes):
    data = table(80, classes=classes) | {"sample_weight": np.arange(80) % 8 > 0}
    marked = data | {"y": np.where(data["sample_weight"], data["y"], -9999)}
    marked["X"] = np.where(data["sample_weight"][:, None], data["X"], 500)
    clean, spoilt = (
        started(None, arrays, validation=table(seed=1, classes=classes), **SMALL) for arrays in (data, marked)
    )
    outcomes = [run.train_and_score(()) for run in (clean, spoilt)]
    assert_all_close(weights_of(spoilt), weights_of(clean))
    assert outcomes[1].record | {"seconds": 0} == pytest.approx(outcomes[0].record | {"seconds": 0})
    assert (
        outcomes[1].appraisal.scorecards["validation"]["y"].figures
        == outcomes[0].appraisal.scorecards["validation"]["y"].figures
    )


@pytest.mark.usefixtures("equal_bits")
def test_a_callback_that_only_logs_changes_nothing():
    job = {"epochs": 4, "lr": 0.05, **SMALL}
    plain, logged = (
        started(None, table(240), callbacks=callbacks, **job)
        for callbacks in (None, [keras.callbacks.CSVLogger("log.csv")])
    )
    epochs = [run.train_and_score(()).record["epoch"] for run in (plain, logged)]
    assert epochs[0] == epochs[1] and logged.trainer.best.keep == "best"
    assert_identical(weights_of(logged), weights_of(plain))


RANDOM = np.random.default_rng(0)
SERIES = {
    "small counts": (RANDOM.poisson(4, 600), "regression"),
    "rare counts": (RANDOM.poisson(0.6, 600), "regression"),
    "weekly counts": (RANDOM.poisson(np.array([5, 80, 20, 140, 60, 9, 33])[np.arange(600) % 7]), "regression"),
    "letters": (RANDOM.choice(27, 3000, p=RANDOM.dirichlet(np.ones(27) / 2)), "multiclass"),
    "states": (RANDOM.integers(0, 4, 600), None),
}


@pytest.mark.parametrize("horizon", [1, 7])
@pytest.mark.parametrize("name", SERIES)
def test_a_series_of_counts_is_a_quantity_and_one_of_ids_is_not(name, horizon):
    series, task = SERIES[name]
    settings = {"window": 14, "horizon": horizon, "label_keys": "X"}
    assert (
        recipe.tasks(prepared({"X": series}, **settings), parse_settings(settings | {"model": "lstm"})).get("task")
        == task
    )
    if task == "regression":
        assert chosen({"X": series}, **settings)["model_reads"] == "forecast"


def test_labels_from_the_inputs_vocabulary_are_classes_and_a_count_of_tokens_is_not():
    ids = np.minimum(np.random.default_rng(0).zipf(1.2, (2000, 13)), 10**6) % 900 + 1
    assert chosen({"X": ids[:, :12], "y": ids[:, 12]})["task"] == "multiclass"
    assert chosen({"X": ids, "y": (ids > 5).sum(axis=1) * 3 + ids[:, 0] % 3}).get("task") != "multiclass"


def test_a_quick_check_still_finds_the_greatest_token(from_disk):
    ids = np.random.default_rng(0).integers(0, 50, (20_000, 8))
    ids[101, 3] = 700
    assert prepared({"X": ids, "y": ids[:, 0] % 2}, check="quick").statistics["train"].ranges["X"] == (0, 700)


WALKS = np.random.default_rng(0).normal(size=(80, 25)).cumsum(axis=1)


@pytest.mark.parametrize(
    ("labels", "is_causal"),
    [
        (WALKS[:, 1:], True),
        (3 * np.diff(WALKS)[..., None] + 1, True),
        ((np.diff(WALKS) > 0)[..., None], True),
        ((WALKS[:, :-1] > 0)[..., None], False),
        ((WALKS[:, :-1] + np.random.default_rng(1).normal(size=(80, 24)))[..., None], False),
    ],
    ids=["a row of next values", "the next change", "up or down", "this step's sign", "this step with noise"],
)
def test_no_step_sees_a_later_one_that_reveals_its_label(labels, is_causal):
    arrays = {"X": WALKS[:, :-1, None] if labels.ndim == 3 else WALKS[:, :-1], "y": labels}
    assert chosen(arrays).get("model_causal", False) == is_causal
    if labels.ndim == 2:
        model, changed = started(None, arrays).trainer.model, arrays["X"] + (np.arange(24) >= 10)
        np.testing.assert_allclose(model(changed)[:, :10], model(arrays["X"])[:, :10], atol=1e-5)
        assert not np.allclose(model(changed)[:, 10], model(arrays["X"])[:, 10])


def test_rounding_cannot_make_the_answer_of_the_random_kernels_jump():
    x = np.random.default_rng(0).normal(size=(30, 200, 1)).astype(np.float32)
    model = started(None, {"X": x, "y": np.arange(30) % 3}).trainer.model
    features = keras.Model(model.input, model.get_layer("y_rule").input)
    np.testing.assert_allclose(features(x * np.float32(1 + 1e-6)), features(x), atol=1e-3)  # One step is 1 / 200.


def widening(count, seed):
    random = np.random.default_rng(seed)
    x = random.uniform(0, 1, (count, 2)).astype(np.float32)
    return {"X": x, "y": 3 * x[:, 0] + (0.1 + x[:, 1]) * random.normal(size=count)}


@pytest.mark.parametrize("model", ["auto", lambda: keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])])
def test_quantiles_cover_their_share_wherever_the_noise_is_small_or_large(model):
    test = widening(3000, 1)
    job = (
        SMALL | {"epochs": 3} if model == "auto" else {"epochs": 15, "lr": 0.1, "lr_schedule": "cosine", "keep": "last"}
    )
    result = fit(model, widening(4000, 0), test=test, quantiles="0.9,0.1,0.5", **job)
    found = serve(X=test["X"])["y_quantiles"][:, 0]
    assert (np.diff(found) > 0).all()
    is_below = test["y"][:, None] <= found
    assert list(result["coverage"]["test"]["y"].values()) == pytest.approx(is_below.mean(axis=0), abs=1e-3)
    for part in (test["X"][:, 1] < 0.3, test["X"][:, 1] > 0.7):
        assert is_below[part].mean(axis=0) == pytest.approx([0.1, 0.5, 0.9], abs=0.06)


def test_quantiles_need_a_regression_and_shares_between_0_and_1():
    with pytest.raises(InputError, match="no head is a regression"):
        started("mlp", table(), quantiles=0.5)
    with pytest.raises(InputError, match="numbers between 0 and 1"):
        parse_settings({"quantiles": "10,50,90"})
