"""The console says how a run went."""

import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import fit, table
from tapetrain.base import console
from tapetrain.cloud.launcher import metric_patterns
from tapetrain.metrics.scores import DEFAULTS
from tapetrain.report.log import Log
from tapetrain.settings import parse_settings

TASKS = ("binary", "multilabel", "multiclass", "regression")


def test_a_terminal_shows_accuracy_the_rate_the_parameters_and_last_the_verdict(capsys, monkeypatch):
    monkeypatch.setattr(console, "on_terminal", lambda: True)
    fit("mlp", table(200), validation=table(200, seed=1), epochs=5, model_units=[4], lr=0.02)
    out = capsys.readouterr().out
    assert "(29 trainable), Adam at learning_rate 0.02" in out
    assert re.search(r"Epoch 5/5 .*val_accuracy 0\.\d+ .*lr 0\.02", out)
    assert out.splitlines()[-1].startswith("The model is still improving: train longer.")
    repeat = Path("out/output/data/report.html").read_text().partition("To repeat it")[2]
    assert "batch_size <span>64<" in repeat and "optimizer <span>adam<" in repeat and "default" not in repeat


def test_verbose_0_prints_only_warnings(capsys):
    data = table(200)
    fit("mlp", data | {"X": data["X"] * 0}, epochs=3, verbose=0, lr=0)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "Warning: The model does no better than guessing" in printed.err
    console.say("Loud again")
    assert capsys.readouterr().out


def test_a_piped_epoch_of_three_heads_is_short_and_the_final_line_has_all(capsys):
    x = table(80)["X"]
    data = {"X": x, "a": x[:, 0] > 0, "b": x[:, 1] > 0, "c": x[:, 2] > 0}
    result = fit("mlp", data, label_keys=["a", "b", "c"], validation_split=0.25, monitor="val_c_recall")
    lines = capsys.readouterr().out.splitlines()
    (epoch,) = [line for line in lines if line.startswith("epoch=")]
    (final,) = [line for line in lines if line.startswith("final_epoch=")]
    assert len(epoch) < 600
    assert " val_c_recall=" in epoch and " val_b_recall=" not in epoch
    assert "val_b_recall" in result["history"][0]
    assert re.findall(r"final_(\w+)=", final) == list(result["final"])


@pytest.mark.parametrize("heads", [1, 2, 3, 4])
@pytest.mark.parametrize("prefixes", [("",), ("", "val_")])
@pytest.mark.parametrize("given", ["nothing", "task", "metrics", "monitor"])
def test_a_piped_epoch_has_every_metric_that_the_launcher_has_a_pattern_for(heads, prefixes, given, capsys):
    for combination in itertools.product(["binary"] if given == "metrics" else TASKS, repeat=heads):
        tasks = dict(zip("dcba", combination, strict=False))
        chosen = ("fn", "recall", "f1", "brier", "accuracy") if given == "metrics" else None
        names = ["loss"]
        for head, task in tasks.items():
            names += [f"{head}_{name}" if heads > 1 else name for name in ("loss", *(chosen or DEFAULTS[task]))]
        record = {prefix + name: 0.5 for prefix in prefixes for name in names}
        monitor = list(record)[-1] if given == "monitor" else None
        settings = parse_settings({"task": tasks if given == "task" else None, "metrics": chosen, "monitor": monitor})
        patterns = metric_patterns.definitions(settings, list(tasks), ["train", "validation"][: len(prefixes)], ())

        described = {head: SimpleNamespace(task=task) for head, task in tasks.items()}
        Log(described, monitor, 1, lambda: None, None).epoch({"epoch": 1, "examples": 9, "seconds": 1} | record, 1, 0)

        line = capsys.readouterr().out
        wanted = [pattern for pattern in patterns if pattern["Name"] in record]
        assert wanted
        assert [pattern["Name"] for pattern in wanted if not re.search(pattern["Regex"], line)] == [], tasks
