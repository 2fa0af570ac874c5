"""A record of the examples and groups that a model was trained on, so that no later score counts them as new.

It is a stored format. It keeps the first 40 bits of each hash, which takes two to four bytes, and so mistakes one new
example in a million for a trained one after a million examples, and one in 500 at the limit of 2**31.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from pydantic import BaseModel

from tapetrain.data.holdout.assignment import as_text, from_text
from tapetrain.data.per_row import PerRow, top_bits

BITS = 40
Stamps = dict[str, list[int]]  # By input: the places of its columns that do not tell a copy from its original.


class HashSet(BaseModel):
    bits: int = BITS
    count: int = 0
    steps: list[str] = []  # From each sorted value to the next, in chunks. A chunk has all first bytes, and so on.

    @classmethod
    def of(cls, chunks: Iterable[np.ndarray], most: int, bits: int = BITS) -> "HashSet":
        """The chunks hold at most `most` values of so many bits."""
        values, count = PerRow(most).zeros(np.int64), 0
        for chunk in chunks:
            values[count : count + len(chunk)] = chunk
            count += len(chunk)
        values[:count].sort()
        found, last = cls(bits=bits), -1
        for part in PerRow(count).chunks():
            steps, last = np.diff(values[part], prepend=last), values[part][-1]
            steps = steps[steps > 0].astype("<i8")
            found.steps.append(as_text(steps.view(np.uint8).reshape(-1, 8).T[:6]))
            found.count += len(steps)
        return found

    @cached_property
    def values(self) -> np.ndarray:
        values, count, last = PerRow(self.count).zeros(np.int64), 0, -1
        for text in self.steps:
            planes = from_text(text).reshape(6, -1)
            steps = np.ascontiguousarray(np.pad(planes, ((0, 2), (0, 0))).T).view("<i8").ravel()
            values[count : count + len(steps)] = last + np.cumsum(steps)
            count, last = count + len(steps), last + steps.sum()
        return values

    def has(self, hashes: np.ndarray) -> np.ndarray:
        wanted, found = top_bits(hashes, self.bits), np.zeros(len(hashes), bool)
        if self.count:
            order = np.argsort(wanted)  # A search in order is several times faster.
            found[order] = self.values[np.searchsorted(self.values, wanted[order]) % self.count] == wanted[order]
        return found


class Trained(BaseModel):
    hashes: HashSet = HashSet()
    coarse: HashSet = HashSet()  # Shorter hashes. They keep examples out of a holdout, but prove no copy.
    stamps: Stamps = {}
    chance_share: float = 0.0  # The share of new examples that equal a training example by chance.
    is_folded: bool = False  # Whether the hashes ignore letter case. Older records have cells as they were written.
    group_key: str | None = None  # Of the groups among the hashes,
    by_groups: bool = False  # and whether the user named it.

    def may_have(self, hashes: np.ndarray) -> np.ndarray:
        return self.hashes.has(hashes) | self.coarse.has(hashes)

    def extended(self, chunks: Iterable[np.ndarray], most: int, **facts: Any) -> "Trained":
        """`facts` are the other fields."""
        values = chain([self.hashes.values], (top_bits(chunk, BITS) for chunk in chunks))
        hashes = HashSet.of(values, self.hashes.count + most)
        return Trained(hashes=hashes, coarse=self.coarse, **facts)
