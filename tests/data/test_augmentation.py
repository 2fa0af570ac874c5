"""The augment function, against the same function applied by hand."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tapetrain
from epochs import assert_resumes_exactly, loader_of, micro_batches, read_epoch
from support import assert_all_close, command, objects, prepared, save, started, table, trained, weights_of
from tapetrain import InputError
from tapetrain.base.inputs import PADDING
from tapetrain.data.streaming.augmentation import Augmentation
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.packs import Packer
from tapetrain.data.tasks import infer_heads
from tapetrain.settings import parse_settings


def jitter(example, rng):
    return example | {"X": example["X"] + rng.normal(size=example["X"].shape).astype(np.float32)}


def noise_by_example(data, epoch=0, seed=0, replicas=1, **options):
    """The labels are the examples' numbers, and their inputs are zeros."""
    loader = loader_of(data, replicas=replicas, augmentation=Augmentation(jitter, seed), **options)
    parts = [read_epoch(loader, epoch, replica) for replica in range(replicas)]
    x, y = (np.concatenate([part[name] for part in parts]) for name in ("X", "label y"))
    return x[np.argsort(y)]


def test_the_random_numbers_depend_only_on_the_seed_the_epoch_and_the_example(small_blocks, request):
    path = save("train.npz", X=np.zeros((50, 3)), y=np.arange(50))
    expected = noise_by_example(prepared(path))
    assert len(np.unique(expected)) == expected.size
    request.getfixturevalue("many_readers")
    other_way = noise_by_example(prepared(path, shuffle="blocks"), replicas=3, batch_size=16, micro_batch_size=2)
    np.testing.assert_array_equal(other_way, expected)
    for changed in ({"epoch": 1}, {"seed": 1}):
        assert not np.isin(noise_by_example(prepared(path), **changed), expected).any()


def test_a_function_that_writes_in_place_leaves_the_data_alone_and_may_change_labels_and_weights():
    def mirror(example, rng):
        example["X"] *= -1
        example["weights"] *= 2
        return example | {"y": {"left": "right", "right": "left", "up": "upwards"}[example["y"].item()]}

    arrays = {"X": np.arange(6, dtype=np.int8).reshape(3, 2), "y": ["left", "right", "up"], "weights": np.ones(3)}
    loader = loader_of(prepared(arrays, shuffle=False), augmentation=Augmentation(mirror, 0))
    for epoch in (0, 1):
        x, y, weights = read_epoch(loader, epoch).values()
        np.testing.assert_array_equal(x, -arrays["X"], strict=True)
        assert (y.tolist(), weights.tolist()) == (["right", "left", "upwards"], [2, 2, 2])


def test_examples_of_different_sizes_come_unpadded():
    rows = [np.arange(1, size + 1) for size in (2, 4, 3)]
    data = prepared({"X": objects(rows), "y": objects([-row for row in rows])}, shuffle=False)
    backwards = Augmentation(lambda example, rng: {name: array[::-1] for name, array in example.items()}, 0)
    (batch,) = micro_batches(loader_of(data, augmentation=backwards, padding=PADDING))
    assert batch.inputs["X"].tolist() == [[2, 1, PADDING, PADDING], [4, 3, 2, 1], [3, 2, 1, PADDING]]
    assert batch.labels["y"][2, :3].tolist() == [-3, -2, -1]


def test_a_label_that_is_an_input_follows_it_unless_it_is_a_later_row():
    arrays, double = (
        {"X": np.arange(1.0, 5)},
        Augmentation(lambda example, _: example | {"X": example["X"] * np.float32(2)}, 0),
    )
    same = read_epoch(loader_of(prepared(arrays, label_keys="X", shuffle=False), augmentation=double))
    assert same["X"].tolist() == same["label X"].tolist() == [2, 4, 6, 8]
    data = prepared(arrays, label_keys="X", shuffle=False, window=3, horizon=1)
    assert read_epoch(loader_of(data, augmentation=double))["label X"].tolist() == [4]
    negate = Augmentation(lambda example, _: example | {"X_label": -example["X_label"]}, 0)
    assert read_epoch(loader_of(data, augmentation=negate))["label X"].tolist() == [-4]


def test_only_training_examples_are_changed():
    arrays, validation = table(), table(seed=1)
    job = {"validation": validation, "normalize": False, "model_units": 3, "batch_size": 8}
    run = trained("mlp", arrays, augment=lambda example, _: example | {"X": example["X"][::-1]}, **job)
    expected = trained("mlp", arrays | {"X": arrays["X"][:, ::-1]}, **job)
    assert_all_close(weights_of(run), weights_of(expected), 0)
    assert run.trainer.state.history[0]["val_loss"] == expected.trainer.state.history[0]["val_loss"]


