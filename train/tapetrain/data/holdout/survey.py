"""A hash of each training example, gathered during the checking pass, and what those hashes say about copies."""

import math
import re
import unicodedata
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from tapetrain.data.examples import Examples
from tapetrain.data.holdout.overlaps import LEAST_SHARE, Beginnings
from tapetrain.data.holdout.trained import Stamps, Trained
from tapetrain.data.per_row import PerRow, hashes_of, hashes_of_ids, mixed, occurrences
from tapetrain.formats.columns import Column, Share

_FEW_REPEATS = 0.2  # Keeping so few examples with their copies changes no score, whatever their cause.
_SPARSE, _CROWDED = 0.01, 0.4  # Shares of all possible inputs that occur.
_MOST_LEVELS = 200  # A column with more different fractions is a measurement, and repeats only if it is copied.
_QUOTES_AND_STRESS = re.compile("['\"\u2018-\u201e\u2039\u203a«»\u0301]")


class Survey:
    def __init__(self, examples: Examples, per_row: PerRow, trained: Trained | None = None) -> None:
        """The record of a model that is fine-tuned has settled how examples are hashed."""
        self.examples, self.per_row = examples, per_row
        self.stamps = trained.stamps if trained else _likely_stamps(examples)
        self.is_folded = trained.is_folded if trained else True
        self.contents = per_row.zeros(np.uint64)  # Of the inputs, without the stamps.
        self.with_stamps = per_row.zeros(np.uint64) if self.stamps else self.contents
        self._may_drop_stamps = trained is None and not _has_pictures(examples)
        self.beginnings = Beginnings.of(examples, per_row)

    def add(self, name: str, start: int, chunk: np.ndarray) -> None:
        """Take in some examples of one input."""
        chunk = _folded(self.examples.inputs[name], chunk) if self.is_folded else chunk
        rows, hashes = slice(start, start + len(chunk)), _content(self.examples, name, chunk, self.stamps)
        self.contents[rows] += hashes
        if self.stamps:
            self.with_stamps[rows] += _content(self.examples, name, chunk, {}) if name in self.stamps else hashes
        for beginnings in self.beginnings:
            beginnings.add(name, start, chunk)

    def finish(self) -> None:
        """Join the shares of all hosts, and settle the stamps."""
        for hashes in (self.contents, *(beginnings.hashes for beginnings in self.beginnings)):
            self.per_row.added_up(hashes)
        if self.stamps:
            self.per_row.added_up(self.with_stamps)
            if self._may_drop_stamps and not self._copies_have_their_labels():
                self.contents, self.stamps = self.with_stamps, {}

    def chunks(self) -> Iterator[np.ndarray]:
        return (self.contents[chunk] for chunk in self.per_row.chunks())

    def _copies_have_their_labels(self) -> bool:
        """False if rows with equal contents are other examples, as those of one shop on several days are."""
        rows, labels = self.examples.random_rows(), read_labels(self.examples, self.per_row)
        pairs = np.sum(occurrences(self.contents[rows], self.chunks()) - 1)
        labelled = (self.contents[chunk] + labels[chunk] for chunk in self.per_row.chunks())
        agreeing = np.sum(occurrences(self.contents[rows] + labels[rows], labelled) - 1)
        return are_copies(int(pairs), int(agreeing), labels[rows])

    @cached_property
    def chance_share(self) -> float:
        """The share of new examples that will equal one of these by chance."""
        if not self.repeated_share or self.repeats_by_chance or self._crowding >= _SPARSE:
            return self.repeated_share
        rows = self.examples.random_rows()
        overlap = (beginnings.share_that_overlaps(self.examples, rows)[0] for beginnings in self.beginnings)
        # A series that repeats itself exactly will do so in new data too.
        return self.repeated_share if self.examples.windowed or max(overlap, default=0) >= LEAST_SHARE else 0.0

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
        if _has_pictures(examples):
            return False
        if self.repeated_share and self._share_by_shuffling() >= 0.5 * self.repeated_share:
            return True
        _, firsts, kinds = np.unique(self.contents[rows], return_index=True, return_inverse=True)
        repeats = np.flatnonzero(firsts[kinds] != np.arange(len(rows)))
        if len(repeats) >= 20:  # A real copy repeats its label too.
            by_head = (_hashes(examples, column, rows) for column in examples.labels.values())
            if any(np.mean(labels[repeats] != labels[firsts[kinds[repeats]]]) > _FEW_REPEATS for labels in by_head):
                return True
        return self._crowding >= _CROWDED

    def _share_by_shuffling(self) -> float:
        """How many examples that are put together from the values of different ones equal some real example."""
        examples, rows, random = self.examples, self.examples.random_rows(), np.random.default_rng(0)
        if examples.ragged:
            return 0.0
        hashes = np.zeros(len(rows), np.uint64)
        for name, column in examples.inputs.items():
            values = random.permuted(examples.take(column, rows), axis=0)
            hashes += _content(examples, name, _folded(column, values) if self.is_folded else values, self.stamps)
        return float(np.mean(occurrences(hashes, self.chunks()) > 0))

    @cached_property
    def _crowding(self) -> float:
        """The share of all possible inputs that occur."""
        rows = self.examples.random_rows()
        firsts = np.sort(np.unique(self.contents[rows], return_index=True)[1])
        different = len(self.examples) * np.mean(1 / self._counts)
        return float(different * _chance_of_equal_inputs(self.examples, rows[firsts], self.stamps))

    @cached_property
    def _counts(self) -> np.ndarray:
        """How often each example of a sample occurs."""
        return occurrences(self.contents[self.examples.random_rows()], self.chunks())


