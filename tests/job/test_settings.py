import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import command, save, table
from tapetrain import InputError
from tapetrain.base import spelling
from tapetrain.cli import cli
from tapetrain.data.streaming.batching import automatic_limit, cut, plan_batching
from tapetrain.settings import parse_settings

VALUES = {
    "batch_size": 32,
    "learning_rate": 0.5,
    "optimizer": "sgd",
    "shuffle": False,
    "xla": True,
    "metrics": ["accuracy", "roc_auc"],
    "class_weight": {"0": 1, "1": 4.5},
    "patience": None,
    "model_units": [64, 32],
}
SENDERS = {
    "str, as the v2 Estimator and the v3 tuner": str,
    "JSON, as the v2 TensorFlow estimator": json.dumps,
    "JSON with bare strings, as ModelTrainer": lambda value: value if isinstance(value, str) else json.dumps(value),
    "quoted again, as a v2 tuner": lambda value: json.dumps(str(value)),
}


@pytest.mark.parametrize("sender", SENDERS)
def test_every_sdk_spelling_parses_alike(sender):
    settings = parse_settings({name: SENDERS[sender](value) for name, value in VALUES.items()})
    assert settings == parse_settings(VALUES)
    assert (settings.batch_size, settings.shuffle, settings.xla, settings.patience) == (32, "false", "true", None)
    assert (settings.metrics, settings.params) == (("accuracy", "roc_auc"), {"units": [64, 32]})


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("lr", ".5", 0.5),
        ("epochs", "1e2", 100),
        ("batch_size", "64.0", 64),
        ("batch_size", "FULL", "full"),
        ("label_keys", "a, b", ("a", "b")),
        ("label_keys", "[]", ()),
        ("class_weight", "{0: 1, -1: 2.}", {"0": 1.0, "-1": 2.0}),
        ("positive_label", "1.10", "1.10"),
        ("shuffle", "True", "rows"),
    ],
)
def test_spellings(name, text, expected):
    assert getattr(parse_settings({name: text}), {"lr": "learning_rate"}.get(name, name)) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"bach_size": "8"}, "Did you mean 'batch_size'"),
        ({"epochs": "0"}, "epochs cannot be '0'"),
        ({"epochs": "2.5"}, "epochs cannot be"),
        ({"epochs": True}, "epochs cannot be"),
        ({"learning_rate": "NaN"}, "learning_rate cannot be"),
        ({"optimizer": "adma"}, "adam, adamw, sgd, rmsprop"),
        ({"class_weight": "{0: -1}"}, "class_weight cannot be"),
        ({"class_weight": "{0: 1"}, "class_weight cannot be"),
        ({"model": "resnet"}, "FILE.py:FUNCTION"),
        ({"lr": 1, "learning_rate": 2}, "given twice"),
        ({"objective": "z"}, r"label_keys=\[\]"),
    ],
)
def test_wrong_settings_are_named(given, message):
    with pytest.raises(InputError, match=message):
        parse_settings(given)


