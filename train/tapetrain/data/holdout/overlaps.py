"""Find windows that were saved ready-cut, in any order, and put them back into the series that they were cut from.

A window overlaps an earlier one if its first values occur further on in that one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tapetrain.data.examples import Examples
from tapetrain.data.holdout.stretches import Timeline
from tapetrain.data.per_row import PerRow, hashes_of, occurrences
from tapetrain.formats.columns import Column, Share

_PROBES, _PROBED_VALUES = 64, 2**21
LEAST_SHARE = 0.15  # Of examples that overlap another, for the data to count as windows.


@dataclass(frozen=True, eq=False)
class Beginnings:
    """A hash of the first few values of each example."""

    name: str  # Of the input.
    column: Column
    time_last: bool  # Whether an example is read as (channels, steps).
    width: int  # How many values are hashed.
    per_row: PerRow
    hashes: np.ndarray

    @classmethod
    def of(cls, examples: Examples, per_row: PerRow) -> list["Beginnings"]:
        """One for each way in which the largest input could hold windows."""
        inputs = {name: x for name, x in examples.inputs.items() if x.dtype.kind in "biuf" and not x.ragged}
        inputs = {name: x for name, x in inputs.items() if not x.picture}
        name = max(inputs, key=lambda name: math.prod(inputs[name].largest), default="")
        if examples.windowed or not name or math.prod(inputs[name].largest) < 3:
            return []
        column, found = inputs[name], []
        sample = examples.take(column, examples.random_rows(256))
        for time_last in (False, True)[: 1 + (len(column.shape) == 2 and 1 not in column.shape)]:
            if width := _telling_width(_flat(sample, time_last)):
                found.append(cls(name, column, time_last, width, per_row, per_row.zeros(np.uint64)))
        return found

    @property
    def steps(self) -> int:
        return self.column.largest[-1 if self.time_last else 0]

    def add(self, name: str, start: int, chunk: np.ndarray) -> None:
        if name == self.name:
            enough = -(-self.width // self._step_values)
            first_steps = chunk[..., :enough] if self.time_last else chunk[:, :enough]
            self.hashes[start : start + len(chunk)] = hashes_of(_flat(first_steps, self.time_last)[:, : self.width])

    def share_that_overlaps(self, examples: Examples, rows: np.ndarray) -> tuple[float, int]:
        """The share of these examples in which a training example begins, and the stride that this shows."""
        column = examples.inputs[self.name]
        count = min(_PROBES, max(_PROBED_VALUES // (self.steps * self.width), 8))
        probes = _flat(examples.take(column, rows[:: -(-len(rows) // count)]), self.time_last)
        parts = self._parts(probes)
        telling = (parts != parts[..., :1]).any(axis=-1)  # A constant stretch is everywhere.
        hashes = np.stack([hashes_of(part) for part in parts])
        # Values that are swapped about show how many matches chance makes.
        controls = np.stack([hashes_of(part[:, ::-1]) for part in parts])
        chunks = (self.hashes[chunk] for chunk in self.per_row.chunks())
        found, by_chance = (occurrences(np.stack([hashes, controls]), chunks) > 0) & telling & (hashes != hashes[:, :1])
        if not found.any() or found.sum() < 4 * (by_chance & (controls != hashes)).sum():
            return 0.0, 1
        return float(found.any(axis=1).mean()), math.gcd(*np.flatnonzero(found.any(axis=0)).tolist())

    def timeline(self, contents: np.ndarray, stride: int, label_steps: int) -> Timeline:
        """Chain each window to the nearest later one. This takes about 50 bytes of memory for each window."""
        _, originals, copy_of = np.unique(contents, return_index=True, return_inverse=True)
        hashes, firsts, counts = np.unique(self.hashes[originals], return_index=True, return_counts=True)
        # A beginning that different windows share says nothing.
        links = self._links(hashes[counts == 1], originals[firsts[counts == 1]], stride)
        later, distance = np.divmod(self.per_row.collected(links, np.int64), self.steps)
        rows = originals[copy_of]
        last, to_the_end = _followed(np.where(distance > 0, later, np.arange(len(rows))), distance)
        series = np.unique(last[rows], return_inverse=True)[1]
        lengths = np.zeros(series.max() + 1, np.int64)
        np.maximum.at(lengths, series, to_the_end[rows])
        starts = lengths[series] - to_the_end[rows]
        return Timeline(lambda rows: (series[rows], starts[rows]), len(lengths), self.steps + label_steps, stride)

    def _links(self, hashes: np.ndarray, rows: np.ndarray, stride: int) -> Iterator[tuple[int, np.ndarray]]:
        """For each window: the nearest later one's row times `steps`, plus its distance. 0 if there is none."""
        peers = self.per_row.peers
        sharded = any(peers.gather(not all(piece.is_here for piece in self.column.stored.pieces)))
        for start, chunk in self.column.scan_share(Share() if sharded else Share(peers.index, peers.count)):
            parts = self._parts(_flat(chunk, self.time_last))
            links, waiting = np.zeros(len(chunk), np.int64), np.arange(len(chunk))
            for distance in range(stride, parts.shape[1], stride):
                if not (len(hashes) and len(waiting)):
                    break
                wanted = hashes_of(parts[waiting, distance])
                places = np.searchsorted(hashes, wanted) % len(hashes)
                found = (hashes[places] == wanted) & (wanted != self.hashes[start + waiting])
                links[waiting[found]] = rows[places[found]] * self.steps + distance
                waiting = waiting[~found]
            yield start, links

    @property
    def _step_values(self) -> int:
        return math.prod(self.column.largest) // self.steps

    def _parts(self, flat: np.ndarray) -> np.ndarray:
        """For each example and each of its steps: the `width` values from there on."""
        return sliding_window_view(flat, self.width, axis=1)[:, :: self._step_values]


def _flat(examples: np.ndarray, time_last: bool) -> np.ndarray:
    return (examples.swapaxes(1, 2) if time_last else examples).reshape(len(examples), -1)


def _telling_width(sample: np.ndarray) -> int:
    """How many first values tell examples apart, with a margin for those outside the sample. 0 if half do not."""
    different, half = len(np.unique(hashes_of(sample))), (sample.shape[1] + 1) // 2
    for width in (2**power for power in range(half.bit_length())):
        if len(np.unique(hashes_of(sample[:, :width]))) >= 0.98 * different:
            return min(max(3 * width, 4), half)
    return half if len(np.unique(hashes_of(sample[:, :half]))) >= 0.5 * different else 0


def _followed(later: np.ndarray, distance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Follow the links to each chain's last window. Give its row, and how far ahead it starts."""
    rows = np.arange(len(later))
    last, total, lowest = later, distance, np.minimum(rows, later)
    for _ in range(len(later).bit_length() + 1):
        if (later[last] == last).all():
            return last, total
        last, total, lowest = last[last], total + total[last], np.minimum(lowest, lowest[last])
    # A series that repeats itself exactly makes a circle. Cut each circle at its lowest row.
    cut = np.isin(rows, lowest[last])
    return _followed(np.where(cut, rows, later), distance * ~cut)
