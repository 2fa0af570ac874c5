"""The types and roles of a table's columns, and what is measured of them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import command, prepared, save
from table_support import customers, opened, read, roles, written
from tapetrain import InputError
from threaded_hosts import on_hosts

FRAME = customers()


def test_inspect_shows_each_columns_type_gaps_and_role(capsys):
    extras = {"one": 1, "empty": None, "user_id": np.arange(60) * 7 % 61, "zip": ["01234", "99501"] * 30}
    FRAME.assign(**extras, year=np.arange(1950, 2010), income=np.arange(60) ** 2).to_csv("t.csv")
    assert command("inspect", "t.csv", "--label-keys", "churn", "--ignore-keys", "vip", "--json") == 0
    found = {column.pop("name"): tuple(column.values()) for column in json.loads(capsys.readouterr().out)["columns"]}
    assert found == {
        "Unnamed: 0": ("number", 0, "left out: row numbers"),
        "customer": ("category", 0, "left out: a unique id"),
        "plan": ("category", FRAME.plan.isna().mean(), "input"),
        "minutes": ("number", 0, "input"),
        "since": ("date", 0, "input"),
        "fee": ("number", FRAME.fee.isna().mean(), "input"),
        "meter": ("number", 0, "input"),
        "vip": (None, None, "left out: in ignore_keys"),
        "note": ("text", 0, "input"),
        "churn": ("category", 0, "label"),
        "one": ("number", 0, "left out: one constant value"),
        "empty": ("number", 1, "left out: empty"),
        "user_id": ("number", 0, "left out: a unique id"),
        "zip": ("category", 0, "input"),
        "year": ("number", 0, "input"),
        "income": ("number", 0, "input"),
    }


def test_settings_choose_columns_and_types():
    found = read(FRAME, label_keys="churn", input_keys="customer,fee", column_types="fee=category")
    assert found.keys() == {"customer", "fee", "churn"}
    assert found["fee"] == [None if np.isnan(fee) else str(int(fee)) for fee in FRAME.fee]
    for wrong in ({"ignore_keys": "fees"}, {"column_types": {"fees": "text"}}, {"weight_key": "fees"}):
        with pytest.raises(InputError, match=r"names 'fees', but .* no such column. Its columns are 'customer'"):
            read(FRAME, label_keys="churn", **wrong)
    with pytest.raises(InputError, match="both an input and a label"):
        read(FRAME, label_keys="churn", input_keys="churn,fee")


def test_a_label_is_found_by_a_usual_name_and_never_guessed():
    assert roles(FRAME.rename(columns={"churn": "Target"}))["Target"] == "label"
    for frame in (FRAME, FRAME.assign(x=1.5, y=2.5, z=3.5)):
        with pytest.raises(InputError, match=r"set label_keys. Its columns are 'customer', .* 'churn'"):
            read(frame)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ("yes,no,NA,no", ["yes", "no", "no"]),
        ("true,false,,false", ["true", "false", "false"]),
        ("1.0,0.0,nan,2.0", [1, 0, 2]),
        ("001,010,,010", ["001", "010", "010"]),
        ("None,mild,,mild", ["None", "mild", "mild"]),
    ],
)
def test_labels_stay_as_written_and_rows_with_none_are_counted(cells, labels, capsys):
    found = read(written("a,y\n" + "".join(f"{row}.5,{cell}\n" for row, cell in enumerate(cells.split(",")))))
    assert found == {"a": [0.5, 1.5, 3.5], "y": labels}
    assert type(found["y"][0]) is type(labels[0])
    assert "Left out 1 row of 4" in capsys.readouterr().err


def test_a_users_model_gets_no_nan_unasked():
    written(FRAME.to_csv(index=False))
    line = 2 + int(FRAME.fee.isna().argmax())
    with pytest.raises(InputError, match=rf"Line {line} of table.csv has no value for 'fee'.* allow_nan=true"):
        read("table.csv", label_keys="churn", model="net.py:build")
    assert None in read("table.csv", label_keys="churn", model="net.py:build", allow_nan=True)["fee"]
    save("a.npz", X=np.array([[1.0], [np.nan]]), y=[0, 1])
    with pytest.raises(InputError, match=r"Row 1 of 'X'.* NaN.* allow_nan"):
        prepared("a.npz", model="net.py:build")


def test_statistics_come_from_the_training_side():
    frame = customers(300).assign(sample_weight=np.arange(300) % 7)
    data = prepared(frame, label_keys="churn", validation_split=0.3)
    kept = frame.iloc[data.train.rows(np.arange(len(data.train)))].query("sample_weight > 0")
    fee, (meter,), (plan,), (note,) = (
        data.column_statistics["numbers"][0],
        *(data.column_statistics[name] for name in ("large_numbers", "categories", "texts")),
    )
    assert (fee.missing, fee.mean) == pytest.approx((kept.fee.isna().mean(), kept.fee.mean()))
    np.testing.assert_allclose(fee.quantiles, kept.fee.quantile(np.linspace(0, 1, 17)))
    assert meter.spread == pytest.approx((kept.meter - 1e12).std(ddof=0))
    assert plan.vocabulary[0] == kept.plan.mode()[0] and set(plan.vocabulary) == set(kept.plan.dropna())
    assert set(note.vocabulary) == set(" ".join(kept.note).split())


def test_a_vocabulary_is_bounded(monkeypatch):
    monkeypatch.setattr("tapetrain.data.column_statistics.MAX_CATEGORIES", 3)
    shops = [f"s{number}" for number in range(10) for _ in range(number + 1)]
    data = prepared(pd.DataFrame({"shop": shops, "y": np.arange(55) % 2}))
    assert data.column_statistics["categories"][0].vocabulary == ("s9", "s8", "s7")


def test_splits_are_read_as_the_training_data_is(capsys):
    written("code,size,y\n007,1,a\n008,2,b\n", "data/train.csv")
    written("y,size,code,extra\nb,2.5,8,x\n", "data/val.csv")
    written("code,size\n007,1\n", "data/test.csv")
    splits = prepared("data").splits
    assert splits.keys() == {"train", "validation"} and "test.csv has no column 'y'" in capsys.readouterr().err
    assert splits["validation"].inputs["categories"].take(np.arange(1)).tolist() == [[b"008"]]
    with pytest.raises(InputError, match=r"is a table, but .* holds arrays"):
        prepared("data/train.csv", validation=save("v.npz", X=np.ones((2, 2)), y=[0, 1]))


def test_groups_and_times_reach_the_holdout():
    frame = customers(200).assign(shop=[f"shop {number % 20}" for number in range(200)])
    for key, column in (("group_key", "shop"), ("time_key", "since")):
        data = prepared(frame, label_keys="churn", validation_split=0.2, **{key: column})
        kept, held = (frame[column].iloc[side.rows(np.arange(len(side)))] for side in data.splits.values())
        assert column not in data.train.input_keys
        assert kept.max() < held.min() if key == "time_key" else set(kept).isdisjoint(held)


def test_windows_follow_the_dates_and_read_the_labels_past():
    series = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=30), "sales": np.arange(30) + 0.5})
    train = prepared(written(series[::-1].to_csv(index=False)), label_keys="sales", window=3, validation_split=0).train
    assert (train.times.key, train.input_keys, len(train)) == ("day", ["sales"], 27)
    assert train.inputs["numbers"].take(np.array([4])).ravel().tolist() == [4.5, 5.5, 6.5]
    assert train.labels["sales"].take(np.array([4])).tolist() == [7.5]
    classes = series.assign(y=[0, 1] * 15)
    assert opened(classes, window=3).input_keys == ["sales"]
    with pytest.raises(InputError, match="could each be the time"):
        opened(classes.assign(other=classes.day), window=3)


def test_sharded_hosts_see_what_one_host_does():
    frame = customers(240)
    frame.loc[::50, "churn"] = None
    for number, host in enumerate("abab"):
        for folder in (host, "all"):
            Path(folder).mkdir(exist_ok=True)
            frame[60 * number : 60 * number + 60].to_csv(f"{folder}/{number}.csv", index=False)
    settings = {"label_keys": "churn", "validation_split": 0.2}
    alone = prepared("all", **settings)
    for host in on_hosts(["b", "a"], sharded=True, **settings):
        assert (host.train.fingerprint, len(host.train)) == (alone.train.fingerprint, len(alone.train))
        assert (host.inputs, host.column_statistics) == (alone.inputs, alone.column_statistics)


def test_archives_that_name_their_columns_are_matched_by_name():
    x = np.arange(12.0).reshape(4, 3)
    save("data/1.npz", X=x, y=[0, 1, 0, 1], features=["a", "b", "c"])
    save("data/2.npz", X=x[:, ::-1], y=[0, 1, 0, 1], features=["c", "b", "a"])
    np.testing.assert_array_equal(prepared("data").train.inputs["X"].take(np.arange(8)), [*x, *x])
    sliced = prepared("data", input_keys="X[:, :2]", label_keys="X[:, 2]").train
    assert [column.take(np.array([5])).tolist() for column in sliced.columns] == [[[3, 4]], [5]]
    save("data/2.npz", X=x, y=[0, 1, 0, 1], features=["a", "b", "d"])
    with pytest.raises(InputError, match="has no column 'c'"):
        prepared("data")


def test_integers_beside_floats_are_fed_as_floats():
    save("train.npz", X=np.arange(8).reshape(4, 2), y=[0, 1, 0, 1])
    data = prepared(validation=save("v.npz", X=np.full((2, 2), 0.5), y=[0, 1]))
    assert data.inputs["X"].dtype == "float32"
