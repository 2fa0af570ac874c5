"""A column of which some rows are copied into scratch space, because its own storage is slow."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tapetrain.formats.columns import Column, Share, StoredColumn
from tapetrain.formats.members import StoredRows
from tapetrain.storage.scratch import ScratchFile


class CopiedColumn(Column):
    """Only the copied rows can be taken. `place_of` gives each one's place among them, of `count` in all."""

    def __init__(
        self,
        column: Column,
        parts: Iterable[np.ndarray],
        place_of: Callable[[np.ndarray], np.ndarray],
        count: int,
    ) -> None:
        """Each of `parts` lists rows whose places follow one another."""
        self._column, self._place_of = column, place_of
        self.key, self.origin, self.dtype = column.key, column.origin, column.dtype
        self.shape, self.largest = column.shape, column.largest
        self._row_bytes = math.prod(self.largest) * self.dtype.itemsize
        scratch = ScratchFile(count * self._row_bytes)
        for rows in parts:
            scratch.write(int(place_of(rows[:1])[0]) * self._row_bytes, column.take(rows).tobytes())
        self._copy = StoredRows(scratch, 0)

    def __len__(self) -> int:
        return len(self._column)

    @property
    def stored(self) -> StoredColumn:
        return self._column.stored

    @property
    def slow(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        return self._column.nbytes

    def take(
        self, rows: np.ndarray, fill: object = 0, dtype: np.dtype | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        values = np.empty((len(rows), *self.largest), self.dtype)
        self._copy.read(self._place_of(rows), self._row_bytes, values)
        return values.astype(dtype or self.dtype, copy=False)

    def scan_share(self, share: Share) -> Iterator[tuple[int, np.ndarray]]:
        return self._column.scan_share(share)

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        return self._column.shapes(rows)

    def is_here(self, rows: np.ndarray) -> np.ndarray:
        return self._column.is_here(rows)

    def locate(self, row: int, step: int = 0) -> str:
        return self._column.locate(row, step)

    def origin_by_shape(self) -> dict[tuple[int, ...], str]:
        return self._column.origin_by_shape()
