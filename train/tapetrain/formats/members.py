"""A member: one named array of a source. A format subclasses `Member` to say how its arrays are read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from tapetrain.base.errors import InputError
from tapetrain.base.schema import TableColumn
from tapetrain.storage.file import File, Place, Ranges

CHUNK_BYTES = 2**20  # How much a scan gives at a time.
_LONGEST_READ = 2**30  # One read gives under 2 GiB.


class Rows(Protocol):
    """Reads an array's rows by number."""

    @property
    def slow(self) -> bool: ...

    def read(self, rows: np.ndarray, row_bytes: int, out: np.ndarray, run: int = 1) -> None:
        """Read `run` rows from each of `rows` on into the contiguous array `out`."""


@dataclass(frozen=True, slots=True)
class StoredRows:
    """Rows that lie one after another in a file."""

    file: Ranges
    start: int

    @property
    def slow(self) -> bool:
        return self.file.slow

    def read(self, rows: np.ndarray, row_bytes: int, out: np.ndarray, run: int = 1) -> None:
        if not len(rows):
            return
        starts = first_of_each_run(np.diff(rows) == run, row_bytes * run)
        lengths = (np.append(starts[1:], len(rows)) - starts) * (row_bytes * run)
        self.file.read_ranges(self.start + rows[starts] * row_bytes, lengths, out)


def first_of_each_run(goes_on: np.ndarray, example_bytes: int) -> np.ndarray:
    """Examples that adjoin are read as one range. `goes_on` tells for each but the first whether it does."""
    begins = np.append(True, ~goes_on)
    begins[:: max(_LONGEST_READ // example_bytes, 1)] = True
    return np.flatnonzero(begins)


@dataclass(frozen=True, slots=True, eq=False)
class Member:
    """A format must implement `fingerprint`, and `scan` or `rows`. The other methods are optional."""

    path: Place
    key: str
    shape: tuple[int, ...] = ()
    dtype: np.dtype = np.dtype("V0")  # noqa: RUF009
    fault: str | None = None  # Why it cannot be read. This is an error only if the member is chosen.
    in_table: bool = field(default=False, kw_only=True)  # Whether it is a table's column, still to be converted.
    columns: tuple[TableColumn, ...] = field(default=(), kw_only=True)  # The columns that it was converted from.
    picture: TableColumn | None = field(default=None, kw_only=True)  # The column of paths that it was decoded from.

    def __str__(self) -> str:
        return f"{self.key!r} in {self.path}"

    @property
    def data_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def fingerprint(self) -> str:
        """Identify the content cheaply. Checkpoints hold the result, so it must not change between releases."""
        raise NotImplementedError

    def scan(self) -> Iterator[np.ndarray]:
        """Give all rows in order, a bounded number at a time."""
        stored, row_bytes = self.rows(), math.prod(self.shape[1:]) * self.dtype.itemsize
        assert not isinstance(stored, np.ndarray | None), "a format implements `scan` or `rows`"
        step = max(CHUNK_BYTES // row_bytes, 1)
        for start in range(0, self.shape[0], step):
            chunk = np.empty((min(step, self.shape[0] - start), *self.shape[1:]), self.dtype)
            stored.read(np.array([start]), row_bytes, chunk, run=len(chunk))
            yield chunk

    def rows(self) -> np.ndarray | Rows | None:
        """Give a way to read rows by number. Without one, staging copies a scan into memory or scratch space."""
        return None

    def whole(self) -> np.ndarray:
        """Read the whole array, for a member that is a single example."""
        return np.concatenate(list(self.scan()))

    def objects(self) -> np.ndarray | list[np.ndarray]:
        """Convert an object array to one plain array, or to one array per example where their shapes differ."""
        raise NotImplementedError

    def file_of(self, row: int) -> Place | None:
        """The file of this one example, if each has its own."""
        return None

    def verify_parts(self, parts: list[tuple[int, int]]) -> None:
        """Verify the array from the CRC and the size of each consecutive part, which several hosts have read."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class MemberInFile(Member):
    """A member that is one range of a file's bytes, which may be deflated."""

    file: File
    start: int
    stored_size: int
    size: int  # Once inflated.
    crc: int | None = None
    deflated: bool = False

    def damaged(self, sign: str) -> InputError:
        return InputError(f"{self} is damaged: {sign}. Copy or save the file again.")

    def verify(self, crc: int) -> None:
        if self.crc not in (None, crc):
            raise self.damaged("its checksum does not match")


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class MemberElsewhere(Member):
    """A member of another host's file, as that host described it. It cannot be read here."""

    told_fingerprint: str

    def fingerprint(self) -> str:
        return self.told_fingerprint
