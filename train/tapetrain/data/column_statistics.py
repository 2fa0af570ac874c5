"""What a model is told about each column of an input, from a bounded sample of the training examples.

The sample is a function of the examples' numbers, so it is the same for any format and any number of hosts.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tapetrain.base.peers import Peers
from tapetrain.data.examples import Examples
from tapetrain.data.order import scramble
from tapetrain.formats.columns import Column

BINS = 16
MAX_CATEGORIES = 10_000  # Of one column, and words of one text column. The rarer ones share an entry.
_MOST_IN_ALL_VOCABULARIES = 100_000  # A checkpoint holds them.
_MOST_ROWS, _MOST_BYTES, _BYTES_AT_ONCE = 2**17, 2**26, 2**24
_FEWEST_EXAMPLES = 64
_PUNCTUATION = re.compile(rb"""[!"#$%&()*+,\-./:;<=>?@\[\\\]^_`{|}~']""")  # As Keras's TextVectorization strips it.


@dataclass(frozen=True)
class ColumnStatistics:
    missing: float  # The share of missing values.
    mean: float = 0.0  # These three are of numbers and dates.
    spread: float = 0.0  # The standard deviation.
    quantiles: tuple[float, ...] = (0.0,) * (BINS + 1)  # Evenly spaced, from the least value to the greatest.
    has_hours: bool = False  # Whether dates differ in their time of day.
    vocabulary: tuple[str, ...] = ()  # The categories, or a text's words, that occur more than once; commonest first.
    rare: float = 0.0  # The share of the categories that are outside the vocabulary.

    @property
    def median(self) -> float:
        return self.quantiles[BINS // 2]


def measure(examples: Examples, column: Column, peers: Peers) -> list[ColumnStatistics]:
    """Describe each entry of the input's last axis. Examples with the weight 0 do not count."""
    table_columns = column.table_columns
    width = (column.shape or (1,))[-1] or 1
    rows = _sampled_rows(examples, column, width)
    rows = rows[column.is_here(rows)]
    if (weights := examples.weights) and len(rows):
        rows = rows[weights.take(rows).reshape(len(rows), -1).any(axis=1)]
    step = max(_BYTES_AT_ONCE // (math.prod(column.largest) * column.dtype.itemsize), 1)
    parts = (rows[start : start + step] for start in range(0, len(rows), step))
    if column.dtype.kind != "S":
        values = np.concatenate(
            [np.zeros((0, width), column.dtype), *(column.take(part, np.nan).reshape(-1, width) for part in parts)]
        )
        if examples.shards:
            values = np.concatenate(list(peers.gather_arrays({str(peers.index): values}).values()))
        return [of_numbers(values[:, place]) for place in range(width)]
    counters = [_Words(table_column.type == "text") for table_column in table_columns]
    for part in parts:
        for counter, cells in zip(counters, column.take(part).reshape(-1, width).T, strict=True):
            counter.add(cells.tolist())
    most = min(MAX_CATEGORIES, _MOST_IN_ALL_VOCABULARIES // width)
    return [counter.result(most, peers if examples.shards else None) for counter in counters]


def _sampled_rows(examples: Examples, column: Column, width: int) -> np.ndarray:
    """One example at random from each of some equal sections."""
    values = math.prod(column.largest)
    # As Python objects, the distinct cells of text take far more memory than numbers do.
    cell_bytes = 4 if column.dtype.kind != "S" else 16 + column.dtype.itemsize // 8
    most = max(min(_MOST_ROWS * width // values, _MOST_BYTES // (values * cell_bytes)), _FEWEST_EXAMPLES)
    count = min(len(examples), most, max(4 * _MOST_BYTES // (values * 4), 2))
    borders = np.arange(count + 1) * len(examples) // count
    return np.sort(examples.rows(borders[:-1] + scramble(np.arange(count), 0) % np.diff(borders)))


def of_numbers(values: np.ndarray) -> ColumnStatistics:
    ordered = np.sort(values).astype(np.float64)
    present = ordered[~np.isnan(ordered)]
    if not len(present):
        return ColumnStatistics(missing=1.0)
    quantiles = tuple(np.quantile(present, np.linspace(0, 1, BINS + 1)).tolist())
    offsets = present - quantiles[BINS // 2]
    mean, has_hours = quantiles[BINS // 2] + float(offsets.mean()), bool(np.ptp(present[::7] % 86_400))
    return ColumnStatistics(1 - len(present) / len(ordered), mean, float(offsets.std()), quantiles, has_hours)


class _Words:
    """Counts a column's categories, or the words of its text."""

    def __init__(self, splits: bool) -> None:
        self._splits, self._counts = splits, Counter[bytes]()
        self._cells = self._missing = 0

    def add(self, cells: list[bytes]) -> None:
        self._cells, self._missing = self._cells + len(cells), self._missing + cells.count(b"")
        if not self._splits:
            self._counts.update(cells)
            return
        for cell in cells:
            words = _PUNCTUATION.sub(b"", cell.lower()).split()
            self._counts.update(set(words[:1000]))

    def result(self, most: int, peers: Peers | None) -> ColumnStatistics:
        own = [{word.decode(): count for word, count in self._counts.items()}, self._cells, self._missing]
        counts, cells, missing = zip(*(peers.gather(own) if peers else [own]), strict=True)
        total = sum(map(Counter, counts), Counter[str]())
        common = sorted((-count, word) for word, count in total.items() if word and count > 1)[:most]
        vocabulary = tuple(word for _, word in common)
        known, present = -sum(count for count, _ in common), max(sum(cells) - sum(missing), 1)
        rare = 0.0 if self._splits else 1 - known / present
        share = sum(missing) / max(sum(cells), 1)
        return ColumnStatistics(share, vocabulary=vocabulary, rare=rare)
