"""A hash of each training example, gathered during the checking pass, and what those hashes say about copies."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tapetrain.data.examples import Examples
from tapetrain.data.holdout.overlaps import Beginnings
from tapetrain.data.per_row import PerRow, hashes_of, mixed, occurrences
from tapetrain.formats.columns import Column

_FEW_REPEATS = 0.2  # Keeping so few examples with their copies changes no score, whatever their cause.
_CROWDED = 0.4  # The share of all possible inputs that occur.
_MOST_LEVELS = 200  # A column with more different fractions is a measurement, and repeats only if it is copied.


class Survey:
    def __init__(self, examples: Examples, per_row: PerRow) -> None:
        self.examples, self.per_row = examples, per_row
        self.contents = per_row.zeros(np.uint64)  # Of the inputs.
        self.beginnings = Beginnings.of(examples, per_row)

    def add(self, name: str, start: int, chunk: np.ndarray) -> None:
        """Take in some examples of one input."""
        self.contents[start : start + len(chunk)] += mixed(hashes_of(chunk), list(self.examples.inputs).index(name))
        for beginnings in self.beginnings:
            beginnings.add(name, start, chunk)

    def finish(self) -> None:
        """Join the shares of all hosts."""
        for hashes in (self.contents, *(beginnings.hashes for beginnings in self.beginnings)):
            self.per_row.added_up(hashes)

    def chunks(self) -> Iterator[np.ndarray]:
        return (self.contents[chunk] for chunk in self.per_row.chunks())

    def copies_of(self, other: Examples, rows: np.ndarray) -> np.ndarray:
        """How many training examples have the inputs of each of these."""
        parts = [mixed(_hashes(other, column, rows), key) for key, column in enumerate(other.inputs.values())]
        return occurrences(np.array(parts, np.uint64).sum(axis=0), self.chunks())

    @cached_property
    def repeated_share(self) -> float:
        return float(np.mean(self._counts > 1))

    @cached_property
    def has_copies_to_separate(self) -> bool:
        """Whether equal inputs are to be treated as copies of one example."""
        return self.repeated_share < _FEW_REPEATS or not self.repeats_by_chance

    @cached_property
    def repeats_by_chance(self) -> bool:
        """Whether inputs repeat because few are possible, as with some yes-or-no columns. New data will too."""
        examples, rows = self.examples, self.examples.random_rows()
        _, firsts, kinds = np.unique(self.contents[rows], return_index=True, return_inverse=True)
        repeats = np.flatnonzero(firsts[kinds] != np.arange(len(rows)))
        if len(repeats) >= 20:  # A real copy repeats its label too.
            by_head = (_hashes(examples, column, rows) for column in examples.labels.values())
            if any(np.mean(labels[repeats] != labels[firsts[kinds[repeats]]]) > _FEW_REPEATS for labels in by_head):
                return True
        inputs = (examples.take(column, rows[np.sort(firsts)]) for column in examples.inputs.values())
        chance = math.prod(_chance_of_a_match(values.reshape(len(values), -1)) for values in inputs)
        different = len(examples) * np.mean(1 / self._counts)
        return bool(different * chance >= _CROWDED)

    @cached_property
    def _counts(self) -> np.ndarray:
        """How often each example of a sample occurs."""
        return occurrences(self.contents[self.examples.random_rows()], self.chunks())


def _hashes(examples: Examples, column: Column, rows: np.ndarray) -> np.ndarray:
    parts = rows[:, None] if column.ragged else [rows]
    return np.concatenate([hashes_of(examples.take(column, part)) for part in parts])


def _chance_of_a_match(table: np.ndarray) -> float:
    """The chance that two rows are equal, if the columns were independent."""
    chance = 1.0
    for column in table.T:
        values, counts = np.unique(column, return_counts=True)
        chance *= np.sum(np.square(counts / len(column)))
        is_measured = column.dtype.kind == "f" and len(values) > _MOST_LEVELS and (values != np.rint(values)).any()
        if is_measured or chance < 1e-12:
            return 0.0
    return chance
