"""The baselines against scikit-learn and plain NumPy, and the verdict on labels that cannot be learned."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import linear_model, metrics

from support import command, fit, objects, prepared, save, started, table
from tapetrain import InputError, JobError
from tapetrain.base.heads import Head
from tapetrain.base.peers import ALONE
from tapetrain.baselines import linear
from tapetrain.baselines.fitting import fit_baselines
from tapetrain.baselines.scorecard import scorecard_of
from tapetrain.baselines.verdict import judge
from tapetrain.data.holdout.assignment import from_text
from tapetrain.data.tasks import infer_heads
from tapetrain.settings import parse_settings
from threaded_hosts import on_hosts


def rules_of(data, task="auto", peers=ALONE):
    heads = infer_heads(data.splits, data.statistics, parse_settings({"task": task}))[0]
    (rules,) = fit_baselines(data, heads, {}, peers).values()
    return rules


@pytest.mark.parametrize("classes", [None, 2, 4])
def test_the_linear_rule_is_as_good_as_scikit_learns(classes):
    random = np.random.default_rng(0)
    x = random.normal(size=(3000, 8)) @ random.normal(size=(8, 8)) * np.logspace(-6, 6, 8)
    plain = (x - x.mean(axis=0)) / x.std(axis=0)
    score = plain @ random.normal(size=8) + random.normal(size=3000)
    y = score if classes is None else np.digitize(score, np.quantile(score, [0.9, 0.5, 0.2][: classes - 1][::-1]))
    ours = rules_of(prepared({"X": x[:1000], "y": y[:1000]}))["linear"].predict({"X": x[1000:]}, 1)
    if classes is None:
        theirs, error = (
            linear_model.Ridge().fit(plain[:1000], y[:1000]).predict(plain[1000:]),
            metrics.mean_squared_error,
        )
    else:
        theirs = linear_model.LogisticRegression().fit(plain[:1000], y[:1000]).predict_proba(plain[1000:])
        error = metrics.log_loss
    assert error(y[1000:], ours) < 1.02 * error(y[1000:], theirs)


def test_a_linear_rule_on_noise_is_shrunk_to_the_mean():
    random = np.random.default_rng(0)
    kernel, _ = linear.fit(random.normal(size=(100, 60)), random.normal(size=(100, 1)), np.ones(100), "")
    assert np.square(kernel).sum() < 0.05


@pytest.mark.parametrize("kind", ["tokens", "ragged", "image"])
def test_other_inputs_get_a_linear_rule_too(kind):
    random, y = np.random.default_rng(0), np.arange(300) % 2
    x = {
        "tokens": lambda: np.where(
            np.arange(12) == random.integers(12, size=(300, 1)), 50 + y[:, None], random.integers(0, 50, (300, 12))
        ),
        "ragged": lambda: objects([random.normal(label * 3, size=(2 + row % 5, 2)) for row, label in enumerate(y)]),
        "image": lambda: random.normal(y[:, None, None], size=(300, 40, 40)),
    }[kind]()
    rule = rules_of(prepared({"X": x, "y": y}))["linear"]
    assert [rule.predict({"X": example[None]}, 1).item() > 0.5 for example in x[:20]] == y[:20].tolist()


@pytest.mark.parametrize("ready_cut", [False, True])
def test_a_forecast_gets_the_last_value_and_the_season_that_the_data_has(ready_cut):
    steps, random = np.arange(600), np.random.default_rng(0)
    sales = 50 + 0.05 * steps + np.array([0, 1, 2, 3, 4, 9, 8])[steps % 7] + random.normal(0, 0.3, 600)
    x = np.column_stack([random.normal(size=600), sales])
    windows = sliding_window_view(x, 20, axis=0).swapaxes(1, 2)[:-9]
    future = sliding_window_view(sales, 9)[20:]
    data = prepared({"X": windows, "y": future}) if ready_cut else prepared({"X": x, "y": sales}, window=20, horizon=9)
    found = {name: rule.predict({"X": windows}, 1) for name, rule in rules_of(data).items()}
    assert list(found) == ["mean", "last_value", "last_season", "linear", "linear_of_all_inputs"]
    np.testing.assert_allclose(found["last_value"], np.repeat(windows[:, -1:, 1], 9, axis=1))
    np.testing.assert_allclose(found["last_season"], np.tile(windows[:, -7:, 1], 2)[:, :9])
    assert np.mean(np.square(found["linear"] - future)) < 1.5 * 0.3**2


@pytest.mark.parametrize("levels", [(100, 500, 20), (20, 30, 25, 40, 35, 30, 20, 500)])
def test_an_effect_grows_with_the_level_though_one_series_is_far_the_largest(levels):
    random, level = np.random.default_rng(0), np.repeat(levels, 200)
    promotion = random.random(len(level)) < 0.2
    truth = level * (1 + 0.5 * promotion)
    arrays = {"X": truth + random.normal(size=len(level)), "promotion": promotion * 1.0}
    arrays["shop"] = np.arange(len(level)) // 200
    data = prepared(arrays, label_keys="X", future_keys="promotion", group_key="shop", window=14, horizon=7)
    inputs = {name: column.take(np.arange(len(data.train))) for name, column in data.train.inputs.items()}
    expected = sliding_window_view(truth.reshape(-1, 200)[:, 14:], 7, axis=1).reshape(-1, 7)
    # A promotion adds 250 to the largest series.
    assert np.sqrt(np.mean(np.square(rules_of(data)["linear"].predict(inputs, 1) - expected))) < 5


def test_a_table_is_no_forecast_and_a_random_walk_has_no_season():
    assert list(rules_of(prepared(table(300, classes=None)))) == ["mean", "linear"]
    in_rising_units = table(300, classes=None) | {"X": table(300)["X"] * np.logspace(0, 4, 5)}
    assert list(rules_of(prepared(in_rising_units))) == ["mean", "linear"]
    walk = np.random.default_rng(0).normal(size=900).cumsum()
    assert list(rules_of(prepared({"X": walk}, window=30, horizon=5, label_keys="X"))) == [
        "mean",
        "last_value",
        "linear",
    ]


def test_sharded_hosts_fit_the_rules_that_one_host_does():
    for host in range(2):
        save(f"host{host}/{host}.npz", **table(60, seed=host)), save(f"all/{host}.npz", **table(60, seed=host))
    expected = rules_of(prepared("all"))["linear"]
    for rules in on_hosts(["host0", "host1"], sharded=True, then=lambda data, host: rules_of(data, peers=host)):
        np.testing.assert_array_equal(rules["linear"].kernel, expected.kernel)


def remembered(shape, random):
    """Labels that are noise, shared by examples that a model could recognise."""
    owners = np.repeat(np.arange(60), 10)
    y, centres = random.permutation(60)[owners] % 2, random.normal(size=(60, 12))[owners]
    if shape == "copies":
        return {"X": centres, "y": y}, {}
    if shape == "groups":
        return {"X": centres + random.normal(0, 0.1, centres.shape), "y": y, "g": owners}, {"group_key": "g"}
    order, walk = random.permutation(600), random.normal(size=(615, 3)).cumsum(axis=0)
    return {"X": sliding_window_view(walk, 16, axis=0).swapaxes(1, 2)[order], "y": y[order]}, {}


@pytest.mark.parametrize("shape", ["copies", "groups", "ready-cut"])
def test_a_model_that_learns_noise_by_heart_is_at_chance_and_is_hardly_ever_praised(shape):
    accuracies, tones = [], []
    for seed in range(8):
        arrays, job = remembered(shape, np.random.default_rng(seed))
        data = prepared(arrays, validation_split=0.3, **job)
        kept, held = (part.rows(np.arange(len(part))) for part in data.splits.values())
        x, y = arrays["X"].reshape(600, -1), arrays["y"][:, None] * 1.0
        nearest = y[kept][np.square(x[held, None] - x[kept]).sum(axis=2).argmin(axis=1)]
        predictions = {"model": nearest, "shares": np.full_like(nearest, y[kept].mean())}
        head, blocks = Head("y", "binary", 1, (0, 1)), from_text(data.findings.holdout.blocks)
        scorecard = scorecard_of(head, y[held], predictions, {"shares": "the class shares"}, held, blocks)
        accuracies.append(scorecard.figures["model"]["accuracy"])
        tones.append(judge(scorecard, "The model", "validation").tone)
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.1) and tones.count("bad") >= 7


def test_the_figures_are_those_of_scikit_learn():
    random = np.random.default_rng(0)
    y = random.choice(3, 500, p=[0.9, 0.06, 0.04])
    model = linear.activated(random.normal(size=(500, 3)) + np.eye(3)[y], "softmax")
    predictions = {"model": model, "shares": np.tile([0.9, 0.06, 0.04], (500, 1))}
    scorecard = scorecard_of(
        Head("y", "multiclass", 3, (0, 1, 2)), y, predictions, {"shares": "s"}, np.arange(500), None
    )
    assert scorecard.figures["model"] == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, model.argmax(axis=1)),
            "mean_recall": metrics.balanced_accuracy_score(y, model.argmax(axis=1)),
            "roc_auc": metrics.roc_auc_score(y, model, multi_class="ovr"),
            "brier": metrics.brier_score_loss(y, model),
        }
    )
    verdict = judge(scorecard, "The model", "test")  # Its accuracy is far below the commonest class's.
    assert verdict.tone == "good" and "mean recall" in verdict.detail


def test_several_targets_count_alike_whatever_their_units():
    random = np.random.default_rng(0)
    y = random.normal(size=(400, 2)) * [1, 1000] + [0, 5000]
    mean = np.tile(y.mean(axis=0), (400, 1))

    def verdict(model):
        predictions = {"model": model, "mean": mean}
        scorecard = scorecard_of(Head("y", "regression", 2), y, predictions, {"mean": "m"}, np.arange(400), None)
        return judge(scorecard, "The model", "test")

    assert verdict(mean + (y - mean) * [-1, 0.2]).tone == "bad"  # Its pooled error is the lower.
    assert "no better than the mean for the target 1" in verdict(mean + (y - mean) * [1, -0.01]).detail


def test_a_job_and_evaluate_show_the_same_baselines(capsys):
    arrays, test = table(300, classes=3), table(200, classes=3, seed=1)
    result = fit("mlp", arrays, test=test, model_units=4, validation_split=0.2)
    assert "Beside the baselines, on the test data" in capsys.readouterr().out
    ours = result["baselines"]["test"]["y"]
    assert (ours["best"], ours["model_is_better"], ours["examples"]) == ("linear", False, 200)
    assert ours["scores"]["model"]["accuracy"] == pytest.approx(result["final"]["test_accuracy"])
    assert ours["scores"]["model"]["brier"] == pytest.approx(result["final"]["test_brier"], abs=1e-5)
    assert result["verdicts"][0]["headline"] == "The model does worse than a linear model."
    assert command("evaluate", "out", "test.npz", "--json") == 0
    for name, figures in json.loads(capsys.readouterr().out)["baselines"]["y"]["scores"].items():
        assert figures == pytest.approx(ours["scores"][name], abs=1e-5)


def test_a_monitor_that_the_validation_data_cannot_give_is_refused():
    with pytest.raises(InputError, match=r"validation data in validation\.npz has no example with the label 1"):
        started("mlp", table(), validation=table(seed=1) | {"y": np.zeros(40, int)}, monitor="val_pr_auc")


def test_a_monitor_that_turns_nan_ends_the_job_with_the_row():
    validation = table(9000, seed=1)
    validation["X"][100, 0] = np.inf
    run = started("mlp", table(), validation=validation, check="quick", epochs=3, patience=1, model_units=2)
    with pytest.raises(JobError, match=r"val_loss is not finite after epoch 1\. Row 100 of 'X' in validation\.npz"):
        run.train_and_score(())


def test_balanced_class_weights_leave_the_baselines_of_a_regression_head_alone():
    rows = table(100)
    save("train.npz", X=rows["X"], kind=rows["y"], size=rows["X"][:, 0] + rows["X"][:, 2])
    data = prepared(input_keys="X", label_keys="kind,size")
    heads = infer_heads(data.splits, data.statistics, parse_settings({}))[0]
    plain = fit_baselines(data, heads, {}, ALONE)
    balanced = fit_baselines(data, heads, dict.fromkeys(heads, "balanced"), ALONE)
    np.testing.assert_array_equal(balanced["size"]["linear"].bias, plain["size"]["linear"].bias)


def test_the_linear_baseline_reads_a_category_in_any_letter_case():
    rows = pd.DataFrame({"city": ["Ulm", "Graz"] * 50, "noise": np.arange(100.0) % 7, "y": [0, 1] * 50})
    rows.to_csv("train.csv", index=False)
    rows.assign(city=rows.city.str.upper(), noise=rows.noise + 0.5).to_csv("test.csv", index=False)
    assert fit("mlp", "train.csv", test="test.csv")["baselines"]["test"]["y"]["scores"]["linear"]["accuracy"] == 1
