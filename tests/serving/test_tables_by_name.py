"""A table's model through `predict`, `evaluate`, the server and TensorFlow alone. All match columns by name."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import command, fit, prepared, save, serve, started, table
from table_support import customers, written
from tapetrain import InputError
from tapetrain.base.inputs import Input, served_names
from tapetrain.base.runtime import keras, tf
from tapetrain.base.schema import TableColumn
from tapetrain.data.windows import Windows
from tapetrain.serving.finding_arrays import find_data
from tapetrain.serving.manifest import Manifest, find_version
from tapetrain.serving.served import Served
from tapetrain.serving.server.decoding import decode
from tapetrain.serving.server.messages import CSV, JSON, Invocation, Refusal
from tapetrain.serving.server.responder import Responder
from tapetrain.settings import Settings

RENAMED = {"minutes": "<b>minutes used", "fee": "=料金"}
NEW = customers(12, seed=1).rename(columns=RENAMED)
NEW.loc[0, "plan"] = "never seen"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    frame = customers(400).rename(columns=RENAMED)
    fit(
        data=written(frame.to_csv(), folder / "t.csv"),
        output=folder,
        label_keys="churn",
        epochs=12,
        model_units=16,
        lr=0.02,
    )
    return folder


@pytest.fixture(scope="module")
def expected(run):
    """What TensorFlow alone answers."""
    columns = {name: NEW[name].fillna("").to_numpy(object) for name in ("plan", "note")}
    numbers = {"key__b_minutes_used": "<b>minutes used", "key____": "=料金", "vip": "vip"}
    columns |= {served: NEW[name].to_numpy("float32") for served, name in numbers.items()}
    seconds = NEW.since.to_numpy("datetime64[s]").astype(float)
    return serve(run, meter=NEW.meter.to_numpy(), since=seconds, **columns)["churn"][:, 0]


@pytest.fixture(scope="module")
def ask(run):
    manifest = Manifest.read(version := find_version(run))
    responder = Responder(Served(version, manifest.inputs), manifest, {}, None)

    def ask(body, content_type=JSON):
        text = body if isinstance(body, str) else json.dumps(body)
        (reply,) = responder([Invocation(text.encode(), content_type, JSON, False)])
        return json.loads(reply.body)

    return ask


def test_the_model_learns_from_every_type_and_opens_in_plain_keras(run, expected):
    assert json.loads((run / "output/data/metrics.json").read_text())["final"]["val_accuracy"] > 0.85
    model = keras.saving.load_model(run / "model/model.keras", safe_mode=True)
    examples, _ = find_data(Path(written(NEW.to_csv())), Manifest.read(find_version(run)), None, Settings())
    inputs = {name: tf.constant(column.take(np.arange(12))) for name, column in examples.inputs.items()}
    np.testing.assert_allclose(model(inputs)[:, 0], expected, atol=1e-5)
    assert "<b>minutes" not in (run / "output/data/report.html").read_text()


def test_predict_takes_any_order_and_keeps_every_row(run, expected):
    frame = NEW.iloc[:, ::-1].assign(extra="x", customer=[f"{number:03}" for number in range(12)])
    frame.loc[3, "churn"] = None
    assert command("predict", run, written(frame.to_csv()), "--id-key", "customer", "--output", "p.parquet") == 0
    found = pd.read_parquet("p.parquet")
    np.testing.assert_allclose(found.churn, expected, atol=1e-5)
    assert found.customer.tolist() == frame.customer.tolist()
    assert found.churn_label.tolist() == np.where(expected > 0.5, "yes", "no").tolist()


def test_evaluate_leaves_out_rows_with_no_label(run, expected, capsys):
    NEW.assign(churn=NEW.churn.where(NEW.index > 1)).to_parquet("t.parquet")
    assert command("evaluate", run, "t.parquet", "--json") == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["accuracy"] == pytest.approx(((expected > 0.5) == (NEW.churn == "yes"))[2:].mean())
    assert "Left out 2 rows" in output.err


def test_a_missing_column_is_named(run, capsys):
    assert command("predict", run, written(NEW.drop(columns="meter").to_csv()), "--output", "p.csv") == 2
    assert "has no column 'meter'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "ids",
    [
        np.arange(12) + 2**62 + 1,
        np.arange(12, dtype="uint64") + 2**63 + 1,
        np.arange(12).astype("datetime64[ns]"),
        np.array([" é", "NA", "1.0", "007"] * 3),
    ],
)
def test_ids_are_copied_exactly(run, ids):
    NEW.assign(key=ids).to_parquet("t.parquet")
    for path in ["t.parquet"] + [written(NEW.assign(key=ids).to_csv())] * (ids.dtype.kind in "iU"):
        column = find_data(Path(path), Manifest.read(find_version(run)), None, Settings(), id_key="key").ids
        assert (column.dtype.kind, column.take(np.arange(12)).tolist()) == (ids.dtype.kind, ids.tolist())


def test_the_server_takes_records_columns_and_csv(ask, expected):
    records = json.loads(NEW.iloc[:, ::-1].to_json(orient="records", date_format="iso"))
    columns = {name: [record[name] for record in records] for name in NEW}
    for reply in (ask({"instances": records}), ask({"inputs": columns}), ask(NEW.to_csv(), CSV)):
        np.testing.assert_allclose(np.ravel(*reply.values()), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"meter": ..., "metre": 1}, "Example 1 lacks the column 'meter'. For a missing value, send null."),
        ({"meter": "much"}, "Example 1 has 'much' for 'meter', which is no number"),
        ({"vip": 1e300}, "for 'vip', which is infinite or too large"),
        ({"since": "01/02/2024"}, "whose day could come first or second"),
        ({"plan": ["pro"]}, "for 'plan', which is no single value"),
    ],
)
def test_the_server_names_the_column_at_fault(ask, change, message):
    record = json.loads(NEW.to_json(orient="records", date_format="iso"))[0]
    changed = {name: value for name, value in (record | change).items() if value is not ...}
    assert message in ask({"instances": [record, changed]})["error"]


def test_fine_tuning_reads_the_columns_as_the_first_run_did(run, expected):
    """In these rows, vip is constant."""
    frame = NEW.iloc[:, ::-1].assign(vip=NEW.vip[0])
    network = started(str(run), written(frame.to_csv()), label_keys="churn").served.network
    assert network.predict(network.sample)["churn"].numpy()[0, 0] == pytest.approx(expected[0], abs=1e-5)
    with pytest.raises(InputError, match="has no column 'vip'"):
        started(str(run), written(frame.drop(columns="vip").to_csv()), label_keys="churn")


def manifest_of(train, data):
    manifest = Manifest(inputs=data.inputs, heads={}, keys={name: name for name in data.inputs})
    manifest.note_columns(train)
    return manifest


def test_named_columns_of_an_archive_are_matched_in_archives_and_tables():
    data = prepared(save("a.npz", **table(10, 2), features=["age", "income"]))
    save("new.npz", X=[[5.0, 9.0, 40.0]], columns=["income", "other", "age"])
    for path in ("new.npz", written("income,age\n5,40\n")):
        examples, _ = find_data(Path(path), manifest_of(data.train, data), None, Settings())
        assert examples.inputs["X"].take(np.arange(1)).tolist() == [[40, 5]]


def test_a_csv_with_no_header_may_lack_its_label():
    from tapetrain.base.heads import Head

    data = prepared(written("1,7,0.5,red\n0,7,1.5,blue\n"), label_keys="0")
    manifest = manifest_of(data.train, data)
    manifest.heads, manifest.keys["key_0"] = {"key_0": Head("key_0", "binary", 1, (0, 1))}, "0"
    examples, _ = find_data(Path(written("7,2.5,red\n", "new.csv")), manifest, None, Settings())
    assert examples.inputs["numbers"].take(np.arange(1)).tolist() == [[2.5]]
    arrays = decode(Invocation(b"7,2.5,red", CSV, JSON, False), data.inputs, manifest.layout).arrays
    assert (arrays["numbers"].tolist(), arrays["categories"].tolist()) == ([[2.5]], [["red"]])


def test_a_window_is_lists_by_column_or_a_list_of_rows():
    inputs = {"numbers": Input((2, 2), "float32", tuple(TableColumn(name, "number", "float32") for name in "ab"))}

    manifest = Manifest(inputs=inputs, heads={}, keys={}, windows=Windows(2))

    def arrays(example):
        invocation = Invocation(json.dumps({"instances": [example]}).encode(), JSON, JSON, False)
        return decode(invocation, inputs, series=manifest).arrays

    for example in ({"b": [2, 4], "a": [1, 3]}, [{"a": 1, "b": 2}, {"b": 4, "a": 3}]):
        assert arrays(example)["numbers"].tolist() == [[[1, 2], [3, 4]]]
    with pytest.raises(Refusal, match="null for 'b', but this model takes no missing value"):
        arrays({"a": [1, 3], "b": [2, None]})


def test_columns_get_distinct_names_in_the_export():
    columns = tuple(TableColumn(name, "number", "float32") for name in ("a b", "a_b", "年齢", "性別"))
    served = served_names({"numbers": Input((4,), "float32", columns)})
    assert served["a_b"] == "a_b" and len(set(served.values())) == 4
