"""Refuse data that would let a model copy its answers, or be scored on what it was trained on."""

import math
from itertools import product

import numpy as np

from tapetrain.base.errors import InputError
from tapetrain.data.examples import Examples
from tapetrain.data.holdout.survey import Survey
from tapetrain.data.per_row import hashes_of
from tapetrain.formats.columns import Column, overlap

_FEWEST_TELLING = 16  # Labels other than the commonest, for an equal column to be no accident.
_MOST = 0.5
_FIRST_ROWS = 4096


def labels_are_among_inputs(rows: Examples) -> bool:
    """Whether some label is a column of an input, by its key or by its first values on this host."""
    for label, column in product(rows.labels.values(), rows.inputs.values()):
        if overlap(column, label):
            return True
        firsts = [next(part.scan(), None) for part in (column, label) if not part.ragged]
        if len(firsts) == 2 and firsts[0] is not None and firsts[1] is not None:
            count = min(len(firsts[0]), len(firsts[1]), _FIRST_ROWS)
            if _copied_entry(firsts[0][:count], firsts[1][:count]) is not None:
                return True
    return False


def refuse_labels_named_in_inputs(rows: Examples, windowed: bool) -> None:
    """Refuse an input whose key covers the labels, unless it has their shape, as in an autoencoder or next tokens."""
    for label, column in product(rows.labels.values(), rows.inputs.values()):
        if (windowed or column.shape != label.shape) and overlap(column, label):
            raise _can_copy(f"The input {column.key!r} holds the labels {label.key!r}", windowed)


def refuse_labels_copied_into_inputs(examples: Examples, may_read_labels: bool) -> None:
    """Refuse an input with a copy of the labels. With `may_read_labels`, one that holds nothing else is allowed."""
    rows = examples.random_rows()
    single_values = [label for label in examples.labels.values() if label.shape in ((), (1,))]
    for label, column in product(single_values, examples.inputs.values()):
        is_whole = math.prod(column.largest) == 1
        if column.ragged or (is_whole and (may_read_labels or len(examples.inputs) == 1)):
            continue
        inputs, labels = examples.take(column, rows), examples.take(label, rows)
        if (entry := _copied_entry(inputs, labels)) is None:
            continue
        # In a series that repeats itself exactly, the next value is also an earlier one.
        is_periodic = len(np.unique(hashes_of(inputs))) < _MOST * len(rows) and len(np.unique(labels)) > 2
        if not (is_periodic or (examples.cut and examples.cut.span > examples.cut.window)):
            raise _can_copy(f"The labels {label.key!r} equal {_entry_name(column, entry)}", examples.windowed)


def _entry_name(column: Column, entry: int) -> str:
    index = ", ".join(map(str, np.unravel_index(entry, column.largest or (1,))))
    return f"the input {column.key}[:, {index}]" if column.shape else f"the input {column.key!r}"


def _can_copy(cause: str, windowed: bool) -> InputError:
    unwindowed = "Leave them out of input_keys, or for a forecast, set window and horizon."
    cure = "Set horizon=1 to predict the next row." if windowed else unwindowed
    return InputError(f"{cause}, so the model could copy its answers. {cure}")


def _copied_entry(inputs: np.ndarray, labels: np.ndarray) -> int | None:
    """The entry of the flattened inputs that equals the labels' first in every example."""
    if inputs.dtype.kind not in "biuf" or labels.dtype.kind not in "biuf":
        return None
    with np.errstate(over="ignore"):
        first = labels.reshape(len(labels), -1)[:, :1].astype(np.float32)
        known = np.isfinite(first[:, 0])
        if known.sum() - np.unique(first[known], return_counts=True)[1].max(initial=0) < _FEWEST_TELLING:
            return None
        equal = (inputs.reshape(len(inputs), -1)[known].astype(np.float32) == first[known]).all(axis=0)
    return int(equal.argmax()) if equal.any() else None


def _is_the_training_data(split: str, examples: Examples, how: str) -> InputError:
    return InputError(
        f"The {split} data in {examples.files[0].path} {how}, so its metrics would say nothing about new examples. "
        "Leave it out, and set validation_split to hold some examples out. To score it anyway, set allow_overlap=true."
    )


def refuse_the_training_files(train: Examples, split: str, examples: Examples) -> None:
    if examples.fingerprint == train.fingerprint:
        raise _is_the_training_data(split, examples, "is the training data")


def refuse_overlapping_windows(survey: Survey, split: str, examples: Examples) -> None:
    """Look for a sample of a split's ready-cut windows inside the training windows."""
    rows = examples.first_rows() if examples.shards else examples.random_rows()
    if survey.repeated_share >= _MOST or len(rows) < 20:
        return
    if any(beginnings.share_that_overlaps(examples, rows)[0] >= _MOST for beginnings in survey.beginnings):
        raise _is_the_training_data(split, examples, "holds windows that overlap the training windows")
