"""Settings, data and types that would otherwise cost a run without a word."""

import keras
import numpy as np
import pytest

from support import assert_identical, started, table, trained
from tapetrain import InputError
from tapetrain.base.heads import Head


def compiled_with_no_weight():
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, "sigmoid")])
    model.compile("sgd", "binary_crossentropy", loss_weights=[0.0])
    return model


@pytest.mark.parametrize(
    ("model", "job"),
    [
        (None, {"loss_weights": 0}),
        (None, {"loss_weights": {"y": 0, "z": 0}, "label_keys": "y,z"}),
        (compiled_with_no_weight, {}),
    ],
)
def test_loss_weights_that_are_all_zero_are_refused(model, job):
    with pytest.raises(InputError, match="loss_weights are all 0"):
        started(model, table() | {"z": table(seed=1)["y"]}, **job)


def test_class_weights_need_one_above_zero_for_a_class_that_occurs():
    head = Head("y", "multiclass", 3, ("a", "b", "c"), (4, 4, 0), 8)
    assert head.class_weights({"a": 0}).tolist() == [0, 1, 1]
    with pytest.raises(InputError, match="a weight of 0"):
        head.class_weights({"a": 0, "b": 0})


def test_a_token_out_of_range_is_found_in_a_held_out_row():
    def build():
        stack = [keras.layers.Embedding(5, 2), keras.layers.Flatten(), keras.layers.Dense(1, "sigmoid")]
        return keras.Sequential([keras.Input((3,), dtype="int32"), *stack])

    data = {"X": np.ones((40, 3), np.int32), "y": np.arange(40) % 2}
    held = started(build, data, validation_split=0.25).data.splits["validation"].rows(np.arange(1))
    data["X"][held] = 5
    with pytest.raises(InputError, match=r"tokens from 0 to 4, but 'X' runs from 1 to 5"):
        started(build, data, validation_split=0.25)


@pytest.mark.usefixtures("cpu_plan")
def test_an_automatic_micro_batch_counts_the_outputs():
    data = {"X": np.zeros((5000, 4), np.float32), "y": np.arange(5000)}
    run = started("mlp", data, batch_size=4096, model_units=2, xla=False)
    assert run.trainer.runner.batching.micro_batch_size == 2**23 // (4 * (4 + 5000))


@pytest.mark.usefixtures("equal_bits")
def test_bfloat16_best_weights_come_back_from_a_checkpoint():
    def build():
        hidden = keras.layers.Dense(2, dtype="bfloat16")
        return keras.Sequential([keras.Input((5,)), hidden, keras.layers.Dense(1, "sigmoid")])

    job = {"checkpoints": "c", "validation_split": 0.25, "optimizer": "sgd"}
    best = [np.float32(weight) for weight in trained(build, table(), **job).trainer.state.best_weights]
    resumed = started(build, table(), **job)
    resumed.trainer.model.set_weights([weight * 0 for weight in resumed.trainer.model.get_weights()])
    resumed.trainer.choose_weights()
    assert_identical([weight.astype(np.float32) for weight in resumed.trainer.model.get_weights()], best)
