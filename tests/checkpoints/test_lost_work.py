"""No fault, refusal or stop costs work that was saved, and no result is credited to what did not train it."""

import errno
import os
import signal
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest

from support import command, fit, metrics_of, save, started, table, trained, weights_of
from tapetrain import InputError, JobError
from tapetrain.base import signals
from tapetrain.base.errors import first_line
from tapetrain.base.folders import Sync
from tapetrain.base.snapshot import Snapshot
from tapetrain.checkpoints import checkpoint_files
from tapetrain.checkpoints.checkpoint_files import CheckpointFolder
from tapetrain.data import checksums
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.training.hooks import EpochListener


def linear():
    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, "sigmoid")])


def files(folder="out"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def failing_reads(monkeypatch):
    """Three checkpoints, and a list: while it has entries, each read of the newest one's arrays uses one up."""
    for number in (1, 2, 3):
        CheckpointFolder(Path(), Sync()).save(Snapshot({"steps": number}, {}))
    errors, digest = [], checkpoint_files._file_digest

    def failing(path):
        if errors and path.name == "checkpoint-00000003.npz":
            raise OSError(errors.pop(), "Input/output error")
        return digest(path)

    monkeypatch.setattr(checkpoint_files, "_file_digest", failing)
    monkeypatch.setattr(checkpoint_files, "PAUSES", (0, 0))
    return errors


def test_a_passing_read_error_is_retried_and_a_lasting_one_ends_the_job(failing_reads):
    failing_reads += [errno.EIO] * 2
    assert CheckpointFolder(Path(), Sync()).newest().record == {"steps": 3}
    failing_reads += [errno.EIO] * 3
    with pytest.raises(JobError, match=r"Cannot read the checkpoint checkpoint-00000003\.json .* Input/output error"):
        CheckpointFolder(Path(), Sync()).newest()


def test_a_checkpoint_that_cannot_be_read_is_not_pruned(failing_reads):
    failing_reads += [errno.ESTALE] * 100
    folder = CheckpointFolder(Path(), Sync())
    for _ in range(4):
        folder.save(Snapshot({}, {}))
    assert sorted(int(path.stem[-8:]) for path in Path().glob("*.npz")) == [3, 5, 6, 7]


@pytest.mark.parametrize("reads_before_the_stall", [3, 30])
def test_a_signal_saves_and_stops_while_a_read_hangs(reads_before_the_stall, from_disk, monkeypatch):
    """After few reads the loop waits for the one that hangs. After many, only closing the stream does."""
    run, read, reads, released = (
        started(linear, table(), checkpoints="c", epochs=999),
        BatchFormat.take,
        [],
        threading.Event(),
    )

    def hanging(*arguments):
        reads.append(0)
        if len(reads) > reads_before_the_stall:
            threading.Timer(0.3 * (reads_before_the_stall == 3), os.kill, (os.getpid(), signal.SIGTERM)).start()
            released.wait(60)
        return read(*arguments)

    monkeypatch.setattr(BatchFormat, "take", hanging)
    began = time.monotonic()
    try:
        with pytest.raises(signals.Stopped), signals.handled(), signals.deferred():
            run.train([EpochListener(lambda *_: time.sleep(0.01))])
        assert time.monotonic() - began < 30
    finally:
        reads_before_the_stall = 10**9
        released.set()
    assert CheckpointFolder(Path("c"), Sync()).newest().record["state"]["steps"] == run.trainer.state.steps > 0


@pytest.mark.processes
def test_a_finished_model_stays_through_a_refusal_and_a_stop_until_a_better_one_exists():
    def stopping(epoch):
        stop = lambda number, _: number == epoch and signals.relay(signal.SIGINT)  # noqa: E731
        return [keras.callbacks.LambdaCallback(on_epoch_end=stop)]

    job = {"validation": table(seed=1), "keep": "best", "optimizer": "sgd", "lr": 0.5}
    fit(linear, table(), callbacks=stopping(None), **job)
    finished = files()
    assert command("train", "--train", save("more.npz", **table(50)), "--output", "out") == 2
    assert command("train", "--train", "more.npz", "--output", "out", "--epocks", 2) == 2
    assert files() == finished
    with pytest.raises(KeyboardInterrupt):
        fit(linear, table(), callbacks=stopping(1), epochs=9, resume="continue", **job | {"lr": 0})
    assert files("out/model") | files("out/output/data") == {
        path: content for path, content in finished.items() if path.parts[1] == "model" or path.parts[2] == "data"
    }
    with pytest.raises(KeyboardInterrupt):
        fit(linear, table(), callbacks=stopping(2), epochs=9, resume="continue", **job)
    assert (metrics_of()["status"], metrics_of()["final"]["epoch"]) == ("stopped", 3)


def test_an_edit_anywhere_in_a_large_npy_file_is_noticed_and_a_copy_is_not(monkeypatch):
    x = np.zeros((40, 2**15), np.float32)
    build = lambda: keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Dense(1, "sigmoid")])  # noqa: E731
    Path("data").mkdir()
    np.save("data/X.npy", x), np.save("data/y.npy", table()["y"])
    trained(build, "data", checkpoints="c")
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "_crc", lambda _: pytest.fail("An unchanged file was read again."))
        assert started(build, "data", checkpoints="c").resumed_from_step == 1
    np.save("data/X.npy", x)
    assert started(build, "data", checkpoints="c").resumed_from_step == 1
    x[0, 18_000] = 1  # Between two of the fingerprint's samples.
    np.save("data/X.npy", x)
    with pytest.raises(InputError, match="the checksum of 'X' in the train data was"):
        started(build, "data", checkpoints="c")


