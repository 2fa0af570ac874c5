"""One run of `predict`, from top to bottom."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from tapetrain.base import console
from tapetrain.base.channels import Channel
from tapetrain.base.errors import InputError, JobError
from tapetrain.base.job_files import KERAS_FILE
from tapetrain.base.names import unused_name
from tapetrain.formats.columns import Column
from tapetrain.formats.scanned import Scanned
from tapetrain.formats.windows import WindowedColumn
from tapetrain.metrics.scorer import Values, pairs
from tapetrain.metrics.sums import Arrays
from tapetrain.serving import forecasting
from tapetrain.serving.answers import Answer, batches_of_answers, load
from tapetrain.serving.finding_arrays import find_data
from tapetrain.serving.labels import (
    Threshold,
    choose_thresholds,
    describe_thresholds,
    rows_with_nan,
    with_labels,
)
from tapetrain.serving.manifest import Manifest, find_version
from tapetrain.serving.scoring import LabelScorer
from tapetrain.serving.writing import format_of, write_csv, write_npz, write_parquet
from tapetrain.settings import Settings


class Prediction:
    """An export, and data that suits it."""

    def __init__(
        self,
        model_dir: Path,
        path: Channel,
        split: str | None,
        settings: Settings,
        threshold: Threshold,
        id_key: str | None,
        future: bool | None,
    ) -> None:
        """`future` asks for the steps after each series' end, in place of a row for each window."""
        self.version, self._batch_size = find_version(model_dir), settings.batch_size
        self.manifest = manifest = Manifest.read(self.version)
        self.thresholds = choose_thresholds(threshold, manifest.heads, manifest.thresholds)
        if future is None:
            future = forecasting.is_the_default(manifest) and not (id_key or settings.label_keys)
        if future:
            if id_key or not (manifest.windows and manifest.windows.horizon):
                raise InputError(
                    "--future needs a model that was trained with window and a horizon, and takes no --id-key."
                )
            settings = settings.model_copy(update={"label_keys": settings.label_keys or None})  # They tell the past.
        if not id_key and manifest.layout and manifest.layout.pictures:
            id_key = manifest.layout.pictures[0]
        self.examples, self._ids = find_data(path, manifest, split, settings, id_key=id_key, last_windows=future)
        if future:
            forecasting.check_future(self.examples, manifest)
        self.future = future
        self.zones = forecasting.zones(self.examples) if future else {}
        self.metrics: Values = {}  # Of labelled data, once the table has been read.

    def table(self) -> Generator[Arrays, None, None]:
        """Load the model, and give its answers a few rows at a time."""
        manifest, examples, thresholds = self.manifest, self.examples, self.thresholds
        model = load(self.version, manifest, with_masks=bool(examples.labels))
        trained = [name for name in model.outputs if name not in manifest.other_outputs]
        scorer = LabelScorer(manifest.heads, trained, examples.labels, thresholds, strict=False)
        with closing(batches_of_answers(model, manifest, examples, self._batch_size)) as batches:
            outputs = _warning_of_nan(_in_order(batches, scorer))
            rows = (with_labels(some, manifest.heads, thresholds) for some in outputs)
            table = _with_ids(rows, self._ids) if self._ids else rows
            if self.future and manifest.windows:
                table = forecasting.by_step(table, examples, manifest.windows)
            yield from table
        self.metrics = scorer.values()

    def explain(self) -> None:
        """Say what the answers do not show by themselves."""
        for name, meaning in self.manifest.describe_binary_outputs().items():
            console.say(f"{name!r} is {meaning}.")
        is_cut, windows = isinstance(self.examples.columns[0], WindowedColumn), self.manifest.windows
        if is_cut and self.examples.labels and windows and windows.horizon:
            console.say("Windows whose labels would lie past a series' end are left out. --future forecasts them.")


