"""`compare --on`, `tapetrain.predict` and `tapetrain.evaluate`, on runs whose data has grown."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import log_loss, roc_auc_score

import tapetrain
from support import command

pytestmark = pytest.mark.processes
RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"id": np.arange(1400) + 10**6, "a": RANDOM.normal(size=1400), "b": RANDOM.normal(size=1400)})
ROWS["quality"] = np.where(ROWS.a + ROWS.b + RANDOM.normal(size=1400) > 0, "good", "bad")
NEW = ROWS[400:]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The older run has fewer rows and lacks a column, and the newer one weights its classes."""
    folder = tmp_path_factory.mktemp("runs")
    given = {"label_keys": "quality", "epochs": 3, "batch_size": 16, "lr": 0.02, "model_units": 8, "verbose": 0}
    tapetrain.fit("mlp", train=ROWS[:200], output=folder / "old", input_keys="a", **given)
    tapetrain.fit("mlp", train=ROWS[100:400], output=folder / "new", input_keys="a,b", class_weight="balanced", **given)
    return folder / "old", folder / "new"


def compared(capsys, *words):
    capsys.readouterr()
    assert command("compare", *words, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_runs_are_ranked_on_the_rows_that_none_was_trained_on(runs, capsys):
    ROWS.to_csv("all.csv", index=False)
    found = compared(capsys, *runs, "--on", "all.csv")
    assert (found["by"], found["examples"]) == ("roc_auc", len(NEW))  # Their losses differ in meaning.
    assert [(run["run"], run["clearly_worse"]) for run in found["runs"]] == [
        (str(runs[1]), False),
        (str(runs[0]), True),
    ]
    for run in found["runs"]:
        expected = roc_auc_score(NEW.quality == "good", tapetrain.predict(run["run"], NEW).quality)
        assert run["scores"]["roc_auc"] == pytest.approx(expected, abs=1e-4)
    old = found["runs"][1]["scores"]
    assert old["loss"] == pytest.approx(log_loss(NEW.quality == "good", tapetrain.predict(runs[0], NEW).quality), 1e-4)
    assert command("compare", *runs, "--on", "all.csv", "--by", "val_accuracy") == 0
    said = capsys.readouterr()
    assert "highest accuracy on 1,000 examples" in said.out and "400 of the 1,400 examples" in said.err


def test_the_margin_is_that_of_a_paired_test_also_on_a_file_sorted_by_class(runs, capsys):
    NEW.sort_values("quality").to_csv("sorted.csv", index=False)
    old, new = ((tapetrain.predict(run, NEW).quality_label == NEW.quality) * 1.0 for run in runs)
    _, other = compared(capsys, *runs, "--on", "sorted.csv", "--by", "accuracy")["runs"]
    assert other["behind"] == pytest.approx((new - old).mean())
    assert other["margin"] == pytest.approx(1.96 * stats.sem(new - old), rel=0.4)
    _, itself = compared(capsys, runs[0], runs[0] / "output/data/metrics.json", "--on", "sorted.csv")["runs"]
    assert (itself["behind"], itself["margin"], itself["clearly_worse"]) == (0, 0, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--on", "old.csv"), "are not new to every run, which leaves too few"),
        (("--on", "new.csv", "--by", "loss"), "they differ in their loss. --by takes 'accuracy'"),
        (("--on", "narrow.csv"), "/new. "),
        (("--split", "test"), "describes the data of --on"),
    ],
)
def test_what_cannot_be_ranked_is_refused(flags, message, runs, capsys):
    for name, rows in (("old", ROWS[:400]), ("new", NEW), ("narrow", NEW.drop(columns="b"))):
        rows.to_csv(f"{name}.csv", index=False)
    assert command("compare", *runs, *flags) == 2
    assert message in capsys.readouterr().err


