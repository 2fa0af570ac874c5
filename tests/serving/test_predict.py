"""`predict` and `evaluate`, against the job's own figures, the model as TensorFlow alone loads it, and scikit-learn."""

import csv
import json
import os
import re
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as reference

from support import ROOT, command, fit, metrics_of, objects, real_archive, save, serve, table
from tapetrain.base.heads import Head
from tapetrain.base.inputs import Input
from tapetrain.base.runtime import keras
from tapetrain.data.windows import Windows
from tapetrain.formats import members
from tapetrain.program.losses import CompiledLoss
from tapetrain.program.network import Network
from tapetrain.program.objective import Objective
from tapetrain.program.outputs import HeadOutput
from tapetrain.serving.answers import Answer
from tapetrain.serving.csv_text import column_names
from tapetrain.serving.losses import LossSums, stored_losses
from tapetrain.serving.manifest import Manifest, StoredLoss
from tapetrain.serving.writing import write_csv


def rows(count, seed=0):
    x = table(count, seed=seed)["X"]
    return {
        "X": x,
        "is ill": np.where(x[:, 0] > 0, "yes", "no"),
        "grade": np.digitize(x[:, 1], [-0.5, 0.5]) * 10 + 10,
        "tags": (x[:, :3] > 0).astype(np.int8),
        "hot": np.eye(3)[x[:, 2:].argmax(axis=1)],
        "size": x[:, 0] * 2 + x[:, 4],
    }


def trained_in(factory, data, model=None, **settings):
    folder = factory.mktemp("run")
    for split in settings.keys() & {"validation", "test"}:
        settings[split] = save(folder / f"{split}.npz", **settings[split])
    fit(model, save(folder / "train.npz", **data), output=folder, **settings)
    return folder


@pytest.fixture(scope="module")
def many_heads(tmp_path_factory):
    data = rows(200)
    settings = {"label_keys": list(data)[1:], "positive_label": {"is_ill": "no"}, "epochs": 5}
    settings |= {"class_weight": {"grade": "balanced"}, "loss_weights": {"size": 2}, "label_smoothing": 0.05}
    return trained_in(tmp_path_factory, data, "mlp", validation=rows(80, seed=2), test=rows(90, seed=3), **settings)


@pytest.fixture(scope="module")
def one_head(tmp_path_factory):
    return trained_in(tmp_path_factory, table(), model="mlp", model_units=4)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    def build():
        tokens = keras.Input((None,), dtype="int16")
        mixed = keras.layers.Conv1D(3, 3, padding="same", activation="softmax")(keras.layers.Embedding(9, 4)(tokens))
        return keras.Model(tokens, mixed)

    return trained_in(tmp_path_factory, sentences(12), build, test=sentences(9))


FORMULAS = np.array(["=1+1", "label", '@a,"b"\r+c', "-1"])


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    """The model masks padding, one head has a label to ignore, and the other's scores are served unchanged."""

    def build():
        tokens = keras.Input((4,), dtype="int32")
        steps = keras.layers.Embedding(9, 4, mask_zero=True)(tokens)
        scores = keras.layers.Rescaling(400)(keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(steps)))
        return keras.Model(tokens, {"tag": keras.layers.Dense(4, "softmax")(steps), "odd": scores})

    def data(seed):
        random = np.random.default_rng(seed)
        tokens = random.integers(1, 9, (60, 4)) * (np.arange(4) < random.integers(1, 5, (60, 1)))
        return {"X": tokens, "tag": np.where(tokens == 8, "?", FORMULAS[tokens % 4]), "odd": tokens[:, 0] % 2}

    settings = {"label_keys": "tag,odd", "ignore_label": {"tag": "?"}, "outputs": {"odd": "raw"}}
    return trained_in(tmp_path_factory, data(0), build, test=data(1), **settings)


def sentences(count):
    random = np.random.default_rng(count)
    tokens = [random.integers(9, size=random.integers(2, 6)).astype(np.int16) for _ in range(count)]
    return {"X": objects(tokens), "y": objects([np.array(["det", "noun", "verb"])[row % 3] for row in tokens])}


