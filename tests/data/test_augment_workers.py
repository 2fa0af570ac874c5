"""Small examples are augmented in other processes, and only where that gives what the job's own process would."""

import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import scipy.ndimage
import tensorflow as tf
from PIL import Image

import tapetrain
from epochs import loader_of, read_epoch
from support import objects, prepared
from tapetrain import InputError
from tapetrain.base.user_code import UsersCode
from tapetrain.data.streaming import augment_snapshot, augment_workers, augmentation
from tapetrain.data.streaming.augmentation import Augmentation

X = np.random.default_rng(0).random((600, 5), np.float32)
DATA = {"X": X, "y": np.arange(600) % 3}


@pytest.fixture(autouse=True)
def answers(monkeypatch):
    """Whether a worker answered, for each pack that one was asked for."""
    found, ask = [], augment_workers.Workers.results

    def results(*arguments):
        targets = ask(*arguments)
        found.append(targets is not None)
        return targets

    monkeypatch.setattr(augmentation, "host_cores", lambda: 2)
    monkeypatch.setattr(augment_workers.Workers, "results", results)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return found


def loader_with(function, data=DATA, **options):
    data = prepared(data, shuffle=False)
    loader = loader_of(data, batch_size=300, augmentation=Augmentation(function, 7), **options)
    loader.augmentation.try_out(loader.format, data.train)
    return loader


def noise(epoch):
    return np.array([np.random.default_rng([7, epoch, row]).random() for row in range(600)], np.float32)[:, None]


def add_noise(example, rng):
    return example | {"X": example["X"] + np.float32(rng.random())}


def workers():
    return [child for child in psutil.Process().children() if "augment_workers" in " ".join(child.cmdline())]


def test_workers_give_each_example_its_own_random_numbers(answers):
    np.testing.assert_array_equal(read_epoch(loader_with(add_noise), 3)["X"], X + noise(3))
    assert answers == [True, True]


@dataclass(frozen=True)
class Blur:
    size: int

    def __call__(self, example, rng):
        return example | {"X": scipy.ndimage.uniform_filter(example["X"], self.size)}


def mirrored(way, example, rng):
    return example | {"X": np.asarray(Image.fromarray(example["X"][None]).transpose(way))[0]}


@pytest.mark.parametrize("function", [Blur(3), Blur(2).__call__, partial(mirrored, Image.Transpose.FLIP_LEFT_RIGHT)])
def test_workers_run_objects_and_libraries_for_arrays(function, answers):
    expected = [function({"X": row}, None)["X"] for row in X]
    np.testing.assert_array_equal(read_epoch(loader_with(function))["X"], expected)
    assert answers == [True, True]


def test_a_dataset_augments_no_example_before_its_epoch():
    strength = [0]
    data = {"X": np.zeros((5000, 5), np.float32), "y": np.arange(5000) % 2}
    dataset = tapetrain.dataset(data, 500, augment=lambda example, _: example | {"X": example["X"] + strength[0]})
    for strength[0] in range(3):
        assert all((x.numpy() == strength[0]).all() for x, _ in dataset)


def test_padded_examples_text_labels_and_weights_come_back(answers):
    def change(example, rng):
        return {"X": example["X"][::-1], "y": "a longer name", "weights": example["weights"] * 2}

    rows = [X[row, : 1 + row % 5, None] for row in range(600)]
    data = {"X": objects(rows), "y": np.array(["a", "a longer name"] * 300), "weights": X[:, 0]}
    batch = loader_with(change, data, padding=-1.0).reader().read(0, np.arange(600))
    for found, row in zip(batch.inputs["X"], rows, strict=True):
        np.testing.assert_array_equal(found[:, 0], [*row[::-1, 0], *[-1] * (5 - len(row))])
    assert (batch.labels["y"] == "a longer name").all()
    assert (batch.weights == 2 * X[:, 0]).all() and answers == [True]


HELPER = "STRENGTH = 0\ndef strength():\n    return STRENGTH\n"
# The first example of each pack stays, so that comparing it shows nothing.
CHANGES = """{top}
def change(example, rng):
    {inside}
    return example | {{"X": example["X"] + {strength} * (example["y"] == 1)}}
"""


