"""The checking pass: one sequential read that verifies the data and gathers what training needs of it."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tapetrain.base import console, spelling
from tapetrain.base.errors import InputError
from tapetrain.base.hardware import host_cores
from tapetrain.base.heads import as_label
from tapetrain.base.peers import Peers
from tapetrain.data.examples import Examples
from tapetrain.data.moments import MOST_CHECKING_THREADS, Moments
from tapetrain.data.needs import DataNeeds
from tapetrain.data.per_row import PerRow
from tapetrain.data.row_set import RowSet
from tapetrain.data.statistics import MAX_CLASSES, LabelStatistics, Statistics, merged
from tapetrain.formats import members
from tapetrain.formats.columns import Column, Share, consecutive
from tapetrain.settings import Settings
from tapetrain.storage.spans import ahead

_MOST_TARGET_COLUMNS = 1024
_MOST_FEATURES = 2**18  # With more features, all share one mean and variance: checkpoints hold them.
_SAMPLE_PLACES, _SAMPLE_ROWS, _SAMPLE_BYTES = 64, 64, 2**20
_MOST_MEASURED_BYTES = 2**28  # Of inputs that have been checked already.
_MOST_BYTES_AHEAD, _MOST_CHUNKS_IN_A_TASK = 2**27, 1024
T = TypeVar("T")
# Gets an input's name, and some examples with their first row. Several threads call it, for different rows.
Listener = Callable[[str, int, np.ndarray], None]
Chunk = tuple[int, np.ndarray]  # With its first row.
Look = Callable[[int, np.ndarray], T]


class _Seen(NamedTuple):
    """What a chunk of an input shows."""

    values: np.ndarray  # Those that count in the statistics.
    has_nan: bool
    ends: tuple[int, ...]  # The least and the greatest value, where they matter.


@dataclass(frozen=True)
class Check:
    settings: Settings
    needs: DataNeeds
    peers: Peers
    quick: bool
    measure_inputs: bool

    def run(
        self, splits: dict[str, Examples], known: dict[str, Statistics], listen: Listener | None = None
    ) -> dict[str, Statistics]:
        """Check every split that `known` does not already cover. Each host checks a share."""
        statistics = {
            split: known[split]
            for split, examples in splits.items()
            if split in known and known[split].fingerprint == examples.fingerprint
        }
        unchecked = {split: examples for split, examples in splits.items() if split not in statistics}
        with console.progress("Checking", 0 if self.quick else sum(map(self._bytes, unchecked.values()))) as progress:
            for split, examples in unchecked.items():
                measure = self.measure_inputs and split == "train"
                statistics[split] = _Pass(self, examples, progress, listen).run(measure)
        return {split: statistics[split] for split in splits}

    def of_checked(self, splits: dict[str, Examples], whole: Statistics) -> dict[str, Statistics]:
        """Measure a holdout's splits, once the `whole` data has been checked. Of large inputs, a sample will do."""
        train, found = splits["train"], {}
        sampled = len(train.columns[0]) * train.example_bytes > _MOST_MEASURED_BYTES
        affordable = min(_MOST_MEASURED_BYTES // (_SAMPLE_ROWS * train.example_bytes), 4096)
        places = _SAMPLE_PLACES if train.slow else max(affordable, _SAMPLE_PLACES)
        with console.progress("Measuring") as progress:
            for split, examples in splits.items():
                measure = self.measure_inputs and split == "train"
                part = replace(examples, inputs={}) if examples.labels and not measure else examples
                look = _Pass(replace(self, quick=sampled), part, progress, places=places)
                found[split] = look.run(measure).model_copy(update={"ranges": whole.ranges, "with_nan": whole.with_nan})
        return found

    def _bytes(self, examples: Examples) -> int:
        return sum(column.nbytes for column in examples.columns) // (1 if examples.shards else self.peers.count)


@dataclass
class _Pass:
    """One read through one split."""

    check: Check
    examples: Examples
    progress: console.Progress
    listen: Listener | None = None
    places: int = _SAMPLE_PLACES  # Where a quick check takes its samples.
    weightless: RowSet | None = None

    def __post_init__(self) -> None:
        self.peers = self.check.peers
        self.builds_a_model = self.check.needs.is_built_from_statistics
        # A host with its own files checks all of them.
        self.index, self.count = (0, 1) if self.examples.shards else (self.peers.index, self.peers.count)

    def run(self, measure_inputs: bool) -> Statistics:
        examples, found = self.examples, Statistics(fingerprint=self.examples.fingerprint)
        ignored = self.check.settings.per_head("ignore_label", examples.labels)
        if examples.weights:
            self._check_weights(examples.weights)
        for name, column in examples.labels.items():
            chunks = self._read(column, self._ours)
            found.labels[name] = _label_statistics(column, chunks, spelling.literal(ignored[name]))
        for name, column in examples.inputs.items():
            self._check_input(name, column, found, measure_inputs)
        if self.peers.count == 1:
            return found
        return merged([Statistics(**share) for share in self.peers.gather(found.model_dump())])

    def _check_input(self, name: str, column: Column, found: Statistics, measure: bool) -> None:
        features = (column.shape or (1,))[-1] or 1
        if column.table_columns and not self.listen:  # Its conversion has checked it, and a sample will measure it.
            return
        is_numbers = column.dtype.kind not in "SU" and not column.table_columns
        moments = Moments(features if features <= _MOST_FEATURES else 1) if measure and is_numbers else None
        takes_nan = self.examples.takes_nan
        # An Embedding needs a row for the greatest id, which a sample may miss.
        may_be_tokens = column.dtype.kind in "iu" and column.dtype.itemsize > 1 and len(column.shape) == 1
        is_sampled = self.check.quick and not (self.builds_a_model and may_be_tokens and self.examples.subset is None)
        look = partial(self._look, name, column, is_numbers)
        for chunk, has_nan, ends in (self._sample if is_sampled else self._read)(column, look, takes_nan):
            if has_nan:
                found.with_nan = sorted({*found.with_nan, name})
            if moments:
                moments.add(chunk)
            if ends:
                ends = (*ends, *found.ranges.get(name, ()))
                found.ranges[name] = min(ends), max(ends)
        if moments:
            found.inputs[name] = moments.result()

    def _look(self, name: str, column: Column, is_numbers: bool, start: int, chunk: np.ndarray) -> _Seen:
        if self.listen:
            self.listen(name, start, chunk)
        if not is_numbers:
            return _Seen(chunk, False, ())
        has_nan = self.examples.takes_nan and chunk.dtype.kind == "f" and bool(np.isnan(chunk.min(initial=0)))
        # A sample will measure an input with NaN, so its moments are not used.
        chunk = self._ours(start, np.nan_to_num(chunk) if has_nan else chunk)
        has_range = chunk.size and (column.dtype.kind in "iu" or len(column.shape) <= 1)
        return _Seen(chunk, has_nan, (int(chunk.min()), int(chunk.max())) if has_range else ())

    def _read(self, column: Column, look: Look[T], takes_nan: bool = False) -> Iterator[T]:
        """Check each chunk and `look` at it, on several threads. The results come in order."""

        def checked(chunks: list[Chunk]) -> list[T]:
            for start, chunk in chunks:
                check_finite(column, start, chunk, takes_nan)
            self.progress.advance(sum(chunk.nbytes for _, chunk in chunks))
            return list(starmap(look, chunks))

        share = Share(self.index, self.count)
        threads = min(host_cores(), MOST_CHECKING_THREADS, max(_MOST_BYTES_AHEAD // self.examples.example_bytes, 1))
        for results in ahead(checked, _in_tasks(column.scan_share(share)), threads):
            yield from results
        column.stored.verify([checksum for of_host in self.peers.gather(share.checksums) for checksum in of_host])

    def _sample(self, column: Column, look: Look[T], takes_nan: bool) -> Iterator[T]:
        """Read a few consecutive rows at evenly spaced places, since each seek is costly on slow storage."""
        count = 1 if column.ragged else min(max(_SAMPLE_BYTES // self.examples.example_bytes, 1), _SAMPLE_ROWS)
        for start in range(0, len(column), max(len(column) // self.places, count))[self.index :: self.count]:
            rows = np.arange(start, min(start + count, len(column)))
            for run in consecutive(rows[column.is_here(rows)]):
                check_finite(column, int(run[0]), chunk := column.take(run), takes_nan)
                yield look(int(run[0]), chunk)

    def _ours(self, start: int, chunk: np.ndarray) -> np.ndarray:
        if (subset := self.examples.subset) is None and self.weightless is None:
            return chunk
        rows = np.arange(start, start + len(chunk))
        counts = np.ones(len(rows), bool) if subset is None else subset.has(rows)
        return chunk[counts if self.weightless is None else counts & ~self.weightless.has(rows)]

    def _check_weights(self, column: Column) -> None:
        any_above_zero, per_row = False, PerRow(len(column), self.peers)
        is_zero = per_row.zeros(np.uint8)
        for start, chunk in self._read(column, lambda start, chunk: (start, chunk)):
            if chunk.min() < 0:
                row = start + int(np.argwhere(chunk < 0)[0, 0])
                raise InputError(f"{column.locate(row)} is a negative weight. Weights must be 0 or more.")
            any_above_zero |= bool(chunk.any())
            is_zero[start : start + len(chunk)] = ~chunk.reshape(len(chunk), -1).any(axis=1)
        if self.builds_a_model:
            per_row.added_up(is_zero)
            self.weightless = RowSet(np.packbits(is_zero, bitorder="little")) if is_zero.any() else None
        if not any(self.peers.gather(any_above_zero)):
            raise InputError(f"Every weight of {column.origin} is 0. Set weight_key=[] for no weights.")


def _in_tasks(chunks: Iterator[Chunk]) -> Iterator[list[Chunk]]:
    """Group chunks into enough work to repay handing it to a thread."""
    task, size = list[Chunk](), 0
    for start, chunk in chunks:
        task.append((start, chunk))
        size += chunk.nbytes
        if size >= 2 * members.CHUNK_BYTES or len(task) == _MOST_CHUNKS_IN_A_TASK:
            yield task
            task, size = [], 0
    yield task


def checked_scan(column: Column, takes_nan: bool = False) -> Iterator[np.ndarray]:
    for start, chunk in column.scan_share(Share()):
        check_finite(column, start, chunk, takes_nan)
        yield chunk


def check_finite(column: Column, start: int, chunk: np.ndarray, takes_nan: bool = False) -> None:
    if chunk.dtype.kind != "f":
        return
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = chunk.astype(np.float32, copy=False)
    finite = ~np.isinf(narrow) if takes_nan else np.isfinite(narrow)
    if finite.all():
        return
    place = np.unravel_index(np.argmin(finite), finite.shape)
    value = chunk[place]
    found = "NaN" if np.isnan(value) else "an infinite value" if np.isinf(value) else f"{value}, too large for float32"
    where = column.locate(start + int(place[0]), *map(int, place[1:2]))
    message = f"{where} holds {found}. Replace such values, or drop their rows."
    if np.isnan(value):
        message += " Only inputs may have missing values, and for your own model only with allow_nan=true."
    raise InputError(message)


def _label_statistics(column: Column, chunks: Iterator[np.ndarray], ignored: Any) -> LabelStatistics:
    counts: Counter[Any] | None = Counter()
    numeric = column.dtype.kind not in "SU"
    width = column.shape[-1] if numeric and column.shape else None
    whole, sums_to_one, column_sums, vectors = numeric, bool(width), np.zeros(width or 0), 0
    moments = Moments(width if width and width <= _MOST_TARGET_COLUMNS and ignored is None else 1)
    for chunk in chunks:
        if numeric:
            moments.add(chunk if ignored is None else chunk[chunk != ignored])
        if chunk.dtype.kind == "f":
            whole = whole and bool((chunk == np.rint(chunk)).all())
        if counts is not None:
            values, found = np.unique(chunk.astype(column.dtype, copy=False), return_counts=True)
            counts.update(dict(zip(values.tolist(), found.tolist(), strict=True)))
            counts = counts if len(counts) <= MAX_CLASSES else None
        if width and chunk.size:
            matrix = chunk.reshape(-1, width).astype(np.float64)
            sums_to_one = sums_to_one and matrix.min() >= 0 and bool(np.allclose(matrix.sum(axis=1), 1, atol=1e-3))
            column_sums += matrix.sum(axis=0)
            vectors += len(matrix)
    are_flags = counts is not None and counts.keys() <= {0, 1}
    may_be_classes = len(column_sums) <= _MOST_FEATURES or sums_to_one or are_flags
    return LabelStatistics(
        counts=None if counts is None else sorted((as_label(value), count) for value, count in counts.items()),
        whole=whole,
        integers=column.dtype.kind in "iu",
        sums_to_one=sums_to_one,
        column_sums=column_sums.tolist() if may_be_classes else [],
        vectors=vectors,
        moments=moments.result() if numeric else None,
    )
