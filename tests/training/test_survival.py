"""Out of memory, non-finite steps, and failing disks."""

import errno
import os
import threading
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from keras import layers

from hungry import Hungry
from support import assert_identical, command, fit, prepared, save, started, table, trained, weights_of, without_times
from tapetrain import InputError, JobError
from tapetrain.base.folders import Sync
from tapetrain.checkpoints.checkpoint_files import CheckpointFolder
from tapetrain.data.streaming import packs
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.streaming.stream import Stream
from tapetrain.formats import staging
from tapetrain.training import inner_loop
from tapetrain.training.hooks import EpochListener


def hungry(*limits, **options):
    def build():
        x = keras.Input((5,))
        hidden = layers.BatchNormalization()(layers.Dropout(0.3)(layers.Dense(4)(x)))
        # After the statistics have moved, so that the step has something to roll back.
        joined = Hungry(*limits, **options)(layers.Concatenate()([x, hidden]))
        return keras.Model(x, layers.Dense(1, "sigmoid")(joined))

    return build


@pytest.mark.processes
@pytest.mark.usefixtures("equal_bits")
def test_out_of_memory_halves_the_micro_batch_and_leaves_no_trace(capsys):
    job = {"batch_size": 20, "epochs": 2}
    run = trained(hungry(6), table(), checkpoints="c", **job)
    assert "micro_batch_size 5 x accumulation_steps 4 x 1 device; BatchNormalization uses" in capsys.readouterr().out
    fitting = trained(hungry(6), table(), micro_batch_size=5, **job)
    assert_identical(weights_of(run), weights_of(fitting))
    assert without_times(run.trainer.state.history) == without_times(fitting.trainer.state.history)
    assert started(hungry(6), table(), checkpoints="c", **job).trainer.runner.batching.micro_batch_size == 5


@pytest.mark.processes
def test_out_of_memory_late_in_an_epoch_counts_each_example_once():
    data = table(200)
    data["X"][173, 0] = 77
    run = trained(hungry(3, marked=True, from_device=True), data, batch_size=12, accumulation_steps=2, shuffle=False)
    assert (run.trainer.state.steps, run.trainer.state.last_sums.scores["y"]["outcomes"].sum()) == (17, 200)
    assert run.trainer.runner.batching.micro_batch_size == 3


def test_validation_halves_its_own_micro_batch(capsys):
    run = trained(hungry(100, 9), table(), validation=table(37, seed=1))
    assert run.trainer.state.last_sums.scores["y"]["outcomes"].sum() == 37
    assert run.trainer.runner.batching.micro_batch_size == 40
    assert "Out of memory in validation" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("job", "message"),
    [({"allow_inexact_split": True}, "on a single example"), ({"micro_batch_size": 2}, "set it to auto")],
)
def test_what_cannot_fit_is_said(job, message):
    with pytest.raises(JobError, match=message):
        trained(hungry(0), table(), batch_size=2, **job)


def fragile():
    """Overflows on an input of 100, before the statistics."""
    stack = [layers.Activation("exponential"), layers.Dense(3), layers.BatchNormalization(), layers.Dense(1, "sigmoid")]
    return keras.Sequential([keras.Input((5,)), *stack])


@pytest.mark.parametrize("call_seconds", [0, 10])
@pytest.mark.usefixtures("equal_bits")
def test_a_non_finite_step_is_as_if_its_batch_were_not_there(call_seconds, monkeypatch, capsys):
    monkeypatch.setattr(inner_loop, "CALL_SECONDS", call_seconds)
    job, (x, y) = {"batch_size": 8, "micro_batch_size": 3, "shuffle": False}, table().values()
    clean = trained(fragile, {"X": np.delete(x, range(16, 24), 0), "y": np.delete(y, range(16, 24))}, **job)
    x[20] = 100
    run = trained(fragile, {"X": x, "y": y}, **job)
    assert (run.trainer.state.steps, run.trainer.state.skipped) == (4, 1)
    assert_identical(weights_of(run), weights_of(clean))
    assert_identical(
        list(run.trainer.state.last_sums.arrays().values()), list(clean.trainer.state.last_sums.arrays().values())
    )
    assert "1 of the epoch's 5 steps were skipped" in capsys.readouterr().err


