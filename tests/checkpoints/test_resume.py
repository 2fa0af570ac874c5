"""The resumed run against the unbroken one, and checkpoints that must not be used."""

import json
import os
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import worker
from support import (
    assert_identical,
    fit,
    metrics_of,
    started,
    table,
    trained,
    without_times,
)
from tapetrain import InputError
from tapetrain.base import signals
from tapetrain.base.folders import Output
from tapetrain.base.snapshot import Snapshot
from tapetrain.checkpoints import checkpoint_files
from tapetrain.cloud.container.checkpoint_sync import SageMakerSync
from tapetrain.training import inner_loop

JOB = {
    **{"batch_size": 12, "micro_batch_size": 5, "epochs": 3, "validation_split": 0.25, "lr": 0.1, "patience": 5},
    **{"model_units": 4, "model_dropout": 0.3, "model_batch_norm": True, "lr_schedule": "cosine"},
}
OWN_MODEL = {name: value for name, value in JOB.items() if not name.startswith("model")}


@pytest.fixture
def one_micro_batch_per_call(monkeypatch):
    monkeypatch.setattr(inner_loop, "CALL_SECONDS", 0)


def assert_same_run(resumed, unbroken):
    ours, theirs = resumed.checkpoint().snapshot(), unbroken.checkpoint().snapshot()
    assert ours.arrays.keys() == theirs.arrays.keys()
    assert_identical(list(ours.arrays.values()), list(theirs.arrays.values()))
    assert without_times(resumed.trainer.state.history) == without_times(unbroken.trainer.state.history)
    assert resumed.trainer.state.best_epoch == unbroken.trainer.state.best_epoch


@pytest.mark.processes
@pytest.mark.parametrize("extra", [{}, {"updates_per_batch": 2, "batch_norm": "exact", "epochs": 1}])
def test_a_resume_at_every_step_equals_the_unbroken_run(extra, one_micro_batch_per_call, monkeypatch):
    job = JOB | extra
    unbroken = trained("mlp", table(), **job)
    monkeypatch.setattr(checkpoint_files, "KEPT", 100)
    trained("mlp", table(), checkpoints="all", checkpoint_seconds=0, **job)
    steps = []
    for manifest in sorted(Path("all").glob("*.json")):
        Path(manifest.stem).mkdir()
        for file in Path("all").glob(f"{manifest.stem}.*"):
            shutil.copy(file, manifest.stem)
        resumed = trained("mlp", table(), checkpoints=manifest.stem, **job)
        steps.append(resumed.resumed_from_step)
        assert_same_run(resumed, unbroken)
    assert set(steps) == set(range(1, unbroken.trainer.state.steps + 1))


class Signalling(keras.layers.Layer):
    """Sends this process a signal, on the model's nth micro-batch. It is left out of the export."""

    armed = None

    def call(self, x):
        if Signalling.armed is None or tf.executing_eagerly():
            return x
        return x + tf.reshape(tf.numpy_function(self.count, [], tf.float32), [])

    def count(self):
        Signalling.armed.pop()()
        return np.float32(0)


def signalling(*between):
    def build():
        stack = [layer() for layer in between] or [keras.layers.Dropout(0.3), keras.layers.BatchNormalization()]
        return keras.Sequential([keras.Input((5,)), Signalling(), *stack, keras.layers.Dense(1, "sigmoid")])

    return build


def stopped_at(micro_batch, build, **job):
    Signalling.armed = [int] * 100
    try:
        run = started(build, table(), checkpoints="c", **job)
        Signalling.armed = [lambda: os.kill(os.getpid(), signal.SIGTERM), *[int] * (micro_batch - 1)]
        with pytest.raises(signals.Stopped), signals.handled(), signals.deferred():
            run.train()
    finally:
        Signalling.armed = None


