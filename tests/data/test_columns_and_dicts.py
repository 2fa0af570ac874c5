"""Keys that name columns, dicts of arrays, and other files that people have."""

import json
from pathlib import Path
from types import MappingProxyType

import keras
import numpy as np
import pytest
import tensorflow as tf

import tapetrain
from epochs import assert_resumes_exactly, assert_same_epochs
from support import command, fit, objects, prepared, save, serve, started, table
from tapetrain import InputError
from tapetrain.data import checking
from tapetrain.data.tasks import infer_heads
from tapetrain.formats import npz, pieces
from tapetrain.formats.recognising import FORMATS, Format
from tapetrain.settings import parse_settings

TABLE = np.column_stack([table(60)["X"], np.arange(60) % 3])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("shuffle", ["rows", "blocks"])
def test_columns_equal_numpys(small_blocks, either_way, order, write, shuffle, monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_READ_AT_ONCE", 200)
    write("d.npz", Data_train=np.asarray(TABLE, order=order))
    keys = {
        "input_keys": "data[:, :-3:2], data[:, [3, 1]]",
        "label_keys": "data_train[:,-1]",
        "weight_key": "data[:, 5:]",
    }
    apart = save("apart.npz", a=TABLE[:, :-3:2], b=TABLE[:, [3, 1]], y=TABLE[:, -1], weights=TABLE[:, 5:])
    data = prepared("d.npz", shuffle=shuffle, **keys)
    assert_same_epochs(data, prepared(apart, input_keys="a,b", shuffle=shuffle))
    assert [*data.inputs, *data.train.labels] == ["Data_to_minus3_to_2", "Data_3_1", "Data_minus1"]


def test_one_table_trains_and_its_model_finds_the_columns_again(capsys):
    path = save("table.npz", data=TABLE)
    fit("mlp", path, input_keys="data[:, :-1]", label_keys="data[:, -1]", model_units=2)
    assert command("predict", "out", save("new.npz", other_name=TABLE), "--output", "p.npz") == 0
    expected = serve(data_to_minus1=TABLE[:, :-1].astype(np.float32))["data_minus1"]
    np.testing.assert_allclose(np.load("p.npz")["data_minus1"], expected, atol=1e-6)
    assert command("evaluate", "out", save("unlabelled.npz", data=TABLE[:, :-1]), "--input-keys", "data") == 2
    assert "'data[:, -1]' lies inside the input" in capsys.readouterr().err


def test_tables_of_different_widths_have_no_common_last_column():
    keys, wider = {"input_keys": "data[:, :3]", "label_keys": "data[:, -1]"}, np.hstack([TABLE, TABLE])
    narrow, wide = save("d/a.npz", data=TABLE), save("d/b.npz", data=wider)
    for channels in ((narrow, wide), ("d",)):
        with pytest.raises(InputError, match=r"a\.npz has 6 columns, but .*b\.npz has 12 columns"):
            prepared(*channels, **keys)
    assert len(prepared("d", **keys | {"label_keys": "data[:, 5]"}).train) == 120


def test_sentences_of_different_lengths_give_their_next_tokens(capsys):
    data = prepared({"X": [[1, 2, 3], [4, 5, 6, 7]]}, input_keys="X[:, :-1]", label_keys="X[:, 1:]")
    assert [column.take(np.arange(2)).tolist() for column in data.train.columns] == [
        [[1, 2, 0], [4, 5, 6]],
        [[2, 3, 0], [5, 6, 7]],
    ]
    assert not capsys.readouterr().err


def test_other_columns_are_other_data():
    one, other = (prepared({"X": TABLE}, input_keys=key, label_keys=[]) for key in ("X[:, :2]", "X[:, 2:4]"))
    assert one.train.fingerprint != other.train.fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"set input_keys='data\[:, :-1\]' and label_keys='data\[:, -1\]'"),
        ({"label_keys": "data[:, -1]"}, "Set input_keys to the other columns"),
        ({"input_keys": "data[:, 9]", "label_keys": []}, r"does not fit 'data' in train.npz, of shape \(60, 6\)"),
        ({"input_keys": "data[:, 9:]", "label_keys": []}, "must keep every row and some columns"),
        ({"input_keys": "data[:, exit()]", "label_keys": []}, "is not understood"),
        ({"input_keys": "data[:, 'age']", "label_keys": []}, "does not fit"),
        ({"input_keys": "data[1:, 0]", "label_keys": []}, "has no array .* can choose columns, .* but not rows"),
        ({"input_keys": "data[..., ::-1, :]", "label_keys": []}, "must keep every row"),
    ],
)
def test_mistakes_in_columns(settings, message):
    with pytest.raises(InputError, match=message):
        prepared(save("train.npz", data=TABLE), **settings)


