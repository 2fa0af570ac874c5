"""Stream examples through an exported model, for `predict` and `evaluate`."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tapetrain.base import console
from tapetrain.base.errors import InputError
from tapetrain.data.checking import checked_scan
from tapetrain.data.examples import Examples
from tapetrain.data.order import Order
from tapetrain.data.streaming.batch_format import BatchFormat
from tapetrain.data.streaming.batching import Batching
from tapetrain.data.streaming.loader import Loader
from tapetrain.formats.columns import Column
from tapetrain.formats.scanned import Scanned
from tapetrain.metrics.sums import Arrays
from tapetrain.serving.drift import Drift
from tapetrain.serving.manifest import MASK, Manifest

if TYPE_CHECKING:
    from tapetrain.serving.served import Served

_FEWEST_TELLING_ROWS = 5


class Answer(NamedTuple):
    """The model's outputs for some examples of one shape, with their labels."""

    rows: np.ndarray  # In rising order. Where shapes vary, the batch's other answers have the rows in between.
    outputs: Arrays
    masks: Arrays  # By head, like the labels.
    labels: Arrays
    inputs: Arrays

    def only(self, kept: np.ndarray) -> Answer:
        parts = ({name: values[kept] for name, values in arrays.items()} for arrays in self[1:])
        return Answer(self.rows[kept], *parts)


def load(version: Path, manifest: Manifest, with_masks: bool) -> Served:
    with console.progress("Loading the model"):
        # TensorFlow takes seconds to import, so mistakes in the paths and the keys are found first.
        from tapetrain.serving.served import Served

        return Served(version, manifest.inputs, with_masks)


def batches_of_answers(
    model: Served, manifest: Manifest, examples: Examples, batch_size: int | str | None
) -> Generator[list[Answer], None, None]:
    """Run the model on each batch in turn. Nothing is padded, so a batch has one answer per shape."""
    largest = {name: column.largest for name, column in examples.inputs.items()}
    most = model.most_in_a_call(largest, examples.example_bytes, batch_size if isinstance(batch_size, int) else None)
    format = BatchFormat(manifest.inputs, manifest.heads)
    loader = Loader(examples, format, Order(len(examples)), Batching(len(examples), most, most))
    every_row = range(len(examples.columns[0]))
    inputs = {
        name: Scanned(checked_scan(column, manifest.inputs[name].missing), every_row)
        for name, column in examples.inputs.items()
    }
    labels = {name: Scanned(column.scan(), every_row) for name, column in examples.labels.items()}

    drift = Drift(manifest.inputs)

    def answer(numbers: np.ndarray) -> Answer:
        rows = examples.rows(numbers)
        request = {name: column.take(rows) for name, column in inputs.items()}
        for name, values in request.items():
            _check_fits(examples.inputs[name], rows, values, format.input_dtype(name))
        drift.add(request)
        outputs = model(request)
        masks = {name: outputs.pop(name + MASK) for name in manifest.heads if name + MASK in outputs}
        return Answer(numbers, outputs, masks, {name: column.take(rows) for name, column in labels.items()}, request)

    with console.progress("Predicting", len(examples), "examples") as progress:
        for step in range(loader.batching.steps_per_epoch):
            yield [answer(np.array(micro.positions)) for micro in loader.micro_batches(0, step)]
            progress.advance(len(loader.batching.batch(step)))
    if warning := drift.finish(fewest_rows=_FEWEST_TELLING_ROWS):
        console.warn(warning)


def _check_fits(column: Column, rows: np.ndarray, values: np.ndarray, dtype: np.dtype) -> None:
    if dtype.kind in "fO" or np.can_cast(values.dtype, dtype):
        return
    with np.errstate(invalid="ignore"):
        changed = np.argwhere(values.astype(dtype) != values)
    if len(changed):
        raise InputError(
            f"{column.locate(int(rows[changed[0, 0]]))} holds {values[tuple(changed[0])]}, but the model takes "
            f"{dtype}. Save the values as they were in training, unscaled."
        )
