"""A column whose examples are windows of a series. They are cut while reading."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tapetrain.formats import members
from tapetrain.formats.columns import Column, Share, Staged, StoredColumn, consecutive
from tapetrain.formats.pieces import take_from
from tapetrain.formats.scanned import Scanned


@dataclass(frozen=True, eq=False)
class Runs:
    """Where the windows start. Run i has counts[i] of them, from the place firsts[i] on, one every `stride` places."""

    firsts: np.ndarray
    counts: np.ndarray
    stride: int
    order: np.ndarray | None = None  # The row at each place. With None, a place is a row, and no run leaves its file.

    @cached_property
    def borders(self) -> np.ndarray:
        """The number of each run's first window, and then the number of windows."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    def places(self, windows: np.ndarray) -> np.ndarray:
        run = np.searchsorted(self.borders, windows, side="right") - 1
        return self.firsts[run] + (windows - self.borders[run]) * self.stride

    def count_before(self, places: np.ndarray) -> np.ndarray:
        """How many windows start before each of these places, which no run crosses."""
        return self.borders[np.searchsorted(self.firsts, places)]


class WindowedColumn(Column):
    """An example is `length` consecutive rows, from `offset` rows after its window's start.

    With no length it is one row, and has no axis for them.
    """

    def __init__(self, series: StoredColumn, runs: Runs, offset: int, length: int | None) -> None:
        self._series, self.runs, self._offset, self._length = series, runs, offset, length
        self.key, self.origin, self.dtype = series.key, series.origin, series.dtype
        self.shape = self.largest = (length, *series.largest) if length else series.largest

    def __len__(self) -> int:
        return int(self.runs.borders[-1])

    @property
    def stored(self) -> StoredColumn:
        return self._series

    def on(self, runs: Runs) -> Column:
        """Other windows of the same series."""
        return WindowedColumn(self._series, runs, self._offset, self._length)

    def staged(self, staged: Staged) -> Column:
        return WindowedColumn(staged.get(self._series, self._series), self.runs, self._offset, self._length)

    @property
    def nbytes(self) -> int:
        here = self.runs.counts[self.is_here(self.runs.borders[:-1])]
        return int(here.sum()) * math.prod(self.largest) * self.dtype.itemsize

    def take(
        self, rows: np.ndarray, fill: object = 0, dtype: np.dtype | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        if self.runs.order is None:
            return self._series.take_runs(self._rows(rows), self._length, fill, dtype, out)
        steps = self._rows(rows[:, None], np.arange(self._length or 1))
        return self._series.take(steps.reshape(-1), fill, dtype).reshape(len(rows), *self.largest)

    def scan_share(self, share: Share) -> Iterator[tuple[int, np.ndarray]]:
        if self.runs.order is not None:
            yield from self._scan_in_order_of_time(share)
            return
        length, series = self._length or 1, self._series
        borders = self.runs.count_before(series.starts).tolist()
        for piece, first_row, start, stop in zip(series.pieces, series.starts, borders, borders[1:], strict=False):
            own = share.rows_of(start, stop - start, len(self), divisible=series.in_memory)
            if not (own and piece.is_here):
                continue
            low, high = self._rows(start + np.array([own[0], own[-1]])) - first_row
            needed = range(low, high + length) if piece.copied else range(piece.rows)
            rows = Scanned(piece.scan_rows(needed) if piece.copied else piece.scan(), needed)
            for windows in self._chunks(start + own.start, start + own.stop):
                firsts = self._rows(windows) - first_row
                span = rows.take(np.arange(firsts[0], firsts[-1] + length))
                yield int(windows[0]), take_from(span, firsts - firsts[0], self._length)
            rows.finish()

    def _scan_in_order_of_time(self, share: Share) -> Iterator[tuple[int, np.ndarray]]:
        """Scan windows whose rows were not saved in order. It reads at random, so it is slow until it is staged."""
        if not self._series.in_memory:
            deque(self._series.scan_share(share), maxlen=0)  # Read to the end, for the checksums.
        own = share.rows_of(0, len(self), len(self), divisible=True)
        for windows in self._chunks(own.start, own.stop):
            for run in consecutive(windows[self.is_here(windows)]):
                yield int(run[0]), self.take(run)

    def _chunks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        rows = max(self._length or 1, self.runs.stride)
        step = max(members.CHUNK_BYTES // (self._series.pieces[0].row_bytes * rows), 1)
        return (np.arange(low, min(low + step, stop)) for low in range(start, stop, step))

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        return np.tile(np.array(self.largest, np.int64), (len(rows), 1))

    def is_here(self, rows: np.ndarray) -> np.ndarray:
        return self._series.is_here(self._rows(rows))

    def locate(self, row: int, step: int = 0) -> str:
        return self._series.locate(int(self._rows(np.array(row), step if self._length else 0)))

    def origin_by_shape(self) -> dict[tuple[int, ...], str]:
        return {self.largest: self.origin}

    def _rows(self, windows: np.ndarray, steps: np.ndarray | int = 0) -> np.ndarray:
        places = self.runs.places(windows) + self._offset + steps
        return places if self.runs.order is None else self.runs.order[places]
