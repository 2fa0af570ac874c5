"""A holdout once it is chosen. A checkpoint keeps it, so a resume has the same one whatever the release."""

import base64
import zlib
from dataclasses import replace
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from tapetrain.data.examples import Examples
from tapetrain.data.per_row import PerRow
from tapetrain.data.row_set import RowSet

# The holdout is worked out as one byte per example. Any other value than these two holds the example out, and names
# its block. Examples of one block may be alike, so the holdout's noise is measured between blocks.
KEPT, GAP = 0, 255
LEAST_KEPT = 0.55  # The share of the examples that a holdout should leave to train on.


def held_in_blocks(hashes: np.ndarray) -> np.ndarray:
    return (1 + hashes % np.uint64(GAP - 1)).astype(np.uint8)


def is_held(assigned: np.ndarray) -> np.ndarray:
    return (assigned != KEPT) & (assigned != GAP)


def as_text(values: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(values.tobytes(), 1)).decode()


def from_text(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)


class Holdout(BaseModel):
    kept: str  # A bit for each example, as text.
    held: str
    blocks: str  # A byte for each held-out example.
    notes: list[str] = []  # For the plan: how it was chosen.

    @classmethod
    def of(cls, assigned: np.ndarray, notes: list[str]) -> "Holdout":
        chunks = [assigned[chunk] for chunk in PerRow(len(assigned)).chunks()]
        return cls(
            kept=as_text(np.concatenate([np.packbits(chunk == KEPT, bitorder="little") for chunk in chunks])),
            held=as_text(np.concatenate([np.packbits(is_held(chunk), bitorder="little") for chunk in chunks])),
            blocks=as_text(np.concatenate([chunk[is_held(chunk)] for chunk in chunks])),
            notes=notes,
        )

    @cached_property
    def kept_rows(self) -> RowSet:
        return RowSet(from_text(self.kept))

    @cached_property
    def held_rows(self) -> RowSet:
        return RowSet(from_text(self.held))

    @property
    def fingerprint(self) -> str:
        return f"{zlib.crc32(from_text(self.held).data):08x}"

    def split(self, examples: Examples) -> dict[str, Examples]:
        return {
            "train": replace(examples, subset=self.kept_rows),
            "validation": replace(examples, subset=self.held_rows, held_out=True),
        }