def test_forecasts_with_different_windows_are_scored_on_the_same_steps(capsys):
    days = pd.date_range("2024-01-01", periods=160, tz="Europe/Paris")
    sales = pd.DataFrame({"day": days, "sales": np.sin(np.arange(160)) + RANDOM.normal(0, 0.1, 160)})
    for window, count in ((4, 60), (9, 100)):
        given = {"window": window, "horizon": 1, "label_keys": "sales", "epochs": 1, "model_units": 4}
        tapetrain.fit("mlp", train=sales[:count], output=f"w{window}", **given)
    sales.to_parquet("sales.parquet")
    found = compared(capsys, "w4", "w9", "--on", "sales.parquet", "--by", "rmse")
    assert found["examples"] == 60
    for run in found["runs"]:
        alone = tapetrain.evaluate(run["run"], sales[100 - int(run["run"][1]) :])
        assert run["scores"]["rmse"] == pytest.approx(alone["rmse"], 1e-5)
    assert tapetrain.predict("w4", sales).day.tolist() == [days[-1] + pd.Timedelta(days=1)]


def test_no_step_of_a_strided_run_is_scored_wherever_the_data_begins(capsys):
    steps = pd.DataFrame({"level": RANDOM.normal(size=200).cumsum()})
    for window, rows in ((4, steps[:60]), (6, steps[3:102])):  # The second one's last window ends at step 100.
        given = {"window": window, "stride": 5, "horizon": 2, "label_keys": "level", "epochs": 1, "model_units": 4}
        tapetrain.fit("mlp", train=rows, output=f"w{window}", **given)
    steps[1:].to_csv("steps.csv", index=False)
    assert compared(capsys, "w4", "w6", "--on", "steps.csv")["examples"] == len(range(101, 199))


def test_several_heads_are_ranked_by_a_total_loss_on_one_scale(capsys):
    rows = ROWS.assign(cost=100 * ROWS.a + 30 * ROWS.b).drop(columns="id")
    for count in (60, 200):
        tapetrain.fit("mlp", train=rows[:count], output=f"r{count}", label_keys="quality,cost", epochs=1, model_units=4)
    rows.to_csv("all.csv", index=False)
    found = compared(capsys, "r60", "r200", "--on", "all.csv")
    first, second = (run["scores"] for run in found["runs"])
    scales = [it["cost_loss"] / (it["loss"] - it["quality_loss"]) for it in (first, second)]
    assert found["by"] == "loss" and scales[0] == pytest.approx(scales[1], 1e-3)


def test_predict_returns_what_the_command_writes_and_names_the_positive_class(runs, capsys):
    frame = NEW.sample(50, random_state=0).drop(columns="quality")
    frame.to_csv("new.csv", index=False)
    assert command("predict", runs[1], "new.csv", "--id-key", "id", "--threshold", 0.2, "--output", "p.csv") == 0
    assert "'quality' is the probability of the class 'good'" in capsys.readouterr().out
    found = tapetrain.predict(runs[1], frame, id_key="id", threshold=0.2)
    assert "the class 'good'" in capsys.readouterr().out
    pd.testing.assert_frame_equal(found, pd.read_csv("p.csv").set_index(frame.index), check_dtype=False, atol=1e-6)
    arrays = tapetrain.predict(runs[1], Path("new.csv"), id_key="id", batch_size=7)
    assert arrays["id"].tolist() == frame.id.tolist() and arrays["quality"].shape == (50, 1)
    np.testing.assert_allclose(arrays["quality"][:, 0], found.quality, atol=1e-6)


def test_evaluate_returns_what_the_command_prints(runs, capsys):
    ROWS.to_parquet("all.parquet")
    capsys.readouterr()
    assert command("evaluate", runs[0], "all.parquet", "--json") == 0
    printed = json.loads(capsys.readouterr().out)
    assert tapetrain.evaluate(runs[0], ROWS) == printed and printed["left_out"] == 200
    with pytest.raises(tapetrain.GateError):
        tapetrain.evaluate(runs[0], NEW, gate="accuracy>0.99")
    for wrong in ({"epochs": 2}, {"threshold": 2}, {"split": "test"}):
        with pytest.raises(tapetrain.InputError):
            tapetrain.evaluate(runs[0], NEW, **wrong)
