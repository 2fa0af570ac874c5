"""Tables in memory, whose columns have types of their own: DataFrames and Arrow tables."""

from collections.abc import Generator
from typing import Any

import pyarrow as pa

from tapetrain.base.channels import GivenTable
from tapetrain.formats.tables.table import Table, rows_at_once


class ArrowTable(Table):
    def __init__(self, given: GivenTable) -> None:
        self._table = pa.table(given.frame)
        super().__init__(str(given), self._table.column_names)

    def read(self, places: list[int]) -> Generator[list[pa.Array], None, None]:
        for batch in self._table.select(places).to_batches(rows_at_once(len(places))):
            yield batch.columns


class PandasTable(Table):
    """It is converted a slice at a time, so that the frame is never copied whole."""

    def __init__(self, given: GivenTable) -> None:
        frame = given.frame
        levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
        # An index counts as a column if it has a name or holds dates.
        indices = [
            level.to_series(name="index" if level.name is None else level.name)
            for level in levels
            if (level.name is not None or level.dtype.kind == "M") and level.name not in frame.columns
        ]
        self._columns = [*indices, *(column for _, column in frame.items())]
        super().__init__(str(given), [column.name for column in self._columns])

    def read(self, places: list[int]) -> Generator[list[pa.Array], None, None]:
        step = rows_at_once(len(places))
        for start in range(0, len(self._columns[0]), step):
            yield [_from_pandas(self._columns[place].iloc[start : start + step]) for place in places]


def _from_pandas(column: Any) -> pa.Array:
    try:
        values = pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Python objects of several types.
        values = pa.array(column.astype("string"), from_pandas=True)
    if isinstance(values.type, pa.BaseExtensionType):  # Such as periods.
        values = pa.array(column.astype("string"), from_pandas=True)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def given_table(given: GivenTable) -> Table:
    return PandasTable(given) if hasattr(given.frame, "iloc") else ArrowTable(given)