def predict(model, path, *flags):
    assert command("predict", model, path, "--output", "predictions.npz", *flags) == 0
    with np.load("predictions.npz") as archive:
        return dict(archive)


def printed(capsys):
    return {name: float(value) for name, value in re.findall(r"(\w+)=(\S+);", capsys.readouterr().out)}


def evaluate(capsys, model, path, *flags):
    capsys.readouterr()
    assert command("evaluate", model, path, "--json", *flags) == 0
    return json.loads(capsys.readouterr().out)


def csv_columns(model, path, *flags):
    assert command("predict", model, path, "--output", "predictions.CSV", *flags) == 0
    with open("predictions.CSV", newline="") as file:
        return {name: cells for name, *cells in zip(*csv.reader(file), strict=True)}


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


def test_every_kind_of_head_gives_its_outputs_its_labels_and_its_metrics(many_heads, capsys):
    data = rows(150, seed=1)
    found, values = predict(many_heads, save("new.npz", **data), "--batch-size", 64), printed(capsys)
    served = serve(many_heads, X=data["X"])
    labels = {
        "is_ill_label": np.where(served["is_ill"][:, 0] > 0.5, "no", "yes"),
        "grade_label": np.array([10, 20, 30])[served["grade"].argmax(axis=1)],
        "tags_label": served["tags"] > 0.5,
        "hot_label": served["hot"].argmax(axis=1),
    }
    assert found.keys() == served.keys() | labels.keys()
    for name in served:
        assert_close(found[name], served[name])
    for name in labels:
        np.testing.assert_array_equal(found[name], labels[name])
    expected = {
        "is_ill_recall": reference.recall_score(data["is ill"], labels["is_ill_label"], pos_label="no"),
        "is_ill_roc_auc": reference.roc_auc_score(data["is ill"] == "no", served["is_ill"]),
        "grade_accuracy": reference.accuracy_score(data["grade"], labels["grade_label"]),
        "tags_precision": reference.precision_score(data["tags"], labels["tags_label"], average="micro"),
        "hot_recall": reference.recall_score(data["hot"].argmax(axis=1), labels["hot_label"], average="macro"),
        "size_rmse": reference.root_mean_squared_error(data["size"], served["size"]),
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected, abs=5e-4)


def test_labels_that_do_not_suit_cost_only_their_own_metrics(many_heads, capsys):
    data = rows(30)
    data |= {"grade": data["grade"] + 1, "tags": data["tags"] * 2, "hot": np.ones((30, 1)), "size": np.full(30, np.nan)}
    assert len(predict(many_heads, save("new.npz", **data))["grade"]) == 30
    out, err = capsys.readouterr()
    assert set(re.findall(r"(\w+)_(?:accuracy|rmse)=", out)) == {"is_ill"}
    assert set(re.findall(r"The head '(\w+)' is not scored", err)) == {"grade", "tags", "hot", "size"}


@pytest.mark.parametrize("name", ["many_heads", "tagger", "padded"])
def test_evaluate_gives_the_jobs_own_test_metrics_and_writes_nothing(name, request, capsys):
    run = request.getfixturevalue(name)
    final, files = metrics_of(run)["final"], sorted(run.rglob("*"))
    expected = {key[5:]: value for key, value in final.items() if key.startswith("test_")}
    found = evaluate(capsys, run, run / "test.npz", "--batch-size", 32)
    if name == "padded":  # One of its heads has raw scores.
        assert not any(key.endswith("loss") for key in found)
        expected = {key: value for key, value in expected.items() if not key.endswith("loss")}
    assert expected
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert (sorted(run.rglob("*")), os.listdir()) == (files, [])


def one_layer(**arguments):
    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, **arguments)])


