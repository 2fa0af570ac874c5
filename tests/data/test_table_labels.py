"""A table's labels come back as they were written, and a row trains the heads that it has labels for."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import accuracy_score, mean_squared_error

import tapetrain
from support import assert_all_close, command, fit, prepared, trained, weights_of
from table_support import read, written
from tapetrain import InputError
from tapetrain.base.runtime import keras, tf
from tapetrain.base.schema import TableColumn
from tapetrain.formats.tables.cells import values_of


def test_padded_labels_keep_their_zeros_and_match_without_them(capsys):
    frame = pd.DataFrame({"a": np.tile([0.0, 5, 10], 30), "label": ["01", "02", "10"] * 30})
    fit(None, written(frame.to_csv(index=False)), epochs=3)
    assert command("predict", "out", "table.csv", "--output", "answers.csv") == 0
    assert pd.read_csv("answers.csv", dtype=str).label_label.tolist() == frame.label.tolist()
    pd.read_csv("table.csv").to_parquet("as_numbers.parquet")
    capsys.readouterr()
    assert command("evaluate", "out", "as_numbers.parquet", "--json") == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == 1


def test_none_beside_a_few_numbers_is_a_class_or_missing_as_the_user_says():
    path = written("a,label\n" + "".join(f"{row % 7},{['1', '2', 'None'][row % 3]}\n" for row in range(30)))
    with pytest.raises(InputError, match=r"label=category.*label=number"):
        read(path)
    assert set(read(path, column_types="label=category")["label"]) == {"1", "2", "None"}
    assert len(read(path, column_types="label=number")["label"]) == 20


def test_naming_the_label_by_its_place_declares_that_there_is_no_header():
    path = written("yes,red,big\nno,blue,big\nyes,red,small\n")
    with pytest.raises(InputError, match="If that is no header, give the label's place"):
        read(path, label_keys="label")
    assert read(path, label_keys="0") == {
        "0": ["yes", "no", "yes"],
        "1": ["red", "blue", "red"],
        "2": ["big", "big", "small"],
    }


def test_each_column_has_its_own_decimal_mark():
    found = read(written("a;b;label\n0.125;2,5;x\n12.345;1.250,5;y\n"))
    np.testing.assert_allclose([found["a"], found["b"]], [[0.125, 12.345], [2.5, 1250.5]])


def test_eight_digits_are_a_date_only_if_all_are_one():
    found = read(written("day,serial,label\n20240530,20240530,x\n20240229,20240230,y\n"))
    assert found["day"] == [pd.Timestamp(day).timestamp() for day in ("2024-05-30", "2024-02-29")]
    assert found["serial"] == [20240530, 20240230]


def partly_labelled(count=400, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(count, 2)).round(3), columns=["a", "b"])
    labels = {
        "size": 3 * frame.a + 50,
        "kind": pd.cut(frame.b, [-9, -0.5, 0.5, 9], labels=list("xyz")),
        "ill": frame.a > 0,
    }
    return frame.assign(**{name: it.astype(object).mask(random.random(count) < 0.5) for name, it in labels.items()})


def test_a_step_on_partly_labelled_rows_equals_one_with_a_weight_of_zero_for_each_gap():
    def build():
        x = keras.Input((2,))
        return keras.Model(x, {"size": keras.layers.Dense(1, name="s")(x), "ill": keras.layers.Dense(1, name="i")(x)})

    frame = partly_labelled(40)[["a", "b", "size", "ill"]]
    job = {"label_keys": "size,ill", "optimizer": "sgd", "batch_size": "full", "seed": 1}
    expected = trained(build, written(frame.to_csv(index=False)), lr=0, **job).trainer.model
    run = trained(build, "table.csv", lr=0.01, **job)
    frame = frame.dropna(subset=["size", "ill"], how="all")
    assert len(run.data.train) == len(frame) < 40
    with tf.GradientTape() as tape:
        outputs, loss = expected(frame[["a", "b"]].to_numpy(np.float32)), 0
        for name, function in (
            ("size", keras.losses.MeanSquaredError()),
            ("ill", keras.losses.BinaryCrossentropy(True)),
        ):
            labels = frame[name].to_numpy(np.float32)[:, None]
            loss += function(np.nan_to_num(labels), outputs[name], sample_weight=frame[name].notna().to_numpy())
    gradients = tape.gradient(loss, expected.trainable_weights)
    assert_all_close(
        weights_of(run), [w - 0.01 * g for w, g in zip(expected.get_weights(), gradients, strict=True)], 1e-4
    )


def test_each_head_learns_and_is_scored_on_the_rows_that_have_its_label(capsys):
    new = partly_labelled(seed=1)
    new.to_csv("new.csv", index=False)
    partly_labelled().to_parquet("train.parquet")
    final = fit(None, "train.parquet", test="new.csv", label_keys="size,kind,ill", epochs=30)["final"]
    assert command("predict", "out", "new.csv", "--output", "answers.csv") == 0
    answers, has = pd.read_csv("answers.csv"), new.notna()
    rmse = mean_squared_error(new["size"][has["size"]], answers["size"][has["size"]]) ** 0.5
    accuracy = accuracy_score(new.kind[has.kind], answers.kind_label[has.kind])
    assert rmse < 1 and accuracy > 0.85
    capsys.readouterr()
    assert command("evaluate", "out", "new.csv", "--json") == 0
    scores = json.loads(capsys.readouterr().out)
    for found in (
        [final["test_size_rmse"], final["test_kind_accuracy"]],
        [scores["size_rmse"], scores["kind_accuracy"]],
    ):
        assert found == pytest.approx([rmse, accuracy], rel=1e-3)
    assert scores["baselines"]["size"]["scores"]["mean"]["rmse"] == pytest.approx(3, abs=0.5)


def test_evaluate_scores_each_head_though_training_had_every_label(capsys):
    frame = partly_labelled(seed=1)
    fit("mlp", written(partly_labelled().dropna().to_csv(index=False)), label_keys="size,kind,ill")
    capsys.readouterr()
    assert command("evaluate", "out", written(frame.to_csv(index=False), "gaps.csv"), "--json") == 0
    baselines = json.loads(capsys.readouterr().out)["baselines"]
    assert {name: it["examples"] for name, it in baselines.items()} == frame[list(baselines)].count().to_dict()


def test_a_dataset_for_fit_keeps_only_rows_with_every_label():
    frame = partly_labelled()
    assert len(prepared(frame, label_keys="size,kind").train) == len(frame.dropna(subset=["size", "kind"], how="all"))
    (batch,) = tapetrain.dataset(frame, 1000, label_keys="size,kind", input_keys="a,b")
    assert len(batch[0]) == len(frame.dropna(subset=["size", "kind"]))


@pytest.mark.parametrize("cell", ["1 234,567", "1\u00a0234.567", "1'234,567", "1.234,567", "1,234.567"])
def test_a_number_groups_its_thousands_by_one_mark_whatever_training_had(cell):
    for mark in ".,":
        column = TableColumn("a", "number", "float64", decimal_mark=mark, span=(0, 1e9))
        assert values_of(column, pa.array([cell])).tolist() == [1234.567]
