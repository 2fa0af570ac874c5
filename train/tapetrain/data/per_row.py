"""Arrays with one small value for each row of the data, such as a hash of the row, in flat memory."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from tapetrain.base.peers import ALONE, Peers
from tapetrain.storage import scratch

CHUNK_ROWS = 2**18
_MOST_BYTES_IN_MEMORY = 2**27
_LOOKUP_BITS = 22


@dataclass(frozen=True)
class PerRow:
    """Makes such arrays. Large ones lie in scratch space, so the system can drop them from memory."""

    rows: int
    peers: Peers = ALONE

    def zeros(self, dtype: DTypeLike) -> np.ndarray:
        size = self.rows * np.dtype(dtype).itemsize
        if size <= _MOST_BYTES_IN_MEMORY or scratch.free_bytes() < size:
            return np.zeros(self.rows, dtype)
        with tempfile.TemporaryFile(dir=scratch.folder()) as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=self.rows))

    def collected(self, parts: Iterable[tuple[int, np.ndarray]], dtype: DTypeLike) -> np.ndarray:
        """Join the values that each host gives for its own rows, each part with the number of its first row."""
        values = self.zeros(dtype)
        for start, part in parts:
            values[start : start + len(part)] = part
        return self.added_up(values)

    def added_up(self, values: np.ndarray) -> np.ndarray:
        """Add the other hosts' values to this host's, in place."""
        if self.peers.count > 1:
            for chunk in self.chunks():
                values[chunk] = sum(self.peers.gather_arrays({str(self.peers.index): values[chunk]}).values())
        return values

    def chunks(self) -> Iterator[slice]:
        return (slice(start, min(start + CHUNK_ROWS, self.rows)) for start in range(0, self.rows, CHUNK_ROWS))


def mixed(values: np.ndarray, key: int = 0) -> np.ndarray:
    """Hash each whole number to 64 bits, by SplitMix64. Exported models store such hashes, so this never changes."""
    hashes = values.astype(np.uint64) + np.uint64((0x9E3779B97F4A7C15 * (key + 1)) % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    return hashes ^ (hashes >> np.uint64(31))


def hashes_of(examples: np.ndarray) -> np.ndarray:
    """Hash each example. Numbers count as float32, so the type that they were saved in does not matter."""
    size = math.prod(examples.shape[1:])
    if examples.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            words = np.ascontiguousarray(examples, np.float32).reshape(-1, size).view(np.uint32)
    else:
        words = hashes_of_ids(examples.reshape(-1)).reshape(-1, size)
    return mixed(np.einsum("ij,j->i", words, _factors(words.shape[1])))


def hashes_of_ids(ids: np.ndarray) -> np.ndarray:
    """Hash each of these values, which may be text. Large whole numbers stay apart, and 7.0 is 7."""
    if ids.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            whole = ids.astype(np.int64)
        return mixed(np.where(whole == ids, whole, ids.astype(np.float64).view(np.int64)))
    if ids.dtype.kind in "biumM":
        return mixed(ids.astype(np.int64))
    text = np.ascontiguousarray(ids if ids.dtype.kind in "SU" else np.array(ids.tolist(), str))
    letters: np.ndarray = text.view(np.uint8 if text.dtype.kind == "S" else np.uint32).reshape(len(text), -1)
    return mixed(np.einsum("ij,j->i", letters, _factors(letters.shape[1])))


@lru_cache(16)
def _factors(count: int) -> np.ndarray:
    return mixed(np.arange(count)) | np.uint64(1)


def occurrences(few: np.ndarray, many: Iterable[np.ndarray]) -> np.ndarray:
    """How often each of `few` hashes occurs in the chunks of `many`."""
    distinct, places = np.unique(few, return_inverse=True)
    possible, counts = np.zeros(2**_LOOKUP_BITS, bool), np.zeros(len(distinct), np.int64)
    possible[top_bits(distinct, _LOOKUP_BITS)] = True  # A lookup is far cheaper than a search.
    for chunk in many:
        candidates = chunk[possible[top_bits(chunk, _LOOKUP_BITS)]]
        found = np.searchsorted(distinct, candidates) % len(distinct) if len(distinct) else candidates.astype(np.int64)
        np.add.at(counts, found[distinct[found] == candidates], 1)
    return counts[places].reshape(few.shape)


def top_bits(hashes: np.ndarray, bits: int) -> np.ndarray:
    return (hashes >> np.uint64(64 - bits)).view(np.int64)