@pytest.mark.parametrize(
    ("loss", "layer", "is_stored"),
    [
        ({}, {"activation": "sigmoid"}, True),
        ({}, {"activation": "hard_sigmoid"}, False),
        ({"label_smoothing": 0.1}, {"activation": "sigmoid"}, False),
        ({"reduction": "sum"}, {"activation": "sigmoid"}, False),
        ({}, {"activation": "sigmoid", "activity_regularizer": "l2"}, False),
    ],
)
def test_a_loss_is_stored_only_if_the_outputs_give_it(loss, layer, is_stored):
    network = Network(one_layer(**layer), {"X": Input((5,), "float32")}, ["y"], {"X": table(2)["X"]})
    output = HeadOutput(Head("y", "binary", 1, (0, 1)), "sigmoid")
    compiled = CompiledLoss(output, keras.losses.BinaryCrossentropy(**loss), 1.0, None, weighted=False)
    objective = Objective(network, {"y": output}, {"y": compiled})
    expected = {"y": StoredLoss("binary_crossentropy", 1.0, 0.0, None, None)}
    assert stored_losses(objective) == (expected if is_stored else {})


def test_a_job_with_sample_weights_stores_no_loss():
    fit(one_layer(), table() | {"sample_weight": np.arange(40.0)})
    assert not Manifest.read(Path("out/model/000000001")).losses


def loss_of(probabilities, labels, mask=None):
    head = Head("y", "binary", 1, (0, 1), positions=(len(labels),))
    sums = LossSums({"y": head}, {"y": StoredLoss("binary_crossentropy", 2.0, 0.0, [1.0, 3.0], None)})
    masks = {"y": np.array([mask])} if mask else {}
    sums.add(Answer(np.arange(1), {"y": np.float32([probabilities])[..., None]}, masks, {"y": np.array([labels])}, {}))
    return sums.values(name_heads=False)


def test_the_loss_is_not_capped_and_is_not_guessed_where_a_probability_has_rounded(capsys):
    weighted = 2 * (-3 * np.log(1e-20) - np.log(0.25)) / 3
    assert loss_of([1e-20, 0.75, 1, 1], [1, 0, 1, 0], [True, True, True, False]) == {"loss": pytest.approx(weighted)}
    assert not capsys.readouterr().err
    assert loss_of([1.0], [0]) == {"loss": None}
    assert "loss is not known, except that it is at least 31.88" in capsys.readouterr().err


def test_predict_says_when_it_leaves_out_the_windows_that_forecast(one_head, capsys):
    path = shutil.copytree(one_head / "model/000000001", Path("copy")) / "assets.extra/tapetrain.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"windows": {"window": 5, "horizon": 1}}))
    series = save("series.npz", X=np.arange(8.0), y=np.arange(8) % 2)
    for flags, count in (((), 3), (("--label-keys", "[]"), 4)):
        assert len(predict("copy", series, *flags)["y"]) == count
        assert ("are left out" in capsys.readouterr().out) == (not flags)


def test_an_overflow_in_the_model_gets_a_warning(capsys):
    x = np.float32([[0] * 5] * 3 + [[-3.4e38] * 5] * 2)
    found = predict(ROOT / "tests/stored/model-v1", save("new.npz", X=x), "--batch-size", 2)
    assert np.isnan(found["y"]).any(axis=1).tolist() == [False] * 3 + [True] * 2
    assert "gives NaN for 2 examples, first in row 3" in capsys.readouterr().err


