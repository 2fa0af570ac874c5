"""report.html, read back as a browser would read it. Most summaries are built from arrays, which costs no job."""

import base64
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as reference

from support import fit, metrics_of, serve, table
from tapetrain.base.heads import Head
from tapetrain.base.inputs import Input
from tapetrain.base.runtime import tf
from tapetrain.baselines.scorecard import scorecard_of
from tapetrain.metrics import scores
from tapetrain.report import charts
from tapetrain.report import page as report
from tapetrain.report.head_figures import figures_for
from tapetrain.report.summary import RunSummary, spelt_settings
from tapetrain.report.thresholds import best_thresholds
from tapetrain.report.verdicts import verdicts
from tapetrain.serving.manifest import Manifest
from tapetrain.settings import parse_settings

BINARY = Head("y", "binary", 1, ("well", "ill"), (9, 1), 10)
REGRESSION = Head("y", "regression", 1)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self.pieces = source, [], []
        self.feed(source)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.pieces.append(data)

    def paths(self, style):
        return [found["d"] for tag, found in self.elements if tag == "path" and found["class"] == style]

    def points(self, style):
        return np.array(re.findall(r"[ML](\S+) ([\d.]+)", self.paths(style)[0]), float)


def page_of(summary):
    report.write_report(summary, Path())
    page = Page(Path("report.html").read_text(encoding="utf-8"))
    assert not re.search(
        r"\b(nan|inf|None)\b", page.text + " ".join(attributes.get("d", "") for _, attributes in page.elements)
    )
    return page


def sums_for(head, targets, predictions):
    sums = scores.empty_sums(head)
    targets = np.asarray(targets) if head.indexed else np.reshape(targets, (-1, head.units))
    scores.add(sums, head, targets, np.reshape(predictions, (-1, head.units)).astype(np.float32))
    return sums


def summary_of(*scored, losses=(0.9, 0.5, 0.4), val_losses=(0.9, 0.5, 0.5), exported=-1, status="completed", **changes):
    """`scored` holds a head, its targets and its predictions, for each head."""
    history = [{"epoch": n, "examples": 9, "seconds": 1.0, "loss": loss} for n, loss in enumerate(losses, 1)]
    for record, loss in zip(history, val_losses, strict=False):
        record["val_loss"] = loss
    performance = {"examples_per_second": 9.0 if history else None, "data_wait": None, "peak_memory_bytes": 10**9}
    metrics = {"status": status, "steps": 7, "resumed_from_step": 0, "skipped_steps": 0, "performance": performance}
    sums = {head.name: sums_for(head, *arrays) for head, *arrays in scored}
    settings = changes.get("settings") or parse_settings({}).model_dump(mode="json")
    metrics |= {
        "thresholds": best_thresholds(sums) if val_losses else {},
        "settings": spelt_settings(settings, {}),
        "fingerprints": {"train": "0123abcd"},
        "coverage": {},
        "importance": {},
    }
    fields = {
        "metrics": metrics | {"history": history, "final": history[exported] if history else {}},
        "plan": {"model": "mlp"},
        "monitor": "loss",
        "higher_is_better": {"loss": False},
        "heads": {head.name: head for head, *_ in scored},
        "inputs": {"X": Input((3,), "float32")},
        "request": {"X": np.ones((1, 3), np.float32)},
        "scored_on": "validation" if val_losses else "train",
        "sums": sums,
        "variables": [("dense/kernel", (3, 1), 0.25)],
        "settings": settings,
        "versions": {"tapetrain": "0"},
    }
    scorecards = {head.name: beside_a_constant(head, *arrays) for head, *arrays in scored if head.units < 100}
    return RunSummary(**fields | {"scorecards": {fields["scored_on"]: scorecards}} | changes)


def beside_a_constant(head, targets, predictions):
    targets = np.asarray(targets) if head.indexed else np.reshape(targets, (-1, head.units)).astype(float)
    mean = np.bincount(targets, minlength=head.units) / len(targets) if head.indexed else targets.mean(axis=0)
    predictions = {"model": np.reshape(predictions, (-1, head.units)), "mean": np.tile(mean, (len(targets), 1))}
    return scorecard_of(head, targets, predictions, {"mean": "the mean"}, np.arange(len(targets)), None)


