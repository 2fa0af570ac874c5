"""Read the examples at given positions of an epoch, on several threads. Their number changes no value."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import numpy as np

from tapetrain.base.inputs import Batch, map_batches
from tapetrain.base.recycling import Recycler
from tapetrain.data.examples import Examples
from tapetrain.data.order import Order
from tapetrain.data.streaming.augmentation import Augmentation
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.buffers import Buffers

T = TypeVar("T")
MOST_THREADS = 16  # They fill the memory's bandwidth.
# Threads gain only while Python's lock is released, and that lasts for one copy or one system call.
LEAST_BYTES_PER_THREAD = 2**19
LEAST_AUGMENTED_BYTES = 2**16  # Of an example. NumPy keeps the lock in short operations.
ROW_BYTES_PER_THREAD = 2**15  # Where each example is a system call. After shorter ones, threads queue for the lock.
_POSITIONS_PER_THREAD = 2**14


class Reader:
    """Gives examples as the arrays that a model and its loss take. Each thread fills its own rows of one array."""

    def __init__(
        self,
        format: BatchFormat,
        examples: Examples,
        order: Order,
        cores: int,
        buffers: Buffers | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.format, self.examples, self.order, self.buffers = format, examples, order, buffers
        self._augmentation, self._recycler = augmentation, Recycler()
        self._cores = min(cores, MOST_THREADS)
        self._threads = min(self._cores, self._threads_that_gain())
        self._pool = ThreadPoolExecutor(self._cores, "read")

    def read(self, epoch: int, positions: np.ndarray) -> Batch[np.ndarray]:
        examples, rows = self._rows(epoch, positions)
        inputs = {}
        for name, column in examples.inputs.items():
            shape = column.shapes(rows).max(axis=0).tolist() if column.ragged else column.largest
            inputs[name] = self._recycler.empty((len(rows), *shape), self.format.input_dtype(name))

        def read_part(part: slice) -> Batch[np.ndarray]:
            taken = self.format.take(examples, rows[part], {name: array[part] for name, array in inputs.items()})
            if self._augmentation:
                return self._augmentation.encoded(self.format, taken, examples, rows[part], epoch)._replace(inputs={})
            return self.format.encode(taken)._replace(inputs={})

        threads = min(self._threads, len(rows) * examples.example_bytes // LEAST_BYTES_PER_THREAD)
        parts = self._in_parts(read_part, len(rows), threads)
        return map_batches(_joined, *parts)._replace(inputs=inputs)

    def _rows(self, epoch: int, positions: np.ndarray) -> tuple[Examples, np.ndarray]:
        if self.buffers:
            return self.buffers.holding(epoch, positions)

        def rows_at(part: slice) -> np.ndarray:
            return self.examples.rows(self.order.examples(epoch, positions[part]))

        threads = min(self._cores, len(positions) // _POSITIONS_PER_THREAD)
        return self.examples, _joined(*self._in_parts(rows_at, len(positions), threads))

    def _in_parts(self, work: Callable[[slice], T], count: int, threads: int) -> list[T]:
        threads = max(min(threads, count), 1)
        first, *others = (slice(*ends) for ends in pairwise(count * part // threads for part in range(threads + 1)))
        coming = [self._pool.submit(work, part) for part in others]
        return [work(first), *(future.result() for future in coming)]

    def _threads_that_gain(self) -> int:
        examples = self.examples
        if self._augmentation and examples.example_bytes < LEAST_AUGMENTED_BYTES:
            return 1
        others = [*examples.labels.values(), *([examples.weights] if examples.weights else ())]
        if self.format.padding is not None and any(column.ragged for column in others):
            return 1  # Each thread would pad its labels to a length of its own.
        if self.buffers or not any(column.in_files for column in examples.stored):
            return MOST_THREADS
        return 1 + examples.example_bytes // ROW_BYTES_PER_THREAD


def _joined(*parts: np.ndarray) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