@pytest.mark.parametrize("given", ["0.55", "best"])
def test_a_threshold_moves_the_labels_and_the_counts_but_not_the_areas(many_heads, capsys, given):
    path, data = many_heads / "test.npz", rows(90, seed=3)
    thresholds = metrics_of(many_heads)["thresholds"] if given == "best" else {"is_ill": 0.55, "tags": 0.55}
    found, values = predict(many_heads, path, "--threshold", given), printed(capsys)
    ill, tags = (found[name].astype(float) > thresholds[name] for name in ("is_ill", "tags"))
    assert (tags != (found["tags"] > 0.5)).any()
    np.testing.assert_array_equal(found["is_ill_label"], np.where(ill[:, 0], "no", "yes"))
    np.testing.assert_array_equal(found["tags_label"], tags)
    expected = {
        "is_ill_recall": reference.recall_score(data["is ill"] == "no", ill),
        "tags_f1": reference.f1_score(data["tags"], tags, average="micro"),
        "tags_roc_auc": metrics_of(many_heads)["final"]["test_tags_roc_auc"],
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    evaluated = evaluate(capsys, many_heads, path, "--threshold", given)
    assert {
        name: value for name, value in evaluated.items() if not name.endswith(("loss", "baselines"))
    } == pytest.approx(values, rel=1e-5)


def test_a_threshold_that_cannot_apply_is_refused(one_head, capsys):
    stored = ROOT / "tests/stored/model-v1"
    old = shutil.copytree(one_head / "model/000000001", Path("old"))
    manifest = json.loads((old / "assets.extra/tapetrain.json").read_text())
    del manifest["thresholds"]
    (old / "assets.extra/tapetrain.json").write_text(json.dumps(manifest))
    for model, given, words in (
        (old, "best", "holds no best threshold for 'y'"),
        (stored, "0.3", "this model has none"),
        *((one_head, text, "neither a number from 0 to 1 nor best") for text in ("1.5", "nan", "high")),
    ):
        assert command("evaluate", model, one_head / "train.npz", "--threshold", given) == 2
        assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ({}, "has no labels to score against: no array 'is ill'"),
        ({"grade": np.arange(2)}, "the arrays differ in length"),
        ({"grade": np.full(9, 7)}, "has the label 7"),
        ({"hot": np.zeros((9, 3))}, "exactly one 1"),
    ],
)
def test_evaluate_fails_where_predict_would_only_warn(many_heads, capsys, labels, words):
    assert command("evaluate", many_heads, save("new.npz", X=rows(9, seed=77)["X"], **labels)) == 2
    assert words in capsys.readouterr().err


def test_evaluate_scores_the_heads_that_have_labels_and_names_the_others(many_heads, capsys):
    assert command("evaluate", many_heads, save("new.npz", X=rows(9, seed=77)["X"], **{"is ill": ["no"] * 9})) == 0
    out, err = capsys.readouterr()
    assert "no array 'grade', 'tags', 'hot', 'size'" in err
    assert re.search(r"Scored 9 examples.*is_ill_roc_auc +undefined", out, re.DOTALL)


def test_the_csv_holds_exactly_what_the_npz_does_with_the_ids_of_every_shard(many_heads):
    ids = ["a", "ü", "007", "a much longer one", 'with "quotes",\nand a line']
    save("shards/1.npz", X=rows(5)["X"][:2], id=ids[:2], big=[2**62 + 1, -3], size=[1, 2])
    save("shards/2.npz", X=rows(5)["X"][2:], id=objects(ids[2:]), big=[4, 5, 6], size=[3, 4, 5])
    arrays, columns = (
        read(many_heads, "shards", "--id-key", "id", "--batch-size", 3) for read in (predict, csv_columns)
    )
    assert arrays["id"].tolist() == columns["id"] == ids
    assert " ".join(columns) == (
        "id grade_10 grade_20 grade_30 grade_label hot_0 hot_1 hot_2 hot_label is_ill is_ill_label size "
        "tags_0 tags_1 tags_2 tags_label_0 tags_label_1 tags_label_2"
    )
    cells = iter(columns.values())
    for values in arrays.values():
        for expected in values.reshape(5, -1).T:
            np.testing.assert_array_equal(np.array(next(cells)).astype(values.dtype), expected)
    assert csv_columns(many_heads, "shards", "--id-key", "big")["big"][:2] == [str(2**62 + 1), "-3"]
    named_like_a_head = predict(many_heads, "shards", "--id-key", "size")
    assert named_like_a_head["size_"].tolist() == [1, 2, 3, 4, 5]
    assert_close(named_like_a_head["size"], arrays["size"])