def noisy_binary(count=3000, rate=0.1, signal=2.5, shift=0.0):
    random = np.random.default_rng(0)
    actual = random.random(count) < rate
    logits = signal * (actual - 0.5) + random.normal(size=count) + shift
    return BINARY, actual, (1 / (1 + np.exp(-logits))).astype(np.float32)


def noisy_classes(classes, count=3000):
    random = np.random.default_rng(0)
    actual = random.integers(classes, size=count)
    predicted = np.where(random.random(count) < 0.7, actual, (actual + random.integers(3, size=count)) % classes)
    probabilities = np.zeros((count, classes), np.float32)
    probabilities[np.arange(count), predicted] = 1
    return Head("y", "multiclass", classes, tuple(f"c{n}" for n in range(classes))), actual, probabilities


def headlines(summary):
    return [(verdict.tone, verdict.headline) for verdict in verdicts(summary)]


def test_a_job_writes_a_page_that_stands_alone_and_whose_request_runs(monkeypatch):
    data = {"inputs": table(60)["X"], "y": table(60)["y"], "size": table(60, classes=None)["y"]}
    final = fit(
        "mlp",
        data=data,
        validation_split=0.3,
        test=data | {"inputs": -data["inputs"]},
        label_keys="y,size",
        epochs=3,
        model_units=4,
    )["final"]
    page = Page(Path("out/output/data/report.html").read_text())

    assert not {tag for tag, _ in page.elements} & {"script", "link", "iframe", "a"}
    assert not re.search(r"url\(|@import|https?:", page.source)
    assert f"those of epoch {final['epoch']}" in page.text
    assert f"{final['test_size_rmse']:#.4g} test size_rmse" in page.text
    for words in ("Head y on the test data", "Residuals", "ROC curve", "y_head/kernel 4 × 1", "model_units 4"):  # noqa: RUF001
        assert words in page.text

    monkeypatch.chdir("out")
    names = {}
    exec(next(piece for piece in page.pieces if piece.startswith("import numpy")), names)
    assert {name: tuple(value.shape) for name, value in names["answer"].items()} == {"y": (1, 1), "size": (1, 1)}


def test_a_report_that_fails_costs_a_warning_and_leaves_no_stale_page(monkeypatch, capsys):
    stale = Path("out/output/data/report.html")
    fit(data=table())
    assert stale.exists()
    monkeypatch.setattr(report, "figures_for", lambda *_: 1 / 0)
    assert fit(data=table(), epochs=2)["status"] == "completed"
    assert [path.name for path in stale.parent.iterdir()] == ["metrics.json"]
    assert "report.html is not written (ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("shift", [0, 11])  # At 11 the best threshold is within 1e-5 of 1.
def test_the_suggested_threshold_has_the_best_f1(shift):
    head, actual, probabilities = noisy_binary(shift=shift)
    text = page_of(summary_of((head, actual, probabilities))).text
    threshold = float(re.search(r"Suggested threshold: (\S+)", text)[1])
    precision, recall, _ = reference.precision_recall_curve(actual, probabilities)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    assert reference.f1_score(actual, probabilities > np.float64(threshold)) == pytest.approx(best, abs=2e-3)


@pytest.mark.parametrize(("low", "high", "expected"), [(0.1, 0.9, 0.5), (0.5, 0.9, 0.75), (1 - 2e-7, 1, 1)])
def test_between_classes_that_lie_apart_the_threshold_is_in_the_middle(low, high, expected):
    probabilities = np.array([[low], [high]], np.float32)
    threshold = best_thresholds({"y": sums_for(BINARY, np.array([[0], [1]]), probabilities)})["y"]
    assert threshold == pytest.approx(expected, abs=1e-3)
    assert (probabilities[:, 0] > threshold).tolist() == [False, True]  # NumPy compares these as float32.


def f1_at_each_threshold(actual, probabilities):
    return [reference.f1_score(actual, probabilities >= threshold) for threshold in probabilities]


