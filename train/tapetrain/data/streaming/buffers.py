"""Read examples a whole buffer at a time, in the order of the data. The next buffer is read in the background."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tapetrain.base.recycling import Recycler
from tapetrain.data.examples import Examples
from tapetrain.data.order import Order
from tapetrain.data.streaming.batching import Batching
from tapetrain.formats.columns import Column
from tapetrain.formats.held import Held, read_groups

Number = tuple[int, int]  # An epoch, and one of its buffers.
_MOST_HELD = 2


class _Buffer(NamedTuple):
    first: int  # The position in the epoch that it starts at.
    rows: np.ndarray  # The row of the example at each of its positions.
    held: dict[Column, Held]


def needs_buffers(examples: Examples, order: Order) -> bool:
    in_blocks = order.shuffle == "blocks" or (order.shuffle == "false" and examples.slow)
    return in_blocks and order.block > 1 and not examples.in_memory


class Buffers:
    """The shuffle buffers of one reader. With replicated data, they hold only the examples of these `replicas`."""

    def __init__(self, examples: Examples, order: Order, batching: Batching, replicas: range) -> None:
        self._examples, self._order, self._batching, self._replicas = examples, order, batching, replicas
        self._buffers: dict[Number, Future[_Buffer]] = {}
        self._recycler = Recycler()
        self._background = ThreadPoolExecutor(1)

    def holding(self, epoch: int, positions: np.ndarray) -> tuple[Examples, np.ndarray]:
        """Give examples that hold those at these positions in memory, and their rows."""
        low = positions.min()
        # Another pass or another replica may go back to the start of the batch.
        back = max(low - min(self._batching.batch_size, self._order.buffer_rows // 2), 0)
        oldest, first, last = self._order.buffer_of(np.array([back, low, positions.max()])).tolist()
        if last - first >= _MOST_HELD and len(positions) < np.ptp(positions) // 2:
            # Examples of one shape may lie all over a large batch. Their buffers would not fit in memory.
            return self._examples, self._examples.rows(self._order.examples(epoch, positions))
        wanted = [(epoch, number) for number in range(first, last + 1)]
        following = (epoch, last + 1) if last + 1 < self._order.buffers else (epoch + 1, 0)
        beside = (epoch, oldest) if oldest < first and (epoch, oldest) in self._buffers else following
        self._keep_only(wanted if len(wanted) >= _MOST_HELD else [*wanted, beside])
        buffer, *others = (self._buffers[number].result() for number in wanted)
        buffer = _joined([buffer, *others]) if others else buffer
        return replace(self._examples, held=buffer.held), buffer.rows[positions - buffer.first]

    def _keep_only(self, numbers: list[Number]) -> None:
        for number in self._buffers.keys() - set(numbers):
            self._buffers.pop(number).cancel()
        for number in numbers:
            if number not in self._buffers:
                self._buffers[number] = self._background.submit(self._read, *number)

    def _read(self, epoch: int, number: int) -> _Buffer:
        examples, batching = self._examples, self._batching
        positions = np.arange(*self._order.buffer_bounds(number))
        rows = examples.rows(self._order.examples(epoch, positions))
        own = np.sort(rows if batching.shards else rows[batching.is_for(self._replicas, positions)])
        held = {}
        for column in (column for column in examples.columns if not column.stored.in_memory):
            is_input = column not in (*examples.labels.values(), examples.weights)
            dtype = column.fed_dtype if is_input and column.dtype == np.float64 else column.dtype
            out = None if column.ragged else self._recycler.empty((len(own), *column.largest), dtype)
            held[column] = Held(read_groups(column, own, dtype, out))
        return _Buffer(int(positions[0]), rows, held)


def _joined(buffers: list[_Buffer]) -> _Buffer:
    columns = buffers[0].held
    held = {column: Held([group for buffer in buffers for group in buffer.held[column].groups]) for column in columns}
    return _Buffer(buffers[0].first, np.concatenate([buffer.rows for buffer in buffers]), held)
