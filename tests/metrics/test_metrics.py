"""Metrics against scikit-learn and Keras, on the model's own predictions."""

import keras
import numpy as np
import pytest
from sklearn import metrics

from support import fit, serve, started, table, trained
from tapetrain import InputError
from tapetrain.base.heads import Head
from tapetrain.metrics import scores as built_in


def validated(train, validation, model=None, **settings):
    run = trained(model, train, validation=validation, micro_batch_size=23, **settings)
    record = {
        name.removeprefix("val_"): value for name, value in run.trainer.state.history[0].items() if "val_" in name
    }
    return record, run.trainer.model(validation["X"]).numpy().astype(np.float64)


@pytest.mark.parametrize("columns", [1, 3])
def test_binary_and_multilabel(columns):
    x = table(900)["X"]
    y = np.squeeze(x[:, :columns] + np.random.default_rng(1).normal(size=(900, columns)) > 1)
    chosen = "accuracy,precision,recall,roc_auc,pr_auc,tp,fp,tn,fn"
    found, scores = validated({"X": x[:400], "y": y[:400]}, {"X": x[400:], "y": y[400:]}, lr=0.02, metrics=chosen)
    y, scores = y[400:].ravel(), scores.ravel()
    tn, fp, fn, tp = metrics.confusion_matrix(y, scores > 0.5).ravel()
    assert tp > 0
    expected = {
        "loss": metrics.log_loss(y, scores),
        "accuracy": metrics.accuracy_score(y, scores > 0.5),
        "precision": metrics.precision_score(y, scores > 0.5),
        "recall": metrics.recall_score(y, scores > 0.5),
        "roc_auc": metrics.roc_auc_score(y, scores),
        "pr_auc": metrics.average_precision_score(y, scores),
    }
    assert found == pytest.approx(expected | {"tp": tp, "fp": fp, "tn": tn, "fn": fn}, abs=3e-4)


def test_multiclass_with_class_weights_and_keras_metrics():
    validation = table(101, classes=4, seed=1)
    chosen = "accuracy,precision,recall,sparse_top_k_categorical_accuracy,categorical_crossentropy"
    found, scores = validated(table(100, classes=4), validation, metrics=chosen, class_weight={0: 3})
    y, predicted = validation["y"], scores.argmax(axis=1)
    losses = -np.log(scores[np.arange(101), y])
    expected = {
        "loss": np.mean(losses * np.where(y == 0, 3, 1)),
        "accuracy": metrics.accuracy_score(y, predicted),
        "precision": metrics.precision_score(y, predicted, average="macro", zero_division=0),
        "recall": metrics.recall_score(y, predicted, average="macro"),
        "sparse_top_k_categorical_accuracy": 1.0,
        "categorical_crossentropy": losses.mean(),
    }
    assert found == pytest.approx(expected, abs=1e-5)


def test_regression():
    validation = table(77, classes=None, seed=1)
    found, values = validated(table(classes=None), validation, model="mlp")
    error = metrics.mean_squared_error(validation["y"], values)
    expected = {"loss": error, "rmse": error**0.5, "mae": metrics.mean_absolute_error(validation["y"], values)}
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_compiled_models_metrics_equal_evaluate():
    def build():
        model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)])
        chosen = [keras.metrics.AUC(from_logits=True), keras.metrics.BinaryAccuracy(threshold=1.0)]
        model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True), metrics=chosen)
        return model

    model, validation = build(), table(60, seed=1)
    found, _ = validated(table(), validation, model)
    assert list(found) == ["loss", "auc", "binary_accuracy"]
    assert list(found.values()) == pytest.approx(model.evaluate(*validation.values(), verbose=0), abs=1e-5)


def test_an_undefined_metric_is_null():
    result = fit(None, table(), validation={"X": table()["X"], "y": np.zeros(40, int)}, allow_overlap=True)
    assert result["final"]["val_roc_auc"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": "rmse"}, "'y' is binary"),
        ({"metrics": "acuracy"}, "no built-in and no Keras metric"),
        ({"monitor": "val_loss"}, "Add validation data"),
        ({"monitor": "rocauc"}, "Did you mean 'roc_auc'"),
        ({"loss": "mse2"}, "loss cannot be"),
    ],
)
def test_unknown_names_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        started(None, table(), **settings)


def test_early_stopping_exports_the_best_epoch_and_scores_the_test_with_it():
    # Validation labels are the opposite of the training labels, so the first epoch is the best.
    opposite = {"X": table()["X"], "y": 1 - table()["y"]}
    test = table(30, seed=2)
    result = fit("mlp", table(), validation=opposite, allow_overlap=True, test=test, epochs=20, patience=2, lr=0.02)
    assert (len(result["history"]), result["final"]["epoch"]) == (3, 1)
    assert result["final"]["val_loss"] == pytest.approx(
        metrics.log_loss(opposite["y"], serve(X=opposite["X"])["y"]), rel=1e-5
    )
    assert result["final"]["test_loss"] == pytest.approx(metrics.log_loss(test["y"], serve(X=test["X"])["y"]), rel=1e-5)


def test_a_metric_that_should_rise_is_watched_that_way():
    run = trained("mlp", table(200), validation=table(seed=1), epochs=4, monitor="val_roc_auc")
    values = [record["val_roc_auc"] for record in run.trainer.state.history]
    assert run.trainer.state.best_epoch == np.argmax(values) + 1 > 1


@pytest.mark.parametrize("deviation", [1e-4, 1e-3, 1e-2, 0.03])
@pytest.mark.parametrize("centre", [0, -3.3])
def test_the_areas_hold_when_the_scores_lie_close_together(centre, deviation):
    random, head = np.random.default_rng(0), Head("y", "binary", 1, (0, 1))
    actual = random.random(4000) < 0.2
    logits = centre + deviation * (random.normal(size=4000) + 1.9 * actual)
    logits[:20] = random.normal(0, 4, 20)  # A few far from the rest.
    probabilities = (1 / (1 + np.exp(-logits))).astype(np.float32)
    sums = built_in.empty_sums(head)
    built_in.add(sums, head, actual[:, None], probabilities[:, None])
    found = built_in.values(sums, head)
    assert found["roc_auc"] == pytest.approx(metrics.roc_auc_score(actual, probabilities), abs=0.005)
    assert found["pr_auc"] == pytest.approx(metrics.average_precision_score(actual, probabilities), abs=0.005)
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(actual, probabilities), abs=5e-4)
