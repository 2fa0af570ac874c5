"""`tapetrain compare`, on real runs and on edited copies of their metrics.json."""

import json
import re
from pathlib import Path

import pytest

from support import command, fit, metrics_of, save, table


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    data, validation = save(folder / "train.npz", **table(200)), save(folder / "val.npz", **table(seed=1))
    for name, rate in (("slow", 1e-6), ("fast", 0.05)):
        fit("mlp", data=data, validation=validation, output=folder / name, model_units=4, learning_rate=rate, epochs=3)
    return folder


@pytest.fixture
def edited(runs):
    def write(name, without=(), **changes):
        metrics = {key: value for key, value in metrics_of(runs / "fast").items() if key not in without}
        metrics |= {key: metrics[key] | value if value else value for key, value in changes.items()}
        Path(name).write_text(json.dumps(metrics))
        return name

    return write


def compared(capsys, *words):
    assert command("compare", *words) == 0
    out, err = capsys.readouterr()
    sentence, *lines = filter(None, out.splitlines())
    return {name: cells for name, *cells in (re.split(r"  +", line) for line in lines)}, sentence, err


def test_the_best_run_comes_first_with_the_settings_that_differ_and_its_metrics(runs, capsys):
    rows, sentence, err = compared(capsys, runs / "slow", runs / "fast")
    assert (sentence, err) == ("The best first, by the lowest val_loss.", "")
    assert list(rows)[:3] == ["run", "learning_rate", "val_loss"]
    assert rows["run"] == [str(runs / "fast"), str(runs / "slow")]
    assert list(map(float, rows["learning_rate"])) == [0.05, 1e-6]
    finals = [metrics_of(runs / name)["final"] for name in ("fast", "slow")]
    for name in finals[0].keys() - {"epoch"}:
        assert list(map(float, rows[name])) == pytest.approx([final[name] for final in finals], rel=1e-5)


def test_json_gives_the_same_order_with_every_digit_and_warnings_stay_out_of_it(runs, capsys):
    assert command("compare", runs / "slow", "missing", runs / "fast", "--json") == 0
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert (result["by"], result["higher_is_better"]) == ("val_loss", False) and "'missing'" in err
    assert [(run["run"], run["final"]) for run in result["runs"]] == [
        (str(runs / name), metrics_of(runs / name)["final"]) for name in ("fast", "slow")
    ]


def test_the_order_follows_the_monitor_or_the_chosen_metric(edited, capsys):
    monitor = {"name": "val_gain", "higher_is_better": True}
    a = edited("a", monitor=monitor, final={"val_gain": 1, "val_roc_auc": 0.9, "val_fp": 1, "odd": 1})
    b = edited("b", monitor=monitor, final={"val_gain": 2, "val_roc_auc": None, "val_fp": 0})
    unfinished = edited("c", final={})
    assert compared(capsys, unfinished, a, b)[0]["run"] == ["b", "a", "c"]
    assert compared(capsys, b, a, "--by", "val_roc_auc")[0]["val_roc_auc"] == ["0.9", "-"]
    assert compared(capsys, a, b, "--by", "val_fp")[0]["run"] == ["b", "a"]
    for metric, words in (("odd", "which way 'odd' is better"), ("val_los", "No run has the final metric")):
        assert command("compare", a, b, "--by", metric) == 2
        assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "by", "cause", "instead"),
    [
        ({"fingerprints": {"validation": "other"}}, "val_loss", "on different validation data", None),
        ({"settings": {"validation_split": "0.2"}}, "val_accuracy", "on different validation data", None),
        ({"settings": {"label_smoothing": "0.3"}}, "val_loss", "differ in label_smoothing", "val_roc_auc"),
        ({"settings": {"class_weight": "balanced"}}, "val_loss", "differ in class_weight", "val_roc_auc"),
        (
            {"heads": {"y": {"task": "binary", "loss": "hinge", "positive_label": 0}}},
            "val_recall",
            "differ in",
            "val_roc_auc",
        ),
    ],
)
def test_runs_are_never_ranked_by_figures_that_do_not_compare(edited, capsys, changes, by, cause, instead):
    _, sentence, err = compared(capsys, edited("a"), edited("b", **changes))
    assert cause in err and (f"highest {instead}" if instead else "In the order given") in sentence
    assert command("compare", "a", "b", "--by", by) == 2
    assert (f"--by {instead} compares" if instead else "--on DATA") in capsys.readouterr().err


def test_a_run_of_the_first_release_has_its_metrics_and_unknown_settings(runs, edited, capsys):
    old = edited("old", without=("monitor", "settings", "fingerprints", "thresholds"), final={"val_loss": 0.0})
    rows = compared(capsys, runs / "slow", runs / "fast", old)[0]
    assert (rows["run"][0], rows["learning_rate"][0], rows["val_loss"][0]) == ("old", "?", "0")


def test_what_is_no_run_is_named_and_users_text_stays_text(edited, capsys):
    Path("notes.json").write_text("[]")
    odd = edited("b", settings={"positive_label": "\x1b[2J[bold]\n"})
    rows, _, err = compared(capsys, edited("a"), odd, "notes.json", "missing")
    assert rows["positive_label"] == ["-", r"\x1b[2J[bold]\n"]
    assert "'notes.json', 'missing'" in err
    assert command("compare", "missing") == 2
