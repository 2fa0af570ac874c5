"""From the records or the CSV of a request to a model's inputs. Cells are read as a file's are, by the schema."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tapetrain.base.console import some
from tapetrain.base.inputs import Input, served_names
from tapetrain.base.schema import TableColumn, TableLayout
from tapetrain.formats.tables.cells import as_numbers, of_json, values_of
from tapetrain.formats.tables.converting import checked_values
from tapetrain.formats.tables.csv_file import CsvTable
from tapetrain.formats.tables.csv_layout import flat_rows
from tapetrain.formats.tables.table import Cells, match_names
from tapetrain.formats.tables.text import BadCell
from tapetrain.metrics.sums import Arrays
from tapetrain.serving.csv_text import column_names
from tapetrain.serving.server.messages import Refusal
from tapetrain.serving.server.pictures import pixels_of
from tapetrain.serving.sharing import joined, row_count
from tapetrain.storage.memory import FileInMemory

_NUMBERS = {int, float, bool, type(None)}
_ANY_NUMBER, _EXACT_IN_FLOAT64 = TableColumn("", "number", "float64"), 2**53
TAKES_NO_GAP = "but this model takes no missing value"


def read(given: Any, by_column: bool, inputs: Mapping[str, Input]) -> Arrays:
    """Read examples that are one row each."""
    served = served_names(inputs)
    if len(served) == 1 and isinstance(given, list) and given and isinstance(given[0], dict) and "b64" in given[0]:
        given, by_column = dict.fromkeys(served, given), True  # A lone picture needs no name.
    columns, arrays = (of_columns if by_column else of_records)(given, served), {}
    for key, described in inputs.items():
        if described.picture:
            arrays[key] = pixels_of(described.picture, columns[described.picture.name])
        else:
            arrays[key] = np.stack(
                [_without_gaps(it, columns[it.name], described) for it in described.columns], axis=-1
            )
    return arrays


def names_column(given: Any, name: str) -> bool:
    """Whether the first of these records or rows, or this object of columns, has the column."""
    while isinstance(given, list) and given:
        given = given[0]
    return isinstance(given, dict) and bool(match_names([name], given))


def of_records(records: Any, served: dict[str, str]) -> dict[str, list[Any]]:
    """Each record is one example, as a dict by column. A series has a list for each column, or is a list of rows."""
    if not (isinstance(records, list) and records):
        raise Refusal(f'"instances" is a list of records with the columns {some(served, 30)}.')
    spellings: dict[tuple[str, ...], dict[str, str]] = {}
    columns: dict[str, list[Any]] = {name: [] for name in served}
    for number, record in enumerate(records):
        if isinstance(record, list) and record and all(isinstance(row, dict) for row in record):
            record = {name: [row.get(name) for row in record] for name in dict.fromkeys(chain.from_iterable(record))}
        if not isinstance(record, dict):
            raise Refusal(f"Example {number} names no column. Send an object with the columns {some(served, 30)}.")
        if (names := tuple(record)) not in spellings:
            spellings[names] = _spellings(served, names, f"Example {number}")
        for name, spelling in spellings[names].items():
            columns[name].append(record[spelling])
    return columns


def of_columns(columns: Any, served: dict[str, str]) -> dict[str, list[Any]]:
    """`columns` has a list for each column, with one entry per example. Cells may be text, as a CSV has them."""
    if not isinstance(columns, dict):
        raise Refusal(f'"inputs" is an object with a list for each of the columns {some(served, 30)}.')
    named = {name: columns[spelling] for name, spelling in _spellings(served, list(columns), "The request").items()}
    lengths = {len(values) if isinstance(values, list) else 0: name for name, values in named.items()}
    if len(lengths) > 1 or 0 in lengths:
        found = " and ".join(f"{name!r} has {length:,}" for length, name in lengths.items())
        raise Refusal(f"Every column needs a list with one value per example, but {found}.")
    return named


def from_csv(body: bytes | bytearray, inputs: Mapping[str, Input], layout: TableLayout | None) -> Arrays:
    if any(len(described.shape) > 1 for described in inputs.values()):
        raise Refusal("The model takes windows, so send them as JSON, with a list of values for each column.", 415)
    takes_gaps = all(described.missing or described.dtype == "string" for described in inputs.values())
    table = CsvTable(FileInMemory("the CSV", body), layout, keeps_empty_rows=takes_gaps)
    if layout and not table.has_header and not match_names(layout.inputs, table.names):
        raise Refusal(f"The CSV has no header, and {len(table.names):,} columns. {layout.advice()}")
    spellings, parts = _spellings(served_names(inputs), table.names, "The CSV's header"), list[Arrays]()
    for cells in table.batches(list(spellings.values())):
        first_row = sum(map(row_count, parts))

        def values(column: TableColumn, described: Input, cells: Cells = cells, first_row: int = first_row) -> Any:
            name = spellings[column.name]
            found = _as_array(checked_values(table, column, name, cells[name], first_row))
            if (row := _first_gap(found, described)) is not None:
                raise Refusal(f"{table.where(first_row + row)} has no value for {name!r}, {TAKES_NO_GAP}.")
            return found

        parts.append({key: np.stack([values(column, it) for column in it.columns], -1) for key, it in inputs.items()})
    if not parts:
        raise Refusal("The CSV has no row.")
    return joined(parts)


def flattened_examples(body: bytes | bytearray, inputs: Mapping[str, Input]) -> dict[str, np.ndarray]:
    """For a model of arrays, each line is one example. Give each input's columns as a table of numbers."""
    header, rows = flat_rows(body.decode(errors="replace"))
    if not rows:
        raise Refusal("The CSV is empty: it holds no line of numbers.")
    width = len(header or rows[0])
    if uneven := [number for number, row in enumerate(rows) if len(row) != width]:
        raise Refusal(f"The CSV has {width:,} columns, but its example {uneven[0]} has {len(rows[uneven[0]]):,}.")
    tables = {}
    for name, places in _places(header, inputs).items():
        cells = [row[place] for row in rows for place in places] if places else list(chain.from_iterable(rows))
        text, per_row = pa.array(cells, pa.string()), len(cells) // len(rows)
        try:
            numbers = as_numbers(text, _ANY_NUMBER, None)
        except BadCell as bad:
            raise Refusal(
                f"Example {bad.row // per_row} has {reprlib.repr(cells[bad.row])}, which is no number."
            ) from None
        if np.dtype(inputs[name].dtype).kind in "iu" and np.abs(numbers).max() >= _EXACT_IN_FLOAT64:
            with suppress(pa.ArrowInvalid):  # Then the check of the input's type names the value.
                numbers = pc.utf8_trim_whitespace(text).cast(inputs[name].dtype).to_numpy()
        tables[name] = numbers.reshape(len(rows), per_row)
    return tables


