"""The mean and variance of a stream of values, in flat memory."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from typing import NamedTuple

import numpy as np

from tapetrain.base.hardware import host_cores
from tapetrain.base.inputs import InputStatistics

MOST_CHECKING_THREADS = 6  # Each holds some chunks, and more would queue for Python's lock.
_CHUNK_VALUES, _TASK_VALUES = 2**17, 2**20
_FEWEST_ROWS = 32  # Merging a chunk into the totals costs as much as summing some rows.
_WIDE = 256


class Summary(NamedTuple):
    """Some values of each feature: their number, their mean, and the sum of their squared distances from it."""

    size: int
    mean: np.ndarray
    squares: np.ndarray

    def merged(self, other: "Summary") -> "Summary":
        """Summarise the values of both (Chan et al., 1979). Raw sums of squares would lose digits to a large mean."""
        size = self.size + other.size
        shift = other.mean - self.mean
        added = other.squares + shift**2 * (self.size * other.size / max(size, 1))
        return Summary(size, self.mean + shift * (other.size / max(size, 1)), self.squares + added)

    def statistics(self) -> InputStatistics:
        variance = self.squares / max(self.size, 1)
        return InputStatistics(mean=self.mean.tolist(), variance=variance.tolist(), count=self.size)


class Moments:
    """Each feature's mean and variance. Values are summed in fixed chunks, so read sizes never change the result."""

    def __init__(self, features: int) -> None:
        self.features = features
        self._width = features * max(_WIDE // features, 1)  # NumPy sums wide rows much faster than narrow ones.
        self._chunk_values = max(_CHUNK_VALUES // self._width, _FEWEST_ROWS) * self._width
        self._buffer = np.empty(max(_TASK_VALUES // self._chunk_values, 1) * self._chunk_values, np.float32)
        self._filled = 0
        self._total = Summary(0, np.zeros(features), np.zeros(features))
        self._threads = min(host_cores(), MOST_CHECKING_THREADS)
        self._pool, self._coming = ThreadPoolExecutor(self._threads), deque[Future[list[Summary]]]()

    def add(self, values: np.ndarray) -> None:
        flat = values.reshape(-1)
        while len(flat):
            room = self._buffer[self._filled :][: len(flat)]
            room[:] = flat[: len(room)]
            flat = flat[len(room) :]
            self._filled += len(room)
            if self._filled == len(self._buffer):
                self._coming.append(self._pool.submit(self._of_chunks, self._buffer))
                self._buffer, self._filled = np.empty_like(self._buffer), 0
                if len(self._coming) > self._threads:
                    self._merge(self._coming.popleft().result())

    def result(self) -> InputStatistics:
        while self._coming:
            self._merge(self._coming.popleft().result())
        whole, rest = np.split(self._buffer[: self._filled], [self._filled - self._filled % self._chunk_values])
        self._merge(self._of_chunks(whole))
        if len(rest):
            self._merge(self._summaries(rest.reshape(1, -1, self.features).astype(np.float64)))
        self._filled = 0
        return self._total.statistics()

    def _merge(self, summaries: list[Summary]) -> None:
        self._total = reduce(Summary.merged, summaries, self._total)

    def _of_chunks(self, values: np.ndarray) -> list[Summary]:
        return self._summaries(values.reshape(-1, self._chunk_values // self._width, self._width))

    def _summaries(self, chunks: np.ndarray) -> list[Summary]:
        """Sum several chunks in each operation. After short ones, threads would queue for Python's lock."""
        count, rows, width = chunks.shape
        by_feature, size = (count, width // self.features, self.features), rows * width // self.features
        # Around one of the chunk's own values, float32 sums lose nothing to a large offset.
        origins = chunks[:, 0, : self.features]
        with np.errstate(over="ignore", invalid="ignore"):
            offsets = chunks - np.tile(origins, width // self.features)[:, None]
            sums = np.einsum("cij->cj", offsets).reshape(by_feature).sum(axis=1, dtype=np.float64)
            squares = np.einsum("cij,cij->cj", offsets, offsets).reshape(by_feature).sum(axis=1, dtype=np.float64)
        if chunks.dtype == np.float32 and not np.isfinite(squares).all():
            return self._summaries(chunks.astype(np.float64))
        means, squares = origins + sums / size, np.maximum(squares - sums**2 / size, 0)
        return [Summary(size, *of_chunk) for of_chunk in zip(means, squares, strict=True)]
