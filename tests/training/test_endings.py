"""However a job ends, its last good state is saved, and what it says about that is true."""

import errno
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from support import TAPETRAIN, assert_identical, fit, metrics_of, save, started, table, trained, weights_of
from tapetrain import JobError
from tapetrain.base import signals
from tapetrain.base.folders import Output, Sync
from tapetrain.base.snapshot import Snapshot
from tapetrain.checkpoints.checkpoint import Checkpoint
from tapetrain.checkpoints.checkpoint_files import CheckpointFolder
from tapetrain.formats import staging
from tapetrain.report.tracking import Tracker
from tapetrain.results import Results
from tapetrain.serving.export import Exporter
from tapetrain.training.hooks import EpochListener


def linear(*between):
    return lambda: keras.Sequential(
        [keras.Input((5,)), *(make() for make in between), keras.layers.Dense(1, "sigmoid")]
    )


def newest(folder="c"):
    return Checkpoint.of(CheckpointFolder(Path(folder), Sync()).newest())


class Breaking(keras.layers.Layer):
    """Is NaN, or fails, from its seventh training call on."""

    def __init__(self, fails=False):
        super().__init__()
        self.fails, self.calls = fails, self.add_weight((), "zeros", trainable=False)

    def call(self, x, training=False):
        if not training:
            return x
        self.calls.assign_add(1.0)
        x *= keras.ops.sqrt(keras.ops.sign(6.5 - self.calls))
        return tf.debugging.check_numerics(x, "broken") if self.fails else x


def test_divergence_saves_the_last_good_state_and_names_its_step():
    with pytest.raises(JobError, match=r"The checkpoint of step 6 is kept\. resume=continue goes on"):
        trained(linear(Breaking), table(), checkpoints="c", batch_size=20, epochs=9)
    assert (newest().state.steps, newest().state.skipped) == (6, 0)


def test_divergence_from_the_start_promises_no_checkpoint():
    with pytest.raises(JobError, match=r"There is no checkpoint\.$"):
        trained(linear(lambda: keras.layers.Lambda(lambda x: x * np.nan)), table(), checkpoints="c")
    assert os.listdir("c") == []


def test_a_call_that_fails_after_some_steps_saves_weights_that_match_the_step():
    with pytest.raises(JobError, match="failed on a batch"):
        trained(linear(lambda: Breaking(fails=True)), table(), checkpoints="c", batch_size=10, epochs=9)
    saved = newest()
    assert saved.variables["weights"][0] == saved.variables["optimizer"][0] == saved.state.steps >= 4


@pytest.mark.usefixtures("equal_bits")
def test_a_vanished_file_saves_the_steps_that_were_taken(monkeypatch):
    monkeypatch.setattr(staging, "MEMORY_BYTES", 0)
    run = started(linear(), table(), checkpoints="c", epochs=50)
    with pytest.raises(JobError, match="any more"):
        run.train([EpochListener(lambda *_: Path("train.npz").unlink(missing_ok=True))])
    assert newest().state.steps == run.trainer.state.steps > 0
    assert_identical(newest().variables["weights"], weights_of(run))


def test_an_exit_in_a_callback_saves_first_and_fewer_epochs_than_are_done_is_said(monkeypatch, capsys):
    run = started(linear(), table(), checkpoints="c", epochs=9)
    with pytest.raises(SystemExit):
        run.train([EpochListener(lambda record, *_: record["epoch"] == 6 and sys.exit(3))])
    assert newest().state.steps == 6
    monkeypatch.setattr(Exporter, "check", lambda _: None)
    output = Output.under(Path("out"), Path("c"))
    with output.claimed():
        Results(started(linear(), table(), checkpoints="c", epochs=2), output, Tracker(output)).start()
    assert re.search("epochs is 2, but .* those of 6 epochs", capsys.readouterr().err)


@pytest.mark.processes
def test_a_job_trains_on_without_its_reader_and_a_hang_up_saves_it():
    Path("talk.py").write_text(
        "import keras, os, signal, sys\n"
        "def talk(epoch, logs):\n"
        "    print('mine', flush=True), print('mine', file=sys.stderr, flush=True)\n"
        "    epoch == 2 and os.kill(os.getpid(), signal.SIGHUP)\n"
        "def make(): return [keras.callbacks.LambdaCallback(on_epoch_end=talk)]\n"
    )
    reading, writing = os.pipe()
    os.close(reading)
    flags = ["--train", save("d.npz", **table()), "--output", "out", "--model", "mlp", "--callbacks", "talk.py:make"]
    done = subprocess.run(
        [*TAPETRAIN, "train", *flags],
        stdout=writing,
        stderr=writing,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    os.close(writing)
    assert (done.returncode, metrics_of()["status"], newest("out/checkpoints").state.steps) == (129, "stopped", 3)


def test_a_process_that_starts_with_no_output_keeps_its_exit_code():
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *TAPETRAIN, "train", "--output", "o"]).returncode == 2


def test_a_hang_up_is_ignored_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signals.handled():
            os.kill(os.getpid(), signal.SIGHUP)
            assert signals.received() is None
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_three_whole_checkpoints_are_kept_when_each_start_saves_once():
    for number in range(1, 7):
        CheckpointFolder(Path(), Sync()).save(Snapshot({}, {}))
        if number == 5:
            Path("checkpoint-00000005.npz").write_text("torn")
    assert sorted(int(path.stem[-8:]) for path in Path().glob("*.npz")) == [3, 4, 5, 6]


@pytest.mark.parametrize("where", ["the model", "the optimizer", "the update"])
def test_a_model_too_large_for_memory_gets_one_message(where, monkeypatch):
    def exhausted(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating")

    if where == "the optimizer":
        monkeypatch.setattr(keras.optimizers.Adam, "build", exhausted)
    if where == "the update":  # With a callback for each step, the update is a call of its own.
        too_much = lambda *_: tf.numpy_function(lambda: np.zeros(2**58, np.float32), [], tf.float32)  # noqa: E731
        monkeypatch.setattr(keras.optimizers.Adam, "update_step", too_much)
        monkeypatch.setattr(Exporter, "check", lambda _: None)
    each_step = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)
    with pytest.raises(JobError, match=r"^The model does not fit in memory"):
        fit((lambda: np.zeros(2**58)) if where == "the model" else linear(), table(), callbacks=[each_step])
    assert "Traceback" not in Path("out/output/failure").read_text()


def test_a_full_disk_during_the_export_check_is_not_blamed_on_the_model(monkeypatch, tmp_path):
    exporter = Exporter(started(linear(), table()).served, {}, tmp_path)
    for code, error in [
        (errno.ENOSPC, tf.errors.ResourceExhaustedError(None, None, "variables.data; No space left on device")),
        (errno.EDQUOT, RuntimeError(f"saved_model.pb; {os.strerror(errno.EDQUOT)}")),
    ]:

        def fail(*_, error=error, **__):
            raise error

        monkeypatch.setattr(type(keras.export.ExportArchive()), "write_out", fail)
        with pytest.raises(OSError, match=os.strerror(code)):
            exporter.check()
