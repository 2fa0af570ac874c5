"""The loader: which examples make up each micro-batch of an epoch. Training, `dataset` and `predict` all use it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapetrain.base.hardware import host_cores
from tapetrain.data.examples import Examples
from tapetrain.data.order import Order, derive
from tapetrain.data.streaming.augmentation import Augmentation
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.batching import Batching, cut
from tapetrain.data.streaming.buffers import Buffers, needs_buffers
from tapetrain.data.streaming.reader import Reader

_MOST_GROUPED = 8192  # Examples that are sorted by shape at once.
_SAMPLED_MICRO_BATCHES, _SHARE_OF_USUAL_LENGTH = 200, 0.98


class MicroBatch(NamedTuple):
    positions: range | tuple[int, ...]  # In the epoch; with shards, in this host's part of it.
    shapes: tuple[int, ...] = ()  # Where sizes vary: the shapes of its arrays, end to end.
    length: int = 0  # Where examples are padded: that of the longest.


@dataclass(frozen=True)
class Loader:
    examples: Examples
    format: BatchFormat
    order: Order
    batching: Batching
    augmentation: Augmentation | None = None
    cores: int = field(default_factory=host_cores)  # For reading.

    @cached_property
    def splits_by_shape(self) -> bool:
        return self.examples.ragged and self.format.padding is None

    @property
    def splits_batches(self) -> bool:
        return self.splits_by_shape or self.batching.splits

    @property
    def only_size(self) -> int | None:
        """The size of every micro-batch, or None if they differ."""
        batching = self.batching
        alike = batching.even and not batching.short_batch and not self.splits_by_shape
        return batching.largest_micro_batch if alike else None

    @property
    def cure_for_waiting(self) -> str | None:
        """What to tell a user whose steps wait for these examples."""
        cures = [f"Make the augment function {self.augmentation.name} faster"] if self.augmentation else []
        if self.examples.in_memory:
            return cures[0] if cures else None
        if self.order.shuffle == "rows":
            cures.append("shuffle=blocks makes few, large reads")
        elif self.examples.slow:
            cures.append("A local file that np.savez wrote is read faster than one in S3 or a deflated one")
        else:
            cures.append("A local SSD is faster")
        return ". ".join(cures)

    def with_halves_as_stored(self) -> "Loader":
        """Leave float16 inputs as they are, for a graph that casts them. An `augment` function needs float32."""
        halves = [name for name, column in self.examples.inputs.items() if column.dtype == np.float16]
        if self.augmentation or self.format.padding is not None:
            return self
        return replace(self, format=replace(self.format, halves=tuple(halves)))

    def padded_length(self, for_all: bool) -> int | None:
        """One length to pad all micro-batches to, or all but the longest few. None unless examples are padded."""
        examples = self.examples
        if not examples.ragged or self.splits_by_shape:
            return None
        if for_all:
            return self.format.length_of({name: column.largest for name, column in examples.inputs.items()})
        positions = np.arange(_SAMPLED_MICRO_BATCHES * self.batching.largest_micro_batch) % len(examples)
        rows = examples.rows(Order(len(examples), "rows").examples(0, positions))
        lengths = [self._longest(some) for some in np.split(rows, _SAMPLED_MICRO_BATCHES)]
        return int(np.quantile(lengths, _SHARE_OF_USUAL_LENGTH, method="higher"))

    def for_evaluation(self, examples: Examples, drop_remainder: bool = False) -> "Loader":
        """Make a loader for evaluation. It keeps the batch size, as `fit` does: a loss may compare examples."""
        batch_size, most = min(self.batching.batch_size, len(examples)), self.batching.largest_micro_batch
        replicas, shards = self.batching.replicas, examples.shard_sizes
        batching = Batching(len(examples), batch_size, most, replicas, shards=shards, drop_remainder=drop_remainder)
        return Loader(examples, self.format.of(examples), Order(len(examples)), batching, cores=self.cores)

    def reader(self, replicas: range = range(1)) -> Reader:
        """Make a reader for the micro-batches of these replicas, which are on this host."""
        examples, order = self._on_this_host
        buffers = Buffers(examples, order, self.batching, replicas) if needs_buffers(examples, order) else None
        return Reader(self.format, examples, order, self.cores, buffers, self.augmentation)

    def readers(self, replicas: range) -> list[Reader]:
        """Make a reader for each replica. They share buffers, unless a batch is so large that they read far apart."""
        if self.batching.batch_size < self.order.buffer_rows // 2:
            return [self.reader(replicas)] * len(replicas)
        return [self.reader(range(replica, replica + 1)) for replica in replicas]

    @cached_property
    def _on_this_host(self) -> tuple[Examples, Order]:
        examples, order = self.examples, self.order
        if self.batching.shards and examples.shards:
            host = examples.shards.host
            order = replace(order, count=examples.shard_sizes[host], seed=derive(order.seed, host))
            examples = examples.on_this_host()
        return examples, order

    def micro_batches(self, epoch: int, step: int, replica: int = 0) -> Iterator[MicroBatch]:
        _, own = self.batching.part_of(step, replica)
        most = self.batching.micro_batch_size
        if self.splits_by_shape:
            for positions in cut(own, _MOST_GROUPED):
                yield from self._by_shape(epoch, positions)
        elif self.examples.ragged:
            for positions in cut(own, most):
                rows = self.rows(epoch, np.arange(positions.start, positions.stop))
                yield MicroBatch(positions, tuple(self.examples.shapes(rows).max(axis=0).tolist()), self._longest(rows))
        else:
            yield from [MicroBatch(own)] if 0 < len(own) <= most else map(MicroBatch, cut(own, most))

    def _by_shape(self, epoch: int, positions: range) -> Iterator[MicroBatch]:
        groups: dict[tuple[int, ...], list[int]] = {}
        rows = self.rows(epoch, np.arange(positions.start, positions.stop))
        for position, shapes in zip(positions, self.examples.shapes(rows).tolist(), strict=True):
            groups.setdefault(tuple(shapes), []).append(position)
        for shapes, group in groups.items():
            for places in cut(range(len(group)), self.batching.micro_batch_size):
                yield MicroBatch(tuple(group[places.start : places.stop]), shapes)

    def rows(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        examples, order = self._on_this_host
        return examples.rows(order.examples(epoch, positions))

    def _longest(self, rows: np.ndarray) -> int:
        inputs = self.examples.inputs
        return self.format.length_of({name: inputs[name].shapes(rows).max(axis=0).tolist() for name in inputs})
