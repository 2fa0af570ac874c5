"""Read the examples at given positions of an epoch. Reads may run on any number of threads, which changes no value."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import call
from typing import TypeVar

import numpy as np

from tapetrain.base.hardware import host_memory_bytes
from tapetrain.base.inputs import Batch
from tapetrain.base.recycling import Recycler
from tapetrain.data.examples import Examples
from tapetrain.data.order import Order
from tapetrain.data.streaming.augmentation import Augmentation
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.buffers import Buffers
from tapetrain.storage.spans import MOST_THREADS, ahead

T = TypeVar("T")
Read = Callable[[], Batch[np.ndarray]]
# Threads gain only while Python's lock is released, and that lasts for one copy or one system call.
LEAST_BYTES_PER_READ = 2**20
_MEMORY_SHARE_AHEAD = 1 / 32


@dataclass(eq=False)
class Reader:
    """Gives examples as the arrays that a model and its loss take."""

    format: BatchFormat
    examples: Examples
    order: Order
    cores: int
    buffers: Buffers | None
    augmentation: Augmentation | None
    _recycler: Recycler = field(default_factory=Recycler)

    def read(self, epoch: int, positions: np.ndarray) -> Batch[np.ndarray]:
        return self.deferred(epoch, positions)()

    def deferred(self, epoch: int, positions: np.ndarray) -> Read:
        """Return a function that does the read, on any thread. Ask for reads in the order of their positions."""
        if self.buffers:
            return partial(self._read_rows, epoch, *self.buffers.holding(epoch, positions))
        examples = self.examples
        return lambda: self._read_rows(epoch, examples, examples.rows(self.order.examples(epoch, positions)))

    def run_ahead(self, reads: Iterable[Callable[[], T]], examples_per_read: int) -> Iterator[T]:
        """Give the results of deferred reads in order, while as many threads as gain work on the next ones."""
        read_bytes = examples_per_read * self.examples.example_bytes
        fitting = int(_MEMORY_SHARE_AHEAD * host_memory_bytes() // read_bytes)
        threads, gains = min(self.cores, fitting, MOST_THREADS), read_bytes >= LEAST_BYTES_PER_READ
        if self.augmentation:
            gains = self.augmentation.gains_from_readers(self.examples.example_bytes, examples_per_read)
        return ahead(call, reads, threads) if gains and threads > 1 else map(call, reads)

    def _read_rows(self, epoch: int, examples: Examples, rows: np.ndarray) -> Batch[np.ndarray]:
        inputs = {}
        for name, column in examples.inputs.items():
            shape = column.shapes(rows).max(axis=0).tolist() if column.ragged else column.largest
            inputs[name] = self._recycler.empty((len(rows), *shape), self.format.input_dtype(name))
        taken = self.format.take(examples, rows, inputs)
        if self.augmentation:
            return self.augmentation.encoded(self.format, taken, examples, rows, epoch)
        return self.format.encode(taken)
