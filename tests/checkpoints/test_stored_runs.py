"""Checkpoints that releases wrote in the middle of an epoch. Users hold such files, so these are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tapetrain
from support import ROOT, assert_all_close, command, serve, trained, weights_of

STORED = ROOT / "tests/stored"


def job_of(folder):
    return json.loads(Path(folder, "settings.json").read_text())


def copied(sample):
    """Put a sample's checkpoint where a job looks for it, and the other files here."""
    shutil.copytree(STORED / sample, ".", dirs_exist_ok=True)
    Path("out/checkpoints").mkdir(parents=True)
    for path in Path().glob("checkpoint-*"):
        path.rename(Path("out/checkpoints", path.name))
    return job_of(".")


def test_format_1_ends_with_the_weights_that_its_release_reached():
    run = trained(checkpoints="out/checkpoints", **copied("checkpoint-v1"))
    assert run.resumed_from_step == 4
    assert_all_close(weights_of(run), list(np.load("final-weights.npz").values()), 1e-4)


def test_format_1_of_a_compiled_model_keeps_its_history_and_then_predicts():
    job = copied("checkpoint-v1-more/compiled")
    (manifest,) = Path("out/checkpoints").glob("*.json")
    record = json.loads(manifest.read_text())["record"]
    result = tapetrain.fit(train="train.npz", output="out", **job)
    assert result["resumed_from_step"] == record["steps"] > 0
    assert result["history"][0] == record["progress"]["history"][0]
    assert [epoch["examples"] for epoch in result["history"]] == [result["history"][0]["examples"]] * 2
    assert command("predict", "out", "train.npz", "--output", "answers.npz") == 0
    np.testing.assert_allclose(np.load("answers.npz")["y"], serve(X=np.load("train.npz")["X"])["y"], atol=1e-6)


@pytest.mark.parametrize("name", ["recipe", "callbacks"])
def test_format_2_ends_with_the_outputs_that_its_release_reached(name):
    shutil.copytree(STORED / "checkpoint-v2", ".", dirs_exist_ok=True)
    run = trained(checkpoints=name, **job_of(name))
    assert run.resumed_from_step == 7
    assert_all_close([run.trainer.model(np.load("train.npz")["X"])], [np.load(f"{name}/final-outputs.npy")], 1e-4)


def built_in_samples(*quick):
    for folder in sorted(STORED.glob("checkpoint-v*-built-in/*")):
        marks = () if folder.name in quick else pytest.mark.processes
        yield pytest.param(folder.relative_to(STORED), id=f"{folder.parent.name[11:13]}-{folder.name}", marks=marks)


@pytest.mark.parametrize("sample", built_in_samples("table", "held-out-windows", "table-with-gaps", "dated-forecast"))
def test_each_built_in_model_ends_as_it_did_under_its_release_and_then_predicts(sample):
    job, (train,) = copied(sample), Path().glob("train.*")
    result = tapetrain.fit(train=train, output="out", **job)
    ending = json.loads(Path("ending.json").read_text())
    assert result["resumed_from_step"] == ending["saved_at_step"]
    for found, expected in zip(result["history"], ending["history"], strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    newest = np.load(max(Path("out/checkpoints").glob("*.npz")))
    norms = [np.linalg.norm(newest[f"weights/{index}"]) for index in range(len(ending["weight_norms"]))]
    np.testing.assert_allclose(norms, ending["weight_norms"], rtol=1e-3, atol=1e-4)
    past = ["--every-window"] if "future_keys" in job else []  # The training file has no future rows.
    assert command("predict", "out", train, "--output", "answers.npz", *past) == 0