def test_the_threshold_comes_from_the_validation_data_and_is_judged_on_the_test_data():
    validation, test = table(60, seed=1), table(60, seed=2)
    validation["y"] = validation["X"][:, 0] > 1  # So that the two splits want different thresholds.
    test["y"] = test["X"][:, 0] > -1
    splits = {name: data | {"y": data["y"].astype(int)} for name, data in (("validation", validation), ("test", test))}
    threshold = fit("mlp", data=table(200), **splits, epochs=3, model_units=8, learning_rate=0.03)["thresholds"]["y"]
    on_validation, on_test = serve(X=np.concatenate([validation["X"], test["X"]]))["y"].reshape(2, -1)

    best = max(f1_at_each_threshold(validation["y"], on_validation))
    assert reference.f1_score(validation["y"], on_validation > np.float64(threshold)) == pytest.approx(best)
    f1 = reference.f1_score(test["y"], on_test > np.float64(threshold))
    assert f1 < max(f1_at_each_threshold(test["y"], on_test)) - 0.1
    text = Page(Path("out/output/data/report.html").read_text()).text
    assert f"Suggested threshold: {threshold} " in text
    assert f"On the test data its F1 is {f1:.1%}" in text
    assert Manifest.read(Path("out/model/000000001")).thresholds == metrics_of()["thresholds"] == {"y": threshold}


def test_without_validation_data_no_threshold_is_suggested():
    assert fit("mlp", data=table(), test=table(seed=1), validation_split=0, model_units=4)["thresholds"] == {}
    assert "No threshold is suggested" in Path("out/output/data/report.html").read_text()


def test_a_binary_head_shows_the_matrix_and_the_curve_of_scikit_learn():
    head, actual, probabilities = noisy_binary()
    page = page_of(summary_of((head, actual, probabilities)))
    (tn, fp), (fn, tp) = reference.confusion_matrix(actual, probabilities > 0.5)
    assert f"well ill well {tn:,} {fp:,} ill {fn:,} {tp:,}" in page.text
    across, down = page.points("curve").T
    drawn = np.trapezoid(charts.BOTTOM - down, across) / (charts.RIGHT - charts.LEFT) / (charts.BOTTOM - charts.TOP)
    assert drawn == pytest.approx(reference.roc_auc_score(actual, probabilities), abs=2e-3)


def test_168_classes_become_a_picture_and_a_list_with_the_weakest_first():
    head, actual, probabilities = noisy_classes(168)
    predicted = probabilities.argmax(axis=1)
    figures = figures_for(head, sums_for(head, actual, probabilities))
    expected = np.stack(reference.precision_recall_fscore_support(actual, predicted), axis=1)
    found = {row.label: (row.precision, row.recall, row.f1, row.actual) for row in figures.classes}
    np.testing.assert_allclose([found[label] for label in head.classes], expected)
    np.testing.assert_allclose([row.f1 for row in figures.classes], np.sort(expected[:, 2]))

    matrix = reference.confusion_matrix(actual, predicted)
    first, second, count, _ = figures.mistakes[0]
    assert count == matrix[int(first[1:]), int(second[1:])] == (matrix - np.diag(matrix.diagonal())).max()
    (source,) = (
        attributes["src"]
        for tag, attributes in page_of(summary_of((head, actual, probabilities))).elements
        if tag == "img"
    )
    pixels = tf.io.decode_png(base64.b64decode(source.partition(",")[2])).numpy()
    np.testing.assert_array_equal(pixels[..., 0] < 255, matrix > 0)


def test_5000_classes_and_1000_epochs_make_a_small_page():
    losses = (1 / np.arange(1, 1001)).tolist()
    page = page_of(summary_of(noisy_classes(5000), losses=losses, val_losses=losses))
    assert "The weakest of 5,000 classes" in page.text
    assert page.points("train")[[0, -1], 0].tolist() == pytest.approx([charts.LEFT, charts.RIGHT], abs=10)
    assert len(page.source) < 100_000


