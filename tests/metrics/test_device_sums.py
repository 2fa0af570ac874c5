"""Predictions that the device counts, against the same ones counted by NumPy on the host."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from support import assert_identical, started, trained, without_times
from tapetrain.base.heads import MASKED, Head
from tapetrain.metrics import device_sums
from tapetrain.metrics.keras_metrics import KerasMetric
from tapetrain.metrics.scorer import Scorer
from tapetrain.training import inner_loop


def example(task, units, form):
    random = np.random.default_rng(units)
    shape = (7, 40, units)
    scores = random.normal(0, 8, shape).astype(np.float32)  # Wide enough to give probabilities of 0 and 1.
    if task == "regression":
        return random.normal(3, 1, shape).astype(np.float32), scores
    if task != "multiclass":
        return random.integers(0, 2, shape).astype(np.float32), tf.sigmoid(scores).numpy()
    classes, probabilities = random.integers(0, units, shape[:2], np.int32), tf.nn.softmax(scores / 8).numpy()
    classes[0] = probabilities[0].argmax(-1)
    if form == "vectors":  # A row of zeros has no label.
        return np.float32(np.eye(units)[classes] * (random.random((*shape[:2], 1)) < 0.9)), probabilities
    return classes, probabilities


@pytest.mark.parametrize(
    ("task", "units", "form", "metric"),
    [
        ("regression", 3, "values", "mean_absolute_percentage_error"),
        ("binary", 1, "values", "binary_crossentropy"),
        ("multilabel", 4, "values", "binary_accuracy"),
        ("multiclass", 9, "vectors", "categorical_crossentropy"),
        ("multiclass", 600, "values", "sparse_top_k_categorical_accuracy"),
    ],
)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_each_task_with_masked_labels(task, units, form, metric, on_gpu, monkeypatch):
    monkeypatch.setattr(device_sums.keras_compat, "sees_gpu", lambda: on_gpu)
    head = Head("y", task, units, tuple(range(max(units, 2))), (1, 1), 2, positions=(40,), form=form)
    targets, predictions = example(task, units, form)
    predictions[2, 25:] = predictions[5] = MASKED
    chosen = [KerasMetric(metric, head, wants_logits=False, taken=[])]
    scorer, summer = Scorer({"y": head}, {"y": chosen}), device_sums.DeviceSums(head, chosen)
    expected, found = scorer.empty(), scorer.empty()
    scorer.add_predictions(expected, "y", targets[None], predictions[None])
    traced = tf.function(summer, autograph=False).get_concrete_function(targets, predictions)
    assert any("Bincount" in operation.type for operation in traced.graph.get_operations()) != on_gpu
    parts = traced(targets, predictions)
    scorer.add_sums(found, "y", {name: part.numpy()[None] for name, part in parts.items()})
    for name, total in expected.scores["y"].items():
        assert total.any()
        np.testing.assert_allclose(found.scores["y"][name], total, rtol=1e-5 if total.dtype.kind == "f" else 0)


def tagger():
    stack = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((30,), dtype="int32"), *stack])


def tagged(count=20):
    random = np.random.default_rng(count)
    x = random.integers(1, 9, (count, 30)) * (np.arange(30) < random.integers(1, 31, (count, 1)))
    return {"X": x, "y": np.where(random.random(x.shape) < 0.1, -1, x % 3)}


@pytest.mark.usefixtures("equal_bits")
def test_a_job_gives_the_same_history_and_copies_no_prediction(monkeypatch):
    job = {"batch_size": 8, "micro_batch_size": 4, "ignore_label": -1, "validation": tagged(7)}
    job["metrics"] = "accuracy,f1,sparse_categorical_crossentropy"
    on_host = trained(tagger, tagged(), **job)
    monkeypatch.setattr(device_sums, "LEAST_PREDICTIONS", 0)
    on_device = trained(tagger, tagged(), **job)
    assert without_times(on_device.trainer.state.history)[0] == pytest.approx(
        without_times(on_host.trainer.state.history)[0]
    )
    assert_identical(*([run.trainer.state.last_sums.scores["y"]["confusion"]] for run in (on_device, on_host)))
    for run, copied in ((on_host, True), (on_device, False)):
        assert any(output.shape.rank == 4 for output in run.trainer.runner.training.loop.graph.outputs) == copied


def test_a_metric_that_is_no_mean_gets_the_predictions(monkeypatch):
    monkeypatch.setattr(device_sums, "LEAST_PREDICTIONS", 0)
    run = started(tagger, tagged(), ignore_label=-1, metrics="accuracy,F1Score")
    assert any(output.shape.rank == 4 for output in run.trainer.runner.training.loop.graph.outputs)


def test_large_regression_under_xla_leaves_out_a_skipped_step(monkeypatch):
    def build():
        return keras.Sequential([keras.Input((2**13, 2)), layers.Activation("exponential"), layers.Dense(2)])

    monkeypatch.setattr(inner_loop, "CALL_SECONDS", 10)
    x, y = np.random.default_rng(0).normal(size=(2, 16, 2**13, 2)).astype(np.float32)
    x[5, 0] = 100
    run = trained(build, {"X": x, "y": y}, batch_size=4, shuffle=False, lr=0, xla=True)
    residuals = np.delete(run.trainer.model(x).numpy() - y, range(4, 8), 0)
    assert run.trainer.runner.training.xla and run.trainer.state.skipped == 1
    assert not any(output.shape.rank == 4 for output in run.trainer.runner.training.loop.graph.outputs)
    assert run.trainer.state.history[0]["mae"] == pytest.approx(abs(residuals).mean(), rel=1e-5)
    assert run.trainer.state.last_sums.scores["y"]["residuals"].sum() == residuals.size
