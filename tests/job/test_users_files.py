"""A job destroys no earlier model, and touches no file that no job wrote."""

import io
import json
import os
import shutil
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest

from support import ROOT, assert_identical, command, fit, metrics_of, table
from tapetrain.base import earlier_runs, job_files
from tapetrain.base.folders import Output
from tapetrain.base.user_code import UsersCode
from tapetrain.checkpoints.starting_point import starting_point
from tapetrain.hosts.addresses import Hosts
from tapetrain.hosts.cluster import Cluster
from tapetrain.report.tensorboard import TensorBoard
from tapetrain.serving.export import Exporter
from tapetrain.serving.writing import write_npz
from tapetrain.settings import Settings

OUTPUT = Output.under(Path("out"))
EVENTS = "events.out.tfevents.tapetrain"
HISTORY = [{"epoch": 1, "seconds": 0.25}]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def files_under(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def lay_out_results():
    shutil.copytree(ROOT / "tests/stored/model-v1/000000001", "out/model/000000001")
    zipfile.ZipFile("out/model/model.keras", "w").close()
    job_files.sign(Path("out/model/model.keras"))
    metrics = {"status": "completed", "steps": 3, "resumed_from_step": 0, "history": HISTORY}
    write({"out/output/data/metrics.json": json.dumps(metrics), f"out/output/tensorboard/train/{EVENTS}": ""})


@pytest.mark.parametrize(
    "name",
    [
        *("model/model.keras", "model/000000001/saved_model.pb", "output/failure", "output/failure/notes"),
        *("output/data/metrics.json", "output/data/report.html"),
    ],
)
def test_a_users_file_under_a_results_name_is_refused_and_kept(name, capsys):
    write({f"out/{name}": '{"about": "tapetrain"}'})
    for flags in (("--resume", "never"), ("--no-such-setting", 1)):
        assert command("train", "--train", "absent.npz", "--output", "out", *flags) == 2
        assert Path("out", name).read_text() == '{"about": "tapetrain"}'
    assert "one that no job wrote is there" in capsys.readouterr().err


def test_only_a_jobs_files_are_moved_aside_or_rewritten():
    names = ("model/net.py", "model/2/saved_model.pb", "output/data/train.npz", "checkpoints/mine.h5")
    theirs = {f"out/{it}": it for it in (*names, "output/tensorboard/train/mine", f"output/tensorboard/old/{EVENTS}")}
    write(theirs)
    assert earlier_runs.move_aside(OUTPUT, with_checkpoints=True) is None
    lay_out_results()
    write({"out/checkpoints/checkpoint-00000007.npz": ""})
    aside = earlier_runs.move_aside(OUTPUT, with_checkpoints=True)
    assert sorted(str(it.relative_to(aside)) for it in aside.glob("*/*")) == [
        *("checkpoints/checkpoint-00000007.npz", "data/metrics.json", "model/000000001", "model/model.keras"),
        "tensorboard/train",
    ]
    shutil.rmtree(aside)
    TensorBoard(OUTPUT.tensorboard, [])
    assert files_under("out") == {name: text.encode() for name, text in theirs.items()}


def test_a_resume_replaces_only_the_results_of_its_own_run():
    lay_out_results()
    assert earlier_runs.results_are_of(OUTPUT, 6, [*HISTORY, {"epoch": 2}])
    assert not earlier_runs.results_are_of(OUTPUT, 0, [])
    assert not earlier_runs.results_are_of(OUTPUT, 6, [{"epoch": 1, "seconds": 0.5}])
    zipfile.ZipFile("out/model/model.keras", "w").close()  # As the user's own model.save would.
    assert not earlier_runs.results_are_of(OUTPUT, 6, HISTORY)


class Stopping(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture
def no_trial_export(monkeypatch):
    monkeypatch.setattr(Exporter, "check", lambda _: None)


def test_fine_tuning_a_model_into_its_own_output_keeps_it_and_resumes(no_trial_export, capsys):
    fit(lambda: keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, "sigmoid")]), table())
    earlier = files_under("out/model")
    job = {"data": table(seed=1), "epochs": 2, "callbacks": [Stopping()]}
    with pytest.raises(SystemExit):
        fit("out/model/model.keras", **job)
    out = capsys.readouterr().out
    assert "Its model is out/checkpoints/earlier-1/model." in out and "the same command resumes" in out
    assert list(files_under("out/checkpoints/earlier-1/model").values()) == list(earlier.values())

    assert fit("out/model/model.keras", **job)["resumed_from_step"] == 1
    assert "which is now out/checkpoints/earlier-1/model/model.keras" in capsys.readouterr().out
    assert (metrics_of()["steps"], Path("out/checkpoints/earlier-2").exists()) == (2, False)


def test_a_model_with_no_checkpoints_is_moved_aside_and_the_advice_after_never_is_true(no_trial_export, capsys):
    lay_out_results()
    earlier = Path("out/model/model.keras").read_bytes()
    job = {"data": table(), "model_units": 2, "callbacks": [Stopping()]}
    with pytest.raises(SystemExit):
        fit(None, **job, epochs=3)
    assert Path("out/checkpoints/earlier-1/model/model.keras").read_bytes() == earlier
    capsys.readouterr()
    with pytest.raises(SystemExit):
        fit(None, **job, epochs=3, resume="never")
    for text in (capsys.readouterr().out, Path("out/output/data/report.html").read_text()):
        assert "resume=auto continues" in text.lower() and "same command" not in text


def test_a_start_that_ended_before_its_first_save_finds_the_model_that_it_moved():
    write({f"out/checkpoints/earlier-{number}/model/model.keras": "" for number in (9, 10)})
    with starting_point(Settings(model="out/model/model.keras"), UsersCode(), OUTPUT, Cluster(Hosts()), None) as start:
        assert (start.keras_file, start.checkpoint) == (Path("out/checkpoints/earlier-10/model/model.keras"), None)


@pytest.mark.usefixtures("equal_bits")
def test_predictions_go_through_a_pipe_a_device_and_a_link():
    os.mkfifo("pipe")
    Path("link").symlink_to("file.npz")
    descriptors = os.openpty()  # A device of the test's own.
    with ThreadPoolExecutor() as pool:
        piped = pool.submit(Path("pipe").read_bytes)
        for path in map(Path, ("pipe", "link", os.ttyname(descriptors[1]))):
            write_npz(path, [{"y": np.arange(3)}])
    assert os.read(descriptors[0], 2) == b"PK"
    for descriptor in descriptors:
        os.close(descriptor)
    assert Path("pipe").is_fifo() and Path("link").is_symlink()
    assert_identical([np.load(it)["y"] for it in (io.BytesIO(piped.result()), "file.npz")], [np.arange(3)] * 2)


def test_predictions_never_replace_the_model(capsys):
    lay_out_results()
    before = files_under("out")
    for name in ("model.keras", "000000001/saved_model.pb"):
        assert command("predict", "out", ROOT / "tests/stored/model-v1/data.npz", "--output", f"out/model/{name}") == 2
        assert "is part of the model" in capsys.readouterr().err
    assert files_under("out") == before


def test_the_demo_keeps_settings_that_the_user_edited(capsys):
    write({"d/data/hyperparameters.json": "{}"})
    assert command("demo", "--size", "640kB", "--data-only", "--output", "d") == 0
    assert Path("d/data/hyperparameters.json").read_text() == "{}"
    assert "is left as it is" in capsys.readouterr().err
