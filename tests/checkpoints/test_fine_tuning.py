"""Fine-tuning a job's model keeps what its columns mean."""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from support import ROOT, assert_identical, fit, objects, serve, started, table, trained, weights_of
from tapetrain import InputError
from tapetrain.base.runtime import keras

NAMES = np.array(["ant", "bee", "cat"])
DATA = table(90, classes=3)
DATA["y"] = NAMES[DATA["y"]]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    np.savez(folder / "train.npz", **DATA)
    fit("mlp", folder / "train.npz", output=folder / "run", epochs=30, lr=0.01)
    with tarfile.open(folder / "model.tar.gz", "w:gz") as archive:
        archive.add(folder / "run/model", ".")
    return folder


@pytest.mark.parametrize("place", ["run", "run/model", "run/model/000000001", "model.tar.gz", ""])
@pytest.mark.usefixtures("equal_bits")
def test_a_folder_or_an_archive_gives_its_model(first, place):
    run = started(str(first / place), DATA)
    assert_identical(weights_of(run), keras.saving.load_model(first / "run/model/model.keras").get_weights())


def test_data_that_lacks_a_class_keeps_the_columns(first):
    shutil.copy(first / "run/model/model.keras", "alone.keras")
    fit("alone.keras", {name: it[DATA["y"] != "ant"] for name, it in DATA.items()}, lr=1e-4)
    assert np.mean(NAMES[serve(X=DATA["X"])["y"].argmax(1)] == DATA["y"]) > 0.9


def test_a_renamed_class_is_refused(first):
    with pytest.raises(InputError, match=r"the class 'wasp'.*trained on 'ant', 'bee', 'cat'"):
        started(str(first / "run"), DATA | {"y": np.where(DATA["y"] == "bee", "wasp", DATA["y"])})


def test_a_run_fine_tunes_its_own_folder_and_the_same_command_resumes(first):
    shutil.copytree(first / "run", "out")
    assert fit("out", DATA)["resumed_from_step"] == 0
    assert fit("out", DATA, epochs=2)["resumed_from_step"] == 2


def test_padding_is_kept():
    random = np.random.default_rng(0)
    data = {"X": objects([random.normal(size=(3 + i % 5, 2)) for i in range(16)]), "y": np.arange(16) % 2}
    fit("lstm", data, model_units=3, model_batch_norm=False, model_dropout=0)
    run = trained("out", data, lr=0)
    alone = np.concatenate([run.trainer.model(x[None]) for x in data["X"]])
    expected = np.mean(keras.losses.binary_crossentropy(data["y"][:, None], alone))
    assert run.trainer.state.history[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_what_is_no_model_is_refused(first):
    os.mkdir("empty")
    Path("cut.tar.gz").write_bytes((first / "model.tar.gz").read_bytes()[:500])
    with tarfile.open("other.tar.gz", "w:gz") as archive:
        archive.add(first / "run/model/model.keras", "../model.keras")
    causes = {"empty": "no run's folder", "cut.tar.gz": "not a whole", "other.tar.gz": "holds no", "no/run": "not at"}
    for place, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            started(place, DATA)


def test_a_stored_keras_file_still_tells_its_classes():
    """The first that carried them. Never make it again."""
    data = table(8, 3) | {"y": NAMES[np.arange(8) % 2 + 1]}
    run = started(str(ROOT / "tests/stored/keras-file-v1/model.keras"), data)
    assert run.trainer.scorer.heads["y"].classes == ("ant", "bee", "cat")


def test_the_positive_label_is_kept_for_one_hot_rows():
    data = table(40)
    data["y"] = np.eye(2)[data["y"]]
    fit("mlp", data, task="binary", positive_label=0, epochs=20, lr=0.01)
    assert trained("out", data, lr=0).trainer.state.history[0]["accuracy"] > 0.9


def test_a_forecast_of_a_table_is_cut_as_its_run_was():
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=120).repeat(2), "shop": ["a", "b"] * 120})
    days["sales"] = np.random.default_rng(0).normal(50, 5, 240)
    days[:160].to_csv("old.csv", index=False)
    days.to_csv("new.csv", index=False)
    cut = {"window": 6, "horizon": 3, "group_key": "shop"}
    fit(None, "old.csv", output="first", label_keys="sales", **cut)
    stated = fit("first", "new.csv", output="stated", epochs=2, **cut)
    for _ in ("from the start", "from its checkpoint"):
        assert fit("first", "new.csv", output="inherited", epochs=2)["final"] == stated["final"]