def test_a_per_head_setting_is_one_value_or_a_mapping():
    by_label = parse_settings({"class_weight": "{'a': 2}"})
    assert by_label.per_head("class_weight", ["a", "b"]) == {"a": {"a": 2}, "b": {"a": 2}}
    by_head = parse_settings({"class_weight": "{'a': 'balanced', 'b': {1: 3}}"})
    assert by_head.per_head("class_weight", "abc") == {"a": "balanced", "b": {"1": 3}, "c": None}
    with pytest.raises(InputError, match="names the head 'z'"):
        parse_settings({"loss": {"z": "mae"}}).per_head("loss", ["a"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_settings_file_may_come_from_windows(encoding):
    Path("c.json").write_bytes('{\r\n"epochs": 3,\r\n"xla": false}\r\n'.encode(encoding))
    assert spelling.read_file(Path("c.json")) == {"epochs": 3, "xla": False}


@pytest.mark.parametrize(
    "content", ["", "[1]", '{"a": 1,}', '{"a": 1, "a": 2}', "[" * 10**5, " " * 10**6 + "{}"], ids=len
)
def test_a_broken_settings_file_is_named(content):
    Path("c.json").write_text(content)
    with pytest.raises(InputError, match=r"c\.json"):
        spelling.read_file(Path("c.json"))


def test_flags_override_the_config_file(capsys):
    save("d.npz", **table(), t=table(classes=3)["y"], u=table(classes=4)["y"])
    Path("c.json").write_text('{"label_keys": "t", "validation_split": 0.25}')
    assert command("inspect", "--label-keys", "u", "d.npz", "--config", "c.json", "--json") == 0
    train = json.loads(capsys.readouterr().out)["splits"]["train"]
    assert (train["label_keys"], train["examples"]) == (["u"], 30)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--positive-label -1 p --json", {"positive_label": "-1"}),
        ("--lr 1 --learning_rate=2 p --lr 3", {"learning_rate": "3"}),
        ("p --model-Size.x=--a=b --model-empty=", {"model_Size.x": "--a=b", "model_empty": ""}),
        ("--epochs 2 -- --p", {"epochs": "2"}),
    ],
)
def test_flags_reach_the_command_as_text(line, expected):
    assert cli.commands["inspect"].make_context("inspect", line.split()).params["given"] == expected


@pytest.mark.parametrize("line", ["d.npz --xla", "--xla --json d.npz", "--xla -- d.npz"])
def test_a_flag_with_no_value_is_named(line, capsys):
    assert command("inspect", *line.split()) == 2
    assert "--xla needs a value" in capsys.readouterr().err


def test_a_mistake_exits_2_with_a_failure_file(capsys):
    assert command("train", "--train", "d.npz", "--output", "out", "--epoch", "3") == 2
    assert capsys.readouterr().err == "Error: There is no setting 'epoch'. Did you mean 'epochs'?\n"
    assert Path("out/output/failure").read_text().startswith("There is no setting 'epoch'")


def test_help_inspect_and_mistakes_never_import_tensorflow():
    save("d.npz", **table())
    script = """
import sys
from tapetrain.__main__ import run
lines = ["train --help", "inspect d.npz", "train --train d.npz --output o --lr x", "train --train no.npz --output o"]
print([run(line.split()) for line in lines], "tensorflow" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("[0, 0, 2, 2] False\n")


@pytest.mark.parametrize(
    ("given", "devices", "expected"),
    [
        ({}, 1, (64, 64, 1)),
        ({"accumulation_steps": 4}, 1, (64, 16, 4)),
        ({"accumulation_steps": 4, "micro_batch_size": 8}, 2, (64, 8, 4)),
        ({"accumulation_steps": 3, "micro_batch_size": 100}, 1, (300, 100, 3)),
        ({"batch_size": 65, "micro_batch_size": 64}, 1, (65, 33, 2)),
        ({"batch_size": "full", "accumulation_steps": 10}, 2, (1000, 50, 10)),
        ({"batch_size": 64, "micro_batch_size": 24, "accumulation_steps": 3}, 1, (64, 22, 3)),
    ],
)
def test_any_two_of_batch_micro_batch_and_accumulation_give_the_third(given, devices, expected):
    batching = plan_batching(parse_settings(given), 1000, devices)
    assert (batching.batch_size, batching.largest_micro_batch, batching.accumulation_steps) == expected


def test_three_that_disagree_are_refused():
    with pytest.raises(InputError, match="takes 8 accumulation steps"):
        plan_batching(parse_settings({"batch_size": 64, "micro_batch_size": 8, "accumulation_steps": 2}), 1000)


def test_a_batch_is_cut_into_parts_as_equal_as_possible():
    assert list(cut(range(10, 23), 6)) == [range(10, 15), range(15, 19), range(19, 23)]


def test_on_a_cpu_a_full_batch_of_a_huge_file_is_cut_to_a_bounded_size():
    batching = plan_batching(parse_settings({"batch_size": "full"}), 3_000_000, 1, automatic_limit(6400))
    assert batching.batch_size == 3_000_000
    assert batching.largest_micro_batch * 6400 < 10_000_000
