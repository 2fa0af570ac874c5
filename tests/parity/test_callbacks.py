"""Keras callbacks against `fit`, and across a stop."""

import csv
import os
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import callbacks, layers

import reference
from hungry import Hungry
from support import (
    assert_all_close,
    assert_identical,
    command,
    fit,
    metrics_of,
    save,
    serve,
    started,
    table,
    trained,
    without_times,
)
from tapetrain import InputError
from tapetrain.base import signals

DATA, VALIDATION = table(30), table(20, seed=1) | {"y": 1 - table(20, seed=1)["y"]}
JOB = {"batch_size": 12, "shuffle": False}


def build(*between):
    model = keras.Sequential([keras.Input((5,)), *between, layers.Dense(4, "tanh"), layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.3, momentum=0.5), "binary_crossentropy", metrics=["acc"])
    return model


def under_fit(chosen, epochs):
    model = reference.built(build)
    model.fit(
        *DATA.values(), validation_data=tuple(VALIDATION.values()), callbacks=chosen, epochs=epochs, verbose=0, **JOB
    )
    return model


class Recorder(callbacks.Callback):
    """Notes every hook, and changes the rate, the weights and the logs."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.calls, self.values, self.stop_at = [], [], stop_at

    def note(self, *call, logs):
        self.calls.append(call)
        self.values += [logs[name] for name in ("loss", "acc", "val_loss", "val_acc") if name in logs]

    def on_train_begin(self, logs=None):
        self.note("begin", self.params["epochs"], self.params["steps"], logs={})

    def on_epoch_begin(self, epoch, logs=None):
        self.note("epoch", epoch, logs={})
        self.model.set_weights([0.9 * weight for weight in self.model.get_weights()])

    def on_batch_begin(self, batch, logs=None):
        self.note("batch", batch, logs={})
        self.model.optimizer.learning_rate = 0.95 * self.model.optimizer.learning_rate

    def on_train_batch_end(self, batch, logs=None):
        self.note("batch done", batch, int(self.model.optimizer.iterations), logs=logs)
        self.model.stop_training = int(self.model.optimizer.iterations) == self.stop_at

    def on_test_batch_end(self, batch, logs=None):
        self.note("test batch done", batch, logs=logs)

    def on_test_end(self, logs=None):
        self.note("test done", logs=logs)

    def on_epoch_end(self, epoch, logs=None):
        self.note("epoch done", epoch, logs=logs)
        logs["gap"] = logs["val_loss"] - logs["loss"]

    def on_train_end(self, logs=None):
        self.note("end", logs=logs)


@pytest.mark.parametrize("stop_at", [None, 5])
def test_every_hook_sees_and_changes_what_it_does_under_fit(stop_at):
    ours, theirs = Recorder(stop_at), Recorder(stop_at)
    run = trained(build, DATA, validation=VALIDATION, callbacks=[ours], epochs=3, micro_batch_size=5, **JOB)
    expected = under_fit([theirs], 3)
    assert ours.calls == theirs.calls
    assert ours.values == pytest.approx(theirs.values, rel=1e-4)
    assert_all_close(run.trainer.model.get_weights(), expected.get_weights())
    assert [record["gap"] for record in run.trainer.state.history] == pytest.approx(
        expected.history.history["gap"], abs=1e-5
    )


def stock(folder):
    return [
        callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=0.01),
        callbacks.EarlyStopping("val_loss", patience=5, restore_best_weights=True),
        callbacks.ModelCheckpoint(
            f"{folder}/{{epoch}}.weights.h5", "val_acc", save_best_only=True, save_weights_only=True
        ),
        callbacks.CSVLogger(f"{folder}.csv"),
    ]


def test_stock_callbacks_equal_fit_across_resumes_and_cost_no_speed():
    expected = under_fit(stock("theirs"), 20)
    for epochs in (2, 4):
        run = trained(
            build,
            DATA,
            validation=VALIDATION,
            callbacks=stock("ours"),
            epochs=epochs,
            checkpoints="out/checkpoints",
            **JOB,
        )
    assert not run.trainer.runner.training.pass_by_pass
    result = fit(build, DATA, validation=VALIDATION, callbacks=stock("ours"), epochs=20, **JOB)
    assert result["resumed_from_step"] == 12
    for name in ("val_loss", "learning_rate"):
        assert [record[name] for record in result["history"]] == pytest.approx(expected.history.history[name], rel=1e-4)
    assert len(result["history"]) == 6 and len(set(expected.history.history["learning_rate"])) == 3
    np.testing.assert_allclose(serve(X=DATA["X"])["y"], expected(DATA["X"]), atol=1e-5)
    assert result["final"]["epoch"] == 1
    assert result["final"]["val_loss"] == pytest.approx(expected.evaluate(*VALIDATION.values(), verbose=0)[0], rel=1e-4)
    assert sorted(os.listdir("ours")) == sorted(os.listdir("theirs"))
    assert [row["epoch"] for row in csv.DictReader(Path("ours.csv").read_text().splitlines())] == list("012345")


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_begin"])
@pytest.mark.usefixtures("equal_bits")
def test_a_callback_of_ones_own_continues_exactly_after_a_stop(hook):
    def stop(number, logs):
        if number == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    job = {"validation": VALIDATION, "epochs": 2, "micro_batch_size": 5, **JOB}
    unbroken = trained(build, DATA, callbacks=[whole := Recorder()], **job)
    with pytest.raises(signals.Stopped), signals.handled(), signals.deferred():
        trained(build, DATA, callbacks=[Recorder(), callbacks.LambdaCallback(**{hook: stop})], checkpoints="c", **job)
    resumed = trained(build, DATA, callbacks=[second := Recorder()], checkpoints="c", **job)
    assert 0 < resumed.resumed_from_step < 6
    assert (second.calls, second.values) == (whole.calls, whole.values)
    assert_identical(resumed.trainer.model.get_weights(), unbroken.trainer.model.get_weights())
    assert without_times(resumed.trainer.state.history) == without_times(unbroken.trainer.state.history)


def test_running_out_of_memory_shows_no_step_twice():
    data, ours, theirs = {"X": DATA["X"].copy(), "y": DATA["y"]}, Recorder(), Recorder()
    data["X"][14, 0] = 77
    job = {"validation": data, "allow_overlap": True, "epochs": 1, **JOB}
    run = trained(lambda: build(Hungry(6, 3, marked=True)), data, callbacks=[ours], **job)
    trained(build, data, callbacks=[theirs], **job)
    assert run.trainer.runner.batching.micro_batch_size == 6
    assert (ours.calls, ours.values) == (theirs.calls, pytest.approx(theirs.values, rel=1e-4))


def test_callbacks_from_a_file_work_with_a_built_in_model():
    Path("hooks.py").write_text("""
