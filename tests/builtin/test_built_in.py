"""The built-in models learn real data, measured on the exported model."""

import os

import keras
import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from support import (
    assert_all_close,
    assert_identical,
    fit,
    objects,
    real_archive,
    serve,
    started,
    table,
    trained,
    weights_of,
)
from tapetrain import InputError


@pytest.mark.parametrize(
    ("model", "job", "least"), [("lstm", {"epochs": 40, "lr": 0.005}, 0.95), ("cnn", {"epochs": 15}, 0.97)]
)
@pytest.mark.processes
def test_digits(model, job, least):
    digits = load_digits()
    x, held_x, y, held_y = train_test_split(digits.images.astype(np.float32), digits.target, random_state=0)
    fit(model, {"X": x, "y": y}, batch_size=32, lr_schedule="cosine", **job)
    assert np.mean(serve(X=held_x)["y"].argmax(axis=1) == held_y) >= least


@pytest.mark.processes
def test_the_cnn_learns_shifted_28x28_digits_in_300_steps():
    digits, random = load_digits(), np.random.default_rng(0)
    images = np.zeros((len(digits.images), 28, 28), np.uint8)
    for image, small in zip(images, digits.images, strict=True):
        top, left = random.integers(0, 5, 2)
        image[top : top + 24, left : left + 24] = np.kron(small, np.ones((3, 3))) * 15
    run = trained(
        "cnn", {"X": images, "y": digits.target}, validation_split=0.11, batch_size=32, epochs=6, lr_schedule="cosine"
    )
    assert (run.trainer.model.name, run.trainer.state.steps) == ("cnn", 300)
    assert run.trainer.runner.loader.format.input_dtype("X") == np.uint8
    assert run.trainer.state.history[-1]["val_accuracy"] >= 0.9


def test_japanese_vowels():
    test = np.load(real_archive("japanese_vowels_test.npz"), allow_pickle=True)
    result = fit(
        "lstm",
        real_archive("japanese_vowels_train.npz"),
        test=real_archive("japanese_vowels_test.npz"),
        epochs=60,
        batch_size=16,
        lr=0.003,
    )
    assert result["final"]["test_accuracy"] >= 0.95
    longest = max(range(370), key=lambda row: len(test["X"][row]))
    assert serve(X=test["X"][longest][None].astype(np.float32))["y"].argmax() + 1 == test["y"][longest]


def test_mammography():
    run = trained(
        None, real_archive("adbench_mammography.npz"), class_weight="balanced", validation_split=0.2, epochs=10
    )
    progress = run.trainer.state
    assert progress.history[progress.best_epoch - 1]["val_roc_auc"] >= 0.94


def test_titanic_trains_with_no_settings():
    result = fit(
        None, real_archive("titanic_train.npz"), validation=real_archive("titanic_validation.npz"), epochs=None
    )
    assert result["final"]["val_roc_auc"] > 0.75


def test_probit_trains_with_its_label_key():
    run = trained(None, real_archive("probit_train.npz"), label_keys="t", epochs=10)
    assert run.trainer.state.history[-1]["examples"] + len(run.data.splits["validation"]) == 240
    assert run.trainer.state.history[-1]["loss"] < run.trainer.state.history[0]["loss"]


def test_the_lstm_is_the_documented_stack():
    model = started("lstm", {"X": np.zeros((4, 3, 2)), "y": np.arange(4) % 2}, normalize=False).trainer.model
    block = ["LSTM", "Dropout", "BatchNormalization"]
    assert [type(layer).__name__ for layer in model.layers[1:]] == [*block, *block, "Dense", "Dropout", "Dense"]
    assert [layer.units for layer in model.layers if hasattr(layer, "units")] == [32, 32, 32, 1]


@pytest.mark.parametrize("per_step", [False, True])
def test_padding_changes_no_result(per_step):
    random = np.random.default_rng(0)
    sequences = [random.normal(size=(1 + row % 5, 2)) * (row != 3) for row in range(12)]
    y = objects([random.integers(3, 6, len(it)) for it in sequences]) if per_step else np.arange(12) % 2
    job = {
        "model_dropout": 0,
        "model_batch_norm": False,
        "model_units": "3,3",
        "optimizer": "sgd",
        "lr": 0.5,
        "epochs": 2,
    }
    padded, alone = (
        trained("lstm", {"X": objects(sequences), "y": y}, micro_batch_size=size, **job) for size in (12, 1)
    )
    assert_all_close(weights_of(padded), weights_of(alone))
    assert padded.trainer.state.history[1]["accuracy"] == alone.trainer.state.history[1]["accuracy"]


@pytest.mark.parametrize("shape", [(9,), (9, 3), (1, 1), (5, 7, 3), (40, 33, 1)])
def test_the_cnn_takes_any_size_and_a_split_changes_nothing(shape):
    data = {"X": np.random.default_rng(0).normal(size=(7, *shape)), "y": np.arange(7) % 3}
    job = {"optimizer": "sgd", "lr": 0.1, "precision": "float32"}
    whole, split = (trained("cnn", data, micro_batch_size=size, **job) for size in (7, 3))
    assert_all_close(weights_of(split), weights_of(whole))


def test_an_export_for_mixed_sizes_keeps_them_open():
    images = [np.full((3 + row, 9 - row), row, np.uint8) for row in range(6)]
    fit(None, {"X": objects(images), "y": np.arange(6) % 2}, batch_size="full")
    assert serve(X=np.zeros((2, 31, 2), np.uint8))["y"].shape == (2, 1)


def test_the_input_is_standardised_inside_the_model():
    data = table()
    scaled = data | {"X": data["X"] * np.float32([1, 10, 100, 1000, 1]) + 50}
    assert_all_close(
        weights_of(trained(None, scaled, optimizer="sgd")), weights_of(trained(None, data, optimizer="sgd"))
    )


@pytest.mark.usefixtures("equal_bits")
def test_the_same_examples_give_the_same_model_however_they_were_saved():
    x, y = table(classes=3).values()
    plain = trained(None, {"X": x, "y": y}, batch_size=8, epochs=2)
    keras.utils.set_random_seed(99)
    for index, rows in enumerate(np.split(np.arange(40), [3, 25])):
        np.savez_compressed(
            f"shard{index * 5}.npz", labels=np.eye(3)[y[rows]], features=np.asfortranarray(x[rows], ">f8")
        )
    os.unlink("train.npz")
    assert_identical(weights_of(trained(None, ".", batch_size=8, epochs=2)), weights_of(plain))


def test_a_tables_model_takes_its_sizes():
    with pytest.raises(InputError, match="model_units cannot be 'many'"):
        started(None, table(), model_units="many")
    model = started(None, table(), model_units="7,6").trainer.model
    assert [layer.units for layer in model.layers if getattr(layer, "activation", None) is keras.activations.relu] == [
        7,
        6,
    ]
