"""Notice columns that look unlike the training data: mostly missing, mostly unseen, or mostly far out of range."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from tapetrain.base import console
from tapetrain.base.inputs import Input
from tapetrain.base.schema import TableColumn
from tapetrain.data.prepared import Data
from tapetrain.metrics.sums import Arrays

_SPANS_AWAY = 3  # A value is far out of range beyond this many times the training values' width.
_LEAST_SPAN_OF_DATES = 365 * 86_400
_MOST_ROWS_AT_ONCE = 256  # Of a larger batch, evenly spaced rows are counted.


class Drift:
    """Counts the rows of a table as they go to the model. An export that has no record of its columns never drifts."""

    def __init__(self, inputs: Mapping[str, Input]) -> None:
        self._columns = [
            (key, place, column)
            for key, described in inputs.items()
            for place, column in enumerate(described.columns)
            if column.missing is not None and (column.type != "category" or column.rare is not None)
        ]
        self.has_columns = bool(self._columns)
        self._known = {column.name: {_folded(word) for word in column.vocabulary} for *_, column in self._columns}
        self._rows, self._missing, self._strange = 0.0, Counter[str](), Counter[str]()

    def add(self, arrays: Arrays) -> None:
        count = len(next(iter(arrays.values())))
        self._rows += count
        for key, place, column in self._columns:
            values = arrays[key][:: -(-count // _MOST_ROWS_AT_ONCE), ..., place].ravel()
            is_missing, is_strange = self._judged(column, values)
            self._missing[column.name] += count * is_missing.mean()
            self._strange[column.name] += count * is_strange.mean()

    def finish(self, fewest_rows: int, most_strange: float = 0.5) -> str | None:
        """Name the columns that drift, and begin to count anew. Too few rows tell nothing."""
        rows, notes = self._rows, []
        for *_, column in self._columns if rows >= fewest_rows else ():
            missing, strange = self._missing[column.name] / rows, self._strange[column.name] / rows
            if _is_unusual(missing, column.missing):
                notes.append(f"{column.name!r} is missing in {missing:.0%} of the rows, against {column.missing:.0%}")
            elif missing < 1 and _is_unusual(strange / (1 - missing), column.rare, most_strange):
                what = "an unseen category" if column.type == "category" else "far out of its range"
                notes.append(f"{column.name!r} is {what} in {strange:.0%} of the rows")
        self._rows, self._missing, self._strange = 0.0, Counter(), Counter()
        if not notes:
            return None
        more = f"; and {len(notes) - 10:,} more columns" if len(notes) > 10 else ""
        return f"The data is unlike the training data, so the answers may be poor: {'; '.join(notes[:10])}{more}."

    def _judged(self, column: TableColumn, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if column.dtype == "string":
            words, known = list(map(_folded, values.tolist())), self._known[column.name]
            is_missing = np.array([not word for word in words])
            return is_missing, ~is_missing & [column.type == "category" and word not in known for word in words]
        low, high = column.span or (-np.inf, np.inf)
        margin = _SPANS_AWAY * max(high - low, _LEAST_SPAN_OF_DATES if column.type == "date" else 0)
        return np.isnan(values), (values < low - margin) | (values > high + margin)


def warn_before_fine_tuning(data: Data) -> None:
    """A model keeps its vocabularies and its scales, so even a tenth of the rows outside them is a loss."""
    if not (drift := Drift(data.inputs)).has_columns:
        return
    train, rows = data.train, data.train.random_rows()
    drift.add({name: train.take(column, rows) for name, column in train.inputs.items() if column.table_columns})
    if warning := drift.finish(fewest_rows=20, most_strange=0.1):
        console.warn(f"{warning} A fine-tuned model keeps its categories and scales. To learn these, train a new one.")


def _is_unusual(share: float, in_training: float | None, part: float = 0.5) -> bool:
    """Whether the share lies more than this part of the way from that of training to all rows."""
    return share > part + (1 - part) * (in_training or 0)


def _folded(word: str | bytes) -> bytes:
    return (word.encode() if isinstance(word, str) else word).lower()
