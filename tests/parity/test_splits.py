"""What a split of the batch would change is cured, or is refused before the first step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import reference
from hungry import Hungry
from parity import programs
from parity.programs import AMOUNT, KIND, PROGRAMS, X
from support import assert_all_close, assert_identical, command, fit, objects, save, started, trained
from tapetrain import InputError, JobError
from tapetrain.training import inner_loop

JOB = {"batch_size": 12, "shuffle": False}


def compiled(*parts, loss="mse", x=X):
    def build():
        model = programs.stack(x, *(part() for part in parts))
        model.compile(keras.optimizers.SGD(0.1), loss)
        return model

    return build


class Penalty(layers.Layer):
    def __init__(self, reduce):
        super().__init__(name="penalty")
        self.reduce = reduce

    def call(self, x):
        self.add_loss(0.01 * self.reduce(x * x))
        return x


class CouplingStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = ops.std(self(data[0])[:, 0] - data[1])
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def last():
    return layers.Dense(1)


INEXACT = {
    "the add_loss of 'penalty'": compiled(lambda: layers.Dense(3), lambda: Penalty(ops.std), last),
    "SpectralNormalization 'norm'": compiled(lambda: layers.SpectralNormalization(layers.Dense(3), name="norm"), last),
    "a layer mixes the examples": compiled(lambda: layers.Lambda(lambda x: x - ops.mean(x, 0)), last),
    "a loss in its train_step": lambda: CouplingStep([keras.Input((4,)), last()]),
    "cannot repeat tf.random.normal": compiled(
        lambda: layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), (4,)), last, loss=programs.correlation
    ),
}


@pytest.mark.parametrize("cause", INEXACT)
def test_what_cannot_be_exact_is_refused_by_name_and_auto_keeps_its_batch_whole(cause):
    with pytest.raises(InputError, match=f"{cause}.*allow_inexact_split=true"):
        started(INEXACT[cause], {"X": X, "y": AMOUNT}, micro_batch_size=5, **JOB)
    large = {"X": np.tile(X, (200, 1)), "y": np.tile(AMOUNT, 200)}
    assert started(INEXACT[cause], large, batch_size="full").trainer.runner.batching.accumulation_steps == 1


def test_an_inexact_split_needs_its_setting_also_when_memory_runs_out():
    build, data = (
        compiled(lambda: Hungry(6), lambda: layers.Lambda(lambda x: x - ops.mean(x, 0)), last),
        {"X": X, "y": AMOUNT},
    )
    run = started(INEXACT["a layer mixes the examples"], data, micro_batch_size=5, allow_inexact_split=True, **JOB)
    assert "a layer mixes the examples" in run.trainer.runner.split_note
    with pytest.raises(JobError, match=r"ran out of memory\. Splitting the batch would change the result"):
        trained(build, data, **JOB)


def test_dropout_batch_norm_and_a_mean_penalty_raise_no_alarm_and_take_one_pass(capsys):
    parts = (lambda: layers.Dropout(0.5), lambda: layers.GaussianNoise(1.0), layers.BatchNormalization)
    run = started(
        compiled(*parts, lambda: Penalty(ops.mean), last, loss=programs.sparse_penalty),
        {"X": X, "y": AMOUNT},
        micro_batch_size=5,
        batch_norm="micro",
    )
    assert (capsys.readouterr().err, run.trainer.runner.training.step.passes) == ("", 1)


def test_loss_scope_overrides_the_trial():
    data = {"X": X, "y": AMOUNT}
    assert (
        started(compiled(last), data, micro_batch_size=5, loss_scope="batch").trainer.runner.training.step.passes == 2
    )
    run = started(compiled(last, loss=programs.correlation), data, micro_batch_size=5, loss_scope="example")
    assert run.trainer.runner.training.step.passes == 1
    assert "under loss_scope=example it sees each micro-batch alone" in run.trainer.runner.describe_step()


def test_a_whole_batch_loss_with_exact_batch_norm_and_repeated_updates_equals_fit():
    build = compiled(
        lambda: layers.Dense(5),
        layers.BatchNormalization,
        lambda: layers.Dense(3),
        loss=programs.supervised_contrastive,
    )
    run, model = (
        trained(
            build, {"X": X[:24], "y": KIND[:24]}, micro_batch_size=5, batch_norm="exact", updates_per_batch=2, **JOB
        ),
        reference.built(build),
    )
    for rows in (slice(0, 12), slice(0, 12), slice(12, 24), slice(12, 24)):
        model.train_on_batch(X[rows], KIND[rows])
    assert_all_close(run.trainer.model.get_weights(), model.get_weights(), 1e-4)


def test_the_second_pass_draws_the_first_ones_dropout_masks(monkeypatch):
    build, data = compiled(lambda: layers.Dropout(0.5), last), {"X": X, "y": AMOUNT}
    plain = trained(build, data, micro_batch_size=5, **JOB)
    monkeypatch.setattr(inner_loop, "CALL_SECONDS", 0)
    assert_all_close(
        trained(build, data, micro_batch_size=5, loss_scope="batch", **JOB).trainer.model.get_weights(),
        plain.trainer.model.get_weights(),
    )


def test_a_whole_batch_loss_on_sequences_of_many_lengths_equals_one_by_one():
    def build():
        model = keras.Sequential(
            [keras.Input((None, 3)), layers.Dense(3, "tanh"), layers.GlobalAveragePooling1D(), last()]
        )
        model.compile(keras.optimizers.SGD(0.1), programs.correlation)
        return model

    sequences = [steps[: 1 + row % 4] for row, steps in enumerate(programs.STEPS)]
    run, model = trained(build, {"X": objects(sequences), "y": AMOUNT}, **JOB), reference.built(build)

    def loss(rows):
        return programs.correlation(AMOUNT[rows, None], tf.concat([model(sequences[row][None]) for row in rows], 0))

    reference.train(model, keras.optimizers.SGD(0.1), reference.batches(26, 12), loss)
    assert_all_close(run.trainer.model.get_weights(), model.get_weights(), 1e-4)


@pytest.mark.parametrize("micro_batch_size", [12, 5])
@pytest.mark.processes
@pytest.mark.usefixtures("equal_bits")
def test_a_gan_resumes_exactly_and_skips_a_step_that_is_not_finite(micro_batch_size):
    job, build = {"micro_batch_size": micro_batch_size, **JOB}, PROGRAMS["a gan"].build
    unbroken = trained(build, {"X": X[:12]}, epochs=2, **job)
    spoilt = {"X": np.concatenate([X[:12], np.full((12, 4), 3e38, np.float32)])}
    trained(build, spoilt, epochs=1, checkpoints="c", **job)
    resumed = trained(build, spoilt, epochs=2, checkpoints="c", **job)
    assert (resumed.resumed_from_step, resumed.trainer.state.steps, resumed.trainer.state.skipped) == (1, 2, 2)
    assert_identical(resumed.trainer.model.get_weights(), unbroken.trainer.model.get_weights())
    assert resumed.trainer.state.history[1]["d_loss"] == unbroken.trainer.state.history[1]["d_loss"]


def stateful():
    model = keras.Sequential([keras.Input(batch_shape=(6, 5, 3)), layers.LSTM(3, stateful=True), last()])
    model.compile("sgd", "mse")
    return model


def test_a_stateful_rnn_equals_fit_and_predicts():
    data, model, expected = (
        {"X": programs.STEPS[:24], "y": AMOUNT[:24]},
        reference.built(stateful),
        reference.built(stateful),
    )
    result = fit(model, data, validation=data, allow_overlap=True, batch_size=6, shuffle=False, epochs=2, keep="last")
    history = expected.fit(*data.values(), 6, 2, 0, validation_data=tuple(data.values()), shuffle=False).history
    assert_all_close(model.get_weights(), expected.get_weights())
    assert [record["val_loss"] for record in result["history"]] == pytest.approx(history["val_loss"], rel=1e-4)
    assert command("predict", "out", save("new.npz", X=programs.STEPS[:14]), "--output", "p.npz") == 0
    np.testing.assert_allclose(np.load("p.npz")["y"][:12], expected.predict(programs.STEPS[:12], 6, 0), atol=1e-5)


@pytest.mark.parametrize("job", [{"shuffle": True}, {"micro_batch_size": 3}, {"batch_size": 12}])
def test_a_stateful_rnn_is_otherwise_refused_by_name(job):
    with pytest.raises(InputError, match="is stateful"):
        started(stateful, {"X": programs.STEPS[:24], "y": AMOUNT[:24]}, **{"batch_size": 6, "shuffle": False} | job)


def test_a_train_step_of_ones_own_with_an_embedding_is_split_exactly():
    class Own(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=y, y_pred=self(x))
            self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
            return {"loss": loss}

    def build():
        model = Own([keras.Input((4,), dtype="int32"), layers.Embedding(9, 2), layers.Flatten(), layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model

    x, y, expected = np.arange(64).reshape(16, 4) % 9, np.linspace(0, 1, 16)[:, None], reference.built(build)
    expected.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    run = trained(build, {"X": x, "y": y}, batch_size=8, micro_batch_size=3, shuffle=False)
    assert_all_close(run.trainer.model.get_weights(), expected.get_weights())
