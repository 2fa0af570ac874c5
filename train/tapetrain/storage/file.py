"""What the readers need of a file. A read raises JobError if the file has changed or is gone."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

Place = Path | str  # A local path, or an S3 URI.
Numbers = list[int] | np.ndarray


class Ranges(Protocol):
    @property
    def slow(self) -> bool:
        """Whether a read waits for the network or for inflating, so that several should run at once."""

    def read_ranges(self, offsets: Numbers, lengths: Numbers, out: np.ndarray) -> None:
        """Fill the contiguous array `out` with the ranges, one after another."""


class File(Ranges, Protocol):
    @property
    def size(self) -> int: ...

    @property
    def version(self) -> str:
        """It changes when the content does."""

    @property
    def path(self) -> Place: ...

    def open(self, start: int = 0, prefetch: int = 0) -> AbstractContextManager[BinaryIO]:
        """Give a seekable stream at `start`. The caller expects to read the next `prefetch` bytes in order."""
