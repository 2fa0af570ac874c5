"""Read examples a whole buffer at a time, in the order of the data. The next buffer is read in the background."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from tapetrain.data.batching import Batching
from tapetrain.data.examples import Examples
from tapetrain.data.order import Order
from tapetrain.formats.columns import Column
from tapetrain.formats.held import Held, read_groups

Buffer = dict[Column, Held]
Number = tuple[int, int]  # An epoch, and one of its buffers.
_MOST_HELD = 2


def needs_buffers(examples: Examples, order: Order) -> bool:
    in_blocks = order.shuffle == "blocks" or (order.shuffle == "false" and examples.slow)
    return in_blocks and order.block > 1 and not examples.in_memory


class Buffers:
    """With replicated data, they hold only the examples of these `replicas`."""

    def __init__(self, examples: Examples, order: Order, batching: Batching, replicas: range) -> None:
        self._examples, self._order, self._batching, self._replicas = examples, order, batching, replicas
        self._held: dict[Number, Future[Buffer]] = {}
        self._background = ThreadPoolExecutor(1)

    def holding(self, epoch: int, positions: np.ndarray) -> Examples:
        """Give the examples with those at these positions in memory."""
        first, last = self._order.buffer_of(np.array([positions.min(), positions.max()])).tolist()
        # Another pass or another replica may go back to the start of the batch.
        reach = min(self._batching.batch_size, self._order.buffer_rows // 2)
        oldest = (epoch, int(self._order.buffer_of(np.maximum(positions.min() - reach, 0))))
        self._held = {number: it for number, it in self._held.items() if oldest <= number}
        buffers = [self._buffer((epoch, number)) for number in range(first, last + 1)]
        if len(self._held) < _MOST_HELD:
            self._start((epoch, last + 1) if last + 1 < self._order.buffers else (epoch + 1, 0))
        return replace(self._examples, held=buffers[0] if len(buffers) == 1 else _joined(buffers))

    def _buffer(self, number: Number) -> Buffer:
        if number not in self._held and len(self._held) == _MOST_HELD:
            del self._held[min(self._held)]
        return self._start(number).result()

    def _start(self, number: Number) -> Future[Buffer]:
        if number not in self._held:
            self._held[number] = self._background.submit(_read, self._examples, self._rows(*number))
        return self._held[number]

    def _rows(self, epoch: int, buffer: int) -> np.ndarray:
        if self._batching.shards or len(self._replicas) == self._batching.replicas:
            return self._examples.rows(self._order.buffer_examples(epoch, buffer))
        positions = np.arange(*self._order.buffer_bounds(buffer))
        own = positions[self._batching.is_for(self._replicas, positions)]
        return self._examples.rows(np.sort(self._order.examples(epoch, own)))


def _read(examples: Examples, rows: np.ndarray) -> Buffer:
    as_saved = [*examples.labels.values(), examples.weights]
    return {
        column: Held(read_groups(column, rows, column.dtype if column in as_saved else column.fed_dtype))
        for column in examples.columns
        if not column.stored.in_memory
    }


def _joined(buffers: list[Buffer]) -> Buffer:
    return {column: Held([group for it in buffers for group in it[column].groups]) for column in buffers[0]}
