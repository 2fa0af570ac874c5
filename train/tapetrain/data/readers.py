"""Read the examples at given positions of an epoch, as the arrays that a model and its loss take."""

from bisect import bisect_right
from dataclasses import dataclass, field, replace

import numpy as np

from tapetrain.base.heads import Head
from tapetrain.base.inputs import Batch, Input, Shape, map_batches
from tapetrain.data.checking import check_finite
from tapetrain.data.examples import Examples
from tapetrain.data.order import Order
from tapetrain.formats.columns import Column


@dataclass(frozen=True)
class BatchFormat:
    inputs: dict[str, Input]
    heads: dict[str, Head]
    padding: float | None = None  # None keeps examples of different sizes in different micro-batches.
    saved_labels: dict[str, Input] = field(default_factory=dict)  # Those that are also wanted as they were saved.
    weights_shape: Shape = ()  # Of one example's.

    @property
    def scored_heads(self) -> dict[str, Head]:
        return {name: head for name, head in self.heads.items() if head.task != "other"}

    def of(self, examples: Examples) -> "BatchFormat":
        """Each split may have weights of its own shape, or none."""
        shape = examples.weights.shape if examples.weights else ()
        return replace(self, weights_shape=shape[:-1] if shape[-1:] == (1,) else shape)

    def input_dtype(self, name: str) -> np.dtype:
        described = self.inputs[name]
        return np.dtype("float32" if self.padding and None in described.shape else described.dtype)

    def read(self, examples: Examples, rows: np.ndarray) -> Batch[np.ndarray]:
        weights = examples.weights.take(rows) if examples.weights else np.ones(len(rows))
        labels = {name: _labels(examples.labels[name], rows) for name in self.heads}
        return Batch(
            {name: it.take(rows, self.padding or 0, self.input_dtype(name)) for name, it in examples.inputs.items()},
            {name: head.encode(labels[name]) for name, head in self.scored_heads.items()},
            weights.astype(np.float32, copy=False).reshape(weights.shape[: 1 + len(self.weights_shape)]),
            {name: self.heads[name].as_saved(labels[name], like) for name, like in self.saved_labels.items()},
        )

    def sample(self, examples: Examples, count: int | None = None) -> Batch[np.ndarray]:
        """The first few examples that have one shape, unpadded, as a request would hold them."""
        rows = examples.rows(np.arange(min(count or _most_in_a_sample(examples, 8), len(examples))))
        return replace(self, padding=None).read(examples, _of_one_shape(examples, rows))

    def varied_sample(self, examples: Examples, most: int = 12) -> Batch[np.ndarray]:
        """A few examples with labels and weights as different as the data has, for trials of the loss."""
        rows = examples.rows(
            np.linspace(0, len(examples) - 1, _most_in_a_sample(examples, 1024, 2**26), dtype=np.int64)
        )
        rows, count = _of_one_shape(examples, np.unique(rows)), max(_most_in_a_sample(examples, most), min(most, 4))
        sums = np.zeros(len(rows))
        for column in (*examples.labels.values(), *([examples.weights] if examples.weights else ())):
            values = column.take(rows).reshape(len(rows), -1)
            numbers = (
                np.unique(values, return_inverse=True)[1].reshape(values.shape) if values.dtype.kind in "SU" else values
            )
            sums += numbers @ np.linspace(1, 2, values.shape[1])
        distinct = rows[np.unique(sums, return_index=True)[1]]
        chosen = distinct[np.linspace(0, len(distinct) - 1, min(count, len(distinct)), dtype=np.int64)]
        chosen = np.resize(np.concatenate([chosen, np.setdiff1d(rows, chosen)]), count)
        return replace(self, padding=None).read(examples, chosen)


def _most_in_a_sample(examples: Examples, most: int, most_bytes: int = 2**22) -> int:
    return min(most, max(most_bytes // examples.example_bytes, 1))


def _of_one_shape(examples: Examples, rows: np.ndarray) -> np.ndarray:
    shapes = np.hstack([column.shapes(rows) for column in examples.columns])
    return rows[(shapes == shapes[0]).all(axis=1)]


def _labels(column: Column, rows: np.ndarray) -> np.ndarray:
    """Padding repeats a real label; the model's mask leaves it out."""
    return column.take(rows, column.take(rows[:1]).flat[0] if column.ragged else 0)


class Reader:
    """With shuffle=blocks it reads a whole shuffle buffer, in the order of the data, and serves from memory."""

    def __init__(self, format: BatchFormat, examples: Examples, order: Order) -> None:
        self.format, self.examples, self.order = format, examples, order
        self._buffered = order.shuffle == "blocks" and order.block > 1 and not (examples.ragged or examples.in_memory)
        self._buffer_number, self._indices = (-1, -1), np.empty(0)
        self._buffer: Batch | None = None

    def read(self, epoch: int, positions: np.ndarray) -> Batch[np.ndarray]:
        indices = self.order.examples(epoch, positions)
        if not self._buffered:
            return self.format.read(self.examples, self.examples.rows(indices))
        buffers = self.order.buffer_of(positions)
        parts = [
            self._from_buffer((epoch, number), indices[buffers == number]) for number in np.unique(buffers).tolist()
        ]
        if len(parts) == 1:
            return parts[0]
        back = np.argsort(np.argsort(buffers, kind="stable"))
        return map_batches(lambda *arrays: np.concatenate(arrays)[back], *parts)

    def _from_buffer(self, number: tuple[int, int], indices: np.ndarray) -> Batch[np.ndarray]:
        if self._buffer is None or self._buffer_number != number:
            self._buffer = None  # Free the last one first.
            self._buffer_number, self._indices = number, self.order.buffer_examples(*number)
            self._buffer = self.format.read(self.examples, self.examples.rows(self._indices))
        places = np.searchsorted(self._indices, indices)
        return map_batches(lambda array: array.take(places, axis=0), self._buffer)


class ScannedColumn:
    """Takes each row of a column once, in about their order. It needs no scratch copy, and verifies checksums."""

    def __init__(self, column: Column, scratch_dir: str | None, finite: bool) -> None:
        self._column, self._finite = column, finite
        self._scan = column.scan(scratch_dir)
        self._chunks: list[np.ndarray] = []
        self._starts = [0]  # The first row of each chunk, and of the next one.

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The rows are in rising order and of one shape. No later call asks for one before the first of them."""
        passed = bisect_right(self._starts, rows[0]) - 1
        del self._chunks[:passed], self._starts[:passed]
        while self._starts[-1] <= rows[-1]:
            self._chunks.append(chunk := next(self._scan))
            if self._finite:
                check_finite(self._column, self._starts[-1], chunk)
            self._starts.append(self._starts[-1] + len(chunk))
        if self._starts[-1] == len(self._column):
            next(self._scan, None)  # A checksum is compared only after the last chunk.
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        return np.concatenate([self._chunks[it][rows[owners == it] - self._starts[it]] for it in np.unique(owners)])
