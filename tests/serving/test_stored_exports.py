"""Models that releases exported. Users hold such files: never make these again."""

import json

import numpy as np
import pandas as pd
import pytest

import tapetrain
from support import ROOT, command, started
from table_support import customers
from tapetrain.serving.manifest import Manifest, find_version
from tapetrain.serving.served import Served
from tapetrain.serving.server.messages import JSON, Invocation
from tapetrain.serving.server.responder import Responder

STORED = ROOT / "tests/stored"


def served(folder, instances):
    manifest = Manifest.read(version := find_version(folder))
    responder = Responder(Served(version, manifest.inputs), manifest, {}, None)
    (reply,) = responder([Invocation(json.dumps({"instances": instances}).encode(), JSON, JSON, False)])
    return np.ravel(json.loads(reply.body)["predictions"])


@pytest.mark.parametrize("name", ["table", "dated-forecast"])
def test_predict_and_evaluate_answer_as_under_their_release(name, capsys):
    folder = STORED / f"model-v2-{name}"
    assert command("predict", folder, folder / "new.csv", "--output", "answers.csv") == 0
    pd.testing.assert_frame_equal(pd.read_csv("answers.csv"), pd.read_csv(folder / "answers.csv"), atol=1e-3)
    capsys.readouterr()
    assert command("evaluate", folder, STORED / "checkpoint-v3-built-in" / name / "train.csv", "--json") == 0
    (baselines,) = json.loads(capsys.readouterr().out)["baselines"].values()
    assert "linear" in baselines["scores"]


def test_a_tables_model_serves():
    folder = STORED / "model-v2-table"
    records = json.loads(pd.read_csv(folder / "new.csv").to_json(orient="records"))
    np.testing.assert_allclose(served(folder, records), pd.read_csv(folder / "answers.csv").churn, atol=1e-3)


def test_a_dated_forecast_serves():
    folder = STORED / "model-v2-dated-forecast"
    windows = [shop[["price", "sales"]].to_dict("list") for _, shop in pd.read_csv(folder / "new.csv").groupby("shop")]
    np.testing.assert_allclose(served(folder, windows), pd.read_csv(folder / "answers.csv").sales, atol=1e-3)


def test_fine_tuning_holds_out_nothing_that_the_stored_model_was_trained_on():
    old = pd.read_csv(STORED / "checkpoint-v3-built-in/table/train.csv")
    pd.concat([old, customers(240, seed=5)]).to_csv("both.csv", index=False)
    run = started(str(STORED / "model-v2-table/model.keras"), "both.csv", label_keys="churn", validation_split=0.25)
    held_out = run.data.splits["validation"]
    rows = held_out.rows(np.arange(len(held_out)))
    assert len(rows) > 100
    assert np.sum(rows < len(old)) <= 24  # The first run held out so many. By chance it would be 60.


@pytest.mark.parametrize("name", ["visits", "known-inputs", "pictures", "notes"])
def test_format_3_answers_as_under_its_release(name):
    folder = STORED / f"model-v3-{name}"
    (new,) = folder.glob("new*")
    assert command("predict", folder, new, "--output", "answers.csv") == 0
    pd.testing.assert_frame_equal(pd.read_csv("answers.csv"), pd.read_csv(folder / "answers.csv"), atol=1e-3)


def test_the_second_record_of_trained_examples_still_knows_them(capsys):
    folder, rows = STORED / "model-v3-visits", STORED / "checkpoint-v4-built-in/visits/train.csv"
    assert command("evaluate", folder, rows, "--json") == 0
    assert json.loads(capsys.readouterr().out)["left_out"] == 225
    run = started(str(folder / "model.keras"), rows, validation_split=0.5)
    assert len(run.data.splits["validation"]) == 25


def test_a_record_knows_its_rows_in_any_letter_case_and_its_named_groups():
    folder = STORED / "model-v3-notes"
    rows = pd.read_csv(folder / "train.csv")
    copies = rows[:30].assign(patient=rows.patient + 1000, city=rows.city.str.upper(), note=rows.note.str.title())
    relatives = rows[30:40].assign(dose=rows.dose + 0.5)
    pd.concat([copies, relatives, pd.read_csv(folder / "new.csv")]).to_csv("mixed.csv", index=False)
    assert tapetrain.evaluate(folder, "mixed.csv")["left_out"] == 40
