"""A format is one list_members function, one Member class, and one line in FORMATS."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from support import assert_identical, command, prepared, save, table, trained, weights_of
from tapetrain.formats.members import Member
from tapetrain.formats.recognising import FORMATS, Format
from tapetrain.storage.file import File


@dataclass(frozen=True, eq=False, kw_only=True)
class JsonLinesMember(Member):
    """One field of a file with a JSON object on each line. Like a CSV file, it can only be read in order."""

    file: File

    def fingerprint(self):
        return f"{self.file.size}:{self.key}"

    def scan(self):
        with self.file.open() as stream:
            while lines := list(islice(stream, 7)):
                yield np.array([json.loads(line)[self.key] for line in lines], self.dtype)


def list_members(file):
    with file.open() as stream:
        first = {key: np.array(value) for key, value in json.loads(stream.readline()).items()}
        rows = 1 + sum(1 for _ in stream)
    return [JsonLinesMember(file.path, key, (rows, *row.shape), row.dtype, file=file) for key, row in first.items()]


@pytest.fixture
def shards(monkeypatch):
    monkeypatch.setitem(FORMATS, ".jsonl", Format(list_members))
    arrays = table()
    lines = [json.dumps({"X": x.tolist(), "y": int(y)}) for x, y in zip(arrays["X"], arrays["y"], strict=True)]
    Path("lines").mkdir()
    Path("lines/0.jsonl").write_text("\n".join(lines[:25]))
    Path("lines/1.jsonl").write_text("\n".join(lines[25:]))
    return "lines"


@pytest.mark.parametrize("shuffle", ["rows", "blocks"])
@pytest.mark.usefixtures("equal_bits")
def test_a_new_format_trains_the_same_model_as_an_archive(shards, either_way, shuffle):
    job = {"model_units": 3, "epochs": 2, "batch_size": 8, "shuffle": shuffle, "validation_split": 0.2}
    expected = trained("mlp", save("same.npz", **table()), **job)
    assert_identical(weights_of(trained("mlp", shards, **job)), weights_of(expected))


def test_a_new_format_has_slices_and_windows(shards, either_way):
    column = prepared(f"{shards}/0.jsonl", input_keys="X[:, :2]", window=3).train.inputs["X_to_2"]
    np.testing.assert_array_equal(column.take(np.array([4]))[0], table()["X"][4:7, :2])


def test_a_new_format_can_be_inspected(shards, capsys):
    assert command("inspect", shards, "--json") == 0
    assert json.loads(capsys.readouterr().out)["splits"]["train"]["examples"] == 40
