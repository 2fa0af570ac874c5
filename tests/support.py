"""What many tests share: tiny data, and running a job or a command."""

import json
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import tapetrain
from tapetrain import __main__, job
from tapetrain.base.channels import Channels, as_channel
from tapetrain.base.folders import Output
from tapetrain.base.user_code import UsersCode
from tapetrain.data.prepared import open_data
from tapetrain.hosts.addresses import Hosts
from tapetrain.hosts.cluster import Cluster
from tapetrain.model_sources import model_source
from tapetrain.settings import parse_settings
from tapetrain.storage import local

ROOT = Path(__file__).parents[1]
TAPETRAIN = [sys.executable, "-m", "tapetrain"]


def real_archive(name):
    """Public archives are not part of the project; the tests that read them skip where they are absent."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not here")
    return path


def save(path, **arrays):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)
    return path


def table(count=40, features=5, classes=2, seed=0):
    """Rows whose class follows from their values; `classes=None` gives a number to regress."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, features)).astype(np.float32)
    score = x[:, 0] + 0.5 * x[:, 1]
    if classes is None:
        return {"X": x, "y": score}
    return {"X": x, "y": np.argsort(np.argsort(score)) * classes // count}


def free_addresses(count):
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
    return tuple(f"127.0.0.1:{port}" for port in ports)


def objects(arrays):
    return np.fromiter(arrays, object, len(arrays))


def fit(model=None, data=None, *, output="out", **settings):
    """Run a whole job in this process, on arrays or on a path."""
    train = save("train.npz", **data) if isinstance(data, dict) else data or "train.npz"
    for split in ("validation", "test"):
        if isinstance(settings.get(split), dict):
            settings[split] = save(f"{split}.npz", **settings[split])
    return tapetrain.fit(model, train=train, output=output, **{"epochs": 1, **settings})


def prepared(path="train.npz", validation=None, test=None, **settings):
    """The data of a job that trains the built-in mlp, staged and checked."""
    channels = Channels(as_channel(path), validation and as_channel(validation), test and as_channel(test))
    settings = parse_settings({"model": "mlp", **settings})
    return open_data(channels, settings, model_source(settings).needs).load()


def started(model=None, data=None, *, checkpoints=None, validation=None, callbacks=None, augment=None, **settings):
    """A run that is ready to train. The export, which comes next, takes most of a tiny job's time."""
    if isinstance(callbacks, str):
        settings["callbacks"], callbacks = callbacks, None
    if isinstance(augment, str):
        settings["augment"], augment = augment, None
    if isinstance(model, str):
        settings["model"], model = model, None
    path = save("train.npz", **data) if isinstance(data, dict) else data or "train.npz"
    validation = save("validation.npz", **validation) if validation else None
    output = Output.under(Path("out"), Path(checkpoints or tempfile.mkdtemp(dir=".")))
    output.checkpoints.mkdir(parents=True, exist_ok=True)
    settings = parse_settings({"epochs": 1, **settings})
    channels, code = Channels(as_channel(path), validation), UsersCode(model, callbacks, augment)
    return job.prepare(settings, channels, output, Cluster(Hosts()), code)


def trained(*arguments, **settings):
    run = started(*arguments, **settings)
    run.train()
    return run


def plan(run):
    from tapetrain.plan import plan_of

    return plan_of(run)


def weights_of(run):
    return run.trainer.model.get_weights()


def assert_all_close(found, expected, tolerance=1e-5):
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def assert_identical(found, expected):
    assert_all_close(found, expected, tolerance=0)


def command(*words):
    """Run a command in this process, and give its exit code."""
    return __main__.run([str(word) for word in words])


def metrics_of(output="out"):
    return json.loads(Path(output, "output/data/metrics.json").read_text())


def without_times(history):
    return [{name: value for name, value in record.items() if name != "seconds"} for record in history]


def serve(output="out", **inputs):
    """Answer a request with the exported model, loaded by TensorFlow alone."""
    from tapetrain.base.runtime import tf

    loaded = tf.saved_model.load(str(Path(output, "model/000000001")))
    answer = loaded.signatures["serving_default"](**{name: tf.constant(value) for name, value in inputs.items()})
    return {name: value.numpy() for name, value in answer.items()}


def ranges_read(monkeypatch):
    """Give a list that gets the length of each range that is read from a local file."""
    lengths, read = [], local._read_together
    monkeypatch.setattr(local, "_read_together", lambda it, out: lengths.extend(it.lengths) or read(it, out))
    return lengths
