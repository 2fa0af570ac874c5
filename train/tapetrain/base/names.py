"""The names of tasks and splits, and what the names of files and keys say."""

import keyword
import re
from collections.abc import Container
from functools import lru_cache
from typing import Literal

from tapetrain.base import slices

INPUT_NAMES = ("x", "inputs", "input", "images", "image", "features", "data", "samples")
LABEL_NAMES = ("y", "targets", "target", "labels", "label", "responses")
WEIGHT_NAMES = ("sample_weight", "sample_weights", "example_weight", "example_weights", "weights")
Task = Literal["binary", "multiclass", "multilabel", "regression"]
SPLITS = ("train", "validation", "test")
PREFIXES = {"train": "", "validation": "val_", "test": "test_"}  # Of the names of metrics.

_SPLIT_OF = {
    **dict.fromkeys(("training", "train"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "eval", "holdout"), "validation"),
    **dict.fromkeys(("testing", "test"), "test"),
}
_COLUMNS_OF_SPLITS = ("split", "set", "subset", "dataset", "data_split", "dataset_split")
_SPLIT = f"(?P<split>{'|'.join(_SPLIT_OF)})"
_USUAL = f"(?P<bare>{'|'.join(INPUT_NAMES + LABEL_NAMES)})"
_KEY_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (rf"(?P<bare>.+)[_\-./ ]{_SPLIT}", rf"{_SPLIT}[_\-./ ](?P<bare>.+)", _USUAL + _SPLIT, _SPLIT + _USUAL)
]


def split_of_key(key: str) -> tuple[str | None, str]:
    """Split `x_train` or `trainX` into the name of its split and the rest."""
    array, columns = slices.split_key(key)
    for form in _KEY_FORMS:
        if match := form.fullmatch(array):
            return _SPLIT_OF[match["split"].lower()], match["bare"] + columns
    return None, key


def split_of_path(parts: tuple[str, ...]) -> str | None:
    """Find the split in `val/0.npz`, `mnist_val.npz` or `testset.npz`. A folder named just so goes first."""
    parts = _without_columns(parts)
    for part in (*(folder for folder in reversed(parts[:-1]) if folder.lower() in _SPLIT_OF), *reversed(parts)):
        splits = {_SPLIT_OF.get(word) for word in _words(part)} - {None}
        if len(splits) == 1:
            return splits.pop()
    return None


def is_a_weak_guess(parts: tuple[str, ...], unnamed: list[tuple[str, ...]]) -> bool:
    """Whether a split's word may mean something else in this path, beside the paths that name no split."""
    parts = _without_columns(parts)
    if any(folder.lower() in _SPLIT_OF for folder in parts[:-1]):
        return False
    part = next(part for part in reversed(parts) if _SPLIT_OF.keys() & _words(part))
    stem = part.partition(".")[0]
    words = [word for word in _words(stem) if word not in ("", *INPUT_NAMES, *LABEL_NAMES)]
    rest = [word for word in words if word not in _SPLIT_OF]
    if {"val", "valid", "validation", "holdout"} & set(words):
        return False
    if not rest:  # As test.npz is clear, and test01.npz is not.
        return any(letter.isdigit() for letter in stem)
    return not any(set(rest) <= set(_words("/".join(other))) for other in unnamed)  # mnist_test beside mnist.


def _without_columns(parts: tuple[str, ...]) -> tuple[str, ...]:
    """A folder such as team=dev is a column. Only one such as split=test names a split."""
    folders = [folder.rpartition("=") for folder in parts[:-1]]
    return (*(value for name, _, value in folders if name.lower() in ("", *_COLUMNS_OF_SPLITS)), *parts[-1:])


def _words(name: str) -> list[str]:
    words = re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)
    return [re.sub("(data)?(set)?$", "", word.lower()) for word in words]


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts shard-2 before shard-10."""
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


@lru_cache(2**14)  # The server asks for every column of every request.
def serving_name(key: str) -> str:
    """Make an ASCII identifier of a key, since TensorFlow refuses or silently renames anything else."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", slices.in_words(key))
    return name if name[:1].isalpha() and not keyword.iskeyword(name) and name != "self" else f"key_{name}"
