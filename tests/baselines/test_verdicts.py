"""A verdict says what a careful reader of the figures would."""

import numpy as np
import pytest
from scipy.special import expit, ndtri
from sklearn.metrics import roc_auc_score

from support import fit
from tapetrain.base.heads import Head
from tapetrain.baselines.scorecard import scorecard_of
from tapetrain.baselines.verdict import judge


def verdict_on(head, y, model, constant, blocks=None):
    predictions = {"model": model[:, None], "mean": np.full((len(y), 1), constant)}
    scorecard = scorecard_of(head, y[:, None], predictions, {"mean": "the mean"}, np.arange(len(y)), blocks)
    return judge(scorecard, "The model", "test")


@pytest.mark.parametrize("largest", [20, 10**4])
def test_a_small_error_on_series_of_unequal_size_is_clearly_better_than_the_mean(largest):
    shops = np.repeat(np.arange(20), 40)
    sizes = np.append(np.linspace(1, 4, 19), largest)[shops]
    y = sizes * np.random.default_rng(0).normal(1, 0.05, len(shops))
    assert verdict_on(Head("y", "regression", 1), y, sizes, y.mean(), shops).tone == "good"


def test_luck_on_labels_with_outliers_is_hardly_ever_praised():
    random = np.random.default_rng(0)
    labels = (random.standard_t(2, 200) for _ in range(200))
    tones = [verdict_on(Head("y", "regression", 1), y, random.normal(0, 0.2, 200), 0).tone for y in labels]
    assert tones.count("good") <= 5


@pytest.mark.parametrize(("auc", "words"), [(0.6, "somewhat better than chance"), (0.85, "well")])
def test_only_a_high_auc_ranks_well(auc, words):
    random = np.random.default_rng(0)
    y = (random.random(5000) < 0.3) * 1.0
    model = 0.4 * expit(random.normal(size=5000) + y * ndtri(auc) * 2**0.5)
    assert roc_auc_score(y, model) == pytest.approx(auc, abs=0.02)
    assert f"ranks examples {words}," in verdict_on(Head("y", "binary", 1, (0, 1)), y, model, 0.3).headline


def test_on_its_training_data_a_model_is_not_blamed_for_a_baseline_that_remembers_it():
    random = np.random.default_rng(0)
    x = random.normal(size=(90, 60)).astype(np.float32)
    result = fit("mlp", {"X": x, "y": x[:, 0] * 0.5 + x[:, 1] * 0.5}, epochs=15, model_units=8, lr=0.01)
    scores = result["baselines"]["train"]["y"]["scores"]
    assert scores["linear"]["rmse"] < scores["model"]["rmse"] / 2
    assert not any("linear" in verdict["headline"] for verdict in result["verdicts"])


def test_a_refitted_forecast_says_which_weights_each_score_belongs_to(capsys):
    def series(seed):
        return {"X": np.random.default_rng(seed).normal(size=(300, 1)).cumsum(axis=0)}

    result = fit(None, series(0), test=series(1), label_keys="X", window=8, gate="val_rmse<9")
    assert result["scored_weights"] == {
        "train": "before the refit",
        "validation": "before the refit",
        "test": "exported",
    }
    assert "any gate on them, belong to the weights before that" in capsys.readouterr().out
