"""A record of the examples and groups that a model was trained on, so that fine-tuning holds out none of them."""

import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from tapetrain.data.holdout.assignment import as_text, from_text
from tapetrain.data.per_row import top_bits

BITS = 22  # A stored format.
_MEMBER = "tapetrain-trained.txt"  # Of model.keras. Keras passes over members that it does not know.


class Trained:
    """A Bloom filter of the examples trained on. It has false positives, but no false negatives."""

    def __init__(self, text: str | None = None) -> None:
        self._bits = np.unpackbits(from_text(text)).astype(bool) if text else np.zeros(2**BITS, bool)

    def add(self, hashes: np.ndarray) -> None:
        self._bits[top_bits(hashes, BITS)] = True

    def has(self, hashes: np.ndarray) -> np.ndarray:
        return self._bits[top_bits(hashes, BITS)]

    def as_text(self) -> str:
        return as_text(np.packbits(self._bits))


def add_to(keras_file: Path, record: str) -> None:
    with zipfile.ZipFile(keras_file, "a") as archive:
        archive.writestr(_MEMBER, record)


def read_from(keras_file: Path) -> str | None:
    with suppress(KeyError, zipfile.BadZipFile), zipfile.ZipFile(keras_file) as archive:
        return archive.read(_MEMBER).decode()
    return None