def test_labels_among_the_input_columns_are_refused(capsys):
    prepared({"data": TABLE}, input_keys="data[:, :-1]", label_keys="data[:, -1]")
    prepared({"data": TABLE}, label_keys="data")  # An autoencoder.
    assert not capsys.readouterr().err
    with pytest.raises(InputError, match="could copy its answers"):
        prepared({"data": TABLE}, input_keys="data[:, 1:]", label_keys="data[:, -1]")


def test_a_dict_is_the_same_data_as_its_archive(either_way):
    arrays = {"X_train": np.asfortranarray(TABLE), "y_train": objects(["a", "b"] * 30)}
    arrays |= {"X_val": -TABLE[::7], "y_val": ["a"] * 9}
    data, saved = prepared(arrays), prepared(save("d.npz", **arrays))
    assert_same_epochs(data, saved)
    assert data.statistics == saved.statistics


def test_a_dict_may_hold_lists_of_examples_of_different_sizes():
    data = prepared({"X": [np.ones((2, 3)), np.ones((4, 3))], "y": [np.int64(0), np.int64(1)]})
    assert data.inputs["X"].shape == (None, 3)


def test_a_dict_may_hold_none_and_text_of_any_width():
    data = prepared({"X": TABLE[:2], "y": np.array(["a", "bb"], "T"), "sample_weight": None})
    assert (data.train.weights, data.statistics["train"].labels["y"].counts) == (None, [("a", 1), ("bb", 1)])


@pytest.mark.usefixtures("equal_bits")
def test_a_job_on_a_dict_resumes_exactly(monkeypatch):
    assert_resumes_exactly(MappingProxyType(table()), monkeypatch, {"data": table()})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: tf.data.Dataset.range(3), "validation is a _RangeDataset. Pass the path"),
        (lambda: (TABLE, TABLE), r'validation is a tuple. .* such as \{"X": x, "y": y\}'),
        (lambda: TABLE, "validation is a ndarray"),
        (lambda: {"X": {"a": TABLE}}, "'X' in the dict given as validation is a dict"),
        (lambda: {0: TABLE}, "must be text"),
        (lambda: {"X": np.ma.masked_less(TABLE, 0)}, "'X' in the dict given as validation has masked values"),
    ],
)
def test_anything_else_is_told_what_to_pass(data, message):
    with pytest.raises(InputError, match=message):
        tapetrain.fit(train=table(), validation=data(), output="out")


@pytest.mark.parametrize("kind", [str, object])
def test_column_names_are_no_input(kind):
    data = prepared(save("d.npz", data=TABLE, features=np.array(list("abcdef"), kind), target=np.arange(60) % 2))
    assert list(data.inputs) == ["data"]


def test_validate_names_a_split_and_a_file_that_is_passed_over_has_a_way_out(capsys):
    for seed, name in enumerate(("train", "validate", "extra")):
        save(f"d/{name}.npz", **table(seed=seed) if name != "extra" else {"X": TABLE})
    assert list(prepared("d").splits) == ["train", "validation"]
    assert "'extra.npz' are passed over. To use them, put train, val or test in" in capsys.readouterr().err


def test_the_text_none_is_a_label_where_the_data_has_it():
    for words, classes in ((["None", "Spam"], ("Spam", "None")), (["Ham", "Spam"], ("Ham", "Spam"))):
        data = prepared({"X": TABLE, "y": words * 30})
        heads, _ = infer_heads(data.splits, data.statistics, parse_settings({"positive_label": "None"}))
        assert heads["y"].classes == classes
    data = prepared({"X": TABLE, "y": ["null", "a", "b"] * 20})
    assert infer_heads(data.splits, data.statistics, parse_settings({"ignore_label": "null"}))[0]["y"].classes == (
        "a",
        "b",
    )


def test_checkpoints_hold_only_the_statistics_that_a_model_can_use(monkeypatch):
    own = started(lambda: keras.Sequential([keras.Input((5,)), keras.layers.Dense(1)]), table())
    assert own.description.findings.statistics["train"].inputs == {}
    monkeypatch.setattr(checking, "_MOST_FEATURES", 4)
    found = prepared({"X": TABLE}, label_keys="X").statistics["train"]
    np.testing.assert_allclose(found.inputs["X"].per_entry(), [[TABLE.mean()], [TABLE.var()]], rtol=1e-5)
    assert found.labels["X"].column_sums == []


def test_inspect_reads_each_header_once(monkeypatch, capsys):
    read, real = [], npz.list_members
    monkeypatch.setitem(FORMATS, ".npz", Format(lambda file: read.append(file.path) or real(file)))
    assert command("inspect", save("d/a.npz", **table()).parent, "--json") == 0
    assert (read, json.loads(capsys.readouterr().out)["splits"]["train"]["examples"]) == ([Path("d/a.npz")], 40)
