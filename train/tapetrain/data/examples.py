"""A split's examples: its columns side by side, with the same number of rows in each."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from tapetrain.base.heads import Head, Label
from tapetrain.base.inputs import ColumnFacts, Input
from tapetrain.base.schema import NO_CLASS, NO_VALUE, TableLayout
from tapetrain.data.order import Order
from tapetrain.data.row_set import RowSet
from tapetrain.data.series import Series
from tapetrain.formats.columns import Column, Staged, StoredColumn, put
from tapetrain.formats.held import Held
from tapetrain.formats.windows import Runs, WindowedColumn
from tapetrain.storage.file import Place

MOST_FIRST_ROWS, _MOST_RANDOM_ROWS = 8, 1024
_MOST_RANDOM_BYTES, _FEWEST_RANDOM_ROWS = 2**26, 8
_CAST_BYTES = 2**24  # Values are cast in parts, whose memory the allocator uses again.


class FileRows(NamedTuple):
    path: Place
    rows: int  # How many of the columns' rows it gives.
    host: int | None  # The host that has the file, or None if all do.


@dataclass(frozen=True, eq=False)
class Shards:
    """Which host has which examples, when each has its own files."""

    host: int  # This host's index.
    counts: tuple[int, ...]  # How many examples each host has.
    own_firsts: np.ndarray  # For each of this host's files: its first example, counted over all hosts,
    own_starts: np.ndarray  # and counted over this host alone.

    @classmethod
    def of(cls, host: int, hosts: int, owners: list[int], borders: np.ndarray) -> "Shards":
        """File i is on the host `owners[i]`, and holds the examples from `borders[i]` up to the next border."""
        sizes, own = np.diff(borders), np.array(owners) == host
        counts = np.bincount(owners, sizes, hosts).astype(np.int64)
        return cls(host, tuple(counts.tolist()), borders[:-1][own], np.cumsum(sizes[own]) - sizes[own])

    def among_all(self, own_indices: np.ndarray) -> np.ndarray:
        files = np.searchsorted(self.own_starts, own_indices, side="right") - 1
        return self.own_firsts[files] + own_indices - self.own_starts[files]


class Cut(NamedTuple):
    """How examples were cut from series."""

    series: Series
    runs: Runs
    window: int
    span: int  # The rows of a window and of its labels.

    @property
    def first_label(self) -> int:
        """Its place in a window. With no horizon, it is the last step's."""
        return min(self.window, self.span - 1)

    def at_the_end(self, column: Column) -> Column:
        """Cut a column that is no input or label, such as ids, to its last row in each window."""
        return WindowedColumn(column.stored, self.runs, self.window - 1, None)


