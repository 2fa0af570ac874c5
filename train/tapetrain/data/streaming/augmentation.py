"""Run the user's `augment` function on each training example, with random numbers of that example's own."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError, blaming
from tapetrain.base.inputs import Batch, map_batches
from tapetrain.base.names import serving_name
from tapetrain.base.user_code import UsersCode
from tapetrain.data.examples import Examples
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.formats.columns import Column

Example = dict[str, np.ndarray]
Augment = Callable[[Example, np.random.Generator], Mapping[str, Any]]
_MOST_TRIED, _MOST_TRIED_BYTES = 64, 2**23


class _Entry(NamedTuple):
    """One array of an example."""

    column: Column
    dtype: np.dtype  # As the function gets it.
    targets: list[np.ndarray]  # The arrays of the batch that hold it.


class Augmentation:
    def __init__(self, function: Augment, seed: int) -> None:
        self._function, self._seed = function, seed
        self.name = getattr(function, "__name__", type(function).__name__)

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
        entries = _entries(batch, examples)
        shapes = {name: entry.column.shapes(rows).tolist() for name, entry in entries.items()}
        for place, row in enumerate(rows.tolist()):
            corners = {name: (place, *map(slice, sizes[place])) for name, sizes in shapes.items()}
            self._change(examples, entries, corners, row, epoch)
        batch.labels.update({name: batch.labels[name].astype(examples.labels[name].dtype.kind) for name in text})

    def try_out(self, format: BatchFormat, examples: Examples) -> list[float]:
        """Run the function twice on a few examples, to find its mistakes before training.

        Return numbers that sum its results up, by which a resume knows it. There are none if it does not repeat itself.
        """
        rows = examples.random_rows(min(_MOST_TRIED, max(_MOST_TRIED_BYTES // examples.example_bytes, 4)))
        one, other = (
            _summed_up(self.encoded(format, format.take(examples, rows), examples, rows, 0)) for _ in range(2)
        )
        if one == other:
            return one
        console.warn(
            f"The augment function {self.name} gave two results for one example, so a run cannot be repeated or "
            "resumed exactly. Draw all random numbers from its second argument."
        )
        return []

    def _change(
        self, examples: Examples, entries: dict[str, _Entry], corners: dict[str, tuple], row: int, epoch: int
    ) -> None:
        example = {name: np.array(entry.targets[0][corners[name]], entry.dtype) for name, entry in entries.items()}
        shapes = {name: value.shape for name, value in example.items()}
        try:
            result = self._function(example, np.random.default_rng([self._seed, epoch, row]))
        except (Exception, SystemExit):
            with blaming(f"{self._where(examples, row)} failed"):
                raise
        if not isinstance(result, Mapping) or result.keys() != entries.keys():
            found = f"the keys {console.some(result)}" if isinstance(result, Mapping) else f"a {type(result).__name__}"
            raise InputError(f"{self._where(examples, row)} gave {found}. Return a dict of {console.some(entries)}.")
        for name, entry in entries.items():
            if fault := _fault(result[name], entry, shapes[name]):
                raise InputError(f"{self._where(examples, row)} changed {name!r} {fault}")
            for target in entry.targets:
                target[corners[name]] = np.asarray(result[name])[()]

    def _where(self, examples: Examples, row: int) -> str:
        return f"{examples.columns[0].locate(row)}: the augment function {self.name}"


def _summed_up(batch: Batch[np.ndarray]) -> list[float]:
    """A weighted sum of each array's examples. The weights differ by place, so that a flip or a shift shows."""
    sums: list[float] = []

    def add(array: np.ndarray) -> None:
        if array.dtype.kind in "biuf":
            values = np.nan_to_num(array.reshape(len(array), -1).astype(np.float32))
            sums.extend((values @ np.cos(np.arange(values.shape[1]))).tolist())

    map_batches(add, batch)
    return sums


def _entries(batch: Batch[np.ndarray], examples: Examples) -> dict[str, _Entry]:
    entries = {name: _Entry(column, column.fed_dtype, [batch.inputs[name]]) for name, column in examples.inputs.items()}
    for name, values in batch.labels.items():
        column = examples.labels[name]
        if name in entries and entries[name].column is column:  # An autoencoder's label follows its input.
            entries[name].targets.append(values)
        else:
            entries[f"{name}_label" if name in entries else name] = _Entry(column, column.dtype, [values])
    if weights := examples.weights:
        entries.setdefault(serving_name(weights.key), _Entry(weights, weights.dtype, [batch.weights]))
    return entries


def _fault(value: Any, entry: _Entry, shape: tuple[int, ...]) -> str | None:
    try:
        array, dtype = np.asarray(value), entry.dtype
    except ValueError:
        return "to rows of different lengths. Return an array of its shape."
    if array.shape != shape:
        return f"from the shape {shape} to {array.shape}. Keep its shape: after a crop, pad or resize it back."
    if dtype.kind in "SU":
        return None if array.dtype.kind in "SU" else f"from text to {array.dtype}. Return text."
    if dtype.kind == "f":
        fits = array.dtype.kind in "biuf"
    else:  # Fractions in place of pixels or classes would be lost in the cast.
        with np.errstate(invalid="ignore"):
            fits = array.dtype.kind in "biuf" and np.array_equal(array.astype(dtype), array)
    return None if fits else f"from {dtype} to {array.dtype}, with values that do not fit. Round and clip them."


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
