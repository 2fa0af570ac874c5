"""`tapetrain.dataset`: the training part of the archives, in a job's order, for `model.fit`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np

from tapetrain.base import console
from tapetrain.base.channels import Channels
from tapetrain.base.errors import InputError
from tapetrain.base.hardware import host_memory_bytes
from tapetrain.base.inputs import Batch
from tapetrain.base.runtime import tf
from tapetrain.base.user_code import UsersCode
from tapetrain.data.needs import DataNeeds
from tapetrain.data.prepared import open_data
from tapetrain.data.streaming.augment_calls import Augment
from tapetrain.data.streaming.augmentation import augmentation_of
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.batching import Batching, plan_batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.data.streaming.packs import MOST_AUGMENTED, pack_bytes_for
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
    format = BatchFormat(data.inputs, heads, padding=0.0).of(data.train)
    if augmentation := augmentation_of(settings.augment, UsersCode(augment=augment), settings.seed):
        augmentation.try_out(format, data.train)
    fitting = pack_bytes_for(examples * data.train.example_bytes, host_memory_bytes()) // data.train.example_bytes
    fitting = min(fitting, MOST_AUGMENTED) if augmentation else fitting
    # Several batches are read at once, unless each has a padding of its own.
    per_read = batch_size * (1 if data.train.ragged else max(fitting // batch_size, 1))
    reads = Batching(examples, per_read, per_read)
    loader = Loader(data.train, format, data.order, reads, augmentation)

    def packs_of(reader: Reader, epochs: Iterable[int]) -> Iterator[Batch[np.ndarray]]:
        spans = ((epoch, reads.batch(step)) for epoch in epochs for step in range(reads.steps_per_epoch))
        deferred = (reader.deferred(epoch, np.arange(span.start, span.stop)) for epoch, span in spans)
        return reader.run_ahead(deferred, min(per_read, examples))

    # A reader that has ended an epoch is already reading the next, so it is kept for that one.
    begun: dict[int, tuple[Reader, Iterator[Batch[np.ndarray]]]] = {}

    def generate() -> Iterator[tuple[Any, ...]]:
        epoch = next(epochs)
        reader, packs = begun.pop(epoch, None) or (loader.reader(), None)
        begun.clear()
        if augmentation:  # Not ahead of its epoch, since a callback may change the function in between.
            packs = packs_of(reader, [epoch])
        packs = packs or packs_of(reader, count(epoch))
        for inputs, targets, weights, _ in islice(packs, reads.steps_per_epoch):
            for name, table in class_weights.items():
                weights = weights * table[targets[name].reshape(-1).astype(int)]
            yield tuple(tf.nest.flatten(as_fit_takes_it(inputs, targets, weights)))
        begun[epoch + 1] = reader, packs

    def as_fit_takes_it(inputs: dict, targets: dict, weights: Any) -> tuple[Any, ...]:
        plain = [next(iter(part.values())) if len(part) == 1 else part for part in (inputs, targets) if part]
        return (*plain, weights) if heads and (class_weights or data.train.weights) else tuple(plain)

    element = as_fit_takes_it(*batch_spec(loader.format)[:3])
    packs = read_ahead(generate, tf.nest.flatten(element), lambda *parts: tf.nest.pack_sequence_as(element, parts))
    batches = packs.rebatch(batch_size, batching.drop_remainder)
    return batches.apply(tf.data.experimental.assert_cardinality(batching.steps_per_epoch))