def test_no_text_in_a_csv_is_a_formula(padded, capsys):
    ids = [b"=A1", b" +A1", b"\tA1", b"-2+3", b"-2.5e3", b"a=1", b"a\r=1", b"\xff"]
    path = save("new.npz", X=np.arange(32).reshape(8, 4) % 9, **{"=id": ids})
    columns, arrays = csv_columns(padded, path, "--id-key", "=id"), predict(padded, path)
    assert columns["'=id"] == ["'=A1", "' +A1", "'\tA1", "'-2+3", "-2.5e3", "a=1", "a\r=1", r"\xff"]
    safe = {"=1+1": "'=1+1", "label": "label", FORMULAS[2]: f"'{FORMULAS[2]}", "-1": "-1"}
    labels = [columns[f"tag_label_{step}"] for step in range(4)]
    assert labels == [[safe[label] for label in step] for step in arrays["tag_label"].T]
    assert any(cell.startswith("'") for step in labels for cell in step)
    assert_close(np.float32(columns["tag_2_=1+1"]), arrays["tag"][:, 2, 1])
    assert "would run as a formula" in capsys.readouterr().err


def test_a_class_named_label_gets_a_column_of_its_own():
    assert column_names({"y": (2,), "y_label": ()}, {"y": ("label", "label_")}) == ["y_label_", "y_label__", "y_label"]


def test_ids_follow_examples_of_different_lengths_which_fit_no_csv(tagger, capsys):
    path = save("new.npz", **sentences(9), id=np.arange(9) * 3)
    assert predict(tagger, path, "--id-key", "id", "--batch-size", 4)["id"].tolist() == list(range(0, 27, 3))
    assert command("predict", tagger, path, "--output", "p.csv") == 2
    assert "they fit no table" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["new.npz", "predictions.npz"]


def test_shards_keep_their_order_however_they_were_saved(one_head, capsys, monkeypatch):
    monkeypatch.setattr(members, "CHUNK_BYTES", 256)  # So that the columns' chunks end at different rows.
    x, y = table(300, seed=1).values()
    save("shards/part-1.npz", X=np.asfortranarray(x[:100]), y=y[:100])
    np.savez_compressed("shards/part-2.npz", X=x[100:207].astype(">f8"), y=y[100:207])
    np.savez_compressed("shards/part-10.npz", X=np.asfortranarray(x[207:]), y=y[207:])
    found = predict(one_head / "model", "shards", "--batch-size", 17)
    assert_close(found["y"], serve(one_head, X=x)["y"])
    assert printed(capsys)["accuracy"] == pytest.approx(reference.accuracy_score(y, found["y_label"]), abs=1e-6)


def test_examples_of_different_lengths_come_back_in_order_as_numbered_members(tagger, capsys):
    data = sentences(23)
    found = predict(tagger / "model/000000001", save("new.npz", **data), "--batch-size", 10)
    assert len(found) == 2 * 23
    by_length = {n: [row for row, tokens in enumerate(data["X"]) if len(tokens) == n] for n in range(2, 6)}
    for numbers in by_length.values():
        expected = serve(tagger, X=np.stack(data["X"][numbers]))["y"]
        assert_close(np.stack([found[f"y/{number}"] for number in numbers]), expected)
    labels = np.concatenate([found[f"y_label/{number}"] for number in range(23)])
    accuracy = reference.accuracy_score(np.concatenate(data["y"]), labels)
    assert printed(capsys)["accuracy"] == pytest.approx(accuracy, abs=1e-6)


def test_a_model_without_labels_gives_its_outputs_for_several_inputs(tmp_path_factory):
    def build():
        left, right = keras.Input((None, 2), name="left"), keras.Input((5,), name="right")
        gap = keras.layers.Dense(5)(keras.layers.GlobalAveragePooling1D()(left)) - right
        return keras.Model({"left": left, "right": right}, {"error": keras.ops.mean(gap * gap, axis=1)})

    left = objects([np.full((3 + n % 2, 2), n, np.float32) / 8 for n in range(8)])
    right = table(8)["X"]
    data = {"left": left, "right": right}
    run = trained_in(tmp_path_factory, data, build, input_keys="left,right", label_keys=[], objective="error")
    found = predict(run, save("new.npz", b=right, a=left), "--input-keys", "a,b")
    assert list(found) == ["error"]
    for start in (0, 1):
        assert_close(
            found["error"][start::2], serve(run, left=np.stack(left[start::2]), right=right[start::2])["error"]
        )


