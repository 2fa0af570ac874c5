"""BatchNormalization under a split, against whole-batch steps of plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import reference
from support import assert_all_close, fit, objects, started, table, trained, weights_of
from tapetrain import InputError
from tapetrain.training.steps import batch_norm_uses
from tapetrain.training.steps.exact_batch_norm import KeptInputsStep
from tapetrain.training.steps.forward_state import ForwardState

JOB = {"batch_size": 13, "micro_batch_size": 5, "epochs": 2, "shuffle": False, "optimizer": "sgd", "lr": 0.1}


def normalised(**options):
    return layers.BatchNormalization(momentum=0.5, **options)


def plain():
    stack = [layers.Dense(6, "tanh", kernel_regularizer="l2"), normalised(), layers.Dense(4, "tanh"), normalised()]
    return keras.Sequential([keras.Input((4, 3)), *stack, layers.Flatten(), layers.Dense(1, "sigmoid")])


def nested_branching_shared_and_frozen():
    x = keras.Input((4, 3))
    shared, inner = normalised(), keras.Sequential([layers.Conv1D(3, 2, padding="same"), normalised(axis=1)])
    left, right = shared(layers.Dense(3, "tanh")(x)), normalised(trainable=False)(inner(x))
    joined = shared(layers.Dense(3, "tanh")(left * right))
    return keras.Model(x, layers.Dense(1, "sigmoid")(layers.Flatten()(joined)))


def masked():
    stack = [layers.Masking(), layers.LSTM(3, return_sequences=True), normalised(), layers.LSTM(2), normalised()]
    stack[1].supports_masking = stack[3].supports_masking = True
    return keras.Sequential([keras.Input((4, 3)), *stack, layers.Dense(1, "sigmoid")])


def sequences():
    x = np.random.default_rng(0).normal(1, 2, size=(20, 4, 3)).astype(np.float32)
    x[::3, 2:] = 0
    return x, np.arange(20) % 2


def whole_batch_weights(build, x, y):
    model = reference.built(build)
    reference.train(
        model,
        keras.optimizers.SGD(0.1),
        reference.batches(20, 13, 2),
        lambda rows: reference.cross_entropy(y[rows], model(x[rows], training=True)),
    )
    return model.get_weights()


@pytest.mark.parametrize("build", [plain, nested_branching_shared_and_frozen, masked])
@pytest.mark.parametrize("keeps_inputs", [True, False])
def test_weights_and_moving_statistics_equal_whole_batch_steps(build, keeps_inputs, monkeypatch):
    monkeypatch.setattr(batch_norm_uses, "MOST_KEPT_BYTES", keeps_inputs * 2**20)
    x, y = sequences()
    run = trained(build, {"X": x, "y": y}, **JOB)
    assert isinstance(run.trainer.runner.training.step, KeptInputsStep) == keeps_inputs
    assert_all_close(weights_of(run), whole_batch_weights(build, x, y), 1e-4)
    assert run.trainer.state.last_sums.scores["y"]["outcomes"].sum() == 20


def test_micro_differs_and_the_plan_says_so(capsys):
    x, y = sequences()
    model = reference.built(plain)
    fit(model, {"X": x, "y": y}, batch_norm="micro", **JOB)
    assert "BatchNormalization sees each micro-batch alone" in capsys.readouterr().out
    assert np.abs(model.get_weights()[0] - whole_batch_weights(plain, x, y)[0]).max() > 1e-3


def test_every_pass_replays_the_same_dropout_masks():
    def build():
        stack = [layers.Dense(6, "tanh"), layers.Dropout(0.4, name="drop"), normalised(), layers.Dense(1, "sigmoid")]
        return keras.Sequential([keras.Input((5,)), *stack])

    x, y = table(13).values()
    run = trained(build, {"X": x, "y": y}, batch_norm="exact", **JOB | {"epochs": 1})
    # The masks that the three micro-batches drew, applied by hand to one whole batch.
    seeds, masks = ForwardState(run.trainer.model, 0, 1), []
    for number, size in enumerate((5, 4, 4)):
        seeds.seed(np.int64(0), np.int64(number))
        masks.append(run.trainer.model.get_layer("drop")(np.ones((size, 6)), training=True))
    model = reference.built(build)
    first, _, norm, last = model.layers
    reference.train(
        model,
        keras.optimizers.SGD(0.1),
        reference.batches(13, 13),
        lambda _: reference.cross_entropy(y, last(norm(first(x) * np.concatenate(masks), training=True))),
    )
    assert_all_close(weights_of(run), model.get_weights(), 1e-4)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: [normalised(renorm=True)], "renorm"),
        (lambda: [layers.TimeDistributed(normalised())], "once per time step"),
        (lambda: [normalised(), layers.SpectralNormalization(layers.Dense(2))], "every pass through the model changes"),
    ],
)
def test_what_cannot_be_exact_is_refused(make, reason):
    def build():
        return keras.Sequential([keras.Input((4, 3)), *make(), layers.Flatten(), layers.Dense(1, "sigmoid")])

    x, y = sequences()
    with pytest.raises(InputError, match=reason):
        started(build, {"X": x, "y": y}, batch_norm="exact", **JOB)


def test_examples_of_mixed_sizes_share_their_statistics():
    def build():
        stack = [layers.Dense(3, "tanh"), normalised(), layers.GlobalMaxPooling1D(), layers.Dense(1, "sigmoid")]
        return keras.Sequential([keras.Input((None, 3)), *stack])

    x, y = sequences()
    examples = [steps[: 1 + row % 4] for row, steps in enumerate(x)]
    run, model = trained(build, {"X": objects(examples), "y": y}, **JOB), reference.built(build)
    first, norm, pool, last = model.layers

    def losses(rows):
        steps = norm(first(np.concatenate([examples[row] for row in rows])[None]), training=True)
        pooled = [pool(part) for part in tf.split(steps, [len(examples[row]) for row in rows], axis=1)]
        return reference.cross_entropy(y[rows], last(tf.concat(pooled, 0)))

    reference.train(model, keras.optimizers.SGD(0.1), reference.batches(20, 13, 2), losses)
    assert_all_close(weights_of(run), model.get_weights(), 1e-4)


def deep():
    x = hidden = keras.Input((5,))
    for _ in range(5):
        hidden = normalised()(hidden)
    return keras.Model(x, layers.Dense(1, "sigmoid")(hidden))


def test_with_many_layers_only_small_or_one_class_parts_are_refused():
    data = table(256)
    data["y"] = (data["X"][:, 0] > 1.5).astype(int)  # So rare that many parts have one class by chance.
    assert "because the model has 5 such layers" in started(deep, data, micro_batch_size=8).trainer.runner.split_note
    with pytest.raises(
        InputError, match=r"as few as 4 examples.* Set micro_batch_size to 16 or more. batch_norm=exact"
    ):
        started(deep, data, micro_batch_size=4)
    with pytest.raises(InputError, match=r"examples of like labels.* Shuffle"):
        started(deep, data | {"y": np.arange(256) // 32 % 2}, micro_batch_size=32, shuffle=False)


def test_a_batch_that_fits_is_not_split_and_layers_that_are_called_outside_training_do_not_count():
    class OnAFrozenBase(keras.Model):
        def __init__(self):
            super().__init__()
            self.base = deep()

        def call(self, x):
            return self.base(x, training=False)

    assert started(deep, table(5000), batch_size="full").trainer.runner.batching.accumulation_steps == 1
    assert started(OnAFrozenBase, table(), micro_batch_size=2).trainer.runner.split_note is None
