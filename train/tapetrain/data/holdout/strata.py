"""Give each example a stratum: the rarest of its classes. The holdout takes its share of each."""

from collections.abc import Callable

import numpy as np

from tapetrain.base.heads import as_label
from tapetrain.data.examples import Examples
from tapetrain.data.labels import FEW_VALUES
from tapetrain.data.per_row import PerRow
from tapetrain.data.statistics import LabelStatistics
from tapetrain.formats.columns import Column, Share

Rarest = Callable[[np.ndarray], np.ndarray]  # From labels to the number of each example's rarest class.


def find_strata(examples: Examples, statistics: dict[str, LabelStatistics], per_row: PerRow) -> np.ndarray:
    """Strata are numbered from the rarest on. Without classes, all examples are in the stratum 0."""
    classes = [(column, _classes(column, statistics[name])) for name, column in examples.labels.items()]
    heads = [(column, *found) for column, found in classes if found]
    sizes = np.concatenate([[], *(counts for _, counts, _ in heads)])
    ranks = np.argsort(np.argsort(sizes, kind="stable")).astype(np.int32)
    strata, first = per_row.zeros(np.int32), 0
    for number, (column, counts, rarest) in enumerate(heads):
        for start, chunk in column.scan_share(Share()):
            own, others = ranks[first + rarest(chunk)], strata[start : start + len(chunk)]
            others[:] = np.minimum(own, others) if number else own
        first += len(counts)
    return per_row.added_up(strata) if examples.shards else strata


def _classes(column: Column, found: LabelStatistics) -> tuple[np.ndarray, Rarest] | None:
    """Each class's size, and how to read labels. None unless they may be classes."""
    values = [value for value, _ in found.counts or ()]
    counts = np.array([count for _, count in found.counts or ()])
    is_text = column.dtype.kind in "SU"
    if not values or not (found.whole or is_text):
        return None
    if len(column.shape) == 1 and column.shape[0] not in (None, 1) and set(values) <= {0, 1}:
        # One-hot or multi-hot rows. A row with no 1 is a last class.
        sizes = np.append(found.column_sums, 1e18)
        return sizes, lambda rows: np.where(np.pad(rows, ((0, 0), (0, 1)), constant_values=1), sizes, np.inf).argmin(1)
    if not (is_text or len(values) <= FEW_VALUES or np.median(counts) >= 5):
        return None
    number_of = {value: number for number, value in enumerate(values)}

    def rarest(labels: np.ndarray) -> np.ndarray:
        if is_text:
            present, places = np.unique(labels.astype(column.dtype, copy=False), return_inverse=True)
            numbers = np.array([number_of[as_label(value)] for value in present.tolist()])[places]
        else:
            numbers = np.searchsorted(values, labels)
        numbers = numbers.reshape(len(labels), -1)
        return numbers[:, 0] if numbers.shape[1] == 1 else numbers[np.arange(len(labels)), counts[numbers].argmin(1)]

    return counts, rarest
