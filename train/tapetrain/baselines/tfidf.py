"""TF-IDF of a job's text: which terms count, and how much. The linear baseline and the built-in models share it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tapetrain.baselines import features, terms
from tapetrain.data import sample
from tapetrain.data.prepared import Data
from tapetrain.data.streaming.batch_format import BatchFormat

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_SPLITTERS = (terms.words, terms.runs)  # Each column has a bag of terms from each.
_MOST_TERMS, _MOST_WEIGHTS = 2**17, 2**21  # In all bags, and those times the outputs that are fitted to them.
_FEWEST_TERMS, _SHORTEST = 256, 256
_MOST_CHARACTERS, _MOST_PADDED, _AT_ONCE = 2**24, 2**26, 2**18
MOST_READ_BYTES = 2**33  # Every cell counts as the longest one, which must not shrink the sample.
_MEASURED_EXAMPLES, _COUNTED_EXAMPLES = 2000, 50_000


class Bag(NamedTuple):
    hashes: np.ndarray  # In rising order. The first is 0, which also stands for every unknown term.
    idf: np.ndarray


@dataclass(frozen=True)
class TfIdf:
    """A term's feature is the root of its count times its inverse document frequency. Each bag has the length 1."""

    text_readings: dict[str, str]
    alphabet: np.ndarray
    lengths: list[int]  # How many characters of each column are read.
    most_words: list[int]  # In a cell of each column, with room to spare. It saves a network from reading padding.
    most_examples: int  # That a sample may have, for the memory and the time of a fit to stay bounded.
    hashes: np.ndarray  # This and the next hold one bag after another.
    idf: np.ndarray

    def bags(self, column: int) -> list[Bag]:
        borders = [*np.flatnonzero(self.hashes == 0), len(self.hashes)][len(_SPLITTERS) * column :]
        return [Bag(self.hashes[a:b], self.idf[a:b]) for a, b in pairwise(borders[: len(_SPLITTERS) + 1])]

    def cells(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return _cut(features.texts(inputs, self.text_readings), self.lengths)

    def matrix(self, cells: np.ndarray) -> csr_array:
        from scipy import sparse  # Late, since it is slow to import.

        parts = [
            sparse.vstack([_weighted(split(codes), bag) for codes in _codes(texts, self.alphabet)])
            for column, texts in enumerate(cells.T)
            for split, bag in zip(_SPLITTERS, self.bags(column), strict=True)
        ]
        return sparse.hstack(parts, "csr")


def fit(data: Data, outputs: int = 1, steps: int = 1) -> TfIdf | None:
    """None if no input is text. More `outputs` get fewer terms, and more `steps` of a window fewer characters."""
    readings = {name: features.reading_of(described, False) for name, described in data.inputs.items()}
    if not (readings := {name: reading for name, reading in readings.items() if reading in features.OF_TEXT}):
        return None

    def sampled(most: int, keep: Callable[[np.ndarray], Any]) -> np.ndarray:
        def of_batch(batch: Any) -> sample.Arrays:
            return {"kept": keep(features.texts(batch.inputs, readings))}

        format = BatchFormat(data.inputs, {})
        return sample.gathered(data.train, format, most, data.peers, of_batch, most_read=MOST_READ_BYTES)["kept"]

    sizes = sampled(_MEASURED_EXAMPLES, np.vectorize(lambda cell: len(cell.decode(errors="replace")), [int]))
    usual = np.array([np.quantile(column[column > 0], 0.99) if column.any() else 0 for column in sizes.T])
    lengths = np.clip(1.5 * usual, max(_SHORTEST // steps, 1), max(terms.LONGEST // steps, _SHORTEST)).astype(int)
    characters = np.minimum(sizes, lengths).sum() / max(len(sizes), 1) + 1
    most = int(min(_MOST_CHARACTERS / characters / max(outputs / 4, 1) ** 0.5, _MOST_PADDED / lengths.sum()))
    cells = sampled(min(most // 4, _COUNTED_EXAMPLES), lambda cells: _cut(cells, lengths.tolist()))
    alphabet = terms.alphabet_of(cells.ravel().tolist())
    in_a_column = min(_MOST_TERMS // max(len(lengths), 2), _MOST_WEIGHTS // outputs // len(lengths))
    size = max(in_a_column // len(_SPLITTERS), _FEWEST_TERMS)
    bags = [
        _commonest(map(split, _codes(texts, alphabet)), len(texts), size) for texts in cells.T for split in _SPLITTERS
    ]
    hashes, idf = map(np.concatenate, zip(*bags, strict=True))
    most_words = [_most_words(_codes(texts, alphabet)) for texts in cells.T]
    return TfIdf(readings, alphabet, lengths.tolist(), most_words, most, hashes, idf)


def _cut(cells: np.ndarray, lengths: list[int]) -> np.ndarray:
    def cut(cell: bytes, length: int) -> bytes:
        return cell.decode(errors="replace")[:length].encode()

    return np.array([list(map(cut, row, lengths)) for row in cells.tolist()], bytes)


def _codes(texts: np.ndarray, alphabet: np.ndarray) -> Iterator[np.ndarray]:
    step = max(_AT_ONCE // texts.itemsize, 1)
    return (terms.codes_of(texts[start : start + step], alphabet) for start in range(0, len(texts), step))


def _most_words(parts: Iterator[np.ndarray]) -> int:
    words_and_pairs = max(np.count_nonzero(terms.words(codes), axis=1).max() for codes in parts)
    return int(0.6 * words_and_pairs) + 16


def _commonest(parts: Iterator[np.ndarray], examples: int, most: int) -> Bag:
    in_order = (np.sort(part, axis=1) for part in parts)
    distinct = [part[np.diff(part, prepend=0) > 0] for part in in_order]
    hashes, counts = np.unique(np.concatenate([np.zeros(0, np.int64), *distinct]), return_counts=True)
    chosen = np.sort(np.argsort(-counts, kind="stable")[:most])
    idf = 1 + np.log((1 + examples) / (1 + counts[chosen]))
    # No term has the hash 1. It keeps a column of empty cells from having no vocabulary, which Keras refuses.
    return Bag(np.append([0, 1], hashes[chosen]), np.append([0, 0], idf).astype(np.float32))


def _weighted(hashes: np.ndarray, bag: Bag) -> csr_array:
    from scipy import sparse

    rows, found = np.nonzero(hashes)[0], hashes[hashes > 0]
    places = np.searchsorted(bag.hashes, found) % len(bag.hashes)
    places[bag.hashes[places] != found] = 0
    where = rows.astype(np.int32), places.astype(np.int32)
    counts = sparse.csr_array((np.ones(len(rows), np.float32), where), (len(hashes), len(bag.hashes)))
    weighted = counts.sqrt() * bag.idf
    return (weighted / np.sqrt(weighted.power(2).sum(axis=1) + 1e-12)[:, None]).astype(np.float32).tocsr()