def test_of_several_splits_one_is_read_and_named(one_head, capsys):
    train, test = table(20), table(7, seed=1)
    path = save("all.npz", x_train=train["X"], y_train=train["y"], x_test=test["X"])
    assert_close(predict(one_head, path)["y"], serve(one_head, X=test["X"])["y"])
    out, err = capsys.readouterr()
    assert "only its test part is read" in err
    assert "accuracy" not in out
    assert len(predict(one_head, path, "--split", "train")["y"]) == 20
    assert "accuracy" in printed(capsys)


def test_labels_of_another_length_are_passed_over(one_head, capsys):
    assert len(predict(one_head, save("new.npz", features=table(9)["X"], labels=np.arange(2)))["y"]) == 9
    assert "The labels are not used" in capsys.readouterr().err


def test_titanic_passengers_without_labels():
    fit(data=real_archive("titanic_train.npz"))
    path = real_archive("titanic_test.npz")
    found = predict("out", path)
    assert_close(found["targets"], serve(inputs=np.load(path)["inputs"].astype(np.float32))["targets"])
    assert found["targets_label"].tolist() == [int(chance > 0.5) for (chance,) in found["targets"]]


def test_a_csv_is_written_as_the_rows_arrive():
    def rows_so_far():
        for done in range(4):
            assert sum(path.stat().st_size for path in Path().iterdir()) >= done * 30_000
            yield {"y": np.full((10_000, 1), 0.25, np.float32)}

    write_csv(Path("p.csv"), rows_so_far(), {})
    assert Path("p.csv").read_bytes() == b"y\n" + b"0.25\n" * 40_000


def test_memory_does_not_follow_the_data(one_head):
    np.savez_compressed("big.npz", X=np.zeros((1_500_000, 5)))  # 60 MB in, and 18 MB out.
    tracemalloc.start()
    try:
        assert command("predict", one_head, "big.npz", "--output", "predictions.npz") == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.load("predictions.npz")["y_label"].shape == (1_500_000,)
    assert peak < 10_000_000


@pytest.mark.parametrize(
    ("arrays", "flags", "words"),
    [
        ({"X": np.zeros((3, 4))}, [], "has examples of shape (4,), but the model's input 'X' takes (5,)"),
        ({"a": np.zeros((3, 5)), "b": np.zeros(3)}, [], "has no array 'X' for the model's input. It holds 'a'"),
        ({"X": np.pad([[np.nan] * 5], ((6, 0), (0, 0)))}, ["--batch-size", 4], "Row 6 of 'X' in new.npz holds NaN"),
        (table(), ["--split", "test"], "new.npz has no test part"),
        (table(), ["--input-keys", "X,y"], "Give one key for each"),
        (table(), ["--label-keys", "truth"], "has no array 'truth'"),
        (table(), ["--output", "new.npz"], "would replace or join the data"),
        (table(), ["--output", "."], "is a folder"),
        (table(), ["--output", "s3://bucket/p.csv"], "a local path is needed"),
        (table(), ["--output", "p.json"], "End it in .npz, .csv or .parquet"),
        (table(), ["--output", "p.csv.gz"], "End it in .npz, .csv or .parquet"),
        (table(), ["--id-key", "id"], "has no array 'id' for --id-key"),
        (table() | {"id": np.arange(3)}, ["--id-key", "id"], "'id' has 3"),
        (table() | {"id": np.ones((40, 2, 2))}, ["--id-key", "id"], "an id is one value or a row of them"),
    ],
)
def test_a_mistake_is_named_and_the_earlier_output_stays(one_head, capsys, arrays, flags, words):
    Path("earlier.npz").write_text("earlier")
    assert command("predict", one_head, save("new.npz", **arrays), "--output", "earlier.npz", *flags) == 2
    assert words in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["earlier.npz", "new.npz"]
    assert Path("earlier.npz").read_text() == "earlier"


@pytest.mark.parametrize(
    ("token", "words"), [(0.5, "holds 0.5, but the model takes int16"), (2**16, "holds 65536"), (9, "not in [0, 9)")]
)
def test_tokens_that_the_model_cannot_take_are_refused(tagger, capsys, token, words):
    assert command("predict", tagger, save("new.npz", X=np.array([[1, token]])), "--output", "predictions.npz") == 2
    assert words in capsys.readouterr().err


