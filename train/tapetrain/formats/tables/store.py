"""A table's converted values in scratch space, where they can be read by row like any array."""

from dataclasses import dataclass

import numpy as np

from tapetrain.formats.members import Member, Rows, StoredRows
from tapetrain.storage.scratch import ScratchFile


class Spool(ScratchFile):
    """Scratch space that grows at its end."""

    def append(self, content: np.ndarray) -> None:
        self.write(self.size, content.reshape(-1).view(np.uint8).data)  # type: ignore[arg-type]
        self.size += content.nbytes


@dataclass(frozen=True)
class NumberRows:
    """Rows of `width` numbers each, of which those at `places` are given."""

    stored: StoredRows
    dtype: np.dtype
    width: int
    places: list[int]
    slow = False

    def read(self, rows: np.ndarray, row_bytes: int, out: np.ndarray, run: int = 1) -> None:
        whole = np.empty((len(rows) * run, self.width), self.dtype)
        self.stored.read(rows, self.width * self.dtype.itemsize, whole, run)
        if out.dtype.kind == "M":
            whole = np.rint(whole * 10**6).astype(np.int64).view("datetime64[us]")
        out[...] = whole[:, self.places].reshape(out.shape)


@dataclass(frozen=True)
class TextRows:
    """Rows of `width` cells of text each, end to end in `heap`. Only when they are read do they get one width.

    `borders` has a row of `width + 1` offsets into the heap for each.
    """

    borders: StoredRows
    heap: Spool
    width: int
    places: list[int]
    slow = False

    def read(self, rows: np.ndarray, row_bytes: int, out: np.ndarray, run: int = 1) -> None:
        borders = np.empty((len(rows) * run, self.width + 1), np.int64)
        self.borders.read(rows, borders[0].nbytes, borders, run)
        firsts = np.flatnonzero(borders[:, 0] != np.append(-1, borders[:-1, -1]))  # Rows that adjoin are one range.
        starts, stops = borders[firsts, 0], borders[np.append(firsts[1:], len(borders)) - 1, -1]
        content = np.empty(int((stops - starts).sum()), np.uint8)
        if len(content):
            self.heap.read_ranges(starts, stops - starts, content)
        lengths = np.diff(borders)
        longest = max(int(lengths.max()), 1)
        padded = np.zeros((*lengths.shape, longest), np.uint8)
        padded[np.arange(longest) < lengths[..., None]] = content
        text = padded.view(f"S{longest}")[:, self.places, 0].reshape(out.shape)
        out[...] = np.strings.decode(text) if out.dtype.kind == "U" else text


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ConvertedMember(Member):
    """Some columns of one table, as one array."""

    stored: Rows
    checksum: str

    def fingerprint(self) -> str:
        return self.checksum

    def rows(self) -> Rows:
        return self.stored