def test_multilabel_columns_have_the_figures_of_scikit_learn():
    random = np.random.default_rng(0)
    actual = random.random((500, 3)) < 0.3
    probabilities = np.clip(0.3 * actual + random.random((500, 3)) * 0.7, 0, 1)
    text = page_of(summary_of((Head("y", "multilabel", 3, (0, 1, 2), form="vectors"), actual, probabilities))).text
    rows = zip(*reference.precision_recall_fscore_support(actual, probabilities > 0.5), strict=True)
    assert " ".join(f"{n} {count:.0f} {p:.1%} {r:.1%} {f1:.1%}" for n, (p, r, f1, count) in enumerate(rows)) in text


def test_regression_has_the_percentiles_of_numpy_and_the_rmse_of_scikit_learn():
    random = np.random.default_rng(0)
    actual = random.normal(100, 5, 5000)
    predicted = actual + random.normal(3, 1, 5000)
    quantiles = figures_for(REGRESSION, sums_for(REGRESSION, actual, predicted)).quantiles
    expected = np.percentile(predicted - actual, [float(share[:-1]) for share in quantiles])
    np.testing.assert_allclose(list(quantiles.values()), expected, rtol=0.03)
    text = page_of(summary_of((REGRESSION, actual, predicted))).text
    assert f"its RMSE is {reference.root_mean_squared_error(actual, predicted):.4g}" in text


@pytest.mark.parametrize(
    ("scored", "tone", "words"),
    [
        (noisy_binary(signal=6), "good", "does better than the mean"),
        (noisy_binary(signal=-1, shift=-9), "bad", "no better than guessing"),
        (noisy_binary(shift=2), "good", "does better than the mean"),  # The class is rare, so its ranking decides.
        (noisy_binary(rate=0.4, shift=5), "note", "ranks examples well"),
        ((BINARY, [0, 1] * 10, [0, 1] * 6 + [1, 0] * 4), "bad", "not clearly better"),
        ((BINARY, [0, 0], [0.1, 0.2]), "bad", "no better than guessing"),
        (noisy_classes(5), "good", "does better than the mean"),
        ((REGRESSION, [1, 2, 3], [2, 2, 2.5]), "bad", "not clearly better"),
        ((REGRESSION, [1, 2, 3] * 9, [1, 2, 3] * 9), "good", "does better than the mean"),
        ((REGRESSION, [1, 2, 3], [3, 2, 1]), "bad", "no better than guessing"),
        ((REGRESSION, [1, 2, 3], [1, np.nan, 3]), "bad", "no finite error"),
    ],
)
def test_a_model_is_judged_against_guessing(scored, tone, words):
    ((found_tone, headline),) = headlines(summary_of(scored))
    assert (found_tone, words in headline) == (tone, True)
    assert headline in page_of(summary_of(scored)).text


@pytest.mark.parametrize(
    ("val_losses", "exported", "expected"),
    [
        ((0.9, 0.5, 0.6, 0.7, 0.8), -1, [("bad", "The model overfits after epoch 2.")]),
        ((0.9, 0.5, 0.6, 0.7, 0.8), 1, [("note", "The model overfits after epoch 2.")]),
        (
            (0.9, 0.8, 0.8, 0.8, 0.8),
            -1,
            [("bad", "The model overfits, or the validation data is unlike the training data.")],
        ),
        ((0.9, 0.5, 0.3, 0.2, 0.4), 3, []),  # One bad epoch.
        ((0.9, 0.5, 0.3, 0.31, 0.31), 2, []),
        ((0.9, 0.5, 0.4, 0.3, 0.2), -1, [("note", "The model is still improving: train longer.")]),
    ],
)
def test_overfitting_is_told_from_noise(val_losses, exported, expected):
    assert headlines(summary_of(losses=(0.9, 0.5, 0.3, 0.2, 0.1), val_losses=val_losses, exported=exported)) == expected


