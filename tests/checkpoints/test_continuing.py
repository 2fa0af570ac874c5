"""resume=continue, against a Keras loop whose rate is set by hand."""

import math
import signal

import numpy as np
import pytest

from support import assert_all_close, assert_identical, started, table, trained, weights_of
from tapetrain import InputError
from tapetrain.base import signals
from tapetrain.base.runtime import keras
from tapetrain.training.hooks import Hook

DATA = table(32)
JOB = {"checkpoints": "saved", "shuffle": False, "batch_size": 8, "lr": 0.01}


def build():
    ones = keras.initializers.Constant(0.1)
    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, "sigmoid", kernel_initializer=ones)])


def by_hand(*stages):
    """Each stage is a batch size, with the rate of each of its steps."""
    model = build()
    model.compile("adam", "binary_crossentropy")
    for size, rates in stages:
        for step, rate in enumerate(rates):
            rows = slice(step * size % 32, step * size % 32 + size)
            model.optimizer.learning_rate = rate
            model.train_on_batch(DATA["X"][rows], DATA["y"][rows, None])
    return model.get_weights()


def cosine(rate, steps):
    return [rate * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]


def stopped_at(steps, **settings):
    class Stop(Hook):
        def on_steps(self, state):
            if state.steps == steps:
                raise signals.Stopped(signal.SIGTERM)

    run = started(build, DATA, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: 0)], **settings)
    with pytest.raises(signals.Stopped):
        run.train([Stop()])


@pytest.mark.parametrize(
    ("changes", "stage"),
    [
        ({"lr": 0.05}, (8, [0.05] * 8)),
        ({"batch_size": 16}, (16, [0.01] * 4)),
        ({"lr_schedule": "cosine", "lr": 0.1}, (8, cosine(0.1, 8))),
    ],
)
def test_it_goes_on_with_the_optimizers_state_and_the_history(changes, stage):
    first = trained(build, DATA, epochs=2, **JOB)
    with pytest.raises(InputError, match="Set resume=continue"):
        started(build, DATA, epochs=4, **JOB | changes)
    run = trained(build, DATA, epochs=4, resume="continue", **JOB | changes)
    assert run.trainer.state.history[:2] == first.trainer.state.history and run.trainer.state.epoch == 4
    assert_all_close(weights_of(run), by_hand((8, [0.01] * 8), stage))


def test_a_continued_run_that_is_stopped_resumes_within_its_stage():
    trained(build, DATA, epochs=1, **JOB)
    job = JOB | {"epochs": 3, "resume": "continue", "lr_schedule": "cosine", "keep": "last"}
    stopped_at(7, **job)
    assert_all_close(weights_of(trained(build, DATA, **job)), by_hand((8, [0.01] * 4), (8, cosine(0.01, 8))))


def test_another_batch_size_starts_the_epoch_again():
    stopped_at(3, **JOB)
    run = trained(build, DATA, resume="continue", **JOB | {"batch_size": 16})
    assert_all_close(weights_of(run), by_hand((8, [0.01] * 3), (16, [0.01] * 2)))


def test_other_changes_are_still_refused_and_so_is_nothing_to_do():
    trained(build, DATA, **JOB)
    for change in ({"seed": 1}, {"optimizer": "sgd"}):
        with pytest.raises(InputError, match=r"another run: (?!.*resume=continue)"):
            started(build, DATA, epochs=2, resume="continue", **JOB | change)
    with pytest.raises(InputError, match="raise epochs"):
        started(build, DATA, resume="continue", **JOB | {"lr": 0.5})


def test_patience_starts_afresh():
    job = JOB | {"patience": 2, "epochs": 6, "lr": 0}
    assert trained(build, DATA, **job).trainer.state.epoch == 3
    assert trained(build, DATA, resume="continue", **job | {"lr": 0.01}).trainer.state.epoch == 6


@pytest.mark.processes
@pytest.mark.usefixtures("equal_bits")
def test_more_epochs_train_on_after_the_recipes_own_length():
    first = trained(None, table(240), model_units=8, epochs=None, checkpoints="saved")
    again = trained(None, table(240), model_units=8, epochs=None, checkpoints="saved")
    assert_identical(weights_of(again), weights_of(first))
    longer = trained(None, table(240), model_units=8, epochs=first.trainer.state.epoch + 5, checkpoints="saved")
    assert longer.trainer.state.epoch == first.trainer.state.epoch + 5
    assert not np.allclose(longer.trainer.model(table()["X"]), first.trainer.model(table()["X"]))


def test_a_micro_batch_and_its_accumulation_replace_the_recipes_batch():
    trained(None, DATA, checkpoints="saved")
    split = {"checkpoints": "saved", "micro_batch_size": 4, "accumulation_steps": 2}
    assert trained(None, DATA, epochs=2, resume="continue", **split).trainer.state.steps == 1 + 4
    assert trained(None, DATA, epochs=3, **split).trainer.state.steps == 1 + 4 + 4