def test_a_damaged_archive_gives_no_output(one_head, capsys):
    x = table()["X"]
    path = save("new.npz", X=x)
    path.write_bytes(path.read_bytes().replace(x[-1].tobytes(), bytes(20)))
    assert command("predict", one_head, path, "--output", "predictions.npz") == 2
    assert "checksum does not match" in capsys.readouterr().err
    assert not Path("predictions.npz").exists()


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("saved_model.pb", None, "There is no exported model in copy"),
        ("saved_model.pb", "cut short", "Cannot load the model"),
        ("assets.extra/tapetrain.json", None, "Give a model that tapetrain exported"),
        ("assets.extra/tapetrain.json", '{"format": 4}', "Upgrade tapetrain"),
        ("assets.extra/tapetrain.json", '{"format": 2, "heads": []}', "Give a model that tapetrain exported"),
        ("assets.extra/tapetrain.json", '{"format": 2, "heads": {}}', "Give a model that tapetrain exported"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(one_head, capsys, file, content, words):
    path = shutil.copytree(one_head / "model", Path("copy")) / "000000001" / file
    path.write_text(content) if content else path.unlink()
    assert command("predict", "copy", save("new.npz", **table()), "--output", "predictions.npz") == 2
    assert words in capsys.readouterr().err


def test_format_1_stays_readable():
    """These are files that users hold. Add a case for a new format, and never edit this one."""
    Path("assets.extra").mkdir()
    Path("assets.extra/labels.json").write_text('{"is_ill": ["yes", "no"]}')
    stored = """{"format": 1, "inputs": {"x": {"key": "x", "shape": [null, 3], "dtype": "uint8"}}, "heads":
        {"is_ill": {"key": "is ill", "task": "binary", "units": 1, "positions": [null], "form": "values"}}}"""
    Path("assets.extra/tapetrain.json").write_text(json.dumps(json.loads(stored) | {"a later field": 0}))
    head = Head("is_ill", "binary", 1, ("yes", "no"), positions=(None,))
    keys = {"x": "x", "is_ill": "is ill"}
    assert Manifest.read(Path()) == Manifest(inputs={"x": Input((None, 3), "uint8")}, heads={"is_ill": head}, keys=keys)


def test_format_2_stays_readable():
    """These are files that users hold. Add a case for a new format, and never edit this one."""
    Path("assets.extra").mkdir()
    Path("assets.extra/labels.json").write_text('{"y": [0, 1]}')
    Path("assets.extra/tapetrain.json").write_text(
        """{"format": 2, "inputs": {"x": {"shape": [5, 3], "dtype": "float32"}},
        "heads": {"y": {"task": "binary", "units": 1, "positions": [5], "form": "values", "ignored": -1, "raw": false}},
        "keys": {"x": "x_train", "y": "y"}, "thresholds": {"y": 0.25},
        "windows": {"window": 5, "stride": 2, "horizon": 1},
        "losses": {"y": {"name": "binary_crossentropy", "weight": 2.0, "smoothing": 0.1, "class_weights": [1.0, 3.0],
        "target_scale": null}}}"""
    )
    assert Manifest.read(Path()) == Manifest(
        inputs={"x": Input((5, 3), "float32")},
        heads={"y": Head("y", "binary", 1, (0, 1), positions=(5,), ignored=-1)},
        keys={"x": "x_train", "y": "y"},
        thresholds={"y": 0.25},
        windows=Windows(5, 2, 1),
        losses={"y": StoredLoss("binary_crossentropy", 2.0, 0.1, [1.0, 3.0], None)},
    )


@pytest.mark.parametrize("classes", [(False, True), (0, 2**64 - 1), (0.5, 2), ("1", "\udcff")])
def test_a_manifest_keeps_the_values_and_the_types_of_labels(classes):
    head = Head("y", "binary", 1, classes, ignored=classes[1], raw=True)
    written = Manifest(inputs={}, heads={"y": head}, keys={"y": "\udcff"})
    written.write(Path())
    assert repr(Manifest.read(Path())) == repr(written)
