"""The loader: which examples make up each micro-batch of an epoch. Training, `dataset` and `predict` all use it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapetrain.data.batching import Batching, cut
from tapetrain.data.examples import Examples
from tapetrain.data.order import Order
from tapetrain.data.readers import BatchFormat, Reader

_MOST_GROUPED = 8192  # Examples that are sorted by shape at once.


class MicroBatch(NamedTuple):
    positions: range | tuple[int, ...]  # In the epoch.
    shapes: tuple[int, ...] = ()  # Where sizes vary: those of its arrays, end to end.


@dataclass(frozen=True)
class Loader:
    examples: Examples
    format: BatchFormat
    order: Order
    batching: Batching

    @cached_property
    def splits_by_shape(self) -> bool:
        return self.examples.ragged and self.format.padding is None

    @property
    def splits_batches(self) -> bool:
        return self.splits_by_shape or self.batching.largest_micro_batch < self.batching.batch_size

    @property
    def only_size(self) -> int | None:
        """That of every micro-batch, if they all have the same."""
        batching = self.batching
        alike = batching.even and batching.examples % batching.batch_size == 0 and not self.splits_by_shape
        return batching.largest_micro_batch if alike else None

    def for_evaluation(self, examples: Examples) -> "Loader":
        """In batches of the training's size, as under `fit`: a loss or a metric may compare a batch's examples."""
        batch_size = min(self.batching.batch_size, len(examples))
        batching = Batching(len(examples), batch_size, self.batching.largest_micro_batch, self.batching.replicas)
        return Loader(examples, self.format.of(examples), Order(len(examples)), batching)

    def reader(self) -> Reader:
        return Reader(self.format, self.examples, self.order)

    def readers(self, replicas: range) -> list[Reader]:
        """One for each of this host's replicas."""
        return [self.reader()] * len(replicas)

    def micro_batches(self, epoch: int, step: int, replica: int = 0) -> Iterator[MicroBatch]:
        _, own = self.batching.part_of(step, replica)
        most = self.batching.micro_batch_size
        if self.splits_by_shape:
            for positions in cut(own, _MOST_GROUPED):
                yield from self._by_shape(epoch, positions)
        elif self.examples.ragged:
            for positions in cut(own, most):
                yield MicroBatch(positions, tuple(self._shapes(epoch, positions).max(axis=0).tolist()))
        else:
            yield from [MicroBatch(own)] if 0 < len(own) <= most else map(MicroBatch, cut(own, most))

    def _by_shape(self, epoch: int, positions: range) -> Iterator[MicroBatch]:
        groups: dict[tuple[int, ...], list[int]] = {}
        for position, shapes in zip(positions, self._shapes(epoch, positions).tolist(), strict=True):
            groups.setdefault(tuple(shapes), []).append(position)
        for shapes, group in groups.items():
            for places in cut(range(len(group)), self.batching.micro_batch_size):
                yield MicroBatch(tuple(group[places.start : places.stop]), shapes)

    def _shapes(self, epoch: int, positions: range) -> np.ndarray:
        rows = self.examples.rows(self.order.examples(epoch, np.arange(positions.start, positions.stop)))
        return np.hstack([column.shapes(rows) for column in self.examples.columns])
