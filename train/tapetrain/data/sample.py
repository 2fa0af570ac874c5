"""A bounded sample of a split's examples, the same for any number of hosts."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tapetrain.base.inputs import Batch
from tapetrain.base.peers import Peers
from tapetrain.data.examples import Examples
from tapetrain.data.order import Order
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.formats.columns import Column, places_by_value

Arrays = dict[str, np.ndarray]
MOST_READ_BYTES, BATCH_BYTES, _FEWEST = 2**28, 2**22, 32


def of_column(examples: Examples, column: Column, most: int = 256) -> list[np.ndarray]:
    """Some of a column's examples that have a weight above 0."""
    rows = examples.random_rows(min(most, max(2**24 // examples.example_bytes, 2)))
    if examples.weights and (counts := examples.take(examples.weights, rows).reshape(len(rows), -1).any(axis=1)).any():
        rows = rows[counts]
    parts = rows[:, None] if column.ragged else [rows]
    return [example for part in parts for example in examples.take(column, part)]


def sampled(examples: Examples, most: int, most_read: int = MOST_READ_BYTES) -> np.ndarray:
    """The numbers of at most so many examples, in rising order. In large data they lie in few blocks, for speed."""
    count = min(len(examples), max(min(most, most_read // examples.example_bytes), _FEWEST))
    if count == len(examples):
        return np.arange(count)
    is_large = len(examples) * examples.example_bytes > 4 * most_read
    order = Order(len(examples), "blocks" if is_large else "rows", example_bytes=examples.example_bytes)
    return np.sort(order.examples(0, np.arange(count)))


def batches(
    examples: Examples, format: BatchFormat, numbers: np.ndarray, most: int | None = None
) -> Iterator[tuple[np.ndarray, Batch[np.ndarray]]]:
    """Read those of the examples that this host has, unpadded. Each batch comes with its examples' numbers."""
    examples, format = replace(examples, held={}), replace(format.of(examples), padding=None, saved_labels={})
    numbers = numbers[examples.columns[0].is_here(examples.rows(numbers))]
    size = most or max(BATCH_BYTES // examples.example_bytes, 1)
    groups = [np.arange(len(numbers))]
    if examples.ragged and len(numbers):
        shapes = examples.shapes(examples.rows(numbers))
        groups = places_by_value(np.unique(shapes, axis=0, return_inverse=True)[1].reshape(-1))
    for group in groups:
        for start in range(0, len(group), size):
            some = numbers[group[start : start + size]]
            yield some, format.read(examples, examples.rows(some))


def joined(parts: list[Arrays], examples: Examples, peers: Peers) -> Arrays:
    """Join parts whose arrays have a row for each of their `numbers`, over hosts too, in the order of those numbers."""
    own = {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}
    if examples.shards:
        of_all = peers.gather_arrays({f"{peers.index}/{name}": values for name, values in own.items()})
        names = dict.fromkeys(key.partition("/")[2] for key in of_all)
        own = {
            name: np.concatenate([of_all[key] for host in range(peers.count) if (key := f"{host}/{name}") in of_all])
            for name in names
        }
    if (np.diff(own["numbers"]) >= 0).all():
        return own
    order = np.argsort(own["numbers"], kind="stable")
    return {name: values[order] for name, values in own.items()}


def gathered(
    examples: Examples,
    format: BatchFormat,
    most: int,
    peers: Peers,
    keep: Callable[[Batch[np.ndarray]], Arrays],
    most_bytes: int = BATCH_BYTES,
    most_read: int = MOST_READ_BYTES,
) -> Arrays:
    """What `keep` gives for a sample of the examples, with their `weights`. Those with the weight 0 are left out."""
    parts = []
    at_once = max(most_bytes // examples.example_bytes, 1)
    for numbers, batch in batches(examples, format, sampled(examples, most, most_read), at_once):
        weights = batch.weights.reshape(len(numbers), -1).mean(axis=1, dtype=np.float64)
        part = keep(batch) | {"numbers": numbers, "weights": weights}
        parts.append({name: values[weights > 0] for name, values in part.items()})
    return joined(parts, examples, peers)