def test_another_augment_function_needs_continue_and_epochs_to_train():
    def shifting(by):
        return lambda example, rng: example | {"X": example["X"] + by * rng.normal(size=5)}  # In float64.

    job = {"data": table(), "checkpoints": "c"}
    trained(linear, augment=shifting(1), **job)
    assert started(linear, augment=shifting(1), **job).resumed_from_step == 1
    with pytest.raises(InputError, match=r"gives other examples\. Set resume=continue"):
        started(linear, augment=shifting(2), epochs=2, **job)
    with pytest.raises(InputError, match="would change nothing: augment"):
        started(linear, augment=shifting(2), resume="continue", **job)
    assert started(linear, augment=shifting(2), resume="continue", epochs=2, **job).resumed_from_step == 1


@pytest.mark.processes
def test_more_epochs_after_a_cosine_learn_or_are_refused_with_a_cure_that_works():
    def scheduled():
        model = linear()
        model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 4)), "binary_crossentropy")
        return model

    job = {"data": table(), "batch_size": 10}
    for folder, build, first, cure in [
        ("follows", linear, {"lr_schedule": "cosine"}, None),
        ("fixed", linear, {"lr_schedule": "cosine", "decay_steps": 4}, {"lr_schedule": "cosine"}),
        ("compiled", scheduled, {}, {"lr": 0.01}),
    ]:
        before = weights_of(trained(build, checkpoints=folder, **job, **first))
        if cure:
            with pytest.raises(InputError, match=r"would learn nothing\. Set resume=continue"):
                started(build, checkpoints=folder, epochs=2, **job, **first)
        longer = trained(build, checkpoints=folder, epochs=2, **job, **cure | {"resume": "continue"} if cure else first)
        assert np.abs(weights_of(longer)[0] - before[0]).max() > 1e-3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "\nIt was made by passing\nodd values. So\nadd `get_config()`.\n\nExample:",
            "It was made by passing odd values. So add `get_config()`.",
        ),
        ("It broke.\nArguments: many", "It broke."),
        ("9 is not in [0, 9)\n\t [[node]]", "9 is not in [0, 9)"),
        ('in user code:\n\n    File "a.py", line 3\n        a, b = c\n\n    ValueError: too few\n', "too few"),
        ("One sentence. " * 50, ("One sentence. " * 42).strip()),
        ("word " * 200, "word " * 119 + "[...]"),
    ],
)
def test_a_librarys_message_is_never_cut_in_mid_sentence(text, expected):
    assert first_line(ValueError(text)) == f"ValueError: {expected}"