def test_divergence_fails_with_its_cause_and_keeps_a_good_checkpoint():
    with pytest.raises(JobError, match=r"gradient of 'dense.*not finite.* at step \d+.*lower learning_rate"):
        fit("mlp", table(classes=None), optimizer="sgd", lr=1e4, batch_size=4, epochs=9, checkpoint_seconds=0)
    saved = CheckpointFolder(Path("out/checkpoints"), Sync()).newest()
    assert all(np.isfinite(array).all() for array in saved.group("weights").values())
    assert os.listdir("out/model") == []


@pytest.mark.usefixtures("equal_bits")
def test_a_model_that_xla_cannot_compile_runs_without(capsys, cpu_plan):
    def build():
        text = layers.Lambda(lambda x: tf.strings.to_number(tf.strings.as_string(x)), output_shape=(5,))
        return keras.Sequential([keras.Input((5,)), text, layers.Dense(1, "sigmoid")])

    run = trained(build, table(200), validation=table(seed=1), batch_size=2)
    assert "XLA cannot compile this model" in capsys.readouterr().out
    assert_identical(weights_of(run), weights_of(trained(build, table(200), batch_size=2, xla=False)))


@pytest.mark.parametrize("in_thread", [False, True])
def test_an_error_in_the_readers_thread_ends_the_epoch_with_that_error(in_thread, monkeypatch):
    class Failing(BatchFormat):
        def take(self, examples, rows, into):
            return super().take(examples, rows, into) if rows.max() < 24 else 1 / 0

    monkeypatch.setattr(packs, "LONGEST_SCHEDULE", 2)
    data, given = prepared(save("train.npz", **table()), shuffle=False), []
    packer = packs.Packer(Loader(data.train, Failing(data.inputs, {}), data.order, Batching(40, 4, 4)))
    stream = Stream(packer, in_thread=in_thread)
    with pytest.raises(ZeroDivisionError):
        for element in stream.of_epoch(0):
            given.append(element)
    assert 0 < len(given) <= 3


def test_an_epoch_that_could_not_be_read_is_not_in_the_history(monkeypatch):
    monkeypatch.setattr(staging, "MEMORY_BYTES", 0)
    run = started(None, table())
    Path("train.npz").unlink()
    with pytest.raises(JobError):
        run.train()
    assert run.trainer.state.history == []


def test_a_file_that_vanishes_in_mid_run_is_named(monkeypatch):
    monkeypatch.setattr(staging, "MEMORY_BYTES", 0)
    run = started(None, table(), epochs=20)
    with pytest.raises(JobError, match=r"Cannot read train\.npz any more"):
        run.train([EpochListener(lambda *_: Path("train.npz").unlink(missing_ok=True))])


def test_a_full_disk_is_a_clear_failure(monkeypatch, capsys):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert command("train", "--train", save("d.npz", **table()), "--output", "out") == 1
    assert (
        capsys.readouterr().err
        == "Error: Cannot use out/checkpoints/checkpoint-00000001.npz: No space left on device.\n"
    )
    assert os.listdir("out/checkpoints") == os.listdir("out/model") == []


def test_an_unwritable_output_is_found_before_the_data_is_read():
    Path("file").touch()
    with pytest.raises(InputError, match="Cannot write to file/out"):
        fit(None, "no such data", output="file/out")


def test_threads_and_open_files_are_flat_from_epoch_3_to_epoch_30(monkeypatch):
    monkeypatch.setattr(staging, "MEMORY_BYTES", 0)
    process, seen = psutil.Process(), []
    run = started(None, table(), validation=table(seed=1), epochs=30, batch_size=8, checkpoint_seconds=0.05)
    run.train(
        [EpochListener(lambda *_: seen.append((process.num_fds(), threading.active_count(), process.num_threads())))]
    )
    # The least of a few epochs: a reader's thread may still be ending when an epoch is counted.
    assert np.all(np.min(seen[-4:], axis=0) <= np.min(seen[2:6], axis=0))
