"""Run the user's `augment` function on each training example, with random numbers of that example's own."""

import threading
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.base.hardware import host_cores
from tapetrain.base.inputs import Batch, map_batches
from tapetrain.base.names import serving_name
from tapetrain.base.user_code import UsersCode
from tapetrain.data.examples import Examples
from tapetrain.data.streaming.augment_calls import Augment, Calls, Entry
from tapetrain.data.streaming.augment_snapshot import snapshot
from tapetrain.data.streaming.augment_workers import Workers
from tapetrain.data.streaming.batch_format import BatchFormat

_MOST_TRIED, _MOST_TRIED_BYTES = 64, 2**23
FEWEST_FOR_A_WORKER = 256  # Examples.
LEAST_BYTES_FOR_THREADS = 2**16  # Of an example. NumPy keeps Python's lock in short operations.


class Augmentation:
    def __init__(self, function: Augment, seed: int) -> None:
        self._function, self._seed = function, seed
        self.name = getattr(function, "__name__", type(function).__name__)
        self.workers = Workers()
        self._suits_workers = False  # Known once the function has been tried out.
        self._one_at_a_time = threading.Lock()

    def gains_from_readers(self, example_bytes: int, examples_per_read: int) -> bool:
        has_workers = self._suits_workers and examples_per_read >= FEWEST_FOR_A_WORKER
        return example_bytes >= LEAST_BYTES_FOR_THREADS or has_workers

    def encoded(
        self, format: BatchFormat, batch: Batch[np.ndarray], examples: Examples, rows: np.ndarray, epoch: int
    ) -> Batch[np.ndarray]:
        """Apply the function to what `format.take` gave, in place, and then encode the labels."""
        self._apply(batch, examples, rows, epoch)
        for fault, found in _unusable(batch, format):
            if found.any():
                raise InputError(f"{self._where(examples, rows[np.argwhere(found)[0, 0]])} gave {fault}")
        try:
            return format.encode(batch)
        except InputError as error:
            raise InputError(f"The augment function {self.name} gave a label of no class. {error}") from None

    def _apply(self, batch: Batch[np.ndarray], examples: Examples, rows: np.ndarray, epoch: int) -> None:
        text = [name for name, labels in batch.labels.items() if labels.dtype.kind in "SU"]
        batch.labels.update({name: batch.labels[name].astype(object) for name in text})  # A new label may be longer.
        calls, where = Calls(self._seed, epoch, rows, _entries(batch, examples, rows)), partial(self._where, examples)
        if examples.example_bytes >= LEAST_BYTES_FOR_THREADS:
            calls.run(self._function, where)
        else:
            self._run_small(calls, where)
        batch.labels.update({name: batch.labels[name].astype(examples.labels[name].dtype.kind) for name in text})

    def _run_small(self, calls: Calls, where: Callable[[int], str]) -> None:
        """Let a worker do the calls. If it cannot, or differs on the first example, workers are not asked again."""
        if self._suits_workers and len(calls.rows) >= FEWEST_FOR_A_WORKER:
            results = self.workers.results(self._function, calls)
            with self._one_at_a_time:
                calls.part(slice(1)).run(self._function, where)
            if results and all(map(_begin_alike, calls.targets, results)):
                for target, result in zip(calls.targets, results, strict=True):
                    target[...] = result
                return
            self._suits_workers, calls = False, calls.part(slice(1, None))
        with self._one_at_a_time:
            calls.run(self._function, where)

    def try_out(self, format: BatchFormat, examples: Examples) -> list[float]:
        """Run the function twice on a few examples, to find its mistakes before training.

        Return numbers that sum its results up, by which a resume knows it. There are none if it does not repeat itself.
        """
        rows = examples.random_rows(min(_MOST_TRIED, max(_MOST_TRIED_BYTES // examples.example_bytes, 4)))

        def results() -> list[float]:
            return _summed_up(self.encoded(format, format.take(examples, rows), examples, rows, 0))

        one = results()
        before = snapshot(self._function) if examples.example_bytes < LEAST_BYTES_FOR_THREADS else None
        if one == results():
            self._suits_workers = host_cores() > 1 and before is not None and snapshot(self._function) == before
            return one
        console.warn(
            f"The augment function {self.name} gave two results for one example, so a run cannot be repeated or "
            "resumed exactly. Draw all random numbers from its second argument."
        )
        return []

    def _where(self, examples: Examples, row: int) -> str:
        return f"{examples.columns[0].locate(row)}: the augment function {self.name}"


def _begin_alike(one: np.ndarray, other: np.ndarray) -> bool:
    return np.array_equal(one[:1], other[:1], equal_nan=one.dtype.kind == "f")


def _summed_up(batch: Batch[np.ndarray]) -> list[float]:
    """A weighted sum of each array's examples. The weights differ by place, so that a flip or a shift shows."""
    sums: list[float] = []

    def add(array: np.ndarray) -> None:
        if array.dtype.kind in "biuf":
            values = np.nan_to_num(array.reshape(len(array), -1).astype(np.float32))
            sums.extend((values @ np.cos(np.arange(values.shape[1]))).tolist())

    map_batches(add, batch)
    return sums


def _entries(batch: Batch[np.ndarray], examples: Examples, rows: np.ndarray) -> dict[str, Entry]:
    entries = {name: Entry(it.fed_dtype, it.shapes(rows), [batch.inputs[name]]) for name, it in examples.inputs.items()}
    for name, values in batch.labels.items():
        column = examples.labels[name]
        if examples.inputs.get(name) is column:  # An autoencoder's label follows its input.
            entries[name].targets.append(values)
        else:
            entries[f"{name}_label" if name in entries else name] = Entry(column.dtype, column.shapes(rows), [values])
    if weights := examples.weights:
        entries.setdefault(serving_name(weights.key), Entry(weights.dtype, weights.shapes(rows), [batch.weights]))
    return entries


def _unusable(batch: Batch[np.ndarray], format: BatchFormat) -> Iterator[tuple[str, np.ndarray]]:
    """Give each fault that training would silently misread, with a mask of where the batch has it."""
    yield "a negative weight. Weights must be 0 or more.", batch.weights < 0
    for name, head in format.scored_heads.items():
        if head.form == "one_hot" and name not in format.saved_labels:
            fault = f"fractions in the one-hot label {name!r}. Set label_smoothing, or compile a model with its loss."
            yield fault, (batch.labels[name] != 0) & (batch.labels[name] != 1)


def augmentation_of(setting: str | None, code: UsersCode, seed: int) -> Augmentation | None:
    """Load the function that the setting names as FILE.py:FUNCTION, or take the one that Python gave."""
    function = code.function(setting) if setting else code.augment
    return None if function is None else Augmentation(function, seed)