@pytest.mark.parametrize(
    ("call", "steps"), [(4, 1), (6, 2), (9, 3)], ids=["in a step", "between steps", "in validation"]
)
@pytest.mark.processes
def test_a_signal_drops_the_open_step_and_the_resume_is_exact(call, steps, one_micro_batch_per_call):
    job = OWN_MODEL | {"batch_norm": "micro"}  # One call for each micro-batch.
    unbroken = trained(signalling(), table(), **job)
    stopped_at(call, signalling(), **job)
    resumed = trained(signalling(), table(), checkpoints="c", **job)
    assert resumed.resumed_from_step == steps
    assert_same_run(resumed, unbroken)


def test_a_model_that_samples_in_validation_too_resumes_exactly():
    build = signalling(lambda: keras.layers.Lambda(lambda x: x + keras.random.normal(keras.ops.shape(x)), (5,)))
    job = {"validation_split": 0.25, "epochs": 2}
    unbroken = trained(build, table(), **job)
    stopped_at(2, build, **job)
    assert_same_run(trained(build, table(), checkpoints="c", **job), unbroken)


def test_a_job_can_write_its_failure_while_it_holds_the_output():
    output = Output.under(Path("out"))
    with output.claimed():
        output.write_failure("A host is gone.")
    assert output.failure.read_text() == "A host is gone.\n"


def test_ctrl_c_exports_the_model_so_far_and_marks_the_run_stopped(one_micro_batch_per_call, monkeypatch):
    for name, value in {"MISHAP": "SIGINT", "MISHAP_AT": "4"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(KeyboardInterrupt):
        fit(worker.build, table(classes=3), **OWN_MODEL)
    assert (metrics_of()["status"], metrics_of()["steps"]) == ("stopped", 1)
    assert Path("out/model/000000001/saved_model.pb").exists()
    assert not Path("out/output/failure").exists()


@pytest.mark.usefixtures("equal_bits")
def test_raising_epochs_continues_and_a_finished_run_only_writes_its_results_again():
    job = JOB | {"lr_schedule": "constant"}
    unbroken = fit("mlp", table(), output="unbroken", **job)
    fit("mlp", table(), **job | {"epochs": 2})
    shutil.copy("train.npz", "moved.npz")
    continued = fit("mlp", "moved.npz", **job)
    assert (continued["resumed_from_step"], continued["steps"]) == (6, 9)
    assert without_times(continued["history"]) == without_times(unbroken["history"])
    for folder in ("model", "output"):
        shutil.rmtree(f"out/{folder}")
    again = fit("mlp", "moved.npz", **job)
    assert (again["resumed_from_step"], again["history"], again["final"]) == (
        9,
        continued["history"],
        unbroken["final"],
    )
    assert_identical(*(keras.saving.load_model(f"{it}/model/model.keras").get_weights() for it in ("out", "unbroken")))


def test_tensorboard_has_each_epoch_once_across_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fit(None, table(), validation_split=0.25, epochs=2)
    history = fit(None, table(), validation_split=0.25, epochs=3)["history"]
    points = EventAccumulator("out/output/tensorboard/validation").Reload().Scalars("loss")
    assert [(it.step, it.value) for it in points] == [(it["epoch"], pytest.approx(it["val_loss"])) for it in history]


DAMAGE = {
    "arrays missing": lambda stem: stem.with_suffix(".npz").unlink(),
    "manifest missing": lambda stem: stem.with_suffix(".json").unlink(),
    "arrays cut": lambda stem: stem.with_suffix(".npz").write_bytes(stem.with_suffix(".npz").read_bytes()[:-9]),
    "manifest cut": lambda stem: stem.with_suffix(".json").write_text('{"format_version": 1, "sha'),
    "manifest altered": lambda stem: stem.with_suffix(".json").write_text(
        stem.with_suffix(".json").read_text().replace('"steps": 3', '"steps": 4')
    ),
}


def folder_at(path):
    return checkpoint_files.CheckpointFolder(path, SageMakerSync())


def test_a_resume_takes_the_statistics_from_the_checkpoint_and_does_not_check_the_data_again():
    trained(None, table(), checkpoints="c")
    snapshot = folder_at(Path("c")).newest()
    snapshot.record["run"]["findings"]["statistics"]["train"]["ranges"]["X"] = [-77, 77]
    folder_at(Path("c")).save(snapshot)
    assert started(None, table(), checkpoints="c").data.statistics["train"].ranges["X"] == (-77, 77)


def saved(folder, count):
    store = folder_at(folder)
    for number in range(1, count + 1):
        store.save(Snapshot({"steps": number}, {"a": np.full(3, number)}))
    return store


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_torn_checkpoint_falls_back_to_the_one_before(damage, tmp_path, capsys):
    saved(tmp_path, 3)
    DAMAGE[damage](tmp_path / "checkpoint-00000003")
    store = folder_at(tmp_path)
    assert store.newest().arrays["a"].tolist() == [2, 2, 2]
    assert "checkpoint-00000003.json is incomplete or torn" in capsys.readouterr().err
    store.save(Snapshot({}, {}))
    assert Path("checkpoint-00000004.json").exists()


def test_old_checkpoints_go_unless_they_are_being_uploaded(tmp_path):
    Path("checkpoint-00000001.npz.sagemaker-uploading").touch()
    Path("checkpoint-00000099.json.sagemaker-uploaded").touch()
    saved(tmp_path, 1)
    assert saved(tmp_path, 5).newest().record == {"steps": 5}
    assert sorted(int(path.stem[-8:]) for path in tmp_path.glob("*.npz")) == [1, 4, 5, 6]


def test_a_later_format_is_refused(tmp_path):
    saved(tmp_path, 1)
    Path("checkpoint-00000002.json").write_text(json.dumps({"format_version": 5}))
    with pytest.raises(InputError, match="later release"):
        folder_at(tmp_path).newest()


class Scaled(keras.layers.Layer):
    factor = 1.0

    def call(self, x):
        return x * self.factor


def small(units=3, activation="relu"):
    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(units, activation), keras.layers.Dense(1), Scaled()])