def test_no_advice_names_what_is_set_and_no_model_overfits_that_never_fitted():
    curves = {"losses": (0.9, 0.5, 0.3, 0.2, 0.1), "val_losses": (0.9, 0.5, 0.6, 0.7, 0.8), "exported": 1}
    assert "patience" in verdicts(summary_of(**curves))[0].detail
    assert "patience" not in verdicts(summary_of(**curves, stopped_early=True))[0].detail
    assert not verdicts(summary_of(**curves, has_fitted=False))


def test_a_model_is_not_praised_for_its_training_data():
    summary = summary_of(noisy_binary(signal=6), losses=(0.9,), val_losses=(), too_small_to_spare=True)
    ((tone, headline, detail),) = verdicts(summary)
    assert tone == "note" and "no measure of the model" in headline and "too small" in detail


@pytest.mark.parametrize(("signal", "is_said"), [(0.5, True), (2.4, False)])
def test_a_test_score_far_below_the_validation_score_is_said(signal, is_said):
    by_split = {"validation": noisy_binary(), "test": noisy_binary(signal=signal)}
    scorecards = {split: {"y": beside_a_constant(*scored)} for split, scored in by_split.items()}
    found = verdicts(summary_of(by_split["test"], scored_on="test", scorecards=scorecards))
    assert any("far worse on the test data" in verdict.headline for verdict in found) == is_said


def test_a_classifier_gets_a_reliability_plot_and_class_weights_their_inflation():
    _, actual, probabilities = scored = noisy_binary(shift=1)
    text = page_of(summary_of(scored, class_weighted=("y",))).text
    assert f"Reliability, Brier score {reference.brier_score_loss(actual, probabilities):.4f}" in text
    assert f"{probabilities.mean() / actual.mean():.1f} times its real share" in text


def test_a_short_run_that_is_still_improving_names_its_last_epoch():
    summary = summary_of(losses=(0.9, 0.5, 0.3), val_losses=(0.9, 0.5, 0.4), exported=-1)
    assert "fell from 0.5 to 0.4 in the last epoch. " in verdicts(summary)[-1].detail


def test_the_exported_epoch_is_marked_and_a_null_leaves_a_gap():
    page = page_of(summary_of(losses=(0.9, 0.7, None, 0.4, 0.3), val_losses=(None,) * 5, exported=1))
    assert re.sub(r"[^ML]", "", page.paths("train")[0]) == "MLML"
    assert not page.paths("validation")
    assert set(page.points("rule")[:, 0]) == {page.points("train")[1, 0]}
    assert "loss 0.7000 n/a" in page.text


def test_one_epoch_with_no_labels_and_no_validation_data():
    page = page_of(summary_of(losses=(0.0,), val_losses=()))
    assert len(page.points("train dots")) == 1
    assert "Nothing here was measured on new examples" in page.text
    assert "Training report: no labels" in page.text


def test_a_run_stopped_within_its_first_epoch():
    variables = [("dense/kernel", (3, 1), float("nan")), ("scale", (), 0.0)]
    stopped = summary_of(losses=(), status="stopped", heads={"y": BINARY}, variables=variables)
    text = page_of(stopped).text
    for words in ("stopped before its end", "were not scored", "those of step 7", "No epoch was finished", "scalar"):
        assert words in text


@pytest.mark.parametrize("classes", [2, 20])
def test_users_text_stays_text(classes):
    def page_with(text):
        head, *arrays = noisy_classes(classes, 200)
        head = Head(text, "multiclass", classes, tuple(f"{text}{n}" for n in range(classes)))
        settings = parse_settings({"weight_key": text[:-1], f"model_{text}": json.dumps([text])})
        return page_of(
            summary_of(
                (head, *arrays),
                plan={"model": text, text: text},
                variables=[(text, (1,), 1.0)],
                higher_is_better={"loss": False, text: True},
                settings=settings.model_dump(),
            )
        )

    hostile, plain = page_with("\"'></style><script>alert(1)</script>{{ 7 * 7 }}&amp;\x1b\udcff"), page_with("plain")
    assert [(tag, list(found)) for tag, found in hostile.elements] == [(t, list(f)) for t, f in plain.elements]
    assert r"<script>alert(1)</script>{{ 7 * 7 }}&amp;\x1b\udcff1" in hostile.text