from keras.callbacks import EarlyStopping, LearningRateScheduler
def make():
    return [LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)), EarlyStopping("val_accuracy")]
""")
    flags = ["--callbacks", "hooks.py:make", "--epochs", 9, "--validation", save("v.npz", **VALIDATION)]
    assert command("train", "--train", save("d.npz", **DATA), "--output", "out", *flags) == 0
    history = metrics_of()["history"]
    scores = [record["val_accuracy"] for record in history]
    last = next(epoch for epoch in range(1, 9) if scores[epoch] <= scores[epoch - 1])
    assert [record["learning_rate"] for record in history] == pytest.approx(
        [0.1 / (1 + epoch) for epoch in range(last + 1)]
    )


@pytest.mark.parametrize(
    ("chosen", "job", "message"),
    [
        (lambda: [callbacks.EarlyStopping("val_lost")], {}, "watches 'val_lost', but the logs have"),
        (lambda: [callbacks.ReduceLROnPlateau("loss")], {"warmup_steps": 3}, "sets the learning rate"),
        (lambda: [callbacks.BackupAndRestore("b")], {}, "BackupAndRestore"),
        (lambda: [print], {}, "must be a list of Keras callbacks"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_the_first_step(chosen, job, message):
    with pytest.raises(InputError, match=message):
        started(build, DATA, callbacks=chosen, **job)


def test_a_failing_callback_is_named_and_the_work_is_saved():
    failing = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: 1 / (1 - epoch))
    with pytest.raises(InputError, match="The callback LambdaCallback failed: ZeroDivisionError"):
        trained(build, DATA, callbacks=[failing], epochs=3, checkpoints="c", **JOB)
    assert started(build, DATA, epochs=3, checkpoints="c", **JOB).trainer.state.position == (2, 0)
