"""Some of a column's examples, held in memory under their own row numbers."""

from typing import NamedTuple

import numpy as np

from tapetrain.formats.columns import Column, places_by_value, put
from tapetrain.formats.pieces import take_from


class Group(NamedTuple):
    """Examples of one shape."""

    rows: np.ndarray  # In rising order.
    values: np.ndarray


def read_groups(column: Column, rows: np.ndarray, dtype: np.dtype, out: np.ndarray | None = None) -> list[Group]:
    """Read these rows, grouped by shape. If all have one shape, they may be read into `out`."""
    if not len(rows):
        return []
    if not column.ragged:
        return [Group(rows, column.take(rows, 0, dtype, out))]
    shapes = column.shapes(rows)
    padded, kinds = column.take(rows, dtype=dtype), np.unique(shapes, axis=0, return_inverse=True)[1]
    corners: list[tuple] = [(places, *map(slice, shapes[places[0]])) for places in places_by_value(kinds.reshape(-1))]
    return [Group(rows[corner[0]], padded[corner]) for corner in corners]


class Held:
    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        rows = np.concatenate([np.empty(0, np.int64), *(group.rows for group in groups)])
        self._places = np.argsort(rows, kind="stable")  # In the groups, end to end.
        self._rows, self._starts = rows[self._places], np.cumsum([0, *(len(group.rows) for group in groups)])
        self._are_alike = len({group.values.shape[1:] for group in groups}) == 1

    def take(self, rows: np.ndarray, fill: object, dtype: np.dtype | None, out: np.ndarray | None = None) -> np.ndarray:
        """As `Column.take`."""
        dtype = dtype or self.groups[0].values.dtype
        found = np.searchsorted(self._rows, rows)
        assert np.array_equal(self._rows[found], rows), "only rows that are held can be taken"
        if len(self.groups) == 1:
            return take_from(self.groups[0].values, found, None, out).astype(dtype, copy=False)
        places = self._places[found]
        owners = np.searchsorted(self._starts, places, side="right") - 1
        places -= self._starts[owners]
        if out is not None and self._are_alike and (np.diff(owners) >= 0).all():  # From one buffer into the next.
            for wanted in places_by_value(owners):
                part = out[wanted[0] : wanted[-1] + 1]
                part[...] = take_from(self.groups[owners[wanted[0]]].values, places[wanted], None, part)
            return out
        parts = [(wanted, self.groups[owners[wanted[0]]].values[places[wanted]]) for wanted in places_by_value(owners)]
        out = np.full((len(rows), *np.max([values.shape[1:] for _, values in parts], axis=0)), fill, dtype)
        for wanted, values in parts:
            put(out, wanted, values)
        return out