def run(
    model_dir: Path,
    path: Channel,
    output: Path,
    split: str | None,
    settings: Settings,
    threshold: Threshold,
    id_key: str | None,
    future: bool | None = None,
) -> None:
    format = format_of(output)
    prediction = Prediction(model_dir, path, split, settings, threshold, id_key, future)
    _check_output(output, path, prediction.version)
    count, last_axes = len(prediction.examples), prediction.manifest.last_axes
    try:
        with closing(prediction.table()) as table:
            if format == "npz":
                written = write_npz(output, table)
            elif format == "csv":
                written = write_csv(output, table, last_axes)
            else:
                written = write_parquet(output, table, last_axes, prediction.zones)
    except OSError as error:
        raise JobError(f"Cannot write {output}: {error.strerror}.") from None
    title = f"Wrote predictions for {console.counted(count, 'example')} to {output}"
    if prediction.future:
        title = f"Wrote the forecast of {count:,} series to {output}; --every-window predicts the past too"
    console.table(title + describe_thresholds(prediction.thresholds), written)
    prediction.explain()
    if prediction.metrics:
        console.verbatim(pairs(prediction.metrics))


def _in_order(batches: Iterable[list[Answer]], scorer: LabelScorer) -> Iterator[Arrays]:
    """Score each answer, and yield the outputs in the order of the examples."""
    for answers in batches:
        for answer in answers:
            scorer.add(answer)
        if len(answers) == 1:
            yield answers[0].outputs
            continue
        by_row = {row: (answer.outputs, index) for answer in answers for index, row in enumerate(answer.rows)}
        for _, (outputs, index) in sorted(by_row.items()):
            yield {name: values[index : index + 1] for name, values in outputs.items()}


def _warning_of_nan(table: Iterable[Arrays]) -> Iterator[Arrays]:
    count, done, first = 0, 0, None
    for outputs in table:
        is_nan = rows_with_nan(outputs)
        if first is None and is_nan.any():
            first = done + int(is_nan.argmax())
        count, done = count + int(is_nan.sum()), done + len(is_nan)
        yield outputs
    if count:
        console.warn(
            f"The model gives NaN for {console.counted(count, 'example')}, first in row {first:,}, so any label there "
            "means nothing. Check those inputs against the training data."
        )


def _with_ids(table: Iterable[Arrays], ids: Column) -> Iterator[Arrays]:
    # Each shard's text has a width of its own, and the column's type holds them all.
    is_whole = all(piece.dtype.kind in "biu" for piece in ids.stored.pieces)
    dtype = np.dtype(np.uint64) if is_whole and ids.dtype.kind == "f" else ids.dtype  # Of int64 and uint64.
    exact = (_exactly(chunk, dtype, ids) for chunk in ids.scan())
    scanned, done = Scanned(exact, range(len(ids))), 0
    for arrays in table:
        rows = done + np.arange(len(next(iter(arrays.values()))))
        yield {unused_name(ids.key, arrays): scanned.take(rows)} | arrays
        done += len(rows)


def _exactly(values: np.ndarray, dtype: np.dtype, ids: Column) -> np.ndarray:
    cast = values.astype(dtype)
    if values.dtype.kind in "iu" and values.dtype != dtype and cast.tolist() != values.tolist():
        raise InputError(
            f"The files hold the ids {ids.key!r} in different types, and no one type holds them all exactly. "
            "Save them alike, or as text."
        )
    return cast


def _check_output(output: Path, path: Channel, version: Path) -> None:
    if isinstance(path, Path) and output.resolve().is_relative_to(path.resolve()):
        raise InputError(f"--output {output} would replace or join the data in {path}. Choose a file elsewhere.")
    if any(output.resolve().is_relative_to(part.resolve()) for part in (version, version.parent / KERAS_FILE)):
        raise InputError(f"--output {output} is part of the model. Choose a file elsewhere.")
    if output.is_block_device() or output.is_socket():
        raise InputError(f"--output {output} is a disk or a socket. Give a file, a pipe or /dev/null.")
    if output.is_dir():
        raise InputError(f"--output {output} is a folder. Give a file, such as {output / 'predictions.npz'}.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {output.parent}: {error.strerror}. Choose another --output.") from None