def test_a_checkpoint_of_another_run_is_refused_with_what_differs(monkeypatch):
    trained(small, table(), checkpoints="c")
    before = {path: path.read_bytes() for path in Path("c").iterdir()}
    for model, data, job, difference in [
        (small, table(seed=1), {}, "the train data was"),
        (small, table(), {"lr": 0.1}, "learning_rate of the optimizer was 0.001 and is 0.1"),
        (small, table(), {"batch_size": 8}, "batch_size was 40 and is 8"),
        (small, table(), {"seed": 1}, "seed was 0 and is 1"),
        (small, table(), {"positive_label": 0}, "the head y"),
        (lambda: small(units=4), table(), {}, "the model's weights"),
        (lambda: small(activation="tanh"), table(), {}, r"activation of layer \d \(Dense\) was relu and is tanh"),
    ]:
        with pytest.raises(InputError, match=f"{difference}.*resume=never"):
            started(model, data, checkpoints="c", **job)
    assert started(small, table(), checkpoints="c", micro_batch_size=4, patience=3, lr=0.001).resumed_from_step == 1
    monkeypatch.setattr(Scaled, "factor", 2.0)
    with pytest.raises(InputError, match="its code has changed"):
        started(small, table(), checkpoints="c")
    assert {path: path.read_bytes() for path in Path("c").iterdir()} == before


def test_resume_never_moves_the_earlier_run_aside():
    first = fit(None, table())
    assert fit(None, table(seed=1), resume="never")["resumed_from_step"] == 0
    assert json.loads(Path("out/checkpoints/earlier-1/data/metrics.json").read_text()) == first
    assert Path("out/checkpoints/earlier-1/model/000000001/saved_model.pb").exists()
    assert Path("out/checkpoints/earlier-1/checkpoints/checkpoint-00000001.npz").exists()


def test_a_second_job_on_one_output_is_refused_and_writes_nothing():
    with Output.under(Path("out")).claimed(), pytest.raises(InputError, match="Another job is running"):
        fit(None, table())
    assert [path for path in Path("out").rglob("*") if path.is_file()] == []
