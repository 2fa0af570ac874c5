"""How hosts ask TensorFlow to add up their gradients."""

import threading
from contextlib import closing

import pytest
import tensorflow as tf

from support import assert_identical, prepared, save, table
from tapetrain.data.streaming import packs
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.streaming.stream import Stream
from tapetrain.hosts.addresses import Hosts
from tapetrain.training import devices
from tapetrain.training.feeding import Feeder


@pytest.mark.parametrize(("gpus", "way"), [(0, "AUTO"), (1, "NCCL"), (4, "NCCL")])
def test_hosts_with_gpus_ask_for_nccl(monkeypatch, gpus, way):
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", lambda *given: given)
    resolver, options = devices._across_hosts.__wrapped__(
        Hosts(addresses=("127.0.0.1:1", "127.0.0.1:2"), index=0), gpus
    )
    assert (resolver.num_accelerators(), options.implementation.name) == ({"GPU": gpus}, way)


@pytest.mark.parametrize("device", ["CPU:0", pytest.param("GPU:0", marks=pytest.mark.gpu)])
def test_prefetching_gives_the_same_packs_and_leaves_no_thread(device, monkeypatch):
    monkeypatch.setattr(packs, "LONGEST_SCHEDULE", 2)
    data = prepared(save("train.npz", **table()))
    packer = packs.Packer(Loader(data.train, BatchFormat(data.inputs, {}), data.order, Batching(40, 8, 4)))
    feeder = Feeder(packer, "none", None, (device,))
    with closing(Stream(packer)) as plain, closing(Stream(packer, feeder, in_thread=True)) as ahead:
        for epoch, step in ((0, 0), (1, 0), (1, 2)):
            for expected, found in zip(plain.of_epoch(epoch, step), ahead.of_epoch(epoch, step), strict=True):
                assert_identical(tf.nest.flatten(found[0].packs), tf.nest.flatten(expected[0]))
                ((micro_batches, schedule),) = found[0].packs
                assert micro_batches.weights.device.endswith(device) and schedule.device.endswith("CPU:0")
    assert not any(thread.name.startswith("prefetch") for thread in threading.enumerate())
