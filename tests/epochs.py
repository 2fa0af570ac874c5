"""Reading whole epochs through the loader, with no TensorFlow."""

import numpy as np

from support import assert_identical, trained, weights_of, without_times
from tapetrain.base.heads import Head
from tapetrain.checkpoints import checkpoint_files
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.training import inner_loop


def loader_of(data, batch_size=7, replicas=1, micro_batch_size=None, augmentation=None, padding=None):
    """Its batches have the labels as they were saved."""
    train = data.train
    heads = {name: Head(name, "other", 0) for name in train.labels}

    class AsSaved(BatchFormat):
        def encode(self, taken):
            return taken

    size = min(batch_size, len(train))
    batching = Batching(len(train), size, micro_batch_size or size, replicas, shards=train.shard_sizes)
    return Loader(train, AsSaved(data.inputs, heads, padding), data.order, batching, augmentation)


def micro_batches(loader, epoch=0, replica=0):
    reader = loader.reader(range(replica, replica + 1))
    for step in range(loader.batching.steps_per_epoch):
        for micro in loader.micro_batches(epoch, step, replica):
            yield reader.read(epoch, np.array(micro.positions))


def read_epoch(loader, epoch=0, replica=0):
    """The inputs and the labels by name, and the weights."""
    batches = list(micro_batches(loader, epoch, replica))
    arrays = [batch.inputs | {f"label {name}": it for name, it in batch.labels.items()} for batch in batches]
    joined = {name: np.concatenate([it[name] for it in arrays]) for name in arrays[0]} if arrays else {}
    return joined | {"weights": np.concatenate([[], *(batch.weights.ravel() for batch in batches)])}


def assert_same_epochs(data, reference):
    """In training, over two epochs, and in every other split."""
    assert data.splits.keys() == reference.splits.keys()
    ours, theirs = loader_of(data), loader_of(reference)
    pairs = [(ours, theirs, 0), (ours, theirs, 1)]
    for split in list(data.splits)[1:]:
        pairs.append((ours.for_evaluation(data.splits[split]), theirs.for_evaluation(reference.splits[split]), 0))
    for one, other, epoch in pairs:
        for found, expected in zip(read_epoch(one, epoch).values(), read_epoch(other, epoch).values(), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def assert_resumes_exactly(path, monkeypatch, reference=None, **settings):
    """A job that was killed inside its second epoch ends as the unbroken one, or as `reference`."""
    settings = {"model": "mlp", "model_units": 3, "epochs": 2, "batch_size": 8, "lr": 0.05} | settings
    monkeypatch.setattr(inner_loop, "CALL_SECONDS", 0)
    monkeypatch.setattr(checkpoint_files, "KEPT", 1000)
    unbroken = trained(data=path, checkpoints="kept", checkpoint_seconds=0, **settings)
    kill_at = unbroken.trainer.state.steps * 3 // 4
    for file in unbroken.folder.path.glob("checkpoint-*"):
        if int(file.stem.partition("-")[2]) > kill_at:
            file.unlink()
    resumed = trained(data=path, checkpoints="kept", **settings)
    assert unbroken.trainer.state.steps // 2 < resumed.resumed_from_step < unbroken.trainer.state.steps
    for expected in [unbroken, *([trained(**settings | reference)] if reference else ())]:
        assert_identical(weights_of(resumed), weights_of(expected))
        assert without_times(resumed.trainer.state.history) == without_times(expected.trainer.state.history)