@pytest.mark.parametrize(
    ("top", "inside", "strength", "is_sent"),
    [
        ("import knobs", "", "knobs.STRENGTH", True),
        ("from knobs import strength", "", "strength()", True),
        ("", "import knobs", "knobs.STRENGTH", False),
        ("import knobs", "", "globals()['knobs'].STRENGTH", False),
        ("import knobs, sys", "", "sys.modules['knobs'].STRENGTH", False),
        ("import knobs, os", "", "int(os.environ.get('STRENGTH', 0))", False),
        ("import knobs\nfrom os import getenv", "", "int(getenv('STRENGTH', 0))", False),
        ("import knobs", "import os", "int(os.getenv('STRENGTH', 0))", False),
    ],
)
@pytest.mark.parametrize("folder", ["own", "site-packages"])
def test_a_variable_that_a_callback_changes_is_followed(top, inside, strength, is_sent, folder, answers, monkeypatch):
    Path(folder).mkdir()
    Path(folder, "knobs.py").write_text(HELPER)
    monkeypatch.syspath_prepend(Path(folder).resolve())
    Path("changes.py").write_text(CHANGES.format(top=top, inside=inside, strength=strength))
    monkeypatch.setenv("PYTHONPATH", str(Path(folder).resolve()))
    loader = loader_with(UsersCode().function("changes.py:change"))
    try:
        for value in (0, 5, 9):
            sys.modules["knobs"].STRENGTH = value
            monkeypatch.setenv("STRENGTH", str(value))
            expected = X + (value * (DATA["y"] == 1))[:, None]
            np.testing.assert_array_equal(read_epoch(loader)["X"], expected.astype(np.float32))
    finally:
        del sys.modules["knobs"]
    assert answers == [True] * 6 * (is_sent and folder == "own")


@pytest.mark.parametrize("is_rare", [False, True])
def test_what_a_function_records_is_recorded_in_the_job_once(is_rare):
    seen, armed = [], [not is_rare]

    def record(example, rng):
        if armed[0] and example["y"] == 2:
            seen.append(example["X"][0])
        return example

    loader = loader_with(record)
    armed[0], seen[:] = True, []
    read_epoch(loader)
    assert seen == X[2::3, 0].tolist()


@pytest.fixture
def os_is_allowed(monkeypatch):
    """So that a function can tell which process it is in."""
    monkeypatch.setattr(augment_snapshot, "_STATELESS", augment_snapshot._STATELESS | {"os", "time"})


def test_a_worker_that_differs_is_not_believed(answers, os_is_allowed):
    def by_process(example, rng, job=os.getpid()):  # noqa: B008
        return add_noise(example, rng) if os.getpid() == job else example

    np.testing.assert_array_equal(read_epoch(loader_with(by_process))["X"], X + noise(0))
    assert answers == [True]


def importing_tensorflow(example, rng):
    import tensorflow  # noqa: F401

    return add_noise(example, rng)


def dying_in_a_worker(example, rng, job=os.getpid()):  # noqa: B008
    return add_noise(example, rng) if os.getpid() == job else os._exit(1)


def holding(value):
    return lambda example, rng: add_noise(example, rng) if value is not None else None


@pytest.mark.parametrize(
    "make",
    [
        lambda: importing_tensorflow,
        lambda: dying_in_a_worker,
        lambda: holding(logging.getLogger()),
        lambda: holding(threading.Lock()),
        lambda: holding(tf.Variable(1)),
        lambda: holding(np.zeros(10**6)),
    ],
)
def test_a_function_that_no_worker_can_run_runs_in_the_job(make, answers, os_is_allowed):
    np.testing.assert_array_equal(read_epoch(loader_with(make()))["X"], X + noise(0))
    assert not any(answers)


def test_a_mistake_in_a_worker_names_its_row_and_line():
    armed = []

    def fail(example, rng):
        return 1 / 0 if armed and example["X"][0] == X[444, 0] else example

    loader = loader_with(fail)
    armed.append(True)
    with pytest.raises(InputError, match=r"Row 444 of .* function fail failed: .*division by zero \(at .*, line \d+"):
        read_epoch(loader)


STALLING = """
import numpy as np, tapetrain
from tapetrain.data.streaming import augmentation
augmentation.host_cores = lambda: 2
stalls = []

def change(example, rng):
    while stalls and example["y"]:
        pass
    return example

def try_out(*arguments, real=augmentation.Augmentation.try_out):
    found = real(*arguments)
    stalls.append(True)
    return found

augmentation.Augmentation.try_out = try_out
data = {"X": np.random.rand(3000, 5), "y": np.arange(3000) % 2}
tapetrain.fit("mlp", train=data, output="out", augment=change, batch_size=500, verbose=0)
"""


@pytest.mark.processes
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_a_job_and_its_workers_while_the_function_hangs(number):
    Path("job.py").write_text(STALLING)
    with psutil.Popen([sys.executable, "job.py"], stderr=subprocess.DEVNULL) as job:
        try:
            while not (stalled := [child for child in job.children() if child.cpu_times().user > 2]):
                assert job.poll() is None
                time.sleep(0.2)
            job.send_signal(number)
            assert job.wait(30) == -number
        finally:
            if job.poll() is None:
                job.kill()
    _, left = psutil.wait_procs(stalled, timeout=10)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)


def test_workers_end_with_their_job(answers):
    gc.collect()
    before = workers()
    tapetrain.fit("mlp", train=DATA, output="out", epochs=1, batch_size=300, augment=add_noise, verbose=0)
    assert any(answers)
    assert not psutil.wait_procs(set(workers()) - set(before), timeout=20)[1]