def are_copies(matches: int, with_the_same_label: int, labels: np.ndarray) -> bool:
    """Whether rows that match but for their stamps have the same labels far more often than any two of `labels`."""
    return bool(matches - with_the_same_label <= 0.1 * matches * (1 - _chance_of_a_match(labels[:, None])))


def read_contents(examples: Examples, per_row: PerRow, stamps: Stamps, is_folded: bool) -> np.ndarray:
    """A hash of each example's inputs, as a survey takes it."""
    contents = per_row.zeros(np.uint64)
    for name, column in examples.inputs.items():
        for start, chunk in column.scan_share(Share()):
            values = _folded(column, chunk) if is_folded else chunk
            contents[start : start + len(chunk)] += _content(examples, name, values, stamps)
    return per_row.added_up(contents)


def read_labels(examples: Examples, per_row: PerRow) -> np.ndarray:
    """A hash of each example's labels."""
    labels = per_row.zeros(np.uint64)
    for column in examples.labels.values():
        for start, chunk in column.scan_share(Share()):
            labels[start : start + len(chunk)] += hashes_of(chunk)
    return per_row.added_up(labels) if examples.shards else labels


def read_group_codes(column: Column, per_row: PerRow) -> np.ndarray:
    """A hash of each example's group, in which 0012 is 12. An export can then match codes without holding any."""

    def hashes(ids: np.ndarray) -> np.ndarray:
        is_text = ids.dtype.kind == "S"
        return hashes_of_ids(np.where(np.strings.isdigit(ids), np.strings.zfill(ids, 20), ids) if is_text else ids)

    chunks = column.scan_share(Share())
    return per_row.collected(((start, hashes(chunk.reshape(-1))) for start, chunk in chunks), np.uint64)


def _folded(column: Column, cells: np.ndarray) -> np.ndarray:
    """Spell alike the cells that differ only in how they are written. Spaces around them and codes are clean by now."""
    if cells.dtype.kind != "S" or not column.table_columns:
        return cells
    if column.table_columns[0].type == "category":
        return np.frombuffer(cells.tobytes().lower(), cells.dtype).reshape(cells.shape)
    texts = (unicodedata.normalize("NFKD", cell.decode(errors="replace")) for cell in cells.ravel().tolist())
    words = (_QUOTES_AND_STRESS.sub("", text).upper().casefold().split() for text in texts)
    return np.array([" ".join(of_text).encode() for of_text in words]).reshape(cells.shape)


def _content(examples: Examples, name: str, chunk: np.ndarray, stamps: Stamps) -> np.ndarray:
    return mixed(hashes_of(_without(chunk, stamps.get(name))), list(examples.inputs).index(name))


def _without(values: np.ndarray, places: list[int] | None) -> np.ndarray:
    if places:
        values = values.copy()
        values[..., places] = values.dtype.type()
    return values


def _has_pictures(examples: Examples) -> bool:
    return any(column.picture for column in examples.inputs.values())


def _likely_stamps(examples: Examples) -> Stamps:
    """A table's dates and its whole numbers that never repeat, if the other columns tell its rows apart."""
    if not examples.table or examples.windowed:
        return {}
    if _has_pictures(examples):  # A model knows a picture again, whatever stands beside it.
        return {name: list(range(len(it.table_columns))) for name, it in examples.inputs.items() if not it.picture}
    rows, stamps = examples.random_rows(), Stamps()
    for name, column in examples.inputs.items():
        values = examples.take(column, rows)
        places = [
            place
            for place, part in enumerate(column.table_columns)
            if part.type == "date" or (part.type == "number" and _could_be_ids(values[:, place]))
        ]
        stamps |= {name: places} if places else {}
    return stamps if stamps and len(examples) * _chance_of_equal_inputs(examples, rows, stamps) < _SPARSE else {}


def _could_be_ids(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all()) and len(np.unique(values)) == len(values)


def _chance_of_equal_inputs(examples: Examples, rows: np.ndarray, stamps: Stamps) -> float:
    inputs = (_without(_folded(it, examples.take(it, rows)), stamps.get(name)) for name, it in examples.inputs.items())
    return math.prod(_chance_of_a_match(values.reshape(len(values), -1)) for values in inputs)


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
