"""Arrays as lines of CSV, one per example. Text that a spreadsheet would run as a formula is escaped."""

import csv
import re
from collections.abc import Iterator, Mapping
from itertools import product
from types import SimpleNamespace

import numpy as np

from tapetrain.base.heads import as_label
from tapetrain.base.names import unused_name
from tapetrain.metrics.sums import Arrays

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@]")
_SIGNED_NUMBER = re.compile(r"[-+]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_CELLS_AT_ONCE = 2**14  # As text, a number takes fifty times its memory.


def column_names(shapes: Mapping[str, tuple[int, ...]], last_axes: Mapping[str, tuple]) -> list[str]:
    """Name each column by its array, then its position and its class or quantile. `shapes` are those of one example."""
    names: dict[str, None] = {}
    taken = set(shapes)
    for name, shape in shapes.items():
        axes: list = [range(size) for size in shape]
        if name in last_axes:
            axes[-1] = last_axes[name]
        for place in product(*(axis for axis in axes if len(axis) > 1)):
            column = unused_name("_".join(map(str, (name, *place))), taken) if place else name
            names[column] = None
            taken.add(column)
    return list(names)


class CsvText:
    def __init__(self) -> None:
        self.guarded = 0  # How many cells were escaped.

    def lines(self, arrays: Arrays) -> Iterator[bytes]:
        """Yield the CSV in UTF-8, several whole lines at a time."""
        tables = [values.reshape(len(values), -1) for values in arrays.values()]
        step = max(_CELLS_AT_ONCE // sum(table.shape[1] for table in tables), 1)
        for start in range(0, len(tables[0]), step):
            lines: list[str] = []
            writer = csv.writer(SimpleNamespace(write=lines.append))
            writer.writerows(np.hstack([self._cells(table[start : start + step]) for table in tables]).tolist())
            # Told to end lines with \n alone, the writer would leave a \r in a cell unquoted.
            yield "".join(line.removesuffix("\r\n") + "\n" for line in lines).encode(errors="backslashreplace")

    def _cells(self, table: np.ndarray) -> np.ndarray:
        if table.dtype.kind in "SU":
            return np.frompyfunc(self._as_text, 1, 1)(table)
        return table.astype(str).astype(object)  # The fewest digits that read back as the same number.

    def _as_text(self, value: str | bytes) -> str:
        text = str(as_label(value))
        if not _FORMULA.match(text) or _SIGNED_NUMBER.fullmatch(text):
            return text
        self.guarded += 1
        return f"'{text}"
