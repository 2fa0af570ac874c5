"""The mean and variance of a stream of values, in flat memory."""

from typing import NamedTuple

import numpy as np

from tapetrain.base.inputs import InputStatistics

_CHUNK_VALUES = 2**17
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
        self._fold = max(_WIDE // features, 1)  # NumPy sums wide rows much faster than narrow ones.
        width = features * self._fold
        self._buffer = np.empty(max(_CHUNK_VALUES // width, _FEWEST_ROWS) * width, np.float32)
        self._filled = 0
        self._total = Summary(0, np.zeros(features), np.zeros(features))

    def add(self, values: np.ndarray) -> None:
        flat = values.reshape(-1)
        while len(flat):
            room = self._buffer[self._filled :][: len(flat)]
            room[:] = flat[: len(room)]
            flat = flat[len(room) :]
            self._filled += len(room)
            if self._filled == len(self._buffer):
                self._merge(self._buffer.reshape(-1, self._fold * self.features))

    def result(self) -> InputStatistics:
        if self._filled:
            self._merge(self._buffer[: self._filled].reshape(-1, self.features).astype(np.float64))
        return self._total.statistics()

    def _merge(self, rows: np.ndarray) -> None:
        # Around one of the chunk's own values, float32 sums lose nothing to a large offset.
        origin = rows[0, : self.features].copy()
        with np.errstate(over="ignore", invalid="ignore"):
            offsets = rows - np.tile(origin, rows.shape[1] // self.features)
            sums = np.einsum("ij->j", offsets).reshape(-1, self.features).sum(axis=0, dtype=np.float64)
            squares = np.einsum("ij,ij->j", offsets, offsets).reshape(-1, self.features).sum(axis=0, dtype=np.float64)
        if rows.dtype == np.float32 and not np.isfinite(squares).all():
            return self._merge(rows.astype(np.float64))
        count = rows.size // self.features
        chunk = Summary(count, origin + sums / count, np.maximum(squares - sums**2 / count, 0))
        self._total = self._total.merged(chunk)
        self._filled = 0
