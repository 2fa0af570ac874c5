"""A column of which some rows are copied into scratch space, because its own storage is slow."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from tapetrain.formats.columns import Column, StoredColumn
from tapetrain.formats.members import StoredRows
from tapetrain.storage.scratch import ScratchFile


class CopiedColumn(StoredColumn):
    """Only the copied rows can be taken. `place_of` gives each one's place among them, of `count` in all."""

    def __init__(
        self, column: Column, parts: Iterable[np.ndarray], place_of: Callable[[np.ndarray], np.ndarray], count: int
    ) -> None:
        """Each of `parts` lists rows whose places follow one another."""
        super().__init__(column.key, column.stored.pieces)
        self._place_of = place_of
        self._row_bytes = math.prod(self.largest) * self.dtype.itemsize
        scratch = ScratchFile(count * self._row_bytes)
        for rows in parts:
            scratch.write(int(place_of(rows[:1])[0]) * self._row_bytes, column.take(rows).tobytes())
        self._copy = StoredRows(scratch, 0)

    @property
    def slow(self) -> bool:
        return False

    def take(
        self, rows: np.ndarray, fill: object = 0, dtype: np.dtype | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        values = np.empty((len(rows), *self.largest), self.dtype)
        self._copy.read(self._place_of(rows), self._row_bytes, values)
        return values.astype(dtype or self.dtype, copy=False)