@dataclass(frozen=True)
class Examples:
    inputs: dict[str, Column]  # Inputs and labels are keyed by their served names.
    labels: dict[str, Column]
    weights: Column | None
    fingerprint: str
    files: tuple[FileRows, ...]
    groups: Column | None = None  # One value per example, as are the times.
    times: Column | None = None
    cut: Cut | None = None
    subset: RowSet | None = None  # With a holdout: which rows of the columns are these examples.
    held_out: bool = False  # Whether validation_split took these from the training data.
    missing_labels: str | None = None  # Why no labels were found, in case the model turns out to need some.
    takes_nan: bool = False  # Whether NaN in an input is a missing value, and no fault.
    table: tuple[ColumnFacts, ...] = ()  # Every column of the table that they come from.
    layout: TableLayout | None = None
    column_names: dict[str, list[str] | str] = field(default_factory=dict)  # Where an archive names its columns.
    shards: Shards | None = None
    own_only: bool = False  # With shards: whether only this host's examples count.
    # Rows in memory. No other rows of these columns can be taken.
    held: dict[Column, Held] = field(default_factory=dict)

    def __len__(self) -> int:
        if self.shards and self.own_only:
            return self.shards.counts[self.shards.host]
        return len(self.columns[0]) if self.subset is None else len(self.subset)

    @property
    def windowed(self) -> bool:
        """If so, an input's first axis is time, and no label belongs to one of its steps."""
        return self.cut is not None

    @property
    def known_ahead(self) -> list[str]:
        """The inputs that span a forecast's horizon as well as its window."""
        return [name for name, column in self.inputs.items() if self.cut and column.largest[0] > self.cut.window]

    @property
    def columns(self) -> list[Column]:
        """Every column, listed once: a key may be both an input and a label."""
        weights = [self.weights] if self.weights else []
        return list(dict.fromkeys([*self.inputs.values(), *self.labels.values(), *weights]))

    @property
    def input_keys(self) -> list[str]:
        """As the setting would name them."""
        columns = self.inputs.values()
        return list(self.layout.inputs) if self.layout else [column.key for column in columns]

    @property
    def labels_for_gaps(self) -> dict[str, Label]:
        """For each head whose label some rows of a table lack: what stands in its place, unless ignore_label does."""
        columns = {name: column.table_columns[0] for name, column in self.labels.items() if column.table_columns}
        with_gaps = {name: column for name, column in columns.items() if column.missing and not self.windowed}
        return {name: NO_CLASS if column.dtype == "string" else NO_VALUE for name, column in with_gaps.items()}

    @property
    def stored(self) -> list[StoredColumn]:
        return list(dict.fromkeys(column.stored for column in self.columns))

    @property
    def ragged(self) -> bool:
        return any(column.ragged for column in self.columns)

    @property
    def in_memory(self) -> bool:
        return all(column.in_memory for column in self.stored)

    @property
    def slow(self) -> bool:
        return any(column.slow for column in self.columns)

    @property
    def shard_sizes(self) -> tuple[int, ...]:
        return self.shards.counts if self.shards else ()

    @cached_property
    def example_bytes(self) -> int:
        """The largest example's size as float32, so that it does not depend on how the data was saved."""
        text = [column for column in self.inputs.values() if column.dtype.kind in "SU"]
        return sum(
            math.prod(column.largest) * (8 + column.dtype.itemsize if column in text else 4) for column in self.columns
        )

    def values_per_example(self, head: Head) -> int:
        """The most values that a model predicts for this head and one example."""
        return head.units * math.prod(self.labels[head.name].largest[: len(head.positions)])

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        """For each of these rows, the shapes of all its arrays, end to end."""
        return np.hstack([column.shapes(rows) for column in self.columns])

    def with_columns(self, change: Callable[[Column], Column]) -> "Examples":
        change = cache(change)  # A column that has two roles stays one column.
        return replace(
            self,
            inputs={name: change(column) for name, column in self.inputs.items()},
            labels={name: change(column) for name, column in self.labels.items()},
            weights=self.weights and change(self.weights),
            groups=self.groups and change(self.groups),
            times=self.times and change(self.times),
        )

    def staged(self, staged: Staged) -> "Examples":
        return self.with_columns(lambda column: column.staged(staged))

    def on_this_host(self) -> "Examples":
        return replace(self, own_only=True, held={})

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """The rows of the columns that hold these examples."""
        if self.shards and self.own_only:
            indices = self.shards.among_all(indices)
        return indices if self.subset is None else self.subset.rows(indices)

    def first_rows(self, count: int = MOST_FIRST_ROWS) -> np.ndarray:
        """The rows of the first few examples. Sharded hosts exchange only these and `random_rows`, for the set-up."""
        return self.rows(np.arange(min(count, len(self))))

    def random_rows(self, most: int = _MOST_RANDOM_ROWS) -> np.ndarray:
        """The rows of a random sample, which is the same at every call."""
        fitting = max(_MOST_RANDOM_BYTES // self.example_bytes, _FEWEST_RANDOM_ROWS)
        count = min(len(self), most, _MOST_RANDOM_ROWS, fitting)
        return np.sort(self.rows(Order(len(self), "rows").examples(0, np.arange(count))))

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        """How many examples lie before each of these rows."""
        return rows if self.subset is None else self.subset.count_before(rows)

    def take(
        self,
        column: Column,
        rows: np.ndarray,
        fill: object = 0,
        dtype: np.dtype | None = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Read as `Column.take` does. With `out`, fill that array, whose rows may be longer than these examples."""
        source = self.held.get(column, column)
        if out is None:
            return source.take(rows, fill, dtype or column.dtype)
        is_cast = column.dtype != out.dtype and column.dtype.kind in "biuf"
        if is_cast and column.shape == out.shape[1:] and not column.slow:
            step = max(_CAST_BYTES // (math.prod(column.largest) * column.dtype.itemsize), 1)
            for start in range(0, len(rows), step):
                out[start : start + step] = source.take(rows[start : start + step], fill, None)
            return out
        values = source.take(rows, fill, out.dtype) if column.ragged else source.take(rows, fill, None, out)
        if values is not out:
            if values.shape != out.shape:
                out[...] = fill
            put(out, slice(None), values)
        return out


Splits = dict[str, Examples]  # By the names train, validation and test.


def describe_saved_labels(splits: Splits, names: list[str]) -> dict[str, Input]:
    """Describe these labels as `fit` would pass them, with text as class indices."""
    described = {}
    for name in names:
        first, *_ = columns = [examples.labels[name] for examples in splits.values()]
        shape = tuple(
            size if all(column.shape[axis : axis + 1] in ((size,), ()) for column in columns) else None
            for axis, size in enumerate(first.shape)
        )
        dtype = np.result_type(*(column.fed_dtype for column in columns))
        described[name] = Input(shape, {"f": "float32", "S": "int32", "U": "int32"}.get(dtype.kind, dtype.name))
    return described
