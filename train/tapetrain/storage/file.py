"""What the readers need of a file. A read raises JobError if the file has changed or is gone."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NoReturn, Protocol

import numpy as np

Place = Path | str  # A local path, or an S3 URI.


class Ranges(Protocol):
    @property
    def slow(self) -> bool:
        """Whether a read waits for the network or for inflating, so that several should run at once."""

    def read_ranges(self, offsets: list[int], lengths: list[int], out: np.ndarray) -> None:
        """Fill the contiguous array `out` with the ranges, one after another."""


class File(Ranges, Protocol):
    size: int
    version: str  # Changes when the content does.

    @property
    def path(self) -> Place: ...

    def open(self, start: int = 0, prefetch: int = 0) -> AbstractContextManager[BinaryIO]:
        """Give a seekable stream at `start`. The caller expects to read the next `prefetch` bytes in order."""


@dataclass(eq=False)
class Unreadable:
    """Names a place that has no bytes to read here: an array in memory, or another host's file."""

    path: str
    size: int = 0
    version: str = ""
    slow: bool = False

    def read_ranges(self, offsets: list[int], lengths: list[int], out: np.ndarray) -> NoReturn:
        self.open()

    def open(self, start: int = 0, prefetch: int = 0) -> NoReturn:
        raise AssertionError(f"{self.path} is no file of this host")