@pytest.mark.usefixtures("equal_bits")
def test_a_killed_job_resumes_exactly_and_not_without_its_function(monkeypatch):
    assert_resumes_exactly(save("train.npz", **table()), monkeypatch, augment=jitter, micro_batch_size=3)
    with pytest.raises(InputError, match="augment was on and is off"):
        started("mlp", checkpoints="kept", model_units=3)


def test_the_setting_names_a_file_for_inspect_and_the_dataset(capsys):
    Path("changes.py").write_text(
        "def zero(example, rng):\n    return example | {'X': example['X'] * 0}\ndef bad(example, rng):\n    1 / 0\n"
    )
    path = save("train.npz", **table())
    assert not next(iter(tapetrain.dataset(path, augment="changes.py:zero")))[0].numpy().any()
    assert command("inspect", path, "--augment", "changes.py:zero") == 0
    assert command("inspect", path, "--augment", "changes.py:bad") == 2
    assert "function bad failed: ZeroDivisionError: division by zero (at changes.py, line 4)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda example: example["x"], "failed: KeyError"),
        (
            lambda example: example | {"X": example["X"] / 255},
            "changed 'X' from uint8 to float64, with values",
        ),
        (lambda example: example | {"X": example["X"][1:]}, r"changed 'X' from the shape \(4,\) to \(3,\)"),
        (lambda example: example | {"y": 0.5}, "changed 'y' from int64 to float64"),
        (lambda example: example | {"y": "one"}, "changed 'y' from int64 to <U3"),
        (lambda example: example | {"X": [300] * 4}, "changed 'X' from uint8 to int64"),
        (lambda example: example | {"X": -tf.cast(example["X"], "int32")}, "changed 'X' from uint8 to int32"),
        (lambda example: example | {"X": [[1], [1, 2]]}, "changed 'X' to rows of different lengths"),
        (lambda example: {"X": example["X"]}, "gave the keys 'X'. Return a dict of 'X', 'y'"),
        (lambda example: None, "gave a NoneType"),
    ],
)
def test_a_mistake_names_the_function_and_the_example(change, message):
    def rare(example, rng):
        return change(example) if example["y"] == 17 else example

    data = prepared(save("train.npz", X=np.ones((20, 4), np.uint8), y=np.arange(20)))
    with pytest.raises(InputError, match=rf"Row 17 of 'X' in train\.npz: the augment function rare {message}"):
        read_epoch(loader_of(data, augmentation=Augmentation(rare, 0)))


def test_randomness_from_elsewhere_gets_a_warning(capsys):
    data = prepared(table())
    Augmentation(jitter, 0).try_out(loader_of(data).format, data.train)
    assert not capsys.readouterr().err
    own = np.random.default_rng(0)
    Augmentation(lambda example, _: jitter(example, own), 0).try_out(loader_of(data).format, data.train)
    assert "gave two results for one example" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("labels", "change", "message"),
    [
        (np.arange(3), {"y": 7}, "<lambda> gave a label of no class. 'y' has the label 7"),
        (np.arange(3), {"weights": -1}, "Row 0 of .* gave a negative weight"),
        (np.eye(3), {"y": np.array([0.8, 0.1, 0.1])}, "Row 0 of .* gave fractions in the one-hot label 'y'"),
    ],
)
def test_what_training_would_misread_is_refused(labels, change, message):
    data = prepared({"X": np.ones((3, 2)), "y": labels, "weights": np.ones(3)})
    format = BatchFormat(data.inputs, infer_heads(data.splits, data.statistics, parse_settings({}))[0])
    with pytest.raises(InputError, match=message):
        Augmentation(lambda example, _: example | change, 0).try_out(format, data.train)


def test_a_step_does_not_wait_until_very_many_tiny_examples_are_changed():
    packer = Packer(loader_of(prepared(table(20_000)), batch_size=64, augmentation=Augmentation(jitter, 0)))
    (pack,) = next(packer.packs(0, 0)).of_replicas
    assert pack.micro_batches.weights.shape == (32, 64)


def test_the_advice_on_waiting_names_what_is_slow(from_disk):
    np.savez_compressed("train.npz", **table())
    assert "a deflated one" in loader_of(prepared(shuffle="blocks")).cure_for_waiting
    assert loader_of(prepared(table())).cure_for_waiting is None
    assert "function jitter" in loader_of(prepared(table()), augmentation=Augmentation(jitter, 0)).cure_for_waiting
