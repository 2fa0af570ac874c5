"""`tapetrain.dataset`: the training part of the archives, in a job's order, for `model.fit`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from tapetrain.base import console
from tapetrain.base.channels import Channels
from tapetrain.base.errors import InputError
from tapetrain.base.runtime import tf
from tapetrain.base.user_code import UsersCode
from tapetrain.data.needs import DataNeeds
from tapetrain.data.prepared import open_data
from tapetrain.data.streaming.augmentation import Augment, augmentation_of
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.batching import Batching, plan_batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.streaming.packs import PACK_BYTES
from tapetrain.data.streaming.reader import Reader
from tapetrain.data.streaming.stream import batch_spec, read_ahead
from tapetrain.data.tasks import infer_heads
from tapetrain.settings import Settings


def keras_dataset(channels: Channels, settings: Settings, augment: Augment | None) -> tf.data.Dataset:
    opened = open_data(channels, settings, DataNeeds(needs_labels=True, needs_every_label=True))
    data = replace(opened, splits={"train": opened.splits["train"]}).load()
    settings = opened.settings
    heads, warnings = infer_heads(data.splits, data.statistics, settings)
    for warning in warnings:
        console.warn(warning)
    given = settings.per_head("class_weight", heads)
    class_weights = {name: table for name in heads if (table := heads[name].class_weights(given[name])) is not None}
    if class_weights and (len(heads) > 1 or any(head.positions or head.form == "vectors" for head in heads.values())):
        raise InputError("tapetrain.dataset takes class_weight only with one class per example. Use tapetrain.fit.")
    examples, epochs = len(data.train), count()
    batching = replace(plan_batching(settings, examples), updates_per_batch=1)
    batch_size = batching.batch_size
    # Several batches are read at once, unless each has a padding of its own.
    per_read = batch_size * (1 if data.train.ragged else max(PACK_BYTES // (batch_size * data.train.example_bytes), 1))
    reads = Batching(examples, per_read, per_read)
    format = BatchFormat(data.inputs, heads, padding=0.0).of(data.train)
    if augmentation := augmentation_of(settings.augment, UsersCode(augment=augment), settings.seed):
        augmentation.try_out(format, data.train)
    loader = Loader(data.train, format, data.order, reads, augmentation)

    idle: list[Reader] = []  # A reader that has ended an epoch is already reading the next, so it is reused.

    def generate() -> Iterator[tuple[Any, ...]]:
        epoch = next(epochs)
        reader = idle.pop() if idle else loader.reader()
        spans = map(reads.batch, range(reads.steps_per_epoch))
        deferred = (reader.deferred(epoch, np.arange(span.start, span.stop)) for span in spans)
        for inputs, targets, weights, _ in reader.run_ahead(deferred, min(per_read, examples)):
            for name, table in class_weights.items():
                weights = weights * table[targets[name].reshape(-1).astype(int)]
            yield inputs, targets, weights
        idle.append(reader)

    def as_fit_takes_it(inputs: dict, targets: dict, weights: tf.Tensor) -> tuple[Any, ...]:
        plain = [next(iter(part.values())) if len(part) == 1 else part for part in (inputs, targets) if part]
        return (*plain, weights) if heads and (class_weights or data.train.weights) else tuple(plain)

    batches = read_ahead(generate, tuple(batch_spec(loader.format))[:3]).rebatch(batch_size, batching.drop_remainder)
    batches = batches.map(as_fit_takes_it, num_parallel_calls=2, deterministic=True)  # So the cutting runs ahead too.
    return batches.apply(tf.data.experimental.assert_cardinality(batching.steps_per_epoch))