def _places(header: list[str], inputs: Mapping[str, Input]) -> dict[str, list[int] | None]:
    """Each input's columns, found by names such as X_0. None stands for all of them, in their order."""
    place = {name: index for index, name in enumerate(header)}
    shapes = {name: tuple(size or 0 for size in expected.shape) for name, expected in inputs.items()}
    fits = header and all(0 < math.prod(shape) <= len(header) for shape in shapes.values())
    names = {name: column_names({name: shape}, {}) for name, shape in shapes.items()} if fits else {}
    if names and all(column in place for columns in names.values() for column in columns):
        return {name: [place[column] for column in columns] for name, columns in names.items()}
    if len(inputs) > 1:
        raise Refusal(
            f"The model has the inputs {some(inputs)}. Send JSON, or a CSV whose header has each input's name, "
            "or NAME_0, NAME_1 and so on for one of several values.",
            415,
        )
    return dict.fromkeys(inputs)


def _spellings(served: dict[str, str], names: Sequence[str], who: str) -> dict[str, str]:
    """A column may also have the name that TensorFlow Serving knows it by. Other names are passed over."""
    found = {name: as_served for name, as_served in served.items() if as_served in names} | match_names(served, names)
    if missing := [name for name in served if name not in found]:
        unknown = [name for name in names if name not in found.values()]
        unused = f" The model does not use {some(unknown)}." if unknown else ""
        raise Refusal(f"{who} lacks the column {some(missing)}. For a missing value, send null.{unused}")
    return found


def converted(column: TableColumn, cells: list[Any], examples: Sequence[int] | np.ndarray) -> np.ndarray:
    """`examples` has the number of each cell's example."""
    try:
        return _converted(column, cells)
    except BadCell as bad:
        cell = reprlib.repr(cells[bad.row])
        raise Refusal(f"Example {examples[bad.row]} has {cell} for {column.name!r}, {bad.fault}.") from None


def _without_gaps(column: TableColumn, cells: list[Any], described: Input) -> np.ndarray:
    values = converted(column, cells, range(len(cells)))
    if (row := _first_gap(values, described)) is not None:
        cell = "null" if cells[row] is None else reprlib.repr(cells[row])
        raise Refusal(f"Example {row} has {cell} for {column.name!r}, {TAKES_NO_GAP}.")
    return values


def _converted(column: TableColumn, cells: list[Any]) -> np.ndarray:
    if column.type == "number" and not column.is_percent and set(map(type, cells)) <= _NUMBERS:  # No need to read.
        numbers = np.array([cell if cell is None or abs(cell) < 3.4e38 else np.nan for cell in cells], column.dtype)
        if np.count_nonzero(np.isnan(numbers)) == cells.count(None):
            return numbers
    return _as_array(values_of(column, of_json(cells, are_numbers=column.type == "number")))


def _as_array(values: np.ndarray | pa.Array) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.to_numpy(zero_copy_only=False)


def _first_gap(values: np.ndarray, described: Input) -> int | None:
    """The first row with a missing value, if the model takes none."""
    if described.missing or described.dtype == "string" or not np.isnan(values).any():
        return None
    return int(np.isnan(values).argmax())
